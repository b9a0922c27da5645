"""Decode video files with PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import cast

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
DEMUXERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,nut,ivf,dv,yuv4mpegpipe"
# Stops a decoder before it allocates. Twice the limit, because decoders count their padding too.
DECODER_OPTIONS = {"max_pixels": str(2 * MAX_PIXELS)}
# WebM keeps transparency in a side channel that only libvpx reads.
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
# Muxers differ on whether a duration covers the last frame and the codecs' delays.
DURATION_SLACK_S = 0.5


@contextmanager
def open_video(path: Path) -> Iterator[Iterator[TimedFrame]]:
    """Check the header, and give frames that are decoded on demand."""
    try:
        container = av.open(
            f"file:{path}",  # The prefix keeps FFmpeg from taking a name with a colon for a URL.
            container_options={"format_whitelist": DEMUXERS, "protocol_whitelist": "file"},
            options=DECODER_OPTIONS,
            metadata_errors="replace",
        )
    except av.FFmpegError as error:
        raise HalationError("it is no picture or video of a supported format, or its header is damaged") from error
    try:
        with container:
            yield _frames(container, _video_stream(container))
    except av.FFmpegError as error:
        raise HalationError(f"the video is damaged, cut off or cannot be decoded ({error.strerror})") from error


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
    end_s = 0.0
    for frame in _decode(container, stream):
        check_area(frame.width, frame.height)
        if frame.is_corrupt:
            raise HalationError(f"the video is damaged or cut off near {end_s:.2f} s")
        display = display or Display(frame, stream.sample_aspect_ratio)
        start_s = end_s if frame.pts is None else frame.pts * tick_s
        duration_s = frame.duration * tick_s or usual_duration_s
        end_s = start_s + duration_s
        yield TimedFrame(start_s, duration_s, partial(display.render, frame))


def _decode(container: InputContainer, stream: VideoStream) -> Iterator[av.VideoFrame]:
    decoder = _decoder(stream)
    reached_s = 0.0
    # Every stream is read, since the stated duration may be that of a longer sound track.
    for packet in container.demux():
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is not None and packet.time_base:
            reached_s = max(reached_s, float((stamp + (packet.duration or 0)) * packet.time_base))
        if packet.stream is stream and packet.size:
            if packet.is_corrupt:
                raise HalationError(f"the video is damaged or cut off near {reached_s:.2f} s")
            yield from decoder.decode(packet)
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
    # Threaded decoding leaves damage unreported, and a loader's workers already fill the cores.
    decoder.thread_count = 1
    return decoder
