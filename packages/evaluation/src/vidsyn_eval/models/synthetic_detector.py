"""`--detector synthetic`: the built-in detector of the synthetic road users of `drivegaze demo`."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torchvision.ops import nms

from drivegaze.utils.files import compute_digest, compute_file_sha256
from drivegaze.video import Size, resize_image
from vidsyn_eval.cache import Arrays
from vidsyn_eval.models.detection_labels import Detections
from vidsyn_eval.models.detectors import ClassDetector, split_by_frame
from vidsyn_eval.models.model_loading import resolve_device
from vidsyn_eval.models.synthetic_network import CATEGORIES, INPUT_SIZE, SyntheticDetectorNetwork
from vidsyn_eval.settings import Settings

WEIGHTS_PATH = Path(__file__).with_name("synthetic_detector.safetensors")
_MAX_OVERLAP = 0.5


class SyntheticDetector(ClassDetector):
    """A detector trained on synthetic scenes, with blurred road users as negatives. It fails on real footage."""

    threshold = 0.8

    def __init__(self, settings: Settings) -> None:
        self.name, self._settings, self.device = "synthetic", settings, resolve_device(settings.device)
        self.protocol = {
            "model": self.name,
            "weights": compute_digest(compute_file_sha256(WEIGHTS_PATH)),
            "threshold": self.threshold,
        }

    def get_input_size(self, size: Size) -> Size:
        return INPUT_SIZE

    @cached_property
    def _categories(self) -> np.ndarray:
        return np.array(CATEGORIES)

    @cached_property
    def _network(self) -> SyntheticDetectorNetwork:
        network = SyntheticDetectorNetwork()
        network.load_state_dict(load_file(WEIGHTS_PATH))
        return network.eval().requires_grad_(False).to(self.device)

    def _preprocess_batches(self, frames: np.ndarray) -> Iterator[torch.Tensor]:
        resized = torch.from_numpy(np.stack([resize_image(frame, INPUT_SIZE) for frame in frames]))
        for batch in resized.split(self._settings.batch_size):
            yield batch.to(self.device).permute(0, 3, 1, 2) / 255

    def _detect_batch(self, pixels: torch.Tensor, query: str) -> list[dict[str, torch.Tensor]]:
        """Detect road users. Non-maximum suppression ignores the category, so that each object is detected once."""
        logits, all_boxes = self._network(pixels)
        results = []
        for scores, labels, boxes in zip(*logits.sigmoid().max(dim=2), all_boxes.clamp(0, 1), strict=True):
            indices = nms(boxes, scores, _MAX_OVERLAP)
            indices = indices[scores[indices] >= self.threshold]
            results.append({"boxes": boxes[indices], "scores": scores[indices], "labels": labels[indices]})
        return results

    def _list_road_users(self, detections: Arrays) -> list[Detections]:
        """Return each frame's detections without merging, since this detector's two-wheeler boxes include the rider."""
        frames = zip(*split_by_frame(detections, "boxes", "scores", "labels"), strict=True)
        return [Detections(boxes, scores, self._categories[labels]) for boxes, scores, labels in frames]
