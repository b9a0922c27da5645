"""The worker's program: it runs each check that it is sent, and answers with the finding."""

import logging
import sys
from contextlib import suppress
from importlib import import_module
from logging.handlers import BufferingHandler
from multiprocessing.connection import Connection
from pathlib import Path

from halation.jobs.doctor.catalogue import Check
from halation.jobs.doctor.causes import cause_of
from halation.jobs.doctor.results import Finding

_WARNINGS_SHOWN = 3


def examine(check: Check, folder: Path) -> Finding:
    """A failure comes with Halation's warnings, which hold the reason for a fallback."""
    log, warnings = logging.getLogger("halation"), BufferingHandler(capacity=sys.maxsize)
    warnings.setLevel(logging.WARNING)
    log.addHandler(warnings)
    try:
        module, function = check.function.split(".")
        return getattr(import_module(f"halation.jobs.doctor.checks.{module}"), function)(folder)
    except Exception as error:  # Whatever goes wrong is the check's result.
        said = [record.getMessage() for record in warnings.buffer[:_WARNINGS_SHOWN]]
        return Finding("failed", "\n".join([cause_of(error), *said, check.remedy]))
    finally:
        log.removeHandler(warnings)


if __name__ == "__main__":
    with Connection(int(sys.argv[1])) as doctor, suppress(EOFError):
        while True:
            doctor.send(examine(*doctor.recv()))
