"""The usage dashboard and its recording rules on a real Prometheus, against `matcha usage` on the same jobs."""

import collections
import contextlib
import csv
import functools
import io
import json
import math
import re
import subprocess
import threading
import time
from datetime import datetime, timezone
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics

from opentelemetry_instrumentation_matcha._cli import main
from support.jobs import eventually
from support.otlp import Receiver
from support.prometheus import USAGE_RULES, Prometheus, UsageView, documented, needs_prometheus
from support.runfiles import EPOCH_S, Recording, write

pytestmark = needs_prometheus

HOUR_S, EXPORT_S = 3600, 30
SINCE, UNTIL, LAST = EPOCH_S + HOUR_S, EPOCH_S + 5 * HOUR_S, EPOCH_S + 6 * HOUR_S
NAMES = {"hw.energy": "hw_energy_joules_total", "matcha.gpu.time": "matcha_gpu_time_seconds_total"}
COLUMNS = {"Energy": "energy_kwh", "GPU-hours": "gpu_hours", "Cost": "cost", "Carbon": "co2_g"}
KEYS = {"team": "matcha_label_team", "account": "slurm_job_account"}
FACTORS = {"price": "0.25", "co2": "400", "pue": "1.2"}


def job(run, team, start_h, seconds, watts, *, is_killed=False, account=None, **start):
    """Each has a host to itself, and a load that steps up and down."""
    labels, resource = {"team": team} if team else {}, {"slurm.job.account": account} if account else {}
    recording = Recording(run, at=start_h * HOUR_S, labels=labels, resource=resource, **{"host": run} | start)
    for export in range(seconds // EXPORT_S):
        recording.spend(watts * (0.7 if export // 20 % 2 else 1) * EXPORT_S, EXPORT_S).energy()
    return recording if is_killed else recording.spend(watts * (seconds % EXPORT_S), seconds % EXPORT_S).end()


def jobs():
    return [
        job("over the start", "vision", 0.1, 12_007, 600, gpus=(0, 1), account="a"),
        job("over the end", "speech", 1.5, 15_001, 400, account="a"),
        job("over both", None, 0.2, 20_003, 300, account="b"),
        job("before", "gone", 0, 3000, 500),
        job("after", "not yet", 5.2, 600, 500),
        job("requeued", "requeued", 1.2, 900, 700, attempt=0, is_killed=True, account="b"),
        job("requeued", "requeued", 1.5, 1211, 500, attempt=1, host="other", account="b"),
        *(job("pod", "restarted", 2 + n / 10, 300 - 60 * n, 650, is_killed=True) for n in range(3)),
        *(job(f"brief-{n}", 'sweep "a.*"', 3 + n / 100, 4 + n, 450) for n in range(5)),
        job("heard late", "patchy", 2, 1805, 350),
        job("unheard for a while", "patchy", 2.5, 7000, 250),
        *(job("tasks", "srun", 4, 95, 300 + gpu, gpus=(gpu,)) for gpu in range(2)),  # in the same millisecond
    ]


def is_lost(point):
    run, hours = point.attributes["matcha.run_id"], (point.time / 1e9 - EPOCH_S) / HOUR_S
    return (run == "heard late" and hours < 2.4) or (run == "unheard for a while" and 2.7 < hours < 4.2)


def selector(point, **more):
    labels = {re.sub(r"\W", "_", name): str(value) for name, value in point.attributes.items()} | more
    return f"{NAMES[point.name]}{{{','.join(f'{name}={json.dumps(text)}' for name, text in labels.items())}}}"


def matcha(*arguments):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), write_through=True)) as out:
        assert main(list(map(str, arguments))) == 0
    return out.buffer.getvalue().decode()


def from_files(folder, key, since=None, until=None):
    """What `matcha usage` says, by the dashboard's titles."""
    flags = [f"--price-per-kwh={FACTORS['price']}", f"--co2-g-per-kwh={FACTORS['co2']}", "--by", key, "--csv"]
    for name, moment in {"since": since, "until": until}.items():
        flags += [f"--{name}={datetime.fromtimestamp(moment, timezone.utc).isoformat()}"] if moment else []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_PYTHON_MATCHA_PUE", FACTORS["pue"])
        rows = list(csv.DictReader(io.StringIO(matcha("usage", folder, *flags))))
    return {title: {row[key] or "(no label)": float(row[column]) for row in rows} for title, column in COLUMNS.items()}


def assert_shows(view, expected):
    for title, rows in expected.items():
        assert view.panel(f"{title} by label") == pytest.approx(rows, rel=0.01)
        assert view.panel(title) == {"": pytest.approx(sum(rows.values()), rel=0.01)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for number, recording in enumerate(jobs()):
        write(folder / f"{number}.jsonl", recording)
    return folder


@pytest.fixture(scope="module")
def series(folder, tmp_path_factory):
    """What `matcha upload` sends, as {selector: {time: value}}. A second route has a copy of some of it."""
    with Receiver() as got, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        matcha("upload", folder, "--otlp", got.endpoint)
        got.shutdown()
    series = collections.defaultdict(dict)
    for point in (point for point in got.all_points if point.name in NAMES and not is_lost(point)):
        series[selector(point, instance=point.process)][point.time / 1e9] = point.value
        if point.attributes["matcha.run_id"] in ("over the start", "pod") and point.time // 10**9 % 90 < 30:
            series[selector(point, instance="a:9400", otel_scope_name="x")][point.time / 1e9] = point.value
    assert sum(len(values) == 1 for values in series.values()) >= 10
    return series


@pytest.fixture(scope="module")
def prometheus(series, tmp_path_factory):
    samples = [f"{name} {value} {at:.3f}" for name, values in series.items() for at, value in values.items()]
    samples += [f'hw_energy_joules_total{{hw_type="cpu",hw_id="cpu0",matcha_run_id="pod"}} 1e6 {SINCE + 60}']
    samples += [f'hw_energy_joules_total{{hw_type="gpu",hw_id="of-another-program"}} 1e6 {SINCE + 60}']
    with Prometheus.holding(tmp_path_factory.mktemp("prometheus"), samples) as prometheus:
        yield prometheus


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("period", [(SINCE, UNTIL), (EPOCH_S - 30 * 86400, LAST)], ids=["four hours", "a month"])
def test_the_dashboard_agrees_with_the_run_files(folder, prometheus, key, period):
    expected = from_files(folder, key, *period)
    assert "(no label)" in expected["Energy"]
    assert_shows(UsageView(prometheus, *period, by=KEYS[key], **FACTORS), expected)


def test_neighbouring_ranges_add_up(prometheus):
    def kwh(start, end):
        return UsageView(prometheus, start, end).panel("Energy")[""]

    cuts = range(EPOCH_S - 1, LAST + 1000, 1000)
    assert sum(kwh(cut, cut + 1000) for cut in cuts if cut < LAST - 900) == pytest.approx(kwh(cuts[0], LAST))


def test_there_is_no_cost_until_there_is_a_price(prometheus):
    view = UsageView(prometheus, SINCE, UNTIL)
    assert [bool(view.panel(title)) for title in COLUMNS] == [True, True, False, False]
    assert view.labels() == ["host_name", "hw_model", "matcha_label_team", "matcha_run_id", "slurm_job_account"]


def test_live_jobs_that_export_only_as_they_end_agree_with_their_files(make_bench, tmp_path):
    samples, bench = [], make_bench("buffered", "buffered")
    began = bench.clock.time_ns() / 1e9
    for number, (team, seconds) in enumerate([("vision", 3), ("vision", 20), ("speech", 8), (None, 5)]):
        with bench.running(run_id=f"run-{number}", labels={"team": team} if team else {}, output=f"{tmp_path}/runs/"):
            bench.work(seconds, 300 + 100 * number)
        with Receiver() as got:
            got.take_metrics(encode_metrics(bench.reader.get_metrics_data()).SerializeToString())
            got.shutdown()
        ended = bench.clock.time_ns() / 1e9
        samples += [f"{selector(point)} {point.value} {ended:.3f}" for point in got.all_points if point.name in NAMES]
    with Prometheus.holding(tmp_path, samples) as prometheus:
        assert_shows(UsageView(prometheus, began, ended + 1, **FACTORS), from_files(tmp_path / "runs", "team"))


def check_rules(tmp_path, series, checks, every_s=60):
    """Each check is a query, its time, and the value that it must give to 1%. promtool's times begin at 0."""
    inputs = []
    for name, values in series.items():
        slots = {math.ceil((at - EPOCH_S) / every_s): value for at, value in values.items()}
        inputs.append({"series": name, "values": " ".join(str(slots.get(n, "_")) for n in range(max(slots) + 1))})
    tests = [
        {
            "expr": f"round(sum({promql}) / {value}, 0.02)",
            "eval_time": f"{at - EPOCH_S}s",
            "exp_samples": [{"labels": "{}", "value": 1}],
        }
        for promql, at, value in checks
    ]
    test = {"interval": f"{every_s}s", "input_series": inputs, "promql_expr_test": tests}
    file = {"rule_files": [str(USAGE_RULES)], "evaluation_interval": f"{every_s}s", "tests": [test]}
    (tmp_path / "test.yaml").write_text(json.dumps(file))
    done = subprocess.run(["promtool", "test", "rules", tmp_path / "test.yaml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_rules_agree_with_the_run_files(folder, series, tmp_path):
    checks = [(documented("dashboards.md", "sum_over_time"), LAST, sum(from_files(folder, "team")["Energy"].values()))]
    for key, label in KEYS.items():
        view = UsageView(None, SINCE, UNTIL, "Recording rules", by=label, **FACTORS)
        for title, rows in from_files(folder, key, SINCE, UNTIL).items():
            promql = view.promql(f"{title} by label")
            checks.append((f"count({promql})", UNTIL, len(rows)))
            for group, value in rows.items():
                row = f'label_replace(vector(1), "group", {json.dumps(group)}, "", "")'
                checks.append((f"{promql} and on (group) {row}", UNTIL, value))
    check_rules(tmp_path, series, checks)


def test_the_rules_count_nothing_twice_after_days_of_silence(tmp_path):
    """A GPU of 100 W is heard for two hours, and two days later for three more."""
    labels = '{hw_type="gpu",hw_id="0",matcha_run_id="r",matcha_start_time="1"}'
    heard = [hour * HOUR_S for hour in (1, 2, 50, 51, 52, 53)]
    series = {
        name + labels: {EPOCH_S + second: second * rate for second in heard}
        for name, rate in zip(NAMES.values(), (100, 1), strict=True)
    }
    totals = {"usage:matcha_energy_joules:added": 500 * HOUR_S, "usage:matcha_gpu_seconds:added": 5 * HOUR_S}
    checks = [(f"sum_over_time({name}[7d])", EPOCH_S + 60 * HOUR_S, total) for name, total in totals.items()]
    check_rules(tmp_path, series, checks, every_s=HOUR_S // 2)


def test_the_rules_count_late_points_once_through_a_restart_of_prometheus(tmp_path):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)

    def serve(**runs):
        """Each run's joules, and how many seconds old they are. A series with no age goes stale when it is gone."""
        lines = [
            f'hw_energy_joules_total{{hw_type="gpu",hw_id="0",matcha_run_id="{run}"}} {joules}'
            + (f" {round((time.time() - age_s) * 1000)}\n" if age_s else "\n")
            for run, (joules, age_s) in runs.items()
        ]
        (tmp_path / "next").write_text("".join(lines))
        (tmp_path / "next").replace(tmp_path / "metrics.txt")

    def reaches(prometheus, joules):
        def added():
            return sum(value for _, value in prometheus.query("sum_over_time(usage:matcha_energy_joules:added[1h])"))

        eventually(lambda: added() >= joules)
        time.sleep(0.6)  # for the rules to run again
        return added() == joules

    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        target = {"static_configs": [{"targets": [f"127.0.0.1:{server.server_port}"]}], "metrics_path": "/metrics.txt"}
        config = {
            "global": {"scrape_interval": "250ms", "evaluation_interval": "250ms"},
            "rule_files": [str(USAGE_RULES)],
            "scrape_configs": [{"job_name": "jobs", **target}],
        }
        serve(scraped=(100, 0), delayed=(20, 1500))
        with Prometheus(tmp_path, config) as prometheus:
            assert reaches(prometheus, 120)
            serve(delayed=(50, 1200), brief=(7, 900))
            assert reaches(prometheus, 157)
        serve(scraped=(300, 0))
        with Prometheus(tmp_path, config) as prometheus:
            assert reaches(prometheus, 357)
        server.shutdown()
