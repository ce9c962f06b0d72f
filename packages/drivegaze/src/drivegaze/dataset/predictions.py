"""Discovery of an attention model's saved maps, and their assignment to clips and frames."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np

from drivegaze.dataset.clip import Clip
from drivegaze.dataset.reader import Dataset
from drivegaze.formats.clip_ids import ClipIdResolver
from drivegaze.gaze.map_arrays import as_map, extract_grayscale
from drivegaze.utils.error_collection import map_collecting_errors
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.utils.files import escape_path, walk_directories
from drivegaze.video import IMAGE_SUFFIXES, VIDEO_SUFFIXES, iter_frames, read_video_info

_LAYOUTS = "<clip_id>/000000.png, <clip_id>/maps/000000.png, <clip_id>.mp4 or <clip_id>.npy"


class AmbiguousNumberingError(InputError):
    """The names of the files do not determine the number of a clip's first frame."""


class PredictionSettings(Protocol):
    """The settings that assign frame indices to maps, as `data_specs/predictions.md` defines them."""

    @property
    def first_number(self) -> int | None: ...
    @property
    def start(self) -> int | None: ...
    @property
    def step(self) -> int | None: ...
    @property
    def split(self) -> str | None:
        """The split that the clips were selected by, for error messages, or None."""


@dataclass(frozen=True)
class SavedMaps:
    """The maps for the increasing frame indices `frames` of one clip.

    `path` is a directory with one of `file_names` per frame, or a video or array that is read from index `offset`.
    """

    path: Path
    frames: np.ndarray
    file_names: tuple[str, ...] = ()
    offset: int = 0

    def select_range(self, start: int, stop: int) -> "SavedMaps":
        """Return the maps for `frames[start:stop]`."""
        return SavedMaps(self.path, self.frames[start:stop], self.file_names[start:stop], self.offset + start)

    def read(self, positions: np.ndarray | None = None) -> Iterator[np.ndarray | None]:
        """Yield the map (height, width) for each of `frames[positions]`, by default all, or None if it is corrupt."""
        positions = np.arange(len(self.frames)) if positions is None else positions
        indices = positions + self.offset
        if self.file_names:
            yield from (_read_map_file(self.path / self.file_names[position]) for position in positions)
        elif _is_array(self.path):
            stack = _open_array(self.path)
            yield from (as_map(stack[index], f"{self.path}: each frame") for index in indices)
        else:
            for image in _decode_video(self.path, indices):
                yield None if image is None else _convert_image(image, self.path)


@dataclass(frozen=True)
class PredictionIndex:
    """The contents of a directory of predictions."""

    maps_by_clip: dict[str, SavedMaps]
    unknown_names: list[str]
    """The predictions that match no clip of the dataset."""
    unrequested_ids: set[str]
    """The clips of the dataset that have predictions but were not requested."""


def find_predictions(
    root: Path, dataset: Dataset, clips: Sequence[Clip], settings: PredictionSettings
) -> PredictionIndex:
    """Find the predictions for `clips` in the directory `root`, and assign a frame index to each map."""
    if not root.is_dir():
        raise InputError(f"{root} is not a directory. Expected a directory that contains {_LAYOUTS}.")
    find_clip_id, requested_ids = _create_clip_finder(dataset), [clip.clip_id for clip in clips]
    locations: dict[str, tuple[Path, list[str]]] = {}
    unknown_names = []
    for name, path, file_names in _iter_candidates(root, find_clip_id):
        if (clip_id := find_clip_id(name)) is None:
            unknown_names.append(name)
        elif locations.setdefault(clip_id, (path, file_names))[0] != path:
            raise InputError(f"{locations[clip_id][0]} and {path} are both for the clip '{clip_id}'. Keep one.")
    predicted_clips = [clip for clip in clips if clip.clip_id in locations]
    if not predicted_clips:
        contents = format_truncated_list([*locations, *unknown_names], 3) or "no maps"
        selection = f" of --split {settings.split}" if settings.split else ""
        raise InputError(
            f"{root} has no prediction for the {format_count(len(clips), 'clip')}{selection} "
            f"({format_truncated_list(requested_ids, 3)}); it contains {contents}. Expected {_LAYOUTS}."
        )

    def index_maps(clip: Clip) -> SavedMaps:
        path, file_names = locations[clip.clip_id]
        return _index_files(path, file_names, clip) if file_names else _index_stack(path, clip, settings)

    saved = dict(
        zip(predicted_clips, map_collecting_errors(index_maps, predicted_clips, "Checking predictions"), strict=True)
    )
    if numbered := {clip: maps for clip, maps in saved.items() if maps.file_names}:
        if settings.start is not None or settings.step is not None:
            raise InputError(
                f"--start and --step apply to videos and arrays, but {next(iter(numbered.values())).path} contains "
                "numbered files. Specify --first-number instead."
            )
        first_number = _infer_first_number(root, numbered) if settings.first_number is None else settings.first_number
        saved |= {clip: _convert_file_numbers(maps, first_number, clip) for clip, maps in numbered.items()}
    elif settings.first_number is not None:
        raise InputError(f"--first-number applies to numbered files, but {root} has videos or arrays. Specify --start.")
    maps_by_clip = {clip.clip_id: maps for clip, maps in saved.items()}
    return PredictionIndex(maps_by_clip, unknown_names, locations.keys() - requested_ids)


def _iter_candidates(root: Path, find_clip_id: Callable[[str], str | None]) -> Iterator[tuple[str, Path, list[str]]]:
    """Yield the name, the path and, for a directory, the file names of everything that could be a clip's maps."""
    for directory, subdirectories, file_names in walk_directories(root):
        subdirectories[:] = [name for name in subdirectories if name[0] != "." and name != "__MACOSX"]
        names_by_suffix = defaultdict(list)
        for name in sorted(file_names):
            if name[0] != ".":
                names_by_suffix[name[name.rfind(".") :].lower()].append(name)
        clip_files = [name for suffix in sorted(VIDEO_SUFFIXES) for name in names_by_suffix[suffix]]
        frame_files = [name for suffix in sorted(IMAGE_SUFFIXES) for name in names_by_suffix[suffix]]
        relative_path, array_files = directory.relative_to(root), names_by_suffix[".npy"]
        directory_name = relative_path.as_posix().removesuffix("/maps")
        # An array holds one frame or one clip, depending on whether its directory or its file name is a clip id.
        array_names = ((relative_path / name).with_suffix("").as_posix() for name in array_files)
        if not find_clip_id(directory_name) and any(map(find_clip_id, array_names)):
            clip_files += array_files
        else:
            frame_files += array_files
        for name in clip_files:
            yield (relative_path / name).with_suffix("").as_posix(), directory / name, []
        if frame_files and "maps" not in subdirectories:
            name = directory_name if relative_path.parts else format_truncated_list(frame_files, 1)
            yield name, directory, frame_files


def _create_clip_finder(dataset: Dataset) -> Callable[[str], str | None]:
    """Return a function that maps a path without extension to a clip id, or to None if it is unknown or ambiguous."""
    ids_by_path = {escape_path(clip.clip_id): clip.clip_id for clip in dataset}
    resolver = ClipIdResolver(ids_by_path.values())

    def find_clip_id(name: str) -> str | None:
        try:
            return ids_by_path.get(name) or resolver.resolve_name(name)
        except InputError:
            return None

    return find_clip_id


def _index_files(directory: Path, file_names: list[str], clip: Clip) -> SavedMaps:
    """Sort files by the number that varies in their names. The result's `frames` holds those numbers unconverted."""
    prefix = clip.clip_id.rpartition("/")[2] + "_"
    rows = [list(map(int, re.findall(r"\d{1,15}", Path(name).stem.removeprefix(prefix)))) for name in file_names]
    columns = list(zip(*rows, strict=False))
    if len(columns) > 1:
        columns = [column for column in columns if len(set(column)) > 1]
    if len(columns) != 1 or len(set(map(len, rows))) > 1:
        example = min(zip(map(len, rows), file_names, strict=True))[1]
        raise InputError(f"{directory}: cannot infer a frame number from {example}. Expected names like 000012.png.")
    numbers = np.array(columns[0])
    order = numbers.argsort(kind="stable")
    if len(duplicates := np.flatnonzero(np.diff(numbers[order]) == 0)):
        first, second = (file_names[index] for index in order[duplicates[0] : duplicates[0] + 2])
        raise InputError(f"{directory}: {first} and {second} have the same frame number. Keep one map per frame.")
    return SavedMaps(directory, numbers[order], tuple(file_names[index] for index in order))


def _infer_first_number(root: Path, maps_by_clip: dict[Clip, SavedMaps]) -> int:
    """Return the file number, 0 or 1, of a clip's first frame.

    Only files that extend to a clip's last frame are evidence. Others may be numbered from the first prediction.
    """
    ranges = [(maps.frames[0], maps.frames[-1], clip.num_frames) for clip, maps in maps_by_clip.items()]
    if any(last == frame_count for _, last, frame_count in ranges):
        if all(first > 0 for first, _, _ in ranges):
            return 1
    elif any(first == 0 and last == frame_count - 1 for first, last, frame_count in ranges):
        return 0
    raise AmbiguousNumberingError(
        f"{root}: the file numbers do not determine the frame indices. Specify --first-number 0 or --first-number 1 "
        "as the number of a clip's first frame, or, for example, --first-number -15 if file 0 is for frame 15."
    )


def _convert_file_numbers(maps: SavedMaps, first_number: int, clip: Clip) -> SavedMaps:
    """Convert the file numbers in `maps.frames` to frame indices, where `first_number` is frame 0."""
    frames = maps.frames - first_number
    if len(out_of_range := np.flatnonzero((frames < 0) | (frames >= clip.num_frames))):
        raise InputError(
            f"{maps.path / maps.file_names[out_of_range[0]]} is outside the clip's frame numbers, {first_number} to "
            f"{first_number + clip.num_frames - 1}. Check --first-number, and that the model used the dataset's frames."
        )
    return replace(maps, frames=frames)


def _index_stack(path: Path, clip: Clip, settings: PredictionSettings) -> SavedMaps:
    """Assign frame indices to the maps in a video or array, using `settings.start` and `settings.step`."""
    if _is_array(path):
        if (stack := _open_array(path)).ndim < 3 or not len(stack):
            raise InputError(f"{path} must have the shape (frames, height, width), got {stack.shape}.")
        as_map(stack[0], f"{path}: each frame")
        map_count = len(stack)
    else:
        map_count = read_video_info(path).num_frames
    if settings.start is None and map_count != clip.num_frames:
        raise InputError(
            f"{path} has {format_count(map_count, 'map')}, but the clip has {format_count(clip.num_frames, 'frame')}. "
            "Specify the maps' frames with --start FRAME (from 0) and --step N."
        )
    frames = (settings.start or 0) + np.arange(map_count) * (settings.step or 1)
    if frames[-1] >= clip.num_frames:
        raise InputError(
            f"{path}: the last map would be for frame {frames[-1]}, but the clip ends at frame {clip.num_frames - 1}. "
            "Check --start and --step."
        )
    return SavedMaps(path, frames)


def _is_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _open_array(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, "r")  # unlike np.load, this opens neither pickles nor archives
    except (ValueError, OSError):
        raise InputError(f"{path} is not a valid numeric .npy file. Save the maps with numpy.save.") from None


def _read_map_file(path: Path) -> np.ndarray | None:
    """Return the map in an image or .npy file, or None if the file is corrupt."""
    is_array = _is_array(path)
    try:
        image = _open_array(path) if is_array else cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    except (InputError, OSError, cv2.error):
        return None
    if image is None:
        return None
    return as_map(image, path) if is_array else _convert_image(image, path)


def _decode_video(path: Path, indices: np.ndarray) -> Iterator[np.ndarray | None]:
    """Yield the frames at `indices`, with None for the first corrupt frame and all later ones."""
    images = iter_frames(path, indices)
    for _ in indices:
        try:
            yield next(images, None)
        except InputError:
            yield None


def _convert_image(image: np.ndarray, path: Path) -> np.ndarray:
    if (grayscale := extract_grayscale(image)) is None:
        raise InputError(f"{path} has color or transparency. Expected a grayscale map, not a heat map or an overlay.")
    return as_map(grayscale, path)
