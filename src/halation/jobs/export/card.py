"""The model card: what an export is, where it came from, and how to load it."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from halation.jobs.export import cosmos3
from halation.jobs.export.record import Record
from halation.jobs.export.weights import ADAPTER_FILE, HEADS_FILE
from halation.models.base import DiffusionModel
from halation.models.dit import DiTConfig
from halation.models.mot import MoTConfig, MoTModel
from halation.models.text_model import TextModel
from halation.training.config import Config

_KINDS = {"dit": "a class-conditional DiT", "mot": "an OmniMoT (the architecture of Cosmos3)", "wan": "a Wan model"}
_FOLDER = '"path/to/this/folder"'
_DTYPE = "dtype=torch.bfloat16"


def gaps(model: DiffusionModel) -> list[str]:
    """What diffusers cannot do with a text model's export."""
    if not isinstance(model, MoTModel):
        return []
    return list(filter(None, (gap(model) for gap in (cosmos3.transformer_gap, cosmos3.text_gap, cosmos3.sound_gap))))


def write_card(model: DiffusionModel, config: Config, record: Record, notes: Sequence[str], folder: Path) -> None:
    source = config.pretrained or (config.model.language_model if isinstance(config.model, MoTConfig) else None)
    is_local = source is not None and Path(source).is_dir()
    base = Path(source).name if source and is_local else source
    code = _diffusers_code(model, f'"path/to/{base}"' if is_local else f'"{base}"', record.adapter, folder)
    header = {"tags": ["halation", *(["lora"] if record.adapter else [])]}
    header_extras = {"library_name": "diffusers" if code else None, "base_model": None if is_local else base}
    request = '--prompt "..."' if isinstance(model, TextModel) else "--class-ids 0"
    paragraphs = [
        f"---\n{yaml.safe_dump(header | {key: value for key, value in header_extras.items() if value})}---",
        f"# {'An adapter for' if record.adapter else 'A fine-tuned'} {base}"
        if base
        else "# A model trained from scratch",
        _description(config, record, base),
        *notes,
        *_conventions(model, record),
        "## Use",
        f"```sh\nhalation sample path/to/this/folder --out samples {request}\n```",
        *(["```python\n" + "\n".join(code) + "\n```"] if code else []),
    ]
    (folder / "README.md").write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8", errors="backslashreplace")


def _description(config: Config, record: Record, base: str | None) -> str:
    model, data = config.model, record.data
    frames = f"clips of {data['frames']} frames at {data['fps']:g} fps" if data["frames"] > 1 else "pictures"
    sentences = [
        f"This is {_KINDS[model.kind]}, trained with Halation for {record.step} steps, mostly on {frames} of "
        "{}x{}.".format(*data["size"]),
        f"It holds the {'averaged (EMA)' if record.ema else 'live'} weights.",
    ]
    if not isinstance(model, DiTConfig) and (rank := model.lora.rank):
        form = "which is here on its own" if record.adapter else "which is merged into the weights"
        sentences.append(f"Training used LoRA of rank {rank} and alpha {model.lora.alpha or rank:g}, {form}.")
    if base:
        sentences.append(f"It started from {base}, whose licence may also govern it.")
    return " ".join(sentences)


def _conventions(model: DiffusionModel, record: Record) -> list[str]:
    if not isinstance(model, TextModel):
        return ["A class id is a place in `data.class_names` of `halation.json`. diffusers can load only `vae/`."]
    if isinstance(model, MoTModel) and record.data["action_mean"]:
        return [
            f"Actions use the projections of embodiment {model.config.embodiment}. The transformer takes and gives "
            "them normalised by `data.action_mean` and `data.action_std` of `halation.json`."
        ]
    return []


def _diffusers_code(model: DiffusionModel, base: str, adapter: bool, folder: Path) -> list[str]:
    is_mot = isinstance(model, MoTModel)
    if not isinstance(model, TextModel) or (isinstance(model, MoTModel) and cosmos3.transformer_gap(model)):
        return []
    source = base if adapter else _FOLDER
    if isinstance(model, MoTModel) and cosmos3.text_gap(model):
        name, transformer = cosmos3.TRANSFORMER_CLASS, "transformer"
        body = [f'transformer = {name}.from_pretrained({source}, subfolder="transformer", {_DTYPE}).to("cuda")']
    else:
        name, transformer = cosmos3.PIPELINE_CLASS if is_mot else "WanPipeline", "pipeline.transformer"
        has_own_vae = adapter and (folder / "vae").is_dir()
        body = [f'pipeline = {name}.from_pretrained({source}{", vae=vae" * has_own_vae}, {_DTYPE}).to("cuda")']
        if has_own_vae:
            body.insert(0, f'vae = AutoencoderKLWan.from_pretrained({_FOLDER}, subfolder="vae", {_DTYPE})')
            name = f"AutoencoderKLWan, {name}"
        if adapter and (folder / "scheduler").is_dir():
            body.append(f'pipeline.scheduler = pipeline.scheduler.from_pretrained({_FOLDER}, subfolder="scheduler")')
    imports = ["import torch", f"from diffusers import {name}"]
    if adapter:
        loader = f"{transformer}.load_lora_adapter" if is_mot else "pipeline.load_lora_weights"
        body.append(f'{loader}({_FOLDER}, weight_name="{ADAPTER_FILE}")')
    if (folder / HEADS_FILE).exists():
        imports.append("from safetensors.torch import load_file")
        body.append(f'{transformer}.load_state_dict(load_file({_FOLDER[:-1]}/{HEADS_FILE}"), strict=False)')
    return [*imports, "", *body]
