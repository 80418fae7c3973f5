import ctypes
import os
import shutil
import sys

import pytest
from pytest import approx  # noqa: PT013

from opentelemetry_instrumentation_matcha._devices import intel_zes as zes
from opentelemetry_instrumentation_matcha._devices.base import (
    DeviceError,
    LostError,
    Status,
    UnsupportedError,
    find_device,
)
from support import intel
from support.counters import Time, write
from support.intel import IDLE_W, PACKAGE_SHARE, StandIn

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-ins need Linux")
every_source = pytest.mark.parametrize("source", ["xe", "i915", "sysman"])
INTEGRATED = "0000:00:02.0"


@pytest.fixture
def time():
    return Time()


@pytest.fixture
def make(tmp_path, time, monkeypatch):
    monkeypatch.delenv("ZES_ENABLE_SYSMAN", raising=False)

    def make(source, count=2, tiles=1):
        if source == "sysman" and not shutil.which("cc"):
            pytest.skip("the stand-in Level Zero needs a C compiler")
        host = StandIn(tmp_path, time, count, source=source, tiles=tiles)
        with host.installed() as backend:
            return host, backend

    return make


def visible(backend, **environ):
    found = [device.identify() for device in backend.devices()]
    return [gpu and gpu.index for gpu in backend.visible(found, environ)]


@every_source
def test_each_card_counts_once_whatever_is_nested_in_it(make, time, source):
    host, backend = make(source, tiles=2)
    host.draw(300, 1)
    devices = backend.devices()
    found = [device.identify() for device in devices]
    assert time.used(host, devices, 2) == approx([2 * IDLE_W, 600], abs=1e-3)
    assert [(gpu.index, gpu.uuid.partition("@")[0], len(gpu.partitions)) for gpu in found] == [
        (0, "intel-0000:0a:00.0", 2),
        (1, "intel-0000:1a:00.0", 2),
    ]
    assert find_device("intel-0000:1a", found) is found[1]


@every_source
def test_the_32_bit_wrap_loses_nothing(make, time, source):
    host, backend = make(source, 1)
    host.draw(200)
    (series,) = time.run(host, backend.devices(), 3000, every=60)
    assert series == sorted(series)
    assert series[-1] - series[0] == approx(600_000, abs=1e-2)


@every_source
def test_a_lost_card_leaves_the_other(make, time, source):
    host, backend = make(source)
    lost, other = backend.devices()
    host.fail(0)
    with pytest.raises(LostError):
        lost.read_energy_j()
    assert time.used(host, [other], 1) == approx([IDLE_W], abs=1e-3)


class TestHwmon:
    def test_the_package_serves_where_the_card_has_no_counter(self, make, time):
        host, backend = make("xe", 1)
        host.remove_counter("energy1_input")
        assert backend.is_present()
        assert time.used(host, backend.devices(), 1) == approx([IDLE_W * PACKAGE_SHARE], abs=1e-3)

    def test_the_package_serves_where_the_card_counter_is_dead(self, make, time):
        host, backend = make("xe", 1)
        host.remove_counter("energy1_input")
        write(host.sensor() / "energy1_input", 0)
        assert time.used(host, backend.devices(), 1) == approx([IDLE_W * PACKAGE_SHARE], abs=1e-3)

    @pytest.mark.parametrize("junk", ["", "N/A", -1, 2**64 - 1])
    def test_junk_is_an_error_and_does_not_change_the_domain(self, make, time, junk):
        host, backend = make("xe", 1)
        (device,) = backend.devices()
        write(host.sensor() / "energy1_input", junk)
        with pytest.raises(DeviceError, match="not a reading"):
            device.read_energy_j()
        host.sync()
        assert time.used(host, [device], 1) == approx([IDLE_W], abs=1e-3)

    @pytest.mark.parametrize("source", ["xe", "i915"])
    def test_an_integrated_gpu_is_absent(self, make, warnings, source):
        host, backend = make(source, 0)
        host.add_card(INTEGRATED)
        assert not backend.is_present()
        assert not warnings()

    @pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in Level Zero needs a C compiler")
    def test_level_zero_is_left_alone(self, make):
        host, backend = make("xe")
        host.add_card("0000:7a:00.0")
        host.install_loader()
        backend.load()
        assert len(backend.devices()) == 2
        assert host.state.inits == 0

    @pytest.mark.parametrize(
        ("source", "reason"),
        [("xe", "tile1/gt1/freq0/throttle/reason_pl2"), ("i915", "drm/card0/gt/gt1/throttle_reason_pl2")],
    )
    def test_status(self, make, source, reason):
        host, backend = make(source, 1, tiles=2)
        write(host.device() / reason, 1)
        assert backend.devices()[0].read_status() == Status(
            temperature_c=61,
            power_limit_w=190,
            clocks_hz={"graphics": 1_600_000_000},
            throttled={"power_cap": True, "hardware_thermal": False},
        )

    def test_what_the_kernel_does_not_show_is_unknown(self, make):
        host, backend = make("xe", 1)
        shutil.rmtree(host.device() / "tile0/gt0")
        (host.sensor() / "temp2_input").unlink()
        write(host.sensor() / "power1_max", 0)
        assert backend.devices()[0].read_status() == Status()


class TestSysman:
    def test_it_is_used_only_on_request_and_sets_no_variable(self, make):
        host, backend = make("sysman")
        before = dict(os.environ)
        backend.load()
        assert not backend.is_present()
        assert host.state.inits == 0
        gpu = backend.devices()[0].identify()
        assert (gpu.model, gpu.driver_version, gpu.bus_id) == ("Stand-in Arc", "1.2.3", "0000:0a:00.0")
        assert dict(os.environ) == before

    def test_it_is_left_to_a_job_that_starts_it_the_old_way(self, make, monkeypatch):
        host, backend = make("sysman")
        monkeypatch.setenv("ZES_ENABLE_SYSMAN", "1")
        with pytest.raises(UnsupportedError, match="ZES_ENABLE_SYSMAN"):
            backend.devices()
        assert host.state.inits == 0

    def test_structures_have_the_sizes_of_the_header(self, make):
        host, _ = make("sysman")
        host.library.standin_sizes(sizes := (ctypes.c_uint32 * 8)())
        structures = [zes.DeviceProperties, zes.DeviceExtProperties, zes.PciProperties, zes.PowerProperties]
        structures += [zes.PowerExtProperties, zes.EnergyCounter, zes.MemoryState, zes.TemperatureProperties]
        assert [ctypes.sizeof(structure) for structure in structures] == list(sizes)

    @pytest.mark.parametrize("fault", [{"error": intel.UNSUPPORTED}, {"microjoules": 0}, {"on_tile": 1}])
    def test_the_package_serves_where_the_card_does_not(self, make, time, fault):
        host, backend = make("sysman", 1)
        for name, value in fault.items():
            setattr(host.gpu().domains[4], name, value)
        (device,) = backend.devices()
        device.identify()
        assert time.used(host, [device], 1) == approx([IDLE_W * PACKAGE_SHARE], abs=1e-3)

    def test_an_old_driver_has_one_unnamed_domain(self, make, time):
        host, backend = make("sysman", 1)
        host.gpu().domain_count, host.gpu().domains[3].kind = 4, intel.UNKNOWN
        assert time.used(host, backend.devices(), 1) == approx([IDLE_W * PACKAGE_SHARE], abs=1e-3)

    def test_parts_of_a_card_do_not_pass_for_it(self, make):
        host, backend = make("sysman", 1)
        host.gpu().domain_count = 3
        with pytest.raises(UnsupportedError, match="whole card"):
            backend.devices()[0].identify()

    def test_a_counter_that_needs_root_says_so(self, make):
        host, backend = make("sysman", 1)
        for domain in host.gpu().domains:
            domain.error = intel.NO_PERMISSION
        with pytest.raises(UnsupportedError, match="permission"):
            backend.devices()[0].identify()

    def test_a_wide_counter_is_not_unwrapped(self, make, time):
        host, backend = make("sysman", 1)
        host.wraps = False
        host.draw(200)
        assert time.used(host, backend.devices(), 4000, every=2000) == approx([800_000], abs=1e-2)

    @pytest.mark.parametrize("before_j", [200_000, 900_000])
    def test_a_reset_is_not_taken_for_a_wrap(self, make, before_j):
        host, backend = make("sysman", 1)
        (device,) = backend.devices()
        host.gpu().domains[4].microjoules = before_j * 10**6
        before = device.read_energy_j()
        host.gpu().domains[4].microjoules = 10**6
        assert device.read_energy_j() < before

    @pytest.mark.parametrize("all_ones", [2**64 - 1, 262_143_999_938])
    def test_all_ones_is_an_error(self, make, all_ones):
        host, backend = make("sysman", 1)
        host.gpu().domains[4].microjoules = all_ones
        with pytest.raises(DeviceError, match="every bit"):
            backend.devices()[0].read_energy_j()

    def test_integrated_gpus_and_npus_are_left_out(self, make):
        host, backend = make("sysman", 3)
        host.gpu(0).flags, host.gpu(1).type = 1, intel.NPU
        assert [device.identify().bus_id for device in backend.devices()] == [intel.address(2)]
        host.gpu(2).flags = 1
        with pytest.raises(UnsupportedError, match="no discrete GPU"):
            backend.devices()

    def test_a_missing_loader_is_named(self, make):
        _, backend = make("xe", 0)
        with pytest.raises(UnsupportedError, match=r"hwmon.*libze1"):
            backend.devices()

    def test_a_missing_driver_is_named(self, make):
        host, backend = make("sysman")
        host.state.init_error = intel.UNINITIALIZED
        with pytest.raises(UnsupportedError, match="libze-intel-gpu1"):
            backend.devices()

    def test_status(self, make):
        host, backend = make("sysman", 1, tiles=2)
        (device,) = backend.devices()
        assert device.read_status() == Status(temperature_c=61, memory_used_bytes=6 << 30, memory_total_bytes=24 << 30)
        host.gpu().memory.health = 3
        assert device.read_status().degraded
        host.gpu().memory.error = intel.NO_PERMISSION
        assert device.read_status() == Status(temperature_c=61)
        host.fail()
        with pytest.raises(LostError):
            device.read_status()


class TestVisibility:
    @pytest.mark.parametrize(
        ("tiles", "hierarchy", "mask", "expected"),
        [
            (2, "", "", [0, 0, 1, 1]),
            (2, "", "1", [0]),
            (2, "FLAT", "2,3", [1, 1]),
            (2, "COMBINED", "3,0", [0, 1]),
            (2, "FLAT", "0.1,2", [1]),
            (2, "COMPOSITE", "default", [0, 1]),
            (2, "COMPOSITE", "1", [1]),
            (2, "COMPOSITE", "1.0,1.1", [1]),
            (2, "COMPOSITE", "0.2,1.1", [1]),
            (2, "composite", "1", [0]),
            (1, "", "9,-1, 1,1", [1]),
            (1, "", "1.0", [1]),
            (1, "FLAT", "1.0", []),
            (1, "", "junk", []),
        ],
    )
    def test_the_mask(self, make, tiles, hierarchy, mask, expected):
        _, backend = make("i915", tiles=tiles)
        assert visible(backend, ZE_FLAT_DEVICE_HIERARCHY=hierarchy, ZE_AFFINITY_MASK=mask) == expected

    def test_an_integrated_gpu_is_numbered_last_unless_in_bus_order(self, make):
        host, backend = make("i915")
        host.add_card(INTEGRATED, tiles=2)
        assert visible(backend) == [0, 1]
        assert visible(backend, ZE_AFFINITY_MASK="1,2") == [1]
        assert visible(backend, ZE_AFFINITY_MASK="1", ZE_ENABLE_PCI_ID_DEVICE_ORDER="1") == [0]

    def test_cards_kept_from_a_container_are_not_numbered(self, make):
        host, backend = make("xe")
        (host.folder / "dev/dri/renderD128").unlink()
        assert visible(backend) == visible(backend, ZE_AFFINITY_MASK="0") == [1]

    def test_a_card_without_a_sensor_keeps_its_place(self, make):
        host, backend = make("xe")
        host.add_card("0000:0b:00.0")
        assert visible(backend) == [0, None, 2]
