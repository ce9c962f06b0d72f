"""A video as a chain of overlapping windows, each of which continues the end of the previous one."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from drivegaze.utils.errors import InputError
from drivegaze.video import Size, read_frames
from drivegaze.video.images import read_rgb_image
from vidsyn.entity_boxes import pad_boxes, rasterize_track
from vidsyn.generation.crops import Crop
from vidsyn.generation.inputs import GenerationInput
from vidsyn.generation.insertion import EntityPath
from vidsyn.generation.plan import Job
from vidsyn.generation.regions import RegionBuilder
from vidsyn.generation.results import Result
from vidsyn.settings import Settings


class WindowSpan(NamedTuple):
    """The frames of a video that one window covers. Its first `overlap` frames belong to earlier windows."""

    frames: slice
    overlap: int


class WindowInput(NamedTuple):
    """What one window reads from files."""

    generation_input: GenerationInput
    normal_frames: np.ndarray | None
    """The corresponding real frames of the normal clip, if the job has one."""


def plan_windows(frame_count: int, window_length: int, overlap: int) -> list[WindowSpan]:
    """Cover `frame_count` >= `window_length` frames. The last window overlaps more, to end with the video."""
    last_start = frame_count - window_length
    starts = [*range(0, last_start, window_length - overlap), last_start]
    previous_stops = [0, *(start + window_length for start in starts)]
    return [
        WindowSpan(slice(start, start + window_length), previous_stop - start)
        for start, previous_stop in zip(starts, previous_stops, strict=False)
    ]


def derive_seed(seed: int, attempt: int, window_index: int) -> int:
    """Return a window's seed. Those after the first are hashed, since the next integers belong to other videos."""
    if (attempt, window_index) == (1, 0):
        return seed
    return int(np.random.SeedSequence([seed, attempt, window_index]).generate_state(1)[0])


def read_first_image(path: Path, size: Size) -> np.ndarray:
    """Return the largest centered part of an image that has the aspect ratio of `size`, as (1, *size, 3)."""
    image = read_rgb_image(path)
    scale = min(image.shape[0] / size[0], image.shape[1] / size[1])
    height, width = (max(1, round(side * scale)) for side in size)
    crop = Crop((image.shape[0] - height) // 2, (image.shape[1] - width) // 2, height, width)
    return crop.extract_frames(image[None], size)


class WindowChain:
    """One attempt at a job's video. Any thread may read its windows, but they must be generated in order."""

    def __init__(self, job: Job, attempt: int, settings: Settings) -> None:
        self.job, self.attempt, self._settings = job, attempt, settings
        self.spans = plan_windows(job.frame_count, settings.video.frames, settings.context_frame_count)
        self.previous_result: Result | None = None
        self._has_region = False

    @cached_property
    def path(self) -> EntityPath | None:
        """The path of the inserted road user, if there is one."""
        insertion, window = self.job.request.insertion, self.job.window
        return insertion.create_path(window, self.job.entry.seed, self.attempt) if insertion and window else None

    def read_window(self, index: int) -> WindowInput:
        """Read the source, region and initial context of the window `index`."""
        job, entry, frames = self.job, self.job.entry, self.spans[index].frames
        source = region = context = normal_frames = None
        if job.request.is_continued:
            assert job.window
            context = read_frames(job.window.video, job.window.frame_indices) if index == 0 else None
            if job.normal_window:
                normal_frames = read_frames(job.normal_window.video, job.normal_window.frame_indices[frames])
        elif job.window:
            size = None if entry.region else self._settings.video.size
            source = read_frames(job.window.video, job.window.frame_indices[frames], size)
            region, normal_frames = self._render_region(source, frames), source if job.normal_window else None
        elif job.request.image and index == 0:
            context = read_first_image(job.request.image, self._settings.video.size)
        seed, categories = derive_seed(entry.seed, self.attempt, index), job.request.categories
        return WindowInput(
            GenerationInput(entry.prompt, seed, source, entry.source_prompt, region, categories, context), normal_frames
        )

    def add_context(self, window_input: WindowInput, index: int) -> WindowInput:
        """Condition the window `index` on the frames that it shares with `previous_result`."""
        item = window_input.generation_input
        if self.previous_result is not None:
            item = replace(item, context=self.previous_result.frames[-self.spans[index].overlap :])
        self._has_region |= not item.is_region_empty
        if index == len(self.spans) - 1 and not self._has_region:
            raise InputError("its region is empty in every frame.")
        return window_input._replace(generation_input=item)

    def _render_region(self, source: np.ndarray, frames: slice) -> np.ndarray | None:
        job, sampling, size = self.job, self._settings.sampling, source.shape[1:3]
        if self.path:
            return rasterize_track(pad_boxes(self.path.track[frames], sampling.region_margin, size), size)
        if job.region is None:
            return None
        is_mask_conditioned = self._settings.model.is_mask_conditioned
        builder = RegionBuilder(source.shape[:3], sampling, is_mask_conditioned, *job.request.categories)
        return job.region.render(builder, frames)
