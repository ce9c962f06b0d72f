"""Reads a `--column` table whose samples have the video's frame number instead of a time."""

import numpy as np

from drivegaze.logs.column_mapping import FIRST_FRAME_BY_ROLE
from drivegaze.logs.custom_table import CustomTableFormat
from drivegaze.logs.recording import NOMINAL_FPS
from drivegaze.tables import ColumnBatch
from drivegaze.utils.errors import InputError

_MAX_FRAME_NUMBER = 10**8


class FrameTableFormat(CustomTableFormat):
    """A table whose time unit is one frame. The builder converts the times once it knows each clip's frame rate."""

    is_frame_indexed = True

    @property
    def clock(self) -> str:
        return f"{super().clock} at a nominal {NOMINAL_FPS} fps"

    def read_timestamps(self, batch: ColumnBatch) -> np.ndarray:
        frames = batch.parse_numbers("time")
        if (is_invalid := (frames < 0) | (frames > _MAX_FRAME_NUMBER) | (frames % 1 > 0)).any():
            message = (
                f"a frame number must be an integer from 0 to {_MAX_FRAME_NUMBER:,}, got {frames[is_invalid][0]:g}."
            )
            raise batch.make_error(int(is_invalid.argmax()), "time", message)
        return frames[:, None]

    def resolve_times(self, timestamps: np.ndarray) -> tuple[np.ndarray, str, list[str]]:
        """Distribute the samples of each frame evenly over it, so that a single sample is at the frame's midpoint."""
        frames, notes = timestamps[:, 0], []
        if (first_frame := FIRST_FRAME_BY_ROLE[self._mapping.time_unit]) is None:
            first_frame = min(int(frames.min()), 1)
            notes.append(f"the lowest frame number, {first_frame}, is assumed to be the video's first frame.")
        if frames.min() < first_frame or (notes and frames.min() > 1):
            raise InputError(
                f"{self.header.path}: the lowest frame number is {frames.min():g}. Specify whether a video's first "
                "frame is 0 or 1 with --column frame_from_0=HEADER or --column frame_from_1=HEADER."
            )
        starts = np.flatnonzero(np.diff(frames, prepend=-1))
        counts = np.diff(starts, append=len(frames))
        phases = (np.arange(len(frames)) - starts.repeat(counts) + 0.5) / counts.repeat(counts)
        return frames - first_frame + phases, self.clock, notes

    def get_us_per_unit(self, clock: str, times: np.ndarray) -> float:
        return 1e6 / NOMINAL_FPS
