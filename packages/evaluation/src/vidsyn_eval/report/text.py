"""Scores as a table for the terminal, or as JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from drivegaze.utils.errors import format_count
from vidsyn_eval.metrics.intervals import Score
from vidsyn_eval.report.formatting import (
    build_group_table,
    format_interval,
    format_value,
    list_abbreviations,
    list_caveats,
)

_GROUP_TABLE_COLUMNS = (
    ("entity", "entity_source"),
    ("clip", "afd", "afd_chance", "afd_source"),
    ("afd_strict", "afd_strict_chance", "afd_strict_source"),
)


def format_json(scores: Mapping[str, Any]) -> str:
    """Serialize a mapping that contains `Score` objects at any depth as strict JSON."""
    return json.dumps(scores, indent=2, allow_nan=False, default=asdict)


def format_table(scores: Mapping[str, Score]) -> str:
    """Return the table of `scores`, followed by the abbreviations, the tables by swap group, and the caveats."""
    rows = [("metric", "value", "95% interval", "n", "protocol")]
    for metric, score in scores.items():
        rows.append(
            (
                metric,
                format_value(metric, score.value),
                format_interval(metric, score),
                str(score.n),
                summarize_protocol(score),
            )
        )
    group_tables = [align_columns(build_group_table(scores, metrics)) for metrics in _GROUP_TABLE_COLUMNS]
    sections = [align_columns(rows), list_abbreviations(scores), *group_tables, list_caveats(scores)]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return one line for each row, with the cells padded into left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def summarize_protocol(score: Score) -> str:
    """Return the main facts of the protocol of `score` in one short line."""
    protocol, counts = score.protocol, score.protocol["counts"]
    model, frames = protocol.get("model", "optical flow, px per frame"), format_count(protocol["frames"], "frame")
    if "judge_region" in protocol:
        return f"{model}, region: {protocol['judge_region'].split(':')[0]}"
    if "region" in protocol:
        return f"region: {protocol['region'].split(':')[0]}, {frames}"
    if "frames_checked" in counts:
        frames = format_count(counts["frames_checked"], "frame")
        return f"{model} at {protocol['detector_input']}, % of {frames}, {counts['frames_without_gaze']:,} skipped"
    rate = f" at {protocol['fps']:g} fps" if "fps" in protocol else ""
    real_windows = f", {format_count(counts['real'], 'real window')}" if "real" in counts else ""
    return f"{model}, {frames}{rate}{real_windows}"
