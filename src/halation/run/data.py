"""Open the datasets that a config names, from the run's index if that is still current."""

import hashlib
import json
import logging
from dataclasses import replace
from pathlib import Path

from halation import files
from halation.data import summary
from halation.data.cache import scan_path
from halation.data.dataset import Dataset
from halation.data.framing import DEFAULT_WINDOWS, Chunking
from halation.data.index import Index, load_index, save_index
from halation.data.opening import open_sources, scan_of
from halation.data.readers import RobotConfig
from halation.data.readers.lerobot_meta import is_lerobot
from halation.data.sources import DataSource
from halation.errors import HalationError
from halation.families import FAMILIES
from halation.geometry import TIERS, check_size, parse_size
from halation.parallel.world import World
from halation.run.config import Config
from halation.run.first_format import CONTENTS_KEY, accepted_then
from halation.run.revisions import stored_revision
from halation.tokenizer import WanTokenizer
from halation.training.checkpoints import Checkpoint
from halation.training.run_folder import RunFolder

_NOTES_SHOWN = 5

log = logging.getLogger(__name__)


def check_sources(config: Config, tokenizer: WanTokenizer) -> list[DataSource]:
    """Return the sources, with the buckets of a tier rounded to fit the model. A size that is spelt out must fit."""
    data, needs, family = config.data, config.model.data_needs(), FAMILIES.get(config.model_kind)
    multiples = []
    for number, source in enumerate(data.listed):
        size_key, frames_key = (
            f"data.sources.{number}.{key}" if getattr(source, key) else f"data.{key}" for key in ("size", "frames")
        )
        if (frames := source.frames or data.frames) != 1 and not needs.video:
            name = f"a {family.title}" if family else config.model_kind
            raise HalationError(f"{frames_key} is {frames}, but {name} trains on pictures; set it to 1")
        if frames == 1 and config.model.end_frames():
            raise HalationError(f"{frames_key} is 1, but an image-to-video model trains on clips; set it to 5 or more")
        multiples.append(_check_sizes(config, tokenizer, str(source.size or data.size).split(","), size_key))
    sources = zip(data.to_sources(), multiples, strict=True)
    chunking = _chunking(config)
    chosen = [each._replace(framing=replace(each.framing, multiple=n, chunking=chunking)) for each, n in sources]
    chosen = [each._replace(reading=each.reading._replace(has_shots=needs.shots)) for each in chosen]
    captioning = data.default_caption or any(
        each.reading.caption_prefix or each.reading.caption_column for each in chosen
    )
    if captioning and needs.condition == "classes":
        raise HalationError("this model learns from classes; remove caption_prefix, default_caption and caption_column")
    return chosen


def _chunking(config: Config) -> Chunking | None:
    """A robot with one camera and nothing more keeps whole windows, unless the model asks for chunks."""
    data, robot, needs = config.data, config.data.robot, config.model.data_needs()
    if robot.chunk_keys and not needs.chunks:
        raise HalationError(f"data.robot.{robot.chunk_keys[0]} is for a model that learns actions; remove it")
    if not (needs.policy or (needs.chunks and robot.actions and (robot.chunk_keys or len(robot.cameras) > 1))):
        return None
    for frames in (source.frames or data.frames for source in data.listed if _may_be_robot(Path(source.path))):
        if frames <= robot.history:
            raise HalationError(
                f"data.frames is {frames}, which leaves no action after data.robot.history, {robot.history}; "
                f"set it to {robot.history + 8} for chunks of 8 actions"
            )
    if data.windows not in (DEFAULT_WINDOWS, None) and len(data.listed) == 1:
        raise HalationError("a policy's windows start at every data.robot.stride frames; remove data.windows")
    return Chunking(robot.history, robot.stride, needs.future)


def _may_be_robot(path: Path) -> bool:
    return is_lerobot(path) or not path.exists()  # A plan needs no data.


def _check_sizes(config: Config, tokenizer: WanTokenizer, texts: list[str], key: str) -> int:
    """Return the number that must divide the sides."""
    multiple, reason = tokenizer.spatial_compression_factor, "the tokenizer's compression"
    # A published model's list of sizes may hold one that it cannot take. The model refuses a sample that falls there.
    is_lenient = config.base and len(texts) > 1 and TIERS.keys().isdisjoint(texts)
    if (patch := config.model.data_needs().size_multiple) > 1 and not is_lenient:
        name = "model.patch_size" if "patch_size" in type(config.model).model_fields else "the model's patch of"
        multiple, reason = multiple * patch, f"the tokenizer's {multiple} times {name} {patch}"
    for size in (parse_size(text) for text in texts if text not in TIERS):
        check_size(size, multiple, key if len(texts) == 1 else f"a bucket of {key}", reason)
    return multiple


def open_data(
    config: Config,
    run: RunFolder,
    checkpoint: Checkpoint | None,
    world: World,
    sources: list[DataSource] | None = None,
    *,
    digests: bool = False,
    watched: bool = False,
) -> Dataset:
    """On a resume, a file that has gone bad keeps its place, or the order of all the others would change.

    A caller that uses the samples' sizes passes the `sources` that `check_sources` gives.
    """
    data, sources, number = config.data, sources or config.data.to_sources(), _revision_number(checkpoint)
    in_cache = [scan_path(Path(data.cache), sources[0].path)] if data.cache else []
    scan, stand_by = scan_of(sources, [run.scan_of(number), run.scan_of(number + 1), *in_cache]), None
    if checkpoint:
        stand_by = accepted_then if CONTENTS_KEY in checkpoint.record["identity"] else scan.earlier
    return open_sources(
        sources,
        needs=config.model.data_needs().condition,
        clips_only=config.model.end_frames() > 0,
        robot=None if data.robot == RobotConfig() else data.robot,
        scan=scan,
        digests=digests,
        stand_by=stand_by,
        keeps_lost=checkpoint is not None and not data.allow_changes,
        watched=watched,
        world=world,
    )


class RunData:
    """A training run's dataset, and the files in which the run keeps it."""

    def __init__(
        self, config: Config, run: RunFolder, checkpoint: Checkpoint | None, world: World, sources: list[DataSource]
    ) -> None:
        self._config, self._run, self._world, self._sources = config, run, world, sources
        index = load_index(run.index, self._key(_revision_number(checkpoint)), sources)
        if index and not checkpoint and index.dataset.watch and index.dataset.watch.keeps_places:
            index = None
        self._index = index if all(world.gather(bool(index and (world.rank or index.is_current())))) else None
        if self._index:
            self.dataset = self._index.dataset
        else:
            self.dataset = open_data(config, run, checkpoint, world, sources, digests=True, watched=world.rank == 0)

    @property
    def is_indexed(self) -> bool:
        return self._index is not None

    def record(self, revision: int) -> None:
        """Store the data and tell the user of it. Every rank must call this, and then shares the index's memory."""
        run, dataset, is_stored = self._run, self.dataset, False
        if self._world.rank == 0:
            index = self._index or self._store(revision)
            log.log(logging.WARNING if index.has_faults else logging.INFO, "%s", index.summary)
            is_stored = not self._index and dataset.watch is not None
        if self._world.gather(is_stored)[0] and (stored := load_index(run.index, self._key(revision), self._sources)):
            dataset.found, dataset.columns, dataset.scan = (
                stored.dataset.found,
                stored.dataset.columns,
                stored.dataset.scan,
            )
            dataset.skipped, dataset.notices = [], []

    def _store(self, revision: int) -> Index:
        run, dataset = self._run, self.dataset
        with files.writing(run.index):
            run.index.unlink(missing_ok=True)  # It must never outlast the scan that it was made with.
        dataset.save_scan(run.scan_of(revision))
        if (skipped := summary.skipped(dataset)) or run.skipped.exists():
            files.write_text(run.skipped, "".join(f"{path}: {reason}\n" for path, reason in skipped))
        has_faults = bool(skipped or dataset.cuts or summary.notices(dataset))
        index = Index(dataset, summary.describe(dataset, _NOTES_SHOWN), has_faults)
        if dataset.watch:
            save_index(run.index, index, self._key(revision))
        return index

    def _key(self, revision: int) -> str:
        config, data = self._config, self._config.data
        model = config.model.model_dump(mode="json", exclude={"activation_checkpointing", "offload"})
        settings = [
            revision,
            repr((self._sources, data.robot)),
            data.long_captions,
            data.allow_changes,
            config.model_kind,
            model,
        ]
        return hashlib.sha256(json.dumps(settings).encode()).hexdigest()


def _revision_number(checkpoint: Checkpoint | None) -> int:
    return revision.number if checkpoint and (revision := stored_revision(checkpoint)) else 0
