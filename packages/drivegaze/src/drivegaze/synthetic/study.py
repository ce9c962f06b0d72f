"""Writing a complete synthetic study: clips, eye-tracker logs and tables."""

import csv
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

import numpy as np

from drivegaze.synthetic.accident import MAX_FRAMES
from drivegaze.synthetic.attention_model import ClipContent
from drivegaze.synthetic.output_manifest import replace_study
from drivegaze.synthetic.pro_lab_export import write_export
from drivegaze.synthetic.recording import format_playlist_name, format_subject_name, simulate_session
from drivegaze.synthetic.render import SceneRenderer
from drivegaze.synthetic.scenario import generate_texts
from drivegaze.synthetic.scene import Scene, compose_scene
from drivegaze.synthetic.trajectories import FPS
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import PathLike
from drivegaze.utils.workers import WorkerPool
from drivegaze.video import Size, write_video

_MAX_CLIPS, _MAX_SUBJECTS, _MAX_SEED = 10_000, 99, 2**32 - 1
_MIN_SIDE_PX, _MAX_SIDE_PX, _MAX_ASPECT_RATIO = 64, 3840, 2
_MAX_CLIPS_PER_PLAYLIST = 10 * 60 * FPS // MAX_FRAMES
_MIN_CLIPS_FOR_TWO_PLAYLISTS = 8
_TABLE_NAMES = ("playlists.csv", "annotations.csv", "boxes.csv")


@dataclass(frozen=True)
class StudySummary:
    """The counts of what `write_study` wrote to `directory`. `splits` maps each split to its number of clips."""

    directory: Path
    clips: int
    frames: int
    size: Size
    splits: Mapping[str, int]
    playlists: int
    subjects: int
    samples: int

    def __str__(self) -> str:
        splits = ", ".join(f"{count:,} {split}" for split, count in self.splits.items())
        return (
            f"Wrote a synthetic study to {self.directory}: the scenes are rendered and the subjects are simulated.\n"
            f"  clips: {self.clips:,} ({splits}), {self.frames:,} frames at {self.size[1]}x{self.size[0]}\n"
            f"  logs: {self.subjects * self.playlists:,} (subjects: {self.subjects}, playlists: {self.playlists}), "
            f"{self.samples:,} gaze samples\n"
            f"  tables: {', '.join(_TABLE_NAMES)}"
        )


@dataclass(frozen=True)
class _RenderedClip:
    annotation: dict[str, str | int]
    categories: list[str]
    """The category of each road user, by object id."""
    content: ClipContent


@check_argument_types
def write_study(
    out: PathLike,
    *,
    clips: int = 24,
    subjects: int = 5,
    seed: int = 0,
    size: Size = (360, 640),
    workers: int | None = None,
) -> StudySummary:
    """Write a synthetic study: accident clips, Tobii Pro Lab logs, playlists, annotations and ground-truth boxes.

    A scene depends only on `seed` and its index, so a longer study starts with the clips of a shorter one.

    Args:
        out: A new or empty directory, or one with a previous study, which is replaced once the new one is complete.
            Files that you added or edited there are never overwritten.
        clips: The number of clips, from 1 to 10,000, each 2 to 4 s long at 30 fps. The default is 24.
        subjects: The number of simulated subjects, from 1 to 99, each of whom watches every clip. The default is 5.
        seed: The random seed, from 0 to 2**32 - 1. The default is 0.
        size: The (height, width) of the clips in pixels. Both are even and from 64 to 3,840, and the width is 1 to 2
            times the height. The default is (360, 640).
        workers: The number of processes, which does not affect the files. The default is one per core.

    Returns:
        The counts of clips, frames, playlists, subjects and gaze samples. Printing it gives a summary.
    """
    _check_range("--clips", clips, 1, _MAX_CLIPS)
    _check_range("--subjects", subjects, 1, _MAX_SUBJECTS)
    _check_range("--seed", seed, 0, _MAX_SEED)
    size, directory, subject_ids = _validate_size(size), Path(out), range(1, subjects + 1)
    playlist_count = max(math.ceil(clips / _MAX_CLIPS_PER_PLAYLIST), 1 + (clips >= _MIN_CLIPS_FOR_TWO_PLAYLISTS))
    playlists = dict(enumerate(np.array_split(np.arange(clips), playlist_count), 1))
    log_names = [_format_log_name(subject_id, playlist_id) for playlist_id in playlists for subject_id in subject_ids]
    file_names = [*map(_format_video_name, range(clips)), *log_names, *_TABLE_NAMES]
    splits: Counter[str] = Counter()
    frame_count = sample_count = 0
    with WorkerPool(workers) as pool, replace_study(directory, file_names) as staging_directory:
        for playlist_id, clip_indices in playlists.items():
            label = f"playlist {playlist_id} of {playlist_count}"
            clip_tasks = [(staging_directory, seed, index, size) for index in clip_indices.tolist()]
            rendered_clips = list(pool.map(_write_clip, clip_tasks, f"Rendering {label}"))
            _append_tables(staging_directory, playlist_id, rendered_clips)
            contents = [clip.content for clip in rendered_clips]
            log_tasks = [(staging_directory, seed, subject, playlist_id, contents, size) for subject in subject_ids]
            sample_count += sum(pool.map(_write_log, log_tasks, f"Simulating gaze for {label}"))
            frame_count += sum(len(content.boxes) for content in contents)
            splits.update(str(clip.annotation["split"]) for clip in rendered_clips)
    return StudySummary(directory, clips, frame_count, size, dict(splits), playlist_count, subjects, sample_count)


def _check_range(name: str, value: object, minimum: int, maximum: int) -> None:
    if not (isinstance(value, Integral) and minimum <= int(value) <= maximum):
        raise InputError(f"{name} must be an integer from {minimum} to {maximum:,}, got {value!r}.")


def _validate_size(size: Size) -> Size:
    if np.shape(size) != (2,):
        raise InputError(f"`size` must be (height, width), got {size!r}.")
    for name, side in zip(("The height in --size", "The width in --size"), size, strict=True):
        _check_range(name, side, _MIN_SIDE_PX, _MAX_SIDE_PX)
    height, width = map(int, size)
    if height % 2 or width % 2 or not height <= width <= _MAX_ASPECT_RATIO * height:
        raise InputError(
            f"--size must have even sides and a width of 1 to {_MAX_ASPECT_RATIO} times the height, "
            f"got width {width} and height {height}."
        )
    return height, width


def _format_video_name(clip_index: int) -> str:
    return f"clips/scene_{clip_index:04d}.mp4"


def _format_log_name(subject_id: int, playlist_id: int) -> str:
    return f"logs/{format_subject_name(subject_id)}_{format_playlist_name(playlist_id)}.tsv"


def _write_clip(task: tuple[Path, int, int, Size]) -> _RenderedClip:
    directory, seed, clip_index, size = task
    scene, path = compose_scene(seed, clip_index), directory / _format_video_name(clip_index)
    renderer = SceneRenderer(scene, size)
    comment = f"Synthetic scene {clip_index} of seed {seed}, drawn by drivegaze demo. Not a real accident."
    write_video(path, renderer, FPS, metadata={"comment": comment})
    view_point = scene.camera.transform_to_view(scene.ego.transform_points(np.array([[[0, 0.8, 25.0]]])))
    road_ahead = scene.camera.project_to_pixels(view_point, size)[:, 0] / size[::-1]
    content = ClipContent(renderer.boxes, scene.causal_id, scene.timing.abnormal_frame, road_ahead)
    categories = [user.category for user in scene.road_users.values()]
    return _RenderedClip(_build_annotation(path.stem, scene), categories, content)


def _build_annotation(clip_id: str, scene: Scene) -> dict[str, str | int]:
    return {
        "clip_id": clip_id,
        "source": "synthetic",
        "split": scene.scenario.split,
        "accident_type": scene.scenario.behavior,
        "abnormal_frame": scene.timing.abnormal_frame,
        "collision_frame": scene.timing.collision_frame,
        "end_frame": scene.timing.end_frame,
        **generate_texts(scene.scenario, scene.create_rng("options")),
        "weather": scene.atmosphere.weather,
        "light": scene.atmosphere.time_of_day,
        "scene": scene.road.environment,
        "entity": scene.scenario.category,
    }


def _write_log(task: tuple[Path, int, int, int, list[ClipContent], Size]) -> int:
    """Simulate and write one session, and return its sample count. Subjects alternate between the export styles."""
    directory, seed, subject_id, playlist_id, clips, size = task
    session = simulate_session(seed, subject_id, playlist_id, clips, size)
    write_export(directory / _format_log_name(subject_id, playlist_id), session, has_units=subject_id % 2 == 0)
    return len(session.times_us)


def _append_tables(directory: Path, playlist_id: int, clips: list[_RenderedClip]) -> None:
    tables: tuple[Iterable[Mapping[str, object]], ...] = (
        _iter_playlist_rows(playlist_id, clips),
        (clip.annotation for clip in clips),
        (row for clip in clips for row in _iter_box_rows(clip)),
    )
    for name, rows in zip(_TABLE_NAMES, tables, strict=True):
        with (directory / name).open("a", encoding="utf-8", newline="") as file:
            writer, needs_header = csv.writer(file, lineterminator="\n"), file.tell() == 0
            for index, row in enumerate(rows):
                if needs_header and index == 0:
                    writer.writerow(row)
                writer.writerow(row.values())


def _iter_playlist_rows(playlist_id: int, clips: list[_RenderedClip]) -> Iterator[dict[str, object]]:
    start_frame = 0
    for clip in clips:
        segment = {"start_frame": start_frame, "num_frames": len(clip.content.boxes), "fps": FPS}
        yield {"playlist": format_playlist_name(playlist_id), "clip_id": clip.annotation["clip_id"], **segment}
        start_frame += len(clip.content.boxes)


def _iter_box_rows(clip: _RenderedClip) -> Iterator[dict[str, object]]:
    boxes = clip.content.boxes.astype(float).round(5)
    for frame, object_id in np.argwhere(~np.isnan(boxes[..., 0])).tolist():
        labels = {"kind": clip.categories[object_id], "causal": int(object_id == clip.content.causal_id)}
        box = dict(zip(("x0", "y0", "x1", "y1", "visible"), boxes[frame, object_id].tolist(), strict=True))
        yield {"clip_id": clip.annotation["clip_id"], "frame": frame, "object": object_id, **labels, **box}
