"""The importer of any directory of video files or frame directories, with optional captions and gaze maps."""

from pathlib import Path

from drivegaze.formats.clip_ids import find_clips
from drivegaze.importers.annotation_overrides import apply_annotation_tables
from drivegaze.importers.base import ClipSource, Importer, ImportRequest
from drivegaze.importers.directory_index import deduplicate_paths
from drivegaze.importers.summary import ImportSummary
from drivegaze.utils.errors import InputError

_TABLE_STEMS = ("annotations", "captions", "metadata", "prompts")


def find_sources(request: ImportRequest, summary: ImportSummary) -> list[ClipSource]:
    """Return a source for each clip below the root, with the gaze maps that have the same id."""
    gaze_root = request.gaze_root
    sources = {
        clip_id: ClipSource(clip_id, video=path)
        for clip_id, path in find_clips(request.root).items()
        if not (gaze_root and not request.root.is_relative_to(gaze_root) and path.is_relative_to(gaze_root))
    }
    gaze_videos = [
        (path.relative_to(gaze_root).with_suffix("").as_posix(), path)
        for path in request.gaze_root_index.videos
        if gaze_root
    ]
    map_videos = deduplicate_paths(gaze_videos, summary)
    for clip_id, source in sources.items():
        assert source.video
        directories = [gaze_root / clip_id / "maps", gaze_root / clip_id] if gaze_root else []
        directories += [source.video.with_name("maps")] if source.video.name == "images" else []
        candidates = [*filter(Path.is_dir, directories), map_videos.get(clip_id)]
        source.maps = next((path for path in candidates if path and not source.video.is_relative_to(path)), None)
        source.align_maps_by_time = source.video.is_file()
    tables = request.annotations or _find_default_table(request.root)
    apply_annotation_tables(sources.values(), tables, summary)
    if not tables:
        summary.notes.append(f"The clips have no captions: {request.root} has no annotations.csv (see --annotations).")
    for clip_id, source in sources.items():
        if tables and not (source.annotations.get("cause") or source.annotations.get("collision")):
            summary.clip_warnings["the clip has no caption"][clip_id] = ""
    return list(sources.values())


def _find_default_table(root: Path) -> list[Path]:
    candidates = [path for path in sorted(root.iterdir()) if path.stem.lower() in _TABLE_STEMS]
    tables = [path for path in candidates if path.suffix.lower() in (".csv", ".tsv", ".xlsx")]
    if len(tables) > 1:
        raise InputError(f"{root} has both {tables[0].name} and {tables[1].name}. Pass one or both as --annotations.")
    return tables


IMPORTER = Importer(
    find_sources,
    "Clips are video files or directories of numbered images. Their maps are <id>/maps/ or <id>.mp4 below --gaze-root.",
    ("first-map", "fps"),
)
