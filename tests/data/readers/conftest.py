from pathlib import Path

import pytest

from halation.data.readers import list_records


@pytest.fixture
def write(tmp_path):
    """Write a dict of names and contents under `tmp_path`. No reader opens media, so bare names make empty files."""

    def write(*items):
        for item in items:
            for name, content in ({item: b""} if isinstance(item, str) else item).items():
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path

    return write


class Seen:
    """A listing, with paths relative to `root` and each note as one text."""

    def __init__(self, listing, root):
        def short(path):
            return str(path).replace(f"{root}/", "")

        self.listing = listing
        self.names = [short(record.source) for record in listing.records]
        self.captions = [record.captions for record in listing.records]
        self.labels = [record.label for record in listing.records]
        self.skipped = [short(" ".join(note)) for note in listing.skipped]
        self.notices = [short(" ".join(note)) for note in listing.notices]

    def skips(self, *beginnings):
        """Assert that these notes, and no others, were made."""
        assert len(self.skipped) == len(beginnings), self.skipped
        for beginning in beginnings:
            assert any(note.startswith(beginning) for note in self.skipped), (beginning, self.skipped)


@pytest.fixture
def read(tmp_path):
    return lambda name=Path(), robot=None, **more: Seen(list_records(tmp_path / name, robot, **more), tmp_path)
