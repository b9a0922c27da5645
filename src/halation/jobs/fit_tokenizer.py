"""Fit a small Wan-shaped tokenizer to a dataset."""

import logging
from pathlib import Path

import torch

from halation import files
from halation.data.dataset import Dataset
from halation.data.framing import Framing
from halation.data.pool import ClipPool
from halation.data.readers.lerobot_meta import Meta, is_lerobot
from halation.data.records import Listing
from halation.devices import default_device, forked_rng
from halation.errors import HalationError
from halation.geometry import Size, VAEShape, check_frames, check_size
from halation.jobs.data import check_fps, open_any
from halation.run.out_of_memory import explaining_out_of_memory
from halation.tokenizer.sources import CONFIG_FILE
from halation.tokenizer.weights import save_tokenizer
from halation.training.tokenizer_fit import Stills, fit, measure, mostly_stills, new_vae
from halation.transfers import to_device

_FRAMES_HELD = 257  # of each video

log = logging.getLogger(__name__)


def holds_tokenizer(folder: Path) -> bool:
    return (folder / CONFIG_FILE).exists()


def _check_unused(out: Path) -> None:
    if out.is_file() or holds_tokenizer(out):
        raise HalationError(f"{out} exists already, and a run may depend on it; remove it or choose another --out")


def _with_every_camera(data: Path, framing: Framing) -> Dataset:
    first = open_any(data, framing)
    for camera in Meta(data, Listing("LeRobot")).cameras_on_disk()[1:] if is_lerobot(data) else ():
        try:
            other = open_any(data, framing, camera)
        except HalationError as error:
            log.warning("Skipping the camera %s: %s", camera, error)
            continue
        first.found, first.skipped = [*first.found, *other.found], first.skipped + other.skipped
    return first


@explaining_out_of_memory("Lower --batch-size, --size or --width.")
def fit_tokenizer(
    data: Path,
    out: Path,
    shape: VAEShape,
    size: Size,
    *,
    frames: int,
    steps: int,
    batch_size: int,
    lr: float,
    seed: int,
    fps: float | None = None,
    stills: Stills = mostly_stills,
) -> float:
    """Write the tokenizer to `out`, and give its PSNR in dB."""
    check_size(size, shape.spatial_factor, "--size", f"the compression of Wan {shape.version}")
    check_frames(frames)
    check_fps(fps)
    if not 0 < lr < 1:
        raise HalationError(f"--lr must lie between 0 and 1, not {lr}")
    _check_unused(out)
    dataset = _with_every_camera(data.expanduser(), Framing((size,), max(_FRAMES_HELD, frames), fps))
    for path, reason in dataset.skipped:
        log.warning("Skipping %s: %s", path, reason)
    with files.claimed(out / "tokenizer"):  # It also shows now, and not after the fit, whether `out` can be written.
        _check_unused(out)
        pool = ClipPool(dataset, frames, seed)
        if not pool.has_video:
            log.info("Fitting on single frames: this tokenizer will suit pictures, and lose a video's finer motion.")

        device = default_device()

        def draw(stills: bool) -> torch.Tensor:
            return to_device(pool.draw(batch_size, stills), device)

        with forked_rng(device):
            torch.manual_seed(seed)
            vae = new_vae(shape).to(device)
            fit(vae, draw, steps, lr, stills)
        measured = measure(vae, draw)
        save_tokenizer(vae, measured.mean, measured.std, out)
        return measured.psnr
