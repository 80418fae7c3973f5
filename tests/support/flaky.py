"""A receiver that answers as a test tells it to, and keeps only what it acknowledged."""

from http.server import BaseHTTPRequestHandler
from typing import NamedTuple

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from .otlp import Receiver


class Reply(NamedTuple):
    status: int = 200
    content_type: str = "application/x-protobuf"
    body: bytes = b""
    location: str = ""
    keeps: bool = False
    retry_after: str = ""


ACCEPT = Reply(keeps=True)


class FlakyReceiver(Receiver):
    def __init__(self):
        super().__init__()
        self.RequestHandlerClass = _Handler
        self.answer = lambda signal, number: ACCEPT
        self.body = b""  # of the request that is being answered
        self.sizes = {"traces": [], "metrics": []}
        self.resource_spans = []
        self.resource_metrics = []

    def fail(self, reply, signals=("traces", "metrics"), after=0):
        first = {signal: len(sizes) + after for signal, sizes in self.sizes.items()}
        self.answer = lambda signal, number: reply if signal in signals and number >= first[signal] else ACCEPT

    def recover(self):
        self.fail(ACCEPT)

    def take_traces(self, body):
        super().take_traces(body)
        self.resource_spans += ExportTraceServiceRequest.FromString(body).resource_spans

    def take_metrics(self, body):
        super().take_metrics(body)
        self.resource_metrics += ExportMetricsServiceRequest.FromString(body).resource_metrics


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, signal = self.server, self.path.rpartition("/")[2]
        body = self.rfile.read(int(self.headers["Content-Length"]))
        server.body = body
        reply = server.answer(signal, len(server.sizes[signal]))
        server.sizes[signal].append(len(body))
        server.headers.append(self.headers)
        if reply.keeps:
            getattr(server, f"take_{signal}")(body)
        self._send(reply)

    def do_GET(self):
        """Where a client that follows a redirect ends up."""
        self._send(Reply())

    def _send(self, reply):
        self.send_response(reply.status)
        self.send_header("Content-Type", reply.content_type)
        self.send_header("Content-Length", str(len(reply.body)))
        if reply.location:
            self.send_header("Location", reply.location)
        if reply.retry_after:
            self.send_header("Retry-After", reply.retry_after)
        self.end_headers()
        self.wfile.write(reply.body)

    def log_message(self, *args):
        pass
