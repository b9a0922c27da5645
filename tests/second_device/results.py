"""Comparing what two devices have left in two folders."""

import json

import numpy as np
import pytest
import torch
from builders import metric_rows
from safetensors.torch import load_file

from halation import read_clip

# These depend on the time taken, or on the device's name.
_UNSTEADY = ("time/", "hfu/", "mfu/Any", "mfu/avg_time", "mfu/achieved", "mfu/steps", "memory/")
# A lossy codec turns the least change into noise of its own, so a video is held only to a share of its contrast.
_CODEC_NOISE = 0.15


def assert_same_results(folder, expected, tolerance):
    """`tolerance` is relative, for one number or for all the tensors of a file together."""
    found, wanted = _results(folder), _results(expected)
    assert [path.suffix for path in found] == [path.suffix for path in wanted] != []
    for ours, theirs in zip(found, wanted, strict=True):
        if ours.suffix == ".safetensors":
            assert _tensor_error(ours, theirs) <= tolerance, ours
        elif ours.suffix == ".png":
            assert np.abs(_pixels(ours) - _pixels(theirs)).max() <= 1, ours
        elif ours.suffix == ".mp4":
            assert (_pixels(ours) - _pixels(theirs)).std() <= _CODEC_NOISE * _pixels(theirs).std(), ours
        else:
            assert _numbers(ours) == pytest.approx(_numbers(theirs), rel=tolerance), ours


def _results(folder):
    patterns = ("*.safetensors", "*.png", "*.mp4", "metrics.jsonl", "eval.json", "samples/*.json")
    return [path for pattern in patterns for path in sorted(folder.rglob(pattern))]


def _tensor_error(ours, theirs):
    ours, theirs = load_file(ours), load_file(theirs)
    assert {name: value.shape for name, value in ours.items()} == {name: value.shape for name, value in theirs.items()}
    # Adam's counts of steps are so much larger than its moments that they would hide them.
    names = [name for name in theirs if not name.endswith("/step")]
    assert all(ours[name].equal(theirs[name]) for name in theirs.keys() - names)
    ours, theirs = (torch.cat([each[name].double().flatten() for name in names]) for each in (ours, theirs))
    return float((ours - theirs).norm() / theirs.norm())


def _pixels(path):
    return read_clip(path).astype(float)


def _numbers(path):
    if path.suffix == ".json":
        return dict(_leaves(json.loads(path.read_text()), ()))
    rows = metric_rows(path.parent)
    return {(row["step"], key): row[key] for row in rows for key in row if not key.startswith(_UNSTEADY)}


def _leaves(value, place):
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(each, (*place, key))
    elif isinstance(value, int | float):
        yield place, value
