"""`vidsyn track`: tracking one road user through a video, and writing its boxes as a table."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
from rich.console import Console

from drivegaze.dataset.clip import Clip
from drivegaze.dataset.reader import Dataset, is_dataset
from drivegaze.formats.boxes import TRACK_COLUMNS, write_track
from drivegaze.formats.clip_ids import ClipIdResolver, derive_clip_id, find_clips
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.utils.files import PathLike
from drivegaze.video import iter_frames, read_metadata, read_video_info
from vidsyn.tracking.errors import TrackingError
from vidsyn.tracking.preview import PREVIEW_COMMENT, write_preview
from vidsyn.tracking.propagation import Track
from vidsyn.tracking.target_tracker import TargetTracker
from vidsyn.tracking.targets import parse_target

_GAZE_MAP_HEIGHT_PX = 180
_FRAME_DIRECTORY_FPS = 30


@check_argument_types
def track(
    video: PathLike,
    target: str | Sequence[float],
    *,
    out: PathLike | None = None,
    clip: str | None = None,
    start_frame: int = 0,
    frames: int | None = None,
    preview: PathLike | None = None,
    tracker: str | None = None,
    detector: str | None = None,
    clip_model: str | None = None,
    stride: int | None = None,
    device: str = "auto",
) -> Track:
    """Track one road user through a video with SAM 2.

    Args:
        video: A video file, a directory of frames, or with `clip` a dataset or a directory of videos.
        target: A point (x, y) or a box (x0, y0, x1, y1) in fractions of frame `start_frame`, a noun, or "gaze".
        out: A .csv file for the boxes table. By default none is written.
        clip: The id of the clip, if `video` contains several.
        start_frame: The index of the first frame. Default: 0.
        frames: The number of frames. Default: up to the last frame.
        preview: An .mp4 file for a video of the boxes. By default none is written.
        tracker: A SAM 2 video checkpoint. Default: "facebook/sam2.1-hiera-tiny".
        detector: The detector of road users, as in `vidsyn-eval`. Default: "detr".
        clip_model: The CLIP model that classifies objects that the detector misses. Default: ViT-B/32.
        stride: The maximum distance between segmented frames. Default: 4 on a CPU, and 1 on a GPU.
        device: "auto" (the default), "cpu", "cuda", "cuda:N" or "mps".

    Returns:
        The road user's box in each frame.

    Raises:
        TrackingError: There is no road user at `target`, or its track is lost. Nothing is written.
    """
    parsed_target = parse_target(target)
    target_tracker = TargetTracker(
        tracker=tracker, detector=detector, device=device, clip_model=clip_model, stride=stride
    )
    if out is not None:
        _check_output(Path(out), "--out", ".csv", _is_track_table)
    if preview is not None:
        _check_output(Path(preview), "--preview", ".mp4", _is_preview)
    name, source = _select_clip(Path(video), clip)
    video_path = source.get_verified_video() if isinstance(source, Clip) else source
    info = read_video_info(video_path)
    window = _select_frames(name, info.num_frames, start_frame, frames)
    if parsed_target.kind == "gaze" and not (isinstance(source, Clip) and source.has_gaze):
        raise TrackingError(f"--target gaze needs a dataset's clip with gaze, but '{name}' of {video} has none.")
    status = Console(stderr=True).status("Loading the models")

    @lru_cache(maxsize=1)
    def read_frame(index: int) -> np.ndarray:
        status.update(f"Tracking frame {index} of {window[0]} to {window[-1]}")
        [frame] = iter_frames(video_path, [index], keep_open=True)
        return frame

    def read_gaze_map(index: int) -> np.ndarray:
        assert isinstance(source, Clip)
        return source.maps([index], (_GAZE_MAP_HEIGHT_PX, round(_GAZE_MAP_HEIGHT_PX * info.width / info.height)))[0]

    try:
        with status:
            result = target_tracker.track_window(read_frame, window, parsed_target, read_gaze_map)
    except TrackingError as error:
        raise TrackingError(f"--target {parsed_target.key} in '{name}': {error}") from None
    if out is not None:
        write_track(Path(out), name, window, result.boxes, result.is_tracked)
    if preview is not None:
        fps = source.fps if isinstance(source, Clip) else float(info.fps or _FRAME_DIRECTORY_FPS)
        write_preview(Path(preview), video_path, fps, result)
    return result


def _select_clip(path: Path, requested_name: str | None) -> tuple[str, Clip | Path]:
    """Return the clip's id, as `vidsyn edit` names it, and the clip."""
    clips: dict[str, Clip | Path]
    clips = {clip.clip_id: clip for clip in Dataset(path)} if is_dataset(path) else {**find_clips(path)}
    if requested_name is None:
        if len(clips) != 1:
            raise InputError(
                f"{path} has {len(clips):,} clips. Choose one with --clip: {format_truncated_list(clips)}."
            )
        return next(iter(clips.items()))
    try:
        names = ClipIdResolver(clips)
        name = names.resolve_name(requested_name) or names.resolve_name(derive_clip_id(requested_name))
    except InputError:
        raise InputError(f"--clip {requested_name} matches several clips of {path}. Specify its full id.") from None
    if name is None:
        raise InputError(f"--clip {requested_name} is not in {path}, which has: {format_truncated_list(clips)}.")
    return name, clips[name]


def _select_frames(name: str, total_count: int, start_frame: int, frame_count: int | None) -> range:
    if not 0 <= start_frame < total_count:
        raise InputError(f"--start-frame must be from 0 to {total_count - 1} for '{name}', got {start_frame}.")
    max_count = total_count - start_frame
    if frame_count is not None and not 1 <= frame_count <= max_count:
        raise InputError(
            f"--frames must be from 1 to {max_count} for '{name}' from frame {start_frame}, got {frame_count}."
        )
    return range(start_frame, start_frame + (frame_count or max_count))


def _check_output(path: Path, option: str, suffix: str, is_previous_output: Callable[[Path], bool]) -> None:
    if path.is_dir() or path.suffix.lower() != suffix:
        raise InputError(f"{option} must be a file name that ends in {suffix}, got {path}.")
    if path.is_symlink() or (path.exists() and not is_previous_output(path)):
        raise InputError(f"{option} {path} exists, and `vidsyn track` did not write it. Specify another name.")


def _is_track_table(path: Path) -> bool:
    header = ",".join(TRACK_COLUMNS).encode() + b"\n"
    with path.open("rb") as file:
        return file.read(len(header)) == header


def _is_preview(path: Path) -> bool:
    with suppress(InputError):
        return read_metadata(path).get("comment") == PREVIEW_COMMENT
    return False
