"""`matcha run` and `matcha wrap` are invisible to the job: its bytes, terminal, signals and status are its own."""

import fcntl
import os
import re
import signal
import socket
import struct
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from support.jobs import MATCHA, eventually, free_port

both = pytest.mark.parametrize("verb", ["run", "wrap"])
SUMMARY = (
    r"matcha_energy gpus:Stand-in GPU total:\d+J \(\d+\.\d\dWh\) "
    r"duration:\d+\.\ds avg_power:\d+W peak_power:\d+W samples:\d+"
)
BYTES = {"text": False}

COUNTS_SIGNALS = """
    import os, signal, sys, time
    arrivals, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.set_wakeup_fd(alarm)  # a byte for each, where handlers would merge two
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM):
        signal.signal(number, lambda *_: None)
    time.sleep(0.2)
    print("ready", os.getpid(), flush=True)
    while (number := os.read(arrivals, 1)[0]) != signal.SIGALRM:
        print(signal.Signals(number).name, flush=True)
"""


@pytest.fixture(autouse=True)
def host(jobs):
    del jobs.env["OTEL_EXPORTER_OTLP_ENDPOINT"]
    return jobs.with_gpus(300)


def python(jobs, source):
    return sys.executable, jobs.script(source)


def everyone_in(job):
    return [job.pid, *map(int, Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split())]


def without_summary(stdout):
    body, summary = stdout.rsplit(b"matcha_energy", 1)
    assert re.fullmatch(SUMMARY + r"\r?\n", "matcha_energy" + summary.decode())
    return body


class Terminal:
    def __init__(self, jobs, *command):
        self.master, slave = os.openpty()
        self.resize(31, 97)
        self.shown = b""
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], slave)
        take = {"start_new_session": True, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
        self.job = jobs.start(*command, popen=streams | take)
        os.close(slave)

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def read_until(self, text):
        while text not in self.shown:
            self.shown += os.read(self.master, 4096)
        return self.shown


@both
@pytest.mark.parametrize(("script", "status"), [("exit 0", 0), ("exit 7", 7), ("kill -9 $$", 137), ("kill $$", 143)])
def test_the_status_is_the_jobs(jobs, verb, script, status):
    done = jobs.run(MATCHA, verb, "--output", "run.jsonl", "--", "sh", "-c", script, status=status)
    assert re.fullmatch(SUMMARY + "\n", done.stdout)
    assert done.stderr == ""
    assert jobs.records("session_end")[0]["exit_code"] == status


@both
@pytest.mark.parametrize(
    ("content", "mode", "status", "message"),
    [
        (None, None, 127, "matcha: ./job: command not found\n"),
        ("true", 0o644, 126, "matcha: ./job: Permission denied\n"),
        ("#!/no/such/python", 0o755, 127, "matcha: ./job: its interpreter was not found\n"),
        ("exit 5", 0o755, 5, ""),
    ],
)
def test_a_command_starts_as_in_a_shell(jobs, verb, content, mode, status, message):
    if content:
        (jobs.folder / "job").write_text(content + "\n")
        (jobs.folder / "job").chmod(mode)
    assert jobs.run(MATCHA, verb, "./job", status=status).stderr == message


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("", 1, ""),
        ("run", 2, "name a command"),
        ("wrap --", 2, "name a command"),
        ("run --interval -5 true", 2, "milliseconds above 0"),
        ("run --label oops touch ran", 1, "--label expects KEY=VALUE"),
        ("run --label =x touch ran", 1, "--label expects KEY=VALUE"),
        ("run --gpus zero touch ran", 1, "--gpus is not valid"),
        ("run --prometheus :99999 touch ran", 1, "--prometheus expects"),
        ("run --otlp localhost:4318 touch ran", 1, "--otlp expects a URL"),
        ("wrap --json touch ran", 1, "needs --output"),
        ("wrap --step-pattern ( touch ran", 1, "--step-pattern"),
    ],
)
def test_a_bad_flag_stops_it_before_the_job(jobs, arguments, status, message):
    done = jobs.run(MATCHA, *arguments.split(), status=status)
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not (jobs.folder / "ran").exists()


@pytest.mark.parametrize("before", ["run", "wrap --js --out run.jsonl --lab=a=b", "run --output=run.jsonl --json --"])
def test_the_jobs_flags_may_look_like_ours_and_ours_may_be_shortened(jobs, before):
    done = jobs.run(MATCHA, *before.split(), "echo", "--o", "x", "--otl", "--=")
    assert done.stdout.splitlines()[0] == "--o x --otl --="
    assert bool(jobs.records()) == ("run.jsonl" in before)


def test_the_module_is_the_command_and_the_jobs_flags_are_its_own(jobs):
    done = jobs.run(sys.executable, "-m", "opentelemetry_instrumentation_matcha", "run", "echo", "--json", "--", "-h")
    assert (done.stdout.splitlines()[0], done.stderr) == ("--json -- -h", "")


@both
def test_bytes_pass_unchanged_and_the_streams_stay_apart(jobs, verb):
    noise = b"\xff\xfe\x00 \x1b[31mred\x1b[0m\r50%\r100%\r\n" + bytes(range(256)) * 5000 + b"x" * 2**21 + b"\n"
    (jobs.folder / "noise").write_bytes(noise)
    command = "cat noise; cat noise noise >&2; exit 3"
    done = jobs.run(MATCHA, verb, "--output", "run.jsonl", "sh", "-c", command, status=3, popen=BYTES)
    assert (without_summary(done.stdout), done.stderr) == (noise, noise * 2)


def test_streams_that_share_a_file_keep_their_order(jobs):
    command = "for i in $(seq 300); do echo out $i; echo err $i >&2; done"
    done = jobs.run(MATCHA, "wrap", "sh", "-c", command, popen=BYTES | {"stderr": subprocess.STDOUT})
    assert without_summary(done.stdout).decode() == "".join(f"out {i}\nerr {i}\n" for i in range(1, 301))


def test_a_prompt_arrives_before_its_line_ends(jobs):
    job = jobs.start(MATCHA, "wrap", *python(jobs, "import sys; print('Name? ', end=''); print(input(), end='')"))
    assert job.stdout.read(6) == "Name? "
    job.stdin.write("Ada\n")
    assert re.fullmatch(f"Ada\n{SUMMARY}\n", jobs.finish(job).stdout)


@both
def test_the_job_keeps_its_environment_and_descriptors(jobs, verb):
    with socket.socket() as inherited:
        command = f"env; test -S /proc/$$/fd/{inherited.fileno()}"
        options = {"popen": {"pass_fds": [inherited.fileno()]}, "LANG": "C", "LC_ALL": ""}
        jobs.env.pop("LC_CTYPE", None)
        bare, wrapped = (jobs.run(*prefix, "sh", "-c", command, **options) for prefix in ([], [MATCHA, verb]))
    added = {line.partition("=")[0] for line in set(wrapped.stdout.splitlines()[:-1]) ^ set(bare.stdout.splitlines())}
    assert added - {"PYTHONUNBUFFERED"} == {"_MATCHA_OWNER"}


@both
def test_a_job_on_a_terminal_keeps_one_and_follows_its_size(jobs, verb):
    source = """
        import os, time
        print([os.isatty(n) for n in range(3)], tuple(os.get_terminal_size(1)), "a\\rb", flush=True)
        while os.get_terminal_size(1).columns == 97:
            time.sleep(0.01)
        print(input(), tuple(os.get_terminal_size(1)))
    """
    terminal = Terminal(jobs, MATCHA, verb, *python(jobs, source))
    assert terminal.read_until(b"\n") == b"[True, True, True] (97, 31) a\rb\r\n"
    terminal.resize(40, 120)
    os.write(terminal.master, b"typed\n")
    assert b"typed (120, 40)\r\nmatcha_energy" in terminal.read_until(b"samples:")


@both
def test_ctrl_c_arrives_once(jobs, verb):
    terminal = Terminal(jobs, MATCHA, verb, *python(jobs, COUNTS_SIGNALS))
    terminal.read_until(b"\n")
    os.write(terminal.master, b"\x03")
    terminal.read_until(b"SIGINT")
    terminal.job.send_signal(signal.SIGALRM)
    assert terminal.read_until(b"samples:").count(b"SIGINT") == 1


@both
@pytest.mark.parametrize("target", ["wrapper", "group", "every process"])
def test_each_signal_arrives_once(jobs, verb, target):
    job = jobs.start(
        MATCHA, verb, "--output", "run.jsonl", *python(jobs, COUNTS_SIGNALS), popen={"start_new_session": True}
    )
    job.stdout.readline()
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        for pid in {"wrapper": [job.pid], "group": [-job.pid], "every process": everyone_in(job)}[target]:
            os.kill(pid, getattr(signal, name))
        assert job.stdout.readline() == name + "\n"
    job.send_signal(signal.SIGALRM)
    assert re.fullmatch(SUMMARY + "\n", job.stdout.read())
    assert job.wait() == 0
    assert jobs.records("session_end")


def test_a_signal_for_whatever_has_the_scripts_name_arrives_once(jobs):
    job = jobs.start(MATCHA, "run", *(command := python(jobs, COUNTS_SIGNALS)))
    job.stdout.readline()
    for pid in everyone_in(job):
        if bytes(command[1]) in Path(f"/proc/{pid}/cmdline").read_bytes():  # as pkill -f picks them
            os.kill(pid, signal.SIGTERM)
    job.send_signal(signal.SIGALRM)
    assert job.stdout.read().count("SIGTERM") == 1


def test_a_signal_for_the_wrapper_right_after_one_for_the_group_arrives_too(jobs):
    job = jobs.start(MATCHA, "run", *python(jobs, COUNTS_SIGNALS), popen={"start_new_session": True})
    job.stdout.readline()
    os.killpg(job.pid, signal.SIGUSR1)
    job.send_signal(signal.SIGUSR2)  # passed on when the wrapper has dealt with both
    assert job.stdout.readline() + job.stdout.readline() == "SIGUSR1\nSIGUSR2\n"
    job.send_signal(signal.SIGUSR1)
    assert job.stdout.readline() == "SIGUSR1\n"
    job.send_signal(signal.SIGALRM)


def test_ctrl_c_ends_a_shells_loop(jobs):
    loop = f"for i in 1 2; do {MATCHA} run sh -c 'echo ready; exec sleep 100'; done"
    terminal = Terminal(jobs, "bash", "-c", loop)
    terminal.read_until(b"ready")
    os.write(terminal.master, b"\x03")
    terminal.read_until(b"samples:")
    assert terminal.job.wait() == -signal.SIGINT


def test_records_can_share_a_redirected_stdout(jobs):
    jobs.run("sh", "-c", f"{MATCHA} run --output /dev/stdout sh -c 'sleep 0.5; echo hello' >out")
    lines = (jobs.folder / "out").read_text().splitlines()
    assert "hello" in lines
    assert sum(line.startswith('{"type":"session_') for line in lines) == 2


def test_a_job_in_a_group_of_its_own_still_gets_the_groups_signals(jobs):
    job = jobs.start(MATCHA, "run", "setsid", *python(jobs, COUNTS_SIGNALS), popen={"start_new_session": True})
    job.stdout.readline()
    os.killpg(job.pid, signal.SIGUSR1)
    assert job.stdout.readline() == "SIGUSR1\n"
    job.send_signal(signal.SIGALRM)
    jobs.finish(job)


@both
def test_signals_that_were_ignored_stay_ignored_and_no_others_are(jobs, verb):
    bare, wrapped = (jobs.run("nohup", *p, "grep", "Sig[IB]", "/proc/self/status") for p in ([], [MATCHA, verb]))
    assert wrapped.stdout.startswith(bare.stdout)


def test_a_reader_that_leaves_ends_the_job_as_it_would_without_us(jobs):
    job = jobs.start(MATCHA, "wrap", "yes")
    job.stdout.readline()
    job.stdout.close()
    assert (job.wait(), job.stderr.read()) == (128 + signal.SIGPIPE, "")


def test_a_process_left_running_neither_holds_us_nor_loses_its_output(jobs):
    os.mkfifo(jobs.folder / "go")
    job = jobs.start(MATCHA, "wrap", "sh", "-c", "(read x <go; echo late) & echo early")
    assert job.wait() == 0
    (jobs.folder / "go").write_text("\n")
    assert re.fullmatch(f"early\n{SUMMARY}\nlate\n", job.stdout.read())


def test_output_for_a_slow_reader_is_all_delivered(jobs):
    job = jobs.start(MATCHA, "wrap", "--output", "run.jsonl", "sh", "-c", "yes | head -c 120000")
    eventually(lambda: jobs.records("session_end"))
    assert jobs.finish(job).stdout.count("y\n") == 60_000


@both
@pytest.mark.parametrize(
    "trouble", ["no GPU", "no sensor", "busy port", "full disk", "no folder", "dead collector", "deaf collector"]
)
def test_the_job_runs_and_one_warning_names_the_cause(jobs, host, verb, trouble):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        flags, cause = {
            "no GPU": ([], "no GPU was found"),
            "no sensor": ([], "reports neither power nor energy"),
            "busy port": ([f"--prometheus=127.0.0.1:{port}"], "Address already in use"),
            "full disk": (["--output=/dev/full"], "No space left on device"),
            "no folder": (["--output=/proc/nowhere/run.jsonl"], "cannot be written to /proc/nowhere"),
            "dead collector": ([f"--otlp=http://127.0.0.1:{free_port()}"], "refused"),
            "deaf collector": ([f"--otlp=http://127.0.0.1:{port}"], "no answer"),
        }[trouble]
        host.state.count = int(trouble != "no GPU")
        if trouble == "no sensor":
            host.gpus[0].has_power = host.gpus[0].has_counter = host.gpus[0].sample_gap_s = 0
        done = jobs.run(MATCHA, verb, *flags, "sh", "-c", "sleep 0.6; echo worked")
    (warning,) = [line for line in done.stderr.splitlines() if "exporter pushing" not in line]
    assert cause in warning
    assert done.stdout.startswith("worked\n")
    assert ("matcha_energy" in done.stdout) == (trouble not in ("no GPU", "no sensor"))


def test_a_full_disk_under_the_jobs_own_output_does_not_end_it(jobs):
    done = jobs.run("sh", "-c", f"{MATCHA} wrap sh -c 'echo a; sleep 0.2; echo b; touch ran' >/dev/full")
    assert done.stderr == "matcha: the job's output cannot be written (No space left on device); the job goes on\n"
    assert (jobs.folder / "ran").exists()


def test_a_closed_stdout_stays_closed(jobs):
    assert jobs.run("sh", "-c", f"{MATCHA} wrap sh -c 'test ! -e /proc/$$/fd/1' >&-").stderr == ""
