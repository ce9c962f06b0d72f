"""An index of a download's files and image directories at any depth, built in a single traversal."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from drivegaze.dataset.schema import METADATA_FILE
from drivegaze.importers.summary import ImportSummary
from drivegaze.utils.errors import format_truncated_list
from drivegaze.utils.files import walk_directories
from drivegaze.video import IMAGE_SUFFIXES, VIDEO_SUFFIXES

_CLIP_SUBDIRECTORIES = frozenset({"images", "maps", "fixation", "seg", "semantic"})
_ARCHIVE_HINTS = {
    r".*\.part_aa": "Join and extract each set of parts with `cat NAME.part_* | tar xz`",
    r".*\.z01": "Extract the last part with 7-Zip (`7z x NAME.zip`), because `unzip` cannot join the parts",
    r".*\.(zip|tar|tgz|tar\.gz|7z|rar)": "Extract each archive in its own directory",
}


@dataclass
class DirectoryIndex:
    """The contents of a directory tree."""

    files: list[Path] = field(default_factory=list)
    """All files except images."""
    image_directories: list[Path] = field(default_factory=list)
    """The directories that contain images, or that have the name of a clip's image subdirectory."""

    def find_files(self, pattern: str) -> list[Path]:
        """Return the files whose entire name matches the regular expression `pattern`, ignoring case."""
        return [path for path in self.files if re.fullmatch(pattern, path.name, re.IGNORECASE)]

    @property
    def videos(self) -> list[Path]:
        return [path for path in self.files if path.suffix.lower() in VIDEO_SUFFIXES]

    def list_archive_hints(self) -> list[str]:
        """Return a message for each type of archive in the tree, which explains how to extract it."""
        messages, reported_stems = [], set[Path]()
        for pattern, hint in _ARCHIVE_HINTS.items():
            if paths := [path for path in self.find_files(pattern) if path.with_suffix("") not in reported_stems]:
                messages.append(f"Archives are not read: {format_truncated_list(paths, 3)}. {hint}. Then import again.")
                reported_stems |= {path.with_suffix("") for path in paths}
        return messages


def scan_directory(root: Path | None) -> DirectoryIndex:
    """Index `root`. Clips' image subdirectories hold millions of files, so listing them is deferred to the workers."""
    index = DirectoryIndex()
    for directory, children, files in walk_directories(root) if root else ():
        if METADATA_FILE in files and directory != root:
            children.clear()
            continue
        leaves = [name for name in children if name.lower() in _CLIP_SUBDIRECTORIES and directory.name.isdecimal()]
        index.image_directories += [directory / name for name in leaves]
        children[:] = [name for name in children if not (name in leaves or name.startswith((".", "__MACOSX")))]
        visible_files = [name for name in files if not name.startswith((".", "~$"))]
        non_images = [name for name in visible_files if name[name.rfind(".") :].lower() not in IMAGE_SUFFIXES]
        index.files += [directory / name for name in sorted(non_images)]
        if len(non_images) < len(visible_files) and not leaves:
            index.image_directories.append(directory)
    return index


def deduplicate_paths(candidates: Iterable[tuple[str | None, Path]], summary: ImportSummary) -> dict[str, Path]:
    """Return the first path for each clip id in `candidates`, and warn of duplicates. A None id is skipped."""
    paths: dict[str, Path] = {}
    for clip_id, path in candidates:
        if clip_id and paths.setdefault(clip_id, path) != path:
            summary.clip_warnings["found at two paths, of which the first is used"][clip_id] = (
                f"{paths[clip_id]} and {path}"
            )
    return paths
