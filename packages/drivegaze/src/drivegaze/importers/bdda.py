"""The importer of BDD-A: camera videos at 30 to 120 fps, and letterboxed gaze map videos at 29 fps."""

from collections.abc import Iterator
from pathlib import Path

from drivegaze.importers.annotation_overrides import apply_annotation_tables
from drivegaze.importers.base import SPLIT_ALIASES, ClipSource, Importer, ImportRequest
from drivegaze.importers.directory_index import DirectoryIndex, deduplicate_paths
from drivegaze.importers.summary import ImportExclusionReason, ImportSummary
from drivegaze.tables import NoHeaderError, read_rows

_LABEL_HEADERS = {"weather": "weather", "light": "time_of_day", "scene": "location"}
"""The header in SCOUT's video_labels.xlsx for each dataset column."""


def find_sources(request: ImportRequest, summary: ImportSummary) -> list[ClipSource]:
    """Return a source for each gaze map video, with the camera video of the same id if it was downloaded."""
    gaze_index = request.gaze_root_index if request.gaze_root else request.root_index
    videos = deduplicate_paths(_iter_videos(request.root_index, "camera_videos"), summary)
    maps = deduplicate_paths(_iter_videos(gaze_index, "gazemap_videos"), summary)
    without_gaze = {clip_id: path for clip_id, path in videos.items() if clip_id not in maps}
    summary.exclude_clips(ImportExclusionReason.MISSING_GAZE, without_gaze)
    sources = {
        clip_id: ClipSource(
            clip_id,
            {"source": "BDD-A", "split": SPLIT_ALIASES.get(path.parent.parent.name.lower())},
            size=(720, 1280),
            video=videos.get(clip_id),
            maps=path,
            align_maps_by_time=True,
            is_letterboxed=True,
        )
        for clip_id, path in maps.items()
    }
    user_tables = []
    for path in [*request.root_index.find_files(r"video_labels\.xlsx"), *request.annotations]:
        try:
            _add_scout_labels(sources, path)
        except NoHeaderError:
            user_tables.append(path)
    apply_annotation_tables(sources.values(), user_tables, summary)
    return list(sources.values())


def _iter_videos(index: DirectoryIndex, directory_name: str) -> Iterator[tuple[str, Path]]:
    """Yield (clip id, path). The id includes the split's directory, because video ids repeat between splits."""
    for path in index.videos:
        if path.parent.name.lower() == directory_name:
            split, video_id = path.parent.parent.name.lower(), path.stem.removesuffix("_pure_hm")
            yield f"{split}/{video_id}" if split in SPLIT_ALIASES else video_id, path


def _add_scout_labels(sources: dict[str, ClipSource], path: Path) -> None:
    for row in read_rows(path, ["type", "vid_id"]):
        if source := sources.get(f"{row.cells['type'].lower()}/{row.parse_index('vid_id')}"):
            for column, header in _LABEL_HEADERS.items():
                source.annotations[column] = (row.get_text(header) or "").lower().strip("-") or None


IMPORTER = Importer(
    find_sources, "BDD-A has {training,validation,test}/camera_videos/<id>.mp4 and gazemap_videos/<id>_pure_hm.mp4."
)
