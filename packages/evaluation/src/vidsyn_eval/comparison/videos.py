"""Comparison of video runs: they are scored with the same settings, and paired by source clip."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from drivegaze.formats.manifest import MANIFEST_FILE
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.utils.files import PathLike
from drivegaze.video import Size
from vidsyn_eval.evaluation import evaluate, find_protocol_windows
from vidsyn_eval.inputs.rates import count_sampled_frames
from vidsyn_eval.inputs.regions import select_judge_region
from vidsyn_eval.inputs.videos import Video, VideoIdentity, find_videos, get_common_size
from vidsyn_eval.inputs.windows import format_frame_size
from vidsyn_eval.metrics import intervals
from vidsyn_eval.metrics.intervals import Score
from vidsyn_eval.report.formatting import get_style
from vidsyn_eval.saved_scores import Scores
from vidsyn_eval.scorers.aggregation import PAIRED_INTERVAL
from vidsyn_eval.scorers.background import select_background_region
from vidsyn_eval.scorers.frechet import NOT_COMPRESSED, should_compress_real
from vidsyn_eval.settings import DISTANCE_NAMES, Settings

logger = logging.getLogger(__name__)

_IGNORED_FIELDS = ("counts", "breakdowns", "model", "real_windows")
"""Protocol fields that may differ. Models and real sets are compared by content, through `weights` and `real_set`."""
_OPTIONAL_FIELDS = ("fps", "pairing")
"""Protocol fields that older saved runs do not have."""
_PRIMARY_FIELDS = ("frames", "fps", "size", "region", "judge_region", "real_compression")
"""Protocol fields that other fields' digests depend on. If one differs, no other field's mismatch is reported."""
_FRECHET_METRICS = tuple(name for name, _ in DISTANCE_NAMES.values())
_FIELD_DESCRIPTIONS = {
    "frames": "the number of frames (--frames)",
    "fps": "the frame rate (--fps)",
    "size": "the video size (--size)",
    "weights": "the model",
    "real_compression": "the real windows' compression (--compress-real)",
    "real_set": "the set of real windows (--real)",
    "detector_input": "the detector's input size (--detector-size)",
    "gaze": "the gaze (--gaze)",
    "entities": "the set of entities (the column entity)",
    "source_prompts": "the set of source prompts (the column source_prompt)",
    "region": "the background region (--region)",
    "regions": "the set of regions excluded from the background (--region)",
    "judge_region": "the entity judge's region (--judge-region)",
    "judged_regions": "the set of judged regions (--boxes, or the column mask)",
    "detector": "the detector (--detector)",
    "sources": "the set of source videos (the column source)",
}

_VideosByRun = Mapping[str, list[Video]]


def compare_video_runs(
    runs: Mapping[str, PathLike | Scores],
    real: PathLike | None,
    gaze: PathLike | None,
    prompts: PathLike | Sequence[PathLike] | None,
    boxes: PathLike | None,
    settings: Settings,
) -> tuple[dict[str, Scores], dict[str, dict[str, Score]], list[str]]:
    """Return the scores of `runs` by name, their differences from the first, and notes. See `compare` for details."""
    names, scored_runs, directories = list(runs), dict[str, Scores](), dict[str, Path]()
    for name, run in runs.items():
        if isinstance(run, Scores) or Path(run).suffix.lower() == ".json":
            scored_runs[name] = run if isinstance(run, Scores) else Scores.load(run)
        else:
            directories[name] = Path(run)
    tables = _assign_prompt_tables(directories, [prompts] if isinstance(prompts, str | Path) else prompts or ())

    def find_all_videos(settings: Settings) -> _VideosByRun:
        sampling = settings.frames, settings.size, settings.fps
        return {name: find_videos(root, tables.get(name), *sampling) for name, root in directories.items()}

    videos = find_all_videos(settings)
    _require_same_videos({name: [v.identity for v in videos.get(name) or scored_runs[name].videos] for name in names})
    if (shared_settings := _select_shared_sampling(settings, videos, scored_runs)) != settings:
        settings = shared_settings
        logger.warning(f"The runs' frame rates differ, so all are scored at {settings.fps:g} fps. --fps sets the rate.")
        videos = find_all_videos(settings)
    _require_same_frame_count(videos, scored_runs)
    if videos:
        settings = _select_shared_settings(settings, videos, scored_runs, boxes is not None)
        # All runs share one real set, preferably from a run whose videos and real windows have the scored size.
        candidates = sorted(directories, key=lambda name: get_common_size(videos[name]) != settings.size)
        real_directories = (find_protocol_windows(directories[name], videos[name]) for name in candidates)
        real = real or next(filter(None, real_directories), None)
    for name, root in directories.items():
        logger.info(f"Scoring {root}")
        table = tables.get(name)
        scored_runs[name] = evaluate(root, real=real, gaze=gaze, prompts=table, boxes=boxes, settings=settings)
    scored_runs, notes = _exclude_outdated_metrics({name: scored_runs[name] for name in names})
    _require_same_protocols(scored_runs)
    differences = {name: _compute_differences(scored_runs[name], scored_runs[names[0]]) for name in names[1:]}
    return scored_runs, differences, [_describe_frame_rate(scored_runs), *notes]


def _assign_prompt_tables(directories: Mapping[str, Path], tables: Sequence[PathLike]) -> dict[str, Path]:
    """Return the prompts table of each run that gets one, by run name."""
    if len(tables) == 1 and directories:
        without_manifest = [name for name, root in directories.items() if not (root / MANIFEST_FILE).is_file()]
        return dict.fromkeys(without_manifest or directories, Path(tables[0]))
    if tables and len(tables) != len(directories):
        counts = (
            f"{format_count(len(tables), 'table')} for {format_count(len(directories), 'directory', 'directories')}"
        )
        raise InputError(f"--prompts must be specified once, or once for each directory, got {counts}.")
    return dict(zip(directories, map(Path, tables), strict=False))


def _select_shared_sampling(settings: Settings, unscored: _VideosByRun, scored_runs: Mapping[str, Scores]) -> Settings:
    """Return `settings` with one rate and frame count for all directories, if their default rates would differ."""
    runs_with_fps = [run for run in scored_runs.values() if run.fps]
    rates = {videos[0].scored_fps for videos in unscored.values()} | {run.fps for run in runs_with_fps if run.fps}
    if len(rates) < 2 or not unscored or settings.fps:
        return settings
    fps = min(rates)
    frame_counts = [run.frame_count for run in runs_with_fps] + [
        min(count_sampled_frames(video.info.num_frames, video.fps, fps) for video in videos)
        for videos in unscored.values()
    ]
    default_count = max(len(videos[0].window.frames) for videos in unscored.values())
    return replace(settings, fps=fps, frames=settings.frames or min(*frame_counts, default_count))


def _select_shared_settings(
    settings: Settings, unscored: _VideosByRun, scored_runs: Mapping[str, Scores], has_boxes: bool
) -> Settings:
    """Resolve the defaults that depend on the videos once for all runs, where `evaluate` would resolve them per run."""
    all_videos = [video for videos in unscored.values() for video in videos]
    size = settings.size or _get_scored_size(scored_runs.values())
    size_layouts = {tuple(sorted((video.source_key, video.size) for video in videos)) for videos in unscored.values()}
    if size is None and len(size_layouts) > 1:
        size = min({video.size for video in all_videos}, key=lambda sides: (sides[0] * sides[1], sides))
    if size is not None and any(video.size != size for video in all_videos):
        logger.warning(f"The runs' sizes differ, so all are scored at {format_frame_size(size)}. --size sets the size.")
    size = size or get_common_size(all_videos)
    protocols = [run[name].protocol for run in scored_runs.values() for name in _FRECHET_METRICS if name in run]
    if protocols and settings.compress_real is None:
        settings = replace(settings, compress_real=protocols[0].get("real_compression") != NOT_COMPRESSED)
    compress_real = should_compress_real(settings, all_videos, size)
    judge_region = select_judge_region(settings, all_videos, has_boxes)
    if judge_region is None and any(video.metadata.editor_mask for video in all_videos):
        judge_region = "entity"  # Local and full-frame editors are both judged where the source's entity was.
    region = select_background_region(settings, all_videos)
    return replace(settings, size=size, compress_real=compress_real, region=region, judge_region=judge_region)


def _get_scored_size(runs: Iterable[Scores]) -> Size | None:
    """Return the (height, width) at which the first of `runs` was scored, or None if it has no single size."""
    for score in (score for run in runs for score in run.values()):
        width, _, height = str(score.protocol["size"]).partition("x")
        return (int(height), int(width)) if width.isdigit() and height.isdigit() else None
    return None


def _require_same_videos(identities: Mapping[str, list[VideoIdentity]]) -> None:
    (baseline_name, expected), *other_runs = ((name, Counter(videos)) for name, videos in identities.items())
    for name, actual in other_runs:
        details = [
            f"Only {run_name} has {format_truncated_list(map(_describe_video, sorted(unmatched.elements())), 3)}.\n"
            for run_name, unmatched in ((baseline_name, expected - actual), (name, actual - expected))
            if unmatched
        ]
        if details:
            raise InputError(
                f"{baseline_name} and {name} cannot be compared: their lists of clips and prompts differ "
                f"({expected.total():,} and {format_count(actual.total(), 'video')}).\n{''.join(details)}"
                "Generate both from one list, or specify prompt, clip_id and start_frame in --prompts FILE."
            )


def _describe_video(video: VideoIdentity) -> str:
    return f"'{video.prompt}' (clip {video.clip}, frame {video.start_frame})"


def _require_same_frame_count(unscored: _VideosByRun, scored_runs: Mapping[str, Scores]) -> None:
    """Raise InputError if the runs' frame counts differ. It is called before scoring, which can take hours."""
    frame_counts = {name: len(videos[0].window.frames) for name, videos in unscored.items()}
    frame_counts |= {name: run.frame_count for name, run in scored_runs.items()}
    if len(set(frame_counts.values())) > 1:
        values = format_truncated_list(f"{count} in {name}" for name, count in frame_counts.items())
        raise InputError(f"The runs cannot be compared, because {_FIELD_DESCRIPTIONS['frames']} differs: {values}.")


def _uses_outdated_method(metric: str, score: Score) -> bool:
    """Return whether `score` was saved with CLIP's center crop, or depends on pairing clips by their file names."""
    if "real_set" in score.protocol:
        return "pairing" not in score.protocol and metric not in _FRECHET_METRICS
    return "centre crop" in score.protocol.get("resize", "")


def _exclude_outdated_metrics(runs: dict[str, Scores]) -> tuple[dict[str, Scores], list[str]]:
    """Remove from all runs each metric that some computed with an outdated method and others with the current one."""
    outdated = {name: {key for key in run if _uses_outdated_method(key, run[key])} for name, run in runs.items()}
    current = {metric for name, run in runs.items() for metric in run if metric not in outdated[name]}
    excluded = current & set().union(*outdated.values())
    notes = [
        f"{name} was saved with CLIP's center crop or with clips paired by file name, which affects "
        f"{', '.join(sorted(metrics))}. "
        + ("These are excluded from the comparison. " if metrics & excluded else "")
        + "Score it again with `vidsyn-eval all --save`."
        for name, metrics in outdated.items()
        if metrics
    ]
    remaining = {name: run.exclude_metrics(excluded) for name, run in runs.items()}
    if not all(remaining.values()):
        raise InputError("\n".join(["The runs have no comparable metric.", *notes]))
    return remaining, notes


def _describe_frame_rate(runs: Mapping[str, Scores]) -> str:
    if names := format_truncated_list(name for name, run in runs.items() if run.fps is None):
        return f"No frame rate was saved for {names}. The comparison is valid only if all runs had the same rate."
    run = next(iter(runs.values()))
    return f"All runs were scored on {format_count(run.frame_count, 'frame')} at {run.fps:g} fps."


def _require_same_protocols(runs: Mapping[str, Scores]) -> None:
    lines, metrics_by_mismatch = [], dict[str, list[str]]()
    distances = {metric: name for name, run in runs.items() for metric in _FRECHET_METRICS if metric in run}
    if len(distances) > 1:
        values = ", ".join(f"{metric} in {name}" for metric, name in distances.items())
        lines.append(f"- the feature model (--features) differs: {values}")
    for metric in dict.fromkeys(metric for run in runs.values() for metric in run):
        (baseline_name, baseline), *other_scores = ((name, run[metric]) for name, run in runs.items() if metric in run)
        for name, score in other_scores:
            mismatches = _list_protocol_mismatches(baseline, score)
            expected, actual = (set(runs[key].jackknives[metric].left_out) for key in (baseline_name, name))
            # A distance scores every video, and labels those without provenance by content, which differs by run.
            if not mismatches and expected != actual and "real_set" not in score.protocol:
                clips = [format_truncated_list(sorted(ids), 3) for ids in (expected - actual, actual - expected)]
                mismatches = [("the set of scored clips", clips[0] or "no extra clip", clips[1] or "no extra clip")]
            for description, baseline_value, value in mismatches:
                mismatch = f"{description} differs: {baseline_value} in {baseline_name}, {value} in {name}"
                metrics_by_mismatch.setdefault(mismatch, []).append(metric)
    lines += [f"- {text} [{format_truncated_list(metrics, 3)}]" for text, metrics in metrics_by_mismatch.items()]
    if lines:
        raise InputError(
            "\n".join(["The runs cannot be compared, because they were scored under different protocols:", *lines])
            + "\nScore them with the same options, or pass their directories to `compare`."
        )


def _list_protocol_mismatches(first: Score, second: Score) -> list[tuple[str, object, object]]:
    """Return the description and the two values of each protocol field or sample size that differs."""

    def get_value(score: Score, key: str) -> object:
        value = score.protocol.get(key, "none")
        return f"{score.protocol.get('model')} ({value})" if key == "weights" else value

    keys = [key for key in first.protocol | second.protocol if key not in _IGNORED_FIELDS]
    keys = [key for key in keys if key not in _OPTIONAL_FIELDS or (key in first.protocol and key in second.protocol)]
    keys = [key for key in keys if first.protocol.get(key) != second.protocol.get(key)]
    keys = [key for key in keys if key in _PRIMARY_FIELDS] or keys
    mismatches = [(_FIELD_DESCRIPTIONS.get(key, key), get_value(first, key), get_value(second, key)) for key in keys]
    first_real, second_real = (score.protocol["counts"].get("real") for score in (first, second))
    counts = [("the number of videos (n)", first.n, second.n), ("the number of real windows", first_real, second_real)]
    return mismatches + [entry for entry in counts if entry[1] != entry[2]]


def _compute_differences(run: Scores, baseline: Scores) -> dict[str, Score]:
    differences = {}
    for metric in filter(baseline.__contains__, run):
        paired = run.jackknives[metric] - baseline.jackknives[metric]
        compute_interval = (
            intervals.compute_difference_interval if get_style(metric).is_percentage else intervals.compute_t_interval
        )
        protocol = {key: value for key, value in run[metric].protocol.items() if key not in ("counts", "breakdowns")}
        differences[metric] = Score(*compute_interval(paired), run[metric].n, protocol | {"interval": PAIRED_INTERVAL})
    return differences
