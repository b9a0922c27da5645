"""Add up what a GPU's process holds in the host's memory, at each moment that could be its fullest."""

from collections.abc import Iterator

from halation.plan.inputs import pixel_bytes
from halation.plan.job import PlannedRun
from halation.plan.memory import Parts, Peak, peak_memory, preview_peak
from halation.plan.network import bytes_of
from halation.tokenizer.memory import GIB

HOST_RUNTIME_BYTES = 3 * GIB  # for the interpreter, and the libraries with their kernels
_BATCHES_AHEAD = 2  # of each loader worker
# A text encoder is read a tensor at a time. Its table of tokens, as stored and as cast, is up to this share of it.
_READ_AT_ONCE = 0.6


def peak_host_memory(job: PlannedRun, runtime_bytes: int) -> Peak:
    if job.machine.is_cpu:
        return peak_memory(job, runtime_bytes)
    peaks = (Peak.of(moment, {"runtime": HOST_RUNTIME_BYTES} | parts) for moment, parts in _moments(job, runtime_bytes))
    return max(peaks, key=lambda peak: peak.total)


def _moments(job: PlannedRun, runtime_bytes: int) -> Iterator[tuple[str, Parts]]:
    config, network = job.config, job.network
    weights = {"weights": job.offloaded_bytes}
    frames = {"pixels": (1 + _BATCHES_AHEAD * config.data.num_workers) * pixel_bytes(job.bulkiest) // 4}  # as bytes
    beside = weights if len(network.models) > 1 else {}
    yield "while captions are embedded", beside | {"text_encoder": int(_READ_AT_ONCE * network.text_encoder_bytes)}
    yield "while end frames are embedded", beside | {"image_encoder": job.image_encoder_bytes}
    if job.fills_cache:
        yield "while the cache is filled", weights | frames
    training = weights | {"activations": job.trace(job.heaviest).parked} | (frames if job.encodes_live else {})
    saved = bytes_of(network.saved_weights, job.shards, trained_only=config.trains_adapters)
    parts = [saved, job.optimizer_bytes, job.averaged_bytes]
    is_whole = config.trainer.saves_in_background(job.machine.devices)
    yield "while a checkpoint is saved", training | {"checkpoint": sum(parts) if is_whole else max(parts)}
    if job.has_previews:  # The checkpoints' buffers are freed for it.
        yield "while a preview's end frames are embedded", weights | {"image_encoder": job.image_encoder_bytes}
        yield "while a preview is sampled", weights | {"expert": network.guest_bytes * job.has_guest}
        left = preview_peak(job, runtime_bytes, decoding=True).parts.get("weights", 0)
        yield "while a preview is decoded", {"weights": job.weight_bytes - left}
