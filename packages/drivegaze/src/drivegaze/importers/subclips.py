"""Extracting clips that are part of another video into the dataset directory.

Each file is named by its content digest, so a new import modifies no file of the previous one before it commits.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from drivegaze.dataset.writer import Transaction
from drivegaze.importers.base import ClipSource
from drivegaze.importers.summary import ImportExclusionReason, ImportSummary
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import compute_file_sha256
from drivegaze.utils.workers import WorkerPool

SUBCLIP_DIRECTORY = "windows"
"""The dataset's subdirectory for extracted clips, and the name of the corresponding video root."""


def extract_subclips(
    sources: list[ClipSource], transaction: Transaction, pool: WorkerPool, summary: ImportSummary
) -> list[ClipSource]:
    """Write the video of each source that is a subclip, and return the updated `sources`, excluding failed ones."""
    paths = {
        source.clip_id: transaction.scratch_directory / f"{index}.mp4"
        for index, source in enumerate(sources)
        if source.write_subclip
    }
    if not (tasks := [(source.write_subclip, paths[source.clip_id]) for source in sources if source.write_subclip]):
        return sources
    errors = pool.map(_try_write_subclip, tasks, "Extracting windows", small=len(tasks) < 8)
    failures = {clip_id: error for clip_id, error in zip(paths, errors, strict=True) if error}
    summary.exclude_clips(ImportExclusionReason.SUBCLIP_FAILED, failures)
    for clip_id in paths.keys() - failures.keys():
        (directory := transaction.directory / SUBCLIP_DIRECTORY).mkdir(exist_ok=True)
        paths[clip_id] = paths[clip_id].replace(directory / _compute_file_name(paths[clip_id]))
    sources = [source for source in sources if source.clip_id not in failures]
    return [replace(source, video=paths.get(source.clip_id, source.video)) for source in sources]


def remove_unused_subclips(dataset: Path, used_names: Collection[str]) -> None:
    """Delete the subclips that are not in `used_names`. A file not named by its digest is the user's, and is kept."""
    for path in (dataset / SUBCLIP_DIRECTORY).glob("*.mp4"):
        if path.name not in used_names and path.is_file() and path.name == _compute_file_name(path):
            path.unlink()


def _try_write_subclip(task: tuple[Callable[[Path], None], Path]) -> str | None:
    """Return the error message if writing fails, or else None."""
    write_subclip, output_path = task
    try:
        write_subclip(output_path)
    except InputError as error:
        return str(error)
    return None


def _compute_file_name(path: Path) -> str:
    return f"{compute_file_sha256(path)[:16]}.mp4"
