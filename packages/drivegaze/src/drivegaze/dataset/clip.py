"""One clip of a dataset: its video, its gaze and its annotations."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from drivegaze.dataset import notebook, schema
from drivegaze.dataset.box_store import select_frames
from drivegaze.dataset.clip_gaze import ClipGaze
from drivegaze.dataset.clip_video import ClipVideo
from drivegaze.formats.prompts import format_forward_prompt
from drivegaze.utils.errors import InputError, format_count

if TYPE_CHECKING:
    import pandas as pd


class Clip(ClipVideo, ClipGaze):
    """One clip of a dataset, as returned by `dataset[clip_id]`. Frame indices start at 0.

    Attributes:
        clip_id: The id of the clip.
        width: The width of its frames, in pixels.
        height: The height of its frames, in pixels.
        fps: Its frame rate.
        num_frames: Its length in frames.
        split: The name of its split, or None.
        collision_frame: The index of the annotated collision frame, or None.
        has_points: Whether its gaze is stored as samples.
        has_maps: Whether `maps` is available, from samples or from precomputed maps.
        has_fixations: Whether `fixations` is available, from samples or from precomputed masks.
        record: Its row of `clips.parquet`, including all annotations.
    """

    @property
    def has_boxes(self) -> bool:
        """Whether the clip has at least one bounding box."""
        return self.clip_id in self.dataset.box_store.rows_by_clip

    @property
    def prompt(self) -> str:
        """The forward prompt, which states the cause and the resulting collision."""
        return format_forward_prompt(self.record.cause, self.record.collision)

    @property
    def valid_frame_range(self) -> range:
        """The range from the first to the last frame not in `stored_missing`. The rest may belong to another split."""
        valid_frames = np.setdiff1d(np.arange(self.num_frames), self.record.stored_missing or [])
        return range(valid_frames[0], valid_frames[-1] + 1) if len(valid_frames) else range(self.num_frames)

    def find_complete_windows(self, windows: np.ndarray) -> np.ndarray:
        """Return a mask of the rows of `windows`, (windows, frames) indices, that have no frame in `stored_missing`.

        Frames in `stored_missing` have all-zero maps or belong to another split. If no row qualifies but the missing
        count is below the window length, all rows are selected, so that a few missing maps do not exclude the clip.
        """
        missing = self.record.stored_missing or []
        is_complete = ~np.isin(windows, missing).any(axis=1)
        return is_complete if is_complete.any() else np.full(len(windows), len(missing) < windows.shape[1])

    def get_boxes(self, frames: Iterable[int] | None = None) -> "pd.DataFrame":
        """Return the bounding boxes that `drivegaze.add_boxes` stored for the clip.

        Args:
            frames: The frame indices, in any order. Defaults to all frames.

        Returns:
            A DataFrame with one row per box, sorted by `frame` and `object`, the id of the box's track. Its other
            columns are `kind`, `causal`, and the edges `x0`, `y0`, `x1` and `y1` as fractions of the frame's width and
            height. It is empty if the clip has no boxes.
        """
        return self.read_box_table(frames).to_pandas()

    def read_box_table(self, frames: Iterable[int] | None = None) -> pa.Table:
        """Return the result of `get_boxes` as an Arrow table."""
        boxes = self.dataset.box_store.read_clip_boxes(self.clip_id)
        return boxes if frames is None else select_frames(boxes, self._resolve_frames(frames))

    def find_missing_files(self, with_video: bool = True, with_gaze: bool = True) -> list[Path]:
        """Return the clip's missing video and gaze files, as far as they can be detected without opening any."""
        missing = [path for path in (self.precomputed_files if with_gaze else ()) if not path.exists()]
        if with_gaze and (shard := self.record.gaze_shard) and shard in self.dataset.missing_shards:
            missing.append(self.dataset.path / shard)
        path = self.video if with_video else None
        return [path, *missing] if path and not self._is_video_present(path) else missing

    def _repr_html_(self) -> str:
        """Display the annotations and three frames with gaze and boxes in a notebook."""
        frames = notebook.select_preview_frames(self.record)
        size = getattr(self.dataset, "size", None) or notebook.get_preview_size(self.record)  # a pack has one size
        boxes, previews, message = schema.CLIP_BOXES.empty_table(), {}, ""
        try:
            boxes = self.read_box_table()
            images = self.frames(frames, size) if self.video else np.zeros((len(frames), *size, 3), np.uint8)
            maps = self.maps(frames, size) if self.has_maps else np.zeros((len(frames), *size), np.uint8)
            for frame, image, gaze_map in zip(frames, images, maps, strict=True):
                previews[frame] = notebook.render_preview(image, gaze_map, select_frames(boxes, [frame]))
        except InputError as error:
            message = str(error)
        return notebook.format_clip_html(self.record, boxes, previews, message)

    def __repr__(self) -> str:
        length = format_count(self.num_frames, "frame")
        return f"<Clip {self.clip_id}: {length}, {self.width}x{self.height}, {self.fps:g} fps>"
