"""Turn a config and a machine into a plan."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from halation.data.dataset import Dataset
from halation.device_memory import free_bytes, resident_bytes
from halation.devices import NO_GROUPED_KERNEL, dtype_name
from halation.parallel.world import World
from halation.plan.advice import advise, assess
from halation.plan.host import HOST_RUNTIME_BYTES, peak_host_memory
from halation.plan.inputs import load_open_config
from halation.plan.job import PlannedRun
from halation.plan.machine import Machine, choose_machine
from halation.plan.memory import GPU_SLACK, peak_memory, preview_peak, set_tokenizer_budget
from halation.plan.recomputation import describe_modes, over_budget, with_fastest_modes
from halation.plan.report import Caching, Plan, Remedy
from halation.plan.speed import REACHED, Speed, speed_of
from halation.plan.step import LINK_REACHED, Counts, Timing, count, host_rate, time_step
from halation.plan.tokenizer import windows_of
from halation.plan.tracing import as_on_a_gpu
from halation.report.writer import load_charts
from halation.run.config import Config
from halation.run.model import choose_objective
from halation.tokenizer import WanTokenizer
from halation.tokenizer.memory import GIB

_GPU_CONTEXT_BYTES, _GPU_COLLECTIVES_BYTES = 3 * GIB // 2, GIB

log = logging.getLogger(__name__)


def plan(
    source: Path | Mapping[str, Any],
    overrides: Iterable[str] = (),
    hardware: str | None = None,
    devices: int = 1,
    memory_gib: float | None = None,
    host_gib: float | None = None,
) -> Plan:
    """Return what training would cost on `devices` devices of this machine or of `hardware`. Nothing is written."""
    config, machine = load_open_config(source, overrides), choose_machine(hardware, devices, memory_gib, host_gib)
    choose_objective(config)  # A mistake is found before the data is scanned.
    with _planned(config, machine) as (job, speed):
        job = with_fastest_modes(job, _runtime_bytes(machine))
        counts = count(job)
        timing = time_step(job, counts, speed)
        # After the probe, this process has loaded the code and the kernels that training would.
        runtime_bytes = _runtime_bytes(machine)
        peak, host = peak_memory(job, runtime_bytes), peak_host_memory(job, runtime_bytes)
        assumptions = [*job.assumptions, *_assumptions(job, runtime_bytes, timing.seconds)]
        preview_bytes = preview_peak(job, runtime_bytes).total if job.has_previews else 0
        fits = assess(job, runtime_bytes, [], 0).fits
        remedy = None if fits else advise(job, runtime_bytes, partial(_seconds, speed))

    flops = {"forward": counts.forward, "backward": counts.backward}
    flops |= {"tokenizer": counts.encoding} if job.encodes_live else {}
    weights, seconds = job.network.weights, sum(timing.seconds.values())
    cache_bytes, caching = _caching(job, counts, timing)
    return Plan(
        hardware=machine.name,
        devices=devices,
        is_estimate=machine.device is None,
        precision=dtype_name(job.network.model.precision),
        parameters=sum(weight.elements for weight in weights),
        trained_parameters=sum(weight.elements for weight in weights if weight.is_trained),
        samples_per_step=config.data.global_batch_size,
        tokens_per_step=round(counts.tokens),
        micro_batches=job.micro_batches,
        flops_per_step=round(sum(flops.values())),
        flops={name: round(value) for name, value in flops.items()},
        recomputed_flops=round(counts.recomputed),
        peak_memory_bytes=peak.total,
        peak_moment=peak.moment,
        memory=peak.parts,
        device_memory_bytes=machine.memory_bytes,
        preview_memory_bytes=preview_bytes,
        peak_host_memory_bytes=host.total,
        peak_host_moment=host.moment,
        host_memory=host.parts,
        host_memory_bytes=machine.host_bytes,
        fits=fits,
        remedy=remedy,
        seconds_per_step=seconds,
        seconds=timing.seconds,
        steps=config.trainer.max_iter,
        total_seconds=config.trainer.max_iter * seconds + caching.fill_seconds * caching.is_used,
        sent_bytes=timing.sent_bytes,
        cache_bytes=cache_bytes,
        caching=caching,
        assumptions=assumptions,
    )


def fit(config: Config, machine: Machine) -> Remedy:
    """Return the mildest overrides under which the run and its previews fit. There may be no need for any."""
    with _planned(config, machine) as (job, speed):
        return advise(job, _runtime_bytes(machine), partial(_seconds, speed))


def settle_checkpointing(config: Config, dataset: Dataset, world: World) -> Config:
    """Return the config that a run builds its models from, in which the mode `auto` has been chosen for its devices.

    Every rank must call this before it holds the network. The choice is not stored, so it suits each start's devices.
    """
    if config.model.activation_checkpointing.mode != "auto":
        return config
    machine = choose_machine(None, world.size, None)
    assert machine.device
    runtime_bytes, choice = _runtime_bytes(machine), None
    free = min(world.gather(min(machine.memory_bytes - runtime_bytes, free_bytes(machine.device))))
    if world.rank == 0:
        with _imagining(machine), torch.random.fork_rng([]):
            job = PlannedRun(config, replace(machine, memory_bytes=free + runtime_bytes), dataset, callbacks=())
            job = with_fastest_modes(job, runtime_bytes)
            excess = over_budget(job, runtime_bytes)
        choice = job.checkpointing
        log.info("%s", describe_modes(job))
        if excess:
            log.warning("%s", excess)
    choice = world.gather(choice)[0]
    assert choice
    return config.with_checkpointing(choice)


@contextmanager
def _planned(config: Config, machine: Machine) -> Iterator[tuple[PlannedRun, Speed]]:
    with _imagining(machine):
        job = PlannedRun(config, machine)
        set_tokenizer_budget(job, _runtime_bytes(machine))
        with speed_of(machine) as speed:
            yield job, speed


@contextmanager
def _imagining(machine: Machine) -> Iterator[None]:
    with nullcontext() if machine.is_cpu else as_on_a_gpu(), ExitStack() as restore:
        # The tokenizer would warn of its budget under each of the settings that are only tried.
        tokenizer_log = logging.getLogger(WanTokenizer.__module__)
        restore.callback(tokenizer_log.setLevel, tokenizer_log.level)
        tokenizer_log.setLevel(logging.ERROR)
        yield


def _seconds(speed: Speed, job: PlannedRun) -> float:
    return sum(time_step(job, count(job), speed).seconds.values())


def _runtime_bytes(machine: Machine) -> int:
    if not machine.is_cpu:
        return _GPU_CONTEXT_BYTES + _GPU_COLLECTIVES_BYTES * (machine.devices > 1)
    load_charts()  # A run holds Matplotlib for its report.
    return resident_bytes()


def _caching(job: PlannedRun, counts: Counts, timing: Timing) -> tuple[int, Caching]:
    config, samples, encoding = job.config, job.dataset.samples, job.encoding
    is_used, run_seconds = bool(config.data.cache), config.trainer.max_iter * timing.live_seconds
    if not job.network.reads_pixels:
        return 0, Caching(is_used, 0, 0, pays=False)
    sizes = list(map(job.cache_bytes, samples))
    if not job.has_data:
        draws = config.trainer.max_iter * config.data.global_batch_size
        return round(draws * fmean(sizes)), Caching(is_used, run_seconds, run_seconds, pays=None)
    flops = sum(windows_of(sample) * encoding.flops(sample.size, sample.frames) for sample in samples)
    fill_seconds = timing.live_seconds * job.encodes * flops / counts.encoding
    return sum(sizes), Caching(is_used, fill_seconds, run_seconds, pays=fill_seconds < run_seconds)


def _assumptions(job: PlannedRun, runtime_bytes: int, seconds: dict[str, float]) -> Iterator[str]:
    config, machine, sheet, model = job.config, job.machine, job.machine.sheet, job.network.model
    if sheet and not machine.device:
        yield (
            f"Each {machine.name} has {sheet.bfloat16_tflops:g} TFLOPS in bfloat16, {sheet.float32_tflops:g} in "
            f"float32, and memory of {sheet.memory_gb_s:g} GB/s. It sends {sheet.link_gb_s:g} GB/s within a node of "
            f"{sheet.node_size}, and {sheet.network_gb_s:g} GB/s between nodes."
        )
        yield (
            "Of those, matmuls reach {matmul:.0%}, attention {attention:.0%}, convs {conv:.0%}, memory {memory:.0%} "
            "and links {links:.0%}. The data arrives in time.".format(**REACHED, links=LINK_REACHED)
        )
    if not machine.is_cpu:
        yield (
            f"The driver and its libraries take {runtime_bytes / GIB:g} GiB, and the allocator adds {GPU_SLACK:.0%} "
            f"to the tensors that come and go. On the host, the process itself takes {HOST_RUNTIME_BYTES / GIB:g} GiB."
        )
    if "transfers" in seconds or (job.offloaded_bytes and not machine.is_cpu):
        yield (
            f"The host's link moves {host_rate(machine) / 1e9:.3g} GB/s. Offloaded blocks arrive while others compute, "
            "and a step waits for offloaded activations."
        )
    if job.network.turns > 1:
        yield "A step trains one of the experts, and both are held."
    if model.has_experts and machine.loops_over_experts(model.precision):
        yield f"{NO_GROUPED_KERNEL} The step's time counts that."
    if job.network.calls_by_block:
        yield "Weights are taken to be gathered or fetched twice in a micro-batch, but a rollout does so in each call."
    elif len(job.network.roles) > 1:
        yield "Every step is taken to update all of the objective's trainable roles."
    if config.trainer.compile:
        yield "The model is planned without trainer.compile, which should make it faster and no larger."
    if config.model.activation_checkpointing.mode == "auto":
        yield describe_modes(job)
    if excess := over_budget(job, runtime_bytes):
        yield excess
    if job.tunes_tokenizer:
        yield "The tokenizer is planned on its eager path. Compiled, it needs fewer FLOPs and more weights."
    if job.has_previews:
        peak = preview_peak(job, runtime_bytes)
        fate = "fits" if peak.total <= machine.memory_bytes else "does not fit, so previews will be skipped"
        holding = f"A device holds up to {peak.total / GIB:.1f} GiB {peak.moment}, which {fate}."
        yield f"The device's peak leaves previews out. {holding}"
