"""Rotel, an OTLP receiver that shares no code with the SDK. It decodes what it is sent, and forwards it to ours."""

import importlib.util
import socket
import sysconfig
from pathlib import Path

import pytest

from .jobs import eventually, free_port


def start_rotel(jobs):
    """Give its endpoint for each protocol."""
    if not (package := importlib.util.find_spec("rotel")):
        pytest.skip("rotel is not installed")
    ports = {"grpc": free_port(), "http/protobuf": free_port()}
    agent = jobs.start(
        Path(package.origin).with_name("rotel-agent"),
        "start",
        f"--otlp-grpc-endpoint=127.0.0.1:{ports['grpc']}",
        f"--otlp-http-endpoint=127.0.0.1:{ports['http/protobuf']}",
        "--exporter=otlp",
        f"--otlp-exporter-endpoint={jobs.got.endpoint}",
        "--otlp-exporter-protocol=http",
        LD_LIBRARY_PATH=sysconfig.get_config_var("LIBDIR"),  # it links against libpython
    )

    def is_listening(port):
        assert agent.poll() is None, agent.communicate()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    eventually(lambda: all(map(is_listening, ports.values())))
    return {protocol: f"http://127.0.0.1:{port}" for protocol, port in ports.items()}
