"""A plan, whose fields are its JSON, and the same as text."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

_PART_NAMES = {
    "ema": "EMA",
    "text_encoder": "text encoder",
    "mapped": "mapped files",
    "gathered": "gathered weights",
    "encoding": "tokenizer's work",
    "checkpoint": "checkpoint's copy",
}


@dataclass(frozen=True)
class Remedy:
    overrides: list[str]
    peak_memory_bytes: int
    fits: bool  # If not, these are the strongest settings that there are.


@dataclass(frozen=True)
class Caching:
    is_used: bool
    fill_seconds: float
    saved_seconds: float  # over the run
    pays: bool | None  # None without the data


@dataclass(frozen=True)
class Plan:
    hardware: str
    devices: int
    is_estimate: bool  # from a data sheet, and not from a probe
    precision: str
    parameters: int
    trained_parameters: int
    samples_per_step: int
    tokens_per_step: int
    micro_batches: int  # on each rank
    flops_per_step: int  # over all devices
    flops: dict[str, int]
    recomputed_flops: int
    peak_memory_bytes: int  # on each device
    peak_moment: str
    memory: dict[str, int]
    device_memory_bytes: int
    fits: bool
    remedy: Remedy | None
    seconds_per_step: float
    seconds: dict[str, float]
    steps: int
    total_seconds: float
    sent_bytes: dict[str, int]  # by each device in a step
    cache_bytes: int
    caching: Caching
    assumptions: list[str]


def describe(plan: Plan) -> str:
    basis = "An estimate from the data sheet for" if plan.is_estimate else "Calibrated by a probe of this machine, for"
    repeated = f", and {_flops(plan.recomputed_flops)} more that checkpointing repeats" if plan.recomputed_flops else ""
    rows = [
        ("Parameters", f"{_count(plan.parameters)}, of which {_count(plan.trained_parameters)} are trained"),
        ("A step", f"{plan.samples_per_step:,} samples and {plan.tokens_per_step:,} tokens"),
        ("  micro-batches", f"{plan.micro_batches} on each device"),
        ("Work a step", _flops(plan.flops_per_step) + repeated),
        *_parts(plan.flops, _flops),
        ("Memory a device", f"{_size(plan.peak_memory_bytes)}, {plan.peak_moment}"),
        *_parts(plan.memory, _size),
        ("Time a step", _duration(plan.seconds_per_step)),
        *_parts(plan.seconds, _duration),
        ("Total time", f"{_duration(plan.total_seconds)} for {plan.steps:,} steps"),
        *([("Sent a step", f"{_size(sum(plan.sent_bytes.values()))} by each device")] if plan.sent_bytes else []),
        *_parts(plan.sent_bytes, _size),
        ("Latent cache", _size(plan.cache_bytes)),
    ]
    paragraphs = [
        f"{basis} {plan.devices:,} x {plan.hardware} in {plan.precision}.",
        "\n".join(f"{name:<22}{value}" for name, value in rows),
        *(["Assumptions:\n" + "\n".join(f"- {line}" for line in plan.assumptions)] if plan.assumptions else []),
        f"{_on_caching(plan.caching)}\n{_on_fit(plan)}",
    ]
    return "\n\n".join(paragraphs)


def _on_fit(plan: Plan) -> str:
    available, remedy = _size(plan.device_memory_bytes), plan.remedy
    if remedy is None:
        return f"It fits in {available}."
    overrides, peak = " ".join(remedy.overrides), _size(remedy.peak_memory_bytes)
    if remedy.fits:
        return f"It does not fit in {available}. It would, at {peak}, with:\n  {overrides}"
    even = f" It would need {peak} even with:\n  {overrides}\n" if overrides else " "
    return f"It does not fit in {available}.{even}Use more or larger devices, a smaller model, or smaller samples."


def _on_caching(caching: Caching) -> str:
    if caching.pays is None:
        return "Caching latents pays once samples are seen more than once; set data.path to find out."
    verdict = "pays" if caching.pays else "does not pay in one run"
    change = " Set data.cache=FOLDER." if caching.pays and not caching.is_used else ""
    return (
        f"Caching latents {verdict}: it takes {_duration(caching.fill_seconds)} once, "
        f"and saves {_duration(caching.saved_seconds)}.{change}"
    )


def _parts(parts: Mapping[str, float], show: Callable[[float], str]) -> list[tuple[str, str]]:
    return [(f"  {_PART_NAMES.get(name, name)}", f"  {show(value)}") for name, value in parts.items()]


def _scaled(value: float, units: Mapping[str, float]) -> str:
    unit = max(
        (unit for unit, size in units.items() if size <= value), key=units.__getitem__, default=next(iter(units))
    )
    number = value / units[unit]
    return f"{number:,.0f}{unit}" if number >= 100 else f"{number:.3g}{unit}"


def _count(value: float) -> str:
    return _scaled(value, {unit: 1000**power for power, unit in enumerate(["", *"kMBT"])})


def _flops(value: float) -> str:
    return _scaled(value, {f" {unit}FLOP": 1000**power for power, unit in enumerate(["", *"kMGTPE"])})


def _size(value: float) -> str:
    return _scaled(value, {f" {unit}B": 1024**power for power, unit in enumerate(["", "Ki", "Mi", "Gi", "Ti", "Pi"])})


def _duration(seconds: float) -> str:
    return _scaled(seconds, {" ms": 1e-3, " s": 1, " min": 60, " h": 3600, " days": 86400})
