"""Video features from DINOv2's frame embeddings."""

from functools import cached_property

import numpy as np
import transformers

from vidsyn_eval.metrics.embeddings import compute_trajectory_features
from vidsyn_eval.models.checkpoints import find_checkpoint
from vidsyn_eval.models.inference import FrameEncoder
from vidsyn_eval.models.model_loading import load_pretrained, resolve_device, translate_load_errors
from vidsyn_eval.models.preprocessing import SquarePreprocessor
from vidsyn_eval.settings import Settings

DEFAULT_MODEL = "facebook/dinov2-small"
PREPROCESSOR = SquarePreprocessor(224, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


class DINOv2Encoder:
    """The video encoder of `--features dinov2`. Its weights are loaded on first use."""

    def __init__(self, settings: Settings) -> None:
        self._name, self._batch_size = settings.feature_weights or DEFAULT_MODEL, settings.batch_size
        self.device = resolve_device(settings.device)
        with translate_load_errors(self._name, "--feature-weights"):
            self._checkpoint = find_checkpoint(self._name)
        self.protocol = {
            "model": self._name,
            "weights": self._checkpoint.weights,
            "features": "class tokens of the frames: their mean, net change and path length",
            "resize": str(PREPROCESSOR),
        }

    @cached_property
    def _frame_encoder(self) -> FrameEncoder:
        with translate_load_errors(self._name, "--feature-weights"):
            network = load_pretrained(transformers.AutoModel, self._checkpoint.location).to(self.device)
            if not (model_type := network.config.model_type).startswith("dinov2"):
                raise ValueError(f"its model_type is {model_type}, expected dinov2.")
        return FrameEncoder(
            self._name, lambda pixels: network(pixels).pooler_output, PREPROCESSOR, self.device, self._batch_size
        )

    def __call__(self, videos: list[np.ndarray]) -> np.ndarray:
        """Return features (videos, 3 * hidden_size) of equally long uint8 (frames, height, width, 3) videos."""
        return np.stack([compute_trajectory_features(class_tokens) for class_tokens in self._frame_encoder(videos)])
