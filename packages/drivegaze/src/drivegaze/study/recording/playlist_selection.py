"""Selection of a subject's next playlist, and the check of the rest period between sessions."""

import logging
import math
import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from drivegaze.dataset.playlists import get_playlist_key
from drivegaze.formats.clip_ids import normalize_name
from drivegaze.logs.session_log import SESSION_SUFFIX, SessionMetadata, has_session_suffix, read_session_metadata
from drivegaze.study.planning.schedule import REST_MINUTES
from drivegaze.study.planning.summary import SCHEDULE_FILE, VIDEO_DIRECTORY
from drivegaze.tables import TableRow, read_rows
from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.utils.files import walk_directories

logger = logging.getLogger(__name__)

_MIN_DURATION_FOR_REST = timedelta(minutes=1)


@dataclass(frozen=True)
class PlaylistAssignment:
    """The video that `subject` watches in a session. Its file name without the extension is the stimulus name."""

    subject: str
    video_path: Path


def find_previous_sessions(log_directory: Path, subject: str) -> list[SessionMetadata]:
    """Return the sessions of `subject` at any depth below `log_directory`, except mouse simulations."""
    sessions = []
    for directory, _, names in walk_directories(log_directory):
        for path in (directory / name for name in names if has_session_suffix(directory / name, SESSION_SUFFIX)):
            try:
                sessions.append(read_session_metadata(path))
            except (InputError, OSError) as error:
                logger.warning(f"Ignoring an unreadable session log: {error}")
    real_sessions = [session for session in sessions if not session.setup.rehearsal]
    return [session for session in real_sessions if normalize_name(session.setup.subject) == normalize_name(subject)]


def select_playlist(
    source: Path, subject: str, playlist: str | None, previous_sessions: list[SessionMetadata], is_simulation: bool
) -> PlaylistAssignment:
    """Select the video `source`, or from the plan `source` either `playlist` or the subject's first unfinished one.

    The subject's spelling comes from `previous_sessions` or the schedule, so that p01 and P01 remain one subject.
    """
    subject = previous_sessions[0].setup.subject if previous_sessions else subject
    if not source.is_dir():
        if playlist:
            raise InputError(f"--playlist requires the output directory of `plan`, but {source} is not a directory.")
        return PlaylistAssignment(subject, source)
    path, video_directory = source / SCHEDULE_FILE, source / VIDEO_DIRECTORY
    if not path.is_file():
        raise InputError(f"{source} contains no {SCHEDULE_FILE}. Specify the output directory of `plan`, or a video.")
    rows = sorted(read_rows(path, ("subject", "sitting", "playlist")), key=lambda row: row.parse_index("sitting") or 0)
    subject_rows = [row for row in rows if normalize_name(row.cells["subject"]) == normalize_name(subject)]
    if subject_rows and not previous_sessions:
        subject = subject_rows[0].cells["subject"]
    if playlist:
        candidates = [row for row in rows if get_playlist_key(playlist) in _list_aliases(row.cells["playlist"])]
        if not candidates:
            raise InputError(f"{path} has no playlist '{playlist}'; it has {_format_column(rows, 'playlist')}.")
    elif subject_rows or is_simulation:
        finished = {
            get_playlist_key(log.setup.stimulus) for log in previous_sessions if log.finished and not is_simulation
        }
        candidates = [row for row in subject_rows or rows if get_playlist_key(row.cells["playlist"]) not in finished]
        if not candidates:
            raise InputError(f"{subject} has finished every playlist in {path}. To repeat one, specify --playlist.")
    else:
        raise InputError(
            f"{path} has no subject '{subject}'; it has {_format_column(rows, 'subject')}. "
            "To record another subject, add rows to the schedule or specify --playlist."
        )
    name = candidates[0].cells["playlist"]
    for video_path in sorted(video_directory.glob("*.mp4")):
        if get_playlist_key(video_path.name) == get_playlist_key(name):
            return PlaylistAssignment(subject, video_path)
    raise candidates[0].make_error(f"{video_directory} contains no video for '{name}'. Run `plan` again to render it.")


def check_rest_period(subject: str, previous_sessions: list[SessionMetadata], now: datetime) -> None:
    """Raise if a session ended less than `REST_MINUTES` before `now`. Sessions aborted within a minute are ignored."""
    sessions = [log for log in previous_sessions if log.finished or log.duration >= _MIN_DURATION_FOR_REST]
    end_times = [session.setup.started + session.duration for session in sessions]
    if end_times and now < (rest_end := max(end_times) + timedelta(minutes=REST_MINUTES)):
        raise InputError(
            f"The last session of {subject} ended at {max(end_times).astimezone():%Y-%m-%d %H:%M}, and the rest period "
            f"is {REST_MINUTES} min. Wait {math.ceil((rest_end - now).total_seconds() / 60)} min, "
            "or specify --ignore-rest."
        )


def _list_aliases(playlist: str) -> tuple[str, str]:
    """Return the key of `playlist` with and without the digest that `plan` appends to its name."""
    key = get_playlist_key(playlist)
    return key, re.sub(r"-[0-9a-f]{6}$", "", key)


def _format_column(rows: list[TableRow], column: str) -> str:
    return format_truncated_list(sorted({row.cells[column] for row in rows}))
