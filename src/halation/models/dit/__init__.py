"""The class-conditional diffusion transformer of Peebles and Xie."""

from halation.models.dit.config import DiTConfig
from halation.models.dit.model import DiTModel

__all__ = ["DiTConfig", "DiTModel"]
