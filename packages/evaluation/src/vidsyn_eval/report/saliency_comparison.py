"""The tables of a comparison of saliency runs, which add the baselines and the breakdowns to the common tables."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from itertools import batched
from typing import Any

from vidsyn_eval.metrics.intervals import Score
from vidsyn_eval.metrics.saliency import METRIC_LABELS
from vidsyn_eval.report import publication_tables
from vidsyn_eval.report.formatting import format_value, list_abbreviations
from vidsyn_eval.report.publication_tables import Markup, Runs, Table
from vidsyn_eval.report.saliency import compute_half_width, format_field_name

_MAX_TABLE_ROWS = 45
"""A longer breakdown is split between groups, because LaTeX does not continue a tabular on the next page."""
_LEGEND = (
    "Parentheses give 95% intervals over clips, and n counts clips. Bold marks the best value, or a difference whose "
    "interval excludes 0."
)
_CEILING_LEGEND = "The human ceiling predicts one held-out subject from the others. Compare it only within its table."


def format_saliency_comparison(runs: Runs, differences: Runs, notes: Sequence[str], markup: Markup) -> str:
    """Return the tables and their notes. The first of `runs` is the baseline of `differences`."""
    # Baseline scores are equal in all runs, but a run that was scored before boxes were added has fewer metrics.
    merged_scores = ChainMap(*map(dict, runs.values()))
    metrics = [metric for metric in METRIC_LABELS if metric in merged_scores]

    def select_methods(suffix: str, baselines: Mapping[str, str]) -> Runs:
        """Return the scores of each run with `suffix`, and those of the `baselines`, which map labels to suffixes."""
        methods = {name: _select_scores(run, suffix) for name, run in runs.items()}
        for label, baseline_suffix in baselines.items():
            while label in methods:
                label += " (built in)"
            if scores := _select_scores(merged_scores, baseline_suffix):
                methods[label] = scores
        return methods

    methods = select_methods("", {"Center bias": "_centre"})
    tables = publication_tables.build_tables(methods, differences, markup, metrics)
    if has_ceiling := "kld_human" in merged_scores:
        single = select_methods("_single", {"Center bias": "_single_centre", "Human ceiling": "_human"})
        tables.append(publication_tables.build_headline_table(single, markup, metrics, "Against one subject"))
    for field in merged_scores["kld"].protocol["breakdowns"]:
        header, *rows = _build_breakdown_table(field, methods, differences, metrics, markup)
        rows_per_group = len(rows) // len(merged_scores["kld"].protocol["breakdowns"][field])
        rows_per_table = max(1, _MAX_TABLE_ROWS // rows_per_group) * rows_per_group
        tables += [[header, *batch] for batch in batched(rows, rows_per_table, strict=False)]
    lines = [_LEGEND, " ".join(list_abbreviations(metrics)), *[_CEILING_LEGEND] * has_ceiling, *notes]
    return markup.format_document(tables, [markup.escape_text(line) for line in lines])


def _select_scores(run: Mapping[str, Score], suffix: str) -> dict[str, Score]:
    return {metric: run[metric + suffix] for metric in METRIC_LABELS if metric + suffix in run}


def _build_breakdown_table(field: str, methods: Runs, differences: Runs, metrics: list[str], markup: Markup) -> Table:
    """Return, for each group of `field`, a row per method, and two per difference: its value and its half-width."""

    def get_estimates(run: Mapping[str, Score], group: str) -> dict[str, Any]:
        return {key: run[key].protocol["breakdowns"][field].get(group) if key in run else None for key in metrics}

    def format_cell(metric: str, estimate: Mapping[str, Any] | None, is_difference: bool = False) -> str:
        if estimate is None:
            return "-"
        text = markup.escape_numbers(format_value(metric, estimate["value"], is_difference))
        is_bold = is_difference and publication_tables.excludes_zero(estimate["low"], estimate["high"])
        return markup.bold_template.format(text) if is_bold else text

    def format_half_width(metric: str, estimate: Mapping[str, Any] | None) -> str:
        half_width = compute_half_width(estimate) if estimate else None
        return "-" if half_width is None else markup.plus_minus + format_value(metric, half_width)

    baseline_name, baseline = next(iter(methods.items()))
    headings = [publication_tables.format_heading(metric, markup) for metric in metrics]
    table = [[markup.escape_text(format_field_name(field)), "n", *headings]]
    for group, kld in baseline["kld"].protocol["breakdowns"][field].items():
        table.append([markup.bold_template.format(markup.escape_text(group)), f"{kld['n']:,}", *[""] * len(metrics)])
        for name, run in methods.items():
            cells = [format_cell(*entry) for entry in get_estimates(run, group).items()]
            table.append([markup.escape_text(name), "", *cells])
        for name, run in differences.items():
            entries = get_estimates(run, group).items()
            label = markup.escape_text(f"{name} minus {baseline_name}")
            table.append([label, "", *(format_cell(*entry, is_difference=True) for entry in entries)])
            table.append([markup.escape_text("95% interval"), "", *(format_half_width(*entry) for entry in entries)])
    return table
