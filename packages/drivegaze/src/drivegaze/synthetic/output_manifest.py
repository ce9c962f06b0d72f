"""Replacing a previous study in a directory that may also contain the user's files."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.utils.files import compute_file_sha256, create_staging_directory, lock_output_directory, write_text

_COMMAND = "drivegaze demo"


@contextmanager
def replace_study(directory: Path, file_names: list[str]) -> Iterator[Path]:
    """Yield a staging directory in which to write `file_names`. On success, they replace the previous study.

    A manifest lists the digest and name of each generated file, so that a file that the user added or edited is never
    deleted or overwritten.
    """
    with lock_output_directory(directory, _COMMAND) as work_directory:
        manifest_path = work_directory / "written.txt"
        _find_replaceable_files(directory, manifest_path, file_names)  # raises on a conflict, before rendering
        with create_staging_directory(work_directory / "staging") as staging_directory:
            for parent in {Path(name).parent for name in file_names}:
                (staging_directory / parent).mkdir(parents=True, exist_ok=True)
            yield staging_directory
            old_entries = _find_replaceable_files(directory, manifest_path, file_names)
            new_entries = [_format_entry(staging_directory, name) for name in file_names]
            # The manifest lists both studies while files move, so that the next run can recover from a crash.
            write_text(manifest_path, "\n".join([*old_entries.values(), *new_entries]))
            for name in old_entries:
                (directory / name).unlink()
            for name in file_names:
                (directory / name).parent.mkdir(exist_ok=True)
                shutil.move(staging_directory / name, directory / name)
            write_text(manifest_path, "\n".join(new_entries))


def _format_entry(directory: Path, name: str) -> str:
    return f"{compute_file_sha256(directory / name)} {name}"


def _find_replaceable_files(directory: Path, manifest_path: Path, new_names: list[str]) -> dict[str, str]:
    """Return the entries of unmodified generated files by name. Raise if another file conflicts with `new_names`."""
    entries = set(manifest_path.read_text("utf-8", errors="replace").splitlines() if manifest_path.exists() else ())
    old_names = {name for entry in entries if (directory / (name := entry.partition(" ")[2])).is_file()}
    unmodified = {name: entry for name in old_names if (entry := _format_entry(directory, name)) in entries}
    conflicts = [name for name in new_names if name not in unmodified and (directory / name).exists()]
    conflicts += [parent.name for parent in {(directory / name).parent for name in new_names} if parent.is_file()]
    if conflicts:
        raise InputError(
            f"{directory} contains files that `{_COMMAND}` would overwrite, but that it did not write or that were "
            f"modified: {format_truncated_list(conflicts)}. Move them, or specify another directory."
        )
    return unmodified
