"""Gives each training function that Ray calls a run of its own, and saves that before Ray kills the process.

A worker process starts before it knows its job or its rank. Ray Train ends it with `ray.kill`, which sends no signal
that could be handled and runs no exit handler.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._job import ray_train
from .._job.process import Role
from .._log import Contained
from .._patches import Patches
from .run import Run


class RayTrainHooks:
    """Follows Ray Train's driver and workers, in V2 and V1, and Ray Tune's trials.

    Args:
        run: Gives the process's current run.
        begin_next_run: Ends that, and begins one for the place that the process now has.
    """

    def __init__(self, run: Callable[[], Run], begin_next_run: Callable[[], None], patches: Patches) -> None:
        self._run = run
        self._begin_next_run = begin_next_run
        self._patches = patches
        self._saving = threading.Lock()  # so that a shutdown waits for the training thread's saving
        self._is_saved = False

    def install(self) -> None:
        """Hook Ray now, or whenever the job imports it."""
        self._when_imported("ray.job_config", self._watch_driver)
        self._when_imported("ray.train.v2._internal.execution.worker_group.thread_runner", self._watch_v2)
        self._when_imported("ray.train._internal.session", self._watch_v1)
        self._join_worker()  # a session begins when the training function already has

    def before_worker_shutdown(self) -> None:
        """Ray Train V2 calls this, and kills us within 5 s. If another worker failed, ours is still training."""
        self._save()

    def _when_imported(self, name: str, watch: Callable[[ModuleType], None]) -> None:
        def watch_contained(module: ModuleType) -> None:
            with Contained(f"hooking {name}"):
                watch(module)

        self._patches.when_imported(name, watch_contained)

    def _watch_driver(self, module: ModuleType) -> None:
        build = module.JobConfig.__init__

        @self._patches.wrap(module.JobConfig, "__init__")
        def build_with_run_id(config: Any, *args: object, **kwargs: object) -> None:
            build(config, *args, **kwargs)
            with Contained("telling Ray the run's id"):
                if (process := self._run().process).role is not Role.SERVER:
                    config.metadata = {**config.metadata, ray_train.DRIVER_RUN_KEY: process.run_id}

    def _watch_v2(self, module: ModuleType) -> None:
        run = module.ThreadRunner.run

        @self._patches.wrap(module.ThreadRunner, "run")
        def run_measured(runner: object, target: Callable[[], object]) -> None:
            with Contained("following Ray Train"):
                context = sys.modules["ray.train.v2._internal.execution.context"].get_train_context()
                if runner is context.execution_context.training_thread_runner:  # and not a health probe's
                    target = self._measured(target)
            run(runner, target)

    def _watch_v1(self, module: ModuleType) -> None:
        start = module._TrainSession.start

        @self._patches.wrap(module._TrainSession, "start")
        def start_measured(session: Any) -> None:
            with Contained("following Ray Train"):
                session.training_thread._target = self._measured(session.training_thread._target)
            start(session)

    def _measured(self, train: Callable[[], object]) -> Callable[[], object]:
        @functools.wraps(train)
        def measured() -> object:
            with Contained("beginning a Ray worker's run"):
                self._begin_next_run()
                self._is_saved = False
                self._join_worker()
            try:
                return train()
            finally:
                self._save()

        return measured

    def _join_worker(self) -> None:
        """Join the callbacks of the actor that this process is, if that is a worker of Ray Train V2."""
        if ray_train.current_worker():
            with Contained("following Ray Train"):
                for actor in sys.modules["ray._private.worker"].global_worker.actors.values():
                    callbacks = getattr(actor, "_callbacks", [])
                    callbacks[:] = [*(each for each in callbacks if not isinstance(each, RayTrainHooks)), self]

    def _save(self) -> None:
        with self._saving, Contained("saving a Ray worker's run"):
            if not self._is_saved:
                self._is_saved = True
                self._run().save_before_death()
