from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from halation.cli.options import Tokenizer
from halation.limits import MAX_SAMPLES


def decode(
    latents: Annotated[Path, Argument(help="A file that `halation encode` wrote, or a folder of them.")],
    tokenizer: Tokenizer,
    out: Annotated[Path, Option(help="An .mp4 or .png file, or a folder.")],
    window: Annotated[int, Option(min=0, max=MAX_SAMPLES, help="Which of a clip's windows.")] = 0,
) -> None:
    """Turn latents back into video or pictures."""
    from halation.jobs.decode import decode_latents

    written = decode_latents(latents.expanduser(), tokenizer, out.expanduser(), window)
    print(f"Wrote {written[0] if len(written) == 1 else f'{len(written)} files to {out}'}")
