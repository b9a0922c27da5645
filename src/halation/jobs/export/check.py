"""The export, loaded from its files, against the trained network: one call of each on the same input, in float32."""

import math
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from halation.errors import HalationError
from halation.jobs.export.cosmos3 import transformer_gap
from halation.jobs.export.weights import ADAPTER_FILE, HEADS_FILE
from halation.jobs.saved import open_saved
from halation.models.base import DiffusionModel
from halation.models.dit import DiTModel
from halation.models.mot import MoTModel
from halation.models.mot.pack import Pack, Sample
from halation.models.mot.text import Prompt
from halation.models.mot.tokens import PATCH, action_tokens, patchify, sound_tokens, unpatchify, vision_tokens
from halation.models.wan import WanModel
from halation.parallel.sequence import SequenceGroup

FLOAT32_TOLERANCE = 1e-4
_EPSILONS = 8  # A rounded weight is off by about a fifth of its dtype's epsilon, and depth multiplies that.
_SIGMA, _FPS = 0.6, 10.0
_GRID, _STEPS = (2, 3, 4), 3  # patches of the clip; tokens of sound and of action


class Agreement(NamedTuple):
    loader: str
    error: float  # relative L2
    tolerance: float

    def __str__(self) -> str:
        limit = f"the limit is {self.tolerance:.1e}"
        return f"Loaded by {self.loader}, its output differs from the run's by {self.error:.1e} ({limit})"


@torch.no_grad()
def check_export(model: DiffusionModel, folder: Path, adapter: bool, epsilon: float) -> Agreement:
    """`epsilon` is that of the dtype to which weights were rounded, if any were. The model is of no use afterwards."""
    if isinstance(model, WanModel):
        loader, error = "diffusers", model.export_error(folder, adapter)
    else:
        ours = _output(model)
        model.network.to_empty(device="meta")  # A large model fits in memory only once.
        if isinstance(model, MoTModel) and not transformer_gap(model) and find_spec("diffusers"):
            loader, theirs = "diffusers", _cosmos3_output(_load_cosmos3(model, folder, adapter), model)
        else:
            loader, theirs = "Halation", _output(open_saved(folder).load(exact=True))
        error = max(_distance(theirs[name], value) for name, value in ours.items())
    agreement = Agreement(loader, error, max(FLOAT32_TOLERANCE, _EPSILONS * epsilon))
    if not error <= agreement.tolerance:
        remedy = "export with --dtype float32" if epsilon else "this is a fault in Halation, so please report it"
        raise HalationError(f"the export is wrong, and is not kept. {agreement}; {remedy}")
    return agreement


def _distance(theirs: Tensor, ours: Tensor) -> float:
    """An untrained head gives zeros."""
    return float(((theirs - ours).norm() / ours.norm().clamp(min=1e-30)).nan_to_num(math.inf, math.inf))


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _output(model: DiffusionModel) -> dict[str, Tensor]:
    if isinstance(model, MoTModel):
        pack = _pack(model)
        return model.run_network(pack, pack.values, torch.tensor([_SIGMA])).velocities
    assert isinstance(model, DiTModel)
    shape, labels = model.shape, torch.tensor([0, model.num_classes])
    latents = _random(2, shape.latent_channels, shape.latent_height, shape.latent_width)
    return {"vision": model.velocity(latents, torch.full((2,), _SIGMA), labels)}


def _latent_shape(model: MoTModel) -> torch.Size:
    return torch.Size((model.shape.latent_channel_size, _GRID[0], PATCH * _GRID[1], PATCH * _GRID[2]))


def _pack(model: MoTModel) -> Pack:
    """One sample with every modality in use, all of it noisy."""
    shape, widths = model.shape, model.shape.features
    parts = {"vision": vision_tokens(_random(*_latent_shape(model)), _FPS, 0, shape.base_fps)}
    if "sound" in widths:
        parts["sound"] = sound_tokens(_random(_STEPS, widths["sound"]), _FPS, shape.base_fps)
    if "action" in widths:
        parts["action"] = action_tokens(
            _random(_STEPS, widths["action"]), _FPS, widths["action"], False, shape.base_fps
        )
    text = model.encoder.text.encode(Prompt("A test", model.facts.size, 5, _FPS, has_actions=False))
    return Pack([Sample(text, parts)], shape, SequenceGroup(), model.device)


def _load_cosmos3(model: MoTModel, folder: Path, adapter: bool) -> Any:
    import diffusers

    library: Any = diffusers
    source = model.pipeline.fetch("transformer") if adapter and model.pipeline else folder / "transformer"
    transformer = library.Cosmos3OmniTransformer.from_pretrained(source, dtype=torch.float32, use_safetensors=True)
    if adapter:
        transformer.load_lora_adapter(str(folder), weight_name=ADAPTER_FILE)
    if (folder / HEADS_FILE).exists():
        transformer.load_state_dict(load_file(folder / HEADS_FILE), strict=False)
    return transformer


def _cosmos3_output(transformer: Any, model: MoTModel) -> dict[str, Tensor]:
    pack = _pack(model)
    text, clip = len(pack.text_ids), unpatchify(pack.values["vision"], _latent_shape(model))
    positions = torch.cat([pack.und.positions, pack.gen.positions]).T
    inputs: dict[str, Any] = {"action_domain_ids": [torch.tensor([model.config.embodiment])]}
    for name, rows in pack.rows.items():
        grid = _GRID if name == "vision" else (_STEPS, 1, 1)
        inputs |= {
            f"{name}_tokens": [{"vision": clip[None], "sound": pack.values[name].T}.get(name, pack.values[name])],
            f"{name}_token_shapes": [grid],
            f"{name}_sequence_indexes": text + rows,
            f"{name}_mse_loss_indexes": text + rows,
            f"{name}_timesteps": torch.full(rows.shape, 1000 * _SIGMA),
            f"{name}_noisy_frame_indexes": [torch.arange(grid[0])],
        }
    result = transformer(pack.text_ids, torch.arange(text), positions, text, positions.shape[1], **inputs)
    found = {"vision": patchify(result.sample[0][0])}
    found |= {"sound": result.sound[0].T} if result.sound else {}
    return found | ({"action": result.action[0]} if result.action else {})
