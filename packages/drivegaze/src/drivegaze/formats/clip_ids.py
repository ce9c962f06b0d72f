"""Finding the clips below a directory, deriving their ids from paths, and resolving partial ids."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from drivegaze.tables import TableRow
from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.utils.files import PathLike, walk_directories
from drivegaze.video import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from drivegaze.video.images import list_image_names, select_image_names


def normalize_name(name: str) -> str:
    """Return a key that is equal for names that differ only in letter case or Unicode normalization form."""
    return unicodedata.normalize("NFKC", name).casefold()


def derive_clip_id(name: str) -> str:
    """Return the clip id for `name`: a path relative to the clip directory, a media name or a stimulus name."""
    text = unicodedata.normalize("NFC", name).replace("\\", "/")  # macOS stores accents as combining characters
    suffix = PurePosixPath(text).suffix
    if suffix.lower() in VIDEO_SUFFIXES | IMAGE_SUFFIXES:
        return text.removesuffix(suffix)
    parts = text.split("/")
    if len(parts) < 2 or parts[-1] != "images":
        return text
    # MM-AU's archives contain <type>/<video>/images at different depths.
    is_mmau_layout = len(parts) > 2 and parts[-2].isdigit() and parts[-3].isdigit()
    return "/".join(parts[-3:-1] if is_mmau_layout else parts[:-1])


class ClipIdResolver:
    """Resolves clip ids case-insensitively and by trailing path components, since eye trackers log only file names."""

    def __init__(self, clip_ids: Iterable[str]) -> None:
        self._clip_ids = set(clip_ids)
        self._ids_by_suffix = defaultdict(list)
        for clip_id in sorted(self._clip_ids):
            parts = normalize_name(clip_id).split("/")
            for start in range(len(parts)):
                self._ids_by_suffix["/".join(parts[start:])].append(clip_id)

    def __len__(self) -> int:
        return len(self._clip_ids)

    def resolve_name(self, name: str) -> str | None:
        """Return the clip id that `name` refers to, or None. Raise `InputError` if `name` is ambiguous."""
        if name in self._clip_ids:
            return name
        matches = self._ids_by_suffix.get(normalize_name(name), [])
        if len(matches) > 1:
            candidates = format_truncated_list(matches)
            raise InputError(f"'{name}' could be any of the clips {candidates}. Specify its full id in --playlists.")
        return matches[0] if matches else None

    def resolve_row(self, row: TableRow) -> str | None:
        """Return the clip id for a table `row`, whose `clip_id` cell may also contain the clip's file name."""
        name = row.get_text("clip_id")
        try:
            return name and (self.resolve_name(name) or self.resolve_name(derive_clip_id(name)))
        except InputError:
            raise row.make_error(
                f"'{name}' could be several clips. Specify the full id, with its directories."
            ) from None


def find_clips(root: PathLike) -> dict[str, Path]:
    """Return every video file and frame directory at or below `root`, keyed and sorted by clip id."""
    root = Path(root)
    if not root.exists():
        raise InputError(f"{root} does not exist.")
    clips: dict[str, Path] = {}
    for path in [root] if root.is_file() else _list_clip_paths(root):
        clip_id = derive_clip_id(path.resolve().name if path == root else path.relative_to(root).as_posix())
        if clips.setdefault(clip_id, path) != path:
            raise InputError(f"{clips[clip_id]} and {path} would both be the clip '{clip_id}'. Rename or move one.")
    if not clips:
        raise InputError(f"{root} contains no videos and no frame directories.")
    return dict(sorted(clips.items()))


def _list_clip_paths(root: Path) -> list[Path]:
    paths: list[Path] = []
    for directory, subdirectories, files in walk_directories(root):
        if "dataset.json" in files:
            subdirectories.clear()
            continue
        videos = [name for name in files if name[0] != "." and name[name.rfind(".") :].lower() in VIDEO_SUFFIXES]
        paths += [directory / name for name in sorted(videos)]
        # The siblings of `images` contain gaze maps and masks, which are not clips.
        is_clip = "images" in subdirectories and not videos and (directory != root or "maps" in subdirectories)
        if is_clip and len(list_image_names(directory / "images")) > 1:
            subdirectories[:] = ["images"]
        subdirectories[:] = [name for name in subdirectories if name[0] != "." and name != "maps"]
        if not videos and not subdirectories and len(select_image_names(files)) > 1:
            paths.append(directory)
    return paths
