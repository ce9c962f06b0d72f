"""Formatting of saliency scores as a table."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from drivegaze.utils.arguments import check_argument_types
from vidsyn_eval.metrics.intervals import Score
from vidsyn_eval.metrics.saliency import METRIC_LABELS
from vidsyn_eval.report.formatting import format_value
from vidsyn_eval.report.text import align_columns

_ROW_LABELS = {
    "": "model",
    "_centre": "center bias",
    "_minus_centre": "model - center bias",
    "_single": "one subject: model",
    "_single_centre": "one subject: center bias",
    "_human": "one subject: other subjects",
}
_BREAKDOWN_SUFFIXES = ("", "_centre", "_single", "_human")
_LEGEND = "Lower is better for KLD, and higher for the other metrics. +- is the 95% interval over clips."
CEILING_LEGEND = 'The row "other subjects" is the human ceiling. Compare it only with the "one subject" rows.'


class TableRow(NamedTuple):
    """The formatted scores of the model or of one baseline."""

    label: str
    clip_count: str
    frame_count: str
    cells: list[tuple[str, str]]
    """Each metric's value, and the half-width of its interval or an empty string."""


class TableSection(NamedTuple):
    """The rows for all frames, or for one group of a breakdown."""

    title: str
    rows: list[TableRow]


@check_argument_types
def saliency_table(scores: Mapping[str, Score], breakdowns: bool = True) -> str:
    """Format saliency scores as the table that `vidsyn-eval saliency` prints.

    Args:
        scores: The result of `score_saliency`.
        breakdowns: Whether to add a section for each group that `SaliencySettings.by` requested. The default is True.

    Returns:
        The table and its legend, as plain text.
    """
    labels, lines = [label for metric, label in METRIC_LABELS.items() if metric in scores], []
    for title, rows in build_sections(scores)[: None if breakdowns else 1]:
        lines.append((title, "clips", "frames", *labels))
        for row in rows:
            cells = (" " * (value[0] != "-") + value + (width and f" +-{width}") for value, width in row.cells)
            lines.append((f"  {row.label}", row.clip_count, row.frame_count, *cells))
        lines.append(("",) * len(lines[0]))
    return "\n".join([*align_columns(lines), _LEGEND, *[CEILING_LEGEND] * ("kld_human" in scores)])


def build_sections(scores: Mapping[str, Score]) -> list[TableSection]:
    """Return the overall section, followed by one for each group of each breakdown in `scores`."""
    metrics = [metric for metric in METRIC_LABELS if metric in scores]

    def build_rows(estimates: Mapping[str, Any], suffixes: tuple[str, ...]) -> list[TableRow]:
        rows = []
        for suffix in suffixes:
            if kld := estimates.get("kld" + suffix):
                cells = [_format_cell(metric, estimates.get(metric + suffix)) for metric in metrics]
                rows.append(TableRow(_ROW_LABELS[suffix], f"{kld['n']:,}", f"{kld['frames']:,}", cells))
        return rows

    overall = {key: vars(score) | {"frames": score.protocol["counts"]["frames"]} for key, score in scores.items()}
    sections = [TableSection("Overall", build_rows(overall, tuple(_ROW_LABELS)))]
    for field, groups in scores["kld"].protocol["breakdowns"].items():
        for group in groups:
            estimates = {key: score.protocol["breakdowns"][field].get(group) for key, score in scores.items()}
            title = f"{format_field_name(field)}: {' '.join(group.split())}"
            sections.append(TableSection(title, build_rows(estimates, _BREAKDOWN_SUFFIXES)))
    return sections


def format_field_name(field: str) -> str:
    """Return the heading for a breakdown, such as "Accident type" for "accident_type"."""
    return field.replace("_", " ").capitalize()


def compute_half_width(estimate: Mapping[str, Any]) -> float | None:
    """Return the longer side of an interval, which is asymmetric near a metric's bounds, or None without one."""
    value, low, high = estimate["value"], estimate["low"], estimate["high"]
    return None if low is None else max(high - value, value - low)


def _format_cell(metric: str, estimate: Mapping[str, Any] | None) -> tuple[str, str]:
    if estimate is None:
        return "-", ""
    half_width = compute_half_width(estimate)
    return format_value(metric, estimate["value"]), "" if half_width is None else format_value(metric, half_width)
