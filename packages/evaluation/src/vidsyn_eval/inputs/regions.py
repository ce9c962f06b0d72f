"""The region of each frame in which the entity judge looks for the requested category."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np

from drivegaze.formats.boxes import read_boxes
from drivegaze.formats.clip_ids import ClipIdResolver
from drivegaze.video import Size, read_video_info
from vidsyn_eval.inputs.rates import get_frame_rate
from vidsyn_eval.inputs.videos import Video
from vidsyn_eval.inputs.windows import VideoWindow
from vidsyn_eval.metrics.background import rasterize_padded_boxes
from vidsyn_eval.settings import Settings


def select_judge_region(settings: Settings, videos: Sequence[Video], has_boxes: bool) -> str | None:
    """Return `settings.judge_region`, else the first of "boxes", "mask" and "own" that is available, else None."""
    is_available = {
        "boxes": has_boxes,
        "mask": any(video.metadata.mask for video in videos),
        "own": all(video.metadata.editor_mask for video in videos),
    }
    return settings.judge_region or next(filter(is_available.get, is_available), None)


def read_video_boxes(
    path: Path, videos: Sequence[Video], sources: Mapping[str, VideoWindow]
) -> dict[str, list[list[list[float]]]]:
    """Return, by video name, the boxes that the table at `path` has for each scored frame.

    The table uses source frame indices if a video has them, and otherwise the frame indices of the video itself.
    """
    clip_ids = {video.name: video.metadata.clip_id or video.name for video in videos}
    table, boxes = read_boxes(path, ClipIdResolver(clip_ids.values())), {}
    for video in videos:
        source = sources.get(video.name)
        source_frames = video.get_source_frames(get_frame_rate(read_video_info(source.path)) if source else None)
        boxes[video.name] = table.get_frame_boxes(clip_ids[video.name], source_frames or video.window.frames)
    return boxes


def get_mask_bounds(masks: Iterable[np.ndarray]) -> np.ndarray:
    """Return int (frames, 4): x0, y0, x1 and y1 in pixels around each bool mask, or zeros where it is empty."""
    rectangles = np.array([cv2.boundingRect(mask.astype(np.uint8)) for mask in masks])
    return np.hstack([rectangles[:, :2], rectangles[:, :2] + rectangles[:, 2:]])


def get_box_bounds(boxes: Iterable[Sequence[Sequence[float]] | np.ndarray], size: Size) -> np.ndarray:
    """Return the bounds of each frame's fractional boxes, padded to fit an entity of another shape."""
    return get_mask_bounds(rasterize_padded_boxes(np.reshape(frame_boxes, (-1, 4)), size) for frame_boxes in boxes)


def select_changed_box(boxes: np.ndarray, frame: np.ndarray, source_frame: np.ndarray) -> np.ndarray:
    """Return (1, 4), the one of `boxes` (count, 4) with the largest squared change, or (0, 4) if there is none."""

    def measure_change(box: np.ndarray) -> float:
        mask = rasterize_padded_boxes(box[None], frame.shape[:2])
        return cv2.norm(frame, source_frame, cv2.NORM_L2SQR, mask.view(np.uint8))

    return max(boxes, key=measure_change)[None] if len(boxes) else boxes
