"""Where a picture's or a video's bytes lie."""

from typing import NamedTuple


class Source(NamedTuple):
    """A whole file, or a member of an uncompressed archive, which is read in place."""

    path: str
    member: str = ""
    offset: int = 0  # of the member's bytes in the archive
    length: int = 0

    def __str__(self) -> str:
        return f"{self.path}/{self.member}" if self.member else self.path
