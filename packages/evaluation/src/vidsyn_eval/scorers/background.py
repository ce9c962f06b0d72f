"""Background preservation: PSNR and SSIM against the source, outside a region, by default the same for all models."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from drivegaze.utils.error_collection import map_collecting_errors
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import compute_digest
from vidsyn_eval.cache import Arrays
from vidsyn_eval.feature_extraction import ExtractorInput, FeatureExtractor, FeatureRequest, FeatureStore
from vidsyn_eval.inputs.sources import compute_video_mask_digest, read_mask
from vidsyn_eval.inputs.videos import Video, build_base_protocol
from vidsyn_eval.inputs.windows import VideoWindow
from vidsyn_eval.metrics.background import compute_background_metrics, rasterize_padded_boxes
from vidsyn_eval.scorers.aggregation import MetricResult, Observation, aggregate_mean, filter_videos
from vidsyn_eval.scorers.registry import VALUES, ModelRegistry
from vidsyn_eval.settings import Settings

_LABEL = "background preservation"
_REGION_DEFINITIONS = {
    "entity": "the old entity's boxes in any frame of the source, grown by a quarter on each side",
    "mask": "the prompts table's masks",
    "own": "the editor's own masks, which it cannot fail to keep to",
    "frame": "none, so that the edit itself counts against the score",
}
_METRICS = {
    "background_psnr": ("PSNR against the source outside the region, in dB; mean over videos", (0.0, np.inf)),
    "background_ssim": ("SSIM against the source over windows outside the region; mean over videos", (-1.0, 1.0)),
    "region_area": ("per cent of the picture that the region covers; mean over videos", (0.0, 100.0)),
}
"""The definition and the range of each metric, in the order of the extractor's values."""


def select_background_region(settings: Settings, videos: Sequence[Video]) -> str | None:
    """Return `settings.region`, else "mask" if the prompts table has masks, else None."""
    return settings.region or ("mask" if any(video.metadata.mask for video in videos) else None)


class BackgroundScorer:
    """Scores the `videos` that have a source, outside the `region`, which is a key of `_REGION_DEFINITIONS`."""

    def __init__(
        self, videos: Sequence[Video], sources: Mapping[str, VideoWindow], region: str, models: ModelRegistry
    ) -> None:
        self._video_count, self._sources, self._region, self._models = len(videos), sources, region, models
        videos = filter_videos(videos, sources, _LABEL, "no source")
        keys = zip(videos, map_collecting_errors(self._get_region_key, videos, "Checking regions"), strict=True)
        self._region_keys = {video.name: key for video, key in keys if key is not None}
        self._videos = filter_videos(videos, self._region_keys, _LABEL, "no road user in the source_prompt")
        self._video_by_region_key = {self._region_keys[video.name]: video for video in self._videos}

    def _get_mask_path(self, video: Video) -> Path:
        if path := video.metadata.mask if self._region == "mask" else video.metadata.editor_mask:
            return path
        hint = "Specify the column mask in --prompts" if self._region == "mask" else "Only local edits have such masks"
        raise InputError(
            f"{video.window.path} has no mask for --region {self._region}. {hint}; or use --region entity."
        )

    def _get_region_key(self, video: Video) -> str | None:
        """Return the cache key of the video's region: a mask's digest, or the noun to detect. None means no region."""
        if self._region in ("mask", "own"):
            return compute_digest(compute_video_mask_digest(self._get_mask_path(video), video), video.size)
        return video.metadata.old_entity if self._region == "entity" else ""

    @cached_property
    def _requests(self) -> dict[str, FeatureRequest]:
        extractor, requests = FeatureExtractor(f"background {self._region}", self._measure_backgrounds), {}
        for video in self._videos:
            source, key = self._sources[video.name], self._region_keys[video.name]
            dependencies = (self._models.request_detections(source, key),) if self._region == "entity" else ()
            if dependencies:
                self._models.detector.check_phrases(key, key)
            requests[video.name] = FeatureRequest(extractor, (video.window, source), key, dependencies)
        return requests

    def list_requests(self) -> list[FeatureRequest]:
        return list(self._requests.values())

    def _measure_backgrounds(self, inputs: Sequence[ExtractorInput]) -> Iterator[Arrays]:
        """Yield PSNR, SSIM and the region's area, or an empty array if there is no detection or no background."""
        for (frames, source_frames), key, detections in inputs:
            if self._region == "entity":
                mask = rasterize_padded_boxes(self._models.detector.select_boxes(key, *detections), frames.shape[1:3])
            elif self._region == "frame":
                mask = np.zeros(frames.shape[1:3], bool)
            else:
                video = self._video_by_region_key[key]
                mask = read_mask(self._get_mask_path(video), video)
            has_region = self._region != "entity" or mask.any()
            values = (
                compute_background_metrics(frames, source_frames, np.broadcast_to(mask, frames.shape[:3]))
                if has_region
                else None
            )
            yield {VALUES: np.array([*values, 100 * mask.mean()] if values else [])}

    def compute_results(self, features: FeatureStore) -> dict[str, MetricResult]:
        values = {name: array for name, request in self._requests.items() if len(array := features[request][VALUES])}
        uses_detector = self._region == "entity"
        reason = "no detection of the replaced entity in the source, or " * uses_detector + "too little background"
        if not (videos := filter_videos(self._videos, values, _LABEL, reason)):
            return {}
        protocol = {
            "region": f"{self._region}: {_REGION_DEFINITIONS[self._region]}",
            **(self._models.detector.get_protocol(video.size for video in videos) if uses_detector else {}),
            "regions": compute_digest(sorted((video.source_key, self._region_keys[video.name]) for video in videos)),
            "sources": compute_digest(sorted(self._sources[video.name].key for video in videos)),
            **build_base_protocol(videos, videos_without_region=self._video_count - len(videos)),
        }
        results = {}
        for index, (metric, (definition, bounds)) in enumerate(_METRICS.items()):
            observations = [Observation(video, values[video.name][index]) for video in videos]
            results[metric] = aggregate_mean(observations, {"definition": definition} | protocol, bounds)
        return results
