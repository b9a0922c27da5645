"""From the `data` section to a rank's micro-batches."""

import logging
from pathlib import Path

from halation.data.batches import Batches, Sharing
from halation.data.cache import LatentCache, scan_path
from halation.data.dataset import Dataset, open_dataset
from halation.data.facts import costs_of
from halation.data.filling import fill_cache
from halation.data.latents import BatchEncoder
from halation.data.loading import Loader
from halation.data.order import SampleOrder
from halation.data.readers import RobotConfig
from halation.data.scan import Scan
from halation.errors import HalationError
from halation.geometry import check_size
from halation.jobs.first_format import CONTENTS_KEY, accepted_then
from halation.models.base import DiffusionModel
from halation.models.text_model import MakeRoom, TextModel
from halation.parallel.layout import Layout
from halation.parallel.world import World
from halation.tokenizer import WanTokenizer
from halation.training.checkpoints import Checkpoint
from halation.training.config import Config
from halation.training.run_folder import RunFolder

log = logging.getLogger(__name__)


def check_framing(config: Config, tokenizer: WanTokenizer) -> None:
    multiple, reason = tokenizer.spatial_compression_factor, "the tokenizer's compression"
    if config.model.kind == "dit":
        if config.data.frames != 1:
            raise HalationError(f"data.frames is {config.data.frames}, but a DiT trains on pictures; set it to 1")
        patch = config.model.patch_size
        multiple, reason = multiple * patch, f"the tokenizer's {multiple} times model.patch_size {patch}"
    buckets = config.data.framing.buckets
    for size in buckets:
        check_size(size, multiple, "data.size" if len(buckets) == 1 else "a bucket of data.size", reason)


def open_data(config: Config, run: RunFolder, checkpoint: Checkpoint | None, world: World) -> Dataset:
    """On a resume, a file that has gone bad keeps its place, or the order of all the others would change."""
    data, path = config.data, Path(config.data.path)
    scan = Scan(path, [run.scan, *([scan_path(Path(data.cache), path)] if data.cache else [])])
    stand_by = None
    if checkpoint:
        stand_by = accepted_then if CONTENTS_KEY in checkpoint.record["identity"] else scan.earlier
    return open_dataset(
        path,
        data.framing,
        needs="classes" if config.model.kind == "dit" else "captions",
        robot=None if data.robot == RobotConfig() else data.robot,
        scan=scan,
        digests=bool(data.cache),
        stand_by=stand_by,
        world=world,
    )


def sample_order(config: Config, dataset: Dataset) -> SampleOrder:
    return SampleOrder(
        len(dataset), config.data.held_out, config.data.global_batch_size, config.job.seed, dataset.groups
    )


def least_micro_batches(config: Config, dataset: Dataset, model: DiffusionModel, data_ranks: int) -> int:
    if model.packs_one_shape and len({(sample.size, sample.frames) for sample in dataset.samples}) > 1:
        return config.data.global_batch_size // data_ranks
    return config.trainer.grad_accum_iter


class Feed:
    def __init__(
        self, config: Config, dataset: Dataset, order: SampleOrder, model: DiffusionModel, layout: Layout
    ) -> None:
        data, parallel = config.data, config.parallel
        self._model, self._world, self._threads = model, layout.world, data.num_workers
        self._cache = LatentCache(Path(data.cache), model.tokenizer) if data.cache else None
        if self._cache:
            self._cache.check_apart_from(dataset)
        self.encoder = BatchEncoder(model.tokenizer, layout.sequence, parallel.vae_mode, parallel.vae_halo_latents)
        # Every sample is costed now, so that one that the model cannot take stops the run at its start.
        costs, needed = costs_of(dataset, model.cost), self.encoder.frames_needed
        loader = Loader(dataset, order.training, self._cache, model.sound_format, needed, costs, model.chances)
        accumulation = least_micro_batches(config, dataset, model, layout.data_ranks)
        sharing = Sharing(costs, model.token_budget, accumulation, layout.data_rank, layout.data_ranks, layout.sequence)
        self.batches = Batches(dataset, order, loader, sharing, data.num_workers, model.device)

    def encode_ahead(self, run: RunFolder, make_room: MakeRoom) -> None:
        """The captions, for a model with a text encoder, and whatever the latent cache lacks."""
        if isinstance(self._model, TextModel):
            captions = (caption for each in self.batches.dataset.samples for caption in each.record.captions)
            if self._cache and self._world.rank == 0:
                self._cache.prepare()
            folder = (self._cache.folder if self._cache else run.path) / "text"
            self._model.prepare_text(captions, folder, self._world, make_room)
        if self._cache is None:
            return
        dataset, tokenizer = self.batches.dataset, self._model.tokenizer
        filled = fill_cache(self._cache, dataset, tokenizer, self._world, threads=self._threads, check_values=False)
        if self._world.rank == 0:
            log.info("Latent cache: %d files reused, %d encoded.", len(filled.reused), len(filled.encoded))
            for path, reason in filled.failed:
                log.warning("%s could not be encoded: %s", path, reason)
