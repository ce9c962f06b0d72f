"""The workbooks and `<type>/<video>/{images,maps,fixation}` directories shared by MM-AU, Drive-Gaze and DADA-2000."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from drivegaze.dataset.mmau_annotations import extract_annotations, get_subset_name, is_mmau_workbook, read_type_names
from drivegaze.dataset.mmau_workbook import read_workbook
from drivegaze.importers.base import ClipSource, ImportRequest
from drivegaze.importers.directory_index import DirectoryIndex, deduplicate_paths
from drivegaze.importers.summary import ImportSummary

_FRAME_SIZES = {"CAP": (720, 1280), "DADA": (660, 1584)}
_WORKBOOK_PATTERN = r"(cap|dada).*\.(xls[xm]?|ods)"


def _create_source(clip_id: str) -> ClipSource:
    subset = get_subset_name(clip_id)
    annotations, is_dada = {"source": subset, "accident_type": clip_id.partition("/")[0]}, subset == "DADA"
    fps = 30.0 if is_dada else None
    return ClipSource(
        clip_id, annotations, size=_FRAME_SIZES[subset], fps=fps, has_strict_numbering=True, has_one_based_maps=is_dada
    )


def load_workbooks(request: ImportRequest, summary: ImportSummary) -> tuple[dict[str, ClipSource], list[Path]]:
    """Return the workbooks' clips by id, and the `--annotations` files that are not workbooks.

    A workbook in `--annotations` takes precedence over one below the root.
    """
    explicit_paths = [path for path in request.annotations if is_mmau_workbook(path)]
    # A file with the published name is always read, so that a failed download is an error and not a missing workbook.
    candidates = request.root_index.find_files(_WORKBOOK_PATTERN)
    root_paths = [
        path for path in candidates if path.stem.lower().endswith("_text_annotations") or is_mmau_workbook(path)
    ]
    paths_by_subset: dict[str, Path] = {}
    clips = []
    for path in dict.fromkeys(map(Path.resolve, explicit_paths + root_paths)):
        workbook_clips = read_workbook(path)
        if (first_path := paths_by_subset.setdefault(get_subset_name(workbook_clips[0].clip_id), path)) == path:
            clips += workbook_clips
        else:
            summary.notes.append(f"{path} was skipped, because {first_path} describes the same subset of MM-AU.")
    type_names = {key: name for path in paths_by_subset.values() for key, name in read_type_names(path).items()}
    if clips and not type_names:
        summary.notes.append("Prompts have no collision clause without CAP's workbook. Pass it as --annotations.")
    sources = {}
    for clip in clips:
        source = sources[clip.clip_id] = _create_source(clip.clip_id)
        source.annotations = extract_annotations(clip, type_names.get(clip.accident_type))
        source.num_frames = clip.num_frames
    return sources, [path for path in request.annotations if path not in explicit_paths]


def _parse_clip_id(directory: Path) -> str | None:
    """Return an id such as `11/003380` for a clip's `directory`. DADA's script creates symlinks such as `train/001`."""
    if directory.name.isdecimal() and not directory.parent.name.isdecimal():
        directory = directory.resolve()
    if not (directory.name.isdecimal() and directory.parent.name.isdecimal()):
        return None
    return f"{int(directory.parent.name)}/{directory.name}"


def iter_clip_paths(index: DirectoryIndex, name: str, include_flat: bool = False) -> Iterator[tuple[str | None, Path]]:
    """Yield (clip id or None, path) for each subdirectory `<type>/<video>/<name>`.

    With `include_flat`, also yield `<type>/<video>` itself if it contains images, and video files at that path.
    """
    yield from ((_parse_clip_id(path.parent), path) for path in index.image_directories if path.name.lower() == name)
    if include_flat:
        yield from ((_parse_clip_id(path), path) for path in index.image_directories)
        yield from ((_parse_clip_id(path.with_suffix("")), path) for path in index.videos)


def add_gaze(
    sources: dict[str, ClipSource],
    request: ImportRequest,
    summary: ImportSummary,
    map_videos: Iterable[tuple[str, Path]] = (),
) -> None:
    """Add maps and fixation masks to `sources`, preferring `--gaze-root`, then the root, and then `map_videos`."""
    maps = dict(map_videos) | deduplicate_paths(iter_clip_paths(request.root_index, "maps"), summary)
    has_separate_root = request.gaze_root is not None and not request.root.is_relative_to(request.gaze_root)
    videos = {source.video for source in sources.values()}
    candidates = iter_clip_paths(request.gaze_root_index, "maps", include_flat=has_separate_root)
    maps |= deduplicate_paths(((clip_id, path) for clip_id, path in candidates if path not in videos), summary)
    indexes = request.root_index, request.gaze_root_index
    masks = {path.parent: path for index in indexes for _, path in iter_clip_paths(index, "fixation")}
    for clip_id, path in maps.items():
        source = sources.setdefault(clip_id, _create_source(clip_id))
        source.maps, source.fixations = path, masks.get(path.parent)


def add_videos(sources: dict[str, ClipSource], videos: dict[str, Path]) -> None:
    """Set the video of each clip in `videos`, and create the sources that no workbook lists."""
    for clip_id, path in videos.items():
        sources.setdefault(clip_id, _create_source(clip_id)).video = path


def warn_unannotated(sources: dict[str, ClipSource], summary: ImportSummary) -> None:
    """Report the clips that are in no workbook. They have no `num_frames`, because only the workbooks provide it."""
    annotated_subsets = {get_subset_name(clip_id) for clip_id, source in sources.items() if source.num_frames}
    for clip_id, source in sources.items():
        if (subset := get_subset_name(clip_id)) not in annotated_subsets:
            summary.notes.append(f"{subset}'s clips have no texts without its workbook (see --annotations).")
        elif not source.num_frames:
            summary.clip_warnings["imported without annotations, because the workbook has no such clip"][clip_id] = ""
