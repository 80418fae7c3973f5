"""Asks Ray Train which job a worker process serves. It sets no variable for that, and nothing here imports it."""

from __future__ import annotations

import contextlib
import sys
from typing import NamedTuple

DRIVER_RUN_KEY = "matcha.run_id"
"""The key in a Ray job's metadata under which a measured driver leaves its run id."""


class Worker(NamedTuple):
    """A process in which Ray Train runs the training function."""

    train_id: str  # of one call of `fit`, and the same after a restart of its workers
    ranks: tuple[int, int, int, int]  # the rank and their number, in the job and then on this host


def current_worker() -> Worker | None:
    """Describe this process, once Ray Train has made it a worker."""
    with contextlib.suppress(Exception):  # it raises in any other process
        context = sys.modules["ray.train.v2._internal.execution.context"].get_train_context()
        return _worker(context.train_run_context.run_id, context.distributed_context)
    with contextlib.suppress(Exception):
        session = sys.modules["ray.train._internal.session"].get_session()  # of Ray Train V1
        return _worker(session.run_id or session.trial_id, session)
    return None


def driver_run_id() -> str | None:
    """Return the run id of the script that began this worker's Ray job, if that is measured too."""
    with contextlib.suppress(Exception):
        config = sys.modules["ray._private.worker"].global_worker.core_worker.get_job_config()
        return str(config.metadata.get(DRIVER_RUN_KEY, "")) or None
    return None


def _worker(train_id: str, place: object) -> Worker:
    """Raises TypeError for a trial of Ray Tune, which has a session but no rank."""
    names = ("world_rank", "world_size", "local_rank", "local_world_size")
    rank, size, local_rank, local_size = (int(getattr(place, name)) for name in names)
    return Worker(train_id, (rank, size, local_rank, local_size))
