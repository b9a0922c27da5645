import os
import socket
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from media.samples import assert_refused, noise, quadrants, ramp, ramp_indices, write_video

from halation.errors import HalationError
from halation.media import read_clip, resize_and_crop


@pytest.fixture
def listener():
    """A local port of the test's own, to which nothing may connect."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


def test_max_frames_counts_picked_frames(tmp_path):
    path = write_video(tmp_path / "a.mp4", ramp(12))
    assert ramp_indices(read_clip(path, 8, max_frames=3)) == [0, 2, 4]
    assert len(read_clip(path, max_frames=100)) == 12


def test_size_equals_resizing_afterwards(tmp_path):
    path = write_video(tmp_path / "a.mov", noise(3), turn=(90,))
    expected = [resize_and_crop(frame, (24, 16)) for frame in read_clip(path)]
    np.testing.assert_array_equal(read_clip(path, size=(24, 16)), expected)


def test_size_never_holds_the_clip_at_full_size(tmp_path):
    frame = quadrants(320, 240)
    path = write_video(tmp_path / "a.mp4", [frame] * 40)
    tracemalloc.start()
    try:
        clip = read_clip(path, size=(8, 8))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert clip.shape == (40, 8, 8, 3)
    assert peak < 8 * frame.nbytes


@pytest.mark.parametrize(
    ("name", "value"),
    [("fps", 0), ("fps", float("nan")), ("fps", float("inf")), ("max_frames", 0), ("start", -1), ("size", (0, 8))],
)
def test_bad_arguments(tmp_path, name, value):
    with pytest.raises(HalationError, match=f"a.mp4: {name} must"):
        read_clip(write_video(tmp_path / "a.mp4", ramp(1)), **{name: value})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "no picture or video"),
        (b"A caption, which FFmpeg could draw as ANSI art.\n" * 50, "no picture or video"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=["empty", "html", "text", "lfs"],
)
@pytest.mark.parametrize("name", ["a.mp4", "a.jpg", "a.txt"])
def test_other_content(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    assert_refused(tmp_path / name, cause)


def test_paths_that_are_no_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert_refused(tmp_path / "pipe", "not a regular file")
    assert_refused(tmp_path, "not a regular file")
    assert_refused(tmp_path / "absent.mp4", "No such file")
    assert_refused(tmp_path / "a\0.mp4", "null")


@pytest.mark.parametrize("name", ["concat:b.mp4", "take:1.mp4", "100%d é.mp4"])
def test_names_are_taken_literally(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_video("b.mp4", ramp(5))
    write_video(name, ramp(2))
    assert len(read_clip(name)) == 2


def test_a_playlist_of_local_files_is_refused(tmp_path):
    write_video(tmp_path / "b.ts", ramp(2))
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile b.ts\n")
    assert_refused(tmp_path / "a.mp4", "no picture or video")


def test_urls_are_never_opened(tmp_path, listener):
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/b.ts"
    (tmp_path / "a.m3u8").write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n")
    assert_refused(url, "only local files")
    assert_refused(tmp_path / "a.m3u8", "no picture or video")
    with pytest.raises(BlockingIOError):
        listener.accept()


def test_torch_is_not_imported():
    code = "import sys, halation.media; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
