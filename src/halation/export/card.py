"""The model card: what an export is, where it came from, and how to load it."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from halation.models.config import adapters_of
from halation.models.exporter import FOLDER, HEADS_FILE, DiffusersLoader, Exporter
from halation.pretrained.pipeline import Pipeline
from halation.run.config import Config
from halation.run.export_record import ExportRecord

_FOLDER = f'"{FOLDER}"'
_DTYPE = "dtype=torch.bfloat16"
_OTHER_WEIGHTS = (
    "The Python below puts the adapter on the variant's published weights. If the run's own files held other weights, "
    "use a merged export instead."
)


def write_card(exporter: Exporter, config: Config, record: ExportRecord, notes: Sequence[str], folder: Path) -> None:
    source, loader, pipeline = config.base, exporter.loader(), exporter.model.pipeline
    has_files = pipeline is not None and not pipeline.is_whole
    is_local = has_files or (source is not None and Path(source).is_dir())
    names = source.split(",") if source and has_files else [source or ""]
    base = " and ".join(Path(name).name for name in names) if is_local else source
    code = loader and _diffusers_code(exporter, loader, record.adapter, folder)
    header = {"tags": ["halation", *(["lora"] if record.adapter else [])]}
    header_extras = {"library_name": "diffusers" if code else None, "base_model": None if is_local else base}
    paragraphs = [
        f"---\n{yaml.safe_dump(header | {key: value for key, value in header_extras.items() if value})}---",
        f"# {'An adapter for' if record.adapter else 'A fine-tuned'} {base}"
        if base
        else "# A model trained from scratch",
        _description(exporter, record, base),
        *notes,
        *exporter.gaps(),
        *exporter.notes(),
        *([_OTHER_WEIGHTS] if has_files and record.adapter else []),
        "## Use",
        "```sh\n" + "\n".join(exporter.commands()) + "\n```",
        *(["```python\n" + "\n".join(code) + "\n```"] if code else []),
    ]
    (folder / "README.md").write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8", errors="backslashreplace")


def _description(exporter: Exporter, record: ExportRecord, base: str | None) -> str:
    lora, data = adapters_of(exporter.model.config), record.data
    frames = f"clips of {data['frames']} frames at {data['fps']:g} fps" if data["frames"] > 1 else "pictures"
    sentences = [
        f"This is {exporter.description}, trained with Halation for {record.step} steps, mostly on {frames} of "
        "{}x{}.".format(*data["size"]),
        f"It holds the {'averaged (EMA)' if record.ema else 'live'} weights.",
    ]
    if rank := lora.rank:
        form = "which is here on its own" if record.adapter else "which is merged into the weights"
        sentences.append(f"Training used LoRA of rank {rank} and alpha {lora.alpha or rank:g}, {form}.")
    if base:
        sentences.append(f"It started from {base}, whose licence may also govern it.")
    return " ".join(sentences)


def _base_arguments(base: Pipeline) -> str:
    home = base.home.removesuffix(f"@{base.revision}")
    if Path(home).is_dir():
        return f'"path/to/{Path(home).name}"'
    return f'"{home}"' + f', revision="{base.revision}"' * bool(base.revision)


def _diffusers_code(exporter: Exporter, loader: DiffusersLoader, adapter: bool, folder: Path) -> list[str]:
    name, base = loader.class_name, exporter.model.pipeline
    source = _base_arguments(base) if adapter and base else _FOLDER
    if loader.is_pipeline:
        transformer, has_own_vae = "pipeline.transformer", adapter and (folder / "vae").is_dir()
        source += ", vae=vae" * has_own_vae + loader.arguments
        body = [f'pipeline = {name}.from_pretrained({source}, {_DTYPE}).to("cuda")']
        if has_own_vae:
            body.insert(0, f'vae = AutoencoderKLWan.from_pretrained({_FOLDER}, subfolder="vae", {_DTYPE})')
            name = f"AutoencoderKLWan, {name}"
        if adapter and (folder / "scheduler").is_dir():
            body.append(f'pipeline.scheduler = pipeline.scheduler.from_pretrained({_FOLDER}, subfolder="scheduler")')
    else:
        transformer = "transformer"
        body = [f'transformer = {name}.from_pretrained({source}, subfolder="transformer", {_DTYPE}).to("cuda")']
    imports = ["import torch", f"from diffusers import {name}"]
    for component in exporter.networks if adapter else ():
        into = f", load_into_{component}=True" * (component != "transformer")
        body.append(f'{loader.load_adapter}({_FOLDER}, weight_name="{exporter.adapter_file(component)}"{into})')
    if (folder / HEADS_FILE).exists():
        imports.append("from safetensors.torch import load_file")
        body.append(f'{transformer}.load_state_dict(load_file({_FOLDER[:-1]}/{HEADS_FILE}"), strict=False)')
    return [*imports, "", *body]
