"""Waits for the work that a call has queued. Nothing here imports a framework, or starts a device that is unused."""

from __future__ import annotations

import sys

from ..._job.framework import wait_for_torch


def wait_for_devices(result: object) -> None:
    """It looks afresh each time, since the callable may be what first uses a device."""
    if jax := sys.modules.get("jax"):
        jax.block_until_ready(result)  # a device runs its work in order, so earlier results are then ready too
    wait_for_torch()
