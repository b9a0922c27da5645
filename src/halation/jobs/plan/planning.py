"""A config and a machine to a plan."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any

from halation.callbacks.sampling import SamplingCallback
from halation.device_memory import resident_bytes
from halation.devices import dtype_name
from halation.jobs.callbacks import build_callbacks
from halation.jobs.plan.advice import advise
from halation.jobs.plan.inputs import load_open_config
from halation.jobs.plan.job import Job, Variant
from halation.jobs.plan.machine import GIB, Machine, choose_machine
from halation.jobs.plan.memory import GPU_SLACK, gpu_runtime_bytes, peak_memory, preview_bytes, tokenizer_budget
from halation.jobs.plan.report import Caching, Plan, Remedy
from halation.jobs.plan.speed import LINK_REACHED, REACHED, speed_of
from halation.jobs.plan.step import Counts, Timing, count, time_step
from halation.jobs.plan.tokenizer import windows_of
from halation.jobs.plan.tracing import as_on_a_gpu
from halation.models.mot import MoTModel
from halation.models.mot.mlp import NO_GROUPED_KERNEL


def plan(
    source: Path | Mapping[str, Any],
    overrides: Iterable[str] = (),
    hardware: str | None = None,
    devices: int = 1,
    memory_gib: float | None = None,
) -> Plan:
    """What training would cost on so many devices of this machine, or of the named hardware. Nothing is written."""
    config, machine = load_open_config(source, overrides), choose_machine(hardware, devices, memory_gib)
    with nullcontext() if machine.is_cpu else as_on_a_gpu():
        job = Job(config, machine)
        variant = job.variant(config)
        counts = count(job, variant)
        with speed_of(machine) as speed:
            timing = time_step(job, variant, counts, speed, tokenizer_budget(job, variant, _runtime_bytes(machine)))
        # After the probe, this process has loaded the code and the kernels that training would.
        runtime_bytes = _runtime_bytes(machine)
        peak, remedy = peak_memory(job, variant, runtime_bytes), None
        previews = _of_previews(job, variant, runtime_bytes)
        if peak.total > machine.memory_bytes:
            changes, changed = advise(job, runtime_bytes)
            remedy = Remedy(changes, changed.total, changed.total <= machine.memory_bytes)

    flops = {"forward": counts.forward, "backward": counts.backward}
    flops |= {} if config.data.cache else {"tokenizer": counts.encoding}
    weights, seconds = variant.network.weights, sum(timing.seconds.values())
    cache_bytes, caching = _caching(job, counts, timing)
    return Plan(
        hardware=machine.name,
        devices=devices,
        is_estimate=machine.device is None,
        precision=dtype_name(job.model.precision),
        parameters=sum(weight.elements for weight in weights),
        trained_parameters=sum(weight.elements for weight in weights if weight.is_trained),
        samples_per_step=config.data.global_batch_size,
        tokens_per_step=round(counts.tokens),
        micro_batches=max(len(step[0]) for step in variant.steps),
        flops_per_step=round(sum(flops.values())),
        flops={name: round(value) for name, value in flops.items()},
        recomputed_flops=round(counts.recomputed),
        peak_memory_bytes=peak.total,
        peak_moment=peak.moment,
        memory=peak.parts,
        device_memory_bytes=machine.memory_bytes,
        fits=remedy is None,
        remedy=remedy,
        seconds_per_step=seconds,
        seconds=timing.seconds,
        steps=config.trainer.max_iter,
        total_seconds=config.trainer.max_iter * seconds + caching.fill_seconds * caching.is_used,
        sent_bytes=timing.sent_bytes,
        cache_bytes=cache_bytes,
        caching=caching,
        assumptions=[*job.assumptions, *_assumptions(job), *previews],
    )


def _runtime_bytes(machine: Machine) -> int:
    return resident_bytes() if machine.is_cpu else gpu_runtime_bytes(machine.devices)


def _of_previews(job: Job, variant: Variant, runtime_bytes: int) -> list[str]:
    if not any(isinstance(hook, SamplingCallback) for hook in build_callbacks(job.config.callbacks)):
        return []
    size = preview_bytes(job, variant, runtime_bytes)
    fate = "fits" if size <= job.machine.memory_bytes else "does not fit, so previews will be skipped"
    return [
        f"The peak leaves previews out. While one is decoded, a device holds up to {size / GIB:.1f} GiB, which {fate}."
    ]


def _caching(job: Job, counts: Counts, timing: Timing) -> tuple[int, Caching]:
    config, samples, encoding = job.config, job.dataset.samples, job.encoding
    run_seconds = config.trainer.max_iter * timing.live_seconds
    if not job.has_data:
        draws = config.trainer.max_iter * config.data.global_batch_size
        size = round(draws * fmean(encoding.cache_bytes([sample]) for sample in samples))
        return size, Caching(bool(config.data.cache), run_seconds, run_seconds, pays=None)
    flops = sum(windows_of(sample) * encoding.flops(sample.size, sample.frames) for sample in samples)
    fill_seconds = timing.live_seconds * flops / counts.encoding
    return encoding.cache_bytes(samples), Caching(
        bool(config.data.cache), fill_seconds, run_seconds, pays=fill_seconds < run_seconds
    )


def _assumptions(job: Job) -> list[str]:
    config, machine, sheet, found = job.config, job.machine, job.machine.sheet, []
    if sheet and not machine.device:
        found += [
            f"Each {machine.name} has {sheet.bfloat16_tflops:g} TFLOPS in bfloat16, {sheet.float32_tflops:g} in "
            f"float32, and memory of {sheet.memory_gb_s:g} GB/s. It sends {sheet.link_gb_s:g} GB/s within a node of "
            f"{sheet.node_size}, and {sheet.network_gb_s:g} GB/s between nodes.",
            "Of those, matmuls reach {matmul:.0%}, attention {attention:.0%}, convs {conv:.0%}, memory {memory:.0%} "
            "and links {links:.0%}. The data arrives in time.".format(**REACHED, links=LINK_REACHED),
        ]
    if not machine.is_cpu:
        found.append(
            f"The driver and its libraries take {gpu_runtime_bytes(machine.devices) / GIB:g} GiB, and the allocator "
            f"adds {GPU_SLACK:.0%} to the tensors that come and go."
        )
    if (
        isinstance(job.model, MoTModel)
        and job.model.shape.num_experts
        and machine.loops_over_experts(job.model.precision)
    ):
        found.append(f"{NO_GROUPED_KERNEL} The step's time counts that.")
    if config.trainer.compile:
        found.append("The model is planned without trainer.compile, which should make it faster and no larger.")
    if any(
        (config.callbacks.get(name) or {}).get("enabled") for name in ("compile_tokenizer", "aot_compile_tokenizer")
    ):
        found.append("The tokenizer is planned on its eager path. Compiled, it needs fewer FLOPs and more weights.")
    return found
