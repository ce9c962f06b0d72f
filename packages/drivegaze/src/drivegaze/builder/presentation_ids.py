"""Assigning presentation ids, which stay the same when a log is exported again or an onset is corrected."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from drivegaze.builder.presentations import RecordedPresentation
from drivegaze.dataset.playlists import get_playlist_key
from drivegaze.dataset.records import TrialRecord

ONSET_TOLERANCE_US = 1000  # one export may be in milliseconds and the other in microseconds


@dataclass
class PresentationRecord:
    """A presentation as the dataset stores it, or as this build first read it."""

    presentation_id: int
    onset_us: int
    fingerprint: str | None
    stored_duration_us: int = 0


class PresentationRegistry:
    """The presentations of the dataset's `stored_trials`, to which those of the build's `presentations` are added."""

    def __init__(self, presentations: list[RecordedPresentation], stored_trials: list[TrialRecord]) -> None:
        self._records: dict[tuple[str, str, str], list[PresentationRecord]] = defaultdict(list)
        records_by_id: dict[int, PresentationRecord] = {}
        for trial in sorted(stored_trials, key=lambda trial: trial.onset_us or 0):
            if (record := records_by_id.get(trial.presentation)) is None:
                record = PresentationRecord(trial.presentation, trial.onset_us or 0, trial.fingerprint)
                records_by_id[trial.presentation] = record
                self._records[trial.subject, trial.recording, get_playlist_key(trial.stimulus or "")].append(record)
            record.stored_duration_us += trial.duration_us
        self._next_id = max(records_by_id, default=-1) + 1
        self._onsets_us: dict[tuple[object, ...], list[int]] = defaultdict(list)
        for recorded in presentations:
            self._onsets_us[recorded.log_path, _get_stimulus_key(recorded)].append(recorded.presentation.start_us)
        self._assigned_ids: set[tuple[Path, int]] = set()

    def register_presentation(self, recorded: RecordedPresentation) -> PresentationRecord:
        """Return the record of `recorded`, which is new unless one has the same subject, recording and stimulus.

        That record must also have the same onset, or else the same fingerprint and an onset that the log no longer has.
        """
        key, onset_us = _get_stimulus_key(recorded), recorded.presentation.start_us
        records, log_onsets_us = self._records[key], self._onsets_us[recorded.log_path, key]
        same_onset = (record for record in records if abs(record.onset_us - onset_us) <= ONSET_TOLERANCE_US)
        changed_onset = (
            record
            for record in records
            if recorded.fingerprint
            and record.fingerprint == recorded.fingerprint
            and (recorded.log_path, record.presentation_id) not in self._assigned_ids
            and all(abs(record.onset_us - log_onset_us) > ONSET_TOLERANCE_US for log_onset_us in log_onsets_us)
        )
        if (match := next(same_onset, None) or next(changed_onset, None)) is None:
            records.append(match := PresentationRecord(self._next_id, onset_us, recorded.fingerprint))
            self._next_id += 1
        self._assigned_ids.add((recorded.log_path, match.presentation_id))
        return match


def _get_stimulus_key(recorded: RecordedPresentation) -> tuple[str, str, str]:
    return recorded.subject, recorded.recording, get_playlist_key(recorded.presentation.stimulus)
