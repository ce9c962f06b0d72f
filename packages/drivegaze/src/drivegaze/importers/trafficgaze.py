"""The importer of TrafficGaze and DrFixD-rainy: 16 videos each, with per-frame fixations pooled over all subjects."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from drivegaze.dataset.schema import MAX_FRAMES
from drivegaze.importers.annotation_overrides import apply_annotation_tables
from drivegaze.importers.base import SPLIT_ALIASES, ClipSource, ImportedSamples, Importer, ImportRequest
from drivegaze.importers.directory_index import deduplicate_paths
from drivegaze.importers.summary import ImportExclusionReason, ImportSummary
from drivegaze.tables import read_lines
from drivegaze.tables.matlab import MAX_BYTES, load_variables
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import check_file_size

_HEIGHT, _WIDTH = 720, 1280
_SPLIT_FILE_PATTERN = r"(train|valid|test)\.json"
_MAX_UNLISTED_FRAMES = 30
"""The published split files omit the last few frames of each video."""


class _Release(NamedTuple):
    """A dataset that is published in this layout."""

    name: str
    held_out_splits: dict[str, str]
    """The split of each video that is not in `train`."""
    min_frame_counts: dict[str, int]
    """The minimum frame count of each video that identifies the release, by clip id."""


_RELEASES = (
    _Release(
        "TrafficGaze",
        {"02": "val", "12": "val", "04": "test", "07": "test", "09": "test", "14": "test"},
        {"01": 2890},
    ),
    _Release(
        "DrFixD-rainy",
        {"02": "val", "14": "val", "04": "test", "07": "test", "09": "test", "13": "test"},
        {"04": 3775, "13": 4579, "14": 4431, "16": 4311},
    ),
)


def find_sources(request: ImportRequest, summary: ImportSummary) -> list[ClipSource]:
    """Return a source for each fixdata file, with its video or frame directory if that was downloaded."""
    index = request.root_index
    mat_files = (request.gaze_root_index if request.gaze_root else index).find_files(r"fixdata\d+\.mat")
    gaze_files = deduplicate_paths(((_parse_clip_id(path.stem), path) for path in mat_files), summary)
    directories = ((_parse_clip_id(path.name), path) for path in index.image_directories if path.name.isdecimal())
    videos = deduplicate_paths(((_parse_clip_id(path.stem), path) for path in index.videos), summary)
    videos |= deduplicate_paths(directories, summary)
    without_gaze = {clip_id: path for clip_id, path in videos.items() if clip_id not in gaze_files}
    summary.exclude_clips(ImportExclusionReason.MISSING_GAZE, without_gaze)
    release = _detect_release(gaze_files)
    splits = (dict.fromkeys(gaze_files, "train") | release.held_out_splits) if release else {}
    splits |= _read_splits(
        [*index.find_files(_SPLIT_FILE_PATTERN), *request.gaze_root_index.find_files(_SPLIT_FILE_PATTERN)]
    )
    sources = [
        ClipSource(
            clip_id,
            {"source": release.name if release else None, "split": splits.get(clip_id)},
            size=(_HEIGHT, _WIDTH),
            video=videos.get(clip_id),
            has_strict_numbering=True,
            samples_path=path,
            read_samples=read_fixations,
        )
        for clip_id, path in gaze_files.items()
    ]
    apply_annotation_tables(sources, request.annotations, summary)
    summary.clip_warnings[
        "the clip has no split, because the files are not recognized as TrafficGaze or DrFixD-rainy and no train.json, "
        "valid.json or test.json lists it (see `drivegaze split`)"
    ] |= {source.clip_id: "" for source in sources if not source.annotations["split"]}
    return sources


def _detect_release(gaze_files: dict[str, Path]) -> _Release | None:
    """Return the one release whose video lengths these files have. File names are the same in all releases."""
    matches = []
    for release in _RELEASES:
        extra_frame_counts = [
            frame_count - min_frame_count
            for clip_id, min_frame_count in release.min_frame_counts.items()
            if clip_id in gaze_files and (frame_count := _count_frames(gaze_files[clip_id]))
        ]
        if extra_frame_counts and all(0 <= count <= _MAX_UNLISTED_FRAMES for count in extra_frame_counts):
            matches.append(release)
    return matches[0] if len(matches) == 1 else None


def _count_frames(path: Path) -> int:
    """Return the number of frames in a fixdata file, or 0 if it is unreadable, which media validation reports later."""
    try:
        return read_fixations(path).num_frames
    except InputError:
        return 0


def _parse_clip_id(name: str) -> str | None:
    match = re.fullmatch(r"\D*(\d{1,2})", name)
    return f"{int(match[1]):02}" if match else None


def _read_splits(paths: list[Path]) -> dict[str, str]:
    """Return the split by clip id. Despite their suffix, the files are not JSON: each line is a quoted frame path."""
    splits: dict[str, str] = {}
    for path in paths:
        for clip_id in set(re.findall(r"(\d\d)[/\\]+\d+\.\w+", "".join(read_lines(path)))):
            if splits.setdefault(clip_id, split := SPLIT_ALIASES[path.stem.lower()]) != split:
                raise InputError(f"{path}: video {clip_id} is also in {splits[clip_id]}, but must be in one split.")
    return splits


def read_fixations(path: Path) -> ImportedSamples:
    """Read a fixdata file: a MATLAB cell array with one cell per frame, whose rows are (video, frame, x, y)."""
    content = check_file_size(path, MAX_BYTES >> 20, "a fixdata file").read_bytes()
    try:
        cells = load_variables(content, ["fixdata"])["fixdata"].ravel()
        if not 0 < len(cells) <= MAX_FRAMES:
            raise ValueError(f"expected 1 to {MAX_FRAMES:,} cells, got {len(cells):,}")
        x, y = np.concatenate([cell[:, 2:4] for cell in cells if cell.size]).astype(np.float64).T
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} has no readable cell array named fixdata ({error}). Download it again.") from None
    frames = np.repeat(np.arange(len(cells)), [len(cell) if cell.size else 0 for cell in cells])
    return ImportedSamples(frames, x / _WIDTH, y / _HEIGHT, np.isfinite(x + y), len(cells))


IMPORTER = Importer(
    find_sources,
    "TrafficGaze has fixdata/fixdata1.mat and trafficframe/01/000001.jpg, and so on to 16.",
    ("fps", "sigma", "window"),
    sigma_px_at_width=(40, _WIDTH),
)
