"""The MIT/Tübingen saliency metrics of one frame, with the same results as pysaliency.

They are the Kullback-Leibler divergence (KLD), Pearson's correlation coefficient (CC), similarity (SIM), normalized
scanpath saliency (NSS), AUC-Judd, shuffled AUC (sAUC) and information gain (IG). For speed, the prediction's mean,
standard deviation and ranks are computed once, and all other sums cover only the few pixels with gaze.
"""

from functools import cached_property, lru_cache

import cv2
import numpy as np
from numpy.typing import ArrayLike

from drivegaze.gaze.map_arrays import as_array, as_map, is_finite
from drivegaze.gaze.maps import disable_blas_threading
from drivegaze.utils.errors import InputError
from drivegaze.video import Size
from vidsyn_eval.metrics.interpolation import resize_bilinear
from vidsyn_eval.metrics.threshold_counts import ThresholdCounter

METRICS = ("kld", "cc", "sim", "nss", "auc_judd", "sauc", "ig")
CAUSAL_HIT = "causal_hit"
"""The metric that scores a map against the causal object's boxes, whereas `METRICS` score it against gaze."""
METRIC_LABELS = dict(
    zip((*METRICS, CAUSAL_HIT), ("KLD", "CC", "SIM", "NSS", "AUC-Judd", "sAUC", "IG", "Causal hit (%)"), strict=True)
)
_PEAK_TOLERANCE = 1e-14
"""The relative rounding error of interpolation, within which pixels of a float64 map tie for the maximum."""
EPSILON = 2.2204e-16
JITTER_SIGMA, JITTER_SEED = 1e-7, 42


class FrameGaze:
    """The ground truth of one frame: a sparse gaze density, and `fixations` as flat pixel indices with duplicates."""

    def __init__(self, image: np.ndarray, fixations: np.ndarray) -> None:
        self.fixations = fixations
        mean, std = _compute_moments(image)
        self.is_constant = std == 0  # such a map carries no information, and its correlation is undefined
        self.pixel_indices = np.flatnonzero(image != 0)
        total = np.float64(mean * image.size or 1)
        self.density, self.std = image.take(self.pixel_indices) / total, std / total


class PredictedMap:
    """A predicted map of finite values, with the statistics that the metrics have in common.

    `negatives` are the flat pixel indices of other clips' fixations. `presort` speeds up a map that is scored often.
    """

    def __init__(
        self, image: np.ndarray, negatives: np.ndarray | None = None, jitter: bool = False, presort: bool = False
    ) -> None:
        self.image, self._negatives, self._jitter, self._presort = image, negatives, jitter, presort
        self.min_value = float(image.min())
        self.mean, self.std = _compute_moments(image)

    def compute_density(self, pixel_indices: np.ndarray) -> np.ndarray:
        """Return the normalized map at `pixel_indices`. A negative minimum is subtracted, and a zero map is uniform."""
        offset = min(self.min_value, 0)
        if self.mean == offset:
            return np.full(len(pixel_indices), 1 / self.image.size)
        values = self.image.take(pixel_indices).astype(np.float64, copy=False)
        values -= offset
        values /= (self.mean - offset) * self.image.size
        return values

    def compute_metrics(self, gaze: FrameGaze, baseline: PredictedMap | None = None) -> dict[str, float]:
        """Return the metrics that are defined for `gaze`, the negatives and `baseline`."""
        metrics = {} if gaze.is_constant else self._compute_density_metrics(gaze)
        if len(gaze.fixations):
            fixated = self.image.take(gaze.fixations)
            metrics["nss"] = (fixated.mean(dtype=np.float64) - self.mean) / self.std if self.std else 0.0
            if len(np.unique(gaze.fixations)) < self.image.size:
                metrics["auc_judd"] = self._compute_auc_judd(gaze.fixations)
            if len(negatives := self._sorted_negative_values):
                below_counts, at_most_counts = (negatives.searchsorted(fixated, side) for side in ("left", "right"))
                metrics["sauc"] = (below_counts + at_most_counts).mean() / (2 * len(negatives))
            if baseline is not None:
                metrics["ig"] = self._compute_log_likelihood(gaze) - baseline._compute_log_likelihood(gaze)
        return {name: float(value) for name, value in metrics.items()}

    def compute_peak_percentage(self, region: np.ndarray) -> float:
        """Return the percentage of the map's maximal pixels that lie in the bool mask `region`.

        This is the expected hit rate if ties are broken at random, so a constant map scores the region's relative area.
        """
        return 100 * float(region.take(self._peak_indices).mean())

    @cached_property
    def _peak_indices(self) -> np.ndarray:
        threshold = self.image.max()
        if self.image.dtype == np.float64:
            threshold -= _PEAK_TOLERANCE * abs(threshold)
        return np.flatnonzero(self.image >= threshold)

    def _compute_density_metrics(self, gaze: FrameGaze) -> dict[str, float]:
        p, q, pixel_count = self.compute_density(gaze.pixel_indices), gaze.density, self.image.size
        # Both densities have the mean 1 / pixel_count, so their covariance needs only the pixels with gaze.
        covariance = (p @ q - 1 / pixel_count) / pixel_count
        density_std = self.std / ((self.mean - min(self.min_value, 0)) * pixel_count) if self.std else np.inf
        similarity = np.minimum(p, q).sum()
        p += EPSILON
        np.divide(q, p, out=p)
        p += EPSILON
        return {"kld": q @ np.log(p, out=p), "cc": covariance / (density_std * gaze.std), "sim": similarity}

    def _compute_log_likelihood(self, gaze: FrameGaze) -> float:
        """Return the mean over fixations, in bits. A density of 0 counts as `EPSILON`; pysaliency would return -inf."""
        density = self.compute_density(gaze.fixations)
        return float(np.log2(np.where(density > 0, density, EPSILON)).mean())

    @cached_property
    def _sorted_negative_values(self) -> np.ndarray:
        if self._negatives is None:
            return np.empty(0)
        return np.sort(self.image.take(self._negatives), kind="stable" if self.image.itemsize == 1 else None)

    @cached_property
    def _counter(self) -> ThresholdCounter:
        image = self.image + _generate_jitter(*self.image.shape) if self._jitter else self.image
        return ThresholdCounter(image, self._presort)

    def _compute_auc_judd(self, fixations: np.ndarray) -> float:
        """Return the ROC area of `fixations` against unfixated pixels, with a threshold at each fixated value."""
        pixels = self._counter.image.ravel()
        thresholds, hit_counts = np.unique(pixels[fixations], return_counts=True)
        fixated = np.sort(pixels[np.unique(fixations)])
        false_positives = self._counter.count_at_least(thresholds) - (len(fixated) - fixated.searchsorted(thresholds))
        false_positive_rate = np.concatenate([[0], false_positives[::-1] / (pixels.size - len(fixated)), [1]])
        hit_rate = np.concatenate([[0], hit_counts[::-1].cumsum() / len(fixations), [1]])
        return float(np.diff(false_positive_rate) @ (hit_rate[1:] + hit_rate[:-1]) / 2)


def _compute_moments(image: np.ndarray) -> tuple[float, float]:
    """Return the mean and the standard deviation, from float64 sums. BLAS is faster for float64, OpenCV otherwise."""
    if image.dtype == np.float64:
        mean = float(image.mean())
        std = max(float(np.vdot(image, image)) / image.size - mean**2, 0) ** 0.5
    else:
        mean, std = (moment.item() for moment in cv2.meanStdDev(image))
    if std < 1e-3 * abs(mean):  # catastrophic cancellation in the difference of squares
        min_value = float(image.min())
        shifted = image.astype(np.float64) - min_value
        return min_value + float(shifted.mean()), float(shifted.std())
    return mean, std


@lru_cache(maxsize=2)
def _generate_jitter(height: int, width: int) -> np.ndarray:
    """Return the noise that pysaliency adds to the first map that it scores."""
    return np.random.RandomState(JITTER_SEED).randn(height, width) * JITTER_SIGMA


def render_box_mask(boxes: np.ndarray, size: Size) -> np.ndarray:
    """Return a bool mask of `size` of the pixels whose centers lie in any of `boxes` (count, 4), given in fractions."""
    mask = np.zeros(size, bool)
    for left, top, right, bottom in np.ceil(boxes.clip(0, 1) * np.tile(size[::-1], 2) - 0.5).astype(int).tolist():
        mask[top:bottom, left:right] = True
    return mask


def saliency_metrics(
    prediction: ArrayLike,
    gaze: ArrayLike,
    fixations: ArrayLike | None = None,
    *,
    negatives: ArrayLike | None = None,
    baseline: ArrayLike | None = None,
    jitter: bool = False,
) -> dict[str, float]:
    """Compute the saliency metrics of one frame, at the size of the gaze map.

    Maps are arrays or tensors (height, width), with or without a channel axis of size 1.

    Args:
        prediction: The predicted map, of any size and scale.
        gaze: The nonnegative gaze map. A constant map yields no `kld`, `cc` or `sim`.
        fixations: A bool mask of the size of `gaze`, or (count, 2) coordinates (x, y) in its pixels. `nss`,
            `auc_judd`, `sauc` and `ig` require it.
        negatives: The fixations of other clips, in the same format. `sauc` requires it.
        baseline: The map, of any size, against which information gain is measured. `ig` requires it.
        jitter: Whether `auc_judd` breaks ties by adding pysaliency's Gaussian noise. The default is False.

    Returns:
        The value of each metric that the arguments allow. `ig` is in bits per fixation.
    """
    gaze_map = _as_finite_map(gaze, "gaze")
    if gaze_map.min() < 0:
        raise InputError(f"`gaze` must be nonnegative, with 0 for no gaze, got a minimum of {gaze_map.min():g}.")
    size = gaze_map.shape[0], gaze_map.shape[1]
    with disable_blas_threading():
        prior = None if baseline is None else PredictedMap(resize_bilinear(_as_finite_map(baseline, "baseline"), size))
        image = resize_bilinear(_as_finite_map(prediction, "prediction"), size)
        model = PredictedMap(image, _as_pixel_indices(negatives, size, "negatives"), jitter)
        return model.compute_metrics(FrameGaze(gaze_map, _as_pixel_indices(fixations, size, "fixations")), prior)


def _as_finite_map(values: ArrayLike, name: str) -> np.ndarray:
    if not is_finite(image := as_map(values, f"`{name}`")):
        raise InputError(f"`{name}` must be finite, but contains NaN or infinity.")
    return image


def _as_pixel_indices(fixations: ArrayLike | None, size: Size, name: str) -> np.ndarray:
    array = as_array([] if fixations is None else fixations)
    if array.dtype == bool and array.shape in (size, (1, *size)):
        return np.flatnonzero(array)
    if not array.size:
        return np.empty(0, np.intp)
    if array.dtype.kind in "bUS" or array.shape[1:] != (2,):
        raise InputError(
            f"`{name}` must be a bool mask of shape {size} or rows of (x, y), got {array.dtype} of shape {array.shape}."
        )
    x, y = array.T
    if len(outside := array[~((x >= 0) & (y >= 0) & (x < size[1]) & (y < size[0]))]):
        raise InputError(f"`{name}` must be inside {size[1]}x{size[0]} pixels, got (x, y) = {outside[0].tolist()}.")
    return y.astype(np.intp) * size[1] + x.astype(np.intp)
