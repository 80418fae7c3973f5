import ctypes
import os
import subprocess
import sys
import types

import pytest

from opentelemetry_instrumentation_matcha._devices.apple import AppleBackend
from opentelemetry_instrumentation_matcha._devices.base import DeviceError, Status, UnsupportedError
from support.apple import StandIn


@pytest.fixture
def clock():
    return types.SimpleNamespace(now=100.0)


@pytest.fixture
def mac(tmp_path, clock):
    return StandIn(tmp_path, lambda: clock.now)


@pytest.fixture
def backend(mac):
    with mac.installed() as backend:
        yield backend


@pytest.fixture
def sysctls(monkeypatch):
    values = {b"machdep.cpu.brand_string": b"Apple M3 Max\0", b"kern.hv_vmm_present": bytes(4)}
    size_t, pointer = ctypes.c_size_t, ctypes.c_void_p

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, pointer, ctypes.POINTER(size_t), pointer, size_t)
    def sysctlbyname(name, old, size, new, new_size):
        if name not in values or new or new_size or size[0] < len(values[name]):
            return -1
        size[0] = len(values[name])
        ctypes.memmove(old, values[name], size[0])
        return 0

    monkeypatch.setattr(ctypes, "CDLL", lambda _: types.SimpleNamespace(sysctlbyname=sysctlbyname))
    return values


@pytest.mark.parametrize(
    ("system", "machine", "present"),
    [("darwin", "arm64", True), ("darwin", "x86_64", False), ("linux", "arm64", False)],
)
def test_it_is_present_only_on_apple_silicon(monkeypatch, system, machine, present):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        patch.setattr(os, "uname", lambda: types.SimpleNamespace(machine=machine), raising=False)
        assert AppleBackend().is_present() is present


def test_one_gpu_is_named_after_the_chip(backend, sysctls):
    (gpu,) = backend.devices()
    identity = gpu.identify()
    assert (identity.model, identity.backend, identity.kind) == ("Apple M3 Max GPU", "apple", "gpu")
    assert identity == backend.devices()[0].identify()
    assert backend.visible([identity], {"CUDA_VISIBLE_DEVICES": ""}) == [identity]
    sysctls.clear()
    assert gpu.identify().model == "Apple Silicon GPU"


def test_energy_is_the_gpu_channel_alone_and_truncation_does_not_add_up(backend, mac, clock):
    (gpu,) = backend.devices()
    mac.draw(0.019)  # 1.9 mJ between reads
    start = gpu.read_energy_j()
    for _ in range(1000):
        clock.now += 0.1
        end = gpu.read_energy_j()
    assert end - start == pytest.approx(1.9, abs=0.002)


def test_an_idle_gpu_uses_exactly_nothing(backend, mac, clock):
    (gpu,) = backend.devices()
    mac.draw(0)
    start = gpu.read_energy_j()
    clock.now += 60
    assert gpu.read_energy_j() == start
    mac.overrides["gpu_mj"] = 0
    assert backend.devices()[0].read_energy_j() == 0


def test_only_energy_costs_a_sample(backend, mac):
    (gpu,) = backend.devices()
    samples = mac.samples
    assert gpu.read_status() == Status()
    for read in (gpu.read_power, gpu.read_power_samples):
        with pytest.raises(UnsupportedError):
            read()
    assert mac.samples == samples


@pytest.mark.parametrize("value", [None, -1, -(2**63) // 10**6, (2**63 - 1) // 10**6])
def test_a_missing_value_or_sentinel_is_a_passing_error(backend, mac, value):
    (gpu,) = backend.devices()
    mac.overrides["gpu_mj"] = value
    with pytest.raises(DeviceError) as caught:
        gpu.read_energy_j()
    assert caught.type is DeviceError
    mac.overrides.clear()
    assert gpu.read_energy_j() > 0


@pytest.mark.parametrize(("error", "kind"), [(RuntimeError("name"), DeviceError), (ValueError("pJ"), UnsupportedError)])
def test_the_librarys_errors_are_translated(backend, mac, error, kind):
    (gpu,) = backend.devices()
    mac.sample_error = error
    with pytest.raises(DeviceError, match=str(error)) as caught:
        gpu.read_energy_j()
    assert caught.type is kind


def test_a_mac_without_the_channel_has_no_device(backend, mac):
    mac.fail()
    with pytest.raises(UnsupportedError, match="no GPU Energy channel"):
        backend.devices()


def test_a_refused_subscription_is_explained(backend, mac):
    mac.open_error = RuntimeError("no subscription")
    with pytest.raises(UnsupportedError, match="no subscription"):
        backend.devices()


def test_a_missing_library_has_a_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "zeus_apple_silicon", None)
    AppleBackend().load()
    with pytest.raises(UnsupportedError, match=r"install .*zeus-apple-silicon"):
        AppleBackend().devices()


def test_the_library_is_not_called_in_a_virtual_machine(backend, mac, sysctls):
    sysctls[b"kern.hv_vmm_present"] = (1).to_bytes(4, "little")
    mac.open_error = SystemExit("crashed")
    with pytest.raises(UnsupportedError, match="virtual machine"):
        backend.devices()


def test_the_library_is_not_called_in_a_fork(backend, mac, monkeypatch):
    (gpu,) = backend.devices()
    mac.open_error = mac.sample_error = SystemExit("crashed")
    child = os.getpid() + 1
    monkeypatch.setattr(os, "getpid", lambda: child)
    for call in (gpu.read_energy_j, backend.devices):
        with pytest.raises(UnsupportedError, match="spawn"):
            call()


def test_each_run_of_a_process_uses_the_same_monitor(mac, backend):
    backend.devices()
    mac.open_error = RuntimeError("a second monitor would be kept until the exit")
    (gpu,) = AppleBackend().devices()
    assert gpu.read_energy_j() > 0


def test_the_monitor_serves_exit_handlers_and_is_freed_after_them(tmp_path):
    (tmp_path / "zeus_apple_silicon.py").write_text("""
import os

class AppleEnergyMonitor:
    gpu_mj = 1500
    def get_cumulative_energy(self): return self
    def __del__(self, write=os.write): write(1, b"freed")
""")
    script = """
import atexit, threading, time
from opentelemetry_instrumentation_matcha._devices.apple import AppleBackend

atexit.register(lambda: print(gpu.read_energy_j(), flush=True))
(gpu,) = AppleBackend().devices()
threading.Thread(target=lambda held: time.sleep(60), args=[gpu], daemon=True).start()
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert (result.stdout.split(), result.stderr) == (["1.5", "freed"], "")
