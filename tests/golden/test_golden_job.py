"""The spans, metrics and run file of fixed jobs on the simulated clock, through the public API alone."""

import contextlib
import dataclasses
import json

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from opentelemetry_instrumentation_matcha import Session, record
from opentelemetry_instrumentation_matcha.testing import simulate
from support.golden import grouped, line

MASKED = {"process", "pid", "hostname", "cmd", "matcha_version", "trace_id", "span_id", "parent_span_id"}
MASKED |= {"process.owner", "ts", "start_ns", "end_ns", "matcha.start_time"}


class Job:
    def __init__(self, folder):
        resource = Resource({"service.name": "train", "host.name": "node01"})
        self.output = folder / "run.jsonl"
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.meter_provider = MeterProvider([self.reader], resource=resource, shutdown_on_exit=False)
        self.span = self.provider.get_tracer("train").start_as_current_span

    @contextlib.contextmanager
    def running(self, gpu_count, **settings):
        providers = {"tracer_provider": self.provider, "meter_provider": self.meter_provider}
        with simulate(gpu_count, run_id="fixed", output=str(self.output), **providers, **settings) as self.simulation:
            yield
            self.work(2, 70)
            self.live_metrics = self.metrics()

    def work(self, seconds, watts):
        for index, gpu in enumerate(self.simulation.gpus):
            gpu.draw(watts * (1 - index / 10))
        self.simulation.advance(seconds)

    def spans(self):
        spans = self.exporter.get_finished_spans()
        names = {span.context.span_id: span.name for span in spans}
        began = min(span.start_time for span in spans)
        text = ""
        for span in sorted(spans, key=lambda span: (span.start_time, -span.end_time, span.name)):
            facts = {
                "parent": span.parent and names[span.parent.span_id],
                "links": [names.get(link.context.span_id) for link in span.links],
                "scope": span.instrumentation_scope.name,
                "kind": span.kind.name,
                "at_s": (span.start_time - began) / 1e9,
                "duration_s": (span.end_time - span.start_time) / 1e9,
            }
            text += f"{span.name} {line(facts)}\n  {line(span.attributes, sort_keys=True)}\n"
        return text

    def metrics(self):
        data = self.reader.get_metrics_data()
        rows = [
            (_heading(scope.scope, metric), f"{line(point.attributes, MASKED, sort_keys=True)} {line(_value(point))}")
            for resource in (data.resource_metrics if data else ())
            for scope in resource.scope_metrics
            for metric in scope.metrics
            for point in metric.data.data_points
        ]
        return grouped(sorted(rows))

    def check(self, golden, name):
        golden(f"job/{name}.spans.txt", self.spans())
        golden(f"job/{name}.metrics.txt", f"# While it runs\n{self.live_metrics}# After it\n{self.metrics()}")
        golden(f"job/{name}.records.txt", _records(self.output))


def _heading(scope, metric):
    kind = type(metric.data).__name__ + (" monotonic" if getattr(metric.data, "is_monotonic", False) else "")
    return f"{metric.name} [{metric.unit}] {kind}, from {scope.name}: {metric.description}"


def _value(point):
    if hasattr(point, "value"):
        return point.value
    buckets = {index: count for index, count in enumerate(point.bucket_counts) if count}
    figures = {name: getattr(point, name) for name in ("count", "sum", "min", "max", "explicit_bounds")}
    return figures | {"buckets": buckets}


def _records(path):
    return "".join(line(json.loads(text), MASKED) + "\n" for text in path.read_text().splitlines())


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_step_spans_with_children(job, golden):
    with job.running(2, labels={"team": "vision"}, price_per_kwh=0.25, co2_g_per_kwh=400, pue=1.2):
        with job.span("load_model", attributes={"model": "small"}):
            job.work(1, 80)
        for step in range(5):
            with job.span("step"):
                with job.span("data"):
                    job.work(0.1 + step / 100, 90)
                with job.span("compute"):
                    job.work(0.4, 340 + 5 * step)
                record(tokens=1024, loss=4 - step / 2)
            if step == 2:
                with job.span("checkpoint"):
                    job.work(1, 70)
    job.check(golden, "user-spans")


@pytest.mark.torch
def test_optimizer_loop_with_phases(job, golden):
    torch = pytest.importorskip("torch")

    class Batches(torch.utils.data.Dataset):
        def __len__(self):
            return 5

        def __getitem__(self, index):
            job.work(0.08 + index / 100, 90)
            return torch.ones(2)

    class Model(torch.nn.Linear):
        def forward(self, batch):
            job.work(0.12, 320)
            output = super().forward(batch)
            output.register_hook(lambda _: job.work(0.24, 380))
            return output

    model = Model(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with job.running(1, phases=True, clock="sync"):
        for step, batch in enumerate(torch.utils.data.DataLoader(Batches())):
            model(batch).sum().backward()
            job.work(0.04, 200)
            optimizer.step()
            record(tokens=512, loss=3 - step / 4)
    job.check(golden, "optimizer")


def test_session_with_steps(job, golden, tmp_path):
    with job.running(2):
        job.work(1, 80)
        session = Session(output=str(tmp_path / "session.jsonl"), labels={"trial": "a"}, price_per_kwh=0.25).start()
        estimates = []
        for step in range(4):
            session.step_begin()
            job.work(0.5, 300 + 20 * step)
            record(tokens=256, loss=2 - step / 4)
            estimates.append(session.step_end(step))
        with session.step(4):
            job.work(0.5, 250)
            session.update_metrics({"accuracy": 0.75})
        results = [*estimates, *(estimate.wait() for estimate in estimates), session.stop()]
    job.check(golden, "session")
    golden("job/session.own-records.txt", _records(tmp_path / "session.jsonl"))
    golden("job/session.results.txt", "".join(f"{type(r).__name__} {line(_public(r))}\n" for r in results))


def _public(result):
    fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result) if field.name[0] != "_"}
    return fields | {"per_gpu": [dataclasses.asdict(gpu) for gpu in result.per_gpu]}
