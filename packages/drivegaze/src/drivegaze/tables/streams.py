"""Opens a file that may be compressed, as bytes or as text."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import pyarrow as pa

from drivegaze.utils.errors import InputError

CODECS_BY_SUFFIX = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
REPLACEMENT_CHARACTER = "\ufffd"
"""The character that `errors="replace"` substitutes for a byte that is not valid UTF-8."""


def is_compressed(path: Path) -> bool:
    """Return whether the extension of `path` is in `CODECS_BY_SUFFIX`, in any letter case."""
    return path.suffix.lower() in CODECS_BY_SUFFIX


def strip_compression_suffix(path: Path) -> Path:
    """Return `P01.asc` for `P01.asc.gz`, and the path of an uncompressed file unchanged."""
    return path.with_suffix("") if is_compressed(path) else path


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` for sequential reading, decompressed according to its extension."""
    with path.open("rb") as file:
        if not (codec := CODECS_BY_SUFFIX.get(path.suffix.lower())):
            yield file
            return
        try:
            yield io.BufferedReader(pa.input_stream(file, compression=codec))
        except OSError as error:
            raise InputError(
                f"{path} cannot be decompressed as {codec} ({error}). Copy it again if it is truncated, or remove "
                f"the extension {path.suffix} if it is not compressed."
            ) from None


@contextmanager
def open_text(path: Path, newline: str | None = "") -> Iterator[IO[str]]:
    """Open `path` as UTF-8 text in which other bytes read as `REPLACEMENT_CHARACTER`. `newline` is as in `open`."""
    with open_bytes(path) as file:
        yield io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace", newline=newline)
