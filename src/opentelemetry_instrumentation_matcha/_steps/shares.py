"""Which part of a batch a rank counts, so that ranks add up even where several of them work on the same batch."""

from __future__ import annotations

import os
import sys
from typing import Any, NamedTuple

from .._job.launchers import placement
from .._outputs.work import Work

_DEEPEST_SAMPLER = 4  # of samplers that wrap each other


class Share(NamedTuple):
    """One of the ranks that have the same batch, as under tensor, pipeline or context parallelism."""

    ranks: int = 1
    position: int | None = 0  # among them, if it is known

    def of(self, work: Work) -> Work:
        """Return this rank's part."""
        if self.ranks == 1:
            return work
        tokens = self._part(work.tokens)
        return Work(tokens, self._part(work.samples), None if tokens is None else work.token_kind)

    def _part(self, count: int | None) -> int | None:
        if count is None or (self.position is None and count % self.ranks):
            return None
        return (count + (self.position or 0)) // self.ranks


def rank_and_ranks() -> tuple[int, int | None]:
    """Return this process's rank, and how many the job has."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    place = placement(os.environ)
    return (place.rank, place.size) if place else (0, 1)


def share_of_replicas(replicas: int | None) -> Share | None:
    """Return the share of a rank whose job divides its data among so many groups of ranks, or None if unknown."""
    rank, ranks = rank_and_ranks()
    if ranks == 1:
        return Share()
    if not (replicas and ranks) or ranks % replicas:
        return None
    return Share(ranks // replicas, rank if replicas == 1 else None)


def share_of_sampler(sampler: Any) -> Share | None:
    """Return the share under a DataLoader's sampler. Unless that is distributed, ranks may or may not differ."""
    for _ in range(_DEEPEST_SAMPLER):
        if isinstance(replicas := getattr(sampler, "num_replicas", None), int):
            return share_of_replicas(replicas)
        sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
    return share_of_replicas(None)


def share_under_accelerate(loader: Any) -> Share | None:
    """Return the share under a loader that Accelerate has prepared. It gives the same batch to neighbouring ranks."""
    rank, ranks = rank_and_ranks()
    if ranks == 1:
        return Share()
    state = sys.modules["accelerate.state"].AcceleratorState._shared_state
    if getattr(state.get("parallelism_config"), "sp_size", 1) > 1:  # each batch is spread over several steps
        return None
    parts: list[Any] = [getattr(loader, name, None) for name in ("batch_sampler", "sampler", "dataset")]
    shards = [each.num_processes for each in parts if hasattr(each, "num_processes")]
    if (replicas := max(shards, default=1)) > 1:
        return None if ranks is None or ranks % replicas else Share(ranks // replicas, rank % (ranks // replicas))
    mesh = state.get("ds_device_mesh", state.get("device_mesh"))
    sizes = dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True)) if mesh else {}
    sharing = sizes.get("tp", 1) * sizes.get("cp", 1)
    # A stream, and a dispatcher's batches, are divided in ways that leave no such mark.
    is_stream = isinstance(parts[2], sys.modules["torch.utils.data"].IterableDataset)
    is_divided = state.get("num_processes") == ranks and (shards or is_stream or hasattr(loader, "slice_fn"))
    return Share(sharing, rank % sharing) if is_divided or sharing == ranks else share_of_sampler(parts[0])
