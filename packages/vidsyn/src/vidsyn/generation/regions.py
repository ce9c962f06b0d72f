"""The region that a local edit may change, as bool (frames, height, width), and compositing the result into it."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.ndimage import gaussian_filter, maximum_filter1d

from drivegaze.formats.boxes import BOX_FORMAT_HINT, is_valid_box, rasterize_boxes
from drivegaze.utils.errors import InputError
from drivegaze.video import Size
from vidsyn import entity_boxes
from vidsyn.generation.crops import Crop, find_bounding_crop
from vidsyn.settings import SamplingSettings

Shape = tuple[int, int, int]
_DIFFEDIT_SIGMA = 0.03
"""The standard deviation of the blur of a DiffEdit map, as a fraction of each side."""
_LOCATION_MAP_SIZE = (96, 168)
"""The resolution at which maps are converted to boxes."""
_EDGE_TOLERANCE, _MAX_REPEATED_FRAMES = 0.03, 2
_AREA_EXPONENT, _DOWNWARD_EXTENSION = 0.35, 0.12
"""Parameters of `locate_tokens`, which were tuned on the validation clips of the grounding experiment."""


class RegionBuilder(NamedTuple):
    """Builds the region of one edit.

    For a mask-conditioned model, every input that locates the entity yields a rectangle per frame, stabilized over
    time and large enough for `new_category`. Other models use the outline of the map or the boxes themselves.
    """

    shape: Shape
    settings: SamplingSettings
    is_mask_conditioned: bool = False
    old_category: str | None = None
    new_category: str | None = None

    def fit_track(self, track: np.ndarray) -> np.ndarray:
        """Return the stabilized boxes around a `track` (frames, 4) of the old entity, which may span several windows.

        Frames that are at least one window away from every box of `track` are NaN.
        """
        size, has_box = self.shape[1:], ~np.isnan(track[:, 0])
        if not has_box.any():
            return track
        track = entity_boxes.enlarge_for_category(
            entity_boxes.fill_gaps(track), self.old_category, self.new_category, size
        )
        track = entity_boxes.pad_boxes(entity_boxes.stabilize_track(track), self.settings.region_margin, size)
        return np.where(maximum_filter1d(has_box, 2 * self.shape[0] - 1)[:, None], track, np.nan)

    def fit_frame_boxes(self, frame_boxes: list[list[list[float]]]) -> np.ndarray:
        """Like `fit_track`, for any number of the entity's boxes in each frame."""
        _check_coverage(track := entity_boxes.merge_boxes(frame_boxes))
        return self.fit_track(track)

    def build_from_track(self, track: np.ndarray) -> np.ndarray:
        """Build the rectangles of `fit_track`, for any model."""
        return entity_boxes.rasterize_track(self.fit_track(track), self.shape[1:])

    def build_from_frame_boxes(self, frame_boxes: list[list[list[float]]]) -> np.ndarray:
        """Build the region from any number of the entity's boxes in each frame."""
        if self.is_mask_conditioned:
            return entity_boxes.rasterize_track(self.fit_frame_boxes(frame_boxes), self.shape[1:])
        return rasterize_boxes(frame_boxes, self.shape[1:])

    def build_from_box(self, box: ArrayLike) -> np.ndarray:
        """One box (4,) is the region itself. Boxes (frames, 4) follow the entity, with NaN where a frame has none."""
        boxes, frame_count = np.asarray(box, float), self.shape[0]
        if boxes.shape not in ((4,), (frame_count, 4)):
            raise InputError(f"box has the shape {boxes.shape}, but (4,) or ({frame_count}, 4) was expected.")
        rows = np.broadcast_to(boxes, (frame_count, 4))
        frame_boxes = [[] if np.isnan(row).all() else [row.tolist()] for row in rows]
        if invalid := [corners for in_frame in frame_boxes for corners in in_frame if not is_valid_box(corners)]:
            raise InputError(f"{invalid[0]} is not a box. Expected {BOX_FORMAT_HINT}.")
        return (
            rasterize_boxes(frame_boxes, self.shape[1:])
            if boxes.ndim == 1
            else self.build_from_frame_boxes(frame_boxes)
        )

    def build_from_mask(self, mask: ArrayLike) -> np.ndarray:
        """The region is where `mask` is positive. A mask of another size is stretched."""
        images = ((image > 0).astype(np.uint8) for image in _broadcast_frames("mask", mask, self.shape[0]))
        size_xy = self.shape[:0:-1]
        return np.stack([cv2.resize(image, size_xy, interpolation=cv2.INTER_NEAREST_EXACT) > 0 for image in images])

    def build_from_gaze(self, gaze: ArrayLike) -> np.ndarray:
        """Build the region around each `gaze` map's peak. A frame without gaze uses the nearest nonzero map."""
        maps = _broadcast_frames("gaze", gaze, self.shape[0]).astype(np.float32)
        peaks = maps.max(axis=(1, 2))
        if not len(nonzero_indices := np.flatnonzero(peaks > 0)):
            raise InputError("no frame of its window has gaze")
        nearest = nonzero_indices[np.abs(nonzero_indices - np.arange(len(maps))[:, None]).argmin(axis=1)]
        maps, margin = maps[nearest] / peaks[nearest, None, None], self.settings.region_gaze_margin
        if self.is_mask_conditioned:
            track = _locate_entity(maps, self.settings.region_threshold)
            margin = max(0, margin - self.settings.region_margin)
            return self.build_from_track(entity_boxes.pad_boxes(track, margin, self.shape[1:]))
        return self._dilate_maps(maps, margin)

    def build_from_diffedit_map(self, differences: np.ndarray) -> np.ndarray:
        """Build the region from `differences` (latent frames, h, w), blurred and normalized to median 0 and peak 1."""
        sigmas = (1, *(_DIFFEDIT_SIGMA * side for side in differences.shape[1:]))
        blurred = gaussian_filter(differences, sigmas, mode="nearest")
        blurred -= np.median(blurred, axis=(1, 2), keepdims=True)
        # A distant road user changes the prediction less, but a frame without one must stay empty.
        peaks = np.maximum(blurred.max(axis=(1, 2), keepdims=True), max(blurred.max() / 2, 1e-20))
        maps = (blurred / peaks)[_get_latent_indices(self.shape[0], len(blurred))]
        if self.is_mask_conditioned:
            return self.build_from_track(_locate_entity(maps.clip(min=0), self.settings.region_threshold))
        return self._dilate_maps(maps, self.settings.region_margin)

    def build_from_tokens(self, is_selected: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Build the region from CTS's selection and logits, each (latent frames, rows, columns)."""
        if self.is_mask_conditioned:
            return self.build_from_track(
                locate_tokens(scores, self.shape[0], self.settings.region_token_threshold, self.old_category)
            )
        cells = is_selected[_get_latent_indices(self.shape[0], len(scores))].astype(np.float32)
        return self._dilate_maps(cells, self.settings.region_margin)

    def _dilate_maps(self, maps: np.ndarray, margin: float) -> np.ndarray:
        """Threshold `maps` and add a margin: they mark only part of a road user, and the new one may be larger."""
        size = self.shape[1:]
        cores = (cv2.resize(image, size[::-1]) >= self.settings.region_threshold for image in maps)
        return np.stack([_compute_distances(~core) <= margin * min(size) for core in cores])


def locate_tokens(scores: np.ndarray, frame_count: int, threshold: float, category: str | None) -> np.ndarray:
    """Return the entity's track (frames, 4) from CTS's logits (latent frames, rows, columns).

    A box bounds the area around the best token in which the probability reaches `threshold` times that token's.
    CTS learns from gaze, which concentrates on the upper middle of a road user. So the threshold is lower for a
    `category` that is larger than a pedestrian, and the box is extended downwards.
    """
    logits = np.stack([cv2.resize(frame, _LOCATION_MAP_SIZE[::-1]) for frame in scores.astype(np.float32)])
    maps = np.exp(logits - logits.max(axis=(1, 2), keepdims=True))
    threshold **= entity_boxes.get_relative_area(category) ** _AREA_EXPONENT
    track = entity_boxes.locate_peaks(maps[_get_latent_indices(frame_count, len(maps))], threshold)
    track[:, 3] = np.minimum(track[:, 3] + _DOWNWARD_EXTENSION * (track[:, 3] - track[:, 1]), 1)
    return track


def downsample_region(region: np.ndarray, latent_shape: Shape) -> np.ndarray:
    """Return bool (latent frames, h, w) of the latents that overlap `region`."""
    latent_mask = np.zeros(latent_shape, bool)
    for image, index in zip(region, _get_latent_indices(len(region), latent_shape[0]), strict=True):
        is_shrinking = image.shape[0] >= latent_shape[1] and image.shape[1] >= latent_shape[2]
        interpolation = cv2.INTER_AREA if is_shrinking else cv2.INTER_LINEAR
        latent_mask[index] |= cv2.resize(image.astype(np.float32), latent_shape[:0:-1], interpolation=interpolation) > 0
    return latent_mask


def feather_mask(region: np.ndarray, fraction: float) -> np.ndarray:
    """Return uint8 opacity: 0 outside `region`, rising to 255 within `fraction` of the shorter side inside it."""
    width_px = max(1.0, fraction * min(region.shape[1:]))
    opacity = np.zeros(region.shape, np.uint8)
    for image, output in zip(region, opacity, strict=True):
        top, left, height, width = find_bounding_crop(image)
        # The border of one pixel contains the nearest pixels outside the region.
        area = np.s_[max(top - 1, 0) : top + height + 1, max(left - 1, 0) : left + width + 1]
        output[area] = np.ceil(255 * np.minimum(_compute_distances(image[area]) / width_px, 1))
    return opacity


def composite_frames(source: np.ndarray, generated: np.ndarray, opacity: np.ndarray, crop: Crop | None) -> np.ndarray:
    """Blend `generated`, which shows `crop` or the whole frame, over `source`. Pixels of opacity 0 are untouched."""
    result, crop = source.copy(), crop or Crop(0, 0, *source.shape[1:3])
    for frame, image, weights in zip(result, generated, opacity, strict=True):
        if (area := find_bounding_crop(weights)).height:
            alpha, output = area.extract_image(weights).astype(np.float32) / 255, area.extract_image(frame)
            output[:] = cv2.blendLinear(crop.restore_area(image, area), output, alpha, 1 - alpha)
    return result


def _check_coverage(track: np.ndarray) -> None:
    """Reject a `track` with missing first or last frames, unless the entity enters or exits at the frame's edge."""
    indices = np.flatnonzero(~np.isnan(track[:, 0]))
    for index, missing_count in (
        ((indices[0], indices[0]), (indices[-1], len(track) - 1 - indices[-1])) if len(indices) else ()
    ):
        is_at_edge = min(*track[index, :2], *(1 - track[index, 2:])) < _EDGE_TOLERANCE
        if missing_count > _MAX_REPEATED_FRAMES and not is_at_edge:
            raise InputError(
                f"the boxes cover only frames {indices[0]} to {indices[-1]} of the window's {len(track)}. Track the "
                "entire window, which spans more source frames if the source is faster than the model."
            )


def _locate_entity(maps: np.ndarray, threshold: float) -> np.ndarray:
    size: Size = _LOCATION_MAP_SIZE
    resized = np.stack([cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA) for image in maps])
    return entity_boxes.locate_peaks(resized, threshold)


def _broadcast_frames(name: str, images: ArrayLike, frame_count: int) -> np.ndarray:
    array = np.asarray(images)
    if array.ndim not in (2, 3) or not array.size or array.shape[:-2] not in ((), (1,), (frame_count,)):
        raise InputError(
            f"{name} has the shape {array.shape}, but (height, width) or ({frame_count}, height, width) was expected."
        )
    return np.broadcast_to(array, (frame_count, *array.shape[-2:]))


def _get_latent_indices(frame_count: int, latent_frame_count: int) -> np.ndarray:
    """Return each frame's latent frame. A causal VAE's first latent frame holds one frame, and the others several."""
    return -(-np.arange(frame_count) * (latent_frame_count - 1) // (frame_count - 1))


def _compute_distances(mask: np.ndarray) -> np.ndarray:
    """Return each pixel's distance to the nearest False pixel. The edge of the frame does not count as one."""
    return cv2.distanceTransform(mask.astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)
