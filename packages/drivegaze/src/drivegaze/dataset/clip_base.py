"""The attributes of a clip, and the argument checks that its video and its gaze share."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NoReturn, Protocol

import numpy as np

from drivegaze import video
from drivegaze.dataset import schema
from drivegaze.dataset.box_store import BoxStore
from drivegaze.dataset.records import ClipRecord
from drivegaze.gaze.maps import validate_size
from drivegaze.utils.errors import InputError
from drivegaze.video import Size


class ParentDataset(Protocol):
    """The members of `Dataset` that are used through `Clip.dataset`. `Dataset` documents them."""

    path: Path
    metadata: schema.DatasetMetadata
    roots: dict[str, Path]

    @property
    def subjects(self) -> list[str]: ...

    @property
    def sampling_rates_hz(self) -> dict[int, float | None]: ...

    @property
    def shared_videos(self) -> set[Path | None]: ...

    @property
    def missing_shards(self) -> set[str]: ...

    @property
    def modified_time_ns(self) -> int: ...

    @property
    def name(self) -> str: ...

    @property
    def handle(self) -> Any: ...

    @property
    def box_store(self) -> BoxStore: ...

    def get_subject_indices(self, subjects: Collection[str]) -> list[int]: ...


class ClipBase:
    """The part of `Clip` that needs only its record. `Clip` documents the attributes."""

    def __init__(self, dataset: ParentDataset, record: ClipRecord) -> None:
        self.dataset, self.record = dataset, record
        self.clip_id = record.clip_id
        self.width = record.width
        self.height = record.height
        self.fps = record.fps
        self.num_frames = record.num_frames
        self.split = record.split
        self.collision_frame = record.collision_frame
        self.has_points = record.has_points
        self.has_maps = record.has_points or record.stored_maps is not None
        self.has_fixations = record.has_points or record.stored_fixations is not None

    def split_frame_indices(self, batch_size: int) -> list[np.ndarray]:
        """Return the clip's frame indices in consecutive batches of at most `batch_size`."""
        return np.split(np.arange(self.num_frames), range(batch_size, self.num_frames, batch_size))

    def _raise_missing_data(self, missing_data: str) -> NoReturn:
        raise InputError(f"The clip '{self.clip_id}' of {self.dataset.path} has {missing_data}.")

    def _resolve_frames(self, frames: Iterable[int] | None) -> np.ndarray:
        return video.validate_frame_indices(frames, self.num_frames, f"The clip '{self.clip_id}'")

    def _resolve_size(self, size: Size | None) -> Size:
        return (self.height, self.width) if size is None else validate_size("size", size)
