"""Rendering of the tokens that causal token selection (CTS) selects."""

import cv2
import numpy as np

from drivegaze.report.drawing import blend_heatmap
from vidsyn.training.data.sampler import SampleSpec

_HEIGHT_PX, _COLUMN_COUNT, _OUTLINE_COLOR = 192, 4, (0, 213, 255)


def render_token_selection(spec: SampleSpec, selected: np.ndarray) -> np.ndarray:
    """Render up to four frames of a sample, given the bool tokens `selected` (latent frames, rows, columns).

    The top row darkens the unselected tokens. The bottom row outlines the selected tokens over the gaze heatmap.
    """
    clip, frames = spec.window.example.clip, np.array(spec.window.frames)
    size = _HEIGHT_PX, round(_HEIGHT_PX * clip.width / clip.height)
    latent_indices = np.unique(np.linspace(0, len(selected) - 1, _COLUMN_COUNT).round().astype(int))
    # Each latent frame is represented by the last frame that it covers.
    frame_offsets = latent_indices * (len(frames) - 1) // (len(selected) - 1)
    images = clip.frames(frames[frame_offsets].tolist(), size)
    # Show the clip's recorded gaze, even if an ablation passes other gaze to CTS.
    maps = clip.maps(frames[frame_offsets].tolist(), size) if clip.has_gaze else np.zeros(images.shape[:3], np.uint8)
    columns = [_render_column(*inputs) for inputs in zip(images, maps, selected[latent_indices], strict=True)]
    return np.concatenate(columns, axis=1)


def _render_column(image: np.ndarray, gaze: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    mask = cv2.resize(tokens.astype(np.uint8), gaze.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    outlines, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    rows = np.where(mask[..., None], image, image // 4), blend_heatmap(image, gaze)
    outlined = (cv2.drawContours(np.ascontiguousarray(row), outlines, -1, _OUTLINE_COLOR) for row in rows)
    return np.concatenate([np.pad(row, ((1, 1), (1, 1), (0, 0)), constant_values=255) for row in outlined])
