"""What Halation does about a device's memory, on the second device, whose capacity a test can set."""

import gc
import logging
from logging.handlers import BufferingHandler

import pytest
import torch
from builders import invoke, metric, saved_steps
from second_device.device import NAME
from second_device.device.memory import limited_to, memory

import halation
from halation.callbacks import Callback, DiTImageSampleCallback, VideoPreviewCallback
from halation.models.mot.attention import Heads, Spans, sample_by_sample
from halation.models.wan.text_encoder import TextEncoder

GIB = 2**30


class Squeeze(Callback):
    """At the end of step 2, leaves the callbacks that follow the room of one gradient, as a step always does."""

    def on_training_step_end(self, model, data_batch, output_batch, loss, iteration):
        if iteration == 2:
            room = max(each.nbytes for each in model.parameters() if each.requires_grad)
            self.capacity, memory.capacity = memory.capacity, memory.allocated + room


class Release(Callback):
    def __init__(self, squeeze):
        self.squeeze = squeeze

    def on_training_step_end(self, model, data_batch, output_batch, loss, iteration):
        if iteration == 2:
            memory.capacity = self.squeeze.capacity


def train_with_previews(config, run, squeezed):
    """Returns the warnings."""
    kind = VideoPreviewCallback if "kind" in config["model"] else DiTImageSampleCallback
    preview, squeeze, handler = kind(every_n=2, num_steps=1), Squeeze(), BufferingHandler(1000)
    logging.getLogger("halation").addHandler(handler)
    try:
        with limited_to(memory.capacity):
            hooks = [squeeze, preview, Release(squeeze)] if squeezed else [preview]
            halation.train(config, [f"job.path_local={run}", "trainer.save_iter=2"], hooks)
    finally:
        logging.getLogger("halation").removeHandler(handler)
    return [record.getMessage() for record in handler.buffer if record.levelno == logging.WARNING]


@pytest.mark.parametrize("family", ["dit", "wan21_lora"])
def test_a_preview_that_runs_out_of_memory_is_skipped_with_a_warning(second, config_of, family, run, tmp_path):
    warnings = second(train_with_previews, config_of(family), run, True)
    assert sum("is skipped at step 2, as it ran out of memory" in each for each in warnings) == 1
    assert [path.name for path in run.glob("samples/*.png")] == ["ema_000000004.png"] and saved_steps(run) == [2, 4]

    second(train_with_previews, config_of(family), roomy := tmp_path / "roomy", False)
    assert metric(run, "train/loss") == metric(roomy, "train/loss")
    assert (run / "samples/ema_000000004.png").read_bytes() == (roomy / "samples/ema_000000004.png").read_bytes()


def budget_of_a_run(config, run, capacity, *overrides):
    class Watch(Callback):
        def on_train_start(self, model, iteration):
            self.budget = model.tokenizer.memory_budget

    with limited_to(capacity):
        halation.train(config, [f"job.path_local={run}", *overrides], [watch := Watch()])
    return watch.budget


def test_the_budget_is_a_share_of_what_is_free_and_a_resume_keeps_it(second, config_of, run, tmp_path):
    config = config_of("dit")
    assert second(budget_of_a_run, config, run, 8 * GIB, "trainer.max_iter=1") == 6 * GIB
    assert second(budget_of_a_run, config, run, 24 * GIB, "trainer.max_iter=2") == 6 * GIB
    assert second(budget_of_a_run, config, tmp_path / "new", 24 * GIB, "trainer.max_iter=1") == 19 * GIB
    assert second(budget_of_a_run, config, run, 24 * GIB, "tokenizer.memory_budget_gib=2") == 2 * GIB


def held_beside_the_text_encoder(config, run, out):
    """The device's bytes each time that the encoder is about to load, and those that hold the tokenizer and network."""
    held, load, before = [], TextEncoder._load, memory.allocated

    def watched(self):
        held.append(memory.allocated - before)
        return load(self)

    class Watch(Callback):
        def on_train_start(self, model, iteration):
            self.tokenizer = sum(each.nbytes for each in model.tokenizer.vae.parameters())
            self.network = sum(each.nbytes for each in model.network.parameters())

    TextEncoder._load = watched
    try:
        halation.train(config, [f"job.path_local={run}", "trainer.max_iter=1"], [watch := Watch()])
        sizes = watch.tokenizer, watch.network
        del watch
        gc.collect()
        invoke("sample", run, "--out", out, "--prompt", "A new prompt", "--num-steps", 1)
    finally:
        TextEncoder._load = load
    return held, *sizes


def test_the_text_encoder_never_sits_beside_the_network(second, config_of, run, tmp_path):
    held, tokenizer, network = second(held_beside_the_text_encoder, config_of("wan22_ti2v"), run, tmp_path / "out")
    assert len(held) == 2 and all(tokenizer <= each < tokenizer + network / 4 for each in held)


def bytes_of_grouped_attention(tokens):
    device = torch.device(NAME)
    query, key = (torch.zeros(tokens, heads, 8, device=device) for heads in (4, 1))
    memory.peak, before, spans = memory.allocated, memory.allocated, Spans([tokens], device)
    sample_by_sample(Heads(key, key, query), spans, spans, causal=False)
    return memory.peak - before


def test_float32_attention_with_grouped_heads_takes_linear_memory(second):
    assert second(bytes_of_grouped_attention, 1024) <= 2.1 * second(bytes_of_grouped_attention, 512)
