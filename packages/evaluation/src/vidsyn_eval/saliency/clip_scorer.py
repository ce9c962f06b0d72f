"""Scoring of the model, the center bias and the human ceiling against the same gaze, for the frames of one clip."""

import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache

import cv2
import numpy as np

from drivegaze.dataset.clip import Clip
from drivegaze.gaze.map_arrays import exponentiate_log_density, is_density, is_finite
from drivegaze.gaze.maps import disable_blas_threading
from drivegaze.utils.errors import InputError
from vidsyn_eval.metrics.interpolation import resize_bilinear
from vidsyn_eval.metrics.saliency import CAUSAL_HIT, METRIC_LABELS, FrameGaze, PredictedMap, render_box_mask
from vidsyn_eval.saliency.accumulator import SCORED_SUFFIXES, FrameSkipReason, ScoreAccumulator
from vidsyn_eval.saliency.baselines import SplitBaselines, compute_flat_indices, read_fixation_samples
from vidsyn_eval.saliency.causal_boxes import read_causal_boxes
from vidsyn_eval.settings import SaliencySettings

_BATCH_PIXELS = 32 * 1280 * 720
_EMPTY_MASK = np.empty(0, np.intp)


class SaliencyScorer:
    """Scores predicted maps against the gaze of `clip`."""

    def __init__(self, clip: Clip, baselines: SplitBaselines, settings: SaliencySettings) -> None:
        self._clip, self._settings = clip, settings
        height, width = settings.size or (clip.height, clip.width)
        self._size = height, width
        self._negatives = baselines.get_negatives(clip.clip_id, self._size) if clip.has_fixations else None
        self._center_bias = None
        if (density := baselines.get_center_bias(clip.clip_id)) is not None:
            image = _resize_center_bias(density.tobytes(), density.shape, self._size)
            self._center_bias = PredictedMap(image, self._negatives, settings.jitter, presort=True)
        if clip.has_points:
            self._fixation_frames, positions, self._fixation_subjects = read_fixation_samples(clip)
            self._fixations = compute_flat_indices(positions, self._size)
        self._box_frames, self._causal_boxes = read_causal_boxes(clip)
        # Gaze samples that are pooled over time can extend to frames that belong to another split.
        self._missing_frames = set(clip.record.stored_missing or ())
        self._has_human_ceiling = settings.held_out > 0 and self._center_bias is not None and clip.has_viewers

    def score_frames(self, frames: np.ndarray, images: Iterable[np.ndarray | None]) -> ScoreAccumulator:
        """Score the predicted `images` for the frame indices `frames`. None marks an unreadable prediction."""
        accumulator = ScoreAccumulator()
        with disable_blas_threading():
            for frame, image, gaze in zip(frames.tolist(), images, self._iter_gaze(frames), strict=True):
                if image is not None and self._settings.log_density:
                    image = exponentiate_log_density(image)
                if image is None:
                    accumulator.skipped_frames[FrameSkipReason.UNREADABLE_PREDICTION].append(frame)
                elif not is_finite(image):
                    accumulator.skipped_frames[FrameSkipReason.NOT_FINITE].append(frame)
                elif gaze is None or gaze.is_constant or frame in self._missing_frames:
                    reason = FrameSkipReason.UNREADABLE_GAZE if gaze is None else FrameSkipReason.NO_GAZE
                    accumulator.skipped_frames[reason].append(frame)
                else:
                    model = PredictedMap(resize_bilinear(image, self._size), self._negatives, self._settings.jitter)
                    self._score_frame(frame, model, gaze, accumulator)
        return accumulator

    def _score_frame(self, frame: int, model: PredictedMap, gaze: FrameGaze, accumulator: ScoreAccumulator) -> None:
        if model.min_value < 0 and self._settings.log_density is None:
            self._check_density(frame, model)
        boxes = self._causal_boxes[self._box_frames == frame]
        causal_mask = render_box_mask(boxes, self._size) if len(boxes) else None
        values = np.full((len(SCORED_SUFFIXES), len(METRIC_LABELS)), np.nan)
        values[:2] = self._compute_metrics([model, self._center_bias], gaze, causal_mask)
        if self._clip.has_fixations and not len(gaze.fixations):
            accumulator.skipped_frames[FrameSkipReason.NO_FIXATIONS].append(frame)
        elif self._has_human_ceiling:
            rows = [
                self._compute_metrics([model, self._center_bias, human], target, causal_mask)
                for target, human in self._iter_held_out_subjects(frame)
            ]
            if rows:
                values[2:] = np.mean(rows, axis=0)
            else:
                accumulator.skipped_frames[FrameSkipReason.SINGLE_SUBJECT].append(frame)
        accumulator.add_frame(frame, values)
        accumulator.negative_map_count += model.min_value < 0
        accumulator.zero_at_fixation_count += not model.compute_density(gaze.fixations).all()

    def _check_density(self, frame: int, model: PredictedMap) -> None:
        if not is_density(model.min_value, max_value := model.image.max()):
            raise InputError(
                f"The map for frame {frame} of clip '{self._clip.clip_id}' has values from {model.min_value:.3g} to "
                f"{max_value:.3g}, so it is not a density. Specify --log-density for logits or log densities, or "
                "--no-log-density (log_density=False) to subtract each map's minimum."
            )

    def _compute_metrics(
        self, predictions: list[PredictedMap | None], gaze: FrameGaze, causal_mask: np.ndarray | None
    ) -> np.ndarray:
        """Return (predictions, metrics), with NaN for an undefined metric or a prediction of None."""
        rows = []
        for prediction in predictions:
            result = prediction.compute_metrics(gaze, self._center_bias) if prediction else {}
            if prediction and causal_mask is not None:
                result[CAUSAL_HIT] = prediction.compute_peak_percentage(causal_mask)
            rows.append([result.get(metric, np.nan) for metric in METRIC_LABELS])
        return np.array(rows)

    def _iter_gaze(self, frames: np.ndarray) -> Iterator[FrameGaze | None]:
        """Yield the gaze of each of `frames`, or None if its precomputed map is unreadable."""
        batch_size = max(1, _BATCH_PIXELS // (self._size[0] * self._size[1]))
        for start in range(0, len(frames), batch_size):
            yield from self._read_gaze_batch(frames[start : start + batch_size])

    def _read_gaze_batch(self, frames: np.ndarray) -> Iterator[FrameGaze | None]:
        clip = self._clip
        if clip.has_points:
            fixations = [self._fixations[rows] for rows in _find_frame_slices(self._fixation_frames, frames)]
            return map(FrameGaze, clip.maps(frames, self._size), fixations, strict=True)
        try:
            masks = clip.fixations(frames, self._size) if clip.has_fixations else [_EMPTY_MASK] * len(frames)
            return map(FrameGaze, clip.maps(frames, self._size), map(np.flatnonzero, masks), strict=True)
        except InputError:
            if len(frames) == 1:
                return iter([None])
            return (gaze for single_frame in frames[:, None] for gaze in self._read_gaze_batch(single_frame))

    def _iter_held_out_subjects(self, frame: int) -> Iterator[tuple[FrameGaze, PredictedMap]]:
        """Sample subjects with fixations on `frame`, and yield each one's gaze and the other subjects' prediction."""
        clip, (rows,) = self._clip, _find_frame_slices(self._fixation_frames, np.array([frame]))
        fixations, fixation_subjects = self._fixations[rows], self._fixation_subjects[rows]
        subjects = sorted(set(fixation_subjects))
        if len(subjects) < 2 or self._center_bias is None:
            return
        # If each subject's gaze has the standard deviation sigma, the offset between two subjects has sqrt(2) sigma.
        sigma_px = 2**0.5 * clip.dataset.metadata.parameters.kernel.resolve_for_width(clip.width)[0]
        # The seed depends only on the clip and the frame, so all models are scored against the same subjects.
        order = np.random.default_rng([zlib.crc32(clip.clip_id.encode()), frame]).permutation(len(subjects))
        for subject in (subjects[index] for index in order[: self._settings.held_out]):
            held_out = {clip.dataset.subjects[subject]}
            (subject_map,) = clip.maps([frame], self._size, subjects=held_out)
            (peer_map,) = clip.maps(
                [frame], self._size, subjects={*clip.dataset.subjects} - held_out, sigma_px=sigma_px
            )
            # The map of a few subjects is mostly zero, where the penalty of KLD and IG is unbounded. The center bias is
            # therefore added with the weight of one subject.
            weight = (len(subjects) - 1) * self._center_bias.mean / cv2.mean(peer_map)[0]
            mixture = cv2.scaleAdd(peer_map.astype(np.float32), weight, self._center_bias.image)
            prediction = PredictedMap(mixture, self._negatives, self._settings.jitter)
            yield FrameGaze(subject_map, fixations[fixation_subjects == subject]), prediction


@lru_cache(maxsize=4)
def _resize_center_bias(density_bytes: bytes, shape: tuple[int, int], size: tuple[int, int]) -> np.ndarray:
    """Resize a float64 density of `shape` to `size`, scaled to a mean of about 1 so that jitter is negligible."""
    density = np.frombuffer(density_bytes).reshape(shape)
    return cv2.resize(density * density.size, size[::-1], interpolation=cv2.INTER_LINEAR).astype(np.float32)


def _find_frame_slices(sample_frames: np.ndarray, frames: np.ndarray) -> list[slice]:
    """Return, for each of `frames`, the slice of the sorted `sample_frames` that equals it."""
    starts, stops = (sample_frames.searchsorted(frames, side).tolist() for side in ("left", "right"))
    return list(map(slice, starts, stops, strict=True))
