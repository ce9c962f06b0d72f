"""The prompt and provenance of each video, read from a manifest or a prompts table."""

import posixpath
import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path

from drivegaze.formats.clip_ids import derive_clip_id
from drivegaze.formats.manifest import GeneratedVideo
from drivegaze.formats.prompts import (
    find_entities,
    find_main_entity,
    get_collision_clause,
    get_entity_category,
    get_swap_group,
)
from drivegaze.tables import TableRow, read_rows
from drivegaze.utils.errors import format_truncated_list
from vidsyn_eval.settings import MAX_FPS, MIN_FPS

REQUIRED_COLUMNS = ("video", "prompt")


@dataclass(frozen=True)
class VideoMetadata:
    """The metadata of one video. `data_specs/manifest.md` and `data_specs/prompts.md` define most fields."""

    prompt: str | None = None
    entity: str | None = None
    clip_id: str | None = None
    source: Path | None = None
    source_entry: GeneratedVideo | None = None
    """The manifest entry that `source` comes from, which is used to detect that the file has been replaced."""
    source_frames: list[int] | None = None
    """The source's frame index for each frame of the video. If only the first is known, `start_frame` holds it."""
    start_frame: int | None = None
    seen_in_training: bool = False
    made_by_vidsyn: bool = False
    source_prompt: str | None = None
    group: str | None = None
    mask: Path | None = None
    """The mask that the prompts table specifies, independently of the editor."""
    editor_mask: Path | None = None
    """The mask to which a local edit was restricted, from the manifest."""
    region_from_gaze: bool = False
    protocol: str | None = None
    task: str | None = None
    fps: float | None = None
    """The rate at which the frames sample the scene, if the table overrides the file's rate."""

    @property
    def has_provenance(self) -> bool:
        """Whether the source clip's id or file is known."""
        return bool(self.clip_id or self.source)

    @property
    def old_entity(self) -> str | None:
        """The road user that the edit replaces: the one that only `source_prompt` names, else its main one."""
        return _find_exclusive_entity(self.source_prompt, self.prompt) or find_main_entity(self.source_prompt or "")

    @property
    def new_entity(self) -> str | None:
        """The requested noun: `entity`, else the road user that only `prompt` names, else its main one.

        It is None if the edit replaces a road user with an unknown noun, since the remaining ones are not the target.
        """
        if noun := self.entity or _find_exclusive_entity(self.prompt, self.source_prompt):
            return noun
        return None if _find_exclusive_entity(self.source_prompt, self.prompt) else find_main_entity(self.prompt or "")


def infer_group(metadata: VideoMetadata) -> str | None:
    """Return the recorded group, else the paper's name for the entity swap, else "OLD to NEW"."""
    old, new = metadata.old_entity, metadata.new_entity
    if metadata.group or metadata.task == "n2a" or not old or not new:
        return metadata.group
    new = get_entity_category(new) or new.lower()
    return None if old == new else get_swap_group(old, new) or f"{old} to {new}"


def _find_exclusive_entity(prompt: str | None, other_prompt: str | None) -> str | None:
    """Return the first road user that `prompt` names and `other_prompt` does not, searching the collision first."""
    texts = prompt or "", other_prompt or ""
    clauses = get_collision_clause(texts[0]), get_collision_clause(texts[1])
    nouns = (
        noun for text, other in (clauses, texts) for noun in find_entities(text) if noun not in find_entities(other)
    )
    return next(nouns, None)


def _normalize_text(text: str) -> str:
    """Replace no-break spaces and full-width letters, which would prevent matching "resulting in" or a noun."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def convert_manifest_entry(entry: GeneratedVideo, directory: Path) -> VideoMetadata:
    """Return the metadata in an `entry` of the manifest in `directory`."""
    if entry.context_frames:  # No source frame corresponds to a generated frame of a continuation.
        entry = entry.model_copy(update={"source": None})
    return VideoMetadata(
        prompt=_normalize_text(entry.prompt),
        entity=entry.entity,
        clip_id=entry.clip_id,
        source=Path(entry.source) if entry.source else None,
        source_entry=entry,
        source_frames=entry.source_frames,
        seen_in_training=entry.seen_in_training,
        made_by_vidsyn=True,
        source_prompt=_normalize_text(entry.source_prompt or "") or None,
        group=entry.group,
        editor_mask=directory / entry.region.masks if entry.region else None,
        region_from_gaze=entry.region is not None and entry.region.origin == "gaze",
        protocol=entry.protocol,
        task=entry.task,
    )


def apply_prompts_table(metadata_by_name: dict[str, VideoMetadata], path: Path) -> dict[str, VideoMetadata]:
    """Return a copy of `metadata_by_name` in which the prompts table at `path` overrides the existing values."""
    updated, line_by_name = dict(metadata_by_name), dict[str, int]()
    for row in read_rows(path, REQUIRED_COLUMNS):
        video_path = posixpath.normpath(row.cells["video"].replace("\\", "/"))
        name = video_path if video_path in updated else derive_clip_id(video_path)
        if name not in updated:
            raise row.make_error(
                f"there is no video '{row.cells['video']}'. Expected a path relative to the videos' directory, "
                f"which contains {format_truncated_list(updated)}."
            )
        if line_by_name.setdefault(name, row.line) != row.line:
            raise row.make_error(f"video '{name}' is also on line {line_by_name[name]}. Keep one row per video.")
        entity = _normalize_text(row.cells.get("entity", "")).rstrip(".") or None
        metadata = replace(updated[name], prompt=_normalize_text(row.cells["prompt"]), entity=entity)
        if (clip_id := row.get_text("clip_id")) and clip_id != metadata.clip_id:
            metadata = replace(
                metadata, clip_id=clip_id, source=None, source_entry=None, source_frames=None, seen_in_training=False
            )
        if (start_frame := row.parse_index("start_frame")) is not None:
            metadata = replace(metadata, source_frames=None, start_frame=start_frame)
        if source := _read_path(row, "source"):
            metadata = replace(metadata, source=source, source_entry=None)
        updated[name] = replace(
            metadata,
            mask=_read_path(row, "mask"),
            fps=_read_fps(row),
            source_prompt=_normalize_text(row.get_text("source_prompt") or "") or metadata.source_prompt,
            group=row.get_text("group") or metadata.group,
        )
    return updated


def _read_fps(row: TableRow) -> float | None:
    if (fps := row.parse_number("fps")) is not None and not MIN_FPS <= fps <= MAX_FPS:
        raise row.make_error(f"fps must be from {MIN_FPS} to {MAX_FPS}, got {fps:g}.")
    return fps


def _read_path(row: TableRow, column: str) -> Path | None:
    if (text := row.get_text(column)) is None:
        return None
    path = row.path.parent / text.replace("\\", "/")
    if not path.exists():
        raise row.make_error(
            f"{column} {path} does not exist. Expected a path that is absolute or relative to the table."
        )
    return path
