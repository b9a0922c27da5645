"""An OmniMoT's export, as diffusers' Cosmos3 pipeline reads it, and what of it diffusers cannot load."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from halation.models.exporter import ADAPTER_FILE, FOLDER, HEADS_FILE, INSIDE, DiffusersLoader, PipelineExporter
from halation.models.lora import plain_name
from halation.models.mot.config import PRESETS
from halation.models.mot.language_model import LanguageModel
from halation.models.mot.model import MoTModel
from halation.models.mot.pack import Pack, PackedSample
from halation.models.mot.published import OwnSizes, PublishedSizes, published_name
from halation.models.mot.sound import CosmosAudio, LogMel
from halation.models.mot.text import ByteTokenizer, PretrainedTokenizer, Prompt
from halation.models.mot.tokens import PATCH, action_tokens, patch_grid, sound_tokens, vision_tokens
from halation.models.mot.weights import initial_weight
from halation.models.tokens import Tokens, patchify, unpatchify
from halation.pretrained.pipeline import OWN_KEY
from halation.pretrained.writing import copy_component, write_json

_PIPELINE, _TRANSFORMER = "Cosmos3OmniPipeline", "Cosmos3OmniTransformer"
_SIGMA, _FPS, _LATENTS, _STEPS = 0.6, 10.0, (2, 6, 8), 3  # The check's sample has so many steps of sound and action.
_BY_STATISTICS = "normalised by `data.action_mean` and `data.action_std`"
_BY_ROBOT = "after the robot's state, and both as the features that are described under `data.robot`"


class MoTExporter(PipelineExporter):
    description, class_name = "an OmniMoT (the architecture of Cosmos3)", "HalationOmniMoT"
    absorbed_keys = (*PipelineExporter.absorbed_keys, "language_model", "text_tokenizer", "preset", *PRESETS["small"])
    model: MoTModel

    def stream_base(self, seed: int) -> None:
        if not (source := self.model.config.language_model):
            return super().stream_base(seed)
        weight = partial(initial_weight, shape=self.model.shape, seed=seed, start=LanguageModel(source))
        state = self.model.network.state_dict()
        return self.streamed.add(self.model.network, lambda name: weight(plain_name(name), state[name].shape))

    def stored_name(self, name: str) -> str:
        return published_name(super().stored_name(name))

    def transformer_config(self, base: dict[str, Any]) -> dict[str, Any]:
        """The run may have added heads to its base."""
        shape, sound, is_own = self.model.shape, self.model.encoder.sound, self._transformer_gap()
        config = dict(base) or {
            "_class_name": self.class_name if is_own else _TRANSFORMER,
            **{key: getattr(shape, key) for key in PublishedSizes.model_fields},
            "latent_channel": shape.latent_channel_size,
            "patch_latent_dim": shape.patch_features,
            "rope_axes_dim": shape.rope_axes_dim,
            "unified_3d_mrope_temporal_modality_margin": shape.time_margin,
        }
        own = dict(config.get(OWN_KEY, {}))
        own |= {key: getattr(shape, key) for key in OwnSizes.model_fields} if is_own else {}
        own |= {"bytes_tokenizer": True} if isinstance(self.model.encoder.text, ByteTokenizer) else {}
        own |= {"log_mel": True} if isinstance(sound, LogMel) else {}
        if shape.action_gen:
            config |= {"action_gen": True, "action_dim": shape.action_dim}
        if sound:
            config |= {"sound_gen": True, "sound_dim": sound.features, "sound_latent_fps": sound.fps}
        return config | ({OWN_KEY: own} if own else {})

    def write_own_components(self, folder: Path) -> dict[str, list[str]]:
        if not (self.model.config.sound.tokenizer and isinstance(sound := self.model.encoder.sound, CosmosAudio)):
            return {}
        copy_component(sound.folder, folder / "sound_tokenizer")
        return {"sound_tokenizer": ["diffusers", "Cosmos3AVAEAudioTokenizer"]}

    def write_scratch_components(self, folder: Path) -> dict[str, Any]:
        model, name = self.model, "UniPCMultistepScheduler"
        scheduler = {"_class_name": name, "prediction_type": "flow_prediction", "use_flow_sigmas": True}
        shift = model.config.shift_at(model.facts.size)
        write_json(folder / "scheduler" / "scheduler_config.json", scheduler | {"flow_shift": shift})
        index = {"_class_name": _PIPELINE, "enable_safety_checker": False, "scheduler": ["diffusers", name]}
        index |= {part: [None, None] for part in ("safety_checker", "sound_tokenizer", "text_tokenizer")}
        if isinstance(text := model.encoder.text, PretrainedTokenizer):
            index["text_tokenizer"] = ["transformers", text.save(folder / "text_tokenizer")]
        return index

    def portable_section(self, section: dict[str, Any], adapter: bool) -> dict[str, Any]:
        if section["sound"]["tokenizer"]:
            section["sound"]["tokenizer"] = f"{INSIDE}sound_tokenizer"
        return super().portable_section(section, adapter)

    def notes(self) -> list[str]:
        actions = (
            f"Actions use the projections of embodiment {self.model.config.embodiment}. The transformer takes and "
            f"gives them {_BY_ROBOT if self.model.facts.robot else _BY_STATISTICS} of `halation.json`."
        )
        guardrail = (
            "The code below turns off the base's safety checker, which its licence may require. To keep it, install "
            "`cosmos_guardrail` and leave out `enable_safety_checker=False`."
        )
        return [actions] * bool(self.model.facts.action_mean) + [guardrail] * self._has_safety_checker()

    def gaps(self) -> list[str]:
        is_log_mel = isinstance(self.model.encoder.sound, LogMel)
        sound = "diffusers cannot make the sound, because it has no log-mel tokenizer." * is_log_mel
        acting = "diffusers cannot run the task `actions_only`." * self.model.config.data_needs().policy
        return list(filter(None, (self._transformer_gap(), self._text_gap(), sound, acting)))

    def commands(self) -> list[str]:
        sampling = super().commands() if self.model.config.data_needs().future else []
        return sampling + [f"halation serve {FOLDER}"] * self.model.is_policy

    def loader(self) -> DiffusersLoader | None:
        if self._transformer_gap():
            return None
        if self._text_gap():
            return DiffusersLoader(_TRANSFORMER, False, "transformer.load_lora_adapter")
        arguments = ", enable_safety_checker=False" * self._has_safety_checker()
        return DiffusersLoader(_PIPELINE, True, "pipeline.transformer.load_lora_adapter", arguments)

    def own_output(self) -> Tokens:
        pack = self._test_pack()
        return self.model.run_network(pack, pack.values, torch.tensor([_SIGMA])).velocities

    def diffusers_output(self, folder: Path, adapter: bool) -> Tokens | None:
        if self._transformer_gap() or not find_spec("diffusers"):
            return None
        transformer, pack = self.load_with_diffusers(_TRANSFORMER, folder, adapter), self._test_pack()
        if adapter:
            transformer.load_lora_adapter(str(folder), weight_name=ADAPTER_FILE)
        if (folder / HEADS_FILE).exists():
            heads = {name: value.float() for name, value in load_file(folder / HEADS_FILE).items()}
            transformer.load_state_dict(heads, strict=False, assign=True)
        clip = unpatchify(pack.values["vision"], (self.model.shape.latent_channel_size, *_LATENTS), PATCH)
        text, positions = len(pack.text_ids), torch.cat([pack.und.positions, pack.gen.positions]).T
        inputs: dict[str, Any] = {"action_domain_ids": [torch.tensor([self.model.config.embodiment])]}
        for name, rows in pack.rows.items():
            grid = patch_grid(*_LATENTS) if name == "vision" else (_STEPS, 1, 1)
            inputs |= {
                f"{name}_tokens": [{"vision": clip, "sound": pack.values[name].T}.get(name, pack.values[name])],
                f"{name}_token_shapes": [grid],
                f"{name}_sequence_indexes": text + rows,
                f"{name}_mse_loss_indexes": text + rows,
                f"{name}_timesteps": torch.full(rows.shape, 1000 * _SIGMA),
                f"{name}_noisy_frame_indexes": [torch.arange(grid[0])],
            }
        with self.streamed:
            result = transformer(pack.text_ids, torch.arange(text), positions, text, positions.shape[1], **inputs)
        found = {"vision": patchify(result.sample[0], PATCH)}
        found |= {"sound": result.sound[0].T} if result.sound else {}
        return found | ({"action": result.action[0]} if result.action else {})

    def _test_pack(self) -> Pack:
        """Return one sample with every modality that is in use, all of it noisy."""
        model, random = self.model, partial(torch.randn, generator=torch.Generator().manual_seed(0))
        shape, widths, base_fps = model.shape, model.shape.features, model.shape.base_fps
        parts = {"vision": vision_tokens(random(shape.latent_channel_size, *_LATENTS), _FPS, 0, base_fps)}
        if "sound" in widths:
            parts["sound"] = sound_tokens(random(_STEPS, widths["sound"]), _FPS, base_fps)
        if "action" in widths:
            parts["action"] = action_tokens(random(_STEPS, widths["action"]), _FPS, widths["action"], False, base_fps)
        text = model.encoder.text.encode(Prompt("A test", model.facts.size, 5, _FPS, has_actions=False))
        return Pack([PackedSample(text, parts)], shape, model.sequence, model.device)

    def _has_safety_checker(self) -> bool:
        """diffusers builds one unless the index says not to, and raises ImportError without `cosmos_guardrail`."""
        base = None if self._transformer_gap() or self._text_gap() else self.model.pipeline
        return bool(base and base.index.get("enable_safety_checker", True))

    def _transformer_gap(self) -> str | None:
        shape = self.model.shape
        if any(map(shape.is_sparse, range(shape.num_hidden_layers))):
            return "diffusers cannot load the transformer, because its Cosmos3 has no experts."
        if shape.rope_frequencies:
            return "diffusers cannot load the transformer, because its Cosmos3 has no Llama 3 RoPE scaling."
        return None

    def _text_gap(self) -> str | None:
        if not isinstance(text := self.model.encoder.text, PretrainedTokenizer):
            return "diffusers cannot load the whole pipeline, because it has no bytes tokenizer."
        if not text.suits_cosmos3:
            return (
                "diffusers' pipeline cannot build prompts with the text tokenizer, which lacks a chat template, an end "
                "token or <|vision_start|>."
            )
        return None
