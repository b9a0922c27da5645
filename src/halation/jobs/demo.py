"""The whole pipeline on scikit-learn's handwritten digits."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from halation import files
from halation.devices import default_device, missing_for_compile
from halation.errors import require_extra
from halation.geometry import Size, VAEShape
from halation.jobs.fit_tokenizer import fit_tokenizer, holds_tokenizer
from halation.jobs.train import train
from halation.media import write_png
from halation.training.run_folder import RunFolder

_SIZE = Size(32, 32)
_TOKENIZER = VAEShape("2.1", width=8, decoder_width=8, latent_channels=4, blocks=1)
_TOKENIZER_STEPS = 400
_STEPS = 1500

log = logging.getLogger(__name__)


def run_demo(out: Path) -> Path:
    """Give the path of the last sample grid. A demo that was stopped goes on from its last finished part."""
    require_extra("sklearn", extra="demo")
    run, digits, tokenizer = RunFolder(out), out / "digits", out / "tokenizer"
    if missing := missing_for_compile(default_device()):
        log.warning("The tokenizer runs eagerly, because compiling it needs %s.", missing)
    with run.locked():
        if not digits.exists():
            write_digits(digits)
        if not holds_tokenizer(tokenizer):
            psnr = fit_tokenizer(
                digits, tokenizer, _TOKENIZER, _SIZE, frames=1, steps=_TOKENIZER_STEPS, batch_size=16, lr=5e-3, seed=0
            )
            log.info("The tokenizer gives the digits back at %.1f dB PSNR.", psnr)
    train(_config(out, digits, tokenizer, compiles=not missing))
    return max(run.samples.glob("*.png"), default=run.samples)


def write_digits(folder: Path) -> None:
    """The UCI digits of Alpaydin and Kaynak as class folders of 8x8 pictures, light on dark."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pictures = np.rint(digits.images * 255 / 16).astype(np.uint8)[..., None].repeat(3, axis=-1)
    with files.atomic(folder) as scratch:
        for index, (picture, label) in enumerate(zip(pictures, digits.target, strict=True)):
            write_png(scratch / str(label) / f"{index:04d}.png", picture)


def _config(out: Path, digits: Path, tokenizer: Path, compiles: bool) -> dict[str, Any]:
    return {
        "job": {"path_local": str(out)},
        "data": {"path": str(digits), "size": str(_SIZE), "global_batch_size": 32},
        "tokenizer": {"path": str(tokenizer), "dtype": "float32"},
        "model": {"hidden_size": 128, "depth": 3, "num_heads": 4, "patch_size": 2},
        "optimizer": {"lr": 2e-3, "betas": [0.9, 0.99], "warmup_steps": 50, "decay_steps": _STEPS},
        "trainer": {
            "max_iter": _STEPS,
            "logging_iter": 100,
            "validation_iter": _STEPS // 3,
            "save_iter": _STEPS // 3,
            "precision": "float32",
        },
        "callbacks": {
            "compile_tokenizer": {"enabled": compiles},
            "mfu": {"every_n": 100},
            "dit_image_sample": {"every_n": _STEPS // 3, "class_ids": list(range(10)), "num_steps": 25},
        },
    }
