"""Wires the parts together for one process, and again in each child that it forks."""

from __future__ import annotations

import dataclasses
import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opentelemetry import metrics, trace

from .. import _semconv as names
from .._devices import Backend, choose_backends
from .._job.launchers import attempt, launcher_within, spans_hosts
from .._job.lineage import Lineage, Role
from .._job.notices import send_notice
from .._log import Contained, forget_warnings
from .._meter.boundaries import Boundaries, SyncedBoundaries
from .._meter.clock import Clock, SystemClock
from .._meter.gpu_clock import GpuClockBoundaries
from .._meter.meter import Meter
from .._meter.progress import Progress
from .._meter.reports import RunTotals
from .._meter.roster import Roster
from .._outputs.gate import Gate
from .._outputs.instruments import Instruments
from .._outputs.recorder import Recorder
from .._outputs.records import Process
from .._outputs.run_file import RunFile
from .._outputs.summary import summary_line
from .._records.destination import Destination, on_this_host
from .._steps.frameworks import FrameworkWatch
from .._steps.loop import Loops
from .._steps.phases import PhaseLog, PhaseWatch
from .._steps.pytorch import OptimizerWatch
from .._steps.updates import UpdateLog
from .._steps.windows import StepWindows
from .._version import __version__
from .last_exports import last_exports
from .providers import Providers
from .settings import REPLAYED_VARIABLE, Settings, read_settings

if TYPE_CHECKING:
    from .kernel_capture import KernelCapture

_USUAL_INTERVAL_MS = 100


class Runtime:
    """The hooks that it installs outlive a fork. The meter behind them does not, and is built anew.

    Args:
        command: The job's command line.
        stream: Where records go if no setting names a run file.
    """

    def __init__(
        self,
        settings: Settings,
        lineage: Lineage,
        command: Sequence[str],
        clock: Clock | None = None,
        backends: Sequence[Backend] | None = None,
        stream: Destination | None = None,
    ) -> None:
        if is_replayed := bool(os.environ.get(REPLAYED_VARIABLE)):
            settings = Settings(auto_steps=False)
        self.settings = settings
        self._command = command
        self._stream = stream
        self.lineage = _configured(lineage, settings, command)
        indices = [gpu for gpu in settings.gpus or () if isinstance(gpu, int)]
        self._backends = lambda: [] if is_replayed else backends or choose_backends(settings.backend, indices)
        self._clock = clock or SystemClock()
        self._tracer: trace.Tracer | None = None
        self._instruments: Instruments | None = None
        self.recorder, self._run_file, self.loops = self._build()
        self._gate = Gate(settings, self.recorder)
        self._optimizers = OptimizerWatch(self.loops.updates)
        self._phases = PhaseWatch()
        self._frameworks = FrameworkWatch(lambda: self.loops)
        self._providers = Providers(self, self._gate)
        self._stopped = False

    @classmethod
    def inside_job(
        cls,
        keywords: Mapping[str, Any],
        clock: Clock | None,
        backends: Sequence[Backend] | None,
        *,
        for_host: bool = False,
    ) -> Runtime:
        """With `for_host`, a rank measures for all the ranks on its host."""
        forget_warnings()
        settings = read_settings(keywords, os.environ, quiet=True)
        lineage = Lineage.find(settings.run_id, os.environ, sys.orig_argv)
        if lineage.role is not Role.DESCENDANT:  # or every worker would repeat each complaint
            read_settings(keywords, os.environ)
        if for_host and lineage.role is Role.SIBLING:
            lineage = dataclasses.replace(lineage, role=Role.OWNER, is_launcher=True)
        return cls(settings, lineage, sys.orig_argv, clock, backends)

    def start(self, tracer_provider: trace.TracerProvider | None, meter_provider: metrics.MeterProvider | None) -> None:
        self.lineage.bequeath(os.environ, None)
        last_exports.serve(self.lineage)
        self._providers.attach(tracer_provider, meter_provider)
        if hasattr(os, "register_at_fork"):  # such a hook cannot be removed, so it must not keep us alive
            after_fork = weakref.WeakMethod(self._after_fork)
            os.register_at_fork(after_in_child=lambda: (after_fork() or (lambda: None))())
        if self.lineage.starts_at_once:
            self.recorder.meter.start()

    def watch_for_steps(self) -> None:
        if self.settings.auto_steps or self.settings.phases:
            self._optimizers.install()
        if self.settings.auto_steps:
            self._frameworks.install()
        if self.settings.phases:
            self._follow_phases()
            self._phases.install()

    def stop_watching(self) -> None:
        self._optimizers.remove()
        self._frameworks.remove()
        self._phases.remove()

    def stop(self) -> None:
        self._stopped = True
        self.finish()
        self.stop_watching()
        self._providers.detach()

    def use_tracer_provider(self, provider: trace.TracerProvider) -> None:
        self._tracer = provider.get_tracer(names.SCOPE, __version__)
        self.recorder.use_tracer(self._tracer)
        self.lineage.bequeath(os.environ, self.recorder.traceparent)

    def use_meter_provider(self, provider: metrics.MeterProvider) -> None:
        self._instruments = Instruments.of(provider)
        self._instruments.serve(self.recorder)

    def flush(self, timeout_s: float) -> bool:
        return self.recorder.meter.flush(timeout_s)

    def finish(self, exit_code: int | None = None) -> RunTotals | None:
        """End the run: deliver what is held, and report the totals. Only the first call does anything."""
        if not self._finishing.acquire(blocking=False):
            return None
        totals = None
        with Contained("ending the run"):
            self.lineage.retract(os.environ)
            if self._kernels:
                self._kernels.stop()
            totals = self.recorder.meter.finish()
            if self._kernels:
                self._kernels.close()
            run = self.recorder.record_run(totals) if totals else None
            if self._run_file:
                self._run_file.close(run, exit_code)
                last_exports.run_file = self._run_file.saved_to
            for notify in self.on_finish.copy():
                notify()
            if totals and self.settings.summary and self.recorder.has_run(totals) and (line := summary_line(totals)):
                sys.stderr.write(line + "\n")
        return totals

    def _build(self) -> tuple[Recorder, RunFile | None, Loops]:
        self.on_finish: list[Callable[[], object]] = []
        self._finishing = threading.Lock()
        self._owes_step_notice = self.lineage.role is Role.DESCENDANT
        progress = Progress()
        roster = Roster(
            self.lineage,
            self._backends,
            self._clock,
            gpus=self.settings.gpus,
            read_interval_s=self.settings.read_interval_s,
            has_stepped=lambda: progress.has_stepped,
        )
        meter = Meter(roster, self._clock, self._boundaries(roster), self.settings.tariff, self._has_room)
        recorder = Recorder(self.settings, self.lineage, meter, progress)
        log = UpdateLog(meter, progress)
        if not self.settings.auto_steps:  # the optimizer may still be watched for its phase
            log.mute()
        steps = StepWindows(log, meter, progress, self.settings.step_spans_per_second, recorder.record_steps)
        loops = Loops(recorder, log, self.settings.step_spans_per_second)
        meter.feeders += [steps.feed, loops.feed, recorder.feed, self._give_step_notice]
        run_file = None
        if output := self.lineage.output or self._stream:
            run_file = RunFile(
                output,
                self.lineage.run_id,
                meter,
                meter.run,
                self.describe,
                is_descendant=self.lineage.role is Role.DESCENDANT,
            )
            recorder.observers.append(run_file)
            meter.on_start.append(run_file.start)
        self._kernels: KernelCapture | None = None
        if self.settings.kernels:
            with Contained("setting up KERNELS"):
                from . import kernel_capture as capture

                out = capture.Output(recorder, self.lineage, run_file, lambda: self._tracer, self._has_room)
                self._kernels = capture.KernelCapture(self.settings, out)
        return recorder, run_file, loops

    def _boundaries(self, roster: Roster) -> Boundaries:
        if self.settings.clock == "host":
            return Boundaries(self._clock)
        if self.settings.clock == "sync":
            return SyncedBoundaries(self._clock)
        return GpuClockBoundaries(self._clock, roster.torch)

    def _follow_phases(self) -> None:
        recorder = self.recorder
        self._phases.tell(PhaseLog(recorder.meter, recorder.progress, recorder.automatic_phases.add))
        self.loops.updates.listener = self._phases.note_optimizer

    def describe(self) -> Process:
        interval_s, resource = (
            self.settings.read_interval_s,
            getattr(self._providers.tracer_provider, "resource", None),
        )
        return Process(
            self._command,
            self.lineage.labels,
            self.recorder.meter.roster.backend,
            interval_ms=round(interval_s * 1e3) if interval_s < math.inf else _USUAL_INTERVAL_MS,
            rank=self.recorder.meter.roster.rank,
            attempt=attempt(os.environ),
            start_ns=self.recorder.began_ns,
            run_ids=self.recorder.run_ids,
            resource=getattr(resource, "attributes", {}),
        )

    def _has_room(self) -> bool:
        return self._providers.have_room()

    def _give_step_notice(self, now: float, flushing: bool) -> None:
        if self._owes_step_notice and self.recorder.progress.has_stepped:
            self._owes_step_notice = False
            send_notice(self.lineage, "steps")

    def _after_fork(self) -> None:
        with Contained("setting up after a fork"):
            parent = self.recorder
            if self._instruments:
                self._instruments.forget_parent()
            if self._stopped:
                return
            ended = parent.meter.closed
            parent.meter.abandon()
            self.lineage = self.lineage.forked(parent.traceparent)
            last_exports.serve(self.lineage)
            self.recorder, self._run_file, self.loops = self._build()
            self.recorder.meter.closed = ended
            self.recorder.meter.on_start.append(self._export_when_child_exits)
            self._gate.recorder = self.recorder
            if self._optimizers.log:
                self._optimizers.log = self.loops.updates
                if self.settings.phases:
                    self._follow_phases()
            if self._tracer:
                self.recorder.use_tracer(self._tracer)
            if self._instruments:
                self._instruments.serve(self.recorder)

    def _export_when_child_exits(self) -> None:
        """multiprocessing ends its forked children without running atexit handlers, the providers' among them."""
        if util := sys.modules.get("multiprocessing.util"):
            util.Finalize(None, self._finish_child, exitpriority=-100)

    def _finish_child(self) -> None:
        if self._stopped:
            return
        last_exports.begin()
        self.finish()
        last_exports.send("force_flush")  # a shutdown would close connections that are also the parent's


def _configured(lineage: Lineage, settings: Settings, command: Sequence[str]) -> Lineage:
    """A descendant adds its labels to its owner's, and writes to its owner's run file if there is one."""
    output = lineage.output
    if output is None and settings.output:
        output = on_this_host(settings.output, shared_by_hosts=spans_hosts(os.environ, launcher_within(command)))
    return dataclasses.replace(lineage, labels={**lineage.labels, **settings.labels}, output=output)
