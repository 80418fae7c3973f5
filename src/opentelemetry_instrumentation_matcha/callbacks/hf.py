"""The callback for the Hugging Face Trainer."""

from __future__ import annotations

from ._energy import EnergyCallback, needs_extra

with needs_extra("transformers"):
    from .._steps.frameworks.hugging_face import TrainerLoopCallback

__all__ = ["StepEnergyCallback"]


class StepEnergyCallback(EnergyCallback, TrainerLoopCallback):
    """Adds ``matcha/energy_j``, ``energy_step_j``, ``power_avg_w`` and ``power_peak_w`` to the Trainer's logs.

    The first rank on each host measures all of the job's GPUs there. A failure warns once, and training goes on.

    Args:
        gpus: Indices or UUIDs, or ``"all"`` for the visible ones.
        interval_ms: Read power at least this often.
        log_prefix: For the keys.
        quiet: Print neither the opening line nor the summary.
        session: One to use in place of its own. It is started if need be, and never stopped.
        **settings: As for a `Session`, such as ``output``.

    Example::

        Trainer(model, args, train_dataset=data, callbacks=[StepEnergyCallback()]).train()
    """

    _module_with_no_error_hook = "transformers.trainer"
