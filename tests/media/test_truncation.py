import av
import pytest
from media.kinds import KINDS, joined, video
from media.samples import assert_refused, ramp, write_video

from halation.media import probe, read_clip

STATING_A_LENGTH = ["ntsc.mkv", "vp9.webm", "mpeg4.avi", "mjpeg.avi", "mpeg2.mxf", "vp8.ivf", "closed.mp4"]


def zero_from(path, position):
    data = path.read_bytes()
    path.write_bytes(data[:position].ljust(len(data), b"\0"))
    return path


@pytest.mark.parametrize("name", [*STATING_A_LENGTH[:-1], "open.ts"])
@pytest.mark.parametrize("lost", [1, 5])
def test_zeros_in_place_of_the_last_frames_are_a_cut(tmp_path, name, lost):
    path = KINDS[name](tmp_path / name)
    with av.open(path) as container:
        starts = [packet.pos for packet in container.demux() if packet.size]
    header = {".avi": 8, ".mkv": 2, ".webm": 2}.get(path.suffix, 0)  # which FFmpeg leaves out of a position
    assert_refused(zero_from(path, starts[-lost] - header), "cut off", by_header=False)


def test_a_shared_file_with_a_tail_of_zeros(shared, tmp_path):
    data = (shared / "inputs/media/odd_size.mkv").read_bytes()
    (tmp_path / "a.mkv").write_bytes(data)
    assert_refused(zero_from(tmp_path / "a.mkv", len(data) * 7 // 10), "cut off")


@pytest.mark.parametrize("name", [*STATING_A_LENGTH, "live.mkv"])
def test_zeros_behind_a_whole_file_are_padding(tmp_path, name):
    path = KINDS[name](tmp_path / name)
    path.write_bytes(path.read_bytes() + bytes(4096))
    assert probe(path).frames == len(read_clip(path)) == 40


def test_a_void_element_is_padding(tmp_path):
    path = video(muxer={"reserve_index_space": "1000"})(tmp_path / "a.mkv")
    data = bytearray(path.read_bytes() + b"\xec\xe4" + bytes(100))
    at = data.index(b"\x18\x53\x80\x67") + 4  # The segment's length.
    data[at : at + 8] = (int.from_bytes(data[at : at + 8]) + 102).to_bytes(8)
    path.write_bytes(data)
    assert probe(path).frames == 40


def test_black_frames_and_a_junk_chunk_end_an_avi_with_no_index(tmp_path):
    path = write_video(tmp_path / "a.avi", ramp(1) * 5, "rawvideo", "bgr24")
    frames = path.read_bytes().rpartition(b"idx1")[0]
    for data in (frames, frames + b"JUNK\x40\0\0\0" + bytes(64)):
        path.write_bytes(b"RIFF" + (len(data) - 8).to_bytes(4, "little") + data[8:])
        assert probe(path).frames == 5


def test_null_packets_are_padding(tmp_path):
    path = KINDS["open.ts"](tmp_path / "a.ts")
    path.write_bytes(path.read_bytes() + b"G\x1f\xff\x10".ljust(188, b"\0") * 4)
    assert probe(path).frames == 40


def test_finished_matroska_files_cannot_be_joined_by_their_bytes(tmp_path):
    assert_refused(joined()(tmp_path / "a.mkv"), "several Matroska files joined")
