"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from halation.errors import HalationError
from halation.limits import MAX_CFG_SCALE, MAX_CLIP_FRAMES, MAX_FPS, MAX_GIB, MAX_SAMPLES, MAX_SOLVER_STEPS

DataPath = Annotated[Path, Argument(help="A dataset of any layout, or one file.")]
DataOrConfig = Annotated[Path, Argument(help="A dataset of any layout, one file, or a run's YAML config.")]
Sizes = Annotated[
    str | None, Option(help="WIDTHxHEIGHT, a tier (256, 480, 720), or several with commas. Each file's own by default.")
]
Frames = Annotated[
    int | None, Option(max=MAX_CLIP_FRAMES, help="The most frames in a window, 4n+1. The whole clip by default.")
]
Fps = Annotated[float | None, Option(max=MAX_FPS, help="Retime video to this rate.")]
Windows = Annotated[
    int | None, Option(min=1, max=MAX_SAMPLES, help="The most windows of a clip, as data.windows; 32 by default.")
]
Camera = Annotated[str | None, Option(help="The camera of a LeRobot dataset.")]
Encoding = Annotated[str | None, Option(help="The encoding of text that is not Unicode, such as gbk.")]
CaptionColumn = Annotated[str | None, Option(help="The column or the JSON key that holds the captions.")]
FrameFolders = Annotated[bool, Option("--frame-folders", help="Read every folder of numbered pictures as a clip.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON alone.")]
Tokenizer = Annotated[str, Option(help="A Wan VAE: a file, a folder or a Hugging Face id.")]
Overrides = Annotated[list[str] | None, Argument(help="key=value pairs, such as trainer.max_iter=1000.")]

Hardware = Annotated[str | None, Option(help="A listed GPU, such as RTX4090 or H100. This machine by default.")]
Memory = Annotated[
    float | None, Option(max=MAX_GIB, help="The GiB that each device may use. All of its own by default.")
]
HostMemory = Annotated[
    float | None,
    Option(max=MAX_GIB, help="The GiB of host memory for each GPU. This machine's by default, unless a GPU is named."),
]

Run = Annotated[Path, Argument(help="A run folder.")]
Ema = Annotated[bool, Option(help="Use the averaged weights, where the run has them.")]
NumSteps = Annotated[
    int | None,
    Option(min=1, max=MAX_SOLVER_STEPS, help="By default a Wan variant's own, or else 50; 4 when a policy acts."),
]
CfgScale = Annotated[
    float | None,
    Option(
        max=MAX_CFG_SCALE,
        help="Guidance; 1 for none. By default a Wan variant's own, 5 with another pretrained base, or else 1.5.",
    ),
]
MovedTokenizer = Annotated[str | None, Option(help="The run's tokenizer, if it has moved.")]
MovedBase = Annotated[str | None, Option(help="The model that the run started from, if it has moved.")]
Renames = Annotated[
    list[str] | None, Option(help="KEY=FEATURE reads a key of the observations as a feature of the data. Repeatable.")
]


def parse_renames(pairs: list[str] | None) -> dict[str, str]:
    found = {pair: [part.strip() for part in pair.split("=")] for pair in pairs or ()}
    if odd := [pair for pair, parts in found.items() if len(parts) != 2 or not all(parts)]:
        raise HalationError(f"--rename takes KEY=FEATURE, such as wrist=observation.images.wrist, not {odd[0]!r}")
    return {parts[0]: parts[1] for parts in found.values()}


def is_config(path: Path, overrides: list[str] | None, **options: object) -> bool:
    """A config takes overrides and a dataset takes `options`, so refuse those that would do nothing."""
    if path.suffix.lower() not in (".yaml", ".yml") or path.expanduser().is_dir():
        if overrides:
            raise HalationError(f"{overrides[0]} would change a config, but {path} is a dataset; give one path")
        return False
    if given := [name for name, value in options.items() if value not in (None, False)]:
        raise HalationError(
            f"{path} is a config, which decides --{given[0].replace('_', '-')}; change it with key=value"
        )
    return True
