"""The callback for Keras."""

from __future__ import annotations

from ._energy import EnergyCallback, needs_extra

with needs_extra("keras"):
    from .._steps.frameworks.keras import KerasLoopCallback


class KerasEnergyCallback(EnergyCallback, KerasLoopCallback):
    """Adds energy to each epoch's logs, and so to the history and TensorBoard. It is used as `StepEnergyCallback` is.

    Example::

        model.fit(x, y, callbacks=[KerasEnergyCallback()])
    """

    _module_with_no_error_hook = "keras"
