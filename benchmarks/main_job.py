"""Do the main job once: train a Wan LoRA on a folder of captioned clips, export it, and let diffusers make a video.

The base has the published 1.3B's sizes and random weights, so the video is noise. What is checked is that the adapter
changes it, that the held-out loss falls, and that the tuned tokenizer never falls back.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
import yaml
from diffusers import WanPipeline
from timing import DEFAULT_DTYPE, DEVICE, setting, shape
from wan_inputs import FPS, write_pipeline

from halation.media import write_mp4

PROMPT, STEPS = "A cockatoo looks at the camera", 12


def halation(*arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "halation", *map(str, arguments)], check=True)
    print(f"halation {arguments[0]} took {time.perf_counter() - start:.0f} s.", flush=True)


def config(clips, out, frames, width, height):
    data = {"size": f"{width}x{height}", "frames": frames, "fps": FPS, "global_batch_size": 1, "held_out": 1}
    model = {"pretrained": str(out / "wan"), "lora": {"rank": 32}, "activation_checkpointing": {"mode": "full"}}
    return {
        "job": {"path_local": str(out / "run")},
        "data": {"path": str(clips), "num_workers": 2} | data,
        "model": {"kind": "wan"} | model,
        "optimizer": {"lr": 1e-3, "warmup_steps": 0},
        "trainer": {"max_iter": STEPS, "logging_iter": 4, "validation_iter": 4},
        "callbacks": {
            "compile_tokenizer": {"enabled": True, "compile_after_iterations": 0},
            "mfu": {"every_n": STEPS, "hit_thres": 2},
            "video_preview": {"every_n": STEPS, "prompts": [PROMPT], "num_steps": 2},
        },
    }


def video(pipeline, frames, width, height):
    sizes, generator = {"num_frames": frames, "width": width, "height": height}, torch.Generator().manual_seed(0)
    made = pipeline(PROMPT, num_inference_steps=2, generator=generator, **sizes).frames[0]
    assert np.isfinite(made).all()
    return (255 * made).round().astype(np.uint8)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/main-job"))
    parser.add_argument("--shape", type=shape, default=shape("17x832x480"), help="FRAMESxWIDTHxHEIGHT")
    parser.add_argument("--small", action="store_true", help="a tiny model, for a CPU")
    args = parser.parse_args()
    out, dtype = args.out.absolute(), getattr(torch, DEFAULT_DTYPE)
    write_pipeline(out / "wan", dtype, args.small)
    (out / "config.yaml").write_text(yaml.safe_dump(config(args.clips.absolute(), out, *args.shape)))
    halation("train", out / "config.yaml")
    halation("export", out / "run", "--adapter", "--out", out / "adapter")

    pipeline = WanPipeline.from_pretrained(out / "wan", dtype=dtype).to(DEVICE)
    plain = video(pipeline, *args.shape)
    pipeline.load_lora_weights(out / "adapter", weight_name="pytorch_lora_weights.safetensors")
    write_mp4(out / "video.mp4", adapted := video(pipeline, *args.shape), FPS)

    rows = [json.loads(line) for line in (out / "run/metrics.jsonl").read_text().splitlines()]
    losses, last = [row["val/loss"] for row in rows if "val/loss" in row], {k: row[k] for row in rows for k in row}
    change = np.abs(adapted.astype(int) - plain).mean()
    print(setting(), {key: value for key, value in last.items() if key.startswith(("mfu/", "time/"))}, sep="\n")
    print(f"Held-out loss {losses[0]:.3f} to {losses[-1]:.3f}; the adapter moves pixels by {change:.1f} of 255.")
    assert losses[-1] < losses[0] and change > 0 and last["tokenizer/fallbacks"] == 0


if __name__ == "__main__":
    main()
