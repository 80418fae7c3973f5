import contextlib
import math
import os
import platform
import socket
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from opentelemetry_instrumentation_matcha._devices.base import DeviceError, LostError, Status, UnsupportedError
from opentelemetry_instrumentation_matcha._devices.tpu import TpuBackend
from support.tpu import GIB, PCI_IDS, Runtime, StandIn, TpuChip

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="TPU hosts run Linux")


@pytest.fixture
def clock():
    return types.SimpleNamespace(now=100.0)


@pytest.fixture
def make_host(tmp_path, clock):
    with contextlib.ExitStack() as stack:

        def make(model="v6e", count=4, **options):
            host = StandIn(tmp_path, lambda: clock.now, count, model)
            host.backend = stack.enter_context(host.installed(**options))
            host.chips = host.backend.devices()
            for number, core in enumerate(host.cores, 1):
                core.used, core.duty = number * GIB, 10.0 * number
            return host

        yield make


def read(host, field):
    return [getattr(chip.read_status(), field) for chip in host.chips]


def import_sdk(monkeypatch, data, name="tpumonitoring"):
    metrics = {"tensorcore_util": types.SimpleNamespace(data=data)}
    sdk = types.SimpleNamespace(**{name: types.SimpleNamespace(get_metric=metrics.get)})
    monkeypatch.setitem(sys.modules, "libtpu.sdk", sdk)


@pytest.mark.parametrize("model", PCI_IDS)
def test_each_chip_is_one_device_as_tpu_info_knows_it(make_host, model):
    host = make_host(model)
    known = TpuChip.from_pci_device_id(*PCI_IDS[model])
    found = [chip.identify() for chip in host.chips]
    assert host.backend.is_present()
    assert [(chip.index, chip.bus_id) for chip in found] == [(index, host.bus_id(index)) for index in range(4)]
    assert {(chip.kind, f"{chip.model} chip") for chip in found} == {("tpu", str(known))}
    assert host.backend.visible(found, {}) == [chip for chip in found for _ in range(known.value.devices_per_chip)]
    host.hold(77, 2)
    assert read(host, "pids") == [None, None, {77}, None]


def test_chips_are_numbered_by_their_device_nodes(make_host):
    host = make_host(count=2)
    link = host.root / f"sys/bus/pci/devices/{host.bus_id(1)}.0/iommu_group"
    link.unlink()
    link.symlink_to("../3")
    assert [chip.identify().bus_id for chip in host.backend.devices()] == [host.bus_id(1), host.bus_id(0)]


def test_ids_are_stable_and_differ_between_hosts(make_host, monkeypatch):
    host = make_host()
    ids = {chip.identify().uuid for chip in host.chips}
    assert ids == {chip.identify().uuid for chip in host.backend.devices()}
    monkeypatch.setattr(platform, "node", lambda: "another-worker")
    assert len(ids | {chip.identify().uuid for chip in host.chips}) == 8


def test_googles_network_card_is_not_a_tpu(tmp_path):
    backend = TpuBackend(root=tmp_path)
    assert not backend.is_present()
    StandIn(tmp_path, float, count=1).fail()
    assert not backend.is_present()
    with pytest.raises(UnsupportedError, match="no TPU"):
        backend.devices()


def test_a_missing_tpu_info_has_a_remedy(make_host, monkeypatch):
    backend = make_host().backend
    monkeypatch.setitem(sys.modules, "tpu_info.proto.tpu_metric_service_pb2", None)
    backend.load()
    with pytest.raises(UnsupportedError, match=r"install .*'tpu-info>="):
        backend.devices()


@pytest.mark.parametrize("method", ["read_energy_j", "read_power", "read_power_samples"])
def test_there_is_no_power(make_host, method):
    with pytest.raises(UnsupportedError, match="no power"):
        getattr(make_host().chips[0], method)()


@pytest.mark.parametrize(
    ("model", "used", "total", "duty"),
    [("v6e", [1, 2], 16, [0.1, 0.2]), ("v3", [3, 7], 32, [0.2, 0.4]), ("7x", [3, 7], 32, [0.15, 0.35])],
)
def test_cores_add_up_to_their_chip(make_host, model, used, total, duty):
    host = make_host(model, count=2)
    assert read(host, "memory_used_bytes") == [gib * GIB for gib in used]
    assert read(host, "memory_total_bytes") == [total * GIB] * 2
    assert read(host, "utilization") == pytest.approx(duty)


def test_zero_is_a_value_and_nonsense_is_not(make_host):
    host = make_host()
    for core, used, duty in zip(host.cores, [0, -1, None, 2**63 - 1], [0, -1, math.nan, 101], strict=True):
        core.used, core.duty = used, duty
    assert read(host, "memory_used_bytes") == read(host, "utilization") == [0, None, None, None]


def test_the_chips_share_one_reading(make_host, clock):
    host = make_host()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda chip: chip.read_status().utilization, host.chips)) == [0.1, 0.2, 0.3, 0.4]
    assert len(host.runtime.requests) == 3
    host.draw(350)
    clock.now += 4
    assert read(host, "utilization")[0] == 0.5


def test_a_runtime_that_is_not_running_leaves_values_unknown(make_host, clock):
    host = make_host(started=False)
    chip = host.chips[0]
    assert (chip.read_status(), chip.read_hlo_ops()) == (Status(), ())
    host.runtime.start()
    clock.now += 4
    assert chip.read_status().utilization == 0.1
    host.runtime.stop()
    clock.now += 4
    assert chip.read_status() == Status()


@pytest.mark.parametrize("error", [None, grpc.StatusCode.NOT_FOUND, grpc.StatusCode.UNIMPLEMENTED])
def test_a_runtime_with_nothing_to_say_leaves_values_unknown(make_host, error):
    host = make_host()
    host.runtime.cores, host.runtime.error = [], error
    assert (host.chips[0].read_status(), host.chips[0].read_hlo_ops()) == (Status(), ())


@pytest.mark.parametrize("method", ["read_status", "read_hlo_ops"])
def test_a_hung_runtime_costs_one_deadline(make_host, method):
    host = make_host(deadline_s=0.1)
    host.runtime.awake.clear()
    for chip in host.chips:
        with pytest.raises(DeviceError, match="timed out") as caught:
            getattr(chip, method)()
        assert caught.type is DeviceError
    assert len(host.runtime.requests) <= 1


def test_another_kind_of_server_on_the_port_is_an_error(make_host):
    host = make_host()
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:
        os.environ["TPU_RUNTIME_METRICS_PORTS"] = str(server.getsockname()[1])
        status = pool.submit(host.chips[0].read_status)
        server.settimeout(5)
        with server.accept()[0] as connection, pytest.raises(DeviceError, match="not gRPC"):  # noqa: PT012
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            status.result()


def test_a_chip_that_leaves_the_bus_is_lost(make_host):
    host = make_host()
    host.fail(0)
    with pytest.raises(LostError):
        host.chips[0].read_status()
    assert host.chips[1].read_status().utilization == 0.2


@pytest.mark.parametrize(
    ("environ", "indices"),
    [
        ({"TPU_VISIBLE_CHIPS": " 2, 3"}, [2, 3]),
        ({"TPU_VISIBLE_DEVICES": "1"}, [1]),
        ({"TPU_VISIBLE_CHIPS": "0", "TPU_VISIBLE_DEVICES": "1"}, [0]),
        ({"TPU_VISIBLE_CHIPS": "1,1,9,x,-1"}, [1]),
        ({"TPU_VISIBLE_CHIPS": ""}, [0, 1, 2, 3]),
    ],
)
def test_visibility(make_host, environ, indices):
    host = make_host()
    found = [chip.identify() for chip in host.chips[:3]] + [None]
    assert host.backend.visible(found, environ) == [found[index] for index in indices]


@pytest.mark.parametrize(
    ("variable", "value"),
    [("TPU_RUNTIME_METRICS_PORTS", "x,99999, {}"), ("LIBTPU_INIT_ARGS", "--a=1 --runtime_metric_service_port={}")],
)
def test_a_job_with_its_own_port_and_chips(make_host, variable, value):
    host = make_host()
    with Runtime(host.cores[2:]) as own:
        own.start()
        os.environ.update({variable: value.format(own.port), "TPU_VISIBLE_CHIPS": "3,2"})
        assert read(host, "utilization") == [None, None, 0.3, 0.4]


def test_another_jobs_runtime_is_not_taken_for_ours(make_host, clock):
    host = make_host()
    host.runtime.cores = host.cores[:1]
    os.environ["TPU_VISIBLE_CHIPS"] = "1"
    host.hold(70, 0)
    assert read(host, "utilization") == [0.1, None, None, None]
    host.hold(71, 1)
    clock.now += 30
    assert read(host, "utilization") == [None] * 4


@pytest.mark.parametrize("aggregates", [True, False])
def test_further_ports_are_asked_only_for_what_the_first_lacks(make_host, aggregates):
    host = make_host()
    host.runtime.cores = host.cores if aggregates else host.cores[2:]
    with Runtime(host.cores[:2]) as second:
        second.start()
        os.environ["TPU_RUNTIME_METRICS_PORTS"] = f"{host.runtime.port},{second.port}"
        assert read(host, "utilization") == [0.1, 0.2, 0.3, 0.4]
        assert bool(second.requests) is not aggregates


def test_processes_come_and_go(make_host, clock):
    host = make_host(count=2, started=False)
    assert read(host, "pids") == [None, None]
    (host.root / "proc/1").mkdir(parents=True)  # whose descriptors cannot be listed
    link = host.hold(70, 0)
    (link.parent / "0").touch()  # which cannot be followed
    host.hold(71, 0)
    host.runtime.start()
    clock.now += 4
    assert read(host, "pids") == [{70, 71}, None]
    link.unlink()
    host.hold(72, 1)
    clock.now += 4
    assert read(host, "pids") == [{71}, None]
    clock.now += 30
    assert read(host, "pids") == [{71}, {72}]


def test_hlo_ops_are_each_chips_own_and_asked_for_only_on_request(make_host):
    host = make_host("v3", count=2)
    host.cores[0].ops, host.cores[1].ops = ("fusion.1",), ("fusion.1", "all-reduce.7")
    read(host, "utilization")
    assert all(hasattr(request, "metric_name") for request in host.runtime.requests)
    assert [chip.read_hlo_ops() for chip in host.chips] == [("fusion.1", "all-reduce.7"), ()]


def test_a_reply_may_exceed_the_default_http2_window(make_host):
    host = make_host()
    host.cores[3].ops = tuple(f"fusion.{number}" * 100 for number in range(1000))
    assert host.chips[3].read_hlo_ops() == host.cores[3].ops


@pytest.mark.parametrize("name", ["tpumonitoring", "monitoring"])
def test_tensor_cores_are_read_from_an_imported_sdk(make_host, monkeypatch, clock, name):
    host = make_host(count=2)
    assert read(host, "tensor_utilization") == [None, None]
    import_sdk(monkeypatch, lambda: ["13.60", "0.00"], name)
    clock.now += 4
    assert read(host, "tensor_utilization") == pytest.approx([0.136, 0])


@pytest.mark.parametrize("data", [list, lambda: ["N/A", "5"], lambda: ["5"] * 3, lambda: 1 / 0])
def test_a_failing_sdk_spoils_nothing_else(make_host, monkeypatch, data):
    host = make_host(count=2)
    import_sdk(monkeypatch, data)
    assert (read(host, "tensor_utilization"), read(host, "utilization")) == ([None, None], [0.1, 0.2])


def test_a_hung_sdk_is_not_called_again(make_host, monkeypatch, clock):
    host = make_host(count=2, deadline_s=1.0)
    calls, released = [], threading.Event()
    import_sdk(monkeypatch, lambda: calls.append(1) or released.wait(20))
    for _ in range(3):
        clock.now += 4
        assert read(host, "utilization") == [0.1, 0.2]
    released.set()
    assert calls == [1]


def test_reading_leaves_no_trace_in_the_job(make_host, tmp_path):
    host = make_host()
    (tmp_path / "libtpu.py").touch()
    script = """
import os, pathlib, sys
from opentelemetry_instrumentation_matcha._devices.tpu import TpuBackend

def resources():
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

backend, before = TpuBackend(root=pathlib.Path(), deadline_s=5), resources()
assert backend.is_present() and "tpu_info" not in sys.modules
backend.load()
print(backend.devices()[1].read_status().utilization, resources() == before, {"grpc", "libtpu"} & set(sys.modules))
"""
    environ = os.environ | {"TPU_RUNTIME_METRICS_PORTS": str(host.runtime.port)}
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environ, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("0.2 True set()\n", "")
