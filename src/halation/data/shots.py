"""A caption may change on the way: `[2.5s]` begins a new prompt at that time, and `[cut 2.5s]` a new shot."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from halation.errors import HalationError
from halation.geometry import TEMPORAL_FACTOR

TRANSITION = "The scene transitions. "  # opens the prompt of the first block after a cut, as in LongLive

_MARK = re.compile(r"\[\s*(cut\b[\s:]*(?:at\s+)?)?(\d{0,9}[.,]?\d{1,9})\s*s(?:ec(?:onds?)?)?\s*\]", re.IGNORECASE)


class Shot(NamedTuple):
    start: float  # seconds
    prompt: str
    is_cut: bool = False


class Cue(NamedTuple):
    """What one block is told."""

    prompt: str
    is_cut: bool = False

    @property
    def text(self) -> str:
        return TRANSITION * self.is_cut + self.prompt


def parse_shots(name: str, caption: str) -> Sequence[Shot]:
    """The first one starts at 0. If a mark says so too, the text before that mark opens every prompt."""
    shots = _shots(caption)
    for earlier, later in pairwise(shots):
        if later.start <= earlier.start:
            raise HalationError(
                f"the text of {name} has a mark at {later.start:g} s after one at {earlier.start:g} s; each mark gives "
                "the time since the clip began, so they must rise"
            )
    return shots


@lru_cache(maxsize=1024)
def _shots(caption: str) -> Sequence[Shot]:
    opening, *rest = _MARK.split(caption)
    marks = zip(rest[::3], rest[1::3], rest[2::3], strict=True)
    later = [Shot(float(time.replace(",", ".")), text.strip(), bool(cut)) for cut, time, text in marks]
    if not later:
        return [Shot(0, caption)]
    if later[0].start:
        return [Shot(0, opening.strip()), *later]
    return [Shot(start, opening.lstrip() + text, is_cut and start > 0) for start, text, is_cut in later]


def with_prefix(prefix: str, caption: str) -> str:
    """Return the caption with a prefix that opens each of its prompts."""
    is_implied = len(shots := _shots(caption)) > 1 and len(shots) > len(_MARK.findall(caption))
    return prefix + "[0s]" * is_implied + caption


def last_mark(caption: str) -> float:
    return max(shot.start for shot in _shots(caption))


def from_time(caption: str, start: float) -> str:
    """Return the caption of what follows `start` seconds."""
    shots = _shots(caption)
    later = [f"[{'cut ' * x.is_cut}{max(x.start - start, 1e-6):f}s]{x.prompt}" for x in shots if x.start > start]
    return "".join([shots[len(shots) - len(later) - 1].prompt, *later]) if start else caption


def texts_of(shots: Sequence[Shot]) -> list[str]:
    """Return every text that a block may be told. A shot may be too short for a block, and so pass on its cut."""
    first_cut = next((place for place, shot in enumerate(shots) if shot.is_cut), len(shots))
    return [shot.prompt for shot in shots] + [TRANSITION + shot.prompt for shot in shots[first_cut:]]


def cue_of(shots: Sequence[Shot], block: int, frames_per_block: int, fps: float, start: float = 0.0) -> Cue:
    """A block takes the shot that its middle lies in. The clip begins `start` seconds into the caption."""

    def shot_at(block: int) -> int:
        span = TEMPORAL_FACTOR * frames_per_block
        first, last = max(block * span - 3, 0), (block + 1) * span - TEMPORAL_FACTOR
        return bisect_right(shots, start + ((first + last + 1) / 2 / fps if fps else 0), key=lambda x: x.start) - 1

    now = shot_at(block)
    return Cue(shots[now].prompt, block > 0 and any(shot.is_cut for shot in shots[shot_at(block - 1) + 1 : now + 1]))
