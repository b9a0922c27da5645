"""The model that a config describes."""

import logging

from halation.data.batch import DataFacts
from halation.devices import computes_in, default_device, loops_over_experts, require_compiler, resolve_dtype
from halation.models.base import DiffusionModel
from halation.models.checkpointing import checkpoint_blocks
from halation.models.dit import DiTConfig, DiTModel
from halation.models.mot import MoTModel
from halation.models.mot.mlp import NO_GROUPED_KERNEL
from halation.models.wan import WanConfig, WanModel
from halation.parallel.layout import Layout
from halation.parallel.sharding import shard
from halation.tokenizer import WanTokenizer, load_tokenizer
from halation.training.config import Config

log = logging.getLogger(__name__)


def build_tokenizer(config: Config) -> WanTokenizer:
    device = default_device()
    tokenizer = load_tokenizer(config.tokenizer.path, resolve_dtype(config.tokenizer.dtype, device), device)
    tokenizer.memory_budget = config.tokenizer.memory_budget or tokenizer.memory_budget
    return tokenizer


def build_model(config: Config, facts: DataFacts, tokenizer: WanTokenizer) -> DiffusionModel:
    """On the meta device, so that no rank ever holds more of it than its own shard."""
    precision = resolve_dtype(config.trainer.precision, tokenizer.device)
    if not computes_in(precision, tokenizer.device):
        log.warning("This device has no bfloat16 instructions; trainer.precision=float32 would be many times faster.")
    if isinstance(config.model, DiTConfig):
        return DiTModel(config.model, facts, tokenizer, precision)
    if isinstance(config.model, WanConfig):
        return WanModel(config.model, facts, tokenizer, precision)
    model = MoTModel(config.model, facts, tokenizer, precision)
    if model.shape.num_experts and loops_over_experts(precision, tokenizer.device):
        log.warning("%s", NO_GROUPED_KERNEL)
    return model


def prepare_for_training(model: DiffusionModel, config: Config, layout: Layout) -> None:
    """Apply checkpointing, compile and sharding. The weights are left for the caller to allocate and fill."""
    model.check_sequence_parallel(layout.sequence.size, layout.world.size)
    model.sequence = layout.sequence
    blocks = model.blocks
    checkpoint_blocks(blocks, config.model.activation_checkpointing)
    if config.trainer.compile:
        require_compiler(model.device, "trainer.compile")
        one_shape = isinstance(config.model, DiTConfig) and len(config.data.framing.buckets) == 1
        for block in blocks:
            block.compile(dynamic=False if one_shape else None)  # They share one graph, so depth adds no compile time.
    if layout.mesh:
        shard(model.network, blocks, layout.mesh, model.precision)
