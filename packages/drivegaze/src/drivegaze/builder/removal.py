"""`drivegaze remove`: permanently deleting recordings from a dataset."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from drivegaze.builder.index import DatasetIndex
from drivegaze.builder.pseudonyms import (
    compute_key_digest,
    compute_tombstone,
    format_recording_name,
    get_trial_names,
    select_trials_by_name,
)
from drivegaze.builder.summary import BuildSummary
from drivegaze.dataset.records import TrialRecord
from drivegaze.dataset.schema import DatasetMetadata
from drivegaze.dataset.writer import open_transaction
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.utils.files import PathLike
from drivegaze.utils.workers import WorkerPool


@check_argument_types
def remove_recordings(dataset: PathLike, names: str | Iterable[str], *, workers: int | None = None) -> BuildSummary:
    """Delete the samples of subjects or recordings, and render the affected maps again.

    Later builds skip their logs, unless `add_removed` is passed. A clip with no remaining trial is deleted too.

    Args:
        dataset: The directory of a dataset that was built from logs.
        names: The codes of subjects (`S003`) or recordings (`S003-R1`). In a dataset built with `keep_names`, a
            recording is `SUBJECT/RECORDING`.
        workers: The number of processes. Defaults to one per core.

    Returns:
        The removed recordings and the dataset's new counts. `str(summary)` is the report that the command prints.
    """
    summary, directory = BuildSummary(Path(dataset)), Path(dataset).resolve()
    DatasetMetadata.read(Path(dataset))  # fails before the transaction would create the directory
    requested = {names} if isinstance(names, str) else set(names)
    with WorkerPool(workers) as pool, open_transaction(directory) as transaction:
        index = DatasetIndex(transaction)
        metadata = index.metadata
        removed_trials = select_trials_by_name(requested, index.trials)
        if len(removed_trials) == len(index.trials):
            listing = format_truncated_list(sorted(requested))
            raise InputError(f"Removing {listing} would leave {dataset} empty. Delete the directory instead.")
        has_maps, key_digest = any(clip.maps for clip in index.clips.values()), compute_key_digest(index.trials)
        index.update_gaze({}, {trial.presentation for trial in removed_trials}, pool)
        remaining_names = {name for trial in index.trials for name in get_trial_names(trial)}
        excluded_names = tuple(name for name in metadata.cleaning.exclude if name in remaining_names)
        index.metadata = replace(
            metadata,
            cleaning=replace(metadata.cleaning, exclude=excluded_names),
            removed=sorted({*metadata.removed, *_iter_tombstones(removed_trials, requested, index.trials)}),
            key_digest=metadata.key_digest or key_digest,
        )
        summary.excluded_trials = index.apply_exclusions(pool)
        summary.rendered_map_count = index.update_maps(has_maps, pool)
        index.commit_changes()
    summary.removed = sorted({format_recording_name(trial.subject, trial.recording) for trial in removed_trials})
    index.fill_summary(summary)
    return summary


def _iter_tombstones(removed: list[TrialRecord], requested: set[str], remaining: list[TrialRecord]) -> Iterator[str]:
    remaining_fingerprints = {trial.fingerprint for trial in remaining}
    for subject, recording, fingerprint in {(trial.subject, trial.recording, trial.fingerprint) for trial in removed}:
        yield compute_tombstone("recording", subject, recording)
        yield from (compute_tombstone("code", code) for code in (subject, recording))
        if subject in requested:
            yield compute_tombstone("subject", subject)
        if fingerprint and fingerprint not in remaining_fingerprints:  # removing a copy must not block its original
            yield compute_tombstone("gaze", fingerprint)
