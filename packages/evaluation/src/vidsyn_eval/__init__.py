"""Score generated accident clips and predicted gaze maps. Every score has a confidence interval and a protocol."""

from vidsyn_eval.settings import SaliencySettings, Settings
lazy from vidsyn_eval.comparison import Comparison, compare
lazy from vidsyn_eval.downstream.anticipation import score_anticipation
lazy from vidsyn_eval.downstream.differences import score_differences
lazy from vidsyn_eval.downstream.windows import labelled_windows, source_clip
lazy from vidsyn_eval.evaluation import evaluate
lazy from vidsyn_eval.metrics.anticipation import anticipation_metrics
lazy from vidsyn_eval.metrics.differences import difference_maps, difference_metrics, mass_on_region
lazy from vidsyn_eval.metrics.intervals import Score
lazy from vidsyn_eval.metrics.saliency import saliency_metrics
lazy from vidsyn_eval.report.downstream import downstream_table
lazy from vidsyn_eval.report.saliency import saliency_table
lazy from vidsyn_eval.report.saliency_report import write_saliency_report
lazy from vidsyn_eval.saliency.saved_run import SaliencyScores
lazy from vidsyn_eval.saliency.scoring import score_saliency
lazy from vidsyn_eval.saved_scores import Scores

__version__ = "0.2.0"

__all__ = [
    "Comparison",
    "SaliencyScores",
    "SaliencySettings",
    "Score",
    "Scores",
    "Settings",
    "anticipation_metrics",
    "compare",
    "difference_maps",
    "difference_metrics",
    "downstream_table",
    "evaluate",
    "labelled_windows",
    "mass_on_region",
    "saliency_metrics",
    "saliency_table",
    "score_anticipation",
    "score_differences",
    "score_saliency",
    "source_clip",
    "write_saliency_report",
]
