"""Clips in which one of the UCI digits of Alpaydin and Kaynak moves, and comes back in at the opposite edge."""

from pathlib import Path

import numpy as np
from PIL import Image

from halation import files
from halation.geometry import TEMPORAL_FACTOR
from halation.media import write_mp4

SIDE, DIGIT_SIDE, FPS, FRAMES = 32, 24, 8, 17
NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
DIRECTIONS = {"left": (0, -2), "right": (0, 2), "up": (-2, 0), "down": (2, 0)}  # rows and columns in a frame
UNSEEN = [(digit, list(DIRECTIONS)[(digit + 1) % len(DIRECTIONS)]) for digit in range(len(NAMES))]  # in any clip

_TURN = 1 + 2 * TEMPORAL_FACTOR  # the first frame of a clip's second direction


def caption(digit: int, direction: str) -> str:
    return f"{'an' if NAMES[digit] == 'eight' else 'a'} {NAMES[digit]} moves {direction}"


def write_clips(folder: Path, count: int | None = None) -> None:
    """Each picture gives one clip, which starts in the middle and may turn half way."""
    from sklearn.datasets import load_digits

    digits, random = load_digits(), np.random.default_rng(0)
    with files.atomic(folder) as scratch:
        for index, (picture, digit) in enumerate(zip(digits.images[:count], digits.target.tolist(), strict=False)):
            first, second = random.choice([each for each in DIRECTIONS if (digit, each) not in UNSEEN], 2).tolist()
            steps = [(0, 0), *[DIRECTIONS[first]] * (_TURN - 1), *[DIRECTIONS[second]] * (FRAMES - _TURN)]
            write_mp4(scratch / f"{index:04d}.mp4", animated(picture, np.cumsum(steps, axis=0)), FPS)
            text = caption(digit, first) + f" [{_TURN / FPS:g}s] {caption(digit, second)}" * (first != second)
            (scratch / f"{index:04d}.txt").write_text(text)


def animated(picture: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return uint8 [T,H,W,3] for 8x8 values from 0 to 16, and each frame's rows and columns from the middle."""
    small = Image.fromarray(np.rint(picture * 255 / 16).astype(np.uint8))
    frame = np.pad(np.asarray(small.resize((DIGIT_SIDE,) * 2, Image.Resampling.BICUBIC)), (SIDE - DIGIT_SIDE) // 2)
    return np.stack([np.roll(frame, offset, (0, 1)) for offset in offsets])[..., None].repeat(3, axis=-1)
