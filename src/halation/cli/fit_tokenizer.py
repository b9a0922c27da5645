from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from halation.cli.options import Fps
from halation.geometry import VAEShape, parse_size
from halation.limits import MAX_BATCH, MAX_FRAMES, MAX_STEPS


def fit_tokenizer(
    path: Annotated[Path, Argument(help="A dataset of any layout.")],
    out: Annotated[Path, Option(help="A new folder for the tokenizer.")],
    version: Annotated[Literal["2.1", "2.2"], Option(help="Wan 2.1 compresses space by 8, and 2.2 by 16.")] = "2.1",
    width: Annotated[int, Option(min=2, max=1024, help="Channels in the first stage.")] = 16,
    latent_channels: Annotated[int, Option(min=1, max=1024, help="Wan 2.1 has 16, and 2.2 has 48.")] = 8,
    size: Annotated[str, Option(help="The WIDTHxHEIGHT to fit at.")] = "32x32",
    frames: Annotated[int, Option(max=MAX_FRAMES, help="The length of a video window, 4n+1.")] = 9,
    fps: Fps = None,
    steps: Annotated[int, Option(min=1, max=MAX_STEPS, help="Optimizer steps.")] = 500,
    batch_size: Annotated[int, Option(min=1, max=MAX_BATCH, help="Frames in a step.")] = 18,
    lr: Annotated[float, Option(max=1, help="The peak learning rate.")] = 3e-3,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, help="Of the first weights, and of the batches.")] = 0,
) -> None:
    """Train a small Wan-shaped tokenizer on your own data, and save it in diffusers' layout."""
    from halation.jobs.fit_tokenizer import fit_tokenizer

    shape, out = VAEShape(version, width, width, latent_channels), out.expanduser()
    psnr = fit_tokenizer(
        path, out, shape, parse_size(size), frames=frames, fps=fps, steps=steps, batch_size=batch_size, lr=lr, seed=seed
    )
    print(f"The tokenizer is in {out}. It gives its training data back at {psnr:.1f} dB PSNR.")
