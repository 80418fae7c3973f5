"""What every back end must do, through its stand-in and the whole product, on the manual clock."""

import contextlib
import importlib
import math
import sys

import pytest

from opentelemetry_instrumentation_matcha._devices.backends import choose_backends
from opentelemetry_instrumentation_matcha._devices.base import DeviceError, UnsupportedError
from opentelemetry_instrumentation_matcha._devices.nvml import NvmlBackend
from support import rocm
from support.bench import ENERGY
from support.jobs import records_in
from support.nvml import GPU_IS_LOST

WITH_ENERGY = {
    "nvml": ("nvml", {}),
    "rocm": ("rocm", {}),
    "rocm-sysfs": ("rocm", {"amdsmi": None}),
    "intel-xe": ("intel", {}),
    "intel-i915": ("intel", {"source": "i915"}),
    "intel-sysman": ("intel", {"source": "sysman"}),
    "apple": ("apple", {}),
}
ALL = WITH_ENERGY | {"tpu": ("tpu", {}), "rapl": ("rapl", {})}


class Nvidia:
    def __init__(self, bench):
        self._bench = bench
        self.draw = bench.host.draw

    def installed(self):
        return contextlib.nullcontext(NvmlBackend())

    def true_j(self, start, end, index=0):
        return self._bench.host.joules_at(end, index) - self._bench.host.joules_at(start, index)

    def fail(self, index=0):
        self._bench.gpus[index].error = GPU_IS_LOST

    def sync(self):
        pass


def stand_in(bench, folder, name, **options):
    """Its files are brought up to date whenever the clock moves."""
    if name == "nvml":
        return Nvidia(bench)
    made = importlib.import_module(f"support.{name}").StandIn(folder / name, bench.clock.now, **{"count": 1} | options)
    bench.clock.watchers.append(made.sync)
    return made


@contextlib.contextmanager
def running(bench, *hosts, **settings):
    with contextlib.ExitStack() as stack:
        backends = [stack.enter_context(host.installed()) for host in hosts]
        stack.enter_context(bench.running(backends, **settings))
        yield backends


def train(bench, host, seconds, step_s=0.1, watts=300):
    until = bench.clock.now() + seconds
    while (now := bench.clock.now()) < until:
        host.draw(watts * (0.9 + 0.1 * math.sin(now)) * bench.random.gauss(1, 0.02))
        bench.span("step", step_s * bench.random.uniform(0.9, 1.1))


def error(bench, host, span, attribute=ENERGY, index=0):
    start, end = (ns / 1e9 - bench.host.state.unix_offset_s for ns in (span.start_time, span.end_time))
    return abs(span.attributes[attribute] / host.true_j(start, end, index) - 1)


def mean_error(bench, host, attribute=ENERGY):
    return math.fsum(error(bench, host, span, attribute) for span in bench.spans("step")) / len(bench.spans("step"))


@pytest.fixture
def host(request, bench, tmp_path):
    name, options = ALL[request.param]
    return stand_in(bench, tmp_path, name, **options)


every_backend = pytest.mark.parametrize("host", ALL, indirect=True)
every_gpu = pytest.mark.parametrize("host", WITH_ENERGY, indirect=True)


@every_backend
def test_a_device_keeps_to_the_protocol(bench, host, capfd):
    def attempt(read):
        with contextlib.suppress(UnsupportedError):
            return read()
        return None

    with running(bench, host, gpus=[99]) as (backend,):
        backend.load()
        (device,) = backend.devices()
        identity = device.identify()
        assert (identity, identity.backend) == (device.identify(), backend.name)
        assert backend.visible([identity], {}) == [identity]
        before = attempt(device.read_energy_j)
        bench.work(3)
        assert before is None or 0 < device.read_energy_j() - before < 1000
        assert (power := attempt(device.read_power)) is None or 0 < power.watts < 200
        assert 0 <= (device.read_status().utilization or 0) <= 1
        host.fail()
        with pytest.raises(DeviceError):
            device.read_status() if before is None else device.read_energy_j()
    assert not [line for line in "".join(capfd.readouterr()).splitlines() if "matcha" not in line]


@every_gpu
def test_the_total_is_within_one_percent_and_steps_within_three(bench, host, warnings):
    with running(bench, host) as (backend,):
        train(bench, host, 8)
    assert error(bench, host, bench.run()) < 0.01
    assert mean_error(bench, host) < 0.03
    assert {(s.attributes["matcha.backend"], s.attributes["matcha.energy_source"]) for s in bench.spans()} == {
        (backend.name, "counter")
    }
    assert list(bench.values("hw.energy").values()) == pytest.approx([bench.run().attributes[ENERGY]], rel=0.001)
    assert warnings() == []


@every_gpu
def test_nothing_is_made_up_after_a_device_fails(bench, host, warnings):
    with running(bench, host):
        train(bench, host, 3)
        host.fail()
        true_j = host.true_j(1000, bench.clock.now())
        train(bench, host, 7, step_s=0.5)
        assert bench.values("hw.status", by="hw.state")["failed"] == 1
    assert bench.run().attributes[ENERGY] == pytest.approx(true_j, rel=0.1)
    assert bench.run().attributes["matcha.incomplete"]
    assert not [span for span in bench.spans("step")[32:] if ENERGY in span.attributes]
    assert len(warnings()) == 1


def test_a_fast_counter_resolves_a_short_stall(bench, tmp_path):
    with running(bench, host := stand_in(bench, tmp_path, "rocm")):
        for _ in range(25):
            for name, seconds, watts in (("step", 0.213, 600), ("wait", 0.1, 130)):
                host.draw(watts)
                bench.span(name, seconds)
    assert mean_error(bench, host) < 0.03  # a read that spans an edge is spread over both sides
    assert error(bench, host, bench.run()) < 0.005


@pytest.mark.parametrize("after_s", [0, 6])
def test_a_frozen_fast_counter_gives_way_to_polled_power(bench, tmp_path, warnings, after_s):
    host = stand_in(bench, tmp_path, "rocm")
    with running(bench, host):
        train(bench, host, after_s)
        host.packages[0].stuck_count = host._count(host.gpus[0])
        train(bench, host, 14 - after_s)
    assert error(bench, host, bench.run()) < 0.02
    assert mean_error(bench, host) < 0.03
    assert bench.spans("step")[-1].attributes["matcha.energy_source"] == "polled"
    assert ["has stopped counting" in warning for warning in warnings()] == [True]


@pytest.mark.parametrize("name", ["rocm", "nvml"])
def test_a_counter_that_freezes_just_before_a_short_run_ends_is_not_believed(bench, tmp_path, name):
    host = stand_in(bench, tmp_path, name)
    with running(bench, host):
        train(bench, host, 0.8)
        if name == "rocm":
            host.packages[0].stuck_count = host._count(host.gpus[0])
        else:
            bench.host.freeze_counter()
        train(bench, host, 0.8)
    assert error(bench, host, bench.run()) < 0.06
    assert bench.run().attributes["matcha.energy_source"] == "polled"


def test_a_counter_of_all_ones_is_never_believed(bench, tmp_path):
    host = stand_in(bench, tmp_path, "rocm")
    host.packages[0].stuck_count = rocm.ONES_64
    with running(bench, host):
        train(bench, host, 10)
    assert error(bench, host, bench.run()) < 0.02
    assert bench.run().attributes["matcha.energy_source"] == "polled"


def test_an_apple_gpu_that_is_powered_down_uses_nothing(bench, tmp_path, warnings):
    with running(bench, host := stand_in(bench, tmp_path, "apple")):
        host.draw(0)
        bench.work(1)
        bench.span("idle", 10)
        bench.work(1)
        train(bench, host, 10, watts=20)
    assert bench.spans("idle")[0].attributes[ENERGY] < 0.001
    assert error(bench, host, bench.run()) < 0.01
    assert (warnings(), "matcha.incomplete" in bench.run().attributes) == ([], False)


def test_a_tpu_has_steps_and_status_but_no_energy(bench, tmp_path, warnings):
    with running(bench, host := stand_in(bench, tmp_path, "tpu"), output=tmp_path / "run.jsonl"):
        train(bench, host, 6, watts=100)
        (busy,) = bench.points("hw.gpu.utilization")
    assert (busy.attributes["hw.name"], busy.value > 0) == ("tpu0", True)
    assert bench.points("hw.gpu.memory.limit")[0].value > 2**30
    assert len(bench.spans("step")) > 50
    assert not [span for span in bench.spans() if ENERGY in span.attributes]
    assert (bench.points("hw.energy"), warnings(), bench.run().attributes.get("matcha.incomplete")) == ([], [], None)
    assert records_in(tmp_path / "run.jsonl", "energy")[-1]["gpus"][0]["utilization"] > 0


def test_cpu_and_dram_energy_stand_beside_the_gpus(bench, tmp_path):
    cpu = stand_in(bench, tmp_path, "rapl", dram=True)
    with running(bench, gpu := Nvidia(bench), cpu, output=tmp_path / "run.jsonl"):
        gpu.draw(500)
        train(bench, cpu, 10, step_s=0.3, watts=200)
    run = bench.run()
    assert max(error(bench, gpu, run), error(bench, cpu, run, "matcha.cpu_energy_j")) < 0.01
    assert error(bench, cpu, run, "matcha.dram_energy_j", index=1) < 0.01
    assert mean_error(bench, cpu, "matcha.cpu_energy_j") < 0.03
    totals = bench.values("hw.energy", by="hw.type")
    assert totals == pytest.approx(
        {
            kind: run.attributes[f"matcha.{name}energy_j"]
            for kind, name in (("gpu", ""), ("cpu", "cpu_"), ("memory", "dram_"))
        },
        rel=0.001,
    )
    assert list(bench.values("hw.status", by="hw.type")) == ["gpu"]
    (end,) = records_in(tmp_path / "run.jsonl", "session_end")
    assert (len(end["gpus"]), end["cpu_energy_j"]) == (1, round(run.attributes["matcha.cpu_energy_j"], 3))


def test_a_sensor_that_covers_the_cpu_says_so_and_the_cpu_is_not_added_again(bench, tmp_path):
    bench.gpus[0].name = b"NVIDIA GH200 480GB"
    with running(bench, Nvidia(bench), cpu := stand_in(bench, tmp_path, "rapl")):
        train(bench, cpu, 3)
    assert {(s.attributes["matcha.gpu.covers_cpu"], "matcha.cpu_energy_j" in s.attributes) for s in bench.spans()} == {
        (True, False)
    }
    assert list(bench.values("hw.energy", by="hw.type")) == ["gpu"]


@pytest.mark.parametrize(
    ("settings", "variables", "watts"),
    [({}, {}, {0: 100, 100: 400}), ({"gpus": "100"}, {}, {100: 400}), ({}, {"HIP_VISIBLE_DEVICES": "-1"}, {0: 100})],
)
def test_a_mixed_host_counts_every_vendor(bench, tmp_path, monkeypatch, capsys, settings, variables, watts):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    nvidia, amd = Nvidia(bench), stand_in(bench, tmp_path, "rocm")
    nvidia.draw(100)
    amd.draw(400)
    bench.work(1)
    with running(bench, nvidia, amd, output=tmp_path / "run.jsonl", summary=True, **settings):
        bench.span("step", 4)
    (step,) = records_in(tmp_path / "run.jsonl", "step")
    assert ("1x Stand-in GPU + 1x " in capsys.readouterr().err) == (len(watts) == 2)
    assert {gpu["idx"]: gpu["avg_power_w"] for gpu in step["gpus"]} == pytest.approx(watts, rel=0.02)


def test_an_absent_vendor_before_the_present_one_changes_no_index(bench, tmp_path, warnings):
    bench.host.state.count = 0
    with running(bench, Nvidia(bench), amd := stand_in(bench, tmp_path, "rocm")):
        train(bench, amd, 2)
    assert (list(bench.values("hw.energy", by="hw.name")), warnings()) == (["gpu0"], [])


def test_detection_finds_what_is_present_and_obeys_the_setting(bench, tmp_path):
    def accelerators(name):
        return [backend.name for backend in choose_backends(name, []) if backend.name != "rapl"]

    absent = [name for name in ("rocm", "intel", "apple", "tpu") if name not in accelerators("auto")]
    assert absent
    assert [accelerators(name) for name in absent] == [[name] for name in absent]
    with stand_in(bench, tmp_path, "rocm").installed():
        assert accelerators("auto")[:2] == ["nvml", "rocm"]


def test_an_absent_vendors_module_is_not_even_imported(jobs):
    source = """
        import os, sys
        from opentelemetry_instrumentation_matcha._devices import backends

        os.path.exists, sys.platform = lambda path: False, "linux"
        backends.choose_backends("auto", [])
        vendors = "nvml", "rocm", "intel", "apple", "tpu", "rapl"
        print(*(name for name in vendors if f"{backends.__package__}.{name}" in sys.modules))
    """
    assert jobs.run(sys.executable, jobs.script(source)).stdout == "nvml\n"


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_it_runs_without_the_calls_that_only_linux_has(jobs, platform):
    source = f"""
        import importlib, os, pkgutil, socket, sys, time
        import asyncio, ctypes, multiprocessing, subprocess, wrapt
        import opentelemetry.sdk.metrics, opentelemetry.sdk.trace.export

        sys.platform = "{platform}"
        if sys.platform == "win32":
            sys.modules.update(dict.fromkeys(["fcntl", "termios", "pty", "resource", "pwd", "grp"]))
            for name in "fork register_at_fork getuid geteuid uname getpgid getsid killpg openpty O_CLOEXEC".split():
                delattr(os, name)
            del socket.AF_UNIX, socket.MSG_DONTWAIT
        import opentelemetry_instrumentation_matcha as matcha

        for module in pkgutil.walk_packages(matcha.__path__, matcha.__name__ + "."):
            if not any(word in module.name for word in ("frameworks.", "callbacks.", "_wrapper.output")):
                importlib.import_module(module.name)
        for backend in ("auto", "simulated"):
            with matcha.session(backend=backend, output="run.jsonl") as session, session.step(1):
                time.sleep(0.1)
        print(session.last_step.energy_j > 0)
    """
    assert jobs.run(sys.executable, jobs.script(source)).stdout == "True\n"
