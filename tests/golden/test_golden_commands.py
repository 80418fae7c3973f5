"""What each command prints and returns for the fixed inputs in files/."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest

from opentelemetry_instrumentation_matcha import __version__
from opentelemetry_instrumentation_matcha._cli import main
from support.golden import grouped, line, outline
from support.otlp import Receiver

FILES = Path(__file__).parent / "files"
RUNS = ["baseline", "v1-090a8da", "two-ranks", "killed", "requeued", "usematcha-0.3.1"]
PAIR = "baseline.jsonl candidate.jsonl"
SWEEP = " ".join(f"{name}.jsonl" for name in RUNS)
COUNTERS = "counters-raw.csv counters-details.csv counters-source.csv"
COMMANDS = ["", "run", "wrap", "monitor", "diff", "report", "upload", "doctor", "skills", "skills install", "kernels"]
COMMANDS += ["kernels summary", "kernels counters", "kernels inspect"]
CASES = {
    "diff/pair": f"diff {PAIR}",
    "diff/pair-json": f"diff --json {PAIR}",
    "diff/over-the-limit": f"diff --fail-above 5 {PAIR}",
    "diff/over-the-limit-json": f"diff --json --fail-above 5 {PAIR}",
    "diff/under-the-limit": f"diff --fail-above 50 {PAIR}",
    "diff/sweep": f"diff {SWEEP}",
    "diff/sweep-json": f"diff --json {SWEEP}",
    "diff/older-formats": "diff usematcha-0.3.1.jsonl v1-090a8da.jsonl",
    "diff/unfinished": "diff killed.jsonl requeued.jsonl",
    "diff/one-run": "diff baseline.jsonl",
    "diff/missing": "diff baseline.jsonl missing.jsonl",
    **{f"report/{name}": f"report {name}.jsonl" for name in RUNS},
    **{f"report/{name}-json": f"report --json {name}.jsonl" for name in RUNS},
    "report/pair-with-cost": f"report --price-per-kwh 0.25 --co2-g-per-kwh 400 --pue 1.2 {PAIR}",
    "report/not-a-run": "report train.log",
    "kernels/summary": "kernels summary trace.json",
    "kernels/summary-json": "kernels summary --json trace.json",
    "kernels/summary-with-energy": "kernels summary --run killed.jsonl trace.json",
    "kernels/counters": f"kernels counters {COUNTERS}",
    "kernels/counters-json": f"kernels counters --json {COUNTERS}",
}


@pytest.fixture(autouse=True)
def _among_the_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FILES, tmp_path / "files"))
    with monkeypatch.context() as patch:
        for name, value in {"COLUMNS": "100", "NO_COLOR": "1", "TZ": "UTC", "XDG_STATE_HOME": str(tmp_path)}.items():
            patch.setenv(name, value)
        time.tzset()
        yield
    time.tzset()


@pytest.fixture
def matcha(capsys):
    def run(command):
        try:
            status = main(shlex.split(command))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def script(*words, lines=(), **variables):
    """In a process of its own, on a simulated GPU. Each of `lines` is sent once the one before it has come back."""
    environment = os.environ | {"OTEL_PYTHON_MATCHA_BACKEND": "simulated"} | variables
    command = [Path(sys.executable).with_name("matcha"), *words]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=environment, encoding="utf-8", **pipes) as process:
        answers = ""
        for text in lines:
            print(text, file=process.stdin, flush=True)
            answers += process.stdout.readline()
            time.sleep(0.1)
        out, err = process.communicate(timeout=120)
    return process.returncode, answers + out, err


def transcript(command, status, out, err):
    if out.startswith("{"):
        out = outline(json.loads(out)) + "\n"
    return f"$ matcha {command}\nstatus {status}\n--- stdout\n{out}--- stderr\n{err}"


def without_figures(text):
    return re.sub(r" +", " ", re.sub(r"\d+(?:[.,]\d+)*", "#", text))


def test_flags_and_subcommands(matcha, golden, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    text = ""
    for command in COMMANDS:
        status, out, err = matcha(f"{command} --help")
        entries = " ".join(re.findall(r"^  (-\S+(?: \S+)*)", out, re.MULTILINE))
        flags = sorted(set(re.findall(r"(?<!\S)--?[a-z][\w-]*", entries)))
        subcommands = sorted(re.findall(r"^    ([a-z]+)\b", out, re.MULTILINE))
        text += f"{f'matcha {command}'.strip()}: status {status}, stderr {err!r}\n  {' '.join(flags + subcommands)}\n"
    golden("help.txt", text)


@pytest.mark.parametrize("name", CASES)
def test_command(matcha, golden, name):
    golden(f"{name}.txt", transcript(CASES[name], *matcha(CASES[name])))


@pytest.mark.parametrize("columns", [50, 200])
def test_width(matcha, golden, monkeypatch, columns):
    difference = matcha(f"diff {PAIR}")
    monkeypatch.setenv("COLUMNS", str(columns))
    assert matcha(f"diff {PAIR}") == difference
    golden(f"report/{columns}-columns.txt", transcript("report baseline.jsonl", *matcha("report baseline.jsonl")))


@pytest.mark.parametrize(("name", "paths"), [("pair", PAIR), ("two-ranks", "two-ranks.jsonl")])
def test_page(matcha, golden, name, paths):
    pytest.importorskip("plotly")
    command = f"report {paths} --html page.html"
    status, out, err = matcha(command)
    assert out == matcha(f"report {paths}")[1]
    page = Path("page.html").read_text(encoding="utf-8").replace(f"matcha {__version__}", "matcha *")
    page = re.sub(r"(<(script|style)\b[^>]*>)(.*?)(?=</\2>)", _embedded, page, flags=re.DOTALL)
    page = re.sub(r"(?<=>)(?=<(?:section|h\d|p|table|tr|li|div|script|footer)\b)", "\n", page)
    golden(f"report/{name}-page.txt", f"{transcript(command, status, '', err)}--- page\n{page}\n")


def _embedded(match):
    opening, tag, content = match.groups()
    if "json" in opening:
        return opening + outline(json.loads(content))
    return opening + ("*" if tag == "style" or len(content) > 500_000 else content)


@pytest.mark.parametrize("name", RUNS[1:])
def test_upload(matcha, golden, name):
    times = 2 if name == "killed" else 1  # the second finds nothing new
    with Receiver() as receiver:
        try:
            results = [matcha(f"upload {name}.jsonl --otlp {receiver.endpoint}") for _ in range(times)]
        finally:
            receiver.shutdown()
    text = "".join(transcript(f"upload {name}.jsonl --otlp URL", *result) for result in results)
    text = text.replace(receiver.endpoint, "URL").replace(receiver.endpoint.removeprefix("http://"), "URL")
    text = re.sub(r"matcha: uploading, .*\n", "", text)  # how often progress is told depends on the time
    spans = [
        f"{span.start_time} {span.end_time} {span.name} {span.trace_id}/{span.span_id} links {line(span.links)}\n"
        f"  {line(span.attributes, sort_keys=True)}\n"
        for span in receiver.all_spans
    ]
    points = [
        (
            f"{point.name} [{point.unit}] {line(point.attributes, sort_keys=True)}",
            f"{point.time} {line(point.value)}" + (f" of {point.count}" if point.count is not None else ""),
        )
        for point in receiver.all_points
    ]
    masked = {"telemetry.sdk.version"}
    resources = {line(point.resource, masked, sort_keys=True) + "\n" for point in receiver.all_points}
    text += f"--- resources\n{''.join(sorted(resources))}--- spans\n{''.join(sorted(spans))}"
    golden(f"upload/{name}.txt", f"{text}--- metrics\n{grouped(sorted(points))}")


def test_monitor(golden):
    status, out, err = script("monitor", "--once")
    _, *rows, _ = out.splitlines(keepends=True)  # the first and last lines are about the host
    text = without_figures(re.sub("[━╸╺─]", " ", "".join(rows)))
    golden("monitor.txt", transcript("monitor --once", status, text, err))


def test_monitor_as_json(golden):
    status, out, err = script("monitor", "--once", "--json")
    masked = {"ts", "hostname", "host", "duration_s", "power_w", "peak_power_w", "energy_j", "utilization"}
    snapshot = line(json.loads(out), masked | {"temperature_c", "uuid"})
    golden("monitor-json.txt", transcript("monitor --once --json", status, snapshot, err))


def test_doctor_as_json(golden):
    status, out, err = script("doctor", "--json", OTEL_TRACES_EXPORTER="console", OTEL_METRICS_EXPORTER="none")
    report = json.loads(re.sub(r"@[0-9a-f]{16}", "@HOST", out))
    report["findings"] = [finding for finding in report["findings"] if finding["id"] == "simulated"]
    text = line(report, {"versions", "shortest_span_s", "update_period_s", "read_cost_s"})
    golden("doctor-json.txt", transcript("doctor --json", status, text, err))


def test_doctor(golden):
    status, out, err = script("doctor", OTEL_TRACES_EXPORTER="console", OTEL_METRICS_EXPORTER="none")
    headings = re.findall(r"^[A-Z]\w*(?: [a-z]+)?$", out, re.MULTILINE)  # the rest is about this installation
    golden("doctor.txt", transcript("doctor", status, "".join(f"{heading}\n" for heading in headings), err))


def test_wrap(golden):
    run_id = uuid.uuid4().hex  # with a fixed one, test runs side by side would compete to report the GPU
    options = ["--output", "run.jsonl", "--run-id", run_id, "--label", "team=vision"]
    logged = Path("train.log").read_text().splitlines()
    status, out, err = script("wrap", *options, "cat", lines=logged)
    kept = {"type", "run_id", "format_version", "labels", "name", "step", "step_gap", "step_source", "warmup"}
    kept |= {"train_metrics", "energy_source", "backend", "total_steps", "exit_code", "interval_ms", "value"}
    records = [json.loads(text) for text in Path("run.jsonl").read_text().splitlines()]
    records[0].pop("resource", None)  # on a busy host it is sometimes absent
    lines = [line(record, record.keys() - kept) + "\n" for record in records if record["type"] != "energy"]
    shown = [
        original + without_figures(text.removeprefix(original)) + "\n"
        for original, text in zip(logged, out.splitlines(), strict=False)
    ]
    out = "".join(shown) + without_figures("".join(out.splitlines(keepends=True)[len(logged) :]))
    text = transcript(f"wrap {' '.join(options)} cat", status, out, without_figures(err))
    golden("wrap.txt", f"{text}--- records\n{''.join(lines)}".replace(run_id, "fixed"))
