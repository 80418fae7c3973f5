"""Each fault is found, with the right figure, and a healthy run has none."""

import random

import pytest

from support.reports import job, runs_in
from support.runfiles import Recording, write


@pytest.fixture
def findings(tmp_path):
    def of(*recordings):
        (run,) = runs_in(write(tmp_path / "run.jsonl", *recordings))
        return run["findings"]

    return of


def brief(findings):
    return [(finding["kind"], *(gpu["index"] for gpu in finding["gpus"])) for finding in findings]


class TestHealthy:
    @pytest.mark.parametrize("usematcha", [False, True])
    @pytest.mark.parametrize(("steps", "gpus"), [(5, 1), (12, 2), (30, 3), (100, 8)])
    def test_a_warm_up_a_power_cap_and_cards_that_differ(self, findings, steps, gpus, usematcha):
        assert findings(job(steps, gpus=gpus, usematcha=usematcha, seed=steps).end()) == []

    def test_noisy_steps(self, findings):
        for seed in range(20):
            noise = random.Random(seed)
            assert findings(job(40, gpus=1, watts=lambda *_, noise=noise: noise.uniform(200, 700)).end()) == []

    def test_every_fifth_step_is_heavy(self, findings):
        assert findings(job(gpus=1, watts=lambda _, step: 200 if step % 5 else 700).end()) == []

    def test_steps_shorter_than_the_counter_s_tick(self, findings):
        run = Recording(gpus=(0, 1), usematcha=True)
        for step in range(600):
            run.step({0: 60 * (step % 11 == 0), 1: 60 * (step % 11 == 4)}, 0.01)
        assert findings(run.end()) == []

    def test_a_killed_run_s_unwritten_steps(self, findings):
        run = job(8, gpus=1)
        for _ in range(5):
            run.spend(600).energy()
        assert findings(run) == []

    def test_a_command_without_steps_that_starts_slowly(self, findings):
        run = Recording(gpus=(0, 1))
        for second in range(60):
            run.spend(600 if second > 30 else 70).energy(lambda _, second=second: {"utilization": float(second > 30)})
        assert findings(run.end()) == []

    def test_gpus_of_different_models(self, findings):
        run = job(gpus=2, watts=lambda gpu, _: (600, 120)[gpu])
        run.records[0]["gpus"][1]["name"] = "Tesla T4"
        assert findings(run.end()) == []

    def test_a_sensor_that_stops_is_not_a_gpu_that_does(self, findings):
        run = Recording(gpus=range(4))
        for second in range(60):
            run.spend({gpu: 600 for gpu in run.gpus if gpu or second < 20}).energy()
        assert findings(run.end(incomplete=True)) == []

    def test_one_hot_reading(self, findings):
        assert findings(job(state=lambda _, step: {"throttled": ["software_thermal"] * (step == 9)}).end()) == []


@pytest.mark.parametrize("usematcha", [False, True])
@pytest.mark.parametrize(("gpus", "factor"), [(8, 0.7), (8, 1.3), (3, 0.6), (2, 0.7)])
def test_a_straggler(findings, gpus, factor, usematcha):
    found = findings(job(gpus=gpus, watts=lambda gpu, _: 500 * (factor if gpu == 1 else 1), usematcha=usematcha).end())
    assert brief(found) == [("straggler", 1)]
    assert found[0]["pct"] == pytest.approx(100 * (factor - 1), abs=6)
    assert f"GPU 1 is a straggler. It drew {abs(found[0]['pct']):.0f}% " in found[0]["text"]


def test_a_straggler_for_the_last_quarter(findings):
    (found,) = findings(job(101, watts=lambda gpu, step: 360 if gpu == 6 and step > 76 else 600).end())
    assert brief([found]) == [("straggler", 6)]
    assert "for 25% of training" in found["text"]
    assert found["pct"] == pytest.approx(-40, abs=4)


def test_a_power_limit_below_the_others_is_named(findings):
    run = job(watts=lambda gpu, _: 600 if gpu else 400, state=lambda gpu, _: {"power_limit_w": 700 if gpu else 400})
    (found,) = findings(run.end())
    assert found["text"].endswith("Its power limit is 400 W, against 700 W.")


def test_a_slow_rank_on_another_host(findings):
    seats = [("a", 0, 1.0), ("a", 1, 1.0), ("b", 0, 1.0), ("b", 1, 1.5)]
    ranks = [Recording(host=h, gpus=(g,), rank=r).steps(20, 600 * s, s).end() for r, (h, g, s) in enumerate(seats)]
    (found,) = findings(*ranks)
    assert found["text"].startswith("b GPU 1 (rank 3) is a straggler. Its steps took 50% longer")
    assert found["gpus"] == [{"hostname": "b", "index": 1}]


@pytest.mark.parametrize("usematcha", [False, True], ids=["by utilisation", "by power"])
def test_idle_gpus_are_not_stragglers_nor_make_the_busy_one_one(findings, usematcha):
    run = job(
        gpus=3,
        watts=lambda gpu, _: 70 if gpu else 600,
        state=lambda gpu, _: {"utilization": 0 if gpu else 1},
        usematcha=usematcha,
    )
    assert sorted(brief(findings(run.end()))) == [("idle_gpu", 1), ("idle_gpu", 2)]


def test_a_gpu_that_stops_half_way(findings):
    def stopped(gpu, step):
        return gpu == 2 and step > 50

    run = job(watts=lambda *at: 70 if stopped(*at) else 600, state=lambda *at: {"utilization": 1 - stopped(*at)})
    found = findings(run.end())
    assert (brief(found), found[0]["pct"]) == ([("idle_gpu", 2), ("drift",)], pytest.approx(50, abs=1))


def test_many_of_a_kind_become_one(findings):
    found = findings(job(state=lambda *_: {"throttled": ["power_brake"]}).end())
    assert brief(found) == [("throttling", 0), ("throttling", 1), ("throttling", 2), ("throttling", 3, 4, 5, 6, 7)]
    assert found[-1]["text"].startswith("5 more GPUs were throttled")


def test_heat(findings):
    hot = {"throttled": ["power_cap", "hardware_thermal"], "temperature_c": 91}
    (found,) = findings(job(397, gpus=2, state=lambda gpu, step: hot if gpu and 200 < step <= 300 else {}).end())
    assert found["text"] == (
        "GPU 1 was throttled by heat. "
        "Its clocks were held down for 25% of the run (hardware_thermal), and it reached 91 °C."
    )


def test_a_large_share_outside_steps(findings):
    run = Recording().spend(100).energy().steps(10, 60).energy().span("train.checkpoint", 300, 3).end()
    assert [finding["text"] for finding in findings(run)] == [
        "40% of the energy went outside steps. Of 1,000 J, the run gave 300 J to checkpoints and 100 J to start-up."
    ]


@pytest.mark.parametrize(
    ("watts", "pct"),
    [(lambda _, step: 500 + step, 31), (lambda _, step: 600 if step < 100 else 450, -25)],
    ids=["a ramp", "a drop"],
)
def test_drift(findings, watts, pct):
    (found,) = findings(job(200, gpus=1, watts=watts).end())
    assert (found["kind"], found["pct"]) == ("drift", pytest.approx(pct, abs=2))


def test_an_outlier_is_a_finding_only_if_it_costs_much(tmp_path):
    small, large = (
        runs_in(write(tmp_path / "a.jsonl", Recording().steps(98, 100).step(joules).step(100).end()))[0]
        for joules in (300, 1200)
    )
    assert small["outliers"] == [
        {"step": 99, "step_count": 1, "energy_per_step_j": 300, "usual_energy_per_step_j": 100}
    ]
    assert small["findings"] == []
    assert [(finding["kind"], finding["pct"]) for finding in large["findings"]] == [("outliers", 9.9)]
