"""MLflow. Its active run belongs to a thread and its fluent calls would start one, so we log by a client and an id."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from ..._log import Contained
from ..._patches import Patches
from .figures import Point
from .job_run import JobRun, JobRuns

_following = Contained("following MLflow")


class _Run(JobRun):
    """A run, reached through a client of the store that holds it."""

    def __init__(self, client: Any, run_id: str, parent: str | None = None) -> None:
        self.parent = parent
        self._client = client
        self._id = run_id

    def write(self, points: Sequence[Point]) -> None:
        metric = sys.modules["mlflow.entities"].Metric
        metrics = [
            metric(name, value, round(point.time_s * 1e3), point.step)
            for point in points
            for name, value in point.values.items()
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)  # which it splits to suit the server


def watch(runs: JobRuns, patches: Patches) -> None:
    """Follow the runs of the fluent API, and those of a client such as Lightning's."""

    def opened(client: Any, run: Any) -> None:
        runs.opened(run.info.run_id, _Run(client, run.info.run_id, run.data.tags.get("mlflow.parentRunId")))

    def logged(client: Any, run_id: str, names: list[str], step: object) -> None:
        if not runs.is_own_call() and not all(name.startswith("system/") for name in names):  # MLflow's own monitor
            if not runs.keys():  # a client has no call that resumes a run
                runs.opened(run_id, _Run(client, run_id))
            runs.logged(run_id, names, step)

    def hook(fluent: ModuleType) -> None:
        with _following:
            _watch_fluent(fluent, patches, lambda run: opened(fluent.MlflowClient(), run))
            _watch_client(fluent.MlflowClient, patches, runs, opened, logged)

    patches.when_imported("mlflow.tracking.fluent", hook)


def _watch_fluent(fluent: ModuleType, patches: Patches, opened: Any) -> None:
    """The job may have imported `start_run` by name, but every run that it starts or resumes is an `ActiveRun`."""
    init = fluent.ActiveRun.__init__

    @patches.wrap(fluent.ActiveRun, "__init__")
    def followed_init(run: object, *args: object, **kwargs: object) -> None:
        init(run, *args, **kwargs)
        with _following:
            opened(run)

    if active := fluent.active_run():
        opened(active)


def _watch_client(client_class: Any, patches: Patches, runs: JobRuns, opened: Any, logged: Any) -> None:
    create, terminate = client_class.create_run, client_class.set_terminated
    log_batch, log_metric = client_class.log_batch, client_class.log_metric

    @patches.wrap(client_class, "create_run")
    def followed_create(client: object, *args: object, **kwargs: object) -> object:
        run = create(client, *args, **kwargs)
        with _following:
            opened(client, run)
        return run

    @patches.wrap(client_class, "log_batch")
    def followed_batch(client: object, run_id: str, metrics: Any = (), *args: object, **kwargs: object) -> object:
        result = log_batch(client, run_id, metrics, *args, **kwargs)
        with _following:
            if isinstance(metrics, Sequence) and metrics:
                logged(client, run_id, [metric.key for metric in metrics], metrics[-1].step)
        return result

    @patches.wrap(client_class, "log_metric")
    def followed_metric(
        client: object, run_id: str, key: str, value: object, timestamp: Any = None, step: Any = None, *a: Any, **k: Any
    ) -> object:
        result = log_metric(client, run_id, key, value, timestamp, step, *a, **k)
        with _following:
            logged(client, run_id, [key], step)
        return result

    @patches.wrap(client_class, "set_terminated")
    def followed_terminate(client: object, run_id: str, *args: object, **kwargs: object) -> object:
        with _following:
            runs.closing(run_id)
        return terminate(client, run_id, *args, **kwargs)
