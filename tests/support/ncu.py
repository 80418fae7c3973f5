"""Pages of CSV as Nsight Compute writes them, with invented figures, and a stand-in for ncu that needs no GPU."""

import csv
import io
import shlex

OF_PEAK = ".avg.pct_of_peak_sustained_elapsed"
STALL = "smsp__average_warps_issue_stalled_{}_per_issue_active.ratio"
IDENTITY = ["ID", "Process ID", "Kernel Name", "Block Size", "Grid Size"]
RULE = ["Rule Name", "Rule Type", "Rule Description", "Estimated Speedup Type", "Estimated Speedup"]
SCALE = "_Z5scalePfi"
KERNELS = [SCALE, "gemm", SCALE]

# The metric, its label, its unit, and its value in each launch
METRICS = [
    ("gpu__time_duration.sum", "Duration", "ns", "1,000", "1,250,000", "3,000"),
    ("launch__registers_per_thread", "Registers Per Thread", "register/thread", "16", "168", "16"),
    (f"sm__throughput{OF_PEAK}", "Compute (SM) Throughput", "%", "10.00", "88.50", "30.00"),
    (f"gpu__compute_memory_throughput{OF_PEAK}", "Memory Throughput", "%", "80.00", "41.25", "80.00"),
    ("dram__bytes.sum.per_second", "Memory Throughput", "Gbyte/s", "600.50", "1,200.25", "600.50"),
    ("lts__t_sector_hit_rate.pct", "L2 Hit Rate", "%", "n/a", "75.00", ""),
    (f"sm__pipe_tensor_cycles_active{OF_PEAK}", "SM: Pipe Tensor Cycles Active", "%", "0", "71.50", "0"),
    ("smsp__sass_average_branch_targets_threads_uniform.pct", "Branch Efficiency", "%", "0", "0", "0"),
    ("smsp__sass_branch_targets_threads_divergent.avg", "Avg. Divergent Branches", "", "0", "4.50", "0"),
    (STALL.format("wait"), "Stall Wait", "inst", "2.00", "1.50", "2.00"),
    (STALL.format("long_scoreboard"), "Stall Long Scoreboard", "inst", "20.00", "0.25", "40.00"),
    (STALL.format("selected"), "Selected", "inst", "1.00", "1.00", "1.00"),
]
COUNTS = ["# Samples", "Instructions Executed", "Thread Instructions Executed", "Divergent Branches"]
COUNTS += ["L2 Theoretical Sectors Global Excessive", "stall_long_sb", "stall_wait", "stall_wait (Not Issued)"]
INSTRUCTIONS = [
    ["  LDG.E R2, [R2.64]", "10", "1,000", "32,000", "0", "3,000", "0", "10", "7"],
    ["  FMUL R2, R2, R4", "85", "1,000", "32,000", "0", "0", "80", "5", "2"],
    ["@P0 BRA 0x40", "5", "1,000", "8,000", "250", "0", "0", "5", "1"],
]


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"quoting": csv.QUOTE_ALL, "lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def _identity(number, kernel):
    return [str(number), "4242", kernel, "(128, 1, 1)", f"({number + 1}, 1, 1)"]


def raw_rows(kernels=KERNELS):
    names, _, units, *values = zip(*METRICS, strict=True)
    launches = [[*_identity(number, kernel), *values[number]] for number, kernel in enumerate(kernels)]
    return [[*IDENTITY, *names], [*[""] * len(IDENTITY), *units], *launches]


def details_rows():
    rows = [[*IDENTITY, "Section Name", "Metric Name", "Metric Unit", "Metric Value", *RULE]]
    for number, kernel in enumerate(KERNELS):
        start = [*_identity(number, kernel), "Section"]
        rows += [[*start, label, unit, values[number], ""] for _, label, unit, *values in METRICS]
        rows.append([*start, "", "", "", "Small", "OPT", f'Launch {number} is "small", so grow it.', "global", "12.5"])
    return rows


def source_rows(kernel=SCALE, address=0x7F00):
    instructions = [[hex(address + 16 * number), *cells] for number, cells in enumerate(INSTRUCTIONS)]
    return [["Kernel Name", kernel, ""], ["Address", "Source", *COUNTS], *instructions]


def correlated_rows():
    """The middle instruction is inlined from a header, and is listed in both files."""
    first, middle, last = (["", "", *row] for row in source_rows()[2:])
    titles = [["Function Name", SCALE], ["Line No", "Source", "Address", "Source", *COUNTS]]
    total = ["-", "-", *["9999"] * len(COUNTS)]
    return [
        *[["File Path", "/src/math.cuh"], *titles, ["3", "return a * b;", *total], middle],
        *[["File Path", "/src/scale.cu"], *titles, ["7", "x[i] = times(x[i], 2);", *total], first, middle],
        *[["", "", "...", "...", *["-"] * len(COUNTS)], ["8", "}", *total], last],
    ]


# A shell script starts many times sooner than Python would, and a pass runs ncu five times.
_STAND_IN = r"""
printf '%s\0' "$@" >> "$0.calls"; echo >> "$0.calls"
while [ "${1#--}" != "$1" ]; do
    case " $unknown " in *" $1 "*)
        echo "==ERROR== unrecognised option '$1'. Use --help for further details."; exit 1
    esac
    case $1 in
        --csv) shift; continue;;
        --page | --print-source) page=$2;;
        --export) report=$(printf "$2");;  # which turns %% into %, as ncu does
    esac
    shift 2
done
[ "$page" ] && exec cat "$0.$page"
trap : INT
"$@" || error=${error:-"The application returned an error code ($?)."}
[ "$saves" ] && printf 'NVR\0 report' > "$report.ncu-rep"
[ -z "$error" ] || { echo "==ERROR== $error"; exit 1; }
"""


class StandIn:
    """It runs the command, and then has the pages above. `unknown` are options that it is too old for."""

    def __init__(self, folder, *, error=None, saves=True, unknown=()):
        self.path = folder / "ncu"
        pages = {"raw": raw_rows(), "details": details_rows(), "sass": source_rows(), "cuda,sass": correlated_rows()}
        for name, rows in pages.items():
            self.path.with_suffix(f".{name}").write_text(as_csv(rows))
        plan = {"error": error or "", "saves": "yes" if saves else "", "unknown": " ".join(unknown), "page": ""}
        variables = "".join(f"{name}={shlex.quote(value)}\n" for name, value in plan.items())
        self.path.write_text(f"#!/bin/sh\n{variables}{_STAND_IN}")
        self.path.chmod(0o755)

    def calls(self):
        record = self.path.with_suffix(".calls")
        return [line.split("\0")[:-1] for line in record.read_text().splitlines()] if record.exists() else []
