"""How often a classifier that has seen only real pictures reads a run's samples as the class that was asked for.

The classifier is scikit-learn's RBF support vector machine on raw pixels. Its accuracy on real pictures that it was
not fitted on is printed too, as the level that perfect samples would reach.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.svm import SVC

from halation.data.readers import list_records

MAX_REAL_PICTURES = 12_500


def real_pictures(idx_folder):
    """[N,H,W] in [0, 1], and labels."""
    if idx_folder is None:
        digits = load_digits()
        return digits.images / 16, digits.target
    records = list_records(idx_folder).records[:MAX_REAL_PICTURES]
    return np.stack([record.picture for record in records]) / 255, np.array([int(record.label) for record in records])


def generated_pictures(run, size, each):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [sys.executable, "-m", "halation", "sample", run, "--out", folder, "--num", str(each)], check=True
        )
        paths = sorted(Path(folder).glob("*.png"))
        pictures = [Image.open(path).convert("L").resize(size, Image.Resampling.BOX) for path in paths]
    return np.stack(pictures) / 255, np.array([int(path.stem.partition("_")[0]) for path in paths])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--idx", type=Path, help="the IDX folder that the run trained on; the demo's digits by default")
    parser.add_argument("--num", type=int, default=50, help="samples for each class")
    args = parser.parse_args()

    pictures, labels = real_pictures(args.idx)
    fitted, tested, fitted_labels, tested_labels = train_test_split(
        pictures.reshape(len(pictures), -1), labels, test_size=0.2, random_state=0
    )
    classifier = SVC(C=10).fit(fitted, fitted_labels)
    samples, asked = generated_pictures(args.run, pictures.shape[:0:-1], args.num)
    print(f"real: {classifier.score(tested, tested_labels):.3f} of {len(tested)}")
    print(f"generated: {classifier.score(samples.reshape(len(samples), -1), asked):.3f} of {len(samples)}")


if __name__ == "__main__":
    main()
