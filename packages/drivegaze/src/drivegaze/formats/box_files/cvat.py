"""The reader of CVAT's XML format 1.1, for video and for images. JAAD and PIE are distributed in it."""

from collections import defaultdict
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from drivegaze.formats.box_files.base import BOX_DTYPE, MAX_FILE_MB, Box, ClipBoxes, parse_causal_flag
from drivegaze.utils.errors import InputError, format_count
from drivegaze.utils.files import check_file_size

_OTHER_SHAPES = ("polygon", "polyline", "points", "ellipse", "cuboid", "mask", "skeleton")


class _TreeBuilderWithoutDoctype(ElementTree.TreeBuilder):
    """Rejects a document type declaration, which is the only place where entities can be defined."""

    def doctype(self, name: str, public_id: str, system_id: str) -> None:
        raise ElementTree.ParseError("it has a DOCTYPE, which CVAT does not write")


def read_cvat(path: Path, notes: list[str]) -> list[ClipBoxes]:
    """Read the export of one CVAT task or job. Boxes marked `outside` end a track, and are not returned."""
    check_file_size(path, MAX_FILE_MB, "a CVAT file")
    try:
        root = ElementTree.parse(path, ElementTree.XMLParser(target=_TreeBuilderWithoutDoctype())).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{path} is not valid CVAT XML: {error}.") from None
    if root.tag != "annotations":
        raise InputError(f"{path} is not CVAT XML: its root element is <{root.tag}>, expected <annotations>.")
    if len(root.findall("meta//task")) > 1:
        raise InputError(f"{path} is the export of a project with several tasks. Export each task separately.")
    if shape_count := sum(element.tag in _OTHER_SHAPES for element in root.iterfind("*/*")):
        notes.append(f"{path}: skipped {format_count(shape_count, 'shape')} other than boxes.")
    try:
        return [_parse_task(path, root)]
    except KeyError as error:
        raise InputError(f"{path} has a box or image without the attribute {error}.") from None
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path} has an invalid value: {error}") from None


def _parse_task(path: Path, root: Element) -> ClipBoxes:
    boxes, images = [], root.findall("image")
    for index, track in enumerate(root.iterfind("track")):
        # JAAD's tracks have no id, and name each pedestrian in an attribute of its boxes.
        object_id = track.get("id") or track.findtext("box/attribute[@name='id']") or str(index)
        boxes += [
            _parse_box(box, int(box.attrib["frame"]), object_id.strip(), track.get("label", ""))
            for box in track.iterfind("box")
            if box.get("outside") != "1"
        ]
    for image in images:
        boxes += [_parse_box(box, int(image.attrib["id"]), "", box.get("label", "")) for box in image.iterfind("box")]
    dimensions: dict[str, str] = defaultdict(str, images[0].attrib if images else {})
    dimensions |= {element.tag: element.text or "" for element in root.iterfind("meta//original_size/*")}
    size = (int(dimensions["height"]), int(dimensions["width"])) if dimensions["width"] else None
    source = PureWindowsPath(root.findtext("meta//source") or "").name
    names = [path.stem, source, root.findtext("meta//task/name") or ""]
    rows = np.array(boxes, BOX_DTYPE)
    annotated_frames = None
    if step := int((root.findtext("meta//frame_filter") or "").removeprefix("step=") or 0):
        first, last = (int(rows["frame"].min()), int(rows["frame"].max())) if len(rows) else (0, 0)
        annotated_frames = np.arange(first, min(last, 2**24) + 1, step)
    return ClipBoxes(path, list(filter(None, names)), rows, size=size, annotated_frames=annotated_frames)


def _parse_box(box: Element, frame: int, object_id: str, kind: str) -> Box:
    x0, y0, x1, y1 = (float(box.attrib[name]) for name in ("xtl", "ytl", "xbr", "ybr"))
    if rotation := np.radians(float(box.get("rotation", 0))):  # the axis-aligned box around the rotated one
        cos, sin, width, height = abs(np.cos(rotation)), abs(np.sin(rotation)), x1 - x0, y1 - y0
        growth_x, growth_y = (width * (cos - 1) + height * sin) / 2, (height * (cos - 1) + width * sin) / 2
        x0, y0, x1, y1 = x0 - growth_x, y0 - growth_y, x1 + growth_x, y1 + growth_y
    flags = (child.text for child in box if child.get("name", "").lower() == "causal")
    return Box(frame, object_id, kind.strip(), parse_causal_flag(next(flags, None)), x0, y0, x1, y1)
