"""What a model family implements. Each built-in family has a folder here."""

import pkgutil
from typing import Any

from halation.families import CAUSAL_WAN
from halation.models.class_conditioned import ClassConditionedModel
from halation.models.config import DataNeeds, ModelConfig
from halation.models.denoiser import Denoiser
from halation.models.text_conditioned import TextConditionedModel
from halation.models.tokens import Inputs, Prediction

__all__ = [
    "CausalWan",
    "ClassConditionedModel",
    "DataNeeds",
    "Denoiser",
    "Inputs",
    "ModelConfig",
    "Prediction",
    "TextConditionedModel",
]


def __getattr__(name: str) -> Any:
    if name != "CausalWan":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(CAUSAL_WAN)
