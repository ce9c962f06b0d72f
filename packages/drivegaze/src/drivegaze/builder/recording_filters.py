"""Filters for recordings that must not enter a dataset, even if their logs are passed to every build."""

from collections.abc import Callable
from dataclasses import replace

from drivegaze.builder.index import DatasetIndex
from drivegaze.builder.presentations import RecordedPresentation
from drivegaze.builder.pseudonyms import SubjectKey, compute_tombstone, resolve_identities
from drivegaze.builder.summary import BuildSummary, InputExclusionReason
from drivegaze.logs.session_log import SIMULATED_SUBJECT_SUFFIX
from drivegaze.utils.errors import InputError


def filter_mouse_recordings(
    presentations: list[RecordedPresentation], index: DatasetIndex, summary: BuildSummary
) -> list[RecordedPresentation]:
    """Exclude mouse simulations if there are real recordings, since a dataset never mixes the two."""
    real = [recorded for recorded in presentations if not recorded.subject.endswith(SIMULATED_SUBJECT_SUFFIX)]
    if not index.trials:
        index.metadata = replace(index.metadata, rehearsal=not real)
    if index.metadata.rehearsal:
        if real:
            raise InputError(
                f"{summary.dataset} contains mouse simulations, but {real[0].log_path} is a real recording. "
                "Build into a new directory."
            )
        return presentations
    for recorded in presentations:
        if recorded.subject.endswith(SIMULATED_SUBJECT_SUFFIX):
            summary.add_exclusion(recorded.log_path, InputExclusionReason.MOUSE_SIMULATION, recorded.sample_count)
    return real


def filter_removed_subjects(
    presentations: list[RecordedPresentation],
    key: SubjectKey | None,
    index: DatasetIndex,
    add_removed: bool,
    summary: BuildSummary,
) -> list[RecordedPresentation]:
    """Resolve the identities of `presentations`, and exclude removed subjects and recordings unless `add_removed`.

    Rebuilding from a complete directory of logs must not restore a subject who withdrew.
    """
    tombstones = set(index.metadata.removed)

    def filter_by_tombstones(
        candidates: list[RecordedPresentation], get_tombstones: Callable[[RecordedPresentation], set[str]]
    ) -> list[RecordedPresentation]:
        accepted = []
        for recorded in candidates:
            if add_removed:
                tombstones.difference_update(get_tombstones(recorded))
            if tombstones.isdisjoint(get_tombstones(recorded)):
                accepted.append(recorded)
            else:
                summary.add_exclusion(recorded.log_path, InputExclusionReason.REMOVED, recorded.sample_count)
        return accepted

    # Fingerprints are checked first, so that a name that was deleted from the key is not added to it again.
    presentations = filter_by_tombstones(presentations, lambda item: {compute_tombstone("gaze", item.fingerprint)})
    presentations = filter_by_tombstones(
        resolve_identities(presentations, key, index.trials, summary),
        lambda item: {
            compute_tombstone("subject", item.subject),
            compute_tombstone("recording", item.subject, item.recording),
        },
    )
    index.metadata = replace(index.metadata, removed=sorted(tombstones))
    return presentations
