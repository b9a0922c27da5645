"""A training run's whole config."""

from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from halation.data.config import DataConfig
from halation.models.dit import DiTConfig
from halation.models.ema import EMAConfig
from halation.models.mot import MoTConfig
from halation.models.wan import WanConfig
from halation.parallel.layout import ParallelConfig
from halation.sections import Section
from halation.tokenizer.weights import TokenizerConfig
from halation.training.loggers import LoggersConfig
from halation.training.optimizer import OptimizerConfig

ModelConfig = DiTConfig | MoTConfig | WanConfig
MODEL_KINDS: dict[str, type[ModelConfig]] = {"dit": DiTConfig, "mot": MoTConfig, "wan": WanConfig}


class JobConfig(Section):
    path_local: str = Field(min_length=1)
    seed: int = Field(default=0, ge=0, lt=2**63)


class TrainerConfig(Section):
    max_iter: NonNegativeInt
    grad_accum_iter: PositiveInt = 1
    logging_iter: PositiveInt = 10
    validation_iter: NonNegativeInt = 1000  # 0 for never
    save_iter: PositiveInt = 1000
    save_in_background: bool | None = None
    keep_last: PositiveInt | None = 3
    max_skipped_steps: NonNegativeInt = 5  # in a row, for a non-finite loss or gradient
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    compile: bool = False

    def is_due(self, interval: int, step: int) -> bool:
        """An interval of 0 is never."""
        return interval > 0 and (step % interval == 0 or step == self.max_iter)

    def saves_in_background(self, ranks: int) -> bool:
        return ranks > 1 if self.save_in_background is None else self.save_in_background


class Config(Section):
    job: JobConfig
    data: DataConfig
    tokenizer: TokenizerConfig
    model: ModelConfig = DiTConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    trainer: TrainerConfig
    parallel: ParallelConfig = ParallelConfig()
    ema: EMAConfig = EMAConfig()
    loggers: LoggersConfig = LoggersConfig()
    callbacks: dict[str, dict[str, Any] | None] = Field(default_factory=dict)  # checked against their constructors

    @property
    def pretrained(self) -> str | None:
        return None if isinstance(self.model, DiTConfig) else self.model.pretrained

    @property
    def trains_adapters(self) -> bool:
        return not isinstance(self.model, DiTConfig) and self.model.lora.rank is not None

    @field_validator("model", mode="before")
    @classmethod
    def _choose_kind(cls, model: Any) -> Any:
        """Left to pydantic, a mistake would be reported once for each kind."""
        if isinstance(model, Section):
            return model
        kind = str(model.get("kind", "dit")) if isinstance(model, dict) else "dit"
        if kind not in MODEL_KINDS:
            raise ValueError(f"kind is one of {', '.join(MODEL_KINDS)}, not {kind!r}")
        return MODEL_KINDS[kind].model_validate(model)

    @field_validator("callbacks", mode="before")
    @classmethod
    def _allow_empty_heading(cls, callbacks: Any) -> Any:
        return {} if callbacks is None else callbacks
