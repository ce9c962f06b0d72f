"""Build step 3: determine each clip's size, frame rate and length, and its position on the screen in each trial."""

import math
from collections.abc import Container
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from drivegaze.builder.matching import TOLERANCE_FRAMES, Trial
from drivegaze.builder.summary import BuildSummary
from drivegaze.dataset.footage import read_footage_columns
from drivegaze.dataset.records import ClipRecord
from drivegaze.dataset.schema import MAX_FRAMES
from drivegaze.gaze.alignment import compute_letterbox, get_frames_at, parse_frame_rate
from drivegaze.gaze.maps import MAX_SIDE_PX
from drivegaze.gaze.stimulus import UNIT_RECTANGLE, Rectangle
from drivegaze.utils.errors import InputError, format_count
from drivegaze.utils.workers import WorkerPool
from drivegaze.video import Size, VideoInfo, read_video_info

VIDEOS_PER_BATCH = 16


@dataclass(frozen=True)
class PositionedTrial:
    """A trial with the clip's rectangle on the screen, in the units of the gaze samples."""

    trial: Trial
    clip_rect: Rectangle


class ProbedVideo(NamedTuple):
    """A video's properties, and the result of `read_footage_columns` if that was requested."""

    info: VideoInfo
    footage_columns: dict[str, Any] | None


def probe_videos(
    paths: dict[str, Path], pool: WorkerPool, names_to_identify: Container[str] = ()
) -> dict[str, ProbedVideo]:
    """Return the properties of the videos, under the keys of `paths`. One InputError lists every unreadable video.

    For `names_to_identify`, the same task runs `read_footage_columns`, so that each video is indexed only once.
    """
    tasks = [(path, name in names_to_identify) for name, path in paths.items()]
    results = list(pool.map(_try_probe, tasks, "Reading videos", small=len(tasks) < 8, max_batch_size=VIDEOS_PER_BATCH))
    if errors := [str(result) for result in results if isinstance(result, InputError)]:
        raise InputError("\n".join(errors))
    return {name: video for name, video in zip(paths, results, strict=True) if isinstance(video, ProbedVideo)}


def _try_probe(task: tuple[Path, bool]) -> ProbedVideo | InputError:
    path, should_identify = task
    try:
        footage_columns = read_footage_columns(path) if should_identify else None  # it decodes while indexing
        return ProbedVideo(read_video_info(path), footage_columns)
    except InputError as error:
        return error


@dataclass
class GeometryResolver:
    """Derives the size, timing and screen position of clips, and records its assumptions in `summary`."""

    default_fps: Fraction
    keep_mistimed: bool
    summary: BuildSummary

    def set_size_and_timing(
        self, clip: ClipRecord, trials: list[Trial], info: VideoInfo | None, old_clip: ClipRecord | None
    ) -> None:
        """Fill in the size and timing of `clip` from its video's `info`, else from `old_clip`, else from the logs."""
        if info is None and old_clip and old_clip.video:
            return
        entry, recorded = trials[0].entry, trials[0].recorded
        stated_fps = (
            parse_frame_rate(info.fps) if info and info.fps else entry.clip_fps if entry else recorded.logged_fps
        )
        fps = stated_fps or (entry.segment.fps if entry else self.default_fps)
        if info:
            size, num_frames = (info.height, info.width), info.num_frames
        else:
            size = (old_clip.height, old_clip.width) if old_clip else _infer_clip_size(trials[0])
            num_frames = max(_infer_frame_count(trial, fps, stated_fps is None) for trial in trials)
            num_frames = max(num_frames, old_clip.num_frames if old_clip and old_clip.fps == float(fps) else 1)
        if num_frames > MAX_FRAMES or max(size) > MAX_SIDE_PX:
            raise InputError(
                f"The clip '{clip.clip_id}' ({recorded.log_path}) has {format_count(num_frames, 'frame')} of "
                f"{size[1]}x{size[0]}, but the limits are {MAX_FRAMES:,} frames and {MAX_SIDE_PX:,} pixels per side."
            )
        warnings = self.summary.warnings
        if not info and not entry and any(trial.recorded.presentation.open_ended for trial in trials):
            warnings["the clip has no video and no end time, so it lasts until the next onset"].append(clip.clip_id)
        if stated_fps is None and not entry:
            warnings[f"no frame rate is known, so {float(fps):g} fps (--fps) was assumed"].append(clip.clip_id)
        clip.height, clip.width = size
        clip.fps, clip.fps_assumed, clip.num_frames = float(fps), stated_fps is None, num_frames
        clip.frame_edges_us = info.uneven_edges_us.tolist() if info and info.uneven_edges_us is not None else None

    def locate_trial(self, trial: Trial, clip: ClipRecord, info: VideoInfo | None) -> PositionedTrial:
        """Find where `clip` was on the screen during `trial`, and check the trial's length against its video."""
        presentation, entry = trial.recorded.presentation, trial.entry
        display_size = (clip.height, float(clip.width * (info.pixel_aspect if info else 1)))  # with square pixels
        stimulus_rect = presentation.picture
        if stimulus_rect is None:
            screen = _get_screen_size(trial)
            if presentation.display_size:
                height, width = presentation.display_size
                stimulus_rect = Rectangle((screen[1] - width) / 2, (screen[0] - height) / 2, width, height)
            else:
                fitted_rect = compute_letterbox(presentation.media_size or (screen if entry else display_size), screen)
                stimulus_rect = Rectangle(0, 0, screen[1], screen[0]).get_subrectangle(fitted_rect)
            layout = "centered" if presentation.display_size else "scaled to fit the screen and centered"
            warning = f"the log has no stimulus position, so the stimulus is assumed to be {layout}"
            self.summary.warnings[warning].append(presentation.stimulus)
        if clip.video:
            self._check_length(trial, clip)
        if entry is None:
            return PositionedTrial(trial, stimulus_rect)
        relative_rect = entry.rectangle
        if relative_rect is None:
            relative_rect = compute_letterbox(display_size, _get_media_size(trial)) if clip.video else UNIT_RECTANGLE
            if relative_rect != UNIT_RECTANGLE:
                warning = "no rectangle and another aspect ratio than the playlist, so it is assumed to be letterboxed"
                self.summary.warnings[warning].append(clip.clip_id)
        return PositionedTrial(trial, stimulus_rect.get_subrectangle(relative_rect))

    def _check_length(self, trial: Trial, clip: ClipRecord) -> None:
        """Compare the number of frames that `trial` covers with the length of the clip's video."""
        fps, entry = parse_frame_rate(clip.fps), trial.entry
        if entry is None:
            covered_frames, warning = round(trial.end_us * fps / 1_000_000), "not presented to its end"
            if covered_frames >= clip.num_frames - TOLERANCE_FRAMES:
                return
        else:
            playback_fps = entry.get_playback_fps(fps, clip.fps_assumed)
            covered_frames = entry.segment.count_clip_frames(playback_fps)
            if (
                covered_frames == clip.num_frames
                or abs(covered_frames - clip.num_frames) <= 2 + fps / entry.segment.fps
            ):
                return
            # The clip was either trimmed or played at another rate, and a wrong guess shifts its gaze to other frames.
            if entry.clip_fps is None and not self.keep_mistimed:
                complete_fps = clip.num_frames * entry.segment.fps / entry.segment.num_frames
                raise InputError(
                    f"The playlist '{trial.recorded.presentation.stimulus}' covers "
                    f"{format_count(covered_frames, 'frame')} of the clip '{clip.clip_id}' at {float(playback_fps):g} "
                    f"fps, but its video has {clip.num_frames:,}. Set `clip_fps` in the playlists file to "
                    f"{float(complete_fps):g} if the segment shows the complete clip, or to {float(playback_fps):g} if "
                    "the clip was trimmed or its last frame was held. --keep-mistimed assumes the latter."
                )
            warning = "the playlist covers more or fewer frames than the video has; check clip_fps"
        self.summary.warnings[warning].append(
            f"{clip.clip_id} ({covered_frames} of {format_count(clip.num_frames, 'frame')})"
        )


def _get_screen_size(trial: Trial) -> Size:
    if trial.recorded.screen is None:
        raise InputError(
            f"{trial.recorded.log_path} states neither the position and size of the stimulus nor the screen size. "
            "Pass --screen, as in --screen 1920x1080, or export Pro Lab's 'Presented Media' columns."
        )
    return trial.recorded.screen


def _get_media_size(trial: Trial) -> Size:
    presentation = trial.recorded.presentation
    return presentation.media_size or presentation.display_size or _get_screen_size(trial)


def _infer_clip_size(trial: Trial) -> Size:
    """Return the size of a clip without a video, from its rectangle within the stimulus."""
    height, width = _get_media_size(trial)
    relative_rect = trial.entry.rectangle if trial.entry and trial.entry.rectangle else UNIT_RECTANGLE
    return max(1, round(height * relative_rect.height)), max(1, round(width * relative_rect.width))


def _infer_frame_count(trial: Trial, fps: Fraction, fps_assumed: bool) -> int:
    """Return the length of a clip without a video: its playlist segment, or the trial including its last sample."""
    if trial.entry:
        return trial.entry.segment.count_clip_frames(trial.entry.get_playback_fps(fps, fps_assumed))
    complete_frames = math.floor(trial.end_us * fps / 1_000_000)
    if complete_frames > MAX_FRAMES:
        return complete_frames
    (last_samples,) = trial.recorded.read_samples([(int(complete_frames * 1_000_000 / fps), trial.end_us)])
    return int(np.max(get_frames_at(last_samples["time_us"], fps) + 1, initial=complete_frames))
