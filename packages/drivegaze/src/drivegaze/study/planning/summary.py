"""The result of `plan_study`, and the summary that `drivegaze plan` prints."""

from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from drivegaze.dataset.playlists import PlaylistEntry
from drivegaze.study.planning.schedule import ScheduledSession
from drivegaze.utils.errors import format_count, format_truncated_list
from drivegaze.utils.exclusions import Exclusion

PLAYLISTS_FILE, SCHEDULE_FILE, VIDEO_DIRECTORY = "playlists.csv", "schedule.csv", "playlists"


class PlanExclusionReason(Enum):
    UNREADABLE = "unreadable"
    MISSING_VIDEO = "in the workbook, but missing from --clips"


class ClipWarning(Enum):
    TYPE_FROM_DIRECTORY = "Clips without an accident type are grouped by directory"
    NO_TYPE = "Clips without an accident type or a subdirectory form one group"
    FRAME_COUNT_MISMATCH = "Clips whose annotated frame count is wrong are shown at their actual length"
    DEFAULT_FPS = "Clips without a frame rate are played at --fps"
    VARIABLE_FPS = "Clips with a variable frame rate are played at their mean rate"
    LONGER_THAN_PLAYLIST = "Clips longer than --minutes are shown in full"
    FRAMES_SKIPPED = "Clips with a frame rate above --playlist-fps have frames skipped"


@dataclass
class StudyPlan:
    """The playlists and sessions of a study. `playlists` and `type_labels` are keyed by playlist name."""

    directory: Path
    playlists: dict[str, list[PlaylistEntry]] = field(default_factory=dict)
    type_labels: dict[str, list[str]] = field(default_factory=dict)
    sessions: list[ScheduledSession] = field(default_factory=list)
    rendered_video_count: int = 0
    reused_video_count: int = 0
    exclusions: list[Exclusion] = field(default_factory=list)
    clip_warnings: defaultdict[ClipWarning, list[str]] = field(default_factory=lambda: defaultdict(list))
    warnings: list[str] = field(default_factory=list)

    @property
    def minutes(self) -> dict[str, float]:
        """The duration in minutes of each playlist, by name."""
        return {
            name: float(last.playlist_frames / last.segment.fps / 60) for name, (*_, last) in self.playlists.items()
        }

    def __str__(self) -> str:
        minutes, clip_count = self.minutes, sum(map(len, self.playlists.values()))
        subject_count = len({session.subject for session in self.sessions})
        lines = [
            f"{name} {minutes[name]:5.1f} min {format_count(len(entries), 'clip'):>11}  "
            + format_truncated_list(self.type_labels[name], 3)
            for name, entries in self.playlists.items()
        ]
        for reason in PlanExclusionReason:
            if exclusions := [exclusion for exclusion in self.exclusions if exclusion.reason is reason]:
                clip_ids = format_truncated_list(exclusion.item for exclusion in exclusions)
                lines.append(f"Excluded {format_count(len(exclusions), 'clip')} ({reason.value}): {clip_ids}")
                lines += [f"  {exclusion.detail}" for exclusion in exclusions if exclusion.detail]
        lines += [f"Warning: {key.value}: {format_truncated_list(clips)}" for key, clips in self.clip_warnings.items()]
        lines += [f"Warning: {warning}" for warning in self.warnings]
        lines += [
            f"Planned {format_count(clip_count, 'clip')} in {format_count(len(minutes), 'playlist')} of "
            f"{min(minutes.values()):.1f} to {max(minutes.values()):.1f} minutes: {self.directory / PLAYLISTS_FILE}",
            f"Scheduled {format_count(len(self.sessions), 'session')} for {format_count(subject_count, 'subject')} "
            f"over {format_count(self.sessions[-1].day, 'working day')}: {self.directory / SCHEDULE_FILE}",
            f"Rendered {format_count(self.rendered_video_count, 'video')} and reused {self.reused_video_count:,}: "
            f"{self.directory / VIDEO_DIRECTORY}"
            if self.rendered_video_count or self.reused_video_count
            else "No videos were rendered.",
        ]
        return "\n".join(lines)
