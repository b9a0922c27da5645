"""The `model` section for `kind: wan`."""

from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from halation.models.checkpointing import CheckpointingConfig
from halation.models.lora import LoraConfig
from halation.sections import Section

DEFAULT_IMAGE_TO_VIDEO = 0.3


class WanConfig(Section):
    kind: Literal["wan"] = "wan"
    pretrained: str = Field(min_length=1)
    lora: LoraConfig = LoraConfig()
    shift: PositiveFloat | None = None  # that of the pipeline's scheduler without
    caption_dropout: float = Field(default=0.1, ge=0, lt=1)
    image_to_video: float | None = Field(default=None, ge=0, le=1)  # the share of clips whose first frame is given
    token_budget: PositiveInt | None = 32768  # holds 81 frames at 832x480
    activation_checkpointing: CheckpointingConfig = CheckpointingConfig()

    @property
    def identity(self) -> dict[str, Any]:
        """All that must not change when a run resumes, as JSON."""
        return self.model_dump(mode="json", include={"lora", "shift", "caption_dropout", "image_to_video"})
