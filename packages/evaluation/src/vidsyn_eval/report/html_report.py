"""The HTML report of one run: a single page that requires no other file, no script and no network."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from vidsyn_eval.output_files import REPORT_FILE
from vidsyn_eval.report import clips, formatting
from vidsyn_eval.report.pages import write_page
from vidsyn_eval.report.text import summarize_protocol
from vidsyn_eval.report.verdicts import render_verdict_cards
from vidsyn_eval.saved_scores import ScoredVideo, Scores
from vidsyn_eval.scorers.entity import Verdict

EXAMPLE_COUNT = 3
"""The number of best videos, and of worst videos, that are shown for a metric."""
RANKING_METRICS = ("afd_strict", "clip", "direction_gain", "background_psnr")
_GROUP_TABLE_COLUMNS = (
    ("entity", "entity_source"),
    ("afd", "afd_chance", "afd_source"),
    ("afd_strict", "afd_strict_chance", "afd_strict_source"),
    ("clip", "direction", "direction_source", "background_psnr"),
)
_CAPTION_METRICS = ("afd", "afd_strict", "clip", "tempc", "motion", "direction_gain", "background_psnr")


def write_report(path: Path, scores: Scores, previews: clips.ClipPreviews, verdicts: Mapping[str, Verdict]) -> None:
    """Write the report of `scores` to `path`. `verdicts` has the entity judge's results by video name."""
    REPORT_FILE.check_path(path)
    write_page(
        path,
        "scores.html",
        scores=scores,
        clips=clips,
        summarize_protocol=summarize_protocol,
        render_url=cache(previews.render_url),
        headline_metrics=formatting.HEADLINE_METRICS,
        caption_metrics=_CAPTION_METRICS,
        abbreviations=formatting.list_abbreviations(scores),
        caveats=formatting.list_caveats(scores),
        has_sources=bool(previews.sources),
        gaze_guided_names={name for name, video in previews.videos.items() if video.metadata.region_from_gaze},
        cards=list(render_verdict_cards(previews, verdicts)),
        group_tables=[table for keys in _GROUP_TABLE_COLUMNS if (table := formatting.build_group_table(scores, keys))],
        examples={metric: _select_examples(scores, metric) for metric in _select_ranking_metrics(scores)},
    )


def _select_ranking_metrics(scores: Scores) -> list[str]:
    """Return the scored `RANKING_METRICS`, or else the first other metric by which videos can be ranked."""
    per_video_metrics = {metric for video in scores.videos for metric in video.values}
    fallbacks = [metric for metric in scores if formatting.get_style(metric).direction and metric in per_video_metrics]
    return [metric for metric in RANKING_METRICS if metric in scores] or fallbacks[:1]


def _select_examples(scores: Scores, metric: str) -> dict[str, list[ScoredVideo]]:
    """Return the best and the worst videos, none of them twice. A frozen video is the worst on TempC, not the best."""
    frozen_names = {video.video for video in scores.videos if metric == "tempc" and video.is_frozen}
    videos = (video for video in scores.videos if metric in video.values)
    ranked = sorted(videos, key=lambda video: (video.video in frozen_names, -video.values[metric]))
    best = ranked[: min(EXAMPLE_COUNT, (len(ranked) + 1) // 2, len(ranked) - len(frozen_names))]
    return {"Best": best, "Worst": ranked[len(best) :][::-1][:EXAMPLE_COUNT]}
