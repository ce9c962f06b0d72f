"""SAM 2: segmenting an object from a point or a box, and tracking it through a sequence of images."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torchvision.transforms import v2

from vidsyn_eval.models.checkpoints import find_checkpoint
from vidsyn_eval.models.inference import enable_inference_mode, require_finite
from vidsyn_eval.models.model_loading import load_pretrained, resolve_device, translate_load_errors

INPUT_SIDE_PX = 448
"""SAM 2 was trained at 1024, but a crop around one object needs less. At 448 its attention windows need no padding."""
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_POINT_LABELS, _BOX_LABELS = [1], [2, 3]
_OBJECT_ID = 0


class Segmentation(NamedTuple):
    """An object's `mask`, bool (height, width), and SAM 2's estimate of its IoU with the true mask."""

    mask: np.ndarray
    predicted_iou: float


class Sam2Tracker:
    """Tracks one object at a time with the SAM 2 video checkpoint `name`, a Hugging Face id or a directory.

    Images are uint8 RGB (height, width, 3) of any size, and coordinates are fractions of their width and height.
    """

    def __init__(self, name: str, device: str = "auto") -> None:
        self.name, self.device = name, resolve_device(device)
        with translate_load_errors(name, "--tracker"):
            location = find_checkpoint(name).location
            config = transformers.AutoConfig.from_pretrained(location, trust_remote_code=False)
            if not isinstance(config, transformers.Sam2VideoConfig):
                raise ValueError(f"its model type is {config.model_type}, expected sam2_video.")
            _limit_input_side(config, INPUT_SIDE_PX)
            self._model = load_pretrained(transformers.Sam2VideoModel, location, config=config).to(self.device)
        self._session: Any = None
        self._step_index = 0

    def segment_point(self, image: np.ndarray, point: np.ndarray) -> list[Segmentation]:
        """Return the three nested objects that `point` (x, y) may denote. This ends the current track."""
        with self._record_decoder_outputs() as outputs:
            self._prompt_model(image, point, _POINT_LABELS)
        mask_logits, predicted_ious = (tensor[0, 0] for tensor in outputs[-1][:2])
        return [
            Segmentation(_resize_mask(logits, image), float(predicted_iou))
            for logits, predicted_iou in zip(mask_logits, predicted_ious, strict=True)
        ]

    def start_track(self, image: np.ndarray, box: np.ndarray) -> Segmentation:
        """Segment the object in `box` (x0, y0, x1, y1), and make it the one that `predict_next` tracks."""
        with self._record_decoder_outputs() as outputs:
            mask_logits = self._prompt_model(image, box, _BOX_LABELS)
        return Segmentation(_resize_mask(mask_logits, image), float(outputs[-1][1].max()))

    def predict_next(self, image: np.ndarray) -> Segmentation:
        """Segment the tracked object in `image`. The mask is empty if the model does not find it.

        The model discards this image unless `accept_prediction` is called before the next prediction.
        """
        with self._record_decoder_outputs() as outputs:
            mask_logits = self._run_model(image, self._step_index + 1)
        return Segmentation(_resize_mask(mask_logits, image), float(outputs[-1][1].max()))

    def accept_prediction(self) -> None:
        """Add the last prediction to the model's memory, and free the entry that the model no longer attends to."""
        self._step_index += 1
        config = self._model.config
        expired_index = self._step_index - max(config.num_maskmem, config.max_object_pointers_in_encoder)
        self._session.output_dict_per_obj[0]["non_cond_frame_outputs"].pop(expired_index, None)
        self._session.frames_tracked_per_obj[0].pop(expired_index, None)

    def _prompt_model(self, image: np.ndarray, coordinates: np.ndarray, labels: list[int]) -> torch.Tensor:
        self._step_index = 0
        self._session = transformers.Sam2VideoInferenceSession(
            inference_device=self.device,
            inference_state_device=self.device,
            video_storage_device=self.device,
            dtype=torch.float32,
        )
        points = torch.tensor(coordinates * self._model.config.image_size, dtype=torch.float32).view(1, 1, -1, 2)
        prompt = {"point_coords": points, "point_labels": torch.tensor([[labels]], dtype=torch.int32)}
        self._session.add_point_inputs(self._session.obj_id_to_idx(_OBJECT_ID), 0, prompt)
        self._session.obj_with_new_inputs = [_OBJECT_ID]
        return self._run_model(image, 0)

    def _run_model(self, image: np.ndarray, step_index: int) -> torch.Tensor:
        side_px = self._model.config.image_size
        pixels = v2.functional.resize(torch.tensor(np.ascontiguousarray(image)).permute(2, 0, 1), [side_px, side_px])
        with enable_inference_mode(self.device):
            pixels = v2.functional.normalize(pixels.to(self.device) / 255, _MEAN, _STD)
            output = self._model(inference_session=self._session, frame_idx=step_index, frame=pixels)
        # The session keeps every image, and would reuse a rejected image's features for the next one at its index.
        self._session.processed_frames.clear()
        self._session.cache.clear_all()
        return require_finite(output.pred_masks[0, 0], self.name)

    @contextmanager
    def _record_decoder_outputs(self) -> Iterator[list[tuple[torch.Tensor, ...]]]:
        """Yield a list that collects the mask decoder's outputs, which include all masks and their predicted IoUs."""
        outputs: list[tuple[torch.Tensor, ...]] = []
        with self._model.mask_decoder.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)):
            yield outputs


def _limit_input_side(config: Any, side_px: int) -> None:
    """Reduce the input and feature map sizes in `config` for images of `side_px`. No weight depends on them."""
    side_px = min(side_px, config.image_size)
    config.image_size = config.prompt_encoder_config.image_size = side_px
    config.vision_config.backbone_config.image_size = [side_px, side_px]
    config.vision_config.backbone_feature_sizes = [[side_px // stride] * 2 for stride in (4, 8, 16)]
    config.memory_attention_rope_feat_sizes = [side_px // 16] * 2


def _resize_mask(mask_logits: torch.Tensor, image: np.ndarray) -> np.ndarray:
    return (v2.functional.resize(mask_logits[None], list(image.shape[:2]))[0] > 0).cpu().numpy()
