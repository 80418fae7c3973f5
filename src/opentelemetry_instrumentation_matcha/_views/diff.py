"""Shows a comparison of runs: two side by side, more as a sweep, or any number as JSON.

People parse both forms. So the tables keep usematcha's rows and columns in their places, whatever the terminal's width,
and ours come after them; and the JSON may gain fields, but none may change.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from .._analysis.attempts import AttemptSummary
from .._analysis.comparison import BATCHES, MIN_STEPS, Change, percent_change
from .._analysis.summary import RunSummary, Split
from . import figures
from .caveats import caveats, describe_missing, ending
from .document import Block, Lines, cell_width
from .figures import AT_LEAST, UNKNOWN, or_unknown

_PAIR_WIDTHS = (22, 26, 26, 14, 9)  # usematcha's columns, as are the next two
_SWEEP_LABEL_WIDTH = 16
_SWEEP_GAP = 2
# Words in a logged value's name that tell which end of its row is the best.
_LOWER_WINS = ("loss", "time", "ms", "latency")
_HIGHER_WINS = ("acc", "mfu", "throughput", "tokens")
_SMALLEST_DEVIATION_PCT = 1.0  # a change relative to less than this is noise
_GPU_MODEL = re.compile(r"\b(RTX ?\d{4}\w*|(G[BH]|MI|[ABHLPTV])\d{1,4}[AGSX]?)\b")

_Row = str | list[str]  # a heading or a blank line, or a label and its cells
_Choice = Callable[[list[float]], float]


class _Figure(NamedTuple):
    """One run's figure in a row of a table."""

    value: float | None
    is_lower_bound: bool = False


def diff_document(runs: Mapping[str, RunSummary]) -> Block:
    """Lays out named runs, of which the first is the baseline."""
    return Lines(*(_side_by_side(runs) if len(runs) == 2 else _sweep(runs)))


def diff_json(runs: Mapping[str, RunSummary]) -> dict[str, object]:
    """Returns the figures of named runs, and how each differs from the first."""
    baseline = next(iter(runs.values()))
    entries = [
        run_fields(name, run) | {"change": None if run is baseline else _change_fields(Change.between(baseline, run))}
        for name, run in runs.items()
    ]
    return {"runs": entries}


def run_fields(name: str, run: RunSummary) -> dict[str, object]:
    """Returns the JSON fields of one run, which a report has too."""
    split, deviation = run.split, run.steps.max_gpu_deviation
    return {
        "name": name,
        "run_id": run.run_id,
        "hostnames": run.hostnames,
        "gpu_names": run.gpu_names,
        "labels": run.labels,
        "energy_source": run.energy_source,
        "finished": run.finished,
        "duration_s": tidy(run.duration_s),
        "total_energy_j": tidy(run.total_energy_j),
        "total_is_lower_bound": run.total_is_lower_bound,
        "avg_power_w": tidy(run.avg_power_w),
        "peak_power_w": tidy(run.peak_power_w),
        "total_steps": run.steps.total_steps,
        "energy_per_step_j": tidy(run.energy_per_step_j),
        "startup_energy_j": tidy(split.startup_j if split else None),
        "steps_energy_j": tidy(split.steps_j if split else None),
        "rest_energy_j": tidy(split.rest_j if split else None),
        "train_metrics": {name: float(f"{median:.15g}") for name, median in run.metric_medians.items()},
        "max_gpu_deviation_pct": tidy(None if deviation is None else round(deviation * 100, 3)),
        "attempts": list(map(_attempt_fields, run.attempts)),
        "may_be_an_attempt": run.may_be_an_attempt,
        "missing_records": [{"kind": one.kind, "text": describe_missing(one)} for one in run.missing],
        "clock_jumps": run.clock_jumps,
    }


def tidy(value: float | None) -> float | None:
    """Rounds away the last digits of a figure, which only arithmetic put there."""
    return None if value is None else round(float(value), 6)


def _attempt_fields(attempt: AttemptSummary) -> dict[str, object]:
    return {
        "attempt": attempt.number,
        "started_at": figures.utc(attempt.started_at).isoformat(timespec="seconds").replace("+00:00", "Z"),
        "hostnames": attempt.hostnames,
        "energy_j": tidy(attempt.energy_j),
        "duration_s": tidy(attempt.duration_s),
        "total_steps": attempt.total_steps,
        "repeated_steps": attempt.repeated_steps,
        "ending": attempt.ending,
        "ended_by": attempt.ended_by,
        "exit_code": attempt.exit_code,
    }


def _change_fields(change: Change) -> dict[str, object]:
    return {
        "total_energy_pct": tidy(change.total_energy_pct),
        "energy_per_step_pct": tidy(change.energy_per_step_pct),
        "noise_pct": tidy(change.noise_pct),
        "stands_out": change.stands_out,
    }


def _side_by_side(runs: Mapping[str, RunSummary]) -> list[str]:
    pair = list(runs.values())
    rows: list[_Row] = [["", "baseline", "candidate", "delta", "pct"], "-" * sum(_PAIR_WIDTHS)]
    rows += [
        ["run_id", *(_clip(or_unknown(run.run_id)) for run in pair)],
        ["hostname", *(_clip(_hosts(run)) for run in pair)],
        ["gpus", *(_clip(_gpus(run)) for run in pair)],
        ["energy_source", *(_clip(or_unknown(run.energy_source)) for run in pair)],
        "",
        _pair_row("duration", _durations(pair), 1, "s"),
        _pair_row("total energy", _totals(pair), 0, " J"),
        _pair_row("  (Wh)", _totals(pair, per=3600), 3, " Wh"),
        _pair_row("avg power", [_Figure(run.avg_power_w) for run in pair], 0, " W"),
        _pair_row("peak power", [_Figure(run.peak_power_w) for run in pair], 0, " W"),
        _pair_row("total steps", _step_counts(pair), 0),
        _pair_row("energy/step", _per_step(pair), 1, " J"),
    ]
    medians = [_pair_row(label, values, 3) for label, values in _medians(pair)]
    rows += _section("train metrics (median across steps):", medians)
    if deviations := _deviations(pair):
        row = _pair_row("  max deviation", deviations, 1, "%")
        is_meaningful = (deviations[0].value or 0) >= _SMALLEST_DEVIATION_PCT
        rows += _section("straggler signal (max |per-gpu deviation from median|):", [row if is_meaningful else row[:4]])
    rows += _section("where the energy went:", [_pair_row(label, parts, 0, " J") for label, parts in _split(pair)])
    if (change := Change.between(*pair)).energy_per_step_pct is not None:
        rows += ["", _verdict(change)]
    by_role = dict(zip(("baseline", "candidate"), pair, strict=True))
    return _lay_out(rows, _PAIR_WIDTHS) + _attempts(by_role) + _notes(by_role)


def _sweep(runs: Mapping[str, RunSummary]) -> list[str]:
    every = list(runs.values())
    header = ["", *map(or_unknown, runs)]
    rows: list[_Row] = [
        ["gpus", *map(_gpus, every)],
        ["hostname", *map(_hosts, every)],
        "",
        _sweep_row("duration (s)", _durations(every), 1, min),
        _sweep_row("total energy", _totals(every), None, min),
        _sweep_row("total energy (Wh)", _totals(every, per=3600), 2, min),
        _sweep_row("avg power (W)", [_Figure(run.avg_power_w) for run in every], 0, min),
        _sweep_row("peak power (W)", [_Figure(run.peak_power_w) for run in every], 0, min),
        _sweep_row("total steps", _step_counts(every), 0, max),
        _sweep_row("energy/step (J)", _per_step(every), 1, min),
    ]
    medians = [_sweep_row(label, values, 3, _best_metric(label)) for label, values in _medians(every)]
    rows += _section("train metrics (median):", medians)
    if deviations := _deviations(every):
        rows += _section("straggler signal:", [_sweep_row("  max deviation (%)", deviations, 1, min)])
    rows += _section("where the energy went:", [_sweep_row(label, parts, None, None) for label, parts in _split(every)])
    rows += _section("change per step, against the first run:", _sweep_changes(every))
    columns = zip(header, *(row for row in rows if isinstance(row, list)), strict=True)
    widths = [max(map(cell_width, column)) + _SWEEP_GAP for column in columns]
    widths[0] = max(widths[0], _SWEEP_LABEL_WIDTH + _SWEEP_GAP)
    return [
        *_lay_out([header, "-" * sum(widths), *rows], widths),
        *_attempts(runs),
        *_notes(runs),
        "",
        "* = best in row",
    ]


def _durations(runs: Sequence[RunSummary]) -> list[_Figure]:
    return [_Figure(run.duration_s, not run.finished) for run in runs]


def _totals(runs: Sequence[RunSummary], per: float = 1) -> list[_Figure]:
    return [_Figure(run.total_energy_j and run.total_energy_j / per, run.total_is_lower_bound) for run in runs]


def _step_counts(runs: Sequence[RunSummary]) -> list[_Figure]:
    return [_Figure(run.steps.total_steps, run.lacks_steps) for run in runs]


def _per_step(runs: Sequence[RunSummary]) -> list[_Figure]:
    is_comparable = all(run.missing_ranks == runs[0].missing_ranks for run in runs)
    return [_Figure(run.energy_per_step_j, bool(run.missing_ranks) and not is_comparable) for run in runs]


def _medians(runs: Sequence[RunSummary]) -> Iterator[tuple[str, list[_Figure]]]:
    for name in sorted({name for run in runs for name in run.metric_medians}):
        yield f"  {or_unknown(name)}", [_Figure(run.metric_medians.get(name)) for run in runs]


def _deviations(runs: Sequence[RunSummary]) -> list[_Figure]:
    found = [run.steps.max_gpu_deviation for run in runs]
    values = [_Figure(None if deviation is None else round(deviation * 100, 1)) for deviation in found]
    return values if any(deviation is not None for deviation in found) else []


def _split(runs: Sequence[RunSummary]) -> list[tuple[str, list[_Figure]]]:
    """Splits the totals in three parts if every run has them, so that a row means the same in each column."""
    in_three = all(run.split.startup_j is not None for run in runs if run.split)

    def parts(split: Split) -> dict[str, float]:
        startup_j = split.startup_j or 0.0
        if in_three:
            return {"  start-up": startup_j, "  in steps": split.steps_j, "  the rest": split.rest_j}
        return {"  in steps": split.steps_j, "  outside steps": startup_j + split.rest_j}

    columns = [parts(run.split) if run.split else {} for run in runs]
    labels = max(columns, key=len)
    return [(label, [_Figure(round(one[label], 1) if one else None) for one in columns]) for label in labels]


def _texts(values: Sequence[_Figure], show: Callable[[float], str]) -> list[str]:
    return [UNKNOWN if value is None else AT_LEAST * is_bound + show(value) for value, is_bound in values]


def _pair_row(label: str, values: Sequence[_Figure], usual_decimals: int, unit: str = "") -> list[str]:
    decimals = figures.fixed_decimals((figure.value for figure in values), usual_decimals)
    row = [label, *_texts(values, lambda value: figures.fixed(value, decimals) + unit)]
    (before, before_is_bound), (after, after_is_bound) = values
    if before is None or after is None or before_is_bound or after_is_bound:
        return row
    delta, change = after - before, percent_change(before, after)
    if not round(delta, decimals):  # it must not read as 0 beside a percentage that does not
        delta = delta if change is None or round(change, 1) else 0.0
        decimals = figures.fixed_decimals([float(f"{delta:.0e}")], decimals)
    return [*row, figures.fixed(delta, decimals, "+") + unit, _percent(change)]


def _sweep_row(label: str, values: Sequence[_Figure], usual_decimals: int | None, best: _Choice | None) -> list[str]:
    """Stars the best of a row. Without decimals, the figures are joules that choose their own unit."""
    decimals = figures.fixed_decimals((figure.value for figure in values), usual_decimals or 0)
    show = figures.fixed_energy if usual_decimals is None else lambda value: figures.fixed(value, decimals)
    texts = _texts(values, show)
    exact = [value for value, is_bound in values if value is not None and not is_bound]
    # Runs that read the same are level, whatever their hidden digits.
    winner = show(best(exact)) if best and len(set(map(show, exact))) > 1 else None
    return [label, *(f"{text}*" if text == winner else text for text in texts)]


def _best_metric(name: str) -> _Choice | None:
    if any(word in name.lower() for word in _LOWER_WINS):
        return min
    return max if any(word in name.lower() for word in _HIGHER_WINS) else None


def _sweep_changes(runs: Sequence[RunSummary]) -> list[list[str]]:
    changes = [Change.between(runs[0], run) for run in runs[1:]]
    if all(change.energy_per_step_pct is None for change in changes):
        return []
    answers = {True: "yes", False: "no", None: "too few steps"}
    amounts = [_percent(one.energy_per_step_pct) or UNKNOWN for one in changes]
    verdicts = [UNKNOWN if one.energy_per_step_pct is None else answers[one.stands_out] for one in changes]
    return [["  change", UNKNOWN, *amounts], ["  beyond noise", UNKNOWN, *verdicts]]


def _verdict(change: Change) -> str:
    opening = f"change per step: {_percent(change.energy_per_step_pct)}"
    if change.noise_pct is None:
        return f"{opening}, with too few steps to tell (it takes {MIN_STEPS} steps in {BATCHES} records)"
    finding = "stands out from" if change.stands_out else "is within"
    return f"{opening}, which {finding} the step-to-step noise of ±{change.noise_pct:.1f}%"


def _attempts(runs: Mapping[str, RunSummary]) -> list[str]:
    lines = [
        f"  {or_unknown(name)}, attempt {one.number}: "
        + ", ".join(
            [
                *_texts([_Figure(one.energy_j, one.is_lower_bound)], figures.fixed_energy),
                *_texts([_Figure(one.duration_s, one.is_lower_bound)], lambda seconds: f"{figures.fixed(seconds, 1)}s"),
                f"{one.total_steps} steps" + (f" ({one.repeated_steps} repeated)" if one.repeated_steps else ""),
                ending(one),
            ]
        )
        for name, run in runs.items()
        if len(run.attempts) > 1
        for one in run.attempts
    ]
    return ["", "attempts:", *lines] if lines else []


def _notes(runs: Mapping[str, RunSummary]) -> list[str]:
    notes = [f"  {or_unknown(name)}: {note}" for name, run in runs.items() for note in caveats(run)]
    return ["", "notes:", *notes] if notes else []


def _section(heading: str, rows: Sequence[_Row]) -> list[_Row]:
    return ["", heading, *rows] if rows else []


def _clip(text: str) -> str:
    return figures.clip_end(text, _PAIR_WIDTHS[1] - 1)


def _lay_out(rows: Sequence[_Row], widths: Sequence[int]) -> list[str]:
    """Sets cells in fixed columns. One that is too long pushes the next along, until there is room to catch up."""
    lines = []
    for row in rows:
        line, edge = "", 0
        for cell, width in zip([row] if isinstance(row, str) else row, widths, strict=False):
            edge += width
            line += f"{cell} "
            line += " " * (edge - cell_width(line))
        lines.append(line.rstrip())
    return lines


def _gpus(run: RunSummary) -> str:
    models = collections.Counter(found[0] if (found := _GPU_MODEL.search(name)) else name for name in run.gpu_names)
    return or_unknown(", ".join(f"{count}x {re.sub('^RTX ', 'RTX', model)}" for model, count in models.items()))


def _hosts(run: RunSummary) -> str:
    others = len(run.hostnames) - 1
    return or_unknown("".join(run.hostnames[:1])) + (f" (+{others})" if others > 0 else "")


def _percent(change: float | None) -> str:
    return "" if change is None else figures.change(change)
