"""Gives `rocm` its two ways into AMD's driver: the amdgpu files in sysfs, and the amdsmi library.

The files need no library, no privilege and no lock. amdsmi knows more, but the job may be using it too, and it can
crash if two threads call it at once.
"""

from __future__ import annotations

import contextlib
import errno
import importlib
import importlib.util
import math
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .base import DeviceError, LostError, UnsupportedError
from .sysfs import children, optional_text

# sysfs

# Where the 64-bit energy counter lies in gpu_metrics, by the table's format and content revision.
_ENERGY_OFFSETS = {(1, 1): 24, (1, 2): 24, (1, 3): 24, (1, 4): 24, (1, 5): 88, (1, 6): 16, (1, 7): 24, (1, 8): 24}
_PERMANENT_ERRNOS = (errno.ENOENT, errno.EACCES, errno.EOPNOTSUPP)  # EPERM and EBUSY mean a reset or sleep


class Node(NamedTuple):
    """A GPU, or a partition of one, that this process can compute on."""

    address: str  # of its card
    hip_uuid: str | None
    gpu_id: int | None


class Card:
    """The files of one PCI device."""

    def __init__(self, path: Path) -> None:
        self.address = path.name
        self._path = path

    def device_id(self) -> int | None:
        """Return the PCI device id, which tells the product."""
        return _integer(self._path / "device", base=16)

    def hip_uuid(self) -> str | None:
        """Return the UUID that HIP makes of the card's serial number, if it has one."""
        return _hip_uuid(_integer(self._path / "unique_id", base=16))

    def model(self) -> str | None:
        """Return the product's name."""
        return optional_text(self._path / "product_name") or None

    def is_integrated(self) -> bool:
        """Whether it is the graphics of a Ryzen processor, which alone report a northbridge voltage."""
        return os.path.exists(self._hwmon() / "in1_input")  # noqa: PTH110 - Path.exists can raise

    def number(self, name: str) -> int | None:
        """Read an attribute of the PCI device, or return None."""
        return _integer(self._path / name)

    def hwmon_number(self, name: str) -> int | None:
        """Read an attribute of its hwmon folder, or return None."""
        return _integer(self._hwmon() / name)

    def read_energy_count(self) -> int:
        """Read the energy counter in the firmware's table."""
        table = self._read(self._path / "gpu_metrics")
        if len(table) < 4:
            raise DeviceError(f"gpu_metrics of {self.address} is empty")
        offset = _ENERGY_OFFSETS.get((table[2], table[3]))
        if offset is None or len(table) < offset + 8:
            raise UnsupportedError(f"version {table[2]}.{table[3]} of gpu_metrics has no energy counter that we know")
        return int.from_bytes(table[offset : offset + 8], "little")

    def read_watts(self) -> float:
        """Read the present power, or on cards that have only that, the average."""
        hwmon = self._hwmon()
        try:
            microwatts = self._read(hwmon / "power1_input")
        except UnsupportedError:
            microwatts = self._read(hwmon / "power1_average")
        try:
            return int(microwatts) / 1e6
        except ValueError as error:
            raise DeviceError(f"the power of {self.address} reads {microwatts!r:.40}") from error

    def _hwmon(self) -> Path:
        folder = self._path / "hwmon"
        return next(iter(children(folder)), folder)

    def _read(self, path: Path) -> bytes:
        try:
            with path.open("rb", buffering=0) as file:
                return file.read(4096)  # in one read, since each makes the driver ask the firmware again
        except OSError as error:
            if not children(self._path):
                raise LostError(f"{self.address} has left the amdgpu driver") from error
            raise (UnsupportedError if error.errno in _PERMANENT_ERRNOS else DeviceError)(str(error)) from error


class Sysfs:
    """The driver's files that concern the whole host."""

    def __init__(self, root: Path, dev: Path) -> None:
        self._root = root
        self._dev = dev
        self._driver = root / "bus/pci/drivers/amdgpu"
        self._kfd = root / "class/kfd/kfd"

    def cards(self) -> list[Card]:
        """List the cards in PCI order. A container or cgroup that hides a GPU from the job still shows its card."""
        return [Card(path) for path in children(self._driver) if ":" in path.name]

    def has_nvidia(self) -> bool:
        """Whether NVIDIA's driver is loaded too."""
        return os.path.exists(self._root / "module/nvidia")  # noqa: PTH110

    def driver_version(self) -> str | None:
        """Return the version of amdgpu, if it has one apart from the kernel's."""
        return optional_text(self._root / "module/amdgpu/version") or None

    def card_address(self, address: str) -> str:
        """Return the address of a GPU's card. Partitions are told apart by a PCI function that does not exist."""
        return address if children(self._driver / address) else f"{address.partition('.')[0]}.0"

    def compute_nodes(self) -> list[Node]:
        """List the GPUs in HIP's order, and like HIP without those whose render device this process cannot open."""
        nodes = []
        for folder in sorted(_numbered(self._kfd / "topology/nodes"), key=lambda path: int(path.name)):
            lines = (line.partition(" ") for line in (optional_text(folder / "properties") or "").splitlines())
            facts = {name: int(value) for name, _, value in lines if value.isdecimal()}
            render_device = self._dev / f"dri/renderD{facts.get('drm_render_minor')}"
            if facts.get("simd_count") and os.access(render_device, os.R_OK | os.W_OK):
                domain, place = facts.get("domain", 0), facts.get("location_id", 0)
                address = f"{domain:04x}:{place >> 8 & 0xFF:02x}:{place >> 3 & 0x1F:02x}.{place & 7}"
                uuid = _hip_uuid(facts.get("unique_id"))
                nodes.append(Node(self.card_address(address), uuid, _integer(folder / "gpu_id")))
        return nodes

    def pids(self, gpu_ids: frozenset[int]) -> frozenset[int] | None:
        """Find the processes that have a compute queue on one of these nodes."""
        if not gpu_ids or not os.access(self._kfd / "proc", os.R_OK):
            return None
        return frozenset(
            int(process.name)
            for process in _numbered(self._kfd / "proc")
            if any(_integer(queue / "gpuid") in gpu_ids for queue in children(process / "queues"))
        )


def _hip_uuid(unique_id: int | None) -> str | None:
    return f"GPU-{unique_id:016x}" if unique_id else None


def _numbered(folder: Path) -> list[Path]:
    return [path for path in children(folder) if path.name.isdecimal()]


def _integer(path: Path, base: int = 10) -> int | None:
    with contextlib.suppress(ValueError):
        return int(optional_text(path) or "", base)
    return None


# amdsmi

# Values of amdsmi_status_t. NO_PERM is not permanent: the driver answers so while a GPU is being reset.
_NOT_FOUND, _NOT_INIT = 31, 32
# INVAL, NOT_SUPPORTED, NOT_YET_IMPLEMENTED, FAIL_LOAD_MODULE, FAIL_LOAD_SYMBOL, DRIVER_NOT_LOADED and NO_DRV
_PERMANENT_STATUSES = frozenset({1, 2, 3, 4, 5, 34, 51})
_ROCM = Path("/opt/rocm")
_OUR_AMDSMI = "_matcha_amdsmi"
# How a package finds its library. From ROCm 6.4 it looks in ROCm's folder first. Later it asks for the library by its
# versioned name, or brings one that has another name.
_IN_ROCMS_FOLDER = re.compile(rb"ROCM_HOME")
_BY_NAME = re.compile(rb"libamd_smi(\.so\.|_python)")
_HUNG_S = 1.0  # a call that has not returned after this long is taken to hang


class BusyError(DeviceError):
    """Another call has been inside the library for too long."""


class Library:
    """The amdsmi package, with every failure turned into a DeviceError."""

    def __init__(self) -> None:
        self._module: Any = None
        self._problem: str | None = None
        self._handles: list[Any] = []
        self._generation: int | None = None  # the count of shut-downs when the handles were taken

    @property
    def is_ready(self) -> bool:
        """Whether a call would neither wait for another nor have to start the library again."""
        return not _library_lock.is_taken and self._generation == _library_lock.shut_downs

    def load(self, *, dispensable: bool) -> None:
        """Import amdsmi, once: the one that is installed, or else the one that came with ROCm.

        If we can do without it, an import that could harm the job is not risked.
        """
        if self._module is None and self._problem is None:
            problems = []
            for origin in (None, *_shipped_with_rocm()):
                try:
                    self._module = _import_amdsmi(origin, dispensable=dispensable)
                    break
                except (Exception, SystemExit) as error:  # noqa: BLE001 - KeyError, if its library is missing
                    problems.append(f"{type(error).__name__}: {error}")
            else:
                self._problem = f"amdsmi cannot be imported ({'; '.join(problems)}; it must match the installed ROCm)"
        if self._problem:
            raise UnsupportedError(self._problem)

    def count(self) -> int:
        """Count the GPUs that amdsmi lists."""
        with self._entered():
            return len(self._handles)

    def get(self, what: str, index: int, *constants: str) -> Any:
        """Call amdsmi_get_<what> for one GPU. A constant is named as in "AmdSmiClkType.GFX"."""
        arguments = [self._look_up(name) for name in constants]
        with self._entered():
            return self._call(f"amdsmi_get_{what}", self._handles[index], *arguments)

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        """Hold the library's lock, with the library started."""
        with _library_lock.take() as taken:
            if not taken:
                raise BusyError("amdsmi is held up by a call that has not returned")
            if self._generation != _library_lock.shut_downs:
                self._start()
            yield

    def _start(self) -> None:
        # We never shut down: most releases do not count their users, so that would free the job's handles too.
        self._call("amdsmi_init")
        handles = self._call("amdsmi_get_processor_handles")
        if not handles or not isinstance(handles, list | tuple):
            raise UnsupportedError("amdsmi lists no GPU")
        if self._handles and len(handles) != len(self._handles):
            raise DeviceError("amdsmi no longer lists the same GPUs")
        self._handles, self._generation = list(handles), _library_lock.shut_downs

    def _look_up(self, dotted_name: str) -> Any:
        found = self._module
        for name in dotted_name.split("."):
            if (found := getattr(found, name, None)) is None:
                raise UnsupportedError(f"this amdsmi has no {dotted_name}")
        return found

    def _call(self, name: str, *arguments: object) -> Any:
        function = self._look_up(name)
        try:
            return function(*arguments)
        except Exception as error:
            code = getattr(error, "err_code", None)
            if code in (_NOT_INIT, _NOT_FOUND):  # shut down where we could not see it
                self._generation = None
            permanent = code in _PERMANENT_STATUSES or isinstance(error, AttributeError | TypeError)  # mixed releases
            message = f"{name}: {' '.join(str(error).split()) or type(error).__name__}"
            raise (UnsupportedError if permanent else DeviceError)(message) from error


def has_amdsmi() -> bool:
    """Whether amdsmi is installed. This does not import it."""
    return sys.modules.get("amdsmi") is not None or _package_path("amdsmi") is not None


def _package_path(name: str) -> Path | None:
    with contextlib.suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec(name)) and spec.origin:  # without one it is only a folder's name
            return Path(spec.origin).parent
    return None


def _shipped_with_rocm() -> list[Path]:
    """Find the amdsmi that came with ROCm, which is the one sure to match its library but is often not installed.

    Where ROCm came from pip, PyTorch loads that one's libraries, and another's must not take their place. An old
    release is left out, since the job's own import of it would not share our lock.
    """
    variables = (os.environ.get(name) for name in ("ROCM_HOME", "ROCM_PATH"))
    from_pip = _package_path("_rocm_sdk_core")
    roots = [from_pip] if from_pip else [*map(Path, filter(None, variables)), _ROCM, *children(_ROCM, "core")[::-1]]
    packages = (root / "share/amd_smi/amdsmi" for root in roots)
    package = next(filter(children, packages), None)
    return [package] if package and not _prefers_own_library(package, _BY_NAME) else []


def _import_amdsmi(shipped: Path | None, *, dispensable: bool) -> Any:
    """Import the installed amdsmi, or ROCm's under a name of our own, so that the job's imports go as they would."""
    name = _OUR_AMDSMI if shipped else "amdsmi"
    package = None if name in sys.modules else shipped or _package_path(name)
    if package and dispensable and _prefers_own_library(package, _IN_ROCMS_FOLDER, _BY_NAME):
        raise ImportError("this release could load a second copy of libamd_smi.so")
    with _muted() if package else contextlib.nullcontext():
        module = _run_package(name, package) if shipped and package else importlib.import_module(name)
    # Newer releases import without their library, and fail at the first call.
    if getattr(getattr(module, "amdsmi_wrapper", None), "_loaded_lib_path", "") is None:
        raise ImportError("it cannot find its libamd_smi.so")
    _lock_every_call(module)
    return module


def _run_package(name: str, package: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location(name, package / "__init__.py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _prefers_own_library(package: Path, *unless: re.Pattern[bytes]) -> bool:
    """Whether importing amdsmi would load its own copy of the library, beside the one that ROCm's others link.

    That is so up to ROCm 6.3. PyTorch steers its own import around the clash, but cannot if we have imported it first.
    """
    with contextlib.suppress(OSError):
        loader = (package / "amdsmi_wrapper.py").read_bytes()
        return (package / "libamd_smi.so").exists() and not any(way.search(loader) for way in unless)
    return False


class _LibraryLock:
    """Lets one thread at a time into the library, whose state belongs to the whole process.

    Before ROCm 7.2 two reads at once can crash it, even of different GPUs, and a shut-down frees what a read is using.
    """

    def __init__(self) -> None:
        self.shut_downs = 0
        self.reset()

    def reset(self) -> None:
        """Start afresh, as the child of a fork must."""
        self._lock = threading.RLock()
        self._taken_at = math.inf

    @property
    def is_taken(self) -> bool:
        return self._taken_at < math.inf

    @contextlib.contextmanager
    def take(self) -> Iterator[bool]:
        """Hold the lock, or yield False if it does not come free. Once a call is known to hang, nobody waits."""
        lock = self._lock
        if not lock.acquire(timeout=min(max(self._taken_at + _HUNG_S - time.monotonic(), 0), _HUNG_S)):
            yield False
            return
        try:
            self._taken_at = time.monotonic()
            yield True
        finally:
            self._taken_at = math.inf
            lock.release()


_library_lock = _LibraryLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_library_lock.reset)


class _LockedFunction:
    """One of the library's C functions, which waits for the lock but is never refused."""

    def __init__(self, function: Any, *, shuts_down: bool) -> None:
        vars(self).update(_function=function, _shuts_down=shuts_down)

    def __call__(self, *arguments: object) -> Any:
        with _library_lock.take():
            if self._shuts_down:  # a stale handle does not always fail: its address can be reused for another GPU
                _library_lock.shut_downs += 1
            return self._function(*arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_function"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._function, name, value)


def _lock_every_call(module: Any) -> None:
    """Put the lock round amdsmi's ctypes layer, which every call goes through, however the job has imported it."""
    layer = getattr(module, "amdsmi_wrapper", None)
    for name, function in list(getattr(layer, "__dict__", {}).items()):
        is_function = (
            name.startswith("amdsmi_") and callable(function) and not isinstance(function, (type, _LockedFunction))
        )
        if is_function and name != "amdsmi_get_gpu_event_notification":  # which blocks until there is an event
            setattr(layer, name, _LockedFunction(function, shuts_down=name == "amdsmi_shut_down"))


class _Muted:
    """A stream that drops what one thread writes."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.thread: int | None = threading.get_ident()

    def write(self, text: str) -> Any:
        """Pass on the text of any other thread."""
        return len(text) if threading.get_ident() == self.thread else self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


_retired: list[_Muted] = []  # print() borrows sys.stdout, so freeing one under another thread's print can crash


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    """Drop what the calling thread prints, as amdsmi does when its import fails."""
    streams = {name: _Muted(stream) for name in ("stdout", "stderr") if (stream := getattr(sys, name))}
    _retired.extend(streams.values())
    vars(sys).update(streams)
    try:
        yield
    finally:
        for name, muted in streams.items():
            muted.thread = None
            if getattr(sys, name) is muted:
                setattr(sys, name, muted.stream)
