"""Reads the hardware: a module for each vendor, behind the Protocols of `base` and listed in `backends`."""

from .backends import BACKENDS as BACKENDS  # MOVED
from .backends import HOST_BACKEND as HOST_BACKEND  # MOVED
from .backends import choose_backends as choose_backends  # MOVED
from .backends import hardware_backends as hardware_backends  # MOVED
from .backends import why_absent as why_absent  # MOVED
from .base import Backend as Backend  # MOVED
from .base import Details as Details  # MOVED
from .base import Device as Device  # MOVED
from .base import DeviceError as DeviceError  # MOVED
from .base import Identity as Identity  # MOVED
from .base import LostError as LostError  # MOVED
from .base import Status as Status  # MOVED
from .base import UnsupportedError as UnsupportedError  # MOVED
from .base import find_device as find_by_uuid  # MOVED
from .base import find_device as find_device  # MOVED
from .simulated import SimulatedBackend as SimulatedBackend  # MOVED
from .simulated import SimulatedDevice as SimulatedDevice  # MOVED
from .simulated import swell as swell  # MOVED

__all__ = ["find_by_uuid"]  # MOVED
