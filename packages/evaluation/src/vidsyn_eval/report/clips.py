"""Small preview videos for the HTML report, with the detector's boxes and the gaze overlaid."""

import base64
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from drivegaze.report.drawing import WHITE, Color, blend_heatmap, draw_box
from drivegaze.video import Size, resize_image, write_video
from vidsyn_eval.feature_extraction import FeatureStore
from vidsyn_eval.inputs.videos import Video
from vidsyn_eval.inputs.windows import VideoWindow
from vidsyn_eval.scorers.afd import AfdScorer

PREVIEW_FPS = 8
MAX_PANEL_SIZE = (270, 480)
GAZE_COLOR: Color = WHITE
CLAUSE_COLOR: Color = (0, 213, 255)
ENTITY_COLOR: Color = (61, 220, 74)
_GAP_PX = 4


class ClipPreviews:
    """Renders previews of `videos` by name. `afd` provides the gaze and the boxes, if Afd was scored."""

    def __init__(
        self, videos: Sequence[Video], sources: Mapping[str, VideoWindow], features: FeatureStore, afd: AfdScorer | None
    ) -> None:
        self.videos, self.sources = {video.name: video for video in videos}, sources
        self._features, self._afd = features, afd

    def render_url(self, name: str) -> str:
        """Return the annotated preview of the video `name` as the data URL of an MP4."""
        return encode_video_url(self.render_frames(name, annotate=True))

    def render_frames(self, name: str, annotate: bool) -> np.ndarray:
        """Return uint8 (frames, height, width, 3): the source, if any, then the video. `annotate` adds the overlays."""
        video = self.videos[name]
        scale = min(limit / side for limit, side in zip(MAX_PANEL_SIZE, video.size, strict=True))
        height, width = (max(2, round(side * scale) // 2 * 2) for side in video.size)
        windows = [window for window in (self.sources.get(name), video.window) if window]
        panels = [np.stack(list(self._render_panel(video, window, (height, width), annotate))) for window in windows]
        if len(panels) > 1:
            panels.insert(1, np.full_like(panels[0][:, :, :_GAP_PX], 255))
        return np.concatenate(panels, axis=2)

    def _render_panel(self, video: Video, window: VideoWindow, size: Size, annotate: bool) -> Iterator[np.ndarray]:
        # Large frames are decoded at the preview size. Small ones are upscaled from the pixels that were scored.
        frames = (resize_image(frame, size) for frame in replace(window, size=min(window.size, size)).read())
        if not annotate or self._afd is None or video.name not in self._afd.gaze:
            yield from frames
            return
        gaze, detections = self._afd.gaze[video.name], self._afd.get_detections(self._features, video, window)
        for frame, gaze_map, gaze_boxes, boxes in zip(frames, gaze.read_maps(), gaze.regions, detections, strict=True):
            image = blend_heatmap(frame, resize_image(gaze_map, size))
            if gaze_boxes:
                _draw_boxes(image, gaze_boxes.paper, GAZE_COLOR, 1)
            _draw_boxes(image, boxes.paper, CLAUSE_COLOR, 2)
            _draw_boxes(image, boxes.strict, ENTITY_COLOR, 2)
            yield image


def encode_video_url(frames: np.ndarray) -> str:
    """Return uint8 (frames, height, width, 3) as the data URL of an MP4."""
    with tempfile.TemporaryDirectory() as directory:
        write_video(path := Path(directory, "clip.mp4"), frames, PREVIEW_FPS, crf=23)
        return f"data:video/mp4;base64,{base64.b64encode(path.read_bytes()).decode()}"


def _draw_boxes(image: np.ndarray, boxes: np.ndarray, color: Color, thickness_px: int) -> None:
    """Draw `boxes` (count, 4), in fractions of the image, with a black outline."""
    for corners in boxes:
        draw_box(image, corners, color, thickness_px)
