"""The saved predictions of one attention model, as maps that can be drawn."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from drivegaze.dataset.clip import Clip
from drivegaze.dataset.predictions import AmbiguousNumberingError, SavedMaps, find_predictions
from drivegaze.dataset.reader import Dataset
from drivegaze.gaze.map_arrays import exponentiate_log_density, is_density, is_finite
from drivegaze.report.drawing import quantize_map
from drivegaze.utils.arguments import check_type
from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.utils.files import PathLike
from drivegaze.video import Size

MAX_NAME_LENGTH = 60


@dataclass(frozen=True)
class PredictionSource:
    """A directory of predictions with its format options, which `data_specs/predictions.md` defines.

    Args:
        path: The directory.
        first_number: The number in the file name of the map for a clip's first frame. By default it is inferred.
        start: The zero-based frame index of the first map in a video or array. By default the maps must cover the clip.
        step: The number of frames between consecutive maps in a video or array. The default is 1.
        log_density: Whether the maps are log densities or logits. The default, None, treats them as densities and
            rejects maps whose negative values suggest logits.
    """

    path: PathLike
    first_number: int | None = None
    start: int | None = None
    step: int | None = None
    log_density: bool | None = None
    split: ClassVar[None] = None

    def __post_init__(self) -> None:
        check_type("path", self.path, PathLike)
        check_type("log_density", self.log_density, bool | None)
        for name, minimum in {"first_number": -np.inf, "start": 0, "step": 1}.items():
            check_type(name, value := getattr(self, name), int | None)
            if value is not None and value < minimum:
                raise InputError(f"--{name} must be at least {minimum}, got {value}.")


@dataclass(frozen=True)
class ClipPrediction:
    """The `maps` that the model called `name` predicted for one clip."""

    name: str
    maps: SavedMaps
    log_density: bool | None

    def iter_maps(self, frames: np.ndarray, size: Size) -> Iterator[np.ndarray | None]:
        """Yield a uint8 map of `size` for each of the increasing `frames`, or None if it is missing or corrupt."""
        is_predicted = np.isin(frames, self.maps.frames)
        images = self.maps.read(self.maps.frames.searchsorted(frames[is_predicted]))
        for frame, has_map in zip(frames.tolist(), is_predicted, strict=True):
            image = next(images) if has_map else None
            if image is not None and self.log_density:
                image = exponentiate_log_density(image)
            if image is None or not is_finite(image):
                yield None
            elif self.log_density is None and not is_density(image.min(), image.max()):
                raise InputError(
                    f"{self.maps.path}: the map for frame {frame} has values from {image.min():.3g} to "
                    f"{image.max():.3g}, so it is not a density. Specify --log-density '{self.name}' for logits or log "
                    f"densities, or --no-log-density '{self.name}' to subtract each map's minimum."
                )
            else:
                yield quantize_map(image, size)


def find_clip_predictions(
    name: str, source: PathLike | PredictionSource, dataset: Dataset, clips: Sequence[Clip]
) -> dict[str, ClipPrediction]:
    """Return the predictions of the model called `name` by clip id. Raise if any of `clips` has none."""
    if not isinstance(name, str) or not 0 < len(name.strip()) <= MAX_NAME_LENGTH:
        raise InputError(f"A model's name must be a string of 1 to {MAX_NAME_LENGTH} characters, got {name!r:.80}.")
    source = source if isinstance(source, PredictionSource) else PredictionSource(source)
    try:
        index = find_predictions(Path(source.path), dataset, clips, source)
    except AmbiguousNumberingError:  # the files of other clips may determine the numbering, as they do for scoring
        index = find_predictions(Path(source.path), dataset, list(dataset), source)
    if missing_ids := [clip.clip_id for clip in clips if clip.clip_id not in index.maps_by_clip]:
        raise InputError(f"{source.path} has no prediction for {format_truncated_list(missing_ids)}.")
    return {clip.clip_id: ClipPrediction(name, index.maps_by_clip[clip.clip_id], source.log_density) for clip in clips}
