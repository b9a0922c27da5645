"""These callbacks draw samples during training: a grid of classes, or clips from prompts."""

import logging
import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field

from halation.callbacks.base import EveryN
from halation.callbacks.loop import LoopAdapter, required
from halation.data.dataset import Dataset
from halation.data.pixels import to_frames, to_pictures, to_pixels
from halation.data.samples import View
from halation.device_memory import DecodingOutOfMemory, is_out_of_memory, release_cached
from halation.devices import forked_rng
from halation.errors import HalationError, Solver, check_sampler, first_line
from halation.geometry import Size
from halation.limits import MAX_SAMPLES
from halation.media import image_grid, read_clip, write_png
from halation.sections import Guidance, Seed, SolverSteps, Steps
from halation.tokenizer import WanTokenizer

_DEFAULT_COUNT = 4  # A grid shows this many classes or prompts unless it is given some.
_STRIP_FRAMES = 5
_FROM_FIRST, _FROM_ENDS = "image_to_video", "first_last_frame_to_video"

log = logging.getLogger(__name__)


class _Skipped(Exception):
    """Every rank raises this when one has run out of memory."""


class SamplingCallback(EveryN, ABC):
    """Every rank samples, because the weights may be sharded. The first keeps the result and logs it under `_key`."""

    _key: str

    def __init__(
        self, every_n: int, num_steps: int | None, solver: Solver | None, seed: int, is_ema: bool, run_at_start: bool
    ) -> None:
        super().__init__(every_n, run_at_start=run_at_start)
        check_sampler(num_steps, None, seed, solver)
        self.num_steps, self.solver, self.seed, self.is_ema = num_steps, solver, seed, is_ema

    @abstractmethod
    def _draw(self, loop: LoopAdapter, weights: str) -> tuple[np.ndarray, str]:
        """Return the pictures of a grid, uint8 [rows, columns, H, W, 3], and its caption."""

    def _generated(self, loop: LoopAdapter, generate: Callable[..., Any], **arguments: Any) -> Any:
        """Call the model's sampler once, after which all ranks go on or all give up the preview."""
        made, cause = None, ""
        try:
            made = generate(**arguments)
        except (RuntimeError, MemoryError) as error:
            # A sharded pass that one rank has left half way cannot be taken up again.
            if not (is_out_of_memory(error) if loop.world.size == 1 else isinstance(error, DecodingOutOfMemory)):
                raise
            cause = first_line(error) or type(error).__name__
        if causes := list(filter(None, loop.world.gather(cause))):
            raise _Skipped(causes[0])
        return made

    def _uses_ema(self, model: Any) -> bool:
        remedy = "set is_ema=False to sample the live weights"
        return self.is_ema and required(model, "config.ema.enabled", remedy) and required(model, "ema_scope", remedy)

    def on_train_start(self, model: Any, iteration: int = 0) -> None:
        if (loop := LoopAdapter(self, model)).is_foreign and self.every_n:
            self.check(loop.model)
            loop.run_folder()
        if self.every_n and self.is_ema and not self._uses_ema(loop.model):
            log.warning("EMA is off, so the samples of %s show the live weights.", self._key)

    def every_n_impl(
        self, trainer: Any, model: Any, data_batch: Any, output_batch: Any, loss: torch.Tensor, iteration: int
    ) -> None:
        loop = LoopAdapter(self, model, iteration)
        weights = "ema" if self._uses_ema(loop.model) else "reg"
        try:
            with _evaluating(loop), loop.model.ema_scope(self._key) if weights == "ema" else nullcontext():
                pictures, caption = self._draw(loop, weights)
        except _Skipped as skipped:
            if loop.world.rank == 0:
                log.warning("%s is skipped at step %d, as it ran out of memory: %s", self._key, iteration, skipped)
            return
        finally:
            if loop.device.type != "cpu":  # Training has allowed for neither the decoder's kept weights nor its gaps.
                if isinstance(loop.tokenizer, WanTokenizer):
                    loop.tokenizer.drop_kept_weights()
                release_cached(loop.device)
        if loop.world.rank == 0:
            path = loop.run_folder() / "samples" / f"{weights}_{iteration:09d}.png"
            write_png(path, grid := image_grid(pictures))
            log.info("Wrote the samples of step %d to %s.", iteration, path)
            loop.log_image(f"{self._key}/{weights}", grid, caption)


class DiTImageSampleCallback(SamplingCallback):
    _key = "dit_image_sample"

    def __init__(
        self,
        every_n: Steps = 5000,
        class_ids: list[Annotated[int, Field(le=MAX_SAMPLES)]] | None = None,
        cfg_scales: list[Guidance] | None = None,
        num_steps: SolverSteps = 50,
        seed: Seed = 0,
        is_ema: bool = True,
        run_at_start: bool = False,
        solver: Solver | None = None,
    ) -> None:
        if class_ids == [] or cfg_scales == []:
            raise HalationError("class_ids and cfg_scales cannot be empty; leave them out for the defaults")
        self.class_ids, self.cfg_scales = class_ids, cfg_scales or [1.0, 1.25, 1.5, 2.0]
        super().__init__(every_n, num_steps, solver, seed, is_ema, run_at_start)
        for scale in self.cfg_scales:
            check_sampler(num_steps, scale, seed)

    def check(self, model: Any) -> None:
        if not hasattr(model, "generate_image"):
            raise HalationError(f"{self._key} needs a model with generate_image, which {type(model).__name__} lacks")
        if hasattr(model, "check_class_ids"):
            model.check_class_ids(self.class_ids or ())

    def _draw(self, loop: LoopAdapter, weights: str) -> tuple[np.ndarray, str]:
        ids = list(self.class_ids or range(getattr(loop.model, "num_classes", _DEFAULT_COUNT))[:_DEFAULT_COUNT])
        seeds = [self.seed + column for column in range(len(ids))]
        options: dict[str, Any] = {"class_ids": ids, "num_steps": self.num_steps, "seed": seeds}
        options |= {"solver": self.solver} if self.solver else {}  # A model in a user's own loop may take none.
        rows = [
            to_pictures(self._generated(loop, loop.model.generate_image, cfg_scale=scale, **options))
            for scale in self.cfg_scales
        ]
        caption = f"columns: classes {ids}; rows: scales {self.cfg_scales}; {self.num_steps} steps; seed {self.seed}"
        return np.stack(rows), caption


class VideoPreviewCallback(SamplingCallback):
    """Without `prompts`, it samples the dataset's first few captions. A run on pictures gets pictures.

    A model that must be given frames takes `input` and `last_frame`, or else those of the dataset's first clips.
    """

    _key = "video_preview"

    def __init__(
        self,
        every_n: Steps = 1000,
        prompts: list[str] | None = None,
        cfg_scale: Guidance | None = None,
        num_steps: SolverSteps | None = None,
        seed: Seed = 0,
        is_ema: bool = True,
        run_at_start: bool = False,
        solver: Solver | None = None,
        negative_prompt: str | None = None,
        input: str | list[str] | None = None,
        last_frame: str | list[str] | None = None,
    ) -> None:
        super().__init__(every_n, num_steps, solver, seed, is_ema, run_at_start)
        check_sampler(num_steps, cfg_scale, seed, solver, negative_prompt)
        if prompts == []:
            raise HalationError("prompts cannot be empty; leave it out for the dataset's first captions")
        self.prompts, self.cfg_scale, self.negative_prompt = prompts, cfg_scale, negative_prompt
        self._files: dict[str, list[str]] = {}
        for name, files in {"input": input, "last_frame": last_frame}.items():
            if files is None:
                continue
            if not prompts:
                raise HalationError(f"{name} needs prompts that describe it; add them, or leave it out")
            self._files[name] = files if isinstance(files, list) else [files] * len(prompts)
            if len(self._files[name]) != len(prompts):
                raise HalationError(f"{name} has {len(files)} pictures for {len(prompts)} prompts; give one for each")
        self._ends: list[np.ndarray] = []  # the given frames of each preview, uint8 [1 or 2, H, W, 3]

    def check(self, model: Any) -> None:
        if not hasattr(model, "expect_prompt"):
            raise HalationError(f"video_preview needs a model that takes text, which {type(model).__name__} is not")
        if self.every_n:
            model.check_task(model.tasks[0])  # A model may be unable to sample at all, such as one expert of two.
            for component in model.pipeline.for_sampling if model.pipeline else ():
                model.pipeline.weights_of(component)  # A download that fails must not end the run hours from now.
        for name, task in {"input": _FROM_FIRST, "last_frame": _FROM_ENDS}.items():
            if name in self._files and not {task, _FROM_ENDS} & set(model.tasks):
                raise HalationError(f"callbacks.video_preview.{name}: this model is given no such frame; leave it out")
        if len(self._files) == 1 and model.end_frames == 2:
            raise HalationError("callbacks.video_preview: this model takes input and last_frame; give both, or neither")
        for number, prompt in enumerate(self.prompts or [""]):
            model.expect_prompt(f"prompt {number} of video_preview", prompt)
        if self.negative_prompt:
            model.expect_prompt("the negative prompt of video_preview", self.negative_prompt)
        pictures = ([_read_picture(name, file, model.facts.size) for file in self._files[name]] for name in self._files)
        self._ends = [np.concatenate(ends) for ends in zip(*pictures, strict=True)]
        if self._ends and model.facts.frames == 1:
            raise HalationError("callbacks.video_preview.input: a run on pictures previews pictures; leave it out")

    def on_train_start(self, model: Any, iteration: int = 0) -> None:
        required(self, "trainer.log_video", "it runs only under Halation's trainer")
        super().on_train_start(model, iteration)
        self._prompts = self.prompts or _first_captions(self.trainer.dataset)
        if self.every_n and not self._files and model.end_frames:
            count = len(self.prompts) if self.prompts else _DEFAULT_COUNT
            clips = _first_clips(self.trainer.dataset, count, model.facts.size)
            self._prompts = self.prompts or [caption for caption, _ in clips]
            self._ends = [ends[: model.end_frames] for _, ends in islice(cycle(clips), count)]

    def _draw(self, loop: LoopAdapter, weights: str) -> tuple[np.ndarray, str]:
        strips = []
        for number, prompt in enumerate(self._prompts):
            options = self._options(loop.model, number)
            clip = self._generated(loop, loop.model.generate, prompt=prompt, **options)
            clip = clip._replace(pixels=clip.pixels.cpu())  # The next one needs the device's memory.
            shown = np.unique(np.linspace(0, clip.pixels.shape[1] - 1, _STRIP_FRAMES).astype(int))
            strips.append(to_frames(clip.pixels[:, shown.tolist()]))
            if clip.pixels.shape[1] > 1 and loop.world.rank == 0:
                clip.write_video(path := loop.run_folder() / "samples" / f"{weights}_{loop.iteration:09d}_{number}.mp4")
                self.trainer.log_video(f"{self._key}/{weights}_{number}", path, prompt)
            loop.world.barrier()  # No rank may wait for a file inside a collective.
        scale = loop.model.resolve(prompt=prompt, **options).recipe.cfg_scale
        return np.stack(strips), f"rows: {self._prompts}; scale {scale}"

    def _options(self, model: Any, number: int) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("num_steps", "cfg_scale", "negative_prompt", "solver")}
        options |= {"task": "text_to_video" if model.facts.frames > 1 else "text_to_image", "seed": self.seed + number}
        if self._ends:
            options["pixels"] = pixels = to_pixels(torch.from_numpy(self._ends[number]))
            options["task"] = _FROM_FIRST if pixels.shape[1] == 1 else _FROM_ENDS
        return options


def _read_picture(name: str, file: str, size: Size) -> np.ndarray:
    """The first frame of a video may serve as `input`, as in `halation sample`."""
    try:
        frames = read_clip(Path(file).expanduser(), max_frames=1 if name == "input" else 2, size=size)
    except HalationError as error:
        raise HalationError(f"callbacks.video_preview.{name}: {error}") from error
    if len(frames) > 1:
        raise HalationError(f"callbacks.video_preview.{name}: {file} is a video; save the frame that you want")
    return frames


def _first_clips(dataset: Dataset, count: int, size: Size) -> list[tuple[str, np.ndarray]]:
    """Return the caption and the two end frames of up to `count` clips that have the size, so that they form a grid."""
    clips = []
    for sample in dataset.samples:
        if sample.frames > 1 and sample.size == size and not sample.fault:
            with suppress(HalationError):  # Training itself reports a damaged clip, and goes on without it.
                clips.append(((sample.record.captions or [""])[0], sample.read(View(), sample.ends(2))))
        if len(clips) == count:
            break
    if not clips:
        raise HalationError(f"video_preview can read no clip of {size} to start from; give it prompts and an input")
    return clips


def _first_captions(dataset: Dataset) -> list[str]:
    captions: dict[str, None] = {}
    for sample in dataset.samples:
        captions |= dict.fromkeys(sample.record.captions[:1])
        if len(captions) == _DEFAULT_COUNT:
            break
    return list(captions) or [""]


def _evaluating(loop: LoopAdapter) -> ExitStack:
    """Enter eval mode without gradients. Leaving the result restores every module's mode and the random numbers."""
    model, stack = loop.model, ExitStack()
    for module in getattr(model, "modules", tuple)():  # A frozen part may be in eval mode while the rest trains.
        stack.callback(setattr, module, "training", module.training)
    stack.callback(model.train, model.training)
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    model.train(False)
    stack.enter_context(forked_rng(loop.device))
    stack.enter_context(torch.no_grad())
    return stack
