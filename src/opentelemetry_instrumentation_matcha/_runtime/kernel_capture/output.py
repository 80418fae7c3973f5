"""Turns a finished window into records, spans and a saved trace, away from the training thread."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec

from ..._kernels.errors import KernelFileError
from ..._kernels.traces import read_trace
from ..._log import warn_once
from ..._outputs.records import Fields, known
from ..._records.model import KernelsRecord
from ..._semconv import KERNEL_SPAN, kernel_attributes
from ..run import Run
from .aggregates import TraceClock, aggregates
from .archive import Archive
from .recording import Profiled, Recording

MOST_TRACE_BYTES = 250_000_000


class Output:
    """Where a window's kernels go."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._archive = Archive(run.process.output, run.process.run_id)
        self._scratch: str | None = None

    def report(self, recording: Recording) -> None:
        steps = list(recording.whole_steps())
        records = list(zip(steps, self._read(recording, steps), strict=True)) if steps else []
        if cut := recording.cut_step():
            records.append((cut, {"kernels": [], "cut_by": recording.cut_by}))
        for step, fields in records:
            self._add_spans(step, fields["kernels"])
            self._write(step, {"trigger": recording.wanted.trigger} | fields)

    def abandon(self) -> None:
        """The process is ending in the middle of `report`, whose thread will get no chance to clean up."""
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _read(self, recording: Recording, steps: Sequence[Profiled]) -> list[Fields]:
        try:
            # On the local disk, since torch holds the GIL while it writes.
            with tempfile.TemporaryDirectory(prefix="matcha-", ignore_cleanup_errors=True) as folder:
                self._scratch = folder
                return self._read_from(Path(folder, "trace.json"), recording, steps)
        except (KernelFileError, OSError) as error:
            warn_once("kernel trace", f"the kernels of step {steps[-1].number} cannot be read: {error}")
            return [{"kernels": [], "cut_by": "error"} for _ in steps]

    def _read_from(self, raw: Path, recording: Recording, steps: Sequence[Profiled]) -> list[Fields]:
        export, recording.export = recording.export, None
        if not export:
            raise KernelFileError("the profiler did not stop as it should")
        export(str(raw))
        del export  # and with it, torch's copy of the events
        if raw.stat().st_size > MOST_TRACE_BYTES:
            raise KernelFileError(f"the trace is over {MOST_TRACE_BYTES // 10**6} MB; profile fewer steps")
        found = read_trace(raw)
        try:
            clock = TraceClock(found, recording.ends)
        except KeyError:
            raise KernelFileError("another profiler has emptied the trace") from None
        path = self._archive.save(raw, clock, recording, steps)
        if not found.activities:
            warn_once(
                "no kernels",
                f"the kernel capture that ended at step {steps[-1].number} is empty: "
                "PyTorch ran nothing on a GPU, or another tool holds CUPTI",
            )
        common = {"trace": path, "incomplete": recording.lacks_kernels or None}
        return [common | fields for fields in aggregates(found, clock, steps)]

    def _write(self, step: Profiled, fields: Fields) -> None:
        ids, meter = step.period.ids, self._run.meter
        record = {
            "rank": meter.devices.rank,
            "step": step.number,
            "step_gap": step.held,
            "trace_id": ids and f"{ids.trace_id:032x}",
            "span_id": ids and f"{ids.span_id:016x}",
            "duration_s": round(step.seconds, 6),
            "energy_j": step.energy_j and round(step.energy_j, 9),
            "energy_source": step.period.measurement.source,
        }
        if self._run.file:
            self._run.file.add_record(
                msgspec.convert(known(record | fields), KernelsRecord), meter.wall.unix_ns(step.end)
            )

    def _add_spans(self, step: Profiled, kernels: Sequence[Fields]) -> None:
        """A kernel's row is given its span's id."""
        ids, source = step.period.ids, step.period.measurement.source
        if not (ids and ids.is_sampled):
            return
        for kernel in kernels:
            joules = kernel.get("apportioned_energy_j")
            attributes = kernel_attributes(kernel["name"], kernel["count"], kernel["total_us"], joules, source)
            if made := self._run.spans.add_child(ids, KERNEL_SPAN, attributes, kernel["start_ns"], kernel["end_ns"]):
                kernel["span_id"] = f"{made:016x}"
