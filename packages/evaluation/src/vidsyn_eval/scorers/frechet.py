"""The Fréchet Video Distance (FVD) and the Kernel Video Distance (KVD), on I3D or DINOv2 features.

The floor of FVD is the distance between two sets of real windows that have no source clip in common.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from drivegaze.formats.manifest import GENERATED_VIDEO_CRF
from drivegaze.utils.files import compute_digest
from drivegaze.video import Size
from vidsyn_eval.errors import MetricUnavailableError
from vidsyn_eval.feature_extraction import FeatureExtractor, FeatureRequest, FeatureStore
from vidsyn_eval.inputs.rates import select_frames
from vidsyn_eval.inputs.reference_videos import find_real_windows, is_vidsyn_output
from vidsyn_eval.inputs.videos import Video, build_base_protocol, get_common_size, require_length
from vidsyn_eval.inputs.windows import VideoWindow, format_frame_size
from vidsyn_eval.metrics import intervals
from vidsyn_eval.metrics.fingerprints import compute_fingerprint
from vidsyn_eval.metrics.frechet import compute_frechet_distance, select_floor_samples
from vidsyn_eval.metrics.intervals import Score
from vidsyn_eval.metrics.kernel_distance import compute_kernel_distance
from vidsyn_eval.scorers.aggregation import MetricResult
from vidsyn_eval.scorers.pairing import assign_source_clips, get_sampling_keys
from vidsyn_eval.scorers.registry import VALUES, ModelRegistry
from vidsyn_eval.settings import DISTANCE_NAMES, Settings

logger = logging.getLogger(__name__)

MIN_FRAME_COUNTS = {"i3d": 9, "dinov2": 2}
SMALL_SAMPLE_SIZE = 256
"""With fewer videos than this on either side, or fewer than feature dimensions, the user is warned about the bias."""
NOT_COMPRESSED = "none added"
_FRECHET_INTERVAL = "95%, jackknife over source clips, of the distance's mean at this sample size"
_FRECHET_DEFINITIONS = {
    "": "the videos against the real windows",
    "_matched": "as many videos as the floor has a side, against its side that holds none of their clips",
    "_floor": "real windows against as many from other clips",
}
_KERNEL_DEFINITION = "unbiased squared MMD with the kernel (x.y / width + 1)^3, over pairs from different clips"
_FINGERPRINT_EXTRACTOR = FeatureExtractor(
    "fingerprint", lambda inputs: ({VALUES: compute_fingerprint(item.videos[0])} for item in inputs)
)


def should_compress_real(settings: Settings, videos: Sequence[Video], size: Size | None) -> bool:
    """Return whether to encode the real windows as `videos` were encoded.

    Compression alone changes a distance as much as reversing time does, so by default both sets are encoded equally.
    """
    if settings.compress_real is not None:
        return settings.compress_real
    # Local edits are written at a high quality.
    is_nearly_lossless = all(video.metadata.editor_mask for video in videos)
    return size is not None and all(video.metadata.made_by_vidsyn for video in videos) and not is_nearly_lossless


def _needs_reencoding(video: Video) -> bool:
    """Return whether `video` is vidsyn output with reduced encoding artifacts: a local edit or a resized video."""
    is_resized = video.size != (video.info.height, video.info.width)
    return video.metadata.made_by_vidsyn and (video.metadata.editor_mask is not None or is_resized)


def _resample_video(video: Video, frame_count: int, fps: float) -> Video:
    """Return `video` with `frame_count` of its scored frames, sampled at the real windows' rate `fps`."""
    indices = select_frames(frame_count, len(video.window.frames), video.scored_fps, fps) or []
    window = replace(video.window, frames=[video.window.frames[index] for index in indices])
    return video if fps == video.scored_fps else replace(video, window=window, scored_fps=fps)


def _request_fingerprint(window: VideoWindow) -> FeatureRequest:
    return FeatureRequest(_FINGERPRINT_EXTRACTOR, (window,))


class FrechetScorer:
    """Scores the distances between `videos` and the real clips in the dataset or directory `real_path`."""

    def __init__(self, videos: Sequence[Video], real_path: Path, settings: Settings, models: ModelRegistry) -> None:
        self._models, self._paired_count = models, 0
        self._frechet_name, self._kernel_name = DISTANCE_NAMES[settings.features]
        if len(videos) < 2:
            raise MetricUnavailableError(
                f"A Fréchet distance needs at least 2 videos, got only {videos[0].window.path}."
            )
        min_frame_count, option = MIN_FRAME_COUNTS[settings.features], f"--features {settings.features}"
        require_length(videos, min_frame_count, option)
        # Real frames are resized to the generated size, or the distance would measure the resolution.
        self._size = get_common_size(videos)
        self._compress = should_compress_real(settings, videos, self._size) and not is_vidsyn_output(real_path)
        frame_count, fps = len(videos[0].window.frames), videos[0].scored_fps
        self._real = find_real_windows(real_path, settings.real_split, frame_count, self._size, self._compress, fps)
        frame_count = len(next(iter(self._real.windows.values())).frames)
        self._videos = [_resample_video(video, frame_count, self._real.fps) for video in videos]
        require_length(self._videos, min_frame_count, f"At {self._real.fps:g} fps, {option}")
        self._windows = {video.name: video.window for video in self._videos}
        if self._real.is_compressed:
            for video in filter(_needs_reencoding, self._videos):
                self._windows[video.name] = replace(video.window, compress=True)

    def list_requests(self) -> list[FeatureRequest]:
        windows = [*self._windows.values(), *self._real.windows.values()]
        return [*map(self._models.request_video_features, windows), *map(_request_fingerprint, windows)]

    def compute_results(self, features: FeatureStore) -> dict[str, MetricResult]:
        # Sorting by content makes the seeded samples independent of the videos' file names.
        videos = sorted(self._videos, key=lambda video: (*video.identity[1:], video.window.key))
        sides = [self._windows[video.name] for video in videos], list(self._real.windows.values())

        def stack_sides(create_request: Callable[[VideoWindow], FeatureRequest]) -> list[np.ndarray]:
            return [np.stack([features[create_request(window)][VALUES] for window in side]) for side in sides]

        generated, real = stack_sides(self._models.request_video_features)
        clips = assign_source_clips(videos, self._real, *stack_sides(_request_fingerprint))
        name, real_clips = self._frechet_name, self._real.sources
        self._paired_count = sum(map(set(real_clips).__contains__, clips))
        if min(len(generated), len(real)) < max(SMALL_SAMPLE_SIZE, real.shape[1]):
            logger.warning(
                f"With {len(generated):,} generated and {len(real):,} real videos, {name} is biased upward. "
                f"Compare it only at equal sample sizes, or use {self._kernel_name}."
            )
        results = {name: self._compute_frechet("", (generated, real), (clips, real_clips))}
        sampling_keys = get_sampling_keys(videos, clips, self._real)
        video_indices, reference_indices, floor_indices = select_floor_samples(sampling_keys, real_clips)
        if len(video_indices) >= 2:
            reference, reference_clips = real[reference_indices], [real_clips[index] for index in reference_indices]
            samples = ("_matched", generated, clips, video_indices), ("_floor", real, real_clips, floor_indices)
            for suffix, embeds, labels, indices in samples:
                sample_clips = [labels[index] for index in indices], reference_clips
                results[name + suffix] = self._compute_frechet(suffix, (embeds[indices], reference), sample_clips)
        else:
            logger.warning(f"{name} has no floor, which requires two sets of 2 real windows that share no clip.")
        if min(len(set(clips)), len(set(real_clips))) >= 2:
            statistic = compute_kernel_distance((generated, real), (clips, real_clips))
            score = Score(
                *intervals.compute_t_interval(statistic), len(videos), self._get_protocol(_KERNEL_DEFINITION, len(real))
            )
            results[self._kernel_name] = MetricResult(score, statistic, {})
        else:
            logger.warning(f"{self._kernel_name} was not computed: it requires at least 2 source clips on each side.")
        return results

    def _compute_frechet(
        self, suffix: str, sides: tuple[np.ndarray, np.ndarray], clips: tuple[list[str], list[str]]
    ) -> MetricResult:
        """Return the distance between two `sides` (videos, hidden_size), given each video's source clip in `clips`."""
        statistic = intervals.jackknife_distance(compute_frechet_distance, sides, clips)
        protocol = self._get_protocol(f"Fréchet distance of {_FRECHET_DEFINITIONS[suffix]}", len(sides[1]))
        protocol |= {"covariance_divisor": "N - 1", "interval": _FRECHET_INTERVAL}
        score = Score(*intervals.compute_t_interval(statistic, (0, np.inf)), len(sides[0]), protocol)
        return MetricResult(score, statistic, {})

    def _get_protocol(self, definition: str, real_count: int) -> dict[str, Any]:
        real = self._real
        return {
            "definition": definition,
            **self._models.video_encoder.protocol,
            "pairing": "by the source's content, a recorded clip_id, or the frames' content",
            "real_windows": real.selection_rule,
            "real_size": f"{format_frame_size(self._size)}, as the videos" if self._size else "each clip's own",
            "real_compression": f"H.264 at CRF {GENERATED_VIDEO_CRF}, as the videos"
            if self._compress
            else NOT_COMPRESSED,
            "real_set": compute_digest(sorted(window.key for window in real.windows.values())),
            **build_base_protocol(
                self._videos,
                real=real_count,
                real_too_short=real.too_short_count,
                real_without_video=real.missing_video_count,
                videos_from_real_clips=self._paired_count,
                videos_encoded_again=sum(window.compress for window in self._windows.values()),
            ),
        }
