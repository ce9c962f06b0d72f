"""The importer of DADA-2000: the full release, or the small release, which numbers the accident types differently."""

import re
from collections.abc import Iterator
from pathlib import Path

from drivegaze.dataset.annotations import is_similar_length
from drivegaze.dataset.mmau_annotations import get_subset_name
from drivegaze.importers.annotation_overrides import apply_annotation_tables, read_json
from drivegaze.importers.base import ClipSource, Importer, ImportRequest
from drivegaze.importers.directory_index import DirectoryIndex, deduplicate_paths
from drivegaze.importers.mmau.layout import add_gaze, add_videos, iter_clip_paths, load_workbooks, warn_unannotated
from drivegaze.importers.summary import ImportExclusionReason, ImportSummary
from drivegaze.utils.errors import InputError
from drivegaze.video.images import list_image_names

_UNUSED_TYPES = {20, 23, 25, 26, 27, 29, 31, 32, 34, 47}
_TYPE_BY_CATEGORY = dict(enumerate((type_id for type_id in range(1, 64) if type_id not in _UNUSED_TYPES), 1))
"""The workbook's accident type for each category of the small release, whose last category, 54, is "others"."""
_SPLIT_FILE_PATTERN = r"(train|val|test)_file\.json"
_VIDEO_PREFIXES, _MAP_PREFIXES = ("images", "image", "videos", "video"), ("maps", "map")


def find_sources(request: ImportRequest, summary: ImportSummary) -> list[ClipSource]:
    """Return the DADA clips below the root, with ids in the numbering of the release that was downloaded."""
    if request.release not in (None, "full", "small"):
        raise InputError(f"--release must be 'full' or 'small', got '{request.release}'.")
    annotated, other_files = load_workbooks(request, summary)
    annotated = {clip_id: source for clip_id, source in annotated.items() if get_subset_name(clip_id) == "DADA"}
    split_files = [path for path in other_files if path.suffix.lower() == ".json"]
    splits = _read_splits(split_files or request.root_index.find_files(_SPLIT_FILE_PATTERN), summary)
    video_files = dict(_iter_video_files(request.root_index, _VIDEO_PREFIXES))
    videos = video_files | deduplicate_paths(iter_clip_paths(request.root_index, "images", include_flat=True), summary)
    videos = {clip_id: path for clip_id, path in videos.items() if get_subset_name(clip_id) == "DADA"}
    release = request.release or ("small" if video_files or _is_small_release(videos, annotated, splits) else "full")

    sources = {} if release == "small" else annotated
    add_videos(sources, videos)
    map_videos = [
        *_iter_video_files(request.root_index, _MAP_PREFIXES),
        *_iter_video_files(request.gaze_root_index, _MAP_PREFIXES),
    ]
    add_gaze(sources, request, summary, map_videos)
    sources = {clip_id: source for clip_id, source in sources.items() if get_subset_name(clip_id) == "DADA"}
    if release == "small":
        summary.notes.append("Read as the small release (see --release): accident_type may differ from the directory.")
        for clip_id, source in sources.items():
            _apply_full_release_annotations(source, annotated.get(_to_full_release_id(clip_id)))
    elif splits:
        summary.notes.append("The split files belong to the small release, whose video numbers may differ.")
        splits = {_to_full_release_id(clip_id): split for clip_id, split in splits.items()}
    warn_unannotated(sources, summary)
    for clip_id, split in splits.items():
        if clip_id in sources:
            sources[clip_id].annotations["split"] = split
        else:
            summary.exclude_clips(ImportExclusionReason.NOT_FOUND, {clip_id: f"the split file of {split}"})
    apply_annotation_tables(sources.values(), [path for path in other_files if path not in split_files], summary)
    return list(sources.values())


def _to_full_release_id(small_release_id: str) -> str:
    category, _, video_id = small_release_id.partition("/")
    return f"{_TYPE_BY_CATEGORY.get(int(category), 'others')}/{video_id}"


def _apply_full_release_annotations(source: ClipSource, annotated: ClipSource | None) -> None:
    """Set the accident type of a small-release `source`, and attach the workbook's row `annotated` as tentative.

    Video numbers may also differ between the releases, so the row applies only if its frame count matches the video's.
    """
    source.annotations["accident_type"] = _to_full_release_id(source.clip_id).partition("/")[0]
    if annotated and source.video:
        source.tentative_annotations, source.num_frames = annotated.annotations, annotated.num_frames


def _iter_video_files(index: DirectoryIndex, prefixes: tuple[str, ...]) -> Iterator[tuple[str, Path]]:
    """Yield (clip id, path) for the small release's files, such as `images_1_001.mp4` or `maps_1_001.mp4`."""
    for path in index.videos:
        match = re.fullmatch(r"([a-z]+)_(\d{1,2})_(\d{1,3})", path.stem.lower())
        if match and match[1] in prefixes:
            yield f"{int(match[2])}/{int(match[3]):03}", path


def _is_small_release(videos: dict[str, Path], annotated: dict[str, ClipSource], splits: dict[str, str]) -> bool:
    """Return whether the frame directories in `videos` belong to the small release.

    The criteria, in order, are the category numbers, the frame counts in `annotated`, and the clip ids in `splits`.
    """
    ambiguous = {clip_id: path for clip_id, path in videos.items() if _to_full_release_id(clip_id) != clip_id}
    if any(int(clip_id.partition("/")[0]) > len(_TYPE_BY_CATEGORY) + 1 for clip_id in videos):
        return False
    if annotated:
        lengths = [(clip_id, len(list_image_names(path))) for clip_id, path in ambiguous.items() if path.is_dir()]

        def has_length(clip_id: str, length: int) -> bool:
            return clip_id in annotated and is_similar_length(annotated[clip_id].num_frames or 0, length)

        small_match_count = sum(has_length(_to_full_release_id(clip_id), length) for clip_id, length in lengths)
        return small_match_count > sum(has_length(clip_id, length) for clip_id, length in lengths)
    if splits and not videos.keys() <= splits.keys() and ambiguous:
        raise InputError(
            "The clips could be DADA-2000's full release or its small one, which number their categories "
            "differently. Specify --release full or --release small."
        )
    return bool(splits and videos) and videos.keys() <= splits.keys()


def _read_splits(paths: list[Path], summary: ImportSummary) -> dict[str, str]:
    """Return the split by small-release id. For a clip in two files, test takes precedence, and then val."""
    splits: dict[str, str] = {}
    if unknown_paths := [path for path in paths if not re.match("train|val|test", path.name.lower())]:
        raise InputError(f"The split of {unknown_paths[0]} is unknown. Rename it to train_, val_ or test_file.json.")
    for split in ("test", "val", "train"):
        split_paths = [path for path in paths if path.name.lower().startswith(split)]
        for clip_id in (clip_id for path in split_paths for clip_id in _read_split_file(path)):
            if (assigned := splits.setdefault(clip_id, split)) != split:
                warning = f"listed in both {split} and {assigned}, and assigned to {assigned}"
                summary.clip_warnings[warning][clip_id] = ""
    return splits


def _read_split_file(path: Path) -> list[str]:
    entries = read_json(path)
    try:
        return [f"{int(category)}/{int(video_id):03}" for (category, video_id), _ in entries]
    except (TypeError, ValueError):
        raise InputError(f'{path} is not a DADA-2000 split file, with entries like [["1", "001"], "001"].') from None


IMPORTER = Importer(
    find_sources,
    "DADA-2000 has <type>/<video>/images/ and maps/, or videos such as images_1_001.mp4 and maps_1_001.mp4.",
    ("first-map", "release"),
)
