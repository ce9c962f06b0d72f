"""The unedited source of each video, and the mask of the region that the edit was allowed to change."""

import logging
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from drivegaze.dataset.reader import Dataset
from drivegaze.formats import masks
from drivegaze.formats.generated_videos import is_source_replaced
from drivegaze.utils.error_collection import map_collecting_errors
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.video import count_frames, read_video_info, validate_frame_indices
from vidsyn_eval.inputs.rates import get_frame_rate
from vidsyn_eval.inputs.videos import Video
from vidsyn_eval.inputs.windows import VideoWindow

logger = logging.getLogger(__name__)


def find_sources(videos: Sequence[Video], dataset: Dataset | None) -> dict[str, VideoWindow]:
    """Return, by video name, the source frames at the video's size. The clip in `dataset` is the fallback source."""

    def find_source(video: Video) -> VideoWindow | None:
        clip_id = video.metadata.clip_id
        clip = dataset[clip_id] if dataset is not None and clip_id is not None and clip_id in dataset else None
        fps, clip_path = (None, None) if clip is None else (clip.fps, clip.video)
        try:
            return _get_source_window(video, video.metadata.source, fps) or _get_source_window(video, clip_path, fps)
        except InputError as error:
            raise InputError(f"{video.window.path}: {error}") from None

    windows = map_collecting_errors(find_source, videos, "Finding sources")
    sources = {video.name: window for video, window in zip(videos, windows, strict=True) if window}
    if missing := {video.metadata.source for video in videos if video.metadata.source and video.name not in sources}:
        paths = format_truncated_list(sorted(missing))
        logger.warning(f"Scores that need the source skip videos whose source is missing or was replaced: {paths}.")
    return sources


def _get_source_window(video: Video, path: Path | None, fps: float | None) -> VideoWindow | None:
    """Return the frames of `path` that correspond to `video`, or None if the file or the frames are unavailable."""
    if path is None or not path.exists():
        return None
    if video.metadata.source_entry and is_source_replaced(video.metadata.source_entry, path):
        return None
    info = read_video_info(path)
    has_recorded_frames = max(video.metadata.source_frames or [info.num_frames]) < info.num_frames
    if path == video.metadata.source and info.num_frames == video.info.num_frames and not has_recorded_frames:
        # The source is already trimmed to the window, so start_frame refers to the untrimmed clip.
        return VideoWindow(path, video.window.frames, video.size)
    frames = video.get_source_frames(fps or get_frame_rate(info))
    if path == video.metadata.source and frames is None:
        raise InputError(
            f"the video has {format_count(video.info.num_frames, 'frame')}, but its source {path} has "
            f"{info.num_frames}. Specify its start_frame with --prompts FILE."
        )
    return (
        VideoWindow(path, validate_frame_indices(frames, info.num_frames, path).tolist(), video.size)
        if frames
        else None
    )


def compute_video_mask_digest(path: Path, video: Video) -> str:
    """Validate and hash the mask at `path`: one image for all frames, or a directory or video with one per frame."""
    if not path.exists():
        raise InputError(f"{video.window.path}: its mask {path} does not exist.")
    if not masks.is_image_file(path) and (count := count_frames(path)) != video.info.num_frames:
        raise InputError(
            f"{video.window.path} has {format_count(video.info.num_frames, 'frame')}, but its mask {path} has {count}. "
            "Expected one mask per frame, or a single image."
        )
    return masks.compute_mask_digest(path, video.window.frames)


def read_mask(path: Path, video: Video) -> np.ndarray:
    """Return the nonzero pixels of the mask at `path`, as bool (frames or 1, height, width) at the video's size."""
    images = (mask.astype(np.float32) for mask in masks.read_masks(path, video.window.frames))
    return np.stack([cv2.resize(image, video.size[::-1], interpolation=cv2.INTER_AREA) > 0 for image in images])
