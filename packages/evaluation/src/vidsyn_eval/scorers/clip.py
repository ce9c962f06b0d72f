"""The scorers that share CLIP's frame embeddings: CLIP score, temporal consistency (TempC) and edit direction."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from drivegaze.utils.errors import format_truncated_list
from drivegaze.utils.files import compute_digest
from vidsyn_eval.cache import Arrays
from vidsyn_eval.feature_extraction import ExtractorInput, FeatureExtractor, FeatureRequest, FeatureStore
from vidsyn_eval.inputs.videos import Video, build_base_protocol, require_length, require_prompts
from vidsyn_eval.inputs.windows import VideoWindow
from vidsyn_eval.metrics.embeddings import compute_clip_score, compute_prompt_preference, compute_temporal_consistency
from vidsyn_eval.metrics.motion import compute_mean_flow, is_frozen
from vidsyn_eval.scorers import aggregation
from vidsyn_eval.scorers.aggregation import MetricResult, Observation, aggregate_mean, filter_videos
from vidsyn_eval.scorers.registry import VALUES, ModelRegistry

logger = logging.getLogger(__name__)

_DEFINITIONS = {
    "clip": "100 x cosine of frame and prompt; mean over frames, then videos",
    "tempc": "cosine of consecutive frames; mean over pairs, then videos",
    "motion": "mean length of DIS optical flow, in pixels a frame at 224x224",
    "direction": "100 x (cosine with the new prompt - cosine with the old); mean over frames, then videos",
    "direction_gain": "direction less the unedited source's",
    "frame_accuracy": "per cent of frames that are closer to the new prompt than to the old",
}
_SUFFIX_DEFINITIONS = {"": "", "_source": ", of the unedited source"}


def _measure_motion(inputs: Sequence[ExtractorInput]) -> Iterator[Arrays]:
    for (frames,), _, _ in inputs:
        motion_px = compute_mean_flow(frames)
        yield {VALUES: np.array(motion_px), "is_frozen": np.array(is_frozen(frames, motion_px))}


_MOTION_EXTRACTOR = FeatureExtractor("motion", _measure_motion)


class _EmbeddingScorer:
    """The base class of scorers that read CLIP embeddings."""

    def __init__(self, videos: Sequence[Video], models: ModelRegistry) -> None:
        self._videos, self._models = videos, models

    def _list_embedding_requests(self, texts: Sequence[str] = ()) -> list[FeatureRequest]:
        models = self._models
        frame_requests = [models.request_frame_embeddings(video.window) for video in self._videos]
        return [models.request_clip_resize(), *frame_requests, *map(models.request_text_embedding, texts)]

    def _get_frame_embeds(self, features: FeatureStore, window: VideoWindow) -> np.ndarray:
        return features[self._models.request_frame_embeddings(window)][VALUES]

    def _get_text_embed(self, features: FeatureStore, prompt: str | None) -> np.ndarray:
        return features[self._models.request_text_embedding(prompt or "")][VALUES]

    def _get_protocol(
        self, features: FeatureStore, definition: str, videos: Sequence[Video], **counts: int
    ) -> dict[str, Any]:
        resize = str(features[self._models.request_clip_resize()][VALUES])
        return {
            "definition": definition,
            **self._models.clip.protocol,
            "resize": resize,
            **build_base_protocol(videos, **counts),
        }


class CLIPScoreScorer(_EmbeddingScorer):
    """Scores how well each video's frames match its prompt."""

    def __init__(self, videos: Sequence[Video], models: ModelRegistry) -> None:
        super().__init__(videos, models)
        self._prompts = require_prompts(videos)

    def list_requests(self) -> list[FeatureRequest]:
        return self._list_embedding_requests(self._prompts)

    def compute_results(self, features: FeatureStore) -> dict[str, MetricResult]:
        observations = []
        for video, prompt in zip(self._videos, self._prompts, strict=True):
            value = compute_clip_score(
                self._get_frame_embeds(features, video.window), self._get_text_embed(features, prompt)
            )
            observations.append(Observation(video, value))
        protocol = self._get_protocol(features, _DEFINITIONS["clip"], self._videos)
        return {"clip": aggregate_mean(observations, protocol, (-100, 100))}


class TemporalConsistencyScorer(_EmbeddingScorer):
    """Scores TempC together with optical flow, because a frozen video has a perfect TempC."""

    def __init__(self, videos: Sequence[Video], models: ModelRegistry) -> None:
        super().__init__(videos, models)
        require_length(videos, 2, "TempC")
        self._motion_requests = [FeatureRequest(_MOTION_EXTRACTOR, (video.window,)) for video in videos]

    def list_requests(self) -> list[FeatureRequest]:
        return self._list_embedding_requests() + self._motion_requests

    def compute_results(self, features: FeatureStore) -> dict[str, MetricResult]:
        videos, consistencies, motions, frozen_videos = self._videos, [], [], []
        for video, request in zip(videos, self._motion_requests, strict=True):
            frame_embeds = self._get_frame_embeds(features, video.window)
            consistencies.append(Observation(video, compute_temporal_consistency(frame_embeds)))
            motions.append(Observation(video, float(features[request][VALUES])))
            if features[request]["is_frozen"]:
                frozen_videos.append(video)
        if paths := format_truncated_list(video.window.path for video in frozen_videos):
            logger.warning(f"Frozen videos inflate TempC: {paths}.")
        tempc_protocol = self._get_protocol(features, _DEFINITIONS["tempc"], videos, frozen=len(frozen_videos))
        motion_protocol = {"definition": _DEFINITIONS["motion"]} | build_base_protocol(
            videos, frozen=len(frozen_videos)
        )
        labels = {video.name: "frozen" for video in frozen_videos}
        return {
            "tempc": aggregate_mean(consistencies, tempc_protocol, (-1, 1))._replace(labels=labels),
            "motion": aggregate_mean(motions, motion_protocol, (0, np.inf)),
        }


def has_new_prompt(video: Video) -> bool:
    """Return whether `video` has a prompt and a different source prompt."""
    return bool(video.metadata.prompt) and video.metadata.source_prompt not in (None, video.metadata.prompt)


class DirectionScorer(_EmbeddingScorer):
    """Scores whether each video matches its prompt better than its source's prompt."""

    def __init__(self, videos: Sequence[Video], sources: Mapping[str, VideoWindow], models: ModelRegistry) -> None:
        names = {video.name for video in videos if has_new_prompt(video)}
        super().__init__(filter_videos(videos, names, "edit direction", "no different source_prompt"), models)
        self._video_count, self._sources = len(videos), sources

    def list_requests(self) -> list[FeatureRequest]:
        sources = [self._sources[video.name] for video in self._videos if video.name in self._sources]
        texts = [text or "" for video in self._videos for text in (video.metadata.prompt, video.metadata.source_prompt)]
        return [*self._list_embedding_requests(texts), *map(self._models.request_frame_embeddings, sources)]

    def _compute_margins(self, features: FeatureStore) -> dict[str, dict[str, np.ndarray]]:
        """Return each frame's CLIP score for the prompt minus that for the source prompt, by suffix and video name."""
        margins: dict[str, dict[str, np.ndarray]] = {"": {}, "_source": {}}
        for video in self._videos:
            new_embed = self._get_text_embed(features, video.metadata.prompt)
            old_embed = self._get_text_embed(features, video.metadata.source_prompt)
            if np.linalg.norm(new_embed - old_embed) < 1e-3 * np.linalg.norm(new_embed):
                continue
            for suffix, window in ("", video.window), ("_source", self._sources.get(video.name)):
                if window:
                    frame_embeds = self._get_frame_embeds(features, window)
                    margins[suffix][video.name] = compute_prompt_preference(frame_embeds, new_embed, old_embed)
        return margins

    def compute_results(self, features: FeatureStore) -> dict[str, MetricResult]:
        margins = self._compute_margins(features)
        videos = filter_videos(self._videos, margins[""], "edit direction", "two prompts that CLIP embeds identically")
        excluded_count = self._video_count - len(videos)

        def get_protocol(definition: str, observations: Sequence[Observation]) -> dict[str, Any]:
            subset = [observation.video for observation in observations]
            prompts_digest = compute_digest(
                sorted((video.source_key, video.metadata.source_prompt) for video in subset)
            )
            protocol = self._get_protocol(features, definition, subset, videos_without_new_prompt=excluded_count)
            return protocol | {"source_prompts": prompts_digest}

        directions, accuracies = dict[str, MetricResult](), dict[str, MetricResult]()
        for suffix in filter(margins.get, margins):
            pairs = [(video, margins[suffix][video.name]) for video in videos if video.name in margins[suffix]]
            means = [Observation(video, values.mean()) for video, values in pairs]
            protocol = get_protocol(_DEFINITIONS["direction"] + _SUFFIX_DEFINITIONS[suffix], means)
            directions["direction" + suffix] = aggregate_mean(means, protocol)
            hits = [Observation(video, 100.0 * (values > 0).sum(), len(values)) for video, values in pairs]
            protocol = get_protocol(_DEFINITIONS["frame_accuracy"] + _SUFFIX_DEFINITIONS[suffix], hits)
            accuracies["frame_accuracy" + suffix] = aggregation.aggregate_percentage(hits, protocol)
            if suffix == "_source":
                edited = directions["direction"].by_video
                gains = [Observation(video, edited[video.name] - values.mean()) for video, values in pairs]
                protocol = get_protocol(_DEFINITIONS["direction_gain"], gains) | {
                    "interval": aggregation.PAIRED_INTERVAL
                }
                directions["direction_gain"] = aggregate_mean(gains, protocol)
        return directions | accuracies
