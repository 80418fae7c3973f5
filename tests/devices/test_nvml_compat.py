"""Old packages that go by the name of pynvml, imitated by taking from nvidia-ml-py what they lack.

With OLD_PYNVML naming a folder that has a folder for each real one, those are tested too.
"""

import importlib
import os
import sys
import types
from pathlib import Path

import pynvml
import pytest

from opentelemetry_instrumentation_matcha._devices.base import LostError
from opentelemetry_instrumentation_matcha._devices.nvml import NvmlBackend
from support.bench import ENERGY
from support.nvml import GPU_IS_LOST, uuid

REAL = sorted(Path(os.environ["OLD_PYNVML"]).iterdir()) if "OLD_PYNVML" in os.environ else []
_SINCE_11_5 = ("nvmlMemory_v2", "TemperatureV", "ClocksEventReasons", "NVMLLibraryMismatchError")
_SINCE_11 = ("FieldValues", "MigMode", "MigDeviceCount", "MigDeviceHandleByIndex")
LACKS = {
    "11.4": _SINCE_11_5,
    "8.0": (*_SINCE_11_5, *_SINCE_11, "_nvmlGetFunctionPointer"),
    "7.352": (*_SINCE_11_5, *_SINCE_11, "TotalEnergyConsumption"),
}


def imitation(release):
    old = types.SimpleNamespace(**{key: item for key, item in vars(pynvml).items() if not key.endswith(LACKS[release])})
    for name in "nvmlDeviceGetUUID", "nvmlDeviceGetName", "nvmlSystemGetDriverVersion":
        setattr(old, name, lambda *handle, name=name: getattr(pynvml, name)(*handle).encode())
    old.nvmlDeviceGetMemoryInfo = lambda handle: pynvml.nvmlDeviceGetMemoryInfo(handle)  # it takes no version
    if release == "8.0":
        old.get_func_pointer = pynvml._nvmlGetFunctionPointer
        old.nvmlDeviceGetTotalEnergyConsumption = lambda gpu: pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) % 2**32
    return old


@pytest.fixture(params=[*LACKS, *REAL], ids=lambda release: getattr(release, "name", release))
def bench(request, make_bench, monkeypatch):
    made = make_bench("averaging")
    if request.param in LACKS:
        monkeypatch.setitem(sys.modules, "pynvml", imitation(request.param))
    else:
        monkeypatch.syspath_prepend(request.param)
        monkeypatch.delitem(sys.modules, "pynvml")
        sys.modules.pop("pynvml.nvml", None)
        old = importlib.import_module("pynvml")
        vars(getattr(old, "nvml", old)).update(nvmlLib=made.host.library, nvml_lib=made.host.library)
    return made


def test_the_figures_are_those_of_a_new_package(bench, warnings):
    bench.gpus[0].counter_offset_j = 2**32 / 1e3 - 2000  # so that it soon needs a 33rd bit
    with bench.running():
        bench.train(10, step_s=0.5)
        (point,) = bench.points("hw.energy")
        assert (point.attributes["hw.id"], point.attributes["hw.model"]) == (uuid(0), "Stand-in GPU")
        assert bench.values("hw.gpu.memory.usage") == {uuid(0): 21 * 2**30}
    assert bench.run().attributes["matcha.energy_source"] == "counter"
    assert abs(bench.error(bench.run())) < 0.01
    assert warnings() == []


def test_an_average_is_known_for_one_and_a_lost_gpu_as_lost(bench):
    with bench.running():
        (device,) = NvmlBackend().devices()
        assert device.read_power().average_s == 1
        bench.gpus[0].error = GPU_IS_LOST
        with pytest.raises(LostError):
            device.read_energy_j()


def test_a_mig_slice_is_found(bench, monkeypatch):
    bench.gpus[0].mig_slices = 2
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", uuid(0, 2))
    with bench.running():
        bench.train(3, step_s=0.5)
    assert bench.run().attributes[ENERGY] > 0
