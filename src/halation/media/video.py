"""Decode video files with PyAV."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import BinaryIO, cast

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from halation.errors import HalationError
from halation.media.display import Display
from halation.media.pixels import MAX_PIXELS, check_area, check_transfer
from halation.media.timing import TimedFrame
from halation.media.truncation import CUT_OFF

# Self-contained formats only: playlists, manifests and name patterns would make FFmpeg open other files or hosts.
DEMUXERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,mxf,nut,ivf,dv,yuv4mpegpipe"
# Stops a decoder before it allocates. Twice the limit, because decoders count their padding too.
DECODER_OPTIONS = {"max_pixels": str(2 * MAX_PIXELS)}
# WebM keeps transparency in a side channel that only libvpx reads.
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
# Muxers differ on whether a duration covers the last frame and the codecs' delays.
DURATION_SLACK_S = 0.5


@contextmanager
def open_video(file: BinaryIO) -> Iterator[Iterator[TimedFrame]]:
    """Check the header, and give frames that are decoded on demand."""
    # FFmpeg never sees the name, from which it would read a protocol, a pattern or a hint at the format.
    with open(file.fileno(), "rb", buffering=0, closefd=False) as nameless:
        nameless.seek(0)
        with _open_container(nameless) as container:
            try:
                yield _frames(container, _video_stream(container))
            except av.FFmpegError as error:
                raise HalationError(f"the video is damaged, cut off or cannot be decoded ({error.strerror})") from error


def _open_container(file: BinaryIO) -> InputContainer:
    try:
        return av.open(
            file,
            "r",
            container_options={"format_whitelist": DEMUXERS, "protocol_whitelist": "none"},
            options=DECODER_OPTIONS,
            metadata_errors="replace",
        )
    except (av.FFmpegError, OSError) as error:
        raise HalationError("it is no picture or video of a supported format, or its header is damaged") from error


def _video_stream(container: InputContainer) -> VideoStream:
    streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not streams:
        raise HalationError("it has no video stream")
    stream = next((stream for stream in streams if stream.disposition & Disposition.default), streams[0])
    if stream.codec_context is None:
        raise HalationError("FFmpeg has no decoder for its video codec; re-encode it as H.264")
    check_area(stream.width, stream.height)
    check_transfer(stream.color_trc)
    return stream


def _frames(container: InputContainer, stream: VideoStream) -> Iterator[TimedFrame]:
    tick_s = float(stream.time_base or 0)
    usual_duration_s = float(1 / stream.guessed_rate) if stream.guessed_rate else 0.0
    display = None
    offset_s, start_s, end_s = 0.0, -math.inf, 0.0
    for frame in _decode(container, stream):
        check_area(frame.width, frame.height)
        if frame.is_corrupt:
            raise HalationError(f"the video is damaged or cut off near {end_s:.2f} s")
        display = display or Display(frame, stream.sample_aspect_ratio)
        # AVI stores no presentation times, and FFmpeg's guesses come out of order around B-frames.
        stamp = frame.dts if container.format.name == "avi" else frame.pts
        if stamp is not None and stamp * tick_s + offset_s < start_s:  # Joined recordings restart the clock.
            offset_s = end_s - stamp * tick_s
        start_s = end_s if stamp is None else stamp * tick_s + offset_s
        duration_s = frame.duration * tick_s or usual_duration_s
        end_s = start_s + duration_s
        yield TimedFrame(start_s, duration_s, partial(display.render, frame))


def _decode(container: InputContainer, stream: VideoStream) -> Iterator[av.VideoFrame]:
    decoder = _decoder(stream)
    reached_s, ends_in_a_fragment = 0.0, False
    # Every stream is read, since the stated duration may be that of a longer sound track.
    for packet in container.demux():
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is not None and packet.time_base:
            reached_s = max(reached_s, float((stamp + (packet.duration or 0)) * packet.time_base))
        if packet.stream is stream and packet.size:
            # Only the last packet's flag counts: intact packets carry it too where recordings were joined.
            ends_in_a_fragment = packet.is_corrupt
            yield from decoder.decode(packet)
    if ends_in_a_fragment:
        raise HalationError(CUT_OFF)
    yield from decoder.decode(None)
    if stream.duration and stream.time_base:
        stated_s = float(stream.duration * stream.time_base)
    else:
        stated_s = (container.duration or 0) / av.time_base
    if reached_s < stated_s - DURATION_SLACK_S:
        raise HalationError(f"only {reached_s:.2f} of {stated_s:.2f} s are there: {CUT_OFF}")


def _decoder(stream: VideoStream) -> av.VideoCodecContext:
    decoder = stream.codec_context
    tags = {key.lower(): value for key, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and decoder.name in ALPHA_DECODERS:
        decoder = cast(av.VideoCodecContext, av.CodecContext.create(ALPHA_DECODERS[decoder.name], "r"))
    decoder.options = dict(DECODER_OPTIONS)
    # A loader's workers already fill the cores.
    decoder.thread_count = 1
    return decoder
