"""Stream a clip to an mp4 file, and one ten times as long, and compare their peak memory and the time of a block.

The model is a small random Wan with a window of 9 latent frames, a sink of 3 and blocks of 3, in 4 steps. Each length
has a process of its own. A block's time covers denoising, decoding and writing; it is the median once the window is
full. The long clip passes the end of the model's table of positions.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
import torch
from markdown_table import table
from timing import ON_GPU, setting
from wan_inputs import CAPTION, FPS, write_pipeline

import halation
from halation.media import stream_mp4

CAUSAL = {"frames_per_block": 3, "window_frames": 9, "sink_frames": 3}
SIZES = {"num_attention_heads": 2, "attention_head_dim": 128, "num_layers": 4, "ffn_dim": 1024}


def stream(run, frames):
    ends = []

    def timed(blocks):
        for block in blocks:
            yield block
            ends.append(time.perf_counter())

    stream_mp4(run / "clip.mp4", timed(halation.load(run).stream(CAPTION, frames=frames)), FPS)
    peak = torch.cuda.max_memory_allocated() if ON_GPU else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2**20, 1000 * median(np.diff(ends[3:]))


def prepare(folder, size):
    write_pipeline(folder / "wan", torch.float32, tiny=True, **SIZES)
    (folder / "prompts.txt").write_text(CAPTION)
    config = {
        "job": {"path_local": folder / "run"},
        "data": {"path": folder / "prompts.txt", "size": size, "frames": 9, "held_out": 0},
        "model": {"pretrained": folder / "wan", "causal": CAUSAL},
        "objective": {"kind": "dmd"},
        "trainer": {"max_iter": 0} | ({} if ON_GPU else {"precision": "float32"}),
    }
    return halation.train(config)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", default="128x128")
    parser.add_argument("--blocks", type=int, default=40, help="of the shorter clip")
    options, spawning = parser.parse_args(), multiprocessing.get_context("spawn")
    lengths = [12 * blocks - 3 for blocks in (options.blocks, 10 * options.blocks)]
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawning, max_tasks_per_child=1) as pool:
        run = pool.submit(prepare, Path(folder), options.size).result()
        short, long = pool.map(stream, [run] * 2, lengths)
    rows = {f"{lengths[0]:,} frames": short, f"{lengths[1]:,} frames": long, "Ratio": np.divide(long, short)}
    print(setting())
    print(table([{"": name, "Peak, MiB": f"{x:.4g}", "A block, ms": f"{y:.4g}"} for name, (x, y) in rows.items()]))


if __name__ == "__main__":
    main()
