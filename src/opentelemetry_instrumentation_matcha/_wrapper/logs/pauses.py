"""Works out whether an evaluation or a checkpoint came before all the steps of the next report."""

from __future__ import annotations

from .counter import Counter
from .sighting import UNNAMED, Kind, Sighting


class Pauses:
    def __init__(self) -> None:
        self._paused = False  # since the last step
        self._directly = False  # with no unreported step before it

    def note(self, seen: Sighting, counter: Counter) -> bool:
        """Whether training may turn out to have gone on from this line."""
        last = counter.latest
        named = seen.step if seen.total in (None, last.total) else UNNAMED  # `eval 10/50` counts its own batches
        if seen.kind is Kind.CHECKPOINT and UNNAMED < named < last.step and not counter.at_end:
            return False  # it was written in the background
        directly = named == last.step or counter.at_end
        if self._directly and not directly:
            return False
        self._paused, self._directly = True, directly
        return True

    def end(self, advance: int | None) -> bool:
        """Whether these steps all ran after the last line noted."""
        resumed = self._paused and advance is not None and (self._directly or advance == 1)
        self._paused = self._directly = False
        return resumed
