"""Samples from a trained model."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from halation.data.order import derive_seed
from halation.data.pixels import to_pictures
from halation.errors import HalationError
from halation.jobs.exhaustion import explaining_exhaustion
from halation.jobs.sample_clips import Request, write_clips
from halation.jobs.saved import open_saved
from halation.media import write_png
from halation.models.dit import DiTModel
from halation.models.text_model import TextModel
from halation.parallel.world import joined
from halation.terminal import is_first_rank, progress

_LESS_MEMORY = "Ask for a smaller --size or fewer --frames, or shard the model over more GPUs with torchrun."


def sample_run(
    run: Path,
    out: Path,
    class_ids: Sequence[int] | None,
    request: Request,
    num: int | None,
    cfg_scale: float | None,
    num_steps: int,
    seed: int,
    ema: bool,
    tokenizer: str | None,
    base: str | None,
) -> str:
    """Says what was written."""
    with joined() as world, explaining_exhaustion(_LESS_MEMORY):
        saved = open_saved(run, tokenizer, base)
        _check_request(saved.config.model.kind, class_ids, request)
        model = saved.load(ema, world=world, prompts=[] if request.prompt is None else [("the prompt", request.prompt)])
        sampler = (saved.cfg_scale if cfg_scale is None else cfg_scale, num_steps, seed)
        if isinstance(model, TextModel):
            return ", ".join(path.name for path in write_clips(model, request, out, num or 1, *sampler))
        return f"{write_samples(cast(DiTModel, model), out, class_ids, num or 4, *sampler)} pictures"


def _check_request(kind: str, class_ids: Sequence[int] | None, request: Request) -> None:
    if kind != "dit" and class_ids is not None:
        raise HalationError("this run's model takes text, not classes; use --prompt in place of --class-ids")
    if kind == "dit" and request != Request():
        raise HalationError(
            "this run's model is a DiT, which takes --class-ids, and none of --prompt, --task, --input, --actions, "
            "--size, --frames and --fps"
        )


def write_samples(
    model: DiTModel, out: Path, class_ids: Sequence[int] | None, num: int, cfg_scale: float, num_steps: int, seed: int
) -> int:
    """Write `<class id>_<k>.png`, and give the count. A picture's noise depends on the seed and its name alone."""
    class_ids = list(dict.fromkeys(class_ids or range(model.num_classes)))
    model.check_class_ids(class_ids)
    wanted = [(class_id, k) for class_id in class_ids for k in range(num)]
    seeds = [derive_seed(seed, *name) for name in wanted]
    images = model.generate_each([class_id for class_id, _ in wanted], num_steps, cfg_scale, seeds)
    with progress("Sampling", len(wanted)) as advance:
        for (class_id, k), image in zip(wanted, images, strict=True):
            if is_first_rank():
                write_png(out / f"{class_id}_{k}.png", to_pictures(image))
            advance()
    return len(wanted)
