from pathlib import Path
from typing import Annotated

from typer import Argument


def train(
    config: Annotated[Path, Argument(help="A YAML file.")],
    overrides: Annotated[list[str] | None, Argument(help="key=value pairs, such as trainer.max_iter=1000.")] = None,
) -> None:
    """Train, or resume when the run folder holds a checkpoint."""
    from halation.jobs.train import train

    print(f"The run is in {train(config, overrides or ())}")
