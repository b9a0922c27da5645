"""Making sure that ranks are about to do the same work, so that a mistake on one is an error on all and not a hang."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from halation.errors import HalationError
from halation.parallel.world import gather


@contextmanager
def sharing_errors(group: dist.ProcessGroup | None) -> Iterator[None]:
    """Around the checks that lead up to `agree`. A rank that fails them meets the others there with its error."""
    try:
        yield
    except HalationError as error:
        gather(str(error), group)
        raise


def gather_unless_failed(value: object, group: dist.ProcessGroup | None) -> list[Any]:
    """Every rank's value, which is not a string: that is the error of a rank in `sharing_errors`."""
    gathered: list[Any] = gather(value, group)
    for rank, theirs in enumerate(gathered):
        if isinstance(theirs, str):
            raise HalationError(f"rank {rank} of the group cannot encode: {theirs}")
    return gathered


def agree(facts: dict[str, object], group: dist.ProcessGroup | None) -> None:
    """Raise on every rank unless all hold the same facts. Of several that differ, the first is named."""
    gathered = gather_unless_failed(facts, group)
    for name, value in gathered[0].items():
        for rank, theirs in enumerate(gathered):
            if theirs[name] != value:
                raise HalationError(
                    f"{name} is {value} on rank 0 of the group and {theirs[name]} on rank {rank}; "
                    "make it the same on all ranks that encode together"
                )
