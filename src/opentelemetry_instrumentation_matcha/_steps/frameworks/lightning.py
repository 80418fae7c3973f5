"""Follows Lightning's Trainer, under either of its package names."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from ..._log import Contained
from ..._patches import Patches
from ..._semconv import CHECKPOINT_SPAN, EVAL_SPAN, StepSource
from ..feed import Feeding
from .base import LoopCallback, guarded, needs_callback

_joining = Contained("joining a Trainer")


class LightningLoopCallback(LoopCallback):
    """Follows a Trainer's `fit`. It has to be mixed with the Callback class of one of Lightning's packages."""

    _source = StepSource.LIGHTNING
    _global_step = 0
    _learning_rate: object = None
    _is_mid_step = _is_evaluating = False

    @property
    def _unpicklable(self) -> tuple[str, ...]:
        return (*super()._unpicklable, "log", "log_dict")  # Lightning binds the last two to its module

    @guarded
    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._begin(trainer.global_step, is_first_on_host=trainer.local_rank == 0)
        self._global_step, self._is_mid_step = trainer.global_step, False
        if self._loop:
            self._loop.feeding = Feeding(is_told=True)
            self._patch_saving_and_logging(trainer)

    @guarded
    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if not self._is_mid_step:
            self._restart()

    @guarded
    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        """By the batch's end, a scheduler has already set the next step's rate."""
        self._learning_rate = next((group.get("lr") for o in trainer.optimizers for group in o.param_groups), None)
        # It loads one ahead if the loader has no length. A step that is given the iterator takes batches as it likes.
        if self._loop and (ahead := getattr(trainer.fit_loop._data_fetcher, "batches", None)) is not None:
            self._loop.feed.trains_on(batch, len(ahead))

    @guarded
    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        """It is called for each batch that is accumulated, and `global_step` rises once for each optimizer."""
        self._is_mid_step = trainer.global_step == self._global_step
        if self._is_mid_step:
            return
        self._global_step = trainer.global_step
        # Lightning has divided the loss by the number of batches that it accumulates.
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        is_at_hand = loss is not None and getattr(getattr(loss, "device", None), "type", "") == "cpu"
        values = {
            "loss": loss * trainer.accumulate_grad_batches if is_at_hand else None,
            "learning_rate": self._learning_rate,
        }
        self._end_step(trainer.global_step, 1, values)

    @guarded
    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._is_evaluating = True
        self._begin_pause(inside_step=self._is_mid_step)

    @guarded
    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._is_evaluating = False
        self._end_pause(EVAL_SPAN, inside_step=self._is_mid_step)

    @guarded
    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._end()

    @guarded
    def on_fit_end(self, trainer: Any, module: Any) -> None:
        self._end()  # not in on_train_end, after which a last checkpoint is saved

    def _patch_saving_and_logging(self, trainer: Any) -> None:
        """No hook surrounds a save, or gives the logged values once they are off the GPU.

        The patches go on the classes, so that the instances can still be pickled.
        """
        self._patches = Patches()
        save = type(trainer).save_checkpoint

        @self._patches.wrap(type(trainer), "save_checkpoint")
        def followed_save(saver: object, *args: object, **kwargs: object) -> object:
            if saver is not trainer or self._is_evaluating:
                return save(saver, *args, **kwargs)
            self._saving()
            try:
                return save(saver, *args, **kwargs)
            finally:
                self._saved()

        if logger := next(iter(trainer.loggers), None):
            log = type(logger).log_metrics

            @self._patches.wrap(type(logger), "log_metrics")
            def followed_log(logging: object, metrics: Mapping[str, object], *args: object, **kwargs: object) -> object:
                if logging is logger:
                    self._logged(metrics, trainer)
                return log(logging, metrics, *args, **kwargs)

    @guarded
    def _saving(self) -> None:
        self._begin_pause(inside_step=self._is_mid_step)

    @guarded
    def _saved(self) -> None:
        self._end_pause(CHECKPOINT_SPAN, inside_step=self._is_mid_step)

    @guarded
    def _logged(self, metrics: Mapping[str, object], trainer: Any) -> None:
        ours = self._log_values().keys()
        theirs = {name: value for name, value in metrics.items() if name not in ours}
        self._add_values(theirs, to_last_step=trainer.training and not self._is_mid_step)


@functools.cache
def _callback_class(package: str) -> type[LightningLoopCallback]:
    """Each package accepts only its own Callback, and we import none that the job has not."""
    reduce = {"__reduce__": lambda self: (_new_callback, (package,))}
    return type("MatchaCallback", (LightningLoopCallback, importlib.import_module(package).Callback), reduce)


def _new_callback(package: str) -> LightningLoopCallback:
    return _callback_class(package)()


def watch(package: ModuleType, patches: Patches) -> None:
    """Patch `Trainer.fit` so that our callback follows each training run."""
    fit = package.Trainer.fit

    @patches.wrap(package.Trainer, "fit")
    def followed_fit(trainer: Any, *args: object, **kwargs: object) -> object:
        ours = None
        with _joining:
            if needs_callback(trainer.callbacks):
                ours = _new_callback(package.__name__)
                trainer.callbacks = [ours, *trainer.callbacks]
        try:
            return fit(trainer, *args, **kwargs)
        finally:
            with _joining:
                trainer.callbacks = [callback for callback in trainer.callbacks if callback is not ours]
