"""Sizes, frame counts and the dimensions of a Wan VAE."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from halation.errors import HalationError
from halation.limits import MAX_SIDE

TEMPORAL_FACTOR = 4
STAGES = 4
ENCODER_TIME_STAGES = (1, 2)
DECODER_TIME_STAGES = (0, 1)
TIERS = {
    "256": ["256x256", "320x256", "256x320", "320x192", "192x320"],
    "480": ["640x640", "736x544", "544x736", "832x480", "480x832", "512x768"],
    "720": ["960x960", "1104x832", "832x1104", "1280x720", "720x1280"],
}


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


def parse_size(text: str) -> Size:
    match = re.fullmatch(r"\s*([1-9][0-9]{0,99})\s*[xX]\s*([1-9][0-9]{0,99})\s*", text)
    if not match:
        raise HalationError(f"{text!r} is not a size; write WIDTHxHEIGHT, such as 256x256")
    if max(size := Size(int(match[1]), int(match[2]))) > MAX_SIDE:
        raise HalationError(f"each side of a size or --size must be from 1 to {MAX_SIDE:,}, not as in {size}")
    return size


def parse_resolutions(resolutions: Iterable[str | int], multiple: int = 1) -> list[Size]:
    """Sizes, each once, from sizes and from tiers, which stand for their buckets rounded down to `multiple`."""
    texts = [str(text).strip() for text in ([resolutions] if isinstance(resolutions, str | int) else resolutions)]
    if unknown := [text for text in texts if text.isdigit() and text not in TIERS]:
        raise HalationError(f"{unknown[0]} is not a tier; use one of {', '.join(TIERS)}, or WIDTHxHEIGHT")
    if not texts:
        raise HalationError(f"name at least one resolution: a tier ({', '.join(TIERS)}) or WIDTHxHEIGHT")
    sizes = ((parse_size(size), multiple if text in TIERS else 1) for text in texts for size in TIERS.get(text, [text]))
    return list(dict.fromkeys(round_down(*each) for each in sizes))


def round_down(size: Size, multiple: int) -> Size:
    return Size(*(max(side // multiple, 1) * multiple for side in size))


def check_size(size: Size, multiple: int, name: str, reason: str) -> None:
    """Refuse a size that `multiple` does not divide, and name the nearest ones that it does."""
    below = round_down(size, multiple)
    above = Size(*(max(-(-side // multiple), 1) * multiple for side in size))
    if size != above:
        nearest = " or ".join(dict.fromkeys(map(str, (below, above))))
        raise HalationError(
            f"{name} is {size}, but each side must be a multiple of {multiple} ({reason}); use {nearest}"
        )


def trim_frames(frames: int) -> int:
    """The largest count of the form 4n+1 within `frames`."""
    return frames - (frames - 1) % TEMPORAL_FACTOR


def check_frames(frames: int) -> int:
    if isinstance(frames, float):
        raise HalationError(f"a number of frames must be an int, not {frames!r}")
    if frames < 1 or frames != trim_frames(frames):
        below = trim_frames(max(frames, 1))
        raise HalationError(f"a clip must have 4n+1 frames, not {frames}; use {below} or {below + TEMPORAL_FACTOR}")
    return frames


@dataclass(frozen=True)
class VAEShape:
    """Everything that fixes the layers of a Wan VAE."""

    version: Literal["2.1", "2.2"]
    width: int
    decoder_width: int
    latent_channels: int
    multipliers: tuple[int, ...] = (1, 2, 4, 4)
    blocks: int = 2  # residual blocks in an encoder stage; a decoder stage has one more

    @property
    def patch(self) -> int:
        return 2 if self.version == "2.2" else 1

    @property
    def pixel_channels(self) -> int:
        return 3 * self.patch**2

    @property
    def spatial_factor(self) -> int:
        return self.patch * 2 ** (STAGES - 1)

    @property
    def encoder_widths(self) -> list[int]:
        """Channels into the first stage, then out of each stage."""
        return [self.width * factor for factor in (1, *self.multipliers)]

    @property
    def decoder_widths(self) -> list[int]:
        """Channels into the first stage, then out of each stage's residual blocks."""
        return [self.decoder_width * factor for factor in (self.multipliers[-1], *reversed(self.multipliers))]


WAN21 = VAEShape("2.1", width=96, decoder_width=96, latent_channels=16)
WAN22 = VAEShape("2.2", width=160, decoder_width=256, latent_channels=48)
