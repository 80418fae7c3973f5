"""`matcha kernels counters` on saved pages, and its join with a trace."""

import csv
import functools
import gzip
import io
import json
import re

import pandas
import pytest

from opentelemetry_instrumentation_matcha._kernels.names import NameIndex
from support.kernel_commands import run_kernels
from support.ncu import SCALE, as_csv, correlated_rows, details_rows, raw_rows, source_rows
from support.traces import REAL

A40 = REAL / "ncu"
RAW = as_csv(raw_rows())


@pytest.fixture
def counters(capsys):
    return functools.partial(run_kernels, capsys, "counters")


@pytest.fixture
def read(counters, tmp_path):
    def read(*pages, flags=("--json",)):
        paths = [tmp_path / f"{number}.csv" for number in range(len(pages))]
        for path, page in zip(paths, pages, strict=True):
            page = as_csv(page) if isinstance(page, list) else page
            path.write_bytes(page.encode() if isinstance(page, str) else page)
        return counters(*paths, *flags)

    return read


@pytest.mark.skipif(not A40.is_dir(), reason="the real captures are not here")
@pytest.mark.parametrize("pages", [["raw"], ["details"], ["raw", "details"]])
def test_a_real_a40(counters, pages):
    kernels = counters(*(A40 / f"a40.{page}.csv" for page in pages), "--json").kernels
    names = ("duration_us", "registers", "achieved_occupancy_pct", "sm_throughput_pct", "l2_hit_pct", "count")
    assert {one["name"].partition("(")[0]: [one[name] for name in names] for one in kernels} == {
        "julia__5_6739": [459.456, 16, 69.95, 17.56, 99.94, 1],
        "julia_bb_4477": [8974.464, 80, 49.98, 66.27, 16.58, 1],
    }
    assert kernels[0]["tensor_active_pct"] == (53.8 if "raw" in pages else None)
    assert bool(kernels[0]["advice"]) == ("details" in pages)
    if "raw" in pages:
        assert next(iter(kernels[1]["stall_cycles"].items())) == ("drain", 24.32)


@pytest.mark.parametrize("page", [raw_rows, details_rows])
def test_launches_are_summed_up_by_name_with_the_longest_first(read, page):
    gemm, scale = read(page()).kernels
    names = ("name", "count", "duration_us", "registers", "memory_throughput_pct", "dram_bytes_per_s", "l2_hit_pct")
    assert [gemm[name] for name in names] == ["gemm", 1, 1250, 168, 41.25, 1200.25e9, 75]
    assert [scale[name] for name in names] == ["scale(float*, int)", 2, 2, 16, 80, 600.5e9, None]
    assert scale["sm_throughput_pct"] == (10 * 1 + 30 * 3) / 4
    assert list(scale["stall_cycles"].items()) == [("long_scoreboard", (20 * 1 + 40 * 3) / 4), ("wait", 2)]
    launches = [(one["id"], one["grid"], one["sm_throughput_pct"]) for one in scale["launches"]]
    assert launches == [(0, [1, 1, 1], 10), (2, [3, 1, 1], 30)]
    assert (gemm["tensor_active_pct"], scale["tensor_active_pct"], scale["l1_hit_pct"]) == (71.5, 0, None)
    assert (gemm["branch_efficiency_pct"], scale["branch_efficiency_pct"]) == (0, None)


def test_instructions_add_up_over_launches_wherever_their_code_was_loaded(read):
    (scale,) = read(source_rows() + source_rows(address=0x9900)).kernels
    load, multiply, branch = scale["instructions"]
    assert (load["offset"], load["sass"], load["excess_sectors"]) == (0, "LDG.E R2, [R2.64]", 6000)
    assert (multiply["samples"], multiply["stall_samples"]) == (170, {"long_scoreboard": 160, "wait": 10})
    assert (branch["offset"], branch["active_threads"], branch["divergent_branches"]) == (32, 8, 500)
    assert (branch["excess_wavefronts"], scale["duration_us"], scale["count"]) == (None, None, None)


def test_different_code_under_one_name_is_not_added_up(read):
    other = source_rows()
    other[3][1:3] = ["FADD R2, R2, R4", "900"]
    (scale,) = read(source_rows() + other + source_rows()).kernels
    assert [(one["sass"].split()[0], one["samples"]) for one in scale["instructions"][:2]] == [
        ("LDG.E", 10),
        ("FADD", 900),
    ]


@pytest.mark.parametrize("pages", [[correlated_rows() * 2], [source_rows() * 2, correlated_rows() * 2]])
def test_source_lines_are_kept_and_inlined_code_counts_once(read, pages):
    (scale,) = read(*pages).kernels
    found = [(one["file"], one["line"], one["samples"]) for one in scale["instructions"]]
    assert found == [("/src/scale.cu", 7, 20), ("/src/math.cuh", 3, 170), ("/src/scale.cu", 8, 10)]


def test_the_pages_of_one_pass_come_together(read):
    text = read(raw_rows(), details_rows(), correlated_rows(), flags=["--kernel", "^sc"]).out
    assert "gemm" not in text
    for line in (
        r"means of +2 launches",
        r"throughput +SM 25.00%, memory 80.00%, 600.5 GB/s",
        r"stalls +long scoreboard 35.0, wait 2.0 cycles per instruction",
        r"hottest +85.0%  0010  FMUL R2, R2, R4 +long scoreboard, math.cuh:3",
        r" 5.0%  0020  @P0 BRA 0x40 +wait, 250 divergent branches, 8 threads, scale.cu:8",
        r'ncu advises +Launch 2 is "small", so grow it.',
    ):
        assert re.search(f"{line}\n", text), line
    assert "cache hits" not in text


def test_two_passes_are_not_averaged(read):
    assert "is of another pass" in read(RAW, RAW.replace("4242", "77")).error
    assert "is of another pass" in read(RAW, RAW.replace("1,250,000", "900,000")).error
    assert "is of another pass" in read(RAW, source_rows("conv")).error


def in_german(rows):
    swap = str.maketrans(",.", ".,")
    return [[cell.translate(swap) if re.fullmatch(r"[\d.,]+", cell) else cell for cell in row] for row in rows]


@pytest.mark.parametrize(
    "save",
    [
        lambda rows: as_csv(rows, lineterminator="\r\n").encode("utf-8-sig"),
        lambda rows: as_csv(rows, delimiter="\t").encode("utf-16"),
        lambda rows: gzip.compress(as_csv(rows).encode()),
        lambda rows: as_csv(in_german(rows), delimiter=";", quoting=csv.QUOTE_MINIMAL),
        lambda rows: f'ID, "loss\n==PROF== Connected\n{as_csv(rows)}\n==PROF== Disconnected\nsaid "done\n1 epoch\n',
    ],
    ids=["windows", "utf-16", "gzip", "spreadsheet", "among the job's output"],
)
@pytest.mark.parametrize("page", [raw_rows, details_rows, correlated_rows])
def test_however_it_was_saved(read, page, save):
    assert read(save(page())).kernels == read(page()).kernels


def test_a_raw_page_that_pandas_has_saved_again(read):
    saved = pandas.read_csv(io.StringIO(RAW)).to_csv(index=False)
    assert "\n0.0,4242.0," in saved
    assert read(saved, details_rows()).kernels == read(RAW, details_rows()).kernels


def test_a_table_inside_a_section_is_passed_over(read):
    rows = details_rows()
    assert read([*rows[:3], ["GPU ID", "GPU Name"], ["0", "A100"], *rows[3:]]).kernels == read(rows).kernels


@pytest.mark.parametrize(("unit", "duration_us"), [("nsecond", 1250), ("us", 1.25e6), ("msecond", 1.25e9)])
def test_rescaled_units(read, unit, duration_us):
    assert read(RAW.replace('"ns"', f'"{unit}"')).kernels[0]["duration_us"] == duration_us


@pytest.mark.parametrize("cell", ["1234567", "1,234,567", "1.234.567", "1 234 567", "12,34,567", "1234567.00"])
def test_counts_in_any_locale(read, cell):
    rows = source_rows()
    rows[2][rows[1].index("Instructions Executed")] = cell
    assert read(rows).kernels[0]["instructions"][0]["executed"] == 1234567


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(RAW + "\n" * 500_001, "over 500,000 lines hold no new", id="blank lines"),
        pytest.param("==PROF== a message\n,,\n" * 250_001, "over 500,000 lines hold no new", id="messages and commas"),
        pytest.param("the same line, again and again\n" * 500_002, "over 500,000 lines hold no new", id="repeats"),
        (RAW[:-3], "line 5: the CSV is cut off"),
        (RAW[: RAW.rindex(",")], "line 5: the row is cut off"),
        (as_csv(details_rows())[:420], "cut off"),
        (as_csv(source_rows())[:-5], "line 5: the row is cut off"),
        (gzip.compress(RAW.encode())[:-8], "the gzip data is cut off"),
        (raw_rows()[:2], "a header and no kernel"),
        (raw_rows()[:1] + raw_rows()[2:], "line 2: the row of units"),
        (RAW.replace("88.50", "8.8.5"), "line 4: '8.8.5' is not a number"),
        (RAW.replace('"ns"', '"cycle"'), "line 3: gpu__time_duration.sum has the unknown unit 'cycle'"),
        ([["File Name", "a.cu"], ["Line No", "Source"], ["1", "//"]], "export it with --print-source sass"),
        ("==ERROR== ERR_NVGPUCTRPERM - The user does not have permission\n", "NVreg_RestrictProfilingToAdminUsers=0"),
        ("", "the file is empty"),
        ("ID,name\n1,alpha\n", "not a report of Nsight Compute"),
        (bytes(range(256)), "not a report of Nsight Compute"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_file_gets_its_cause(read, content, cause):
    assert re.match(rf"matcha: .*0\.csv.*{re.escape(cause)}", read(content).error)


def test_misuse(counters, read):
    assert "put -- before it" in counters("python", "train.py").error
    assert "either saved files" in counters().error
    assert "either saved files" in counters("a.csv", "--", "true").error
    assert "--skip needs a command" in read(RAW, flags=["--skip", "0"]).error
    assert "no kernel's name matches 'conv'" in read(RAW, flags=["--kernel", "conv"]).error


def test_a_page_of_other_metrics_is_no_result(read):
    assert (
        "none of the metrics"
        in read([["ID", "Kernel Name", "lts__t_sectors.sum"], ["", "", "sector"], ["0", "k", "9"]]).error
    )


def test_names_stay_text(read):
    text = read(raw_rows(["a\x1b[2J"]), flags=()).out
    assert text.startswith("a\\x1b[2J\n")


def test_a_trace_gives_each_kernel_its_share_and_names_the_rest(read, tmp_path):
    durations = [("scale(float*, int)", 10), ("scale(float*, int)", 15), ("conv", 75)]
    events = [
        {"ph": "X", "cat": "kernel", "name": name, "pid": 0, "tid": 7, "ts": 100 * number, "dur": duration, "args": {}}
        for number, (name, duration) in enumerate(durations)
    ]
    (trace := tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    result = read(RAW.replace(SCALE, "scale(float *, int)"), flags=["--json", "--trace", trace])
    assert [one["trace"] for one in result.kernels] == [
        None,
        {"name": "scale(float*, int)", "count": 2, "total_us": 25, "share_pct": 25},
    ]
    assert json.loads(result.out)["unprofiled"] == [{"name": "conv", "count": 1, "total_us": 75, "share_pct": 75}]
    assert re.search(r"in the trace +25.0% of kernel time(.|\n)*75.0%  conv\n", read(RAW, flags=["--trace", trace]).out)
    assert "none of these kernels is in" in read(raw_rows(["other"]), flags=["--trace", trace]).err


FILL = "void at::native::fill<4u, at::native::Functor<{0}>, true>(int, at::native::Functor<{0}>)"
EACH = "void (anonymous namespace)::each<run<float>(Iter const&)::{{lambda(int)#{0}}}>(int, float const*)"
TRACED = [FILL.format("float"), FILL.format("int"), EACH.format(1), EACH.format(2), "add(int*)", "add(float*)"]
TRACED += ["void ops::only<8>(int)"]


@pytest.mark.parametrize(
    ("name", "position"),
    [
        ("void at::native::fill<(unsigned int)4, at::native::Functor<int>, (bool)1>(int, T2)", 1),
        ("void at::fill<4, at::Functor<float>, 1>(int, T2)", 0),
        ("void fill<4, Functor<float>, 1>(int, T2)", 0),
        ("void <unnamed>::each<void run<float>(const Iter &)::[lambda(int) (instance 2)]>(int, const T1 *)", 3),
        ("add(float *)", 5),
        ("_Z3addPi", 4),
        ("only", 6),
        ("fill", None),
        ("add", None),
        ("void only<16>(int)", None),
        ("void fill<4, Functor<double>, 1>(int, T2)", None),
    ],
)
def test_ncus_spelling_finds_the_traces_kernel_or_none(name, position):
    assert NameIndex(TRACED).find(name) == (None if position is None else TRACED[position])
