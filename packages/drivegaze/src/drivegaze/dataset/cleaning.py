"""A dataset's preprocessing settings: event labels, latency, quality limits, and which samples contribute to a map."""

import math
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa
import pyarrow.compute as pc

from drivegaze.gaze.events import EVENT_NAMES
from drivegaze.utils.errors import InputError

MAX_SHIFT_MS = 10_000
_FRACTION_RANGE, _NONNEGATIVE_RANGE = (0, 1, "a fraction from 0 to 1"), (0, math.inf, ">= 0")
_OPTION_RANGES = {
    "latency_ms": ("--latency", -MAX_SHIFT_MS, MAX_SHIFT_MS, f"from -{MAX_SHIFT_MS} to {MAX_SHIFT_MS} ms"),
    "window_ms": ("--window", 0, MAX_SHIFT_MS, f"from 0 to {MAX_SHIFT_MS} ms"),
    "max_loss": ("--max-loss", *_FRACTION_RANGE),
    "max_subject_loss": ("--max-subject-loss", *_FRACTION_RANGE),
    "max_precision_px": ("--max-precision", *_NONNEGATIVE_RANGE),
    "max_accuracy_deg": ("--max-accuracy", *_NONNEGATIVE_RANGE),
}


class _HasEventDigest(Protocol):
    event_digest: str | None


@dataclass(frozen=True)
class PreprocessingConfig:
    """The `cleaning` object of `dataset.json`. `build_maps` documents each field; a limit of None excludes nothing."""

    labels: str = "own"
    latency_ms: float = 0.0
    fixations_only: bool = False
    window_ms: float = 0.0
    max_loss: float | None = None
    max_subject_loss: float | None = None
    max_precision_px: float | None = None
    max_accuracy_deg: float | None = None
    exclude: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.labels not in ("own", "log"):
            raise InputError(f"--labels must be 'own' or 'log', got '{self.labels}'.")
        for name, (option, min_value, max_value, expected) in _OPTION_RANGES.items():
            if (value := getattr(self, name)) is not None and not min_value <= value <= max_value:
                raise InputError(f"{option} must be {expected}, got {value}.")

    @property
    def latency_us(self) -> int:
        """The display latency in microseconds."""
        return round(self.latency_ms * 1000)

    def get_window_radius(self, fps: float) -> int:
        """Return the number of frames on each side of a frame whose samples contribute to its map."""
        return math.floor(self.window_ms * fps / 2000 + 1e-6)

    @property
    def _fixation_rule(self) -> tuple[str, bool]:
        """A label, and whether fixation samples have it. A log's labels may all be `other`, so only saccades fail."""
        return ("fixation", True) if self.labels == "own" else ("saccade", False)

    @property
    def fixation_labels(self) -> list[str]:
        """The event labels of the samples that `filter_fixations` returns."""
        label, is_required = self._fixation_rule
        return [name for name in EVENT_NAMES if (name == label) == is_required]

    def filter_fixations(self, gaze: pa.Table) -> pa.Table:
        """Return the samples of `gaze` that count as fixations."""
        label, is_required = self._fixation_rule
        return gaze.filter((pc.equal if is_required else pc.not_equal)(gaze["event"], label))

    def get_map_key(self, record: _HasEventDigest) -> tuple[object, ...]:
        """Return the values besides sample positions and kernel that a clip's maps depend on; () by default."""
        event_key = (self.labels, record.event_digest) if self.fixations_only else ()
        return (*event_key, self.window_ms) if self.window_ms else event_key
