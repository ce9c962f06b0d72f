"""The reader of COCO detection JSON whose images are the frames of clips, as in MM-AU."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from drivegaze.formats.box_files.base import BOX_DTYPE, MAX_FILE_MB, Box, ClipBoxes, format_object_id, parse_causal_flag
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import check_file_size

_FILE_NAME_PATTERN = re.compile(r"(?P<prefix>.*?)(?:frame)?[_ -]?(?P<frame>\d+)(?:\.[a-z]\w*)?", re.IGNORECASE)
_TRACK_KEYS = ("track_id", "instance_id")


def read_coco(path: Path) -> list[ClipBoxes]:
    """Read a COCO file. Each image's `file_name` consists of its clip's name, followed by its frame number."""
    check_file_size(path, MAX_FILE_MB, "a COCO file")
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not (
        isinstance(document, dict) and all(isinstance(document.get(key), list) for key in ("images", "annotations"))
    ):
        raise InputError(f"{path} is not COCO JSON: expected an object with the lists `images` and `annotations`.")
    return _CocoParser(path).parse_document(document)


class _CocoParser:
    """Groups a document's boxes by clip name and image size."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._kinds: dict[object, str] = {}
        self._images: dict[object, tuple[int, list[Box]]] = {}
        self._groups = defaultdict[tuple[str, int, int], tuple[list[int], list[Box]]](lambda: ([], []))

    def parse_document(self, document: dict[str, Any]) -> list[ClipBoxes]:
        parsers = {"categories": self._add_category, "images": self._add_image, "annotations": self._add_annotation}
        location = "categories"
        try:
            for key, add_entry in parsers.items():
                entries = document.get(key) or []
                for index, entry in enumerate(entries):
                    location, entries[index] = f"{key}[{index}]", None  # releases the entry's memory
                    add_entry(entry)
            location = "a frame number or coordinate"
            return [
                ClipBoxes(
                    self._path,
                    [name] if name else [self._path.stem],
                    np.array(boxes, BOX_DTYPE),
                    size=(height, width) if width else None,
                    first_frame=None,
                    annotated_frames=np.array(frames, np.int64),
                )
                for (name, height, width), (frames, boxes) in self._groups.items()
            ]
        except KeyError as error:
            raise InputError(f"{self._path}: {location} has no {error}.") from None
        except (TypeError, ValueError, AttributeError, OverflowError) as error:
            raise InputError(f"{self._path}: {location} is invalid: {error}") from None

    def _add_category(self, category: dict[str, Any]) -> None:
        self._kinds[category["id"]] = str(category["name"] or "").strip()

    def _add_image(self, image: dict[str, Any]) -> None:
        if not (match := _FILE_NAME_PATTERN.fullmatch(image["file_name"].replace("\\", "/"))):
            raise InputError(f"file_name '{image['file_name']}' does not end with a frame number.")
        if image["id"] in self._images:
            raise InputError(f"an earlier image also has the id {image['id']!r}.")
        name = match["prefix"].rstrip("/_ -").removesuffix("/img1")
        frames, boxes = self._groups[name, int(image.get("height") or 0), int(image.get("width") or 0)]
        frames.append(int(match["frame"]))
        self._images[image["id"]] = (frames[-1], boxes)

    def _add_annotation(self, annotation: dict[str, Any]) -> None:
        if (image := self._images.get(annotation["image_id"])) is None:
            raise InputError(f"no image has the id {annotation['image_id']!r}.")
        if not isinstance(bbox := annotation["bbox"], list) or len(bbox) != 4:
            raise InputError(f"bbox must be [left, top, width, height], got {bbox!r:.80}.")
        left, top, width, height = map(float, bbox)
        values = annotation | (annotation.get("attributes") or {})
        track_id = next((values[key] for key in _TRACK_KEYS if values.get(key) not in (None, -1)), "")
        category_id = annotation["category_id"]
        kind = self._kinds.get(category_id) or f"class {category_id}"
        causal, (frame, boxes) = parse_causal_flag(values.get("causal")), image
        boxes.append(Box(frame, format_object_id(track_id), kind, causal, left, top, left + width, top + height))
