"""Reads the MATLAB files of the Lund2013 dataset, whose samples were labeled by human coders."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from drivegaze.gaze import events
from drivegaze.logs.recording import Recording, create_samples, derive_recording_name, round_size
from drivegaze.logs.timestamps import infer_us_per_unit, sort_by_time
from drivegaze.tables import NoHeaderError
from drivegaze.tables.matlab import MAX_BYTES, load_variables
from drivegaze.utils.errors import InputError

MAGIC = b"MATLAB "
_CLOCK = "the first column of ETdata.pos"
_FIXATION_LABEL, _SACCADE_LABEL, _PURSUIT_LABEL = 1, 2, 4


def read_recordings(path: Path) -> Iterator[Recording]:
    """Yield the single recording of a Lund2013 file."""
    data = _load_struct(path)
    try:
        rows = np.atleast_2d(np.asarray(data["pos"], float))
        times, _, _, x, y, labels = rows.reshape(-1, rows.shape[-1]).T[:6]
        width, height = np.asarray(data["screenRes"], float).ravel().tolist()
    except (KeyError, IndexError, TypeError, ValueError):
        raise InputError(f"{path}: ETdata needs pos, with six columns, and screenRes, with two numbers.") from None
    if not len(times) or not np.all(np.abs(np.append(times, [width, height])) < 2**53) or np.isinf(rows).any():
        raise InputError(f"{path}: ETdata has no samples, or has times or sizes that are missing or out of range.")
    label_masks = [np.isin(labels, [_FIXATION_LABEL, _PURSUIT_LABEL]), labels == _SACCADE_LABEL]
    event_codes = np.select(label_masks, [events.FIXATION, events.SACCADE], events.OTHER)
    samples = create_samples(np.where((x == 0) & (y == 0), np.nan, x), y, event_codes)
    # `sampFreq` is wrong in some files, so the rate is derived from the timestamps.
    samples["time_us"] = np.rint(times * infer_us_per_unit(path, _CLOCK, times, "us"))
    name, screen = derive_recording_name(samples), round_size(height, width)
    yield Recording("", name, sort_by_time(samples), [], screen, format="Lund2013", clock=_CLOCK)


def _load_struct(path: Path) -> Any:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if not content.startswith(b"MATLAB 5") or len(content) > MAX_BYTES:
        raise NoHeaderError(f"{path} is not a Lund2013 file. Expected MATLAB format 5 and up to {MAX_BYTES >> 20} MB.")
    try:
        variables = load_variables(content, ["ETdata"], simplify_cells=True)
    except ValueError as error:
        raise InputError(f"{path} is a corrupt MATLAB file ({error}). Copy or save it again.") from None
    if "ETdata" not in variables:
        raise NoHeaderError(f"{path} is a MATLAB file without Lund2013's struct ETdata.")
    return variables["ETdata"]
