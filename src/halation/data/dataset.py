"""The samples of one or several sources, with the reason for each file that was skipped."""

import hashlib
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from halation.data.records import PROMPTS, Episode, Note, RobotSchema
from halation.data.samples import CutSamples, Sample
from halation.data.scan import Place, Scan
from halation.data.sources import DataSource
from halation.data.watching import Watch

# These are what a run needs of all samples at once. A sample with no class has the label -1.
COLUMNS = np.dtype(
    [
        ("fps", "<f8"),
        *((name, "<i4") for name in ("label", "group", "origin", "width", "height", "frames", "has_sound")),
    ]
)


@dataclass(eq=False)
class Dataset:
    sources: list[DataSource]
    layout: str
    found: Sequence[Sample]  # with their whole captions
    class_names: list[str]
    action_names: list[str]
    skipped: list[Note]
    notices: list[Note]
    scan: Scan
    watch: Watch | None = None  # set if the samples can be kept in an index
    costs: np.ndarray | None = None  # int64 [samples, 3], once a model has costed them
    cuts: dict[int, list[int]] = field(default_factory=dict)  # the characters that the model reads of long captions
    robot: RobotSchema | None = None

    def __len__(self) -> int:
        return len(self.found)

    @property
    def path(self) -> Path:
        return self.sources[0].path

    @property
    def samples(self) -> Sequence[Sample]:
        return CutSamples(self.found, self.cuts) if self.cuts else self.found

    @property
    def has_prompts(self) -> bool:
        """Whether a source has captions alone."""
        return PROMPTS in self.layout.split(", ")

    @property
    def too_long(self) -> list[int]:
        """These samples have no caption that the model can read."""
        return [index for index, lengths in self.cuts.items() if not any(lengths)]

    @cached_property
    def columns(self) -> np.ndarray:
        """Samples of one file share a group, and are held out together. Each robot episode is its own group.

        So is each segment, unless the run is a policy's and has more than one episode.
        """
        ids: dict[str | None, int] = {name: index for index, name in enumerate(self.class_names)}
        groups: dict[object, int] = {}
        chunked = self.found if any(source.framing.chunking for source in self.sources) else ()
        by_whole = len({(x.origin, x.record.part.whole) for x in chunked if isinstance(x.record.part, Episode)}) > 1

        def row(sample: Sample) -> tuple[float, ...]:
            source, part = sample.record.source, sample.record.part
            key = (source, part.whole if by_whole else part.name) if isinstance(part, Episode) else source
            group = groups.setdefault(key, len(groups))
            numbers = ids.get(sample.record.label, -1), group, sample.origin, *sample.size, sample.frames
            return round(sample.fps, 3), *numbers, sample.has_sound

        return np.fromiter(map(row, self.found), COLUMNS, len(self))

    @property
    def labels(self) -> np.ndarray:
        return self.columns["label"]

    @property
    def groups(self) -> np.ndarray:
        return self.columns["group"]

    @cached_property
    def shapes(self) -> np.ndarray:
        """Samples of one size and length share a number."""
        width, height, frames = (self.columns[name].astype(np.int64) for name in ("width", "height", "frames"))
        return (frames << 34) + (width << 17) + height

    @cached_property
    def fingerprint(self) -> str:
        """This hash changes with the samples, but not with their captions or the folder that holds them."""
        digest = hashlib.sha256(self.labels.astype(np.int64).tobytes())
        paths = {str(source.path) for source in self.sources}
        for sample in self.found:
            source, part = sample.record.source, sample.record.part
            digest.update(os.fsencode(f"{source.member if source.path in paths else self.scan.name(source)}\0"))
            digest.update("".join(file.head for _, file in sample.files).encode())
            if isinstance(part, Episode):
                digest.update(part.actions.tobytes() + part.state.tobytes())
            else:
                digest.update(repr(part and tuple(part)).encode())
        return digest.hexdigest()[:16]

    @property
    def places(self) -> list[Place]:
        """Describe the samples in their order, for a resumed run to compare with its own."""
        scan = self.scan
        lost = {scan.name(sample.record.source) for sample in self.found if sample.fault}
        kept = {each.name: each for each in scan.earlier_order if each.name in lost}

        def place(sample: Sample) -> Place:
            record = sample.record
            if sample.fault:  # The file may yet be restored.
                return kept[scan.name(record.source)]
            part = record.part.name if isinstance(record.part, Episode) else str(record.part or "")
            captions = zlib.crc32("\0".join(record.captions).encode(errors="surrogatepass"))
            mask = scan.files[scan.name(record.mask)].digest if record.mask else None
            return Place(scan.name(record.source), record.label, captions, mask, sample.origin, part)

        return list(map(place, self.found))

    def save_scan(self, path: Path) -> None:
        self.scan.save(path, self.places)
