"""Entity accuracy: how often the edited region shows the requested category, compared with the unedited source.

The judge is the zero-shot image classifier that `Settings.judge_model` names.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from drivegaze.formats.prompts import get_entity_category
from drivegaze.utils.error_collection import map_collecting_errors
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import compute_digest
from vidsyn_eval.cache import Arrays
from vidsyn_eval.feature_extraction import ExtractorInput, FeatureRequest, FeatureStore
from vidsyn_eval.inputs.regions import get_box_bounds, get_mask_bounds, read_video_boxes, select_changed_box
from vidsyn_eval.inputs.sources import compute_video_mask_digest, read_mask
from vidsyn_eval.inputs.videos import Video, build_base_protocol, require_prompts
from vidsyn_eval.inputs.windows import VideoWindow
from vidsyn_eval.metrics import entity
from vidsyn_eval.scorers import aggregation
from vidsyn_eval.scorers.aggregation import MetricResult, Observation, filter_videos
from vidsyn_eval.scorers.registry import VALUES, ModelRegistry, create_extractor

_LABEL = "entity accuracy"
_REGION_DEFINITIONS = {
    "boxes": "the boxes table's boxes, grown by a quarter on each side",
    "mask": "the rectangle around the prompts table's mask",
    "own": "the rectangle around the editor's own mask",
    "entity": "the old entity's detected box that changed most, grown by a quarter on each side",
    "frame": "the whole frame, in which any road user may be the one that is recognized",
}
_DEFINITIONS = {
    "entity": "per cent of videos whose region is classified as the requested category",
    "entity_source": "per cent of unedited sources whose same region is classified as the requested category",
    "entity_gain": "entity minus entity_source, in points, over the videos that have a source",
}


class Verdict(NamedTuple):
    """The judge's result for one video. `source_category` is None where the video has no source."""

    requested_category: str
    category: str
    source_category: str | None
    frame_indices: np.ndarray
    """The judged frames, as indices into the scored window."""
    boxes_px: np.ndarray
    """int (judged frames, 4): x0, y0, x1 and y1 at the scored size."""


def get_requested_category(video: Video) -> str | None:
    """Return the category of the video's new entity, its noun if it has no category, or None without a new entity."""
    noun = re.sub(r"^(an?|the) ", "", (video.metadata.new_entity or "").lower())
    return get_entity_category(noun.rpartition(" ")[2]) or noun or None


class EntityScorer:
    """Classifies the `region` of each video, which is a key of `_REGION_DEFINITIONS`. `boxes` is a table's path."""

    def __init__(
        self,
        videos: Sequence[Video],
        sources: Mapping[str, VideoWindow],
        region: str,
        boxes: Path | None,
        models: ModelRegistry,
    ) -> None:
        require_prompts(videos)
        if region == "boxes" and boxes is None:
            raise InputError("--judge-region is boxes, but --boxes is missing. Specify a boxes table with --boxes.")
        self._video_count, self._sources, self._region, self._models = len(videos), sources, region, models
        self._boxes = read_video_boxes(boxes, videos, sources) if boxes and region == "boxes" else {}
        self._categories = {video.name: name for video in videos if (name := get_requested_category(video))}
        self._without_entity_count = self._video_count - len(self._categories)
        videos = filter_videos(videos, self._categories, _LABEL, "no requested category (the column entity)")
        keys = zip(videos, map_collecting_errors(self._get_region_key, videos, "Checking regions"), strict=True)
        self._region_keys = {video.name: key for video, key in keys if key}
        self._videos = filter_videos(videos, self._region_keys, _LABEL, f"no region for --judge-region {region}")
        self._video_by_region_key = {self._region_keys[video.name]: video for video in self._videos}

    def _get_mask_path(self, video: Video) -> Path | None:
        return {"mask": video.metadata.mask, "own": video.metadata.editor_mask}.get(self._region)

    def _get_region_key(self, video: Video) -> str | None:
        """Return the cache key of the video's region: a digest, or the noun to detect. None means no region."""
        if path := self._get_mask_path(video):
            return compute_digest(compute_video_mask_digest(path, video), video.size)
        if any(boxes := self._boxes.get(video.name, [])):
            return compute_digest(boxes)
        if self._region == "entity" and video.name in self._sources:
            return video.metadata.old_entity
        return "frame" if self._region == "frame" else None

    @cached_property
    def _crop_requests(self) -> dict[str, FeatureRequest]:
        if not self._videos:
            return {}
        extractor, requests = create_extractor(f"crops {self._region}", self._models.judge, self._encode_crops), {}
        for video in self._videos:
            source, key, detections = self._sources.get(video.name), self._region_keys[video.name], []
            if source and self._region == "entity":
                self._models.detector.check_phrases(key, key)
                detections.append(self._models.request_detections(source, key))
            windows = (video.window, source) if source else (video.window,)
            requests[video.name] = FeatureRequest(extractor, windows, key, tuple(detections))
        return requests

    def list_requests(self) -> list[FeatureRequest]:
        categories = {self._categories[video.name] for video in self._videos}
        texts = {text for name in categories for text in entity.get_class_descriptions(name).values()}
        return [*self._crop_requests.values(), *map(self._models.request_class_embedding, sorted(texts))]

    def _locate_regions(self, item: ExtractorInput) -> np.ndarray:
        """Return int (frames, 4): the region's x0, y0, x1 and y1 in pixels in each scored frame."""
        video, frame_count = self._video_by_region_key[item.argument], len(item.videos[0])
        height, width = size = item.videos[0].shape[1:3]
        if path := self._get_mask_path(video):
            return np.broadcast_to(get_mask_bounds(read_mask(path, video)), (frame_count, 4))
        if self._region == "boxes":
            return get_box_bounds(self._boxes[video.name], size)
        if self._region == "entity":
            detections = self._models.detector.select_regions(
                item.argument, item.argument, *item.dependency_results * 2
            )
            candidates = [regions.paper for regions in detections]
            return get_box_bounds(map(select_changed_box, candidates, *item.videos, strict=True), size)
        return np.tile([0, 0, width, height], (frame_count, 1))

    def _encode_crops(self, inputs: Sequence[ExtractorInput]) -> Iterator[Arrays]:
        """Yield the judged frames, their boxes, and embeddings (video and source, judged frames, hidden_size)."""
        for item in inputs:
            boxes_px = self._locate_regions(item)
            indices = entity.select_judged_frames(boxes_px)
            crops = [entity.crop_region(frames[i], boxes_px[i])[None] for frames in item.videos for i in indices]
            embeds: Any = (
                self._models.judge.encode_frames(crops).reshape(len(item.videos), len(indices), -1) if crops else []
            )
            yield {VALUES: np.asarray(embeds), "frame_indices": indices, "boxes_px": boxes_px[indices]}

    def get_verdicts(self, features: FeatureStore) -> dict[str, Verdict]:
        """Return the verdict of each video that has a region in at least one frame, by video name."""
        verdicts = {}
        for name, request in self._crop_requests.items():
            arrays, requested_category = features[request], self._categories[name]
            text_embeds = {
                category: features[self._models.request_class_embedding(text)][VALUES]
                for category, text in entity.get_class_descriptions(requested_category).items()
            }
            if categories := [entity.classify_crops(crop_embeds, text_embeds) for crop_embeds in arrays[VALUES]]:
                source_category = categories[1] if name in self._sources else None
                verdicts[name] = Verdict(
                    requested_category, categories[0], source_category, arrays["frame_indices"], arrays["boxes_px"]
                )
        return verdicts

    def compute_results(self, features: FeatureStore) -> dict[str, MetricResult]:
        verdicts = self.get_verdicts(features)
        reason = "no detection of the replaced entity" if self._region == "entity" else "an empty region"
        judged_videos = filter_videos(self._videos, verdicts, _LABEL, f"{reason} in every scored frame")
        labels = {
            "entity": {name: verdict.category for name, verdict in verdicts.items()},
            "entity_source": {name: label for name, verdict in verdicts.items() if (label := verdict.source_category)},
        }
        results, observations = {}, {}
        for metric, categories in labels.items():
            videos = [video for video in judged_videos if video.name in categories]
            observations[metric] = [
                Observation(video, 100.0 * (categories[video.name] == self._categories[video.name])) for video in videos
            ]
            if videos:
                protocol = self._get_protocol(metric, videos, categories)
                result = aggregation.aggregate_percentage(observations[metric], protocol)
                results[metric] = result._replace(labels=categories)
        if paired := [item for item in observations["entity"] if item.video.name in labels["entity_source"]]:
            protocol = self._get_protocol("entity_gain", [item.video for item in paired], labels["entity"])
            results["entity_gain"] = aggregation.aggregate_difference(paired, observations["entity_source"], protocol)
        return results

    def _get_protocol(self, metric: str, videos: Sequence[Video], categories: Mapping[str, str]) -> dict[str, Any]:
        labels = [categories[video.name] for video in videos]
        protocol = {
            "definition": _DEFINITIONS[metric],
            **self._models.judge.protocol,
            "judge_region": f"{self._region}: {_REGION_DEFINITIONS[self._region]}",
            "crops": f"{entity.JUDGED_FRAME_COUNT} frames, padded to a square",
            "classes": compute_digest(entity.get_class_descriptions("noun")),
            "entities": compute_digest(sorted((video.source_key, self._categories[video.name]) for video in videos)),
        }
        if self._region != "own":  # An editor's own masks are part of its result, so they may differ between runs.
            regions = sorted((video.source_key, self._region_keys[video.name]) for video in videos)
            protocol["judged_regions"] = compute_digest(regions)
        if self._region == "entity":
            detector = self._models.detector.get_protocol(video.size for video in videos)
            protocol |= {"detector": detector["weights"], "detector_input": detector["detector_input"]}
        return protocol | build_base_protocol(
            videos,
            smears=labels.count(entity.SMEAR),
            empty_roads=labels.count(entity.EMPTY_ROAD),
            videos_without_entity=self._without_entity_count,
            videos_without_region=self._video_count - self._without_entity_count - len(videos),
        )
