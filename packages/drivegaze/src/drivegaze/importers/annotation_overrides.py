"""Applying the files that every importer accepts: the user's annotation tables, and the list of `--exclude`."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from drivegaze.dataset.annotations import make_no_match_error, read_annotations
from drivegaze.dataset.playlists import parse_fps_cell
from drivegaze.formats.clip_ids import ClipIdResolver, derive_clip_id
from drivegaze.importers.base import SPLIT_ALIASES, ClipSource
from drivegaze.importers.summary import ImportExclusionReason, ImportSummary
from drivegaze.tables import read_lines
from drivegaze.tables.header_detection import require_file
from drivegaze.utils.errors import InputError, format_truncated_list


def read_json(path: Path) -> Any:
    """Return the parsed contents of the JSON file `path`, or raise `InputError`."""
    require_file(path)
    try:
        return json.loads("".join(read_lines(path)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Download it again.") from None


def apply_annotation_tables(sources: Iterable[ClipSource], paths: Iterable[Path], summary: ImportSummary) -> None:
    """Override the annotations and frame rates of `sources`, in place, with tables in the `annotations.csv` format."""
    sources_by_id = {source.clip_id: source for source in sources}
    resolver = ClipIdResolver(sources_by_id)
    for path in paths if sources_by_id else ():
        annotations = read_annotations(path, summary.notes, extra_columns=["fps"])
        names_by_id: dict[str, str] = {}
        for name, (row, values) in annotations.items():
            if (clip_id := _resolve_clip_id(resolver, name, path)) is None:
                summary.exclude_clips(ImportExclusionReason.NOT_FOUND, {name: f"{path}, line {row.line}"})
                continue
            first_row, first_values = annotations[names_by_id.setdefault(clip_id, name)]
            if first_values != values:
                raise row.make_error(f"the clip '{clip_id}' is described differently on line {first_row.line}.")
            split = {"split": SPLIT_ALIASES[values["split"]]} if values.get("split") in SPLIT_ALIASES else {}
            sources_by_id[clip_id].annotations |= values | split
            if fps := parse_fps_cell(row, "fps"):
                sources_by_id[clip_id].fps = float(fps)
        if not names_by_id:
            raise make_no_match_error(path, annotations, sources_by_id)


def apply_exclusion_list(sources: list[ClipSource], path: Path, summary: ImportSummary) -> list[ClipSource]:
    """Return the `sources` not listed in `path`: one id per line, a JSON list, or JSON lists by directory name."""
    require_file(path)
    content = read_json(path) if path.suffix.lower() == ".json" else [line.strip() for line in read_lines(path)]
    ids_by_directory = content if isinstance(content, dict) else {"": content}
    if not all(isinstance(ids, list) for ids in ids_by_directory.values()):
        raise InputError(f'{path} must be a list of clip ids, or lists by directory, such as {{"training": [60, 83]}}.')
    names = [f"{directory}/{item}" for directory, ids in ids_by_directory.items() for item in ids if item != ""]
    names = [derive_clip_id(name.strip("/")) for name in names]
    resolver = ClipIdResolver(source.clip_id for source in sources)
    ids_by_name = {name: _resolve_clip_id(resolver, name, path) for name in names}
    excluded_ids = dict.fromkeys(filter(None, ids_by_name.values()), "")
    summary.exclude_clips(ImportExclusionReason.USER_EXCLUDED, excluded_ids)
    if unknown_names := [name for name, clip_id in ids_by_name.items() if not clip_id]:
        summary.notes.append(f"{path} lists clips that were not found: {format_truncated_list(unknown_names)}.")
    return [source for source in sources if source.clip_id not in excluded_ids]


def _resolve_clip_id(resolver: ClipIdResolver, name: str, path: Path) -> str | None:
    try:
        return resolver.resolve_name(name)
    except InputError:
        raise InputError(f"{path}: '{name}' could be several clips. Specify the full id, with directories.") from None
