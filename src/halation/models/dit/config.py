"""The `model` section for `kind: dit`."""

from typing import Any, Literal, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from halation.data.batch import DataFacts
from halation.limits import MAX_HEADS, MAX_LAYERS, MAX_SHIFT, MAX_SIDE, MAX_WIDTH
from halation.models.config import DataNeeds, ModelConfig
from halation.models.dit.model import DiTExporter, DiTModel
from halation.tokenizer import WanTokenizer

# Depth, hidden size and heads.
PRESETS = {"S": (12, 384, 6), "B": (12, 768, 12), "L": (24, 1024, 16), "XL": (28, 1152, 16)}


class DiTConfig(ModelConfig):
    kind: Literal["dit"] = "dit"
    preset: Literal["S", "B", "L", "XL"] = "S"
    depth: PositiveInt | None = Field(default=None, le=MAX_LAYERS)  # Each of these three overrides the preset.
    hidden_size: PositiveInt | None = Field(default=None, le=MAX_WIDTH)
    num_heads: PositiveInt | None = Field(default=None, le=MAX_HEADS)
    patch_size: PositiveInt = Field(default=2, le=MAX_SIDE)
    class_dropout: float = Field(default=0.1, ge=0, lt=1)
    shift: PositiveFloat = Field(default=1.0, le=MAX_SHIFT)

    @property
    def sizes(self) -> dict[str, int]:
        depth, hidden_size, num_heads = PRESETS[self.preset]
        return {
            "depth": self.depth or depth,
            "hidden_size": self.hidden_size or hidden_size,
            "num_heads": self.num_heads or num_heads,
            "patch_size": self.patch_size,
        }

    def data_needs(self) -> DataNeeds:
        return DataNeeds("classes", video=False, size_multiple=self.patch_size)

    def build(self, facts: DataFacts, tokenizer: WanTokenizer, precision: torch.dtype) -> DiTModel:
        return DiTModel(self, facts, tokenizer, precision)

    def exporter(self) -> type[DiTExporter]:
        return DiTExporter

    def preset_overrides(self) -> list[str]:
        return [key for key in ("depth", "hidden_size", "num_heads") if getattr(self, key)]

    def identity(self) -> dict[str, Any]:
        return {**self.sizes, "shift": self.shift, "class_dropout": self.class_dropout}

    @model_validator(mode="after")
    def _check_width(self) -> Self:
        width, heads = self.sizes["hidden_size"], self.sizes["num_heads"]
        if width % heads or width % 4:
            raise ValueError(f"hidden_size {width} must be a multiple of num_heads {heads}, and of 4 for the positions")
        return self
