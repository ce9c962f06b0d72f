"""The order in which each subject watches the playlists, and the times of the sessions on one eye tracker."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date

import numpy as np

from drivegaze.utils.errors import InputError

SCHEDULE_COLUMNS = ("subject", "sitting", "playlist", "day", "date", "start", "end")
REST_MINUTES = 60
MAX_SUBJECTS = 1000
MAX_SESSIONS = 200_000
_SLOT_MINUTES = 5
_MINUTES_PER_DAY = 24 * 60


@dataclass(frozen=True)
class ScheduledSession:
    """A row of `schedule.csv`. `ordinal` (the subject's nth session) and `day` start at 1; minute 0 is midnight."""

    subject: str
    ordinal: int
    playlist: str
    day: int
    start_minute: int
    end_minute: int


def generate_playlist_orders(playlist_count: int, subject_count: int) -> list[list[int]]:
    """Return each subject's playlist indices: rows of a Williams square, which balances position and predecessor.

    A study usually has fewer subjects than the square has rows, and adjacent rows are nearly equal. Rows are therefore
    assigned in bit-reversed order (0, 1/2, 1/4, 3/4, ...), which also keeps them unchanged when subjects are added.
    """
    first_row = [(step + 1) // 2 if step % 2 else -(step // 2) for step in range(playlist_count)]
    bits = playlist_count.bit_length()
    shifts = dict.fromkeys(int(f"{index:0{bits}b}"[::-1], 2) * playlist_count >> bits for index in range(1 << bits))
    rows = [(shift, 1) for shift in shifts]
    if playlist_count % 2:  # a square of odd order is balanced only together with its reversed rows
        rows += [(shift, -1) for shift in shifts]
    subject_rows = (rows[subject % len(rows)] for subject in range(subject_count))
    return [[(index + shift) % playlist_count for index in first_row[::step]] for shift, step in subject_rows]


def parse_working_hours(text: str) -> tuple[int, int]:
    """Parse a period such as `09:00-17:00` or `9-17` into its start and end, in minutes from midnight."""
    time_pattern = r"(\d{1,2})(?:[:.]([0-5]\d))?"
    if match := re.fullmatch(rf"{time_pattern}\s*[-\u2013]\s*{time_pattern}", text.strip()):
        start, end = (int(match[group]) * 60 + int(match[group + 1] or 0) for group in (1, 3))
        if start < end <= _MINUTES_PER_DAY:
            return start, end
    raise InputError(f"--hours must be a start and a later end on the 24-hour clock, as in 09:00-17:00, got '{text}'.")


def schedule_sessions(
    playlist_minutes: Mapping[str, float], subject_count: int, working_hours: tuple[int, int], setup_minutes: float
) -> list[ScheduledSession]:
    """Return a session for each subject and playlist, in chronological order.

    The next session goes to the subject whose rest period ends first. Ties go to a subject who already has a session
    on that day, to minimize visits to the lab, and then to the one with the fewest sessions.
    """
    names, (day_start, day_end) = list(playlist_minutes), working_hours
    if (count := len(names) * subject_count) > MAX_SESSIONS:
        raise InputError(f"The plan needs {count:,} sessions, but the limit is {MAX_SESSIONS:,}. Reduce --subjects.")
    durations = [math.ceil((playlist_minutes[name] + setup_minutes) / _SLOT_MINUTES) * _SLOT_MINUTES for name in names]
    if max(durations) > day_end - day_start:
        raise InputError(
            f"The longest session takes {max(durations):,} minutes, but --hours allows {day_end - day_start:,} a day. "
            "Extend --hours, or reduce --minutes or --setup."
        )
    orders = generate_playlist_orders(len(names), subject_count)
    session_counts, rest_ends, last_days = (np.zeros(subject_count, np.int64) for _ in range(3))
    sessions: list[ScheduledSession] = []
    day, minute = 1, day_start
    while len(candidates := np.flatnonzero(session_counts < len(names))):
        starts = np.maximum(rest_ends[candidates], minute)
        best = np.lexsort((session_counts[candidates], last_days[candidates] != day, starts))[0]
        subject, start = int(candidates[best]), int(starts[best])
        playlist = orders[subject][session_counts[subject]]
        if start + durations[playlist] > day_end:
            day, minute, rest_ends = day + 1, day_start, rest_ends - _MINUTES_PER_DAY
            continue
        minute = start + durations[playlist]
        session_counts[subject] += 1
        rest_ends[subject], last_days[subject] = minute + REST_MINUTES, day
        code, ordinal = f"P{subject + 1:02}", int(session_counts[subject])
        sessions.append(ScheduledSession(code, ordinal, names[playlist], day, start, minute))
    return sessions


def iter_schedule_rows(sessions: list[ScheduledSession], first_day: date | str | None) -> Iterator[list[object]]:
    """Yield the header and the rows of `schedule.csv`."""
    yield list(SCHEDULE_COLUMNS)
    for session in sessions:
        date_cell = np.busday_offset(first_day, session.day - 1, roll="forward") if first_day else ""
        times = [f"{minute // 60:02}:{minute % 60:02}" for minute in (session.start_minute, session.end_minute)]
        yield [session.subject, session.ordinal, session.playlist, session.day, date_cell, *times]
