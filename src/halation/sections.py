"""The base of every config section, and validation whose errors name the key and the remedy."""

import difflib
from collections.abc import Iterable, Mapping
from functools import reduce
from operator import getitem
from typing import Annotated, Any, TypeVar, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from halation.errors import HalationError
from halation.limits import MAX_CFG_SCALE, MAX_FACTOR, MAX_SEED, MAX_SOLVER_STEPS, MAX_STEPS

Factor = Annotated[float, Field(ge=0, le=MAX_FACTOR)]
# A callback's constructor has these types, and checks its own lower bounds.
Steps = Annotated[int, Field(le=MAX_STEPS)]
SolverSteps = Annotated[int, Field(le=MAX_SOLVER_STEPS)]
Seed = Annotated[int, Field(le=MAX_SEED)]
Guidance = Annotated[float, Field(le=MAX_CFG_SCALE)]
Amount = Annotated[float, Field(le=MAX_FACTOR)]

AnySection = TypeVar("AnySection", bound="Section")


class _UnknownKey(ValueError):
    def __init__(self, key: object, known: Iterable[str]) -> None:
        super().__init__(f"unknown key; {suggest(key, known)}")
        self.key = key


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, arbitrary_types_allowed=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if values is None:
            return {}  # a heading with nothing under it
        if isinstance(values, Mapping):
            for key in values:
                if key not in cls.model_fields:
                    raise _UnknownKey(key, cls.model_fields)
        return values


def suggest(key: object, known: Iterable[str]) -> str:
    known = list(known)
    nearest = difflib.get_close_matches(str(key).lower(), known, n=1, cutoff=0.5)
    return f"did you mean {nearest[0]}?" if nearest else f"the valid ones are {', '.join(known) or 'none'}"


def validate(section: type[AnySection], values: Any, prefix: tuple[str, ...] = ()) -> AnySection:
    try:
        return section.model_validate(values)
    except ValidationError as error:
        raise HalationError("\n".join(_describe(fault, prefix) for fault in error.errors())) from None


def within_limits(section: type[Section], values: dict[str, Any]) -> None:
    """Lower each stored value that is past its limit, as one that stood for "never" before there was a limit may be."""
    try:
        section.model_validate(values)
    except ValidationError as error:
        for fault in (fault for fault in error.errors() if fault["type"] == "less_than_equal"):
            *parents, key = fault["loc"]
            reduce(cast(Any, getitem), parents, cast(Any, values))[key] = fault["ctx"]["le"]


def _describe(fault: Mapping[str, Any], prefix: tuple[str, ...]) -> str:
    cause = fault.get("ctx", {}).get("error")
    key = ".".join(map(str, (*prefix, *fault["loc"], *([cause.key] if isinstance(cause, _UnknownKey) else []))))
    if fault["type"] == "missing":
        return f"{key}: this key is required"
    if fault["type"] == "string_type" and isinstance(fault["input"], int | float):
        return f"{key}: YAML read this as {fault['input']!r}; put it in quotes"
    if fault["type"] == "model_type":
        return f"{key}: expected keys with values under it, not {fault['input']!r}"
    if isinstance(cause, HalationError) and str(cause).startswith((f"{key}.", f"{key}:")):
        return str(cause)
    return f"{key}: {cause}" if cause else f"{key}: {fault['msg']}, not {fault['input']!r}"
