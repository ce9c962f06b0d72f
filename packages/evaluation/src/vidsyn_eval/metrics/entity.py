"""Zero-shot classification of an edited region: the frames and crops to judge, the classes, and the decision rule."""

from collections.abc import Mapping

import numpy as np

from drivegaze.formats.prompts import ENTITY_NOUNS
from vidsyn_eval.metrics.sampling import select_evenly_spaced

JUDGED_FRAME_COUNT = 3
MIN_REGION_SIDE_PX = 4
SMEAR, EMPTY_ROAD = "smear", "empty road"

_REJECT_DESCRIPTIONS = {SMEAR: "a blurry smear of colors.", EMPTY_ROAD: "an empty road."}


def get_class_descriptions(requested_category: str) -> dict[str, str]:
    """Return the text of each class: the road users of `ENTITY_NOUNS`, `requested_category`, and the reject classes.

    The texts omit words such as "photo", to suit both real and rendered scenes. See `experiments/entity_judge`.
    """
    nouns = (*ENTITY_NOUNS, requested_category)
    return {noun: f"{'an' if noun[0] in 'aeiou' else 'a'} {noun}." for noun in nouns} | _REJECT_DESCRIPTIONS


def select_judged_frames(boxes_px: np.ndarray) -> np.ndarray:
    """Return the indices of up to three evenly spaced frames among those that have a region.

    `boxes_px` is int (frames, 4): each frame's x0, y0, x1 and y1. A side below 4 px counts as no region.
    """
    indices = np.flatnonzero((boxes_px[:, 2:] - boxes_px[:, :2]).min(axis=1) >= MIN_REGION_SIDE_PX)
    return indices[select_evenly_spaced(len(indices), JUDGED_FRAME_COUNT)]


def crop_region(frame: np.ndarray, box_px: np.ndarray) -> np.ndarray:
    """Return the box (x0, y0, x1, y1) of a uint8 (height, width, 3) frame, padded to a square with mid gray.

    Padding keeps the aspect ratio without adding road users from outside the region.
    """
    x0, y0, x1, y1 = box_px
    side_px = max(x1 - x0, y1 - y0)
    padding = [(pad_px // 2, pad_px - pad_px // 2) for pad_px in (side_px - (y1 - y0), side_px - (x1 - x0))]
    return np.pad(frame[y0:y1, x0:x1], [*padding, (0, 0)], constant_values=128)


def classify_crops(crop_embeds: np.ndarray, text_embeds: Mapping[str, np.ndarray]) -> str:
    """Return the class with the highest mean cosine similarity to one clip's `crop_embeds` (crops, hidden_size).

    `text_embeds` maps each class to the embedding (hidden_size,) of its description.
    """
    mean_embed = (crop_embeds / np.linalg.norm(crop_embeds, axis=1, keepdims=True)).mean(axis=0)
    return max(text_embeds, key=lambda name: text_embeds[name] @ mean_embed / np.linalg.norm(text_embeds[name]))
