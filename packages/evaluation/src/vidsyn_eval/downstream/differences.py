"""Writing the difference maps of generated videos, and scoring them against the causal entity's boxes."""

import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np

from drivegaze.formats.boxes import BoxTable, rasterize_boxes, read_boxes
from drivegaze.formats.clip_ids import ClipIdResolver
from drivegaze.formats.generated_videos import (
    get_real_window_source,
    read_entries_with_sources,
    write_png_sequence,
    write_real_window,
)
from drivegaze.formats.manifest import GeneratedVideo
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.error_collection import map_collecting_errors
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.utils.files import PathLike, compute_digest, lock_output_directory, write_text
from drivegaze.video import count_frames, iter_frames, read_video_info
from vidsyn_eval.inputs.windows import get_unpadded_size
from vidsyn_eval.metrics.differences import difference_maps, difference_metrics, mass_on_region
from vidsyn_eval.metrics.intervals import Score
from vidsyn_eval.scorers.aggregation import PAIRED_INTERVAL

logger = logging.getLogger(__name__)

_COMMAND = "vidsyn-eval differences"
_DEFINITIONS = {
    "entity_mass": "per cent of a difference map's sum inside the causal entity's box; mean over frames, then videos",
    "entity_mass_chance": "per cent of the picture that the box covers, in the same frames",
    "entity_mass_above_chance": "the first less the second, in points",
}
"""The `definition` of each metric's protocol. These are stored values."""

_EntriesByName = dict[str, GeneratedVideo]


@check_argument_types
def score_differences(
    videos: PathLike, out: PathLike | None = None, *, boxes: PathLike | None = None
) -> dict[str, Score]:
    """Compute the difference maps between generated videos and their sources, and write them, score them, or both.

    Args:
        videos: An output directory of `vidsyn edit` or `vidsyn n2a`.
        out: The directory for the maps, which are written as `<video>/000000.png`. By default, none are written.
        boxes: The path of a table of the causal entity's boxes in the source clips (see `data_specs/boxes.md`).

    Returns:
        `entity_mass` and `entity_mass_chance` in percent, and `entity_mass_above_chance` in percentage points. The
        result is empty without `boxes`.
    """
    if out is None and boxes is None:
        raise InputError("Specify --out to write the maps, --boxes to score them, or both.")
    directory = Path(videos)
    all_entries = read_entries_with_sources(directory, ["edit", "n2a"])
    if any(entry.context_frames for entry in all_entries.values()):
        raise InputError(f"{directory} contains videos of `n2a --continue`, which have no source frames to subtract.")
    entries = _filter_missing_sources(directory, all_entries)
    table = None if boxes is None else _read_causal_boxes(Path(boxes), entries)
    frame_boxes = {
        name: table.get_frame_boxes(entry.clip_id, entry.source_frames or ())
        for name, entry in entries.items()
        if table
    }

    def process_video(name: str) -> tuple[float, float] | None:
        maps = _compute_video_maps(directory, entries[name])
        if out is not None:
            write_png_sequence(Path(out, name), maps)
        return mass_on_region(maps, rasterize_boxes(frame_boxes[name], maps.shape[1:3])) if table else None

    with nullcontext() if out is None else _lock_maps_directory(Path(out), entries):
        results = map_collecting_errors(process_video, list(entries), "Computing differences")
    if table is None:
        return {}
    percentages = {name: result for name, result in zip(entries, results, strict=True) if result}
    if not percentages:
        raise InputError(f"No video in {directory} differs from its source in a frame that has a box in {boxes}.")
    if names := format_truncated_list(name for name in entries if name not in percentages):
        logger.warning(f"Skipped videos that have no frame with both a box and a difference: {names}.")
    scored_entries = [entries[name] for name in percentages]
    groups = [entry.clip_id or "" for entry in scored_entries]
    protocol = {
        "interval": "95%, jackknife over source clips",
        "boxes": compute_digest([frame_boxes[name] for name in percentages]),
        "counts": {
            "source_clips": len(set(groups)),
            "seen_in_training": sum(entry.seen_in_training for entry in scored_entries),
            "regions_given": sum(bool(entry.region and entry.region.given) for entry in scored_entries),
            "videos_left_out": len(all_entries) - len(scored_entries),
        },
    }
    overrides = {"entity_mass_above_chance": {"interval": PAIRED_INTERVAL}}
    return {
        name: Score(*estimate, len(groups), {"definition": _DEFINITIONS[name]} | protocol | overrides.get(name, {}))
        for name, estimate in difference_metrics(list(percentages.values()), groups).items()
    }


def _filter_missing_sources(directory: Path, entries: _EntriesByName) -> _EntriesByName:
    """Return the `entries` whose source exists, and warn about the rest."""
    usable = {name: entry for name, entry in entries.items() if get_real_window_source(directory, entry).exists()}
    paths = format_truncated_list(dict.fromkeys(entries[name].source for name in entries if name not in usable), 3)
    if not usable:
        raise InputError(f"All sources of {directory} are missing: {paths}. Restore them, or correct its manifest.")
    if paths:
        logger.warning(f"Skipped the videos whose sources are missing: {paths}.")
    return usable


def _read_causal_boxes(path: Path, entries: _EntriesByName) -> BoxTable:
    clip_ids = sorted({entry.clip_id or "" for entry in entries.values()})
    boxes = read_boxes(path, ClipIdResolver(clip_ids))
    if not any(any(boxes.get_frame_boxes(entry.clip_id, entry.source_frames or ())) for entry in entries.values()):
        examples = format_truncated_list(clip_ids, 3)
        raise InputError(f"{path} has no causal box in the source frames of any video. Expected rows for {examples}.")
    return boxes


def _compute_video_maps(directory: Path, entry: GeneratedVideo) -> np.ndarray:
    """Return the uint8 difference maps (frames, height, width) of one video, without the encoder's padding."""
    path = directory / entry.video
    if (count := count_frames(path)) != (expected_count := len(entry.source_frames or ())):
        raise InputError(f"{path} has {format_count(count, 'frame')}, but its manifest entry lists {expected_count}.")
    # The source is encoded like the video, so that the encoder's chroma loss does not count as an edit.
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_real_window(directory, entry, source_path := Path(temporary_directory, "real.mp4"))
        maps = np.stack(list(map(difference_maps, iter_frames(source_path), iter_frames(path), strict=True)))
    mask_directory = directory / entry.region.masks if entry.region else None
    height, width = get_unpadded_size(read_video_info(path), mask_directory) or maps.shape[1:]
    return maps[:, :height, :width]


@contextmanager
def _lock_maps_directory(directory: Path, entries: _EntriesByName) -> Iterator[None]:
    """Lock the output `directory`, and reject it if stale maps would remain and be mistaken for those of `entries`."""
    with lock_output_directory(directory, _COMMAND) as state_directory:
        state_path = state_directory / "frames.json"
        previous_counts = json.loads(state_path.read_bytes()) if state_path.exists() else {}
        frame_counts = {name: len(entry.source_frames or ()) for name, entry in entries.items()}
        stale_names = [name for name, count in previous_counts.items() if count > frame_counts.get(name, 0)]
        if names := format_truncated_list((name for name in stale_names if (directory / name).exists()), 3):
            raise InputError(f"{directory} contains the maps of other videos: {names}. Specify a new --out.")
        write_text(state_path, json.dumps(frame_counts))
        yield
