"""The reference set of a Fréchet distance: one window from each real clip."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from drivegaze.dataset.clip import Clip
from drivegaze.dataset.reader import Dataset, is_dataset
from drivegaze.formats.clip_ids import derive_clip_id, find_clips
from drivegaze.formats.manifest import MANIFEST_FILE, REAL_WINDOW_DIRECTORY, WINDOW_FPS, read_manifest
from drivegaze.utils.error_collection import map_collecting_errors
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.video import Size, VideoInfo, compute_content_digest, read_video_info
from vidsyn_eval.errors import MetricUnavailableError
from vidsyn_eval.inputs.metadata import VideoMetadata, convert_manifest_entry
from vidsyn_eval.inputs.rates import count_sampled_frames, get_frame_rate, normalize_fps, select_frames
from vidsyn_eval.inputs.splits import resolve_split
from vidsyn_eval.inputs.windows import VideoWindow, get_unpadded_size
from vidsyn_eval.settings import AUTO_SPLIT

logger = logging.getLogger(__name__)


class _RealClip(NamedTuple):
    """A real video. Its window ends at `last_frame` if that is set, and otherwise starts at `first_frame`."""

    name: str
    path: Path
    fps: float | None = None
    last_frame: int | None = None
    first_frame: int = 0


@dataclass(frozen=True)
class RealWindows:
    """The windows of the real clips by name, and the counts of the clips that were skipped."""

    windows: dict[str, VideoWindow]
    sources: list[str]
    """The clip of each window: its id if `has_clip_ids`, and otherwise a digest of its content."""
    has_clip_ids: bool
    """Whether a dataset or a manifest records the clips' ids. Otherwise they have only file names."""
    fps: float
    """The rate at which the windows are sampled."""
    selection_rule: str
    """How the windows were selected. The protocol stores this text, and comparisons require it to be equal."""
    too_short_count: int
    missing_video_count: int
    is_compressed: bool
    """Whether the scored frames have the compression artifacts of the encoder of generated videos."""


def is_vidsyn_output(root: Path) -> bool:
    """Return whether `root` contains generated videos, or the real windows that a protocol wrote next to them."""
    return _find_manifest_directory(root) is not None


def _find_manifest_directory(root: Path) -> Path | None:
    candidates = [
        root,
        *(path.parent for path in (root.absolute(), root.resolve()) if path.name == REAL_WINDOW_DIRECTORY),
    ]
    return next((directory for directory in candidates if (directory / MANIFEST_FILE).is_file()), None)


def find_real_windows(
    root: Path, split: str, length: int, size: Size | None, compress: bool = False, fps: float = WINDOW_FPS
) -> RealWindows:
    """Return one window from each real clip, with the duration of `length` frames at `fps`.

    If a clip's rate is below `fps`, all windows are sampled at that rate, and so have fewer than `length` frames.
    """
    if is_dataset(root):
        split = resolve_split(dataset := Dataset(root), split)
        clips, missing_count = _list_dataset_clips(dataset, split)
        rule = f"one a clip of the split '{split}': ending at the collision where known, else the first"
    elif split not in (AUTO_SPLIT, "all"):
        raise InputError(f"--real-split is '{split}', but {root} is not a dataset and has no splits. Omit the option.")
    else:
        clips, missing_count = [_RealClip(name, path) for name, path in _list_videos(root).items()], 0
        rule = "one a video: the first"
    metadata = {}
    if directory := _find_manifest_directory(root):
        entries = read_manifest(directory)
        metadata = {derive_clip_id(entry.video): convert_manifest_entry(entry, directory) for entry in entries}

    def probe_clip(clip: _RealClip) -> tuple[VideoInfo, Size | None]:
        info = read_video_info(clip.path)
        return info, get_unpadded_size(info, metadata.get(clip.name, VideoMetadata()).editor_mask)

    windows, short_paths, probed = {}, [], map_collecting_errors(probe_clip, clips, "Checking real clips")
    rates = [normalize_fps(clip.fps or get_frame_rate(info)) for clip, (info, _) in zip(clips, probed, strict=True)]
    if is_downsampled := min(rates, default=fps) < fps:
        length, fps = count_sampled_frames(length, fps, min(rates)), min(rates)
    sampling = f"{format_count(length, 'frame')} at {fps:g} fps"
    if is_downsampled:
        logger.warning(f"The distances use {sampling}, the rate of the real clip {clips[rates.index(fps)].path}.")
    for clip, (info, crop), rate in zip(clips, probed, rates, strict=True):
        if frames := select_frames(length, info.num_frames, rate, fps, clip.last_frame, clip.first_frame):
            windows[clip.name] = VideoWindow(
                clip.path, frames, size or crop or (info.height, info.width), compress, crop
            )
        else:
            short_paths.append(clip.path)
    if len(windows) < 2:
        raise MetricUnavailableError(
            f"A Fréchet distance needs at least 2 real clips of {sampling}, but {root} has {len(windows)}. "
            f"Specify more clips{', --real-split all' * is_dataset(root)} or a smaller --frames."
        )
    if short_paths:
        logger.warning(f"Skipped real clips that are too short for {sampling}: {format_truncated_list(short_paths)}.")
    if has_clip_ids := is_dataset(root) or any(item.clip_id for item in metadata.values()):
        sources = [metadata.get(name, VideoMetadata()).clip_id or name for name in windows]
    else:
        digests = map_collecting_errors(
            compute_content_digest, [window.path for window in windows.values()], "Identifying real clips"
        )
        sources, names = map(list, zip(*sorted(zip(digests, windows, strict=True)), strict=True))
        windows = {name: windows[name] for name in names}
    # Resizing removes the encoder's artifacts, and local edits are encoded almost losslessly.
    is_native_size = all((info.height, info.width) == size for info, _ in probed)
    is_encoded = compress or (
        bool(metadata) and is_native_size and not any(item.editor_mask for item in metadata.values())
    )
    return RealWindows(windows, sources, has_clip_ids, fps, rule, len(short_paths), missing_count, is_encoded)


def _list_videos(root: Path) -> dict[str, Path]:
    """Return the videos' paths by name. A manifest takes precedence, since masks and previews are next to it."""
    if not (root / MANIFEST_FILE).is_file():
        return find_clips(root)
    return dict(sorted((derive_clip_id(entry.video), root / entry.video) for entry in read_manifest(root)))


def _list_dataset_clips(dataset: Dataset, split: str) -> tuple[list[_RealClip], int]:
    """Return the clips of `split` that have a video, and the count of those that have none."""

    def locate_video(clip: Clip) -> _RealClip:
        return _RealClip(
            clip.clip_id, clip.get_verified_video(), clip.fps, clip.collision_frame, clip.valid_frame_range[0]
        )

    clips = dataset.select(split)
    video_clips = [clip for clip in clips if clip.video is not None]
    if (missing_ids := [clip.clip_id for clip in clips if clip.video is None]) and video_clips:
        logger.warning(f"Skipped real clips with no video in the dataset: {format_truncated_list(missing_ids)}.")
    # If no clip has a video, the first clip raises an error that explains how to obtain the videos.
    return map_collecting_errors(locate_video, video_clips or clips[:1], "Finding real clips"), len(missing_ids)
