"""The selection of the frames that an overlay shows."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral

import numpy as np

from drivegaze.dataset.clip import Clip
from drivegaze.report.predicted_maps import ClipPrediction
from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.video import validate_frame_indices

FrameSelection = slice | Iterable[int]
_FIGURE_FRAME_COUNT = 4


def resolve_frames(
    frames: FrameSelection | Mapping[str, FrameSelection] | None, clips_by_name: Mapping[str, Clip]
) -> dict[str, np.ndarray]:
    """Return the increasing frame indices that `frames` selects by clip id, or an empty mapping if it is None."""
    if frames is None:
        return {}
    if not isinstance(frames, Mapping):
        frames = dict.fromkeys(clips_by_name, frames if isinstance(frames, slice | range) else list(frames))
    elif frames.keys() != clips_by_name.keys():
        raise InputError(
            f"`frames` must have the keys of `clip_ids` ({format_truncated_list(clips_by_name)}), "
            f"got {format_truncated_list(frames) or 'none'}."
        )
    indices_by_clip: dict[str, np.ndarray] = {}
    for name, clip in clips_by_name.items():
        indices = _resolve_selection(frames[name], clip)
        indices_by_clip[clip.clip_id] = np.union1d(indices_by_clip.get(clip.clip_id, indices), indices)
    return indices_by_clip


def _resolve_selection(selection: FrameSelection, clip: Clip) -> np.ndarray:
    selection = range(clip.num_frames)[selection] if isinstance(selection, slice) else selection
    indices = list(selection) if isinstance(selection, Iterable) else None
    if indices is None or not all(isinstance(index, Integral) for index in indices):
        raise InputError(f"`frames` must be a slice or a sequence of integers, got {selection!r:.60}.")
    if not indices:
        raise InputError(f"--frames selects no frame of '{clip.clip_id}', which has frames 0 to {clip.num_frames - 1}.")
    return validate_frame_indices(indices, clip.num_frames, f"The clip '{clip.clip_id}'")


def select_figure_frames(clip: Clip, predictions: Sequence[ClipPrediction], clip_count: int) -> np.ndarray:
    """Return the default frames of `clip` in a figure of `clip_count` clips, among those that all models predict."""
    candidates = np.setdiff1d(np.arange(clip.num_frames), clip.record.stored_missing or [])
    for prediction in predictions:
        candidates = np.intersect1d(candidates, prediction.maps.frames)
    if not len(candidates):
        raise InputError(f"No frame of '{clip.clip_id}' has gaze and a prediction of every model. Specify --frames.")
    if clip_count == 1:
        fractions = (np.arange(_FIGURE_FRAME_COUNT) + 0.5) / _FIGURE_FRAME_COUNT
        return np.unique(candidates[(fractions * len(candidates)).astype(int)])
    target = clip.num_frames // 2 if clip.collision_frame is None else clip.collision_frame
    return candidates[[np.abs(candidates - target).argmin()]]
