"""`matcha run` and `matcha wrap` are invisible to the job: its bytes, terminal, signals and status are its own.

The two commands differ only in whether the output passes through us. What that cannot affect is tried with one of them.
"""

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

from opentelemetry_instrumentation_matcha._cli import main
from support.jobs import MATCHA, eventually, free_port

both = pytest.mark.parametrize("verb", ["run", "wrap"])
SUMMARY = (
    r"matcha_energy gpus:Stand-in GPU total:\d+J \(\d+\.\d\dWh\) "
    r"duration:\d+\.\ds avg_power:\d+W peak_power:\d+W samples:\d+"
)
NO_STEPS = r"matcha: no steps were found.*\n"
BYTES = {"text": False}

COUNTS_SIGNALS = """
    import os, signal, sys, time
    arrivals, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.set_wakeup_fd(alarm)  # a byte for each, where handlers would merge two
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM"):
        signal.signal(getattr(signal, name), lambda *_: None)
    time.sleep(0.2)  # for the wrapper's probe to start
    print("ready", os.getpid(), flush=True)
    while (number := os.read(arrivals, 1)[0]) != signal.SIGALRM:
        print(signal.Signals(number).name, flush=True)
"""


@pytest.fixture(autouse=True)
def host(jobs):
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


@pytest.mark.parametrize(
    ("verb", "script", "status"), [("run", "exit 7", 7), ("wrap", "kill -9 $$", 137), ("run", "kill $$", 143)]
)
def test_the_status_is_the_jobs(jobs, verb, script, status):
    done = jobs.run(MATCHA, verb, "--output", "run.jsonl", "--", "sh", "-c", script, status=status)
    assert re.fullmatch(SUMMARY + "\n", done.stdout)
    assert done.stderr == ""
    assert jobs.records("session_end")[0]["exit_code"] == status


@pytest.mark.parametrize(
    ("verb", "content", "mode", "status", "message"),
    [
        ("wrap", "true", 0o644, 126, "matcha: ./job: Permission denied\n"),
        ("run", "#!/no/such/python", 0o755, 127, "matcha: ./job: its interpreter was not found\n"),
        ("run", "exit 5", 0o755, 5, ""),
    ],
)
def test_a_command_starts_as_in_a_shell(jobs, verb, content, mode, status, message):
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
        ("run --otlp-header oops touch ran", 1, "--otlp-header expects KEY=VALUE"),
        ("run --output ran ./job", 127, "matcha: ./job: command not found\n"),
        ("wrap --output ran ./job", 127, "matcha: ./job: command not found\n"),
        ("wrap --json touch ran", 1, "needs --output"),
        ("wrap --step-pattern ( touch ran", 1, "--step-pattern"),
    ],
)
def test_a_bad_command_line_stops_it_before_the_job(tmp_path, monkeypatch, capsys, arguments, status, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as exited:
        sys.exit(main(arguments.split()))
    assert exited.value.code == status
    assert message in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("ours", ["run", "wrap --js --out run.jsonl --lab=a=b", "run --output=run.jsonl --json --"])
def test_the_jobs_flags_may_look_like_ours_and_ours_may_be_shortened(jobs, ours):
    module = sys.executable, "-m", "opentelemetry_instrumentation_matcha"  # which is the same command
    done = jobs.run(*module, *ours.split(), "echo", "--o", "x", "--otl", "--=", "--json", "--", "-h")
    assert (done.stdout.splitlines()[0], re.sub(NO_STEPS, "", done.stderr)) == ("--o x --otl --= --json -- -h", "")
    assert bool(jobs.records()) == ("run.jsonl" in ours)


@both
def test_bytes_pass_unchanged_and_the_streams_stay_apart(jobs, verb):
    noise = b"\xff\xfe\x00 \x1b[31mred\x1b[0m\r50%\r100%\r\n" + bytes(range(256)) * 5000 + b"x" * 2**21 + b"\n"
    (jobs.folder / "noise").write_bytes(noise)
    command = "cat noise; cat noise noise >&2; exit 3"
    done = jobs.run(MATCHA, verb, "--output", "run.jsonl", "sh", "-c", command, status=3, popen=BYTES)
    assert (without_summary(done.stdout), done.stderr) == (noise, noise * 2)


def test_streams_that_share_a_file_keep_their_order(jobs):
    command = "for i in $(seq 300); do echo out $i; echo err $i >&2; done; exit 3"
    done = jobs.run(MATCHA, "wrap", "sh", "-c", command, status=3, popen=BYTES | {"stderr": subprocess.STDOUT})
    assert without_summary(done.stdout).decode() == "".join(f"out {i}\nerr {i}\n" for i in range(1, 301))


def test_a_prompt_arrives_before_its_line_ends(jobs):
    job = jobs.start(MATCHA, "wrap", *python(jobs, "import sys; print('Name? ', end=''); print(input(), end='')"))
    assert job.stdout.read(6) == "Name? "
    job.stdin.write("Ada\n")
    assert re.fullmatch(f"Ada\n{SUMMARY}\n", jobs.finish(job).stdout)


@both
def test_the_job_keeps_its_environment_descriptors_and_ignored_signals(jobs, verb):
    with socket.socket() as inherited:
        command = f"grep Sig[IB] /proc/self/status; env; test -S /proc/$$/fd/{inherited.fileno()}"
        options = {"popen": {"pass_fds": [inherited.fileno()]}, "LANG": "C", "LC_ALL": ""}
        jobs.env.pop("LC_CTYPE", None)
        bare, wrapped = (jobs.run("nohup", *prefix, "sh", "-c", command, **options) for prefix in ([], [MATCHA, verb]))
    assert wrapped.stdout.splitlines()[:2] == bare.stdout.splitlines()[:2]
    added = {line.partition("=")[0] for line in set(wrapped.stdout.splitlines()[:-1]) ^ set(bare.stdout.splitlines())}
    assert added - {"PYTHONUNBUFFERED"} == {"_MATCHA_OWNER"}


@both
def test_a_job_on_a_terminal_keeps_one_follows_its_size_and_gets_ctrl_c_once(jobs, verb):
    source = """
    import os, time
    print([os.isatty(n) for n in range(3)], tuple(os.get_terminal_size(1)), "a\\rb", flush=True)
    while os.get_terminal_size(1).columns == 97:
        time.sleep(0.01)
    print(input(), tuple(os.get_terminal_size(1)))
    """
    terminal = Terminal(jobs, MATCHA, verb, *python(jobs, source + COUNTS_SIGNALS))
    assert terminal.read_until(b"\n") == b"[True, True, True] (97, 31) a\rb\r\n"
    terminal.resize(40, 120)
    os.write(terminal.master, b"typed\n")
    assert b"typed (120, 40)\r\nready" in terminal.read_until(b"ready")
    os.write(terminal.master, b"\x03")
    terminal.read_until(b"SIGINT")
    terminal.job.send_signal(signal.SIGALRM)
    shown = terminal.read_until(b"samples:")
    assert shown.count(b"SIGINT") == 1
    assert b"SIGINT\r\nmatcha_energy" in shown


@both
def test_each_signal_arrives_once_whoever_it_is_aimed_at(jobs, verb):
    command = python(jobs, COUNTS_SIGNALS)
    job = jobs.start(MATCHA, verb, "--output", "run.jsonl", *command, popen={"start_new_session": True})
    job.stdout.readline()
    everyone = everyone_in(job)
    as_pkill_picks = [pid for pid in everyone if bytes(command[1]) in Path(f"/proc/{pid}/cmdline").read_bytes()]
    for targets in ([-job.pid], [job.pid], everyone, as_pkill_picks):  # the wrapper alone right after its group
        for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
            for pid in targets:
                os.kill(pid, getattr(signal, name))
            assert job.stdout.readline() == name + "\n"
        job.send_signal(signal.SIGQUIT)  # passed on once the wrapper has dealt with the others
        assert job.stdout.readline() == "SIGQUIT\n"
    job.send_signal(signal.SIGALRM)
    assert re.fullmatch(SUMMARY + "\n", job.stdout.read())
    assert job.wait() == 0
    assert jobs.records("session_end")[0]["exit_code"] == 0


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


@pytest.mark.parametrize(
    ("verb", "trouble"),
    [
        *(("wrap", trouble) for trouble in ("no GPU", "no sensor", "full disk", "deaf collector")),
        *(("run", trouble) for trouble in ("no GPU", "busy port", "no folder")),
    ],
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
            "deaf collector": ([f"--otlp=http://127.0.0.1:{port}"], "no answer"),
        }[trouble]
        host.state.count = int(trouble != "no GPU")
        if trouble == "no sensor":
            host.gpus[0].has_power = host.gpus[0].has_counter = host.gpus[0].sample_gap_s = 0
        done = jobs.run(MATCHA, verb, *flags, "sh", "-c", "sleep 0.6; echo worked")
    (warning,) = [line for line in re.sub(NO_STEPS, "", done.stderr).splitlines() if "exporter pushing" not in line]
    assert cause in warning
    assert done.stdout.startswith("worked\n")
    assert ("matcha_energy" in done.stdout) == (trouble not in ("no GPU", "no sensor"))


def test_a_dead_collector_costs_one_warning_and_is_not_billed_to_the_run(jobs):
    job = jobs.start(MATCHA, "run", "--output=run.jsonl", f"--otlp=http://127.0.0.1:{free_port()}", "echo", "worked")
    assert "pushing to" in job.stderr.readline()
    assert re.search("not delivered.*refused", job.stderr.readline())
    assert jobs.records("session_end")  # the run had ended before the first export
    assert re.fullmatch(f"worked\n{SUMMARY}\n", job.stdout.read())
    assert (job.wait(), job.stderr.read()) == (0, "")


def test_a_full_disk_under_the_jobs_own_output_does_not_end_it(jobs):
    done = jobs.run("sh", "-c", f"{MATCHA} wrap sh -c 'echo a; sleep 0.2; echo b; touch ran' >/dev/full")
    said = re.sub(NO_STEPS, "", done.stderr)
    assert said == "matcha: the job's output cannot be written (No space left on device); the job goes on\n"
    assert (jobs.folder / "ran").exists()


def test_a_closed_stdout_stays_closed(jobs):
    assert re.fullmatch(NO_STEPS, jobs.run("sh", "-c", f"{MATCHA} wrap sh -c 'test ! -e /proc/$$/fd/1' >&-").stderr)
