"""`drivegaze export`: a dataset's gaze maps or fixation masks as PNG files, in the directory layout of Drive-Gaze."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass
from enum import Enum
from pathlib import Path

import numpy as np

from drivegaze.dataset.clip import Clip
from drivegaze.dataset.reader import Dataset, DatasetHandle
from drivegaze.dataset.schema import format_map_name
from drivegaze.gaze.maps import validate_size
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.utils.exclusions import Exclusion
from drivegaze.utils.files import PathLike, create_staging_directory, escape_path, lock_output_directory, write_text
from drivegaze.utils.workers import WorkerPool
from drivegaze.video import Size
from drivegaze.video.png import GrayPngEncoder

_FRAMES_PER_TASK, _PIXELS_PER_BATCH, _MIN_PARALLEL_FRAMES = 1024, 4 * 1280 * 720, 600


class ExportExclusionReason(Enum):
    """The reason why a clip was not exported."""

    NO_GAZE = "no gaze data"
    NO_FIXATIONS = "no fixation data"
    NO_SELECTED_SUBJECT = "no gaze of the selected subjects"
    MISSING_FILE = "missing file"
    UNREADABLE = "unreadable file"


@dataclass(frozen=True)
class _ExportSettings:
    """The arguments of `export_maps` that determine the images. The fields are the keys of `maps.json`."""

    masks: bool
    size: Size | None
    subjects: list[str] | None
    sigma_px: float | None
    radius_px: int | None
    fixations_only: bool | None
    window_ms: float | None

    @property
    def directory_name(self) -> str:
        """The subdirectory of each clip. DADA-2000 uses the name "fixation" for its masks."""
        return "fixation" if self.masks else "maps"

    def render_images(self, clip: Clip, frame_indices: range) -> np.ndarray:
        if self.masks:
            return clip.fixations(frame_indices, self.size, subjects=self.subjects) * np.uint8(255)
        return clip.maps(frame_indices, **{name: value for name, value in vars(self).items() if name != "masks"})


@dataclass(frozen=True)
class _ExportTask:
    dataset: DatasetHandle
    clip_id: str
    frame_indices: range
    settings: _ExportSettings
    staging_directory: Path


@dataclass(frozen=True)
class ExportSummary:
    """The result of `export_maps`. `clip_count` and `image_count` do not include clips from an earlier export."""

    path: Path
    clip_count: int
    image_count: int
    existing_clip_count: int
    exclusions: list[Exclusion]

    def __str__(self) -> str:
        images, clips = format_count(self.image_count, "image"), format_count(self.clip_count, "clip")
        lines = [f"Wrote {images} of {clips} to {self.path}."]
        if self.existing_clip_count:
            lines.append(f"Skipped {format_count(self.existing_clip_count, 'clip')} from an earlier export.")
        return "\n".join(lines + _format_exclusions(self.exclusions))


def _format_exclusions(exclusions: list[Exclusion]) -> list[str]:
    ids_by_reason: dict[str, list[str]] = {}
    for exclusion in exclusions:
        reason = f"{exclusion.reason.value}: {exclusion.detail}" if exclusion.detail else exclusion.reason.value
        ids_by_reason.setdefault(reason, []).append(exclusion.item)
    return [f"Excluded {format_truncated_list(clip_ids)} ({reason})." for reason, clip_ids in ids_by_reason.items()]


@check_argument_types
def export_maps(
    dataset: PathLike | Dataset,
    out: PathLike,
    size: Size | None = None,
    *,
    masks: bool = False,
    split: str | None = None,
    subjects: Collection[str] | None = None,
    key: PathLike | None = None,
    sigma_px: float | None = None,
    radius_px: int | None = None,
    fixations_only: bool | None = None,
    window_ms: float | None = None,
    workers: int | None = None,
) -> ExportSummary:
    """Write each clip's gaze maps as 8-bit grayscale files, starting at `<clip_id>/maps/000000.png`.

    Each clip's directory is written atomically, and a repeated call adds the missing clips. `sigma_px`, `radius_px`,
    `fixations_only` and `window_ms` default to the dataset's settings, and cannot change precomputed maps.

    Args:
        dataset: A dataset directory, or an open dataset.
        out: A new or empty directory, or an earlier export of the same data with the same settings.
        size: The (height, width) of the images in pixels. The default is the size of each clip.
        masks: Whether to write `<clip_id>/fixation/`, with 255 at fixated pixels, instead of maps. False by default.
        split: The split to export. The default is all clips.
        subjects: The subjects whose gaze is used, by code or by participant name. The default is all subjects. Only
            the codes are written, unless the dataset itself stores names.
        key: The subject key file that translates names to codes. The default is `<dataset>.subjects.json`.
        sigma_px: The standard deviation of the Gaussian kernel, in pixels of the clip.
        radius_px: The radius at which the kernel is truncated, in pixels of the clip.
        fixations_only: Whether the maps use only the samples that are labeled as fixations.
        window_ms: The length of the time window around each frame whose samples are pooled, in milliseconds.
        workers: The number of worker processes. The default is one per CPU core.

    Returns:
        The counts of the written clips and images, and the clips that were excluded.
    """
    from drivegaze.builder.subject_lookup import resolve_subjects  # deferred: worker processes import this module

    dataset, output_directory = dataset if isinstance(dataset, Dataset) else Dataset(dataset), Path(out).resolve()
    if masks and (fixations_only is False or any(value is not None for value in (sigma_px, radius_px, window_ms))):
        raise InputError(
            "--masks cannot be combined with --sigma, --radius, --window or --all-samples, because a mask marks the "
            "fixated pixels of one frame."
        )
    size, subjects = validate_size("--size", size) if size else None, resolve_subjects(dataset, subjects, key)
    settings = _ExportSettings(masks, size, subjects, sigma_px, radius_px, fixations_only, window_ms)
    clips, exclusions = _select_clips(dataset, split, settings)
    if not clips:
        raise InputError(" ".join([f"No clip of {dataset.path} can be exported.", *_format_exclusions(exclusions)[:1]]))
    with lock_output_directory(output_directory, "drivegaze export") as work_directory:
        _save_settings(output_directory, settings, dataset)
        paths = {clip.clip_id: output_directory / escape_path(clip.clip_id) / settings.directory_name for clip in clips}
        pending_clips = [clip for clip in clips if not paths[clip.clip_id].exists()]
        with create_staging_directory(work_directory / "staged") as staging_directory, WorkerPool(workers) as pool:
            failures = _write_clips(pending_clips, paths, settings, staging_directory, pool)
    frame_counts = [clip.num_frames for clip in pending_clips if clip.clip_id not in failures]
    existing_count, exclusions = len(clips) - len(pending_clips), [*exclusions, *failures.values()]
    return ExportSummary(output_directory, len(frame_counts), sum(frame_counts), existing_count, exclusions)


def _select_clips(dataset: Dataset, split: str | None, settings: _ExportSettings) -> tuple[list[Clip], list[Exclusion]]:
    clips, exclusions = [], []
    subject_clip_ids = None if settings.subjects is None else dataset.find_clips_viewed_by(settings.subjects)
    for clip in dataset.select(split):
        if not (clip.has_fixations if settings.masks else clip.has_maps):
            reason = ExportExclusionReason.NO_FIXATIONS if settings.masks else ExportExclusionReason.NO_GAZE
            exclusions.append(Exclusion(clip.clip_id, reason))
        elif subject_clip_ids is not None and clip.clip_id not in subject_clip_ids:
            exclusions.append(Exclusion(clip.clip_id, ExportExclusionReason.NO_SELECTED_SUBJECT))
        elif missing_paths := clip.find_missing_files(with_video=False):
            exclusions.append(Exclusion(clip.clip_id, ExportExclusionReason.MISSING_FILE, str(missing_paths[0])))
        else:
            clips.append(clip)
    # Invalid settings raise here. In a worker, the same error would be mistaken for an unreadable file.
    for clip in {clip.has_points: clip for clip in clips}.values():
        settings.render_images(clip, range(0))
    return clips, exclusions


def _save_settings(output_directory: Path, settings: _ExportSettings, dataset: Dataset) -> None:
    """Write `settings` as JSON, or raise if `output_directory` has an export with other settings or data."""
    path = output_directory / f"{settings.directory_name}.json"
    content = json.dumps({"dataset_revision": dataset.metadata.revision, **asdict(settings)}, indent=2) + "\n"
    try:
        has_conflict = path.exists() and json.loads(content) != json.loads(path.read_bytes())
    except ValueError:
        raise InputError(f"{path} is not valid JSON. Export into a new directory.") from None
    if has_conflict:
        raise InputError(
            f"{output_directory} was exported with other settings or data (see {path.name}). Specify a new directory."
        )
    write_text(path, content)


def _write_clips(
    clips: list[Clip], paths: dict[str, Path], settings: _ExportSettings, staging_root: Path, pool: WorkerPool
) -> dict[str, Exclusion]:
    """Write the images of `clips` to the directories `paths`, and return the unreadable clips by id."""
    tasks, frame_counts, failures = [], {clip.clip_id: clip.num_frames for clip in clips}, {}
    for clip_index, clip in enumerate(clips):
        frame_indices, directory = range(clip.num_frames), staging_root / str(clip_index)
        chunks = [frame_indices[start : start + _FRAMES_PER_TASK] for start in frame_indices[::_FRAMES_PER_TASK]]
        tasks += [_ExportTask(clip.dataset.handle, clip.clip_id, chunk, settings, directory) for chunk in chunks]
    results = pool.map(_write_images, tasks, "Exporting", small=sum(frame_counts.values()) < _MIN_PARALLEL_FRAMES)
    for task, failure in zip(tasks, results, strict=True):
        if failure:
            failures[task.clip_id] = failure
        if task.frame_indices.stop == frame_counts[task.clip_id] and task.clip_id not in failures:
            paths[task.clip_id].parent.mkdir(parents=True, exist_ok=True)
            task.staging_directory.rename(paths[task.clip_id])
    return failures


def _write_images(task: _ExportTask) -> Exclusion | None:
    clip = task.dataset.open()[task.clip_id]
    height, width = task.settings.size or (clip.height, clip.width)
    encoder, batch_size = GrayPngEncoder(height, width), max(1, _PIXELS_PER_BATCH // (height * width))
    task.staging_directory.mkdir(parents=True, exist_ok=True)
    for start in range(0, len(task.frame_indices), batch_size):
        frame_indices = task.frame_indices[start : start + batch_size]
        try:
            images = task.settings.render_images(clip, frame_indices)
        except InputError as error:
            return Exclusion(clip.clip_id, ExportExclusionReason.UNREADABLE, str(error).removesuffix("."))
        for frame_index, image in zip(frame_indices, images, strict=True):
            nonzero_rows = np.flatnonzero(image.max(axis=1))
            rows = slice(int(nonzero_rows[0]), int(nonzero_rows[-1]) + 1) if len(nonzero_rows) else slice(0, 0)
            (task.staging_directory / format_map_name(frame_index)).write_bytes(encoder.encode(image, rows))
    return None
