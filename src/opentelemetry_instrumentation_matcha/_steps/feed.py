"""Decides which of the batches that a thread has taken from its loaders were trained on in a step.

A loop also takes batches to validate, to look at, to skip and to have ready. So a batch waits until a backward pass
follows it, or the step ends. Where that leaves a doubt, the step's work is unknown.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from .._outputs.work import UNKNOWN, Work
from .batches import work_in
from .shares import Share, share_of_replicas

_MOST_BATCHES = 10_000  # in a step; a validation can have many more
_MOST_PASSES = 64  # that wait at once; a job can keep any number of iterators


class Feeding(NamedTuple):
    """What a framework knows of its batches."""

    is_told: bool = False  # it says when it trains on one, so that there is nothing to infer
    has_decoder: bool = False  # their labels are a decoder's input
    share: Share | None = None  # for loaders that do not show how the ranks divide them


class LoaderPass:
    """One pass over a loader.

    Args:
        share: None if it is unknown how the ranks divide its batches.
    """

    def __init__(self, iterator: object, share: Share | None) -> None:
        self.share = share
        self.waiting: deque[Work] = deque(maxlen=_MOST_BATCHES)  # taken, and not yet trained on
        self.caller: object = None  # the place in the job's code that took the last
        self.is_exhausted = self.is_trained_on = False
        self.may_run_ahead = False  # as under a prefetcher, so that a batch may be for the next step
        self.last_samples: int | None = None
        self._iterator = weakref.ref(iterator)

    @property
    def is_over(self) -> bool:
        return self.is_exhausted or self._iterator() is None


class Feed(threading.local):
    """The batches of the step that the calling thread is in.

    Args:
        feeding: Gives what the framework whose loop is running knows.
    """

    def __init__(self, feeding: Callable[[], Feeding]) -> None:
        self.feeding = feeding
        self.is_in_use = False  # so that a job with no loader pays nothing at each step
        self._waiting: list[LoaderPass] = []
        self._trained: list[Work] = []
        self._passes: set[LoaderPass] = set()
        self.begin_training()

    def begin_training(self) -> None:
        """Forget all batches so far, and the habits of the last loop."""
        self._forget_waiting()
        self._was_fed = self._goes_backward = self._spans_steps = False
        self._fed_optimizer: int | None = 0  # the id of the last to update on a new batch; none has this one
        self._batches_before = 0
        self.begin_step()

    def begin_step(self) -> None:
        """Forget what has been trained on. Batches that wait may still be for this step."""
        self._trained.clear()
        self._passes.clear()
        self._batches = self._backwards = 0

    def took(self, source: LoaderPass, work: Work, caller: object) -> None:
        """Note a batch from a loader."""
        self.is_in_use = True
        if source not in self._waiting:
            kept = [other for other in self._waiting if other.is_trained_on or not other.is_over]
            self._waiting = [*kept[-_MOST_PASSES:], source]
        share = source.share or self.feeding().share
        source.waiting.append(share.of(work) if share else UNKNOWN)
        source.caller = caller

    def went_backward(self) -> None:
        """Note a backward pass."""
        self._backwards += 1
        self._goes_backward = True
        if self._waiting and not self.feeding().is_told:
            self._train_on_waiting()

    def trains_on(self, batch: Any, ahead: int) -> None:
        """Take a framework's word that it trains on a batch, and that it has taken so many more for later steps."""
        passes = self._waiting = [source for source in self._waiting if source.waiting]
        passes = [source for source in passes if not source.is_over] or passes[-1:]
        if passes and all(len(source.waiting) == ahead + 1 for source in passes):
            work = Work.sum_of([source.waiting[0] for source in passes])
        else:
            work = share.of(work_in(batch)) if (share := share_of_replicas(None)) else UNKNOWN
        for source in self._waiting:
            while len(source.waiting) > ahead * (source in passes):
                source.waiting.popleft()
        self.is_in_use = True
        self._batches = 1
        self._add(work)

    def end_step(self, optimizer: int | None = None) -> Work | None:
        """Return the step's work, or None if it took no batch. An optimizer that ends it gives its id."""
        if self._waiting and not (self._goes_backward or self.feeding().is_told):
            self._train_on_waiting()
        batches, backwards = self._batches, self._backwards
        if not (batches or backwards):  # as when a second optimizer updates
            return None
        self._was_fed = batches > 0
        # More batches than backward passes are fine if that is the loop's habit, as when it adds up their losses.
        is_sure = not backwards or batches <= backwards or batches == self._batches_before
        for source in () if is_sure else self._passes:
            source.may_run_ahead = True
        work = Work.sum_of(self._trained) if is_sure and not self._spans_steps else UNKNOWN
        if batches:
            self._spans_steps, self._fed_optimizer = False, optimizer
        elif optimizer == self._fed_optimizer:  # the last batch lasted several steps, and so may the next
            self._spans_steps = True
        self._batches_before = batches
        self.begin_step()
        return work if batches else None

    def _add(self, work: Work) -> None:
        self._trained.append(work)
        if len(self._trained) >= _MOST_BATCHES:  # no step may ever end
            self._trained = [UNKNOWN]

    def _forget_waiting(self) -> None:
        for source in self._waiting:
            source.waiting.clear()
        self._waiting = []

    def _train_on_waiting(self) -> None:
        passes = self._fed_from()
        self._batches += len(passes[0].waiting) if passes else 1
        if not passes:
            self._add(UNKNOWN)
        for source in passes:
            for work in source.waiting:
                if source.may_run_ahead:  # then only a size that does not change is also that of this step's batch
                    self._add(Work(None, work.samples) if work.samples == source.last_samples else UNKNOWN)
                else:
                    self._add(work)
                source.last_samples = work.samples
            source.is_trained_on = True
        self._passes.update(passes)
        self._forget_waiting()

    def _fed_from(self) -> list[LoaderPass]:
        """Choose the passes whose waiting batches are being trained on. There are none if that cannot be told."""
        going = [source for source in self._waiting if not source.is_over]
        if not going:  # the step's batches were the last, or the loop's habit is to begin a pass for each
            last = self._waiting[-1]
            is_habit = self._was_fed and not last.is_exhausted and len(last.waiting) == 1
            return [last] if last.is_trained_on or is_habit else []
        if not self._goes_backward and any(source.is_trained_on and source.is_exhausted for source in self._waiting):
            return []  # the step may have begun in the last epoch
        if len(going) == 1 or len({(source.caller, len(source.waiting)) for source in going}) == 1:  # zipped
            return going
        trained = [source for source in going if source.is_trained_on]
        is_validating = all(len(source.waiting) > 1 for source in going if not source.is_trained_on)
        return trained if len(trained) == 1 and is_validating else []
