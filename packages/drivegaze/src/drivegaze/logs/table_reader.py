"""Groups the rows of a table of any `TableFormat` into recordings."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from drivegaze.formats.clip_ids import normalize_name
from drivegaze.gaze.events import OTHER
from drivegaze.gaze.sampling_times import estimate_write_delays_us
from drivegaze.logs.recording import (
    Message,
    Recording,
    compute_end_us,
    compute_median_interval_us,
    create_samples,
    derive_recording_name,
)
from drivegaze.logs.stimuli import Marker, StimulusState, find_frame_indexed_presentations, find_presentations
from drivegaze.logs.table_format import TableFormat
from drivegaze.logs.timestamps import US_PER_UNIT, find_clock_restarts, sort_by_time
from drivegaze.tables import ColumnBatch, iter_column_batches
from drivegaze.utils.errors import InputError, format_count
from drivegaze.video import Size

_MIN_OUTLIER_GAP_US = 1_000_000


class _GroupKey(NamedTuple):
    subject: str
    recording: str


@dataclass
class _RowGroup:
    """The rows of one subject and one recording name, in file order, with times in the file's unit."""

    table: TableFormat
    screen: Size | None = None
    accuracy_deg: float | None = None
    timestamps: list[np.ndarray] = field(default_factory=list)
    samples: list[np.ndarray] = field(default_factory=list)
    markers: list[Marker] = field(default_factory=list)
    states: list[StimulusState] = field(default_factory=list)
    sample_count: int = 0
    has_truncated_sample: bool = False
    last_message: str = ""
    repeated_markers: list[Marker] = field(default_factory=list)
    """Messages that are unchanged on a row whose time decreases. They count as new if a recording starts there."""


def read_table_recordings(path: Path, tables: Iterable[TableFormat], notes: list[str]) -> Iterator[Recording]:
    """Yield the recordings in a file's `tables`. `notes` grows during reading, and is added to the last recording."""
    previous = None
    for key, group in _iter_row_groups(tables, notes):
        if group.sample_count == 1 and any(key):  # a row of totals, or a mistyped name
            notes.append(f"{path}: '{' '.join(key).strip()}' has a single sample, which was skipped.")
        elif group.markers and not group.sample_count and not any(key):
            notes.append(f"{path}: messages on rows without a subject or recording name were skipped.")
        elif group.sample_count:
            for recording in _split_recordings(path, key, group):
                if previous:
                    yield previous
                previous = recording
    if previous is None:
        raise InputError(f"{path} has no eye-tracker samples.")
    yield replace(previous, notes=notes + previous.notes)


def _iter_row_groups(tables: Iterable[TableFormat], notes: list[str]) -> Iterator[tuple[_GroupKey, _RowGroup]]:
    """Yield each group as soon as a batch has none of its rows, so that only the current groups are in memory."""
    open_groups: dict[_GroupKey, _RowGroup] = {}
    closed_keys: set[_GroupKey] = set()
    canonical_names: dict[str, str] = {}
    previous_table = None
    for table in tables:
        has_names = table.has_columns("subject") or table.has_columns("recording")
        if not (has_names and previous_table and previous_table.header.column_names == table.header.column_names):
            # Only a named recording can continue from one sheet to the next.
            yield from open_groups.items()
            open_groups, closed_keys = {}, set()
        previous_table = table
        for batch in iter_column_batches(
            table.header, table.columns, notes, table.has_uniform_rows, table.ragged_row_policy
        ):
            batches_by_key = dict(_partition_rows(batch.filter_rows(~batch.find_blank_rows()), canonical_names))
            for key in [key for key in open_groups if batches_by_key and key not in batches_by_key]:
                closed_keys.add(key)
                yield key, open_groups.pop(key)
            for key, group_batch in batches_by_key.items():
                if key in closed_keys:
                    raise InputError(
                        f"{table.header.path}: the rows of subject '{key.subject}', recording '{key.recording}' are "
                        "not contiguous. Sort the file by subject, recording and time."
                    )
                _append_batch(open_groups.setdefault(key, _RowGroup(table)), table, group_batch)
            if batch.is_truncated and table.has_uniform_rows and open_groups:
                next(reversed(open_groups.values())).has_truncated_sample = True
    yield from open_groups.items()


def _encode_names(batch: ColumnBatch, column: str, canonical_names: dict[str, str]) -> tuple[np.ndarray, list[str]]:
    """Return each row's code and the names in `column`, merging names that differ only in case or Unicode form."""
    codes, labels = batch.encode_labels(column)
    names = [canonical_names.setdefault(f"{column} {normalize_name(label)}", label) for label in labels]
    if len(names) == 1:
        return codes, names
    first_codes: dict[str, int] = {}
    return np.array([first_codes.setdefault(name, code) for code, name in enumerate(names)], int).take(codes), names


def _partition_rows(batch: ColumnBatch, canonical_names: dict[str, str]) -> Iterator[tuple[_GroupKey, ColumnBatch]]:
    subject_codes, subjects = _encode_names(batch, "subject", canonical_names)
    name_codes, names = _encode_names(batch, "recording", canonical_names)
    if len(batch) and len(subjects) == len(names) == 1:
        yield _GroupKey(subjects[0], names[0]), batch
    elif len(batch):
        key_codes = subject_codes.astype(np.int64) * len(names) + name_codes
        order = np.argsort(key_codes, kind="stable")
        for rows in sorted(np.split(order, np.flatnonzero(np.diff(key_codes[order])) + 1), key=lambda rows: rows[0]):
            yield _GroupKey(subjects[subject_codes[rows[0]]], names[name_codes[rows[0]]]), batch.select_rows(rows)


def _append_batch(group: _RowGroup, table: TableFormat, batch: ColumnBatch) -> None:
    timestamps, is_sample = table.read_timestamps(batch), table.find_sample_rows(batch)
    has_event, names, values = (
        _read_messages(group, batch, timestamps[:, 0], is_sample) if "message" in batch else table.read_events(batch)
    )
    if (is_invalid := (is_sample | has_event) & ~(np.abs(timestamps[:, 0]) < 2**63)).any():
        raise batch.make_error(is_invalid.argmax(), "time", "the time is blank or out of range. Export the file again.")
    if has_event.any():
        sample_indices = group.sample_count + np.cumsum(is_sample)[has_event] - is_sample[has_event]
        group.markers += map(Marker, sample_indices.tolist(), timestamps[has_event, 0].tolist(), names, values)
    batch = batch.filter_rows(is_sample)
    if not len(batch):
        return
    if not group.sample_count:
        first_row = batch.select_rows(np.arange(1))
        accuracy_deg = float(first_row.parse_numbers("accuracy", max_value=0)[0])
        group.screen, group.accuracy_deg = (
            table.read_screen_size(first_row),
            accuracy_deg if accuracy_deg >= 0 else None,
        )
    x, y = table.read_gaze(batch)
    group.timestamps.append(timestamps.compress(is_sample, axis=0))
    group.samples.append(create_samples(x, y, table.read_movement_labels(batch)))
    group.states += table.iter_stimulus_states(batch, group.sample_count)
    group.sample_count += len(batch)


def _read_messages(
    group: _RowGroup, batch: ColumnBatch, times: np.ndarray, is_sample: np.ndarray
) -> tuple[np.ndarray, list[str], list[str]]:
    """Return the mask of the rows with a new message, their texts, and an empty event value for each.

    Programs repeat a message on every sample, so only a changed text counts as new.
    """
    (codes, texts), has_message = batch.encode_labels("message"), batch.match_rows("message", bool)
    is_changed = np.append(texts[codes[0]] != group.last_message, np.diff(codes) != 0)
    group.last_message, is_new = texts[codes[-1]], (is_changed | ~is_sample) & has_message
    rows, previous_time = np.flatnonzero(is_sample), group.timestamps[-1][-1, 0] if group.timestamps else -np.inf
    is_repeated = (np.diff(times[rows], prepend=previous_time) < 0) & (has_message & ~is_new)[rows]
    for index in np.flatnonzero(is_repeated).tolist():
        group.repeated_markers.append(
            Marker(group.sample_count + index, times[rows[index]], texts[codes[rows[index]]], "")
        )
    return is_new, batch.filter_rows(is_new).get_texts("message"), [""] * is_new.sum()


def _split_recordings(path: Path, key: _GroupKey, group: _RowGroup) -> Iterator[Recording]:
    """Convert the times of `group` to microseconds, and yield one recording for each restart of its clock."""
    table = group.table
    times, clock, notes = table.resolve_times(np.concatenate(group.timestamps))
    if table.is_script_output and not table.is_frame_indexed:
        times = _remove_write_delays(table, clock, times, notes)
    us_per_unit = table.get_us_per_unit(clock, times)
    samples = _concatenate_samples(group.samples)
    samples["time_us"] = np.rint(times * us_per_unit)
    if len(times) > 10 and times[-1] - times[-2] > max(np.ptp(times[:-1]), _MIN_OUTLIER_GAP_US / us_per_unit):
        notes.append(f"the last row was skipped, because its time, {times[-1]:.15g}, is an outlier.")
        samples = samples[:-1]
    table.check_gaze_unit(samples)
    if group.has_truncated_sample:
        lost_sample = create_samples(np.full(1, np.nan), np.full(1, np.nan), OTHER)
        lost_sample["time_us"] = compute_end_us(samples["time_us"][-100:])
        samples = _concatenate_samples([samples, lost_sample])
    starts = _find_recording_starts(samples["time_us"], group)
    if table.is_frame_indexed:
        _check_frame_numbers_restart(path, times, group.states)
    initial_markers = [marker for marker in group.repeated_markers if marker.sample_index in starts]
    all_markers = sorted([*group.markers, *initial_markers], key=lambda marker: marker.sample_index)
    marker_lists = _partition_markers(samples["time_us"], starts, all_markers, us_per_unit)
    state_indices = [state.sample_index for state in group.states]
    for (start, stop), markers in zip(pairwise([*starts, len(samples)]), marker_lists, strict=True):
        segment = samples[start:stop]
        if start and stop - start == 1:  # a truncated or corrupt number is parsed as a much earlier time
            raise InputError(
                f"{path}: {clock} decreases from {times[start - 1]:.15g} to {times[min(start, len(times) - 1)]:.15g} "
                "for one sample. Remove that row; if it is the last row, it may be truncated."
            )
        states = group.states[bisect_right(state_indices, start) - 1 : bisect_left(state_indices, stop)]
        states = [state._replace(sample_index=state.sample_index - start) for state in states]
        if table.is_frame_indexed:
            presentations, onset_notes = find_frame_indexed_presentations(segment["time_us"], states), list[str]()
        else:
            presentations, onset_notes = find_presentations(segment, markers, states, table.stimulus_event_pattern)
        if table.is_script_output:
            segment = _drop_marker_rows(segment)
        name = key.recording or table.recording_name
        yield Recording(
            key.subject or table.subject,
            name if name and not start else f"{name} {derive_recording_name(segment)}".strip(),
            sort_by_time(segment),
            presentations,
            screen=group.screen,
            notes=[f"{path}: {note}" for note in notes + onset_notes],
            in_screen_fractions=table.in_screen_fractions,
            accuracy_deg=group.accuracy_deg,
            format=table.format,
            clock=clock,
            messages=[Message(int(marker.time), f"{marker.event} {marker.value}".strip()) for marker in markers],
            in_picture_fractions=table.in_stimulus_fractions,
            is_frame_indexed=table.is_frame_indexed,
            has_stimulus_names=any(state.stimulus for state in states),
        )


def _remove_write_delays(table: TableFormat, clock: str, times: np.ndarray, notes: list[str]) -> np.ndarray:
    """Move samples that were timestamped in bursts back to their sampling times, and add a note if there are any."""
    us_per_unit = US_PER_UNIT[table.time_unit] if table.time_unit else table.get_us_per_unit(clock, times)
    delays_us = estimate_write_delays_us(times * us_per_unit)
    if delayed_count := int(np.count_nonzero(delays_us)):
        notes.append(
            f"timestamps were taken in bursts, which was corrected by moving {format_count(delayed_count, 'sample')} "
            f"back by up to {delays_us.max() / 1000:.0f} ms."
        )
    return times - delays_us / us_per_unit


def _drop_marker_rows(samples: np.ndarray) -> np.ndarray:
    """Drop rows without gaze whose time is between two sampling instants, such as SMI's "Information" rows."""
    is_lost = np.isnan(samples["x"])
    if not is_lost.any():
        return samples
    is_short_step = np.abs(np.diff(samples["time_us"])) < compute_median_interval_us(samples["time_us"]) / 4
    is_beside_gaze = np.zeros(len(samples), bool)
    is_beside_gaze[:-1] = is_short_step & ~is_lost[1:]
    is_beside_gaze[1:] |= is_short_step & ~is_lost[:-1]
    is_marker = is_lost & is_beside_gaze
    return samples[~is_marker] if is_marker.any() else samples


def _is_stimulus_change(previous: StimulusState, current: StimulusState) -> bool:
    return normalize_name(previous.stimulus) != normalize_name(current.stimulus)


def _check_frame_numbers_restart(path: Path, frame_times: np.ndarray, states: list[StimulusState]) -> None:
    for previous, current in pairwise(states):
        is_next_stimulus = previous.stimulus and current.stimulus and _is_stimulus_change(previous, current)
        if (
            is_next_stimulus
            and int(frame_times[current.sample_index]) == int(frame_times[current.sample_index - 1]) + 1
        ):
            raise InputError(
                f"{path}: the frame numbers continue from '{previous.stimulus}' into '{current.stimulus}'. "
                "They must restart with each stimulus."
            )


def _concatenate_samples(arrays: list[np.ndarray]) -> np.ndarray:
    """Concatenate structured arrays as bytes, because NumPy would copy them field by field."""
    return np.concatenate([array.view(np.uint8) for array in arrays]).view(arrays[0].dtype)


def _find_recording_starts(times_us: np.ndarray, group: _RowGroup) -> list[int]:
    """Return the first sample index of each recording. Within a group, only a clock restart separates recordings."""
    starts = {0, *find_clock_restarts(times_us)}
    if group.table.stimulus_event_pattern is None:  # some programs restart the clock for each stimulus, however short
        for previous, current in pairwise(group.states):
            index = current.sample_index
            is_boundary = index < len(times_us) and _is_stimulus_change(previous, current)
            if is_boundary and (group.table.is_frame_indexed or times_us[index] < times_us[index - 1]):
                starts.add(index)
    return sorted(starts)


def _partition_markers(
    times_us: np.ndarray, starts: list[int], markers: list[Marker], us_per_unit: float
) -> list[list[Marker]]:
    """Return the markers of each recording that begins at an index in `starts`, with their times in microseconds."""
    marker_lists: list[list[Marker]] = [[] for _ in starts]
    for marker in (marker for marker in markers if abs(marker.time * us_per_unit) < 2**62):
        time_us, index = round(marker.time * us_per_unit), bisect_right(starts, marker.sample_index) - 1
        if index and marker.sample_index == starts[index]:  # at a boundary, use the recording nearer in time
            before_us, after_us = times_us[marker.sample_index - 1 : marker.sample_index + 1].tolist()
            index -= abs(time_us - before_us) < abs(time_us - after_us)
        marker_lists[index].append(marker._replace(time=time_us))
    return marker_lists
