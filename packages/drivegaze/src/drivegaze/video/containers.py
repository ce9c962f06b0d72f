"""Opening a video file, and reading its packets from any keyframe."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np

from drivegaze.utils.errors import InputError

# The last PyAV for Python 3.10, where recording runs, must be told to ignore tags that are not UTF-8.
_METADATA_OPTIONS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__ < "19" else {}
_BYTE_SEEK_FORMATS = ("mpegts", "mpeg", "flv")
"""The container formats without a seek index, in which seeking by timestamp would search the file."""

KEYFRAME = np.dtype(
    [
        ("packet", np.int32),
        ("frame", np.int32),
        ("anchor_packet", np.int32),
        ("anchor_size", np.int32),
        ("anchor_position", np.int64),
        ("anchor_timestamp", np.int64),
    ]
)
"""A keyframe's packet index and frame index, and the packet that identifies that location after a seek.

The anchor is the last packet up to the keyframe that has its own byte position and timestamp. That is the keyframe,
except in an MPEG program stream, which states both only for the first frame of each chunk.
"""


@contextmanager
def translate_ffmpeg_errors(path: Path) -> Iterator[None]:
    """Convert any FFmpeg error in the block to an `InputError` that names `path`."""
    try:
        yield
    except av.FFmpegError as error:
        raise InputError(f"{path} is not a readable video: {error.strerror}.") from None


def open_container(path: Path) -> tuple[av.container.InputContainer, av.VideoStream]:
    """Open the file `path`, and return its container, which the caller must close, and its first video stream."""
    # An absolute path is never parsed as a URL, and the whitelist keeps playlist files from accessing the network.
    open_path = partial(av.open, str(path.absolute()), "r", **_METADATA_OPTIONS)
    options = {"protocol_whitelist": "file"}
    try:
        # FFmpeg probes a file by decoding its first frames, unless it has no decoder. An MP4 header is sufficient.
        container = open_path(format="mp4", options=options | {"codec_whitelist": "none"})
    except av.FFmpegError:
        container = open_path(options=options)
    if not (streams := container.streams.video) or streams[0].codec_context is None:
        problem = "is in a codec that cannot be decoded. Convert it to H.264" if streams else "has no video stream"
        container.close()
        raise InputError(f"{path} {problem}.")
    return container, streams[0]


@contextmanager
def open_video(path: Path) -> Iterator[tuple[av.container.InputContainer, av.VideoStream]]:
    """Yield the result of `open_container`, close it on exit, and convert FFmpeg's errors to `InputError`."""
    with translate_ffmpeg_errors(path):
        container, stream = open_container(path)
        with container:
            yield container, stream


def read_packets(container: av.container.InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    """Yield the stream's non-empty packets from the current position. Packet indices exclude empty packets."""
    return (packet for packet in container.demux(stream) if packet.size)


def get_timestamp(packet: av.Packet) -> int | None:
    """Return the presentation timestamp, or the decoding timestamp if there is none."""
    return packet.dts if packet.pts is None else packet.pts


def seek_keyframe(
    container: av.container.InputContainer, stream: av.VideoStream, keyframes: np.ndarray, keyframe_index: int
) -> Iterator[av.Packet] | None:
    """Return the packets from `keyframes[keyframe_index]` on, or None if the demuxer cannot seek there.

    Demuxers may stop before or after the requested location. Packets are therefore skipped, without decoding, up to the
    keyframe's anchor, and a seek past the anchor is repeated from an earlier keyframe.
    """
    keyframe = keyframes[keyframe_index]
    anchor = keyframe[["anchor_position", "anchor_size", "anchor_timestamp"]].item()
    by_bytes = container.format.name in _BYTE_SEEK_FORMATS
    # The chunks of a program stream start inside frames, so its first packets after a seek are unreliable.
    distances = (1, 4, 16) if container.format.name == "mpeg" else (0, 1, 4, 16)
    for start_index in dict.fromkeys(max(keyframe_index - distance, 0) for distance in distances):
        offset = int(keyframes[start_index]["anchor_position" if by_bytes else "anchor_timestamp"])
        with suppress(av.FFmpegError):
            container.seek(offset, stream=stream, unsupported_byte_offset=by_bytes)
            packets = read_packets(container, stream)
            for packet in packets:
                if (packet.pos, packet.size, get_timestamp(packet)) == anchor:
                    skip_count = keyframe["packet"] - keyframe["anchor_packet"]
                    return itertools.islice(itertools.chain([packet], packets), skip_count, None)
                if (packet.pos or 0) > anchor[0]:
                    break
    return None


def find_display_order(stream: av.VideoStream, packets: Iterable[av.Packet]) -> list[int]:
    """Decode only `packets`, and return the indices of those that produced a frame, in display order."""
    order: list[int] = []
    for packet_index, packet in enumerate(itertools.chain(packets, [None])):
        if packet is not None:
            packet.pts = packet_index
        with suppress(av.InvalidDataError):
            order += [frame.pts for frame in stream.decode(packet) if frame.pts is not None]
    stream.codec_context.flush_buffers()
    return order


def decode_leading_packets(stream: av.VideoStream, packets: Iterator[av.Packet]) -> tuple[list[int], int]:
    """Decode from a keyframe until the decoder is past the frames that refer to earlier packets, which it may drop.

    Returns the result of `find_display_order` and the number of packets that were read. A stream with a packet for
    each interlaced field is decoded to its end.
    """
    buffered: list[av.Packet] = []
    packet_count = 2
    while True:
        buffered += itertools.islice(packets, packet_count - len(buffered))
        order = find_display_order(stream, buffered)
        after_keyframe = order[order.index(0) + 1 :] if 0 in order else order
        if len(buffered) < packet_count or packet_count - 1 in after_keyframe:
            return order, len(buffered)
        packet_count *= 4
