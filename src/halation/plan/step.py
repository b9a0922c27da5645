"""Count the FLOPs of the mean optimizer step, the bytes that it sends, and the time that it takes."""

import time
from collections import Counter
from statistics import fmean
from typing import NamedTuple

from halation.errors import HalationError
from halation.flops import Work
from halation.plan.inputs import Pack, cost_of, tokens_of
from halation.plan.job import PlannedRun
from halation.plan.machine import Machine
from halation.plan.network import bytes_of
from halation.plan.speed import Speed, looping_seconds
from halation.plan.tracing import Stretch, all_operations

LINK_REACHED = 0.7  # the share of a link's listed speed that collectives are assumed to reach
_PCIE_GB_S = 25
_GLOO_COPIES = 4  # A byte that goes through a local socket takes about as long as so many copies of it.
_MOST_COUNTED_PACKS, _MOST_COUNTED_TOKENS = 64, 100_000
_MOST_READ, _READING_SECONDS = 16, 4.0
_GPU_HOP_SECONDS, _CPU_HOP_SECONDS = 5e-6, 1e-3  # for each rank that a collective passes, whatever its size


class Counts(NamedTuple):
    """These are sums over all devices."""

    tokens: float
    forward: float
    backward: float
    recomputed: float
    encoding: float  # whether or not a cache spares it


class Timing(NamedTuple):
    seconds: dict[str, float]  # of a step, by part
    sent_bytes: dict[str, int]  # by each device in a step
    live_seconds: float  # to read and encode a step's samples, whether or not a cache spares it


def count(job: PlannedRun) -> Counts:
    """Tasks and dropped captions are drawn, so a sample's cost is only a bound on its work. The first micro-batches are
    asked for their real work, and the others are taken to fall as far short of their bound."""
    packs, steps = job.packs, len(job.batches)
    work, counted, tokens = Work(), 0, 0
    for samples in packs[:_MOST_COUNTED_PACKS]:
        work += job.work(samples)
        counted, tokens = counted + cost_of(samples), tokens + tokens_of(samples)
        if tokens > _MOST_COUNTED_TOKENS:
            break
    scale = sum(map(cost_of, packs)) / counted / steps
    return Counts(
        work.tokens * sum(map(tokens_of, packs)) / tokens / steps,
        work.forward_flops * scale,
        work.backward_flops * scale,
        work.recomputed_flops * scale,
        sum(_encoding_flops(job, batch) for batch in job.batches) / steps,
    )


def time_step(job: PlannedRun, counts: Counts, speed: Speed) -> Timing:
    """One micro-batch of middling cost is timed, and the others go at its rate."""
    config, packs = job.config, sorted(job.packs, key=cost_of)
    typical = packs[len(packs) // 2]
    if cost_of(typical) > 0.75 * cost_of(job.heaviest):
        typical = job.heaviest  # It is traced for its memory anyway.
    rounds, steps, groups = job.rounds, len(job.batches), len(job.rounds[0])
    imbalance = groups * sum(max(map(cost_of, each)) for each in rounds) / sum(map(cost_of, packs))
    stretches, work, parked = job.trace(typical)
    repeats = imbalance * (counts.forward + counts.backward) / groups / (work.forward_flops + work.backward_flops)
    operations = all_operations(stretches)
    model = repeats * (speed.seconds(operations) + looping_seconds(operations, job.machine))

    stretch, flops = job.encoding.trace(job.bulkiest, job.sequence_size)
    slowest = sum(max(_encoding_flops(job, samples) for samples in each) for each in rounds) / steps
    encoding = speed.seconds(stretch.operations) * slowest / job.sequence_size / flops
    reading = _reading_seconds(job) * config.data.global_batch_size / job.machine.devices

    trained = [weight for weight in job.network.weights if weight.is_trained]
    seconds = {
        "model": model,
        "tokenizer": encoding if job.encodes_live else 0,
        "optimizer": speed.update_seconds(sum(weight.share(job.shards) for weight in trained), len(trained))
        / job.network.turns,
    }
    if not job.machine.is_cpu:  # Each pass fetches a block's weights while the block before it computes.
        rate, fetched = host_rate(job.machine), 2 * len(rounds) / steps * job.offloaded_bytes / job.network.turns
        seconds["transfers"] = 2 * repeats * parked / rate + _unhidden(job, fetched / rate, model)
    sent, seconds["communication"] = _communicate(job, stretches, repeats, speed, model)
    workers, busy = config.data.num_workers, sum(seconds.values()) - seconds["tokenizer"] + encoding
    waiting = max(reading / workers - busy, 0) if workers else reading
    seconds["reading"] = waiting if job.encodes_live else 0
    return Timing({name: each for name, each in seconds.items() if each}, sent, encoding + waiting)


def host_rate(machine: Machine) -> float:
    """Return the bytes a second that a GPU copies from or to pinned memory."""
    return (machine.sheet.host_gb_s if machine.sheet else _PCIE_GB_S) * 1e9 * LINK_REACHED


def _unhidden(job: PlannedRun, fetch_seconds: float, model_seconds: float) -> float:
    """Only the offloaded blocks' own work hides their fetching, as the device has room for just one block ahead."""
    return max(fetch_seconds - model_seconds * job.offloaded_blocks / job.network.depth, 0)


def _communicate(
    job: PlannedRun, stretches: list[Stretch], repeats: float, speed: Speed, model_seconds: float
) -> tuple[dict[str, int], float]:
    """Return the bytes that a device sends, by kind, and the seconds that they add to the step."""
    if job.machine.devices == 1:
        return {}, 0
    network, shards, copies = job.network, job.shards, job.machine.devices // job.shards
    blocks = network.block_weights[: len(network.block_weights) // network.turns]
    weights = (bytes_of(network.outer_weights) + sum(map(network.gathered_bytes, blocks))) / shards
    gradients, micro_batches = job.gradient_bytes, len(job.rounds) / len(job.batches)
    sent = {
        "weights": micro_batches * 2 * (shards - 1) * weights,  # gathered for each of the two passes
        "gradients": micro_batches * (shards - 1) * gradients,
        "replicas": 2 * (copies - 1) / copies * gradients,
        "sequence": repeats * sum(each.copies * each.exchanged for each in stretches),
    }
    hops = (len(blocks) + 1) * (3 * micro_batches * (shards - 1) + 2 * (copies - 1))
    hop_seconds = _CPU_HOP_SECONDS if job.machine.is_cpu else _GPU_HOP_SECONDS
    for_weights = hops * hop_seconds + (sent["weights"] + sent["gradients"]) / _link_rate(job, speed, shards, flows=1)
    for_weights += sent["replicas"] / _link_rate(job, speed, job.machine.devices, flows=shards)
    if not job.machine.is_cpu:  # A GPU gathers the next block's weights while it computes.
        for_weights = max(for_weights - model_seconds, 0)
    for_tokens = micro_batches * sum(each.copies * each.exchanges for each in stretches) * hop_seconds
    for_tokens += sent["sequence"] / _link_rate(job, speed, job.sequence_size, flows=job.sequence_size)
    # Every block is copied whole out of the buffer that it was gathered in, and its gradients into another.
    for_copies = 2 * micro_batches * shards * (2 * weights + gradients) / speed.memory_rate if shards > 1 else 0
    return {name: round(size) for name, size in sent.items() if size}, for_tokens + for_copies + for_weights


def _link_rate(job: PlannedRun, speed: Speed, span: int, flows: int) -> float:
    """Return the bytes a second that a device sends in a group that stretches over `span` neighbouring ranks. Where
    that is more than a node, `flows` devices of each node share its network."""
    if job.machine.is_cpu:
        return speed.memory_rate / (2 * _GLOO_COPIES)  # A copy reads and writes each byte.
    gb_s = sheet.link_gb_s if (sheet := job.machine.sheet) else _PCIE_GB_S
    if sheet and span > sheet.node_size:
        gb_s = min(gb_s, sheet.network_gb_s * max(sheet.node_size / flows, 1))
    return gb_s * 1e9 * LINK_REACHED


def _encoding_flops(job: PlannedRun, samples: Pack) -> int:
    shapes = Counter((drawn.sample.size, drawn.sample.frames) for drawn in samples)
    return job.encodes * sum(count * job.encoding.flops(*shape) for shape, count in shapes.items())


def _reading_seconds(job: PlannedRun) -> float:
    """Time the reading of a sample. This machine's disk and cores say nothing of another's."""
    if not (job.has_data and job.machine.device and job.network.reads_pixels):
        return 0
    draws = [drawn for batch in job.batches[:_MOST_READ] for drawn in batch]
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
