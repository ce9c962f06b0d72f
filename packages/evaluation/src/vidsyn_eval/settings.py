"""The settings of an evaluation. Each field corresponds to the command-line option of the same name."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from drivegaze.utils.arguments import check_type
from drivegaze.utils.errors import InputError

DISTANCE_NAMES = {"i3d": ("fvd", "kvd"), "dinov2": ("fd_dinov2", "kd_dinov2")}
"""The Fréchet and kernel distance of each feature space. Their names differ because their scales are not comparable."""
BACKGROUND_REGIONS = ("entity", "mask", "own", "frame")
JUDGE_REGIONS = ("boxes", "mask", "own", "entity", "frame")
MIN_FPS, MAX_FPS = 0.1, 1000
AUTO_SPLIT = "auto"
"""Selects the split `test`, or all clips of a dataset that has no splits."""
MAX_SCORED_SIDE_PX = 8192
_ACCEPTED_TYPES = {"device": object, "split": str | None, "real_split": str | None}
"""Fields that accept more than their annotation: torch validates a device, and a split of None means "all"."""


@dataclass(frozen=True)
class Settings:
    """The settings of `evaluate` and `compare`.

    Args:
        frames: The number of frames to score in each video. By default, all frames are scored if the videos have one
            length of at most 128 frames, and otherwise the first 16.
        device: "auto" (the default), "cpu", "cuda", "cuda:N" or "mps".
        batch_size: The number of frames in a batch, 64 by default and at most 8 on a CPU. The detector uses an eighth.
        features: The feature space of the distances: "i3d" (the default) for `fvd` and `kvd`, or "dinov2" for
            `fd_dinov2` and `kd_dinov2`.
        feature_weights: A local i3d_torchscript.pt, or the id or directory of a DINOv2 model. By default the standard
            weights are downloaded.
        real_split: The split of a dataset passed as `real`, or "all". The default, "auto", selects "test", or all clips
            of a dataset without splits.
        clip_model: open_clip's ARCHITECTURE:TAG or ARCHITECTURE:FILE.safetensors, or the id or directory of a
            transformers model. The default is OpenAI's ViT-B/32.
        detector: "grounding-dino" (the default), "detr", "synthetic", or the id or directory of a transformers model.
        detector_size: The short side of the detector's input, in pixels. The default is the model's own size, limited
            to four times the video's.
        size: The (height, width) in pixels at which videos are scored. By default `evaluate` uses each video's size,
            and `compare` the smallest size among the runs.
        region: The region that the background metrics exclude: "entity", "mask", "own" or "frame". The default is
            "mask" if the prompts table has masks, and otherwise "entity".
        compress_real: Whether real windows are encoded with vidsyn's H.264 settings. By default they are if vidsyn
            generated all videos at one size, unless all are local edits.
        cache: The directory of the feature cache, True (the default) for $VIDSYN_EVAL_CACHE or ~/.cache/vidsyn-eval,
            or False to disable the cache.
        judge_model: The entity judge: a SigLIP or CLIP model, in any form that `clip_model` accepts. The default is
            SigLIP 2.
        judge_region: The region that the entity judge classifies: "boxes", "mask", "own", "entity" or "frame". The
            default is the first of these that the inputs provide, but never "frame".
        fps: The frame rate at which videos are sampled. The default is the lowest of their rates and 30.
    """

    frames: int | None = None
    device: str = "auto"
    batch_size: int = 64
    features: str = "i3d"
    feature_weights: str | None = None
    real_split: str = AUTO_SPLIT
    clip_model: str = "ViT-B-32-quickgelu:openai"
    detector: str = "grounding-dino"
    detector_size: int | None = None
    size: tuple[int, int] | None = None
    region: str | None = None
    compress_real: bool | None = None
    cache: str | Path | bool = True
    judge_model: str = "google/siglip2-base-patch16-224"
    judge_region: str | None = None
    fps: float | None = None

    def __post_init__(self) -> None:
        for name in "feature_weights", "clip_model", "detector", "judge_model":
            if isinstance(path := getattr(self, name), os.PathLike):  # protocols store model names as JSON
                object.__setattr__(self, name, os.fspath(path))
        _validate_fields(self, frames=1, detector_size=32, batch_size=1)
        choices = {"features": tuple(DISTANCE_NAMES), "region": BACKGROUND_REGIONS, "judge_region": JUDGE_REGIONS}
        for name, allowed in choices.items():
            if (value := getattr(self, name)) not in (None, *allowed):
                raise InputError(f"--{name.replace('_', '-')} must be one of {', '.join(allowed)}, got '{value}'.")
        if self.fps is not None and not MIN_FPS <= self.fps <= MAX_FPS:
            raise InputError(f"--fps must be from {MIN_FPS} to {MAX_FPS}, got {self.fps}.")
        if (self.detector_size or 0) > MAX_SCORED_SIDE_PX:
            raise InputError(f"--detector-size must be at most {MAX_SCORED_SIDE_PX}, got {self.detector_size}.")


@dataclass(frozen=True)
class SaliencySettings:
    """The settings of `score_saliency`.

    Args:
        split: The dataset's split, or "all". The default, "auto", selects "test", or all clips of a dataset without
            splits.
        size: The (height, width) in pixels at which maps are scored. The default is each clip's size.
        first_number: The number in the file name of the map for a clip's first frame. By default it is inferred.
        start: The zero-based frame index of the first map in a video or array. By default the maps must cover the clip.
        step: The number of frames between consecutive maps in a video or array. The default is 1.
        log_density: Whether the maps are log densities or logits. The default, None, treats them as densities and
            rejects maps whose negative values suggest logits.
        jitter: Whether to break ties in AUC-Judd with the noise that pysaliency adds. The default is False.
        held_out: The number of subjects to hold out in turn on each frame for the human ceiling. The default is 1, and
            0 skips the ceiling.
        workers: The number of worker processes. The default is one per CPU core.
        by: The annotations to break the scores down by, such as "accident_type" or "weather", or "time_to_collision".
            By default there is no breakdown.
    """

    split: str = AUTO_SPLIT
    size: tuple[int, int] | None = None
    first_number: int | None = None
    start: int | None = None
    step: int | None = None
    log_density: bool | None = None
    jitter: bool = False
    held_out: int = 1
    workers: int | None = None
    by: Sequence[str] = ()

    def __post_init__(self) -> None:
        _validate_fields(self, start=0, step=1, held_out=0)
        object.__setattr__(self, "by", (self.by,) if isinstance(self.by, str) else tuple(self.by))


def _validate_fields(settings: Settings | SaliencySettings, **minimums: int) -> None:
    """Check the type of each field, the range of `size`, and the lower bounds in `minimums`."""
    for field in fields(settings):
        check_type(field.name, getattr(settings, field.name), _ACCEPTED_TYPES.get(field.name, field.type))
    for name, minimum in minimums.items():
        if (value := getattr(settings, name)) is not None and value < minimum:
            raise InputError(f"--{name.replace('_', '-')} must be at least {minimum}, got {value}.")
    size = settings.size
    if size is not None and not (len(size) == 2 and all(2 <= side <= MAX_SCORED_SIDE_PX for side in size)):
        size_px = "x".join(map(str, reversed(size)))
        raise InputError(f"--size must have two sides from 2 to {MAX_SCORED_SIDE_PX} pixels, got {size_px}.")
