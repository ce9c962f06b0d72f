"""A persistent cache of digests, so that large files that have not changed are not hashed at every start."""

import hashlib
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from drivegaze.utils.files import compute_file_sha256, write_atomically

MIN_INPUT_BYTES = 1 << 19
"""Smaller inputs are hashed in about a millisecond, which does not justify an entry."""
MIN_FILE_AGE_NS = 2 * 10**9
"""FAT's timestamp resolution. A file that changed more recently could change again and keep its timestamps."""


class _FileStatus(NamedTuple):
    real_path: str
    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int


def get_cached_digest(paths: Sequence[Path], context: object, compute: Callable[[], str]) -> str:
    """Return the hexadecimal digest `compute()`, from the cache if the files `paths` are unchanged since it was stored.

    `context` has a stable `repr`, and must include everything else that determines the digest.
    """
    start_ns, statuses = time.time_ns(), _read_statuses(paths)
    if sum(status.size for status in statuses) < MIN_INPUT_BYTES or (directory := _get_cache_directory()) is None:
        return compute()
    key = hashlib.sha256(repr((context, statuses)).encode()).hexdigest()
    entry_path = directory / key[:2] / key[2:]
    with suppress(OSError):
        # The final newline distinguishes a complete entry from one that a power failure truncated.
        if match := re.fullmatch(rb"([0-9a-f]+)\n", entry_path.read_bytes()):
            return match[1].decode()
    digest = compute()
    last_change_ns = max(max(status.mtime_ns, status.ctime_ns) for status in statuses)
    with suppress(OSError):
        if start_ns - last_change_ns >= MIN_FILE_AGE_NS and _read_statuses(paths) == statuses:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # digests can identify private videos
            with write_atomically(entry_path) as temporary_path:
                temporary_path.touch(mode=0o600)
                temporary_path.write_bytes(f"{digest}\n".encode())
    return digest


def get_cached_sha256(path: Path) -> str:
    """Return `compute_file_sha256(path)` through the cache. It cannot detect corruption of the storage medium."""
    return get_cached_digest([path], "sha256", lambda: compute_file_sha256(path))


def _read_statuses(paths: Sequence[Path]) -> list[_FileStatus]:
    return [
        _FileStatus(os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
        for path, status in zip(paths, map(os.stat, paths), strict=True)
    ]


def _get_cache_directory() -> Path | None:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "drivegaze", "digests")
    try:
        return Path(os.environ.get("DRIVEGAZE_DIGEST_CACHE") or default).expanduser()
    except RuntimeError:  # the user has no home directory, as in some containers
        return None
