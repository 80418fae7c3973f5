"""The device metrics of a run's attempts and parts stay apart, and add up."""

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from opentelemetry_instrumentation_matcha import _semconv as names


def measure(bench, seconds, run_id="job"):
    with bench.running(run_id=run_id):
        bench.work(seconds, 500)


def test_every_device_metric_names_its_attempt_and_its_start(bench, monkeypatch):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "2")
    began_ms = bench.clock.time_ns() // 10**6
    measure(bench, 5)
    metrics = bench.metrics()
    points = [point.attributes for metric in metrics.values() for point in metric.data.data_points]
    assert {names.HW_ENERGY, names.HW_POWER, names.DROPPED} <= set(metrics)
    assert {(point[names.ATTEMPT], point[names.START_TIME]) for point in points} == {(2, began_ms)}


def test_a_run_that_is_started_again_goes_on_with_its_counter(bench):
    totals = []
    for seconds in 20, 5, 10:
        measure(bench, seconds)
        totals += [point.value for point in bench.points(names.HW_ENERGY)]
        bench.work(200)
    assert totals == pytest.approx([10_000, 12_500, 17_500], rel=0.01)


def test_a_run_keeps_its_total_when_the_next_begins_before_an_export(bench):
    for run_id, seconds in ("a", 20), ("b", 30), ("a", 10):
        measure(bench, seconds, run_id)
    found = sorted((point.attributes[names.RUN_ID], point.value) for point in bench.points(names.HW_ENERGY))
    assert found == [(run_id, pytest.approx(j, rel=0.01)) for run_id, j in (("a", 5000), ("a", 10_000), ("b", 15_000))]
    assert len(bench.points(names.HW_ENERGY)) == 1


def test_each_of_two_readers_gets_the_total_of_the_run_before(bench):
    scraper, bench.reader = InMemoryMetricReader(), InMemoryMetricReader()
    bench.meter_provider = MeterProvider([scraper, bench.reader], shutdown_on_exit=False)
    for run_id in "ab":
        measure(bench, 20, run_id)
        scraper.get_metrics_data()
    bench.work(60)
    assert bench.values(names.HW_ENERGY, names.RUN_ID) == pytest.approx({"a": 10_000, "b": 10_000}, rel=0.01)
    bench.work(60)
    scraper.get_metrics_data()
    assert list(bench.values(names.HW_ENERGY, names.RUN_ID)) == ["b"]
