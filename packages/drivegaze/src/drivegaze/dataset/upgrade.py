"""`drivegaze upgrade`: storing each video's identity (digest and thumbnails) in a dataset from an earlier release."""

from dataclasses import dataclass
from pathlib import Path

from drivegaze.dataset.footage import identify_existing_video
from drivegaze.dataset.writer import edit_dataset
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import format_count
from drivegaze.utils.exclusions import Exclusion
from drivegaze.utils.files import PathLike
from drivegaze.utils.workers import WorkerPool


@dataclass(frozen=True)
class UpgradeSummary:
    """The result of `upgrade_dataset`."""

    dataset: Path
    identified: list[str]
    """The ids of the clips whose video identity was stored."""
    rejected: list[Exclusion]
    """The clips whose video identity was not stored, with the reasons."""

    def __str__(self) -> str:
        lines = [f"Rejected {exclusion.item}: {exclusion.detail}" for exclusion in self.rejected]
        lines.append(f"{self.dataset}: recorded the footage of {format_count(len(self.identified), 'clip')}.")
        return "\n".join(lines)


@check_argument_types
def upgrade_dataset(dataset: PathLike, *, workers: int | None = None) -> UpgradeSummary:
    """Store the identity (digest and thumbnails) of each video that has none, without reading logs or changing gaze.

    A video is accepted if it has the recorded length, size and frame rate, so run this before replacing any video.

    Args:
        dataset: The directory of a built or imported dataset.
        workers: The number of processes. Defaults to one per core.

    Returns:
        The clips that were identified, and those that were rejected.
    """
    with WorkerPool(workers) as pool, edit_dataset(Path(dataset)) as (source, transaction):
        metadata = source.metadata
        tasks = [(clip.video, clip.record, metadata) for clip in source if clip.video and not clip.record.video_digest]
        results = pool.map(identify_existing_video, tasks, "Identifying videos", small=len(tasks) < 8)
        results_by_id = {record.clip_id: result for (_, record, _), result in zip(tasks, results, strict=True)}
        identified = {clip_id: result for clip_id, result in results_by_id.items() if isinstance(result, dict)}
        transaction.update_clips(identified)
    rejected = [result for result in results_by_id.values() if isinstance(result, Exclusion)]
    return UpgradeSummary(Path(dataset), list(identified), rejected)
