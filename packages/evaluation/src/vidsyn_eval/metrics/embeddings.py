"""Metrics of one video's `frame_embeds` (frames, hidden_size). A text embedding has the shape (hidden_size,)."""

import numpy as np


def compute_clip_score(frame_embeds: np.ndarray, text_embed: np.ndarray) -> float:
    """Return the CLIP score: 100 times the mean cosine similarity between the frames and the text."""
    return 100 * float(np.clip(_normalize_vectors(frame_embeds) @ _normalize_vectors(text_embed), -1, 1).mean())


def compute_prompt_preference(
    frame_embeds: np.ndarray, target_embed: np.ndarray, source_embed: np.ndarray
) -> np.ndarray:
    """Return (frames,): 100 times the cosine similarity to the target prompt minus that to the source prompt."""
    direction = _normalize_vectors(target_embed) - _normalize_vectors(source_embed)
    return np.asarray(100 * _normalize_vectors(frame_embeds) @ direction)


def compute_temporal_consistency(frame_embeds: np.ndarray) -> float:
    """Return the temporal consistency (TempC): the mean cosine similarity of consecutive frames."""
    unit_embeds = _normalize_vectors(frame_embeds)
    return float(np.clip((unit_embeds[1:] * unit_embeds[:-1]).sum(1), -1, 1).mean())


def compute_trajectory_features(frame_embeds: np.ndarray) -> np.ndarray:
    """Return (3 * hidden_size,): the mean, the net change and the path length of each feature.

    Reversing the frames negates the net change, and shuffling them increases the path length.
    """
    steps = np.diff(frame_embeds, axis=0)
    return np.concatenate([frame_embeds.mean(0), steps.sum(0), np.abs(steps).sum(0)])


def _normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float64)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
