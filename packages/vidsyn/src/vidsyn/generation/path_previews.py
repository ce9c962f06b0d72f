"""Drawing the paths that `n2a --insert` would follow on their sources, without a model."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from drivegaze.formats.generated_videos import write_mp4
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.utils.files import PathLike, escape_path, lock_output_directory
from drivegaze.utils.logging import show_progress
from drivegaze.video import iter_frames, read_video_info
from vidsyn.generation.insertion import TABLE_TRAJECTORY, Insertion, complete_geometry, parse_geometry
from vidsyn.generation.manifest_writer import COMMAND
from vidsyn.generation.options import Options, check_options
from vidsyn.generation.plan import PATH_PREVIEWS
from vidsyn.generation.preview import draw_box, get_preview_size, render_caption
from vidsyn.generation.requests import apply_start_frame, build_insertion_requests, deduplicate_names
from vidsyn.generation.sources import SourceWindow, check_precedes_accident, find_sources, find_window
from vidsyn.settings import load_preset

logger = logging.getLogger(__name__)

_BOX_RGB, _GROUND_TRACK_RGB, _HORIZON_RGB = (0, 213, 255), (255, 200, 0), (255, 255, 255)


@check_argument_types
def preview_trajectories(
    source: PathLike,
    out: PathLike,
    *,
    insert: str | Sequence[str],
    trajectory: PathLike | Sequence[PathLike] | None = None,
    geometry: Mapping[str, Any] | None = None,
    split: str | None = "auto",
    start_frame: int | None = None,
    seconds: float | None = None,
    seed: int = 0,
    samples: int = 1,
    limit: int | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> list[Path]:
    """Draw each path that the first attempt of `vidsyn.n2a` takes with the same arguments. No model is loaded.

    Args:
        source: A video, a directory of videos or frames, or a dataset.
        out: The output directory, which receives `paths/NAME.mp4`. `vidsyn.n2a` can use it afterward.
        insert, trajectory, geometry, split, start_frame, seed, samples, limit: As in `vidsyn.n2a`.
        seconds: The duration of each video. Default, and minimum: one window.
        overrides: Settings by dotted name. The window is that of `wan-vace`, 17 frames at 16 fps, unless
            "video.frames" or "video.fps" is set.

    Returns:
        The paths of the videos. Each shows the road user's box, its ground track, and the horizon.
    """
    check_options(Options(seconds=seconds, seed=seed, samples=samples, limit=limit), Options)
    video = load_preset("wan-vace").apply_overrides(overrides or {}, "--set").video
    sources = find_sources(Path(source), split, Path(out))
    requests = build_insertion_requests(sources, insert, trajectory, parse_geometry(geometry), None)
    requests = apply_start_frame(requests, start_frame) * samples
    names, paths, failures = deduplicate_names([escape_path(request.name) for request in requests]), list[Path](), []
    with lock_output_directory(Path(out), COMMAND):
        for index, (request, name) in enumerate(zip(show_progress(requests, "Drawing paths"), names, strict=True)):
            assert request.source and request.insertion
            if len(paths) == limit:
                break
            try:
                window = find_window(request.source, video, False, request.start_frame, request.last_frame, seconds)
                check_precedes_accident(request.source, window)
                frames = _render_path(request.insertion, window, seed + index)
                write_mp4(path := Path(out, PATH_PREVIEWS, f"{name}.mp4"), frames, window.fps, is_real=True)
                paths.append(path)
            except InputError as error:
                failures.append(f"{request.source.name} ({error})")
        if not paths:
            raise InputError(f"No source can be used: {format_truncated_list(failures)}.")
    if failures:
        logger.warning(f"Skipped sources ({len(failures):,}): {format_truncated_list(failures)}")
    return paths


def _render_path(insertion: Insertion, window: SourceWindow, seed: int) -> Iterator[np.ndarray]:
    """Yield the source's frames with the path, above a caption that states the geometry."""
    info, is_named = read_video_info(window.video), insertion.trajectory != TABLE_TRAJECTORY
    size, text = get_preview_size((info.height, info.width)), "The path interpolates the table's key frames."
    if is_named:
        geometry = complete_geometry(insertion.geometry, window)
        insertion, (heading, horizon) = replace(insertion, geometry=geometry), geometry.vanishing_point
        text = f"--horizon {horizon:.2f} --heading {heading:.2f} "
        text += f"--camera-height {geometry.camera_height:g} --fov {geometry.fov:g}"
        text += (
            "" if geometry.horizon is not None else ". The horizon could not be estimated from the ego-car's motion."
        )
    track = insertion.create_path(window, seed).track
    caption = render_caption(f"Path: {insertion.category}, {insertion.trajectory}", text, size[1])
    visible = track[~np.isnan(track[:, 0])]
    ground_track_px = (np.stack([visible[:, ::2].mean(axis=1), visible[:, 3]], axis=1) * size[::-1]).astype(np.int32)
    for frame, box in zip(iter_frames(window.video, window.frame_indices, size), track, strict=True):
        image = frame.copy()
        if is_named:
            column, row = round(heading * size[1]), round(horizon * size[0])
            cv2.line(image, (0, row), (size[1], row), _HORIZON_RGB)
            cv2.drawMarker(image, (column, row), _HORIZON_RGB, markerSize=12)
        cv2.polylines(image, [ground_track_px], False, _GROUND_TRACK_RGB, 2, cv2.LINE_AA)
        if not np.isnan(box[0]):
            draw_box(image, box, _BOX_RGB, 2)
        yield np.concatenate([image, caption])
