"""A device's id is the same in every process of its host, and is no other host's."""

import platform

import pytest

from opentelemetry_instrumentation_matcha._devices import apple, ids
from opentelemetry_instrumentation_matcha._devices.backends import choose_backends
from opentelemetry_instrumentation_matcha._devices.base import find_device
from support import apple as mac
from support import intel, rapl, rocm, tpu


def amd(serial, count=1, **options):
    def make(folder, now):
        host = rocm.StandIn(folder, now, count, **options)
        for gpu in host.gpus:
            gpu.serial = serial
        return host

    return make


WITHOUT_SERIAL = {
    "intel": intel.StandIn,
    "amd": amd(0),
    "amd, all ones": amd(rocm.ONES_64),
    "amd, one serial number for two": amd(7, 2),
    "amd, through amdsmi alone": amd(0, sysfs=False),
    "amd, two through amdsmi alone": amd(0, 2, sysfs=False),
    "apple": mac.StandIn,
    "tpu": tpu.StandIn,
    "rapl": rapl.StandIn,
}


@pytest.fixture
def become(monkeypatch, tmp_path):
    def become(name, boot_id):
        (tmp_path / "boot_id").write_text(boot_id)
        monkeypatch.setattr(ids, "_BOOT_ID", tmp_path / "boot_id")
        monkeypatch.setattr(apple, "_sysctl", lambda key: boot_id.encode() if key == "kern.bootsessionuuid" else b"")
        monkeypatch.setattr(platform, "node", lambda: name)

    return become


def ids_of(backend):
    return {device.identify().uuid for device in backend.devices()}


@pytest.mark.parametrize("vendor", WITHOUT_SERIAL)
def test_hosts_that_are_built_alike_share_no_id(become, tmp_path, vendor):
    found = []
    with WITHOUT_SERIAL[vendor](tmp_path, lambda: 1000.0).installed() as backend:
        for host in ("localhost", "1"), ("localhost", "1"), ("localhost", "2"), ("node", "3"):
            become(*host)
            found.append(ids_of(backend))
    first, again, *others = found
    assert first == again
    assert len(first.union(*others)) == 3 * len(first) > 0
    assert not any(map(ids.repeats_across_hosts, first))


def test_simulated_gpus_of_hosts_from_one_snapshot_share_no_id(become):
    found = set()
    for name in "ab":
        become(name, "1")
        found |= ids_of(*choose_backends("simulated", [1]))
    assert len(found) == 4


@pytest.mark.parametrize("sysfs", [True, False])
def test_a_card_with_a_serial_number_has_one_id_in_every_container(become, tmp_path, sysfs):
    with rocm.StandIn(tmp_path, lambda: 1000.0, sysfs=sysfs).installed() as backend:
        before = ids_of(backend)
        become("another-pod", "1")
        assert ids_of(backend) == before


def test_a_card_is_still_chosen_by_its_vendors_id(tmp_path):
    with amd(0, sysfs=False)(tmp_path, lambda: 1000.0).installed() as backend:
        found = [device.identify() for device in backend.devices()]
    assert find_device("00ff74a1-0000-1000-8000-000000000000", found) is found[0]


@pytest.mark.parametrize(
    ("written", "repeats"),
    [
        ("", True),
        ("apple-gpu-0", True),
        ("intel-0000:0a:00.0", True),
        ("GPU-amd-0000:c1:00.0", True),
        ("GPU-0000000000000007-0000:c1:00.0", True),
        ("00ff74b5-0000-1000-8000-000000000000", True),
        ("00000000-0000-0029-0000-002f0bda8086", True),
        ("8680da0b-2f00-0000-2900-000000000000", True),
        ("GPU-5a1a0000-0000-4000-8000-000000008086", False),
        ("GPU-a000000000005eed", False),
        ("a0ff74a1-0000-1000-8000-000000005eed", False),
        ("a0ff74a1-0000-1000-8000-000000008086", False),
    ],
)
def test_the_ids_of_old_run_files_are_judged_by_their_form(written, repeats):
    assert ids.repeats_across_hosts(written) is repeats
