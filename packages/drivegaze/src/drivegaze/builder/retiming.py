"""Assigning times to the samples of logs that have frame indices instead of timestamps."""

import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np

from drivegaze.builder.geometry import probe_videos
from drivegaze.builder.presentations import RecordedPresentation
from drivegaze.dataset.playlists import PlaylistEntry, get_playlist_key
from drivegaze.dataset.records import ClipRecord
from drivegaze.formats.clip_ids import ClipIdResolver, derive_clip_id
from drivegaze.gaze.alignment import parse_frame_rate
from drivegaze.logs.recording import NOMINAL_FPS, SAMPLE_DTYPE
from drivegaze.utils.workers import WorkerPool


def convert_frame_indexed_times(
    presentations: list[RecordedPresentation],
    videos: Mapping[str, Path],
    clips: Mapping[str, ClipRecord],
    playlists: Mapping[str, list[PlaylistEntry]] | None,
    default_fps: Fraction,
    pool: WorkerPool,
) -> list[RecordedPresentation]:
    """Convert each frame-indexed presentation to the frame times of its playlist or clip, and return them all.

    The frame times come from `playlists`, else from `videos`, else from the dataset's `clips`, which are all keyed by
    name. `default_fps` is for clips that state no frame rate.
    """
    stimuli = {recorded.presentation.stimulus for recorded in presentations if recorded.is_frame_indexed}
    if not stimuli:
        return presentations
    timings: dict[str, tuple[Fraction, np.ndarray | None, int]] = dict.fromkeys(stimuli, (default_fps, None, 0))
    video_ids, existing_ids, paths = ClipIdResolver(videos), ClipIdResolver(clips), {}
    for stimulus in stimuli:
        if playlists is not None:
            if entries := playlists.get(get_playlist_key(stimulus)):
                timings[stimulus] = entries[0].segment.fps, None, 0
        elif clip_id := video_ids.resolve_name(derive_clip_id(stimulus)):
            paths[stimulus] = videos[clip_id]
        elif (clip_id := existing_ids.resolve_name(derive_clip_id(stimulus))) and (clip := clips[clip_id]).video:
            edges_us = np.array(clip.frame_edges_us) if clip.frame_edges_us else None
            timings[stimulus] = parse_frame_rate(clip.fps), edges_us, clip.video_start_us or 0
    for stimulus, (info, _) in probe_videos(paths, pool).items():
        timings[stimulus] = parse_frame_rate(info.fps or default_fps), info.uneven_edges_us, info.start_us
    return [
        _convert_times(recorded, *timings[recorded.presentation.stimulus]) if recorded.is_frame_indexed else recorded
        for recorded in presentations
    ]


def _convert_times(
    recorded: RecordedPresentation, fps: Fraction, frame_edges_us: np.ndarray | None, start_us: int
) -> RecordedPresentation:
    """Convert the nominal times in the spill files of `recorded` in place, and return the updated presentation."""

    def convert_times_us(nominal_times_us: np.ndarray) -> np.ndarray:
        frames = nominal_times_us * (NOMINAL_FPS / 1e6)
        if frame_edges_us is None:
            return frames * float(1e6 / fps)
        frames_past_end = np.maximum(frames - (len(frame_edges_us) - 1), 0)
        return np.interp(frames, np.arange(len(frame_edges_us)), frame_edges_us) + frames_past_end * float(1e6 / fps)

    if not recorded.sample_count:
        return recorded
    rows = slice(recorded.first_sample, recorded.first_sample + recorded.sample_count)
    samples, times_us = (
        np.memmap(recorded.spill_path, SAMPLE_DTYPE),
        np.memmap(f"{recorded.spill_path}.times", np.int64),
    )
    frame_count = int(times_us[rows][-1]) * NOMINAL_FPS // 10**6 + 1
    offset_us = start_us - recorded.latency_us  # alignment subtracts the video track's start time again
    samples["time_us"][rows] = times_us[rows] = np.rint(convert_times_us(times_us[rows])) + offset_us
    samples.flush()
    times_us.flush()
    end_us = math.ceil(round(convert_times_us(np.array([frame_count * 1e6 / NOMINAL_FPS]))[0], 3))
    return replace(
        recorded,
        presentation=replace(recorded.presentation, end_us=start_us + end_us),
        rate_hz=recorded.rate_hz * frame_count * 1e6 / NOMINAL_FPS / end_us,
        is_frame_indexed=False,
    )
