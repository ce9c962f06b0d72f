"""The report's page for a dataset that has the gaze samples of individual subjects."""

from typing import Any

import numpy as np

from drivegaze.dataset.clip import Clip
from drivegaze.dataset.reader import Dataset
from drivegaze.gaze.visual_angle import parse_geometry
from drivegaze.report import charts
from drivegaze.report.analysis import QualityReport
from drivegaze.report.quality import TrialTable, find_outliers
from drivegaze.report.sample_statistics import COLLISION_BIN_EDGES_S
from drivegaze.report.thumbnails import render_thumbnail
from drivegaze.utils.errors import format_truncated_list

MAX_CLIP_ROWS, MAX_EXCLUSION_ROWS, WORST_TRIAL_COUNT = 10_000, 1000, 4
RANKED_MEASURES = ("data_loss", "precision_px", "off_stimulus", "offset_px", "agreement")
_COLLISION_AXIS_LABELS = {
    "agreement": "agreement (NSS)",
    "dispersion": "distance between subjects (px)",
    "saccades": "saccade samples (%)",
}


def get_quality_variables(dataset: Dataset, report: QualityReport, density: np.ndarray) -> dict[str, Any]:
    """Return the variables of the template `page.html`. `density` is the gaze density of `SampleStatistics`."""
    clips, trials = list(dataset), report.trials
    sigma_px, _ = dataset.metadata.parameters.kernel.resolve_for_width(trials.width_px)
    geometry = parse_geometry(dataset.metadata.parameters.geometry)
    size = next((clip.height, clip.width) for clip in clips if clip.width == trials.width_px)
    clips_by_loss = sorted(report.clips.items(), key=lambda item: -np.nan_to_num(item[1].data_loss, nan=-1))
    return {
        "charts": _render_charts(report, density, clips),
        "sigma_px": sigma_px,
        "sigma_deg": float(geometry.to_degrees(sigma_px, size)) if geometry else None,
        "clips_without_gaze": [clip.clip_id for clip in clips if clip.record.gaze_row_group is None],
        "outliers": find_outliers(report.subjects, sigma_px),
        "subjects_with_exclusions": list(trials.group_rows(trials.excluded_rows, "subject")),
        "clip_rows": clips_by_loss[:MAX_CLIP_ROWS],
        "worst_trials": _list_worst_trials(dataset, trials),
        "exclusions": _list_exclusions(trials),
    }


def _render_charts(report: QualityReport, density: np.ndarray, clips: list[Clip]) -> dict[str, str]:
    """Return the data URL of each chart that has data, by its name in the template."""

    def get_values(measure: str) -> np.ndarray:
        return np.array([getattr(quality, measure) for quality in report.clips.values()])

    urls = {
        "data_loss": charts.plot_histogram("data loss (%)", 100 * get_values("data_loss")),
        "precision": charts.plot_histogram("precision (px)", get_values("precision_px")),
        "off_stimulus": charts.plot_histogram("off stimulus (%)", 100 * get_values("off_stimulus")),
    }
    if report.agreement:
        urls["nss"] = charts.plot_histogram("agreement (NSS)", get_values("agreement"), get_values("baseline_nss"))
    urls |= charts.plot_center_bias(report.center_bias, density, clips)
    curves = {measure: effect.curve for measure, effect in report.collision.items()}
    for measure in _COLLISION_AXIS_LABELS.keys() & curves.keys():
        labels = _COLLISION_AXIS_LABELS[measure], "time from collision (s)"
        baseline = curves.get("baseline_nss") if measure == "agreement" else None
        urls[measure] = charts.plot_curve(COLLISION_BIN_EDGES_S, curves[measure], *labels, baseline)
    return urls


def _list_worst_trials(dataset: Dataset, trials: TrialTable) -> dict[str, list[dict[str, Any]]]:
    """Return the labels, quality and thumbnail of the worst trials on each of `RANKED_MEASURES`."""
    cards: dict[str, list[dict[str, Any]]] = {}
    for measure in RANKED_MEASURES:
        for row in trials.find_worst_rows(measure, WORST_TRIAL_COUNT):
            card = {name: column[row] for name, column in trials.labels.items()}
            card["quality"] = trials.summarize_rows(np.array([row]))
            card["thumbnail"] = render_thumbnail(dataset[card["clip_id"]], card["presentation"])
            cards.setdefault(measure, []).append(card)
    return cards


def _list_exclusions(trials: TrialTable) -> list[dict[str, Any]]:
    """Return a table row for each recording and exclusion reason, in descending order of the trial count."""
    groups = trials.group_rows(trials.excluded_rows, "subject", "recording", "left_out")
    largest_groups = sorted(groups.items(), key=lambda group: -len(group[1]))[:MAX_EXCLUSION_ROWS]
    return [
        {
            "subject": subject,
            "recording": recording,
            "reason": reason,
            "clips": format_truncated_list(dict.fromkeys(trials.labels["clip_id"][row] for row in rows), 2),
            "quality": trials.summarize_rows(rows),
        }
        for (subject, recording, reason), rows in largest_groups
    ]
