"""What training would build from a config, with hollow tensors for its weights."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from halation.data.facts import gather_facts
from halation.data.order import SampleOrder
from halation.devices import dtype_name
from halation.flops import Work
from halation.jobs import model as building
from halation.jobs.feed import check_framing
from halation.jobs.plan.inputs import find_dataset, imagine_dataset
from halation.jobs.plan.machine import Machine
from halation.jobs.plan.network import Network
from halation.jobs.plan.text import leave_text_unencoded
from halation.jobs.plan.tokenizer import Encoding, find_shape
from halation.jobs.plan.tracing import Stretch
from halation.jobs.plan.workload import Pack, Step, cost_of, draw_steps, packs_of, pixel_bytes, share_out, tokens_of
from halation.jobs.pretrained import open_pipeline
from halation.models.checkpointing import checkpoint_blocks
from halation.parallel.layout import check_fit
from halation.training.config import Config


class Variant(NamedTuple):
    """The job under one choice of the settings that trade memory for time."""

    config: Config
    network: Network
    steps: list[Step]
    devices: int

    @property
    def shards(self) -> int:
        return self.config.parallel.shard_size or self.devices

    @property
    def sequence_size(self) -> int:
        return self.config.parallel.sequence_parallel_size

    @property
    def heaviest(self) -> Pack:
        """The micro-batch that asks most of the model."""
        return max(packs_of(self.steps), key=lambda samples: (tokens_of(samples), cost_of(samples)))

    @property
    def bulkiest(self) -> Pack:
        """The micro-batch that asks most of the tokenizer."""
        return max(packs_of(self.steps), key=pixel_bytes)


class Job:
    """Refuses the layouts, sizes and data that training would, in training's words."""

    def __init__(self, config: Config, machine: Machine) -> None:
        check_fit(config.parallel, machine.devices, config.data.global_batch_size, config.trainer.grad_accum_iter)
        self.config, self.machine = config, machine
        pipeline = open_pipeline(config)
        shape, assumption = find_shape(config.tokenizer.path)
        self.assumptions = [assumption] if assumption else []
        self.encoding = Encoding(shape, config.tokenizer, machine)
        check_framing(config, self.encoding.tokenizer)
        if pipeline:
            pipeline.check_tokenizer(self.encoding.tokenizer, config.tokenizer.path)
        dataset = find_dataset(config)
        self.has_data = dataset is not None
        if dataset is None:
            dataset, assumption = imagine_dataset(config)
            self.assumptions.append(assumption)
        held_out = config.data.held_out if self.has_data else 0
        order = SampleOrder(len(dataset), held_out, config.data.global_batch_size, config.job.seed, dataset.groups)
        self.dataset, self.facts = dataset, gather_facts(dataset, order.training)
        self._networks: dict[tuple[str, bool], Network] = {}
        self._traces: dict[object, tuple[list[Stretch], Work]] = {}
        self.model = self._network(config).model
        self.batches = draw_steps(config, dataset, order, self.model)

    def variant(self, config: Config) -> Variant:
        network, devices = self._network(config), self.machine.devices
        check_fit(config.parallel, devices, config.data.global_batch_size, config.trainer.grad_accum_iter)
        network.model.check_sequence_parallel(config.parallel.sequence_parallel_size)
        return Variant(config, network, share_out(self.batches, config, self.dataset, network.model, devices), devices)

    def trace(self, variant: Variant, samples: Pack) -> tuple[list[Stretch], Work]:
        key = (variant.network, variant.sequence_size, tuple(drawn.cost for drawn in samples))
        if key not in self._traces:
            self._traces[key] = variant.network.trace(samples, variant.sequence_size)
        return self._traces[key]

    def _network(self, config: Config) -> Network:
        is_sharded = (config.parallel.shard_size or self.machine.devices) > 1
        if (key := (config.model.model_dump_json(), is_sharded)) not in self._networks:
            precision = dtype_name(self.machine.dtype(config.trainer.precision))
            config = config.model_copy(update={"trainer": config.trainer.model_copy(update={"precision": precision})})
            with _silenced(building.log, not self.machine.is_cpu or bool(self._networks)):
                model = building.build_model(config, self.facts, self.encoding.tokenizer)
            checkpoint_blocks(model.blocks, config.model.activation_checkpointing)
            leave_text_unencoded(model)
            self._networks[key] = Network(model, is_sharded)
        return self._networks[key]


@contextmanager
def _silenced(log: logging.Logger, is_silent: bool) -> Iterator[None]:
    """What this CPU cannot do says nothing of a GPU."""
    was_silent, log.disabled = log.disabled, is_silent
    try:
        yield
    finally:
        log.disabled = was_silent
