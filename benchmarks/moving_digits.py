"""Judge a run on the video demo's digits: whether a clip shows the digit, and the direction, that it was asked for.

The direction is the shift that best carries each frame onto the next, and at least three steps in four must have it.
The digit is read from the last frame, moved back by the measured shifts, by a support vector machine that has seen only
the original 8x8 pictures. A pair is unseen if no training clip has that digit moving in that direction.
"""

import argparse
import json
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.svm import SVC

import halation
from halation.jobs.video_demo.digits import DIGIT_SIDE, DIRECTIONS, FRAMES, SIDE, UNSEEN, caption

SEEN = [pair for pair in product(range(10), DIRECTIONS) if pair not in UNSEEN]


class Judge:
    def __init__(self):
        digits = load_digits()
        self._classifier = SVC(gamma=0.001).fit(digits.data, digits.target)

    def __call__(self, clip):
        """Return the digit and the direction of uint8 [T,H,W,3], or None for a direction that is not kept to."""
        grey = clip.mean(3)
        spectra = np.fft.rfft2(grey)
        overlaps = np.fft.irfft2(spectra[1:] * spectra[:-1].conj()).reshape(len(clip) - 1, -1)
        shifts = (np.stack(np.divmod(overlaps.argmax(1), SIDE), 1) + SIDE // 2) % SIDE - SIDE // 2
        kept = (name for name, step in DIRECTIONS.items() if (shifts == step).all(1).mean() >= 0.75)
        margin = (SIDE - DIGIT_SIDE) // 2
        last = np.roll(grey[-1], -shifts.sum(0), (0, 1))[margin:-margin, margin:-margin]
        small = np.asarray(Image.fromarray(last.astype(np.float32)).resize((8, 8), Image.Resampling.BOX)) * 16 / 255
        return int(self._classifier.predict(small.reshape(1, -1))[0]), next(kept, None)


def accuracy(model, pairs, num, **options):
    """Return the shares of the clips that are right in the digit, in the direction and in both."""
    judge, right = Judge(), []
    for place, (digit, direction) in enumerate(pairs):
        for clip in model.generate(caption(digit, direction), num=num, seed=place, **options):
            right.append(np.equal(np.array(judge(clip), object), np.array((digit, direction), object)).astype(bool))
    digits, directions = np.mean(right, 0).tolist()
    return {"digit": digits, "direction": directions, "both": float(np.all(right, 1).mean()), "clips": len(right)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--num", type=int, default=20, help="clips for each pair")
    parser.add_argument("--frames", type=int, default=FRAMES)
    parser.add_argument("--num-steps", type=int)
    parser.add_argument("--cfg-scale", type=float)
    parser.add_argument("--seen", action="store_true", help="judge the pairs that training has seen")
    options = vars(parser.parse_args())
    pairs = SEEN if options.pop("seen") else UNSEEN
    print(json.dumps(accuracy(halation.load(options.pop("run")), pairs, **options)))


if __name__ == "__main__":
    main()
