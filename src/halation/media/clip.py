"""Read any picture or video as a clip. The file's content chooses the decoder; its extension plays no part."""

import math
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np

from halation.errors import HalationError
from halation.media.picture import open_picture, picture_format
from halation.media.resize import resize_and_crop
from halation.media.timing import TimedFrame, pick_frames
from halation.media.truncation import check_complete
from halation.media.video import open_video

HEAD_BYTES = 4096


def read_clip(
    path: str | os.PathLike[str],
    fps: float | None = None,
    *,
    max_frames: int | None = None,
    size: tuple[int, int] | None = None,
) -> np.ndarray:
    """Read a local file as uint8 [T, H, W, 3], as a player shows it. A picture has T = 1.

    `fps` takes the frame on screen at each multiple of 1 / fps, dropping or repeating frames as needed.
    `max_frames` stops decoding early. `size` = (width, height) applies `resize_and_crop` to each frame as it arrives.
    """
    if fps is not None and not 0 < fps < math.inf:
        raise HalationError(f"cannot read {path}: fps must be positive and finite, got {fps}")
    if max_frames is not None and max_frames < 1:
        raise HalationError(f"cannot read {path}: max_frames must be 1 or more, got {max_frames}")
    clip: list[np.ndarray] = []
    with _open(path) as frames:
        previous = None
        for frame in islice(pick_frames(frames, fps), max_frames):
            if frame is not previous:
                pixels = frame.render() if size is None else resize_and_crop(frame.render(), size)
            if clip and pixels.shape != clip[0].shape:
                raise HalationError("its frames differ in size")
            clip.append(pixels)
            previous = frame
        if not clip:
            raise HalationError("it has no frames")
    return clip[0][None] if len(clip) == 1 else np.stack(clip)


def check_readable(path: str | os.PathLike[str]) -> None:
    """Raise HalationError when the headers show that `read_clip` would. Damage within the frames goes unseen."""
    with _open(path):
        pass


@contextmanager
def _open(path: str | os.PathLike[str]) -> Iterator[Iterator[TimedFrame]]:
    """Give the file's frames, and add its name to every refusal."""
    local = Path(path)
    try:
        if "://" in os.fspath(path) and not local.exists():
            raise HalationError("only local files are read; download it first")
        if "\0" in os.fspath(path):
            raise HalationError("its name contains a null character")
        status = local.stat()
        if not stat.S_ISREG(status.st_mode):  # Opening a named pipe would block.
            raise HalationError("it is not a regular file")
        with local.open("rb") as file:
            head = file.read(HEAD_BYTES)
            if not head:
                raise HalationError("the file is empty")
            if head.startswith(b"version https://git-lfs"):
                raise HalationError("it is a Git LFS pointer; run `git lfs pull`")
            check_complete(file, head, status.st_size)
            name = picture_format(head)
            with open_video(file) if name is None else open_picture(file, head, name) as frames:
                yield frames
    except HalationError as error:
        raise HalationError(f"cannot read {path}: {error}") from error.__cause__
    except OSError as error:
        raise HalationError(f"cannot read {path}: {error.strerror or error}") from error
