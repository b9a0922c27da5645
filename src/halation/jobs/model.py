"""The model that a config describes."""

import logging

import torch

from halation.devices import computes_in, default_device, resolve_dtype
from halation.models.dit import DiTModel
from halation.tokenizer import load_tokenizer
from halation.training.config import Config

log = logging.getLogger(__name__)


def build_model(config: Config, num_classes: int) -> DiTModel:
    device = default_device()
    precision = resolve_dtype(config.trainer.precision, device)
    if not computes_in(precision, device):
        log.warning("This device has no bfloat16 instructions; trainer.precision=float32 would be many times faster.")
    tokenizer = load_tokenizer(config.tokenizer.path, resolve_dtype(config.tokenizer.dtype, device), device)
    tokenizer.memory_budget = int(config.tokenizer.memory_budget_gib * 2**30)
    # Weights are drawn on the CPU, so that every device starts from the same ones.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.job.seed)
        return DiTModel(config.model, config.data.size, num_classes, tokenizer, precision)
