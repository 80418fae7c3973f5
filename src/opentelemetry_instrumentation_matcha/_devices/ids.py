"""Makes a device's id unique across hosts, where its vendor gives no serial number to go by."""

from __future__ import annotations

import hashlib
import platform
import re
from pathlib import Path

from .sysfs import optional_text

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

# Run files hold all of these, since earlier releases and usematcha wrote them as they were.
_REPEATING_IDS = re.compile(
    r"""                                                            # none at all
    | (intel|apple|amd|GPU-amd)-[^@]*                               # made of an index or a PCI address
    | [^@]*-([0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]|[0-9]{4})  # told from a twin on its host by one
    | GPU-(XX|0+|f+)                                                # HIP's, where the serial number is unknown
    | [0-9a-f]{8}-0000-1000-80[0-9a-f]{2}-(0{12}|f{12})             # amdsmi's, likewise
    | 0{8}-[0-9a-f-]{23}8086 | 8680[0-9a-f-]{24}0{6}[0-9a-f]{2}     # Level Zero's, of the model and the address
    """,
    re.VERBOSE,
)


def repeats_across_hosts(device_id: str) -> bool:
    """Whether an id is of a form that a device of another host can have too."""
    return bool(_REPEATING_IDS.fullmatch(device_id))


def with_host(device_id: str) -> str:
    """Add this host to an id. The id still begins as it did, so that `GPUS` can name it by that.

    Neither the host's name nor its boot id is enough: hosts can all be called localhost, and machines that were
    restored from one snapshot share a boot id. /etc/machine-id is often part of an image, and only root may read the
    board's serial number.
    """
    host = f"{platform.node()}/{optional_text(_BOOT_ID)}"
    return f"{device_id}@{hashlib.sha256(host.encode(errors='replace')).hexdigest()[:16]}"
