"""Reading each video's gaze maps from a dataset or from a directory of maps."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from drivegaze.dataset.reader import Dataset, is_dataset
from drivegaze.gaze.map_arrays import extract_grayscale
from drivegaze.utils.error_collection import map_collecting_errors
from drivegaze.utils.errors import InputError, format_count
from drivegaze.video import read_frames, read_video_info
from vidsyn_eval.inputs.rates import get_frame_rate
from vidsyn_eval.inputs.videos import Video
from vidsyn_eval.metrics.afd import AfdRegions, compute_gaze_regions


@dataclass(frozen=True)
class VideoGaze:
    """The gaze on the scored frames of one video. A frame without gaze has None in `regions`."""

    regions: list[AfdRegions | None]
    read_maps: Callable[[], Iterable[np.ndarray]]
    """Reads the uint8 (height, width) maps on demand, because the maps of all videos would not fit in memory."""

    @classmethod
    def from_reader(cls, reader: Callable[[], Iterable[np.ndarray]]) -> VideoGaze:
        """Compute the regions of the maps that `reader` returns."""
        return cls([compute_gaze_regions(gaze_map) for gaze_map in reader()], reader)


def read_gaze(root: Path, videos: Sequence[Video]) -> list[VideoGaze]:
    """Read the gaze of each of `videos` from `root`, a dataset or a directory that contains `<video>/maps/`."""
    if not root.is_dir():
        raise InputError(f"--gaze must be a dataset or a directory of <video>/maps/, but {root} is not a directory.")
    dataset = Dataset(root) if is_dataset(root) else None

    def read_video_gaze(video: Video) -> VideoGaze:
        try:
            return _read_from_directory(root, video) if dataset is None else _read_from_dataset(dataset, root, video)
        except InputError as error:
            raise InputError(f"{video.window.path}: {error}") from None

    gazes = map_collecting_errors(read_video_gaze, videos, "Reading gaze")
    if not any(any(gaze.regions) for gaze in gazes):
        raise InputError(f"{root} has no gaze on any scored frame. Check the videos' clip ids and source frames.")
    return gazes


def _read_from_dataset(dataset: Dataset, root: Path, video: Video) -> VideoGaze:
    clip_id = video.metadata.clip_id
    if clip_id is not None and clip_id not in dataset:
        raise InputError(f"{root} has no clip '{clip_id}'. Set --gaze to the dataset that the video was made from.")
    if clip_id is None or (frames := video.get_source_frames(dataset[clip_id].fps)) is None:
        raise InputError("Afd against a dataset needs the clip_id and start_frame. Specify them with --prompts FILE.")
    clip = dataset[clip_id]
    return VideoGaze.from_reader(lambda: clip.maps(frames)) if clip.has_maps else VideoGaze([None] * len(frames), list)


def _read_from_directory(root: Path, video: Video) -> VideoGaze:
    """Read the video's own maps if there is one per frame, and otherwise those of its source clip."""
    video_maps, source_maps = root / video.name / "maps", root / (video.metadata.clip_id or video.name) / "maps"
    if video_maps.is_dir() and read_video_info(video_maps).num_frames == video.info.num_frames:
        directory, frames = video_maps, video.window.frames
    elif source_maps.is_dir() and (source_frames := video.get_source_frames(_get_source_fps(video))):
        directory, frames = source_maps, source_frames
    elif video_maps.is_dir():
        raise InputError(
            f"the video has {format_count(video.info.num_frames, 'frame')}, but {video_maps} has "
            f"{format_count(read_video_info(video_maps).num_frames, 'map')}. Provide one map per frame, or "
            "specify the video's start_frame with --prompts FILE."
        )
    else:
        raise InputError(f"the directory {video_maps} is missing. It must contain one gaze map per frame.")
    return VideoGaze.from_reader(lambda: (_read_map(directory, frame) for frame in frames))


def _get_source_fps(video: Video) -> float | None:
    """Return the source's frame rate if it is needed to sample the maps with the same stride as the source."""
    source = video.metadata.source
    return (
        get_frame_rate(read_video_info(source))
        if video.metadata.source_frames is None and source and source.exists()
        else None
    )


def _read_map(directory: Path, frame: int) -> np.ndarray:
    if (gaze_map := extract_grayscale(read_frames(directory, [frame])[0])) is None:
        raise InputError(f"{directory} contains color images. Expected grayscale maps, with 0 for no gaze.")
    return gaze_map
