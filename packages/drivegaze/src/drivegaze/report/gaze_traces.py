"""Reduction of a clip's gaze samples to one point for each frame and trial."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from drivegaze.dataset.clip import Clip

TRACE_COLUMNS = ["frame", "subject", "presentation", "x", "y", "event"]


@dataclass(frozen=True)
class GazeTraces:
    """The per-frame gaze points of one clip. Trials without samples are omitted."""

    presentations: np.ndarray
    """(trials,): the presentation ids, in ascending order."""
    subjects: np.ndarray
    """(trials,): the subject of each trial."""
    points: np.ndarray
    """(frames, trials, 2): x and y as fractions of the frame size, or NaN if the frame has no sample."""
    in_saccade: np.ndarray
    """(frames, trials): whether the frame has only saccade samples."""

    @property
    def non_saccade_points(self) -> np.ndarray:
        """`points`, with NaN during saccades."""
        return np.where(self.in_saccade[..., None], np.nan, self.points)


def get_frame_times_s(clip: Clip) -> np.ndarray:
    """Return the start time of each frame of `clip`, with shape (frames,)."""
    edges_us = clip.record.frame_edges_us
    return np.array(edges_us[:-1]) / 1e6 if edges_us else np.arange(clip.num_frames) / clip.fps


def is_saccade(samples: pa.Table) -> np.ndarray:
    """Return whether each of `samples` is labeled as a saccade."""
    return pc.equal(samples["event"], "saccade").to_numpy()


def compute_gaze_traces(samples: pa.Table, num_frames: int) -> GazeTraces:
    """Select each trial's middle non-saccade sample on each frame, or its middle saccade sample if it has no other.

    Samples are selected and not averaged, because a mean across a saccade is a position that was never looked at.
    """
    presentations, first_rows, trial_indices = np.unique(
        samples["presentation"].to_numpy(), return_index=True, return_inverse=True
    )
    flat_indices = samples["frame"].to_numpy().astype(np.int64) * len(presentations) + trial_indices
    positions, saccade_mask = np.column_stack([samples["x"].to_numpy(), samples["y"].to_numpy()]), is_saccade(samples)
    points = np.full((num_frames, len(presentations), 2), np.nan, np.float32)
    in_saccade = np.zeros(points.shape[:2], bool)
    for selects_saccades in (True, False):  # the second pass overwrites the first
        rows = np.flatnonzero(saccade_mask == selects_saccades)
        # Samples are sorted by frame, presentation and time, so those of one frame and trial are contiguous.
        starts = np.flatnonzero(np.diff(flat_indices[rows], prepend=-1))
        middle_rows = rows[(starts + np.append(starts[1:], len(rows))[: len(starts)]) // 2]
        points.reshape(-1, 2)[flat_indices[middle_rows]] = positions[middle_rows]
        in_saccade.reshape(-1)[flat_indices[middle_rows]] = selects_saccades
    subjects = np.array(samples["subject"].take(first_rows).to_pylist(), object)
    return GazeTraces(presentations, subjects, points, in_saccade)
