"""Lets the torchrun launchers of a job's nodes agree on a run id, through the store at which they meet.

Neither their command lines nor their variables tell a job from the next one that is launched in the same way.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._job.process import random_id
from .._log import Contained
from .._patches import Patches

_KEY = "matcha/run_id"


def agree_on_run_id(take_id: Callable[[str | None], object], patches: Patches) -> None:
    """Call `take_id` when this launcher has met the others, before it starts its ranks. It gets None for no id."""

    def watch(agents: ModuleType) -> None:
        with Contained("hooking torchrun"):
            meet = agents.SimpleElasticAgent._rendezvous

            @patches.wrap(agents.SimpleElasticAgent, "_rendezvous")
            def meet_and_agree(agent: object, workers: Any) -> None:
                meet(agent, workers)
                with Contained("taking the run's id"):
                    take_id(_first_proposal(workers.store))

            return
        take_id(None)

    patches.when_imported("torch.distributed.elastic.agent.server.api", watch)


def _first_proposal(store: Any) -> str | None:
    # Each round of an elastic job has a prefix of its own, and a node that joins late must find the first round's id.
    store = getattr(store, "underlying_store", store)
    try:
        return str(store.compare_set(_KEY, "", f"torchrun-{random_id()}").decode())
    except RuntimeError:  # etcd's store has no such operation
        return None
