"""Where metrics and pictures go: `metrics.jsonl`, the terminal, TensorBoard and Weights & Biases."""

import json
import logging
import math
import os
import time
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from halation import files
from halation.errors import HalationError, first_few, require_extra
from halation.sections import Section
from halation.terminal import console
from halation.training.metric_rows import read_rows

log = logging.getLogger(__name__)


class TensorBoardConfig(Section):
    enabled: bool = False


class WandbConfig(Section):
    enabled: bool = False
    project: str = "halation"
    entity: str | None = None
    name: str | None = None  # the run folder's, by default
    mode: Literal["online", "offline"] | None = None  # as W&B is set up, by default


class LoggersConfig(Section):
    tensorboard: TensorBoardConfig = TensorBoardConfig()
    wandb: WandbConfig = WandbConfig()

    def check_installed(self) -> None:
        for name, logger in self:
            if logger.enabled:
                require_extra(name, extra=name)


class Logger:
    has_failed = False

    def scalars(self, step: int, values: dict[str, float]) -> None:
        """Record one step's values."""

    def image(self, step: int, key: str, image: np.ndarray, caption: str) -> None:
        """Record a uint8 [H,W,3] picture."""

    def video(self, step: int, key: str, path: Path, caption: str) -> None:
        """Record an mp4 file."""

    def flush(self) -> None:
        """Make all so far survive a kill. Called before each checkpoint, whose steps will not be run again."""

    def close(self) -> None:
        self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.has_failed = isinstance(error, Exception)  # A signal asks for a stop, which is no failure.
        self.close()


class JsonLines(Logger):
    def __init__(self, path: Path, resumed_step: int) -> None:
        """Drop the rows that the run is about to repeat, and any that a kill cut short."""
        self._path = path
        self._written: set[tuple[int, str]] = set()  # of the resumed step, at which hooks may log again
        if not resumed_step and path.exists() and path.stat().st_size:  # of an attempt that never saved
            path.replace(files.unused_name(path.with_suffix(".unsaved.jsonl")))
        odd = []
        with files.atomic(path) as scratch, scratch.open("wb") as kept:
            for line, row in read_rows(path):
                if row is None:
                    odd.append(repr(line[:60].decode(errors="replace")))
                    continue
                if row["step"] <= resumed_step:
                    kept.write(line + b"\n")
                if row["step"] == resumed_step:
                    self._written.update((resumed_step, key) for key in row)
        if odd:
            log.warning("%s had lines that are no rows of metrics, which are dropped: %s", path, first_few(odd, 3))

    def scalars(self, step: int, values: dict[str, float]) -> None:
        # JSON has no NaN or infinity.
        row = {k: v if math.isfinite(v) else None for k, v in values.items() if (step, k) not in self._written}
        if row:
            with files.writing(self._path), self._path.open("a") as file:
                file.write(json.dumps({"step": step, "time": time.time(), **row}) + "\n")

    def flush(self) -> None:
        with files.writing(self._path), self._path.open("a") as file:
            os.fsync(file.fileno())


class Terminal(Logger):
    """The headline values alone."""

    _DETAIL = ("time/", "hfu/", "mfu/avg_flops", "mfu/steps", "mfu/vae", "mfu/achieved")

    def scalars(self, step: int, values: dict[str, float]) -> None:
        shown = (f"{key} {value:.4g}" for key, value in values.items() if not key.startswith(self._DETAIL))
        console.print(f"step {step}", *shown, sep="  ")


class TensorBoard(Logger):
    def __init__(self, folder: Path, resumed_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder), purge_step=resumed_step + 1)

    def scalars(self, step: int, values: dict[str, float]) -> None:
        for key, value in values.items():
            self._writer.add_scalar(key, value, step)

    def image(self, step: int, key: str, image: np.ndarray, caption: str) -> None:
        self._writer.add_image(key, image, step, dataformats="HWC")
        self._writer.add_text(f"{key}/caption", caption, step)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class Wandb(Logger):
    # W&B drops rows whose step is below its last, as they are after a resume, so the step is a field of our own.
    _STEP = "trainer/step"

    def __init__(self, config: WandbConfig, folder: Path, run_id: str, settings: dict[str, Any]) -> None:
        import wandb

        try:
            self._run = wandb.init(
                project=config.project,
                entity=config.entity,
                name=config.name or folder.name,
                mode=config.mode,
                id=run_id,
                resume="allow",
                dir=folder,
            )
        except wandb.Error as error:
            raise HalationError(f"W&B did not start: {error}; log in, or set loggers.wandb.mode=offline") from error
        self._run.config.update(settings, allow_val_change=True)
        self._run.define_metric("*", step_metric=self._STEP)

    def scalars(self, step: int, values: dict[str, float]) -> None:
        self._run.log({self._STEP: step, **values})

    def image(self, step: int, key: str, image: np.ndarray, caption: str) -> None:
        import wandb

        self._run.log({self._STEP: step, key: wandb.Image(image, caption=caption)})

    def video(self, step: int, key: str, path: Path, caption: str) -> None:
        import wandb

        self._run.log({self._STEP: step, key: wandb.Video(str(path), caption=caption, format="mp4")})

    def close(self) -> None:
        self._run.finish(exit_code=int(self.has_failed))
