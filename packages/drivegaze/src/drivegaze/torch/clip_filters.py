"""Selecting the clips that `GazeClips` loads, and the reasons for excluding the others."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from drivegaze.dataset.clip import Clip
from drivegaze.dataset.reader import Dataset
from drivegaze.packs.reader import Pack
from drivegaze.packs.schema import is_pack
from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.utils.exclusions import Exclusion
from drivegaze.utils.files import PathLike

DatasetSource = PathLike | Dataset
FilterValues = str | int | Collection[str | int]


class ClipExclusionReason(Enum):
    """The reason why a clip yields no item. Programs compare the values, which appear in `GazeClips.left_out`."""

    NO_VIDEO = "no video"
    NO_GAZE = "no gaze"
    MISSING_FILES = "files have gone"
    NOT_PACKED = "not packed"
    NO_SELECTED_SUBJECT = "not viewed by these subjects"
    TOO_SHORT = "too short"
    UNREADABLE = "unreadable"
    NO_COLLISION_FRAME = "no collision frame"
    NO_COLLISION_WINDOW = "no window fits round the collision"
    EMPTY_MAPS = "only empty maps"
    MISSING_MAPS = "every window lacks a map"


EXCLUSION_HINTS = {
    ClipExclusionReason.NO_VIDEO.value: "Build with --clips or import with the videos, or pass video=False.",
    ClipExclusionReason.NO_GAZE.value: "Pass gaze=False to load only the videos.",
    ClipExclusionReason.MISSING_FILES.value: "If the files moved, pass drivegaze.open(path, roots=...) as the dataset.",
}


class ExcludedClip(NamedTuple):
    """An entry of `GazeClips.left_out`. `reason` is the value of a `ClipExclusionReason`."""

    dataset: str
    clip_id: str
    reason: str


def open_datasets(sources: DatasetSource | Sequence[DatasetSource]) -> list[Dataset]:
    """Open one or several datasets or packs, each specified as a path or already open."""
    datasets = [
        source if isinstance(source, Dataset) else (Pack if is_pack(source) else Dataset)(source)
        for source in (sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources])
    ]
    if not datasets or len({dataset.path for dataset in datasets}) < len(datasets):
        paths = format_truncated_list(dataset.path for dataset in datasets)
        raise InputError(f"`dataset` must contain at least one dataset and no duplicates, got [{paths}].")
    return datasets


def get_unique_names(datasets: list[Dataset]) -> list[str]:
    """Return the directory name of each dataset, or its full path if another dataset has the same name."""
    names = [dataset.name for dataset in datasets]
    return [dataset.name if names.count(dataset.name) == 1 else str(dataset.path) for dataset in datasets]


def filter_clips(datasets: list[Dataset], filters: Mapping[str, FilterValues | None]) -> list[list[Clip]]:
    """Return the clips of each dataset that match all `filters`, which maps column names to their allowed values."""
    matches = all_clips = [list(dataset) for dataset in datasets]
    for column, values in filters.items():
        if values is None or (column == "split" and str(values).lower() == "all"):
            continue
        for dataset in datasets if column == "split" else ():
            dataset.check_has_splits(values)
        available = {clip.record.get_column(column) for clips in all_clips for clip in clips} - {None}
        requested = _resolve_values(values, available, column, datasets)
        matches = [[clip for clip in clips if clip.record.get_column(column) in requested] for clips in matches]
    return matches


def _resolve_values(values: FilterValues, available: set[str], column: str, datasets: list[Dataset]) -> set[str]:
    """Return the members of `available` that match `values`, or raise `InputError` for an unknown value.

    Matching is case-insensitive, except that an exact match of a subject or clip id takes precedence.
    """
    variants: dict[str, set[str]] = {}
    for name in available:
        variants.setdefault(name.casefold(), set()).add(name)
    names = list(map(str, values if isinstance(values, Iterable) and not isinstance(values, str) else [values]))
    if not names:
        raise InputError(f"The filter for {column} is empty. Pass at least one value, or None to select all.")
    if unknown_names := [repr(name) for name in names if name.casefold() not in variants]:
        raise InputError(
            f"{format_truncated_list(dataset.path for dataset in datasets)}: there is no {column} "
            f"{format_truncated_list(unknown_names)}. "
            f"Available values: {format_truncated_list(sorted(available), 60) or 'none'}."
        )
    is_id = column in ("subject", "clip_id")
    return set().union(*({name} if is_id and name in available else variants[name.casefold()] for name in names))


def select_subjects(datasets: list[Dataset], subjects: FilterValues | None) -> list[list[str] | None]:
    """Return for each dataset those of `subjects` that it contains, or None if all subjects are selected."""
    if subjects is None:
        return [None] * len(datasets)
    available = {subject for dataset in datasets for subject in dataset.subjects}
    requested = _resolve_values(subjects, available, "subject", datasets)
    return [sorted(requested.intersection(dataset.subjects)) for dataset in datasets]


def find_exclusion(clip: Clip, needs_video: bool, needs_gaze: bool, allowed_ids: set[str] | None) -> Exclusion | None:
    """Return an exclusion if `clip` is missing required data, or else None.

    `allowed_ids` holds the ids of the clips that have gaze of the selected subjects, or is None to allow all clips.
    """
    if needs_video and not clip.record.video:
        return Exclusion(clip.clip_id, ClipExclusionReason.NO_VIDEO)
    if needs_gaze and not clip.has_gaze:
        return Exclusion(clip.clip_id, ClipExclusionReason.NO_GAZE)
    if allowed_ids is not None and clip.clip_id not in allowed_ids:
        return Exclusion(clip.clip_id, ClipExclusionReason.NO_SELECTED_SUBJECT)
    has_missing_files = clip.find_missing_files(needs_video, needs_gaze)
    return Exclusion(clip.clip_id, ClipExclusionReason.MISSING_FILES) if has_missing_files else None


def format_exclusions(excluded_clips: list[ExcludedClip]) -> str:
    """List the first few clip ids for each dataset and reason on one line."""
    ids_by_reason: dict[str, list[str]] = {}
    for clip in excluded_clips:
        ids_by_reason.setdefault(f"{clip.dataset}, {clip.reason}", []).append(clip.clip_id)
    return "; ".join(f"{reason}: {format_truncated_list(clip_ids, 3)}" for reason, clip_ids in ids_by_reason.items())
