"""Codes that replace the names of subjects and recordings, which can identify people.

The subject key, which maps codes to names, is stored outside the dataset.
"""

import itertools
import json
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from drivegaze.builder.presentations import RecordedPresentation
from drivegaze.builder.summary import BuildSummary
from drivegaze.dataset.records import TrialRecord
from drivegaze.dataset.schema import DatasetMetadata
from drivegaze.formats.clip_ids import normalize_name
from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.utils.files import check_file_size, compute_digest, lock_file, write_atomically

logger = logging.getLogger(__name__)

_EMPTY_METADATA = DatasetMetadata()
SUBJECT_FROM_HINT = (
    "Pass --subject-from directory if each subject has a directory, or --subject-from file if logs with the same file "
    "name are from the same person. Otherwise export the participant column, or specify the subjects in --onsets."
)


@contextmanager
def open_subject_key(path: Path, trials: list[TrialRecord], metadata: DatasetMetadata) -> Iterator["SubjectKey"]:
    """Lock the key file `path` and read it. Builds that share a key are serialized, so codes are unique."""
    with lock_file(path, lambda: logger.info(f"Waiting for another build that uses the subject key {path}.")):
        yield SubjectKey(path, trials, metadata)


class SubjectKey:
    """Assigns each new name the next free code, such as S001 for a subject and S001-R1 for a recording."""

    def __init__(self, path: Path, trials: list[TrialRecord], metadata: DatasetMetadata = _EMPTY_METADATA) -> None:
        """Read the key at `path`, if it exists, for the dataset that currently has `trials` and `metadata`."""
        self.path = path
        self._used_codes = {code for trial in trials for code in (trial.subject, trial.recording)}
        self._tombstones = set(metadata.removed)
        if self._used_codes and not path.exists():
            raise InputError(
                f"The subject key {path} is missing, so new logs cannot be matched to this dataset's subjects. Pass "
                "its path with --key or, if all new subjects are new people, the path of a file that contains {}."
            )
        data = check_file_size(path, 100, "a subject key").read_bytes() if path.exists() else b"{}"
        try:
            document = json.loads(data)
            entries = document["subjects"] if document != {} else {}
            self._dataset_digests = list(document["datasets"]) if document else []
            self._subject_codes: dict[str, str] = {entry["name"]: code for code, entry in entries.items()}
            self._recording_codes: dict[str, dict[str, str]] = {
                subject_code: {name: code for code, name in entry["recordings"].items()}
                for subject_code, entry in entries.items()
            }
            self.fingerprints: dict[str, str] = {
                code: value for entry in entries.values() for code, value in entry.get("fingerprints", {}).items()
            }
            """Gaze fingerprints by recording code, for logs that name no subject, since file names can repeat."""
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{path} is not a subject key. Pass another file with --key.") from None
        if trials and entries and (metadata.key_digest or compute_key_digest(trials)) not in self._dataset_digests:
            raise InputError(f"{path} is another dataset's key, or is outdated. Pass this dataset's key with --key.")
        # The key must still match the current dataset if the build is interrupted after saving the key.
        self._dataset_digests += [compute_key_digest(trials)] if trials else []
        self._subject_counter = itertools.count(1)

    def assign_codes(
        self, subject: str, recording: str, duplicates: Mapping[str, str] | None = None
    ) -> tuple[str, str]:
        """Return the subject code and recording code for the names `subject` and `recording`, assigning new ones.

        `duplicates` maps subject codes to the codes of existing recordings that have this recording's fingerprint.
        """
        subject = _match_name(subject, self._subject_codes)
        while subject not in self._subject_codes:
            code = f"S{next(self._subject_counter):03d}"
            if self._is_free(code) and code not in self._recording_codes:
                self._subject_codes[subject], self._recording_codes[code] = code, {}
        subject_code = self._subject_codes[subject]
        if duplicates and subject_code in duplicates:
            return subject_code, duplicates[subject_code]
        codes = self._recording_codes[subject_code]
        if (recording := _match_name(recording, codes)) not in codes:
            candidates = (f"{subject_code}-R{index}" for index in itertools.count(len(codes) + 1))
            codes[recording] = next(code for code in candidates if self._is_free(code) and code not in codes.values())
        return subject_code, codes[recording]

    def get_recording_codes(self, subject: str) -> dict[str, str] | None:
        """Return the recording codes of the subject with this name, by recording name, or None for a new name."""
        code = self._subject_codes.get(_match_name(subject, self._subject_codes))
        return None if code is None else self._recording_codes[code]

    def _is_free(self, code: str) -> bool:
        """Return whether `code` is unused. A removed code is never reused, even if it was deleted from the key."""
        return code not in self._used_codes and compute_tombstone("code", code) not in self._tombstones

    def save(self, trials: list[TrialRecord]) -> None:
        """Write the key, readable only by its owner, and mark it as valid for the dataset with `trials`."""
        entries: dict[str, dict[str, Any]] = {}
        for subject, subject_code in self._subject_codes.items():
            names_by_code = {code: name for name, code in self._recording_codes[subject_code].items()}
            entries[subject_code] = {"name": subject, "recordings": names_by_code}
            if fingerprints := {code: self.fingerprints[code] for code in names_by_code if code in self.fingerprints}:
                entries[subject_code]["fingerprints"] = fingerprints
        digests = list(dict.fromkeys([*self._dataset_digests, compute_key_digest(trials)]))
        text = json.dumps({"subjects": entries, "datasets": digests}, indent=2, ensure_ascii=False)
        with write_atomically(self.path, durable=True) as temporary_path:
            temporary_path.touch(0o600)
            temporary_path.write_text(text + "\n", encoding="utf-8")


def compute_key_digest(trials: list[TrialRecord]) -> str:
    """Return the digest by which a key identifies a dataset, so that the dataset stores nothing derived from names."""
    columns = attrgetter("clip_id", "presentation", "recording", "onset_us", "num_valid", "num_used", "precision_px")
    return compute_digest(sorted(repr(list(columns(trial))) for trial in trials))


def check_file_name_subjects(
    presentations: list[RecordedPresentation], key: SubjectKey | None, trials: list[TrialRecord]
) -> None:
    """Reject a log whose file name alone would add it to an existing subject, as `P02/gaze.csv` after `P01/gaze.csv`.

    A log that contains a recording from the dataset's `trials` or from `key` is accepted.
    """
    fingerprints = {trial.fingerprint for trial in trials} - {None}
    fingerprint_by_recording: dict[str, dict[str, str | None]] = defaultdict(dict)
    fingerprint_by_code: dict[str, str | None] = dict(key.fingerprints) if key else {}
    for trial in trials:
        fingerprint_by_recording[normalize_name(trial.subject)][normalize_name(trial.recording)] = trial.fingerprint
        fingerprint_by_code[trial.recording] = trial.fingerprint

    def is_new_recording_of_existing_subject(recorded: RecordedPresentation) -> bool:
        if key is None:
            existing = fingerprint_by_recording.get(normalize_name(recorded.subject))
        elif (codes := key.get_recording_codes(recorded.subject)) is None:
            existing = None
        else:
            existing = {normalize_name(name): fingerprint_by_code.get(code) for name, code in codes.items()}
        if existing is None or recorded.fingerprint in fingerprints:
            return False
        name = normalize_name(recorded.recording)
        return name not in existing or existing[name] not in (None, recorded.fingerprint)

    presentations_by_log: dict[Path, list[RecordedPresentation]] = defaultdict(list)
    for recorded in presentations:
        if not recorded.has_subject_name:
            presentations_by_log[recorded.log_path].append(recorded)
    if conflicts := [
        f"{log_path} names no participant, so it would be added to the existing subject '{group[0].subject}'."
        for log_path, group in presentations_by_log.items()
        if all(map(is_new_recording_of_existing_subject, group))
    ]:
        raise InputError("\n".join([*conflicts, SUBJECT_FROM_HINT]))


def resolve_identities(
    presentations: list[RecordedPresentation], key: SubjectKey | None, trials: list[TrialRecord], summary: BuildSummary
) -> list[RecordedPresentation]:
    """Return `presentations` with the dataset's codes for their subjects and recordings, or its names if no `key`.

    A log with the fingerprint of another recording is a renamed copy of it, unless it names another subject.
    """
    duplicates_by_fingerprint: dict[str, dict[str, str]] = defaultdict(dict)
    recordings_by_subject: dict[str, dict[str, None]] = defaultdict(dict)
    for trial in trials:
        recordings_by_subject[trial.subject][trial.recording] = None
        if trial.fingerprint:
            duplicates_by_fingerprint[trial.fingerprint].setdefault(trial.subject, trial.recording)
    resolved = {}
    # The first copy in this order determines the name, so "P01" is preferred to "P01 - Copy".
    for recorded in sorted(presentations, key=lambda item: (not item.has_subject_name, item.subject, item.recording)):
        duplicates = duplicates_by_fingerprint[recorded.fingerprint] if recorded.fingerprint else {}
        if duplicates and not recorded.has_subject_name:
            subject, recording = next(iter(duplicates.items()))
        elif key:
            subject, recording = key.assign_codes(recorded.subject, recorded.recording, duplicates)
            if recorded.fingerprint and not recorded.has_subject_name:
                key.fingerprints[recording] = recorded.fingerprint
        else:
            subject = _match_name(recorded.subject, recordings_by_subject)
            recording = _match_name(recorded.recording, recordings_by_subject[subject])
            recordings_by_subject[subject].setdefault(recording)
        resolved[id(recorded)] = replace(recorded, subject=subject, recording=duplicates.setdefault(subject, recording))
    warning = "recordings of different subjects start with identical gaze samples, and all are used; `remove` any copy"
    for duplicates in duplicates_by_fingerprint.values():
        if len(duplicates) > 1:
            summary.warnings[warning].append(" = ".join(itertools.starmap(format_recording_name, duplicates.items())))
    return [resolved[id(recorded)] for recorded in presentations]


def _match_name(name: str, existing_names: Collection[str]) -> str:
    """Return the existing name that equals `name` up to letter case and Unicode normalization, or else `name`."""
    if name in existing_names:
        return name
    normalized_name = normalize_name(name)
    return next((existing for existing in existing_names if normalize_name(existing) == normalized_name), name)


def compute_tombstone(category: str, *names: str | None) -> str:
    """Return the digest that marks a `subject`, `recording`, `gaze` or `code` as removed, without storing its name."""
    return compute_digest(category, *names)


def format_recording_name(subject: str, recording: str) -> str:
    """Return a name for `recording` that is unique among all subjects. A recording code already is."""
    return recording if recording.startswith(f"{subject}-R") else f"{subject}/{recording}"


def get_trial_names(trial: TrialRecord) -> set[str]:
    """Return the names by which a user can refer to the subject and to the recording of `trial`."""
    return {trial.subject, format_recording_name(trial.subject, trial.recording)}


def select_trials_by_name(names: Collection[str], trials: list[TrialRecord]) -> list[TrialRecord]:
    """Return the trials of the subjects and recordings in `names`. Raise InputError for an unknown name."""
    existing_names = {name for trial in trials for name in get_trial_names(trial)}
    if unknown_names := sorted(set(names) - existing_names):
        raise InputError(
            f"The dataset has no subject or recording {format_truncated_list(unknown_names)}. "
            f"It has {format_truncated_list(sorted(existing_names), 12)}."
        )
    return [trial for trial in trials if not get_trial_names(trial).isdisjoint(names)]
