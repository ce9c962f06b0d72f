"""The importer of DR(eye)VE: 74 runs from a roof camera, with the original gaze maps or SCOUT's corrected samples."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from drivegaze.formats.clip_ids import normalize_name
from drivegaze.importers.annotation_overrides import apply_annotation_tables
from drivegaze.importers.base import ClipSource, ImportedSamples, Importer, ImportRequest
from drivegaze.importers.directory_index import DirectoryIndex, deduplicate_paths
from drivegaze.importers.summary import ImportExclusionReason, ImportSummary
from drivegaze.tables import find_table_header, iter_column_batches, normalize_column_name, read_lines
from drivegaze.utils.errors import InputError

_HEIGHT, _WIDTH, _FPS, _NUM_FRAMES = 1080, 1920, 25.0, 7500
_LAST_TRAINING_RUN, _VAL_FRAMES = 37, range(3500, 4000)
_SCOUT_COLUMNS = ("frame_gar", "x_gar", "y_gar", "event_type", "loc")
"""The suffix "gar" denotes the Garmin roof camera."""


def find_sources(request: ImportRequest, summary: ImportSummary) -> list[ClipSource]:
    """Return a source for each run that has gaze maps or a SCOUT file."""
    videos = _find_runs(request.root_index, "video_garmin", "frames", summary)
    maps = _find_runs(request.root_index, "video_saliency", "saliency_fix", summary)
    maps |= _find_runs(request.gaze_root_index, "video_saliency", "saliency_fix", summary)
    scout_files = _find_scout_files(request.gaze_root_index if request.gaze_root else request.root_index, summary)
    if maps and scout_files and not request.gaze_root:
        summary.notes.append("The original maps were used. For SCOUT's samples, pass their directory as --gaze-root.")
        scout_files = {}
    if not maps and not scout_files and request.root_index.find_files(r"etg_samples\.txt"):
        summary.notes.append("etg_samples.txt is not read: its gaze is in the glasses' camera, not the roof camera.")
    for run_id in sorted(maps.keys() - scout_files.keys()) if scout_files else ():
        summary.clip_warnings["the original maps are used, because SCOUT's file is missing"][run_id] = ""
    run_ids = maps.keys() | scout_files.keys()
    without_gaze = {run_id: path for run_id, path in videos.items() if run_id not in run_ids}
    summary.exclude_clips(ImportExclusionReason.MISSING_GAZE, without_gaze)
    design_files = [path for path in request.annotations if "design" in path.name.lower()]
    design: dict[str, dict[str, str]] = {}
    for path in design_files or request.root_index.find_files(r".*design\.txt"):
        design |= _read_design(path)
    sources = []
    for run_id in run_ids:
        conditions = dict(design.get(run_id, {}))
        split = "train" if int(run_id) <= _LAST_TRAINING_RUN else "test"
        source = ClipSource(
            run_id, size=(_HEIGHT, _WIDTH), fps=_FPS, video=videos.get(run_id), has_strict_numbering=True
        )
        source.val_frames = _VAL_FRAMES if request.val_clips else range(0)
        source.subject = conditions.pop("driver", f"run{run_id}")  # each run has one driver
        source.annotations = {"source": "DR(eye)VE", "split": split, **conditions}
        if run_id in scout_files:
            source.samples_path, source.read_samples = scout_files[run_id], read_corrected_gaze
        else:
            source.maps = maps[run_id]
        sources.append(source)
    if not request.val_clips and any(source.annotations["split"] == "train" for source in sources):
        summary.notes.append(
            "The official validation set is frames 3500 to 3999 of each training run: see --val-clips."
        )
    apply_annotation_tables(sources, [path for path in request.annotations if path not in design_files], summary)
    return sources


def _parse_run_id(name: str) -> str | None:
    return f"{int(name):02}" if re.fullmatch(r"\d{1,2}", name) else None


def _find_runs(index: DirectoryIndex, video_stem: str, directory_name: str, summary: ImportSummary) -> dict[str, Path]:
    """Return each run's video file by run id, or else the directory of images that was extracted from it."""
    directories = (path for path in index.image_directories if path.name.lower() == directory_name)
    videos = (path for path in index.videos if path.stem.lower() == video_stem)
    runs: dict[str, Path] = {}
    for paths in (directories, videos):
        runs |= deduplicate_paths(((_parse_run_id(path.parent.name), path) for path in paths), summary)
    return runs


def _find_scout_files(index: DirectoryIndex, summary: ImportSummary) -> dict[str, Path]:
    """Return the gaze files by run id. SCOUT's repository has files of the same names outside `gaze_data`."""
    files = index.find_files(r"\d{1,2}\.txt")
    files = [path for path in files if path.parent.name.lower() == "gaze_data"] or files
    return deduplicate_paths(((_parse_run_id(path.stem), path) for path in files), summary)


def _read_design(path: Path) -> dict[str, dict[str, str]]:
    """Read the conditions by run id from a table without a header: run, light, weather, scene, driver and split."""
    runs = {}
    for line in read_lines(path):
        cells = re.findall(r"\w+", line)
        if len(cells) >= 5 and (run_id := _parse_run_id(cells[0])):
            runs[run_id] = dict(zip(("light", "weather", "scene"), map(normalize_name, cells[1:]), strict=False))
            runs[run_id]["driver"] = cells[4]
    if not runs:
        raise InputError(f"{path} has no lines such as '01 Evening Sunny Countryside D8'. Download it again.")
    return runs


def _split_header(cells: list[str]) -> list[str]:
    """SCOUT's files are space-separated, so header detection returns their header as a single cell."""
    return cells[0].split() if len(cells) == 1 else cells


def read_corrected_gaze(path: Path) -> ImportedSamples:
    """Read a SCOUT file. Only fixations on the scene get a position; SCOUT clamps the others to the frame's edge."""
    expected = "the roof camera's frame_gar, X_gar and Y_gar, event_type and loc, as in SCOUT's corrected files"
    header = find_table_header(
        path, lambda row: set(_SCOUT_COLUMNS) <= set(map(normalize_column_name, _split_header(row))), expected
    )
    if len(header.column_names) == 1:
        header = replace(header, separator=" ", column_names=_split_header(header.column_names))
    keys = list(map(normalize_column_name, header.column_names))
    chunks = []
    for batch in iter_column_batches(header, {name: keys.index(name) for name in _SCOUT_COLUMNS}, notes=[]):
        if batch.is_truncated:
            raise InputError(f"{path} is truncated. Download it again.")
        batch = batch.filter_rows(~batch.find_blank_rows())
        frames, x, y = (batch.parse_numbers(name, max_value=10_000) for name in _SCOUT_COLUMNS[:3])
        if (is_invalid := ~((frames >= 0) & (frames < 2**31) & (frames % 1 == 0))).any():
            raise batch.make_error(
                int(is_invalid.argmax()), "frame_gar", f"{frames[is_invalid][0]} is not a frame index."
            )
        is_fixation = batch.match_rows("event_type", lambda text: text.lower() == "fixation")
        is_on_scene = is_fixation & batch.match_rows("loc", lambda text: text.lower() == "scene")
        chunks.append([frames, np.where(is_on_scene, x, np.nan), y, is_fixation])
    if not any(len(chunk[0]) for chunk in chunks):
        raise InputError(f"{path} has a header but no rows.")
    frames, x, y, is_fixation = map(np.concatenate, zip(*chunks, strict=True))
    x, y = (x - 1) / _WIDTH, (y - 1) / _HEIGHT  # MATLAB's pixel coordinates are 1-based
    return ImportedSamples(frames.astype(np.int64), x, y, is_fixation, _NUM_FRAMES, is_time_ordered=True)


IMPORTER = Importer(
    find_sources,
    "DR(eye)VE has 01/video_garmin.avi and 01/video_saliency.avi, or 01/frames/ and 01/saliency_fix/, and SCOUT has "
    "gaze_data/01.txt, and so on to 74.",
    ("first-map", "sigma", "window", "val-clips"),
    sigma_px_at_width=(60, _WIDTH),
)
