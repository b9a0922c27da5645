"""A process in which Halation has a device of the test's choosing. One serves many calls, since it is slow to start."""

import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import torch
from second_device import device

import halation.devices


@contextmanager
def child_on(kind):
    """Gives `call(function, *arguments)`, for a function at the top level of a file in this folder."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _choose_device, (kind,)) as pool:

        def call(function, *arguments):
            module = Path(function.__code__.co_filename).stem  # The child cannot import pytest's name for it.
            return pool.submit(_call, module, function.__name__, arguments).result(timeout=600)

        yield call


def here(function, *arguments):
    """The same call in this process, on the device that Halation finds by itself."""
    return function(*arguments)


def _choose_device(kind):
    multiprocessing.set_start_method(None, force=True)  # Loader workers must start as they do for a user.
    chosen = device.install() if kind == device.NAME else torch.device(kind)
    halation.devices.default_device = lambda: chosen


def _call(module, name, arguments):
    function = getattr(import_module(f"second_device.{module}"), name)
    gc.collect()  # What an earlier call left in a cycle would count as this one's memory.
    return function(*arguments)
