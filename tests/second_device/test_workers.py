"""Loader workers, whose batches reach a device by way of PyTorch's pinning thread."""

import os
import threading

import pytest

import halation
from halation import HalationError
from halation.data.loading import Loader


class CutOff:
    def __reduce__(self):
        return exec, ("raise ConnectionResetError",)


def train_with_a_worker_that_dies_in_mid_batch(config, run):
    def hand_over_and_die(loader, job):
        threading.Timer(0.3, os._exit, (0,)).start()
        return CutOff()

    load, Loader.__getitem__ = Loader.__getitem__, hand_over_and_die
    try:
        halation.train(config, [f"job.path_local={run}", "data.num_workers=1"])
    finally:
        Loader.__getitem__ = load


def test_a_worker_whose_death_ends_the_pinning_thread_is_named(second, config_of, run):
    with pytest.raises(HalationError, match=r"lower data\.num_workers"):
        second(train_with_a_worker_that_dies_in_mid_batch, config_of("dit"), run)
