"""The models of one evaluation, and the feature requests that they serve."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from vidsyn_eval.cache import Arrays
from vidsyn_eval.feature_extraction import ExtractorInput, FeatureExtractor, FeatureRequest
from vidsyn_eval.inputs.windows import VideoWindow
from vidsyn_eval.settings import Settings
lazy from vidsyn_eval.models.clip import CLIPEncoder
lazy from vidsyn_eval.models.detectors import Detector, open_pretrained_detector
lazy from vidsyn_eval.models.dinov2 import DINOv2Encoder
lazy from vidsyn_eval.models.entity_judge import EntityJudge
lazy from vidsyn_eval.models.i3d import I3D
lazy from vidsyn_eval.models.synthetic_detector import SyntheticDetector

VALUES = "values"
"""The name of the main array in an extractor's result."""


def open_detector(settings: Settings) -> Detector:
    """Return the detector that `settings.detector` names, without loading its weights."""
    return SyntheticDetector(settings) if settings.detector == "synthetic" else open_pretrained_detector(settings)


class ModelRegistry:
    """Resolves each model when a scorer first requests it. Weights are loaded only on a cache miss.

    The models' modules are imported lazily, so that invalid input is rejected without the delay of importing torch.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @cached_property
    def clip(self) -> CLIPEncoder:
        return CLIPEncoder(self._settings)

    @cached_property
    def video_encoder(self) -> I3D | DINOv2Encoder:
        return I3D(self._settings) if self._settings.features == "i3d" else DINOv2Encoder(self._settings)

    @cached_property
    def detector(self) -> Detector:
        return open_detector(self._settings)

    @cached_property
    def judge(self) -> EntityJudge:
        return EntityJudge(self._settings)

    def request_video_features(self, window: VideoWindow) -> FeatureRequest:
        """Request the I3D or DINOv2 feature vector of `window`."""
        return FeatureRequest(create_extractor("video", self.video_encoder, self._encode_videos), (window,))

    def request_frame_embeddings(self, window: VideoWindow) -> FeatureRequest:
        """Request the CLIP embeddings (frames, hidden_size) of `window`."""
        return FeatureRequest(create_extractor("frames", self.clip, self._encode_frames), (window,))

    def request_text_embedding(self, prompt: str) -> FeatureRequest:
        """Request the CLIP embedding of `prompt`."""
        return FeatureRequest(create_extractor("text", self.clip, self._encode_prompts), argument=prompt)

    def request_class_embedding(self, description: str) -> FeatureRequest:
        """Request the entity judge's embedding of one class description."""
        return FeatureRequest(create_extractor("text", self.judge, self._encode_classes), argument=description)

    def request_clip_resize(self) -> FeatureRequest:
        """Request the description of CLIP's resizing. It is cached, since computing it loads the model."""
        return FeatureRequest(create_extractor("resize", self.clip, self._describe_clip_resize))

    def request_detections(self, window: VideoWindow, phrase: str) -> FeatureRequest:
        """Request the detector's boxes for `phrase` in each frame of `window`."""
        argument = self.detector.build_query(phrase), self.detector.get_input_size(window.size)
        return FeatureRequest(create_extractor("boxes", self.detector, self._detect_objects), (window,), argument)

    def _encode_videos(self, inputs: Sequence[ExtractorInput]) -> list[Arrays]:
        return [{VALUES: features} for features in self.video_encoder([item.videos[0] for item in inputs])]

    def _encode_frames(self, inputs: Sequence[ExtractorInput]) -> list[Arrays]:
        return [{VALUES: embeds} for embeds in self.clip.encode_frames([item.videos[0] for item in inputs])]

    def _encode_prompts(self, inputs: Sequence[ExtractorInput]) -> list[Arrays]:
        return [{VALUES: embed} for embed in self.clip.encode_texts([item.argument for item in inputs])]

    def _encode_classes(self, inputs: Sequence[ExtractorInput]) -> list[Arrays]:
        return [{VALUES: embed} for embed in self.judge.encode_texts([item.argument for item in inputs])]

    def _describe_clip_resize(self, _: Sequence[ExtractorInput]) -> list[Arrays]:
        return [{VALUES: np.array(self.clip.describe_resize())}]

    def _detect_objects(self, inputs: Sequence[ExtractorInput]) -> Iterator[Arrays]:
        """Detect all queries of a video in one call. Its requests are in one batch, and share one array of frames."""
        results: dict[int, Iterator[Arrays]] = {}
        for frames in (item.videos[0] for item in inputs):
            if id(frames) not in results:
                queries = [item.argument[0] for item in inputs if item.videos[0] is frames]
                results[id(frames)] = iter(self.detector.detect_queries(frames, queries))
            yield next(results[id(frames)])


def create_extractor(
    name: str,
    model: CLIPEncoder | I3D | DINOv2Encoder | Detector,
    extract: Callable[[Sequence[ExtractorInput]], Iterable[Arrays]],
) -> FeatureExtractor:
    """Return an extractor whose cache key consists of `name` and the weights and device type of `model`."""
    return FeatureExtractor(f"{name} {model.protocol['weights']} {model.device.type}", extract)
