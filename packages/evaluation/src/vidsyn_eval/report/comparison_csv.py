"""A comparison of video runs or saliency runs as CSV, with one row per estimate."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from drivegaze.tables.batch_writer import write_batches
from vidsyn_eval.metrics.intervals import Score
from vidsyn_eval.report.publication_tables import Runs

_SCHEMA = pa.schema(
    dict.fromkeys(("run", "minus", "breakdown", "group", "metric"), pa.string())
    | dict.fromkeys(("value", "low", "high"), pa.float64())
    | dict.fromkeys(("n", "frames"), pa.int64())
)


def format_comparison_csv(runs: Runs, differences: Runs) -> str:
    """Return the rows of every score in `runs`, and then those of the `differences` from the first run."""
    rows = [row | {"run": name} for name, run in runs.items() for row in _iter_estimates(run)]
    baseline_name = next(iter(runs))
    for name, run in differences.items():
        rows += [row | {"run": name, "minus": baseline_name} for row in _iter_estimates(run)]
    with tempfile.TemporaryDirectory() as directory:
        write_batches(path := Path(directory, "comparison.csv"), _SCHEMA, [pa.RecordBatch.from_pylist(rows, _SCHEMA)])
        return path.read_text("utf-8").removesuffix("\n")


def _iter_estimates(scores: Mapping[str, Score]) -> Iterator[dict[str, Any]]:
    for metric, score in scores.items():
        yield vars(score) | {"metric": metric, "frames": score.protocol.get("counts", {}).get("frames")}
        for field, groups in score.protocol.get("breakdowns", {}).items():
            for group, estimate in groups.items():
                yield estimate | {"metric": metric, "breakdown": field, "group": group}
