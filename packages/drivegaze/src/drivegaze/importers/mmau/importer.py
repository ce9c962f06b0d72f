"""The importer of MM-AU: the CAP and DADA subsets, with Drive-Gaze's maps, questions and training lists.

The questions are those of accident reason answering (ArA).
"""

import re
from collections.abc import Collection
from pathlib import Path

from drivegaze.importers.annotation_overrides import apply_annotation_tables
from drivegaze.importers.base import SPLIT_ALIASES, ClipSource, Importer, ImportRequest
from drivegaze.importers.directory_index import deduplicate_paths
from drivegaze.importers.mmau.layout import add_gaze, add_videos, iter_clip_paths, load_workbooks, warn_unannotated
from drivegaze.importers.mmau.lists import read_questions, read_training_list
from drivegaze.importers.summary import ImportExclusionReason, ImportSummary
from drivegaze.tables import NoHeaderError
from drivegaze.utils.errors import InputError

_QUESTION_FILE_PATTERN = rf"({'|'.join(SPLIT_ALIASES)})\.(csv|json)"
_TRAINING_LIST_PATTERN = r"(train_RPFD|training_sg2)\.txt"


def find_sources(request: ImportRequest, summary: ImportSummary) -> list[ClipSource]:
    """Return a source for each clip that is in a workbook or has frames or gaze maps on disk."""
    sources, other_files = load_workbooks(request, summary)
    add_videos(sources, deduplicate_paths(iter_clip_paths(request.root_index, "images", include_flat=True), summary))
    add_gaze(sources, request, summary)
    warn_unannotated(sources, summary)
    training_lists = [path for path in other_files if path.suffix.lower() == ".txt"]
    tables = [path for path in other_files if path not in training_lists]
    user_tables = _add_questions(sources, request, tables, summary)
    _add_training_lists(sources, training_lists or request.root_index.find_files(_TRAINING_LIST_PATTERN), summary)
    apply_annotation_tables(sources.values(), user_tables, summary)
    return list(sources.values())


def _add_questions(
    sources: dict[str, ClipSource], request: ImportRequest, tables: list[Path], summary: ImportSummary
) -> list[Path]:
    """Add questions and splits from files below the root and from `tables`. Return the tables without questions."""
    root_paths = [
        path for path in request.root_index.find_files(_QUESTION_FILE_PATTERN) if _is_ara_file(path, request.root)
    ]
    user_tables, splits = [], set()
    # Later files take precedence. CSV files come after JSON files, whose texts are lowercased.
    for path in [*sorted(root_paths, key=lambda path: path.suffix.lower() != ".json"), *tables]:
        try:
            questions = read_questions(path)
        except NoHeaderError:
            if path not in tables:
                raise
            user_tables.append(path)
            continue
        split = next(filter(None, map(SPLIT_ALIASES.get, re.findall("[a-z]+", path.stem.lower()))), None)
        if not split:
            raise InputError(f"The split of {path} is unknown. Rename it to train, val or test{path.suffix}.")
        splits.add(split)
        for clip_id in _filter_existing_ids(questions, sources, path, summary):
            sources[clip_id].annotations |= questions[clip_id] | {"split": split}
    for source in sources.values():
        if source.annotations["source"] == "DADA":
            source.annotations["split"] = "test"
        elif "train" not in splits:
            source.annotations.setdefault("split", "train")
    return user_tables


def _is_ara_file(path: Path, root: Path) -> bool:
    """Return whether `path` is in a location of ArA questions. MM-AU's detection labels have the same file names."""
    return (path.parent == root and path.suffix.lower() == ".csv") or path.parent.name.lower().startswith("ara")


def _add_training_lists(sources: dict[str, ClipSource], paths: list[Path], summary: ImportSummary) -> None:
    """Apply the lists' annotations. If there is any list, the `train` split consists of exactly the listed clips."""
    for source in sources.values() if paths else ():
        if source.annotations.get("split") == "train":
            source.annotations["split"] = None
    for path in paths:
        entries = read_training_list(path)
        for clip_id in _filter_existing_ids(entries, sources, path, summary):
            annotations, values = sources[clip_id].annotations, entries[clip_id] | {"split": "train"}
            if columns := [column for column, value in values.items() if annotations.get(column) not in (None, value)]:
                summary.clip_warnings["the training list overrides the workbook"][clip_id] = ", ".join(columns)
            annotations |= values


def _filter_existing_ids(
    clip_ids: Collection[str], sources: dict[str, ClipSource], path: Path, summary: ImportSummary
) -> list[str]:
    """Return the `clip_ids` that are in `sources`, and record the others, which `path` lists, as excluded."""
    missing = {clip_id: path for clip_id in clip_ids if clip_id not in sources}
    summary.exclude_clips(ImportExclusionReason.NOT_FOUND, missing)
    return [clip_id for clip_id in clip_ids if clip_id in sources]


IMPORTER = Importer(
    find_sources,
    "MM-AU has cap_text_annotations.xls, dada_text_annotations.xlsx and <type>/<video>/images/, and Drive-Gaze has "
    "<type>/<video>/maps/, at any depth.",
    ("first-map", "fps"),
)
