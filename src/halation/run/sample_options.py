"""The options of `halation sample`, and the samples that they ask of a model."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from halation import files
from halation.data.batch import DataFacts
from halation.data.observations import state_in
from halation.data.order import derive_seed
from halation.data.pixels import to_pixels
from halation.errors import HalationError, Solver, check_range, check_sampler
from halation.geometry import Size, check_frames, parse_size, trim_frames
from halation.limits import MAX_NUM
from halation.media import read_clip
from halation.models import ClassConditionedModel, Denoiser, TextConditionedModel
from halation.models.causal.model import BlockCausalModel
from halation.models.causal.stream import BlockStream, Prompts
from halation.models.tasks import ACTIONS_ONLY, TASKS, check_limits, facts_for, history_of, robot_for
from halation.models.text_conditioned import Generated
from halation.run.saved import Saved
from halation.terminal import progress

PathLike = str | os.PathLike[str]
Samples = Iterator[tuple[str, Generated]]
Streams = Iterator[tuple[str, BlockStream]]

_FOR_TEXT = ("prompt", "negative_prompt", "task", "input", "last_frame", "actions", "state", "size", "frames", "fps")
_FROM_ENDS = "first_last_frame_to_video"
_NUM_STEPS = 50  # for a model without a recipe
_MAX_SAMPLES = 1_000_000  # of all classes together


@dataclass(frozen=True)
class SampleOptions:
    """Whatever is None follows from the rest, from the model's recipe, or from the data that the run was trained on."""

    class_ids: str | int | Sequence[int] | None = None
    prompt: str | Sequence[str] | None = None
    negative_prompt: str | None = None
    task: str | None = None
    input: PathLike | None = None  # a picture or a video, which has the frames that are given
    last_frame: PathLike | None = None
    actions: PathLike | None = None
    size: str | tuple[int, int] | None = None
    frames: int | None = None
    fps: float | None = None
    num: int | None = None
    cfg_scale: float | None = None
    num_steps: int | None = None
    solver: Solver | None = None
    seed: int = 0
    step: int | None = None
    lora_strength: float | None = None
    compile_tokenizer: bool = False  # The tokenizer then stays on its tuned path.
    state: PathLike | None = None  # a robot's, as JSON

    @property
    def prompts(self) -> list[str]:
        return [self.prompt] if isinstance(self.prompt, str) else list(self.prompt or ())

    @property
    def parsed_size(self) -> Size | None:
        return parse_size(self.size) if isinstance(self.size, str) else self.size and Size(*self.size)

    def check(self, saved: Saved) -> None:
        """Refuse what can be refused without building the model."""
        takes_classes = saved.config.model.data_needs().condition == "classes"
        if not takes_classes and self.class_ids is not None:
            raise HalationError("this run's model takes text, not classes; use --prompt in place of --class-ids")
        if takes_classes and (given := [_flag(name) for name in _FOR_TEXT if getattr(self, name) is not None]):
            raise HalationError(f"this run's model takes --class-ids, and none of {', '.join(given)}")
        if self.num is not None and not 1 <= self.num <= MAX_NUM:
            raise HalationError(f"--num must be 1 or more, and at most {MAX_NUM:,}, not {self.num}")
        check_sampler(self.num_steps, self.cfg_scale, self.seed, self.solver, self.negative_prompt)
        check_limits(self.parsed_size, self.frames, self.fps, saved.config.model.most_frames())
        saved.check_strength(self.lora_strength)

    def samples_of(self, model: Denoiser, saved: Saved) -> Samples:
        """Check the rest, read the files and embed the prompts. Only the first sample needs the model's weights."""
        sampler = self._sampler(model, saved)
        if isinstance(model, BlockCausalModel):
            self.streams_of(model, saved)  # It checks the prompts' marks of time.
        if isinstance(model, ClassConditionedModel):
            return _from_classes(model, self, sampler)
        if isinstance(model, TextConditionedModel):
            return _from_text(model, self, sampler)
        raise HalationError("only a ClassConditionedModel or a TextConditionedModel can be sampled")

    def streams_of(self, model: Denoiser, saved: Saved, prompts: Sequence[Prompts] = ()) -> Streams:
        """Do the same for a causal model's clips, whose blocks are made as they are asked for."""
        if not isinstance(model, BlockCausalModel):
            raise HalationError("only a model that was trained with model.causal can stream; use generate()")
        prompts = prompts or self.prompts
        task, arguments = _text_arguments(model, self, self._sampler(model, saved), bool(prompts))
        for prompt in prompts:
            BlockStream.start(model, task, prompt, **arguments)
        model.embed_expected()
        return (
            (name, BlockStream.start(model, task, x, **arguments, seed=seed)) for name, x, seed in self.named(prompts)
        )

    def named(self, prompts: Sequence[Any]) -> Iterator[tuple[str, Any, int]]:
        """Yield each sample's name, prompt and seed."""
        for place, prompt in enumerate(prompts):
            for k in range(self.num or 1):
                yield f"{place}_{k}" if len(prompts) > 1 else str(k), prompt, derive_seed(self.seed, k)

    def _sampler(self, model: Denoiser, saved: Saved) -> dict[str, Any]:
        if self.compile_tokenizer and not model.tokenizer.compile_arguments:
            model.tokenizer.compile()
        given = {name: getattr(self, name) for name in ("num_steps", "cfg_scale", "negative_prompt", "solver")}
        sampler: dict[str, Any] = {} if model.recipe else {"num_steps": _NUM_STEPS, "cfg_scale": saved.cfg_scale}
        return sampler | {name: value for name, value in given.items() if value is not None}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _from_classes(model: ClassConditionedModel, asked: SampleOptions, sampler: dict[str, Any]) -> Samples:
    given: Any = asked.class_ids.split(",") if isinstance(asked.class_ids, str) else asked.class_ids
    try:
        ids = range(model.num_classes) if given is None else [int(each) for each in np.atleast_1d(given)]
    except ValueError:
        ids = []
    if not ids:
        raise HalationError(f"--class-ids takes numbers with commas between, such as 0,1, not {asked.class_ids!r}")
    model.check_class_ids(ids)
    num = asked.num or 4
    check_range("--num times the number of classes", num * len(set(ids)), 1, _MAX_SAMPLES)

    def samples() -> Samples:
        wanted = [(class_id, k) for class_id in dict.fromkeys(ids) for k in range(num)]
        seeds = [derive_seed(asked.seed, *name) for name in wanted]
        clips = model.generate_each([class_id for class_id, _ in wanted], seeds=seeds, **sampler)
        with progress("Sampling", len(wanted)) as advance:
            for (class_id, k), clip in zip(wanted, clips, strict=True):
                yield f"{class_id}_{k}", Generated(clip, None, None, model.facts.fps)
                advance()

    return samples()


def _from_text(model: TextConditionedModel, asked: SampleOptions, sampler: dict[str, Any]) -> Samples:
    task, arguments = _text_arguments(model, asked, sampler, bool(asked.prompts))
    prompts = asked.prompts or [""]
    for prompt in prompts:
        model.resolve(task, prompt, **arguments)
        model.expect_prompt("the prompt", prompt)
    if asked.negative_prompt:
        model.expect_prompt("the negative prompt", asked.negative_prompt)
    model.embed_expected()

    def samples() -> Samples:
        with progress("Sampling", len(prompts) * (asked.num or 1)) as advance:
            for name, prompt, seed in asked.named(prompts):
                yield name, model.generate(task, prompt, **arguments, seed=seed)
                advance()

    return samples()


def _text_arguments(
    model: TextConditionedModel, asked: SampleOptions, sampler: dict[str, Any], has_prompt: bool
) -> tuple[str, dict[str, Any]]:
    """Return the task, and the keywords of `generate`."""
    if not has_prompt and model.needs_prompt:
        raise HalationError('this model makes video and pictures from text; add --prompt "..."')
    task = _task(asked, model)
    size = asked.parsed_size or facts_for(task, model.facts).size
    pixels = _read_pixels(asked, task, size, model) if asked.input else None
    return task, {
        **sampler,
        "size": size,
        "frames": asked.frames if pixels is None or task != "inverse_dynamics" else pixels.shape[1],
        "fps": asked.fps,
        "pixels": pixels,
        "last_frame": _read_last_frame(Path(asked.last_frame), size) if asked.last_frame else None,
        "actions": _read_actions(Path(asked.actions)).to(model.device) if asked.actions else None,
    } | ({"state": _read_state(Path(asked.state), model.facts)} if asked.state else {})


def _task(asked: SampleOptions, model: TextConditionedModel) -> str:
    """Return the task that is named or implied, once it has all its files and no others."""
    if asked.last_frame and _FROM_ENDS not in model.tasks:
        raise HalationError("this model takes no last frame; leave out --last-frame, or use Wan 2.1 FLF2V")
    model.check_task(task := (asked.task or _implied_task(asked, model)).replace("-", "_"))
    kind = TASKS[task]
    needs = {"input": kind.given_frames != "none", "last_frame": task == _FROM_ENDS, "actions": kind.actions == "given"}
    needs["state"] = bool((robot := robot_for(task, model.facts)) and robot.state_columns)
    if missing := [f"{_flag(name)} FILE" for name, wanted in needs.items() if wanted and not getattr(asked, name)]:
        why = "this model starts from given frames;" if model.end_frames else f"for {task},"
        raise HalationError(f"{why} add {' and '.join(missing)}")
    if spare := [_flag(name) for name, wanted in needs.items() if getattr(asked, name) and not wanted]:
        raise HalationError(f"for {task}, leave out {' and '.join(spare)}")
    return task


def _implied_task(asked: SampleOptions, model: TextConditionedModel) -> str:
    if not model.config.data_needs().future:
        return ACTIONS_ONLY
    if asked.actions:
        return "forward_dynamics"
    if asked.last_frame:
        return _FROM_ENDS
    if model.end_frames:
        return model.tasks[0]
    if asked.input and "image_to_video" not in model.tasks:
        raise HalationError("this model takes text alone, and no first frame; leave out --input")
    if asked.input:
        return "image_to_video"
    return "text_to_image" if (asked.frames or model.facts.frames) == 1 else "text_to_video"


def _read_pixels(asked: SampleOptions, task: str, size: Size, model: Denoiser) -> Tensor:
    is_whole, facts = task == "inverse_dynamics", facts_for(task, model.facts)
    frames = check_frames(asked.frames or facts.frames) if is_whole else history_of(task, facts)
    fps, source = asked.fps or facts.fps or None, Path(cast(PathLike, asked.input))
    clip = read_clip(source.expanduser(), fps, max_frames=frames, size=size)
    if is_whole and asked.frames and len(clip) < frames:
        rate = f" at {fps:g} a second" if fps else ""
        raise HalationError(f"{source} has {len(clip)} frames{rate}, and --frames is {frames}")
    return to_pixels(torch.from_numpy(clip[: trim_frames(len(clip))] if is_whole else clip).to(model.device))


def _read_last_frame(path: Path, size: Size) -> Tensor:
    if len(clip := read_clip(path.expanduser(), max_frames=2, size=size)) > 1:
        raise HalationError(f"--last-frame takes a picture, and {path} is a video; save the frame that you want")
    return to_pixels(torch.from_numpy(clip))


def _read_state(path: Path, facts: DataFacts) -> Tensor:
    assert facts.robot
    content = files.read_json(path.expanduser())
    try:
        return torch.from_numpy(state_in(content, facts.robot, facts.robot.history))
    except HalationError as error:
        raise HalationError(f"{path}: {error}") from error


def _read_actions(path: Path) -> Tensor:
    """Read a file such as `halation sample` writes, or its bare list of steps."""
    try:
        content = json.loads(path.expanduser().read_bytes())
        return torch.tensor(content["actions"] if isinstance(content, dict) else content, dtype=torch.float32)
    except OSError as error:
        raise HalationError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, RuntimeError) as error:
        raise HalationError(f'{path} must be JSON with "actions": a list of steps, each a list of numbers') from error
