"""Affordance (Afd): the percentage of frames in which a detected road user overlaps the gaze.

It is computed by the paper's rule and by a strict rule, each with its chance level and the unedited source's score.
"""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from drivegaze.formats.prompts import find_main_entity, get_collision_clause
from drivegaze.utils.error_collection import map_collecting_errors
from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.utils.files import compute_digest
from vidsyn_eval.errors import MetricUnavailableError
from vidsyn_eval.feature_extraction import FeatureRequest, FeatureStore
from vidsyn_eval.inputs.gaze import read_gaze
from vidsyn_eval.inputs.videos import Video, build_base_protocol, require_prompts
from vidsyn_eval.inputs.windows import VideoWindow
from vidsyn_eval.metrics.afd import AfdRegions, count_hits, sample_unrelated_videos
from vidsyn_eval.scorers import aggregation
from vidsyn_eval.scorers.aggregation import MetricResult, Observation, filter_videos
from vidsyn_eval.scorers.registry import ModelRegistry

logger = logging.getLogger(__name__)

MAX_PARTNER_COUNT = 20
"""The chance level scores a video against the gaze of at most this many videos from other source clips."""
_RULE_DEFINITIONS = {
    "afd": "any box for the collision clause overlaps the box around all gaze",
    "afd_strict": "the entity's top box overlaps the gaze above half the map's peak",
}
_SUFFIX_DEFINITIONS = {
    "": "the video against its own gaze",
    "_chance": f"the video against the gaze of up to {MAX_PARTNER_COUNT} videos from other source clips",
    "_source": "the unedited source, at the video's size, with the video's prompt and gaze",
    "_above_chance": "the video against its own gaze, less its chance level",
}


class _HitCounts(NamedTuple):
    video: Video
    counts: np.ndarray
    """The hits by the paper's rule, the hits by the strict rule, and the frames with gaze."""
    partner_clip: str | None = None
    """For the chance level, the unrelated source clip whose gaze was used."""


class AfdScorer:
    """Scores the `videos` that have an entity and gaze. `gaze_path` is a dataset or a directory of gaze maps."""

    def __init__(
        self, videos: Sequence[Video], gaze_path: Path, sources: Mapping[str, VideoWindow], models: ModelRegistry
    ) -> None:
        self._phrases, self._sources, self._models = _extract_phrases(videos), sources, models
        self._without_entity_count = len(videos) - len(self._phrases)
        videos = filter_videos(videos, self._phrases, "Afd", "no road user but the ego-car in the prompt")
        videos = sorted(videos, key=lambda video: video.identity)
        pairs = zip(videos, read_gaze(gaze_path, videos), strict=True)
        self.gaze = {video.name: gaze for video, gaze in pairs if any(gaze.regions)}
        self._videos = filter_videos(videos, self.gaze, "Afd", "no gaze on any frame")
        self._without_gaze_count = len(videos) - len(self._videos)
        self._detector = models.detector
        map_collecting_errors(self._validate_entity, self._videos, "Checking entities")

    def _validate_entity(self, video: Video) -> None:
        try:
            self._detector.check_phrases(*self._phrases[video.name])
        except InputError as error:
            raise InputError(f"{video.window.path}: {error}") from None

    def list_requests(self) -> list[FeatureRequest]:
        return [
            self._models.request_detections(window, phrase)
            for video in self._videos
            for window in (video.window, self._sources.get(video.name))
            for phrase in self._phrases[video.name]
            if window
        ]

    def get_detections(self, features: FeatureStore, video: Video, window: VideoWindow) -> list[AfdRegions]:
        """Return the boxes for the prompt of `video` in each frame of `window`, the video's or its source's."""
        clause, entity = self._phrases[video.name]
        detections = (features[self._models.request_detections(window, phrase)] for phrase in (clause, entity))
        return self._detector.select_regions(clause, entity, *detections)

    def _count_hits(self, features: FeatureStore) -> dict[str, list[_HitCounts]]:
        """Return the hits of the videos, of their chance level and of their sources, by metric suffix."""
        hits: dict[str, list[_HitCounts]] = {"": [], "_chance": [], "_source": []}
        partner_indices = sample_unrelated_videos([video.source_key for video in self._videos], MAX_PARTNER_COUNT)
        for video, indices in zip(self._videos, partner_indices, strict=True):
            detections, gaze_regions = self.get_detections(features, video, video.window), self.gaze[video.name].regions
            hits[""].append(_HitCounts(video, count_hits(detections, gaze_regions)))
            for partner in (self._videos[index] for index in indices):
                counts = count_hits(detections, self.gaze[partner.name].regions) / len(indices)
                hits["_chance"].append(_HitCounts(video, counts, partner.source_key))
            if source := self._sources.get(video.name):
                counts = count_hits(self.get_detections(features, video, source), gaze_regions)
                hits["_source"].append(_HitCounts(video, counts))
        return hits

    def compute_results(self, features: FeatureStore) -> dict[str, MetricResult]:
        hits, results = self._count_hits(features), {}
        if not hits["_chance"]:
            logger.warning("Afd has no chance level, which requires videos from at least 2 source clips.")
        gaze_digest = compute_digest(sorted(map(self._compute_gaze_digest, self._videos)))
        for index, rule in enumerate(_RULE_DEFINITIONS):
            observations = {
                suffix: [Observation(video, 100 * counts[index], counts[-1], clip) for video, counts, clip in entries]
                for suffix, entries in hits.items()
            }
            for suffix in filter(hits.get, hits):
                protocol = self._get_protocol(rule, suffix, hits[suffix], gaze_digest)
                results[rule + suffix] = aggregation.aggregate_percentage(observations[suffix], protocol)
            if baseline := observations["_chance"]:
                protocol = self._get_protocol(rule, "_above_chance", hits[""], gaze_digest)
                results[rule + "_above_chance"] = aggregation.aggregate_difference(observations[""], baseline, protocol)
        return results

    def _compute_gaze_digest(self, video: Video) -> str:
        boxes = [boxes.tobytes() for regions in self.gaze[video.name].regions for boxes in regions or [np.empty(0)]]
        return compute_digest(video.source_key, *boxes)

    def _get_protocol(self, rule: str, suffix: str, hits: Sequence[_HitCounts], gaze_digest: str) -> dict[str, Any]:
        videos = list({entry.video.name: entry.video for entry in hits}.values())
        checked_count, frame_count = round(sum(entry.counts[-1] for entry in hits)), len(videos[0].window.frames)
        entities = sorted((video.source_key, self._phrases[video.name][1].lower()) for video in videos)
        return {
            "definition": f"per cent of frames with gaze in which {_RULE_DEFINITIONS[rule]}",
            "scored": _SUFFIX_DEFINITIONS[suffix],
            **self._detector.get_protocol(video.size for video in videos),
            "entities": compute_digest(entities),
            "gaze": gaze_digest,
            **build_base_protocol(
                videos,
                frames_checked=checked_count,
                frames_without_gaze=(len(videos) + self._without_gaze_count) * frame_count - checked_count,
                videos_without_gaze=self._without_gaze_count,
                videos_without_entity=self._without_entity_count,
                regions_from_gaze=sum(video.metadata.region_from_gaze for video in videos),
            ),
        }


def _extract_phrases(videos: Sequence[Video]) -> dict[str, tuple[str, str]]:
    """Return the collision clause and the entity of each video that has an entity, by video name."""
    phrases = {}
    for video, prompt in zip(videos, require_prompts(videos), strict=True):
        if entity := video.metadata.entity or find_main_entity(prompt):
            phrases[video.name] = get_collision_clause(prompt) or entity, entity
    if not phrases:
        raise MetricUnavailableError(
            f"Afd has no entity to detect in {format_truncated_list(video.window.path for video in videos)}: "
            "the prompt names no road user but the ego-car. Specify the column entity in --prompts FILE."
        )
    return phrases
