"""Serves the metrics for Prometheus to scrape, through the official exporter."""

from __future__ import annotations

import socket
import socketserver
import threading
from collections.abc import Iterable
from http.server import BaseHTTPRequestHandler
from typing import Any

from .._hints import install_extra
from .._messages import say


def serve(host: str, port: int) -> list[Any]:
    """The reader to give the MeterProvider, or none and a warning."""
    try:
        from opentelemetry.exporter.prometheus import PrometheusMetricReader
    except ImportError:
        say(f"nothing is served for Prometheus until you run `{install_extra('prometheus')}`")
        return []
    shown = f"[{host}]" if ":" in host else host
    try:
        server = _Server(host, port)
    except (OSError, UnicodeError) as error:
        say(f"cannot serve Prometheus on {shown}:{port} ({getattr(error, 'strerror', error)}); the job goes on")
        return []
    reader = PrometheusMetricReader(scope_info_enabled=False)
    threading.Thread(target=server.serve_forever, name="matcha-prometheus", daemon=True).start()
    say(f"prometheus endpoint at http://{shown}:{server.server_address[1]}/metrics")
    return [reader]


def warn_of_merged_labels(keys: Iterable[str]) -> None:
    """Prometheus allows only ASCII letters, digits and underscores in a label's name."""
    from opentelemetry.exporter.prometheus._mapping import sanitize_attribute

    seen: dict[str, str] = {}
    for key in keys:
        if (first := seen.setdefault(sanitize_attribute(key), key)) != key:
            say(f"the labels {first!r} and {key!r} have one name in Prometheus, which shows only one of them")


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.scraping = threading.Lock()  # the exporter gives overlapping scrapes each other's points
        super().__init__((host, port), _Handler)

    def handle_error(self, request: object, client_address: object) -> None:
        """A scraper that hangs up is no reason to write into the job's output."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 30

    def do_GET(self) -> None:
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
        pass
