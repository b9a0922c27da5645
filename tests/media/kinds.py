"""One small video of each kind that makes counting or seeking hard. No two frames of one look alike."""

from fractions import Fraction

import av
import numpy as np
from media.samples import noise, write_video
from PIL import Image

FRAMES = 40
GROUPS = "keyint=8:min-keyint=8:scenecut=0:bframes=3:b-adapt=0"
CLOSED = {"x264-params": GROUPS}
OPEN = {"x264-params": f"{GROUPS}:open-gop=1"}
HEVC = {"x265-params": f"{GROUPS}:log-level=none:pools=none"}
MPEG = {"g": "9", "bf": "2", "sc_threshold": "1000000000"}
NTSC = Fraction(30000, 1001)
UNEVEN_MS = np.cumsum(np.random.default_rng(0).choice([5, 33, 40, 250], FRAMES)).tolist()


def pan(count=FRAMES, first=0):
    scene = np.asarray(Image.fromarray(noise(1, 8, 100)[0]).resize((400, 32), Image.Resampling.BICUBIC))
    return [scene[:, x : x + 64] for x in range(first, first + count)]


def video(codec="libx264", options=CLOSED, pix_fmt="yuv420p", **more):
    return lambda path: write_video(path, pan(), codec, pix_fmt, options=options, **{"rate": 25, **more})


def copied(make, change):
    """The packets of another file, as `change` leaves their list, with no new encoding."""

    def copy(path):
        original = make(path.with_name(f"original-{path.name}.mp4"))
        with av.open(original) as source, av.open(path, "w") as target:
            stream = target.add_stream_from_template(source.streams.video[0])
            for packet in change([packet for packet in source.demux() if packet.size]):
                packet.stream = stream
                target.mux(packet)
        return path

    return copy


def trimmed(packets):
    """Times below 0 become an edit list."""
    shift = 3 * packets[0].duration
    for packet in packets:
        packet.pts, packet.dts = packet.pts - shift, packet.dts - shift
    return packets


def from_second_keyframe(packets):
    return packets[[index for index, packet in enumerate(packets) if packet.is_keyframe][1] :]


def without_display_times(packets):
    for index, packet in enumerate(packets):
        packet.pts = packet.dts = index * packet.duration
    return packets


def joined(codec="libx264", options=CLOSED, **more):
    def join(path):
        parts = [
            write_video(path, pan(count, first), codec, options=options, rate=25, **more).read_bytes()
            for first, count in [(0, 11), (11, 20), (31, 9)]
        ]
        path.write_bytes(b"".join(parts))
        return path

    return join


def animation(path):
    first, *rest = map(Image.fromarray, pan(6))
    first.save(path, save_all=True, append_images=rest, duration=[100, 300, 50, 150, 20, 70])
    return path


def picture(path):
    Image.fromarray(pan(1)[0]).save(path)
    return path


STEADY = {
    "closed.mp4": video(),
    "open.mp4": video(options=OPEN),
    "refresh.mp4": video(options={"x264-params": "keyint=8:intra-refresh=1"}),
    "fragments.mp4": video(muxer={"movflags": "frag_keyframe+empty_moov"}),
    "turned.mov": video(turn=(90,), sample_aspect_ratio=Fraction(3, 2)),
    "interlaced.mp4": video(options={"x264-params": f"{GROUPS}:interlaced=1"}),
    "hevc.mp4": video("libx265", HEVC),
    "edited.mp4": copied(video(), trimmed),
    "headless.mkv": copied(video(options=OPEN), from_second_keyframe),
    "headless.ts": copied(video("mpeg2video", MPEG), from_second_keyframe),
    "untimed.mp4": copied(video(), without_display_times),
    "ntsc.mkv": video(rate=NTSC),
    "open.mkv": video(options=OPEN, rate=24),
    "sound.mkv": video(rate=16, sound_s=4),
    "live.mkv": video(muxer={"live": "1"}),
    "vp9.webm": video("libvpx-vp9", {"g": "8", "cpu-used": "8"}),
    "vp8.ivf": video("libvpx", {"g": "8"}),
    "h264.avi": video(options=OPEN),
    "mpeg4.avi": video("mpeg4", MPEG),
    "mjpeg.avi": video("mjpeg", {}, "yuvj420p"),
    "open.ts": video(options=OPEN, rate=NTSC),
    "joined.ts": joined(),
    "joined-mpeg2.ts": joined("mpeg2video", MPEG),
    "joined-live.mkv": joined(muxer={"live": "1"}),
    "mpeg2.mpg": video("mpeg2video", MPEG),
    "mpeg2.mxf": video("mpeg2video", MPEG),
    "h264.flv": video(),
    "h264.nut": video(),
    "wmv2.wmv": video("wmv2", {"g": "8"}),
    "raw.y4m": video("rawvideo", {}),
    "late.mp4": video(times_ms=list(range(5000, 5000 + 40 * FRAMES, 40))),
    "still.png": picture,
}
UNEVEN = {
    "uneven.mp4": video(times_ms=UNEVEN_MS),
    "uneven.mkv": video(options=OPEN, times_ms=UNEVEN_MS),
    "uneven.ts": video(times_ms=UNEVEN_MS),
    "uneven.avi": video("mpeg4", MPEG, times_ms=UNEVEN_MS),
    "moving.gif": animation,
    "moving.webp": animation,
}
KINDS = STEADY | UNEVEN
