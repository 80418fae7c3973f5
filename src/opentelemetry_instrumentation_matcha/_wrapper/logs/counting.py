"""Works out how many steps a line stands for, given the lines before it.

A job may print several counts, such as a bar for each epoch and lines with a global step. Each has a `_Counter`, which
follows it through repeats, lagging ranks and restarts. `StepCounting` lets one of them lead at a time, so that no step
is counted twice. Throughout, an advance of None means that the number of steps cannot be known.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ..._steps.log_lines import Guess
from .classify import NO_STEP, PAUSES, TRAINING_BARS, Entry, Kind, has_explicit_training_loss

_MAX_LOOPS = 32  # these two keep memory flat, whatever is printed
_MAX_REMEMBERED = 4096
_MOVES_TO_LEAD = 2  # while the leader stands still; one could be a stray line
_MOVES_TO_LEAD_AGAIN = 8  # more, so that two counts of similar pace do not keep changing places
_MUCH_SLOWER = 3  # a training step is slower than an item of data by this, and validation than training is not
_FASTEST_STEP_S = 0.001  # a bare bar that is faster goes over data, whatever is printed after it
_FASTEST_LIKELY_STEP_S = 0.005  # and one that is faster than this probably does, unless it comes round again
_USUAL_LAG = 2  # lines by which a rank may trail before anything has shown that there are several

_TQDM_BARS = (Kind.BAR, Kind.BARE_BAR)  # which are drawn at zero before their first step
_COUNTED = (Kind.STEP, Kind.SAMPLES, *_TQDM_BARS)


class Progress(NamedTuple):
    """What an entry means for the count of steps. The fields are those of `LogReport`."""

    step: int | None = None
    advance: int | None = None
    pause: bool = False
    resumed: bool = False
    guess: Guess | None = None


_NO_PROGRESS = Progress()


class StepCounting:
    """Follows all of a job's counts, and believes one of them at a time."""

    def __init__(self) -> None:
        self._loops: dict[tuple[str, int | None], _Loop] = {}  # by the name and total of their counts
        self._leader: _Loop | None = None
        self._last_bar: _Loop | None = None
        self._keras_epoch: int | None = None
        self._last_loss_pair: int | None = None
        self._under_epochs_bar = False
        self._has_guessed = False
        self._paused = False  # an evaluation or a checkpoint has come since the last step
        self._paused_directly = False  # and no unreported step came before it

    def follow(self, entry: Entry) -> Progress:
        """Takes the next entry of the job's output."""
        if entry.kind is Kind.INNER_BAR and self._under_epochs_bar:
            entry = entry._replace(kind=Kind.BARE_BAR)
        is_pause = entry.kind in PAUSES or entry.kind is Kind.LOSS_PAIR or self._opens_epoch(entry)
        if entry.metrics and self._last_bar:
            self._last_bar.see_beside(entry)
        progress = self._dispatch(entry)
        if progress.step is None:
            return Progress(pause=True) if is_pause and self._begin_pause(entry) else progress
        if progress.advance != 0 and self._end_pause(progress.advance):
            return progress._replace(resumed=True)
        return progress

    def skip(self, lines: int) -> None:
        """Notes that some lines, which may have been steps, will not be parsed."""
        self._end_pause(None)
        for loop in self._loops.values():
            loop.counter.skipped += lines

    def _dispatch(self, entry: Entry) -> Progress:
        if entry.kind in _COUNTED:
            return self._count(entry)
        if entry.kind is Kind.KERAS_BAR:
            return self._count_keras_bar(entry._replace(epoch=self._keras_epoch))
        if entry.kind is Kind.LOSS_PAIR:
            return self._count_loss_pair(entry._replace(name="loss pair"))
        if entry.kind is Kind.BAR_METRICS and self._last_bar and not self._last_bar.went_over_data:
            self._last_bar.trains = True
            return Progress(self._last_bar.counter.latest.step, 0)
        if entry.kind is Kind.SCORES and self._last_bar and self._last_bar.counter.finished:
            self._last_bar.scored |= has_explicit_training_loss(entry.metrics)
        elif entry.kind is Kind.EPOCH_HEADING:
            self._keras_epoch = entry.epoch
        elif entry.kind is Kind.EPOCHS_BAR:
            self._under_epochs_bar = True
        return _NO_PROGRESS

    def _count_keras_bar(self, entry: Entry) -> Progress:
        last = self._leader.counter.latest if self._leader else None
        if last and last.kind is Kind.KERAS_BAR and last.epoch == entry.epoch is not None and last.step == last.total:
            return _NO_PROGRESS  # the epoch is over and no other has begun: this is `evaluate`
        return self._count(entry)

    def _count_loss_pair(self, entry: Entry) -> Progress:
        """Counts nanoGPT's evaluation line from its second appearance, if the job prints no other steps."""
        earlier, self._last_loss_pair = self._last_loss_pair, entry.step
        if earlier in (None, entry.step) or (self._leader and self._leader.counter.latest.kind is not Kind.LOSS_PAIR):
            return _NO_PROGRESS
        return self._count(entry)

    def _count(self, entry: Entry) -> Progress:
        loop = self._loops.get((entry.name, entry.total))
        if entry.kind in _TQDM_BARS and not entry.step:
            if loop:
                loop.counter.reopened = True
            elif self._last_bar and self._last_bar.is_in_doubt and self._last_bar.counter.at_end:
                self._last_bar = None  # a loss from now on is the new bar's
            return _NO_PROGRESS
        if loop:
            advance = self._continue_loop(loop, entry)
        else:
            loop = self._add_loop(entry)
            advance = self._begin_loop(loop, entry)
        if loop.counter.is_bar:
            self._last_bar = loop
        elif loop is self._leader:
            self._last_bar = None
        beside_a_bar = self._leader is not loop and self._leader and self._leader.counter.is_bar
        return _NO_PROGRESS if beside_a_bar and not loop.trains else Progress(entry.step, advance, guess=loop.guess)

    # Which loop leads

    def _add_loop(self, entry: Entry) -> _Loop:
        if len(self._loops) >= _MAX_LOOPS:
            self._loops.pop(next(key for key, loop in self._loops.items() if loop is not self._leader)).decide(False)
        loop = _Loop(_Counter(entry), trains=entry.kind is not Kind.BARE_BAR, nested=entry.nested)
        if not loop.trains:
            loop.guess, self._has_guessed = Guess(), True
        self._loops[entry.name, entry.total] = loop
        return loop

    def _begin_loop(self, loop: _Loop, entry: Entry) -> int | None:
        """Gives the advance of a loop's first line, which is 0 unless the loop takes the lead."""
        leader = self._leader
        if not leader:
            return self._lead(loop, None)
        old, new = leader.counter, loop.counter
        if old.finished and not leader.trains:
            encloses = leader.nested and not loop.nested
            if loop.trains or not (leader.repeats or encloses or loop.could_validate(leader)):
                return self._lead(loop, None)  # that bar was probably preparing data
        if old.is_bar and not new.is_bar:
            loop.backlog = max(0, leader.counted + 1 - entry.step)
        elif loop.trains and old.is_bar == new.is_bar and entry.step != old.latest.step:
            if not new.is_bar and entry.step == old.latest.step + (old.stride or 1) and entry.epoch == old.latest.epoch:
                return self._lead(loop, entry.step - old.latest.step)  # the same count in other words
            if old.finished:
                return self._lead(loop, None)
        return 0

    def _continue_loop(self, loop: _Loop, entry: Entry) -> int | None:
        """Gives the advance of a loop's later line, which is 0 unless the loop has or takes the lead."""
        leader, is_bare = self._leader, entry.kind is Kind.BARE_BAR
        is_epoch_loop = is_bare and self._is_epoch_loop(loop)
        loop.repeats |= is_epoch_loop
        loop.trains |= not is_bare
        if loop.guess and not is_bare:
            loop.decide(not (loop.counter.reopened and loop.counter.finished))  # else that was a pass over the data
            loop.guess = None
        advance = loop.counter.advance(entry)
        if loop is leader:
            return 0 if advance == 0 else self._lead(loop, advance)
        if is_epoch_loop:
            return self._lead(loop, None)
        if advance == 0 or (not loop.trains and leader and leader.established):
            return 0
        if loop.backlog > 0 and not (leader and leader.is_in_doubt):
            loop.backlog -= advance or 0
            return 0
        loop.moves += 1
        if loop.moves < loop.moves_to_lead:
            return 0
        if leader and leader.counted:
            leader.moves_to_lead = _MOVES_TO_LEAD_AGAIN
        return self._lead(loop, None)

    def _is_epoch_loop(self, loop: _Loop) -> bool:
        """Whether a bare bar has started again, and no other has a better claim to be training."""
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
        if self._has_guessed:
            self._revise_guesses(leader, advance)
        for loop in self._loops.values():
            loop.moves = 0
            if leader.counter.is_bar and not loop.counter.is_bar:
                loop.backlog += advance or 0
        return advance

    def _revise_guesses(self, leader: _Loop, advance: int | None) -> None:
        """Believes the bare bar that leads at the pace of training, until a surer count takes over from it."""
        others = [loop for loop in self._loops.values() if loop is not leader]
        if leader.guess and leader.guess.is_final and not leader.guess.trains:
            leader.guess = Guess()  # another bar, with the total of one that went over data
        if leader.guess and leader.is_in_doubt:
            leader.guess.trains = leader.has_pace_of_training
            if advance and any(loop.trains and loop.moves and loop.established for loop in others):
                leader.decide(True)  # it goes on moving between step lines
        if not leader.established or (leader.guess and not leader.guess.trains):
            return
        for loop in others:
            if loop.guess and loop.is_in_doubt:
                if leader.counted and not leader.is_in_doubt:
                    loop.decide(False)
                elif leader.counter.is_bar or abs(leader.counter.latest.step - loop.counter.latest.step) > 1:
                    loop.guess.trains = False  # but not for one line that sums the bar up

    # Evaluations and checkpoints, whose time can be left out of the steps that follow them

    def _opens_epoch(self, entry: Entry) -> bool:
        """Whether the leading bar is back at zero, which ends whatever the job does between epochs."""
        if entry.step or entry.kind not in _TQDM_BARS:
            return False
        loop = self._loops.get((entry.name, entry.total))
        return loop is not None and loop is self._leader and loop.counter.at_end and not loop.counter.reopened

    def _begin_pause(self, entry: Entry) -> bool:
        """Notes a pause, and says whether training may turn out to have gone on from this line."""
        if not self._leader:
            return False
        counter = self._leader.counter
        last = counter.latest
        named = entry.step if entry.total in (None, last.total) else NO_STEP  # `eval 10/50` counts its own batches
        if entry.kind is Kind.CHECKPOINT and NO_STEP < named < last.step and not counter.at_end:
            return False  # it was written in the background
        directly = named == last.step or counter.at_end
        if self._paused_directly and not directly:
            return False
        self._paused, self._paused_directly = True, directly
        return True

    def _end_pause(self, advance: int | None) -> bool:
        """Ends any pause, and says whether these steps all ran after it."""
        resumed = self._paused and advance is not None and (self._paused_directly or advance == 1)
        self._paused = self._paused_directly = False
        return resumed


@dataclass
class _Loop:
    """One of the job's counts, and its claim to be the count of training steps."""

    counter: _Counter
    trains: bool  # False for a bare bar, until a loss is printed beside it
    nested: bool
    repeats: bool = False  # it is the epoch loop, as far as bare bars can show
    scored: bool = False  # a training loss was printed after it
    counted: int = 0  # steps reported while it led
    backlog: int = 0  # steps that a leading bar has reported and these lines, perhaps buffered, have not reached
    moves: int = 1  # since the leader last moved
    moves_to_lead: int = _MOVES_TO_LEAD
    guess: Guess | None = None  # of a bare bar

    @property
    def is_in_doubt(self) -> bool:
        """Whether its steps can still be taken back."""
        return self.guess is not None and not self.guess.is_final

    @property
    def has_pace_of_training(self) -> bool:
        """Whether it is slow enough, or shows no rate."""
        fastest_s = _FASTEST_STEP_S if self.repeats else _FASTEST_LIKELY_STEP_S
        return not 0 < self.counter.latest.seconds_per_count < fastest_s

    @property
    def went_over_data(self) -> bool:
        """Whether it has ended, and was too fast for any training."""
        return self.is_in_doubt and self.counter.at_end and 0 < self.counter.latest.seconds_per_count < _FASTEST_STEP_S

    def decide(self, trains: bool) -> None:
        """Ends any doubt about a bare bar."""
        if self.guess and self.is_in_doubt:
            self.guess.trains, self.guess.is_final = trains, True

    def see_beside(self, entry: Entry) -> None:
        """Takes a line with metrics that follows this bar, and may show that it trains."""
        if self.is_in_doubt and entry.kind in (Kind.BAR_METRICS, Kind.SCORES, Kind.EVALUATION):
            is_its_loss = entry.kind is Kind.BAR_METRICS or has_explicit_training_loss(entry.metrics)
            if (is_its_loss or self.repeats) and entry.step <= 0 and not self.went_over_data:
                self.decide(True)

    @property
    def established(self) -> bool:
        """Whether it is more than one stray line."""
        return bool(self.counted or self.counter.is_bar or self.counter.latest.metrics)

    def could_validate(self, other: _Loop) -> bool:
        """Whether this bare bar looks like the validation that goes with another."""
        own, others = self.counter.latest, other.counter.latest
        if self.has_pace_of_training and not (other.has_pace_of_training or other.scored):
            return False
        shorter = (own.total or 0) < (others.total or 0)
        return other.scored or (shorter and own.seconds_per_count <= _MUCH_SLOWER * others.seconds_per_count)


class _Counter:
    """Follows one printed count through repeats, lagging ranks and restarts."""

    def __init__(self, first: Entry) -> None:
        self.latest = first  # the furthest that any rank has got
        self.is_bar = first.kind in TRAINING_BARS
        self.stride = 0  # steps between lines; 0 until known
        self.reopened = False  # the bar has been drawn at zero since it last moved
        self.skipped = 0  # lines left unparsed since it last moved
        self._first_step = first.step
        self._restarts_each_epoch = False
        self._restarts = 0
        self._restarted_from: int | None = None  # the step that it had reached before the last restart
        self._ranks = {first.rank: (0, first.step)}  # each rank's restarts and step
        self._copies = {first.step: 1}  # how often each step was printed since the last restart
        self._most_copies = 1  # the number of ranks, as far as copies have shown
        self._replaying = False  # steps are repeating, and nothing yet shows that ranks are the cause

    @property
    def finished(self) -> bool:
        """Whether the loop could have reached its total without another line."""
        total = self.latest.total
        slack = 2 * self.stride if self.is_bar else self.stride  # a bar's stride varies
        return total is not None and total - self.latest.step <= max(1, slack)

    @property
    def at_end(self) -> bool:
        """Whether the last line was of the loop's very last step."""
        counts_from_zero = self._first_step == 0
        return self.latest.total in (self.latest.step, self.latest.step + counts_from_zero)

    def advance(self, entry: Entry) -> int | None:
        """Takes the count's next entry, and gives the steps done since the one before."""
        if self._trails(entry):
            return 0
        last = self.latest
        epochs = 0 if entry.epoch is None or last.epoch is None else entry.epoch - last.epoch
        if entry.step == last.step and not self._ran_whole_epoch(entry, epochs):
            self._count_copy(entry.step)
            return 0
        if entry.step > last.step and epochs >= 0 and not (epochs and self._restarts_each_epoch):
            steps = self._go_forward(entry, epochs)
        else:
            steps = self._restart(entry, epochs)
        self.latest, self.reopened, self.skipped = entry, False, 0
        self._ranks[entry.rank] = self._restarts, entry.step
        self._count_copy(entry.step)
        return None if entry.kind is Kind.SAMPLES and steps != 1 else steps

    def _ran_whole_epoch(self, entry: Entry, epochs: int) -> bool:
        if entry.kind in _TQDM_BARS:
            return self.reopened and entry.step == entry.total
        return epochs > 0 or (epochs < 0 and entry.kind is Kind.KERAS_BAR)

    def _go_forward(self, entry: Entry, epochs: int) -> int | None:
        steps = entry.step - self.latest.step
        if self.skipped:
            # The skipped lines may hide a restart, unless they are too few to have climbed back this far.
            climb = steps + (entry.total or self.latest.step)
            lines_per_step = max(1, sum(self._copies.values()) / max(1, len(self._copies)))
            most_steps = (self.skipped / lines_per_step + 1) * max(1, self.stride)
            self._copies.clear()
            return steps if most_steps < climb or (entry.epoch is not None and not epochs) else None
        replayed, self._replaying = self._replaying and self._copies.get(self.latest.step, 0) > 1, False
        if replayed:
            return None  # the same steps twice over, in order: that may have been a short loop and not a second rank
        if steps > self.stride and entry.step - self.stride == self._restarted_from:
            self._restarted_from = None
            return None  # the restart was a rank far behind, and this is the leading one again
        self.stride = steps
        return steps

    def _restart(self, entry: Entry, epochs: int) -> int | None:
        last = self.latest
        if self.skipped:
            ran_to_total = epochs > 0
        elif epochs:
            ran_to_total = epochs == 1 and (self.finished or not self.stride)
        else:
            ran_to_total = entry.epoch is None and self.finished and (self.is_bar or entry.step <= max(1, self.stride))
        self._restarts_each_epoch = epochs > 0
        self._restarts += 1
        self._restarted_from = last.step
        self._copies.clear()
        if ran_to_total and last.total:
            steps = max(1, epochs) * last.total - last.step + entry.step
            return steps if 0 < steps < 2**63 else None
        every_step_is_printed = self.stride == 1 and entry.step == self._first_step <= 1 and not self.skipped
        return 1 if epochs == 1 and every_step_is_printed and not last.total else None

    def _trails(self, entry: Entry) -> bool:
        """Whether this is a slower rank's line for a step that is already counted."""
        last = self.latest
        if entry.rank is not None and (len(self._ranks) > 1 or entry.rank not in self._ranks):
            return self._named_rank_trails(entry)
        if entry.epoch is not None and last.epoch is not None and entry.epoch != last.epoch:
            is_late_in_epoch = entry.step > self._first_step or entry.step == self._restarted_from  # else a new run
            return entry.epoch == last.epoch - 1 and entry.kind is not Kind.KERAS_BAR and is_late_in_epoch
        if entry.step > last.step:
            return self._most_copies > 1 and entry.epoch is None and self._is_from_before_restart(entry.step)
        if entry.step == last.step or self.skipped:
            return False
        behind = last.step - entry.step
        if self.is_bar:
            return not self.reopened and behind < (last.total or last.step) / 2
        if self.finished and entry.step <= self._first_step and entry.epoch is None and self._most_copies == 1:
            return False
        if behind <= _USUAL_LAG * self.stride or 0 < self._copies.get(entry.step, 0) < self._most_copies:
            self._replaying |= self._most_copies == 1 and behind > self.stride
            self._count_copy(entry.step)
            return True
        return False

    def _named_rank_trails(self, entry: Entry) -> bool:
        if len(self._ranks) > _MAX_REMEMBERED:
            self._ranks.clear()
        restarts, step = self._ranks.get(entry.rank, (self._restarts, -1))
        restarts += entry.step < step
        self._ranks[entry.rank] = restarts, entry.step
        last = self.latest
        if entry.epoch is not None and last.epoch is not None and restarts <= self._restarts:
            return (entry.epoch, entry.step) <= (last.epoch, last.step)
        return (restarts, entry.step) <= (self._restarts, last.step)

    def _is_from_before_restart(self, step: int) -> bool:
        """Whether a step is nearer to where the count restarted from than to where it is now."""
        reached, ahead = self._restarted_from, step - self.latest.step
        return reached is not None and not self.skipped and ahead > self.stride and 0 <= reached - step < ahead

    def _count_copy(self, step: int) -> None:
        if self.is_bar:  # a redraw is not another rank
            return
        if len(self._copies) > _MAX_REMEMBERED:
            self._copies.clear()
        self._copies[step] = copies = self._copies.get(step, 0) + 1
        self._most_copies = max(self._most_copies, copies)
