"""Learn a file's size and timing without decoding it."""

from typing import NamedTuple

from halation.media.access import Location
from halation.media.opening import open_media
from halation.media.timing import ROUNDING_S, Times


class Probe(NamedTuple):
    width: int  # as shown
    height: int
    frames: int
    seconds: float  # from the first frame's start to the last one's end; 0.0 for a picture
    has_sound: bool
    times: tuple[float, ...] | None  # each frame's start; None when even steps come within a millisecond of them all

    def start_of(self, index: int) -> float:
        """When stored frame `index` starts. `frames` gives the end."""
        if not 0 <= index <= self.frames:
            raise IndexError(f"there is no frame {index} among {self.frames}")
        if index == self.frames:
            return self.seconds
        return index * self.seconds / self.frames if self.times is None else self.times[index]

    def time_of(self, index: int) -> float:
        """A time at which `read_at` gives stored frame `index`, unless the next starts at the same instant."""
        middle_s = (self.start_of(index) + self.start_of(index + 1)) / 2
        return max(0.0, middle_s - ROUNDING_S) if index else 0.0

    def count_at(self, fps: float) -> int:
        """How many frames `read_clip` gives at this rate."""
        return max(1, Times.steady(fps).before(self.seconds))


def probe(source: Location) -> Probe:
    """Refuses what `read_clip` would, but for damage within the frames."""
    with open_media(source) as media:
        width, height, starts_s, end_s, has_sound = media.survey()
    step_s = end_s / len(starts_s)
    slack_s = min(ROUNDING_S, step_s / 4)
    regular = all(abs(start_s - index * step_s) <= slack_s for index, start_s in enumerate(starts_s))
    return Probe(width, height, len(starts_s), end_s, has_sound, None if regular else tuple(starts_s))
