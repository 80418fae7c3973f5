"""Follows DeepSpeed's engines. Under ZeRO the optimizer steps once for each parameter group, so it miscounts."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..._outputs.work import UNKNOWN, Work
from ..._patches import Patches
from ..._semconv import CHECKPOINT_SPAN, StepSource
from ..batches import work_in
from ..feed import Feeding
from ..shares import Share, rank_and_ranks, share_of_replicas
from .base import FrameworkHooks, LoopCallback, guarded


class _EngineCallback(LoopCallback):
    """Follows one engine. Of several, as an actor and its critic, it is the first to step once all are built."""

    _source = StepSource.DEEPSPEED
    _followed: weakref.ref[Any] | None = None
    _newest: weakref.ref[Any] | None = None
    _loss: object = None
    _learning_rate: object = None
    _is_mid_step = _is_pipeline = False
    _inputs = UNKNOWN  # of the latest forward pass
    _by_engine: Work | None = None  # the step so far, for a job whose batches come from no DataLoader

    @guarded
    def building(self, engine: object) -> None:
        self._follow(engine, 0)

    @guarded
    def built(self, engine: Any) -> None:
        if self._loop:
            self._loop.feeding = Feeding(share=share_of_replicas(getattr(engine, "dp_world_size", None)))

    @guarded
    def went_forward(self, engine: Any, inputs: object) -> None:
        """Its first dimension is the batch's unless it is longer than DeepSpeed was told to expect."""
        if not sys.modules["torch"].is_grad_enabled():
            return
        self._join_late(engine)
        if self._is_followed(engine):
            work, share = work_in(inputs), self._loop and self._loop.feeding.share
            is_batch = work.samples and work.samples <= engine.train_micro_batch_size_per_gpu()
            self._inputs = share.of(work) if share and is_batch else UNKNOWN

    @guarded
    def went_backward(self, engine: object, loss: Any) -> None:
        self._join_late(engine)
        if self._is_followed(engine):
            self._by_engine = Work.sum_of([self._by_engine, self._inputs]) if self._by_engine else self._inputs
            self._inputs = UNKNOWN
        self._is_mid_step = True
        self._loss = loss.detach() if hasattr(loss, "detach") else None

    @guarded
    def stepping(self, engine: Any) -> None:
        """Afterwards, a scheduler has already set the next step's rate."""
        self._join_late(engine)
        self._learning_rate = (getattr(engine.optimizer, "param_groups", None) or [{}])[0].get("lr")

    @guarded
    def stepped(self, engine: Any, before: int, loss: object) -> None:
        if engine.global_steps == before:  # it is accumulating
            return
        if not (self._followed and self._followed() is not None):
            self._followed = weakref.ref(engine)
        self._is_mid_step = False
        if self._followed == weakref.ref(engine):
            values = {"loss": self._loss if loss is None else loss, "learning_rate": self._learning_rate}
            self._is_pipeline = hasattr(engine, "train_batch")
            if self._is_pipeline:  # whose batches all have the configured size, and reach only its first and last stage
                rank, ranks = rank_and_ranks()
                self._by_engine = Share(ranks or 1, rank).of(Work(None, engine.train_batch_size()))
            self._end_step(engine.global_steps, engine.global_steps - before, values)

    @guarded
    def saving(self) -> None:
        self._begin_pause(inside_step=self._is_mid_step)

    @guarded
    def saved(self) -> None:
        self._end_pause(CHECKPOINT_SPAN)

    @guarded
    def end_if_abandoned(self) -> None:
        """Once its engines are gone, a plain optimizer may count again."""
        if all(engine is None or engine() is None for engine in (self._followed, self._newest)):
            self._end()

    def _work_of_steps(self, loaded: Work) -> Work:
        by_engine, self._by_engine = self._by_engine or UNKNOWN, None
        return by_engine if self._is_pipeline or loaded == UNKNOWN else loaded

    def _is_followed(self, engine: object) -> bool:
        return self._followed is None or self._followed() is engine

    def _follow(self, engine: object, last: int) -> None:
        self._begin(last, is_first_on_host=True)
        self._followed, self._newest, self._is_mid_step = None, weakref.ref(engine), False
        self._inputs, self._by_engine = UNKNOWN, None
        weakref.finalize(engine, self.end_if_abandoned).atexit = False

    def _join_late(self, engine: Any) -> None:
        """Follow an engine that was built before we were hooked in, as is usual under a session."""
        if not self._loop and (hooks := FrameworkHooks.installed) and not hooks.tracker().loops:
            self._follow(engine, engine.global_steps)
            self.built(engine)


def watch(deepspeed: ModuleType, patches: Patches) -> None:
    """Patch DeepSpeed's engines so that our callback follows each training run."""
    ours = _EngineCallback()

    def wrap(owner: type, name: str, around: Callable[..., object]) -> None:
        method = getattr(owner, name)

        @patches.wrap(owner, name)
        def followed(engine: object, *args: object, **kwargs: object) -> object:
            return around(method, engine, *args, **kwargs)

    def build(method: Any, engine: Any, /, *args: object, **kwargs: object) -> None:
        ours.building(engine)
        method(engine, *args, **kwargs)
        ours.built(engine)

    def forward(method: Any, engine: Any, /, *args: object, **kwargs: object) -> object:
        if not sys.modules["torch"].compiler.is_compiling():
            ours.went_forward(engine, args or kwargs)
        return method(engine, *args, **kwargs)

    def backward(method: Any, engine: Any, /, *args: object, **kwargs: object) -> object:
        ours.went_backward(engine, args[0] if args else kwargs.get("loss"))
        return method(engine, *args, **kwargs)

    def step(method: Any, engine: Any, /, *args: object, **kwargs: object) -> object:
        before = getattr(engine, "global_steps", 0)
        ours.stepping(engine)
        loss = method(engine, *args, **kwargs)  # only a pipeline returns one
        ours.stepped(engine, before, loss)
        return loss

    def save(method: Any, engine: Any, /, *args: object, **kwargs: object) -> object:
        ours.saving()
        try:
            return method(engine, *args, **kwargs)
        finally:
            ours.saved()

    arounds = {"__init__": build, "forward": forward, "backward": backward, "step": step, "save_checkpoint": save}
    for name, around in arounds.items():
        wrap(deepspeed.DeepSpeedEngine, name, around)
    wrap(deepspeed.PipelineEngine, "train_batch", step)
