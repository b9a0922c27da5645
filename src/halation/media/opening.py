"""Open any picture or video. The content chooses the decoder; the extension plays no part."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from halation.errors import HalationError
from halation.media.access import Location, open_source
from halation.media.demuxer import Demuxer, open_demuxer
from halation.media.picture import Picture, open_picture, picture_format
from halation.media.truncation import check_complete
from halation.media.video import Video

HEAD_BYTES = 4096


@contextmanager
def open_media(source: Location) -> Iterator[Picture | Video]:
    """Every refusal within gains the source's name."""
    with _open_header(source) as opened:
        yield Video(opened) if isinstance(opened, Demuxer) else opened


def check_readable(path: Location) -> None:
    """Raise HalationError when the headers show that `read_clip` would. Damage within the frames goes unseen."""
    with _open_header(path):
        pass


@contextmanager
def _open_header(source: Location) -> Iterator[Picture | Demuxer]:
    with open_source(source) as file:
        head = file.read(HEAD_BYTES)
        if not head:
            raise HalationError("the file is empty")
        if head.startswith(b"version https://git-lfs"):
            raise HalationError("it is a Git LFS pointer; run `git lfs pull`")
        check_complete(file, head, file.seek(0, os.SEEK_END))
        name = picture_format(head)
        with open_demuxer(file) if name is None else open_picture(file, head, name) as opened:
            yield opened
