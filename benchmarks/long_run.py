"""Train a tiny model of each family for 5,000 steps with previews and saves, and compare its resident memory.

Each run has a process of its own. The memory is read after every step, and a figure is the median over the 100 steps
that end at step 500 or at step 5,000. Tiny models leave a leak the least room to hide in.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
import torch
from markdown_table import table
from wan_inputs import write_pipeline

import halation
from halation.callbacks import Callback
from halation.media import write_mp4, write_png

PREVIEW = {"every_n": 100, "num_steps": 2}
MOT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 16, "intermediate_size": 32}
FAMILIES = ["DiT", "OmniMoT", "Wan", "Causal Wan"]


class Resident(Callback):
    def __init__(self):
        self.mib = []

    def on_training_step_end(self, model, data_batch, output_batch, loss, iteration):
        self.mib.append(int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20)


def write_inputs(folder):
    write_pipeline(folder / "wan", torch.float32, tiny=True)
    for number, clip in enumerate(np.random.default_rng(0).integers(0, 256, (20, 5, 16, 16, 3), np.uint8)):
        write_png(folder / f"pictures/{number % 2}/{number}.png", clip[0])
        write_mp4(folder / f"clips/{number}.mp4", clip, 16)
        (folder / f"clips/{number}.txt").write_text("A clip" + " of noise" * number)


def measure(folder, family, steps):
    wan = {"pretrained": folder / "wan"}
    models = {
        "DiT": {"hidden_size": 32, "depth": 2, "num_heads": 2},
        "OmniMoT": {"kind": "mot", **MOT},
        "Wan": wan | {"lora": {"rank": 2}},
        "Causal Wan": wan | {"causal": {"frames_per_block": 1}},
    }
    data = {"path": folder / "pictures"} if family == "DiT" else {"path": folder / "clips", "frames": 5}
    config = {
        "job": {"path_local": folder / family},
        "data": data | {"size": "16x16", "global_batch_size": 2},
        "tokenizer": {"path": folder / "wan"},
        "model": models[family],
        "objective": {"kind": "teacher_forcing" if "causal" in models[family] else "flow_matching"},
        "trainer": {"max_iter": steps, "save_iter": 100, "validation_iter": 100, "precision": "float32"},
        "callbacks": {"mfu": {"every_n": 100}, "dit_image_sample" if family == "DiT" else "video_preview": PREVIEW},
    }
    halation.train(config, callbacks=[resident := Resident()])
    early, late = (median(resident.mib[max(end - 100, 0) : end]) for end in (steps // 10, steps))
    return early, late, max(resident.mib[steps // 10 :])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    options, spawning, rows = parser.parse_args(), multiprocessing.get_context("spawn"), []
    headings = [f"Step {options.steps // 10:,}, MiB", f"Step {options.steps:,}, MiB", "The most between, MiB"]
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(1, spawning, max_tasks_per_child=1) as pool:
        write_inputs(folder := Path(name))
        for family in options.families:
            early, late, _ = found = pool.submit(measure, folder, family, options.steps).result()
            sizes = {heading: f"{size:.0f}" for heading, size in zip(headings, found, strict=True)}
            rows.append({"Family": family, **sizes, "Growth": f"{late / early - 1:+.1%}"})
            print(rows[-1], file=sys.stderr)
    print(table(rows))
    if grown := [row["Family"] for row in rows if float(row["Growth"].rstrip("%")) > 5]:
        sys.exit(f"Memory grew by more than 5% in {', '.join(grown)}")


if __name__ == "__main__":
    main()
