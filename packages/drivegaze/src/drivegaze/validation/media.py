"""Checks of a clip's video, its precomputed maps and its rendered PNG maps."""

import os
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from drivegaze import video
from drivegaze.dataset import footage, precomputed_maps, schema
from drivegaze.dataset.clip import Clip
from drivegaze.utils.errors import InputError
from drivegaze.validation.files import REBUILD_HINT
from drivegaze.validation.problems import Problem, ProblemCollector

_RELOCATE_HINT = (
    "If the videos have moved, run `drivegaze build-maps --out DATASET --clips NEW_DIRECTORY`. If you do not have "
    "them, validate with --no-videos."
)
_IMPORT_HINT = "Restore the files, or import again from their current location."
_RESTORE_VIDEO_HINT = "Restore the video that was presented, or build or import into a new directory."
_REALIGN_HINT = "Pass all logs of these clips to `drivegaze build-maps` again."
_RENDER_HINT = f"Delete the clip's maps directory, and {REBUILD_HINT}."
_MAX_PIXEL_DIFFERENCE = 1
"""The tolerance of a map in gray levels, because float32 sums may round differently on another processor."""


@dataclass(frozen=True)
class MediaCheckTask:
    """The checks to run on one clip."""

    clip: Clip
    checks_video: bool
    checks_maps: bool
    frame_indices: range | list[int]
    """The frames whose maps are compared with their samples or, if they are precomputed, are decoded."""


def check_media(tasks: list[MediaCheckTask]) -> tuple[list[Problem], int]:
    """Run `tasks`, and return the problems and the count of maps whose content was checked."""
    problems, map_count = ProblemCollector(), 0
    for task in tasks:
        clip, record = task.clip, task.clip.record
        if task.checks_video and clip.video and record.video_root is not None:
            _check_video(clip, clip.video, str(clip.dataset.roots[record.video_root]), problems)
        if record.stored_root is not None:
            map_count += _check_precomputed_maps(task, clip.dataset.roots[record.stored_root], problems)
        elif task.checks_maps:
            map_count += _check_rendered_maps(task, problems)
    return problems.list_problems(), map_count


def _check_video(clip: Clip, path: Path, root: str, problems: ProblemCollector) -> None:
    name, metadata = clip.record.video, clip.dataset.metadata
    try:
        if not path.exists():
            hint = _IMPORT_HINT if metadata.imported else _RELOCATE_HINT
            problems.add_problem(root, "videos are missing", name, hint=hint)
            return
        info, mismatches = video.read_video_info(path), list(footage.find_mismatches(path, clip.record))
        video.read_frames(path, [info.num_frames - 1], (8, 8))
    except (InputError, OSError) as error:
        problems.add_problem(root, "videos cannot be read", error, hint=_RESTORE_VIDEO_HINT)
        return
    for mismatch in mismatches:
        problems.add_problem(root, mismatch.problem, f"{name} ({mismatch.detail})", hint=_RESTORE_VIDEO_HINT)
    if footage.is_gaze_shifted(clip.record, info.start_us, metadata):
        message = "videos start after their audio, and their gaze was aligned without that delay"
        problems.add_problem(root, message, f"{name} ({info.start_us / 1e6:.2f} s)", hint=_REALIGN_HINT)


def _check_precomputed_maps(task: MediaCheckTask, root: Path, problems: ProblemCollector) -> int:
    """Check that an imported clip's maps exist and are readable. There are no samples to compare them with."""
    clip, record = task.clip, task.clip.record
    frame_indices = sorted(set(range(clip.num_frames)) - set(record.stored_missing or ()))
    try:
        for first_path in map(Path, filter(None, (record.stored_maps, record.stored_fixations))):
            image_paths = (precomputed_maps.get_numbered_path(first_path, index) for index in frame_indices)
            paths = [first_path] if precomputed_maps.is_video(first_path) else image_paths
            if missing := [path.as_posix() for path in paths if not (root / path).is_file()]:
                problems.add_problem(str(root), "precomputed maps or masks are missing", *missing, hint=_IMPORT_HINT)
                return 0
        if clip.has_maps:
            clip.maps([*task.frame_indices, *frame_indices[-1:]], (8, 8))  # the last frame reveals a truncated video
    except (ValueError, OSError, cv2.error) as error:
        location = f"{clip.clip_id} ({error})"
        problems.add_problem(str(root), "precomputed maps cannot be read", location, hint=_IMPORT_HINT)
    return len(task.frame_indices)


def _check_rendered_maps(task: MediaCheckTask, problems: ProblemCollector) -> int:
    clip, relative_directory = task.clip, schema.get_maps_directory(task.clip.clip_id)
    directory = clip.dataset.path / relative_directory
    try:
        actual = {name for name in os.listdir(directory) if name.endswith(".png") and name[0] != "."}  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        if clip.record.maps:
            hint = f"To render them, {REBUILD_HINT}."
            problems.add_problem("clips", "maps directories are missing", relative_directory, hint=hint)
        return 0
    except OSError as error:
        problems.add_problem("clips", "maps directories cannot be read", error, hint="Check their read permissions.")
        return 0
    expected = set(map(schema.format_map_name, range(clip.num_frames if clip.record.maps else 0)))
    for message, names, hint in (
        ("maps are missing", expected - actual, _RENDER_HINT),
        ("maps directories contain unexpected images", actual - expected, "Move them out of the dataset."),
    ):
        problems.add_if_any("clips", message, (f"{relative_directory}/{name}" for name in sorted(names)), hint)
    frame_indices = [index for index in task.frame_indices if schema.format_map_name(index) in actual]
    for index in frame_indices:
        if map_error := _find_map_error(directory / schema.format_map_name(index), clip, index):
            problems.add_problem(
                "clips", map_error, f"{relative_directory}/{schema.format_map_name(index)}", hint=_RENDER_HINT
            )
    return len(frame_indices)


def _find_map_error(path: Path, clip: Clip, frame_index: int) -> str | None:
    try:
        data = np.fromfile(path, np.uint8)
        image = cv2.imdecode(data, cv2.IMREAD_UNCHANGED) if data[:4].tobytes() == b"\x89PNG" else None
    except (OSError, cv2.error):
        image = None
    if image is None:
        return "maps are not readable PNG files"
    if image.ndim != 2 or image.dtype != np.uint8:
        return "maps are not 8-bit grayscale"
    if image.shape != (clip.height, clip.width):
        return "maps do not have the size of their clip"
    difference = cv2.absdiff(image, clip.maps([frame_index])[0]).max()
    return "maps do not match the gaze samples" if difference > _MAX_PIXEL_DIFFERENCE else None
