"""A generated video in memory, and methods that save it. Each file's metadata marks it as synthetic."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from drivegaze.formats.generated_videos import write_mp4
from drivegaze.formats.manifest import WINDOW_FPS
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import PathLike
from vidsyn.generation import regions
from vidsyn.generation.crops import Crop
from vidsyn.generation.preview import render_preview


@dataclass(frozen=True, eq=False)
class Result:
    """One generated video. Videos are uint8 RGB (frames, height, width, 3)."""

    prompt: str
    model_output: np.ndarray
    """The decoded video at the model's size. It shows `crop`, or else the whole frame."""
    source: np.ndarray | None = None
    source_prompt: str | None = None
    region: np.ndarray | None = None
    """The edited pixels of a local edit, as bool (frames, height, width) at the source's size."""
    feather: float = 0.0
    crop: Crop | None = None
    fps: float = WINDOW_FPS
    """The model's frame rate."""

    @cached_property
    def masks(self) -> np.ndarray | None:
        """The opacity of a local edit, as uint8 (frames, height, width). It is 0 exactly outside `region`."""
        return None if self.region is None else regions.feather_mask(self.region, self.feather)

    @cached_property
    def frames(self) -> np.ndarray:
        """The video. A local edit has the source's size, and the source's pixels outside `region`."""
        if self.source is None or self.masks is None:
            return self.model_output
        return regions.composite_frames(self.source, self.model_output, self.masks, self.crop)

    @check_argument_types
    def save(self, path: PathLike, fps: float | None = None) -> None:
        """Write an MP4 at `fps` (default: the model's rate), replacing any file at `path`."""
        write_mp4(Path(path), self.frames, fps or self.fps, is_local_edit=self.region is not None)

    @check_argument_types
    def save_preview(self, path: PathLike, fps: float | None = None) -> None:
        """Write an MP4 of the source, with the region outlined, beside the result."""
        if self.source is None:
            raise InputError("save_preview requires a source video, but this video was generated from text only.")
        frames = render_preview(self.source, self.frames, self.region, self.source_prompt, self.prompt)
        write_mp4(Path(path), frames, fps or self.fps)
