"""What is worth a look in a run, in plain words with a figure. docs/report.md states every threshold."""

from __future__ import annotations

import collections
import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._views import figures as words
from ..peers import IDLE_UTILIZATION, median_gpu, straggles
from .gpus import Gpu, by_model
from .model import Report

_SHORTEST_WORK_S = 2.0  # readings are a second apart
_SOMETIMES = 0.25
_SHORTEST_IDLE_S = 10.0
_SLOWER_STEPS = 0.15
_SPELLS, _SHORTEST_SPELL_S, _SPELL_STRAGGLING, _SPELL_SHARE = 20, 5.0, 0.2, 0.2
_LEAST_RANK_STEPS = 10
_THROTTLED_SHARE, _THROTTLED_READINGS = 0.01, 2
_OUTSIDE_SHARE = 0.25
_UNWRITTEN_S = 6.0  # a killed job's last steps were not yet in its file
_DRIFT = 0.1
_OUTLIER_SHARE = 0.05
_MOST_OF_A_KIND = 3
_REASONS = {
    "hardware_slowdown": "a hardware slowdown",
    "software_thermal": "heat",
    "hardware_thermal": "heat",
    "power_brake": "the power brake",
}


class Finding(NamedTuple):
    kind: str
    headline: str
    evidence: str
    percent: float  # the figure behind it
    gpus: Sequence[Gpu] = ()


def findings_of(report: Report) -> list[Finding]:
    working_s = sum(end - start for start, end in report.working)
    idle: list[Finding] = []
    stragglers: list[Finding] = []
    for peers in by_model(report.gpus) if working_s >= _SHORTEST_WORK_S else ():
        idle += _idle(report, peers, working_s)
        # The mean of one that went silent is over another time than the others'.
        stragglers += _stragglers(report, [gpu for gpu in peers if not (gpu.is_idle or gpu.silent_share)])
    named = {gpu.key for finding in idle for gpu in finding.gpus}
    slow = []
    for finding in [*stragglers, *_slow_ranks(report)]:  # one finding for each cause
        if named.isdisjoint(keys := [gpu.key for gpu in finding.gpus]):
            slow.append(finding)
            named.update(keys)
    return [
        *_worst(list(_silent(report)), "stopped giving readings"),
        *_worst(idle, "sat idle"),
        *_worst(slow, "straggled"),
        *_worst(list(_throttled(report)), "were throttled"),
        *_outside_steps(report),
        *_drift(report),
        *_outliers(report),
    ]


def _worst(findings: list[Finding], verb: str) -> list[Finding]:
    """A large job can have hundreds of a kind, so all but the worst become one."""
    ordered = sorted(findings, key=lambda finding: -abs(finding.percent))
    if len(ordered) <= _MOST_OF_A_KIND + 1:
        return ordered
    others = ordered[_MOST_OF_A_KIND:]
    gpus = [gpu for finding in others for gpu in finding.gpus]
    evidence = f"{words.listed([_name(gpu) for gpu in gpus])}, with figures of up to {abs(others[0].percent):.0f}%."
    headline = f"{len(others)} more GPUs {verb}"
    return [*ordered[:_MOST_OF_A_KIND], others[0]._replace(headline=headline, evidence=evidence, gpus=gpus)]


def _name(gpu: Gpu) -> str:
    return words.clip(gpu.label, 48) + (f" (rank {gpu.ranks[0]})" if len(gpu.ranks) == 1 else "")


def _during(report: Report) -> str:
    return "training" if report.steps.curve.y else "the run"


def _silent(report: Report) -> Iterator[Finding]:
    for gpu in report.gpus:
        if share := gpu.silent_share:
            evidence = f"It gave none for {words.percent(share)} of the run. Check it with matcha doctor."
            yield Finding("sensor_lost", f"{_name(gpu)} stopped giving readings", evidence, 100 * share, [gpu])


def _idle(report: Report, peers: Sequence[Gpu], working_s: float) -> Iterator[Finding]:
    busiest_w = max(gpu.power_w or 0.0 for gpu in peers)
    for gpu in peers:
        share, drew = gpu.idle_share, words.power(gpu.power_w)
        seen_s = working_s * (1 - gpu.silent_share)
        if share and (gpu.is_idle or (share >= _SOMETIMES and share * seen_s >= _SHORTEST_IDLE_S)):
            evidence = f"Its utilisation was under {IDLE_UTILIZATION:.0%} for {share:.0%} of {_during(report)}"
            evidence += f", and it drew {drew} on average." if gpu.power_w else "."
        elif gpu.is_idle and gpu.power_w:
            share = 1 - gpu.power_w / busiest_w
            evidence = f"It drew {drew} during {_during(report)}, against {words.power(busiest_w)} for the busiest GPU."
        else:
            continue
        evidence += f" It used {words.energy(gpu.energy_j)} in all." if gpu.energy_j else ""
        headline = f"{_name(gpu)} sat idle" + ("" if gpu.is_idle else " for part of the time")
        yield Finding("idle_gpu", headline, evidence, 100 * share, [gpu])


def _stragglers(report: Report, peers: Sequence[Gpu]) -> Iterator[Finding]:
    reference = "the median GPU" if len(peers) > 2 else "the other GPU"
    spells = _odd_spells(report, peers)
    for gpu in peers:
        if gpu.power_w and gpu.median_power_w and straggles(gpu.deviation):
            own_w, usual_w, when = gpu.power_w, gpu.median_power_w, f"during {_during(report)}"
        elif gpu.key in spells:
            own_w, usual_w, share = spells[gpu.key]
            when = f"for {words.percent(share)} of {_during(report)}"
        else:
            continue
        change = own_w / usual_w - 1
        evidence = (
            f"It drew {words.percent(abs(change))} {'less' if change < 0 else 'more'} power than {reference} "
            f"{when}: {words.power(own_w)} against {words.power(usual_w)}.{_low_limit(gpu, peers)}"
        )
        yield Finding("straggler", f"{_name(gpu)} is a straggler", evidence, 100 * change, [gpu])


def _odd_spells(report: Report, peers: Sequence[Gpu]) -> dict[str, tuple[float, float, float]]:
    """For each GPU that was often off in one direction: its power then, the median's, and their share of the time."""
    length = max(_SHORTEST_SPELL_S, sum(end - start for start, end in report.working) / _SPELLS)
    spells = [
        spell
        for start, end in report.working
        if (count := round((end - start) / length))
        for spell in itertools.pairwise(start + (end - start) * edge / count for edge in range(count + 1))
    ]
    odd: dict[tuple[str, bool], list[tuple[float, float]]] = collections.defaultdict(list)
    for spell in spells:
        watts = {gpu.key: gpu.trace.mean_w([spell]) for gpu in peers if gpu.trace}
        median_w = median_gpu(watts.values())
        for key, own_w in watts.items():
            if own_w and median_w and abs(own_w / median_w - 1) >= _SPELL_STRAGGLING:
                odd[key, own_w < median_w].append((own_w, median_w))
    return {
        key: (statistics.fmean(w for w, _ in pairs), statistics.fmean(w for _, w in pairs), len(pairs) / len(spells))
        for (key, _), pairs in odd.items()
        if len(pairs) >= max(2, _SPELL_SHARE * len(spells))
    }


def _low_limit(gpu: Gpu, peers: Sequence[Gpu]) -> str:
    usual_w = median_gpu(peer.power_limit_w for peer in peers)
    if gpu.power_limit_w and usual_w and gpu.power_limit_w < usual_w:
        return f" Its power limit is {words.power(gpu.power_limit_w)}, against {words.power(usual_w)}."
    return ""


def _slow_ranks(report: Report) -> Iterator[Finding]:
    timed = {
        rank: rank.seconds_per_step
        for rank in report.ranks
        if rank.seconds_per_step and rank.steps >= _LEAST_RANK_STEPS
    }
    usual_s = statistics.median_low(timed.values()) if timed else 0.0
    for rank, seconds in timed.items():
        if (change := seconds / usual_s - 1) >= _SLOWER_STEPS:
            gpus = [gpu for gpu in report.gpus if gpu.key in rank.gpu_keys]
            name = _name(gpus[0]) if len(gpus) == 1 and len(gpus[0].ranks) == 1 else f"Rank {rank.rank}"
            evidence = (
                f"Its steps took {words.percent(change)} longer than the median rank's: "
                f"{words.duration(seconds)} against {words.duration(usual_s)}."
            )
            yield Finding("straggler", f"{name} is a straggler", evidence, 100 * change, gpus)


def _throttled(report: Report) -> Iterator[Finding]:
    for gpu in report.gpus:
        if gpu.throttled_share >= _THROTTLED_SHARE and gpu.throttled_readings >= _THROTTLED_READINGS:
            causes = words.listed(list(dict.fromkeys(_REASONS[reason] for reason in gpu.throttle_reasons)))
            hottest = "" if gpu.max_temperature_c is None else f", and it reached {gpu.max_temperature_c:.0f} °C"
            evidence = (
                f"Its clocks were held down for {words.percent(gpu.throttled_share)} of the run "
                f"({', '.join(gpu.throttle_reasons)}){hottest}."
            )
            headline = f"{_name(gpu)} was throttled by {causes}"
            yield Finding("throttling", headline, evidence, 100 * gpu.throttled_share, [gpu])


def _outside_steps(report: Report) -> Iterator[Finding]:
    run = report.run
    outside = [part for part in report.parts if part.kind not in ("steps", "stepless_gpus")]
    if not run.split or not run.total_energy_j or not outside or run.total_has_gaps:  # unmeasured steps look like none
        return
    excused_j = report.warmup_j
    if not run.finished:
        last = report.working[-1][1]
        excused_j += sum(one.joules_until(last + _UNWRITTEN_S) - one.joules_until(last) for one in report.traces)
    outside_j = sum(part.energy_j for part in outside)
    if outside_j - excused_j >= _OUTSIDE_SHARE * run.total_energy_j:
        share = outside_j / run.total_energy_j
        largest = sorted(outside, key=lambda part: -part.energy_j)[:3]
        uses = words.listed([f"{words.energy(part.energy_j)} to {words.clip(part.name, 40)}" for part in largest])
        headline = f"{words.percent(share)} of the energy went outside steps"
        yield Finding(
            "outside_steps", headline, f"Of {words.energy(run.total_energy_j)}, the run gave {uses}.", 100 * share
        )


def _drift(report: Report) -> Iterator[Finding]:
    drift = report.steps.drift
    if drift and abs(change := drift.last_j / drift.first_j - 1) >= _DRIFT:
        evidence = (
            f"A step took {words.energy(drift.first_j)} and {words.duration(drift.first_s)} in the first fifth of the "
            f"run, and {words.energy(drift.last_j)} and {words.duration(drift.last_s)} in the last."
        )
        headline = f"Energy per step drifted {'up' if change > 0 else 'down'} by {words.percent(abs(change))}"
        yield Finding("drift", headline, evidence, 100 * change)


def _outliers(report: Report) -> Iterator[Finding]:
    outliers = report.steps.outliers
    if outliers and (share := sum(one.excess_j for one in outliers) / report.run.steps.total_j) >= _OUTLIER_SHARE:
        worst = outliers[0]
        evidence = (
            f"The excess is {words.percent(share)} of the steps' energy. Step {worst.step:.0f} used "
            f"{words.energy(worst.energy_per_step_j)}, against {words.energy(worst.usual_j)} for its neighbours."
        )
        count = words.counted(sum(one.step_count for one in outliers), "step")
        yield Finding("outliers", f"{count} used far more energy than usual", evidence, 100 * share)
