"""Summarizes the contents of logs, and the options that `build-maps` will need for them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from drivegaze.gaze import events
from drivegaze.logs import LogOptions, Presentation, Recording, describe_missing_onsets, read_log
from drivegaze.logs.unsupported import UnsupportedFormatError
from drivegaze.tables import NoHeaderError
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.utils.files import PathLike

_MAX_LISTED_MESSAGES = 8


@dataclass(frozen=True)
class PresentationSummary:
    """An element of `RecordingSummary.presentations`. The fields are JSON keys; see `data_specs/inspect.md`."""

    stimulus: str
    start_us: int
    end_us: int
    end_known: bool
    samples: int
    valid_samples: int
    picture_px: dict[str, float] | None
    unusable: str | None

    def __str__(self) -> str:
        counts = f"{format_count(self.samples, 'sample')}, {_format_validity(self.valid_samples, self.samples)}"
        status = (
            f"; unusable: {self.unusable}" if self.unusable else "" if self.end_known else "; no end time is logged"
        )
        return f"{self.stimulus}: {_format_interval(self.start_us, self.end_us)}, {counts}{status}"


@dataclass(frozen=True)
class MessageSummary:
    """An element of `RecordingSummary.messages`."""

    time_us: int
    text: str


@dataclass(frozen=True)
class RecordingSummary:
    """The contents of one recording. `data_specs/inspect.md` describes the fields, and `str` formats them as text."""

    subject: str
    recording: str
    format: str
    samples: int
    valid_samples: int
    rate_hz: float
    clock: str
    first_us: int | None
    last_us: int | None
    gaze_unit: str
    screen: dict[str, int] | None
    accuracy_deg: float | None
    events: dict[str, int]
    stimuli: list[str]
    presentations: list[PresentationSummary]
    messages: list[MessageSummary]
    notes: list[str]
    needs: list[str]

    def __str__(self) -> str:
        validity = _format_validity(self.valid_samples, self.samples)
        message_texts = dict.fromkeys(f"'{message.text[:60]}'" for message in self.messages)
        lines = [
            ("subject", self.subject or "not in the log, so the file name is used"),
            ("recording", self.recording),
            ("format", self.format),
            ("samples", f"{self.samples:,} at {self.rate_hz:.1f} Hz, {validity}"),
            ("time", f"{_format_interval(self.first_us or 0, self.last_us or 0)} of {self.clock}"),
            ("gaze", f"in {self.gaze_unit}"),
            ("screen", "{width}x{height}".format(**self.screen) if self.screen else "unknown"),
            ("accuracy", "" if self.accuracy_deg is None else f"{self.accuracy_deg:.2f} degrees at validation"),
            *(("shown", str(presentation)) for presentation in self.presentations),
            ("messages", format_truncated_list(message_texts, _MAX_LISTED_MESSAGES)),
            *(("note", note) for note in self.notes),
            *(("needs", option) for option in self.needs),
        ]
        return "\n".join(format_field(label, text) for label, text in lines if text)


@dataclass(frozen=True)
class FileInspection:
    """The recordings of one file, or the error that prevented reading it."""

    path: Path
    recordings: list[RecordingSummary]
    error: InputError | OSError | None = None
    is_skipped: bool = False
    """Whether `error` only means that a file in a directory is not a log, which `build-maps` tolerates too."""


@check_argument_types
def inspect_log(path: PathLike, options: LogOptions | None = None) -> list[RecordingSummary]:
    """Summarize each recording in a log.

    Args:
        path: The log file, in any format that `drivegaze.logs.read_log` supports.
        options: The information that the log may not contain. The default is `LogOptions()`.

    Returns:
        One summary per recording, in file order, with the attributes that `data_specs/inspect.md` lists. Its `needs`
        lists the options that `build-maps` will require.
    """
    return [_summarize_recording(recording) for recording in read_log(path, options)]


def inspect_files(sources: Iterable[Path], options: LogOptions) -> Iterator[FileInspection]:
    """Yield a result for each file in `sources`, and for each file that `build-maps` would read in its directories."""
    for source in sources:
        is_optional_by_path = {source: False}
        if source.is_dir():
            # Deferred, because inspecting files does not need the builder.
            from drivegaze.builder.ingest import find_logs

            try:
                is_optional_by_path = find_logs([source])
            except (InputError, OSError) as error:
                yield FileInspection(source, [], error)
                continue
        for path, is_optional in is_optional_by_path.items():
            try:
                yield FileInspection(path, inspect_log(path, options))
            except (InputError, OSError) as error:
                is_skipped = isinstance(error, NoHeaderError if is_optional else UnsupportedFormatError)
                yield FileInspection(path, [], error, is_skipped and path != source)


def format_field(label: str, text: str) -> str:
    """Return one line of the text output. Control characters are escaped, so that a log cannot control the terminal."""
    return f"{label:<10} " + "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _summarize_recording(recording: Recording) -> RecordingSummary:
    times_us, is_valid = np.ascontiguousarray(recording.samples["time_us"]), ~np.isnan(recording.samples["x"])
    event_counts = np.bincount(recording.samples["event"][is_valid], minlength=len(events.EVENT_NAMES)).tolist()

    def summarize_presentation(presentation: Presentation) -> PresentationSummary:
        validity = is_valid[slice(*times_us.searchsorted([presentation.start_us, presentation.end_us]))]
        stimulus_rect = None if recording.in_picture_fractions else presentation.picture
        return PresentationSummary(
            presentation.stimulus,
            presentation.start_us,
            presentation.end_us,
            presentation.end_known,
            len(validity),
            int(validity.sum()),
            stimulus_rect._asdict() if stimulus_rect else None,
            presentation.unusable.value if presentation.unusable else None,
        )

    reference = "screen" if recording.in_screen_fractions else "picture" if recording.in_picture_fractions else None
    return RecordingSummary(
        subject=recording.subject,
        recording=recording.name,
        format=recording.format,
        samples=len(is_valid),
        valid_samples=int(is_valid.sum()),
        rate_hz=round(recording.rate_hz, 2),
        clock=recording.clock,
        first_us=int(times_us[0]) if len(is_valid) else None,
        last_us=int(times_us[-1]) if len(is_valid) else None,
        gaze_unit=f"{reference} fractions" if reference else "screen pixels",
        screen={"width": recording.screen[1], "height": recording.screen[0]} if recording.screen else None,
        accuracy_deg=recording.accuracy_deg,
        events=dict(zip(events.EVENT_NAMES, event_counts, strict=True)),
        stimuli=list(dict.fromkeys(filter(None, (presentation.stimulus for presentation in recording.presentations)))),
        presentations=list(map(summarize_presentation, recording.presentations)),
        messages=[MessageSummary(*message) for message in recording.messages],
        notes=recording.notes,
        needs=_list_required_options(recording),
    )


def _list_required_options(recording: Recording) -> list[str]:
    rectangles = [presentation.picture for presentation in recording.presentations if not presentation.unusable]
    options = [] if rectangles else [describe_missing_onsets(recording)]
    has_unknown_rectangle = not recording.in_picture_fractions and (not rectangles or None in rectangles)
    if recording.screen is None and (recording.in_screen_fractions or has_unknown_rectangle):
        options.append("--screen: the log does not state the screen size")
    return options


def _format_interval(start_us: int, end_us: int) -> str:
    return f"{start_us / 1e6:.3f} to {end_us / 1e6:.3f} s"


def _format_validity(valid_count: int, total_count: int) -> str:
    return f"{valid_count / max(total_count, 1):.1%} valid"
