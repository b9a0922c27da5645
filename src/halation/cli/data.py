import json
from pathlib import Path
from typing import Annotated

from typer import Option

from halation.cli.options import AsJson, Camera, DataPath, Fps, Frames, Sizes, Windows
from halation.errors import HalationError
from halation.terminal import console, printable


def data(
    path: DataPath,
    size: Sizes = None,
    frames: Frames = None,
    fps: Fps = None,
    windows: Windows = None,
    camera: Camera = None,
    sheet: Annotated[Path | None, Option(help="Write a contact sheet of what the model will see to this PNG.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what training would use, and the reason for each file that it would skip or trim."""
    from halation.data import summary
    from halation.data.sheet import contact_sheet
    from halation.jobs.data import framing_of, open_any
    from halation.media import write_png

    if sheet and sheet.suffix.lower() != ".png":
        raise HalationError(f"the contact sheet is a PNG; name it {sheet}.png")
    if sheet and sheet.expanduser().resolve().is_relative_to(path.expanduser().resolve()):
        raise HalationError(f"{sheet} would become a sample of {path}; put the sheet outside the dataset")
    dataset = open_any(path, framing_of(size, frames, fps, windows), camera)
    print(json.dumps(summary.as_json(dataset)) if as_json else printable(summary.describe(dataset)))
    if sheet:
        write_png(sheet.expanduser(), contact_sheet(dataset))
        console.print(f"The contact sheet is at {sheet}")
    elif not as_json:
        console.print("To see the samples as the model will, add --sheet sheet.png")
