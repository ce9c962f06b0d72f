"""Translating participant names to a dataset's subject codes, with the subject key that `build-maps` wrote."""

import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from drivegaze.builder.pipeline import resolve_key_path
from drivegaze.builder.pseudonyms import SubjectKey
from drivegaze.dataset import schema
from drivegaze.dataset.reader import Dataset, is_dataset
from drivegaze.dataset.records import TrialRecord
from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.utils.files import PathLike

logger = logging.getLogger(__name__)


def resolve_subjects(dataset: Dataset, subjects: Collection[str] | None, key: PathLike | None) -> list[str] | None:
    """Return `subjects`, each a code or a participant name, as the sorted values that `dataset` stores.

    Names are looked up in the file `key`, or by default in the key beside the dataset, in any letter case. A code takes
    precedence over an equal name and needs no key. None, which selects all subjects, is returned unchanged.
    """
    if subjects is None:
        return None
    requested = {subjects} if isinstance(subjects, str) else set(map(str, subjects))
    codes, metadata = requested.intersection(dataset.subjects), dataset.metadata
    names, codes_by_name, hint = requested - codes, {}, ""
    if is_dataset(dataset.path) and not metadata.imported and not metadata.parameters.subject_names:
        key_path = resolve_key_path(key, dataset.path)
        if key_path.is_file():
            with suppress(*(() if names else (InputError, OSError))):  # codes must work despite an unusable key
                codes_by_name = _find_codes(dataset, requested, key_path)
            hint = f" Participant names were looked up in {key_path}."
        else:
            hint = f" Participant names require the subject key, but {key_path} is not a file. Specify it with --key."
    if unknown_names := sorted(names - codes_by_name.keys()):
        raise InputError(
            f"{dataset.path} has no subject {format_truncated_list(unknown_names)}. "
            f"Available subjects: {format_truncated_list(dataset.subjects) or 'none'}.{hint}"
        )
    for code in sorted(codes):
        if codes_by_name.get(code, code) != code:
            logger.warning(f"{code} is used as a subject code, although it is also the name of another participant.")
    return sorted(codes | {codes_by_name[name] for name in names})


def _find_codes(dataset: Dataset, names: set[str], key_path: Path) -> dict[str, str]:
    """Return the code of each of `names` that has a recording in `dataset`. Removed subjects are omitted."""
    trials = [TrialRecord(**row) for row in dataset.read_table(schema.RECORDINGS_FILE).to_pylist()]
    subject_key = SubjectKey(key_path, trials, dataset.metadata)
    subjects_by_recording = {trial.recording: trial.subject for trial in trials}
    return {
        name: subjects_by_recording[recording]
        for name in names
        for recording in (subject_key.get_recording_codes(name) or {}).values()
        if recording in subjects_by_recording
    }
