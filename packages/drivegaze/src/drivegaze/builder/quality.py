"""Deciding which trials are excluded. The result depends only on `recordings.parquet`, not on the order of builds."""

from collections import Counter, defaultdict
from enum import Enum

from drivegaze.builder.pseudonyms import get_trial_names
from drivegaze.dataset.cleaning import PreprocessingConfig
from drivegaze.dataset.playlists import get_playlist_key
from drivegaze.dataset.records import TrialRecord
from drivegaze.utils.exclusions import Exclusion


class TrialExclusionReason(Enum):
    """Why a trial's samples are in `left_out/`. The values are stored, with the exceeded limit in place of `{}`."""

    BY_NAME = "excluded by name"
    RESTARTED_PLAYLIST = "the playlist was stopped and shown again"
    SUBJECT_LOSS = "the subject's data loss is above {}"
    ACCURACY = "the error at validation is above {} degrees"
    LOSS = "data loss is above {}"
    PRECISION = "precision is worse than {} px"


def find_trial_exclusions(trials: list[TrialRecord], cleaning: PreprocessingConfig) -> list[Exclusion | None]:
    """Return, for each of `trials`, its exclusion under the settings `cleaning`, or None if it is used."""
    restarted_ids = _find_restarted_presentations(trials)
    exclusions: list[Exclusion | None] = [None] * len(trials)
    for index, trial in enumerate(trials):
        if cleaning.exclude and not get_trial_names(trial).isdisjoint(cleaning.exclude):
            exclusions[index] = Exclusion(trial.label, TrialExclusionReason.BY_NAME)
        elif trial.presentation in restarted_ids:
            exclusions[index] = Exclusion(trial.label, TrialExclusionReason.RESTARTED_PLAYLIST)
    pairs = list(zip(trials, exclusions, strict=True))
    losses = _compute_subject_losses([trial for trial, exclusion in pairs if not exclusion])
    return [exclusion or _check_quality(trial, losses[trial.subject], cleaning) for trial, exclusion in pairs]


def _find_restarted_presentations(trials: list[TrialRecord]) -> set[int]:
    """Return the ids of unfinished presentations. If a subject never finished a playlist, the longest is omitted."""
    durations_us: Counter[int] = Counter()
    for trial in trials:
        durations_us[trial.presentation] += trial.duration_us
    attempts_by_playlist: dict[tuple[str, str], list[TrialRecord]] = defaultdict(list)
    for trial in {trial.presentation: trial for trial in trials}.values():
        attempts_by_playlist[trial.subject, get_playlist_key(trial.stimulus or "")].append(trial)
    restarted_ids = set()
    for attempts in attempts_by_playlist.values():
        unfinished = [trial for trial in attempts if trial.finished is False]
        unfinished.sort(key=lambda trial: (-durations_us[trial.presentation], trial.onset_us, trial.recording))
        restarted_ids |= {trial.presentation for trial in unfinished[len(unfinished) == len(attempts) :]}
    return restarted_ids


def _compute_subject_losses(trials: list[TrialRecord]) -> dict[str, float]:
    """Return each subject's mean data loss, weighted by trial duration."""
    lost_us: dict[str, float] = defaultdict(float)
    durations_us: Counter[str] = Counter()
    for trial in trials:
        lost_us[trial.subject] += (trial.data_loss or 0) * trial.duration_us
        durations_us[trial.subject] += trial.duration_us
    return {subject: lost_us[subject] / duration_us for subject, duration_us in durations_us.items()}


def _check_quality(trial: TrialRecord, subject_loss: float, cleaning: PreprocessingConfig) -> Exclusion | None:
    """Return an exclusion for the first quality limit that `trial` exceeds, if any."""
    checks = (
        (subject_loss, cleaning.max_subject_loss, TrialExclusionReason.SUBJECT_LOSS),
        (trial.accuracy_deg, cleaning.max_accuracy_deg, TrialExclusionReason.ACCURACY),
        (trial.data_loss, cleaning.max_loss, TrialExclusionReason.LOSS),
        (trial.precision_px, cleaning.max_precision_px, TrialExclusionReason.PRECISION),
    )
    for value, limit, reason in checks:
        if value is not None and limit is not None and value > limit + 1e-9:
            return Exclusion(trial.label, reason, f"{limit:g}")
    return None
