"""Drawing heatmaps, gaze points, scanpaths, boxes and text on uint8 RGB images."""

import colorsys
import re
from collections.abc import Mapping
from functools import lru_cache

import cv2
import matplotlib
import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

from drivegaze.dataset.clip import Clip
from drivegaze.dataset.reader import Dataset
from drivegaze.video import Size, resize_image

Color = tuple[int, int, int]
WHITE, BLACK, BACKGROUND_COLOR = (255, 255, 255), (0, 0, 0), (58, 63, 72)
# Cool colors come first, because they contrast with the warm colors of the heatmap.
_PALETTE = "00d5ff 3ddc4a ff5fd2 3d6bff ffffff ffe119 9b4dff 0a8f82 ff3b30 b8ffd0 a5662b ffc2c2"
_SUBPIXEL_BITS = 4
_SUBPIXEL_SCALE = 1 << _SUBPIXEL_BITS
MAX_LABEL_LENGTH = 24


def assign_subject_colors(dataset: Dataset) -> dict[str, Color]:
    """Return a color for each subject. A code such as S003 keeps its color if subjects are added or removed."""
    colors = {}
    for index, subject in enumerate(dataset.subjects):
        is_code = not dataset.metadata.parameters.subject_names and re.fullmatch(r"S0*[1-9]\d{0,5}", subject)
        colors[subject] = _get_color(int(subject[1:]) - 1 if is_code else index)
    return colors


def _get_color(index: int) -> Color:
    palette = _PALETTE.split()
    if index < len(palette):
        red, green, blue = bytes.fromhex(palette[index])
    else:
        channels = colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.9 - index % 3 * 0.25, 1 - index % 2 * 0.3)
        red, green, blue = (round(255 * channel) for channel in channels)
    return red, green, blue


def fit_size(clip: Clip, max_size: Size) -> Size:
    """Return the largest size within `max_size` that has the clip's aspect ratio and even sides, as H.264 requires."""
    scale = min(max_size[0] / clip.height, max_size[1] / clip.width)
    height, width = (max(2, round(side * scale) // 2 * 2) for side in (clip.height, clip.width))
    return height, width


def create_background(size: Size) -> np.ndarray:
    """Return an image of `BACKGROUND_COLOR`, which is used for clips without a video."""
    return np.full((*size, 3), BACKGROUND_COLOR, np.uint8)


def quantize_map(image: np.ndarray, size: Size) -> np.ndarray:
    """Resize a finite map of any scale to uint8 `size` with a peak of 255. A negative minimum is subtracted first."""
    values = image.astype(np.float64)
    resized = resize_image(values - min(values.min(), 0), size)
    return np.rint(resized / (resized.max() or 1) * 255).astype(np.uint8)


def blend_heatmap(image: np.ndarray, gaze_map: np.ndarray) -> np.ndarray:
    """Return a copy of `image` blended with the uint8 `gaze_map`: transparent at 0, then red, and yellow at 255."""
    colors, opacities = _build_heatmap_tables()
    left, top, width, height = cv2.boundingRect(gaze_map)
    region, blended = np.s_[top : top + height, left : left + width], image.copy()
    if width:
        opacity, heatmap = cv2.LUT(gaze_map[region], opacities), cv2.applyColorMap(gaze_map[region], colors)
        blended[region] = cv2.blendLinear(heatmap, blended[region], opacity, 1 - opacity)
    return blended


@lru_cache(maxsize=1)
def _build_heatmap_tables() -> tuple[np.ndarray, np.ndarray]:
    """Return the lookup tables from a map's value to its color and to its opacity."""
    levels = np.linspace(0, 1, 256)
    colors = matplotlib.colormaps["inferno"](0.45 + 0.5 * levels, bytes=True)[:, None, :3]
    return np.ascontiguousarray(colors), (0.62 * np.minimum(1, 2.5 * levels) ** 0.7).astype(np.float32)


def draw_dot(image: np.ndarray, point: np.ndarray, radius_px: float, color: Color, outline_px: float = 0) -> None:
    """Draw a dot at `point`, (x, y) in fractions of the image. A black outline keeps it visible on any background."""
    center = _to_subpixels(point, image).tolist()
    for radius, fill in [(radius_px + outline_px, BLACK)] * (outline_px > 0) + [(radius_px, color)]:
        cv2.circle(image, center, round(radius * _SUBPIXEL_SCALE), fill, cv2.FILLED, cv2.LINE_AA, _SUBPIXEL_BITS)


def draw_scanpath(image: np.ndarray, points: np.ndarray, radii_px: np.ndarray, color: Color, line_px: float) -> None:
    """Connect `points` (count, 2), in fractions of the image, and circle the first `len(radii_px)` of them."""
    centers, thickness_px = _to_subpixels(points, image), max(1, round(line_px))
    for line_color, width_px in (BLACK, thickness_px + 1), (color, thickness_px):
        cv2.polylines(image, [centers], False, line_color, width_px, cv2.LINE_AA, _SUBPIXEL_BITS)
        for center, radius in zip(centers.tolist(), (radii_px * _SUBPIXEL_SCALE).tolist(), strict=False):
            cv2.circle(image, center, round(radius), line_color, width_px, cv2.LINE_AA, _SUBPIXEL_BITS)


def _to_subpixels(points: np.ndarray, image: np.ndarray) -> np.ndarray:
    return np.rint((points * image.shape[1::-1] - 0.5) * _SUBPIXEL_SCALE).astype(np.int32)


def draw_box(image: np.ndarray, corners: np.ndarray, color: Color, thickness_px: int) -> None:
    """Draw the box `corners`, (x0, y0, x1, y1) in fractions of the image, with a black outline."""
    max_coordinates = np.tile(image.shape[1::-1], 2) - 1
    left, top, right, bottom = np.rint(corners.clip(0, 1) * max_coordinates).astype(int).tolist()
    for line_color, line_width_px in (BLACK, thickness_px + 1 + (thickness_px > 1)), (color, thickness_px):
        cv2.rectangle(image, (left, top), (right, bottom), line_color, line_width_px)


def draw_text(image: np.ndarray, text: str, font_px: int) -> None:
    """Draw `text` in white at the center of `image`, in a font of `font_px` or smaller, so that it fits."""
    label, font_path = select_font(text)
    fitting_px = font_px * 0.94 * image.shape[1] / ImageFont.truetype(font_path, font_px).getlength(label)
    font, canvas = ImageFont.truetype(font_path, max(1, min(font_px, fitting_px))), Image.fromarray(image)
    ImageDraw.Draw(canvas).text((canvas.width / 2, canvas.height / 2), label, WHITE, font, "mm")
    image[:] = canvas


class Legend:
    """The subjects' `colors`, in rows that cover at most the top quarter of an image of `size`."""

    def __init__(self, colors: Mapping[str, Color], size: Size) -> None:
        font_px = max(9, round(size[1] / 70))
        row_px, margin = round(font_px * 1.5), font_px // 2
        layer = Image.new("RGBA", (size[1], size[0] // 4))
        canvas = ImageDraw.Draw(layer)
        left, top = 0, 0
        for index, (subject, color) in enumerate(colors.items()):
            label, font_path = select_font(subject, MAX_LABEL_LENGTH)
            font = ImageFont.truetype(font_path, font_px)
            width = round(row_px + font.getlength(label) + margin)
            if left and left + width > layer.width:
                left, top = 0, top + row_px
            is_last_slot = top + 2 * row_px > layer.height and left + width + 4 * font_px > layer.width
            if is_last_slot and index < len(colors) - 1:
                label, color = f"+{len(colors) - index}", BLACK
            if top + row_px > layer.height:
                break
            canvas.rectangle((left, top, left + width - 1, top + row_px - 1), (*BLACK, 165))
            inset = row_px * 0.26
            canvas.ellipse((left + inset, top + inset, left + row_px - inset, top + row_px - inset), color)
            canvas.text((left + row_px, top + row_px / 2), label, WHITE, font, "lm")
            left += width
            if is_last_slot:
                break
        _, _, right, bottom = layer.getbbox() or (0, 0, 0, 0)
        pixels = np.asarray(layer, np.float32).reshape(layer.height, layer.width, 4)[:bottom, :right]
        self._transparency, self._premultiplied = 1 - pixels[..., 3:] / 255, pixels[..., :3] * pixels[..., 3:] / 255

    def composite_onto(self, image: np.ndarray) -> None:
        """Blend the legend into the top left corner of `image`, in place."""
        corner = image[: self._premultiplied.shape[0], : self._premultiplied.shape[1]]
        corner[:] = corner * self._transparency + self._premultiplied


def select_font(name: str, max_length: int | None = None) -> tuple[str, str]:
    """Return `name` as one line of at most `max_length` characters, and the path of a font for it.

    Characters are escaped if no installed font has all of them.
    """
    text = " ".join(name.split())
    font_path = _find_font(text)
    if font_path is None:
        text = text.encode("ascii", "backslashreplace").decode()
    if max_length and len(text) > max_length:
        text = f"{text[: max_length // 2 - 2]}...{text[1 - max_length // 2 :]}"
    return text, font_path or _list_font_files()[0]


@lru_cache(maxsize=1)
def _list_font_files() -> list[str]:
    upright_fonts = [font for font in font_manager.fontManager.ttflist if font.style == "normal"]
    # The "Last Resort" font has a placeholder box for every character.
    paths = sorted({font.fname for font in upright_fonts if "Last Resort" not in font.name})
    return [f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf", *paths]


@lru_cache(maxsize=1024)
def _find_font(text: str) -> str | None:
    """Return the path of the first font that has a glyph for every character of `text`."""
    for path in _list_font_files():
        try:
            font = font_manager.get_font(path)
        except (OSError, RuntimeError):  # the font was uninstalled after matplotlib cached its list
            continue
        if all(font.get_char_index(ord(character)) for character in text):
            return path
    return None
