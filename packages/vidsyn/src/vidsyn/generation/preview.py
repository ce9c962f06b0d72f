"""Rendering a source and its edit side by side, each above its prompt."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont
lazy import matplotlib

from drivegaze.video import Size, resize_image

_WIDTH_RANGE_PX, _GAP_PX, _FONT_SIZE_PX, _MAX_CAPTION_LINES = (384, 640), 4, 14, 3
_BACKGROUND_RGB, _OUTLINE_RGB, _TITLE_RGB, _TEXT_RGB = (24, 26, 31), (0, 213, 255), (255, 255, 255), (190, 196, 206)
_VERIFIED_RGB, _REJECTED_RGB = (80, 230, 110), (255, 80, 80)


def render_preview(
    source: Iterable[np.ndarray],
    result: Iterable[np.ndarray],
    region: Iterable[np.ndarray] | None,
    source_prompt: str | None,
    prompt: str,
    title: str = "Synthetic",
) -> Iterator[np.ndarray]:
    """Yield the preview's frames. Both videos are shown at the source's aspect ratio."""
    masks = repeat(None) if region is None else iter(region)
    for index, frames in enumerate(zip(source, result, strict=True)):
        if index == 0:
            size = get_preview_size(frames[0].shape[:2])
            captions = render_caption("Source", source_prompt or "", size[1]), render_caption(title, prompt, size[1])
        before, after = (resize_image(frame, size) for frame in frames)
        before = before if (mask := next(masks)) is None else draw_outline(before, mask)
        left, right = (np.concatenate(panel) for panel in zip((before, after), captions, strict=True))
        yield np.concatenate([left, np.full((len(left), _GAP_PX, 3), _BACKGROUND_RGB, np.uint8), right], axis=1)


def get_preview_size(source_size: Size) -> Size:
    """Return the (height, width) at which a source is shown."""
    width = int(np.clip(source_size[1], *_WIDTH_RANGE_PX))
    return int(np.clip(round(width * source_size[0] / source_size[1]), 2, 2 * width)), width


def draw_label(frame: np.ndarray, box: Sequence[float] | None, is_verified: bool) -> np.ndarray:
    """Return `frame` at the preview's size, with `box` in green if `is_verified` and otherwise in red."""
    image = resize_image(frame, get_preview_size(frame.shape[:2])).copy()
    if box is not None:
        draw_box(image, box, _VERIFIED_RGB if is_verified else _REJECTED_RGB, 2)
    return image


def draw_box(image: np.ndarray, box: Sequence[float] | np.ndarray, color: Sequence[int], thickness_px: int) -> None:
    """Draw a `box` in fractions of `image`, in place."""
    top_left, bottom_right = np.rint(np.reshape(box, (2, 2)) * (np.array(image.shape[1::-1]) - 1)).astype(int).tolist()
    cv2.rectangle(image, top_left, bottom_right, color, thickness_px, cv2.LINE_AA)


def draw_outline(frame: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Return a copy of `frame` with the outline of a bool `region` of any size."""
    is_inside = resize_image(region.astype(np.uint8) * 255, frame.shape[:2]) > 127
    contours, _ = cv2.findContours(is_inside.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.drawContours(frame.copy(), contours, -1, _OUTLINE_RGB, 2, cv2.LINE_AA)


def render_caption(title: str, text: str, width: int) -> np.ndarray:
    """Render `title` above the prompt `text`, truncating its start if needed, since its end names the collision."""
    font = ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf", _FONT_SIZE_PX)
    line_px, margin_px, lines = round(1.3 * _FONT_SIZE_PX), _FONT_SIZE_PX // 2, [""]
    for word in text.split():
        if lines[-1] and font.getlength(lines[-1] + word) > width - 2 * margin_px - _FONT_SIZE_PX:
            lines.append("")
        lines[-1] += f"{word} "
    if len(lines) > _MAX_CAPTION_LINES:
        lines = [f"\N{HORIZONTAL ELLIPSIS}{lines[-_MAX_CAPTION_LINES]}", *lines[1 - _MAX_CAPTION_LINES :]]
    image = Image.new("RGB", (width, (_MAX_CAPTION_LINES + 1) * line_px + 2 * margin_px), _BACKGROUND_RGB)
    for index, line in enumerate([title, *lines]):
        position = margin_px, margin_px + index * line_px
        ImageDraw.Draw(image).text(position, line, _TEXT_RGB if index else _TITLE_RGB, font)
    return np.asarray(image)
