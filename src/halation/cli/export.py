from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

DType = Literal["float32", "bfloat16", "float16"]


def export(
    run: Annotated[Path, Argument(help="A run folder.")],
    out: Annotated[Path, Option(help="A new or empty folder.")],
    ema: Annotated[bool, Option(help="Use the averaged weights, where the run has them.")] = True,
    adapter: Annotated[bool, Option("--adapter", help="Write a LoRA run's adapter alone, unmerged.")] = False,
    dtype: Annotated[DType | None, Option(help="By default each tensor's in the base, or else float32.")] = None,
    tokenizer: Annotated[str | None, Option(help="The run's tokenizer, if it has moved.")] = None,
    base: Annotated[str | None, Option(help="The model that the run started from, if it has moved.")] = None,
) -> None:
    """Write a run's newest checkpoint as safetensors, in diffusers' pipeline layout."""
    from halation.jobs.export.job import export_run

    print(export_run(run, out, ema, adapter, dtype, tokenizer, base))
