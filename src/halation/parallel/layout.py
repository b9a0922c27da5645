"""The `parallel` section, and what each rank of a job does under it."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal

import torch
import torch.distributed as dist
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch.distributed.device_mesh import DeviceMesh

from halation.errors import HalationError
from halation.halo import DEFAULT_HALO_LATENTS
from halation.limits import MAX_CLIP_FRAMES, MAX_RANKS, MAX_SECONDS
from halation.parallel.sequence import SequenceGroup, open_link
from halation.parallel.world import DEFAULT_TIMEOUT_S, World
from halation.sections import Section


class ParallelConfig(Section):
    sequence_parallel_size: PositiveInt = Field(default=1, le=MAX_RANKS)
    # ranks over which one copy of the weights is spread; all by default
    shard_size: PositiveInt | None = Field(default=None, le=MAX_RANKS)
    vae_mode: Literal["ring", "halo"] = "ring"
    vae_halo_latents: NonNegativeInt = Field(default=DEFAULT_HALO_LATENTS, le=MAX_CLIP_FRAMES)
    # that a rank waits for the others while they train
    timeout_s: PositiveFloat = Field(default=DEFAULT_TIMEOUT_S, le=MAX_SECONDS)


@dataclass(frozen=True)
class Layout:
    """Neighbouring ranks, which have the fastest links, form the sequence groups and hold one copy of the weights."""

    world: World = field(default_factory=World)
    sequence: SequenceGroup = field(default_factory=SequenceGroup)
    mesh: DeviceMesh | None = None  # copies by shards; None for one process

    @property
    def data_rank(self) -> int:
        return self.world.rank // self.sequence.size

    @property
    def data_ranks(self) -> int:
        return self.world.size // self.sequence.size

    @property
    def shards(self) -> int:
        return self.mesh.size(1) if self.mesh else 1


def divisors(number: int, least: int = 1) -> list[int]:
    return [count for count in range(least, number + 1) if number % count == 0]


def listed_divisors(number: int) -> str:
    return ", ".join(map(str, divisors(number)))


def check_fit(config: ParallelConfig, ranks: int, batch_size: int, accumulation: int) -> None:
    for key in ("sequence_parallel_size", "shard_size"):
        if ranks % (size := getattr(config, key) or 1):
            also = "" if key == "shard_size" else " that divides the model's heads too"
            raise HalationError(
                f"parallel.{key} is {size}, which does not divide the world size {ranks}; use one of "
                f"{listed_divisors(ranks)}{also}, or start a multiple of {size} processes with torchrun"
            )
    groups = ranks // config.sequence_parallel_size
    if batch_size % groups:
        unit = groups * accumulation
        sizes = dict.fromkeys([max(batch_size // unit, 1) * unit, (batch_size // unit + 1) * unit])
        counts = (count for count in range(1, batch_size + 1) if batch_size % (count * accumulation) == 0)
        worlds = [count * config.sequence_parallel_size for count in counts]
        fitting = ", ".join(str(size) for size in worlds if size % (config.shard_size or 1) == 0)
        raise HalationError(
            f"data.global_batch_size is {batch_size}, which {groups} data-parallel ranks cannot share; "
            f"use {' or '.join(map(str, sizes))}{fitting and f', or a world size among {fitting}'}"
        )
    if batch_size // groups % accumulation:
        share = f", at {batch_size // groups} for each rank" if groups > 1 else ""
        raise HalationError(
            f"trainer.grad_accum_iter is {accumulation}, which does not divide data.global_batch_size "
            f"{batch_size}{share}; use one of {listed_divisors(batch_size // groups)}"
        )


def lay_out(config: ParallelConfig, world: World, device: torch.device) -> Layout:
    if world.size == 1:
        return Layout(world)
    shards, size = config.shard_size or world.size, config.sequence_parallel_size
    timeout, ranks = timedelta(seconds=config.timeout_s), torch.arange(world.size, dtype=torch.int)

    def own_group(rows: torch.Tensor, backend: str | None = None) -> dist.ProcessGroup:
        return dist.new_subgroups_by_enumeration(rows.tolist(), timeout, backend)[0]

    # The groups are made here, because those that a mesh makes for itself have PyTorch's time limit and not ours.
    grid = ranks.view(-1, shards)
    groups = [own_group(grid.T), own_group(grid)]
    mesh = DeviceMesh.from_group(groups, device.type, grid, mesh_dim_names=("copy", "shard"))
    if size == 1:
        return Layout(world, SequenceGroup(), mesh)
    group, host_group, return_group = (own_group(ranks.view(-1, size), backend) for backend in (None, "gloo", None))
    return Layout(
        world, SequenceGroup(group, world.rank % size, size, host_group, open_link(return_group, device)), mesh
    )
