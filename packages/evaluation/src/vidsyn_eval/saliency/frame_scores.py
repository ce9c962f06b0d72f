"""The saliency scores of individual frames, from which all means, breakdowns and paired differences are computed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from drivegaze.dataset import schema
from drivegaze.dataset.clip import Clip
from drivegaze.dataset.reader import Dataset
from drivegaze.utils.errors import InputError

TIME_TO_COLLISION = "time_to_collision"
UNKNOWN_GROUP = "unknown"
TIME_BINS = ("over 4 s", "2 to 4 s", "1 to 2 s", "0.5 to 1 s", "0 to 0.5 s", "after", UNKNOWN_GROUP)
_TIME_BIN_EDGES_S = (4, 2, 1, 0.5)


@dataclass(frozen=True, eq=False)
class FrameScores:
    """Arrays of shape (frames,) with one element per scored frame, sorted by clip and then by frame index."""

    clips: pa.Table
    """One row per clip, with its `clip_id` and its annotations."""
    clip_indices: np.ndarray
    """The row of `clips` that each frame belongs to."""
    frames: np.ndarray
    times_to_collision_s: np.ndarray
    """Negative after the collision, and NaN in a clip without one."""
    values: dict[str, np.ndarray]
    """The float32 values by score key, such as "nss" or "nss_centre". NaN marks a frame on which it is undefined."""

    @property
    def clip_ids(self) -> list[str]:
        return self.clips["clip_id"].to_pylist()

    @property
    def clip_offsets(self) -> np.ndarray:
        """The index of each clip's first frame in the arrays, followed by their length."""
        return self.clip_indices.searchsorted(np.arange(len(self.clips) + 1))

    def select_rows(self, rows: np.ndarray) -> FrameScores:
        """Return the frames at the increasing indices `rows`. `clips` is unchanged."""
        return replace(
            self,
            clip_indices=self.clip_indices[rows],
            frames=self.frames[rows],
            times_to_collision_s=self.times_to_collision_s[rows],
            values={key: values[rows] for key, values in self.values.items()},
        )

    def compute_clip_means(self, key: str) -> np.ndarray:
        """Return each clip's mean of the score `key`, or NaN for a clip in which it is undefined."""
        totals, counts = sum_by_index(self.values[key], self.clip_indices, len(self.clips))
        return np.divide(totals, counts, out=np.full(len(counts), np.nan), where=counts > 0)

    def assign_groups(self, field: str) -> tuple[Sequence[str], np.ndarray]:
        """Return the ordered group names of the breakdown `field`, and the index of each frame's group."""
        if field == TIME_TO_COLLISION:
            times_s = self.times_to_collision_s
            bins = (times_s[:, None] <= _TIME_BIN_EDGES_S).sum(axis=1) + (times_s < 0)
            return TIME_BINS, np.where(np.isnan(times_s), TIME_BINS.index(UNKNOWN_GROUP), bins)
        labels = [UNKNOWN_GROUP if value in (None, "") else str(value) for value in self.clips[field].to_pylist()]
        indices = {name: index for index, name in enumerate(sorted(dict.fromkeys(labels), key=_pad_digits))}
        return list(indices), np.array([indices[label] for label in labels])[self.clip_indices]


def sum_by_index(values: np.ndarray, indices: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the float64 sum and the count, both of shape (length,), of the `values` that are not NaN at each index."""
    is_defined = ~np.isnan(values)
    return np.bincount(indices[is_defined], values[is_defined], length), np.bincount(indices[is_defined], None, length)


def read_annotations(dataset: Dataset) -> pa.Table:
    """Return `clip_id` and the scalar annotations of every clip, including those that an importer added."""
    clips = dataset.read_table(schema.CLIPS_FILE)
    excluded_names = set(schema.CLIPS.names) - {"clip_id", *schema.ANNOTATIONS.names}
    return clips.select(
        [
            field.name
            for field in clips.schema
            if field.name not in excluded_names and not pa.types.is_nested(field.type)
        ]
    )


def resolve_breakdown_fields(fields: str | Sequence[str], clips: pa.Table) -> list[str]:
    """Return `fields` without duplicates. Each must be an annotation in `clips`, or `TIME_TO_COLLISION`."""
    available = [TIME_TO_COLLISION, *(name for name in clips.column_names if name != "clip_id")]
    requested = [fields] if isinstance(fields, str) else list(fields)
    for field in requested:
        if field not in available:
            raise InputError(f"--by must be one of {', '.join(available)}, got {field!r}.")
    return list(dict.fromkeys(requested))


def compute_times_to_collision(clip: Clip, frames: np.ndarray) -> np.ndarray:
    """Return the seconds from the start of each of `frames` to that of the collision frame, or NaN without one."""
    if clip.collision_frame is None:
        return np.full(len(frames), np.nan)
    if clip.record.frame_edges_us:
        edges_us = np.array(clip.record.frame_edges_us)
        return (edges_us[clip.collision_frame] - edges_us[frames]) / 1e6
    return (clip.collision_frame - frames) / clip.fps


def _pad_digits(name: str) -> str:
    """Return a natural sort key, so that "9" precedes "10"."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
