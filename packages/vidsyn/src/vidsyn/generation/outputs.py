"""Writing the files of one video, a window at a time, so that its length does not affect the memory."""

import itertools
import logging
import shutil
import uuid
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from drivegaze.formats.generated_videos import format_png_name, open_mp4_writer, write_mp4, write_png_sequence
from drivegaze.formats.manifest import GeneratedVideo
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import get_work_directory
from drivegaze.video import Size, iter_frames
from vidsyn.generation.chaining import WindowSpan
from vidsyn.generation.manifest_writer import COMMAND, STAGING_DIRECTORY
from vidsyn.generation.plan import PREVIEWS, Job
from vidsyn.generation.preview import draw_label, render_preview
from vidsyn.generation.results import Result

logger = logging.getLogger(__name__)


class OutputWriter:
    """Writes a job's video, normal clip, masks and frames. They replace earlier files only in `close_files`."""

    def __init__(self, job: Job, output_directory: Path) -> None:
        self._job, self._directory, self._stack = job, output_directory, ExitStack()
        self._staging_directory = get_work_directory(output_directory, COMMAND) / STAGING_DIRECTORY / uuid.uuid4().hex
        self._encoders: dict[str, Callable[[np.ndarray], None]] = {}

    def write_window(self, span: WindowSpan, result: Result, normal_result: Result | None) -> None:
        """Append the frames of a window that earlier windows did not contain."""
        entry, new_frames, start = self._job.entry, slice(span.overlap, None), span.frames.start + span.overlap
        if entry.region and result.masks is not None:
            write_png_sequence(self._staging_directory / entry.region.masks, result.masks[new_frames], start)
        if entry.lossless:
            write_png_sequence(self._staging_directory / entry.lossless, result.frames[new_frames], start)
        fps = self._job.window.fps if self._job.window else result.fps
        self._encode_frames(entry.video, result.frames[new_frames], fps)
        if entry.normal and normal_result:
            self._encode_frames(entry.normal, normal_result.frames[new_frames], fps)

    def close_files(self, entry: GeneratedVideo, model_size: Size) -> None:
        """Complete the files of the finished video that `entry` describes."""
        self._stack.close()
        for directory in filter(None, (entry.lossless, entry.region.masks if entry.region else None)):
            (self._directory / directory).mkdir(parents=True, exist_ok=True)
            for path in list((self._staging_directory / directory).iterdir()):
                path.replace(self._directory / directory / path.name)
            # A deleted video of this name may have been longer.
            paths = (
                self._directory / directory / format_png_name(index) for index in itertools.count(self._job.frame_count)
            )
            for path in list(itertools.takewhile(Path.exists, paths)):
                path.unlink()
        shutil.rmtree(self._staging_directory, ignore_errors=True)
        if self._job.real_video_path:  # A file without an entry is from an interrupted, possibly different, command.
            (self._directory / self._job.real_video_path).unlink(missing_ok=True)
        if entry.attempt > 1:
            (self._directory / PREVIEWS / entry.video).unlink(missing_ok=True)
        write_auxiliary_videos(self._job, entry, self._directory, model_size)

    def discard_files(self) -> None:
        """Delete the incomplete files."""
        shutil.rmtree(self._staging_directory, ignore_errors=True)
        self._stack.__exit__(GeneratorExit, GeneratorExit(), None)

    def _encode_frames(self, name: str, frames: np.ndarray, fps: float) -> None:
        if name not in self._encoders:
            writer = open_mp4_writer(self._directory / name, fps, is_local_edit=self._job.entry.region is not None)
            self._encoders[name] = self._stack.enter_context(writer)
        for frame in frames:
            self._encoders[name](frame)


def write_auxiliary_videos(job: Job, entry: GeneratedVideo, output_directory: Path, model_size: Size) -> None:
    """Write a finished video's real window and preview, where they are missing. Neither needs the model."""
    try:
        if job.real_window and job.real_video_path and not (path := output_directory / job.real_video_path).exists():
            window = job.real_window
            frames = iter_frames(window.video, window.frame_indices, None if entry.region else model_size)
            write_mp4(path, frames, window.fps, is_local_edit=entry.region is not None, is_real=True)
        if job.window and job.preview_path and not (path := output_directory / job.preview_path).exists():
            write_mp4(path, _render_video_preview(job, entry, output_directory), job.window.fps)
    except InputError as error:
        logger.warning(f"Skipped the real window and preview of {entry.video}: {error}")


def _render_video_preview(job: Job, entry: GeneratedVideo, output_directory: Path) -> Iterable[np.ndarray]:
    """A continuation's source stays on its last frame."""
    assert job.window
    indices = entry.source_frames or np.pad(job.window.frame_indices, (0, job.frame_count), "edge")[: job.frame_count]
    source, result = iter_frames(job.window.video, indices), iter_frames(output_directory / entry.video)
    masks = iter_frames(output_directory / entry.region.masks) if entry.region else None
    regions = None if masks is None else (mask[..., 0] > 0 for mask in masks)
    if entry.boxes is None:
        return render_preview(source, result, regions, entry.source_prompt, entry.prompt)
    labeled = (draw_label(frame, box, bool(entry.verified)) for frame, box in zip(result, entry.boxes, strict=True))
    title = "Synthetic, verified" if entry.verified else f"Synthetic, rejected: {entry.rejection}"
    return render_preview(source, labeled, regions, entry.source_prompt, entry.prompt, title)
