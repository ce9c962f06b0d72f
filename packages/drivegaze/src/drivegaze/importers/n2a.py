"""The importer of `vidsyn n2a` (normal-to-accident) output, as pairs of a generated accident and its real source."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from drivegaze.dataset.reader import Dataset, is_dataset
from drivegaze.dataset.schema import CLIP_BOXES
from drivegaze.formats.boxes import CORNER_COLUMNS
from drivegaze.formats.generated_labels import ENTITY_OBJECT_ID, iter_entity_boxes
from drivegaze.formats.generated_videos import get_real_window_source, read_entries_with_sources, write_real_window
from drivegaze.formats.manifest import REJECTION_TEXTS, GeneratedVideo
from drivegaze.formats.prompts import CAUSAL_CONNECTOR
from drivegaze.importers.annotation_overrides import apply_annotation_tables
from drivegaze.importers.base import ClipSource, Importer, ImportRequest
from drivegaze.importers.summary import ImportExclusionReason, ImportSummary
from drivegaze.utils.errors import InputError, format_truncated_list

_INHERITED_COLUMNS = ("split", "weather", "light", "scene")
"""The annotations that both clips of a pair copy from the original clip, from which the accident was generated."""
_UNCHECKED_TEXT = "only the videos of `n2a --insert` and `n2a --continue` are checked"


def find_sources(request: ImportRequest, summary: ImportSummary) -> list[ClipSource]:
    """Return an accident clip and a normal clip for each verified video whose source window has no accident."""
    entries = read_entries_with_sources(request.root, ["n2a"])
    originals = _load_original_clips({entry.clip_id or "" for entry in entries.values()}, request.annotations, summary)
    sources = []
    for name, entry in entries.items():
        original = originals[entry.clip_id or ""]
        if original.video and not Path(entry.source or "").exists():
            entry = entry.model_copy(update={"source": str(original.video)})
        key_frames = map(original.annotations.get, ("abnormal_frame", "collision_frame"))
        onset_frame = min((frame for frame in key_frames if frame is not None), default=None)
        if not (entry.verified or request.unverified):
            detail = REJECTION_TEXTS[entry.rejection] if entry.rejection else _UNCHECKED_TEXT
            summary.exclude_clips(ImportExclusionReason.UNVERIFIED, {name: f"{detail[0].upper()}{detail[1:]}."})
        elif entry.context_frames and not entry.normal:
            detail = f"{entry.clip_id} has too little normal driving for a normal clip of this continuation's length."
            summary.exclude_clips(ImportExclusionReason.SUBCLIP_FAILED, {name: detail})
        elif not entry.normal and not get_real_window_source(request.root, entry).exists():
            detail = f"{entry.source} does not exist. If it was moved, pass its dataset as --annotations."
            summary.exclude_clips(ImportExclusionReason.MISSING_SOURCE, {name: detail})
        elif onset_frame is not None and onset_frame <= (last_frame := max(entry.real_frames)):
            detail = f"It ends on frame {last_frame:,} of {entry.clip_id}, whose accident begins on {onset_frame:,}."
            summary.exclude_clips(ImportExclusionReason.SOURCE_HAS_ACCIDENT, {name: detail})
        else:
            sources += _create_pair(request.root, name, entry, original.annotations)
    if not request.annotations:
        summary.notes.append("All pairs are in `train`. For the sources' splits, pass their dataset as --annotations.")
    return sources


def _create_pair(root: Path, name: str, entry: GeneratedVideo, annotations: dict[str, Any]) -> list[ClipSource]:
    """A directory from an earlier release has no normal clips, so they are cut from the sources."""
    shared = {column: annotations.get(column) for column in _INHERITED_COLUMNS}
    shared |= {"source": "n2a", "source_clip": entry.clip_id, "synthetic": False}
    cause, _, collision = entry.prompt.rpartition(f", {CAUSAL_CONNECTOR} ")
    collision_frame = len(entry.real_frames) - 1 if entry.collision_frame is None else entry.collision_frame
    accident_labels: dict[str, Any] = {"cause": cause or None, "collision": collision, "entity": entry.entity}
    accident_labels |= {"collision_frame": collision_frame, "synthetic": True}
    accident = ClipSource(f"{name}/accident", shared | accident_labels, video=root / entry.video)
    normal = ClipSource(f"{name}/normal", shared, paired_clip_id=accident.clip_id)
    accident.paired_clip_id, accident.boxes = normal.clip_id, _create_boxes(entry)
    if entry.normal:
        normal.video = root / entry.normal
    else:
        normal.write_subclip = partial(write_real_window, root, entry)
    return [accident, normal]


def _create_boxes(entry: GeneratedVideo) -> pa.Table | None:
    labels = {"object": ENTITY_OBJECT_ID, "kind": entry.entity, "causal": True}
    rows = [
        {"frame": frame, **labels, **dict(zip(CORNER_COLUMNS, box, strict=True))}
        for frame, box in iter_entity_boxes(entry)
    ]
    return pa.Table.from_pylist(rows, CLIP_BOXES) if rows else None


def _load_original_clips(clip_ids: set[str], paths: Sequence[Path], summary: ImportSummary) -> dict[str, ClipSource]:
    """Look up `clip_ids` in the datasets or tables at `paths`. All pairs from one clip inherit its split."""
    originals = {clip_id: ClipSource(clip_id, {} if paths else {"split": "train"}) for clip_id in sorted(clip_ids)}
    for path in paths:
        if not is_dataset(path):
            # A table may list many clips that no pair was generated from. A separate summary discards those exclusions.
            apply_annotation_tables(originals.values(), [path], ImportSummary(summary.dataset, notes=summary.notes))
            continue
        dataset = Dataset(path)
        if not (clips := [dataset[clip_id] for clip_id in originals if clip_id in dataset]):
            examples = format_truncated_list(originals, 3)
            raise InputError(f"{path} contains none of the source clips, such as {examples}. Specify their dataset.")
        originals |= {clip.clip_id: ClipSource(clip.clip_id, clip.record.to_row(), video=clip.video) for clip in clips}
    if missing := format_truncated_list(clip_id for clip_id, source in originals.items() if not source.annotations):
        summary.notes.append(f"Source clips that are missing from --annotations have no split: {missing}.")
    return originals


IMPORTER = Importer(
    find_sources,
    "A pair needs a verified video of `vidsyn n2a`, and its normal clip or source.",
    ("unverified",),
    supports_gaze=False,
)
