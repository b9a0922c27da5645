"""The files in `samples/`, by step, as data URIs within a budget."""

import base64
import io
import json
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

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


class Gallery:
    def __init__(self, run: RunFolder) -> None:
        self._folder, self._captions = run.samples, run.path / _CAPTIONS
        self._pictures: dict[tuple[Path, int], tuple[str, bytes]] = {}  # by file and modification time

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
        captions, room, rows, shown = self._read_captions(), MOST_BYTES, {}, 0
        earlier, self._pictures = self._pictures, {}
        for step in _by_priority(sorted(by_step))[:MOST_STEPS]:
            figures = []
            for path in by_step[step][:_MOST_FILES_A_STEP]:
                if (media := self._read(path, earlier)) and len(media[1]) <= room:
                    room -= len(media[1])
                    figures.append(_figure(path.name, captions.get(path.name, ""), *media))
            if figures:
                heading = tag("h3", "Other files" if step == _NO_STEP else f"Step {step:,}")
                rows[step] = tag("div", heading, tag("div", *figures, class_="samples"), class_="card")
                shown += len(figures)
        total = sum(map(len, by_step.values()))
        rest = f"{shown:,} of the {total:,} files in samples/ are shown. The rest would not fit, or cannot be read."
        return join(note(rest) if shown < total else "", *(rows[step] for step in sorted(rows, reverse=True)))

    def _read(self, path: Path, earlier: dict[tuple[Path, int], tuple[str, bytes]]) -> tuple[str, bytes] | None:
        """A media type and the content."""
        try:
            status = path.stat()
            if path.suffix == ".mp4":
                return ("video/mp4", path.read_bytes()) if status.st_size <= _LARGEST_VIDEO else None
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


def _read_picture(path: Path) -> tuple[str, bytes]:
    with Image.open(path, formats=["PNG"]) as picture:
        picture.load()
        if path.stat().st_size <= _LARGEST_PNG:
            return "image/png", path.read_bytes()
        smaller, encoded = picture.convert("RGB"), io.BytesIO()
    smaller.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    smaller.save(encoded, "JPEG", quality=88)
    return "image/jpeg", encoded.getvalue()


def _figure(name: str, caption: str, kind: str, content: bytes) -> Html:
    source = f"data:{kind};base64,{base64.b64encode(content).decode()}"
    label = tag("figcaption", caption, tag("code", name))
    if kind == "video/mp4":
        return tag("figure", tag("video", src=source, controls="", loop="", playsinline=""), label)
    return tag("figure", tag("img", src=source, alt=name), label, class_="picture")
