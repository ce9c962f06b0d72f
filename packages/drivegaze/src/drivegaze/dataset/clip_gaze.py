"""A clip's gaze. Samples are the primary data, and maps are rendered from them at any size."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from drivegaze.dataset import precomputed_maps, schema
from drivegaze.dataset.clip_base import ClipBase
from drivegaze.dataset.scanpaths import compute_fixations
from drivegaze.dataset.shards import PointBuffer, read_clip_points, read_gaze
from drivegaze.gaze.maps import GaussianKernel, GazeMapRenderer, disable_blas_threading, to_pixel_indices
from drivegaze.video import Size

if TYPE_CHECKING:
    import pandas as pd


class _MapSettings(NamedTuple):
    """The keyword arguments of `ClipGaze.maps`."""

    sigma_px: float | None = None
    radius_px: int | None = None
    subjects: Collection[str] | None = None
    fixations_only: bool | None = None
    window_ms: float | None = None


class ClipGaze(ClipBase):
    """The methods of `Clip` that access its gaze samples, maps and fixation masks."""

    @property
    def has_gaze(self) -> bool:
        """Whether the clip has precomputed maps or at least one gaze sample."""
        return self.record.gaze_row_group is not None or self.record.stored_maps is not None

    @property
    def has_viewers(self) -> bool:
        """Whether the clip has gaze samples that identify their subjects."""
        return self.has_points and self.dataset.subjects != [schema.POOLED_SUBJECT]

    @property
    def precomputed_files(self) -> list[Path]:
        """The clip's map video, or the first and last of its precomputed maps and masks. Empty if it has none."""
        root = self.record.stored_root
        return precomputed_maps.list_boundary_files(self.dataset.roots[root], self.record) if root else []

    def maps(
        self,
        frames: Iterable[int] | None = None,
        size: Size | None = None,
        *,
        sigma_px: float | None = None,
        radius_px: int | None = None,
        subjects: Collection[str] | None = None,
        fixations_only: bool | None = None,
        window_ms: float | None = None,
    ) -> np.ndarray:
        """Render gaze maps from the clip's samples, or read its precomputed maps.

        The keyword-only arguments require gaze samples (`has_points`), and default to the dataset's build settings.

        Args:
            frames: The frame indices, in any order. Defaults to all frames.
            size: The (height, width) of the maps, in pixels. Defaults to the clip's size.
            sigma_px: The standard deviation of the Gaussian kernel, in pixels of the clip.
            radius_px: The radius at which the kernel is truncated, in pixels of the clip. If only `sigma_px` is
                passed, the radius is 4 * `sigma_px`.
            subjects: The subjects whose samples are used, such as `["S001"]`. Defaults to all subjects.
            fixations_only: Whether to use only samples of fixations and smooth pursuit.
            window_ms: The duration, centered on each frame, whose frames contribute their samples to its map.

        Returns:
            A uint8 array of shape (frames, height, width). Each map has its peak at 255, or is all zeros without gaze.
        """
        settings = _MapSettings(sigma_px, radius_px, subjects, fixations_only, window_ms)
        return self._render_maps(False, frames, size, settings)

    def float_maps(
        self,
        frames: Iterable[int] | None = None,
        size: Size | None = None,
        *,
        sigma_px: float | None = None,
        radius_px: int | None = None,
        subjects: Collection[str] | None = None,
        fixations_only: bool | None = None,
        window_ms: float | None = None,
    ) -> np.ndarray:
        """Render gaze maps without quantizing them to 8 bits. The arguments are those of `maps`.

        Returns:
            A float32 array of shape (frames, height, width). Each map has its peak at 1, or is all zeros without gaze.
        """
        settings = _MapSettings(sigma_px, radius_px, subjects, fixations_only, window_ms)
        return self._render_maps(True, frames, size, settings)

    def iter_float_maps(
        self, frames: Iterable[int], size: Size, sigma_px: float | None = None, subjects: Collection[str] | None = None
    ) -> Iterator[np.ndarray]:
        """Yield the (height, width) maps of `float_maps`, so that a data loader can copy each from the CPU cache."""
        frame_indices, settings = self._resolve_frames(frames), _MapSettings(sigma_px, subjects=subjects)
        if not self.has_points:
            self._check_precomputed_maps(settings)
            yield from self._iter_precomputed_float_maps(frame_indices, self._resolve_size(size))
            return
        renderer, pixels_by_frame = self._prepare_rendering(frame_indices, size, settings)
        with disable_blas_threading():
            for columns, rows in pixels_by_frame:
                renderer.render_float32(columns, rows, gaze_map := np.zeros(renderer.size, np.float32))
                yield gaze_map

    def fixations(
        self, frames: Iterable[int] | None = None, size: Size | None = None, *, subjects: Collection[str] | None = None
    ) -> np.ndarray:
        """Return binary fixation masks.

        Args:
            frames: The frame indices, in any order. Defaults to all frames.
            size: The (height, width) of the masks, in pixels. Defaults to the clip's size.
            subjects: The subjects whose samples are used, which requires `has_points`. Defaults to all subjects.

        Returns:
            A bool array of shape (frames, height, width) that is True at each pixel with a fixation sample.
        """
        frame_indices, (height, width) = self._resolve_frames(frames), self._resolve_size(size)
        if not self.has_points and subjects is None:
            if not self.has_fixations:
                self._raise_missing_data("no fixations")
            return self._read_precomputed_fixations(frame_indices, (height, width))
        points = self._select_points(frame_indices, subjects, fixations_only=True)
        columns, rows = to_pixel_indices(points.rows["x"], width), to_pixel_indices(points.rows["y"], height)
        masks = np.zeros((len(frame_indices), height, width), bool)
        for mask, samples in zip(masks, points.get_row_slices(frame_indices), strict=True):
            mask[rows[samples], columns[samples]] = True
        return masks

    def find_frames_with_gaze(self, subjects: Collection[str] | None = None) -> np.ndarray:
        """Return a bool array of shape (frames,) that is True where the map for `subjects` is nonzero."""
        if not self.has_points and subjects is None:
            if not self.has_maps:
                return np.zeros(self.num_frames, bool)
            return precomputed_maps.find_nonzero_maps(self._precomputed_root, self.record)
        cleaning = self.dataset.metadata.cleaning
        window_radius, masks = cleaning.get_window_radius(self.fps), []
        for frames in self.split_frame_indices(1024):
            points = self._select_points(frames, subjects, cleaning.fixations_only, window_radius)
            masks.append(np.less(*points.get_bounds(frames, window_radius)))
        return np.concatenate(masks)

    def read_points(self, start: int, stop: int, with_subjects: bool = True) -> PointBuffer:
        """Return the samples of the frames from `start` to before `stop`, with only the fields that rendering needs."""
        if not self.has_points:
            self._raise_missing_data("no gaze samples")
        metadata, subjects = self.dataset.metadata, self.dataset.subjects if with_subjects else []
        path = metadata.locate_file(self.dataset.path, self.record.gaze_shard or "")
        points = read_clip_points(path, self.record.gaze_row_group, self.num_frames, metadata.cleaning, subjects)
        return points.select_frames(start, stop)

    def points(self) -> "pd.DataFrame":
        """Return a DataFrame with one row per gaze sample, in frame order, with the columns of `gaze/`."""
        return self.samples().to_pandas()

    def samples(self, columns: Iterable[str] | None = None, left_out: bool = False) -> pa.Table:
        """Read the clip's gaze samples.

        Args:
            columns: The names of the columns of `gaze/` to read. Defaults to all columns.
            left_out: Whether to read the samples of excluded trials instead. Defaults to False.

        Returns:
            An Arrow table with one row per sample, in frame order.
        """
        if not self.has_points:
            self._raise_missing_data("no gaze samples")
        names, shard = tuple(columns or schema.GAZE.names), self.record.gaze_shard or ""
        row_group = self.record.left_out_row_group if left_out else self.record.gaze_row_group
        if row_group is None:
            return schema.GAZE.empty_table().select(names)
        path = self.dataset.metadata.locate_file(
            self.dataset.path, schema.get_excluded_samples_path(shard) if left_out else shard
        )
        return read_gaze(path, row_group, names)

    def scanpaths(self) -> "dict[str, pd.DataFrame]":
        """Group the gaze samples into fixations, which requires `has_viewers`.

        Returns:
            For each subject with a fixation, a DataFrame with one row per fixation in time order: `subject`,
            `presentation`, `start_us`, `duration_us`, `first_frame`, `last_frame`, `num_samples`, the mean `x` and `y`,
            and `start_x`, `start_y`, `end_x` and `end_y`. Positions are fractions of the frame's width and height.
        """
        if not self.has_viewers:
            self._raise_missing_data("no gaze samples of individual subjects, and therefore no scanpaths")
        gap_times_us = self.record.get_column("gap_times_us")
        fixations = compute_fixations(self.samples(), self.dataset.sampling_rates_hz, gap_times_us).to_pandas()
        return {str(subject): rows.reset_index(drop=True) for subject, rows in fixations.groupby("subject")}

    def _render_maps(
        self, as_float: bool, frames: Iterable[int] | None, size: Size | None, settings: _MapSettings
    ) -> np.ndarray:
        frame_indices = self._resolve_frames(frames)
        if not self.has_points:
            self._check_precomputed_maps(settings)
            return self._read_precomputed_maps(frame_indices, self._resolve_size(size), as_float)
        renderer, pixels_by_frame = self._prepare_rendering(frame_indices, size, settings)
        maps = np.zeros((len(frame_indices), *renderer.size), np.float32 if as_float else np.uint8)
        render_map = renderer.render_float32 if as_float else renderer.render_uint8
        with disable_blas_threading():
            for gaze_map, (columns, rows) in zip(maps, pixels_by_frame, strict=True):
                render_map(columns, rows, gaze_map)
        return maps

    def _check_precomputed_maps(self, settings: _MapSettings) -> None:
        if not self.has_maps:
            self._raise_missing_data("no gaze")
        sigma_px, radius_px, subjects, fixations_only, window_ms = settings
        if any(value is not None for value in (sigma_px, radius_px, subjects)) or fixations_only or window_ms:
            self._raise_missing_data("no gaze samples, so its maps cannot be rendered with other settings")

    def _prepare_rendering(
        self, frames: np.ndarray, size: Size | None, settings: _MapSettings
    ) -> tuple[GazeMapRenderer, list[tuple[np.ndarray, np.ndarray]]]:
        """Return the renderer, and the columns and rows in clip pixels of the samples of each of `frames`."""
        sigma_px, radius_px, subjects, fixations_only, window_ms = settings
        cleaning = self.dataset.metadata.cleaning
        cleaning = cleaning if window_ms is None else replace(cleaning, window_ms=window_ms)
        window_radius = cleaning.get_window_radius(self.fps)
        fixations_only = cleaning.fixations_only if fixations_only is None else fixations_only
        kernel = self.dataset.metadata.parameters.kernel
        if sigma_px is not None or radius_px is not None:
            kernel = GaussianKernel(kernel.sigma_px if sigma_px is None else sigma_px, radius_px)
        renderer = GazeMapRenderer((self.height, self.width), kernel, self._resolve_size(size))
        points = self._select_points(frames, subjects, fixations_only, window_radius)
        columns, rows = renderer.to_clip_pixels(points.rows["x"], points.rows["y"])
        return renderer, [(columns[samples], rows[samples]) for samples in points.get_row_slices(frames, window_radius)]

    def _select_points(
        self, frames: np.ndarray, subjects: Collection[str] | None, fixations_only: bool, window_radius: int = 0
    ) -> PointBuffer:
        """Return the matching samples in the range that `frames` spans, widened by `window_radius` frames."""
        first, last = (int(frames.min()), int(frames.max())) if len(frames) else (0, 0)
        points = self.read_points(first - window_radius, last + window_radius + 1, subjects is not None)
        if subjects is not None:
            points = points.filter_rows(np.isin(points.rows["subject"], self.dataset.get_subject_indices(subjects)))
        return points.filter_rows(points.rows["fixation"]) if fixations_only else points

    @property
    def _precomputed_root(self) -> Path:
        return self.dataset.roots[self.record.stored_root or ""]

    def _read_precomputed_maps(self, frames: np.ndarray, size: Size, as_float: bool) -> np.ndarray:
        read_maps = precomputed_maps.read_float_maps if as_float else precomputed_maps.read_maps
        return read_maps(self._precomputed_root, self.record, frames, size)

    def _iter_precomputed_float_maps(self, frames: np.ndarray, size: Size) -> Iterator[np.ndarray]:
        return iter(self._read_precomputed_maps(frames, size, as_float=True))

    def _read_precomputed_fixations(self, frames: np.ndarray, size: Size) -> np.ndarray:
        return precomputed_maps.read_fixations(self._precomputed_root, self.record, frames, size)
