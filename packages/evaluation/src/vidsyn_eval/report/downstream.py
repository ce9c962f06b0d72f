"""Formatting of the scores of `anticipation` and `differences` as a text table with caveats."""

from collections.abc import Mapping

from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import format_count
from vidsyn_eval.metrics.anticipation import ALARM_THRESHOLD
from vidsyn_eval.metrics.intervals import Score
from vidsyn_eval.report.formatting import format_interval, format_value, list_caveats
from vidsyn_eval.report.text import align_columns

_MAX_LENGTH_BIAS = 0.02
"""The largest deviation from 0.5 of a random model's AUC, caused by unequal clip lengths, that needs no caveat."""
_DESCRIPTIONS = {
    "ap": "average precision of each clip's maximum score, up to its collision",
    "ap_chance": "average precision of independent random scores on the same frames",
    "auc": "area under the ROC curve of each clip's maximum score",
    "auc_chance": "area under the ROC curve of independent random scores on the same frames",
    "tta": f"time to accident: mean seconds from the first alarm (score >= {ALARM_THRESHOLD}) to the collision",
    "tta_always": "time to accident of a model that always raises an alarm",
    "recall": "fraction of the accidents with an alarm at or before the collision",
    "false_alarms": "fraction of the accident-free clips with an alarm",
    "entity_mass": "percentage of a difference map's sum in the causal entity's box; mean over frames, then videos",
    "entity_mass_chance": "percentage of the frame that the box covers, in the same frames",
    "entity_mass_above_chance": "entity_mass minus entity_mass_chance, in percentage points",
}


@check_argument_types
def downstream_table(scores: Mapping[str, Score]) -> str:
    """Format scores as the table that `vidsyn-eval anticipation` and `vidsyn-eval differences` print.

    Args:
        scores: The result of `score_anticipation`, or of `score_differences` with `boxes`.

    Returns:
        The table and the caveats that apply to these scores, as plain text.
    """
    rows = [("metric", "value", "95% interval", "n", "meaning")]
    for name, score in scores.items():
        interval_text = format_interval(name, score) if score.protocol["interval"] else ""
        description = _DESCRIPTIONS.get(name, score.protocol["definition"])
        rows.append((name, format_value(name, score.value), interval_text, str(score.n), description))
    task_caveats = _list_anticipation_caveats(scores) if "auc" in scores else _list_difference_caveats(scores)
    return "\n\n".join(
        "\n".join(lines) for lines in (align_columns(rows), list_caveats(scores) + task_caveats) if lines
    )


def _list_anticipation_caveats(scores: Mapping[str, Score]) -> list[str]:
    lines, counts, random_auc = [], scores["auc"].protocol["counts"], scores["auc_chance"].value
    if abs(random_auc - 0.5) > _MAX_LENGTH_BIAS:
        lines.append(
            f"The accidents have {'more' if random_auc > 0.5 else 'fewer'} scored frames than the accident-free clips, "
            f"so random scores have an AUC of {random_auc:.3f}, and scores that only increase with time are biased "
            "further. Specify --window N to score equal lengths."
        )
    for name in ("ap", "auc"):
        low, baseline = scores[name].low, scores[f"{name}_chance"].value
        if low is None or low <= baseline:
            lines.append(f"{name.upper()} is not significantly above the chance level of {baseline:.3f}.")
    if "tta" not in scores:
        lines.append("TTA is undefined, because no accident raises an alarm.")
    elif (false_alarm_rate := scores["false_alarms"].value) >= 0.5:
        lines.append(f"TTA rewards false alarms, and {false_alarm_rate:.0%} of the accident-free clips raise one.")
    if count := counts["synthetic"]:
        lines.append(
            f"The scores include {format_count(count, 'generated accident')}, which a model may detect by artifacts."
        )
    if count := counts["clips_with_assumed_fps"]:
        lines.append(f"TTA depends on an assumed frame rate for {format_count(count, 'clip')}.")
    if count := counts["clips_left_out"]:
        lines.append(f"Skipped {format_count(count, 'clip')} of the split without a score on an evaluated frame.")
    return lines


def _list_difference_caveats(scores: Mapping[str, Score]) -> list[str]:
    lines, gain = [], scores["entity_mass_above_chance"]
    if count := gain.protocol["counts"]["regions_given"]:
        lines.append(
            f"For {format_count(count, 'video')} edited in a specified region, this measures the region, not the model."
        )
    if gain.low is None or gain.low <= 0:
        lines.append("The mass of the differences on the causal entity is not significantly above the chance level.")
    return lines
