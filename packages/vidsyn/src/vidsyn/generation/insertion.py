"""Requests that insert a road user into normal driving, and the path that each video gives it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError

from drivegaze.formats.boxes import read_boxes
from drivegaze.formats.clip_ids import ClipIdResolver
from drivegaze.formats.prompts import get_entity_category
from drivegaze.utils.errors import InputError, format_validation_error
from drivegaze.utils.files import compute_digest
from drivegaze.video import read_video_info
from vidsyn.entity_boxes import DIMENSIONS
from vidsyn.generation.sources import SourceWindow
from vidsyn.generation.trajectories import (
    TRAJECTORY_BEHAVIORS,
    RoadGeometry,
    interpolate_key_frames,
    project_maneuver,
    sample_maneuver,
)
from vidsyn.generation.vanishing_point import estimate_vanishing_point
lazy from drivegaze.synthetic.scenario import format_accident_prompt

TABLE_TRAJECTORY = "table"
_MIN_VISIBLE_FRAMES = 4

KeyFrames = tuple[tuple[int, tuple[float, ...]], ...]


class EntityPath(NamedTuple):
    """The requested track (frames, 4) of one video, and the index of the frame in which it hits the ego-car."""

    track: np.ndarray
    collision_frame: int


@dataclass(frozen=True)
class Insertion:
    """A road user to insert along a named `trajectory`, or through `key_frames`: source frame indices with boxes."""

    category: str
    trajectory: str
    geometry: RoadGeometry
    key_frames: KeyFrames = ()

    @property
    def digest(self) -> str:
        return compute_digest(self.category, self.trajectory, self.key_frames or self.geometry.model_dump_json())

    @property
    def last_key_frame(self) -> int | None:
        return self.key_frames[-1][0] if self.key_frames else None

    @property
    def prompt(self) -> str:
        if self.trajectory == TABLE_TRAJECTORY:
            return f"the ego-car hits the {self.category}"
        return format_accident_prompt(self.category, TRAJECTORY_BEHAVIORS[self.trajectory])

    def create_path(
        self, window: SourceWindow, seed: int, attempt: int = 1, estimates_geometry: bool = True
    ) -> EntityPath:
        """Return the path in `window`, or raise an `InputError` if the road user would not be seen."""
        indices = np.array(window.frame_indices)
        if self.trajectory == TABLE_TRAJECTORY:
            if not self.key_frames:
                raise InputError("the --trajectory table has no row for it")
            frames, boxes = map(np.array, zip(*self.key_frames, strict=True))
            if not indices[0] < frames[-1] <= indices[-1]:
                raise InputError(
                    f"its last key frame, {frames[-1]}, is the collision and must follow the window's first frame, "
                    f"{indices[0]}, and not exceed its last, {indices[-1]}"
                )
            return EntityPath(interpolate_key_frames(frames, boxes, indices), int(indices.searchsorted(frames[-1])))
        geometry = complete_geometry(self.geometry, window) if estimates_geometry else self.geometry
        info, rng = read_video_info(window.video), np.random.default_rng([seed, attempt])
        time_to_collision_s = np.arange(len(indices))[::-1] / window.fps
        maneuver = sample_maneuver(self.trajectory, self.category, time_to_collision_s, geometry, rng)
        track = project_maneuver(maneuver, self.category, geometry, (info.height, info.width))
        if np.isnan(track[-_MIN_VISIBLE_FRAMES:]).any():
            raise InputError(
                f"the {self.category} of the trajectory {self.trajectory} is outside the frame just before the "
                "collision; check --horizon, --heading, --camera-height, --fov and --ego-speed"
            )
        return EntityPath(track, len(indices) - 1)


def parse_geometry(values: Mapping[str, Any] | None) -> RoadGeometry:
    """Validate the fields of `RoadGeometry`, of which None selects the default."""
    try:
        return RoadGeometry(**{name: value for name, value in (values or {}).items() if value is not None})
    except ValidationError as error:
        raise InputError(f"The road geometry is invalid: {format_validation_error(error)}.") from None


def complete_geometry(geometry: RoadGeometry, window: SourceWindow) -> RoadGeometry:
    """Estimate an unspecified horizon and heading from the source of `window`, where that is possible."""
    if geometry.horizon is not None and geometry.heading is not None:
        return geometry
    if (point := estimate_vanishing_point(window.video, window.frame_indices[-1])) is None:
        return geometry
    estimates = zip(("heading", "horizon"), point, strict=True)
    return geometry.model_copy(update={name: value for name, value in estimates if getattr(geometry, name) is None})


def assign_insertions(
    source_names: Sequence[str], nouns: Sequence[str], trajectories: Sequence[Path], geometry: RoadGeometry
) -> list[Insertion]:
    """Return one insertion per source, or per combination if there are more, for the sources in turn.

    Consecutive insertions differ in both category and trajectory, so that a short list is balanced too.
    """
    names = [str(trajectory).strip().lower().replace("_", "-") for trajectory in trajectories or TRAJECTORY_BEHAVIORS]
    categories = list(dict.fromkeys(get_entity_category(noun) or noun.strip() for noun in nouns))
    if not all(categories):
        raise InputError(f"--insert must name a road user: {', '.join(DIMENSIONS)}.")
    key_frames = None
    if len(trajectories) == 1 and names[0] not in TRAJECTORY_BEHAVIORS and trajectories[0].is_file():
        if geometry != RoadGeometry():
            raise InputError("The camera and speed options apply to a named --trajectory, not to a table of boxes.")
        key_frames, names = _read_key_frames(trajectories[0], source_names), [TABLE_TRAJECTORY]
    elif unknown_names := [name for name in names if name not in TRAJECTORY_BEHAVIORS]:
        raise InputError(
            f"--trajectory must be one table of boxes, or any of {', '.join(TRAJECTORY_BEHAVIORS)}, "
            f"got '{trajectories[names.index(unknown_names[0])]}'."
        )
    elif unknown_categories := [category for category in categories if category not in DIMENSIONS]:
        raise InputError(
            f"A named --trajectory needs the size of its road user, so --insert must be {', '.join(DIMENSIONS)}, "
            f"got '{unknown_categories[0]}'. For anything else, pass a table of boxes."
        )
    names = list(dict.fromkeys(names))
    period, insertions = math.lcm(len(categories), len(names)), []
    combination_count = len(categories) * len(names)
    for index in range(max(len(source_names), combination_count)):
        name = names[(index + index // period) % len(names)]
        insertion = Insertion(categories[index % len(categories)], name, geometry)
        source_name = source_names[index % len(source_names)]
        insertions.append(replace(insertion, key_frames=key_frames[source_name]) if key_frames else insertion)
    return insertions


def _read_key_frames(path: Path, source_names: Sequence[str]) -> dict[str, KeyFrames]:
    """Return each source's key frames in ascending order. They are empty for a source without a row."""
    table = read_boxes(path, ClipIdResolver(source_names)).by_clip_and_frame
    boxes_by_clip: dict[str | None, dict[int, tuple[float, ...]]] = {}
    for (clip_id, frame), boxes in table.items():
        if frame is None:
            raise InputError(f"{path} has a box without a `frame`. A trajectory needs the frame of each box.")
        if len(set(map(tuple, boxes))) > 1:
            raise InputError(f"{path} has {len(boxes)} boxes for frame {frame}. A trajectory needs one per key frame.")
        boxes_by_clip.setdefault(clip_id, {})[frame] = tuple(boxes[0])
    default = boxes_by_clip.get(None, {})
    return {name: tuple(sorted(boxes_by_clip.get(name, default).items())) for name in source_names}
