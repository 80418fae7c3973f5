"""A job that opens spans very fast on a bench, whose background tasks take simulated time over each."""

from opentelemetry.sdk.trace import SpanProcessor

from opentelemetry_instrumentation_matcha._meter import backlog
from opentelemetry_instrumentation_matcha._meter.meter import Meter

SCALE = 20
"""The job and the tasks are this many times slower than real ones, and the backlog's counts smaller, to save time."""


class Flood(SpanProcessor):
    """The job runs as a task, so that it goes on while another is busy, as a thread would."""

    def __init__(self, bench, monkeypatch, *, measuring_s):
        self.bench = bench
        self.ended = []  # each span's name and end
        self.delays_s = []
        self.is_stopped = False
        bench.provider.add_span_processor(self)
        measure, start = Meter._measure, backlog.Backlog.__init__

        def slow_measure(*arguments):
            bench.clock.sleep(SCALE * measuring_s)
            measure(*arguments)

        def scaled_start(self_):
            start(self_)
            self_.measuring.seconds *= SCALE
            self_.telling.seconds *= SCALE

        monkeypatch.setattr(Meter, "_measure", slow_measure)
        monkeypatch.setattr(backlog.Backlog, "__init__", scaled_start)
        for name in "_LARGE", "_LEAST_CAPACITY", "_PACE_SPANS", "_SPARED_PER_SECOND", "_SPARED_BURST":
            monkeypatch.setattr(backlog, name, getattr(backlog, name) / SCALE)

    def open_spans(self, name, per_second, *, inside=1.0, each=bool):
        """Each span takes the part `inside` of its period."""
        period_s, spans = SCALE / per_second, []

        def turn():
            if spans:
                each()
                spans.pop().end()
                self.ended.append((name, self.bench.clock.time_ns()))
                if inside < 1:
                    return (1 - inside) * period_s
            if self.is_stopped:
                return None
            spans.append(self.bench.tracer.start_span(name))
            return inside * period_s

        self.bench.clock.repeat("job", turn)

    def stop(self):
        self.is_stopped = True
        self.bench.work(0.2)

    def count(self, name):
        return sum(each == name for each, _ in self.ended)

    def on_end(self, span):
        self.delays_s.append((self.bench.clock.time_ns() - span.end_time) / 1e9)
