"""Telling a dataset's layout from its path."""

import logging
from pathlib import Path

from halation.data.dataset import Dataset
from halation.data.folders import read_folder
from halation.data.idx import find_idx_images, read_idx
from halation.errors import HalationError

_REASONS_SHOWN = 5
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}

log = logging.getLogger(__name__)


def open_dataset(path: Path, by_class: bool) -> Dataset:
    if not path.exists():
        raise HalationError(f"the data path {path} does not exist")
    images = find_idx_images(path)
    dataset = read_idx(images) if images else read_folder(path, by_class)
    reasons = "".join(f"\n  {reason}" for reason in dataset.skipped[:_REASONS_SHOWN])
    if len(dataset.skipped) > _REASONS_SHOWN:
        reasons += f"\n  and {len(dataset.skipped) - _REASONS_SHOWN} more"
    if not len(dataset):
        raise HalationError(f"{path} holds no usable picture or video{reasons}")
    if reasons:
        log.warning("Skipping %d in %s:%s", len(dataset.skipped), path, reasons)
    if dataset.class_names and {name.lower() for name in dataset.class_names} <= _SPLIT_NAMES:
        raise HalationError(f"the folders in {path} are splits, not classes; name one, such as {path / 'train'}")
    return dataset
