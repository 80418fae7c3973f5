"""promtool runs the rules over made-up histories. test_dashboard_live.py runs them on a real job."""

import json
import subprocess

import pytest

from support.histories import IDLE_W, Gpu, Job, during, series_of
from support.prometheus import RULES, needs_prometheus

pytestmark = needs_prometheus

STRAGGLER, THERMAL, REGRESSED = "MatchaStraggler", "MatchaThermalThrottling", "MatchaEnergyPerStepRegressed"
IDLE, LOST = "MatchaGpuIdle", "MatchaSensorLost"
SCRAPED = {"job": "scrape", "instance": "a:9400"}
RESTARTED = {"job": "otlp", "instance": "2"}


def beside_two(gpu, **options):
    return Job([Gpu(), Gpu(), gpu], **options)


def from_20(value, otherwise=600):
    return during(20, 999, value, otherwise)


def check(tmp_path, jobs, expected):
    """Each (alert, host, GPU) must fire once, begin within its minutes, and be over ten minutes after the jobs."""
    every_s, end = min(job.every_s for job in jobs), round(max(job.end for job in jobs)) + 10
    inputs = [
        {"series": selector, "values": " ".join(str(values.get(s, "_")) for s in range(0, max(values) + 1, every_s))}
        for selector, values in series_of(jobs).items()
    ]

    def fired_by(minute, alerts, window="1d"):
        firing = f'present_over_time(ALERTS{{alertstate="firing"}}[{window}])'
        return {
            "expr": f"count by (alertname, matcha_run_id, host_name, hw_name) ({firing})",
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": _labels(*alert), "value": 1} for alert in alerts],
        }

    checks = [fired_by(end, expected), fired_by(end, [], window="5m")]
    for earliest, latest in set(expected.values()):
        checks += [fired_by(earliest - 1, []), fired_by(latest, expected)]
    test = {"interval": f"{every_s}s", "input_series": inputs, "promql_expr_test": checks}
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
    done = subprocess.run(["promtool", "test", "rules", tmp_path / "test.yaml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def _labels(alert, host=None, gpu=None):
    device = f', host_name="{host}", hw_name="gpu{gpu}"' if host else ""
    return f'{{alertname="{alert}", matcha_run_id="r"{device}}}'


FAULTS = {
    "one of eight GPUs at 70%": ([Job([*[Gpu()] * 7, Gpu(from_20(420))], end=40)], {(STRAGGLER, "a", 7): (30, 36)}),
    "a straggler that is alone on its host": (
        [Job([Gpu()], end=40), Job([Gpu(from_20(400))], end=40, host="b", first_rank=1)],
        {(STRAGGLER, "b", 0): (30, 36)},
    ),
    "a straggler that two exporters report, in a job with no steps": (
        [beside_two(Gpu(from_20(420)), end=40, step_s=None, every_s=30, **more) for more in ({}, {"source": SCRAPED})],
        {(STRAGGLER, "a", 2): (30, 36)},
    ),
    "heat": ([beside_two(Gpu(throttled=from_20("hardware_thermal", None)), end=35)], {(THERMAL, "a", 2): (26, 30)}),
    "heat that comes and goes": (
        [Job([Gpu(throttled=lambda minute: "software_thermal" if minute >= 20 and minute % 2 else None)], end=35)],
        {(THERMAL, "a", 0): (26, 32)},
    ),
    "steps that take 20% more": ([Job([Gpu()] * 2, step_s=during(50, 999, 1.2, 1))], {(REGRESSED,): (65, 74)}),
    "steps that take more after a restart": (
        [Job([Gpu()], end=50), Job([Gpu()], start=52, step_s=1.2, source=RESTARTED)],
        {(REGRESSED,): (65, 76)},
    ),
    "an idle GPU, which is no straggler": ([beside_two(Gpu(from_20(IDLE_W)), end=45)], {(IDLE, "a", 2): (35, 39)}),
    "a job of small GPU loads that hangs": (
        [Job([Gpu(from_20(IDLE_W, 150))] * 2, step_s=from_20(None, 1), end=45)],
        {(IDLE, "a", 0): (35, 39), (IDLE, "a", 1): (35, 39)},
    ),
    "a job with no steps that hangs": ([Job([Gpu(from_20(IDLE_W))], step_s=None, end=45)], {(IDLE, "a", 0): (35, 39)}),
    "a job that hangs because one of its hosts died": (
        [Job([Gpu(from_20(IDLE_W))], step_s=from_20(None, 1), end=45), Job([Gpu()], end=20, host="b", first_rank=1)],
        {(IDLE, "a", 0): (35, 39)},
    ),
    "a lost sensor, which is neither idle nor a straggler": (
        [beside_two(Gpu(lost=from_20(True, False)), end=45)],
        {(LOST, "a", 2): (23, 25)},
    ),
}

_BARRIER = Gpu(during(0, 40, 130, 600), utilization=1)
QUIET = {
    "a healthy run at its power cap": [Job([Gpu(560), Gpu(600), Gpu(640)], step_s=lambda m: 1 + 0.04 * (m % 3))],
    "a long start-up": [Job([Gpu(during(0, 40, IDLE_W, 600))] * 2, step_s=during(0, 40, None, 1))],
    "a start-up in which the others wait for rank 0": [
        Job([Gpu(during(0, 20, IDLE_W, 600)), _BARRIER, _BARRIER], step_s=during(0, 40, None, 1), end=50)
    ],
    "a run whose last export found every fault": [
        Job([Gpu(during(49, 99, IDLE_W, 600)), Gpu(throttled=during(49, 99, "hardware_thermal", None))], end=50),
        Job([Gpu(lost=during(49, 99, True, False))], end=50, host="b", first_rank=2),
        Job([Gpu()], run="other", host="c", end=70),
    ],
    "a step with a four-minute checkpoint in it": [Job([Gpu()] * 2, step_s=during(50, 54, 240, 1), end=80)],
    "a ten-minute pause": [Job([Gpu(during(20, 30, IDLE_W, 600))] * 2, step_s=during(20, 30, None, 1), end=45)],
    "a dip of two minutes": [beside_two(Gpu(during(20, 22, 100, 600)), end=40)],
    "a moment's heat": [Job([Gpu(throttled=during(20, 21, "software_thermal", None))], end=35)],
    "GPUs of two models": [beside_two(Gpu(300, model="A100"), end=25)],
    "two runs of different power": [Job([Gpu()] * 2, end=25), Job([Gpu(300)], end=25, run="small", host="b")],
    "a restart under the same id, with a long start-up": [
        Job([Gpu()] * 2, end=20),
        Job([Gpu(during(25, 50, IDLE_W, 600))] * 2, start=25, end=70, step_s=during(25, 50, None, 1)),
    ],
    "a second exporter that joins": [Job([Gpu()], end=80), Job([Gpu()], began=0, start=50, end=80, source=SCRAPED)],
    "a requeue at once, with a long start-up": [
        Job([Gpu()] * 2, end=20, attempt=0),
        Job([Gpu(during(20, 50, IDLE_W, 600))] * 2, start=20, end=55, step_s=during(20, 50, None, 1), attempt=1),
    ],
    "a pod that moves at once, with a long start-up": [
        Job([Gpu()], end=20),
        Job([Gpu(during(20, 50, IDLE_W, 600))], start=20, end=55, step_s=during(20, 50, None, 1), host="b"),
    ],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_sets_off_its_own_alert_and_no_other(tmp_path, fault):
    check(tmp_path, *FAULTS[fault])


@pytest.mark.parametrize("history", QUIET)
def test_nothing_fires(tmp_path, history):
    check(tmp_path, QUIET[history], {})
