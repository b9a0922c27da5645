"""A training run's whole config."""

import pkgutil
from typing import Any, Self

from pydantic import Field, SerializationInfo, field_serializer, field_validator, model_validator

from halation.data.config import DataConfig
from halation.errors import HalationError
from halation.families import DEFAULT_KIND, FAMILIES
from halation.hub import at_revision
from halation.models.checkpointing import CheckpointingConfig
from halation.models.config import FineTuneConfig, ModelConfig, adapters_of
from halation.models.ema import EMAConfig
from halation.parallel.layout import ParallelConfig
from halation.run.importing import TARGET, import_class
from halation.sections import Section
from halation.tokenizer.weights import TokenizerConfig
from halation.training.config import TrainerConfig
from halation.training.loggers import LoggersConfig
from halation.training.optimizer import OptimizerConfig

BUILT_IN_MODELS: dict[str, type[ModelConfig]] = {
    kind: pkgutil.resolve_name(family.config) for kind, family in FAMILIES.items()
}
_KINDS = {family: kind for kind, family in BUILT_IN_MODELS.items()}


def model_class(section: Any) -> type[ModelConfig]:
    """Return the class of a `model` section that is not yet checked."""
    keys = section if isinstance(section, dict) else {}
    if keys.get(TARGET) is not None:
        return import_class("model", keys[TARGET], ModelConfig)
    if (kind := str(keys.get("kind", DEFAULT_KIND))) not in FAMILIES:
        raise HalationError(f"model: kind is one of {', '.join(FAMILIES)}, not {kind!r}; a class goes under {TARGET}")
    return BUILT_IN_MODELS[kind]


class JobConfig(Section):
    path_local: str = Field(min_length=1)
    seed: int = Field(default=0, ge=0, lt=2**63)


class Config(Section):
    job: JobConfig
    data: DataConfig
    tokenizer: TokenizerConfig
    model: ModelConfig = BUILT_IN_MODELS[DEFAULT_KIND]()
    objective: dict[str, Any] = Field(default_factory=dict)  # It and `callbacks` are checked against constructors.
    optimizer: OptimizerConfig = OptimizerConfig()
    trainer: TrainerConfig
    parallel: ParallelConfig = ParallelConfig()
    ema: EMAConfig = EMAConfig()
    loggers: LoggersConfig = LoggersConfig()
    callbacks: dict[str, dict[str, Any] | None] = Field(default_factory=dict)

    @property
    def model_kind(self) -> str:
        """A user's family goes by the name of its class, so that its module may move."""
        return _KINDS.get(type(self.model), type(self.model).__qualname__)

    @property
    def pretrained(self) -> str | None:
        """Two files have a comma between them."""
        return self.model.base if isinstance(self.model, FineTuneConfig) and self.model.pretrained else None

    @property
    def tokenizer_source(self) -> str:
        """`tokenizer.path`, at the model's revision if it is the model's own repository."""
        model, path = self.model, self.tokenizer.path
        is_own = isinstance(model, FineTuneConfig) and model.revision and path == model.home
        return at_revision(path, getattr(model, "revision", None)) if is_own else path

    @property
    def base(self) -> str | None:
        return self.model.base if isinstance(self.model, FineTuneConfig) else None

    @property
    def trains_adapters(self) -> bool:
        return adapters_of(self.model).rank is not None

    def with_checkpointing(self, chosen: CheckpointingConfig) -> Self:
        return self.model_copy(update={"model": self.model.model_copy(update={"activation_checkpointing": chosen})})

    @field_validator("model", mode="before")
    @classmethod
    def _choose_family(cls, model: Any) -> Any:
        if isinstance(model, Section):
            return model
        family = model_class(model)
        if isinstance(model, dict):
            model = {key: value for key, value in model.items() if key != TARGET and (key, value) != ("kind", None)}
        return family.model_validate(model)

    @model_validator(mode="after")
    def _distil(self) -> Self:
        """The `model` section must say how to sample, since an export keeps no objective."""
        if self.objective.get("kind") == "dmd":
            vars(self)["model"] = self.model.distilled()
        return self

    @field_serializer("model")
    def _name_family(self, model: ModelConfig, info: SerializationInfo) -> dict[str, Any]:
        family = type(model)
        target = {} if family in _KINDS else {TARGET: f"{family.__module__}.{family.__qualname__}"}
        return target | model.model_dump(mode=info.mode)

    @field_validator("objective", "callbacks", mode="before")
    @classmethod
    def _allow_empty_heading(cls, section: Any) -> Any:
        return {} if section is None else section
