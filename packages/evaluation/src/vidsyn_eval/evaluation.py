"""`evaluate`: validate the inputs, extract the features that are not cached, and compute the scores."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from drivegaze.dataset.reader import Dataset, is_dataset
from drivegaze.formats.manifest import REAL_WINDOW_DIRECTORY
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import PathLike
from vidsyn_eval.cache import FeatureCache, resolve_cache_directory
from vidsyn_eval.errors import MetricUnavailableError, ModelError
from vidsyn_eval.feature_extraction import FeatureRequest, FeatureStore
from vidsyn_eval.inputs.regions import select_judge_region
from vidsyn_eval.inputs.sources import find_sources
from vidsyn_eval.inputs.videos import Video, find_videos
from vidsyn_eval.inputs.windows import VideoWindow
from vidsyn_eval.models.distributed import DistributedContext
from vidsyn_eval.output_files import REPORT_FILE, SAVED_RUN_FILE
from vidsyn_eval.saved_scores import MissingMetric, Scores
from vidsyn_eval.scorers import Scorer
from vidsyn_eval.scorers.afd import AfdScorer
from vidsyn_eval.scorers.aggregation import MetricResult
from vidsyn_eval.scorers.background import BackgroundScorer, select_background_region
from vidsyn_eval.scorers.clip import CLIPScoreScorer, DirectionScorer, TemporalConsistencyScorer, has_new_prompt
from vidsyn_eval.scorers.entity import EntityScorer
from vidsyn_eval.scorers.frechet import FrechetScorer
from vidsyn_eval.scorers.registry import ModelRegistry
from vidsyn_eval.settings import Settings
lazy from vidsyn_eval.report.clips import ClipPreviews
lazy from vidsyn_eval.report.html_report import write_report

logger = logging.getLogger(__name__)

METRICS = ("fvd", "clip", "tempc", "afd", "background", "direction", "entity")
_METRICS_WITH_SOURCES = {"afd", "background", "direction", "entity"}


@check_argument_types
def evaluate(
    videos: PathLike,
    metrics: Collection[str] | None = None,
    *,
    real: PathLike | None = None,
    gaze: PathLike | None = None,
    prompts: PathLike | None = None,
    boxes: PathLike | None = None,
    settings: Settings | None = None,
    report: PathLike | None = None,
    save: PathLike | None = None,
    distributed: bool = False,
) -> Scores:
    """Score generated videos. All inputs are validated first, then each video is decoded and each model loaded once.

    Args:
        videos: An output directory of `vidsyn`, or a video, a GIF, a frame directory or a directory of these.
        metrics: Names among "fvd", "clip", "tempc", "afd", "background", "direction" and "entity". One that cannot be
            computed raises `InputError`. By default, every metric that the inputs support is computed.
        real: The real clips for "fvd": a dataset, or a directory of videos or frame directories. The default is the
            `real/` directory that `vidsyn --protocol` writes in `videos`.
        gaze: The gaze for "afd": a dataset, or a directory that contains `<video>/maps/`.
        prompts: A table with the columns `video` and `prompt`, as `data_specs/prompts.md` defines. By default the
            prompts come from the manifest in `videos`.
        boxes: A table of the regions that the entity judge classifies, as `data_specs/boxes.md` defines.
        settings: The models, sampling and cache to use. The default is `Settings()`.
        report: The path of an HTML report to write.
        save: The path of a JSON file to write for `compare`.
        distributed: Whether to shard the videos over the processes of `accelerate launch`, which must all make this
            call. Each receives the scores, and only the main process writes files. The default is False.

    Returns:
        The scores by metric name. Its `missing` attribute has the reason for each metric that was not computed.
    """
    settings, root = settings or Settings(), Path(videos)
    context = DistributedContext(settings.device, is_enabled=distributed)
    settings = replace(settings, device=context.device)
    with context.propagate_errors():
        requested_metrics = _validate_metrics(metrics)
        for file_type, path in (REPORT_FILE, report), (SAVED_RUN_FILE, save):
            if path is not None and context.is_main_process:
                file_type.check_path(Path(path))
        video_list = find_videos(root, _convert_path(prompts), settings.frames, settings.size, settings.fps)
        real = find_protocol_windows(root, video_list) if real is None and "fvd" in requested_metrics else real
        dataset = Dataset(gaze) if gaze is not None and is_dataset(Path(gaze)) else None
        sources = find_sources(video_list, dataset) if _METRICS_WITH_SOURCES.intersection(requested_metrics) else {}
        real_path, gaze_path, boxes_path = map(_convert_path, (real, gaze, boxes))
        evaluation = _Evaluation(video_list, sources, real_path, gaze_path, boxes_path, settings, metrics is not None)
        evaluation.create_scorers(requested_metrics)
    results, features = evaluation.compute_results(requested_metrics, context)
    if not results:
        reasons = dict.fromkeys(metric.reason for metric in evaluation.missing.values())
        raise InputError("\n".join([f"None of the videos in {root} could be scored.", *reasons]))

    scores = Scores.from_results(root.resolve().name, video_list, results, evaluation.missing)
    for message in scores.describe_missing():
        logger.warning(message)
    if save is not None and context.is_main_process:
        scores.save(save)
    if report is not None and context.is_main_process:
        afd, entity = evaluation.scorers.get("afd"), evaluation.scorers.get("entity")
        previews = ClipPreviews(video_list, sources, features, afd if isinstance(afd, AfdScorer) else None)
        verdicts = entity.get_verdicts(features) if isinstance(entity, EntityScorer) else {}
        write_report(Path(report), scores, previews, verdicts)
    return scores


@dataclass
class _Evaluation:
    """One run's scorers. Unless `is_strict`, a metric that cannot be computed moves from `scorers` to `missing`."""

    videos: Sequence[Video]
    sources: dict[str, VideoWindow]
    real: Path | None
    gaze: Path | None
    boxes: Path | None
    settings: Settings
    is_strict: bool
    scorers: dict[str, Scorer] = field(default_factory=dict)
    missing: dict[str, MissingMetric] = field(default_factory=dict)
    requests: dict[str, list[FeatureRequest]] = field(default_factory=dict)

    def create_scorers(self, metrics: Sequence[str]) -> None:
        models = ModelRegistry(self.settings)
        # Afd's scorer downloads its detector to validate the entities, so every other input is validated first.
        for metric in sorted(metrics, key=lambda metric: metric == "afd"):
            with self._record_failure(metric):
                self.scorers[metric] = self._create_scorer(metric, models)
        if self.is_strict and self.missing:
            raise InputError(" ".join(dict.fromkeys(metric.reason for metric in self.missing.values())))
        for metric in filter(self.scorers.__contains__, metrics):
            with self._record_failure(metric):
                self.requests[metric] = list(self.scorers[metric].list_requests())

    def compute_results(
        self, metrics: Sequence[str], context: DistributedContext
    ) -> tuple[dict[str, MetricResult], FeatureStore]:
        # A model may have failed to load on only one machine, but all processes must split the same requests.
        for missing in context.gather_values(self.missing):
            self.missing = self.missing | missing
        self.scorers = {metric: scorer for metric, scorer in self.scorers.items() if metric not in self.missing}
        requests = [request for metric in metrics if metric in self.scorers for request in self.requests[metric]]
        cache = FeatureCache(resolve_cache_directory(self.settings.cache))
        groups, results = _pair_windows_with_sources(self.videos, self.sources), dict[str, MetricResult]()
        features = FeatureStore(
            requests, groups, cache, self.settings.batch_size, context, defer_model_errors=not self.is_strict
        )
        for metric in filter(self.scorers.__contains__, metrics):
            with self._record_failure(metric):
                results |= (metric_results := self.scorers[metric].compute_results(features))
                if not metric_results:
                    self.missing[metric] = MissingMetric(reason="Every video was excluded.", model_failed=False)
        return results, features

    @contextmanager
    def _record_failure(self, metric: str) -> Iterator[None]:
        try:
            yield
        except (MetricUnavailableError, ModelError) as error:
            if self.is_strict and isinstance(error, ModelError):
                raise
            self.scorers.pop(metric, None)
            self.missing[metric] = MissingMetric(reason=str(error), model_failed=isinstance(error, ModelError))

    def _create_scorer(self, metric: str, models: ModelRegistry) -> Scorer:
        videos, sources, settings = self.videos, self.sources, self.settings
        # The detector is slow, so an evaluation of all metrics uses it only when Afd or an option requires it anyway.
        default_region = "entity" if self.is_strict or self.gaze or settings.region == "entity" else None
        match metric:
            case "fvd":
                real = _require_input(self.real, "fvd needs real clips: specify `real` (--real).")
                return FrechetScorer(videos, real, settings, models)
            case "clip":
                return CLIPScoreScorer(videos, models)
            case "tempc":
                return TemporalConsistencyScorer(videos, models)
            case "afd":
                return AfdScorer(videos, _require_input(self.gaze, "afd needs `gaze` (--gaze)."), sources, models)
            case "background":
                _require_input(sources, "background needs the videos' sources: specify the column source in --prompts.")
                region = _require_input(
                    select_background_region(settings, videos) or default_region,
                    "background preservation needs a detector: specify --region entity or --gaze to run it.",
                )
                return BackgroundScorer(videos, sources, region, models)
            case "direction":
                _require_input(
                    any(map(has_new_prompt, videos)),
                    "direction needs a source_prompt that differs from the prompt: specify it in --prompts FILE.",
                )
                return DirectionScorer(videos, sources, models)
            case _:
                region = _require_input(
                    select_judge_region(settings, videos, self.boxes is not None)
                    or (default_region if sources else None),
                    "entity needs regions: specify --boxes FILE, the column mask of --prompts FILE, "
                    "--judge-region entity for videos with a source, or --judge-region frame.",
                )
                return EntityScorer(videos, sources, region, self.boxes, models)


def _require_input[Value](value: Value | None, message: str) -> Value:
    if not value:
        raise MetricUnavailableError(message)
    return value


def _convert_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


def find_protocol_windows(root: Path, videos: Sequence[Video]) -> Path | None:
    """Return the directory of real windows that `vidsyn --protocol` wrote in `root`, or None if there is none."""
    if len(videos) < 2 or not any(video.metadata.protocol for video in videos):
        return None
    if not (root / REAL_WINDOW_DIRECTORY).is_dir():
        logger.warning(
            f"The protocol's real windows, {root / REAL_WINDOW_DIRECTORY}, are missing. Specify --real to compute FVD."
        )
        return None
    return root / REAL_WINDOW_DIRECTORY


def _validate_metrics(metrics: Collection[str] | None) -> list[str]:
    """Return the requested metrics in the order of `METRICS`."""
    names = set(METRICS if metrics is None else [metrics] if isinstance(metrics, str) else metrics)
    if not names or names - set(METRICS):
        raise InputError(f"`metrics` must be among {', '.join(METRICS)}, got {sorted(names)}.")
    return [metric for metric in METRICS if metric in names]


def _pair_windows_with_sources(videos: Sequence[Video], sources: dict[str, VideoWindow]) -> list[list[VideoWindow]]:
    """Return each video's window after its source's, if any, sorted by source so that a source can be freed early."""

    def get_sort_key(video: Video) -> tuple[str, list[int]]:
        return (str(source.path), source.frames) if (source := sources.get(video.name)) else ("", [])

    pairs = ((sources.get(video.name), video.window) for video in sorted(videos, key=get_sort_key))
    return [[window for window in pair if window] for pair in pairs]
