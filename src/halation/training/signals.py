"""Turning SIGTERM and Ctrl-C into a request to stop after the current step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from halation.parallel.world import World


@contextmanager
def deferred_stop() -> Iterator[list[int]]:
    """Yield the list of signals received, and act on the first when the body ends. A second Ctrl-C does not wait."""
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    # Python lets only the main thread handle signals.
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])


def share_signals(received: list[int], world: World) -> bool:
    """Whether any rank has had a signal, which then counts as received by all."""
    numbers = (signal.SIGINT, signal.SIGTERM)
    counts = world.sum([number in received for number in numbers])
    received += [number for number, count in zip(numbers, counts, strict=True) if count and number not in received]
    return any(counts)
