"""Atomic writes, locked output directories, safe paths and content digests."""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath, PureWindowsPath

from filelock import BaseFileLock, FileLock, Timeout

from drivegaze.utils.errors import InputError

PathLike = str | Path
PARTIAL_FILE_PATTERN = f".partial-{'[0-9a-f]' * 12}.*"
"""Matches the temporary files that `write_atomically` leaves behind if its process is killed."""
_FILE_MANAGER_METADATA = {".DS_Store", "Thumbs.db", "desktop.ini"}


def sync_file(path: Path) -> None:
    """Flush the contents of the file `path` to disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk. Windows and some network file systems do not support this."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def write_atomically(path: Path, durable: bool = False) -> Iterator[Path]:
    """Yield a hidden temporary path that replaces `path` on success. If `durable`, flush the result to disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".partial-{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        yield temporary_path
        if durable:
            sync_file(temporary_path)
        temporary_path.replace(path)
        if durable:
            sync_directory(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def create_staging_directory(directory: Path) -> Iterator[Path]:
    """Create an empty staging `directory`, deleting any previous contents, and delete it on exit."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def get_work_directory(directory: Path, command: str) -> Path:
    """Return the hidden subdirectory that holds the working files of `command` and marks `directory` as its output."""
    return directory / f".{command.replace(' ', '-')}"


@contextmanager
def lock_output_directory(directory: Path, command: str, marker: str | None = None) -> Iterator[Path]:
    """Lock the output `directory` for `command`, and yield the command's work directory inside it.

    `directory` must be new, empty, or earlier output of the same command. Earlier output is recognized by the work
    directory, which survives a killed run, or by a file named `marker`. If the block fails before it has written a
    file, the directories that were created for it are deleted.
    """
    work_directory = get_work_directory(directory, command)
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file. Specify a new or empty directory.")
    is_earlier_output = work_directory.is_dir() or (marker is not None and (directory / marker).exists())
    if (
        not is_earlier_output
        and directory.exists()
        and any(path.name not in _FILE_MANAGER_METADATA for path in directory.iterdir())
    ):
        raise InputError(
            f"{directory} contains files that `{command}` did not write. Specify a new or empty directory."
        )
    new_directories = [path for path in (work_directory, directory, *directory.parents) if not path.exists()]
    work_directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(work_directory / "lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another `{command}` is writing to {directory}. Wait for it, or use another directory."
        ) from None
    is_unused = False
    try:
        for stale_path in directory.glob(PARTIAL_FILE_PATTERN):  # left by a killed run; can be several GB
            stale_path.unlink()
        yield work_directory
    except BaseException:
        # The work directory is what allows a rerun to resume, so it remains if any new file was written.
        search_root = work_directory if is_earlier_output else directory
        is_unused = work_directory in new_directories and not _contains_output(search_root, Path(lock.lock_file))
        raise
    finally:
        _release_lock(lock, delete=is_unused)
        if is_unused:
            subdirectories = [Path(top) for top, _, _ in os.walk(search_root, topdown=False) if Path(top) != directory]
            for path in (*subdirectories, *new_directories):
                with suppress(OSError):  # another process has started to use it
                    path.rmdir()


def _contains_output(directory: Path, lock_path: Path) -> bool:
    paths = (Path(top, name) for top, _, file_names in os.walk(directory) for name in file_names)
    return any(path != lock_path and path.name not in _FILE_MANAGER_METADATA for path in paths)


def _release_lock(lock: BaseFileLock, delete: bool) -> None:
    """Release `lock`. If `delete`, first unlink its file, so that a waiting process locks a new file."""
    if delete:
        with suppress(OSError):  # Windows does not delete an open file, but filelock deletes it on release there
            Path(lock.lock_file).unlink()
    lock.release()


@contextmanager
def lock_file(path: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    """Hold an exclusive lock for `path` between processes. If it is held, call `on_wait` and block."""
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        on_wait()
        lock.acquire()
    try:
        yield
    finally:
        _release_lock(lock, delete=True)


def serialize_root_path(dataset: Path, root: Path) -> str:
    """Return `root` for storage: relative to `dataset` if it is below the parent of `dataset`, else unchanged.

    A relative path remains valid when both directories are moved together.
    """
    return (".." / root.relative_to(dataset.parent) if root.is_relative_to(dataset.parent) else root).as_posix()


def is_safe_relative_path(name: str) -> bool:
    """Whether the stored path `name` stays inside its base directory. `1:30 crash.mp4` has a drive only on Windows."""
    path = PureWindowsPath(name)  # splits at both kinds of slash
    return bool(name) and not (path.root or PurePath(name).drive or ".." in path.parts or "\0" in name)


def walk_directories(root: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Walk `root` in sorted order as `os.walk` does, following symbolic links but visiting each directory once."""
    visited = set()
    for top, subdirectories, files in os.walk(root, followlinks=True):
        subdirectories.sort()
        if (real_path := Path(top).resolve()) in visited:
            subdirectories.clear()
        else:
            visited.add(real_path)
            yield Path(top), subdirectories, files


def check_file_size(path: Path, max_size_mb: int, description: str) -> Path:
    """Return `path`, or raise if its size exceeds `max_size_mb`, so that a huge file is not read by mistake.

    `description` names the expected kind of file in the error, such as "a preset".
    """
    if (size := path.stat().st_size) > max_size_mb * 10**6:
        raise InputError(
            f"{path} is {size / 1e6:,.0f} MB, which exceeds the size limit of {max_size_mb:,} MB for {description}."
        )
    return path


def compute_file_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file `path`."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def compute_digest(*parts: object) -> str:
    """Return 16 hexadecimal digits of the SHA-256 digest of `parts`, which are bytes or values with a stable `repr`."""
    content = b"\0".join(part if isinstance(part, bytes) else repr(part).encode() for part in parts)
    return hashlib.sha256(content).hexdigest()[:16]


_UNSAFE_CHARACTERS = re.compile(r'[\x00-\x1f<>:"\\|?*%]|^\.|[. ]$|^(?i:(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$))).')


def escape_path(name: str) -> str:
    """Return `name` as a relative path, percent-encoding what escapes the directory or is invalid on any system."""
    parts = [_UNSAFE_CHARACTERS.sub(lambda match: f"%{ord(match[0]):02X}", part) or "%" for part in name.split("/")]
    return "/".join(part if len(part.encode()) < 240 else f"{part[:50]}%{compute_digest(part)}" for part in parts)
