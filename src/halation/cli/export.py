from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from halation.cli.options import Ema, MovedBase, MovedTokenizer, Run
from halation.limits import MAX_STEPS, MAX_STRENGTH

DType = Literal["float32", "bfloat16", "float16"]
Format = Literal["diffusers", "comfyui"]


def export(
    run: Run,
    out: Annotated[Path, Option(help="A new or empty folder; with --format comfyui, any folder.")],
    ema: Ema = True,
    adapter: Annotated[bool, Option("--adapter", help="Write a LoRA run's adapter alone, unmerged.")] = False,
    format: Annotated[Format, Option(help="comfyui, with --adapter, writes a Wan adapter's file alone.")] = "diffusers",
    step: Annotated[
        int | None, Option(min=0, max=MAX_STEPS, help="A step that the run has kept. The newest by default.")
    ] = None,
    lora_strength: Annotated[
        float | None, Option(max=MAX_STRENGTH, help="Multiply the adapter's change, by -100 to 100.")
    ] = None,
    dtype: Annotated[DType | None, Option(help="By default each tensor's in the base, or else float32.")] = None,
    tokenizer: MovedTokenizer = None,
    base: MovedBase = None,
) -> None:
    """Write a run's checkpoint as safetensors, for diffusers or ComfyUI."""
    from halation.export.job import export_run

    comfyui = format == "comfyui"
    print(
        export_run(
            run, out, ema, adapter, dtype, tokenizer, base, comfyui=comfyui, step=step, lora_strength=lora_strength
        )
    )
