"""The interface of an importer, which locates each clip's files in a download without opening the media."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from drivegaze.importers.directory_index import DirectoryIndex, scan_directory
from drivegaze.importers.summary import ImportSummary
from drivegaze.video import Size

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class ImportRequest:
    """The arguments of `import_dataset` that an importer needs, with an index of each root directory."""

    root: Path
    gaze_root: Path | None
    annotations: list[Path]
    release: str | None
    val_clips: bool
    unverified: bool

    @cached_property
    def root_index(self) -> DirectoryIndex:
        return scan_directory(self.root)

    @cached_property
    def gaze_root_index(self) -> DirectoryIndex:
        return scan_directory(self.gaze_root)


@dataclass(frozen=True)
class ImportedSamples:
    """A clip's gaze samples. `x` and `y` are fractions of the frame size, or NaN for a sample without a position."""

    frames: np.ndarray
    x: np.ndarray
    y: np.ndarray
    is_valid: np.ndarray
    """Whether each sample has gaze, inside or outside the frame."""
    num_frames: int
    """The clip's frame count according to the gaze file."""
    is_time_ordered: bool = False
    """Whether a frame's samples are consecutive samples of one subject, rather than samples of different subjects."""

    def select_samples(self, mask: np.ndarray) -> "ImportedSamples":
        """Return the samples for which the bool array `mask` is True."""
        return replace(self, frames=self.frames[mask], x=self.x[mask], y=self.y[mask], is_valid=self.is_valid[mask])


@dataclass
class ClipSource:
    """One clip's files and metadata. `size`, `fps` and `num_frames` are published values that `video` overrides."""

    clip_id: str
    annotations: dict[str, Any] = field(default_factory=dict)
    tentative_annotations: dict[str, Any] = field(default_factory=dict)
    """Annotations that may belong to another clip. They are used only if the clip has about `num_frames` frames."""
    size: Size | None = None
    fps: float | None = None
    num_frames: int | None = None
    video: Path | None = None
    write_subclip: Callable[[Path], None] | None = None
    """For a clip that is part of another video, a function that writes the clip to a path."""
    paired_clip_id: str | None = None
    """The id of the other clip of a pair. If that clip is excluded, so is this one."""
    has_strict_numbering: bool = False
    """Whether the image files must be numbered consecutively from 1 or 0, so that a missing first frame is detected."""
    maps: Path | None = None
    """The gaze maps, as a directory of numbered images or a video file."""
    has_one_based_maps: bool = False
    """Whether the dataset's map files are known to be numbered from 1."""
    align_maps_by_time: bool = False
    """Whether a map video is aligned to the clip by time instead of by frame index."""
    is_letterboxed: bool = False
    """Whether the maps have bars that must be cropped."""
    fixations: Path | None = None
    """A directory of numbered fixation masks."""
    samples_path: Path | None = None
    """A file of gaze samples, which `read_samples` parses."""
    read_samples: Callable[[Path], ImportedSamples] | None = None
    subject: str | None = None
    val_frames: range = range(0)
    """The frames of a training clip that the dataset's authors use for validation."""
    boxes: pa.Table | None = None
    """The clip's boxes, with the schema `CLIP_BOXES`."""


@dataclass(frozen=True)
class Importer:
    """The description of one supported dataset layout."""

    find_sources: Callable[[ImportRequest, ImportSummary], list[ClipSource]]
    layout_hint: str
    """A sentence that describes the expected files, for the error raised if none is found."""
    options: tuple[str, ...] = ()
    """The dataset-specific command-line options that the importer accepts."""
    sigma_px_at_width: tuple[float, int] | None = None
    """The Gaussian sigma that the dataset's authors render maps with, and the frame width that it applies to."""
    supports_gaze: bool = True
