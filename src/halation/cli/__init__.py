"""The command line. Each command imports its job only when it runs, so that `--help` does not load torch."""

import atexit
import gc
import logging
import sys
from typing import Annotated

import typer

from halation.cli import (
    data,
    decode,
    demo,
    doctor,
    encode,
    eval,
    export,
    fit_tokenizer,
    halo,
    init,
    plan,
    report,
    sample,
    serve,
    train,
)
from halation.errors import HalationError
from halation.interrupts import end_on_second_signal
from halation.terminal import console, is_first_rank

app = typer.Typer(
    help="Train diffusion transformers on a fast, exact Wan video tokenizer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    doctor.doctor,
    data.data,
    init.init,
    plan.plan,
    train.train,
    sample.sample,
    eval.eval,
    serve.serve,
    report.report,
    encode.encode,
    decode.decode,
    fit_tokenizer.fit_tokenizer,
    export.export,
    halo.halo,
):
    app.command(short_help=command.__doc__)(command)  # whole, or the list would cut each one off


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib import metadata

        print(f"halation {metadata.version('halation')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the release, and exit.")
    ] = False,
) -> None:
    pass


class _ConsoleHandler(logging.Handler):
    """Prints through the console, which keeps messages clear of the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(f"{'warning: ' if record.levelno >= logging.WARNING else ''}{record.getMessage()}")


def main() -> None:
    # Full collections over the libraries' modules would take a quarter of the time to start and to exit.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    end_on_second_signal()
    log = logging.getLogger("halation")
    log.setLevel(logging.INFO if is_first_rank() else logging.WARNING)
    log.addHandler(_ConsoleHandler())
    log.propagate = False
    try:
        app(prog_name="halation")
    except HalationError as error:
        console.print(f"error: {error}")
        sys.exit(2)
