"""The base classes of the `model` section, through which a run, a plan and an export reach a family."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import torch
from pydantic import Field, PositiveFloat, model_validator

from halation.data.batch import DataFacts
from halation.errors import HalationError
from halation.hub import at_revision, is_repository, resolve_commit
from halation.limits import MAX_FRAMES, MAX_SHIFT
from halation.models.checkpointing import CheckpointingConfig
from halation.models.ema import EMAConfig
from halation.models.lora import LoraConfig
from halation.models.offload import OffloadConfig
from halation.pretrained.identity import base_identity
from halation.pretrained.pipeline import KEY, Pipeline
from halation.sections import Section
from halation.tokenizer import WanTokenizer

if TYPE_CHECKING:
    from halation.models.denoiser import Denoiser
    from halation.models.exporter import Exporter
    from halation.models.starter import Starter


class DataNeeds(NamedTuple):
    condition: Literal["classes", "captions"]
    video: bool = True  # False refuses data.frames above 1.
    size_multiple: int = 1  # Every bucket's latent height and width must be a multiple of this.
    sound: bool = False  # A plan without data assumes this and the next.
    action_columns: int = 0
    shots: bool = False  # whether it reads the marks of time in a caption
    chunks: bool = False  # whether it can take a robot's state and history, and chunks that an episode's end cuts short
    policy: bool = False  # whether it wants such a chunk at every step, even from one camera and with no state
    future: bool = True  # whether it reads the frames of a robot's window that follow the present one


class EarlierRun(NamedTuple):
    section: Mapping[str, Any]  # its `model` section, as it was stored
    captions: Iterator[str]  # Its data is opened only if these are asked for.
    folder: Path  # holds a folder of embeddings for each encoder


class ModelConfig(Section):
    """A family's fields are the keys of the `model` section."""

    source_keys: ClassVar[tuple[str, ...]] = ()  # the keys that name files, a folder or a Hugging Face id
    activation_checkpointing: CheckpointingConfig = CheckpointingConfig()
    _ema: EMAConfig = EMAConfig(enabled=False)

    @abstractmethod
    def data_needs(self) -> DataNeeds: ...

    @abstractmethod
    def build(self, facts: DataFacts, tokenizer: WanTokenizer, precision: torch.dtype) -> "Denoiser":
        """Return the model with its network on the meta device, so that no rank ever holds more than its shard."""

    def end_frames(self) -> int:
        """Return how many frames of each clip the model is given: the first, and then the last."""
        return 0

    def distilled(self) -> Self:
        """Return the config of the same model once it has learnt to sample in a few steps."""
        return self

    def most_frames(self) -> int:
        """Return the length of the longest clip that may be sampled."""
        return MAX_FRAMES

    def identity(self) -> dict[str, Any]:
        """Return, as JSON, the settings that must not change when a run resumes."""
        return self.model_dump(mode="json", exclude={"activation_checkpointing", "token_budget"})

    def base_identity(self) -> dict[str, Any]:
        """Return fingerprints of what the run reads from the model that it starts from."""
        return {}

    def exporter(self) -> "type[Exporter] | None":
        """None chooses Halation's own format."""
        return None

    @classmethod
    def without_overruled(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """Return the section, which is not yet checked, without the keys that pretrained weights decide."""
        return keys

    def preset_overrides(self) -> list[str]:
        """Return the keys that are set and take the place of the preset's values."""
        return []

    @property
    def ema(self) -> EMAConfig:
        """Callbacks written for cosmos-framework look for the run's `ema` section here."""
        return self._ema


class FineTuneConfig(ModelConfig):
    """A family that can start from a published pipeline, and train adapters in place of its weights."""

    source_keys: ClassVar[tuple[str, ...]] = ("pretrained", "lora.init")
    kind: str
    pretrained: str | list[str] | None
    revision: str | None = Field(default=None, pattern=r"^[\w./-]+$", max_length=255)  # of `home`, on the Hub
    lora: LoraConfig = LoraConfig()
    shift: PositiveFloat | None = Field(default=None, le=MAX_SHIFT)  # The family chooses one by default.
    quantize: Literal["float8", "int8"] | None = None  # how the frozen matrices of the blocks are stored
    offload: OffloadConfig = OffloadConfig()

    @property
    def base(self) -> str | None:
        """The model that the run starts from."""
        return ",".join(self.pretrained) if isinstance(self.pretrained, list) else self.pretrained

    @property
    def home(self) -> str | None:
        """The pipeline that gives each part that no key names."""
        return self.pretrained if isinstance(self.pretrained, str) else None

    @classmethod
    def reads_without_index(cls, keys: Mapping[str, Any]) -> bool:
        """Whether a section that is not yet checked names a model of this family by other means than a pipeline."""
        return False

    @property
    def may_adapt(self) -> bool:
        return bool(self.base)

    @abstractmethod
    def latent_channels(self, transformer: dict[str, Any]) -> int:
        """Read them from a published transformer's config."""

    def open_pipeline(self) -> Pipeline | None:
        return Pipeline(self.home, self.revision) if self.home else None

    def starter(self) -> "Starter | None":
        """Return what `halation init` should write for this model, or None if the family has no such config."""
        return None

    def pinned(self, earlier: Mapping[str, Any], vae: str) -> Self:
        """Return the config with a commit as its revision. `earlier` is the section that the run has stored, if any,
        and `vae` is `tokenizer.path`."""
        if not (self.home and is_repository(self.home)):
            return self._without_revision()
        is_same = self.home != self.pretrained or earlier.get("pretrained") == self.pretrained
        commit = resolve_commit(
            at_revision(self.home, self.revision), KEY, earlier.get("revision") if is_same else None
        )
        return self.model_copy(update={"revision": commit})

    def as_trained(self, earlier: EarlierRun) -> Self:
        """Return the config with the choices that the run has already made."""
        return self

    def with_choices_made(self) -> Self:
        """Return the config with every choice that is still open made, so that the run can record it."""
        return self

    def identity(self) -> dict[str, Any]:
        return {key: value for key, value in super().identity().items() if key not in ("revision", "offload")}

    def base_identity(self) -> dict[str, Any]:
        base = self.open_pipeline()
        return base_identity(base.stated, base.weights if self.lora.rank else None) if base else {}

    def _without_revision(self) -> Self:
        if self.revision:
            raise HalationError(
                f"model.revision is {self.revision}, but the model's own parts do not come from the Hub; "
                "remove it, or add model.revision=null"
            )
        return self

    @model_validator(mode="before")
    @classmethod
    def _checkpoint_what_is_offloaded(cls, keys: Any) -> Any:
        """Only checkpoints are offloaded, so that setting turns them on unless the config names a mode."""
        offload = keys.get("offload") if isinstance(keys, Mapping) else None
        if not (isinstance(offload, Mapping) and offload.get("activations")):
            return keys
        given = keys.get("activation_checkpointing") or {}
        return {**keys, "activation_checkpointing": {"mode": "full", **given}} if isinstance(given, Mapping) else keys


def adapters_of(config: ModelConfig) -> LoraConfig:
    return config.lora if isinstance(config, FineTuneConfig) else LoraConfig()
