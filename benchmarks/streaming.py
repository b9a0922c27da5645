"""Stream a clip to an mp4 file, and one ten times as long, and compare their peak memory and the time of a block.

The model is a small random Wan with a window of 9 latent frames, a sink of 3 and blocks of 3, in 4 steps. Each length
has a process of its own, and the long clip passes the end of the model's table of positions. A machine's speed drifts,
so each stream then goes on in turns with a fresh one, and its time for a block is a ratio to that one's median.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from markdown_table import table
from timing import ON_GPU, setting
from wan_inputs import CAPTION, FPS, write_pipeline

import halation
from halation.media import stream_mp4

CAUSAL = {"frames_per_block": 3, "window_frames": 9, "sink_frames": 3}
TURNS = 30
SIZES = {"num_attention_heads": 2, "attention_head_dim": 128, "num_layers": 4, "ffn_dim": 1024}


def seconds_for_next(blocks):
    start = time.perf_counter()
    next(blocks)
    return time.perf_counter() - start


def stream(run, count):
    model = halation.load(run)
    blocks, fresh = (model.stream(CAPTION, frames=12 * (count + TURNS) + 1) for _ in range(2))
    stream_mp4(run / "clip.mp4", islice(blocks, count), FPS)
    peak = torch.cuda.max_memory_allocated() if ON_GPU else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    times = [[seconds_for_next(each) for each in (blocks, fresh)] for _ in range(TURNS)]
    return peak / 2**20, np.divide(*np.median(times[3:], axis=0))  # The fresh one's window fills first.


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
    parser.add_argument("--size", default="64x64")
    parser.add_argument("--blocks", type=int, default=40, help="of the shorter clip")
    options, spawning = parser.parse_args(), multiprocessing.get_context("spawn")
    lengths = [options.blocks, 10 * options.blocks]
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawning, max_tasks_per_child=1) as pool:
        run = pool.submit(prepare, Path(folder), options.size).result()
        short, long = pool.map(stream, [run] * 2, lengths)
    rows = {f"{lengths[0]:,} blocks": short, f"{lengths[1]:,} blocks": long, "Ratio": np.divide(long, short)}
    print(setting())
    print(table([{"": name, "Peak, MiB": f"{x:.4g}", "Time for a block": f"{y:.4g}"} for name, (x, y) in rows.items()]))


if __name__ == "__main__":
    main()
