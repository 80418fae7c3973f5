"""Collectors on loopback that are down, deaf, overloaded or slow, over either transport."""

import contextlib
import itertools
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

PROTOCOLS = ("grpc", "http/protobuf")
_SERVICES = {"traces": "trace.v1.Trace", "metrics": "metrics.v1.Metrics", "logs": "logs.v1.Logs"}


class Collector(contextlib.ExitStack):
    """Counts the items that it accepts, by signal.

    Args:
        state: `refused`, `deaf` (it takes connections and never reads), or `up`.
        answer: Of a collector that is up. Given the signal and the request's number, it gives the seconds after which
            the request is accepted, or None for a 503.
    """

    def __init__(self, protocol, state="up", answer=lambda signal, number: 0):
        super().__init__()
        self.accepted = Counter()
        self._answer = answer
        self._numbers = {signal: itertools.count() for signal in _SERVICES}
        self._lock = threading.Lock()
        if state == "up":
            port = self._serve_grpc() if protocol == "grpc" else self._serve_http()
        else:
            taken = self.enter_context(socket.socket())
            taken.bind(("127.0.0.1", 0))
            if state == "deaf":
                taken.listen(128)
            port = taken.getsockname()[1]
        self.address = f"127.0.0.1:{port}"
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{self.address}", "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}

    @classmethod
    def dead(cls, protocol, how):
        return cls(protocol, answer=lambda signal, number: None) if how == "503" else cls(protocol, how)

    def take(self, signal, body):
        if (delay_s := self._answer(signal, next(self._numbers[signal]))) is None:
            return False
        time.sleep(delay_s)
        with self._lock:
            self.accepted[signal] += _count(signal, body)
        return True

    def _serve_http(self):
        server = self.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Handler))
        server.collector = self
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self.callback(server.shutdown)
        return server.server_port

    def _serve_grpc(self):
        def handler(signal):
            def export(body, context):
                return b"" if self.take(signal, body) else context.abort(grpc.StatusCode.UNAVAILABLE, "overloaded")

            name = f"opentelemetry.proto.collector.{_SERVICES[signal]}Service"
            return grpc.method_handlers_generic_handler(name, {"Export": grpc.unary_unary_rpc_method_handler(export)})

        server = grpc.server(ThreadPoolExecutor(8), [handler(signal) for signal in _SERVICES])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self.callback(lambda: server.stop(0).wait())
        return port


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        is_accepted = self.server.collector.take(self.path.rpartition("/")[2], body)
        with contextlib.suppress(ConnectionError):  # the job has gone
            self.send_response(200 if is_accepted else 503)
            self.send_header("Content-Length", "0")
            self.end_headers()

    def log_message(self, *args):
        pass


def _count(signal, body):
    if signal == "traces":
        batches = ExportTraceServiceRequest.FromString(body).resource_spans
        return sum(len(scope.spans) for batch in batches for scope in batch.scope_spans)
    if signal == "logs":
        batches = ExportLogsServiceRequest.FromString(body).resource_logs
        return sum(len(scope.log_records) for batch in batches for scope in batch.scope_logs)
    return len(ExportMetricsServiceRequest.FromString(body).resource_metrics)
