"""What `matcha run` and `matcha wrap` measure, store and export, in real time on stand-in GPUs."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import pytest

from opentelemetry_instrumentation_matcha._cli import main
from support.jobs import BIN, BRIEF, INSTRUMENT, MATCHA, eventually, free_port
from support.nvml import NOT_READY, uuid

SUFFIX = r" energy:(\d+\.\d)J/step avg_power:(\d+)W peak_power:(\d+)W"
OUTPUT = "--output=run.jsonl"
LOGS_EVERY_TEN = """
    import time
    for step in range(0, 70, 10):
        time.sleep(0.25)
        print(f"step {step} loss: {step / 100}")
    print("step 60 val_loss: 9.5")
"""
TAKES_STEPS = """
    import time
    from opentelemetry import trace
    for step in range(1, 9):
        with trace.get_tracer("job").start_as_current_span("step"):
            time.sleep(0.1)
        print(f"step {step} loss: 0.5")
"""


def python(jobs, source):
    return sys.executable, jobs.script(source)


def exporting(jobs):
    return {"OTEL_EXPORTER_OTLP_ENDPOINT": jobs.got.endpoint}


def watts(record):
    return record.get("total_energy_j", record.get("energy_j")) / record["duration_s"]


def test_wrap_puts_estimates_on_lines_and_settled_figures_in_the_file_and_on_spans(jobs):
    jobs.with_gpus(300, 200)
    done = jobs.run(MATCHA, "wrap", OUTPUT, "--label", "config=a,b", *python(jobs, LOGS_EVERY_TEN), **exporting(jobs))
    first, *lines, validation, summary = done.stdout.splitlines()
    assert (first, validation) == ("step 0 loss: 0.0", "step 60 val_loss: 9.5")
    assert summary.startswith("matcha_energy gpus:2x Stand-in GPU total:")
    steps, (end,) = jobs.records("step"), jobs.records("session_end")
    assert [(step["step"], step["step_gap"]) for step in steps] == [(n, 10) for n in range(10, 70, 10)]
    for line, step, span in zip(lines, steps, jobs.got.spans("train.step"), strict=True):
        joules, power, _ = re.fullmatch(rf"step {step['step']} loss: [\d.]+{SUFFIX}", line).groups()
        assert (float(joules), int(power)) == pytest.approx((step["energy_per_step_j"], 500), rel=BRIEF)
        assert step["energy_per_step_j"] == pytest.approx(500 * step["duration_s"] / 10, rel=BRIEF)
        assert (span.span_id, span.links) == (step["span_id"], [end["span_id"]])
        assert span.attributes["matcha.train.metric.loss"] == step["train_metrics"]["loss"] == step["step"] / 100
        assert (span.attributes["matcha.label.config"], span.attributes["matcha.step_source"]) == ("a,b", "log")
    assert end["total_steps"] == jobs.got.last_points("matcha.train.step.energy")[0].count == 60
    assert end["energy_per_step_j"] == pytest.approx(sum(step["energy_j"] for step in steps) / 60, abs=0.001)
    assert jobs.got.last_points("matcha.train.metric.val_loss")[0].value == jobs.records("metric")[-1]["value"] == 9.5
    assert not jobs.got.series("matcha_power_watts")  # usematcha's names come with its flags alone


def test_progress_bars_count_and_are_left_as_they_are(jobs):
    jobs.with_gpus(300)
    source = r"""
        import sys, time
        for step in range(1, 7):
            time.sleep(0.2)
            sys.stderr.write(f"\r {step}%|#         | {step}/100 [00:01<00:20,  5.00it/s]")
            if step % 3 == 0:
                sys.stderr.write("\r      \r")
                print({"loss": step / 10})
    """
    done = jobs.run(MATCHA, "wrap", OUTPUT, *python(jobs, source), popen={"text": False})
    assert b"energy" not in done.stderr
    assert b"\n" not in done.stderr
    assert all(re.fullmatch(r"\{'loss': 0\.\d\}" + SUFFIX, line) for line in done.stdout.decode().splitlines()[:2])
    steps = jobs.records("step")
    assert sum(step["step_gap"] for step in steps) == 5
    assert {step["step"]: step["train_metrics"]["loss"] for step in steps if "train_metrics" in step} == {
        3: 0.3,
        6: 0.6,
    }


def test_a_program_that_buffers_its_output_gets_the_mean_of_each_burst(jobs):
    jobs.with_gpus(300)
    (jobs.folder / "train.c").write_text("""
        #include <stdio.h>
        #include <unistd.h>
        int main() { for (int i = 1; i <= 200; i++) { usleep(10000); printf("step %4d | loss 1.5 %70s\\n", i, "|"); } }
    """)
    subprocess.run(["cc", "-o", "train", "train.c"], cwd=jobs.folder, check=True)
    done = jobs.run(MATCHA, "wrap", OUTPUT, "./train")
    steps = jobs.records("step")
    assert sum(step["step_gap"] for step in steps) == 200
    assert len(steps) < 10
    assert min(step["energy_per_step_j"] for step in steps) > 1
    assert "energy:0.0" not in done.stdout


def test_a_pattern_overrides_the_parser(jobs):
    jobs.with_gpus(300)
    script = "for i in 2 4 6; do sleep 0.1; echo step 9$i; echo round $i; done"
    jobs.run(MATCHA, "wrap", OUTPUT, "--step-pattern", r"round (\d+)", "sh", "-c", script)
    assert [(step["step"], step["step_gap"]) for step in jobs.records("step")] == [(4, 2), (6, 2)]


@pytest.mark.parametrize(
    ("flags", "variables", "gpus"),
    [([], {"CUDA_VISIBLE_DEVICES": "2"}, [2]), (["--gpus", "0,0"], {}, [0]), (["--gpus", "-1"], {}, [0, 1, 2])],
)
def test_each_of_the_jobs_gpus_counts_once_and_one_without_a_counter_makes_the_run_polled(jobs, flags, variables, gpus):
    jobs.with_gpus(100, 200, 400).gpus[1].has_counter = 0
    done = jobs.run(MATCHA, "run", "--json", *flags, "sleep", "0.5", **variables)
    start, *_, end = records = list(map(json.loads, done.stderr.splitlines()))
    assert {record["energy_source"] for record in records} == {"polled" if 1 in gpus else "counter"}
    assert [gpu["uuid"] for gpu in start["gpus"]] == [uuid(gpu) for gpu in gpus]
    assert watts(end) == pytest.approx(sum(100 * 2**gpu for gpu in gpus), rel=BRIEF)
    assert (end["total_steps"], end["energy_per_step_j"]) == (0, None)


def test_driver_trouble_harms_neither_the_job_nor_the_total(jobs):
    host = jobs.with_gpus(300)
    job = jobs.start(MATCHA, "wrap", OUTPUT, "sh", "-c", "read x; exit 0")
    eventually(lambda: jobs.records("energy"))
    host.reset_counter()
    host.gpus[0].error, calls = NOT_READY, host.gpus[0].calls
    eventually(lambda: host.gpus[0].calls > calls + 2)
    host.gpus[0].error = 0
    eventually(lambda: jobs.records("energy")[2:])
    jobs.finish(job)
    assert watts(jobs.records("session_end")[0]) == pytest.approx(300, rel=BRIEF)


def test_a_killed_run_keeps_its_steps_and_total(jobs):
    jobs.with_gpus(300)
    script = "i=0; while sleep 0.1; do i=$((i+1)); echo step $i; done"
    job = jobs.start(MATCHA, "wrap", OUTPUT, "sh", "-c", script, popen={"start_new_session": True})
    eventually(lambda: jobs.records("step"))
    os.killpg(job.pid, signal.SIGKILL)
    job.wait()
    last = jobs.records("energy")[-1]
    assert last["running_energy_j"] == pytest.approx(300 * last["duration_s"], rel=BRIEF)
    assert not jobs.records("session_end")


def test_secrets_are_sent_and_never_stored(jobs):
    jobs.with_gpus(300)
    flags = [f"--otlp={jobs.got.endpoint}/v1/metrics", "--otlp-header", "Authorization=Basic aHVudGVyMg==,x"]
    variables = {"OTEL_EXPERIMENTAL_RESOURCE_DETECTORS": "process", "OTEL_RESOURCE_ATTRIBUTES": "api.key=hunter4"}
    done = jobs.run(MATCHA, "run", OUTPUT, *flags, "true", "--token", "hunter3", **variables)
    assert {headers["Authorization"] for headers in jobs.got.headers} == {"Basic aHVudGVyMg==,x"}
    assert not re.search("aHVudGVyMg|hunter", (jobs.folder / "run.jsonl").read_text() + done.stderr)
    assert jobs.records()[0]["cmd"] == ["true", "--token", "***"]


def test_no_exporter_is_loaded_unless_one_is_asked_for(jobs):
    jobs.with_gpus(300)
    imports = jobs.run(MATCHA, "run", "true", PYTHONPROFILEIMPORTTIME="1").stderr
    assert "opentelemetry.trace" in imports
    assert not re.search(r"opentelemetry\.exporter|grpc|protobuf|_wrapper\.logs", imports)


def test_the_standard_variables_choose_the_exporter_the_service_and_the_parent(jobs):
    jobs.with_gpus(300)
    variables = {"OTEL_TRACES_EXPORTER": "console", "OTEL_METRICS_EXPORTER": "none", "OTEL_SERVICE_NAME": "mine"}
    done = jobs.run(MATCHA, "run", "true", TRACEPARENT=f"00-{'a' * 32}-{'b' * 16}-01", **variables, **exporting(jobs))
    span = json.loads(re.sub(r"matcha_energy .*", "", done.stdout))
    assert (span["name"], span["parent_id"]) == ("train.run", "0x" + "b" * 16)
    assert span["resource"]["attributes"]["service.name"] == "mine"
    assert not jobs.got.headers


@pytest.mark.parametrize("how", ["run with --otlp", "wrap", "wrap, itself instrumented"])
def test_an_instrumented_job_makes_one_run_counted_once(jobs, how):
    jobs.with_gpus(300)
    outer, endpoint = {
        "run with --otlp": ([MATCHA, "run", f"--otlp={jobs.got.endpoint}"], f"{jobs.got.endpoint}/overridden"),
        "wrap": ([MATCHA, "wrap"], jobs.got.endpoint),
        "wrap, itself instrumented": ([INSTRUMENT, MATCHA, "wrap"], jobs.got.endpoint),
    }[how]
    jobs.run(
        *outer,
        OUTPUT,
        "--label=a=1",
        f"--run-id={jobs.run_id}",
        INSTRUMENT,
        *python(jobs, TAKES_STEPS),
        MATCHA_RUN_ID="two",
        OTEL_EXPORTER_OTLP_ENDPOINT=endpoint,
    )
    kinds = [record["type"] for record in jobs.records()]
    assert [kinds.count(kind) for kind in ("session_start", "process_start", "step", "session_end")] == [1, 1, 8, 1]
    assert sorted(span.name for span in jobs.got.all_spans) == ["step"] * 8 + ["train.run"]
    assert {(s.attributes["matcha.run_id"], s.attributes["matcha.label.a"]) for s in jobs.got.all_spans} == {
        (jobs.run_id, "1")
    }
    assert len(jobs.got.series("hw.energy")) == len(jobs.got.series("matcha.train.step.energy")) == 1


def test_wrappers_that_are_slurm_siblings_share_the_gpus_out(jobs):
    jobs.with_gpus(100, 400)
    job = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2"}
    ranks = [jobs.start(MATCHA, "run", OUTPUT, "sleep", "1", SLURM_PROCID=r, SLURM_LOCALID=r, **job) for r in "01"]
    for rank in ranks:
        jobs.finish(rank)
    assert sorted(map(watts, jobs.records("session_end"))) == pytest.approx([100, 400], rel=BRIEF)
    assert len({record["run_id"] for record in jobs.records()}) == 1


def test_two_commands_of_one_run_both_get_a_summary_but_count_a_shared_gpu_once(jobs):
    jobs.with_gpus(300)
    first = jobs.start(MATCHA, "run", OUTPUT, "cat", MATCHA_RUN_ID=jobs.run_id)
    eventually(jobs.records)
    second = jobs.run(MATCHA, "run", OUTPUT, "sleep", "0.5", MATCHA_RUN_ID=jobs.run_id)
    jobs.finish(first)
    assert int(re.search(r"avg_power:(\d+)W", second.stdout)[1]) == pytest.approx(300, rel=BRIEF)
    assert "another process of the run" in second.stderr
    assert ["total_energy_j" in end for end in jobs.records("session_end")] == [False, True]


def test_a_sweep_inside_one_slurm_script_can_be_diffed(jobs, capsys):
    jobs.with_gpus(400, 200)
    sweep = [
        jobs.start(MATCHA, "run", f"--gpus={n}", f"--output={n}.jsonl", "sleep", "1", SLURM_JOB_ID=str(os.getpid()))
        for n in "01"
    ]
    for job in sweep:
        jobs.finish(job)
    assert main(["diff", "--json", *(str(jobs.folder / f"{n}.jsonl") for n in "01")]) == 0
    runs = json.loads(capsys.readouterr().out)["runs"]
    assert [run["avg_power_w"] for run in runs] == pytest.approx([400, 200], rel=BRIEF)


@pytest.mark.torch
def test_torchruns_ranks_that_all_log_count_each_step_once(jobs):
    jobs.with_gpus(300, 300)
    source = """
        import os, pathlib, time
        for step in range(1, 8):
            time.sleep(0.2)
            pathlib.Path(f"reached.{step}.{os.environ['RANK']}").touch()
            while len(list(pathlib.Path().glob(f"reached.{step}.*"))) < 2:  # a barrier that spares importing torch
                time.sleep(0.002)
            print(f"step {step} loss: 0.5")
    """
    torchrun = [BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    jobs.run(MATCHA, "wrap", OUTPUT, *torchrun, jobs.script(source))
    steps = jobs.records("step")
    assert sum(step["step_gap"] for step in steps) == 6
    assert list(map(watts, steps)) == pytest.approx([600] * len(steps), rel=BRIEF)


def test_wrappers_on_two_nodes_agree_on_the_run_and_name_their_files_by_host(jobs):
    jobs.with_gpus(300)
    (jobs.folder / "torchrun").symlink_to("/bin/true")
    for node in "01":
        jobs.run(
            MATCHA, "run", OUTPUT, "./torchrun", "--nnodes=2", f"--node-rank={node}", "--master-addr=a", "train.py"
        )
    starts = jobs.records("session_start", f"run.{socket.gethostname()}.jsonl")
    assert starts[0]["run_id"] == starts[1]["run_id"]


def test_wrap_says_when_a_job_that_went_well_had_no_steps(jobs):
    jobs.with_gpus(300)
    jobs.env |= {"OTEL_TRACES_EXPORTER": "none", "OTEL_METRICS_EXPORTER": "none", "OTEL_LOGS_EXPORTER": "none"}
    own_steps = jobs.script(TAKES_STEPS.replace("print", "str"))
    commands = [
        (["wrap"], "echo working"),
        (["wrap", r"--step-pattern=Tick (\d+)"], "echo tick 1; echo tick 2"),
        (["wrap"], "echo step 1 loss 2.5; sleep 0.1; echo step 2 loss 2.4"),
        (["wrap"], f"{INSTRUMENT} {sys.executable} {own_steps}"),
        (["run"], "echo working"),
    ]
    started = [jobs.start(MATCHA, *ours, "sh", "-c", f"{command}; sleep 0.2") for ours, command in commands]
    said = [jobs.finish(job).stderr for job in started]
    assert re.fullmatch(r"matcha: no steps were found.*describe yours with --step-pattern.*\n", said[0])
    assert r"--step-pattern 'Tick (\d+)' must match" in said[1]
    assert said[2:] == [""] * 3


@pytest.mark.parametrize(("printed", "lines"), [("", []), ("50%%", ["50%"]), (r"done\n", ["done"])])
def test_the_summary_of_run_has_its_own_line_in_a_file(jobs, printed, lines):
    jobs.with_gpus(300)
    jobs.run("sh", "-c", f"{MATCHA} run printf '{printed}' >log")
    *before, summary = (jobs.folder / "log").read_text().splitlines()
    assert (before, summary.split()[0]) == (lines, "matcha_energy")


@pytest.mark.parametrize(
    ("verb", "script", "status", "ended_by"),
    [
        ("run", "kill $PPID; exec sleep 60", 143, "SIGTERM"),
        ("wrap", "trap 'exit 0' TERM; kill $PPID; while :; do sleep 0.1; done", 0, "SIGTERM"),
        ("wrap", "kill $$", 143, "SIGTERM"),
        ("run", "exit 143", 143, None),
    ],
    ids=["passed on", "the job ends cleanly", "the job alone", "only its status"],
)
def test_a_run_that_sigterm_ended_says_so(jobs, verb, script, status, ended_by):
    jobs.with_gpus(300)
    jobs.run(MATCHA, verb, OUTPUT, "sh", "-c", f"sleep 0.2; {script}", status=status, **exporting(jobs))
    (end,), (run,) = jobs.records("session_end"), jobs.got.spans("train.run")
    assert end.get("ended_by") == run.attributes.get("matcha.ended_by") == ended_by
