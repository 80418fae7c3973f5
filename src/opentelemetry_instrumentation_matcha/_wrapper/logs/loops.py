"""Chooses which of a job's counts to believe. One leads at a time, so that no step is counted twice."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from . import words
from .counter import Counter
from .pauses import Pauses
from .sighting import PAUSES, Kind, Sighting

_MOST_LOOPS = 32
_MOVES_TO_LEAD = 2  # while the leader stands still
_MOVES_TO_LEAD_AGAIN = 8  # more, so that two counts of similar pace do not keep changing places
_MUCH_SLOWER = 3  # as a training step is than an item of data, and a validation batch is not than a training step


class Progress(NamedTuple):
    step: int | None  # None if, after what came before, this is no training step
    advance: int | None
    pause: bool
    resumed: bool


@dataclass
class _Loop:
    counter: Counter
    trains: bool  # False for a bare bar, until a loss is printed beside it
    nested: bool
    repeats: bool = False  # it is the epoch loop, as far as bare bars can show
    scored: bool = False  # a training loss was printed after it
    counted: int = 0  # steps reported while it led
    backlog: int = 0  # steps that a leading bar has reported and these lines, perhaps buffered, have not reached
    moves: int = 1  # since the leader last moved
    moves_to_lead: int = _MOVES_TO_LEAD

    @property
    def established(self) -> bool:
        """Whether it is more than one stray line."""
        return bool(self.counted or self.counter.is_bar or self.counter.latest.metrics)

    def could_validate(self, other: _Loop) -> bool:
        """Whether this bare bar looks like the validation that goes with another."""
        own, others = self.counter.latest, other.counter.latest
        shorter = (own.total or 0) < (others.total or 0)
        return other.scored or (shorter and own.pace_s <= _MUCH_SLOWER * others.pace_s)


class Loops:
    def __init__(self) -> None:
        self._loops: dict[tuple[str, int | None], _Loop] = {}
        self._leader: _Loop | None = None
        self._last_bar: _Loop | None = None
        self._keras_epoch: int | None = None
        self._last_estimate: int | None = None
        self._under_epochs = False  # a bar of epochs has been drawn
        self._pauses = Pauses()

    def follow(self, seen: Sighting) -> Progress:
        if seen.kind is Kind.INNER_BAR and self._under_epochs:
            seen = seen._replace(kind=Kind.BARE_BAR)
        opens_epoch = self._opens_epoch(seen)
        step, advance = self._follow(seen)
        if step is not None:
            return Progress(step, advance, pause=False, resumed=advance != 0 and self._pauses.end(advance))
        pause = opens_epoch or seen.kind in PAUSES or seen.kind is Kind.ESTIMATE
        noted = pause and self._leader is not None and self._pauses.note(seen, self._leader.counter)
        return Progress(None, None, pause=noted, resumed=False)

    def pass_over(self, lines: int) -> None:
        self._pauses.end(None)
        for loop in self._loops.values():
            loop.counter.unread += lines

    def _opens_epoch(self, seen: Sighting) -> bool:
        """Whether the leading bar is back at zero, which ends whatever the job does between epochs."""
        if seen.step or seen.kind not in (Kind.BAR, Kind.BARE_BAR):
            return False
        loop = self._loops.get((seen.name, seen.total))
        return loop is not None and loop is self._leader and loop.counter.at_end and not loop.counter.reopened

    def _follow(self, seen: Sighting) -> tuple[int | None, int | None]:
        if seen.kind is Kind.EPOCH:
            self._keras_epoch = seen.epoch
        elif seen.kind is Kind.EPOCHS_BAR:
            self._under_epochs = True
        elif seen.kind is Kind.METRICS and self._last_bar and self._last_bar.counter.finished:
            self._last_bar.scored |= words.has_training_loss(name for name in seen.metrics if "train" in name)
        elif seen.kind is Kind.BAR_METRICS and self._last_bar:
            self._last_bar.trains = True
            return self._last_bar.counter.latest.step, 0
        elif seen.kind is Kind.KERAS_BAR:
            return self._keras(seen._replace(epoch=self._keras_epoch))
        elif seen.kind is Kind.ESTIMATE:
            return self._estimate(seen._replace(name="estimate"))
        elif seen.kind in (Kind.LINE, Kind.SAMPLES, Kind.BAR, Kind.BARE_BAR):
            return self._count(seen)
        return None, None

    def _keras(self, seen: Sighting) -> tuple[int | None, int | None]:
        last = self._leader.counter.latest if self._leader else None
        if last and last.kind is Kind.KERAS_BAR and last.epoch == seen.epoch is not None and last.step == last.total:
            return None, None  # the epoch is over and no other has begun: this is `evaluate`
        return self._count(seen)

    def _estimate(self, seen: Sighting) -> tuple[int | None, int | None]:
        earlier, self._last_estimate = self._last_estimate, seen.step
        if earlier in (None, seen.step) or (self._leader and self._leader.counter.latest.kind is not Kind.ESTIMATE):
            return None, None
        return self._count(seen)

    def _count(self, seen: Sighting) -> tuple[int | None, int | None]:
        loop = self._loops.get((seen.name, seen.total))
        if seen.kind in (Kind.BAR, Kind.BARE_BAR) and not seen.step:
            if loop:
                loop.counter.reopened = True
            return None, None
        if loop:
            advance = self._continue(loop, seen)
        else:
            loop = self._add(seen)
            advance = self._begin(loop, seen)
        if loop.counter.is_bar:
            self._last_bar = loop
        elif loop is self._leader:
            self._last_bar = None
        beside_a_bar = self._leader is not loop and self._leader and self._leader.counter.is_bar
        return (None, None) if beside_a_bar and not loop.trains else (seen.step, advance)

    def _add(self, seen: Sighting) -> _Loop:
        if len(self._loops) >= _MOST_LOOPS:
            del self._loops[next(key for key, loop in self._loops.items() if loop is not self._leader)]
        loop = _Loop(Counter(seen), trains=seen.kind is not Kind.BARE_BAR, nested=seen.nested)
        self._loops[seen.name, seen.total] = loop
        return loop

    def _begin(self, loop: _Loop, seen: Sighting) -> int | None:
        leader = self._leader
        if not leader:
            return self._lead(loop, None)
        old, new = leader.counter, loop.counter
        if old.finished and not leader.trains:
            encloses = leader.nested and not loop.nested
            if loop.trains or not (leader.repeats or encloses or loop.could_validate(leader)):
                return self._lead(loop, None)  # that bar was probably preparing data
        if old.is_bar and not new.is_bar:
            loop.backlog = max(0, leader.counted + 1 - seen.step)
        elif loop.trains and old.is_bar == new.is_bar and seen.step != old.latest.step:
            if not new.is_bar and seen.step == old.latest.step + (old.stride or 1) and seen.epoch == old.latest.epoch:
                return self._lead(loop, seen.step - old.latest.step)  # the same count in other words
            if old.finished:
                return self._lead(loop, None)
        return 0

    def _continue(self, loop: _Loop, seen: Sighting) -> int | None:
        leader = self._leader
        if seen.kind is Kind.BARE_BAR and self._is_epoch_loop(loop):
            loop.repeats = True
            if loop is not leader:
                loop.counter.advance(seen)
                return self._lead(loop, None)
        if seen.kind is Kind.BARE_BAR and not loop.trains and leader and leader is not loop and leader.established:
            loop.counter.advance(seen)
            return 0
        loop.trains = loop.trains or seen.kind is not Kind.BARE_BAR
        advance = loop.counter.advance(seen)
        if advance == 0:
            return 0
        if loop is leader:
            return self._lead(loop, advance)
        if loop.backlog > 0:
            loop.backlog -= advance or 0
            return 0
        loop.moves += 1
        if loop.moves < loop.moves_to_lead:
            return 0
        if leader and leader.counted:
            leader.moves_to_lead = _MOVES_TO_LEAD_AGAIN
        return self._lead(loop, None)

    def _is_epoch_loop(self, loop: _Loop) -> bool:
        """Whether a bare bar has come round again, and no other has a better claim."""
        leader = self._leader
        if not (leader and loop.counter.reopened and loop.counter.finished):
            return False
        if loop is leader:
            return True
        if leader.trains or leader.repeats or not leader.counter.finished:
            return False
        twice_running = loop is self._last_bar  # validation would have had training between
        return twice_running or loop.scored or not loop.could_validate(leader)

    def _lead(self, leader: _Loop, advance: int | None) -> int | None:
        self._leader = leader
        leader.counted += advance or 0
        for loop in self._loops.values():
            loop.moves = 0
            if leader.counter.is_bar and not loop.counter.is_bar:
                loop.backlog += advance or 0
        return advance
