import errno
import os
import sys

import pytest
from pytest import approx  # noqa: PT013

from opentelemetry_instrumentation_matcha._devices.base import DeviceError, LostError, UnsupportedError
from opentelemetry_instrumentation_matcha._devices.rapl import RaplBackend
from support.counters import Time, write
from support.rapl import DRAM_IDLE_W, IDLE_W, StandIn

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the zones' names have colons")


@pytest.fixture
def time():
    return Time()


@pytest.fixture
def make(tmp_path, time):
    def make(count=2, **options):
        host = StandIn(tmp_path, time, count, **options)
        with host.installed() as backend:
            return host, backend

    return make


@pytest.fixture
def refuse(monkeypatch):
    """Fails to open the counters of some zones. File modes would not stop a test that runs as root."""

    def refuse(zones, code=errno.EACCES):
        def guarded(path, *args, real=os.open, **options):
            if str(path).endswith("energy_uj") and zones in str(path):
                raise OSError(code, os.strerror(code))
            return real(path, *args, **options)

        monkeypatch.setattr(os, "open", guarded)

    return refuse


def uuids(backend):
    return [device.identify().uuid.partition("@")[0] for device in backend.devices()]


def test_packages_and_dram_count_once_and_nothing_else_counts(make, time):
    host, backend = make(dram=True)
    host.draw(200, 1)
    host.draw(20, 3)
    devices = backend.devices()
    found = [device.identify() for device in devices]
    assert backend.is_present()
    assert [(each.kind, each.uuid.partition("@")[0], each.index, each.vendor, each.model) for each in found] == [
        ("cpu", "cpu-package-0", 0, "Intel", "Stand-in"),
        ("cpu", "cpu-package-1", 1, "Intel", "Stand-in"),
        ("dram", "dram-package-0", 0, "Intel", "DRAM"),
        ("dram", "dram-package-1", 1, "Intel", "DRAM"),
    ]
    assert time.used(host, devices, 2) == approx([2 * IDLE_W, 400, 2 * DRAM_IDLE_W, 40], abs=1e-3)
    assert backend.visible([*found, None], {"CUDA_VISIBLE_DEVICES": ""}) == [*found, None]


def test_each_zone_wraps_at_its_own_limit(make, time):
    host, backend = make(1, dram=True)
    host.draw(400, 0)
    host.draw(100, 1)
    for series, watts in zip(time.run(host, backend.devices(), 1500, every=30), (400, 100), strict=True):
        assert series == sorted(series)
        assert series[-1] - series[0] == approx(1500 * watts, abs=1e-2)


def test_intel_dies_add_up_to_their_package(make, time):
    host, backend = make(dies=2, dram=True)
    host.draw(300)
    devices = backend.devices()
    assert devices[0].identify().partitions == ("package-0-die-0", "package-0-die-1")
    assert len(set(uuids(backend))) == 6
    assert time.used(host, devices, 10) == approx([3000, 10 * IDLE_W, *[10 * DRAM_IDLE_W] * 4], abs=1e-2)


def test_amd_dies_that_repeat_their_package_count_once(make, time):
    host, backend = make(dies=8, vendor="AuthenticAMD")
    host.draw(300, 1)
    assert time.used(host, backend.devices(), 2) == approx([2 * IDLE_W, 600], abs=1e-3)


def test_the_mmio_view_serves_when_it_is_the_only_one(make, time):
    host, backend = make(1)
    for link in host.powercap.glob("intel-rapl:*"):
        link.unlink()
    assert time.used(host, backend.devices(), 2) == approx([2 * IDLE_W], abs=1e-3)


def test_a_reset_is_not_taken_for_a_wrap(make, time):
    host, backend = make(1)
    (device,) = backend.devices()
    readings = []
    for joules in (200_000, 3, 10):
        time.seconds += 0.1
        write(host.powercap / "intel-rapl:1/energy_uj", joules * 10**6)
        readings.append(device.read_energy_j())
    assert readings[1] < readings[0]
    assert readings[2] - readings[1] == approx(7)


def test_a_pause_that_could_hide_a_lap_reads_as_a_reset(make, time):
    host, backend = make(1)
    host.draw(400)
    devices = backend.devices()
    assert time.used(host, devices, 700, every=700)[0] < 0
    assert time.used(host, devices, 1) == approx([400], abs=1e-3)


@pytest.mark.parametrize("junk", ["", "N/A", -5, 2**64 - 1, 262143328850])
def test_junk_is_an_error_and_costs_no_energy(make, time, junk):
    host, backend = make(1)
    (device,) = backend.devices()
    before = device.read_energy_j()
    write(host.powercap / "intel-rapl:1/energy_uj", junk)
    with pytest.raises(DeviceError) as caught:
        device.read_energy_j()
    assert caught.type is DeviceError
    time.seconds += 1
    host.sync()
    assert device.read_energy_j() - before == approx(IDLE_W, abs=1e-3)


def test_a_package_that_goes_offline_leaves_the_other(make, time):
    host, backend = make()
    lost, other = backend.devices()
    host.fail(0)
    with pytest.raises(LostError):
        lost.read_energy_j()
    assert time.used(host, [other], 1) == approx([IDLE_W], abs=1e-3)


@pytest.mark.parametrize(("code", "reason"), [(errno.EACCES, r"chmod a\+r"), (errno.EIO, "do not work")])
def test_unreadable_counters_are_absent_with_the_reason(make, refuse, warnings, code, reason):
    _, backend = make()
    refuse("intel-rapl", code)
    assert not backend.is_present()
    with pytest.raises(UnsupportedError, match=reason):
        backend.devices()
    assert not warnings()


def test_one_socket_of_two_does_not_pass_for_the_host(make, refuse):
    _, backend = make()
    refuse("intel-rapl:2")
    assert not backend.is_present()


def test_nor_does_one_dram_zone_of_two(make, refuse):
    _, backend = make(dram=True)
    refuse("intel-rapl:2:2")
    assert uuids(backend) == ["cpu-package-0", "cpu-package-1"]


def test_a_host_without_zones_says_so(tmp_path):
    backend = RaplBackend(sysfs=tmp_path)
    assert not backend.is_present()
    with pytest.raises(UnsupportedError, match="modprobe"):
        backend.devices()
