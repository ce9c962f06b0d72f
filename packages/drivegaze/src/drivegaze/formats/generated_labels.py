"""The label files of a directory of generated accidents. Both are derived from the manifest's verified entries."""

import csv
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from drivegaze.formats.boxes import CORNER_COLUMNS
from drivegaze.formats.generated_videos import SYNTHETIC_VIDEO_COMMENT, format_png_name, write_png_sequence
from drivegaze.formats.manifest import Box, GeneratedVideo
from drivegaze.formats.prompts import ENTITY_NOUNS
from drivegaze.tables.values import escape_formula
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import compute_file_sha256, write_atomically, write_text
from drivegaze.video import iter_frames, read_video_info

BOXES_FILE, COCO_DIRECTORY = "boxes.csv", "coco"
_DIGESTS_FILE = "boxes.sha256"
ENTITY_OBJECT_ID = "generated"
"""The object id of the generated road user, in the boxes table and in an imported dataset."""


def iter_entity_boxes(entry: GeneratedVideo) -> Iterator[tuple[int, Box]]:
    """Yield the index and box of each frame in which a verified video's road user was found."""
    return ((frame, box) for frame, box in enumerate(entry.boxes or ()) if box and entry.verified)


def check_boxes_table(directory: Path, work_directory: Path) -> None:
    """Reject a `boxes.csv` that `write_boxes_table` did not write, and would replace."""
    path, digests_path = directory / BOXES_FILE, work_directory / _DIGESTS_FILE
    if path.exists() and not (digests_path.exists() and compute_file_sha256(path) in digests_path.read_text()):
        raise InputError(f"{path} was added or modified, and this command would replace it. Rename or delete it.")


def write_boxes_table(directory: Path, work_directory: Path, entries: Sequence[GeneratedVideo]) -> None:
    """Write `boxes.csv`, in which `clip_id` is the video's name without `.mp4`, and record its digest."""
    with write_atomically(directory / BOXES_FILE) as path:
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["clip_id", "frame", "object", "kind", "causal", *CORNER_COLUMNS, "tracked"])
            writer.writerows(row for entry in entries for row in _iter_rows(entry))
        with (work_directory / _DIGESTS_FILE).open("a") as file:
            file.write(f"{compute_file_sha256(path)}\n")


def _iter_rows(entry: GeneratedVideo) -> Iterator[list[object]]:
    clip_id, kind = escape_formula(entry.video.removesuffix(".mp4")), escape_formula(entry.entity)
    interpolated_frames = set(entry.interpolated_frames or ())
    for frame, box in iter_entity_boxes(entry):
        yield [clip_id, frame, ENTITY_OBJECT_ID, kind, 1, *box, int(frame not in interpolated_frames)]


def write_coco_dataset(directory: Path, entries: Sequence[GeneratedVideo]) -> None:
    """Write `coco/annotations.json`, and below `coco/images` the frames that are missing or outdated."""
    verified = [entry for entry in entries if entry.verified]
    # The standard categories have the same ids in every directory, so that datasets can be concatenated.
    category_names = list(dict.fromkeys([*ENTITY_NOUNS, *(entry.entity for entry in verified)]))
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for video_id, entry in enumerate(verified, 1):
        video, name = directory / entry.video, entry.video.removesuffix(".mp4")
        info, image_directory = read_video_info(video), directory / COCO_DIRECTORY / "images" / name
        last_image = image_directory / format_png_name(info.num_frames - 1)
        if not last_image.exists() or last_image.stat().st_mtime < video.stat().st_mtime:
            write_png_sequence(image_directory, iter_frames(video))
        for frame, (x0, y0, x1, y1) in iter_entity_boxes(entry):
            image_id, size = len(images) + 1, {"width": info.width, "height": info.height}
            location = {"file_name": f"{name}/{format_png_name(frame)}", "video_id": video_id, "frame_id": frame}
            images.append({"id": image_id, **location, **size})
            bbox = [x0 * info.width, y0 * info.height, (x1 - x0) * info.width, (y1 - y0) * info.height]
            annotations.append(
                {
                    "id": image_id,
                    "image_id": image_id,
                    "category_id": category_names.index(entry.entity) + 1,
                    "bbox": [round(value, 2) for value in bbox],
                    "area": round(bbox[2] * bbox[3], 2),
                    "iscrowd": 0,
                    "track_id": video_id,
                    "causal": True,
                }
            )
    categories = [{"id": index, "name": name} for index, name in enumerate(category_names, 1)]
    document = {"info": {"description": SYNTHETIC_VIDEO_COMMENT}, "categories": categories}
    text = json.dumps(document | {"images": images, "annotations": annotations})
    write_text(directory / COCO_DIRECTORY / "annotations.json", text)
