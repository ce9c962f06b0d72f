"""Reads EyeLink recordings in the ASC format that `edf2asc` writes; see `data_specs/eyelink-asc.md`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from drivegaze.gaze import events
from drivegaze.logs.eyelink_messages import MessageParser
from drivegaze.logs.recording import Recording, create_samples, derive_recording_name
from drivegaze.logs.timestamps import infer_us_per_unit
from drivegaze.tables.chunked_reader import TRUNCATION_NOTE
from drivegaze.tables.streams import open_text
from drivegaze.tables.values import parse_number, parse_numbers
from drivegaze.utils.errors import InputError

EDF_MAGIC = b"SR_RESEARCH"
_CHUNK_CHARACTERS = 4 << 20
_CLOCK = "the tracker's clock"
_ASC_SIGNATURE = re.compile(
    rb'\n"?(\*\* (CONVERTED FROM|TYPE: EDF|VERSION: EYELINK)|START\s+[\d.]+\s+(LEFT|RIGHT)|SAMPLES\s+GAZE\s)',
    re.IGNORECASE,
)
"""The pattern starts with a line feed instead of `^`, because `re` finds a literal prefix ten times faster."""
_SAMPLE_LINE = re.compile(r"\d{3,}(\.\d)?\t")
_LABELS_BY_KEYWORD = {"SFIX": events.FIXATION, "SSACC": events.SACCADE, "EFIX": events.OTHER, "ESACC": events.OTHER}


def is_asc(head: bytes) -> bool:
    """Return whether a file that starts with `head` is in the ASC format."""
    return _ASC_SIGNATURE.search(b"\n" + head.removeprefix(b"\xef\xbb\xbf").replace(b"\r", b"\n")) is not None


@dataclass
class _SampleBlock:
    """The lines from a SAMPLES line to its END line, with the settings that were current at its start."""

    eyes: list[str]
    rate_hz: float
    prescaler: float
    screen_bounds: tuple[float, ...] | None
    accuracy_deg_by_eye: dict[str, float]
    arrays: list[np.ndarray] = field(default_factory=list)
    """Arrays of shape (1 + 2 * eyes, samples), with the time and each eye's x and y."""
    sample_count: int = 0
    label_changes: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    """For each eye, the sample indices at which its eye movement label changes, and the new labels."""


def read_recordings(path: Path) -> Iterator[Recording]:
    """Yield the single recording of an ASC file."""
    parser = _AscParser(path)
    # Only messages can contain non-ASCII bytes, in the encoding of the experiment software.
    with open_text(path, newline=None) as file:
        while chunk := file.read(_CHUNK_CHARACTERS) + file.readline():
            parser.parse_chunk(chunk)
    blocks = [block for block in parser.blocks if block.sample_count]
    if not blocks:
        raise InputError(
            f"{path} has no eye-tracker samples after a SAMPLES line. Convert the EDF file again, with samples and "
            "events, and do not save the result from a spreadsheet."
        )
    yield _build_recording(path, blocks, parser.message_parser, parser.notes)


class _AscParser:
    """Parses runs of sample lines with vectorized operations, and the few other lines individually."""

    def __init__(self, path: Path) -> None:
        self.path, self.message_parser = path, MessageParser()
        self.blocks: list[_SampleBlock] = []
        self.notes: list[str] = []
        self._open_block: _SampleBlock | None = None
        self._prescaler, self._parsed_line_count = 1.0, 0

    def parse_chunk(self, chunk: str) -> None:
        lines = pc.split_pattern(pa.array([chunk]), "\n").flatten()
        self._parse_lines(lines[:-1])
        words = lines[-1].as_py().strip("\x1a").split()  # not empty only if the file's last line is unterminated
        if words and words[0][0].isdigit() and self._open_block and len(words) > 3 * len(self._open_block.eyes):
            self._parse_lines(lines[-1:])
        elif words and words[0].upper() != "END":
            self.notes.append(f"{self.path}: {TRUNCATION_NOTE}")

    def _parse_lines(self, lines: pa.Array) -> None:
        is_numeric = pc.ascii_is_decimal(pc.utf8_slice_codeunits(lines, 0, 1)).to_numpy(zero_copy_only=False)
        numeric_rows, keyword_rows = np.flatnonzero(is_numeric), np.flatnonzero(~is_numeric)
        numeric_counts = np.cumsum(is_numeric)
        runs: list[tuple[_SampleBlock, int, int]] = []  # each block's range in `numeric_rows`
        start = 0
        for row, line in zip([*keyword_rows.tolist(), None], [*lines.take(keyword_rows).to_pylist(), ""], strict=True):
            stop = len(numeric_rows) if row is None else int(numeric_counts[row])
            if self._open_block and stop > start:
                self._open_block.sample_count += stop - start
                run_start = runs.pop()[1] if runs and runs[-1][0] is self._open_block else start
                runs.append((self._open_block, run_start, stop))
            elif stop > start and self.blocks and _SAMPLE_LINE.match(lines[numeric_rows[start]].as_py()):
                raise self._make_error(int(numeric_rows[start]), "a sample follows END without a new SAMPLES line.")
            start = stop
            try:
                self._parse_keyword_line(line)
            except (ValueError, IndexError, OverflowError) as error:
                reason = error if isinstance(error, InputError) else f"{line[:60]!r} is malformed."
                raise self._make_error(row or 0, str(reason)) from None
        for block, start, stop in runs:
            block.arrays.append(self._parse_samples(lines, numeric_rows[start:stop], len(block.eyes)))
        self._parsed_line_count += len(lines)

    def _make_error(self, row: int, message: str) -> InputError:
        return InputError(f"{self.path}, line {self._parsed_line_count + row + 1}: {message}")

    def _parse_keyword_line(self, line: str) -> None:
        words, block = line.upper().split() or [""], self._open_block
        if words[0] == "MSG":
            self.message_parser.parse_line(line)
        elif words[0] in _LABELS_BY_KEYWORD and block:
            block.label_changes.setdefault(words[1][:1], []).append((block.sample_count, _LABELS_BY_KEYWORD[words[0]]))
        elif words[0] == "PRESCALER":
            self._prescaler = max(1.0, float(int(words[1])))
        elif words[0] == "SAMPLES":
            eyes = [word[0] for word in words if word in ("LEFT", "RIGHT")]
            if words[1] != "GAZE" or not eyes:
                raise InputError("the samples are not GAZE positions. Convert the EDF file again with edf2asc -sg.")
            rate_hz = parse_number(words[words.index("RATE") + 1]) if "RATE" in words else None
            bounds, accuracies = self.message_parser.screen_bounds, dict(self.message_parser.accuracy_deg_by_eye)
            self._open_block = _SampleBlock(eyes, rate_hz or 0.0, self._prescaler, bounds, accuracies)
            self.blocks.append(self._open_block)
        elif words[0] == "END":
            self._open_block = None

    def _parse_samples(self, lines: pa.Array, rows: np.ndarray, eye_count: int) -> np.ndarray:
        def make_error(index: int, message: str) -> InputError:
            return self._make_error(rows[index], message)

        fields = pc.ascii_split_whitespace(pc.ascii_rtrim_whitespace(lines.take(rows)), max_splits=3 * eye_count)
        if (index := pc.index(pc.less_equal(pc.list_value_length(fields), 3 * eye_count), True).as_py()) >= 0:
            raise make_error(index, f"a sample needs {1 + 3 * eye_count} columns. Convert the EDF file again.")
        field_indices = [0, *(1 + 3 * eye + axis for eye in range(eye_count) for axis in (0, 1))]
        columns = (pc.list_element(fields, index) for index in field_indices)
        # Replacing EyeLink's missing value here keeps `parse_numbers` on its fast path.
        return np.array([parse_numbers(pc.if_else(pc.equal(texts, "."), None, texts), make_error) for texts in columns])


def _build_recording(path: Path, blocks: list[_SampleBlock], parser: MessageParser, notes: list[str]) -> Recording:
    arrays = [np.concatenate(block.arrays, axis=1) for block in blocks]
    eye_indices = list(map(_select_eye, arrays))
    selections = [(block, block.eyes[index]) for block, index in zip(blocks, eye_indices, strict=True)]
    if selected_eyes := sorted({eye for block, eye in selections if len(block.eyes) > 1}):
        names = " or ".join("left" if eye == "L" else "right" for eye in selected_eyes)
        notes.append(f"{path}: both eyes were recorded; gaze and events are read from the {names} eye.")
    screens = {_compute_screen_size(block.screen_bounds) for block in blocks if block.screen_bounds}
    if len(screens) > 1:
        raise InputError(f"{path}: GAZE_COORDS changes during the recording. Split the file at that message.")
    times_ms = np.concatenate(list(map(_get_times_ms, blocks, arrays)))
    samples = np.concatenate(list(map(_build_samples, blocks, arrays, eye_indices)))
    samples["time_us"] = np.rint(times_ms * infer_us_per_unit(path, _CLOCK, times_ms, "ms"))
    if (is_backward := np.diff(samples["time_us"]) < 0).any():
        raise InputError(
            f"{path}: time decreases after {times_ms[is_backward.argmax()]:.0f}. Use a file per recording."
        )
    accuracies_deg = [block.accuracy_deg_by_eye[eye] for block, eye in selections if eye in block.accuracy_deg_by_eye]
    screen = screens.pop() if screens else None
    return Recording(
        "",
        derive_recording_name(samples),
        samples,
        parser.build_presentations(screen),
        screen,
        notes,
        accuracy_deg=round(float(np.mean(accuracies_deg)), 3) if accuracies_deg else None,
        format="EyeLink ASC",
        clock=_CLOCK,
        messages=parser.messages,
    )


def _select_eye(array: np.ndarray) -> int:
    """Return the index of the eye to read: 0, or 1 if the second eye has over twice as many valid samples."""
    valid_counts = np.count_nonzero(~np.isnan(array[1::2]), axis=1)
    return int(valid_counts[-1] > 2 * valid_counts[0])


def _compute_screen_size(bounds: tuple[float, ...]) -> tuple[int, int]:
    """Return (height, width), rounded up to even numbers because programs state the right edge as 1919 or 1920."""
    width, height = (round(abs(bounds[axis + 2] - bounds[axis])) for axis in (0, 1))
    return height + height % 2, width + width % 2


def _get_times_ms(block: _SampleBlock, array: np.ndarray) -> np.ndarray:
    """Return the timestamps. At 2,000 Hz, pairs of samples share one, so 0.5 ms is added to the second sample."""
    return array[0] + 0.5 * np.append(False, np.diff(array[0]) == 0) if block.rate_hz > 1000 else array[0]


def _build_samples(block: _SampleBlock, array: np.ndarray, eye_index: int) -> np.ndarray:
    x, y = array[1 + 2 * eye_index : 3 + 2 * eye_index] / block.prescaler
    if block.screen_bounds:
        left, top, right, bottom = block.screen_bounds
        x, y = (x - left) * np.sign(right - left), (y - top) * np.sign(bottom - top)
    labels = np.full(block.sample_count, events.OTHER, np.uint8)
    changes = block.label_changes.get(block.eyes[eye_index], [])
    for (start, label), (stop, _) in pairwise([*changes, (block.sample_count, 0)]):
        labels[start:stop] = label
    return create_samples(x, y, np.where(np.isnan(x), events.OTHER, labels))
