"""Grouping a clip's labeled gaze samples into fixations and saccades."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from drivegaze.gaze.event_runs import EventRuns, find_event_runs
from drivegaze.gaze.events import EVENT_NAMES, FIXATION, OTHER
from drivegaze.gaze.sampling_times import estimate_sampling_rate_hz

SAMPLE_COLUMNS = ("subject", "presentation", "time_us", "frame", "x", "y", "event")
"""The columns of `gaze/` that `segment_samples` requires."""


@dataclass(frozen=True)
class SegmentedSamples:
    """A clip's samples, sorted by presentation and time, with their partition into events.

    Attributes:
        gaze: The table of samples in its original order.
        order: The row in `gaze` of each sorted sample. It and the following arrays have the shape (samples,).
        presentations: The presentation ids.
        times_us: The times since the clip's first frame.
        periods_us: The sampling period of each sample's trial, or 0 if it is unknown.
        x: The horizontal positions, as fractions of the frame's width.
        y: The vertical positions, as fractions of the frame's height.
        runs: The events, as ranges of the sorted samples.
    """

    gaze: pa.Table
    order: np.ndarray
    presentations: np.ndarray
    times_us: np.ndarray
    periods_us: np.ndarray
    x: np.ndarray
    y: np.ndarray
    runs: EventRuns

    def get_event_columns(self, is_selected: np.ndarray) -> dict[str, np.ndarray | pa.Array]:
        """Return the columns of `Clip.scanpaths` for the runs for which `is_selected`, shape (runs,), is True.

        An event lasts until one sampling period after its last sample, as in Tobii Pro Lab. Gaze moves during pursuit
        and saccades, so the columns include each event's start and end positions as well as its mean position.
        """
        runs, frames = self.runs, self.gaze["frame"].to_numpy()
        first, last = runs.first[is_selected], runs.last[is_selected]
        return {
            "subject": self.gaze["subject"].take(self.order[first]).cast(pa.string()).combine_chunks(),
            "presentation": self.presentations[first],
            "start_us": self.times_us[first],
            "duration_us": self.times_us[last] - self.times_us[first] + self.periods_us[last],
            "first_frame": frames[self.order[first]],
            "last_frame": frames[self.order[last]],
            "num_samples": runs.sample_counts[is_selected],
            "x": runs.compute_means(self.x)[is_selected],
            "y": runs.compute_means(self.y)[is_selected],
            "start_x": self.x[first],
            "start_y": self.y[first],
            "end_x": self.x[last],
            "end_y": self.y[last],
        }


def segment_samples(
    gaze: pa.Table, rates_hz: Mapping[int, float | None] | None = None, gap_times_us: Sequence[int] | None = None
) -> SegmentedSamples:
    """Partition one clip's samples, a table with `SAMPLE_COLUMNS` in any row order, into events.

    `rates_hz` maps presentation ids to sampling rates; a missing rate is estimated from that presentation's timestamps.
    `gap_times_us` is the column of `clips.parquet` that lists where an import dropped samples, which ends an event.
    """
    presentations, times_us = gaze["presentation"].to_numpy(), gaze["time_us"].to_numpy()
    order = np.lexsort((times_us, presentations))
    presentations, times_us = presentations.take(order), times_us.take(order)
    periods_us = _get_periods_us(presentations, times_us, rates_hz or {})
    trial_ids = presentations
    if gap_times_us:
        trial_ids = presentations * np.int64(len(gap_times_us) + 1) + np.searchsorted(sorted(gap_times_us), times_us)
    runs = find_event_runs(trial_ids, times_us, _encode_labels(gaze["event"]).take(order), periods_us)
    x, y = gaze["x"].to_numpy().take(order), gaze["y"].to_numpy().take(order)
    return SegmentedSamples(gaze, order, presentations, times_us, periods_us, x, y, runs)


def compute_fixations(
    gaze: pa.Table, rates_hz: Mapping[int, float | None] | None = None, gap_times_us: Sequence[int] | None = None
) -> pa.Table:
    """Return a row for each fixation, by presentation and time. The arguments are those of `segment_samples`."""
    samples = segment_samples(gaze, rates_hz, gap_times_us)
    return pa.table(samples.get_event_columns(samples.runs.labels == FIXATION))


def _encode_labels(events: pa.ChunkedArray) -> np.ndarray:
    """Return the index in `EVENT_NAMES` of each of `events`, which may be dictionary-encoded."""
    encoded = events.combine_chunks().dictionary_encode()
    labels = pc.index_in(encoded.dictionary, pa.array(EVENT_NAMES)).fill_null(OTHER)
    return labels.to_numpy().astype(np.uint8).take(encoded.indices.to_numpy())


def _get_periods_us(
    presentations: np.ndarray, times_us: np.ndarray, rates_hz: Mapping[int, float | None]
) -> np.ndarray:
    """Return the sampling period for each sample, as int64. The samples are sorted by presentation and time."""
    periods_us = np.zeros(len(times_us), np.int64)
    starts = np.flatnonzero(np.diff(presentations, prepend=presentations[:1] - 1)).tolist()
    for start, stop in pairwise([*starts, len(times_us)]):
        if rate_hz := rates_hz.get(int(presentations[start])) or estimate_sampling_rate_hz(times_us[start:stop]):
            periods_us[start:stop] = round(1e6 / rate_hz)
    return periods_us
