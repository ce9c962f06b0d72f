"""`drivegaze add-boxes`: storing bounding boxes and tracks in a dataset."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike as OsPathLike
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from drivegaze.dataset import schema
from drivegaze.dataset.box_alignment import UNKNOWN_KIND, BoxReadOptions, ClipNameResolver, read_aligned_boxes
from drivegaze.dataset.box_store import SORT_KEYS, write_updated_boxes
from drivegaze.dataset.reader import Dataset
from drivegaze.dataset.writer import edit_dataset
from drivegaze.formats.box_files.base import format_object_id, parse_causal_flag
from drivegaze.tables import iter_rows
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.utils.files import PathLike, write_atomically
from drivegaze.utils.sizes import SizeArgument, resolve_size


@dataclass(frozen=True)
class AddBoxesSummary:
    """The result of `add_boxes`. The counts are those of the entire dataset afterward."""

    dataset: Path
    changed_clips: list[str]
    """The ids of the clips whose boxes changed."""
    clip_count: int
    box_count: int
    notes: list[str]
    """Messages about the boxes that were skipped, linked into tracks or interpolated."""

    def __str__(self) -> str:
        status = (
            f"{self.dataset}: changed the boxes of {format_count(len(self.changed_clips), 'clip')}. It has "
            f"{format_count(self.box_count, 'box', 'boxes')} in {format_count(self.clip_count, 'clip')}."
        )
        return "\n".join([*self.notes, status])


@check_argument_types
def add_boxes(
    dataset: PathLike,
    boxes: PathLike | Sequence[PathLike] = (),
    *,
    causal: PathLike | Mapping[str, str | int] | None = None,
    clip_id: str | None = None,
    size: SizeArgument | None = None,
    first_frame: int | None = None,
    skip_unknown: bool = False,
    overwrite: bool = False,
) -> AddBoxesSummary:
    """Store bounding boxes in a dataset. The update is atomic, and adding the same file again changes nothing.

    Args:
        dataset: The directory of a built or imported dataset.
        boxes: One or more files: boxes tables, CVAT `.xml`, MOT `.txt` or COCO `.json`.
        causal: The causal objects, as a table with the columns `clip_id` and `object`, or as a mapping from clip id to
            object id. The other objects of those clips become non-causal. By default, the files' flags are used.
        clip_id: The clip that the files describe. Defaults to the clips that they name.
        size: The (height, width) of the frames on which boxes in pixels were drawn. Defaults to the size that a file
            states, and otherwise to the clip's.
        first_frame: The number by which the files refer to a clip's first frame. The default depends on the format.
        skip_unknown: Whether to skip the boxes of clips that the dataset does not have. By default, they are an error.
        overwrite: Whether the files replace all stored boxes of their clips. By default, their objects are added, and
            a stored object with the same id but other boxes is an error.

    Returns:
        The clips that changed, the dataset's counts, and notes.
    """
    paths = list_paths(boxes)
    if not paths and causal is None:
        raise InputError("Specify at least one file of boxes, or --causal.")
    if first_frame is not None and not 0 <= first_frame < 2**31:
        raise InputError(f"--first-frame must be from 0 to {2**31 - 1:,}, got {first_frame}.")
    options = BoxReadOptions(clip_id, None if size is None else resolve_size(size, "size"), first_frame, skip_unknown)
    with edit_dataset(Path(dataset)) as (source, _):
        store, aligned = source.box_store, read_aligned_boxes(source, paths, options)
        causal_ids = {} if causal is None else _read_causal_ids(source, causal, skip_unknown)
        changed_boxes, unlabeled_ids = {}, []
        for key in sorted({*aligned.by_clip, *causal_ids}):
            merged = stored = store.read_clip_boxes(key)
            if (added := aligned.by_clip.pop(key, None)) is not None:
                merged = _merge_boxes(key, schema.CLIP_BOXES.empty_table() if overwrite else stored, added)
            if key in causal_ids:
                if unknown_ids := causal_ids[key] - set(object_ids := merged["object"].unique().to_pylist()):
                    raise InputError(
                        f"--causal names the object {format_truncated_list(sorted(unknown_ids))} of the clip '{key}', "
                        f"whose objects are: {format_truncated_list(object_ids, 10) or 'none'}."
                    )
                merged = _set_causal(merged, pc.is_in(merged["object"], pa.array(causal_ids[key], pa.string())))
            if not pc.any(merged["causal"]).as_py():
                unlabeled_ids.append(key)
            if not merged.equals(stored):
                changed_boxes[key] = merged
        if changed_boxes:
            with write_atomically(source.path / schema.BOXES_FILE, durable=True) as temporary_path:
                write_updated_boxes(store, changed_boxes, temporary_path)
        row_ranges = source.box_store.rows_by_clip.values()
    if unlabeled_ids:
        aligned.notes.append(f"No object is causal in {format_truncated_list(unlabeled_ids)}. Name them with --causal.")
    return AddBoxesSummary(
        Path(dataset), list(changed_boxes), len(row_ranges), sum(map(len, row_ranges)), aligned.notes
    )


def list_paths(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    """Return one path or a sequence of paths as a list."""
    return [Path(paths)] if isinstance(paths, str | OsPathLike) else list(map(Path, paths))


def _merge_boxes(clip_id: str, stored: pa.Table, added: pa.Table) -> pa.Table:
    """Return the union of a clip's boxes. An added object without a kind or causal flag keeps the stored one."""
    is_replaced = pc.is_in(stored["object"], added["object"].unique())
    replaced = stored.filter(is_replaced)
    replacements = added.filter(pc.is_in(added["object"], replaced["object"].unique()))
    geometry_columns = [name for name in stored.column_names if name not in ("kind", "causal")]
    if not replaced.select(geometry_columns).equals(replacements.select(geometry_columns)):
        raise InputError(
            f"The clip '{clip_id}' already has other boxes for at least one of the objects "
            f"{format_truncated_list(replaced['object'].unique().to_pylist())}. Give the new objects other ids, or "
            "pass --overwrite to replace all boxes of the clips in these files."
        )
    was_causal = pc.is_in(added["object"], replaced["object"].filter(replaced["causal"]).unique())
    added = _set_causal(added, pc.coalesce(added["causal"], was_causal))
    stored_kinds = replaced["kind"].take(pc.index_in(added["object"], replaced["object"]))
    kinds = pc.if_else(pc.equal(added["kind"], UNKNOWN_KIND), pc.coalesce(stored_kinds, added["kind"]), added["kind"])
    added = added.set_column(added.column_names.index("kind"), "kind", kinds)
    return pa.concat_tables([stored.filter(pc.invert(is_replaced)), added]).sort_by(SORT_KEYS)


def _set_causal(boxes: pa.Table, flags: pa.ChunkedArray) -> pa.Table:
    return boxes.set_column(boxes.column_names.index("causal"), "causal", flags)


def _read_causal_ids(
    dataset: Dataset, causal: PathLike | Mapping[str, str | int], skip_unknown: bool
) -> dict[str, set[str]]:
    """Return the ids of the causal objects by clip id."""
    if isinstance(causal, Mapping):
        source, pairs = Path("causal"), [(str(name), str(object_id)) for name, object_id in causal.items()]
    else:
        source = Path(causal)
        pairs = [
            (row.cells["clip_id"], row.cells["object"])
            for row in iter_rows(source, ("clip_id", "object"))
            if parse_causal_flag(row.get_text("causal")) is not False
        ]
    resolver, object_ids = ClipNameResolver(dataset), defaultdict(set)
    for name, object_id in pairs:
        if clip_id := resolver.resolve_name(name, source):
            object_ids[clip_id].add(format_object_id(object_id))
        elif not skip_unknown:
            raise InputError(f"{source} names the clip '{name}', which {dataset.path} does not have.")
    return dict(object_ids)
