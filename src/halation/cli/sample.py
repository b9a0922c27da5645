from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from halation.errors import HalationError


def sample(
    run: Annotated[Path, Argument(help="A run folder.")],
    out: Annotated[Path, Option(help="The folder for <class id>_<k>.png.")],
    class_ids: Annotated[str | None, Option(help="Such as 0,1. Every class by default.")] = None,
    num: Annotated[int, Option(min=1, help="Pictures for each class.")] = 4,
    cfg_scale: Annotated[float, Option(help="Guidance; 1 for none.")] = 1.5,
    num_steps: Annotated[int, Option(min=1, help="Euler steps.")] = 50,
    seed: Annotated[int, Option(min=0)] = 0,
    ema: Annotated[bool, Option(help="Use the averaged weights, where the run has them.")] = True,
    tokenizer: Annotated[str | None, Option(help="The run's tokenizer, if it has moved.")] = None,
) -> None:
    """Write pictures from a run's newest checkpoint."""
    try:
        ids = None if class_ids is None else [int(part) for part in class_ids.split(",")]
    except ValueError:
        raise HalationError(f"--class-ids takes numbers with commas between, such as 0,1, not {class_ids!r}") from None
    from halation.jobs.sample import load_model, write_samples

    count = write_samples(load_model(run, tokenizer, ema), out, ids, num, cfg_scale, num_steps, seed)
    print(f"Wrote {count} pictures to {out}")
