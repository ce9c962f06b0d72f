"""Writing MP4 and GIF files that browsers can play."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

import av
import numpy as np

from drivegaze.utils.errors import InputError
from drivegaze.utils.files import PathLike, write_atomically
from drivegaze.video.reader import split_yuv_planes

if TYPE_CHECKING:
    from PIL import Image

_COLORSPACE_BT601, _COLOR_RANGE_LIMITED = 6, 1
_PALETTE_SAMPLE_PIXELS = 30_000
_MIN_GIF_DELAY_CS = 2
"""Browsers replace a shorter delay with 10 centiseconds."""


def write_video(
    path: PathLike,
    frames: Iterable[np.ndarray],
    fps: Fraction | float,
    *,
    crf: int = 17,
    metadata: Mapping[str, str] | None = None,
    fast: bool = False,
) -> None:
    """Write an MP4 file atomically, as H.264 in YUV 4:2:0 with the index at the start, so that browsers can stream it.

    Args:
        path: The output file.
        frames: uint8 RGB arrays (height, width, 3), or the YUV arrays of `iter_yuv`. Both sides must be even.
        fps: The frame rate.
        crf: x264's constant rate factor. Lower values give higher quality.
        metadata: Tags to store in the container.
        fast: Whether to write a larger file that encodes four times and decodes two times faster.
    """
    with open_video_writer(path, fps, crf=crf, metadata=metadata, fast=fast) as write_frame:
        for frame in frames:
            write_frame(frame)


@contextmanager
def open_video_writer(
    path: PathLike,
    fps: Fraction | float,
    *,
    crf: int = 17,
    metadata: Mapping[str, str] | None = None,
    fast: bool = False,
) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends one frame to the file that `write_video` would write with these arguments."""
    with (
        write_atomically(Path(path)) as temporary_path,
        av.open(str(temporary_path.absolute()), "w", "mp4", options={"movflags": "+faststart"}) as container,
    ):
        container.metadata.update(metadata or {})
        # A keyframe every second keeps random access fast. `threads` and `cpu-independent` make the bytes reproducible.
        options = {"crf": str(crf), "preset": "veryfast", "g": str(max(1, round(fps))), "threads": "1"}
        options["x264-params"] = "cpu-independent=1"
        if fast:  # this preset disables deblocking, which would leave block edges visible
            options |= {"preset": "ultrafast", "x264-params": "cpu-independent=1:deblock=0,0"}
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        assert isinstance(stream, av.VideoStream)
        encoder = stream.codec_context
        # The conversion from RGB uses BT.601. Without this tag, browsers would display large videos as BT.709.
        encoder.pix_fmt, encoder.colorspace, encoder.color_range = "yuv420p", _COLORSPACE_BT601, _COLOR_RANGE_LIMITED

        def write_frame(image: np.ndarray) -> None:
            if not encoder.is_open:
                height, width = (image if image.ndim == 3 else split_yuv_planes(image)[0]).shape[:2]
                if height % 2 or width % 2:
                    raise InputError(f"{path}: H.264 needs an even width and height, got {width}x{height}.")
                encoder.width, encoder.height = width, height
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24" if image.ndim == 3 else "yuv420p")
            container.mux(stream.encode(frame))

        yield write_frame
        if not encoder.is_open:
            raise InputError(f"{path}: a video needs at least one frame.")
        container.mux(stream.encode())


def write_gif(path: PathLike, frames: Iterable[np.ndarray], fps: Fraction | float, *, comment: str = "") -> None:
    """Write a looping GIF file atomically. All frames are held in memory, at one byte per pixel.

    Args:
        path: The output file.
        frames: uint8 RGB arrays (height, width, 3).
        fps: The frame rate. Above 50, frames are dropped so that the duration is preserved.
        comment: ASCII text to store in the file.
    """
    images = _iter_gif_images(frames, fps)
    with write_atomically(Path(path)) as temporary_path:
        next(images).save(temporary_path, "GIF", save_all=True, append_images=images, loop=0, comment=comment)


def _iter_gif_images(frames: Iterable[np.ndarray], fps: Fraction | float) -> Iterator["Image.Image"]:
    """Yield palette images with their durations. End times are rounded, so that rounding errors do not accumulate."""
    start_cs = 0
    for index, frame in enumerate(frames):
        delay_cs = round((index + 1) * 100 / fps) - start_cs
        if delay_cs >= _MIN_GIF_DELAY_CS or index == 0:
            delay_cs = max(delay_cs, _MIN_GIF_DELAY_CS)
            image = _quantize_frame(frame)
            image.info["duration"] = 10 * delay_cs
            start_cs += delay_cs
            yield image


def _quantize_frame(frame: np.ndarray) -> "Image.Image":
    """Convert `frame` to 255 colors, which leaves one for the transparency of unchanged pixels."""
    from PIL import Image  # deferred, because loaders import this module

    stride = max(1, round((frame.size / 3 / _PALETTE_SAMPLE_PIXELS) ** 0.5))
    sample, palette = Image.fromarray(frame[::stride, ::stride]), Image.new("P", (1, 1))
    # Median cut preserves smooth gradients, but loses the colors of small marks, which maximum coverage preserves.
    parts = sample.quantize(191, Image.Quantize.MEDIANCUT), sample.quantize(64, Image.Quantize.MAXCOVERAGE)
    palette.putpalette([value for part in parts for value in part.getpalette() or ()])
    return Image.fromarray(frame).quantize(palette=palette, dither=Image.Dither.NONE)
