"""Appending to a session log on background threads, so that neither the display nor the tracker is blocked."""

import json
import os
import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from drivegaze.logs.session_log import COLUMNS, SessionEnd, SessionSetup
from drivegaze.study.recording.tracker import EyeSample, GazeSample, SessionStoppedError

BYTES_PER_ROW = 200
"""The estimated size of a log row, for the check of free disk space."""
_WRITE_INTERVAL_S, _SYNC_INTERVAL_S = 0.1, 0.5

SessionEvent = tuple[str, int, dict[str, Any]]
"""The values of the columns `kind`, `time_us` and `details`."""
_LogRow = GazeSample | tuple[str, int, int | str, str]
"""A sample, or the values of the columns `kind`, `time_us`, `frame` and `details`."""


class SessionLogWriter:
    """Creates the log `path`, which must not exist. A write error sets `error_message` and raises nothing."""

    def __init__(self, path: Path, setup: SessionSetup, calibration_events: list[SessionEvent]) -> None:
        self.path, self._origin_us = path, setup.clock_origin_us
        self.row_counts: Counter[str] = Counter()
        self.valid_sample_count = 0
        self.error_message: str | None = None
        self._pending_rows: deque[_LogRow] = deque()
        self.log_event("setup", self._origin_us, asdict(setup) | {"started": setup.started.isoformat()})
        for event in calibration_events:
            self.log_event(*event)
        self._file = path.open("xb", buffering=0)
        self._write_pending_rows("\t".join(COLUMNS) + "\n")
        if self.error_message:
            self._file.close()
            path.unlink()
            raise SessionStoppedError(self.error_message)
        self._stop_event = threading.Event()
        # With one thread, a slow fsync would keep samples in memory, where killing the process would lose them.
        tasks = [(self._write_pending_rows, _WRITE_INTERVAL_S), (self._sync_file, _SYNC_INTERVAL_S)]
        self._threads = [threading.Thread(target=self._run_periodically, args=task, daemon=True) for task in tasks]
        for thread in self._threads:
            thread.start()

    def log_sample(self, sample: GazeSample) -> None:
        self._pending_rows.append(sample)

    def log_frame(self, index: int, time_us: int) -> None:
        self._pending_rows.append(("frame", time_us, index, ""))

    def log_event(self, kind: str, time_us: int, details: dict[str, Any] | None = None) -> None:
        # ASCII JSON has no tabs and no multibyte characters to truncate, and is never a spreadsheet formula.
        self._pending_rows.append((kind, time_us, "", json.dumps(details) if details else ""))

    def close(self, end_us: int, stop_reason: str | None) -> None:
        """Write the pending rows and the `end` row. `stop_reason` is None if the video was played to its end."""
        self._stop_event.set()
        for thread in self._threads:
            thread.join()
        self._write_pending_rows()
        counts = self.row_counts["sample"], self.row_counts["frame"]
        end = SessionEnd(stop_reason is None, stop_reason or "the video ended", *counts)
        self._append_text(self._format_row(("end", end_us, "", json.dumps(asdict(end)))))
        self._sync_file()
        self._file.close()

    def _run_periodically(self, task: Callable[[], None], interval_s: float) -> None:
        while not self._stop_event.wait(interval_s):
            task()

    def _write_pending_rows(self, header: str = "") -> None:
        rows = (self._pending_rows.popleft() for _ in range(len(self._pending_rows)))
        self._append_text(header + "".join(map(self._format_row, rows)))

    def _append_text(self, text: str) -> None:
        """Write `text` unless an earlier write has failed, so that only the last line can be truncated."""
        data = text.encode()
        try:
            while data and not self.error_message:
                data = data[self._file.write(data) :]
        except OSError as error:
            self._store_error(error)

    def _sync_file(self) -> None:
        try:
            os.fsync(self._file.fileno())
        except OSError as error:
            self._store_error(error)

    def _store_error(self, error: OSError) -> None:
        self.error_message = f"cannot write to {self.path.parent} ({error.strerror}); check the free disk space"

    def _format_row(self, row: _LogRow) -> str:
        if isinstance(row, GazeSample):
            self.row_counts["sample"] += 1
            self.valid_sample_count += row.left.valid or row.right.valid
            eyes = f"{_format_eye_cells(row.left)}\t{_format_eye_cells(row.right)}"
            return f"sample\t{row.time_us - self._origin_us}\t\t\t{row.device_time_us}\t{eyes}\n"
        kind, time_us, frame, details = row
        self.row_counts[kind] += 1
        return f"{kind}\t{time_us - self._origin_us}\t{frame}\t{details}" + "\t" * (len(COLUMNS) - 4) + "\n"


def _format_eye_cells(eye: EyeSample) -> str:
    cells = "{:.6f}\t{:.6f}\t{:.2f}\t{:.2f}\t{:.2f}\t{:d}\t{:.4f}\t{:d}\t{:.2f}\t{:.2f}\t{:.2f}\t{:d}".format(
        *eye.gaze, *eye.point_mm, eye.valid, eye.pupil_mm, eye.pupil_valid, *eye.origin_mm, eye.origin_valid
    )
    return cells.replace("nan", "")
