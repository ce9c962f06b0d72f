"""Build step 2: match each presentation to the clips that it showed, and deduplicate presentations."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from drivegaze.builder.presentation_ids import ONSET_TOLERANCE_US, PresentationRecord, PresentationRegistry
from drivegaze.builder.presentations import RecordedPresentation
from drivegaze.builder.summary import BuildSummary, InputExclusionReason
from drivegaze.dataset.playlists import PlaylistEntry, get_playlist_key
from drivegaze.dataset.records import ClipRecord, TrialRecord
from drivegaze.formats.clip_ids import ClipIdResolver, derive_clip_id, normalize_name
from drivegaze.gaze.alignment import get_duration_us, get_frame_start_us, parse_frame_rate
from drivegaze.utils.errors import InputError, format_count
from drivegaze.video import VideoInfo

TOLERANCE_FRAMES = 5
_MAX_OVERRUN_US = 1_000_000
"""Presentation software displays a video's last frame for a fraction of a second before it logs the end."""


@dataclass(frozen=True)
class Trial:
    """One clip within one recorded presentation. `start_us` and `end_us` are measured from the stimulus onset."""

    clip_id: str
    recorded: RecordedPresentation
    presentation_id: int
    entry: PlaylistEntry | None
    """The clip's playlist entry, or None if the stimulus is the clip itself."""
    is_finished: bool | None
    """Whether the playlist was played to the end of its last clip."""

    @property
    def start_us(self) -> int:
        return self.entry.segment.start_us if self.entry else 0

    @property
    def end_us(self) -> int:
        return min(self.recorded.duration_us, self.entry.segment.end_us) if self.entry else self.recorded.duration_us


@dataclass
class ClipMatcher:
    """Matches stimulus names to the ids of videos, of the dataset's existing clips, or of playlist entries."""

    video_ids: ClipIdResolver
    existing_ids: ClipIdResolver
    playlists: dict[str, list[PlaylistEntry]] | None
    keep_mistimed: bool
    summary: BuildSummary
    _new_ids: dict[str, str] = field(default_factory=dict)

    def match_presentations(
        self, presentations: list[RecordedPresentation], stored_trials: list[TrialRecord]
    ) -> dict[str, list[Trial]]:
        """Return the trials by clip id. A stored presentation keeps its id, so its `stored_trials` are replaced."""
        registry, matched_ids = PresentationRegistry(presentations, stored_trials), set()
        selected: dict[int, tuple[RecordedPresentation, list[Trial]]] = {}
        for recorded in presentations:
            if not (clips := self._find_clips(recorded)):
                continue
            record = registry.register_presentation(recorded)
            matched_ids.add(presentation_id := record.presentation_id)
            _check_same_recording(
                recorded, record, selected[presentation_id][0] if presentation_id in selected else None
            )
            trials = _create_trials(recorded, presentation_id, clips)
            if _is_truncated(recorded, trials, record):
                reason = InputExclusionReason.TRUNCATED_DUPLICATE
                self.summary.add_exclusion(recorded.log_path, reason, recorded.sample_count)
                continue
            if abs(recorded.presentation.start_us - record.onset_us) > ONSET_TOLERANCE_US:
                warning = "the same recording had this stimulus at another onset, so it is counted once"
                self.summary.warnings[warning].append(f"{recorded.presentation.stimulus} in {recorded.log_path}")
            if presentation_id in selected:
                (shorter, _), (recorded, trials) = sorted(
                    [(recorded, trials), selected[presentation_id]],
                    key=lambda candidate: (candidate[0].sample_count, candidate[0].duration_us),
                )
                self.summary.add_exclusion(shorter.log_path, InputExclusionReason.DUPLICATE, shorter.sample_count)
            selected[presentation_id] = recorded, trials
        if replaced_count := len(selected.keys() & {trial.presentation for trial in stored_trials}):
            self.summary.notes.append(f"Replaced {format_count(replaced_count, 'existing presentation')}.")
        self._warn_stale_trials(
            presentations, [trial for trial in stored_trials if trial.presentation not in matched_ids]
        )
        trials_by_clip = defaultdict(list)
        for presentation_id in sorted(selected):
            for trial in selected[presentation_id][1]:
                trials_by_clip[trial.clip_id].append(trial)
        self.summary.presentation_count = len(selected)
        self._warn_unused_playlists(presentations, stored_trials)
        return dict(trials_by_clip)

    def exclude_overruns(
        self, trials_by_clip: dict[str, list[Trial]], video_infos: Mapping[str, VideoInfo], default_fps: Fraction
    ) -> dict[str, list[Trial]]:
        """Return the trials without those that last over a second longer than their video, unless `keep_mistimed`.

        The video may have stalled, looped or played at another rate, and the log does not say which frame was shown.
        """
        accepted = defaultdict(list)
        for clip_id, trials in trials_by_clip.items():
            info = video_infos.get(clip_id)
            for trial in trials:
                recorded = trial.recorded
                has_measured_end = not (trial.entry or recorded.logged_fps or recorded.presentation.open_ended)
                if info and has_measured_end and not self.keep_mistimed:
                    fps = parse_frame_rate(info.fps or default_fps)
                    video_us = info.start_us + get_duration_us(info.num_frames, fps, info.uneven_edges_us)
                    if recorded.duration_us > video_us + _MAX_OVERRUN_US:
                        item, reason = f"{clip_id} in {recorded.log_path}", InputExclusionReason.MISTIMED_CLIP
                        detail = _describe_overrun(recorded.duration_us, video_us)
                        self.summary.add_exclusion(item, reason, recorded.sample_count, detail)
                        self.summary.presentation_count -= 1
                        continue
                accepted[clip_id].append(trial)
        return dict(accepted)

    def _warn_stale_trials(self, presentations: list[RecordedPresentation], unmatched: list[TrialRecord]) -> None:
        """Warn of the `unmatched` stored trials whose subject, recording and fingerprint occur in `presentations`.

        A trial with a different fingerprint is skipped, because it may come from another part of the recording.
        """
        provided = {
            (recorded.subject, recorded.recording, fingerprint)
            for recorded in presentations
            for fingerprint in (recorded.fingerprint, None)
        }
        warning = (
            "no longer used from its log, but still in the dataset from an earlier build; "
            "to drop it, `remove` the recording and add it again with --add-removed"
        )
        for trial in unmatched:
            if (trial.subject, trial.recording, trial.fingerprint) in provided:
                self.summary.warnings[warning].append(f"{trial.stimulus} ({trial.subject})")

    def _warn_unused_playlists(self, presentations: list[RecordedPresentation], stored: list[TrialRecord]) -> None:
        names = {trial.stimulus for trial in stored}
        for recorded in presentations:
            names |= {recorded.presentation.stimulus, recorded.presentation.media}
        used_keys = {get_playlist_key(name or "") for name in names}
        if unused_keys := [key for key in self.playlists or () if key not in used_keys]:
            self.summary.warnings["in the playlists file but in no log"] += unused_keys

    def _find_clip_id(self, name: str) -> str | None:
        return self.video_ids.resolve_name(name) or self.existing_ids.resolve_name(name)

    def _register_clip_id(self, name: str) -> str:
        """Return the first spelling of `name` in this build, for a clip that is not among the known ids."""
        return self._new_ids.setdefault(normalize_name(name), name)

    def _find_clips(self, recorded: RecordedPresentation) -> list[tuple[str, PlaylistEntry | None]]:
        """Return the id and playlist entry of each clip of the stimulus, or record an exclusion and return []."""
        presentation = recorded.presentation
        names = [name for name in (presentation.media, presentation.stimulus) if name]
        if presentation.unusable:
            reason = InputExclusionReason.UNUSABLE_PRESENTATION
        elif self.playlists is not None:
            if keys := [key for key in map(get_playlist_key, reversed(names)) if key in self.playlists]:
                entries = self.playlists[keys[0]]
                if not self._check_playlist_duration(recorded, max(entries, key=lambda entry: entry.playlist_frames)):
                    return []
                return [
                    (self._find_clip_id(entry.clip_id) or self._register_clip_id(entry.clip_id), entry)
                    for entry in entries
                ]
            reason = InputExclusionReason.NOT_IN_PLAYLISTS
        else:
            clip_id = next(filter(None, (self._find_clip_id(derive_clip_id(name)) for name in names)), None)
            if clip_id or not self.video_ids:
                return [(clip_id or self._register_clip_id(derive_clip_id(names[0])), None)]
            reason = InputExclusionReason.UNKNOWN_CLIP
        item = presentation.stimulus or recorded.log_path
        self.summary.add_exclusion(item, reason, recorded.sample_count, presentation.unusable or "")
        return []

    def _check_playlist_duration(self, recorded: RecordedPresentation, last_entry: PlaylistEntry) -> bool:
        """Return whether to use `recorded`, and report it if its duration differs from that of its playlist.

        A stall or skip in playback shifts all later clips, and the log does not state when it occurred.
        """
        presentation, fps = recorded.presentation, last_entry.segment.fps
        if presentation.open_ended:
            warning = "only the onset is known, so a stall in the playlist cannot be detected"
            self.summary.warnings[warning].append(presentation.stimulus)
            return True
        excess_frames = _count_excess_frames(recorded, fps, get_frame_start_us(last_entry.playlist_frames, fps))
        if (abs(excess_frames) if presentation.end_known else excess_frames) <= TOLERANCE_FRAMES:
            return True
        item, detail = f"{presentation.stimulus} in {recorded.log_path}", f"{excess_frames / fps:+.2f} s"
        if self.keep_mistimed:
            warning = "presented for a longer or shorter time than the playlist lasts"
            self.summary.warnings[warning].append(f"{item} ({detail})")
        else:
            self.summary.add_exclusion(item, InputExclusionReason.MISTIMED_PLAYLIST, recorded.sample_count, detail)
        return self.keep_mistimed


def find_overruns(trials: list[TrialRecord], clips: Mapping[str, ClipRecord]) -> list[str]:
    """Describe the `trials` that last more than a few frames longer than their clip's video."""
    overruns = []
    for trial in trials:
        clip = clips[trial.clip_id]
        if clip.video and trial.num_past_end and trial.finished is None:
            video_us = get_duration_us(clip.num_frames, parse_frame_rate(clip.fps), clip.frame_edges_us)
            if (trial.duration_us - video_us) * clip.fps > TOLERANCE_FRAMES * 1e6:
                overruns.append(f"{clip.clip_id} ({trial.subject}, {_describe_overrun(trial.duration_us, video_us)})")
    return overruns


def _describe_overrun(duration_us: int, video_us: int) -> str:
    return f"{duration_us / 1e6:.1f} s for a video of {video_us / 1e6:.1f} s"


def _check_same_recording(
    recorded: RecordedPresentation, record: PresentationRecord, duplicate: RecordedPresentation | None
) -> None:
    """Reject a presentation whose names and onset match `record` but whose gaze does not, since one would be lost.

    `duplicate` is an earlier presentation of this build that has the same record.
    """
    if recorded.fingerprint and record.fingerprint not in (None, recorded.fingerprint):
        raise InputError(
            f"{recorded.log_path} and {duplicate.log_path if duplicate else 'the dataset'} both have the stimulus "
            f"'{recorded.presentation.stimulus}' at {record.onset_us / 1e6:g} s in the recording "
            f"'{recorded.recording}', but start with different gaze samples. If they are two recordings, give one "
            "another participant or recording name. If they are two exports of one recording, use only one: to replace "
            "the stored one, `remove` it and pass --add-removed, or build into a new directory."
        )


def _create_trials(
    recorded: RecordedPresentation, presentation_id: int, clips: list[tuple[str, PlaylistEntry | None]]
) -> list[Trial]:
    """Return a trial for each of `clips` that started before the presentation ended."""
    is_finished = None
    if last_entry := clips[-1][1]:
        segment = last_entry.segment
        is_finished = _count_excess_frames(recorded, segment.fps, segment.end_us) >= -TOLERANCE_FRAMES
    trials = (Trial(clip_id, recorded, presentation_id, entry, is_finished) for clip_id, entry in clips)
    return [trial for trial in trials if trial.start_us < trial.end_us]


def _is_truncated(recorded: RecordedPresentation, trials: list[Trial], record: PresentationRecord) -> bool:
    """Return whether the log ends during this presentation, earlier than the version that the dataset stores."""
    if recorded.presentation.end_known or any(trial.is_finished for trial in trials):
        return False
    onset_shift_us = recorded.presentation.start_us - record.onset_us
    duration_us = sum(trial.end_us - trial.start_us for trial in trials)
    if 0 < onset_shift_us < record.stored_duration_us:  # a corrected onset shortens it without truncating it
        duration_us += onset_shift_us
    return duration_us < record.stored_duration_us - ONSET_TOLERANCE_US


def _count_excess_frames(recorded: RecordedPresentation, fps: Fraction, expected_us: int) -> float:
    """Return by how many frames at `fps` the presentation lasted longer than `expected_us`."""
    return (recorded.duration_us - expected_us) * float(fps) / 1e6
