"""The command as a user meets it: in tmux, in pipes, and with a driver that hangs."""

import contextlib
import json
import os
import re
import shutil
import signal
import sys
import threading
import time
from unittest import mock

import psutil
import pynvml
import pytest

from opentelemetry_instrumentation_matcha._cli import main
from opentelemetry_instrumentation_matcha._meter.clock import SystemClock
from support.jobs import MATCHA, eventually
from support.tmux import Tmux

WATTS = (600, 600, 600, 600, 600, 350, 600, 600)
HOSTILE = "[/b][red]x\x1b]2;taken\x07\x1b[2J"
SPELT_OUT = r"[/b][red]x\x1b]2;taken\x07\x1b[2J"
STATE = "#{alternate_on} #{cursor_flag} #{wrap_flag}"


@pytest.fixture
def host(jobs):
    return jobs.with_gpus(*WATTS)


@pytest.fixture
def tmux(jobs, host):
    if not shutil.which("tmux"):
        pytest.skip("needs tmux")
    with Tmux(jobs.folder, jobs.env) as terminal:
        yield terminal


def start(tmux, *variables):
    """Returns the monitor's process. The terminal's modes are noted before the shell can mend them."""
    script = 'trap : INT; stty -g >before; env "$@"; echo "status $?"; stty -g | cmp - before && echo "same" modes'
    tmux.type("sh", "-c", script, "-", *variables, MATCHA, "monitor")
    tmux.wait_for("STRAGGLER")
    assert tmux.format(STATE) == "1 0 0"
    return psutil.Process(int(tmux.format("#{pane_pid}"))).children(recursive=True)[-1]


def stop(tmux, host, monitor, ending, status):
    """Ends it with a key or a signal while a driver call hangs, and checks that the terminal is as it was."""
    calls, host.gpus[3].hung = host.gpus[3].calls, True
    eventually(lambda: host.gpus[3].calls > calls)
    if isinstance(ending, str):
        tmux("send-keys", ending)
    else:
        monitor.send_signal(ending)
    tmux.wait_for(f"status {status}", "same modes")
    assert tmux.format(STATE) == "0 1 1"
    after = tmux("capture-pane", "-p", "-S", "-")
    assert re.search(r"stopped\n  duration   0:\d\d\n  energy     [\d.]+ k?J\n  avg power  4\d{3}.\dW\n  peak ", after)
    assert not re.search("STRAGGLER|650W|[━┤█]", after)


def test_it_fits_80_by_24_and_follows_a_resize(tmux, jobs, host):
    host.gpus[2].pids[0] = jobs.start("sh", "-c", "read _", HOSTILE).pid
    monitor = start(tmux, "COLUMNS=80", "LINES=24")
    small = tmux.wait_for("GPU 5 is a straggler", "RAM", "COMMAND", "now")
    assert small.startswith("matcha monitor")
    assert re.findall(r"^  (\d) .*/650W .* J +90% +20.0/80G +61°C +1980", small, re.MULTILINE) == list("01234567")
    assert re.search(r"\x1b\[31m.*STRAGGLER", tmux.screen(styled=True))
    tmux("resize-window", "-x", 170, "-y", 50)
    large = tmux.wait_for("GPU memory", SPELT_OUT).splitlines()
    assert len(large[0]) == 170
    assert "taken" not in tmux.format("#{pane_title}")
    tmux("send-keys", "p")
    eventually(lambda: "GPU memory" not in tmux.screen())
    tmux("resize-window", "-x", 40, "-y", 9)
    eventually(lambda: re.match(r"matcha monitor.* q quit\n(.*\n)*  5 .*STRAGGLER(.*\n)*all .*\n\Z", tmux.screen()))
    stop(tmux, host, monitor, "q", 0)


def test_sigterm_gives_the_terminal_back(tmux, host):
    stop(tmux, host, start(tmux), signal.SIGTERM, 143)


def test_ctrl_z_gives_the_terminal_back_and_fg_takes_it_again(tmux):
    tmux.type(MATCHA, "monitor")
    tmux.wait_for("q quit")
    tmux("send-keys", "C-z")
    tmux.wait_for("Stopped")
    assert tmux.format(STATE) == "0 1 1"
    tmux.type("fg")
    tmux.wait_for("q quit")
    tmux("send-keys", "q")
    eventually(lambda: tmux.format(STATE) == "0 1 1")


def test_a_plain_terminal_gets_ascii_and_no_colour_until_ctrl_c(tmux, host):
    host.gpus[0].name = "Café 訓".encode()
    monitor = start(tmux, "LC_ALL=C", "NO_COLOR=1")
    styled = tmux.screen(styled=True)
    assert styled.isascii()
    assert "Caf? ??" in styled
    assert "====" in styled
    assert not re.search(r"\x1b\[([\d;]*;)?3[0-8][;m]", styled)
    stop(tmux, host, monitor, "C-c", 0)


def test_a_pipe_gets_pages_with_no_codes_while_gpus_hang_and_psutil_is_missing(jobs, host):
    (jobs.folder / "psutil.py").write_text("raise ImportError")
    host.gpus[0].pids[0], host.gpus[7].hung = 4242, True
    command = [MATCHA, "monitor", "--gpus", "all", "--interval", "250"]
    monitor = jobs.start(*command, FORCE_COLOR="1", PYTHONPATH=str(jobs.folder))
    lines = iter(monitor.stdout)
    seen = [next(lines)]
    host.gpus[3].hung = True
    while not re.match("  3 .*NO ANSWER", seen[-1]):
        seen.append(next(lines))
    assert re.match(r"  4 .* (59|6[0-2])\d/650W", next(lines))
    assert re.search(r"\n  5 .*STRAGGLER\n.*\n  7 .*NO ANSWER\n.*\n.*\n  0  4242 +18.0G", "".join(seen))
    monitor.stdout.close()
    assert monitor.wait(60) == 0
    assert re.fullmatch(r"matcha: .* need psutil; run `.*'psutil>=.*\n", monitor.stderr.read())
    assert all(line[:-1].isprintable() for line in seen)
    assert not any(gpu.main_thread_calls for gpu in host.gpus)


def test_sigterm_ends_it_although_its_reader_has_stalled(jobs, host):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with contextlib.suppress(BlockingIOError):
        while os.write(writer, bytes(4096)):
            pass
    os.set_blocking(writer, True)
    monitor = jobs.start(MATCHA, "monitor", popen={"stdout": writer})
    eventually(lambda: host.gpus[0].counter_reads > 1)  # two seconds in, just after its first page is due
    time.sleep(0.3)
    monitor.terminate()
    assert monitor.wait(60) == 143
    os.close(reader)
    os.close(writer)


def test_it_follows_a_real_job_and_leaves_it_its_gpus(jobs, host):
    monitor = jobs.start(MATCHA, "monitor", "--json", "--interval", "250", "run.jsonl", MATCHA_RUN_ID=jobs.run_id)
    snapshots = map(json.loads, monitor.stdout)
    assert next(snapshots)["run"]["state"] == "waiting"
    script = jobs.script("import time\nfor n in range(1, 5): print('step', n, 'loss: 2.5'); time.sleep(0.2)")
    jobs.run(MATCHA, "wrap", "--output", "run.jsonl", "--run-id", jobs.run_id, sys.executable, script)
    run = next(snapshot["run"] for snapshot in snapshots if snapshot["run"]["state"] == "finished")
    last = jobs.records("step")[-1]
    assert (run["step"], run["step_gpus"], run["train_metrics"]) == (4, 8, {"loss": 2.5})
    assert run["energy_per_step_j"] == pytest.approx(last["energy_per_step_j"], abs=0.01)
    assert len(jobs.records("session_end")[0]["gpus"]) == 8
    monitor.send_signal(signal.SIGINT)
    assert all(snapshot["gpus"] for snapshot in snapshots)  # to the end, nothing but JSON
    assert monitor.wait(60) == 0


@pytest.fixture
def fails(host, monkeypatch, capsys, tmp_path):
    """Runs the command in this process, where it must print nothing but an error, and returns its status and that."""
    tasks, repeat = [], SystemClock.repeat
    monkeypatch.setattr(SystemClock, "repeat", lambda *arguments: tasks.append(repeat(*arguments)) or tasks[-1])
    monkeypatch.setenv("MATCHA_BACKEND", "nvml")
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main(["monitor", *arguments])
        except SystemExit as usage_error:
            status = usage_error.code
        out, err = capsys.readouterr()
        assert out == ""
        return status, err

    with mock.patch.multiple(pynvml, nvmlLib=host.library, _nvmlGetFunctionPointer_cache={}):
        yield run
        host.state.count, host.state.init_hung = 0, False
        for task in tasks:
            task.stop()
        eventually(lambda: not any(thread.name == "matcha-open-nvml" for thread in threading.enumerate()))


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--gpus", "9"], 1, "--gpus names 9, which is not exactly one GPU of this host; its GPUs are 0, 1,"),
        (["--gpus", "x"], 1, "--gpus is not valid"),
        (["--interval", "0"], 2, "milliseconds above 0"),
    ],
)
def test_bad_arguments_are_named(fails, arguments, status, message):
    found, error = fails(*arguments)
    assert (found, message in error) == (status, True)


def test_a_single_look_does_not_wait_for_a_run_file(fails, host):
    host.state.count = 0
    assert fails("--once", "absent.jsonl") == (1, "matcha: absent.jsonl: no such file or folder\n")


def test_a_driver_that_never_opens_is_an_error(fails, host, monkeypatch):
    monkeypatch.setattr("opentelemetry_instrumentation_matcha._monitor.monitor._DRIVER_WAIT_S", 0.5)
    host.state.init_hung = True
    assert fails("--once") == (1, "matcha: no GPU was found (the driver does not answer); `matcha doctor` says more\n")


def test_no_gpu_is_an_error(fails, host):
    host.state.count = 0
    assert fails() == (1, "matcha: no GPU was found (the NVIDIA driver lists no GPU); `matcha doctor` says more\n")
