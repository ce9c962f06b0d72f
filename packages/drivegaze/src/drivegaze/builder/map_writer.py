"""Build step 5: render the PNG maps that are new or changed."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from drivegaze.dataset.records import ClipRecord
from drivegaze.dataset.schema import DatasetMetadata, format_map_name
from drivegaze.dataset.shards import PointBuffer, read_clip_points
from drivegaze.gaze.maps import GazeMapRenderer
from drivegaze.utils.files import compute_digest
from drivegaze.utils.workers import WorkerPool, split_into_batches
from drivegaze.video import Size
from drivegaze.video.png import GrayPngEncoder

_FRAMES_PER_TASK = 256
_PIXELS_PER_BATCH, _MIN_FRAME_PIXELS = 8 * 1280 * 720, 160 * 90
"""Tasks are batched up to `_PIXELS_PER_BATCH`. A frame costs at least `_MIN_FRAME_PIXELS`, due to fixed overhead."""
_SMALL_JOB_PIXELS = 600 * 1280 * 720


@dataclass(frozen=True)
class _RenderTask:
    directory: Path
    frames: range
    size: Size
    fps: float
    metadata: DatasetMetadata
    shard_path: Path
    row_group: int | None
    num_frames: int

    @property
    def marker_name(self) -> str:
        """The name of the empty file, next to `directory`, that marks this task as complete."""
        return f"{self.directory.name}-{self.frames.start}.done"


def compute_maps_digest(clip: ClipRecord, metadata: DatasetMetadata) -> str:
    """Return a digest of everything that the maps of `clip` depend on."""
    clip_key = clip.clip_id, clip.gaze_digest, clip.width, clip.height, clip.num_frames, clip.fps
    kernel_key = metadata.parameters.kernel.resolve_for_width(clip.width)
    return compute_digest(*clip_key, kernel_key, *metadata.cleaning.get_map_key(clip))


def write_maps(
    clips: list[tuple[ClipRecord, Path]], metadata: DatasetMetadata, cache_directory: Path, pool: WorkerPool
) -> list[str]:
    """Render each (clip, shard path) into `cache_directory/<digest>`, and return the digests.

    Tasks that an interrupted build finished are skipped.
    """
    tasks, digests = [], [compute_maps_digest(clip, metadata) for clip, _ in clips]
    existing_names = {path.name for path in cache_directory.glob("*")}
    for (clip, shard_path), digest in zip(clips, digests, strict=True):
        directory, frames = cache_directory / digest, range(clip.num_frames)
        clip_fields = (clip.height, clip.width), clip.fps, metadata, shard_path, clip.gaze_row_group, clip.num_frames
        batches = [frames[start : start + _FRAMES_PER_TASK] for start in frames[::_FRAMES_PER_TASK]]
        for task in (_RenderTask(directory, batch, *clip_fields) for batch in batches):
            if task.marker_name in existing_names:
                if digest in existing_names:
                    continue
                (cache_directory / task.marker_name).unlink()
            tasks.append(task)
    is_small = sum(map(_estimate_cost, tasks)) < _SMALL_JOB_PIXELS and len(tasks) < 50
    task_batches = list(split_into_batches(tasks, _estimate_cost, _PIXELS_PER_BATCH))
    list(pool.map(_render_batch, task_batches, "Rendering maps", small=is_small))
    return digests


def _estimate_cost(task: _RenderTask) -> int:
    return len(task.frames) * max(task.size[0] * task.size[1], _MIN_FRAME_PIXELS)


def _render_batch(tasks: list[_RenderTask]) -> None:
    """Read, encode and write all `tasks` in three passes, so that the code of each pass stays in the CPU cache."""
    points = list(map(_read_points, tasks))
    for task, png_files in zip(tasks, list(map(_encode_maps, tasks, points)), strict=True):
        task.directory.mkdir(parents=True, exist_ok=True)
        for frame, data in zip(task.frames, png_files, strict=True):
            # Creating a Path for each frame would take a third as long as writing a small file.
            with open(f"{task.directory}{os.sep}{format_map_name(frame)}", "wb") as file:  # noqa: PTH123
                file.write(data)
        task.directory.with_name(task.marker_name).touch()


def _read_points(task: _RenderTask) -> PointBuffer:
    cleaning = task.metadata.cleaning
    window_radius = cleaning.get_window_radius(task.fps)
    points = read_clip_points(task.shard_path, task.row_group, task.num_frames, cleaning, ())
    points = points.select_frames(task.frames.start - window_radius, task.frames.stop + window_radius)
    return points.filter_rows(points.rows["fixation"]) if cleaning.fixations_only else points


def _encode_maps(task: _RenderTask, points: PointBuffer) -> list[bytes]:
    """Return the contents of the PNG file of each frame of `task`."""
    renderer, encoder = GazeMapRenderer(task.size, task.metadata.parameters.kernel), GrayPngEncoder(*task.size)
    image, png_files = np.zeros(task.size, np.uint8), []
    x, y = renderer.to_clip_pixels(points.rows["x"], points.rows["y"])
    for samples in points.get_row_slices(np.array(task.frames), task.metadata.cleaning.get_window_radius(task.fps)):
        nonzero_rows = renderer.render_uint8(x[samples], y[samples], image)
        png_files.append(encoder.encode(image, nonzero_rows))
        image[nonzero_rows] = 0
    return png_files
