"""Distil the video demo's model to four steps, from prompts alone, and compare the student with its teacher.

The prompts are the captions that the teacher was trained on. `moving_digits.py` judges the pairs that they
lack, and the distance is `halation eval`'s on motion, against the demo's clips. The teacher is given several scales of
guidance, each of which doubles its work but for 1. Further arguments are keys of the student's config.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from markdown_table import table
from moving_digits import UNSEEN, accuracy

import halation
from halation.cli import app
from halation.data.pixels import to_frames, to_pixels
from halation.evaluate import Sampling, evaluate, open_run, sets
from halation.evaluate.frechet import frechet_distance
from halation.evaluate.motion import motion_features
from halation.jobs.video_demo.digits import FPS, FRAMES, SIDE
from halation.run.saved import open_saved

STEPS = 800


def distil(demo, out, overrides):
    if not (teacher := out / "teacher").exists():
        app(["export", str(demo), "--out", str(teacher), "--dtype", "float32"], standalone_mode=False)
    (prompts := out / "prompts.txt").write_text("\n".join(x.read_text() for x in sorted(demo.glob("clips/*.txt"))))
    data = {"path": prompts, "size": f"{SIDE}x{SIDE}", "frames": FRAMES, "fps": FPS}
    config = {
        "job": {"path_local": out / "student"},
        "data": data | {"global_batch_size": 16, "held_out": 0},
        "tokenizer": {"dtype": "float32"},
        "model": {"pretrained": teacher, "causal": open_saved(demo).config.model.causal.stated()},
        "objective": {"kind": "dmd", "cfg_scale": 1.5},
        "optimizer": {"lr": 5e-5, "betas": [0, 0.999], "grad_clip": 10, "lr_multipliers": {"critic.": 4}},
        "trainer": {"max_iter": STEPS, "logging_iter": 100, "save_iter": 500, "precision": "float32"},
    }
    return halation.train(config, overrides)


def row(name, run, clips, num_steps, cfg_scale, options):
    results = evaluate(open_run(run, reference=clips), options.clips, Sampling(cfg_scale, num_steps, 0), None, True)
    right = accuracy(halation.load(run), UNSEEN, options.num, num_steps=num_steps, cfg_scale=cfg_scale)
    motion = f"{results['frechet_motion']:.4f} (floor {results['frechet_motion_floor']:.4f})"
    shares = {key.capitalize(): f"{right[key]:.1%}" for key in ("digit", "direction", "both")}
    return {"Model": name, "Steps": str(num_steps), "Guidance": f"{cfg_scale:g}", "Motion distance": motion} | shares


def through_the_tokenizer(demo, count):
    """No model on this tokenizer can be expected to come much closer than real clips that have passed through it."""
    subject = open_run(demo)
    reals, tokenizer = sets.draw_real(subject.reals, 2 * count, 0), subject.saved.tokenizer()
    with torch.no_grad():
        pixels = (to_pixels(torch.from_numpy(clip))[None] for clip in sets.real_clips(reals[count:]))
        restored = [motion_features(to_frames(tokenizer.decode(tokenizer.encode(x))[0])) for x in pixels]
    distance = frechet_distance(np.array(restored), np.array([*map(motion_features, sets.real_clips(reals[:count]))]))
    return {"Model": "Real clips, through the tokenizer", "Motion distance": f"{distance:.4f}"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("demo", type=Path, help="the run folder of `halation demo --video`")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--out", type=Path, default=Path("runs/distillation"))
    parser.add_argument("--num", type=int, default=20, help="clips for each unseen pair")
    parser.add_argument("--clips", type=int, default=256, help="in each set of the distance")
    parser.add_argument("--guidance", type=float, nargs="*", default=[1, 1.5, 2], help="the teacher's")
    options = parser.parse_intermixed_args()
    student, clips = distil(options.demo, options.out, options.overrides), options.demo / "clips"
    rows = [row("Teacher", options.demo, clips, 4, scale, options) for scale in options.guidance]
    print(
        table(
            [*rows, row("Student", student, clips, 4, 1, options), through_the_tokenizer(options.demo, options.clips)]
        )
    )


if __name__ == "__main__":
    main()
