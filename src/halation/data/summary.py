"""Summarise what training would use of a dataset, as text and as JSON."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from halation.data.dataset import Dataset
from halation.data.episodes import ChunkSample
from halation.data.records import Episode, FrameSpan, Note
from halation.data.samples import TOO_LONG, Sample
from halation.errors import first_few

_KINDS_SHOWN = 8


def trimmed(dataset: Dataset) -> list[Note]:
    """List the samples of which training sees markedly less than the file holds."""
    notes = [Note(sample.name, reason) for sample in _used(dataset) for reason in _losses(sample)]
    for index, lengths in dataset.cuts.items():
        sample = dataset.found[index]
        for text, kept in zip(sample.record.captions, lengths, strict=True):
            if any(lengths) and kept < len(text):
                fate = f"is cut to {kept:,}" if kept else "is left out"
                notes.append(
                    Note(sample.name, f"a caption of {len(text):,} characters is too long for the model, and {fate}")
                )
    return notes


def skipped(dataset: Dataset) -> list[Note]:
    return dataset.skipped + [Note(dataset.found[index].name, TOO_LONG) for index in dataset.too_long]


def _used(dataset: Dataset) -> list[Sample]:
    return [sample for sample in dataset.samples if sample.fault != TOO_LONG]


def _losses(sample: Sample) -> Iterator[str]:
    part, stored, bound = sample.record.part, sample.file.probe.frames, sample.framing.frames
    if isinstance(part, FrameSpan) and part.stop > stored:
        yield f"its window runs past the file's {stored} frames, and ends with them"
    if isinstance(sample, ChunkSample):
        return
    windows = len(sample.starts)
    if windows == 1 and sample.frames < sample.length:
        cause = "the frame limit" if sample.frames == bound else "a clip has 4n+1 frames"
        yield f"only the first {sample.frames} of its {sample.length} frames are used ({cause})"
    elif windows == sample.framing.windows and (windows + 1) * sample.frames <= sample.length:
        yield f"{windows} windows use {windows * sample.frames} of its {sample.length} frames; more would use the rest"


def describe(dataset: Dataset, notes_shown: int | None = None) -> str:
    samples = _used(dataset)
    videos = [sample for sample in samples if sample.fps]
    rows = {
        "Samples": f"{len(samples)}: {len(videos)} of video, {len(samples) - len(videos)} of one frame",
        "Source sizes": _tally(f"{sample.file.probe.width}x{sample.file.probe.height}" for sample in samples),
        "Buckets": _tally(sample.size for sample in samples),
    }
    if videos:
        rows["Lengths"] = _spread([round(sample.length / sample.fps, 1) for sample in videos], "s")
        rows["Frames"] = _tally(sample.frames for sample in samples)
        rows["Frame rates"] = _tally(f"{sample.fps:.4g}" for sample in videos)
        rows["Windows"] = str(sum(len(sample.starts) for sample in videos))
        rows["With sound"] = str(sum(sample.has_sound for sample in videos))
    if captioned := [sample.record.captions for sample in samples if sample.record.captions]:
        lengths = [len(caption) for captions in captioned for caption in captions]
        rows["Captions"] = f"{len(captioned)} of {len(samples)} samples; {_spread(lengths, 'characters')}"
    else:
        rows["Captions"] = "none"
    counts = Counter(dataset.labels.tolist())
    classes = [f"{index}={name} ({counts[index]})" for index, name in enumerate(dataset.class_names)]
    rows["Classes"] = f"{len(classes)}: {first_few(classes, _KINDS_SHOWN)}" if classes else "none"
    if dataset.action_names:
        rows["Actions"] = f"{len(dataset.action_names)} columns: {first_few(dataset.action_names, _KINDS_SHOWN)}"
    if (robot := dataset.robot) and len(robot.cameras) > 1:
        rows["Cameras"] = ", ".join(robot.cameras)
    if robot and robot.state_names:
        rows["State"] = f"{len(robot.state_names)} columns: {first_few(robot.state_names, _KINDS_SHOWN)}"
    if masked := sum(sample.record.mask is not None for sample in samples):
        rows["Masks"] = f"{masked} of {len(samples)} samples"
    if len(dataset.sources) > 1:
        rows["Sources"] = first_few(_shares(dataset), _KINDS_SHOWN)

    paths = first_few(list(dict.fromkeys(str(source.path) for source in dataset.sources)), _KINDS_SHOWN)
    lines = [f"{paths} ({dataset.layout})", *(f"  {name:<13}{value}" for name, value in rows.items())]
    for title, notes in (("Skipped", skipped(dataset)), ("Trimmed", trimmed(dataset)), ("Notices", notices(dataset))):
        if notes:
            lines += [f"{title}: {len(notes)}", *(f"  {path}: {reason}" for path, reason in notes[:notes_shown])]
        if notes_shown is not None and len(notes) > notes_shown:
            lines.append(f"  and {len(notes) - notes_shown} more; `halation data` lists them all")
    return "\n".join(lines)


def _shares(dataset: Dataset) -> list[str]:
    counts = Counter(dataset.columns["origin"].tolist())
    weights = [source.share(counts[origin]) for origin, source in enumerate(dataset.sources)]
    shares = enumerate(zip(dataset.sources, weights, strict=True))
    return [
        f"{each.name} ({counts[origin]}, {weight / sum(weights):.0%} of the draws)" for origin, (each, weight) in shares
    ]


def notices(dataset: Dataset) -> list[Note]:
    found, some_captions = list(dataset.notices), any(sample.record.captions for sample in dataset.samples)
    for sample in _used(dataset):
        probe, fps = sample.file.probe, sample.framing.fps
        if some_captions and not sample.record.captions:
            found.append(Note(sample.name, "it has no caption, so a text model sees it with an empty one"))
        if fps and sample.frames > 1 and (own := probe.frames / probe.seconds) < 0.99 * fps:
            found.append(Note(sample.name, f"it has {own:.4g} frames a second, so at {fps:g} some are repeated"))
    return found


def as_json(dataset: Dataset) -> dict[str, Any]:
    labelled = zip(dataset.samples, dataset.labels.tolist(), strict=True)
    return {
        "layout": dataset.layout,
        "classes": dataset.class_names,
        "samples": [_sample_json(sample, label, dataset) for sample, label in labelled if sample.fault != TOO_LONG],
        "skipped": [note._asdict() for note in skipped(dataset)],
        "trimmed": [note._asdict() for note in trimmed(dataset)],
        "notices": [note._asdict() for note in notices(dataset)],
    }


def _sample_json(sample: Sample, label: int, dataset: Dataset) -> dict[str, Any]:
    record = sample.record
    return {
        "path": str(record.source),
        "part": record.part.name if isinstance(record.part, Episode) else record.part,
        "caption": next(iter(record.captions), None),
        "other_captions": record.captions[1:],
        "label": None if label < 0 else label,
        "frames": sample.frames,
        "width": sample.size.width,
        "height": sample.size.height,
        "fps": sample.fps or None,
        "windows": len(sample.starts),
        "mask": record.mask and str(record.mask),
        "source": dataset.sources[sample.origin].name or None,
    }


def _tally(values: Iterable[object]) -> str:
    return first_few([f"{value} ({count})" for value, count in Counter(values).most_common()], _KINDS_SHOWN)


def _spread(values: list[float] | list[int], unit: str) -> str:
    return f"{min(values):g} to {max(values):g} {unit}, median {statistics.median(values):g}"
