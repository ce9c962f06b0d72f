"""Object detectors for affordance (Afd): GroundingDINO, which takes text, and fixed-class models such as DETR."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers

from drivegaze.formats.prompts import find_entities, get_entity_category
from drivegaze.utils.errors import InputError
from drivegaze.video import Size
from vidsyn_eval.cache import Arrays
from vidsyn_eval.metrics.afd import AfdRegions, select_detected_regions
from vidsyn_eval.models.checkpoints import Checkpoint, find_checkpoint
from vidsyn_eval.models.cpu_optimizations import fold_frozen_norms
from vidsyn_eval.models.detection_labels import Detections, find_noun_category, get_label_category, merge_riders
from vidsyn_eval.models.inference import clamp_batch_size, enable_inference_mode, require_finite
from vidsyn_eval.models.model_loading import load_pretrained, resolve_device, translate_load_errors
from vidsyn_eval.models.preprocessing import to_channels_first
from vidsyn_eval.settings import Settings

DETECTOR_ALIASES = {"grounding-dino": "IDEA-Research/grounding-dino-tiny", "detr": "facebook/detr-resnet-50"}
GROUNDING_TYPES = ("grounding-dino", "mm-grounding-dino")
MAX_UPSCALING = 4
BATCH_DIVISOR = 8
"""A detector's input is much larger than an encoder's, so its batch size is divided by this factor."""


def _translate_detector_errors(name: str) -> AbstractContextManager[None]:
    alternative = "grounding-dino" if name == DETECTOR_ALIASES["detr"] else "detr"
    return translate_load_errors(name, "--detector", f"--detector {alternative}")


class Detector(ABC):
    """An object detector whose weights are loaded by the first call of `detect`."""

    threshold: float
    _auto_class: str

    def __init__(self, name: str, checkpoint: Checkpoint, config: Any, settings: Settings) -> None:
        self.name, self._location, self._config, self._settings = name, checkpoint.location, config, settings
        self.device = resolve_device(settings.device)
        self.protocol = {"model": name, "weights": checkpoint.weights, "threshold": self.threshold}
        with _translate_detector_errors(name):
            self._image_processor = transformers.AutoImageProcessor.from_pretrained(
                self._location, trust_remote_code=False
            )

    @abstractmethod
    def check_phrases(self, clause: str, entity: str) -> None:
        """Raise an `InputError` for a collision `clause` or `entity` that is unsupported and would count as a miss."""

    @abstractmethod
    def build_query(self, phrase: str) -> str:
        """Return the text input that detects `phrase`. Phrases with the same query share one forward pass."""

    @abstractmethod
    def select_regions(
        self, clause: str, entity: str, clause_detections: Arrays, entity_detections: Arrays
    ) -> list[AfdRegions]:
        """Return each frame's Afd regions, from the results of `detect` for the queries of `clause` and `entity`."""

    @abstractmethod
    def select_boxes(self, entity: str, detections: Arrays) -> np.ndarray:
        """Return the boxes (count, 4) of `entity` in all frames of `detections`."""

    @abstractmethod
    def _detect_batch(self, pixels: torch.Tensor, query: str) -> list[dict[str, torch.Tensor]]:
        """Return each frame's `boxes` and `scores`, and its `labels` if the model has fixed classes."""

    def detect(self, frames: np.ndarray, query: str) -> Arrays:
        """Detect one `query` in `frames`, and return the result in the format of `detect_queries`."""
        return self.detect_queries(frames, [query])[0]

    def detect_queries(self, frames: np.ndarray, queries: Sequence[str]) -> list[Arrays]:
        """Detect each of `queries` in uint8 `frames` (frames, height, width, 3), which are preprocessed only once.

        Each result concatenates the frames' `boxes` and `scores`, and has the `counts` of boxes per frame.
        """
        detections: list[list[dict[str, torch.Tensor]]] = [[] for _ in queries]
        with enable_inference_mode(self.device):
            for pixels in self._preprocess_batches(frames):
                with self._cache_image_features():
                    for frame_results, query in zip(detections, queries, strict=True):
                        frame_results += self._detect_batch(pixels, query)
            return [
                {key: torch.cat([result[key] for result in results]).cpu().numpy() for key in results[0]}
                | {"counts": np.array([len(result["boxes"]) for result in results])}
                for results in detections
            ]

    def _cache_image_features(self) -> AbstractContextManager[None]:
        """Return a context for running several queries on one batch."""
        return nullcontext()

    def get_protocol(self, sizes: Iterable[Size]) -> dict[str, Any]:
        """Return the detector's fields of a score's protocol, for videos of `sizes` (height, width)."""
        input_sizes = sorted(set(map(self.get_input_size, set(sizes))))
        return self.protocol | {"detector_input": ", ".join(f"{width}x{height}" for height, width in input_sizes)}

    def get_input_size(self, size: Size) -> Size:
        """Return the input size for frames of `size`: the model's default, with upscaling limited to save time."""
        default_size, requested_side = self._image_processor.size, self._settings.detector_size
        if not default_size.get("shortest_edge"):
            return (
                (requested_side, requested_side) if requested_side else (default_size["height"], default_size["width"])
            )
        scale = min(
            default_size["shortest_edge"] / min(size),
            (default_size.get("longest_edge") or np.inf) / max(size),
            MAX_UPSCALING,
        )
        scale = requested_side / min(size) if requested_side else scale
        return round(size[0] * scale), round(size[1] * scale)

    @cached_property
    def _network(self) -> Any:
        with _translate_detector_errors(self.name):
            network = load_pretrained(getattr(transformers, self._auto_class), self._location)
        fold_frozen_norms(network)
        return network.to(self.device, memory_format=torch.channels_last)

    def _preprocess_batches(self, frames: np.ndarray) -> Iterator[torch.Tensor]:
        height, width = self.get_input_size(frames.shape[1:3])
        batch_size = max(1, clamp_batch_size(self._settings.batch_size, self.device) // BATCH_DIVISOR)
        for batch in to_channels_first(frames, self.device).split(batch_size):
            inputs = self._image_processor(
                batch,
                size={"height": height, "width": width},
                input_data_format="channels_first",
                return_tensors="pt",
            )
            yield inputs["pixel_values"].to(self.device, memory_format=torch.channels_last)

    def _run_network(self, pixels: torch.Tensor, **text: torch.Tensor) -> Any:
        outputs = self._network(pixel_values=pixels, **text)
        require_finite(outputs.pred_boxes, self.name)
        require_finite(outputs.logits.amax(-1), self.name)
        return outputs


class GroundingDetector(Detector):
    """GroundingDINO, which detects any phrase."""

    threshold = 0.35
    _auto_class = "AutoModelForZeroShotObjectDetection"

    def __init__(self, name: str, checkpoint: Checkpoint, config: Any, settings: Settings) -> None:
        super().__init__(name, checkpoint, config, settings)
        with _translate_detector_errors(name):
            self._processor = transformers.AutoProcessor.from_pretrained(self._location, trust_remote_code=False)

    def check_phrases(self, clause: str, entity: str) -> None:
        tokenizer = self._processor.tokenizer
        if tokenizer.unk_token_id in self._tokenize_query(self.build_query(entity))["input_ids"]:
            raise InputError(f"{self.name} cannot read '{entity}'. Specify the entity in English with --prompts FILE.")

    def build_query(self, phrase: str) -> str:
        """Return a separate query for each phrase, because phrases in one query compete for the same boxes."""
        return phrase.lower().strip(" .") + "."

    def select_regions(
        self, clause: str, entity: str, clause_detections: Arrays, entity_detections: Arrays
    ) -> list[AfdRegions]:
        return list(
            map(
                select_detected_regions,
                *split_by_frame(clause_detections, "boxes"),
                *split_by_frame(entity_detections, "boxes", "scores"),
                strict=True,
            )
        )

    def select_boxes(self, entity: str, detections: Arrays) -> np.ndarray:
        return detections["boxes"]

    @contextmanager
    def _cache_image_features(self) -> Iterator[None]:
        """Run the image backbone for the first query only. Its features do not depend on the text."""
        encoder, outputs = self._network.model.backbone.conv_encoder, list[Any]()

        def encode_once(*args: Any, **kwargs: Any) -> Any:
            if not outputs:
                outputs.append(type(encoder).forward(encoder, *args, **kwargs))
            return outputs[0]

        encoder.forward = encode_once
        try:
            yield
        finally:
            del encoder.forward

    def _tokenize_query(self, query: str) -> Any:
        return self._processor.tokenizer(
            query, truncation=True, max_length=self._config.max_text_len, return_tensors="pt"
        )

    def _detect_batch(self, pixels: torch.Tensor, query: str) -> list[dict[str, torch.Tensor]]:
        text = {key: ids.to(self.device).repeat(len(pixels), 1) for key, ids in self._tokenize_query(query).items()}
        results = self._processor.post_process_grounded_object_detection(
            self._run_network(pixels, **text), text["input_ids"], threshold=self.threshold
        )
        return [{key: result[key] for key in ("boxes", "scores")} for result in results]


class ClassDetector(Detector):
    """A detector with a fixed set of classes, such as DETR."""

    threshold = 0.7
    _auto_class = "AutoModelForObjectDetection"

    @cached_property
    def _categories(self) -> np.ndarray:
        """The category of each class id."""
        return np.array(
            [get_label_category(self._config.id2label[class_id]) for class_id in range(self._config.num_labels)]
        )

    def check_phrases(self, clause: str, entity: str) -> None:
        self._resolve_categories(clause, entity)

    def build_query(self, phrase: str) -> str:
        return ""

    def select_regions(
        self, clause: str, entity: str, clause_detections: Arrays, entity_detections: Arrays
    ) -> list[AfdRegions]:
        clause_categories, category = self._resolve_categories(clause, entity)
        return [
            select_detected_regions(
                frame.select_categories(clause_categories).boxes, *frame.select_categories([category])[:2]
            )
            for frame in self._list_road_users(entity_detections)
        ]

    def select_boxes(self, entity: str, detections: Arrays) -> np.ndarray:
        _, category = self._resolve_categories(entity, entity)
        return np.concatenate(
            [frame.select_categories([category]).boxes for frame in self._list_road_users(detections)]
        )

    def _list_road_users(self, detections: Arrays) -> list[Detections]:
        frames = zip(*split_by_frame(detections, "boxes", "scores", "labels"), strict=True)
        return [merge_riders(Detections(boxes, scores, self._categories[labels])) for boxes, scores, labels in frames]

    def _detect_batch(self, pixels: torch.Tensor, query: str) -> list[dict[str, torch.Tensor]]:
        return list(self._image_processor.post_process_object_detection(self._run_network(pixels), self.threshold))

    def _resolve_categories(self, clause: str, entity: str) -> tuple[list[str], str]:
        """Return the categories in `clause`, and that of `entity`, which is the fallback for a clause without any."""
        category = find_noun_category(entity, set(self._categories))
        if category is None:
            raise InputError(
                f"{self.name} has no class for '{entity}'. "
                "Specify another entity with --prompts FILE, or use --detector grounding-dino."
            )
        road_users = find_entities(clause)
        is_other_object = not get_entity_category(entity) and re.search(
            rf"\b{re.escape(entity)}", clause, re.IGNORECASE
        )
        return [*road_users, category] if not road_users or is_other_object else road_users, category


def split_by_frame(detections: Arrays, *keys: str) -> list[list[np.ndarray]]:
    """Split the concatenated array of each of `keys` in `detections` into one array per frame."""
    return [np.split(detections[key], detections["counts"].cumsum()[:-1]) for key in keys]


def open_pretrained_detector(settings: Settings) -> Detector:
    """Return the detector that `settings.detector` names: a key of `DETECTOR_ALIASES`, a hub id or a directory."""
    name = DETECTOR_ALIASES.get(settings.detector, settings.detector)
    with _translate_detector_errors(name):
        checkpoint = find_checkpoint(name)
        config = transformers.AutoConfig.from_pretrained(checkpoint.location, trust_remote_code=False)
        is_grounding = config.model_type in GROUNDING_TYPES
        if not is_grounding and type(config) not in transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING:
            raise ValueError(f"it is a {config.model_type} model, not GroundingDINO or a detector with fixed classes.")
    return (GroundingDetector if is_grounding else ClassDetector)(name, checkpoint, config, settings)
