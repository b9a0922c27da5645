"""Turning SIGTERM and Ctrl-C into a request to stop after the current step."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from halation.interrupts import STOPS
from halation.parallel.world import World

_ECHO_S = 3


@contextmanager
def deferred_stop() -> Iterator[list[int]]:
    """Yield the list of signals received, and act on the first when the body ends. A second does not wait."""
    received: list[int] = []
    times: list[float] = []

    def note(number: int, frame: FrameType | None) -> None:
        times.append(time.monotonic())
        # A handler may run late, so an echo of SIGTERM is given far more time here than it needs to arrive.
        if (number == signal.SIGINT and number in received) or times[-1] - times[0] > _ECHO_S:
            raise _stop_for(number)
        received.append(number)

    # Python lets only the main thread handle signals.
    numbers = STOPS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        raise _stop_for(received[0])


def _stop_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def share_signals(received: list[int], world: World) -> bool:
    """Whether any rank has had a signal, which then counts as received by all."""
    counts = world.sum([number in received for number in STOPS])
    received += [number for number, count in zip(STOPS, counts, strict=True) if count and number not in received]
    return any(counts)
