"""`drivegaze overlay`: videos and figures of clips with their true gaze and with models' predictions."""

import logging
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from drivegaze.builder.subject_lookup import resolve_subjects
from drivegaze.dataset.clip import Clip
from drivegaze.dataset.reader import Dataset
from drivegaze.formats.clip_ids import ClipIdResolver
from drivegaze.report import drawing, overlay_files
from drivegaze.report.frame_selection import FrameSelection, resolve_frames, select_figure_frames
from drivegaze.report.overlay_video import VideoTask, check_video_size, write_overlay_video
from drivegaze.report.panels import BoxSelection, PanelSpec
from drivegaze.report.predicted_maps import PredictionSource, find_clip_predictions
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.utils.files import PathLike
from drivegaze.utils.sizes import PixelSize, SizeArgument, resolve_size
from drivegaze.utils.workers import WorkerPool
from drivegaze.video import Size

logger = logging.getLogger(__name__)

FigureLayout = Literal["rows", "columns"]
MAX_SIDE_PX = 4096
_PANEL_SIZE, _GIF_PANEL_SIZE = (640, 640), (480, 480)
_MIN_PARALLEL_PIXELS = 60 * 1280 * 720


@check_argument_types
def write_overlay(
    dataset: PathLike,
    clip_ids: str | Iterable[str],
    out: PathLike,
    *,
    predictions: Mapping[str, PathLike | PredictionSource] | None = None,
    frames: FrameSelection | Mapping[str, FrameSelection] | None = None,
    boxes: BoxSelection = "all",
    scanpath_s: float = 0,
    layout: FigureLayout = "rows",
    subjects: Collection[str] | None = None,
    key: PathLike | None = None,
    size: "SizeArgument | None" = None,  # quoted, so that `resolve_size` reports a wrong type, with an example
    with_video: bool = True,
    roots: Mapping[str, PathLike] | None = None,
    workers: int | None = None,
) -> list[Path]:
    """Draw the true gaze of clips, and models' predictions beside it, as videos, a GIF or a still figure.

    Each heatmap is scaled to its own peak. A frame whose prediction is missing or corrupt is labeled "No prediction".

    Args:
        dataset: The dataset directory.
        clip_ids: One or more clip ids, or unambiguous suffixes of them.
        out: An `.mp4` or `.gif` file for one clip, a `.png` or `.pdf` file for a figure of all clips, or a directory
            that receives `<clip_id>.mp4` for each clip. An existing file is replaced only if it is an earlier overlay.
        predictions: Each model's directory of predictions by the model's name, in the order of the panels. A
            `PredictionSource` in place of a directory specifies format options. The default is no model.
        frames: The frame indices from 0, as a slice or a sequence, or a mapping from each of `clip_ids` to its
            indices. Frames are drawn in increasing order. A video defaults to all frames. A figure of one clip
            defaults to four evenly spaced frames, and a figure of several clips to each clip's collision frame or
            middle frame. A figure's default frames are selected from the frames that have predictions.
        boxes: Which of the dataset's boxes to draw: "all", which is the default, "causal" or "none".
        scanpath_s: The duration in seconds of each subject's preceding fixations to draw. The default, 0, draws none.
        layout: Whether a figure's frames are its "rows", which is the default, or its "columns".
        subjects: The subjects to draw, by code or by participant name. The default is all subjects. The legend shows
            the codes in either case, unless the dataset itself stores names.
        key: The subject key file that translates names to codes. The default is `<dataset>.subjects.json`.
        size: The maximum size of each panel in pixels, up to 4,096 per side, as a string such as "1280x720" or a
            (height, width) pair that is not portrait. The aspect ratio is preserved. The default is the size of the
            clip for an MP4 file without predictions, a longer side of 480 for a GIF, and of 640 otherwise.
        with_video: Whether to draw on the clip's frames, which is the default. Otherwise, and for clips that have no
            video, the background is plain.
        roots: The current directories of videos that have moved, by root name, as for `drivegaze.open`.
        workers: The number of worker processes. The default is one per CPU core.

    Returns:
        The paths of the videos in the order of `clip_ids`, or the one path of the figure.
    """
    max_size = None if size is None else resolve_size(size, "size")
    _validate_options(max_size, boxes, scanpath_s, layout)
    opened_dataset = Dataset(dataset, roots=roots)
    clips_by_name = _find_clips(opened_dataset, [clip_ids] if isinstance(clip_ids, str) else list(clip_ids))
    clips = list({clip.clip_id: clip for clip in clips_by_name.values()}.values())
    subjects = resolve_subjects(opened_dataset, subjects, key)
    for clip in clips:
        clip.maps([], (1, 1), subjects=subjects)  # rejects a clip without the required gaze before anything is written
        if scanpath_s and not clip.has_viewers:
            raise InputError(f"--scanpath requires gaze samples of individual subjects, which '{clip.clip_id}' lacks.")
    output_paths = overlay_files.get_output_paths(clips, Path(out))
    overlay_files.check_overwrite(output_paths, opened_dataset)
    suffix = output_paths[0].suffix.lower()
    is_figure = suffix in overlay_files.FIGURE_SUFFIXES
    if suffix != ".mp4" or predictions:
        max_size = max_size or PixelSize(*(_GIF_PANEL_SIZE if suffix == ".gif" else _PANEL_SIZE))
    frames_by_clip = resolve_frames(frames, clips_by_name)
    models = [find_clip_predictions(*model, opened_dataset, clips) for model in (predictions or {}).items()]
    colors, specs = drawing.assign_subject_colors(opened_dataset), []
    for clip in clips:
        clip_predictions = [model[clip.clip_id] for model in models]
        if (indices := frames_by_clip.get(clip.clip_id)) is None:
            indices = (
                select_figure_frames(clip, clip_predictions, len(clips)) if is_figure else np.arange(clip.num_frames)
            )
        panel_size = drawing.fit_size(clip, max_size or (min(clip.height, MAX_SIDE_PX), min(clip.width, MAX_SIDE_PX)))
        source = _get_video_path(clip) if with_video else None
        specs.append(
            PanelSpec(clip.clip_id, indices, panel_size, source, subjects, colors, clip_predictions, boxes, scanpath_s)
        )
        _warn_of_missing_predictions(specs[-1])
    if is_figure:
        from drivegaze.report.overlay_figure import write_figure  # deferred, because videos need no plotting code

        write_figure(opened_dataset, specs, output_paths[0], frames_are_rows=layout == "rows")
        return output_paths
    tasks = [VideoTask(opened_dataset.handle, spec, path) for spec, path in zip(specs, output_paths, strict=True)]
    for task in tasks:
        check_video_size(task)
    with WorkerPool(workers) as pool:
        pixel_count = sum(len(task.spec.frames) * task.grid.size[0] * task.grid.size[1] for task in tasks)
        return list(pool.map(write_overlay_video, tasks, "Writing overlays", small=pixel_count < _MIN_PARALLEL_PIXELS))


def _validate_options(max_size: Size | None, boxes: str, scanpath_s: float, layout: str) -> None:
    if max_size and not all(2 <= side <= MAX_SIDE_PX for side in max_size):
        raise InputError(f"--size must be from 2 to {MAX_SIDE_PX} pixels per side, got {max_size[1]}x{max_size[0]}.")
    if not scanpath_s >= 0:
        raise InputError(f"--scanpath must be a duration >= 0 in seconds, got {scanpath_s}.")
    for name, value, choices in ("boxes", boxes, get_args(BoxSelection)), ("layout", layout, get_args(FigureLayout)):
        if value not in choices:
            raise InputError(f"--{name} must be one of {', '.join(choices)}, got '{value}'.")


def _warn_of_missing_predictions(spec: PanelSpec) -> None:
    for prediction in spec.predictions:
        if len(missing := np.setdiff1d(spec.frames, prediction.maps.frames)):
            logger.warning(
                f"'{prediction.name}' has no prediction for {format_count(len(missing), 'frame')} of '{spec.clip_id}' "
                f"({format_truncated_list(missing, 3)}). Select the predicted frames with --frames."
            )


def _find_clips(dataset: Dataset, names: list[str]) -> dict[str, Clip]:
    all_ids = [clip.clip_id for clip in dataset]
    resolver, matches, hint = ClipIdResolver(all_ids), {}, f"Available clips: {format_truncated_list(all_ids)}."
    for name in names:
        try:
            matches[name] = resolver.resolve_name(name)
        except InputError:
            raise InputError(f"'{name}' matches several clips in {dataset.path}. Specify the full clip id.") from None
    if unknown_names := [f"'{name}'" for name, clip_id in matches.items() if clip_id is None]:
        raise InputError(f"{dataset.path} has no clip {format_truncated_list(unknown_names)}. {hint}")
    if not matches:
        raise InputError(f"`clip_ids` must contain at least one clip id, got none. {hint}")
    return {name: dataset[clip_id] for name, clip_id in matches.items() if clip_id is not None}


def _get_video_path(clip: Clip) -> Path | None:
    try:
        return clip.get_verified_video() if clip.video else None
    except InputError as error:
        raise InputError(f"{error} Pass --no-video to draw the gaze on a plain background.") from None
