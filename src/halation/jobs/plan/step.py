"""The mean optimizer step: its FLOPs, what it sends, and how long it takes."""

import time
from collections import Counter
from statistics import fmean
from typing import NamedTuple

from halation.errors import HalationError
from halation.jobs.plan.job import Job, Variant
from halation.jobs.plan.memory import bytes_of
from halation.jobs.plan.speed import Speed, looping_seconds
from halation.jobs.plan.tracing import Stretch, all_operations
from halation.jobs.plan.workload import Drawn, Pack, cost_of, packs_of, tokens_of

_MOST_COUNTED_PACKS, _MOST_COUNTED_TOKENS = 64, 100_000
_MOST_READ, _READING_SECONDS = 16, 4.0
_GPU_HOP_SECONDS, _CPU_HOP_SECONDS = 5e-6, 1e-3  # for each rank that a collective passes, whatever its size


class Counts(NamedTuple):
    """Over all devices."""

    tokens: float
    forward: float
    backward: float
    recomputed: float
    encoding: float  # whether or not a cache spares it


class Timing(NamedTuple):
    seconds: dict[str, float]  # of a step, by part
    sent_bytes: dict[str, int]  # by each device in a step
    live_seconds: float  # to read and encode a step's samples, whether or not a cache spares it


def count(job: Job, variant: Variant) -> Counts:
    """Tasks and dropped captions are drawn, so a sample's cost is only a bound on its work. The first micro-batches are
    asked for their real work, and the others are taken to fall as far short of their bound."""
    packs, steps = list(packs_of(variant.steps)), len(variant.steps)
    works, counted, tokens = [], 0, 0
    for samples in packs[:_MOST_COUNTED_PACKS]:
        works.append(variant.network.work(samples))
        counted, tokens = counted + cost_of(samples), tokens + tokens_of(samples)
        if tokens > _MOST_COUNTED_TOKENS:
            break
    work, scale = sum(works[1:], works[0]), sum(map(cost_of, packs)) / counted / steps
    return Counts(
        work.tokens * sum(map(tokens_of, packs)) / tokens / steps,
        work.forward_flops * scale,
        work.backward_flops * scale,
        work.recomputed_flops * scale,
        sum(_encoding_flops(job, batch) for batch in job.batches) / steps,
    )


def time_step(job: Job, variant: Variant, counts: Counts, speed: Speed, budget: int) -> Timing:
    """One micro-batch of middling cost is timed, and the others go at its rate. `budget` is the tokenizer's."""
    config, packs = variant.config, sorted(packs_of(variant.steps), key=cost_of)
    typical = packs[len(packs) // 2]
    if cost_of(typical) > 0.75 * cost_of(variant.heaviest):
        typical = variant.heaviest  # which is traced for its memory anyway
    # Ranks wait for one another in each round of micro-batches.
    rounds = [each for step in variant.steps for each in zip(*step, strict=True)]
    steps, groups = len(variant.steps), len(variant.steps[0])
    imbalance = groups * sum(max(map(cost_of, each)) for each in rounds) / sum(map(cost_of, packs))
    stretches, work = job.trace(variant, typical)
    repeats = imbalance * (counts.forward + counts.backward) / groups / (work.forward_flops + work.backward_flops)
    operations = all_operations(stretches)
    model = repeats * (speed.seconds(operations) + looping_seconds(operations, job.machine))

    stretch, flops = job.encoding.trace(variant.bulkiest, variant.sequence_size, budget)
    slowest = sum(max(_encoding_flops(job, samples) for samples in each) for each in rounds) / steps
    encoding = speed.seconds(stretch.operations) * slowest / variant.sequence_size / flops
    reading = _reading_seconds(job) * config.data.global_batch_size / variant.devices

    trained = [weight for weight in variant.network.weights if weight.is_trained]
    seconds = {
        "model": model,
        "tokenizer": 0 if config.data.cache else encoding,
        "optimizer": speed.update_seconds(sum(weight.share(variant.shards) for weight in trained), len(trained)),
    }
    sent, for_weights, unhidden = _communicate(job, variant, stretches, len(rounds) / steps, repeats, speed)
    # A GPU gathers the next block's weights while it computes.
    seconds["communication"] = unhidden + (for_weights if job.machine.is_cpu else max(for_weights - model, 0))
    workers, busy = config.data.num_workers, sum(seconds.values()) - seconds["tokenizer"] + encoding
    waiting = max(reading / workers - busy, 0) if workers else reading
    seconds["reading"] = 0 if config.data.cache else waiting
    return Timing({name: each for name, each in seconds.items() if each}, sent, encoding + waiting)


def _communicate(
    job: Job, variant: Variant, stretches: list[Stretch], micro_batches: float, repeats: float, speed: Speed
) -> tuple[dict[str, int], float, float]:
    """The bytes by kind, the seconds that weights and gradients are under way, and those that no arithmetic hides."""
    if variant.devices == 1:
        return {}, 0, 0
    network, shards, copies = variant.network, variant.shards, variant.devices // variant.shards
    weights = (bytes_of(network.outer_weights) + sum(map(network.gathered_bytes, network.block_weights))) / shards
    gradients = bytes_of(network.weights, shards, trained_only=True)
    sent = {
        "weights": micro_batches * 2 * (shards - 1) * weights,  # gathered for each of the two passes
        "gradients": micro_batches * (shards - 1) * gradients,
        "replicas": 2 * (copies - 1) / copies * gradients,
        "sequence": repeats * sum(each.copies * each.exchanged for each in stretches),
    }
    hops = (len(network.block_weights) + 1) * (3 * micro_batches * (shards - 1) + 2 * (copies - 1))
    hop_seconds = _CPU_HOP_SECONDS if job.machine.is_cpu else _GPU_HOP_SECONDS
    for_weights = hops * hop_seconds
    for_weights += (sent["weights"] + sent["gradients"]) / speed.bytes_per_second(shards, flows=1)
    for_weights += sent["replicas"] / speed.bytes_per_second(variant.devices, flows=shards)
    for_tokens = micro_batches * sum(each.copies * each.exchanges for each in stretches) * hop_seconds
    for_tokens += sent["sequence"] / speed.bytes_per_second(variant.sequence_size, flows=variant.sequence_size)
    # Every block is copied whole out of the buffer that it was gathered in, and its gradients into another.
    for_copies = speed.copy_seconds(micro_batches * shards * (2 * weights + gradients)) if shards > 1 else 0
    return {name: round(size) for name, size in sent.items() if size}, for_weights, for_tokens + for_copies


def _encoding_flops(job: Job, samples: Pack) -> int:
    shapes = Counter((drawn.sample.size, drawn.sample.frames) for drawn in samples)
    return sum(count * job.encoding.flops(*shape) for shape, count in shapes.items())


def _reading_seconds(job: Job) -> float:
    """For one sample. This machine's disk and cores say nothing of another's."""
    if not (job.has_data and job.machine.device):
        return 0
    draws: list[Drawn] = [drawn for batch in job.batches[:_MOST_READ] for drawn in batch]
    times: list[float] = []
    for sample, seed, _ in draws[: _MOST_READ + 1]:
        start = time.perf_counter()
        try:
            sample.read(sample.view(seed))
        except HalationError:
            continue  # Training names it, and reads another.
        times.append(time.perf_counter() - start)
        if sum(times) > _READING_SECONDS:
            break
    return fmean(times[1:] or times or [0])  # The first also loads the codecs.
