"""The demo's parts, in their order."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from halation.errors import require_extra
from halation.geometry import Size, VAEShape
from halation.jobs.fit_tokenizer import fit_tokenizer, holds_tokenizer
from halation.jobs.train import train
from halation.jobs.video_demo.digits import DIRECTIONS, FPS, FRAMES, NAMES, SIDE, UNSEEN, caption, write_clips
from halation.jobs.video_demo.pipeline import write_pipeline
from halation.media import stream_mp4
from halation.run.inference import load
from halation.terminal import progress
from halation.training.run_folder import RunFolder

_TOKENIZER = VAEShape("2.1", width=8, decoder_width=8, latent_channels=6, blocks=1)
_TOKENIZER_STEPS = 1500
_SIZES = {"num_layers": 3, "num_attention_heads": 4, "attention_head_dim": 32, "ffn_dim": 384}
_SHIFT = 6.0  # At high noise the past is all that a block has, so there it learns to copy.
_STEPS = 4500
_SHOWN_FRAMES, _SHOWN_STEPS, _ZOOM = 33, 4, 3

log = logging.getLogger(__name__)


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """On tensors this small, more threads gain little, and their number would change the result."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_on_one_thread()
def run_video_demo(out: Path) -> Path:
    """Give the path of the streamed clip. A demo that was stopped goes on from its last finished part."""
    for module in ("sklearn", "diffusers", "transformers"):
        require_extra(module, extra="demo")
    run, clips, tokenizer, base = RunFolder(out), out / "clips", out / "tokenizer", out / "untrained"
    with run.locked():
        if not clips.exists():
            log.info("Writing clips of moving digits to %s.", clips)
            write_clips(clips)
        if not holds_tokenizer(tokenizer):
            settings: Any = {"frames": 9, "steps": _TOKENIZER_STEPS, "batch_size": 18, "lr": 5e-3, "seed": 0}
            psnr = fit_tokenizer(clips, tokenizer, _TOKENIZER, Size(SIDE, SIDE), **settings, stills=_stills_first)
            log.info("The tokenizer gives the clips back at %.1f dB PSNR.", psnr)
        if not base.exists():
            captions = (caption(digit, direction) for digit in range(len(NAMES)) for direction in DIRECTIONS)
            write_pipeline(base, tokenizer, " ".join(captions).split(), _SHIFT, **_SIZES)
    train(_config(out, clips, base))
    _stream(out, path := run.samples / "stream.mp4")
    return path


def _stills_first(step: int, steps: int) -> bool:
    return step <= 0.3 * steps


def _stream(run: Path, path: Path) -> None:
    """The ten digits side by side. Each begins in the direction that it was never seen to take, and then turns."""
    model, turns, streams = load(run), list(DIRECTIONS), []
    for digit, direction in UNSEEN:
        later = turns[(turns.index(direction) + 2) % len(turns)]
        prompts = {0: caption(digit, direction), _SHOWN_FRAMES // 2: caption(digit, later)}
        streams.append(model.stream(prompts, frames=_SHOWN_FRAMES, num_steps=_SHOWN_STEPS, seed=digit))
    with progress("Streaming", _SHOWN_FRAMES // 4 + 1) as advance:
        stream_mp4(path, (advance() or _in_a_row(blocks) for blocks in zip(*streams, strict=True)), FPS)


def _in_a_row(clips: tuple[np.ndarray, ...]) -> np.ndarray:
    framed = [np.pad(clip, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=80) for clip in clips]
    return np.concatenate(framed, axis=2).repeat(_ZOOM, axis=1).repeat(_ZOOM, axis=2)


def _config(out: Path, clips: Path, base: Path) -> dict[str, Any]:
    data = {"path": str(clips), "cache": str(out / "latents"), "size": f"{SIDE}x{SIDE}", "frames": FRAMES}
    return {
        "job": {"path_local": str(out)},
        "data": data | {"global_batch_size": 16, "num_workers": 1},
        "tokenizer": {"dtype": "float32"},
        "model": {"pretrained": str(base), "causal": {"frames_per_block": 1, "window_frames": 2, "cfg_scale": 2}},
        "objective": {"kind": "teacher_forcing", "weighted": False, "context_noise": 0.6},
        "optimizer": {
            "lr": 2e-3,
            "betas": [0.9, 0.99],
            "warmup_steps": 100,
            "decay_steps": _STEPS,
            "final_lr_ratio": 0.02,
        },
        "trainer": {
            "max_iter": _STEPS,
            "logging_iter": 300,
            "validation_iter": _STEPS // 3,
            "save_iter": _STEPS // 3,
            "precision": "float32",
        },
        "callbacks": {"mfu": {"every_n": 300}},
    }
