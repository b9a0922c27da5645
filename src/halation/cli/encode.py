import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from halation.cli.options import AsJson, Camera, DataPath, Fps, Frames, Sizes, Tokenizer, Windows
from halation.terminal import is_first_rank


def encode(
    path: DataPath,
    tokenizer: Tokenizer,
    out: Annotated[Path, Option(help="The folder of latents, which serves as data.cache.")],
    size: Sizes = None,
    frames: Frames = None,
    fps: Fps = None,
    windows: Windows = None,
    camera: Camera = None,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16", "float64"] | None,
        Option(help="As the run's tokenizer.dtype. By default float32 on a CPU, and bfloat16 on a GPU that has it."),
    ] = None,
    tuned: Annotated[
        bool | None,
        Option("--compile/--no-compile", help="Use the tuned tokenizer. By default, if the work repays it."),
    ] = None,
    num_workers: Annotated[int, Option(min=0, help="Threads that read ahead.")] = 2,
    as_json: AsJson = False,
) -> None:
    """Encode media to latents, passing over what the folder already holds. Ranks under torchrun share the work."""
    from halation.jobs.data import framing_of
    from halation.jobs.encode import encode_dataset

    framing = framing_of(size, frames, fps, windows)
    counts = encode_dataset(path, framing, camera, tokenizer, dtype, out.expanduser(), tuned, num_workers)
    if is_first_rank():
        print(json.dumps(counts) if as_json else f"{', '.join(f'{n} {kind}' for kind, n in counts.items())}: {out}")
