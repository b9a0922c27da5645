import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from halation.cli.options import (
    AsJson,
    Camera,
    CaptionColumn,
    DataOrConfig,
    Encoding,
    Fps,
    FrameFolders,
    Frames,
    Overrides,
    Sizes,
    Windows,
    is_config,
)
from halation.errors import HalationError
from halation.limits import MAX_WORKERS
from halation.terminal import is_first_rank


def encode(
    path: DataOrConfig,
    overrides: Overrides = None,
    tokenizer: Annotated[
        str | None, Option(help="For a dataset, a Wan VAE: a file, a folder or a Hugging Face id.")
    ] = None,
    out: Annotated[
        Path | None, Option(help="The folder of latents, which serves as data.cache. A config may name it.")
    ] = None,
    size: Sizes = None,
    frames: Frames = None,
    fps: Fps = None,
    windows: Windows = None,
    camera: Camera = None,
    encoding: Encoding = None,
    caption_column: CaptionColumn = None,
    frame_folders: FrameFolders = False,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16", "float64"] | None,
        Option(help="As the run's tokenizer.dtype. By default float32 on a CPU, and bfloat16 on a GPU that has it."),
    ] = None,
    tuned: Annotated[
        bool | None,
        Option("--compile/--no-compile", help="Use the tuned tokenizer. By default, if the work repays it."),
    ] = None,
    num_workers: Annotated[int, Option(min=0, max=MAX_WORKERS, help="Threads that read ahead.")] = 2,
    as_json: AsJson = False,
) -> None:
    """Encode media to latents, passing over what the folder already holds. Ranks under torchrun share the work."""
    from halation.jobs.data import framing_of
    from halation.jobs.encode import encode_configured, encode_dataset

    keys = {"encoding": encoding, "caption_column": caption_column, "frame_folders": frame_folders}
    framed = {"size": size, "frames": frames, "fps": fps, "windows": windows, "camera": camera}
    if is_config(path, overrides, tokenizer=tokenizer, dtype=dtype, **framed, **keys):
        counts, out = encode_configured(path, overrides or [], out, tuned, num_workers)
    elif tokenizer is None or out is None:
        raise HalationError(
            f"{'--tokenizer' if tokenizer is None else '--out'} is required, unless the path is a config"
        )
    else:
        framing = framing_of(size, frames, fps, windows)
        counts = encode_dataset(path, framing, camera, tokenizer, dtype, out.expanduser(), tuned, num_workers, keys)
    if is_first_rank():
        print(json.dumps(counts) if as_json else f"{', '.join(f'{n} {kind}' for kind, n in counts.items())}: {out}")
