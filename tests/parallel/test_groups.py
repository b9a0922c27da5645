"""The process groups of a job."""

import os

import pytest
import torch
import torch.distributed as dist
from ranks import run_on_ranks

from halation import HalationError
from halation.parallel.layout import ParallelConfig, lay_out
from halation.parallel.world import joined


def wait_alone_in_every_group():
    """The second rank joins no collective, so each one ends only by its group's time limit."""
    with joined() as world:
        layout = lay_out(ParallelConfig(sequence_parallel_size=2, timeout_s=2), world, torch.device("cpu"))
        sequence, errors = layout.sequence, []
        groups = [layout.mesh.get_group("shard"), sequence.group, sequence.host_group, sequence.return_group]
        for group in groups if world.rank == 0 else ():
            with pytest.raises(RuntimeError) as error:
                dist.all_reduce(torch.zeros(1), group=group)
            errors.append(str(error.value))
        world.barrier()
        return len(set(map(id, groups))), errors


def test_every_group_has_the_configs_time_limit():
    (distinct, errors), _ = run_on_ranks(2, wait_alone_in_every_group, timeout_s=120)
    assert distinct == len(errors) == 4
    assert all("Timed out" in message and "2000ms" in message for message in errors)


def connect_through(interface):
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    with pytest.raises(HalationError) as error, joined():
        pass
    return str(error.value)


def test_a_gloo_group_that_cannot_connect_names_the_variable():
    for message in run_on_ranks(2, connect_through, "absent0", timeout_s=120):
        assert "absent0" in message and "set GLOO_SOCKET_IFNAME" in message
