"""The on-disk cache of extracted features, keyed by the content of everything that determines them."""

import hashlib
import io
import logging
import os
from functools import cache
from importlib import metadata
from pathlib import Path

import cv2
import numpy as np

from drivegaze.utils.errors import format_count, format_truncated_list
from drivegaze.utils.files import PathLike, compute_digest, write_atomically

logger = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]
"""The named arrays that an extractor returns for one request."""

# Increment this whenever the same request could produce different arrays, or users get stale scores. That includes
# changes to decoding, resizing or encoding (drivegaze.video, inputs/), to preprocessing or detection thresholds
# (models/), to a metric that an extractor computes (motion, background, fingerprints), and to the arrays' names.
FEATURE_VERSION = 1
_DISTRIBUTIONS = ("av", "numpy", "open_clip_torch", "timm", "torch", "torchvision", "transformers")
_CHECKSUM_BYTES = 32


def resolve_cache_directory(setting: PathLike | bool) -> Path | None:
    """Return the directory for `Settings.cache`: the path itself, the default for True, or None for False."""
    if not isinstance(setting, bool):
        return Path(setting)
    default = os.environ.get("VIDSYN_EVAL_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vidsyn-eval")
    return Path(default).expanduser() if setting else None


@cache
def _list_library_versions() -> list[str]:
    """Return the versions that affect features. OpenCV's comes from `cv2`, which several distributions provide."""
    return [cv2.__version__, *map(metadata.version, _DISTRIBUTIONS)]


class FeatureCache:
    """Stores arrays by key below `directory`, or nothing if it is None.

    An entry is a checksum of its key and content, followed by an .npz archive. A corrupt entry is a cache miss.
    """

    def __init__(self, directory: Path | None) -> None:
        self._directory, self._is_writable = directory, True
        self._version_digest = compute_digest(FEATURE_VERSION, _list_library_versions())
        self._corrupt_paths: list[Path] = []

    def get(self, key: str) -> Arrays | None:
        """Return the arrays stored under `key`, or None on a cache miss."""
        if (path := self._get_entry_path(key)) is None:
            return None
        try:
            entry = path.read_bytes()
        except OSError:
            return None
        content = entry[_CHECKSUM_BYTES:]
        if entry[:_CHECKSUM_BYTES] != _compute_checksum(key, content):
            self._corrupt_paths.append(path)
            return None
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            return dict(arrays)

    def put(self, key: str, arrays: Arrays) -> None:
        """Store `arrays` under `key`. After a write error, log a warning and store nothing more."""
        if not self._is_writable or (path := self._get_entry_path(key)) is None:
            return
        content = io.BytesIO()
        np.savez(content, **arrays)  # type: ignore[arg-type]
        try:
            path.parents[2].mkdir(mode=0o700, parents=True, exist_ok=True)  # features can reveal private videos
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(_compute_checksum(key, content.getvalue()) + content.getvalue())
        except OSError as error:
            self._is_writable = False
            logger.warning(f"Features are not cached, because {self._directory} (--cache) is not writable: {error}")

    def log_corrupt_entries(self) -> None:
        """Warn about the corrupt entries that `get` has found."""
        if paths := self._corrupt_paths:
            count = format_count(len(paths), "corrupt cache file")
            logger.warning(f"Recomputing {count}: {format_truncated_list(paths, 3)}.")

    def _get_entry_path(self, key: str) -> Path | None:
        return self._directory and self._directory / f"features-{self._version_digest}" / key[:2] / key[2:]


def _compute_checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
