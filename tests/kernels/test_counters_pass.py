"""`matcha kernels counters -- COMMAND` with a stand-in for ncu, with the real one if it is here, and on a GPU."""

import functools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from opentelemetry_instrumentation_matcha._kernels.counters import ncu, profiling
from support.jobs import MATCHA
from support.kernel_commands import run_kernels
from support.ncu import StandIn
from support.nvml import has_gpu

NO_PERMISSION = "ERR_NVGPUCTRPERM - The user does not have permission to access NVIDIA GPU Performance Counters"
REAL = shutil.which("ncu")

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a pass needs Linux")
needs_ncu = pytest.mark.skipif(not REAL, reason="Nsight Compute is not installed")


@pytest.fixture
def counters(capfd):
    return functools.partial(run_kernels, capfd, "counters")


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return functools.partial(StandIn, tmp_path)


def value_of(option, call):
    (position,) = [position for position, word in enumerate(call) if word == option]
    return call[position + 1]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_a_pass_is_bounded_leaves_the_clocks_alone_and_keeps_stdout_for_its_result(counters, stand_in):
    program = stand_in()
    result = counters("--json", "--", "echo", "hello")
    gemm, scale = result.kernels
    assert (gemm["duration_us"], gemm["advice"][0]["speedup_pct"], scale["instructions"][0]["line"]) == (1250, 12.5, 7)
    assert result.err == "hello\n"
    options = ("--clock-control", "--pipeline-boost-state", "--config-file", "--launch-count", "--kill")
    assert [value_of(option, program.calls()[0]) for option in options] == ["none", "dynamic", "off", "20", "yes"]
    assert "energy" not in result.out


def test_the_users_words_never_become_options_of_ncu(counters, stand_in):
    program = stand_in()
    assert "unrecognized arguments" in counters("--clock-control=base", "--", "true").error
    assert "no option is passed on" in counters("--", "--clock-control", "base", "true").error
    assert "cannot run inside ncu" in counters("--", "ncu", "--clock-control", "base", "true").error
    assert "not a whole number from 1 to 1,000" in counters("--launches", "0", "--", "true").error
    assert program.calls() == []
    words = ["--clock-control", "base", "--", "$(id); *"]
    result = counters("--kernel=--clock-control", "--launches", "3", "--skip", "7", "--", "echo", *words)
    assert result.err == " ".join(words) + "\n"
    call = program.calls()[0]
    ours = call[: call.index(shutil.which("echo"))]
    options = ("--clock-control", "--kernel-name", "--launch-count", "--launch-skip")
    assert [value_of(option, ours) for option in options] == ["none", "regex:--clock-control", "3", "7"]


def test_an_older_ncu_runs_the_command_once(counters, stand_in):
    program = stand_in(unknown=["--config-file", "--pipeline-boost-state"])
    result = counters("--json", "--", "echo", "hello")
    assert (len(result.kernels), result.err.count("hello")) == (2, 1)
    assert value_of("--clock-control", program.calls()[2]) == "none"
    stand_in(unknown=["--clock-control"])
    assert "hello" not in (result := counters("--", "echo", "hello")).err
    assert "ncu failed: unrecognised option '--clock-control'" in result.error


def test_the_command_measures_no_energy_however_it_asks(counters, jobs, stand_in, monkeypatch):
    jobs.with_gpus(300)
    script = jobs.script("""
        import time, opentelemetry_instrumentation_matcha as matcha
        matcha.MatchaInstrumentor().instrument(backend="simulated", output="run.jsonl")
        with matcha.session() as session:
            time.sleep(0.3)
        print("energy:", session.result.total_energy_j)
    """)
    for name, value in jobs.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(jobs.folder)
    result = counters("--ncu", stand_in().path, "--", MATCHA, "run", "--output", "run.jsonl", sys.executable, script)
    assert result.status == 0
    assert "energy: None" in result.err
    assert "replaying kernels, so no energy is measured" in result.err
    assert jobs.records() == []


def test_the_command_inherits_no_capture_and_no_run(counters, stand_in, monkeypatch):
    stand_in()
    monkeypatch.setenv("OTEL_PYTHON_MATCHA_KERNELS", "5")
    monkeypatch.setenv("_MATCHA_OWNER", "{}")
    monkeypatch.setenv("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "flask")
    script = 'echo "$OTEL_PYTHON_MATCHA_KERNELS$_MATCHA_OWNER$OTEL_PYTHON_DISABLED_INSTRUMENTATIONS"'
    assert counters("--", "sh", "-c", script).err == "flask,matcha\n"


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (NO_PERMISSION, "NVreg_RestrictProfilingToAdminUsers=0"),
        ("Nsight Compute failed to connect to the CUDA driver (stub libcuda.so[.1] on path?).", "`nvidia-smi` works"),
        ("Profiling failed because a driver resource was unavailable.", "dcgmi profile --pause"),
        ("Something new.", "ncu failed: Something new."),
        (None, "no kernel was profiled"),
    ],
)
def test_a_failed_pass_gets_the_remedy_and_leaves_no_file(counters, stand_in, tmp_path, error, remedy):
    stand_in(error=error, saves=False)
    assert remedy in counters("--output", tmp_path / "kept.ncu-rep", "--", "true").error
    assert not (tmp_path / "kept.ncu-rep").exists()


def test_no_ncu_gets_the_remedy_and_npms_is_not_taken_for_it(counters, tmp_path, monkeypatch):
    (folder := tmp_path / "node_modules").mkdir()
    other = StandIn(folder)
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setattr(ncu, "toolkit_folders", list)
    monkeypatch.setattr(ncu, "_STANDALONE_FOLDER", str(tmp_path))
    (tmp_path / "saved").write_bytes(b"NVR\0")
    for words in (["--", sys.executable], [tmp_path / "saved"]):
        assert "(ncu) was not found. Install it" in counters(*words).error
    assert other.calls() == []


def test_a_command_that_fails_early_fails_the_pass_but_shows_what_there_is(counters, stand_in):
    stand_in()
    result = counters("--json", "--", "false")
    assert (result.status, len(json.loads(result.out)["kernels"])) == (1, 2)
    assert "only 3 of 20 launches were profiled" in result.err
    assert counters("--launches", "3", "--", "false").status == 0


def test_the_report_is_kept_and_never_overwritten(counters, stand_in, tmp_path):
    program, kept = stand_in(), tmp_path / "100%p.ncu-rep"
    live = counters("--json", "--output", kept, "--", "true").kernels
    assert counters(kept, "--json").kernels == live
    calls = program.calls()
    assert "exists already" in counters("--output", kept, "--", "true").error
    assert "No such file" in counters("--output", tmp_path / "absent/x", "--", "true").error
    assert "No such file" in counters("--trace", tmp_path / "absent", "--", "true").error
    assert (program.calls(), kept.read_bytes()) == (calls, b"NVR\0 report")


def test_at_the_time_limit_the_command_and_its_children_end(counters, stand_in, tmp_path, monkeypatch):
    stand_in()
    monkeypatch.setattr(profiling, "_SAVE_WAIT_S", 0.2)
    monkeypatch.setattr(profiling, "_EXIT_WAIT_S", 0.2)
    result = counters("--timeout", "1", "--", "sh", "-c", f"sleep 60 & echo $! > {tmp_path}/pid; wait")
    assert result.status == 1
    assert "stopped after 1 s" in result.err
    assert not is_running((tmp_path / "pid").read_text().strip())


def test_the_command_does_not_outlive_us(stand_in):
    stand_in()
    command = [MATCHA, "kernels", "counters", "--", "sh", "-c", "echo $$; exec sleep 60"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as matcha:
        pid = int(matcha.stderr.readline())
        matcha.terminate()
        assert matcha.wait(30) == 128 + signal.SIGTERM
    assert not is_running(pid)


@needs_ncu
@pytest.mark.skipif(has_gpu(), reason="there is a driver")
def test_the_real_ncu_takes_our_options_and_misses_its_driver(counters):
    result = counters("--kernel", "gemm|conv", "--skip", "5", "--", "true")
    assert "ncu cannot reach NVIDIA's driver" in result.error
    assert "unrecognised" not in result.err


@needs_ncu
def test_nvidias_sample_report(counters, tmp_path):
    if not (sample := next(Path(REAL).resolve().parent.glob("extras/samples/*/transposeCoalesced.ncu-rep"), None)):
        pytest.skip("this Nsight Compute has no samples")
    (kernel,) = counters(sample, "--json").kernels
    assert kernel["name"] == "transposeCoalesced(float*, float*, int, int)"
    assert kernel["bank_conflicts"] == sum(one["excess_wavefronts"] for one in kernel["instructions"]) > 0
    assert all(one["line"] for one in kernel["instructions"] if one["executed"])
    (tmp_path / "cut").write_bytes(sample.read_bytes()[:100_000])
    assert "cut off or damaged" in counters(tmp_path / "cut").error


@needs_ncu
@pytest.mark.gpu
@pytest.mark.torch
@pytest.mark.skipif(not has_gpu(), reason="there is no NVIDIA GPU")
def test_a_real_pass_joins_a_real_trace(counters, tmp_path):
    start = "import sys, torch\nx = torch.ones(4096, 4096, device='cuda', dtype=torch.half)\n"
    step = "(x @ x).relu_(); torch.cuda.synchronize()\n"
    profile = f"{start}with torch.profiler.profile() as p: {step}p.export_chrome_trace(sys.argv[1])"
    subprocess.run([sys.executable, "-c", profile, trace := tmp_path / "trace.json"], check=True)
    flags = ["--json", "--skip", "6", "--launches", "4", "--timeout", "300", "--trace", trace]
    result = counters(*flags, "--", sys.executable, "-c", f"{start}while True: {step}")
    if "ERR_NVGPUCTRPERM" in result.err:
        assert "NVreg_RestrictProfilingToAdminUsers=0" in result.error
        pytest.skip("this user may not read the GPU's counters")
    matmul, *others = result.kernels
    assert sum(one["count"] for one in result.kernels) == 4
    assert matmul["tensor_active_pct"] > 10
    assert others[-1]["tensor_active_pct"] == 0
    assert all(one["trace"] and one["stall_cycles"] and one["instructions"] for one in result.kernels)
