"""Turns our step numbers into the job's, which may count from 0, from a checkpoint, or anew in each run."""

from __future__ import annotations

from typing import NamedTuple

from ..._semconv import StepSource
from ..pipeline import Steps

_MOST_SERIES = 32  # one that counts steps is enough


class _Series(NamedTuple):
    """The job's latest log of one name."""

    step: int
    number: int  # ours, at that moment
    lead: int  # how many more of its logs have kept pace with our count than have not


class Numbering:
    """Learns from the job's own logs. A series that keeps pace with our count counts steps, not epochs or tokens.

    Args:
        before: Our number when the run was opened.
    """

    def __init__(self, before: int) -> None:
        self._before = before
        self._offset: int | None = None
        self._series: dict[str, _Series] = {}

    def observe(self, name: str, step: int, number: int) -> None:
        """Note that the job logged `name` at `step` when our number was `number`."""
        last = self._series.get(name)
        if last and (step, number) != last[:2]:
            keeps_pace = step - last.step == number - last.number
            self._series[name] = _Series(step, number, lead := last.lead + (1 if keeps_pace else -1))
            if keeps_pace and lead > 0:
                self._offset = step - number
        elif not last and len(self._series) < _MOST_SERIES:
            self._series[name] = _Series(step, number, 0)

    def of(self, steps: Steps) -> int:
        """Return the job's number for the last of some steps. Until that is known, a plain loop counts from 1."""
        if self._offset is not None:
            return max(steps.last + self._offset, 0)
        is_one_count = steps.source is StepSource.OPTIMIZER and steps.last > self._before  # for all of a sweep's runs
        return steps.last - self._before if is_one_count else steps.last
