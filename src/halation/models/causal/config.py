"""The `model.causal` section, which says who sees whom. Frames are latent frames here."""

from collections.abc import Sequence
from typing import Any, Self

from pydantic import Field, model_validator

from halation.errors import HalationError
from halation.geometry import TEMPORAL_FACTOR
from halation.limits import MAX_CFG_SCALE
from halation.sections import Section

DISTILLED_STEPS = 4

_MOST_FRAMES = 4096


class CausalConfig(Section):
    frames_per_block: int = Field(ge=1, le=_MOST_FRAMES)
    window_frames: int | None = Field(default=None, ge=1, le=_MOST_FRAMES)  # It counts the sink and the block itself.
    sink_frames: int = Field(default=0, ge=0, le=_MOST_FRAMES)  # the first frames, which never leave the window
    shot_sink: bool = False  # whether the first frames after a cut stay too, until the next cut
    shot_offset: int = Field(default=0, ge=0, le=_MOST_FRAMES)  # is added to the time positions at each cut
    relative_rope: bool = False  # whether the sinks' positions move along with the window
    cfg_scale: float | None = Field(default=None, ge=0, le=MAX_CFG_SCALE)  # the default guidance of its samples
    distilled_steps: int | None = Field(default=None, ge=1, le=64)  # A distilled model takes so many, unguided.
    renoise: bool = False  # whether it goes from step to step with fresh noise, and not with UniPC

    @model_validator(mode="after")
    def _check_fit(self) -> Self:
        block, window, sink = self.frames_per_block, self.window_frames, self.sink_frames
        if window and window < (least := sink + self._pinned + block):
            shot = f", a shot's sink of {self._pinned}" * self.shot_sink
            raise ValueError(
                f"window_frames is {window}, and must hold the sink of {sink} frames{shot} and a block of {block}; "
                f"set it to {least} or more"
            )
        for key in ("shot_sink", "relative_rope"):
            if getattr(self, key) and not (window and sink):
                raise ValueError(f"{key} does nothing without window_frames and sink_frames; set both, or remove it")
        return self

    @property
    def _pinned(self) -> int:
        return min(self.sink_frames, self.frames_per_block) * self.shot_sink

    def seen(self, start: int, cuts: Sequence[int] = ()) -> list[int]:
        """Return the earlier frames that the block at frame `start` sees. Later shots begin at the `cuts`."""
        if not self.window_frames or start <= (room := self.window_frames - self.frames_per_block):
            return list(range(start))
        shot = max((cut for cut in cuts if cut <= start), default=0)
        pinned = range(shot, min(shot + self._pinned, start))
        by_priority = [*range(self.sink_frames), *pinned, *range(start - 1, start - 1 - room, -1)]
        return sorted(list(dict.fromkeys(by_priority))[:room])

    def frame_pairs(self, start: int, stop: int) -> int:
        """Count the pairs of a query's frame and a key's, over the blocks from frame `start` up to frame `stop`."""
        block = self.frames_per_block
        return sum(block * min(end, self.window_frames or end) for end in range(start + block, stop + 1, block))

    def check_filled(self, name: str, frames: int) -> None:
        """`frames` are the latent frames of a clip that is trained on."""
        if not frames % (block := self.frames_per_block):
            return
        nearest = [count * block * TEMPORAL_FACTOR - 3 for count in (frames // block, frames // block + 1) if count]
        raise HalationError(
            f"{name} has {frames * TEMPORAL_FACTOR - 3} frames, whose {frames} latent frames do not fill blocks of "
            f"{block} (model.causal.frames_per_block); every clip needs a length such as "
            f"{' or '.join(map(str, nearest))}, so set data.frames to one and leave out the clips that are shorter"
        )

    def stated(self) -> dict[str, Any]:
        """Return the block, the window and the sink, and each other key that is set and that training depends on."""
        always = self.model_dump(include={"frames_per_block", "window_frames", "sink_frames"})
        return always | self.model_dump(exclude_defaults=True, exclude={"cfg_scale"})
