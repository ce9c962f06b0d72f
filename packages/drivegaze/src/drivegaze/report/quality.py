"""Data quality measures of trials and of groups of trials."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from drivegaze.dataset.clip import Clip
from drivegaze.gaze.visual_angle import parse_geometry
from drivegaze.report.sample_statistics import TRIAL_MEASURES, SampleStatistics
from drivegaze.report.statistics import compute_mean, compute_median, divide_or_nan

_VALUE_COLUMNS = ("duration_us", "num_valid", "num_off_picture", "rate_hz", "data_loss", "precision_px", "accuracy_deg")
_LABEL_COLUMNS = ("clip_id", "subject", "recording", "presentation", "stimulus", "left_out")


@dataclass(frozen=True)
class QualitySummary:
    """The quality of a group of trials. Pixels refer to `TrialTable.width_px`, and an unknown value is NaN."""

    trial_count: int
    duration_s: float
    rate_hz: float
    data_loss: float
    """The fraction of the expected samples that have no gaze."""
    precision_px: float
    precision_deg: float
    """NaN unless the dataset has a viewing geometry."""
    off_stimulus: float
    """The fraction of the valid samples that are outside the video frame."""
    accuracy_deg: float
    agreement: float
    """The leave-one-out normalized scanpath saliency (NSS)."""
    baseline_nss: float
    """The chance level of `agreement`."""
    offset_xy: tuple[float, float]
    """The median displacement from the other subjects' gaze, in pixels."""

    @property
    def offset_px(self) -> float:
        return float(np.hypot(*self.offset_xy))


class TrialTable:
    """The columns of `recordings.parquet`, joined with the measures in `statistics`. Each row is one trial."""

    def __init__(self, recordings: pa.Table, clips: list[Clip], statistics: SampleStatistics) -> None:
        self.labels: dict[str, list[Any]] = {name: recordings[name].to_pylist() for name in _LABEL_COLUMNS}
        is_included = recordings["left_out"].is_null().to_numpy()
        self.included_rows, self.excluded_rows = np.flatnonzero(is_included), np.flatnonzero(~is_included)
        widths = {clip.clip_id: clip.width for clip in clips}
        self.width_px: int = Counter(widths.values()).most_common(1)[0][0]
        """The most common clip width. Distances are scaled to it, since a narrower clip has larger pixels on screen."""
        values = {name: recordings[name].cast(pa.float64()).to_numpy() for name in _VALUE_COLUMNS}
        scales = self.width_px / np.array([widths[clip_id] for clip_id in self.labels["clip_id"]])
        values["precision_deg"] = np.full(len(recordings), np.nan)
        if geometry := parse_geometry(clips[0].dataset.metadata.parameters.geometry):
            sizes = {clip.clip_id: (clip.height, clip.width) for clip in clips}
            for clip_id, rows in self.group_rows(np.arange(len(recordings)), "clip_id").items():
                values["precision_deg"][rows] = geometry.to_degrees(values["precision_px"][rows], sizes[clip_id])
        trial_keys = zip(self.labels["clip_id"], self.labels["presentation"], strict=True)
        row_by_key = {key: row for row, key in enumerate(trial_keys)}
        measures = np.full((len(recordings), len(TRIAL_MEASURES)), np.nan)
        for clip in statistics.clips:
            clip_rows = [row_by_key[clip.clip_id, presentation] for presentation in clip.presentations.tolist()]
            measures[clip_rows] = clip.trial_measures
        values |= dict(zip(TRIAL_MEASURES, measures.T, strict=True))
        self.values = values | {
            "precision_px": values["precision_px"] * scales,
            "off_stimulus": divide_or_nan(values["num_off_picture"], values["num_valid"]),
            "offset_x": values["offset_x"] * self.width_px,
            "offset_y": values["offset_y"] * self.width_px,
            "offset_px": np.hypot(values["offset_x"], values["offset_y"]) * self.width_px,
        }

    def group_rows(self, rows: np.ndarray, *columns: str) -> dict[Any, np.ndarray]:
        """Group the indices `rows` by the value of one label column, or by the tuple of several, in sorted order."""
        keys: Iterable[Any] = zip(*([self.labels[column][row] for row in rows] for column in columns), strict=True)
        groups = defaultdict(list)
        for key, row in zip(keys, rows.tolist(), strict=True):
            groups[key if len(columns) > 1 else key[0]].append(row)
        return {key: np.array(groups[key]) for key in sorted(groups)}

    def summarize_rows(self, rows: np.ndarray) -> QualitySummary:
        """Aggregate the measures of the trials with the indices `rows`."""
        values = {name: column[rows] for name, column in self.values.items()}
        duration_us = values["duration_us"].sum()
        return QualitySummary(
            trial_count=len(rows),
            duration_s=duration_us / 1e6,
            rate_hz=compute_median(values["rate_hz"]),
            data_loss=float(divide_or_nan(values["data_loss"] @ values["duration_us"], duration_us)),
            precision_px=compute_median(values["precision_px"]),
            precision_deg=compute_median(values["precision_deg"]),
            off_stimulus=float(divide_or_nan(values["num_off_picture"].sum(), values["num_valid"].sum())),
            accuracy_deg=compute_median(values["accuracy_deg"]),
            agreement=float(compute_mean(values["agreement"])),
            baseline_nss=float(compute_mean(values["baseline_nss"])),
            offset_xy=(compute_median(values["offset_x"]), compute_median(values["offset_y"])),
        )

    def find_worst_rows(self, measure: str, count: int) -> list[int]:
        """Return up to `count` included rows with the highest nonzero `measure`, or the lowest for "agreement"."""
        values = self.values[measure][self.included_rows]
        severity = -values if measure == "agreement" else np.where(values > 0, values, np.nan)
        order = np.argsort(-severity, kind="stable")[: min(count, int((~np.isnan(severity)).sum()))]
        return self.included_rows[order].tolist()


def find_outliers(subjects: dict[str, QualitySummary], sigma_px: float) -> dict[str, set[str]]:
    """Return for each subject the measures that are twice as bad as the others' median and worse by a margin."""
    outliers: dict[str, set[str]] = {subject: set() for subject in subjects}
    margins = {"data_loss": 0.05, "off_stimulus": 0.05, "precision_px": sigma_px / 10, "offset_px": sigma_px}
    columns = {measure: np.array([getattr(quality, measure) for quality in subjects.values()]) for measure in margins}
    nss_gains = np.array([quality.agreement - quality.baseline_nss for quality in subjects.values()])
    for index, subject in enumerate(subjects):
        for measure, values in columns.items():
            median = compute_median(np.delete(values, index))
            if values[index] > max(2 * median, median + margins[measure]):
                outliers[subject].add(measure)
        if (median := compute_median(np.delete(nss_gains, index))) > 1 and nss_gains[index] < median / 2:
            outliers[subject].add("agreement")
    return outliers
