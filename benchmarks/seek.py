"""Time a window from the end of a long video against one from its start, and against decoding up to it."""

import argparse
import statistics
import tempfile
import time
from collections import deque
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from halation.geometry import parse_size
from halation.media import read_at
from halation.media.opening import open_media

RATE = 30
GROUP_S = 2  # from one keyframe to the next


def write_long_video(path, size, groups):
    """One group of pictures of a moving scene, encoded once and repeated, so that every window is the same work."""
    scene = np.random.default_rng(0).integers(0, 256, (size.height // 8 + 1, size.width // 8 + 16, 3), np.uint8)
    scene = scene.repeat(8, 0).repeat(8, 1)[: size.height]
    count = GROUP_S * RATE
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", RATE, {"preset": "veryfast"}, width=size.width, height=size.height)
        packets = []
        for index in range(count):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(scene[:, index : index + size.width]))
            frame.pts = index
            packets += stream.encode(frame)
        packets += stream.encode()
        for group in range(groups):
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.stream, copy.time_base, copy.is_keyframe = stream, Fraction(1, RATE), packet.is_keyframe
                copy.pts, copy.dts, copy.duration = packet.pts + group * count, packet.dts + group * count, 1
                container.mux(copy)


def seconds_taken(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def decode_all(path):
    with open_media(path) as video:
        deque(video.frames(), maxlen=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--size", type=parse_size, default="640x360")
    parser.add_argument("--formats", nargs="+", default=["mp4", "mkv", "ts"])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    groups = max(3, round(args.minutes * 60 / GROUP_S))
    windows = [[start_s + index / 8 for index in range(17)] for start_s in (0, (groups - 2) * GROUP_S)]
    print(f"17 frames at 8 fps, scaled to 320x192, from {groups * GROUP_S} s of {args.size.width}x{args.size.height}\n")
    print("| Format | Start, s | End, s | End / start | Decoding all, s | End / decoding all |\n" + "|---" * 6 + "|")
    for extension in args.formats:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"long.{extension}")
            write_long_video(path, args.size, groups)
            assert np.array_equal(*(read_at(path, times, (320, 192)) for times in windows))
            rounds = [
                [seconds_taken(read_at, path, times, (320, 192)) for times in windows] for _ in range(args.rounds)
            ]
            start, end = map(statistics.median, zip(*rounds, strict=True))
            whole = seconds_taken(decode_all, path)
        print(f"| {extension} | {start:.3f} | {end:.3f} | {end / start:.2f} | {whole:.2f} | {end / whole:.4f} |")


if __name__ == "__main__":
    main()
