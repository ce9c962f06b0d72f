"""Typed rows of a dataset's index tables. `data_specs/dataset.md` defines the columns."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from drivegaze.dataset import schema

_CLIP_COLUMNS = frozenset(map(sys.intern, schema.CLIPS.names))  # interning speeds up `from_row`'s keyword call


@dataclass
class ClipRecord:
    """A row of `clips.parquet`."""

    clip_id: str
    video_root: str | None = None
    video: str | None = None
    width: int = 0
    height: int = 0
    fps: float = 0.0
    fps_assumed: bool = False
    num_frames: int = 0
    frame_edges_us: list[int] | None = None
    has_points: bool = False
    gaze_shard: str | None = None
    gaze_row_group: int | None = None
    gaze_digest: str | None = None
    event_digest: str | None = None
    left_out_row_group: int | None = None
    maps: str | None = None
    stored_root: str | None = None
    stored_maps: str | None = None
    stored_fixations: str | None = None
    stored_fps: float | None = None
    stored_crop: list[int] | None = None
    stored_missing: list[int] | None = None
    video_digest: str | None = None
    video_thumbnails: str | None = None
    video_start_us: int | None = None
    source: str | None = None
    split: str | None = None
    accident_type: str | None = None
    abnormal_frame: int | None = None
    collision_frame: int | None = None
    end_frame: int | None = None
    entity: str | None = None
    cause: str | None = None
    collision: str | None = None
    prevention: str | None = None
    question: str | None = None
    options: list[str] | None = None
    answer: int | None = None
    weather: str | None = None
    light: str | None = None
    scene: str | None = None
    extra_columns: dict[str, Any] = field(default_factory=dict)
    """Columns outside the schema, such as a user's own annotations."""

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "ClipRecord":
        """Create a record from a mapping of column names to values."""
        extra_columns = {name: value for name, value in row.items() if name not in _CLIP_COLUMNS}
        return cls(**{name: row[name] for name in _CLIP_COLUMNS if name in row}, extra_columns=extra_columns)

    def to_row(self) -> dict[str, Any]:
        """Return the mapping of column names to values, in the order of the schema."""
        return {name: getattr(self, name) for name in schema.CLIPS.names} | self.extra_columns

    def get_column(self, name: str) -> Any:
        """Return the value of any column by `name`, or None if there is no such column."""
        return getattr(self, name) if name in _CLIP_COLUMNS else self.extra_columns.get(name)

    def set_columns(self, values: Mapping[str, Any]) -> None:
        """Set the columns that `values` names, in the schema or outside it."""
        for name, value in values.items():
            if name in _CLIP_COLUMNS:
                setattr(self, name, value)
            else:
                self.extra_columns[name] = value


@dataclass
class TrialRecord:
    """A row of `recordings.parquet`: one presentation of one clip to one subject."""

    clip_id: str
    subject: str
    recording: str
    """Null in an imported dataset."""
    presentation: int
    stimulus: str | None = None
    onset_us: int | None = None
    duration_us: int = 0
    rate_hz: float | None = None
    num_samples: int = 0
    num_valid: int = 0
    num_off_picture: int = 0
    num_past_end: int = 0
    num_used: int = 0
    data_loss: float | None = None
    precision_px: float | None = None
    accuracy_deg: float | None = None
    latency_us: int | None = None
    finished: bool | None = None
    fingerprint: str | None = None
    left_out: str | None = None

    @property
    def label(self) -> str:
        """The clip id and the subject, for messages."""
        return f"{self.clip_id} ({self.subject})"
