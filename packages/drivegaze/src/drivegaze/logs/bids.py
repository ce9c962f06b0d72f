"""Reads BIDS eye-tracking recordings; see `data_specs/bids-physio.md`."""

import json
import re
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from drivegaze.gaze.events import OTHER
from drivegaze.logs.lost_gaze import find_placeholders
from drivegaze.logs.onsets import Onset, replace_presentations
from drivegaze.logs.recording import Recording, average_eyes, create_samples, round_size
from drivegaze.logs.table_format import is_fractional
from drivegaze.logs.timestamps import US_PER_UNIT, infer_us_per_unit
from drivegaze.logs.unsupported import UnsupportedFormatError
from drivegaze.tables import NoHeaderError, TableHeader, iter_column_batches, read_lines, read_rows
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import check_file_size
from drivegaze.video import Size

_FILE_NAME = re.compile(r"(?P<run>sub-[^_]+(_[^_]+-[^_]+)*?)(_recording-(?P<label>[^_]+))?_physio\.tsv(\.gz)?")
_COLUMNS = ("timestamp", "x_coordinate", "y_coordinate")
_CLOCK = "'timestamp'"
_MAX_SIDECAR_DEPTH = 4
"""The count of directory levels that can hold sidecars: dataset root, subject, session and data type."""


def is_physio_file(path: Path) -> bool:
    """Return whether `path` is named like a BIDS physiological recording."""
    return _FILE_NAME.fullmatch(path.name) is not None


def find_eye_files(path: Path) -> list[Path]:
    """Return the sorted per-eye files of the same run as `path`, or `[path]` if `path` is not a per-eye file."""
    match = _FILE_NAME.fullmatch(path.name)
    if not match or not re.fullmatch(r"eye\d|left|right", match["label"] or ""):
        return [path]
    labels = ("eye1", "eye2", "eye3", "left", "right")
    prefix, suffix = path.name[: match.start("label")], path.name[match.end("label") :]
    return sorted({path, *filter(Path.is_file, (path.with_name(prefix + label + suffix) for label in labels))})


def read_recordings(path: Path, screen_option: Size | None) -> Iterator[Recording]:
    """Yield the run that `path` belongs to, with the mean gaze of all its eyes' files, in screen pixels."""
    match = _FILE_NAME.fullmatch(path.name)
    assert match is not None
    notes: list[str] = []
    try:
        display = _read_sidecars(path, "events").get("StimulusPresentation", {})
        resolution = display.get("ScreenResolution")
        screen = round_size(resolution[1], resolution[0]) if isinstance(resolution, list) else None
        eye_paths = find_eye_files(path)
        sidecars = [_read_sidecars(eye_path, "physio") for eye_path in eye_paths]
        eyes = [_read_eye(eye_path, sidecar, notes) for eye_path, sidecar in zip(eye_paths, sidecars, strict=True)]
        run_start_us = int(eyes[0]["time_us"][0]) - round(float(sidecars[0].get("StartTime", 0)) * 1e6)
        origin = list(display.get("ScreenOrigin", ["top", "left"]))
    except InputError:
        raise
    except (AttributeError, IndexError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{path}: a JSON sidecar has a value of the wrong type ({error}).") from None
    samples = reduce(_merge_eyes, eyes)
    _move_origin_to_top_left(path, samples, origin, screen or screen_option)
    subject, _, name = match["run"].partition("_")
    recording = Recording(subject, name, samples, [], screen, notes, format="BIDS", clock=_CLOCK)
    onsets = _read_onsets(path.with_name(f"{match['run']}_events.tsv"), run_start_us)
    yield replace_presentations(recording, onsets) if onsets else recording


def _read_sidecars(path: Path, suffix: str) -> dict[str, Any]:
    """Merge the `*_<suffix>.json` files that apply to `path`. The nearest file takes precedence, as in BIDS."""
    entities = set(path.name.split("_")[:-1])
    directories = list(path.absolute().parents)[:_MAX_SIDECAR_DEPTH]
    root_index = next((i for i, parent in enumerate(directories) if (parent / "dataset_description.json").exists()), 0)
    merged: dict[str, Any] = {}
    for directory in reversed(directories[: root_index + 1]):
        for sidecar in sorted(directory.glob(f"*_{suffix}.json"), key=lambda sidecar: sidecar.name.count("_")):
            if set(sidecar.name.split("_")[:-1]) <= entities:
                try:
                    merged |= json.loads("".join(read_lines(check_file_size(sidecar, 10, "a JSON sidecar"))))
                except (json.JSONDecodeError, RecursionError) as error:
                    raise InputError(f"{sidecar} is not valid JSON: {error}.") from None
    return merged


def _check_sidecar(path: Path, sidecar: dict[str, Any]) -> None:
    if "Columns" not in sidecar:
        raise InputError(f"{path} is a BIDS recording, but has no sidecar *_physio.json that lists its Columns.")
    if missing_columns := [name for name in _COLUMNS if name not in sidecar["Columns"]]:
        if sidecar.get("PhysioType") == "eyetrack":
            raise InputError(f"{path}: its sidecar's Columns do not include {', '.join(missing_columns)}.")
        raise UnsupportedFormatError(path, "a BIDS physiological recording without gaze columns")
    if (system := sidecar.get("SampleCoordinateSystem", "gaze-on-screen")) != "gaze-on-screen":
        raise InputError(f"{path}: SampleCoordinateSystem must be 'gaze-on-screen', got {system!r}.")
    unit = sidecar.get("x_coordinate", {}).get("Units") or sidecar.get("SampleCoordinateUnits", "pixel")
    if unit.casefold() not in ("pixel", "pixels", "px"):
        raise InputError(f"{path}: the Units of x_coordinate must be 'pixel', got {unit!r}.")


def _read_eye(path: Path, sidecar: dict[str, Any], notes: list[str]) -> np.ndarray:
    _check_sidecar(path, sidecar)
    header = TableHeader(path, "\t", 0, list(map(str, sidecar["Columns"])))
    arrays = [np.empty((len(_COLUMNS), 0))]
    for raw_batch in iter_column_batches(header, {name: header.column_names.index(name) for name in _COLUMNS}, notes):
        batch = raw_batch.filter_rows(~raw_batch.find_blank_rows())
        arrays.append(np.array([batch.parse_numbers(name, max_value=0) for name in _COLUMNS]))
        if (is_missing := np.isnan(arrays[-1][0])).any():
            raise batch.make_error(int(is_missing.argmax()), "timestamp", "the time is missing.")
    columns = np.concatenate(arrays, axis=1)
    times, points = columns[0], columns[1:]
    if not len(times):
        raise InputError(f"{path} has no eye-tracker samples.")
    if (is_backward := np.diff(times) < 0).any():
        raise InputError(f"{path}: {_CLOCK} decreases after {times[is_backward.argmax()]:.15g}.")
    x, y = np.where(find_placeholders(points), np.nan, points)
    if is_fractional(x):
        raise InputError(f"{path}: x_coordinate ranges from {np.nanmin(x):g} to {np.nanmax(x):g}, which is not pixels.")
    unit = sidecar.get("timestamp", {}).get("Units")
    scale = infer_us_per_unit(path, _CLOCK, times, *([unit] if unit in US_PER_UNIT else US_PER_UNIT))
    samples = create_samples(x, y, OTHER)
    samples["time_us"] = np.rint(times * scale)
    return samples


def _merge_eyes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return a sample for each time that either eye has, with the mean gaze of the eyes that are tracked then."""
    if np.array_equal(first["time_us"], second["time_us"]):
        times_us, points = first["time_us"], np.array([[eye["x"], eye["y"]] for eye in (first, second)])
    else:
        times_us = np.union1d(first["time_us"], second["time_us"])
        points = np.full((2, 2, len(times_us)), np.nan)
        for eye_points, eye in zip(points, (first, second), strict=True):
            eye_points[:, times_us.searchsorted(eye["time_us"])] = eye["x"], eye["y"]
    x, y = average_eyes(*points)
    samples = create_samples(x, y, OTHER)
    samples["time_us"] = times_us
    return samples


def _move_origin_to_top_left(path: Path, samples: np.ndarray, origin: list[str], screen: Size | None) -> None:
    if origin == ["top", "left"]:
        return
    if origin != ["bottom", "left"]:  # for a centered origin, BIDS does not define the direction of y
        raise InputError(f"{path}: ScreenOrigin must be ['top', 'left'] or ['bottom', 'left'], got {origin}.")
    if screen is None:
        raise InputError(f"{path}: ScreenOrigin {origin} needs ScreenResolution or --screen, as in --screen 1920x1080.")
    samples["y"] = screen[0] - samples["y"]


def _read_onsets(events_path: Path, run_start_us: int) -> list[Onset]:
    """Return the events that have a `stim_file`, in time order. Their onsets are relative to the start of the run."""
    if not events_path.is_file() or sum(bool(line.strip()) for line in read_lines(events_path)) < 2:
        return []
    try:
        rows = read_rows(events_path, ["onset"])
    except NoHeaderError as error:  # callers would treat this error as a non-log file and skip the recording
        raise InputError(str(error)) from None
    onsets = []
    for row in rows:
        stimulus, onset_s, duration_s = (
            row.get_text("stim_file"),
            row.parse_number("onset"),
            row.parse_number("duration"),
        )
        if stimulus not in (None, "n/a") and onset_s is not None:
            start_us = run_start_us + round(onset_s * 1e6)
            onsets.append(Onset(str(stimulus), start_us, start_us + round(duration_s * 1e6) if duration_s else None))
    return sorted(onsets, key=lambda onset: onset.start_us)
