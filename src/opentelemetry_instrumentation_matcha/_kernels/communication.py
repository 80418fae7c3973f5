"""This module tells the kernels that move data between GPUs from those that compute, by their names."""

from __future__ import annotations

import functools
import re

from .names import ANONYMOUS_NAMESPACE, demangle

# Libraries whose every kernel communicates, by a namespace or by how their kernels' names begin.
_OF_LIBRARY = re.compile(
    r"""
    \b( [nr]ccl | mscclKernel | (nv|roc)shmem | k?userbuffers_ | cross_device_reduce_ | multimem_
        | (deep_ep|mscclpp|quickreduce|pcie_ipc|c10d::symmetric_memory|c10d::intra_node_comm):: )
    | _on_stream_kernel  # NVSHMEM's collectives
    """,
    re.VERBOSE,
)
_COLLECTIVE = re.compile(
    r"(?<!sm)all_?(reduce|gather|to_?all|2all)|reduce_?scatter|_a2a_|a2a(dispatch|combine)|symm_mem_barrier",
    re.IGNORECASE,
)
# Inductor names a kernel after each operator near it, and a matrix product computes whatever is fused with it.
_BESIDE_COLLECTIVE = re.compile(r"^triton_\w{3}_fused|gemm|matmul", re.IGNORECASE)


@functools.lru_cache(maxsize=4096)  # a trace repeats a few hundred names
def is_communication(name: str) -> bool:
    """Say whether a kernel is a collective or a part of one. One that is fused with a matrix product is not."""
    # Without its arguments, where an "Allreduce" may be among the threads of one GPU.
    qualified = re.split(r"[<(]", re.sub(ANONYMOUS_NAMESPACE, "", demangle(name)), maxsplit=1)[0].removeprefix("void ")
    function = qualified.rpartition("::")[2]
    return bool(
        _OF_LIBRARY.search(qualified) or (_COLLECTIVE.search(function) and not _BESIDE_COLLECTIVE.search(function))
    )
