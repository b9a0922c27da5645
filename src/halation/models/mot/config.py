"""The `model` section for `kind: mot`."""

import logging
import math
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator, model_validator

from halation.data.batch import DataFacts
from halation.geometry import TIERS, Size, parse_size
from halation.limits import MAX_FACTOR, MAX_HEADS, MAX_LAYERS, MAX_TOKENS, MAX_WIDTH
from halation.models.config import DataNeeds, FineTuneConfig
from halation.models.denoiser import Denoiser
from halation.models.exporter import Exporter
from halation.models.mot.language_model import LanguageModel
from halation.models.tasks import ACTIONS_ONLY, TASKS
from halation.pretrained.identity import base_identity
from halation.sections import Factor, Section, suggest
from halation.terminal import is_first_rank
from halation.tokenizer import WanTokenizer

DEFAULT_MIX = {"text_to_video": 2, "image_to_video": 1, "forward_dynamics": 2, "inverse_dynamics": 2, "policy": 3}
TIER_SHIFTS = {"256": 3.0, "480": 5.0, "720": 10.0}

log = logging.getLogger(__name__)


def _preset(width: int, layers: int, heads: int, kv_heads: int, mlp: int, **others: float) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
        "intermediate_size": mlp,
        "rope_theta": 5e6,
        "num_experts": 0,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "decoder_sparse_step": 1,
        "mlp_only_layers": (),
        **others,
    }


PRESETS = {
    # With few frequencies in a head, a large theta would leave too few that tell neighbouring patches apart.
    "small": _preset(192, 4, 6, 2, 512, head_dim=32, rope_theta=1e3, num_experts_per_tok=2, moe_intermediate_size=128),
    "2B": _preset(2048, 28, 16, 8, 6144),
    "Nano": _preset(4096, 36, 32, 8, 12288),
    "Super": _preset(5120, 64, 64, 8, 25600),
    "30B-A3B": _preset(2048, 48, 32, 4, 6144, num_experts=128),
}


class SoundConfig(Section):
    enabled: bool = False
    tokenizer: str | None = None  # Cosmos3's audio tokenizer; without, the pretrained model's or a log-mel

    @model_validator(mode="after")
    def _check_enabled(self) -> Self:
        if self.tokenizer and not self.enabled:
            raise ValueError("a tokenizer is named, but sound is off; set model.sound.enabled=true")
        return self


class MoTConfig(FineTuneConfig):
    source_keys = (*FineTuneConfig.source_keys, "language_model", "text_tokenizer", "sound.tokenizer")
    kind: Literal["mot"] = "mot"
    pretrained: str | None = Field(default=None, min_length=1)
    preset: Literal["small", "2B", "Nano", "Super", "30B-A3B"] = "small"
    # From here to `mlp_only_layers`, each overrides the preset.
    hidden_size: PositiveInt | None = Field(default=None, le=MAX_WIDTH)
    num_hidden_layers: PositiveInt | None = Field(default=None, le=MAX_LAYERS)
    num_attention_heads: PositiveInt | None = Field(default=None, le=MAX_HEADS)
    num_key_value_heads: PositiveInt | None = Field(default=None, le=MAX_HEADS)
    head_dim: PositiveInt | None = Field(default=None, le=MAX_HEADS)
    intermediate_size: PositiveInt | None = Field(default=None, le=MAX_WIDTH)
    rope_theta: float | None = Field(default=None, gt=1, le=1e15)
    num_experts: NonNegativeInt | None = Field(default=None, le=MAX_HEADS)
    num_experts_per_tok: PositiveInt | None = Field(default=None, le=MAX_HEADS)
    moe_intermediate_size: PositiveInt | None = Field(default=None, le=MAX_WIDTH)
    decoder_sparse_step: PositiveInt | None = Field(default=None, le=MAX_LAYERS)
    mlp_only_layers: tuple[Annotated[int, Field(ge=0, le=MAX_LAYERS)], ...] | None = None
    balance_weight: NonNegativeFloat = Field(default=0.001, le=MAX_FACTOR)
    language_model: str | None = None
    text_tokenizer: str | None = None
    max_text_tokens: PositiveInt = Field(default=2048, le=MAX_TOKENS)
    freeze_und: bool = False
    predict_text_tokens: bool = False
    caption_dropout: float = Field(default=0.1, ge=0, lt=1)
    tasks: dict[str, Factor] | None = None
    embodiment: NonNegativeInt = Field(default=0, le=MAX_HEADS)
    action_dim: PositiveInt | None = Field(default=None, le=MAX_HEADS)  # the pretrained model's, or else 32
    action_weight: NonNegativeFloat = Field(default=10.0, le=MAX_FACTOR)
    sound: SoundConfig = SoundConfig()
    token_budget: PositiveInt | None = Field(default=16384, le=MAX_TOKENS)

    @property
    def sizes(self) -> dict[str, Any]:
        """This is the preset with its overrides. Pretrained weights bring sizes of their own."""
        return {} if self.pretrained or self.language_model else PRESETS[self.preset] | self._overrides

    @property
    def base(self) -> str | None:
        return self.pretrained or self.language_model

    @property
    def may_adapt(self) -> bool:
        return super().may_adapt and not self.predict_text_tokens

    def data_needs(self) -> DataNeeds:
        tasks = [task for task, weight in (self.tasks or {}).items() if weight]
        acts = any(TASKS[task].actions != "none" for task in tasks)
        return DataNeeds(
            "captions",
            sound=self.sound.enabled,
            action_columns=acts * min(self.action_dim or 8, 8),
            chunks=acts or not tasks,
            policy=ACTIONS_ONLY in tasks,
            future=tasks != [ACTIONS_ONLY],
        )

    def build(self, facts: DataFacts, tokenizer: WanTokenizer, precision: torch.dtype) -> Denoiser:
        from halation.models.mot.model import MoTModel  # Its parts read this class.

        return MoTModel(self, facts, tokenizer, precision)

    def exporter(self) -> type[Exporter]:
        from halation.models.mot.export import MoTExporter

        return MoTExporter

    def latent_channels(self, transformer: dict[str, Any]) -> int:
        return transformer.get("latent_channel", 48)

    def preset_overrides(self) -> list[str]:
        return list(self._overrides)

    @classmethod
    def without_overruled(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """A config for a model from scratch then also serves to fine-tune one."""
        if not (start := next((key for key in ("pretrained", "language_model") if keys.get(key)), None)):
            return keys
        overruled = [key for key in PRESETS["small"] if keys.get(key) is not None]
        overruled += ["preset"] if keys.get("preset", "small") != "small" else []
        overruled += ["text_tokenizer"] if start == "pretrained" and keys.get("text_tokenizer") == "bytes" else []
        if overruled and is_first_rank():
            names = ", ".join(f"model.{key}" for key in overruled)
            log.warning("model.%s %s brings its own, so these keys are passed over: %s.", start, keys[start], names)
        return {key: value for key, value in keys.items() if key not in overruled}

    def base_identity(self) -> dict[str, Any]:
        if self.language_model:
            base = LanguageModel(self.language_model)
            return base_identity(base.stated, base.weights if self.lora.rank else None)
        return super().base_identity()

    def identity(self) -> dict[str, Any]:
        """Folders may move, so this only says whether each is named."""
        free = {"preset", "max_text_tokens", "token_budget", "activation_checkpointing", "revision", "offload"}
        return self.model_copy(update=self.sizes).model_dump(mode="json", exclude=free) | {
            "pretrained": bool(self.pretrained),
            "lora": self.lora.identity(),
            "language_model": bool(self.language_model),
            "text_tokenizer": self.text_source != "bytes",
            "sound": {"enabled": self.sound.enabled, "tokenizer": bool(self.sound.tokenizer)},
        }

    @property
    def text_source(self) -> str:
        return self.text_tokenizer or self.language_model or "bytes"

    def shift_at(self, size: Size) -> float:
        """Return the shift that is set, or else that of the tier nearest in area."""
        areas = {tier: math.prod(parse_size(TIERS[tier][0])) for tier in TIER_SHIFTS}
        return self.shift or TIER_SHIFTS[min(areas, key=lambda tier: abs(math.log(areas[tier] / math.prod(size))))]

    @property
    def _overrides(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in PRESETS[self.preset] if getattr(self, key) is not None}

    @field_validator("tasks")
    @classmethod
    def _check_tasks(cls, tasks: dict[str, float] | None) -> dict[str, float] | None:
        for task in tasks or ():
            if task == "text_to_image":
                raise ValueError("text_to_image takes no weight, because it is the task of every picture; remove it")
            if task not in (known := [*DEFAULT_MIX, ACTIONS_ONLY]):
                raise ValueError(f"{task} is not a task; {suggest(task, known)}")
        if tasks is not None and not any(tasks.values()):
            raise ValueError("give at least one task a weight above 0, or leave the key out")
        return tasks

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.freeze_und and self.predict_text_tokens:
            raise ValueError("predict_text_tokens trains only the tower that freeze_und freezes; turn one of them off")
        start = "pretrained" if self.pretrained else "language_model" if self.language_model else None
        if start and (keys := [*self._overrides, *(["preset"] if self.preset != "small" else [])]):
            raise ValueError(f"the sizes come from {start}; remove {', '.join(keys)}")
        if self.pretrained and (keys := [key for key in ("language_model", "text_tokenizer") if getattr(self, key)]):
            raise ValueError(f"both towers and their tokenizer come from pretrained; remove {', '.join(keys)}")
        if self.lora.rank and not start:
            raise ValueError("lora adapts weights that are already trained; name pretrained or language_model")
        if self.lora.init:
            raise ValueError("lora.init reads Wan's adapters alone; remove it, or name a merged export as pretrained")
        if self.lora.rank and self.predict_text_tokens:
            raise ValueError("predict_text_tokens needs the und tower trained whole; turn it off, or remove lora")
        return self

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if not (sizes := self.sizes):
            return self
        heads, kv_heads, head_dim = sizes["num_attention_heads"], sizes["num_key_value_heads"], sizes["head_dim"]
        if heads % kv_heads:
            raise ValueError(f"num_attention_heads {heads} must be a multiple of num_key_value_heads {kv_heads}")
        if head_dim % 8:
            raise ValueError(f"head_dim {head_dim} must be a multiple of 8, to give each of three axes a frequency")
        if 0 < (experts := sizes["num_experts"]) < (active := sizes["num_experts_per_tok"]):
            raise ValueError(f"num_experts_per_tok {active} must be at most num_experts {experts}")
        if max(sizes["mlp_only_layers"], default=0) >= (layers := sizes["num_hidden_layers"]):
            raise ValueError(f"mlp_only_layers must lie between 0 and {layers - 1}")
        expert_keys = ("num_experts_per_tok", "moe_intermediate_size", "decoder_sparse_step", "mlp_only_layers")
        if self.num_experts is None and not experts and (idle := [key for key in expert_keys if getattr(self, key)]):
            raise ValueError(f"{idle[0]} does nothing without experts; set num_experts")
        return self
