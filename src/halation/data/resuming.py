"""Compare a dataset with the one that a run stored, and keep the run's order when files have been lost."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from halation.data.dataset import Dataset
from halation.data.records import Note, Record
from halation.data.samples import Sample
from halation.data.scan import Scan, Scanned
from halation.data.sources import DataSource
from halation.errors import first_few

_MAX_LOST_SHARE = 0.1  # Beyond that it is another dataset. One file may always be lost.
_NAMES_SHOWN = 5


class Changes(NamedTuple):
    """Each field holds the names of files."""

    new: Sequence[str] = ()
    gone: Sequence[str] = ()
    changed: Sequence[str] = ()
    corrected: Sequence[str] = ()
    remasked: Sequence[str] = ()
    recaptioned: Sequence[str] = ()

    @property
    def alter_pixels(self) -> bool:
        return bool(self.changed or self.corrected or self.remasked)

    def describe(self, is_refusal: bool) -> list[str]:
        titles = {
            "changed": "changed (restore it, or delete it to go on without it)" if is_refusal else "changed",
            "corrected": "now read with converted colours, deinterlaced or cropped",
            "remasked": "with another mask",
        }
        kinds = self._asdict().items()
        return [
            f"{len(names)} {titles.get(kind, kind)}: {first_few(names, _NAMES_SHOWN)}" for kind, names in kinds if names
        ]


def with_lost(samples: list[Sample], scan: Scan, sources: list[DataSource], notices: list[Note]) -> list[Sample]:
    """Return `samples` in the run's order with a placeholder for each lost one, or unchanged if more has changed."""
    present: dict[str, deque[Sample]] = defaultdict(deque)
    for sample in samples:
        present[scan.name(sample.record.source)].append(sample)
    kept, lost = [], []
    for place in scan.earlier_order:
        if present[place.name]:
            kept.append(present[place.name].popleft())
        elif place.origin < len(sources) and (file := scan.earlier(source := scan.source(place.name))):
            record, framing = Record(source, label=place.label), sources[place.origin].framing
            kept.append(Sample.framed(record, file, framing, place.origin, "it is gone, or can no longer be used"))
            lost.append(kept[-1])
    if not lost or any(present.values()) or len(lost) > max(_MAX_LOST_SHARE * len(kept), 1):
        return samples
    for sample in lost:
        scan.files[scan.name(sample.record.source)] = sample.file
        notices.append(Note(sample.name, f"{sample.fault}; others stand in for it"))
    return kept


def changes(dataset: Dataset) -> Changes:
    """Find how the files differ from those of the run's stored scan. Without one, nothing is known."""
    scan = dataset.scan
    if not scan.earlier_order:
        return Changes()
    # A file that gives several samples is compared by the last of them.
    before = {place.name: place for place in scan.earlier_order}
    now = {place.name: (place, sample) for place, sample in zip(dataset.places, dataset.found, strict=True)}
    found: dict[str, list[str]] = defaultdict(list, gone=[name for name in before if name not in now])
    for name, (place, sample) in now.items():
        file, was = sample.file, scan.earlier(sample.record.source)
        if name not in before:
            found["new"].append(name)
        elif sample.fault:
            continue
        elif changed := [source for source, each in sample.files if _differ(scan.earlier(source), each)]:
            found["changed"] += map(scan.name, changed)
        elif was and file.probe.corrected != was.probe.corrected:
            found["corrected"].append(name)
        elif place.mask != before[name].mask:
            found["remasked"].append(name)
        elif before[name].captions not in (None, place.captions):
            found["recaptioned"].append(name)
    return Changes(**found)


def _differ(was: Scanned | None, now: Scanned) -> bool:
    return bool(was and (was.head != now.head or (was.digest and now.digest and was.digest != now.digest)))
