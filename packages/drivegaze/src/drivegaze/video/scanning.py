"""Indexing a video file from its packets: the order, timing and orientation of its frames, and its keyframes."""

import itertools
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from isal import isal_zlib

from drivegaze.utils.errors import InputError
from drivegaze.utils.files import compute_digest
from drivegaze.video.containers import (
    KEYFRAME,
    decode_leading_packets,
    find_display_order,
    get_timestamp,
    open_video,
    read_packets,
    seek_keyframe,
)

_STREAM_FORMATS = ("mpegts", "mpeg")
"""Files in these formats can be cut or joined at any byte, without any indication in the file."""
_MISSING = np.iinfo(np.int64).min
_PACKET = np.dtype(
    [(name, np.int64) for name in ("timestamp", "dts", "position", "size")]
    + [(name, bool) for name in ("is_keyframe", "is_discarded", "is_corrupt")]
)


@dataclass(frozen=True)
class VideoInfo:
    """A clip's properties. `width` and `height` are in pixels, after the display rotation."""

    width: int
    height: int
    num_frames: int
    fps: Fraction | None = None
    """None for a frame directory. For a variable frame rate, this is the mean rate."""
    uneven_edges_us: np.ndarray | None = None
    """For a variable frame rate, the start time of each frame and then the end time of the last; otherwise None."""
    pixel_aspect: Fraction = Fraction(1)
    """The ratio of a displayed pixel's width to its height."""
    start_us: int = 0
    """The time from the start of playback to the first frame, if the audio starts earlier than the video."""


class Orientation(NamedTuple):
    """The transform from a decoded frame to the displayed one. The flips follow the transposition."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False

    def apply_to(self, image: np.ndarray) -> np.ndarray:
        """Return a view of a (height, width, channels) `image` as players show it."""
        image = image.swapaxes(0, 1) if self.transpose else image
        return image[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]


@dataclass(frozen=True)
class StreamIndex:
    """The information that the decoder needs to locate a frame in a video file."""

    frame_indices: np.ndarray
    """For each packet, the index of its frame, or -1 if it decodes to no frame."""
    has_display_order: bool
    """If False, `frame_indices` is in decoding order, and a frame is found by counting from a keyframe."""
    keyframes: np.ndarray
    """`KEYFRAME` records. The video starts at the first."""
    orientation: Orientation
    digest: str
    """A checksum of the packets and the orientation."""
    is_lossless: bool


def scan_file(path: Path, max_pixels: int = 0) -> tuple[VideoInfo, StreamIndex, list[av.VideoFrame]]:
    """Index the video at `path`. Decode the first frame, and a few more if it may start between keyframes.

    If `max_pixels` is positive, the returned list has the video's leading frames: all of them if they have at most that
    many pixels in total, else the first. It is empty if only the decoder can determine which frame is the first.
    """
    with open_video(path) as (container, stream):
        codec = stream.codec_context
        codec.thread_count = 1
        if not max_pixels:
            codec.options["skip_loop_filter"] = "all"
        decode_count = stream.frames if 0 < stream.frames * codec.width * codec.height <= max_pixels else 1
        packets, frames, checksum = _read_packet_table(container, stream, decode_count)
        fps, time_base = _to_fraction(stream.guessed_rate or stream.average_rate), _to_fraction(stream.time_base)
        stated_aspect = _to_fraction(stream.sample_aspect_ratio or codec.sample_aspect_ratio)
        codec_fps, format_name, has_b_frames = _to_fraction(codec.framerate), container.format.name, codec.has_b_frames
        audio_start_s, is_lossless = _get_audio_start(container), not codec.codec.lossy
    if not frames:
        raise InputError(f"{path} contains no frames.")
    first_frame = frames[0]
    if packets["is_corrupt"][-1] or format_name in _STREAM_FORMATS:
        packets = _drop_truncated_packet(path, packets)
    if format_name in _STREAM_FORMATS and packets["timestamp"][0] == _MISSING:
        packets["is_keyframe"][0] = False  # the file starts in the middle of this packet's frame
    first_packet = int(packets["is_keyframe"].argmax())
    has_frame = ~packets["is_discarded"] & (np.arange(len(packets)) >= first_packet)
    timestamps = _get_timestamps(packets[has_frame], format_name, has_b_frames) if time_base else None
    # Timestamps that only increase although frames are reordered are in decoding order, as all of AVI's are.
    has_display_order = (
        timestamps is not None and format_name != "mpeg" and not (has_b_frames and (np.diff(timestamps) > 0).all())
    )
    is_earliest = timestamps is not None and has_frame[0] and timestamps.argmin() == 0
    if (
        has_display_order
        and is_earliest
        and first_frame.pts == packets["timestamp"][0]
        and _is_single_packet(first_frame)
    ):
        order, decoded_count = [0], 1
        if [frame.pts for frame in frames] != sorted(packets["timestamp"][has_frame].tolist()):
            frames = [first_frame]
    else:
        frames = []
        with open_video(path) as (container, stream):
            from_keyframe = itertools.islice(read_packets(container, stream), first_packet, len(packets))
            order, decoded_count = decode_leading_packets(stream, from_keyframe)
        has_frame[first_packet : first_packet + decoded_count] = np.isin(np.arange(decoded_count), order)
    frame_count = int(has_frame.sum())
    if not frame_count:
        raise InputError(f"{path} contains no frames.")
    frame_indices = np.where(has_frame, has_frame.cumsum() - 1, -1).astype(np.int32)
    if has_display_order:
        timestamps = packets["timestamp"][has_frame]
        frame_indices[has_frame] = timestamps.argsort().argsort()
    elif first_packet + decoded_count == len(packets):
        frame_indices[first_packet:][order], has_display_order = np.arange(len(order)), True

    edges_us: np.ndarray | None = None
    start_us = 0
    if format_name == "mpeg" and _MISSING in packets["timestamp"]:
        fps = codec_fps or fps  # FFmpeg's guess is the rate of the few packets that have a timestamp
    if timestamps is not None and time_base is not None:
        timestamps = np.sort(timestamps)[-frame_count:]  # the frames that the decoder drops are the earliest
        fps, edges_us = _get_timing(timestamps, time_base, fps)
        if audio_start_s is not None:
            start_us = max(0, round((int(timestamps[0]) * time_base - audio_start_s) * 1_000_000))
    orientation = _get_orientation(first_frame)
    width, height, aspect = first_frame.width, first_frame.height, stated_aspect or Fraction(1)
    if orientation.transpose:
        width, height, aspect = height, width, 1 / aspect
    # Each frame of a GIF may draw over the one before, regardless of its keyframe flag.
    keyframes = _list_keyframes(packets, frame_indices, first_packet)[: 1 if format_name == "gif" else None]
    digest = compute_digest(checksum, *orientation)
    return (
        VideoInfo(width, height, frame_count, fps, edges_us, aspect, start_us),
        StreamIndex(frame_indices, has_display_order, keyframes, orientation, digest, is_lossless),
        frames if max_pixels else [],
    )


def _read_packet_table(
    container: av.container.InputContainer, stream: av.VideoStream, decode_count: int
) -> tuple[np.ndarray, list[av.VideoFrame], int]:
    """Return a `_PACKET` record for each packet, the first `decode_count` valid frames, and the packets' CRC-32."""
    records: list[tuple[int, ...]] = []
    frames: list[av.VideoFrame] = []
    checksum = 0
    for packet in read_packets(container, stream):
        if len(frames) < decode_count:
            # A cut stream starts with packets that refer to missing ones. Later errors are reported by the decoder.
            with suppress(av.FFmpegError if frames else av.InvalidDataError):
                frames += stream.decode(packet)
        if decode_count == 1 and not frames and not records and packet.is_keyframe and not packet.is_discard:
            frames = stream.decode(None)  # the decoder would otherwise wait for the next few packets
            stream.codec_context.flush_buffers()
        fields = (_MISSING if value is None else value for value in (get_timestamp(packet), packet.dts, packet.pos))
        records.append((*fields, packet.size, packet.is_keyframe, packet.is_discard, packet.is_corrupt))
        checksum = isal_zlib.crc32(packet, checksum)
    if len(frames) < decode_count:
        with suppress(av.FFmpegError):
            frames += stream.decode(None)
    return np.array(records, _PACKET), frames, checksum


def _is_single_packet(frame: av.VideoFrame) -> bool:
    """Return whether `frame` is known to come from one packet alone. Interlaced fields may have a packet each."""
    return frame.key_frame and not frame.interlaced_frame


def _drop_truncated_packet(path: Path, packets: np.ndarray) -> np.ndarray:
    """Return `packets` without the last one if the file ends inside it and the decoder rejects the partial packet."""
    # The keyframe is far enough from the end that the last packet cannot refer to a packet before that keyframe.
    leading_packets = packets[: max(1, len(packets) - 18)]
    keyframes = _list_keyframes(leading_packets, np.arange(len(leading_packets)), 0)
    with open_video(path) as (container, stream):
        last_index = len(keyframes) - 1
        tail = (
            seek_keyframe(container, stream, keyframes, last_index) if last_index else read_packets(container, stream)
        )
        order = find_display_order(stream, tail or ())
    last_packet = len(packets) - 1 - keyframes[-1]["packet"]
    return packets[:-1] if last_packet - 1 in order and last_packet not in order else packets


def _get_timestamps(packets: np.ndarray, format_name: str, has_b_frames: bool) -> np.ndarray | None:
    """Return a timestamp for each packet, or None if they are incomplete, repeat, or restart as in joined streams."""
    timestamps = packets["dts" if format_name == "avi" and has_b_frames else "timestamp"]
    restarts = format_name in _STREAM_FORMATS and (np.diff(packets["dts"][packets["dts"] != _MISSING]) < 0).any()
    distinct = set(timestamps.tolist())
    is_usable = _MISSING not in distinct and 0 < len(distinct) == len(timestamps)
    return timestamps if is_usable and not restarts else None


def _list_keyframes(packets: np.ndarray, frame_indices: np.ndarray, first_packet: int) -> np.ndarray:
    is_listed = packets["is_keyframe"] & (frame_indices >= 0)
    is_listed[first_packet] = True
    key_packets = np.flatnonzero(is_listed)
    is_anchor = (packets["position"] >= 0) & (packets["timestamp"] != _MISSING)
    is_repeated = (np.diff(packets["position"]) == 0) & (np.diff(packets["timestamp"]) == 0)
    is_anchor[1:] &= ~is_repeated
    is_anchor[:-1] &= ~is_repeated
    anchors = np.maximum.accumulate(np.where(is_anchor, np.arange(len(packets)), 0))[key_packets]
    keyframes = np.zeros(len(key_packets), KEYFRAME)
    keyframes["packet"], keyframes["anchor_packet"] = key_packets, anchors
    keyframes["frame"][1:] = frame_indices[key_packets[1:]]
    for name in ("size", "position", "timestamp"):
        keyframes[f"anchor_{name}"] = packets[name][anchors]
    return keyframes


def _get_audio_start(container: av.container.InputContainer) -> Fraction | None:
    """Return when the audio starts, in seconds. Samples before time 0 only prime the decoder, and are not played."""
    starts_s = [
        stream.start_time * time_base
        for stream in container.streams.audio
        if stream.start_time is not None and (time_base := _to_fraction(stream.time_base))
    ]
    return max(min(starts_s), Fraction(0)) if starts_s else None


def _get_orientation(frame: av.VideoFrame) -> Orientation:
    """Read the display matrix, which maps the pixel (x, y) to (a x + c y, b x + d y), to the nearest quarter turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Orientation()
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return Orientation(True, b < 0, c < 0) if abs(b) > abs(a) else Orientation(False, d < 0, a < 0)


def _to_fraction(ratio: "av.AVRational | None") -> Fraction | None:
    """Convert an FFmpeg ratio, which rounds when multiplied and is zero if unknown, to an exact fraction or None."""
    return Fraction(ratio.numerator, ratio.denominator) if ratio else None


def _get_timing(
    pts: np.ndarray, time_base: Fraction, fps: Fraction | None
) -> tuple[Fraction | None, np.ndarray | None]:
    """Return (`fps`, None) if the timestamps `pts` follow that rate, or else the mean rate and the frame edges."""
    starts_s = (pts - pts[0]) * float(time_base)
    rounding_s = max(0.001, min(float(time_base), 0.005))
    if len(pts) < 2 or (fps and np.abs(starts_s - np.arange(len(pts)) / float(fps)).max() <= rounding_s):
        return fps, None
    edges_s = np.append(starts_s, starts_s[-1] + np.median(np.diff(starts_s)))
    return Fraction(len(pts) / edges_s[-1]).limit_denominator(1001), np.ceil(edges_s * 1e6 - 1e-3).astype(np.int64)
