"""Content digests of model weights."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from drivegaze.utils.digest_cache import get_cached_digest

_SAMPLED_VALUE_COUNT = 8


def compute_weights_digest(tensors: Mapping[str, torch.Tensor]) -> str:
    """Return the hexadecimal SHA-256 digest of the shapes and values of `tensors`, in order of their names."""
    digest = hashlib.sha256()
    for _, tensor in sorted(tensors.items()):
        digest.update(repr(tuple(tensor.shape)).encode())
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def get_cached_weights_digest(tensors: Mapping[str, torch.Tensor], weight_files: Sequence[Path]) -> str:
    """Return `compute_weights_digest` of `tensors` that were loaded from `weight_files`, through the digest cache.

    The key includes each tensor's name, shape, dtype and first values, since they also depend on how it was loaded.
    """
    samples = [
        (name, tuple(tensor.shape), tensor.dtype, _get_first_values(tensor)) for name, tensor in sorted(tensors.items())
    ]
    return get_cached_digest(weight_files, ("weights", samples), lambda: compute_weights_digest(tensors))


def _get_first_values(tensor: torch.Tensor) -> list[float]:
    return torch.atleast_2d(tensor.detach())[:1].flatten()[:_SAMPLED_VALUE_COUNT].tolist()
