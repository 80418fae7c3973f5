import pytest

from opentelemetry_instrumentation_matcha._devices.base import Identity
from opentelemetry_instrumentation_matcha._devices.nvml import NvmlBackend
from opentelemetry_instrumentation_matcha._log import forget_warnings

GPUS = [
    Identity("GPU-aa00-x", 0, "A", "NVIDIA", "nvml"),
    Identity("GPU-aa11-x", 1, "A", "NVIDIA", "nvml"),
    Identity("GPU-bb22-x", 2, "A", "NVIDIA", "nvml"),
    Identity("GPU-cc33-x", 3, "A", "NVIDIA", "nvml", partitions=("MIG-dd44-x", "MIG-ee55-x")),
]


@pytest.mark.parametrize(
    ("setting", "indices"),
    [
        (None, [0, 1, 2, 3]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("2,0", [2, 0]),
        (" 1 , 2 ", [1, 2]),
        ("1,", [1]),
        ("0,2,-1,1", [0, 2]),
        ("0,9,1", [0]),
        ("1gpu,2", [1, 2]),
        ("1,0,1", []),
        ("0,GPU-bb22-x", [0]),
        ("GPU-bb22-x,0", [2]),
        ("GPU-bb,GPU-aa1", [2, 1]),
        ("GPU-aa", []),
        ("GPU-bb,GPU-bb22", []),
        ("GPU-bb,GPU-ff,GPU-aa0", [2]),
        ("MIG-ee55-x", [3]),
        ("MIG-dd,MIG-ee", [3, 3]),
        ("MIG-GPU-cc33-x/1/0", [3]),
        ("MIG-ff", []),
    ],
)
def test_the_variable_is_read_as_cuda_reads_it(setting, indices):
    environ = {} if setting is None else {"CUDA_VISIBLE_DEVICES": setting}
    assert [gpu.index for gpu in NvmlBackend().visible(GPUS, environ)] == indices


def test_indices_follow_the_bus_and_not_the_drivers_order():
    gpus = [
        Identity("GPU-a", 0, "A", "NVIDIA", "nvml", bus_id="0:b1:0"),
        Identity("GPU-b", 1, "A", "NVIDIA", "nvml", bus_id="0:17:0"),
    ]
    assert NvmlBackend().visible(gpus, {"CUDA_VISIBLE_DEVICES": "0"}) == [gpus[1]]


def test_a_gpu_that_has_not_answered_keeps_its_place():
    assert NvmlBackend().visible([None, GPUS[1]], {"CUDA_VISIBLE_DEVICES": "1,0"}) == [GPUS[1], None]


@pytest.mark.parametrize(("order", "count"), [("FASTEST_FIRST", 1), ("PCI_BUS_ID", 0)])
def test_indices_into_mixed_models_get_a_warning(warnings, order, count):
    forget_warnings()
    NvmlBackend().visible(
        [GPUS[0], Identity("GPU-b", 1, "B", "NVIDIA", "nvml")],
        {"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": order},
    )
    assert len(warnings()) == count
