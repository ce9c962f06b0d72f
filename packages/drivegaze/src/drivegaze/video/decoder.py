"""Decoding selected frames of a video file, with a cache of open decoders for sequential reads."""

import itertools
import multiprocessing
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import av

from drivegaze.utils.errors import InputError
from drivegaze.video.containers import (
    decode_leading_packets,
    open_container,
    read_packets,
    seek_keyframe,
    translate_ffmpeg_errors,
)
from drivegaze.video.index import VideoIndex

_MIN_PIXELS_FOR_THREADS = 320 * 240


def get_thread_count(index: VideoIndex) -> int:
    """Return FFmpeg's thread count: 0 (all cores), or 1 for small frames and in workers, which occupy all cores."""
    is_large = index.info.width * index.info.height >= _MIN_PIXELS_FOR_THREADS
    return 0 if is_large and multiprocessing.parent_process() is None else 1


def decode_frames(
    path: Path, index: VideoIndex, frame_indices: list[int], keep_open: bool = False
) -> Iterator[av.VideoFrame]:
    """Yield the frames at ascending `frame_indices`. With `keep_open`, reuse a cached decoder and cache it again."""
    if not frame_indices:
        return
    with translate_ffmpeg_errors(path):
        decoder = (keep_open and _take_idle_decoder(index, frame_indices[0])) or _Decoder(path, index)
        try:
            yield from decoder.iter_frames(frame_indices)
        except BaseException:
            decoder.close()
            raise
    if keep_open:
        _idle_decoders.append(decoder)
    else:
        decoder.close()
    _close_idle_decoders(_MAX_IDLE_DECODERS)


class _Decoder:
    """An open video file. `position` is the index of the last frame that was returned."""

    def __init__(self, path: Path, index: VideoIndex) -> None:
        assert index.stream is not None
        self.path, self.index, self.position = path, index, -1
        self._stream_index = index.stream
        self._requested_frames: set[int] = set()
        self._last_requested = 0
        self._drain_after: int | None = None
        self._open()

    def iter_frames(self, frame_indices: list[int]) -> Iterator[av.VideoFrame]:
        """Yield the frames at ascending `frame_indices` after `position`, seeking where that skips to a keyframe."""
        self._requested_frames, self._last_requested = set(frame_indices), frame_indices[-1]
        keyframe_frames = self._stream_index.keyframes["frame"]
        stops = keyframe_frames.searchsorted(frame_indices, "right").tolist()
        # To reorder frames, a decoder returns a keyframe only after decoding the next few packets, or when drained.
        should_drain = (
            all(keyframe_frames[stop - 1] == frame for frame, stop in zip(frame_indices, stops, strict=True))
            and self._stream_index.has_display_order
            and self._stream_index.frame_indices.min() >= 0  # otherwise a frame may have a packet for each field
            and self._codec.has_b_frames
        )
        for frame_index, stop in zip(frame_indices, stops, strict=True):
            self._drain_after = frame_index if should_drain else None
            frame = self._decode_until(frame_index) if keyframe_frames[stop - 1] <= self.position + 1 else None
            # A frame may precede its keyframe in display order, and with intra refresh it is complete only two or three
            # keyframes after the seek. Keyframe 0 needs no seek, and is the fallback.
            for keyframe_index in [*range(stop - 1, max(stop - 6, 0), -1), 0]:
                if frame is None and self._seek_to_keyframe(keyframe_index, frame_index):
                    frame = self._decode_until(frame_index)
            if frame is None:
                raise InputError(f"{self.path} is corrupt: frame {frame_index} cannot be decoded.")
            self.position = frame_index
            yield frame

    def close(self) -> None:
        """Release frames and threads now. The generator's reference cycle would defer that to garbage collection."""
        self._decoded: Iterator[tuple[int, av.VideoFrame]] = iter(())
        self._container.close()

    def _open(self) -> None:
        self._container, self._stream = open_container(self.path)
        self._codec = self._stream.codec_context
        self._codec.thread_type, self._codec.thread_count = "AUTO", get_thread_count(self.index)
        first_packet = int(self._stream_index.keyframes["packet"][0])
        packets = itertools.islice(read_packets(self._container, self._stream), first_packet, None)
        self._decoded = self._decode_packets(packets, first_packet, 0)

    def _seek_to_keyframe(self, keyframe_index: int, frame_index: int) -> bool:
        """Continue decoding from a keyframe. Returns False if the frame `frame_index` cannot be reached from there."""
        if keyframe_index == 0:
            self.close()
            self._open()
            return True
        keyframes = self._stream_index.keyframes
        first_packet, first_frame = keyframes[keyframe_index][["packet", "frame"]].item()
        packets = seek_keyframe(self._container, self._stream, keyframes, keyframe_index)
        if packets is None:
            return False
        if not self._stream_index.has_display_order:
            packets, lookahead = itertools.tee(packets)
            order, packet_count = decode_leading_packets(self._stream, lookahead)
            frame_count = (self._stream_index.frame_indices[first_packet:][:packet_count] >= 0).sum()
            first_frame += int(frame_count) - len(order)
            # Frames that are displayed before the keyframe may refer to packets that were not decoded.
            if frame_index < first_frame + (order.index(0) if 0 in order else 0):
                return False
        self._decoded = self._decode_packets(packets, first_packet, first_frame)
        return True

    def _decode_until(self, frame_index: int) -> av.VideoFrame | None:
        decoded_index, frame = next((pair for pair in self._decoded if pair[0] >= frame_index), (None, None))
        return frame if decoded_index == frame_index else None

    def _decode_packets(
        self, packets: Iterator[av.Packet], first_packet: int, first_frame: int
    ) -> Iterator[tuple[int, av.VideoFrame]]:
        """Yield each frame with its index, skipping H.264 frames that are neither requested nor referred to."""
        has_display_order = self._stream_index.has_display_order
        can_skip, counter = has_display_order and self._codec.name == "h264", itertools.count(first_frame)
        labeled_packets = zip(map(int, self._stream_index.frame_indices[first_packet:]), packets, strict=False)
        for frame_index, packet in itertools.chain(labeled_packets, [(-1, None)]):
            if packet is not None:
                packet.pts = frame_index  # the decoder copies it to the frame
            if can_skip:
                is_unused = frame_index < self._last_requested and frame_index not in self._requested_frames
                self._codec.skip_frame = "NONREF" if is_unused else "DEFAULT"
            is_last = frame_index == self._drain_after
            for frame in self._stream.decode(packet) + (self._stream.decode(None) if is_last else []):
                yield (frame.pts or 0) if has_display_order else next(counter), frame
            if is_last:
                return


_MAX_IDLE_DECODERS = 2
"""One decoder is cached for a clip's video, and one for its gaze map video."""
_idle_decoders: deque[_Decoder] = deque()


def _take_idle_decoder(index: VideoIndex, first_frame: int) -> _Decoder | None:
    for decoder in list(_idle_decoders):
        if decoder.index is index and decoder.position < first_frame:
            with suppress(ValueError):  # another thread has taken it
                _idle_decoders.remove(decoder)
                return decoder
    return None


def _close_idle_decoders(max_count: int = 0) -> None:
    with suppress(IndexError):
        while len(_idle_decoders) > max_count:
            _idle_decoders.popleft().close()


if hasattr(os, "register_at_fork"):  # a child process would share the decoders' file offsets but lack their threads
    os.register_at_fork(before=_close_idle_decoders)
