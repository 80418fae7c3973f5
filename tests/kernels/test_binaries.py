"""`matcha kernels inspect` on kernels that nvcc compiles here, against what `ptxas -v` says of them."""

import functools
import gzip
import re
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from opentelemetry_instrumentation_matcha._kernels import toolkit
from opentelemetry_instrumentation_matcha._kernels.binaries import reader
from opentelemetry_instrumentation_matcha._kernels.binaries.containers import read_cubin
from opentelemetry_instrumentation_matcha._kernels.names import demangle
from support.kernel_commands import run_kernels

SOURCE = Path(__file__).parents[1] / "support/kernels.cu"
PROPERTIES = re.compile(
    r"entry function '(\w+)' for '(\w+)'\n.*\n +(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill "
    r"loads\n.*Used (\d+) registers(?:.*, (\d+) bytes smem)?"
)
FIGURES = ("stack_bytes", "spill_bytes", "spill_load_bytes", "registers", "shared_memory_bytes")

pytestmark = pytest.mark.skipif(
    not (shutil.which("nvcc") and toolkit.find_all("cuobjdump") and toolkit.find_all("nvdisasm")),
    reason="it needs nvcc and the kernels extra",
)


class Build:
    """Each file is compiled when a test first asks for it."""

    def __init__(self, folder):
        self.folder = folder
        self.ptxas = {}

    def nvcc(self, name, *flags):
        if name not in self.ptxas:
            command = ["nvcc", "-Xptxas", "-v", *flags, "-o", name]
            self.ptxas[name] = subprocess.run(
                command, cwd=self.folder, capture_output=True, text=True, check=True
            ).stderr
        return self.folder / name

    @property
    def ptx(self):
        return self.nvcc("k.ptx", "-ptx", "-arch=compute_80", "-lineinfo", SOURCE)

    @property
    def cubin(self):
        return self.nvcc("k.cubin", "-cubin", "-arch=sm_90", "-lineinfo", self.ptx)

    @property
    def library(self):
        flags = ["-c", "-Xcompiler=-fPIC", "-Xfatbin=-compress-all", "-gencode=arch=compute_80,code=[sm_80,sm_100]"]
        return self.link("k.so", self.nvcc("k.o", *flags, SOURCE))

    @property
    def fatbin(self):
        return self.nvcc("k.fatbin", "-fatbin", "-arch=sm_90", "-lineinfo", "--no-compress", self.ptx)

    def embed(self, name, fatbin):
        """An object file with this device code, in a tenth of the time that nvcc takes to make one."""
        (self.folder / f"{name}.fatbin").write_bytes(fatbin)
        assembly = f'.section .nv_fatbin, "a"\n.balign 8\n.incbin "{name}.fatbin"\n'
        subprocess.run(["as", "-o", name], input=assembly, text=True, cwd=self.folder, check=True)
        return self.folder / name

    def link(self, name, *objects):
        subprocess.run(["cc", "-shared", *objects, "-o", name], cwd=self.folder, check=True)
        return self.folder / name


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    return Build(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(scope="session")
def _remembered():
    return {}


@pytest.fixture
def inspect(capsys, monkeypatch, _remembered):
    """nvdisasm takes most of a second to start, so it is not asked the same thing twice."""
    run = toolkit.run

    def run_once(program, *arguments, folder=None):
        if "--print-code" not in arguments:
            return run(program, *arguments, folder=folder)
        key = (program, arguments, (folder / arguments[-1]).read_bytes())
        if key not in _remembered:
            _remembered[key] = run(program, *arguments, folder=folder)
        return _remembered[key]

    monkeypatch.setattr(toolkit, "run", run_once)
    return functools.partial(run_kernels, capsys, "inspect")


def by_function(result):
    return {kernel["name"].partition("(")[0]: kernel for kernel in result.kernels}


def test_every_figure_of_a_cubin_and_a_compressed_library_is_that_of_ptxas(build, inspect):
    kernels = (result := inspect(build.library, "--json")).kernels + inspect(build.cubin, "--sass", "--json").kernels
    ours = {(one["symbol"], one["arch"]): [one[name] for name in FIGURES] for one in kernels}
    said = PROPERTIES.findall(build.ptxas["k.o"] + build.ptxas["k.cubin"])
    assert len(said) == 8 * 3
    assert ours == {(symbol, arch): [int(one or 0) for one in figures] for symbol, arch, *figures in said}
    assert result.err == ""


def test_a_local_array_is_no_spill_and_a_callee_has_its_own(build, inspect):
    kernels = by_function(inspect(build.cubin, "--sass", "--json"))
    assert kernels["local_array"]["opcodes"]["STL"] > 0
    assert kernels["local_array"]["spill_bytes"] == 0
    assert kernels["spills_wide"]["spill_bytes"] > kernels["spills"]["spill_bytes"] > 0
    (said,) = re.findall(r"properties for _Z6helperPf\n.*, (\d+) bytes spill stores", build.ptxas["k.cubin"])
    assert kernels["calls"]["callee_spill_bytes"] == int(said) > 0


def test_only_matrix_instructions_count_as_tensor_use(build, inspect):
    kernels = inspect(build.library, "--json").kernels
    assert any("HFMA2" in one["opcodes"] for one in kernels if one["name"] == "saxpy")
    assert {one["symbol"] for one in kernels if "tensor" in one["instruction_mix"]} == {"_Z6tensorPKjPf"}
    for one in kernels:
        assert sum(one["instruction_mix"].values()) == sum(one["opcodes"].values()) == one["instruction_count"]


def test_the_sass_has_its_source_lines_and_no_padding(build, inspect):
    kernels, lines = by_function(inspect(build.cubin, "--sass", "--json")), SOURCE.read_text().splitlines()
    (multiply,) = [one for one in kernels["saxpy"]["instructions"] if one["sass"].startswith("FFMA ")]
    assert Path(multiply["file"]) == SOURCE
    assert "a * x[i] + y[i]" in lines[multiply["line"] - 1]
    assert kernels["saxpy"]["instructions"][-1]["sass"] == "EXIT"
    spills = [one for one in kernels["spills"]["instructions"] if one["is_spill"]]
    assert 4 * len(spills) == kernels["spills"]["spill_bytes"] + kernels["spills"]["spill_load_bytes"]
    assert "live[" in lines[spills[0]["line"] - 1]
    assert "spills(float" in lines[spills[0]["inlined_at"]["line"] - 1]


def test_the_text_shows_the_same(build, inspect):
    spills, text = by_function(inspect(build.cubin, "--sass", "--json"))["spills"], inspect(build.cubin, "--sass").out
    figures = [spills[name] for name in ("registers", "spill_bytes", "spill_load_bytes", "stack_bytes")]
    assert re.search(
        " +".join(map(str, ["sm_90", *figures, 0, spills["instruction_count"], 0, r"spills\(float"])), text
    )
    assert re.search(r"4,224 .* tiles::transpose<32>\(float const\*, float\*\)\n", text)
    assert "calls(float*)  (it calls functions that spill)" in text
    assert "// kernels.cu:5  if (i < n) y[i] = a * x[i] + y[i];" in text
    assert re.search(r"STL .*  // spill\n", text)
    assert "\n  $_Z5callsPf$_Z6helperPf:\n" in text


def test_kernels_are_chosen_by_name_and_architecture(build, inspect):
    result = inspect(build.library, "--arch", "8.0", "--kernel", r"^spills\(|^_Z6tensor", "--sass", "--json")
    assert [(one["symbol"], one["arch"]) for one in result.kernels] == [
        ("_Z6spillsPf", "sm_80"),
        ("_Z6tensorPKjPf", "sm_80"),
    ]
    assert "compile with -lineinfo" in result.err
    assert inspect(build.library, "--arch", "sm_86").error.endswith("sm_86; it has code for sm_80, sm_100")
    assert inspect(build.library, "--kernel", "conv").error.endswith("no compiled kernel that matches 'conv'")
    assert "not a regular expression" in inspect(build.library, "--kernel", "(").error
    assert "not an architecture" in inspect(build.library, "--arch", "hopper").error


def test_source_files_of_one_name_do_not_hide_each_other(build, inspect, monkeypatch):
    code = build.fatbin.read_bytes()
    objects = [build.embed("first.o", code), build.embed("other.o", code.replace(b"saxpy", b"other"))]
    subprocess.run(["ar", "rc", "same.a", *objects], cwd=build.folder, check=True)
    monkeypatch.setattr(reader, "MAX_DISASSEMBLED_CUBINS", 0)
    for path in (build.link("same.so", *objects), build.folder / "same.a"):
        kernels = inspect(path, "--json", "--kernel", "saxpy|other|calls").kernels
        assert [one["name"] for one in kernels] == ["calls(float*)", "other", "saxpy"]


def test_the_stack_of_unlinked_code_is_unknown(build, inspect, monkeypatch):
    monkeypatch.setattr(reader, "MAX_DISASSEMBLED_CUBINS", 0)
    result = inspect(build.nvcc("rdc.cubin", "-cubin", "-rdc=true", "-arch=sm_90", build.ptx), "--json")
    kernels = by_function(result)
    assert len(kernels) == 8
    assert kernels["spills"]["stack_bytes"] is None
    assert kernels["void tiles::transpose<32>"]["shared_memory_bytes"] == 32 * 33 * 4
    assert "has not been linked" in result.err


def test_spills_are_unknown_where_the_tool_does_not_show_them(build, inspect, monkeypatch):
    run = toolkit.run
    monkeypatch.setattr(toolkit, "run", lambda *words, **options: run(*words, **options).replace('"SpillRefill"', '""'))
    monkeypatch.setattr(toolkit, "version", lambda program: (13, 2, 51))
    kernels = by_function(result := inspect(build.cubin, "--sass", "--json"))
    assert [kernels[name]["spill_bytes"] for name in ("spills", "local_array", "saxpy")] == [None, None, 0]
    assert "older than 13.4.92" in result.err


@pytest.mark.parametrize(("version", "marks"), [(125, False), (126, True)])
def test_compilers_mark_spills_from_cuda_12_6(tmp_path, version, marks):
    header = b"\x7fELF\x02\x01\x01\x33\x07".ljust(16, b"\0") + struct.pack("<HHI", 2, 190, version)
    (path := tmp_path / "old.cubin").write_bytes(header.ljust(64, b"\0"))
    assert read_cubin(path, "sm_90").marks_spills is marks


def test_past_the_limits_it_lists_resources_or_names_the_filter(build, inspect, monkeypatch):
    monkeypatch.setattr(reader, "MAX_DISASSEMBLED_INSTRUCTIONS", 100)
    spills = by_function(result := inspect(build.cubin, "--json"))["spills"]
    assert (spills["registers"], spills["spill_bytes"], spills["instruction_mix"]) == (32, None, None)
    assert "choose fewer with --kernel" in result.err
    assert "choose fewer with --kernel" in inspect(build.cubin, "--sass").error
    monkeypatch.setattr(reader, "MAX_BYTES_WITHOUT_ARCH", 100)
    assert inspect(build.library).error.endswith("choose one with --arch, such as sm_80, sm_100")


def test_missing_tools_get_the_remedy(build, inspect, monkeypatch):
    copies = toolkit.find_all
    monkeypatch.setattr(toolkit, "find_all", lambda tool: copies(tool) if tool == "cuobjdump" else [])
    assert by_function(result := inspect(build.cubin, "--sass", "--json"))["spills"]["spill_bytes"] is None
    assert "nvdisasm was not found; run `" in result.err
    monkeypatch.setattr(toolkit, "find_all", lambda tool: [])
    assert "pip install 'nvidia-cuda-cuobjdump>=" in inspect(build.cubin).error


def test_a_file_that_is_cut_off_anywhere_says_so(build, inspect, tmp_path):
    for path in (build.cubin, build.library, build.fatbin):
        whole = path.read_bytes()
        for size in (10, 100, len(whole) // 2, len(whole) - 1):
            (tmp_path / "cut").write_bytes(whole[:size])
            assert "cut off" in inspect(tmp_path / "cut").error


@pytest.mark.parametrize(
    ("field", "value"),
    [(24, 2**40), (24, 2**63 - 2**20), (24, 2**64 - 1), (32, 2**40)],
    ids=["offset", "huge offset", "impossible offset", "size"],
)
def test_a_section_that_lies_outside_the_file_is_damage(build, inspect, tmp_path, field, value):
    damaged = bytearray(build.embed("whole.o", build.fatbin.read_bytes()).read_bytes())
    (table,), (count,) = struct.unpack_from("<Q", damaged, 40), struct.unpack_from("<H", damaged, 60)
    for section in range(count):
        struct.pack_into("<Q", damaged, table + 64 * section + field, value)
    (tmp_path / "damaged").write_bytes(damaged)
    assert "cut off or damaged" in inspect(tmp_path / "damaged").error


def test_a_foreign_file_is_named_for_what_it_is(build, inspect, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "k.gz").write_bytes(gzip.compress(build.cubin.read_bytes()))
    for path, cause in {
        tmp_path / "empty": "the file is empty",
        tmp_path / "k.gz": "unpack it first",
        tmp_path / "absent": "No such file",
        tmp_path: "not a regular file",
        SOURCE: "not a cubin",
        shutil.which("sh"): "it has no CUDA device code",
        build.ptx: "until it is compiled",
        build.nvcc("ptx.fatbin", "-fatbin", "-arch=compute_90", build.ptx): "it holds PTX alone",
    }.items():
        assert re.match(f"matcha: {re.escape(str(path))}: .*{cause}", inspect(path).error)


def test_names_stay_text(build, inspect, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("-x, $(y) @z").write_bytes(build.cubin.read_bytes().replace(b"saxpy", b"a\x1b[2J"))
    monkeypatch.setattr(reader, "MAX_DISASSEMBLED_CUBINS", 0)
    text = inspect("--kernel", "2J", "--", "-x, $(y) @z").out
    assert "\x1b" not in text
    assert "  a\\x1b[2J\n" in text


def test_only_cpp_symbols_are_demangled():
    assert list(map(demangle, ["_Z5scalePfi", "f", "_Z9x"])) == ["scale(float*, int)", "f", "_Z9x"]
