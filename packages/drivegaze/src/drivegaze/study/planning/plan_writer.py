"""Writing a plan without losing an existing one, since logs are unusable without the playlists of their sessions."""

import csv
import io
import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from drivegaze.study.planning.rendering import Playlist, read_video_signature
from drivegaze.study.planning.summary import PLAYLISTS_FILE, SCHEDULE_FILE, VIDEO_DIRECTORY, StudyPlan
from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.utils.files import PARTIAL_FILE_PATTERN, get_work_directory, write_atomically

COMMAND = "drivegaze plan"


def encode_csv(rows: Iterable[Sequence[object]]) -> bytes:
    """Return `rows` as the contents of a UTF-8 CSV file."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


class PlanWriter:
    """Writes `tables`, the rows of each file by name. A hidden snapshot of each table detects a user's later edits."""

    def __init__(self, plan: StudyPlan, tables: Mapping[str, Iterable[Sequence[object]]]) -> None:
        self._plan, self._tables = plan, {name: encode_csv(rows) for name, rows in tables.items()}
        self._directory, self._snapshot_directory = plan.directory, get_work_directory(plan.directory, COMMAND)

    def resolve_conflicts(self, playlists: list[Playlist], replace: bool) -> None:
        """Raise if existing files contradict the new plan. If `replace`, archive such tables and delete such videos."""
        video_directory = self._directory / VIDEO_DIRECTORY
        for partial_path in video_directory.glob(PARTIAL_FILE_PATTERN):
            partial_path.unlink()
        expected = {playlist.video_path: playlist.compute_signature() for playlist in playlists}
        existing = {path: read_video_signature(path) for path in sorted(video_directory.glob("playlist-*.mp4"))}
        unrecognized_videos = [path for path, signature in existing.items() if signature is None and path in expected]
        if unrecognized_videos:
            raise InputError(
                f"{format_truncated_list(unrecognized_videos)}: corrupt, or not written by `{COMMAND}`. "
                "Move each listed file elsewhere, and run the command again."
            )
        videos = [path for path, signature in existing.items() if signature not in (None, expected.get(path))]
        tables = [self._directory / name for name in self._tables if self._has_conflict(name)]
        if (videos or tables) and not replace:
            names = format_truncated_list(path.name for path in [*tables, *videos])
            raise InputError(
                f"{self._directory} contains a different plan: {names} would change. Specify a new --out, or "
                "--replace if no session has been recorded with the existing plan."
            )
        if tables:
            self._move_to_archive(tables)
        for video in videos:
            video.unlink()

    def write_tables(self) -> None:
        """Write each table that is missing or has changed in the plan. A user's edits to an unchanged one remain."""
        for name in (SCHEDULE_FILE, PLAYLISTS_FILE):
            path, (planned, current, snapshot) = self._directory / name, self._read_versions(name)
            if current is not None and planned == snapshot:
                if current != planned:
                    self._plan.warnings.append(f"{path} has been edited, and was not overwritten.")
                continue
            if current is not None and current != planned:
                self._plan.warnings.append(f"{path} was rewritten. Each subject's order of playlists is unchanged.")
            for destination in (path, self._snapshot_directory / name):
                with write_atomically(destination) as temporary_path:
                    temporary_path.write_bytes(planned)

    def _read_versions(self, name: str) -> tuple[bytes, bytes | None, bytes | None]:
        """Return the table `name` as planned now, as it is on disk, and as it was last written."""
        paths = self._directory / name, self._snapshot_directory / name
        current, snapshot = (path.read_bytes() if path.exists() else None for path in paths)
        return self._tables[name], current, snapshot

    def _has_conflict(self, name: str) -> bool:
        planned, current, snapshot = self._read_versions(name)
        if current is None or planned in (current, snapshot):
            return False
        # If the playlists are unchanged, so is each subject's playlist order, and an unedited schedule can be extended.
        return name == PLAYLISTS_FILE or current != snapshot or self._has_conflict(PLAYLISTS_FILE)

    def _move_to_archive(self, tables: list[Path]) -> None:
        candidates = (self._directory / "replaced" / str(index) for index in itertools.count(1))
        archive_directory = next(directory for directory in candidates if not directory.exists())
        archive_directory.mkdir(parents=True)
        for table in tables:
            table.rename(archive_directory / table.name)
        names = " and ".join(table.name for table in tables)
        self._plan.warnings.append(f"Moved the previous {names} to {archive_directory}.")
