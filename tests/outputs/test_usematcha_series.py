"""usematcha's dashboards keep working, through OTLP and a real Prometheus."""

import json
import re
import shutil
import sys
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

from support.jobs import BRIEF, INSTRUMENT, MATCHA, ROOT, eventually, free_port

parser = pytest.importorskip("prometheus_client.parser")

TRAINS = """
    import select, sys
    step = 0
    while not select.select([sys.stdin], [], [], 0.2)[0]:
        step += 10
        print(f"step:{step} train_loss:3.5 lr:0.0006 train_time:500ms")
"""
AWKWARD_LABELS = {"my-team.name": 'a"b\\c\nd', "1st": "é", "__name__": "x", "le": "y", "gpu": "z", "run-id": "w"}


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return response.read().decode()


def samples(text):
    return [sample for family in parser.text_string_to_metric_families(text) for sample in family.samples]


def serve(jobs, *flags):
    jobs.with_gpus(300, 200)
    job = jobs.start(
        MATCHA,
        "wrap",
        "--prometheus=127.0.0.1:0",
        f"--run-id={jobs.run_id}",
        *flags,
        sys.executable,
        jobs.script(TRAINS),
    )
    url = re.fullmatch(r"matcha: prometheus endpoint at (\S+)\n", job.stderr.readline())[1]
    eventually(lambda: "matcha_train_step_energy" in get(url))
    return job, url


def test_the_series_give_energy_per_step_beside_ours(jobs):
    _, url = serve(jobs)
    value = {(s.name.removeprefix("matcha_"), s.labels.get("gpu")): s.value for s in samples(get(url))}
    assert value["step_energy_joules", None] == pytest.approx(500 * value["step_duration_seconds", None], rel=BRIEF)
    assert (
        value["step_duration_seconds", None] * value["steps_total", None] < 2 * value["session_duration_seconds", None]
    )
    assert value["steps_total", None] == pytest.approx(value["step_number", None] - 10, abs=50)
    assert value["step_gpu_energy_deviation_ratio", "1"] == pytest.approx(-0.2, abs=0.06)
    assert (value["power_watts", None], value["gpu_power_watts", "1"]) == pytest.approx((500, 200), rel=BRIEF)
    assert value["metric_train_loss", None] == value["train_metric_train_loss", None] == 3.5
    assert value["hw_energy_joules_total", None] > 0
    assert "matcha_info" in get(url.removesuffix("metrics"))
    with pytest.raises(urllib.error.HTTPError, match="404"):
        get(url + "/other")


def test_a_step_shows_before_it_is_settled(jobs):
    jobs.with_gpus(300)
    script = "echo step 1; sleep 0.3; echo step 2; read x"
    job = jobs.start(MATCHA, "wrap", "--prometheus=127.0.0.1:0", "sh", "-c", script)
    url = job.stderr.readline().split()[-1]
    job.stdout.readline(), job.stdout.readline()
    value = {sample.name: sample.value for sample in samples(get(url))}
    assert (value["matcha_step_number"], value["matcha_steps_total"]) == (2, 1)


def test_every_series_of_a_usematcha_scrape_is_served_and_pushed(jobs):
    scrape = ROOT.parent / "shared/data/usematcha/metrics.txt"
    if not scrape.exists():
        pytest.skip("usematcha's sample files are absent")
    job, url = serve(jobs, "--label=config=a", f"--otlp={jobs.got.endpoint}")
    text = get(url)
    jobs.finish(job)
    theirs = {sample.name: set(sample.labels) | {"backend"} for sample in samples(scrape.read_text())}
    assert theirs.items() <= {sample.name: set(sample.labels) for sample in samples(text)}.items()
    assert theirs.items() <= {point.name: set(point.attributes) for point in jobs.got.all_points}.items()
    assert set(re.findall("# TYPE .*", scrape.read_text())) <= set(text.splitlines())


def test_run_pushes_its_energy_with_usematchas_resource(jobs):
    jobs.with_gpus(300)
    jobs.run(
        MATCHA, "run", f"--otlp={jobs.got.endpoint}", "--label=config=a", f"--run-id={jobs.run_id}", "sleep", "0.5"
    )
    (point,), (run,) = jobs.got.last_points("matcha_session_energy_joules_total"), jobs.got.spans("train.run")
    assert point.value == pytest.approx(run.attributes["matcha.energy_j"], rel=BRIEF)
    expected = {
        "service.name": "matcha",
        "matcha.run_id": jobs.run_id,
        "matcha.label.config": "a",
        "matcha.backend": "nvml",
    }
    assert point.resource.items() >= expected.items()
    assert {"service.version", "host.name", "matcha.energy_source"} <= point.resource.keys()


def test_labels_that_prometheus_cannot_tell_apart_are_named(jobs):
    jobs.with_gpus(300)
    done = jobs.run(MATCHA, "run", "--prometheus=127.0.0.1:0", "--label=a.b=1", "--label=a-b=2", "true")
    assert "the labels 'a.b' and 'a-b' have one name in Prometheus" in done.stderr


@pytest.mark.skipif(not shutil.which("prometheus"), reason="Prometheus is not installed")
def test_a_real_prometheus_takes_any_label_and_answers_the_manuals_queries(jobs):
    _, url = serve(jobs, *(f"--label={key}={value}" for key, value in AWKWARD_LABELS.items()))
    targets = [{"targets": [urllib.parse.urlsplit(url).netloc]}]
    config = {"scrape_configs": [{"job_name": "matcha", "scrape_interval": "1s", "static_configs": targets}]}
    (jobs.folder / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    jobs.start(
        "prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"
    )

    def query(promql):
        try:
            answer = get(f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': promql})}")
        except urllib.error.URLError:
            return []
        return json.loads(answer)["data"]["result"]

    eventually(lambda: query("count_over_time(hw_energy_joules_total[1m]) > 2"))
    gpus = [series["metric"] for series in query("matcha_gpu_power_watts")]
    assert [(gpu["gpu"], gpu["run_id"], gpu["my_team_name"]) for gpu in gpus] == [
        (n, jobs.run_id, 'a"b\\c\nd') for n in "01"
    ]
    assert query('matcha_train_step_energy_joules_count{matcha_label_le="y"} > 0')
    documented = re.findall(r"```promql\n(.*?)```", Path(ROOT, "docs/collectors.md").read_text(), re.DOTALL)
    assert [float(query(promql)[0]["value"][1]) > 0 for promql in documented] == [True, True]


STEPS_THEN_WAITS = """
    import sys, time
    from opentelemetry import trace
    import opentelemetry_instrumentation_matcha as matcha
    for step in range(1, 9):
        with trace.get_tracer("job").start_as_current_span("step"):
            time.sleep(0.1)
            matcha.record(reward=step)
        print(f"step {4 * step} loss: 0.5", flush=True)
    trace.get_tracer_provider().force_flush()
    sys.stdin.read()
"""


def by_name(text):
    return {sample.name.removeprefix("matcha_"): sample.value for sample in samples(text)}


def test_a_job_whose_steps_are_unknown_has_no_series_of_them(jobs):
    jobs.with_gpus(300)
    job = jobs.start(MATCHA, "run", "--prometheus=127.0.0.1:0", "cat")
    url = job.stderr.readline().split()[-1]
    eventually(lambda: "matcha_power_watts" in get(url))
    assert not [name for name in by_name(get(url)) if "step" in name]


@pytest.mark.parametrize("verb", ["run", "wrap"])
def test_the_steps_of_an_instrumented_jobs_ranks_are_served_once_with_every_gpu(jobs, verb):
    jobs.with_gpus(300, 200)
    rank = f"WORLD_SIZE=2 RANK=$r LOCAL_RANK=$r {INSTRUMENT} {sys.executable} {jobs.script(STEPS_THEN_WAITS)}"
    script = f"exec 3<&0; for r in 0 1; do CUDA_VISIBLE_DEVICES=$r {rank} <&3 & done; wait"
    quiet = {f"OTEL_{signal}_EXPORTER": "none" for signal in ("TRACES", "METRICS", "LOGS")}
    job = jobs.start(MATCHA, verb, "--prometheus=127.0.0.1:0", "sh", "-c", script, **quiet)
    url = job.stderr.readline().split()[-1]

    def has_both_ranks():
        text = get(url)
        return by_name(text).get("step_number") == 8 and text.count("matcha_step_gpu_energy_joules{") == 2

    eventually(has_both_ranks)
    value = by_name(get(url))
    assert (value["steps_total"], value["metric_reward"]) == (8, 8)
    assert value["step_avg_power_watts"] == pytest.approx(500, rel=BRIEF)
    assert "session_energy_joules_total" in value


def test_the_last_export_has_the_steps_of_processes_that_ran_in_turn(jobs):
    jobs.with_gpus(300)
    once = f"{INSTRUMENT} {sys.executable} {jobs.script(STEPS_THEN_WAITS)} </dev/null"
    jobs.run(MATCHA, "wrap", f"--otlp={jobs.got.endpoint}", "--output=run.jsonl", "sh", "-c", f"{once}; {once}")
    steps = jobs.records("step")
    assert jobs.got.last_points("matcha_steps_total")[0].value == len(steps) == 16
    assert jobs.got.last_points("matcha_session_energy_joules_total")[0].value == pytest.approx(
        sum(step["energy_j"] for step in steps), abs=0.1
    )
