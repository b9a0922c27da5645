"""Add up what the busiest device holds at each moment that could be its fullest."""

from collections.abc import Iterator
from typing import NamedTuple

from halation.data.filling import CLIPS_PER_CALL, PIXELS_PER_CALL
from halation.models.text_conditioned import TextConditionedModel
from halation.plan.inputs import pixel_bytes
from halation.plan.job import PlannedRun
from halation.plan.network import bytes_of
from halation.plan.tokenizer import windows_of
from halation.plan.tracing import HEAP_LIMIT_BYTES, Stretch
from halation.run.budget import budget_beside_training
from halation.tokenizer.memory import budget_within

GPU_SLACK, CPU_SLACK = 0.1, 0.15  # what an allocator holds beyond the tensors that come and go, as a share of them
# Holes in glibc's heap, fitted to measured runs: a share of what a forward pass frees among the tensors that it keeps,
# and multiples of the blocks that FSDP gathers, on the heap and off it.
_HOLES_OF_FREED, _HOLES_OF_SMALL_BLOCKS, _HOLES_OF_LARGE_BLOCKS = 0.4, 2.5, 0.5

Parts = dict[str, int]  # bytes


class Peak(NamedTuple):
    moment: str
    parts: Parts

    @classmethod
    def of(cls, moment: str, parts: Parts) -> "Peak":
        return cls(moment, {name: size for name, size in parts.items() if size})

    @property
    def total(self) -> int:
        return sum(self.parts.values())


def peak_memory(job: PlannedRun, runtime_bytes: int) -> Peak:
    return max(peaks(job, runtime_bytes), key=lambda peak: peak.total)


def peaks(job: PlannedRun, runtime_bytes: int) -> Iterator[Peak]:
    set_tokenizer_budget(job, runtime_bytes)
    slack = CPU_SLACK if job.machine.is_cpu else GPU_SLACK
    for moment, lasting, passing in _moments(job):
        parts = {"runtime": runtime_bytes, **lasting, **passing}
        parts["allocator"] = parts.pop("allocator", 0) + int(slack * sum(passing.values()))
        yield Peak.of(moment, parts)


def set_tokenizer_budget(job: PlannedRun, runtime_bytes: int) -> None:
    """Give the tokenizer the budget that a new run would choose on a device that it has to itself."""
    free = job.machine.memory_bytes - runtime_bytes - sum(_ready(job).values())
    chosen = budget_beside_training(free, job.trained_bytes, job.pixel_bytes // (3 * 4))
    job.encoding.tokenizer.memory_budget = job.config.tokenizer.memory_budget or chosen


def preview_peak(job: PlannedRun, runtime_bytes: int, *, decoding: bool = False) -> Peak:
    """Return the most that a device holds during a preview, or during its `decoding` alone."""
    set_tokenizer_budget(job, runtime_bytes)
    network, tokenizer, size, frames = job.network, job.encoding.tokenizer, job.facts.size, job.facts.frames
    state = {"runtime": runtime_bytes, **_ready(job), "optimizer": job.optimizer_bytes}
    work = {"decoding": tokenizer.choose_sizes(size, frames, decoding=True).peak_bytes}
    work["pixels"] = 3 * frames * size.width * size.height * (tokenizer.dtype.itemsize + 4)
    decoded = Peak.of("while a preview is decoded", state | work)
    can_park = isinstance(network.model, TextConditionedModel) and job.machine.devices == 1 and not job.machine.is_cpu
    if can_park and sum(work.values()) > budget_within(job.machine.memory_bytes - sum(state.values())):
        decoded = Peak.of(decoded.moment, state | work | {"weights": bytes_of(network.outer_weights)})
    if decoding:
        return decoded
    # Without gradients, no block's activations outlive the next block.
    first, *rest = (each for each in job.trace(job.heaviest).stretches if not each.is_backward)
    state["activations"] = max(first.peak, first.growth + max((each.peak for each in rest), default=0))
    if job.has_guest:
        state["expert"] = bytes_of(network.outer_weights) + 2 * network.guest_bytes // network.depth
    return max(decoded, Peak.of("while a preview is sampled", state), key=lambda peak: peak.total)


def _ready(job: PlannedRun) -> Parts:
    """Return the tensors that exist before the first step."""
    weights = job.weight_bytes - (0 if job.machine.is_cpu else job.offloaded_bytes)
    parts = {"tokenizer": job.encoding.weight_bytes, "weights": weights, "ema": job.averaged_bytes}
    parts["buffers"] = min(job.network.slot_bytes, job.offloaded_bytes)
    return parts | {"image_encoder": 0 if job.config.data.framing.is_fixed else job.image_encoder_bytes}


def _moments(job: PlannedRun) -> Iterator[tuple[str, Parts, Parts]]:
    """Yield each moment's name, the tensors that last, and the tensors that come and go."""
    config, network, encoding, on_cpu = job.config, job.network, job.encoding, job.machine.is_cpu
    ready, (stretches, _, parked) = _ready(job), job.trace(job.heaviest)
    saving = state = ready | {"optimizer": job.optimizer_bytes, "allocator": _heap_holes(job, stretches) * on_cpu}
    state["buffers"] += parked * on_cpu
    if on_cpu and config.trainer.saves_in_background(job.machine.devices):
        saved = bytes_of(network.saved_weights, job.shards, trained_only=config.trains_adapters)
        saving = state | {"checkpoint": saved + state["optimizer"] + state["ema"]}
    if config.trainer.save_iter < config.trainer.max_iter:
        state = saving
    accumulates, pixels = job.micro_batches > 1, job.pixel_bytes
    kept, held = {"gradients": job.gradient_bytes * accumulates}, {"pixels": pixels}

    if on_cpu:
        yield "while the tokenizer is loaded", {"tokenizer": encoding.weight_bytes + 4 * encoding.parameters}, {}
    # A run frees its weights to make room for an encoder, unless it has several roles.
    beside = ready if len(network.models) > 1 else {"tokenizer": encoding.weight_bytes}
    yield "while captions are embedded", beside | {"text_encoder": network.text_encoder_bytes}, {}
    yield "while end frames are embedded", beside | {"image_encoder": job.image_encoder_bytes}, {}
    if job.fills_cache:
        yield "while the cache is filled", ready, _filling(job)
    elif job.encodes_live:
        # Bytes become floats in two steps, beside the micro-batch before.
        yield "while a batch is read", state, kept | {"pixels": int((2.25 + accumulates) * pixels)}
        working = {"encoding": encoding.peak_bytes(job.bulkiest, job.sequence_size)}
        given = (job.encodes - 1) * pixels * encoding.tokenizer.compute_dtype.itemsize // 4  # clips of the end frames
        yield "while a batch is encoded", state, kept | {"pixels": pixels + given} | working
    activations, gradients = 0, kept["gradients"]
    for stretch in stretches:
        gathered = _gathered_bytes(job, stretch.is_backward)
        for _ in range(stretch.copies):
            # A gradient that an earlier micro-batch or role has left is added to in place.
            gradients = min(gradients + stretch.gradients // job.shards, job.gradient_bytes)
            passing = {"gradients": gradients, "activations": activations + stretch.peak, "gathered": gathered}
            yield f"in the {'backward' if stretch.is_backward else 'forward'} pass", state, held | passing
            activations += stretch.growth
    yield "in the optimizer's step", state, held | {"gradients": job.gradient_bytes, "update": job.update_bytes}
    yield "while a checkpoint is saved", saving, held


def _filling(job: PlannedRun) -> Parts:
    """Filling a cache takes small clips in groups, and holds each as bytes, as floats, and stacked."""
    longest = max(job.bulkiest, key=lambda drawn: pixel_bytes([drawn]))
    size, frames = shape = longest.sample.size, longest.sample.frames
    alike = sum(windows_of(each) for each in job.dataset.samples if (each.size, each.frames) == shape)
    group = [longest] * min(-(-PIXELS_PER_CALL // (frames * size.width * size.height)), alike, CLIPS_PER_CALL)
    return {"pixels": int(2.25 * pixel_bytes(group)), "encoding": job.encoding.peak_bytes(group, 1)}


def _gathered_bytes(job: PlannedRun, is_backward: bool) -> int:
    """FSDP holds the weights outside the blocks and one block whole, and has the next block on its way. In the
    backward pass it has their gradients too, and the last block's on their way."""
    if job.machine.devices == 1:
        return 0
    # Blocks of one size may differ in their gradients, as the last one's weights need not all reach a loss.
    block = max(job.network.block_weights, key=lambda each: (bytes_of(each), bytes_of(each, trained_only=True)))
    outer = job.network.outer_weights
    weights = bytes_of(outer) + (2 if job.shards > 1 else 1) * job.network.gathered_bytes(block)
    return weights + is_backward * (bytes_of(outer, trained_only=True) + 2 * bytes_of(block, trained_only=True))


def _heap_holes(job: PlannedRun, stretches: list[Stretch]) -> int:
    is_chunked = getattr(job.config.model, "chunk_tokens", None)  # Each chunk fills the holes of the one before.
    forward = (each for each in stretches if not each.is_backward)
    holes = _HOLES_OF_FREED * sum(x.copies * (min(x.recycled, x.peak) if is_chunked else x.recycled) for x in forward)
    for size in map(job.network.gathered_bytes, job.network.block_weights if job.shards > 1 else ()):
        holes += size * (_HOLES_OF_SMALL_BLOCKS if size < HEAP_LIMIT_BYTES else _HOLES_OF_LARGE_BLOCKS)
    return int(holes)
