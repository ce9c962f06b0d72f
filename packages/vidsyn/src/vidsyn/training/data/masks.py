"""The masks that a mask-conditioned backbone is trained on. True marks the pixels to generate."""

from typing import NamedTuple

import numpy as np

from vidsyn.entity_boxes import locate_peaks, merge_boxes, pad_boxes, rasterize_track, stabilize_track
from vidsyn.settings import Settings
from vidsyn.training.data.sampler import SampleSpec

_GAZE_MAP_SIZE = (64, 112)
_GAZE_MARGIN = 0.2
"""The padding of a gaze peak's box, as a fraction of the frame's shorter side. Gaze covers only part of an object."""
_WIDE_MARGIN_PROBABILITY = 0.5


class TrainingMask(NamedTuple):
    """The mask of one training sample."""

    mask: np.ndarray
    """bool (frames, height, width)"""
    reveals_entity: bool
    """Whether the mask leaks the causal entity's position to the denoiser."""


def sample_mask(spec: SampleSpec, settings: Settings) -> TrainingMask:
    """Sample the mask of one training sample from the sample's own seed.

    With the stage's `entity_mask_probability` it is a stabilized box around the causal entity. Otherwise it covers all
    frames, or, a third of the time, all but the first few.
    """
    rng, video = np.random.default_rng([spec.seed, 1]), settings.video
    probability = (settings.causal if spec.stage == 2 else settings.train).entity_mask_probability
    mask = np.ones((video.frames, *video.size), bool)
    if spec.is_unmasked:
        return TrainingMask(mask, False)
    if rng.random() < probability:
        track = stabilize_track(_find_entity_track(spec, settings, rng))
        return TrainingMask(rasterize_track(_add_random_margins(track, rng), video.size), True)
    if rng.random() < 1 / 3:
        mask[: rng.integers(1, video.frames // 2 + 1)] = False
    return TrainingMask(mask, False)


def _find_entity_track(spec: SampleSpec, settings: Settings, rng: np.random.Generator) -> np.ndarray:
    """Return the track from the clip's boxes, else from gaze, else a random box, which still trains inpainting."""
    window = spec.window
    if window.example.boxes is not None:
        track = merge_boxes(window.example.boxes.get_frame_boxes(window.example.clip.clip_id, window.frames))
        if not np.isnan(track).all():
            return track
    # In stage 2 `causal.gaze` determines which clip's gaze the sample uses.
    gaze_window = window if spec.question is None else spec.gaze
    if gaze_window and gaze_window.example.clip.has_gaze:
        maps = gaze_window.example.clip.maps(gaze_window.frames, _GAZE_MAP_SIZE)
        if maps.any():
            track = locate_peaks(maps, threshold=0.5)
            return pad_boxes(track, _GAZE_MARGIN, settings.video.size)
    center, half_size = rng.uniform(0.25, 0.75, 2), rng.uniform(0.05, 0.25, 2)
    return np.tile([*(center - half_size), *(center + half_size)], (len(window.frames), 1))


def _add_random_margins(track: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Enlarge `track`. An edit's region is often much larger than the new entity, so the margins must vary."""
    margins = 0.02 + 0.2 * np.tile(track[:, 2:] - track[:, :2], 2) * rng.random(4)
    if rng.random() < _WIDE_MARGIN_PROBABILITY:
        margins += rng.random(4) * [0.2, 0.25, 0.2, 0.1]
    return track + margins * [-1, -1, 1, 1]
