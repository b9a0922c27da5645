"""From the `data` section to a rank's micro-batches."""

import logging
from collections.abc import Iterable
from contextlib import ExitStack, nullcontext
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

from halation.data.batches import Batches, Sharing
from halation.data.cache import LatentCache
from halation.data.costs import settle_costs
from halation.data.dataset import Dataset
from halation.data.end_frames import EndFrames
from halation.data.filling import Filled, fill_cache
from halation.data.latents import BatchEncoder
from halation.data.loading import Loader
from halation.data.order import SampleOrder
from halation.errors import HalationError
from halation.geometry import TEMPORAL_FACTOR, Size
from halation.models.conditions import Captioned, MakeRoom
from halation.models.denoiser import Denoiser
from halation.objectives.base import MODEL, Objective
from halation.parallel.layout import Layout
from halation.run.config import Config
from halation.training.run_folder import RunFolder

log = logging.getLogger(__name__)


def least_micro_batches(config: Config, dataset: Dataset, model: Denoiser, data_ranks: int) -> int:
    if model.packs_one_shape and np.ptp(dataset.shapes):
        return config.data.global_batch_size // data_ranks
    return config.trainer.grad_accum_iter


def check_data_suits(dataset: Dataset, objective: Objective, data_ranks: int) -> None:
    if objective.calls_by_block and data_ranks > 1 and len(lengths := np.unique(dataset.columns["frames"])) > 1:
        raise HalationError(
            f"the samples have from {lengths[0]} to {lengths[-1]} frames, and ranks that roll out clips of different "
            "lengths would fall out of step; set data.frames to one length that every sample has"
        )
    if objective.reads_pixels and dataset.has_prompts:
        raise HalationError(
            "the data has a file of prompts alone, which serves only objective.kind=dmd, and that only if no first "
            "frame is given; name a folder or a table of pictures or video"
        )


def _zeros(channels: int, factor: int, size: Size, frames: int) -> torch.Tensor:
    return torch.zeros(channels, 1 + frames // TEMPORAL_FACTOR, size.height // factor, size.width // factor)


class Feed:
    def __init__(
        self, config: Config, dataset: Dataset, order: SampleOrder, objective: Objective, layout: Layout
    ) -> None:
        check_data_suits(dataset, objective, layout.data_ranks)
        data, parallel, model = config.data, config.parallel, objective.models[MODEL]
        self._reads_pixels = objective.reads_pixels
        self._model, self._world, self._threads = model, layout.world, data.num_workers
        self._cache = LatentCache(Path(data.cache), model.tokenizer) if data.cache else None
        if self._cache:
            self._cache.check_apart_from(dataset)
        self._ends, self._is_fixed = None, data.framing.is_fixed
        if model.end_frames:
            folder = self._cache.folder if self._cache else None
            self._ends = EndFrames(model.end_frames, model.tokenizer, model.image_encoder, folder)
        self.encoder = BatchEncoder(
            model.tokenizer, layout.sequence, parallel.vae_mode, parallel.vae_halo_latents, self._ends
        )
        costs, needed = settle_costs(dataset, model.cost, data.long_captions), self.encoder.frames_needed
        blank = (
            None
            if self._reads_pixels
            else partial(_zeros, model.tokenizer.latent_ch, model.tokenizer.spatial_compression_factor)
        )
        loader = Loader(
            dataset, order.training, self._cache, model.sound_format, needed, costs, model.chances, self._ends, blank
        )
        accumulation = least_micro_batches(config, dataset, model, layout.data_ranks)
        sharing = Sharing(costs, model.token_budget, accumulation, layout.data_rank, layout.data_ranks, layout.sequence)
        self.batches = Batches(dataset, order, loader, sharing, data.num_workers, model.device)

    def encode_ahead(self, models: Iterable[Denoiser], run: RunFolder, make_room: MakeRoom) -> None:
        """Embed the captions for each of the models' encoders, and encode whatever the caches lack."""
        dataset, world, ends = self.batches.dataset, self._world, self._ends
        folder = self._cache.folder if self._cache else run.path
        with ExitStack() as stack:
            keep_room = cache(lambda: stack.enter_context(make_room()))  # The network is read again only once.
            for model, name, embeddings in ((x, *each) for x in models for each in x.embeddings.items()):
                if self._cache and world.rank == 0:
                    self._cache.prepare()
                captions = (Captioned(each.name, text) for each in dataset.samples for text in each.record.captions)
                texts = (Captioned(each.name, text) for each in captions for text in model.texts_of(*each))
                embeddings.prepare(texts, folder / name, world, lambda: nullcontext(keep_room()))
            if ends and ends.encoder and self._is_fixed:
                self._report("Image features", ends.fill_features(folder, dataset, world, self._threads, keep_room))
        if ends and ends.encoder and not self._is_fixed:
            if world.rank == 0:
                message = "Random windows and crops cannot be cached, so the image encoder stays loaded (%.1f GiB)."
                log.warning(message, ends.encoder.weight_bytes() / 2**30)
            ends.encoder.load()
        if self._cache and self._reads_pixels:
            tokenizer = self._model.tokenizer
            filled = fill_cache(self._cache, dataset, tokenizer, world, threads=self._threads, check_values=False)
            self._report("Latent cache", filled)
            if ends:
                self._report("Condition latents", ends.fill_latents(dataset, world, self._threads))

    def _report(self, name: str, filled: Filled) -> None:
        if self._world.rank == 0:
            log.info("%s: %d files reused, %d encoded.", name, len(filled.reused), len(filled.encoded))
            for path, reason in filled.failed:
                log.warning("%s could not be encoded: %s", path, reason)
