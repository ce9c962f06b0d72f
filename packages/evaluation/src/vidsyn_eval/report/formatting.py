"""The label and precision of each metric, and the caveats that accompany a run's scores."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from drivegaze.utils.errors import format_count
from vidsyn_eval.metrics.intervals import IntervalEstimate, Score
from vidsyn_eval.metrics.saliency import CAUSAL_HIT, METRIC_LABELS, METRICS
from vidsyn_eval.settings import DISTANCE_NAMES


class MetricStyle(NamedTuple):
    """How a metric is displayed."""

    label: str
    decimals: int = 1
    direction: int = 0
    """1 if higher is better, -1 if lower is better, and 0 for a reference value such as a chance level."""
    is_percentage: bool = False


_STYLES = {
    "fvd": MetricStyle("FVD", 1, -1),
    "kvd": MetricStyle("KVD", 2, -1),
    "fd_dinov2": MetricStyle("FD-DINOv2", 1, -1),
    "kd_dinov2": MetricStyle("KD-DINOv2", 2, -1),
    "clip": MetricStyle("CLIPs", 2, 1),
    "tempc": MetricStyle("TempC", 4, 1),
    "motion": MetricStyle("Motion (px)", 2),
    "afd": MetricStyle("Afd (%)", 1, 1, True),
    "afd_strict": MetricStyle("Strict Afd (%)", 1, 1, True),
    "entity": MetricStyle("Entity accuracy (%)", 1, 1, True),
    "background_psnr": MetricStyle("Background PSNR (dB)", 2, 1),
    "background_ssim": MetricStyle("Background SSIM", 4, 1),
    "region_area": MetricStyle("Region area (%)"),
    "direction": MetricStyle("Edit direction", 2, 1),
    "frame_accuracy": MetricStyle("Frame accuracy (%)", 1, 1, True),
    "ap": MetricStyle("AP", 3, 1),
    "auc": MetricStyle("AUC", 3, 1),
    "tta": MetricStyle("TTA at 0.5 (s)", 3, 1),
    "tta_always": MetricStyle("TTA of a constant alarm (s)", 3),
    "recall": MetricStyle("Recall at 0.5", 3, 1),
    "false_alarms": MetricStyle("False alarms at 0.5", 3, -1),
    "entity_mass": MetricStyle("Difference on the causal entity (%)", 1, 1, True),
    **{metric: MetricStyle(METRIC_LABELS[metric], 3, -1 if metric == "kld" else 1) for metric in METRICS},
    CAUSAL_HIT: MetricStyle(METRIC_LABELS[CAUSAL_HIT], 1, 1, True),
}
_SUFFIXES = {
    "_above_chance": ("above chance", True),
    "_gain": ("gain over the source", True),
    "_matched": ("at the floor's sample size", True),
    "_chance": ("chance level", False),
    "_source": ("unedited source", False),
    "_floor": ("floor (real against real)", False),
}
"""The text that each suffix adds to a label, and whether the metric scores the videos (False: a reference value)."""
_ABBREVIATIONS = {
    "fvd": "FVD is the Fréchet Video Distance.",
    "kvd": "KVD is the Kernel Video Distance.",
    "fd_dinov2": "FD-DINOv2 is the Fréchet distance of DINOv2 features.",
    "kd_dinov2": "KD-DINOv2 is the kernel distance of DINOv2 features.",
    "clip": "CLIPs is the CLIP score, the similarity of the frames to the prompt.",
    "tempc": "TempC is temporal consistency, the similarity of consecutive frames.",
    "afd": "Afd is affordance, the percentage of frames in which the prompt's entity overlaps the drivers' gaze.",
    "background_psnr": "PSNR is the peak signal-to-noise ratio.",
    "background_ssim": "SSIM is the structural similarity index.",
    "kld": "KLD is the Kullback-Leibler divergence.",
    "cc": "CC is Pearson's correlation coefficient.",
    "sim": "SIM is similarity, the intersection of the two densities.",
    "nss": "NSS is normalized scanpath saliency.",
    "sauc": "sAUC is the shuffled area under the ROC curve.",
    "ig": "IG is the information gain over the center bias, in bits.",
    CAUSAL_HIT: "Causal hit is the percentage of the frames with a causal object in which the map's peak lies on it.",
}
HEADLINE_METRICS = ("clip", "fvd", "fd_dinov2", "tempc", "afd", "entity")
"""The columns of the paper's table, followed by entity accuracy."""
INFLATION_CAVEATS = CIRCULAR_AFD, FROZEN_TEMPC = "Afd is circular for", "TempC is inflated by"
"""The prefixes of the caveats that explain an inflated score."""


def get_style(metric: str) -> MetricStyle:
    """Return the style of `metric`. A name with a suffix, such as `afd_chance`, derives it from its base metric."""
    for suffix, (text, scores_videos) in _SUFFIXES.items():
        if (base := _STYLES.get(metric.removesuffix(suffix))) and metric.endswith(suffix):
            return base._replace(label=f"{base.label}, {text}", direction=base.direction * scores_videos)
    return _STYLES.get(metric, MetricStyle(metric))


def list_abbreviations(metrics: Iterable[str]) -> list[str]:
    """Return a sentence for each abbreviation in the labels of `metrics`."""
    return [_ABBREVIATIONS[metric] for metric in metrics if metric in _ABBREVIATIONS]


def format_value(metric: str, value: float, signed: bool = False) -> str:
    """Format `value` with the precision of `metric`. With `signed`, a positive value gets a plus sign."""
    return f"{value:{'+' * signed}z.{get_style(metric).decimals}f}"


def format_interval(metric: str, score: Score | IntervalEstimate, signed: bool = False) -> str:
    """Format the confidence interval of `score` with the precision of `metric`."""
    if score.low is None or score.high is None:
        return "too few clips"
    return f"{format_value(metric, score.low, signed)} to {format_value(metric, score.high, signed)}"


def build_group_table(scores: Mapping[str, Score], metrics: tuple[str, ...]) -> list[list[str]]:
    """Return a header and a row per group of entity swaps, with the scored `metrics` as columns; [] without groups."""
    columns = {key: scores[key].protocol.get("breakdowns", {}).get("group", {}) for key in metrics if key in scores}
    rows = []
    for group in sorted({group for column in columns.values() for group in column}):
        cells = []
        for metric, column in columns.items():
            estimate = IntervalEstimate(*map(column[group].get, IntervalEstimate._fields)) if group in column else None
            cells.append(
                f"{format_value(metric, estimate.value)} ({format_interval(metric, estimate)})" if estimate else "-"
            )
        rows.append([group, str(max(column[group]["n"] for column in columns.values() if group in column)), *cells])
    return [["group", "n", *columns], *rows] if rows else []


def is_below_source(scores: Mapping[str, Score], metric: str) -> bool:
    """Return whether the edits score worse on `metric` than their unedited sources, at the displayed precision."""
    source, decimals = scores.get(f"{metric}_source"), get_style(metric).decimals
    return source is not None and round(scores[metric].value, decimals) < round(source.value, decimals)


def list_caveats(scores: Mapping[str, Score]) -> list[str]:
    """Return a sentence for each condition that makes one of `scores` misleading."""

    def get_count(name: str) -> int:
        return int(max(score.protocol["counts"].get(name, 0) for score in scores.values()))

    lines = []
    if count := get_count("seen_in_training"):
        lines.append(f"The model was trained on the source of {format_count(count, 'video')}.")
    if count := get_count("regions_from_gaze"):
        lines.append(f"{CIRCULAR_AFD} {format_count(count, 'video')} whose edited region was derived from the gaze.")
    for rule in "afd", "afd_strict":
        if (margin := scores.get(f"{rule}_above_chance")) and (margin.low is None or margin.low <= 0):
            label, level = (
                get_style(rule).label.removesuffix(" (%)"),
                format_value(rule, scores[f"{rule}_chance"].value),
            )
            lines.append(f"{label} is not significantly above the chance level of {level}%.")
    for metric in filter(lambda metric: is_below_source(scores, metric), scores):
        value, source_value = (format_value(metric, scores[name].value) for name in (metric, f"{metric}_source"))
        lines.append(f"{get_style(metric).label} is below the unedited source's: {value} against {source_value}.")
    if count := get_count("frozen"):
        lines.append(f"{FROZEN_TEMPC} {format_count(count, 'frozen video')}.")
    for name, kernel_name in DISTANCE_NAMES.values():
        label = get_style(name).label
        if name in scores and (count := get_count("videos_from_real_clips")):
            lines.append(
                f"{label} favors editors that change little, because the real set contains the source of "
                f"{format_count(count, 'video')}. {get_style(kernel_name).label} excludes such pairs."
            )
        if (floor := scores.get(f"{name}_floor")) and floor.n < scores[name].n:
            lines.append(
                f"There are too few real windows for a floor with {scores[name].n:,} videos per side, so it uses "
                f"{floor.n:,}. Compare it with {label} at the floor's sample size ({name}_matched)."
            )
    if (psnr := scores.get("background_psnr")) and psnr.protocol.get("region", "").startswith("own"):
        lines.append("The background is scored outside the editor's own masks, so it mostly measures compression.")
    return lines
