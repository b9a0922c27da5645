"""Open datasets of any layout: list and probe their files, and frame their samples."""

import hashlib
import math
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from halation.data.dataset import Dataset
from halation.data.episodes import episode_sample
from halation.data.framing import Framing
from halation.data.readers import RobotConfig, list_records
from halation.data.readers.lerobot_meta import is_lerobot
from halation.data.records import PROMPTS, Episode, Listing, Note, Reading, Record, RobotSchema
from halation.data.resuming import with_lost
from halation.data.samples import Sample
from halation.data.scan import Scan, Scanned
from halation.data.shots import last_mark
from halation.data.sources import DataSource
from halation.data.watching import Watch, folders_outside, sign_outside, sign_sources
from halation.errors import HalationError, first_few
from halation.media import Probe, Source

if TYPE_CHECKING:
    from halation.parallel.world import World

Needs = Literal["classes", "captions"] | None

_REASONS_SHOWN = 5
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}
_ASPECT_SLACK = 0.02
_PROMPT_FPS = 16.0  # Wan 2.1's, for prompts without data.fps


def open_dataset(path: Path, framing: Framing, reading: Reading | None = None, **options: Any) -> Dataset:
    return open_sources([DataSource(path, framing, reading or Reading())], **options)


def scan_of(sources: list[DataSource], kept_in: list[Path]) -> Scan:
    return Scan(sources[0].path, kept_in, {source.name: source.path for source in sources[1:]})


def open_sources(
    sources: list[DataSource],
    *,
    needs: Needs = None,
    clips_only: bool = False,
    robot: RobotConfig | None = None,
    scan: Scan | None = None,
    digests: bool = False,
    stand_by: Callable[[Source], Scanned | None] | None = None,
    keeps_lost: bool = False,
    watched: bool = False,
    world: "World | None" = None,
) -> Dataset:
    """On a resume, `stand_by` returns an unreadable file's earlier scan, so that the file keeps its place.

    With `keeps_lost`, so does a deleted one. `watched` prepares for storing the samples in an index.
    """
    scan, signature = scan or scan_of(sources, []), sign_sources(sources) if watched else 0
    robots = [is_lerobot(source.path) for source in sources]
    listings = [
        _listing(each, robot if has or not any(robots) else None, needs)
        for each, has in zip(sources, robots, strict=True)
    ]
    records = [record for listing in listings for record in listing.records]
    outside = folders_outside(sources, listings) if watched else []
    signature += sign_outside(outside)
    skipped, notices = [n for each in listings for n in each.skipped], [n for each in listings for n in each.notices]

    media = dict.fromkeys(
        each for record in records if record.picture is None for each in (*record.cameras, record.mask) if each
    )
    faults = scan.run(list(media), digests, world)
    for source, reason in faults.items():
        if former := stand_by and stand_by(source):
            scan.files[scan.name(source)] = former
            notices.append(
                Note(str(source), f"it has gone bad, and others stand in for it unless it is cached: {reason}")
            )
        else:
            skipped.append(Note(str(source), reason))

    samples: list[Sample] = []
    for origin, (each, listing) in enumerate(zip(sources, listings, strict=True)):
        before = len(samples)
        samples += _samples(listing.records, scan, each.framing, origin, needs == "classes", clips_only, skipped)
        notices += _late_marks(samples[before:]) if each.reading.has_shots else ()
        if listing.layout == PROMPTS and not each.framing.fps and each.framing.frames not in (None, 1):
            notices.append(Note(str(each.path), f"its clips are taken to have {_PROMPT_FPS:g} fps; set data.fps"))
        if len(samples) == before:
            own = [note for note in skipped if len(sources) == 1 or note.path.startswith(str(each.path.parent))]
            raise HalationError(
                f"{each.path} holds no usable {'video' if clips_only else 'picture or video'}{_listed(own)}"
            )
    if keeps_lost:
        samples = with_lost(samples, scan, sources, notices)
    if needs == "classes":
        skipped += _check_classes(samples, records, sources[0].path)
    if len(sources) > 1:
        skipped, notices = list(dict.fromkeys(skipped)), list(dict.fromkeys(notices))
    layout = ", ".join(dict.fromkeys(listing.layout for listing in listings))
    classes, actions = _class_names(listings, samples), _action_names(listings, sources)
    dataset = Dataset(sources, layout, samples, classes, actions, skipped, notices, scan)
    dataset.robot = _robot(listings, sources)
    if watched and all(map(_is_plain, samples)):
        keeps_places = any(sample.fault for sample in samples) or any(scan.name(each) in scan.files for each in faults)
        dataset.watch = Watch(outside, signature, list(faults), keeps_places)
    return dataset


def _listing(source: DataSource, robot: RobotConfig | None, needs: Needs) -> Listing:
    listing = list_records(source.path, robot, for_classes=needs == "classes", reading=source.reading)
    is_uncaptioned = listing.records and not any(record.captions for record in listing.records)
    if needs == "captions" and is_uncaptioned and not listing.action_names:
        raise HalationError(
            f"no sample in {source.path} has a caption, and this model learns from text. Put clip.txt beside each "
            "clip.mp4, add a metadata.csv with the columns file_name and caption, or set data.default_caption"
            + _listed(listing.notices + listing.skipped)
        )
    return listing


def _samples(
    records: list[Record],
    scan: Scan,
    framing: Framing,
    origin: int,
    needs_class: bool,
    clips_only: bool,
    skipped: list[Note],
) -> Iterator[Sample]:
    for record in records:
        file = scan.files.get(scan.name(record.source)) if record.picture is None else _held_in_memory(record, framing)
        if file is None:
            continue
        try:
            if needs_class and record.label is None:
                raise HalationError("it has no class; the layout is <class>/<picture>, or a table with a label column")
            if record.mask:
                _check_mask(record.mask, scan.files.get(scan.name(record.mask)), file.probe)
            if isinstance(record.part, Episode):
                sample = episode_sample(record, [file, *_other_files(record, scan)], framing, origin)
            else:
                sample = Sample.framed(record, file, framing, origin)
            if clips_only and sample.frames == 1:
                raise HalationError("it has fewer than 5 frames, which leaves image-to-video nothing to predict")
            yield sample
        except HalationError as error:
            skipped.append(Note(str(record.source), str(error)))


def _other_files(record: Record, scan: Scan) -> Iterator[Scanned]:
    for source in record.cameras[1:]:
        if (file := scan.files.get(scan.name(source))) is None:
            raise HalationError(f"its other camera, {source}, cannot be read")
        yield file


def _late_marks(samples: list[Sample]) -> Iterator[Note]:
    for sample in samples:
        if (last := max(map(last_mark, sample.record.captions), default=0)) * (sample.fps or 1e9) >= sample.length:
            yield Note(sample.name, f"it ends before its caption's mark at {last:g} s, so what follows is not read")


def _check_mask(mask: Source, file: Scanned | None, masked: Probe) -> None:
    if file is None:
        raise HalationError(f"its mask {mask} cannot be read")
    width, height = file.probe[:2]
    if abs(math.log(width * masked.height / (height * masked.width))) > _ASPECT_SLACK:
        raise HalationError(
            f"it is {masked.width}x{masked.height}, but its mask {mask} is {width}x{height}, of another shape"
        )


def _check_classes(samples: list[Sample], records: list[Record], path: Path) -> list[Note]:
    found = {sample.record.label for sample in samples if sample.record.label is not None}
    if {name.lower() for name in found} <= _SPLIT_NAMES:
        raise HalationError(f"the folders in {path} are splits, not classes; name one, such as {path / 'train'}")
    emptied = {record.label for record in records if record.label is not None} - found
    return [Note(str(path / name), "it holds no usable file, so it is not a class") for name in sorted(emptied)]


def _class_names(listings: list[Listing], samples: list[Sample]) -> list[str]:
    """Classes of one name are one class. Labels that are numbers stay the ids, and other names follow them."""
    numbered = max((listing.class_names or [] for listing in listings), key=len)
    found = {sample.record.label for sample in samples if sample.record.label is not None}
    return numbered + sorted(found.difference(numbered))


def _action_names(listings: list[Listing], sources: list[DataSource]) -> list[str]:
    robots = [
        (each.path, listing.action_names)
        for each, listing in zip(sources, listings, strict=True)
        if listing.action_names
    ]
    for path, names in robots[1:]:
        if names != robots[0][1]:
            raise HalationError(f"{path} has other action columns than {robots[0][0]}; a run must be of one robot")
    return robots[0][1] if robots else []


def _robot(listings: list[Listing], sources: list[DataSource]) -> RobotSchema | None:
    robots = [(each, listing.robot) for each, listing in zip(sources, listings, strict=True) if listing.robot]
    for each, robot in robots[1:]:
        if each.framing.chunking and robot._replace(opening_state=robots[0][1].opening_state) != robots[0][1]:
            raise HalationError(
                f"{each.path} has other cameras or another state than {robots[0][0].path}; a run must be of one robot"
            )
    return robots[0][1] if robots else None


def _is_plain(sample: Sample) -> bool:
    """An index holds no arrays."""
    return sample.record.picture is None and not isinstance(sample.record.part, Episode)


def still(width: int, height: int) -> Probe:
    return Probe(width=width, height=height, frames=1, seconds=0.0, has_sound=False, times=None)


def _held_in_memory(record: Record, framing: Framing) -> Scanned:
    assert record.picture is not None
    if record.is_prompt:  # It stands for a clip of the full length, in a bucket that its line chooses.
        sizes, frames = framing.buckets or [(1, 1)], framing.frames or 1
        size = sizes[zlib.crc32(record.source.member.encode()) % len(sizes)]
        seconds = frames / (framing.fps or _PROMPT_FPS) if frames > 1 else 0.0
        return Scanned(Probe(*size, frames, seconds, False, None), PROMPTS, PROMPTS, ())
    height, width = record.picture.shape
    digest = hashlib.sha256(b"%dx%d" % (width, height) + record.picture.tobytes()).hexdigest()[:32]
    return Scanned(still(width, height), digest, digest, ())


def _listed(notes: list[Note]) -> str:
    return "\n  " + first_few([": ".join(note) for note in notes], _REASONS_SHOWN, "\n  ") if notes else ""
