"""The processes of a job, and the small messages by which they keep in step."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Value = TypeVar("Value")

# A rank may wait while another scans or encodes its share of a dataset. A dead rank is noticed at once all the same.
_PATIENCE = timedelta(days=7)


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    _group: dist.ProcessGroup | None = None

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, in the order of the ranks."""
        if self._group is None:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values


@contextmanager
def joined() -> Iterator[World]:
    """The job that torchrun has started, the caller's own process group, or this process alone."""
    starts = not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if starts:
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    if not dist.is_initialized():
        yield World()
        return
    group = dist.new_group(backend="gloo", timeout=_PATIENCE)
    yield World(dist.get_rank(), dist.get_world_size(), group)
    dist.destroy_process_group(None if starts else group)
