import os
from types import SimpleNamespace
from unittest import mock

import pytest

from opentelemetry_instrumentation_matcha._cli import main
from opentelemetry_instrumentation_matcha._upload import metrics, spans
from support.flaky import FlakyReceiver


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch, _outside_any_job):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "30")
    return tmp_path / "state"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


@pytest.fixture(scope="session")
def receiver():
    """One for all tests, since naming the cursors of a new endpoint takes a hash that is slow on purpose."""
    with FlakyReceiver() as receiver:
        yield receiver
        receiver.shutdown()


@pytest.fixture
def got(receiver):
    receiver.recover()
    kept = receiver.all_spans, receiver.all_points, receiver.resource_spans, receiver.resource_metrics
    for items in (*kept, receiver.headers, *receiver.sizes.values()):
        items.clear()
    return receiver


@pytest.fixture
def upload(got, capsys):
    def upload(*arguments, status=0, to=got.endpoint, **env):
        with mock.patch.dict(os.environ, env):
            returned = main(["upload", *map(str, arguments), *(["--otlp", to] if to else [])])
        out, err = capsys.readouterr()
        assert returned == status, err
        return SimpleNamespace(out=out, err=err)

    return upload


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(spans, "_MAX_SPANS", 10)
    monkeypatch.setattr(metrics, "_MAX_POINTS", 15)
