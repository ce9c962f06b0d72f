"""Thumbnails that show a gaze map, or one trial's samples among those of other trials, on a frame of the clip."""

from dataclasses import dataclass

import cv2
import numpy as np
import pyarrow.compute as pc

from drivegaze.dataset.clip import Clip
from drivegaze.report import drawing
from drivegaze.report.charts import encode_data_url
from drivegaze.utils.errors import InputError

_MAX_SIZE, _TIMELINE_HEIGHT_PX = (270, 480), 10
_MAX_TRIAL_DOTS, _MAX_OTHER_DOTS = 1500, 4000
_TRIAL_COLOR, _PADDING_COLOR = (255, 150, 0), (38, 42, 49)


@dataclass(frozen=True)
class Thumbnail:
    """A JPEG image as a data `url`."""

    url: str
    is_video_unreadable: bool


def render_thumbnail(clip: Clip, presentation: int) -> Thumbnail:
    """Draw the samples of the trial with the id `presentation` on the collision frame, or else on the middle frame."""
    image, is_video_unreadable = _read_background(clip, _get_key_frame(clip), is_dimmed=True)
    samples = clip.samples(["frame", "presentation", "x", "y"])
    in_trial = pc.equal(samples["presentation"], presentation).to_numpy()
    points = np.column_stack([samples["x"].to_numpy(), samples["y"].to_numpy()])
    for point in _select_evenly(points[~in_trial], _MAX_OTHER_DOTS):
        drawing.draw_dot(image, point, 0.7, drawing.WHITE)
    # All outlines are drawn first, because they would cover the overlapping dots of a fixation.
    for radius_px, color in ((3.4, drawing.BLACK), (2.2, _TRIAL_COLOR)):
        for point in _select_evenly(points[in_trial], _MAX_TRIAL_DOTS):
            drawing.draw_dot(image, point, radius_px, color)
    timeline = _render_timeline(samples["frame"].to_numpy()[in_trial], clip.num_frames)
    canvas = _pad_image(image, _TIMELINE_HEIGHT_PX)
    canvas[2 - _TIMELINE_HEIGHT_PX :] = timeline
    return Thumbnail(_encode_jpeg_url(canvas), is_video_unreadable)


def render_map_thumbnail(clip: Clip) -> Thumbnail:
    """Draw the gaze map of the collision frame, or else of the middle frame, on that frame."""
    frame_index = _get_key_frame(clip)
    image, is_video_unreadable = _read_background(clip, frame_index, is_dimmed=False)
    gaze_map = clip.maps([frame_index], (image.shape[0], image.shape[1]))[0]
    return Thumbnail(_encode_jpeg_url(_pad_image(drawing.blend_heatmap(image, gaze_map), 0)), is_video_unreadable)


def _get_key_frame(clip: Clip) -> int:
    return min(clip.num_frames // 2 if clip.collision_frame is None else clip.collision_frame, clip.num_frames - 1)


def _read_background(clip: Clip, frame_index: int, is_dimmed: bool) -> tuple[np.ndarray, bool]:
    """Return the frame, or a plain image, and whether the clip has a video that cannot be read."""
    size = drawing.fit_size(clip, _MAX_SIZE)
    if not clip.video:
        return drawing.create_background(size), False
    try:
        frame = clip.frames([frame_index], size)[0]
    except (InputError, OSError):
        return drawing.create_background(size), True
    if is_dimmed:  # small dots are visible only on a darkened and desaturated frame
        frame = (0.3 * frame + 0.35 * frame.mean(axis=2, keepdims=True)).astype(np.uint8)
    return frame, False


def _pad_image(image: np.ndarray, footer_height_px: int) -> np.ndarray:
    canvas = np.full((_MAX_SIZE[0] + footer_height_px, _MAX_SIZE[1], 3), _PADDING_COLOR, np.uint8)
    height, width = image.shape[:2]
    top, left = (_MAX_SIZE[0] - height) // 2, (_MAX_SIZE[1] - width) // 2
    canvas[top : top + height, left : left + width] = image
    return canvas


def _encode_jpeg_url(image: np.ndarray) -> str:
    _, jpeg = cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, 85])
    return encode_data_url("jpeg", jpeg.tobytes())


def _select_evenly(points: np.ndarray, max_count: int) -> np.ndarray:
    return points[:: len(points) // max_count + 1]


def _render_timeline(frame_indices: np.ndarray, num_frames: int) -> np.ndarray:
    """Return a row of pixels with shape (width, 3) that spans the clip and is colored at `frame_indices`."""
    has_gaze = (np.bincount(frame_indices, minlength=num_frames) > 0).astype(np.float32)
    coverage = cv2.resize(has_gaze[None], (_MAX_SIZE[1], 1), interpolation=cv2.INTER_AREA).T
    return coverage * _TRIAL_COLOR + (1 - coverage) * _PADDING_COLOR
