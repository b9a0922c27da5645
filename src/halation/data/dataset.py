"""What every dataset layout gives."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np

from halation.geometry import Size


@dataclass(eq=False)
class Dataset(ABC):
    labels: np.ndarray  # a class id for each sample; all -1 when the data has no classes
    class_names: list[str]
    fingerprint: str  # changes with the samples, and not with the place where they are kept
    skipped: list[str] = field(default_factory=list, kw_only=True)  # each names a file and the reason

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def read(self, index: int, size: Size | None, max_frames: int) -> np.ndarray:
        """A sample's first frames as uint8 [T,H,W,3], scaled and centre-cropped to `size`."""
