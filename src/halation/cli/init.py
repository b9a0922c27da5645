from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from halation.cli.options import DataPath, Hardware, HostMemory, Memory
from halation.limits import MAX_CLIP_FRAMES
from halation.terminal import printable


def init(
    data: DataPath,
    model: Annotated[
        list[str],
        Option(help="A folder, a Hugging Face id, a variant's name or a single file. Repeat it for two experts."),
    ],
    out: Annotated[Path, Option(help="The YAML file to write. It must not exist.")],
    overrides: Annotated[list[str] | None, Argument(help="key=value pairs to write, such as model.expert=low.")] = None,
    hardware: Hardware = None,
    memory: Memory = None,
    host_memory: HostMemory = None,
    size: Annotated[str | None, Option(help="As data.size. By default the model's own, or the clips' if less.")] = None,
    frames: Annotated[
        int | None, Option(max=MAX_CLIP_FRAMES, help="As data.frames, with a default like that of --size.")
    ] = None,
) -> None:
    """Write a LoRA config for a dataset and a model that fits a GPU."""
    from halation.jobs.init import init

    print(printable(init(data, model, out, overrides or (), hardware, memory, host_memory, size, frames)))
