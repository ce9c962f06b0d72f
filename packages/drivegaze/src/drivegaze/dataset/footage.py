"""The columns of `clips.parquet` that identify a clip's video, and comparing a video with its record."""

from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from drivegaze.dataset.records import ClipRecord
from drivegaze.dataset.schema import DatasetMetadata
from drivegaze.gaze.alignment import parse_frame_rate
from drivegaze.utils.errors import InputError, format_count
from drivegaze.utils.exclusions import Exclusion
from drivegaze.video import read_video_info
from drivegaze.video.footage import FootageIdentity, identify_footage, is_same_footage

_NEGLIGIBLE_START_US = 50_000
"""Audio encoders add up to this much silence before the first frame."""


class FootageRejectionReason(Enum):
    """Why the identity of an existing clip's video cannot be recorded."""

    MISMATCH = "the video is unreadable or differs from its record"
    SHIFTED_GAZE = "the gaze was aligned without the video's start delay"


class Mismatch(NamedTuple):
    """One way in which a video differs from its record."""

    problem: str
    """The same text for all videos with this mismatch."""
    detail: str


def read_footage_columns(path: Path) -> dict[str, Any]:
    """Return the values of the `schema.FOOTAGE` columns for the video at `path`."""
    identity = identify_footage(path)
    return {
        "video_digest": identity.digest,
        "video_thumbnails": identity.thumbnails,
        "video_start_us": read_video_info(path).start_us,
    }


def has_other_footage(path: Path, record: ClipRecord) -> bool:
    """Return whether `record` has a `video_digest`, and the video at `path` shows different footage."""
    if not record.video_digest:
        return False
    return not is_same_footage(path, FootageIdentity(record.video_digest, record.video_thumbnails or ""))


def find_mismatches(path: Path, record: ClipRecord) -> Iterator[Mismatch]:
    """Compare the length, size, frame rate and footage of the video at `path` with `record`."""
    info = read_video_info(path)
    if (info.width, info.height) != (record.width, record.height):
        detail = f"{info.width}x{info.height}, not {record.width}x{record.height}"
        yield Mismatch("videos do not have the recorded size", detail)
    if info.fps and not record.fps_assumed and abs(info.fps - parse_frame_rate(record.fps)) >= 0.005:
        yield Mismatch("videos do not have the recorded frame rate", f"{float(info.fps):g} fps, not {record.fps:g}")
    if info.num_frames != record.num_frames:
        detail = f"{format_count(info.num_frames, 'frame')}, not {record.num_frames:,}"
        yield Mismatch("videos do not have the recorded length", detail)
    elif has_other_footage(path, record):
        yield Mismatch("videos are not the recorded footage", "different footage")


def describe_mismatches(task: tuple[Path, ClipRecord]) -> str:
    """Return how a video differs from a record, or why it cannot be read. The string is empty if it matches."""
    try:
        return "; ".join(mismatch.detail for mismatch in find_mismatches(*task))
    except (InputError, OSError) as error:
        return str(error)


def is_gaze_shifted(record: ClipRecord, start_us: int, metadata: DatasetMetadata) -> bool:
    """Return whether an earlier release aligned the gaze without `start_us`, the delay of the video's first frame."""
    is_timed_by_video = not metadata.imported and not metadata.parameters.playlists
    return is_timed_by_video and record.video_start_us is None and start_us > _NEGLIGIBLE_START_US


def identify_existing_video(task: tuple[Path, ClipRecord, DatasetMetadata]) -> dict[str, Any] | Exclusion:
    """Return the footage columns for a clip that was stored without them, or an `Exclusion` that rejects its video."""
    path, record, metadata = task
    if mismatches := describe_mismatches((path, record)):
        return Exclusion(record.clip_id, FootageRejectionReason.MISMATCH, mismatches)
    if is_gaze_shifted(record, start_us := read_video_info(path).start_us, metadata):
        detail = f"its gaze is shifted by {start_us / 1e6:.2f} s; pass all of its logs to build-maps again"
        return Exclusion(record.clip_id, FootageRejectionReason.SHIFTED_GAZE, detail)
    return read_footage_columns(path)
