"""The time and memory of `halation data` on a manifest, as it grows tenfold. Each row names a small file of its own.

Each size runs in a fresh process. What an empty start costs is taken off.
"""

import csv
import io
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

MEASURE = """
import resource, sys, time
from pathlib import Path
from halation.data import summary
from halation.jobs.data import framing_of, open_any
before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
summary.describe(dataset := open_any(Path(sys.argv[1]), framing_of("256", 17, 8)))
print(len(dataset), time.perf_counter() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024)
"""


def measure(rows):
    Image.new("RGB", (64, 32)).save(picture := io.BytesIO(), "PNG")
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "metadata.csv").open("w", newline="") as file:
            lines = ((f"{row}.png", f"Picture {row}, with a caption of an ordinary length") for row in range(rows))
            csv.writer(file).writerows([("file_name", "caption"), *lines])
        for row in range(rows):
            Path(folder, f"{row}.png").write_bytes(picture.getvalue())
        output = subprocess.run([sys.executable, "-c", MEASURE, folder], capture_output=True, text=True, check=True)
    found, seconds, mebibytes = map(float, output.stdout.split())
    assert found == rows
    return seconds, mebibytes


def main():
    small, large = measure(10_000), measure(100_000)
    print("| Rows | Time, s | Memory, MiB |\n|---|---|---|")
    print("| 10,000 | {:.1f} | {:.0f} |\n| 100,000 | {:.1f} | {:.0f} |".format(*small, *large))
    print(f"| Ratio | {large[0] / small[0]:.1f}x | {large[1] / small[1]:.1f}x |")


if __name__ == "__main__":
    main()
