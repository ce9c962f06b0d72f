"""Overlays as MP4 or GIF files, with the panels of the true gaze and of each model in a grid."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np

from drivegaze import video
from drivegaze.dataset.clip import Clip
from drivegaze.dataset.reader import DatasetHandle
from drivegaze.gaze.alignment import parse_frame_rate
from drivegaze.report import drawing
from drivegaze.report.overlay_files import format_marker
from drivegaze.report.panels import PanelRenderer, PanelSpec
from drivegaze.utils.errors import InputError
from drivegaze.video import Size

MAX_VIDEO_SIDE_PX, MAX_GIF_PIXELS = 8192, 1_000_000_000
_GAP_PX, _MAX_SINGLE_ROW_PANELS = 4, 3
_GRID_COLOR = (20, 22, 26)


class PanelGrid:
    """The layout of panels of `panel_size`, each with its entry of `labels` above it. A single panel has no label."""

    def __init__(self, labels: list[str], panel_size: Size) -> None:
        self._labels, (height, width) = labels, panel_size
        column_count = len(labels) if len(labels) <= _MAX_SINGLE_ROW_PANELS else math.ceil(math.sqrt(len(labels)))
        self._font_px = max(9, round(width / 28))
        self._label_height_px = 2 * round(0.8 * self._font_px) if len(labels) > 1 else 0  # H.264 needs even sides
        cell_height, cell_width = height + self._label_height_px, width + _GAP_PX
        self.size = math.ceil(len(labels) / column_count) * cell_height, column_count * cell_width - _GAP_PX
        cells = (divmod(index, column_count) for index in range(len(labels)))
        corners = ((row * cell_height, column * cell_width) for row, column in cells)
        self._regions = [np.s_[top : top + cell_height, left : left + width] for top, left in corners]

    def compose_frames(self, panel_lists: Iterator[list[np.ndarray]]) -> Iterator[np.ndarray]:
        """Yield one image for each list of panels."""
        if len(self._labels) == 1:
            yield from (panel for (panel,) in panel_lists)
            return
        template = np.full((*self.size, 3), _GRID_COLOR, np.uint8)
        for label, region in zip(self._labels, self._regions, strict=True):
            drawing.draw_text(template[region][: self._label_height_px], label, self._font_px)
        for panels in panel_lists:
            image = template.copy()
            for panel, region in zip(panels, self._regions, strict=True):
                image[region][self._label_height_px :] = panel
            yield image


@dataclass(frozen=True)
class VideoTask:
    """One video to write, in a form that can be sent to a worker process."""

    dataset: DatasetHandle
    spec: PanelSpec
    output_path: Path

    @property
    def grid(self) -> PanelGrid:
        return PanelGrid(self.spec.labels, self.spec.size)

    @property
    def is_gif(self) -> bool:
        return self.output_path.suffix.lower() == ".gif"


def check_video_size(task: VideoTask) -> None:
    """Raise `InputError` if the video of `task` would exceed a size limit."""
    height, width = task.grid.size
    if max(height, width) > MAX_VIDEO_SIDE_PX:
        raise InputError(
            f"{task.output_path} would be {width}x{height}, above the limit of {MAX_VIDEO_SIDE_PX} pixels per side. "
            "Specify a smaller --size."
        )
    if task.is_gif and len(task.spec.frames) * height * width > MAX_GIF_PIXELS:
        raise InputError(
            f"{task.output_path} would have {len(task.spec.frames):,} frames of {width}x{height}, above a GIF's limit "
            f"of {MAX_GIF_PIXELS:,} pixels. Specify fewer --frames, a smaller --size or an .mp4 file."
        )


def write_overlay_video(task: VideoTask) -> Path:
    """Write the video of `task`, and return its path. It plays in real time, even if it skips frames."""
    clip, frames, path = task.dataset.open()[task.spec.clip_id], task.spec.frames, task.output_path
    mean_step = Fraction(int(frames[-1] - frames[0]), len(frames) - 1) if len(frames) > 1 else 1
    images, fps = task.grid.compose_frames(_render_panels(clip, task.spec)), parse_frame_rate(clip.fps) / mean_step
    if task.is_gif:
        video.write_gif(path, images, fps, comment=format_marker(path))
    else:
        video.write_video(path, images, fps, crf=20, metadata={"comment": format_marker(path)})
    return path


def _render_panels(clip: Clip, spec: PanelSpec) -> Iterator[list[np.ndarray]]:
    renderer = PanelRenderer(clip, spec)
    legend = drawing.Legend(renderer.subject_colors, spec.size)
    for frame, _, panels in renderer.iter_panels():
        renderer.draw_boxes(panels[0], frame, is_causal=False)
        legend.composite_onto(panels[0])
        renderer.draw_gaze(panels[0], frame)
        yield panels
