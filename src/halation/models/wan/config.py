"""The `model` section for `kind: wan`."""

import logging
from collections.abc import Mapping
from typing import Any, Literal, Self

import torch
from pydantic import Field, PositiveInt, field_validator, model_validator

from halation.data.batch import DataFacts
from halation.errors import HalationError
from halation.hub import at_revision, is_repository, resolve_commit
from halation.limits import MAX_FRAMES, MAX_STREAMED_FRAMES, MAX_TOKENS
from halation.models.causal.config import DISTILLED_STEPS, CausalConfig
from halation.models.config import DataNeeds, EarlierRun, FineTuneConfig
from halation.models.starter import Starter
from halation.models.wan.causal.model import CausalWanModel
from halation.models.wan.cleaning import telling_captions, used_ftfy
from halation.models.wan.experts import HIGH, LOW
from halation.models.wan.export import WanExporter
from halation.models.wan.files import NOISE, WanFiles
from halation.models.wan.image_condition import count_end_frames
from halation.models.wan.model import WanModel
from halation.models.wan.network import default_shift
from halation.models.wan.single_files import transformer_paths
from halation.models.wan.starter import starter_of
from halation.models.wan.variants import VARIANTS
from halation.pretrained.identity import (
    ENCODER_KEY,
    IMAGE_ENCODER_KEY,
    SECOND_WEIGHTS_KEY,
    SHIFT_KEY,
    WEIGHTS_KEY,
    base_identity,
)
from halation.pretrained.pipeline import OWN_KEY
from halation.pretrained.single_file import is_weight_file
from halation.sections import suggest
from halation.terminal import is_first_rank
from halation.tokenizer import WanTokenizer

_ENCODERS = {"text_encoder": ENCODER_KEY, "image_encoder": IMAGE_ENCODER_KEY}

log = logging.getLogger(__name__)


class WanConfig(FineTuneConfig):
    source_keys = (*FineTuneConfig.source_keys, *_ENCODERS)
    kind: Literal["wan"] = "wan"
    pretrained: str | list[str]  # With a variant alone, it is that variant's repository.
    variant: str | None = None
    text_encoder: str | None = Field(default=None, min_length=1)
    image_encoder: str | None = Field(default=None, min_length=1)
    ftfy: bool | None = None  # A new run cleans its text with it, and a stored run goes on as it began.
    expert: Literal["both", "high", "low"] = "both"
    chunk_tokens: int | None = Field(default=None, ge=1, le=2**24)
    caption_dropout: float = Field(default=0.1, ge=0, lt=1)
    image_to_video: float | None = Field(default=None, ge=0, le=1)  # the share of clips whose first frame is given
    token_budget: PositiveInt | None = Field(default=32768, le=MAX_TOKENS)  # holds 81 frames at 832x480
    causal: CausalConfig | None = None
    _file_expert: str = "both"  # A copy that is made for the other expert must not take a lone file for that one.

    def model_post_init(self, context: Any) -> None:
        self._file_expert = self.expert

    @property
    def home(self) -> str:
        if isinstance(self.pretrained, str) and not transformer_paths(self.pretrained):
            return self.pretrained
        return VARIANTS[self.variant or self._recognised() or ""].repository

    @classmethod
    def reads_without_index(cls, keys: Mapping[str, Any]) -> bool:
        source = keys.get("pretrained")
        return bool(keys.get("variant") or isinstance(source, list) or (source and transformer_paths(str(source))))

    def data_needs(self) -> DataNeeds:
        return DataNeeds("captions", size_multiple=WanModel.patch_size, shots=bool(self.causal))

    def end_frames(self) -> int:
        return count_end_frames(self.open_pipeline())

    def build(self, facts: DataFacts, tokenizer: WanTokenizer, precision: torch.dtype) -> WanModel:
        return (CausalWanModel if self.causal else WanModel)(self, facts, tokenizer, precision)

    def distilled(self) -> Self:
        if not self.causal or self.causal.distilled_steps:
            return self
        return self.model_copy(update={"causal": self.causal.model_copy(update={"distilled_steps": DISTILLED_STEPS})})

    def most_frames(self) -> int:
        return MAX_STREAMED_FRAMES if self.causal and self.causal.window_frames else MAX_FRAMES

    def open_pipeline(self) -> WanFiles:
        return WanFiles(
            self.pretrained, self.variant, self._file_expert, self.revision, self.text_encoder, self.image_encoder
        )

    def starter(self) -> Starter:
        return starter_of(self.open_pipeline())

    def pinned(self, earlier: Mapping[str, Any], vae: str) -> Self:
        commits = {}
        for name in _ENCODERS:
            if (source := getattr(self, name)) and is_repository(source) and not is_weight_file(source):
                was, _, commit = (earlier.get(name) or "").partition("@")
                commit = resolve_commit(source, f"model.{name}", commit if was == source.partition("@")[0] else None)
                commits[name] = at_revision(source, commit)
        config = self.model_copy(update=commits)
        if self.home == self.pretrained:
            return super(WanConfig, config).pinned(earlier, vae)
        if not (keys := config.open_pipeline().left_to_home + ["tokenizer.path"] * (vae == self.home)):
            return config._without_revision()
        try:
            return super(WanConfig, config).pinned(earlier, vae)
        except HalationError as error:
            raise HalationError(f"{error}\nTo do without {self.home}, set {' and '.join(keys)}.") from error

    def as_trained(self, earlier: EarlierRun) -> Self:
        was = earlier.section.get("ftfy")
        if was is None and (captions := telling_captions(earlier.captions)):
            was = used_ftfy(self.open_pipeline(), captions, earlier.folder / "text")
            if was is None and self.ftfy is None and is_first_rank():
                log.warning(
                    "Nothing shows whether this run cleaned its captions with ftfy, which would change %d of them. It "
                    "is taken not to have; if ftfy was installed when it began, resume it with model.ftfy=true.",
                    len(captions),
                )
        if None not in (was, self.ftfy) and was != self.ftfy:
            raise HalationError(
                f"model.ftfy is {self.ftfy}, but the run began with {was}; remove the key to resume, or give the new "
                "run its own job.path_local"
            )
        return self.model_copy(update={"ftfy": bool(was or self.ftfy)})

    def with_choices_made(self) -> Self:
        trained = self.open_pipeline().config(HIGH).get(OWN_KEY, {}).get("causal")
        if trained is not None and not self.causal and is_first_rank():
            log.warning("%s is block-causal, but without model.causal it learns to attend both ways.", self.base)
        return self.model_copy(update={"variant": self._recognised(), "ftfy": self.ftfy is not False})

    def exporter(self) -> type[WanExporter]:
        return WanExporter

    def identity(self) -> dict[str, Any]:
        fixed = self.model_dump(include={"shift", "caption_dropout", "image_to_video", "expert", "quantize"})
        causal = self.causal and self.causal.stated()
        return {"lora": self.lora.identity(), **fixed, "variant": self._recognised(), "causal": causal}

    def base_identity(self) -> dict[str, Any]:
        """An expert counts if no checkpoint holds it. One that only sampling needs is not downloaded for this."""
        base = self.open_pipeline()
        parts: dict[str, str] = {}
        for name, key in ((HIGH, WEIGHTS_KEY), (LOW, SECOND_WEIGHTS_KEY)):
            is_trained = self.expert in ("both", NOISE[name])
            if name in base.components and (self.lora.rank if is_trained else base.is_at_hand(name)):
                parts[name] = key
        parts |= {name: key for name, key in _ENCODERS.items() if name in (*base.components, "text_encoder")}
        found = base_identity(base.stated, None) | {SHIFT_KEY: self.shift or default_shift(base)}
        return found | {key: base.weights_of(name).fingerprint for name, key in parts.items()}

    def latent_channels(self, transformer: dict[str, Any]) -> int:
        return transformer.get("out_channels", 16) or transformer.get("in_channels", 16)

    def _recognised(self) -> str | None:
        return variant.name if (variant := self.open_pipeline().variant) else None

    @model_validator(mode="before")
    @classmethod
    def _follow_variant(cls, keys: Any) -> Any:
        if not isinstance(keys, Mapping) or (name := keys.get("variant")) is None:
            return keys
        if str(name) not in VARIANTS:
            raise HalationError(f"model.variant: {name} is not a variant of Wan; {suggest(name, VARIANTS)}")
        return keys if keys.get("pretrained") is not None else {**keys, "pretrained": VARIANTS[name].repository}

    @field_validator("pretrained", mode="before")
    @classmethod
    def _check_sources(cls, source: Any) -> Any:
        sources = source if isinstance(source, list | tuple) else [source]
        if len(sources) not in (1, 2) or not all(isinstance(each, str) and each for each in sources):
            raise ValueError(f"give a path or an id as text, or a list of two files, high noise first; not {source!r}")
        return list(sources) if len(sources) == 2 else sources[0]
