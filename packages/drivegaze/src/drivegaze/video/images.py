"""Reading and resizing single images, and listing the images of a frame directory."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path

import cv2
import numpy as np

from drivegaze.utils.errors import InputError

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff"})
Size = tuple[int, int]
"""(height, width) in pixels."""
MAX_CACHED_CLIPS = 1 << 15
"""The capacity of per-clip caches. It exceeds MM-AU's clip count, so a shuffled loader lists each directory once.

A cached frame name occupies about 10 bytes.
"""
_JPEG_REDUCTIONS = {8: cv2.IMREAD_REDUCED_COLOR_8, 4: cv2.IMREAD_REDUCED_COLOR_4, 2: cv2.IMREAD_REDUCED_COLOR_2}
_NUMBER_PATTERN = re.compile(r"\d{1,15}")
_DIGITS_TO_ZERO = str.maketrans("123456789", "000000000")


def resize_image(image: np.ndarray, size: Size) -> np.ndarray:
    """Resize `image` to `size`, by area averaging when downscaling and by bilinear interpolation otherwise."""
    if image.shape[:2] == size:
        return image
    is_downscale = size[0] * size[1] < image.shape[0] * image.shape[1]
    return cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA if is_downscale else cv2.INTER_LINEAR)


def resize_image_fast(image: np.ndarray, size: Size) -> np.ndarray:
    """Approximate `resize_image` at least three times faster, using OpenCV's fast paths: halving and bilinear."""
    if image.shape[0] <= size[0] or image.shape[1] <= size[1]:
        return resize_image(image, size)
    # Bilinear interpolation aliases unless it reduces a side by less than a third.
    while image.shape[0] > 3 * size[0] or image.shape[1] > 3 * size[1]:
        sides = zip(image.shape, size, strict=False)
        height, width = (side // 2 if side > 3 * target_side else side for side, target_side in sides)
        image = resize_image(image, (height, width))
    return resize_image(cv2.resize(image, (2 * size[1], 2 * size[0])), size)


def select_image_names(file_names: Iterable[str]) -> list[str]:
    """Return the image files among `file_names`, except hidden ones, in natural order: 2.png precedes 10.png."""
    names = [name for name in file_names if name[0] != "." and name[name.rfind(".") :].lower() in IMAGE_SUFFIXES]
    if len(set("/".join(names).translate(_DIGITS_TO_ZERO).split("/"))) == 1:  # zero-padded names need no sort key
        return sorted(names)
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))


def list_image_names(directory: Path) -> list[str]:
    """Return the names of the image files in `directory`, in natural order."""
    return select_image_names(os.listdir(directory))  # noqa: PTH208 - a Path for each of 2M frames is slow


@lru_cache(maxsize=MAX_CACHED_CLIPS)
def get_frame_names(directory: Path, *_cache_key: int) -> np.ndarray:
    """Return the validated image names of a frame `directory` as a bytes array. Call it with `*get_cache_key(path)`."""
    names = list_image_names(directory)
    if not names:
        raise InputError(f"{directory} contains no images.")
    _check_numbering(directory, names)
    return np.array(os.fsencode("/".join(names)).split(b"/"))


def _check_numbering(directory: Path, names: list[str]) -> None:
    """Raise InputError if the sorted `names` show a missing or duplicate frame, which would shift all later frames."""
    stems = [name[: name.rfind(".")] for name in names]
    if len(set(stems)) < len(stems):
        duplicate_stem, _ = Counter(stems).most_common(1)[0]
        duplicates = " and ".join(name for name, stem in zip(names, stems, strict=True) if stem == duplicate_stem)
        raise InputError(f"{directory}: {duplicates} are the same frame. Keep one image for each frame.")
    counter = _find_frame_counter(stems)
    if len(counter) < 3 or counter.max() < 0:
        return
    if counter.min() < 0:
        raise InputError(f"{directory}: {names[counter.argmin()]} has no frame number. Move it out of the directory.")
    steps = np.diff(counter)
    median_step = np.sort(steps)[(len(steps) - 1) // 2]
    if median_step == 1:
        is_irregular = steps != 1
    else:
        # The numbers are timestamps or have a stride. A much larger step is a carry, as from 125959 to 130000.
        is_irregular = (steps == 0) | ((steps > 1.5 * median_step) & (steps < 20 * median_step))
    if is_irregular.any():
        index = int(is_irregular.argmax())
        raise InputError(f"{directory}: {names[index + 1]} follows {names[index]}. Restore or remove that frame.")


def _find_frame_counter(stems: list[str]) -> np.ndarray:
    """Return the frame number in each of `stems`, or -1 if it has none.

    If the names contain several numeric fields, the field with the most distinct values is the frame number.
    """
    numbers = [_NUMBER_PATTERN.findall(stem) for stem in stems]
    fields = [*zip_longest(*numbers), *zip_longest(*map(reversed, numbers))]
    counter = max(fields, key=lambda field: len(set(field)), default=())
    return np.array([int(number or -1) for number in counter], np.int64)


def read_rgb_image(path: Path) -> np.ndarray:
    """Read an image file as uint8 RGB (height, width, 3)."""
    return cv2.cvtColor(decode_image(path, cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB)


def decode_image(path: Path, flags: int) -> np.ndarray:
    """Decode an image file with OpenCV's `IMREAD_` `flags`. Color channels are in BGR order."""
    data = np.fromfile(path, np.uint8)  # cv2.imread cannot open non-ASCII paths on Windows
    image = cv2.imdecode(data, flags) if len(data) else None
    if image is None:
        raise InputError(f"{path} is not a readable image.")
    return image


def read_downscaled_image(path: Path, size: Size, source_size: Size) -> np.ndarray:
    """Read an image of `source_size` as uint8 RGB of `size`, decoding a JPEG file at reduced resolution if possible.

    The reduced size must be at least `size`. The reduction factor must divide both sides, to avoid a shift.
    """
    usable_flags = (
        flags
        for factor, flags in (_JPEG_REDUCTIONS if path.suffix.lower() in (".jpg", ".jpeg") else {}).items()
        if all(side % factor == 0 and side // factor >= target for side, target in zip(source_size, size, strict=True))
    )
    return cv2.cvtColor(
        resize_image_fast(decode_image(path, next(usable_flags, cv2.IMREAD_COLOR)), size), cv2.COLOR_BGR2RGB
    )
