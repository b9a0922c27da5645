import numpy as np
import pytest
from sklearn.datasets import load_digits

from halation.evaluate.frechet import frechet_distance
from halation.evaluate.motion import motion_features
from halation.jobs.video_demo.digits import animated


def features(clips):
    return np.array([motion_features(clip) for clip in clips])


@pytest.mark.parametrize("spoil", ["shuffled", "frozen", "reversed"])
def test_the_same_frames_in_another_order_are_far_from_the_real_clips(spoil):
    random = np.random.default_rng(0)
    steps = np.arange(9)[:, None] * random.choice([[0, 1], [1, 0], [0, 2]], 80)[:, None]
    clips = list(map(animated, random.permutation(load_digits().images), steps))
    orders = {"shuffled": random.permutation, "frozen": lambda x: x[[0] * 9], "reversed": lambda x: x[::-1]}
    target = features(clips[:40])
    floor = frechet_distance(features(clips[40:]), target)
    assert frechet_distance(features(map(orders[spoil], clips[40:])), target) > 5 * floor
