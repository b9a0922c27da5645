"""The few lines of an error or a program's output that say what went wrong."""

import re

from halation.errors import HalationError

_LINES = 4
_LINE_LENGTH = 400
_TRACEBACK = re.compile(r'Traceback \(most recent|^frame #\d|^Exception raised from|File ".*", line \d|TORCH_LOGS=')
_FAULT = re.compile(r"error|fatal|fail|timeout|timed out|cannot", re.IGNORECASE)


def telling_lines(output: str) -> str:
    """A long output is cut to the lines from its first mention of a fault, or else to its last."""
    lines = [line.strip()[:_LINE_LENGTH] for line in output.splitlines() if line.strip()]
    lines = [line for line in lines if not _TRACEBACK.search(line)]
    first = next((index for index, line in enumerate(lines) if _FAULT.search(line)), len(lines))
    return "\n".join(lines[max(min(first, len(lines) - _LINES), 0) :][:_LINES])


def cause_of(error: BaseException) -> str:
    """Inductor wraps a compiler's message in errors of its own, behind a long command line."""
    inner: BaseException | None = error
    while inner:
        if isinstance(output := getattr(inner, "output", None), str) and output.strip():
            return f"{type(inner).__name__}: {telling_lines(output)}"
        inner = inner.__cause__ or inner.__context__
    return str(error) if isinstance(error, HalationError) else telling_lines(f"{type(error).__name__}: {error}")
