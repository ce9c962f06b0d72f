"""The persistent cache of file digests."""

import hashlib
import os
import time
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from drivegaze.utils import digest_cache
from drivegaze.utils.digest_cache import MIN_INPUT_BYTES, get_cached_digest, get_cached_sha256
from drivegaze.utils.files import compute_digest
from drivegaze.video import compute_content_digest


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """An empty cache, with a clock that is three seconds ahead so that new files qualify."""
    monkeypatch.setenv("DRIVEGAZE_DIGEST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(digest_cache, "time", SimpleNamespace(time_ns=lambda: time.time_ns() + 3 * 10**9))
    return tmp_path / "cache"


@pytest.fixture
def large_file(tmp_path):
    (tmp_path / "large").write_bytes(bytes(MIN_INPUT_BYTES))
    return tmp_path / "large"


def hash_file(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_entry_is_private_and_specific_to_its_context(cache_directory, large_file):
    assert get_cached_digest([large_file], "first", lambda: "aa") == "aa"
    assert get_cached_digest([large_file], "first", pytest.fail) == "aa"
    assert get_cached_digest([large_file], "second", lambda: "bb") == "bb"
    if os.name == "posix":
        assert {path.stat().st_mode & 0o077 for path in (cache_directory, *cache_directory.glob("*/*"))} == {0}


@pytest.mark.skipif(os.name != "posix", reason="ctime is the creation time")
def test_rewrite_with_same_size_and_mtime_is_detected(cache_directory, large_file):
    status = large_file.stat()
    assert get_cached_sha256(large_file) == hash_file(large_file)
    while large_file.stat().st_ctime_ns == status.st_ctime_ns:
        large_file.write_bytes(b"x" * MIN_INPUT_BYTES)
        os.utime(large_file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert get_cached_sha256(large_file) == hash_file(large_file)


@pytest.mark.parametrize("reason", ["recent", "small", "modified", "unwritable"])
def test_no_entry_is_stored(cache_directory, large_file, monkeypatch, capsys, reason):
    def compute():
        if reason == "modified":
            large_file.write_bytes(bytes(MIN_INPUT_BYTES + 1))
        return "aa"

    if reason == "recent":
        monkeypatch.setattr(
            digest_cache, "time", SimpleNamespace(time_ns=lambda: large_file.stat().st_ctime_ns + 10**9)
        )
    elif reason == "small":
        large_file.write_bytes(b"small")
    elif reason == "unwritable":
        cache_directory.touch()
    assert get_cached_digest([large_file], "", compute) == "aa"
    assert not cache_directory.is_dir() and not capsys.readouterr().err


@pytest.mark.parametrize("content", [b"", b"abc", b"\xff\n"])
def test_corrupt_entry_is_recomputed(cache_directory, large_file, content):
    get_cached_sha256(large_file)
    (entry_path,) = cache_directory.glob("*/*")
    entry_path.write_bytes(content)
    assert get_cached_sha256(large_file) == hash_file(large_file) == entry_path.read_text().strip()


def test_frame_window_is_one_entry_and_default_frames_are_always_read(cache_directory, tmp_path, monkeypatch):
    (directory := tmp_path / "frames").mkdir()
    for index, image in enumerate(np.random.default_rng(0).integers(0, 256, (4, 300, 300, 3), np.uint8)):
        cv2.imwrite(str(directory / f"{index}.png"), image)
    expected = compute_digest(*(hash_file(directory / f"{index}.png") for index in (0, 2, 3)))
    assert compute_content_digest(directory) == expected and not cache_directory.exists()
    assert compute_content_digest(directory, [0, 2, 3]) == expected != compute_content_digest(directory, [3, 2, 0])
    assert len(list(cache_directory.glob("*/*"))) == 2
    monkeypatch.setattr("drivegaze.video.index.compute_file_sha256", pytest.fail)
    assert compute_content_digest(directory, [0, 2, 3]) == expected
