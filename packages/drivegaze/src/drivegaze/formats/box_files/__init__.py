"""Readers of bounding boxes in drivegaze's table, CVAT XML, MOT text and COCO JSON. See `data_specs/boxes.md`."""

from contextlib import suppress
from pathlib import Path

from drivegaze.formats.box_files.base import ClipBoxes
from drivegaze.formats.box_files.coco import read_coco
from drivegaze.formats.box_files.cvat import read_cvat
from drivegaze.formats.box_files.delimited import read_box_table, read_mot
from drivegaze.tables import NoHeaderError
from drivegaze.tables.header_detection import require_file

__all__ = ["ClipBoxes", "read_box_file"]


def read_box_file(path: Path, notes: list[str]) -> list[ClipBoxes]:
    """Read the file `path` in the format that its extension names, and append any warnings to `notes`."""
    require_file(path)
    suffix = path.suffix.lower()
    if suffix == ".xml":
        return read_cvat(path, notes)
    if suffix == ".json":
        return read_coco(path)
    if suffix != ".txt":
        return read_box_table(path, notes)
    with suppress(NoHeaderError):
        return read_box_table(path, notes)
    return read_mot(path) if path.stat().st_size else []
