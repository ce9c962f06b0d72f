"""Matching of generated videos with the real clips that they were made from, independently of file names."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from drivegaze.video import compute_content_digest
from vidsyn_eval.inputs.reference_videos import RealWindows
from vidsyn_eval.inputs.videos import Video
from vidsyn_eval.metrics.fingerprints import MIN_CORRELATION


def assign_source_clips(
    videos: Sequence[Video], real: RealWindows, fingerprints: np.ndarray, real_fingerprints: np.ndarray
) -> list[str]:
    """Return a label for each video's source clip: the matching item of `real.sources`, or else a key not in it.

    A video matches a real clip by its source file's content, else by a recorded `clip_id`, else by its fingerprint.
    The fingerprints have the shapes (videos, size) and (real windows, size).
    """
    real_clips = set(real.sources)
    digests = (compute_content_digest(window.path) for window in real.windows.values())
    clip_by_digest = dict(zip(digests, real.sources, strict=True))
    clip_by_name = dict(zip(real.windows, real.sources, strict=True))

    def match_provenance(video: Video) -> str | None:
        source, clip_id = video.metadata.source, video.metadata.clip_id or ""
        has_source = source is not None and source.exists()
        if source and has_source and (clip := clip_by_digest.get(compute_content_digest(source))):
            return clip
        if real.has_clip_ids:
            return clip_id if clip_id in real_clips else None
        # A manifest's clip_id is only its source's file name, and that file is not among the real clips.
        return None if has_source and video.metadata.made_by_vidsyn else clip_by_name.get(clip_id)

    indices_by_key, labels = defaultdict(list), [""] * len(videos)
    for index, video in enumerate(videos):
        has_key = video.metadata.has_provenance or video.metadata.prompt
        indices_by_key[video.source_key if has_key else video.window.key].append(index)
    for key, indices in indices_by_key.items():
        label = next(filter(None, (match_provenance(videos[index]) for index in indices)), None)
        if label is None:
            correlations = (fingerprints[indices] @ real_fingerprints.T).max(axis=0)
            label = real.sources[correlations.argmax()] if correlations.max() >= MIN_CORRELATION else None
        for index in indices:
            labels[index] = label or (f"generated {key}" if key in real_clips else key)
    return labels


def get_sampling_keys(videos: Sequence[Video], labels: Sequence[str], real: RealWindows) -> list[str]:
    """Return `labels` with content digests instead of prompts, so that a prompts table changes no seeded sample."""
    real_clips = set(real.sources)
    return [
        label if video.metadata.has_provenance or label in real_clips else f"generated {video.window.key}"
        for video, label in zip(videos, labels, strict=True)
    ]
