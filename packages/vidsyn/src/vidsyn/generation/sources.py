"""The source clips of edits, and the window of frames that is taken from each."""

from dataclasses import dataclass
from pathlib import Path

from drivegaze.dataset.clip import Clip
from drivegaze.dataset.reader import Dataset, is_dataset
from drivegaze.dataset.windows import compute_window_fps, compute_window_span, select_window_ending_at
from drivegaze.formats.clip_ids import find_clips
from drivegaze.formats.manifest import WINDOW_FPS
from drivegaze.utils.errors import InputError
from drivegaze.video import read_video_info
from vidsyn.settings import VideoSettings

_DEFAULT_LEAD_TIME_S = 1.5
"""The time from an accident's start to its collision, for a clip without `abnormal_frame`: DADA-2000's median."""


@dataclass(frozen=True)
class Source:
    """A clip of a dataset, or a plain video."""

    name: str
    origin: Clip | Path
    caption: str | None = None
    """The user's description of the clip."""

    @property
    def prompt(self) -> str:
        return self.caption or (self.origin.prompt if isinstance(self.origin, Clip) else "")


@dataclass(frozen=True)
class SourceWindow:
    """The frames of `video` that are edited, and the rate at which they play."""

    video: Path
    frame_indices: list[int]
    fps: float


def select_clips(dataset: Dataset, split: str | None) -> list[Clip]:
    """Select a split. "auto" is `test`, or all clips in a dataset without splits."""
    if split == "auto":
        split = "test" if dataset.has_splits else None
    return dataset.select(split)


def find_sources(path: Path, split: str | None, output_directory: Path) -> list[Source]:
    """List the clips at `path`, excluding earlier output in `output_directory`."""
    if is_dataset(path):
        return [Source(clip.clip_id, clip) for clip in select_clips(Dataset(path), split)]
    if split not in (None, "auto", "all"):
        raise InputError(f"--split {split} needs a dataset, but {path} contains plain videos.")
    videos, excluded = {name: video.resolve() for name, video in find_clips(path).items()}, output_directory.resolve()
    if sources := [Source(name, video) for name, video in videos.items() if not video.is_relative_to(excluded)]:
        return sources
    raise InputError(f"The sources are inside --out {output_directory}. Pass another directory.")


def find_window(
    source: Source,
    video: VideoSettings,
    at_collision: bool,
    start_frame: int | None = None,
    last_frame: int | None = None,
    seconds: float | None = None,
) -> SourceWindow:
    """Return the window from `start_frame`, else the one that ends at `last_frame`.

    Without either, it ends at the collision if `at_collision`, and otherwise before the accident begins. Without a
    known accident it ends at the clip's end. It lasts `seconds`, but has at least `video.frames` frames.
    """
    origin = source.origin
    path = origin.get_verified_video() if isinstance(origin, Clip) else origin
    info = read_video_info(path)
    fps = origin.fps if isinstance(origin, Clip) else float(info.fps or 0)
    window_fps = compute_window_fps(fps, video.fps)
    frame_count = count_video_frames(video, seconds, window_fps)
    if start_frame is not None:
        last_frame = start_frame + compute_window_span(frame_count, fps, video.fps) - 1
        if last_frame >= info.num_frames:
            raise InputError(f"a window from frame {start_frame} exceeds its last frame, {info.num_frames - 1}")
    elif not isinstance(origin, Clip):
        last_frame = info.num_frames - 1 if last_frame is None else last_frame
    elif not at_collision:
        return SourceWindow(path, find_normal_window(origin, frame_count, last_frame, video.fps), window_fps)
    elif last_frame is None:
        last_frame = origin.valid_frame_range[-1] if origin.collision_frame is None else origin.collision_frame
    indices = select_window_ending_at(last_frame, frame_count, info.num_frames, fps, video.fps)
    return SourceWindow(path, indices, window_fps)


def check_precedes_accident(source: Source, window: SourceWindow) -> None:
    """Reject a `window` that reaches its clip's own accident, which would be labeled as normal driving."""
    if isinstance(clip := source.origin, Clip):
        onsets = [frame for frame in (clip.record.abnormal_frame, clip.collision_frame) if frame is not None]
        if onsets and (last_frame := window.frame_indices[-1]) >= min(onsets):
            raise InputError(f"its window ends on frame {last_frame}, but its own accident begins on {min(onsets)}")


def count_video_frames(video: VideoSettings, seconds: float | None, fps: float) -> int:
    """Return the number of frames of a video that lasts `seconds` at `fps`, and at least one window."""
    return max(video.frames, round((seconds or 0) * fps))


def get_last_normal_frame(clip: Clip, span: int) -> int:
    """Return the last frame before the clip's accident begins, for a window that spans `span` source frames."""
    if (abnormal_frame := clip.record.abnormal_frame) is not None:
        return abnormal_frame - 1
    if (collision_frame := clip.collision_frame) is not None:
        return min(max(collision_frame - round(_DEFAULT_LEAD_TIME_S * clip.fps), span - 1), collision_frame - 1)
    return clip.valid_frame_range[-1]


def find_normal_window(clip: Clip, frame_count: int, last_frame: int | None, max_fps: float = WINDOW_FPS) -> list[int]:
    """Return the frame indices of the window that ends at `last_frame`, else just before the accident begins."""
    span = compute_window_span(frame_count, clip.fps, max_fps)
    if (normal_frame := get_last_normal_frame(clip, span)) < span - 1 < clip.num_frames:
        raise InputError(f"only {normal_frame + 1} frames precede its accident, and a window needs {span}")
    last_frame = normal_frame if last_frame is None else last_frame
    indices = select_window_ending_at(last_frame, frame_count, clip.num_frames, clip.fps, max_fps)
    if not get_other_clip_frames(clip).isdisjoint(indices):
        raise InputError("its window would overlap the frames of another split")
    return indices


def get_other_clip_frames(clip: Clip) -> set[int]:
    """Return the indices of the frames that belong to another clip of the same video."""
    missing_frames = clip.record.stored_missing
    return set(missing_frames) if missing_frames and clip.video in clip.dataset.shared_videos else set()
