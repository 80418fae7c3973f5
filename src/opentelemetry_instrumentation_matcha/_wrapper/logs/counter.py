"""Follows one printed count through repeats, lagging ranks and restarts."""

from __future__ import annotations

from .sighting import BARS, Kind, Sighting

_USUAL_LAG = 2  # reports by which a rank may trail before anything has shown that there are several
_MOST_REMEMBERED = 4096


class Counter:
    def __init__(self, first: Sighting) -> None:
        self.latest = first  # the furthest that any rank has got
        self.is_bar = first.kind in BARS
        self.stride = 0  # steps between reports; 0 until known
        self.reopened = False  # the bar has been drawn at zero since it last moved
        self.unread = 0  # lines passed over since it last moved
        self._first_step = first.step
        self._per_epoch = False
        self._lap = 0  # how often the count has started again
        self._lap_ended_at: int | None = None
        self._ranks = {first.rank: (0, first.step)}  # each rank's lap and step
        self._copies = {first.step: 1}  # how often each step of this lap was printed
        self._most_copies = 1
        self._replaying = False  # steps are repeating, and nothing yet shows that ranks are the cause

    @property
    def finished(self) -> bool:
        """Whether the loop could have reached its total without another report."""
        total = self.latest.total
        slack = 2 * self.stride if self.is_bar else self.stride  # a bar's stride varies
        return total is not None and total - self.latest.step <= max(1, slack)

    @property
    def at_end(self) -> bool:
        """Whether the last report was of the loop's very last step."""
        counts_from_zero = self._first_step == 0
        return self.latest.step + counts_from_zero == self.latest.total or self.latest.step == self.latest.total

    def advance(self, seen: Sighting) -> int | None:
        """The steps done since the last report, or None if they cannot be known."""
        if self._trails(seen):
            return 0
        last = self.latest
        epochs = 0 if seen.epoch is None or last.epoch is None else seen.epoch - last.epoch
        if seen.step == last.step and not self._ran_whole_epoch(seen, epochs):
            self._count_copy(seen.step)
            return 0
        if seen.step > last.step and epochs >= 0 and not (epochs and self._per_epoch):
            steps = self._forward(seen, epochs)
        else:
            steps = self._restart(seen, epochs)
        self.latest, self.reopened, self.unread = seen, False, 0
        self._ranks[seen.rank] = self._lap, seen.step
        self._count_copy(seen.step)
        return None if seen.kind is Kind.SAMPLES and steps != 1 else steps

    def _ran_whole_epoch(self, seen: Sighting, epochs: int) -> bool:
        if seen.kind in (Kind.BAR, Kind.BARE_BAR):
            return self.reopened and seen.step == seen.total
        return epochs > 0 or (epochs < 0 and seen.kind is Kind.KERAS_BAR)

    def _forward(self, seen: Sighting, epochs: int) -> int | None:
        steps = seen.step - self.latest.step
        if self.unread:
            # The unread lines may hide a restart, unless they are too few to have climbed back this far.
            climb = steps + (seen.total or self.latest.step)
            lines_per_step = max(1, sum(self._copies.values()) / max(1, len(self._copies)))
            most_steps = (self.unread / lines_per_step + 1) * max(1, self.stride)
            self._copies.clear()
            return steps if most_steps < climb or (seen.epoch is not None and not epochs) else None
        replayed, self._replaying = self._replaying and self._copies.get(self.latest.step, 0) > 1, False
        if replayed:
            return None  # the same steps twice over, in order: that may have been a short loop and not a second rank
        if self._lap_ended_at is not None and steps > self.stride and seen.step == self._lap_ended_at + self.stride:
            self._lap_ended_at = None
            return None  # the restart was a rank far behind, and this is the leading one again
        self.stride = steps
        return steps

    def _restart(self, seen: Sighting, epochs: int) -> int | None:
        last = self.latest
        if self.unread:
            whole = epochs > 0
        elif epochs:
            whole = epochs == 1 and (self.finished or not self.stride)
        else:
            whole = seen.epoch is None and self.finished and (self.is_bar or seen.step <= max(1, self.stride))
        self._per_epoch = epochs > 0
        self._lap += 1
        self._lap_ended_at = last.step
        self._copies.clear()
        if whole and last.total:
            steps = max(1, epochs) * last.total - last.step + seen.step
            return steps if 0 < steps < 2**63 else None
        every_step_is_printed = self.stride == 1 and seen.step == self._first_step <= 1 and not self.unread
        return 1 if epochs == 1 and every_step_is_printed and not last.total else None

    def _trails(self, seen: Sighting) -> bool:
        """Whether this is a slower rank's report of a step that is already counted."""
        last = self.latest
        if seen.rank is not None and (len(self._ranks) > 1 or seen.rank not in self._ranks):
            return self._named_rank_trails(seen)
        if seen.epoch is not None and last.epoch is not None and seen.epoch != last.epoch:
            return seen.epoch == last.epoch - 1 and seen.kind is not Kind.KERAS_BAR and self._is_recent(seen.step)
        if seen.step > last.step:
            return self._most_copies > 1 and seen.epoch is None and self._ends_last_lap(seen.step)
        if seen.step == last.step or self.unread:
            return False
        behind = last.step - seen.step
        if self.is_bar:
            return not self.reopened and behind < (last.total or last.step) / 2
        if self.finished and seen.step <= self._first_step and seen.epoch is None and self._most_copies == 1:
            return False
        if behind <= _USUAL_LAG * self.stride or 0 < self._copies.get(seen.step, 0) < self._most_copies:
            self._replaying |= self._most_copies == 1 and behind > self.stride
            self._count_copy(seen.step)
            return True
        return False

    def _named_rank_trails(self, seen: Sighting) -> bool:
        if len(self._ranks) > _MOST_REMEMBERED:
            self._ranks.clear()
        lap, step = self._ranks.get(seen.rank, (self._lap, -1))
        lap += seen.step < step
        self._ranks[seen.rank] = lap, seen.step
        last = self.latest
        if seen.epoch is not None and last.epoch is not None and lap <= self._lap:
            return (seen.epoch, seen.step) <= (last.epoch, last.step)
        return (lap, seen.step) <= (self._lap, last.step)

    def _is_recent(self, step: int) -> bool:
        """Whether a step of the epoch before is near enough its end to be a slower rank's, and not a new run's."""
        return step > self._first_step or step == self._lap_ended_at

    def _ends_last_lap(self, step: int) -> bool:
        ended_at, ahead = self._lap_ended_at, step - self.latest.step
        if ended_at is None or self.unread or ahead <= self.stride or step > ended_at:
            return False
        return ended_at - step < ahead

    def _count_copy(self, step: int) -> None:
        if self.is_bar:  # a redraw is not another rank
            return
        if len(self._copies) > _MOST_REMEMBERED:
            self._copies.clear()
        self._copies[step] = copies = self._copies.get(step, 0) + 1
        self._most_copies = max(self._most_copies, copies)
