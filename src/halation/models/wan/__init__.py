"""Fine-tuning Wan 2.1 and Wan 2.2 TI2V, on diffusers' own transformer."""

from halation.models.wan.config import WanConfig
from halation.models.wan.model import WanModel

__all__ = ["WanConfig", "WanModel"]
