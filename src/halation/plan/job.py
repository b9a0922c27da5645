"""Build what training would build from a config, with fake tensors for its weights."""

import math
from collections import Counter
from collections.abc import Sequence
from copy import copy
from typing import Self

import numpy as np

from halation.callbacks import Callback, MFUCallback
from halation.callbacks.sampling import SamplingCallback
from halation.data.costs import settle_costs
from halation.data.dataset import Dataset
from halation.data.facts import gather_facts
from halation.data.order import SampleOrder
from halation.data.packing import pack
from halation.data.samples import Sample
from halation.flops import Work
from halation.models.checkpointing import CheckpointingConfig
from halation.models.config import FineTuneConfig
from halation.models.materialize import check_memory_settings
from halation.parallel.layout import check_fit
from halation.plan.inputs import Drawn, Pack, cost_of, find_dataset, pixel_bytes, tokens_of
from halation.plan.machine import Machine
from halation.plan.network import Network, Traced, bytes_of
from halation.plan.tokenizer import ENTRY_HEADER_BYTES, Encoding, find_shape, windows_of
from halation.run.callbacks import build_callbacks
from halation.run.config import Config
from halation.run.data import check_sources
from halation.run.feed import check_data_suits, least_micro_batches
from halation.run.model import build_model, build_objective
from halation.run.pretrained import check_shape, open_pipeline
from halation.run.revisions import sample_order
from halation.training.optimizer import state_bytes

_MOST_DRAWS, _MOST_STEPS = 8192, 256
# 8-bit Adam decodes the moments of up to so many values of one shape at once, and works on ten floats for each.
_DECODED_VALUES, _BYTES_PER_DECODED = 2**23, 40


class PlannedRun:
    """The constructor refuses the layouts, sizes and data that training would refuse, with the same errors."""

    def __init__(
        self,
        config: Config,
        machine: Machine,
        opened: Dataset | None = None,
        callbacks: Sequence[Callback] | None = None,
    ) -> None:
        """A run that is about to begin gives the data that it has `opened`, and callbacks in place of the config's."""
        check_fit(config.parallel, machine.devices, config.data.global_batch_size, config.trainer.grad_accum_iter)
        self.machine, pipeline = machine, open_pipeline(config)
        shape, of_tokenizer = find_shape(config.tokenizer.path)
        self.encoding = Encoding(shape, config.tokenizer, machine)
        sources = check_sources(config, self.encoding.tokenizer)
        if pipeline:
            check_shape(pipeline, config, self.encoding.tokenizer)
        dataset, of_data = find_dataset(config, sources) if opened is None else (opened, None)
        self.has_data, self.assumptions = not of_data, [each for each in (of_tokenizer, of_data) if each]
        if pipeline and pipeline.is_stand_in:
            self.assumptions.append("Nothing is downloaded, so the captions' lengths are not checked.")
        data = config.data if self.has_data else config.data.model_copy(update={"held_out": 0})
        order = sample_order(config.model_copy(update={"data": data}), dataset)
        self.dataset, self.facts = dataset, gather_facts(dataset, order.training)
        self._warns = opened is None  # A run gives its own warnings.
        self._networks: dict[object, Network] = {}
        self._traces: dict[object, Traced] = {}
        self._build(config)
        encoder = self.network.model.image_encoder
        self.image_encoder_bytes = encoder.weight_bytes() if encoder else 0
        self.callbacks = build_callbacks(config.callbacks) if callbacks is None else callbacks
        self.has_previews = any(isinstance(callback, SamplingCallback) for callback in self.callbacks)
        self.batches, self._undrawn = self._draw(order)
        self.network.model.check_sequence_parallel(self.sequence_size, machine.devices)
        self._share_out()

    def under(self, config: Config) -> Self:
        """Return this run under other settings that trade time for memory. The two share their data and traces."""
        other = copy(self)
        other._build(config)
        other._share_out()
        return other

    def choosing(self, chosen: CheckpointingConfig) -> Self:
        """Return this run with a choice for the checkpointing mode `auto`."""
        other = copy(self)
        if self.network.mixes_modes:  # Building the network again would take longer than tracing it.
            other.checkpointing = chosen
        else:
            other._build(self.config, chosen)
        return other

    def trace(self, samples: Pack) -> Traced:
        modes, costs = self.checkpointing.by_block(self.network.depth), (drawn.cost for drawn in samples)
        if (key := (self.network, self.sequence_size, *modes, *costs)) not in self._traces:
            self._traces[key] = self.network.checkpointed(self.checkpointing).trace(samples, self.sequence_size)
        return self._traces[key]

    def work(self, samples: Pack) -> Work:
        return self.network.checkpointed(self.checkpointing).work(samples)

    @property
    def tunes_tokenizer(self) -> bool:
        keys = ("compile_tokenizer", "aot_compile_tokenizer")
        return any((self.config.callbacks.get(key) or {}).get("enabled") for key in keys)

    @property
    def has_guest(self) -> bool:
        """Return whether a sample needs an expert that the run does not train."""
        return self.network.model.boundary is not None and self.network.turns == 1

    @property
    def fills_cache(self) -> bool:
        return bool(self.config.data.cache) and self.network.reads_pixels

    @property
    def encodes_live(self) -> bool:
        return not self.config.data.cache and self.network.reads_pixels

    @property
    def encodes(self) -> int:
        """A model that is given a clip's end frames has the tokenizer encode those as a clip of their own."""
        return 1 + bool(self.network.model.end_frames)

    def cache_bytes(self, sample: Sample) -> int:
        model, size = self.network.model, self.encodes * self.encoding.cache_bytes(sample)
        if encoder := model.image_encoder:
            features = windows_of(sample) * model.end_frames * math.prod(encoder.shape)
            size += ENTRY_HEADER_BYTES + features * model.precision.itemsize
        return size

    def _build(self, config: Config, chosen: CheckpointingConfig | None = None) -> None:
        """Until something is `chosen` for it, the checkpointing mode `auto` stands for the one that holds least."""
        self.config, self.sequence_size = config, config.parallel.sequence_parallel_size
        asked = config.model.activation_checkpointing
        self.checkpointing = chosen or (CheckpointingConfig.chosen("full") if asked.mode == "auto" else asked)
        config = config.with_checkpointing(self.checkpointing)
        self.shards, tokenizer = config.parallel.shard_size or self.machine.devices, self.encoding.tokenizer
        self.offloaded_blocks = config.model.offload.blocks if isinstance(config.model, FineTuneConfig) else 0
        # Unless the blocks that stay are sharded, one network with all offloaded serves for any number of them.
        settings, blocks = config.model.model_dump_json(exclude={"offload": {"blocks"}}), self.offloaded_blocks
        offloads_all = self.shards == 1 and bool(blocks or getattr(config.model, "quantize", None))
        key = settings, -1 if offloads_all else blocks, self.shards > 1
        if key not in self._networks:
            if self.machine.is_cpu and not self._networks and self._warns:
                model = build_model(config, self.facts, tokenizer)
            else:  # `build_model` warns of what this CPU does slowly, which says nothing of a GPU.
                model = config.model.build(self.facts, tokenizer, self.machine.dtype(config.trainer.precision))
            check_memory_settings(model, trains=True, compile=config.trainer.compile)
            if offloads_all and isinstance(model.config, FineTuneConfig):
                offload = model.config.offload.model_copy(update={"blocks": len(model.block_stacks[0])})
                model.config = model.config.model_copy(update={"offload": offload})
            model.can_tokenize = not (model.pipeline and model.pipeline.is_stand_in)
            for encoder in () if model.can_tokenize else model.encoders.values():
                encoder.key = str  # type: ignore[method-assign,assignment]  # Its tokenizer may need a download.
            objective = build_objective(config, model)
            check_data_suits(self.dataset, objective, self.machine.devices // self.sequence_size)
            self._networks[key] = Network(objective, is_sharded=self.shards > 1)
        self.network = network = self._networks[key]
        # These are of each rank. The weights include those that wait on the host.
        self.weight_bytes = bytes_of(network.weights, self.shards) + network.scale_bytes
        self.offloaded_bytes = network.offloaded_bytes(blocks)
        self.trained_bytes = bytes_of(network.weights, self.shards, trained_only=True)
        self.gradient_bytes = self.trained_bytes // network.turns
        self.averaged_bytes = bytes_of(network.averaged_weights, self.shards, trained_only=True) * config.ema.enabled
        trained = Counter(each.shard_shape(self.shards) for each in network.weights if each.is_trained)
        self.optimizer_bytes = sum(count * state_bytes(config.optimizer, shape) for shape, count in trained.items())
        at_once = (max(min(n // network.turns * x.numel(), _DECODED_VALUES), x.numel()) for x, n in trained.items())
        self.update_bytes = _BYTES_PER_DECODED * max(at_once, default=0) * (config.optimizer.kind == "adamw8bit")

    def _draw(self, order: SampleOrder) -> tuple[list[Pack], list[Pack]]:
        """Return the global batches of the first steps that MFU would count, and if the run goes on after those, the
        largest sample that it may yet draw."""
        costs, last = (
            settle_costs(self.dataset, self.network.model.cost, self.config.data.long_captions),
            max(self.config.trainer.max_iter, 1),
        )
        warmups = (callback.hit_thres for callback in self.callbacks if isinstance(callback, MFUCallback))
        first = next((steps for steps in warmups if steps < last), 0)
        count = min(max(_MOST_DRAWS // order.batch_size, 1), _MOST_STEPS)
        batches = [
            [Drawn(self.dataset.samples[index], seed, costs[index]) for index, seed in order.draws(step)]
            for step in range(first, last)[:count]
        ]
        largest = int(np.lexsort(-costs.values.T[::-1])[0])
        return batches, [[Drawn(self.dataset.samples[largest], 0, costs[largest])]] * (last - first > count)

    def _share_out(self) -> None:
        """Split each global batch among the data parallel ranks and their micro-batches, as training does."""
        model, ranks = self.network.model, self.machine.devices // self.sequence_size
        least = least_micro_batches(self.config, self.dataset, model, ranks)
        self.packs: list[Pack] = []
        self.rounds: list[tuple[Pack, ...]] = []  # In a round each rank runs a micro-batch, and waits for the others.
        self.micro_batches = 0  # the most that a rank has in one step
        for batch in self.batches:
            shares = pack([drawn.cost for drawn in batch], ranks, least, model.token_budget)
            by_rank = [[[batch[place] for place in places] for places in share] for share in shares]
            self.packs += (samples for share in by_rank for samples in share)
            self.rounds += zip(*by_rank, strict=True)
            self.micro_batches = max(self.micro_batches, len(by_rank[0]))
        packs = self.packs + self._undrawn
        self.heaviest = max(packs, key=lambda samples: (tokens_of(samples), cost_of(samples)))  # for the model
        self.bulkiest = max(packs, key=pixel_bytes)  # for the tokenizer
        self.pixel_bytes = pixel_bytes(self.bulkiest) // self.sequence_size if self.encodes_live else 0
