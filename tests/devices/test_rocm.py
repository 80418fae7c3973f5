"""The AMD back end. With AMDSMI_WHEELS naming a folder of amdsmi wheels, the real package is tested too."""

import contextlib
import importlib
import os
import shutil
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from opentelemetry_instrumentation_matcha._devices import rocm_driver
from opentelemetry_instrumentation_matcha._devices.base import DeviceError, LostError, Status, UnsupportedError
from opentelemetry_instrumentation_matcha._devices.rocm import RocmBackend
from support import rocm
from support.rocm import MI210, MI250X, MI300A, MI300X, ONES_16, ONES_32, ONES_64, RADEON, RYZEN

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sysfs has colons in its names")

LIBRARIES = [*rocm.RELEASES, *rocm.WHEELS]
ONLY_AMDSMI = [pytest.param({"amdsmi": a, "sysfs": False}, id=getattr(a, "stem", a)) for a in LIBRARIES]
SOURCES = [*ONLY_AMDSMI, pytest.param({"amdsmi": None}, id="sysfs"), pytest.param({}, id="both")]
each_release = pytest.mark.parametrize("source", ONLY_AMDSMI)
each_source = pytest.mark.parametrize("source", SOURCES)
# For what does not depend on the release:
each_kind_of_source = pytest.mark.parametrize("source", SOURCES[-3:])


class Host(rocm.StandIn):
    def __init__(self, folder, stack, boards, **options):
        self.time = 1000.0
        self._stack = stack
        super().__init__(folder, lambda: self.time, boards=boards, **options)

    def open(self):
        self.rocm = self._stack.enter_context(self.installed())
        self.rocm.load()
        self.devices = self.rocm.devices()
        return self.devices

    def sleep(self, seconds):
        self.time += seconds
        self.sync()

    def joules_over(self, seconds):
        before = [device.read_energy_j() for device in self.devices]
        self.sleep(seconds)
        return [device.read_energy_j() - start for device, start in zip(self.devices, before, strict=True)]

    def visible(self, **variables):
        environ = {f"{name}_VISIBLE_DEVICES": value for name, value in variables.items()}
        return [gpu.index for gpu in self.rocm.visible([device.identify() for device in self.devices], environ)]


@pytest.fixture
def make_host(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *boards, **options: Host(tmp_path, stack, boards, **options)


@pytest.fixture
def write_amdsmi(tmp_path, monkeypatch):
    def write(source):
        package = tmp_path / "site/amdsmi"
        package.mkdir(parents=True)
        (package / "__init__.py").write_text(source)
        monkeypatch.syspath_prepend(package.parent)
        return package

    yield write
    rocm.forget_amdsmi()


@contextlib.contextmanager
def stuck_in_library(host, call):
    """Runs `call` on another thread, and holds it inside the library."""
    entered, release = threading.Event(), threading.Event()

    def hang(_):
        if not entered.is_set():
            entered.set()
            release.wait(10)

    host.during_call = hang
    with ThreadPoolExecutor() as pool:
        pool.submit(call)
        assert entered.wait(10)
        try:
            yield
        finally:
            release.set()


def approx(joules):
    return pytest.approx(joules, rel=5e-4)  # tight enough to tell 15.259 microjoules from 15.3


@each_source
def test_energy_and_power_are_each_gpus_own(make_host, source, capfd):
    host = make_host(MI300X, MI210, **source)
    devices = host.open()
    host.draw(700, 0)
    host.draw(250, 1)
    assert host.joules_over(10) == approx([7000, 2500])
    assert [device.read_power().watts for device in devices] == [700, 250]
    assert [(gpu.index, gpu.model, gpu.bus_id, gpu.partitions) for gpu in (d.identify() for d in devices)] == [
        (0, MI300X.name, "0000:c1:00.0", ()),
        (1, MI210.name, "0000:c9:00.0", ()),
    ]
    assert devices[0].identify().driver_version == "6.12.12"
    with pytest.raises(UnsupportedError):
        devices[0].read_power_samples()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("revision", [3, 4, 5, 6, 7, 8])
def test_the_counter_is_found_in_each_revision_of_the_table(make_host, revision):
    host = make_host(MI300X._replace(table=(1, revision)), amdsmi=None)
    host.open()
    assert host.joules_over(10) == approx([10 * rocm.IDLE_W])


def test_an_unknown_table_leaves_polled_power(make_host):
    (device,) = make_host(MI300X._replace(table=(1, 99)), amdsmi=None).open()
    with pytest.raises(UnsupportedError, match=r"1\.99"):
        device.read_energy_j()
    assert device.read_power().watts == rocm.IDLE_W


@each_kind_of_source
@pytest.mark.parametrize("ones", [ONES_32, ONES_64])
def test_an_all_ones_counter_leaves_polled_power(make_host, source, ones):
    host = make_host(RADEON, **source)
    host.packages[0].stuck_count = ones
    (device,) = host.open()
    with pytest.raises(UnsupportedError, match="no energy counter"):
        device.read_energy_j()
    assert device.read_power().watts == rocm.IDLE_W


def test_a_frozen_counter_shows_as_one_beside_live_power(make_host):
    host = make_host(MI210)
    host.packages[0].stuck_count = 123456
    (device,) = host.open()
    host.draw(280)
    assert (host.joules_over(5), device.read_power().watts) == ([0], 280)


@each_release
def test_missing_values_are_final_only_if_there_never_was_one(make_host, source):
    host = make_host(MI210, MI210, **source)
    worked, never = host.open()
    worked.read_power(), worked.read_energy_j()
    for package in host.packages:
        package.stuck_watts, package.stuck_count = ONES_16, ONES_64
    with pytest.raises(UnsupportedError, match="N/A"):
        never.read_power()
    for read in (worked.read_power, worked.read_energy_j):
        with pytest.raises(DeviceError) as caught:
            read()
        assert caught.type is DeviceError


def test_power_that_amdsmi_lacks_comes_from_hwmon(make_host):
    host = make_host(MI210)
    host.packages[0].stuck_watts = ONES_16
    assert host.open()[0].read_power().watts == rocm.IDLE_W


@each_kind_of_source
def test_a_narrow_counter_is_carried_over_its_wrap(make_host, source):
    host = make_host(RADEON, **source)
    host.open()
    host.draw(300)
    assert [host.joules_over(10)[0] for _ in range(25)] == approx([3000] * 25)  # through two wraps


def test_a_reset_is_not_taken_for_a_wrap(make_host):
    host = make_host(RADEON)
    (device,) = host.open()
    device.read_energy_j()
    host.packages[0].start_j = 5
    assert device.read_energy_j() == pytest.approx(5, abs=0.2)


@each_kind_of_source
def test_a_failed_gpu_is_tried_again_and_stops_no_other(make_host, source):
    host = make_host(MI300X, MI300X, **source)
    host.packages[0].failed = True
    failed, healthy = host.open()
    for read in (failed.read_energy_j, failed.read_power):
        with pytest.raises(DeviceError) as caught:
            read()
        assert caught.type is DeviceError
    assert not failed.read_status().errors
    assert healthy.read_power().watts == rocm.IDLE_W


def test_a_card_that_leaves_the_driver_is_lost(make_host):
    host = make_host(MI300X)
    (device,) = host.open()
    host.fail()
    shutil.rmtree(host.card(host.gpus[0]))
    with pytest.raises(LostError):
        device.read_energy_j()


@each_source
def test_both_dies_of_an_mi250_have_one_sensor(make_host, source):
    host = make_host(MI250X, MI250X, **source)
    host.gpus[1].busy_percent, host.gpus[1].pids = 100, (77,)
    first, _ = host.open()
    host.draw(500, 1)
    assert host.joules_over(10) == approx([1300, 5000])
    assert first.identify().partitions == ("0000:c1:00.0", "0000:c6:00.0")
    assert (host.visible(), host.visible(ROCR="3")) == ([0, 0, 2, 2], [2])
    status = first.read_status()
    assert (status.memory_total_bytes, status.power_limit_w, status.pids) == (128 << 30, 750, {77})
    assert status.utilization == pytest.approx(0.7)


def test_a_job_on_a_secondary_die_reads_its_hidden_sibling_not_its_other_neighbour(make_host):
    host = make_host(MI250X, MI250X)
    host.gpus[0].hidden = host.gpus[3].hidden = True
    first, _ = host.open()
    host.draw(400, 0)
    assert host.joules_over(10) == approx([4000, 1300])
    assert (first.identify().uuid, host.visible()) == (host.gpus[0].hip_uuid, [0, 1])


def test_a_secondary_die_with_no_sibling_in_reach_gives_no_figure(make_host):
    host = make_host(MI250X, sysfs=False)
    host.gpus[0].hidden = True
    (device,) = host.open()
    for read in (device.read_energy_j, device.read_power):
        with pytest.raises(UnsupportedError, match="both dies"):
            read()


@each_source
def test_the_partitions_of_an_mi300_count_once(make_host, source):
    host = make_host(*[MI300X._replace(partitions=8)] * 2, **source)
    host.gpus[5].pids = (41,)
    devices = host.open()
    host.draw(600, 1)
    assert host.joules_over(10) == approx([1300, 6000])
    assert len({name for device in devices for name in device.identify().partitions}) == 16
    assert host.visible(HIP="9,7,10") == [8, 0, 8]
    assert [device.read_status().pids for device in devices] == [{41}, set()]


def test_a_job_on_a_later_partition_reads_the_whole_card(make_host):
    host = make_host(MI300X._replace(partitions=2))
    host.gpus[0].hidden = True
    host.open()
    assert host.joules_over(10) == approx([1300])


@each_kind_of_source
def test_an_mi300a_covers_the_cpu(make_host, source):
    assert [device.identify().covers_cpu for device in make_host(MI300A, MI300X, **source).open()] == [True, False]


def test_integrated_graphics_cover_the_cpu_and_report_in_watts(make_host):
    host = make_host(RYZEN)
    host.draw(4)
    (device,) = host.open()
    assert (device.identify().covers_cpu, device.read_power().watts) == (True, 4)


@each_source
def test_cards_without_serial_numbers_are_told_apart(make_host, source):
    host = make_host(RADEON, RADEON, **source)
    host.gpus[0].serial = host.gpus[1].serial = 0
    assert len({device.identify().uuid for device in host.open()}) == 2
    assert host.visible(HIP="1") == [1]


def test_processes_with_and_without_amdsmi_agree_on_the_uuid(make_host):
    host = make_host(MI300X)
    (device,) = host.open()
    sys.modules["amdsmi"] = None
    assert host.backend().devices()[0].identify().uuid == device.identify().uuid == host.gpus[0].hip_uuid


@pytest.mark.parametrize(
    "source", [{"amdsmi": "6.2"}, *({"amdsmi": a, "sysfs": False} for a in LIBRARIES if "6.2" not in str(a))]
)
def test_hip_numbers_gpus_by_node_not_by_bus(make_host, source):
    host = make_host(*[MI300X] * 3, **source)
    for gpu, node in zip(host.gpus, (10, 2, 9), strict=True):
        gpu.node = node
    host.open()
    assert (host.visible(), host.visible(HIP="0")) == ([1, 2, 0], [1])


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"ROCR": "3,1"}, [3, 1]),
        ({"ROCR": " 2 , 0"}, [2, 0]),
        ({"ROCR": "1,1,2"}, [1]),
        ({"ROCR": "0,4,1"}, [0]),
        ({"ROCR": "gpu-A4,0"}, [2, 0]),
        ({"ROCR": "GPU-a"}, []),
        ({"ROCR": ""}, []),
        ({"HIP": "1,1,2"}, [1, 2]),
        ({"HIP": "0,-1,1"}, [0]),
        ({"HIP": "0, 1"}, [0]),
        ({"HIP": "GPU-a6,GPU-a"}, [3, 0]),
        ({"HIP": "", "CUDA": "1"}, []),
        ({"CUDA": "2"}, [2]),
        ({"HIP": "1", "CUDA": "2"}, [1]),
        ({"ROCR": "2,3", "HIP": "1"}, [3]),
        ({"ROCR": "2,3", "CUDA": "1,0"}, [3, 2]),
        ({"ROCR": "2,3", "HIP": "2,3"}, []),
    ],
    ids=str,
)
def test_visibility(make_host, variables, expected):
    host = make_host(*[MI300X] * 4, sysfs=False)
    host.open()
    assert host.visible(**variables) == expected


def test_a_gpu_that_has_not_answered_keeps_its_place(make_host):
    host = make_host(MI300X, MI300X)
    second = host.open()[1].identify()
    assert host.rocm.visible([None, second], {}) == [None, second]


@each_source
def test_status(make_host, source):
    host = make_host(MI210, **source)
    host.gpus[0].pids = (41, 42)
    in_library = {"pcie_generation": 5, "throttled": {"other": False}, "errors": {"corrected": 2, "uncorrected": 0}}
    assert host.open()[0].read_status() == Status(
        temperature_c=55,
        utilization=0.4,
        memory_used_bytes=3 << 30,
        memory_total_bytes=64 << 30,
        power_limit_w=750,
        clocks_hz={"sm": 2100 * 10**6, "memory": 1300 * 10**6},
        pids=frozenset({41, 42}),
        **(in_library if source.get("amdsmi", True) else {}),
    )


@pytest.mark.parametrize("amdsmi", [a for a in LIBRARIES if "6.2" not in str(a)])
def test_heat_and_uncorrected_errors_degrade_a_gpu_but_the_power_cap_does_not(make_host, amdsmi):
    host = make_host(MI300X, amdsmi=amdsmi)
    (device,) = host.open()

    def after(timer=None):
        if timer:
            host.packages[0].throttled_ticks[timer] += 5
        status = device.read_status()
        return [reason for reason, active in status.throttled.items() if active], status.degraded

    assert after() == ([], False)  # the timers were not at zero when the job began
    assert after("ppt") == (["power_cap"], False)
    assert after("hbm_thm") == (["hardware_thermal"], True)
    assert after() == ([], False)
    host.gpus[0].uncorrected = 1
    assert after() == ([], True)


@each_release
def test_the_job_can_shut_amdsmi_down_and_start_it_again(make_host, source):
    host = make_host(MI300X, MI300X, **source)
    devices = host.open()
    host.draw(700, 0)
    amdsmi = importlib.import_module("amdsmi")
    for restarts in (True, False):
        amdsmi.amdsmi_shut_down()
        if restarts:
            amdsmi.amdsmi_init()
        assert [device.read_power().watts for device in devices] == [700, rocm.IDLE_W]


@each_release
def test_one_thread_at_a_time_is_in_the_library_even_the_jobs(make_host, source):
    host = make_host(MI300X, MI300X, **source)
    devices = host.open()
    from amdsmi import amdsmi_init

    meeting, met = threading.Barrier(2), []

    def wait_for_company(_):
        with contextlib.suppress(threading.BrokenBarrierError):
            met.append(meeting.wait(0.03))

    host.during_call = wait_for_company
    with ThreadPoolExecutor() as pool:
        for call in [pool.submit(call) for call in (devices[0].read_energy_j, devices[1].read_power, amdsmi_init)]:
            call.result()
    assert not met


def test_a_hung_call_stops_neither_the_other_gpus_nor_the_job(make_host, monkeypatch):
    monkeypatch.setattr(rocm_driver, "_HUNG_S", 0.01)
    host = make_host(MI300X, MI300X)
    hung, other = host.open()
    before = other.read_energy_j()
    with stuck_in_library(host, hung.read_energy_j):
        host.sleep(10)
        assert other.read_energy_j() - before == approx(1300)
        status = other.read_status()
        assert (status.temperature_c, status.errors) == (55, {})
        assert len(sys.modules["amdsmi"].amdsmi_get_processor_handles()) == 2
    assert other.read_status().errors


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_call_can_read(make_host):
    host = make_host(MI300X, sysfs=False)
    (device,) = host.open()
    with stuck_in_library(host, device.read_energy_j):
        if not (child := os.fork()):
            try:
                os._exit(int(device.read_power().watts))
            finally:
                os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == rocm.IDLE_W


@pytest.mark.parametrize("failure", ["KeyError('libamd_smi.so')", "OSError('wrong ELF class')", "SystemExit(1)"])
def test_a_broken_import_is_silent_but_the_jobs_threads_are_heard(write_amdsmi, tmp_path, capsys, failure):
    write_amdsmi(
        "import sys, threading\n"
        "print('no library'); print('none at all', file=sys.stderr)\n"
        "job = threading.Thread(target=print, args=['loss 0.5']); job.start(); job.join()\n"
        f"raise {failure}"
    )
    streams = sys.stdout, sys.stderr
    backend = RocmBackend(sysfs=tmp_path)
    backend.load()
    with pytest.raises(UnsupportedError, match=failure.partition("(")[0]):
        backend.devices()
    assert capsys.readouterr() == ("loss 0.5\n", "")
    assert (sys.stdout, sys.stderr) == streams


def test_sysfs_takes_over_when_amdsmi_cannot_start(make_host):
    def refuse(_):
        raise rocm.StatusError(rocm.NO_PERM)

    host = make_host(MI300X)
    host.during_call = refuse
    host.open()
    assert host.joules_over(10) == approx([1300])


@pytest.mark.parametrize(
    ("loader", "imported"),
    [("CDLL(beside_this_file)", False), ("getenv('ROCM_HOME')", True), ("SONAME = 'libamd_smi.so.27'", True)],
)
def test_a_release_that_prefers_its_own_library_is_left_for_the_job_to_import(
    make_host, write_amdsmi, loader, imported
):
    host = make_host(MI300X, amdsmi=None)
    host.open()
    rocm.forget_amdsmi()
    package = write_amdsmi("")
    (package / "libamd_smi.so").touch()
    (package / "amdsmi_wrapper.py").write_text(loader)
    backend = host.backend()
    backend.load()
    assert backend.devices()[0].read_power().watts == rocm.IDLE_W
    assert ("amdsmi" in sys.modules) is imported


@pytest.mark.parametrize("reading", ["energy", "power"])
def test_the_smallest_amdsmi_is_enough(tmp_path, monkeypatch, reading):
    module = types.SimpleNamespace(amdsmi_init=lambda: None, amdsmi_get_processor_handles=lambda: [3, 4])
    if reading == "energy":
        module.amdsmi_get_energy_count = lambda handle: {"power": handle * 10**6, "counter_resolution": 2.0}
    else:
        module.amdsmi_get_power_info = lambda handle: {"average_socket_power": 2 * handle}
    monkeypatch.setitem(sys.modules, "amdsmi", module)
    backend = RocmBackend(sysfs=tmp_path)
    assert backend.is_present()
    devices = backend.devices()
    assert [d.read_energy_j() if reading == "energy" else d.read_power().watts for d in devices] == approx([6, 8])
    with pytest.raises(UnsupportedError):
        devices[0].read_power() if reading == "energy" else devices[0].read_energy_j()
    found = [device.identify() for device in devices]
    assert backend.visible(found, {"HIP_VISIBLE_DEVICES": "1"}) == found[1:]
    assert devices[0].read_status() == Status()


def test_an_installed_amdsmi_is_noticed_without_importing_it(write_amdsmi, tmp_path):
    backend = RocmBackend(sysfs=tmp_path)
    assert not backend.is_present()
    write_amdsmi("")
    assert backend.is_present()
    assert "amdsmi" not in sys.modules


@pytest.mark.parametrize(("board", "beside_nvidia"), [(RYZEN, False), (RADEON, True)])
def test_integrated_graphics_yield_to_an_nvidia_card(make_host, board, beside_nvidia):
    host = make_host(board, amdsmi=None)
    host.open()
    assert host.rocm.is_present()
    (host.folder / "sys/module/nvidia").mkdir()
    assert host.rocm.is_present() is beside_nvidia


def test_a_user_who_may_open_no_gpu_is_told_so(make_host):
    host = make_host(MI300X, amdsmi=None)
    host.gpus[0].hidden = True
    with pytest.raises(UnsupportedError, match="/dev/dri/renderD"):
        host.open()


NEWER_LOADER = '_AMDSMI_LIB_SONAME = "libamd_smi.so.27"'
WORKING = (
    "from .amdsmi_wrapper import *\n"
    "amdsmi_init, amdsmi_get_processor_handles = lambda: None, lambda: [1]\n"
    "amdsmi_get_energy_count = lambda handle: {'energy_accumulator': 5 << 16, 'counter_resolution': 15.3}\n"
)
INSTALLED = {
    "nothing": None,
    "an older release": "raise AttributeError('libamd_smi.so.27: undefined symbol: amdsmi_gpu_driver_reload')",
    "a copy that cannot find the library": "class amdsmi_wrapper: _loaded_lib_path = None",
}


@pytest.mark.parametrize("installed", INSTALLED)
@pytest.mark.parametrize("place", ["rocm", "rocm/core-10.0", "elsewhere", "wheels/_rocm_sdk_core"])
def test_the_amdsmi_that_came_with_rocm_is_used(make_host, write_amdsmi, tmp_path, monkeypatch, place, installed):
    host = make_host(MI300X._replace(table=(1, 9)), amdsmi=None)
    host.open()
    rocm.forget_amdsmi()
    if source := INSTALLED[installed]:
        write_amdsmi(source)
    package = tmp_path / place / "share/amd_smi/amdsmi"
    package.mkdir(parents=True)
    (tmp_path / place / "__init__.py").touch()
    for name, text in {"__init__.py": WORKING, "amdsmi_wrapper.py": NEWER_LOADER, "libamd_smi.so": ""}.items():
        (package / name).write_text(text)
    monkeypatch.setattr(rocm_driver, "_ROCM", tmp_path / "rocm")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "elsewhere"))
    monkeypatch.syspath_prepend(tmp_path / "wheels")
    assert host.backend().devices()[0].read_energy_j() == 5
    assert not hasattr(sys.modules.get("amdsmi"), "amdsmi_init")  # the job's own import goes as it would
