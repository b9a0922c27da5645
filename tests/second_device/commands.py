"""Halation's commands, each leaving all its results in a folder."""

import json
import shutil

import yaml
from builders import invoke

import halation

_PICTURES = "callbacks.dit_image_sample={every_n: 4, num_steps: 2, cfg_scales: [2]}"
_CLIPS = "callbacks.video_preview={every_n: 4, num_steps: 2, prompts: [A preview]}"
MFU = "callbacks.mfu={every_n: %d, hit_thres: 0, hardware_target: {name: Any, peak_tflops: 1}}"


def train(config, out, *overrides):
    """Two steps, and two more after a resume."""
    overrides = [f"job.path_local={out / 'run'}", _CLIPS if "kind" in config["model"] else _PICTURES, *overrides]
    halation.train(config, [*overrides, "trainer.max_iter=2"])
    halation.train(config, [*overrides, MFU % 2])


def use(run, out, dinov2, sample_options):
    """Sample, evaluate and export a copy of a run."""
    run = shutil.copytree(run, out.with_name(f"{out.name}_run"))
    invoke("sample", run, "--out", out / "samples", "--num", 1, "--num-steps", 2, *sample_options)
    measures = ("--features", dinov2, "--num", 2, "--num-steps", 1) if dinov2 else ("--no-frechet", "--num", 2)
    (out / "eval.json").write_text(invoke("eval", run, "--json", *measures))
    invoke("export", run, "--out", out / "export")


def encode_and_decode(data, tokenizer, out):
    framing = ("--size", "32x32", "--frames", 9, "--windows", 1, "--dtype", "float32", "--no-compile")
    invoke("encode", data, "--tokenizer", tokenizer, "--out", out / "latents", *framing)
    invoke("decode", out / "latents", "--tokenizer", tokenizer, "--out", out / "decoded")


def fit_tokenizer(data, out):
    sizes = ("--width", 2, "--latent-channels", 2, "--size", "16x16", "--frames", 5, "--batch-size", 2)
    invoke("fit-tokenizer", data, "--out", out, "--steps", 4, *sizes)


def plan(config, path, *options):
    path.write_text(yaml.safe_dump(config | {"job": {"path_local": str(path.with_suffix(""))}}))
    return json.loads(invoke("plan", path, "--json", *options))
