"""The HTML that notebooks display for a dataset and for a clip. All text is escaped."""

from base64 import b64encode
from collections import Counter
from collections.abc import Mapping, Sequence
from html import escape

import cv2
import numpy as np
import pyarrow as pa

from drivegaze.dataset import schema
from drivegaze.dataset.records import ClipRecord
from drivegaze.formats.boxes import CORNER_COLUMNS
from drivegaze.utils.errors import format_count

MAX_LISTED_CLIPS = 10
_LISTED_COLUMNS = ("clip_id", "num_frames", "fps", "split", "accident_type", "entity", "collision_frame")
_PREVIEW_WIDTH_PX, _MAP_OPACITY = 280, 0.6
_CAUSAL_COLOR, _OTHER_COLOR = (255, 64, 255), (255, 255, 255)


def format_dataset_html(title: str, clips: pa.Table, facts: Mapping[str, object]) -> str:
    """Return a dataset's counts, further `facts`, and the first rows of its table `clips`."""
    splits = Counter(clips["split"].drop_null().to_pylist())
    counts = {
        "clips": f"{len(clips):,}",
        "frames": f"{clips['num_frames'].to_numpy().sum():,}",
        "splits": ", ".join(f"{name} {count:,}" for name, count in sorted(splits.items())),
    }
    names = [name for name in _LISTED_COLUMNS if clips[name].null_count < len(clips)]
    rows = [_format_row("td", list(row.values())) for row in clips.select(names)[:MAX_LISTED_CLIPS].to_pylist()]
    remaining_count = len(clips) - len(rows)
    footer = f"<p>and {format_count(remaining_count, 'more clip')}</p>" if remaining_count else ""
    listing = f"<table>{_format_row('th', names)}{''.join(rows)}</table>"
    return f"<div>{_format_facts(title, {**counts, **facts})}{listing}{footer}</div>"


def format_clip_html(record: ClipRecord, boxes: pa.Table, previews: Mapping[int, np.ndarray], error: str) -> str:
    """Return a clip's annotations, its RGB `previews` by frame index, and the `error` that prevented them, if any."""
    facts = {
        "frames": f"{record.num_frames:,} of {record.width}x{record.height} pixels at {record.fps:g} fps",
        **{name: record.get_column(name) for name in schema.ANNOTATIONS.names},
        "objects": len(boxes["object"].unique()) or None,
        "preview": error,
    }
    figures = [
        f'<figure style="display:inline-block;margin:0 4px 0 0"><img alt="Frame {frame}" src="{_to_data_url(image)}">'
        f"<figcaption>frame {frame}</figcaption></figure>"
        for frame, image in previews.items()
    ]
    return f"<div>{_format_facts(f'Clip {record.clip_id}', facts)}{''.join(figures)}</div>"


def select_preview_frames(record: ClipRecord) -> list[int]:
    """Return three frame indices: the first, the abnormal or middle one, and the collision or last one."""
    last = record.num_frames - 1
    return sorted({0, min(record.abnormal_frame or last // 2, last), min(record.collision_frame or last, last)})


def get_preview_size(record: ClipRecord) -> tuple[int, int]:
    """Return the (height, width) of a preview, which has the clip's aspect ratio."""
    scale = _PREVIEW_WIDTH_PX / max(record.width, record.height)
    return max(round(record.height * scale), 1), max(round(record.width * scale), 1)


def render_preview(image: np.ndarray, gaze_map: np.ndarray, boxes: pa.Table) -> np.ndarray:
    """Return the RGB `image` with the uint8 `gaze_map` and the outlines of `boxes` on it."""
    alpha = gaze_map[..., None] * (_MAP_OPACITY / 255)
    preview = (image * (1 - alpha) + cv2.applyColorMap(gaze_map, cv2.COLORMAP_TURBO)[..., ::-1] * alpha).astype(
        np.uint8
    )
    for box in boxes.to_pylist():
        corners = np.multiply([box[name] for name in CORNER_COLUMNS], gaze_map.shape[::-1] * 2)
        left, top, right, bottom = np.rint(corners).astype(int).tolist()
        cv2.rectangle(preview, (left, top), (right - 1, bottom - 1), _CAUSAL_COLOR if box["causal"] else _OTHER_COLOR)
    return preview


def _to_data_url(image: np.ndarray) -> str:
    return "data:image/png;base64," + b64encode(cv2.imencode(".png", image[..., ::-1])[1].tobytes()).decode()


def _format_facts(title: str, facts: Mapping[str, object]) -> str:
    rows = [_format_row("td", fact) for fact in facts.items() if fact[1] not in (None, "")]
    return f"<p>{_format_element('b', title)}</p><table>{''.join(rows)}</table>"


def _format_row(tag: str, values: Sequence[object]) -> str:
    return f"<tr>{''.join(_format_element(tag, value) for value in values)}</tr>"


def _format_element(tag: str, value: object) -> str:
    """Return `value`, escaped, in a `tag` element whose CSS classes keep MathJax from interpreting dollar signs."""
    value = "; ".join(value) if isinstance(value, list) else value
    text = "" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
    return f'<{tag} class="tex2jax_ignore mathjax_ignore" style="text-align:left">{escape(text)}</{tag}>'
