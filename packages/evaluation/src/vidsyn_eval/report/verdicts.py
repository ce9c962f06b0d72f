"""The entity judge's section of the HTML report: each video's verdict, with the crops that were classified."""

import base64
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from drivegaze.video import resize_image
from vidsyn_eval.inputs.windows import VideoWindow
from vidsyn_eval.metrics.entity import crop_region
from vidsyn_eval.report.clips import ClipPreviews, encode_video_url
from vidsyn_eval.scorers.entity import Verdict

MAX_PLAYING_VIDEOS = 48
"""Browsers limit the number of videos that one page plays, so any further verdicts have only their crops."""
CROP_SIZE = (160, 160)


class VerdictCard(NamedTuple):
    """One video's verdict, with its media as data URLs."""

    name: str
    verdict: Verdict
    video_url: str | None
    poster_url: str | None
    crops_url: str
    source_crops_url: str | None


def render_verdict_cards(previews: ClipPreviews, verdicts: Mapping[str, Verdict]) -> Iterator[VerdictCard]:
    """Yield a card for every verdict. The cards with a video are evenly spaced, regardless of their verdict."""
    playing_indices = np.linspace(0, len(verdicts) - 1, MAX_PLAYING_VIDEOS).round()
    for index, (name, verdict) in enumerate(verdicts.items()):
        source = previews.sources.get(name)
        video_url = poster_url = None
        if index in playing_indices:
            frames = previews.render_frames(name, annotate=False)
            video_url, poster_url = encode_video_url(frames), _encode_image_url(frames[verdict.frame_indices[-1]])
        yield VerdictCard(
            name,
            verdict,
            video_url,
            poster_url,
            _encode_crops(previews.videos[name].window, verdict),
            _encode_crops(source, verdict) if source else None,
        )


def _encode_crops(window: VideoWindow, verdict: Verdict) -> str:
    frames = replace(window, frames=[window.frames[index] for index in verdict.frame_indices]).read()
    crops = map(crop_region, frames, verdict.boxes_px, strict=True)
    return _encode_image_url(np.hstack([resize_image(crop, CROP_SIZE) for crop in crops]))


def _encode_image_url(image: np.ndarray) -> str:
    _, jpeg = cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, 85])
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.tobytes()).decode()}"
