"""Serves the metrics for Prometheus to scrape, through the official exporter."""

from __future__ import annotations

import re
import socket
import socketserver
import threading
from collections.abc import Iterable
from http.server import BaseHTTPRequestHandler

from opentelemetry.sdk.metrics.export import MetricReader

from .._hints import install_extra
from .._messages import say

# OpenTelemetry's specification has each run of these become one underscore in the name of a Prometheus label.
_NOT_IN_LABEL_NAMES = re.compile(r"(?:^\d|[^a-zA-Z0-9])+")


def serve(host: str, port: int, labels: Iterable[str]) -> MetricReader | None:
    """Starts the server, and gives the reader for the MeterProvider. If it cannot, it says why and gives None."""
    try:
        from opentelemetry.exporter.prometheus import PrometheusMetricReader
    except ImportError:
        say(f"nothing is served for Prometheus until you run `{install_extra('prometheus')}`")
        return None
    shown = f"[{host}]" if ":" in host else host
    try:
        server = _Server(host, port)
    except (OSError, UnicodeError) as error:
        say(f"cannot serve Prometheus on {shown}:{port} ({getattr(error, 'strerror', error)}); the job goes on")
        return None
    reader = PrometheusMetricReader(scope_info_enabled=False)
    threading.Thread(target=server.serve_forever, name="matcha-prometheus", daemon=True).start()
    say(f"prometheus endpoint at http://{shown}:{server.server_address[1]}/metrics")
    _warn_of_merged_labels(labels)
    return reader


def _warn_of_merged_labels(keys: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for key in keys:
        if (first := seen.setdefault(_NOT_IN_LABEL_NAMES.sub("_", key), key)) != key:
            say(f"the labels {first!r} and {key!r} have one name in Prometheus, which shows only one of them")


class _Server(socketserver.ThreadingTCPServer):
    """A server that never writes into the job's output."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.scraping = threading.Lock()  # the exporter gives overlapping scrapes each other's points
        super().__init__((host, port), _Handler)

    def handle_error(self, request: object, client_address: object) -> None:
        """Ignores a scraper that hangs up."""


class _Handler(BaseHTTPRequestHandler):
    """Answers one scrape."""

    server: _Server
    timeout = 30  # seconds, so that a silent client does not keep its thread for ever

    def do_GET(self) -> None:
        """Sends the metrics in Prometheus's text format."""
        from prometheus_client import REGISTRY, generate_latest

        if self.path.partition("?")[0].rstrip("/") not in ("", "/metrics"):
            self.send_error(404)
            return
        with self.server.scraping:
            body = generate_latest(REGISTRY)
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args: object, **kwargs: object) -> None:
        """Logs nothing."""
