from .accounts import DeviceReport as DeviceReport  # MOVED
from .accounts import Health as Health  # MOVED
from .accounts import DeviceAccount as _GpuAccount  # noqa: F401  # MOVED
