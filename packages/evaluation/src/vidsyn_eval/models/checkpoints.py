"""Locating a model's files and identifying them by a digest of their content, without loading the model."""

from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download

from drivegaze.utils.digest_cache import get_cached_sha256
from drivegaze.utils.files import compute_digest

_SUFFIXES = (".json", ".txt", ".model", ".safetensors")


class Checkpoint(NamedTuple):
    location: str
    """The path or id to load, so that the files that are read are those that were hashed."""
    weights: str
    """A digest of the weights, the configuration and the vocabulary."""


def find_checkpoint(name: str) -> Checkpoint:
    """Resolve a transformers model's directory or Hugging Face id. Call it within `translate_load_errors`."""
    directory = Path(name)
    if not directory.is_dir():
        patterns = [f"*{suffix}" for suffix in _SUFFIXES]
        directory = Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    paths = sorted(path for path in directory.iterdir() if path.suffix in _SUFFIXES)
    file_digests = [(path.name, get_cached_sha256(path)) for path in paths]
    if any(path.suffix == ".safetensors" for path in paths):
        return Checkpoint(str(directory), compute_digest(file_digests))
    # transformers downloads the hub's safetensors conversion of this commit, whose hash is the directory's name.
    return Checkpoint(name, compute_digest(file_digests, directory.name))
