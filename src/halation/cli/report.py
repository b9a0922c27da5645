from pathlib import Path
from typing import Annotated

from typer import Argument

from halation.terminal import printable


def report(run: Annotated[Path, Argument(help="A run folder.")]) -> None:
    """Write report.html, one offline file with a run's curves, time, samples, skipped data and config."""
    from halation.training.report import write_report

    print(printable(f"Wrote {write_report(run)}"))
