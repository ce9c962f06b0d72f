"""The regions that a command receives: a box, a table of boxes, masks, a dataset's gaze, or a target to track."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import numpy as np

from drivegaze.dataset.clip import Clip
from drivegaze.formats.boxes import BOX_FORMAT_HINT, is_valid_box, read_boxes
from drivegaze.formats.clip_ids import ClipIdResolver, derive_clip_id, find_clips
from drivegaze.formats.masks import compute_mask_digest, is_image_file, read_masks
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import PathLike, compute_digest
from drivegaze.video import count_frames, iter_frames
from drivegaze.video.images import list_image_names
from vidsyn.entity_boxes import rasterize_track
from vidsyn.generation.regions import RegionBuilder
from vidsyn.generation.sources import Source, SourceWindow
from vidsyn.tracking import TargetTracker, parse_target


class RegionSpec(NamedTuple):
    """The region of one video, which is rendered only when the video is generated."""

    digest: str
    render: Callable[[RegionBuilder, slice], np.ndarray]
    """Returns the region of a slice of the video's frames, which has the builder's shape."""
    v1_digest: str = ""
    """The digest that earlier releases stored in the manifest, or empty if it equals `digest`."""


class RegionSource(Protocol):
    """Provides the region of each source window."""

    @property
    def origin(self) -> Literal["box", "mask", "gaze", "track"]: ...

    def get_spec(self, source: Source, window: SourceWindow) -> RegionSpec:
        """Return the region of `window`, or raise an `InputError` if `source` has none."""


def open_region_source(
    sources: Sequence[Source],
    box: Sequence[float] | PathLike | None,
    mask: PathLike | None,
    gaze: bool,
    tracks: TrackRegions | None = None,
) -> RegionSource | None:
    """Return the provider for the one region option that is specified, or None if there is none."""
    if sum([box is not None, mask is not None, gaze, tracks is not None]) > 1:
        raise InputError("Pass only one of --track, --box, --mask and --gaze.")
    if isinstance(box, str | Path) and Path(box).is_file():
        return _BoxTableRegions(Path(box), sources)
    if box is not None:
        return _FixedBoxRegions(box)
    if mask is not None:
        return _MaskRegions(Path(mask), sources)
    return _GazeRegions() if gaze else tracks


class _FixedBoxRegions:
    origin: Literal["box"] = "box"

    def __init__(self, box: Sequence[float] | PathLike) -> None:
        self._corners: list[float] = []
        with suppress(ValueError, TypeError):
            self._corners = list(map(float, str(box).split(",") if isinstance(box, str | Path) else box))
        if not is_valid_box(self._corners):
            raise InputError(f"--box {box} is neither a file nor a box. Expected {BOX_FORMAT_HINT}.")

    def get_spec(self, source: Source, window: SourceWindow) -> RegionSpec:
        frame_boxes = [[self._corners]] * len(window.frame_indices)
        return RegionSpec(compute_digest(frame_boxes), lambda builder, _: builder.build_from_box(self._corners))


class _BoxTableRegions:
    origin: Literal["box"] = "box"

    def __init__(self, path: Path, sources: Sequence[Source]) -> None:
        self._boxes = read_boxes(path, ClipIdResolver(source.name for source in sources))

    def get_spec(self, source: Source, window: SourceWindow) -> RegionSpec:
        indices = window.frame_indices
        if not any(frame_boxes := self._boxes.get_frame_boxes(source.name, indices)):
            raise InputError(f"--box has no box for frames {indices[0]} to {indices[-1]}")
        render_track = _create_track_renderer(lambda builder: builder.fit_frame_boxes(frame_boxes))

        def render_region(builder: RegionBuilder, frames: slice) -> np.ndarray:
            if builder.is_mask_conditioned:
                return render_track(builder, frames)
            return builder.build_from_frame_boxes(frame_boxes[frames])

        return RegionSpec(compute_digest(frame_boxes), render_region)


class _MaskRegions:
    """One mask for all sources, or a directory that has a mask under each source's name."""

    origin: Literal["mask"] = "mask"

    def __init__(self, path: Path, sources: Sequence[Source]) -> None:
        if not path.exists():
            raise InputError(f"--mask {path} does not exist.")
        masks = {}
        if path.is_dir():
            masks = {
                derive_clip_id(file.relative_to(path).as_posix()): file
                for file in path.rglob("*")
                if is_image_file(file)
            }
            with suppress(InputError):  # The directory may contain only single images.
                masks |= find_clips(path)
        self._path = path
        self._masks_by_name = {source.name: masks[source.name] for source in sources if source.name in masks}
        self._is_shared = not self._masks_by_name and (path.is_file() or bool(list_image_names(path)))
        if not self._masks_by_name and not self._is_shared:
            raise InputError(f"--mask {path} contains neither images nor a mask under any source's name.")
        if self._is_shared:
            try:
                next(read_masks(path, [0]))
            except InputError as error:
                raise InputError(f"--mask {error}") from None

    def get_spec(self, source: Source, window: SourceWindow) -> RegionSpec:
        if (path := self._path if self._is_shared else self._masks_by_name.get(source.name)) is None:
            raise InputError(f"--mask {self._path} contains no mask named after this source")
        window_count, source_count = len(window.frame_indices), count_frames(window.video)
        mask_count = window_count if is_image_file(path) else count_frames(path)
        if mask_count not in (window_count, source_count):
            raise InputError(
                f"--mask {path} has {mask_count} frames; expected one image, "
                f"the window's {window_count} or all {source_count}"
            )
        indices = window.frame_indices if mask_count == source_count else list(range(window_count))
        return RegionSpec(
            compute_mask_digest(path, indices),
            lambda builder, frames: builder.build_from_mask(list(read_masks(path, indices[frames]))),
        )


class _GazeRegions:
    origin: Literal["gaze"] = "gaze"

    def get_spec(self, source: Source, window: SourceWindow) -> RegionSpec:
        clip = _get_gaze_clip(source, "--gaze")
        return RegionSpec(
            _compute_gaze_digest(clip, window),
            lambda builder, frames: builder.build_from_gaze(clip.maps(window.frame_indices[frames], builder.shape[1:])),
            v1_digest=compute_digest(clip.dataset.metadata.revision),
        )


class TrackRegions:
    """Stabilized bounding boxes around a tracked target. Call `compute_track` before rendering a region."""

    def __init__(self, target: str | Sequence[float], tracker: str | None, detector: str | None) -> None:
        self.target, self._tracker_name, self._detector_name = parse_target(target, "--track"), tracker, detector
        # vidsyn-eval flags regions derived from gaze, because its affordance metric (Afd) uses the same gaze.
        self.origin: Literal["gaze", "track"] = "gaze" if self.target.kind == "gaze" else "track"
        self._tracks: dict[tuple[Path, tuple[int, ...]], np.ndarray] = {}

    def get_spec(self, source: Source, window: SourceWindow) -> RegionSpec:
        is_gaze = self.target.kind == "gaze"
        gaze_digest = _compute_gaze_digest(_get_gaze_clip(source, "--track gaze"), window) if is_gaze else None
        key = window.video, tuple(window.frame_indices)
        return RegionSpec(
            compute_digest(self.target.key, gaze_digest, self._tracker_name, self._detector_name),
            _create_track_renderer(lambda builder: builder.fit_track(self._tracks[key])),
        )

    def create_tracker(self, device: str) -> TargetTracker:
        """Create the tracker for `compute_track` on `device`."""
        return TargetTracker(tracker=self._tracker_name, detector=self._detector_name, device=device)

    def compute_track(self, tracker: TargetTracker, source: Source, window: SourceWindow) -> None:
        """Track the target through `window`, once for all videos that share the window."""
        if (key := (window.video, tuple(indices := window.frame_indices))) in self._tracks:
            return

        @lru_cache(maxsize=1)
        def read_frame(index: int) -> np.ndarray:
            [frame] = iter_frames(window.video, [indices[index]], keep_open=True)
            return frame

        def read_gaze_map(index: int) -> np.ndarray:
            return _get_gaze_clip(source, "--track gaze").maps([indices[index]], frame_size)[0]

        frame_size = read_frame(0).shape[:2]
        self._tracks[key] = tracker.track_window(read_frame, range(len(indices)), self.target, read_gaze_map).boxes


def _create_track_renderer(
    fit_track: Callable[[RegionBuilder], np.ndarray],
) -> Callable[[RegionBuilder, slice], np.ndarray]:
    """Return a `RegionSpec.render` that fits the video's track once, and rasterizes each window's part of it."""
    tracks: list[np.ndarray] = []

    def render_track(builder: RegionBuilder, frames: slice) -> np.ndarray:
        tracks[:] = tracks or [fit_track(builder)]
        return rasterize_track(tracks[0][frames], builder.shape[1:])

    return render_track


def _get_gaze_clip(source: Source, option: str) -> Clip:
    if not isinstance(source.origin, Clip) or not source.origin.has_gaze:
        raise InputError(f"the source has no gaze; {option} needs a dataset with gaze")
    return source.origin


def _compute_gaze_digest(clip: Clip, window: SourceWindow) -> str:
    """Identify the window's gaze by its maps, so that a change elsewhere in the dataset does not prevent resuming."""
    return compute_digest(clip.maps(window.frame_indices, (36, 64)).tobytes())
