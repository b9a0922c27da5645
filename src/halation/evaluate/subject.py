"""A run's model beside the data that it was trained on, opened without writing anything."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from halation.data.config import DataConfig
from halation.data.costs import settle_costs
from halation.data.dataset import Dataset
from halation.data.opening import open_dataset
from halation.data.order import SampleOrder
from halation.data.records import Reading
from halation.data.sources import DataSource
from halation.errors import HalationError
from halation.evaluate.sets import Real
from halation.files import rebased
from halation.models.denoiser import Denoiser
from halation.parallel.layout import Layout
from halation.parallel.world import World
from halation.run.config import Config
from halation.run.data import check_sources, open_data
from halation.run.feed import Feed
from halation.run.first_format import CONTENTS_KEY, contents_then
from halation.run.reading import change_data_paths
from halation.run.revisions import sample_order, stored_revision
from halation.run.saved import Saved, open_saved
from halation.sections import validate
from halation.terminal import progress
from halation.training.run_folder import RunFolder


@dataclass(frozen=True)
class Subject:
    saved: Saved
    is_averaged: bool
    config: Config
    dataset: Dataset
    order: SampleOrder
    reals: Dataset  # what its samples are compared with

    def load_model(self, imitated: Sequence[Real] = ()) -> Denoiser:
        """Return the model with embeddings for the captions of the held-out samples and of those that it imitates."""
        held_out = [(self.dataset.samples[index], seed) for index, seed in self.order.held_out]
        prompts = [(sample.name, sample.view(seed).caption) for sample, seed in held_out]
        prompts += [(sample.name, view.caption) for sample, view, _ in imitated]
        return self.saved.load(self.is_averaged, prompts=prompts)

    def held_out_loss(self, model: Denoiser) -> tuple[float | None, int]:
        """Return the loss on the samples and noise of the run's own validation, and how many samples could be read."""
        losses, objective = [torch.empty(0)], self.saved.load_objective(model)
        feed = Feed(self.config, self.dataset, self.order, objective, Layout())
        with objective.evaluating(), progress("Held-out loss", len(self.order.held_out)) as advance:
            for micro in feed.batches.held_out():
                latents, _ = feed.encoder.encode(micro)
                losses.append(objective.held_out(micro.batch, latents)["sample_losses"][micro.drawn].cpu())
                advance()
        joined = torch.cat(losses).double()
        if not joined.isfinite().all():
            raise HalationError(
                f"the held-out loss at step {self.saved.step} is non-finite; check the data and the tokenizer"
            )
        return float(joined.mean()) if len(joined) else None, len(joined)


def open_run(
    run: Path,
    ema: bool = True,
    data: Path | None = None,
    tokenizer: str | None = None,
    base: str | None = None,
    reference: Path | None = None,
) -> Subject:
    saved = open_saved(run, tokenizer, base)
    if saved.checkpoint is None:
        raise HalationError(f"{run} is an export, which does not know its data; name the run folder that it came from")
    config, folder = _config(saved, data), RunFolder(saved.path)
    saved.check_base()
    sources = check_sources(config, saved.tokenizer(exact=True))
    try:
        dataset = open_data(config, folder, saved.checkpoint, World(), sources)
        _check_same_data(saved.identity, dataset)
    except HalationError as error:
        raise HalationError(f"{error}\nIf the run's data has moved, name it with --data.") from error
    if config.model.data_needs().condition == "captions":  # The run skipped or cut those that are too long.
        settle_costs(dataset, saved.build().cost, config.data.long_captions)
    order = sample_order(config, dataset, stored_revision(saved.checkpoint))
    reals = _open_reference(reference.expanduser(), sources[0], saved) if reference else dataset
    if reals.has_prompts:
        raise HalationError(f"{reals.path} holds prompts alone; name captioned clips to compare with as --reference")
    return Subject(saved, ema and saved.has_average, config, dataset, order, reals)


def _open_reference(path: Path, like: DataSource, saved: Saved) -> Dataset:
    """Its samples get the size, the length and the frame rate of the run's own."""
    model = saved.config.model
    if model.data_needs().condition != "captions":
        raise HalationError("--reference is for a model of text, which can imitate any captions; leave it out")
    reading = Reading(caption_prefix=like.reading.caption_prefix, has_shots=like.reading.has_shots)
    return open_dataset(path, like.framing, reading, needs="captions", clips_only=model.end_frames() > 0)


def _config(saved: Saved, data: Path | None) -> Config:
    """Drop the cache, which may be gone, and take a sample at a time, since one device stands in for any number."""
    config, values = saved.config, saved.config.data.model_dump()
    change_data_paths(values, lambda path: rebased(path, config.job.path_local, saved.path))
    if data:  # It takes the place of the dataset, or of the folder that holds all the sources.
        was, now = os.path.commonpath([each["path"] for each in values["sources"] or [values]]), data.expanduser()
        change_data_paths(values, lambda path: rebased(path, was, now))
    alone = {
        "data": validate(DataConfig, values | {"cache": None, "global_batch_size": 1, "allow_changes": False}),
        "trainer": config.trainer.model_copy(update={"grad_accum_iter": 1}),
    }
    return config.model_copy(update=alone)


def _check_same_data(identity: dict[str, Any], dataset: Dataset) -> None:
    """Other files would be split otherwise, and the model would have been trained on the "held-out" samples."""
    if CONTENTS_KEY in identity:
        is_same = identity[CONTENTS_KEY] == contents_then(dataset)
    else:
        is_same = identity["data.path (files)"] == dataset.fingerprint
    if not is_same:
        raise HalationError(f"{dataset.path} does not hold the samples that the run was trained on")
