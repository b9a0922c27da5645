"""Export a run's checkpoint."""

import logging
from contextlib import ExitStack
from pathlib import Path

import torch

from halation import files
from halation.errors import HalationError
from halation.export import components
from halation.export.card import write_card
from halation.export.check import Agreement, check_export
from halation.export.comfyui import write_comfyui
from halation.export.source import open_exporter
from halation.export.weights import Rounding, write_adapter, write_merged
from halation.models.exporter import HEADS_FILE, Exporter
from halation.pretrained.identity import BASE_PARTS
from halation.run.config import Config
from halation.run.export_record import ExportRecord, portable_config
from halation.run.out_of_memory import explaining_out_of_memory
from halation.run.saved import Saved, open_saved
from halation.training.state import TOKENIZER_KEY

_NOISE_WORTH_A_WARNING = 0.1

log = logging.getLogger(__name__)


@explaining_out_of_memory(
    "Export needs 4 bytes of main memory for each parameter of an adapter, and room for a shard of 5 GB; free some."
)
def export_run(
    run: Path,
    out: Path,
    ema: bool = True,
    adapter: bool = False,
    dtype: str | None = None,
    tokenizer: str | None = None,
    base: str | None = None,
    *,
    comfyui: bool = False,
    step: int | None = None,
    lora_strength: float | None = None,
) -> str:
    """Return a summary. The export appears only once it is whole, and has been compared with the run."""
    if comfyui and not adapter:
        raise HalationError("--format comfyui writes a LoRA run's adapter alone; add --adapter")
    target = _check_out(out, is_shared=comfyui)
    with ExitStack() as stack:
        # The folder is taken before the run is read, which may be long, so that the export that began first has it.
        folder = None if comfyui else stack.enter_context(files.atomic(target))
        _check_out(out, is_shared=comfyui)  # Another export may have ended meanwhile.
        saved = open_saved(run, tokenizer, base, step)
        _check_request(saved, adapter)
        exporter = open_exporter(saved, ema, lora_strength)
        rounding, averaged = Rounding(getattr(torch, dtype) if dtype else None, None), ema and saved.has_average
        if folder:
            agreement = _write_folder(saved, exporter, rounding, folder, adapter, averaged, lora_strength)
            place = str(out)
        else:
            stem = target / f"{saved.path.resolve().name}_step{saved.step}"
            paths, agreement = write_comfyui(exporter, rounding, stem)
            place = " and ".join(str(out / path.name) for path in paths)
    for gap in exporter.gaps():
        log.warning("%s `halation sample` can.", gap)
    if rounding.noise > _NOISE_WORTH_A_WARNING:
        log.warning(
            "Rounding the weights adds noise that is %.0f%% of what training changed; --dtype float32%s keeps it all.",
            100 * rounding.noise,
            " or --adapter" if saved.config.trains_adapters else "",
        )
    what = f"{'averaged' if averaged else 'live'} {'adapter' if adapter else 'weights'} of step {saved.step}"
    strength = "" if lora_strength is None else f" at strength {lora_strength:g}"
    return f"Wrote the {what}{strength} to {place}, in {rounding.stored_in}. {agreement}."


def _check_out(out: Path, is_shared: bool) -> Path:
    """A shared folder, such as ComfyUI's for adapters, only gains files. Any other is replaced whole."""
    target = out.expanduser().resolve()
    with files.writing(out):
        if is_shared and target.is_dir():
            return target
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise HalationError(f"{out} exists and is not an empty folder; remove it, or give another --out")
        if target.is_mount():
            raise HalationError(f"{out} is a mount point, which cannot be replaced; give a folder in it as --out")
    return target


def _write_folder(
    saved: Saved,
    exporter: Exporter,
    rounding: Rounding,
    folder: Path,
    adapter: bool,
    averaged: bool,
    strength: float | None,
) -> Agreement:
    config = saved.config
    folder.mkdir()
    if adapter:
        _write_adapter(exporter, config, rounding, folder)
    else:
        components.write_components(exporter, config.tokenizer_source, folder)
        write_merged(exporter, rounding, folder)
    kept = (TOKENIZER_KEY, *(BASE_PARTS if adapter else ()))
    identity = {key: value for key, value in saved.identity.items() if key in kept}
    values = portable_config(config, exporter, folder, adapter)
    record = ExportRecord(saved.step, averaged, adapter, values, saved.facts.to_json(), identity, saved.cfg_scale)
    record.write(folder)
    agreement = check_export(exporter, folder, adapter, rounding.epsilon)
    scaled = "" if strength is None else f"The adapter's change is multiplied by {strength:g}. "
    write_card(exporter, config, record, [f"{scaled}It is stored in {rounding.stored_in}. {agreement}."], folder)
    for file in folder.glob("*/*"):
        files.sync(file)
    return agreement


def _check_request(saved: Saved, adapter: bool) -> None:
    if saved.checkpoint is None:
        raise HalationError(f"{saved.path} is already an export; name the run folder that it came from")
    if adapter and not saved.config.trains_adapters:
        raise HalationError(f"{saved.path} was trained without model.lora, so it has no adapter; leave out --adapter")
    if adapter and not saved.config.pretrained:
        raise HalationError(
            f"{saved.path} started from a language model, not from a pipeline that could load an adapter; "
            "leave out --adapter to merge it"
        )


def _write_adapter(exporter: Exporter, config: Config, rounding: Rounding, folder: Path) -> None:
    base = exporter.model.pipeline
    assert base is not None
    if added := [name for name in exporter.trained_tensors().get(HEADS_FILE, ()) if name not in base.weights]:
        raise HalationError(
            f"the run added {added[0]} to {base.source}, and an adapter cannot add a head; leave out --adapter"
        )
    write_adapter(exporter, rounding, folder)
    exporter.write_own_components(folder)
    components.write_shifted_scheduler(exporter.shift(), base, folder)
    if config.tokenizer_source != base.home:
        components.write_vae(config.tokenizer_source, folder)
