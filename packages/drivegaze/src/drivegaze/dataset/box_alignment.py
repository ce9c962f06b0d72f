"""Matching the boxes of annotation files to a dataset's clips, frame indices and coordinates."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from drivegaze.dataset.clip import Clip
from drivegaze.dataset.reader import Dataset
from drivegaze.dataset.schema import CLIP_BOXES
from drivegaze.formats.box_files import ClipBoxes, read_box_file
from drivegaze.formats.boxes import CORNER_COLUMNS
from drivegaze.formats.clip_ids import ClipIdResolver, derive_clip_id
from drivegaze.gaze.box_tracks import interpolate_tracks, link_boxes
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.video import Size
from drivegaze.video.images import list_image_names

UNKNOWN_KIND = "unknown"
_MAX_TRACK_GAP_S = 0.5
_MAX_OUTSIDE_FRACTION = 0.02
"""Annotation tools leave a few boxes outside the frame. A larger fraction indicates a resolution mismatch."""
_MAX_NORMALIZED_COORDINATE = 2


@dataclass(frozen=True)
class BoxReadOptions:
    """The arguments of `add_boxes` that specify how its annotation files are interpreted."""

    clip_id: str | None = None
    size: Size | None = None
    first_frame: int | None = None
    skip_unknown: bool = False


@dataclass
class AlignedBoxes:
    """The boxes read from annotation files, as `CLIP_BOXES` tables by clip id. `causal` is null if unspecified."""

    by_clip: dict[str, pa.Table] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class ClipNameResolver:
    """Finds a clip by its id, its file name, or the integers in its id in any format, such as MM-AU's `11_3380`."""

    def __init__(self, dataset: Dataset) -> None:
        clip_ids = [clip.clip_id for clip in dataset]
        self._resolver, self._ids_by_numbers = ClipIdResolver(clip_ids), defaultdict(list)
        for clip_id in clip_ids:
            if numbers := self._parse_numbers(clip_id):
                for key in {numbers, numbers[-1:]}:
                    self._ids_by_numbers[key].append(clip_id)

    @staticmethod
    def _parse_numbers(name: str) -> tuple[int, ...]:
        return tuple(map(int, re.split("[/_-]", name))) if re.fullmatch(r"\d{1,18}([/_-]\d{1,18})*", name) else ()

    def resolve_name(self, name: str, path: Path) -> str | None:
        """Return the id of the clip that `name` in the file `path` refers to, or None if there is none."""
        try:
            for candidate in (name, derive_clip_id(name)):
                if clip_id := self._resolver.resolve_name(candidate):
                    return clip_id
        except InputError:
            raise InputError(
                f"{path}: '{name}' could be several clips. Specify its full id, with its directories."
            ) from None
        matches = self._ids_by_numbers.get(self._parse_numbers(derive_clip_id(name)), [])
        return matches[0] if len(matches) == 1 else None


def read_aligned_boxes(dataset: Dataset, paths: Sequence[Path], options: BoxReadOptions) -> AlignedBoxes:
    """Read the files `paths`, and check every box against its clip in `dataset`. Raise InputError for any mismatch."""
    result, resolver, counts = AlignedBoxes(), ClipNameResolver(dataset), Counter[str]()
    parts_by_clip, unknown_names = defaultdict[str, list[ClipBoxes]](list), dict[str, Path]()
    for path in dict.fromkeys(map(Path.absolute, paths)):
        parts = read_box_file(path, result.notes)
        if not any(len(part.boxes) for part in parts):
            result.notes.append(f"{path} has no boxes.")
            continue
        if options.clip_id and len(names := {part.clip_names[0] for part in parts}) > 1:
            raise InputError(
                f"--clip needs a file with one clip, but {path} has {format_truncated_list(sorted(names))}."
            )
        is_zero_based = any(part.annotated_frames is not None and 0 in part.annotated_frames for part in parts)
        for part in parts:
            clip_names = [options.clip_id] if options.clip_id else part.clip_names
            if clip_id := next(filter(None, (resolver.resolve_name(name, path) for name in clip_names)), None):
                clip = dataset[clip_id]
                part = _to_frame_indices(part, clip, _get_first_frame(part, clip, options.first_frame, is_zero_based))
                parts_by_clip[clip_id].append(_to_fractions(part, clip, options.size, counts))
            else:
                unknown_names.setdefault(clip_names[-1], path)
    if unknown_names and not (options.skip_unknown and parts_by_clip):
        raise InputError(
            f"{next(iter(unknown_names.values()))} has boxes for clips that {dataset.path} does not have: "
            f"{format_truncated_list(unknown_names)}. Example clip ids: "
            f"{format_truncated_list((clip.clip_id for clip in dataset), 2)}. Name a file's clip with --clip, or skip "
            "the unknown clips of a larger collection with --skip-unknown."
        )
    if unknown_names:
        clip_count = format_count(len(unknown_names), "unknown clip")
        result.notes.append(f"Skipped the boxes of {clip_count}: {format_truncated_list(unknown_names)}.")
    for clip_id in sorted(parts_by_clip):
        if len(boxes := _build_tracks(parts_by_clip.pop(clip_id), dataset[clip_id], counts)):
            result.by_clip[clip_id] = boxes
    if paths and not result.by_clip:
        raise InputError(f"There are no boxes in {format_truncated_list(paths)}.")
    result.notes += [note.format(format_count(count, "box", "boxes")) for note, count in counts.items() if count]
    return result


def _get_first_frame(part: ClipBoxes, clip: Clip, requested_frame: int | None, is_zero_based: bool) -> int:
    if requested_frame is not None:
        return requested_frame
    if part.first_frame is not None:
        return part.first_frame
    if clip.video and clip.video.is_dir():
        first_name = next(iter(list_image_names(clip.video)), "")
        if numbers := re.findall(r"\d+", Path(first_name).stem):
            return int(numbers[-1])
    if is_zero_based:
        return 0
    raise InputError(
        f"{part.path} does not show whether its frame numbers start at 0 or at 1. Pass --first-frame 0 or "
        f"--first-frame 1, the number of the first frame of the clip '{clip.clip_id}'."
    )


def _to_frame_indices(part: ClipBoxes, clip: Clip, first_frame: int) -> ClipBoxes:
    frames, last_frame = part.boxes["frame"], first_frame + clip.num_frames - 1
    if len(invalid_frames := frames[(frames < first_frame) | (frames > last_frame)]):
        raise InputError(
            f"{part.path} has a box on frame {invalid_frames[0]}, but the clip '{clip.clip_id}' has frames "
            f"{first_frame} to {last_frame}. If the file's frame numbering differs, pass --first-frame."
        )
    frames -= first_frame
    return (
        part if part.annotated_frames is None else replace(part, annotated_frames=part.annotated_frames - first_frame)
    )


def _to_fractions(part: ClipBoxes, clip: Clip, requested_size: Size | None, counts: Counter[str]) -> ClipBoxes:
    """Convert pixels to fractions, and crop the boxes at the frame's edges."""
    if not (part.is_in_pixels and len(part.boxes)):
        return part
    if not (size := requested_size or part.size or (clip.video and (clip.height, clip.width))) or min(size) <= 0:
        raise InputError(
            f"{part.path} is in pixels, but the size of the frames of '{clip.clip_id}' is unknown. Pass --size."
        )
    (height, width), corners = size, _get_corners(part.boxes)
    source = f"{part.path}: the clip '{clip.clip_id}'"
    is_invalid = ~np.isfinite(corners).all(axis=1) | (corners[:, 2:] < corners[:, :2]).any(axis=1)
    if is_invalid.any():
        raise InputError(
            f"{source} has the edges {corners[is_invalid][0].tolist()}; expected finite x0 <= x1 and y0 <= y1."
        )
    if corners.max() <= _MAX_NORMALIZED_COORDINATE:
        raise InputError(
            f"{source} has coordinates up to {corners.max():g}, but this format is in pixels, not fractions."
        )
    fractions = corners / (width, height, width, height)
    is_outside = (fractions[:, :2] > 1).any(axis=1) | (fractions[:, 2:] < 0).any(axis=1)
    if is_outside.mean() > _MAX_OUTSIDE_FRACTION:
        raise InputError(
            f"{source} has {is_outside.sum():,} of its {format_count(len(corners), 'box', 'boxes')} outside a frame of "
            f"{width}x{height} pixels, such as {corners[is_outside][0].tolist()}. If they were drawn at another "
            "resolution, pass it with --size."
        )
    fractions = fractions.clip(0, 1).astype(np.float32)
    for name, values in zip(CORNER_COLUMNS, fractions.T, strict=True):
        part.boxes[name] = values
    has_area = (fractions[:, 2:] > fractions[:, :2]).all(axis=1)
    counts["Skipped {} without any area inside the frame."] += int((~has_area).sum())
    return replace(part, boxes=part.boxes[has_area])


def _build_tracks(parts: list[ClipBoxes], clip: Clip, counts: Counter[str]) -> pa.Table:
    """Return all boxes of a clip with the schema `CLIP_BOXES`, each in a track that has one kind and causal flag."""
    boxes = np.concatenate([part.boxes for part in parts])
    boxes = boxes[np.lexsort([boxes[name] for name in (*reversed(CORNER_COLUMNS), "frame")])]
    max_gap = max(round(_MAX_TRACK_GAP_S * clip.fps), 1)
    if (is_untracked := boxes["object"] == "").any():
        untracked = boxes[is_untracked]
        tracks = link_boxes(untracked["frame"], untracked["kind"], _get_corners(untracked), max_gap)
        boxes["object"][is_untracked] = [f"linked-{track}" for track in tracks.tolist()]
        counts["Linked {} without a track id into tracks by their overlap."] += len(untracked)
    object_ids, tracks = np.unique(boxes["object"].astype(str), return_inverse=True)
    _, first_rows, row_counts = np.unique(
        boxes["frame"] * len(object_ids) + tracks, return_index=True, return_counts=True
    )
    if len(duplicates := boxes[first_rows[row_counts > 1]]):
        raise InputError(
            f"{format_truncated_list(dict.fromkeys(part.path for part in parts))}: the object "
            f"'{duplicates['object'][0]}' of the clip '{clip.clip_id}' has several boxes on the frame with index "
            f"{duplicates['frame'][0]}. Give each object its own id."
        )
    kinds, flags = _get_track_labels(boxes, tracks, len(object_ids), clip.record.entity)
    frames, corners = boxes["frame"], _get_corners(boxes)
    if sparse_frames := [part.annotated_frames for part in parts if part.annotated_frames is not None]:
        annotated_frames = np.unique(np.concatenate([frames, *sparse_frames]))
        rows, new_frames, new_corners = interpolate_tracks(frames, tracks, corners, annotated_frames, max_gap)
        frames, tracks, corners = map(
            np.concatenate, [(frames, new_frames), (tracks, tracks[rows]), (corners, new_corners)]
        )
        counts["Interpolated {} on the frames between annotated frames."] += len(rows)
    order = np.lexsort((tracks, frames))
    labels = (pa.array(object_ids.tolist(), pa.string()), pa.array(kinds, pa.string()), pa.array(flags, pa.bool_()))
    columns = [frames[order], *(values.take(tracks[order]) for values in labels), *corners[order].astype(np.float32).T]
    return pa.table(columns, schema=CLIP_BOXES)


def _get_track_labels(
    boxes: np.ndarray, tracks: np.ndarray, track_count: int, entity: str | None
) -> tuple[list[str], list[bool | None]]:
    """Return each track's most frequent kind, and whether any of its boxes is causal."""
    kinds = [""] * track_count
    flags: list[bool | None] = [None] * track_count
    for (track, kind), _ in Counter(zip(tracks.tolist(), boxes["kind"], strict=True)).most_common():
        kinds[track] = kinds[track] or kind
    for track, flag in set(zip(tracks.tolist(), boxes["causal"], strict=True)):
        if flag is not None:
            flags[track] = flags[track] or flag
    return [kind or (flag and entity) or UNKNOWN_KIND for kind, flag in zip(kinds, flags, strict=True)], flags


def _get_corners(boxes: np.ndarray) -> np.ndarray:
    return np.column_stack([boxes[name] for name in CORNER_COLUMNS])
