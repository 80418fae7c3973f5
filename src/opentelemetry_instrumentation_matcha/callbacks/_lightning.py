"""The callback for Lightning."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

from .._steps.frameworks.base import guarded
from .._steps.frameworks.lightning import LightningLoopCallback
from ._energy import EnergyCallback, needs_extra


def _callback_of_each_package() -> type:
    """Each accepts only its own Callback, and either may be the one that the job imports."""
    bases = []
    with contextlib.suppress(ImportError):
        bases.append(importlib.import_module("pytorch_lightning").Callback)
    with contextlib.suppress(ImportError) if bases else needs_extra("lightning"):
        bases.append(importlib.import_module("lightning.pytorch").Callback)
    return type("Callback", tuple(bases), {})


class LightningEnergyCallback(EnergyCallback, LightningLoopCallback, _callback_of_each_package()):  # type: ignore[misc]
    """Logs energy to the Trainer's loggers every ``log_every_n_steps``. It is used as `StepEnergyCallback` is.

    Example::

        Trainer(callbacks=[LightningEnergyCallback()]).fit(model, loader)
    """

    @guarded
    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        super().on_train_batch_end(trainer, *args, **kwargs)
        # Straight to the loggers, at the Trainer's own step: `log` would put each value on the GPU and read it back.
        step, every = trainer.fit_loop.epoch_loop._batches_that_stepped, trainer.log_every_n_steps
        if every and (step + 1) % every == 0 and not self._is_mid_step and (values := self._log_values()):
            for logger in trainer.loggers:
                logger.log_metrics(dict(values), step=step)
