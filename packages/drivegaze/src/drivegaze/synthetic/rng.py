"""Independent random number generators, so that no output file depends on which other files are generated."""

import zlib
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

T = TypeVar("T")
Rng = np.random.Generator


def create_rng(seed: int, purpose: str, *keys: int) -> Rng:
    """Create the generator for one `purpose` and its `keys`. Changing a `purpose` string changes every study."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *keys])


def choose_uniform(rng: Rng, choices: Sequence[T]) -> T:
    """Return one of `choices`, all with equal probability."""
    return choices[int(rng.integers(len(choices)))]


def choose_weighted(rng: Rng, weights: Mapping[T, float]) -> T:
    """Return a key of `weights`, with a probability proportional to its value."""
    cumulative_weights = np.cumsum(list(weights.values()))
    return list(weights)[np.searchsorted(cumulative_weights, rng.random() * cumulative_weights[-1], side="right")]
