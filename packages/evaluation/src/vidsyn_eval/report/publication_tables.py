"""The tables of a comparison as Markdown or LaTeX: headline metrics, all metrics, and paired differences."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from vidsyn_eval.metrics.intervals import Score
from vidsyn_eval.report import formatting
from vidsyn_eval.report.formatting import format_interval, format_value, get_style

Runs = Mapping[str, Mapping[str, Score]]
"""Scores by run name and metric."""
Table = list[list[str]]

_LEGEND = (
    "Parentheses give 95% intervals over source clips. Bold marks the best value, or a difference that excludes 0."
)
_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "''",
    # After the `\\` that ends a row, LaTeX would parse these as that command's options.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
} | {character: "\\" + character for character in "&%$#_{}"}


class Markup(NamedTuple):
    """The syntax of an output format. All text is escaped, so that run names are never interpreted as markup."""

    escape_text: Callable[[str], str]
    escape_numbers: Callable[[str], str]
    bold_template: str
    arrows: tuple[str, str, str]
    """Indexed by `MetricStyle.direction`."""
    dagger: str
    plus_minus: str
    format_document: Callable[[Sequence[Table], Sequence[str]], str]
    """Joins tables and notes whose text is already escaped."""


def _format_markdown_document(tables: Sequence[Table], notes: Sequence[str]) -> str:
    def format_table(rows: Table) -> str:
        separator = ["---", *["---:"] * (len(rows[0]) - 1)]
        return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], separator, *rows[1:]])

    return "\n\n".join([*map(format_table, tables), "\n".join(f"- {note}" for note in notes)])


def _format_latex_document(tables: Sequence[Table], notes: Sequence[str]) -> str:
    def format_table(rows: Table) -> str:
        header, *body = (" & ".join(row) + r" \\" for row in rows)
        begin = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
        return "\n".join([begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"])

    return "\n\n".join([*map(format_table, tables), *notes])


MARKDOWN = Markup(
    lambda text: re.sub(r"[\\`*_\[\]<>|&~$!#@]|:(?=//)|(?<=www)\.", r"\\\g<0>", " ".join(text.split())),
    str,
    "**{}**",
    ("", " \N{UPWARDS ARROW}", " \N{DOWNWARDS ARROW}"),
    "\N{DAGGER}",
    "\N{PLUS-MINUS SIGN}",
    _format_markdown_document,
)
LATEX = Markup(
    lambda text: "".join(_LATEX_ESCAPES.get(char, char) for char in " ".join(text.split()) if char.isprintable()),
    lambda text: text.replace("-", "$-$"),
    r"\textbf{{{}}}",
    ("", r" $\uparrow$", r" $\downarrow$"),
    r"$^\dagger$",
    r"$\pm$",
    _format_latex_document,
)


def format_video_comparison(runs: Runs, differences: Runs, notes: Sequence[str], markup: Markup) -> str:
    """Return the tables and their notes. The first of `runs` is the baseline of `differences`."""
    tables = build_tables(runs, differences, markup, formatting.HEADLINE_METRICS)
    return markup.format_document(tables, _build_notes(runs, notes, markup))


def format_heading(metric: str, markup: Markup) -> str:
    """Return the label of `metric`, with an arrow that points to the better values."""
    return markup.escape_text(get_style(metric).label) + markup.arrows[get_style(metric).direction]


def excludes_zero(low: float | None, high: float | None) -> bool:
    """Return whether the interval from `low` to `high` exists and lies on one side of 0."""
    return low is not None and high is not None and (low > 0 or high < 0)


def _list_metrics(runs: Runs) -> list[str]:
    return list(dict.fromkeys(metric for run in runs.values() for metric in run))


def _is_inflated(run: Mapping[str, Score], metric: str) -> bool:
    """Return whether `metric` is biased upward: TempC by frozen videos, or Afd by regions derived from the gaze."""
    counts = run[metric].protocol["counts"]
    is_affected = counts.get("regions_from_gaze") or (metric == "tempc" and counts.get("frozen"))
    return bool(is_affected and get_style(metric).direction)


def _is_best(runs: Runs, name: str, metric: str) -> bool:
    """Return whether the run `name` has the best displayed value, ignoring inflated scores and any below the source."""
    direction = get_style(metric).direction
    candidates = {run_name: run for run_name, run in runs.items() if metric in run}
    values = {
        run_name: direction * float(format_value(metric, run[metric].value))
        for run_name, run in candidates.items()
        if not _is_inflated(run, metric) and not formatting.is_below_source(run, metric)
    }
    is_tie = len(values) > 1 and len(set(values.values())) == 1
    return (
        bool(direction) and len(candidates) > 1 and not is_tie and values.get(name) == max(values.values(), default=0)
    )


def _format_score(runs: Runs, name: str, metric: str, markup: Markup, show_interval: bool = False) -> str:
    if (score := runs[name].get(metric)) is None:
        return "-"
    text = markup.escape_numbers(format_value(metric, score.value))
    text = markup.bold_template.format(text) if _is_best(runs, name, metric) else text
    text += markup.dagger * _is_inflated(runs[name], metric)
    return text + markup.escape_numbers(f" ({format_interval(metric, score)})") if show_interval else text


def build_headline_table(runs: Runs, markup: Markup, metrics: Sequence[str], title: str = "Method") -> Table:
    """Return a table with a row for each run and a column for each of `metrics`, without intervals."""
    rows = [[markup.escape_text(name), *(_format_score(runs, name, key, markup) for key in metrics)] for name in runs]
    return [[title, *(format_heading(metric, markup) for metric in metrics)], *rows]


def build_tables(runs: Runs, differences: Runs, markup: Markup, headline_metrics: Sequence[str]) -> list[Table]:
    """Return the tables of `headline_metrics` (if `runs` have any), of all metrics, and of the `differences`."""
    metrics, baseline = _list_metrics(runs), next(iter(runs))

    def format_difference(name: str, metric: str) -> str:
        if (score := differences[name].get(metric)) is None:
            return "-"
        text = markup.escape_numbers(
            f"{format_value(metric, score.value, True)} ({format_interval(metric, score, True)})"
        )
        if _is_inflated(runs[name], metric) or _is_inflated(runs[baseline], metric):
            return text + markup.dagger
        return markup.bold_template.format(text) if excludes_zero(score.low, score.high) else text

    columns = [metric for metric in headline_metrics if metric in metrics]
    full_table = [["Metric", "n", *map(markup.escape_text, runs)]]
    paired_table = [["Paired difference", *(markup.escape_text(f"{name} minus {baseline}") for name in differences)]]
    for metric in metrics:
        heading = format_heading(metric, markup)
        sample_size = next(run[metric].n for run in runs.values() if metric in run)
        cells = [_format_score(runs, name, metric, markup, show_interval=True) for name in runs]
        full_table.append([heading, f"{sample_size:,}", *cells])
        # Reference values that all runs share, such as the source's scores, have no difference to show.
        has_difference = any(abs(run[metric].value) > 1e-6 for run in differences.values() if metric in run)
        if get_style(metric).direction or has_difference:
            paired_table.append([heading, *(format_difference(name, metric) for name in differences)])
    return [build_headline_table(runs, markup, columns)] * bool(columns) + [full_table, paired_table]


def _build_notes(runs: Runs, extra_notes: Sequence[str], markup: Markup) -> list[str]:
    notes = [_LEGEND, " ".join(formatting.list_abbreviations(_list_metrics(runs))), *extra_notes]
    if psnr := next((run["background_psnr"] for run in runs.values() if "background_psnr" in run), None):
        notes.append(f"The region excluded from the background is {psnr.protocol.get('region')}.")
    notes = [markup.escape_text(note) for note in notes if note]
    caveats = {name: formatting.list_caveats(run) for name, run in runs.items()}
    for caveat in dict.fromkeys(line for lines in caveats.values() for line in lines):
        names = ", ".join(name for name, lines in caveats.items() if caveat in lines)
        dagger = markup.dagger * caveat.startswith(formatting.INFLATION_CAVEATS)
        notes.append(dagger + markup.escape_text(f"For {names}: {caveat}"))
    return notes
