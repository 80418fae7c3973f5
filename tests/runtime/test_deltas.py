"""The last export of delta metrics, at a back end that keeps one point of a series in each second, as Datadog does."""

import pytest

from support.jobs import MATCHA
from support.uploads import DELTA, SECOND


@pytest.fixture(autouse=True)
def _gpu(jobs, preloaded_sdk):
    jobs.with_gpus(300)
    jobs.env |= DELTA


@pytest.mark.parametrize("ending", ["", "metrics.get_meter_provider().shutdown()"])
def test_the_last_deltas_have_a_second_of_their_own_and_the_jobs_are_left_alone(jobs, ending):
    jobs.instrumented(f"""
        import time
        from opentelemetry import metrics, trace

        counter = metrics.get_meter("job").create_counter("own")
        with trace.get_tracer("job").start_as_current_span("step"):
            time.sleep(1)
        counter.add(1)
        metrics.get_meter_provider().force_flush()
        counter.add(1)
        {ending}
    """)
    ((*_, earlier, last),), ((*_, own),) = jobs.got.series("hw.energy"), jobs.got.series("own")
    assert last.time - earlier.time >= SECOND
    assert own.time == jobs.got.last_points("hw.power")[0].time


def test_so_do_those_of_the_wrapper(jobs):
    jobs.run(MATCHA, "run", "--otlp-interval", "200", "sleep", "1.5")
    ((*_, earlier, last),) = jobs.got.series("hw.energy")
    assert last.time - earlier.time >= SECOND
