"""A video of a track's boxes on its frames."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from drivegaze.video import iter_frames, read_video_info, write_video
from vidsyn.tracking.propagation import Track

PREVIEW_COMMENT = "Preview written by vidsyn track"
MAX_PREVIEW_SIDE_PX = 1280
_TRACKED_COLOR, _INTERPOLATED_COLOR = (0, 255, 0), (255, 220, 0)


def write_preview(path: Path, video: Path, fps: float, track: Track) -> None:
    """Write the track's frames of `video` as an MP4, with segmented boxes in green and interpolated ones in yellow."""
    info = read_video_info(video)
    scale = min(1, MAX_PREVIEW_SIDE_PX / max(info.height, info.width))
    height, width = (max(2, round(side * scale / 2) * 2) for side in (info.height, info.width))

    def render_frames() -> Iterator[np.ndarray]:
        frames = iter_frames(video, track.frames, (height, width))
        for index, frame, box, is_tracked in zip(track.frames, frames, track.boxes, track.is_tracked, strict=True):
            image = frame.copy()
            if not np.isnan(box).any():
                left, top, right, bottom = np.rint(box * [width, height, width, height]).astype(int).tolist()
                color = _TRACKED_COLOR if is_tracked else _INTERPOLATED_COLOR
                cv2.rectangle(image, (left, top), (right - 1, bottom - 1), color, 2)
            cv2.rectangle(image, (0, 0), (130, 24), (0, 0, 0), cv2.FILLED)
            cv2.putText(image, f"frame {index}", (4, 17), cv2.FONT_HERSHEY_SIMPLEX, 0.55, (255, 255, 255))
            yield image

    write_video(path, render_frames(), fps, metadata={"comment": PREVIEW_COMMENT})
