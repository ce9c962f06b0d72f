"""The images that an overlay shows for each frame: the frame, the true gaze and each model's prediction."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa

from drivegaze import video
from drivegaze.dataset.clip import Clip
from drivegaze.dataset.scanpaths import compute_fixations
from drivegaze.dataset.schema import GAZE
from drivegaze.report import drawing
from drivegaze.report.gaze_traces import TRACE_COLUMNS, compute_gaze_traces
from drivegaze.report.predicted_maps import ClipPrediction
from drivegaze.video import Size

BoxSelection = Literal["all", "causal", "none"]
TRUTH_LABEL = "Ground truth"
BOX_COLORS = {False: drawing.WHITE, True: (0, 255, 128)}
"""The color of a box, by whether its object is causal."""
_MAPS_PER_BATCH = 8
_MAX_DRAWN_DURATION_US = 1_200_000


@dataclass(frozen=True)
class PanelSpec:
    """What to draw for one clip. `frames` are increasing indices, and `size` is the size of each panel."""

    clip_id: str
    frames: np.ndarray
    size: Size
    video_path: Path | None
    subjects: list[str] | None
    colors: dict[str, drawing.Color]
    predictions: list[ClipPrediction]
    boxes: BoxSelection
    scanpath_s: float

    @property
    def labels(self) -> list[str]:
        """The label of each heatmap panel."""
        return [TRUTH_LABEL, *(prediction.name for prediction in self.predictions)]


def _stack_columns(table: pa.Table, *names: str) -> np.ndarray:
    return np.column_stack([table[name].to_numpy() for name in names])


class PanelRenderer:
    """Renders the panels that `spec` describes for `clip`."""

    def __init__(self, clip: Clip, spec: PanelSpec) -> None:
        self._clip, self._spec = clip, spec
        columns = [*TRACE_COLUMNS, "time_us"] if spec.scanpath_s else TRACE_COLUMNS
        samples = clip.samples(columns) if clip.has_viewers else GAZE.empty_table()
        self._traces = compute_gaze_traces(samples, clip.num_frames)
        self._trial_subjects = {
            index: subject
            for index, subject in enumerate(self._traces.subjects)
            if spec.subjects is None or subject in spec.subjects
        }
        self.subject_colors = {subject: spec.colors[subject] for subject in sorted(self._trial_subjects.values())}
        self._fixations: pa.Table | None = None
        if spec.scanpath_s:
            gap_times_us = clip.record.get_column("gap_times_us")
            self._fixations = compute_fixations(samples, clip.dataset.sampling_rates_hz, gap_times_us)
        boxes = clip.read_box_table([] if spec.boxes == "none" else spec.frames)
        boxes = boxes.filter(boxes["causal"]) if spec.boxes == "causal" else boxes
        self._box_frames, self._corners = boxes["frame"].to_numpy(), _stack_columns(boxes, "x0", "y0", "x1", "y1")
        self.is_box_causal: np.ndarray = boxes["causal"].to_numpy()

    def iter_panels(self) -> Iterator[tuple[int, np.ndarray, list[np.ndarray]]]:
        """Yield each frame's index, its image, and a heatmap with the causal boxes for each of `PanelSpec.labels`.

        The image must be copied before it is modified.
        """
        frames, size, video_path = self._spec.frames, self._spec.size, self._spec.video_path
        plain_images = itertools.repeat(drawing.create_background(size), len(frames))
        images = video.iter_frames(video_path, frames, size) if video_path else plain_images
        true_maps = itertools.chain.from_iterable(
            self._clip.maps(frames[start : start + _MAPS_PER_BATCH], size, subjects=self._spec.subjects)
            for start in range(0, len(frames), _MAPS_PER_BATCH)
        )
        predicted_maps = [prediction.iter_maps(frames, size) for prediction in self._spec.predictions]
        for frame, image, *gaze_maps in zip(frames.tolist(), images, true_maps, *predicted_maps, strict=True):
            yield frame, image, [self._render_heatmap(image, gaze_map, frame) for gaze_map in gaze_maps]

    def _render_heatmap(self, image: np.ndarray, gaze_map: np.ndarray | None, frame: int) -> np.ndarray:
        if gaze_map is None:
            panel = image // 3
            drawing.draw_text(panel, "No prediction", max(9, round(panel.shape[1] / 16)))
            return panel
        panel = drawing.blend_heatmap(image, gaze_map)
        self.draw_boxes(panel, frame, is_causal=True)  # the other boxes would hide much of the map
        return panel

    def draw_boxes(self, image: np.ndarray, frame: int, is_causal: bool, scale: float = 1) -> None:
        """Draw the boxes of either the causal or the other objects on `image`. `scale` multiplies the line width."""
        rows = slice(*self._box_frames.searchsorted([frame, frame + 1]))
        thickness_px = max(1, round(scale * image.shape[1] / 640)) + is_causal
        for corners in self._corners[rows][self.is_box_causal[rows] == is_causal]:
            drawing.draw_box(image, corners, BOX_COLORS[is_causal], thickness_px)

    def draw_gaze(self, image: np.ndarray, frame: int, scale: float = 1) -> None:
        """Draw each subject's scanpath and gaze point on `image`. `scale` multiplies the size of the marks."""
        radius_px = scale * max(2.5, image.shape[1] / 190)
        if self._fixations is not None:
            self._draw_scanpaths(image, frame, self._fixations, radius_px)
        for trial_index, subject in self._trial_subjects.items():
            if not np.isnan((point := self._traces.points[frame, trial_index])[0]):
                dot_radius_px = radius_px * (0.5 if self._traces.in_saccade[frame, trial_index] else 1)
                drawing.draw_dot(image, point, dot_radius_px, self.subject_colors[subject], outline_px=radius_px / 3)

    def _draw_scanpaths(self, image: np.ndarray, frame: int, fixations: pa.Table, radius_px: float) -> None:
        """Connect the fixations that ended within `scanpath_s` before `frame` to each trial's current point."""
        ages_s = (frame - fixations["last_frame"].to_numpy()) / self._clip.fps
        recent = fixations.filter((ages_s > 0) & (ages_s <= self._spec.scanpath_s))
        presentations, centers = recent["presentation"].to_numpy(), _stack_columns(recent, "x", "y")
        radii_px = 2 * radius_px * np.sqrt(recent["duration_us"].to_numpy().clip(max=_MAX_DRAWN_DURATION_US) / 300_000)
        for trial_index, subject in self._trial_subjects.items():
            in_trial = presentations == self._traces.presentations[trial_index]
            points = np.vstack([centers[in_trial], self._traces.points[frame, trial_index]])
            drawing.draw_scanpath(
                image, points[~np.isnan(points[:, 0])], radii_px[in_trial], self.subject_colors[subject], radius_px / 3
            )
