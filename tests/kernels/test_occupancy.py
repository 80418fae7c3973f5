"""Theoretical occupancy, against CUDA's own calculator."""

import gzip
import itertools
import json
import math
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from opentelemetry_instrumentation_matcha._kernels.occupancy import Multiprocessor, theoretical_occupancy
from opentelemetry_instrumentation_matcha._kernels.traces.kineto import describe_device
from support.traces import REAL

KIB = 1024
H100 = {
    "name": "NVIDIA H100 80GB HBM3",
    "computeMajor": 9,
    "computeMinor": 0,
    "maxThreadsPerMultiprocessor": 2048,
    "regsPerBlock": 65536,
    "regsPerMultiprocessor": 65536,
    "warpSize": 32,
    "sharedMemPerBlock": 49152,
    "sharedMemPerBlockOptin": 232448,
    "sharedMemPerMultiprocessor": 233472,
}
# Threads, registers, registers of a block, and KiB of shared memory: in all, and of a block.
ARCHITECTURES = {
    (3, 0): (2048, 65536, 65536, 48, 48),
    (3, 5): (2048, 65536, 65536, 48, 48),
    (3, 7): (2048, 131072, 65536, 112, 48),
    (5, 0): (2048, 65536, 65536, 64, 48),
    (5, 2): (2048, 65536, 65536, 96, 48),
    (5, 3): (2048, 65536, 32768, 64, 48),
    (6, 0): (2048, 65536, 65536, 64, 48),
    (6, 1): (2048, 65536, 65536, 96, 48),
    (6, 2): (2048, 65536, 32768, 64, 48),
    (7, 0): (2048, 65536, 65536, 96, 96),
    (7, 2): (2048, 65536, 65536, 96, 96),
    (7, 5): (1024, 65536, 65536, 64, 64),
    (8, 0): (2048, 65536, 65536, 164, 163),
    (8, 6): (1536, 65536, 65536, 100, 99),
    (8, 7): (1536, 65536, 65536, 164, 163),
    (8, 9): (1536, 65536, 65536, 100, 99),
    (9, 0): (2048, 65536, 65536, 228, 227),
    (10, 0): (2048, 65536, 65536, 228, 227),
    (10, 1): (1536, 65536, 65536, 228, 227),
    (10, 3): (2048, 65536, 65536, 228, 227),
    (11, 0): (1536, 65536, 65536, 228, 227),
    (11, 1): (2048, 65536, 65536, 228, 227),
    (11, 3): (2048, 65536, 65536, 228, 227),
    (12, 0): (1536, 65536, 65536, 100, 99),
    (12, 1): (1536, 65536, 65536, 100, 99),
}
ORACLE = r"""
#include <cstdio>
#include <cuda_occupancy.h>

int main() {
    cudaOccDeviceProp p;
    cudaOccFuncAttributes f;
    cudaOccDeviceState state;
    cudaOccResult r = {};
    int threads;
    while (scanf("%d %d %d %d %d %zu %zu %d %d %zu", &p.computeMajor, &p.computeMinor, &p.maxThreadsPerMultiprocessor,
                 &p.regsPerMultiprocessor, &p.regsPerBlock, &p.sharedMemPerMultiprocessor, &p.sharedMemPerBlockOptin,
                 &threads, &f.numRegs, &f.maxDynamicSharedSizeBytes) == 10) {
        p.maxThreadsPerBlock = f.maxThreadsPerBlock = 1024;
        p.warpSize = 32;
        p.numSms = 1;
        p.sharedMemPerBlock = 48 * 1024;
        p.reservedSharedMemPerBlock = p.computeMajor >= 8 ? 1024 : 0;
        f.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
        int error = cudaOccMaxActiveBlocksPerMultiprocessor(&r, &p, &f, &state, threads, f.maxDynamicSharedSizeBytes);
        printf("%d %d %d %d %d %d\n", error, r.activeBlocksPerMultiprocessor, r.limitingFactors & OCC_LIMIT_WARPS,
               r.limitingFactors & OCC_LIMIT_REGISTERS, r.limitingFactors & OCC_LIMIT_SHARED_MEMORY,
               r.limitingFactors & OCC_LIMIT_BLOCKS);
    }
}
"""


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    """Gives the blocks and their limits for each (multiprocessor, threads, registers, shared memory), or None."""
    nvcc = shutil.which("nvcc")
    toolkits = [Path("/usr/local/cuda"), *([Path(nvcc).resolve().parents[1]] if nvcc else [])]
    headers = [toolkit / "include" for toolkit in toolkits if (toolkit / "include/cuda_occupancy.h").exists()]
    if not (headers and shutil.which("c++")):
        pytest.skip("needs the CUDA toolkit's headers and a C++ compiler")
    if "case 11:" not in (headers[0] / "cuda_occupancy.h").read_text():
        pytest.skip("needs CUDA 13 or later")
    program = tmp_path_factory.mktemp("oracle") / "oracle"
    subprocess.run(["c++", "-xc++", "-", f"-I{headers[0]}", "-o", program], input=ORACLE, text=True, check=True)

    def ask(cases):
        lines = "".join(" ".join(map(str, [*sm, *launch])) + "\n" for sm, *launch in cases)
        answers = subprocess.run(program, input=lines, text=True, capture_output=True, check=True).stdout.splitlines()
        names = ("warps", "registers", "shared_memory", "blocks")
        rows = [list(map(int, answer.split())) for answer in answers]
        return [None if error else (blocks, tuple(itertools.compress(names, by))) for error, blocks, *by in rows]

    return ask


def multiprocessor(properties):
    return describe_device(properties).multiprocessor


def ours(cases):
    return [(found.blocks, found.limited_by) for found in itertools.starmap(theoretical_occupancy, cases)]


@pytest.mark.parametrize("version", ARCHITECTURES, ids=str)
def test_every_architecture_agrees_with_the_header(oracle, version):
    *counts, shared_kib, block_kib = ARCHITECTURES[version]
    sm, rng = Multiprocessor(*version, *counts, shared_kib * KIB, block_kib * KIB), random.Random(0)
    edges = itertools.product(
        [1, 32, 33, 288, 1024, 1025], [0, 32, 33, 200, 255, 256, 257], [0, 1, 48 * KIB + 1, block_kib * KIB, 10**6]
    )
    drawn = [
        (rng.randint(1, rng.choice([128, 1024])), rng.randint(0, 255), int(rng.random() ** 3 * block_kib * KIB))
        for _ in range(600)
    ]
    cases = [(sm, *launch) for launch in [*edges, *drawn]]
    assert ours(cases) == oracle(cases)


def test_the_same_architectures_are_known(oracle):
    versions = list(itertools.product(range(2, 13), range(10)))
    small = {"sharedMemPerMultiprocessor": 64 * KIB, "sharedMemPerBlockOptin": 48 * KIB}
    known = [multiprocessor(H100 | small | {"computeMajor": a, "computeMinor": b}) for a, b in versions]
    cases = [(Multiprocessor(*version, *multiprocessor(H100 | small)[2:]), 32, 16, 0) for version in versions]
    expected = oracle(cases)
    assert [sm and found for sm, found in zip(known, expected, strict=True)] == expected
    assert ours([case for sm, case in zip(known, cases, strict=True) if sm]) == list(filter(None, expected))


@pytest.mark.skipif(not REAL.exists(), reason="needs the real captures")
@pytest.mark.parametrize(("name", "large"), [("tracelens/h100_qwen", 241), ("hta/a100_ddp", 414)])
def test_real_launches_agree_with_the_header_where_kineto_says_0(oracle, name, large):
    trace = json.loads(gzip.decompress((REAL / f"{name}.json.gz").read_bytes()))
    sm = multiprocessor(trace["deviceProperties"][0])
    kernels = [event["args"] for event in trace["traceEvents"] if event.get("cat") == "kernel"]
    cases = sorted({(sm, math.prod(k["block"]), k["registers per thread"], k["shared memory"]) for k in kernels})
    assert ours(cases) == oracle(cases)
    assert all(blocks for blocks, _ in ours(cases))
    assert [k["est. achieved occupancy %"] for k in kernels if k["shared memory"] > 48 * KIB] == [0] * large


def test_a_kernel_with_all_the_shared_memory_has_one_block():
    assert theoretical_occupancy(multiprocessor(H100), 384, 40, 226 * KIB) == (1, 12 / 64, ("shared_memory",))


@pytest.mark.parametrize(
    "change",
    [{"warpSize": 64}, {"name": "AMD Radeon RX 7900"}, {"computeMajor": 13}, {"regsPerMultiprocessor": None}],
    ids=str,
)
def test_other_gpus_have_no_figure(change):
    assert multiprocessor(H100 | change) is None
