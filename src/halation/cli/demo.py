import sys
from pathlib import Path
from typing import Annotated

from typer import Option


def demo(out: Annotated[Path, Option(help="The run folder.")] = Path("runs/demo")) -> None:
    """Fit a tokenizer and train a DiT on handwritten digits, with no download."""
    from halation.jobs.demo import run_demo

    print(f"The sample grid is at {run_demo(out.expanduser())}")
    print(f"For more digits: {sys.executable} -m halation sample {out} --out {out / 'more'}")
