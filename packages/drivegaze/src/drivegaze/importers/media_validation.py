"""Validating a clip's files in a worker process, so that corrupt data fails at import and not during training."""

import os
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from drivegaze.dataset.footage import read_footage_columns
from drivegaze.dataset.schema import MAX_FRAMES
from drivegaze.gaze.maps import MAX_SIDE_PX
from drivegaze.importers.base import ClipSource, ImportedSamples
from drivegaze.importers.summary import ImportExclusionReason
from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.video import Size, VideoInfo, iter_frames, read_video_info
from drivegaze.video.images import list_image_names

_JPEG_START_OF_SCAN, _JPEG_END, _PNG_END = b"\xff\xda", b"\xff\xd9", b"IEND\xaeB`\x82"
_NUMBERED_NAME = re.compile(r"(.*?)(\d{1,9})(\D*\.\w+)")
_DECODE_SIZE = (16, 16)


@dataclass(frozen=True)
class ImageSequence:
    """A directory of numbered gaze maps or fixation masks."""

    directory: Path
    name_format: tuple[str, int, str]
    """The prefix of the file names, the minimum digit count of their numbers, and their suffix."""
    min_number: int
    max_number: int
    readable_numbers: np.ndarray
    """The file numbers of the readable images."""
    size: Size
    num_bytes: int

    def get_path(self, file_number: int) -> Path:
        """Return the path of the image `file_number`, which may not exist."""
        prefix, digit_count, suffix = self.name_format
        return self.directory / f"{prefix}{file_number:0{digit_count}}{suffix}"


@dataclass
class ValidatedMedia:
    """The properties of one clip's video and gaze files."""

    video: VideoInfo | None = None
    footage_columns: dict[str, Any] = field(default_factory=dict)
    first_frame_number: int = 1
    """The file number of the first frame, if the source has strict numbering."""
    maps: ImageSequence | VideoInfo | None = None
    fixations: ImageSequence | str | None = None
    """The fixation masks, or the error message if they cannot be used."""
    samples: ImportedSamples | None = None
    failure: tuple[ImportExclusionReason, str] | None = None
    """The reason and the error message, if the clip must be excluded."""


def validate_media(source: ClipSource, decode_all: bool) -> ValidatedMedia:
    """Validate the files of `source`. Only the first and last frame and map are decoded, unless `decode_all`."""
    media, reason = ValidatedMedia(), ImportExclusionReason.UNREADABLE_VIDEO
    try:
        if source.video:
            if source.has_strict_numbering and source.video.is_dir():
                media.first_frame_number = _validate_frame_numbers(source.video)
            media.video = _validate_video(source.video, decode_all)
            media.footage_columns = read_footage_columns(source.video)
        reason = ImportExclusionReason.UNREADABLE_GAZE
        if source.samples_path and source.read_samples:
            media.samples = source.read_samples(source.samples_path)
        elif source.maps:
            media.maps = (_validate_images if source.maps.is_dir() else _validate_video)(source.maps, decode_all)
    except (InputError, OSError, cv2.error) as error:
        return ValidatedMedia(failure=(reason, str(error)))
    try:
        if source.fixations and media.maps:
            media.fixations = _validate_images(source.fixations, decode_all)
    except (InputError, OSError, cv2.error) as error:
        media.fixations = str(error)
    return media


def _validate_video(path: Path, decode_all: bool) -> VideoInfo:
    if path.is_dir():
        if names := [name for name in list_image_names(path) if not _get_size_if_complete(f"{path}/{name}")]:
            raise InputError(f"{path}: empty or truncated: {format_truncated_list(names)}. Extract or download again.")
    elif _is_container_truncated(path):
        raise InputError(f"{path} is truncated. Download it again.")
    info = read_video_info(path)
    if info.num_frames > MAX_FRAMES or max(info.width, info.height) > MAX_SIDE_PX:
        raise InputError(
            f"{path} (length {info.num_frames:,}, size {info.width}x{info.height}) exceeds the limit of "
            f"{MAX_FRAMES:,} frames or {MAX_SIDE_PX:,} pixels per side."
        )
    for _ in iter_frames(path, None if decode_all else [info.num_frames - 1], _DECODE_SIZE):
        pass
    return info


def _validate_frame_numbers(directory: Path) -> int:
    """Return the first file number: 1, or 0 as some extraction tools write. Another start or a gap means data loss."""
    names = list_image_names(directory)
    numbers = [int(match[2]) if (match := _NUMBERED_NAME.fullmatch(name)) else None for name in names]
    first_number = 0 if numbers[:1] == [0] else 1
    for expected, (actual, name) in enumerate(zip(numbers, names, strict=True), first_number):
        if actual != expected:
            raise InputError(f"{directory}: expected frame {expected}, found {name}. Restore or remove that frame.")
    return first_number


def _validate_images(directory: Path, decode_all: bool) -> ImageSequence:
    matches = [match for name in list_image_names(directory) if (match := _NUMBERED_NAME.fullmatch(name))]
    if not matches:
        raise InputError(f"{directory} contains no numbered images.")
    (prefix, suffix), _ = Counter((match[1], match[3]) for match in matches).most_common(1)[0]
    matches = [match for match in matches if (match[1], match[3]) == (prefix, suffix)]
    digit_count = min(len(match[2]) for match in matches)
    matches = [match for match in matches if len(match[2]) == digit_count or match[2] >= "1"]  # no extra leading zeros
    paths = {int(match[2]): f"{directory}/{match[0]}" for match in matches}
    byte_counts = {number: count for number, path in paths.items() if (count := _get_size_if_complete(path))}
    sizes = {}
    for number in list(byte_counts) if decode_all else {*list(byte_counts)[:1], *list(byte_counts)[-1:]}:
        if (image := cv2.imdecode(np.fromfile(paths[number], np.uint8), cv2.IMREAD_GRAYSCALE)) is None:
            del byte_counts[number]
        else:
            sizes[image.shape[0], image.shape[1]] = number
    if len(sizes) != 1:
        examples = format_truncated_list(f"{width}x{height} (file {index})" for (height, width), index in sizes.items())
        raise InputError(f"{directory} contains " + (f"several sizes: {examples}." if sizes else "no readable images."))
    name_format, readable, (size,) = (prefix, digit_count, suffix), np.array(list(byte_counts), np.int32), sizes
    return ImageSequence(directory, name_format, min(paths), max(paths), readable, size, sum(byte_counts.values()))


def _get_size_if_complete(path: str) -> int:
    """Return an image file's size in bytes, or 0 if it is truncated. Decoders may silently pad such an image."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - 8, 0))
            if file.read(8).endswith((_JPEG_END, _PNG_END)):
                return size
            file.seek(0)
            data = file.readall()
    except OSError:
        return 0
    if data.startswith(b"\xff\xd8"):  # some cameras append data after the end marker
        return size * (data.rfind(_JPEG_END) > data.rfind(_JPEG_START_OF_SCAN) > 0)
    if data.startswith(b"\x89PNG"):
        return size * (_PNG_END in data)
    if path.lower().endswith((".jpg", ".jpeg", ".png")):  # another format with this suffix, or not an image
        return size * cv2.haveImageReader(path)
    return size


def _is_container_truncated(path: Path) -> bool:
    """Return whether an MP4's or AVI's last chunk is shorter than declared. Players treat that as a shorter video."""
    file_size, offset = path.stat().st_size, 0
    with path.open("rb") as file:
        while offset < file_size:
            file.seek(offset)
            header = file.read(16)
            if header[:4] == b"RIFF":
                length = 8 + int.from_bytes(header[4:8], "little")
            elif header[4:8] in (b"ftyp", b"moov", b"mdat", b"free", b"wide", b"moof", b"uuid"):
                length = int.from_bytes(header[8:] if header[:4] == b"\0\0\0\1" else header[:4], "big")
            else:
                return False
            if length < 8 or length == 8 + 0xFFFFFFFF:  # the file was written as a stream, and declares no length
                return False
            offset += length
    return offset > file_size
