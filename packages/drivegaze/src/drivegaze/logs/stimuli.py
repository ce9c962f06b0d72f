"""Derives presentations from the event rows and the stimulus columns of a table."""

import math
import re
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from drivegaze.formats.clip_ids import normalize_name
from drivegaze.gaze.stimulus import Rectangle
from drivegaze.logs.recording import NOMINAL_FPS, Presentation, UnusableReason, compute_median_interval_us
from drivegaze.utils.errors import format_truncated_list
from drivegaze.video import Size

_NON_STIMULUS_NAME = re.compile(r"eye ?tracker (calibration|validation)|no media$", re.IGNORECASE)
_MIN_TRIAL_GAP_US = 250_000
_MIN_LATE_START_US = _MIN_PAUSE_US = 1_000_000


class Marker(NamedTuple):
    """An event or message row that precedes the sample `sample_index`."""

    sample_index: int
    time: float
    event: str
    value: str


class StimulusState(NamedTuple):
    """The values of the stimulus columns, from the sample `sample_index` until the next state."""

    sample_index: int
    stimulus: str
    media: str
    stimulus_rect: Rectangle | None = None
    media_size: Size | None = None
    display_size: Size | None = None


@dataclass
class _Span:
    """A presentation under construction."""

    name: str
    start_us: int
    end_us: int
    states: list[StimulusState]
    is_end_known: bool = False
    unusable_reason: UnusableReason | None = None


def find_presentations(
    samples: np.ndarray, markers: list[Marker], states: list[StimulusState], event_pattern: re.Pattern[str] | None
) -> tuple[list[Presentation], list[str]]:
    """Return a recording's presentations, and notes on the assumptions that they depend on.

    The `markers` that match `event_pattern` provide the times, and `states` provide the media and the geometry.
    Without such markers, `states` provide the times too.
    """
    times_us = samples["time_us"]
    interval_us = compute_median_interval_us(times_us)
    runs = _find_stimulus_runs(times_us, states, interval_us)
    spans = _find_event_spans(markers, int(times_us.max()) + interval_us, event_pattern) if event_pattern else None
    if spans is None:
        return _convert_runs(samples, runs, interval_us)
    run_starts_us, unmatched_indices = [run.start_us for run in runs], set(range(len(runs)))
    for span in spans:
        # Events and sample rows can disagree by one sample at either end.
        nearby = range(max(0, bisect_left(run_starts_us, span.start_us) - 1), bisect_left(run_starts_us, span.end_us))
        overlaps_us = {i: min(runs[i].end_us, span.end_us) - max(runs[i].start_us, span.start_us) for i in nearby}
        matches = [i for i in nearby if overlaps_us[i] > 0 and runs[i].name.casefold() == span.name.casefold()]
        matches = matches or [i for i in nearby if overlaps_us[i] > 2 * interval_us][:1]
        span.states = [state for i in matches for state in runs[i].states]
        span.name = span.name or (runs[matches[0]].name if matches else "")
        if matches and not span.is_end_known:
            span.end_us = min(span.end_us, runs[matches[-1]].end_us)
        unmatched_indices -= set(matches)
    for run in (runs[i] for i in unmatched_indices):
        if run.end_us - run.start_us > 2 * interval_us:
            spans.append(replace(run, unusable_reason=UnusableReason.MISSING_START))
    spans.sort(key=lambda span: span.start_us)
    return [_build_presentation(span) for span in spans if span.end_us > span.start_us], []


def _convert_runs(samples: np.ndarray, runs: list[_Span], interval_us: int) -> tuple[list[Presentation], list[str]]:
    """Return the presentations and notes of a recording without stimulus events."""
    times_us, notes = samples["time_us"], []
    if runs:
        notes.append("it has no stimulus events, so each onset is the first sample that names the stimulus.")
    if runs and runs[0].start_us == times_us[0] > _MIN_LATE_START_US:
        notes.append(f"'{runs[0].name}' is on screen from the first sample; if it began earlier, use --onsets.")
    # If lost gaze has rows of its own, a long gap between rows is a pause in the recording.
    has_lost_rows = np.isnan(samples["x"]).any()
    gap_starts_us = times_us[:-1][np.diff(times_us) > _MIN_PAUSE_US].tolist()
    presentations, names_with_gaps = [], []
    for run in runs:
        index = bisect_left(gap_starts_us, run.start_us)
        has_gap = index < bisect_left(gap_starts_us, run.end_us - 2 * interval_us)
        if run.end_us - run.start_us <= 1.5 * interval_us:
            run.unusable_reason = UnusableReason.SINGLE_SAMPLE
        if has_gap and has_lost_rows:
            presentations += _split_at_pause(_build_presentation(run), gap_starts_us[index] + interval_us)
        else:
            presentations.append(_build_presentation(run))
            names_with_gaps += [run.name] if has_gap else []
    if names_with_gaps:
        notes.append(
            "it has no rows for lost gaze, so gaps of over a second were counted as data loss; if the video restarted "
            f"there, use --onsets: {format_truncated_list(dict.fromkeys(names_with_gaps))}."
        )
    return presentations, notes


def find_frame_indexed_presentations(times_us: np.ndarray, states: list[StimulusState]) -> list[Presentation]:
    """Return the presentation that a frame-indexed recording names, from frame 0 to the end of its last frame."""
    frame_count = math.floor(times_us.max() * NOMINAL_FPS / 1e6) + 1
    end_us = math.ceil(frame_count * 1e6 / NOMINAL_FPS)
    return [_build_presentation(_Span(state.stimulus, 0, end_us, [state])) for state in states[:1] if state.stimulus]


def _find_stimulus_runs(times_us: np.ndarray, states: list[StimulusState], interval_us: int) -> list[_Span]:
    """Return the runs of consecutive samples that name the same stimulus, without calibration and idle screens."""
    runs: list[_Span] = []
    for state, stop in zip(states, [*(later.sample_index for later in states[1:]), len(times_us)], strict=True):
        if stop <= 0 or (not state.stimulus and _is_event_row(times_us, state.sample_index, stop, interval_us)):
            continue
        start_us, end_us = int(times_us[max(state.sample_index, 0)]), int(times_us[stop - 1]) + interval_us
        if stop < len(times_us) and times_us[stop] < end_us + _MIN_TRIAL_GAP_US:  # a longer gap is between trials
            end_us = int(times_us[stop])
        if runs and normalize_name(runs[-1].name) == normalize_name(state.stimulus):
            runs[-1].end_us = end_us
            runs[-1].states.append(state)
        else:
            runs.append(_Span(state.stimulus, start_us, end_us, [state]))
        runs[-1].is_end_known = stop < len(times_us)
    return [run for run in runs if run.name and not _NON_STIMULUS_NAME.match(run.name)]


def _is_event_row(times_us: np.ndarray, start: int, stop: int, interval_us: int) -> bool:
    """Return whether the range is one row between two consecutive samples, as an unlabeled key press is."""
    return 0 < start == stop - 1 < len(times_us) - 1 and bool(times_us[stop] - times_us[start - 1] <= 1.5 * interval_us)


def _split_at_pause(presentation: Presentation, pause_us: int) -> list[Presentation]:
    """Split `presentation` at `pause_us`. The second part is unusable: the video may have paused or restarted."""
    return [
        replace(presentation, end_us=pause_us, end_known=False),
        replace(presentation, start_us=pause_us, unusable=UnusableReason.RECORDING_PAUSED),
    ]


def _find_event_spans(markers: list[Marker], end_us: int, event_pattern: re.Pattern[str]) -> list[_Span] | None:
    """Return a span from each start event to its end event or the next start, or None if no marker is either."""
    spans: list[_Span] = []
    edges = [(marker, match[1]) for marker in markers if (match := event_pattern.fullmatch(marker.event.casefold()))]
    for marker, edge in edges:
        time_us = int(marker.time)
        if spans and not (open_span := spans[-1]).is_end_known:
            if edge == "start":
                open_span.end_us = time_us
            elif marker.value in ("", open_span.name) and time_us > open_span.start_us:
                open_span.end_us, open_span.is_end_known = time_us, True
        if edge == "start":
            spans.append(_Span(marker.value, time_us, end_us, []))
    return spans if edges else None


def _build_presentation(span: _Span) -> Presentation:
    states = [
        state for state in span.states if any((state.media, state.stimulus_rect, state.media_size, state.display_size))
    ]
    unusable_reason = span.unusable_reason
    if len({state.stimulus_rect for state in states if state.stimulus_rect}) > 1:
        unusable_reason = UnusableReason.MOVING_STIMULUS
    if not span.name:
        unusable_reason = UnusableReason.MISSING_NAME
    state = max(states, key=lambda state: state.stimulus_rect is not None, default=StimulusState(0, "", ""))
    return Presentation(
        span.name,
        span.start_us,
        span.end_us,
        state.media or None,
        state.stimulus_rect,
        state.media_size,
        state.display_size,
        span.is_end_known,
        unusable_reason,
    )
