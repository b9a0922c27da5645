"""The error that a user's mistake raises."""

import math
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Literal, get_args

from halation.limits import MAX_CFG_SCALE, MAX_SEED, MAX_SOLVER_STEPS

Solver = Literal["euler", "unipc"]


class HalationError(ValueError):
    """A mistake that the user can mend. The message names the file or key, and the remedy."""


class CaptionTooLong(HalationError):
    """A model raises this from `cost` for a caption that it cannot read whole. Training then skips or cuts it."""


def require_extra(module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise HalationError(f"{module} is not installed; in Halation's checkout, run: pip install -e '.[{extra}]'")


def check_format(found: object, supported: int, source: object) -> None:
    """Refuse something stored by a later release."""
    if not isinstance(found, int):
        raise HalationError(f"{source} is damaged, as its format version is {found!r}; restore it, or write it again")
    if found > supported:
        raise HalationError(f"{source} has format version {found}, and this release reads up to {supported}; upgrade")


def check_range(name: str, value: float | None, least: float, most: float) -> None:
    """None stands for a default, and passes."""
    if value is not None and not least <= value <= most:
        raise HalationError(f"{name} must be from {least:,} to {most:,}, not {value}")


def check_sampler(
    num_steps: int | None,
    cfg_scale: float | None,
    seed: int,
    solver: str | None = None,
    negative_prompt: str | None = None,
) -> None:
    """None stands for a default. The messages serve the command line, Python and callbacks alike."""
    if (num_steps is not None and num_steps < 1) or seed < 0:
        raise HalationError(f"sampling needs a step or more and a seed of 0 or more; got {num_steps} and {seed}")
    if cfg_scale is not None and not math.isfinite(cfg_scale):
        raise HalationError(f"sampling needs a finite scale of guidance (--cfg-scale), not {cfg_scale}")
    check_range("the number of steps (--num-steps)", num_steps, 1, MAX_SOLVER_STEPS)
    check_range("the scale of guidance (--cfg-scale)", cfg_scale, -MAX_CFG_SCALE, MAX_CFG_SCALE)
    check_range("the seed (--seed)", seed, 0, MAX_SEED)
    if solver not in (None, *get_args(Solver)):
        raise HalationError(f"the solver (--solver) must be {' or '.join(get_args(Solver))}, not {solver!r}")
    if not isinstance(negative_prompt, str | None):
        raise HalationError(f"the negative prompt must be one text, not {negative_prompt!r}")
    if negative_prompt and cfg_scale == 1:
        raise HalationError(
            "a negative prompt (--negative-prompt) does nothing at a scale of guidance of 1; "
            "raise the scale (--cfg-scale), or leave the negative prompt out"
        )


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def first_few(items: Sequence[str], shown: int, separator: str = ", ") -> str:
    more = [f"and {len(items) - shown} more"] if len(items) > shown else []
    return separator.join([*items[:shown], *more])
