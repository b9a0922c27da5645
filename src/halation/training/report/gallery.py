"""The files in `samples/`, by step, as data URIs within a budget."""

import base64
import io
import json
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from halation import files
from halation.training.report.markup import Html, join, note, tag
from halation.training.run_folder import RunFolder

MOST_BYTES = 12 * 2**20  # of media, to which base64 adds a third
MOST_STEPS = 12
_MOST_FILES_A_STEP = 24
_LARGEST_VIDEO = 4 * 2**20
_LARGEST_PNG = 2**19  # A larger picture is shown as a JPEG.
_LONGEST_SIDE = 1600
_CAPTIONS = "sample_captions.jsonl"
_NO_STEP = -1


class _Media(NamedTuple):
    kind: str
    content: bytes


class Gallery:
    def __init__(self, run: RunFolder) -> None:
        self._folder, self._captions = run.samples, run.path / _CAPTIONS
        self._pictures: dict[tuple[Path, int], _Media] = {}  # by file and modification time

    def add_caption(self, name: str, caption: str) -> None:
        """Kept in the run folder, so that it outlives this process."""
        if caption and (self._folder / name).exists():
            with files.writing(self._captions), self._captions.open("a") as file:
                file.write(json.dumps({"file": name, "caption": caption}) + "\n")

    def render(self) -> Html:
        by_step: dict[int, list[Path]] = defaultdict(list)
        for path in sorted(self._folder.glob("[!.]*"), key=lambda path: (len(path.name), path.name)):
            if path.suffix in (".png", ".mp4") and path.is_file():
                found = re.search(r"_(\d{9})(?!\d)", path.stem)
                by_step[int(found[1]) if found else _NO_STEP].append(path)
        if not by_step:
            return note("There are none yet. The callbacks dit_image_sample and video_preview make them.")
        steps = _by_priority(sorted(by_step))[:MOST_STEPS]
        figures = self._figures([path for step in steps for path in by_step[step][:_MOST_FILES_A_STEP]])
        cards = []
        for step in sorted(steps, reverse=True):
            if shown := [figures[path] for path in by_step[step] if path in figures]:
                heading = tag("h3", "Other files" if step == _NO_STEP else f"Step {step:,}")
                cards.append(tag("div", heading, tag("div", *shown, class_="samples"), class_="card"))
        total = sum(map(len, by_step.values()))
        rest = f"{len(figures)} of the {total:,} files in samples/ are shown. The rest do not fit, or cannot be read."
        return join(note(rest) if len(figures) < total else "", tag("div", *cards, class_="wide"))

    def _figures(self, paths: list[Path]) -> dict[Path, Html]:
        """Of those that fit. Pictures go first, or one step's videos could crowd out every other step."""
        captions, room, figures = self._read_captions(), MOST_BYTES, {}
        earlier, self._pictures = self._pictures, {}
        for path in sorted(paths, key=lambda path: path.suffix == ".mp4"):
            if (media := self._read(path, room, earlier)) and len(media.content) <= room:
                room -= len(media.content)
                figures[path] = _figure(path.name, captions.get(path.name, ""), media)
        return figures

    def _read(self, path: Path, room: int, earlier: dict[tuple[Path, int], _Media]) -> _Media | None:
        try:
            status = path.stat()
            if path.suffix == ".mp4":
                return _Media("video/mp4", path.read_bytes()) if status.st_size <= min(room, _LARGEST_VIDEO) else None
            key = path, status.st_mtime_ns
            self._pictures[key] = earlier.get(key) or _read_picture(path)
            return self._pictures[key]
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):  # Pillow raises all of these.
            return None

    def _read_captions(self) -> dict[str, str]:
        captions = {}
        for line in self._captions.read_bytes().splitlines() if self._captions.exists() else ():
            with suppress(ValueError, LookupError, TypeError):  # A kill can cut a line short.
                entry = json.loads(line)
                captions[entry["file"]] = str(entry["caption"])
        return captions


def _by_priority(steps: list[int]) -> list[int]:
    """The last, the first, and then those that halve the gaps, so that any number of them spans the run."""
    last = len(steps) - 1
    places = [last, 0, *(last * part // parts for parts in (2, 4, 8, 16, 32) for part in range(parts - 1, 0, -2))]
    return [steps[place] for place in dict.fromkeys(places)]


def _read_picture(path: Path) -> _Media:
    with Image.open(path, formats=["PNG"]) as picture:
        picture.load()
        if path.stat().st_size <= _LARGEST_PNG:
            return _Media("image/png", path.read_bytes())
        smaller, encoded = picture.convert("RGB"), io.BytesIO()
    smaller.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    smaller.save(encoded, "JPEG", quality=88)
    return _Media("image/jpeg", encoded.getvalue())


def _figure(name: str, caption: str, media: _Media) -> Html:
    source = f"data:{media.kind};base64,{base64.b64encode(media.content).decode()}"
    label = tag("figcaption", caption, tag("code", name))
    if media.kind == "video/mp4":
        return tag("figure", tag("video", src=source, controls="", loop="", playsinline=""), label)
    return tag("figure", tag("img", src=source, alt=name), label, class_="picture")
