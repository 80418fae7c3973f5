"""This module works out theoretical occupancy: the share of a multiprocessor's warps that a launch keeps resident.

It agrees with CUDA's own calculator, `cuda_occupancy.h`, for a kernel that has opted in to the shared memory that it
uses. Kineto's figure assumes that none has, and so is 0 above 48 KiB. A trace does not tell of barriers or of a
carve-out that the kernel prefers, either of which can only lower the figure.
"""

from __future__ import annotations

from typing import NamedTuple

# All of these are the hardware's, as `cuda_occupancy.h` gives them.
WARP_THREADS = 32
RESERVED_SHARED_MEMORY_BYTES = 1024  # the driver takes this in each block, from Ampere on
_REGISTER_UNIT = 256  # a warp's registers are allocated in multiples of this
_MAX_BLOCK_THREADS = 1024
_MAX_BLOCKS = {3: 16, 5: 32, 6: 32, 7: 32, 8: 16, 9: 32, 10: 32, 11: 32, 12: 24}  # resident ones, by major version
_MAX_BLOCKS_EXCEPTIONS = {(7, 5): 16, (8, 0): 32, (8, 9): 24, (10, 1): 24, (11, 0): 24}
_KNOWN_MINORS = {10: (0, 1, 3), 11: (0, 1, 3), 12: (0, 1)}  # of earlier major versions, all are known


class Multiprocessor(NamedTuple):
    """These are the compute capability and the resources of one multiprocessor (SM) of an NVIDIA GPU."""

    major: int
    minor: int
    threads: int
    registers: int
    registers_per_block: int
    shared_memory_bytes: int
    shared_memory_per_block_bytes: int  # after opting in

    @property
    def is_known(self) -> bool:
        """Occupancy can be worked out only for an architecture that CUDA's own calculator knows."""
        return self.major in _MAX_BLOCKS and self.minor in _KNOWN_MINORS.get(self.major, [self.minor])


class Occupancy(NamedTuple):
    """An occupancy says how full a launch keeps each multiprocessor, and which resources stop it there."""

    blocks: int  # resident on each multiprocessor; 0 if the launch cannot run
    fraction: float
    limited_by: tuple[str, ...]  # of warps, registers, shared_memory and blocks


def theoretical_occupancy(sm: Multiprocessor, threads: int, registers: int, shared_memory_bytes: int) -> Occupancy:
    """Return the occupancy of blocks of `threads` with `registers` each, and shared memory less the reserve."""
    warps, max_warps = _round_up(threads, WARP_THREADS) // WARP_THREADS, sm.threads // WARP_THREADS
    limits = {
        "warps": max_warps // warps if threads <= _MAX_BLOCK_THREADS else 0,
        "registers": _blocks_by_registers(sm, warps, registers),
        "shared_memory": _blocks_by_shared_memory(sm, shared_memory_bytes),
        "blocks": _MAX_BLOCKS_EXCEPTIONS.get((sm.major, sm.minor), _MAX_BLOCKS[sm.major]),
    }
    blocks = min(limit for limit in limits.values() if limit is not None)
    return Occupancy(blocks, blocks * warps / max_warps, tuple(name for name in limits if limits[name] == blocks))


def _blocks_by_registers(sm: Multiprocessor, warps: int, registers: int) -> int | None:
    if not (per_warp := _round_up(registers * WARP_THREADS, _REGISTER_UNIT)):
        return None

    def fitting(partitions: int) -> int:
        if per_warp * _round_up(warps, partitions) > sm.registers_per_block:
            return 0
        return sm.registers // partitions // per_warp * partitions // warps

    if registers > (256 if sm.major >= 7 else 255):
        return 0
    # The P100 has two partitions, but refuses what the other Pascals cannot run.
    return fitting(4) and fitting(2 if (sm.major, sm.minor) == (6, 0) else 4)


def _blocks_by_shared_memory(sm: Multiprocessor, used_bytes: int) -> int | None:
    reserved, unit = (RESERVED_SHARED_MEMORY_BYTES, 128) if sm.major >= 8 else (0, 256)
    if not (allocated := _round_up(used_bytes + reserved, unit)):
        return None
    return sm.shared_memory_bytes // allocated if allocated <= sm.shared_memory_per_block_bytes + reserved else 0


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
