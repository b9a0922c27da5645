"""What the busiest device holds at each moment that could be its fullest."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from halation.data.filling import CLIPS_PER_CALL, PIXELS_PER_CALL
from halation.jobs.budget import budget_beside_training
from halation.jobs.plan.job import Job, Variant
from halation.jobs.plan.machine import GIB
from halation.jobs.plan.network import Weight
from halation.jobs.plan.text import text_encoder_bytes
from halation.jobs.plan.tokenizer import windows_of
from halation.jobs.plan.tracing import HEAP_LIMIT_BYTES, Stretch
from halation.jobs.plan.workload import Pack, pixel_bytes

GPU_CONTEXT_BYTES, GPU_COLLECTIVES_BYTES = 3 * GIB // 2, GIB
GPU_SLACK, CPU_SLACK = 0.1, 0.15  # what an allocator holds beyond the tensors that come and go, as a share of them
# Holes in glibc's heap, fitted to measured runs: a share of what a forward pass frees among the tensors that it keeps,
# and multiples of the blocks that FSDP gathers, on the heap and off it.
_HOLES_OF_FREED, _HOLES_OF_SMALL_BLOCKS, _HOLES_OF_LARGE_BLOCKS = 0.4, 2.5, 0.5

Parts = dict[str, int]  # bytes


class Peak(NamedTuple):
    moment: str
    parts: Parts

    @property
    def total(self) -> int:
        return sum(self.parts.values())


def peak_memory(job: Job, variant: Variant, runtime_bytes: int) -> Peak:
    slack = CPU_SLACK if job.machine.is_cpu else GPU_SLACK
    peaks = []
    for moment, lasting, passing in _moments(job, variant, tokenizer_budget(job, variant, runtime_bytes)):
        parts = {"runtime": runtime_bytes, **lasting, **passing}
        parts["allocator"] = parts.pop("allocator", 0) + int(slack * sum(passing.values()))
        peaks.append(Peak(moment, {name: size for name, size in parts.items() if size}))
    return max(peaks, key=lambda peak: peak.total)


def tokenizer_budget(job: Job, variant: Variant, runtime_bytes: int) -> int:
    """As a new run would choose it, on a device that it has to itself."""
    if budget := variant.config.tokenizer.memory_budget:
        return budget
    free = job.machine.memory_bytes - runtime_bytes - sum(_ready(job, variant).values())
    trained = bytes_of(variant.network.weights, variant.shards, trained_only=True)
    return budget_beside_training(free, trained, _pixel_bytes(variant) // (3 * 4))


def preview_bytes(job: Job, variant: Variant, runtime_bytes: int) -> int:
    """What a device holds while it decodes a preview."""
    trained = bytes_of(variant.network.weights, variant.shards, trained_only=True)
    facts, budget = job.facts, tokenizer_budget(job, variant, runtime_bytes)
    decoding = job.encoding.decoding_bytes(facts.size, facts.frames, budget)
    return runtime_bytes + sum(_ready(job, variant).values()) + 2 * trained + decoding


def gpu_runtime_bytes(devices: int) -> int:
    return GPU_CONTEXT_BYTES + GPU_COLLECTIVES_BYTES * (devices > 1)


def bytes_of(weights: Iterable[Weight], shards: int = 1, *, trained_only: bool = False) -> int:
    return sum(each.share(shards) * each.itemsize for each in weights if each.is_trained or not trained_only)


def _ready(job: Job, variant: Variant) -> Parts:
    """The tensors that exist before the first step."""
    weights, trained = (bytes_of(variant.network.weights, variant.shards, trained_only=only) for only in (False, True))
    return {"tokenizer": job.encoding.weight_bytes, "weights": weights, "ema": trained * variant.config.ema.enabled}


def _pixel_bytes(variant: Variant) -> int:
    return 0 if variant.config.data.cache else pixel_bytes(variant.bulkiest) // variant.sequence_size


def _moments(job: Job, variant: Variant, budget: int) -> Iterator[tuple[str, Parts, Parts]]:
    """Each with the tensors that last, and those that come and go."""
    config, network, encoding, on_cpu = variant.config, variant.network, job.encoding, job.machine.is_cpu
    ready, trained = _ready(job, variant), bytes_of(network.weights, variant.shards, trained_only=True)
    if on_cpu and config.pretrained:
        ready["mapped"] = _stored_bytes(config.pretrained) // variant.shards or ready["weights"]
    stretches = job.trace(variant, variant.heaviest)[0]
    state = ready | {"optimizer": 2 * trained, "allocator": _heap_holes(variant, stretches) if on_cpu else 0}
    holds_a_copy = on_cpu and config.trainer.saves_in_background(variant.devices)
    saving = state | {"checkpoint": _saved_bytes(variant, state)} if holds_a_copy else state
    if config.trainer.save_iter < config.trainer.max_iter:
        state = saving

    bulkiest = variant.bulkiest
    accumulates = any(len(step[0]) > 1 for step in variant.steps)
    kept = {"gradients": trained * accumulates}
    pixels = _pixel_bytes(variant)
    held = {"pixels": pixels}

    if on_cpu:
        yield "while the tokenizer is loaded", {"tokenizer": encoding.weight_bytes + 4 * encoding.parameters}, {}
    if size := text_encoder_bytes(network.model):
        yield "while captions are embedded", {"tokenizer": encoding.weight_bytes, "text_encoder": size}, {}
    if config.data.cache:
        group = _filled_at_once(job, bulkiest)
        working = {"pixels": int(2.25 * pixel_bytes(group)), "encoding": encoding.peak_bytes(group, 1, budget)}
        yield "while the cache is filled", ready, working
    else:
        # Bytes become floats in two steps, beside the micro-batch before.
        yield "while a batch is read", state, kept | {"pixels": int((2.25 + accumulates) * pixels)}
        working = {"encoding": encoding.peak_bytes(bulkiest, variant.sequence_size, budget)}
        yield "while a batch is encoded", state, kept | held | working
    for moment, passing in _passes(variant, stretches, trained, accumulates):
        yield moment, state, held | passing
    yield "while a checkpoint is saved", saving, {"pixels": pixels}


def _filled_at_once(job: Job, samples: Pack) -> Pack:
    """Filling a cache takes small clips in groups, and holds each as bytes, as floats, and stacked."""
    longest = max(samples, key=lambda drawn: pixel_bytes([drawn]))
    size, frames = shape = longest.sample.size, longest.sample.frames
    alike = sum(windows_of(each) for each in job.dataset.samples if (each.size, each.frames) == shape)
    return [longest] * min(-(-PIXELS_PER_CALL // (frames * size.width * size.height)), alike, CLIPS_PER_CALL)


def _passes(variant: Variant, stretches: list[Stretch], trained: int, accumulates: bool) -> Iterator[tuple[str, Parts]]:
    activations = gradients = 0
    for stretch in stretches:
        gathered = _gathered_bytes(variant, stretch.is_backward)
        for _ in range(stretch.copies):
            gradients += stretch.gradients // variant.shards
            parts = {
                "gradients": trained if accumulates else gradients,
                "activations": activations + stretch.peak,
                "gathered": gathered,
            }
            yield f"in the {'backward' if stretch.is_backward else 'forward'} pass", parts
            activations += stretch.growth


def _gathered_bytes(variant: Variant, is_backward: bool) -> int:
    """FSDP holds the weights outside the blocks and one block whole, and has the next block on its way. Backward, it
    has their gradients too, and the last block's on their way."""
    if variant.devices == 1:
        return 0
    network = variant.network
    outer, block = network.outer_weights, max(set(network.block_weights), key=bytes_of)
    weights = bytes_of(outer) + (2 if variant.shards > 1 else 1) * network.gathered_bytes(block)
    return weights + is_backward * (bytes_of(outer, trained_only=True) + 2 * bytes_of(block, trained_only=True))


def _heap_holes(variant: Variant, stretches: list[Stretch]) -> int:
    holes = _HOLES_OF_FREED * sum(each.copies * each.recycled for each in stretches if not each.is_backward)
    for size in map(variant.network.gathered_bytes, variant.network.block_weights if variant.shards > 1 else ()):
        holes += size * (_HOLES_OF_SMALL_BLOCKS if size < HEAP_LIMIT_BYTES else _HOLES_OF_LARGE_BLOCKS)
    return int(holes)


def _stored_bytes(pretrained: str) -> int:
    """The transformer's files stay mapped once they have been read. 0 for those that are not here."""
    return sum(path.stat().st_size for path in Path(pretrained).glob("transformer/*.safetensors"))


def _saved_bytes(variant: Variant, state: Parts) -> int:
    weights = bytes_of(variant.network.weights, variant.shards, trained_only=variant.config.trains_adapters)
    return weights + state["optimizer"] + state["ema"]
