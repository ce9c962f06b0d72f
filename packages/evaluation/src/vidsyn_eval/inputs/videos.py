"""Discovery of the videos to score, in an output directory of `vidsyn` or of any other model."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from drivegaze.dataset.windows import compute_fps_ratio, compute_window_offsets, compute_window_step
from drivegaze.formats.clip_ids import derive_clip_id, find_clips
from drivegaze.formats.manifest import MANIFEST_FILE, WINDOW_FPS, read_manifest
from drivegaze.utils.error_collection import map_collecting_errors
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.utils.files import compute_digest
from drivegaze.video import Size, VideoInfo, read_video_info
from vidsyn_eval.errors import MetricUnavailableError
from vidsyn_eval.inputs.metadata import VideoMetadata, apply_prompts_table, convert_manifest_entry, infer_group
from vidsyn_eval.inputs.rates import count_sampled_frames, get_frame_rate, normalize_fps, select_frames
from vidsyn_eval.inputs.windows import VideoWindow, format_frame_size, get_default_length, get_unpadded_size

logger = logging.getLogger(__name__)


class VideoIdentity(NamedTuple):
    """The generation request behind a video, by which two models' videos are paired. Saved runs store the fields."""

    clip: str
    start_frame: int
    prompt: str


@dataclass(frozen=True)
class Video:
    """A video file, its metadata, and the `window` of its frames that is scored."""

    name: str
    info: VideoInfo
    window: VideoWindow
    metadata: VideoMetadata
    source_key: str
    """Identifies the source clip, also across runs. Videos with the same key are not independent."""
    fps: float
    """The rate of the file's frames."""
    scored_fps: float
    """The rate at which `window` samples the frames, which is the same for every video of a run."""

    @property
    def size(self) -> Size:
        """The (height, width) at which the video is scored."""
        return self.window.size

    @property
    def identity(self) -> VideoIdentity:
        """The key that pairs this video with its counterpart in another run."""
        start_frame = (self.metadata.source_frames or [self.metadata.start_frame or 0])[0]
        return VideoIdentity(self.source_key, start_frame, self.metadata.prompt or "")

    def get_source_frames(self, source_fps: float | None) -> list[int] | None:
        """Return the source's frame index for each scored frame, or None if the metadata does not determine it."""
        if self.metadata.source_frames is not None:
            return [self.metadata.source_frames[frame] for frame in self.window.frames]
        if self.metadata.start_frame is None:
            return None
        step = compute_fps_ratio(source_fps, self.fps) if source_fps else 1
        if source_fps and self.metadata.fps is None:
            if self.info.fps and self.fps < min(normalize_fps(source_fps), WINDOW_FPS):
                raise InputError(
                    f"the video has {self.fps:g} fps and its source has {source_fps:g} fps, so its source frames are "
                    f"ambiguous. Set the column fps of --prompts FILE to {self.fps:g} if it plays in real time, or to "
                    f"{source_fps:g} if it shows consecutive source frames."
                )
            step = compute_window_step(source_fps) / compute_window_step(self.fps)
        offsets = compute_window_offsets(self.info.num_frames, step)
        return [self.metadata.start_frame + offsets[frame] for frame in self.window.frames]


def find_videos(
    root: Path, prompts: Path | None, length: int | None, size: Size | None = None, fps: float | None = None
) -> list[Video]:
    """Return every video at `root`, checked for readability, with a window of `length` frames sampled at `fps`.

    `prompts` is the path of a prompts table. By default, `fps` is the lowest of the videos' rates and 30.
    """
    if (root / MANIFEST_FILE).is_file():
        entries = {derive_clip_id(entry.video): entry for entry in read_manifest(root)}
        if not entries:
            raise InputError(f"{root / MANIFEST_FILE} lists no videos. Generate them again.")
        paths = {name: root / entries[name].video for name in sorted(entries)}
        metadata_by_name = {name: convert_manifest_entry(entry, root) for name, entry in entries.items()}
    else:
        paths = find_clips(root)
        metadata_by_name = dict.fromkeys(paths, VideoMetadata())
    if prompts is not None:
        metadata_by_name = apply_prompts_table(metadata_by_name, prompts)

    def probe_video(name: str) -> tuple[VideoInfo, Size | None, VideoMetadata]:
        info, metadata = read_video_info(paths[name]), metadata_by_name[name]
        metadata = replace(metadata, group=infer_group(metadata), fps=metadata.fps or _infer_fps(metadata, info))
        return info, get_unpadded_size(info, metadata.editor_mask), metadata

    probed = map_collecting_errors(probe_video, list(paths), "Checking videos")
    rates = [normalize_fps(metadata.fps or get_frame_rate(info)) for info, _, metadata in probed]
    length, fps = _select_sampling([info.num_frames for info, _, _ in probed], rates, length, fps)
    slow_videos = (f"{path} ({rate:g})" for path, rate in zip(paths.values(), rates, strict=True) if rate < fps)
    if names := format_truncated_list(slow_videos):
        raise InputError(f"--fps is {fps:g}, which exceeds the rate of {names}. Use {min(rates):g}.")
    videos, short_videos, source_keys = [], [], _compute_source_keys(metadata_by_name)
    for (name, path), (info, crop, metadata), rate in zip(paths.items(), probed, rates, strict=True):
        frame_count_text = format_count(info.num_frames, "frame")
        if metadata.source_frames is not None and (count := len(metadata.source_frames)) != info.num_frames:
            raise InputError(
                f"{path} has {frame_count_text}, but {root / MANIFEST_FILE} lists {count}. Generate it again."
            )
        if frames := select_frames(length, info.num_frames, rate, fps):
            window = VideoWindow(
                path, frames, (size[0], size[1]) if size else crop or (info.height, info.width), crop=crop
            )
            videos.append(Video(name, info, window, metadata, source_keys[name], rate, fps))
        else:
            short_videos.append(f"{path} ({frame_count_text})")
    length_text = format_count(length, "frame")
    if names := format_truncated_list(short_videos):
        raise InputError(f"Videos are too short for {length_text} at {fps:g} fps: {names}. Specify a smaller --frames.")
    if min(rates) < max(rates):
        logger.warning(f"The videos have {min(rates):g} to {max(rates):g} fps, so all are scored at {fps:g} fps.")
    if count := sum(count_sampled_frames(video.info.num_frames, video.fps, fps) > length for video in videos):
        logger.warning(f"Scoring only the first {length_text} of {format_count(count, 'longer video')}; see --frames.")
    return videos


def _infer_fps(metadata: VideoMetadata, info: VideoInfo) -> float | None:
    """Return the frame rate of a source from the prompts table if it has the video's frame count, or else None."""
    if metadata.made_by_vidsyn or metadata.source is None:
        return None
    source_info = read_video_info(metadata.source)
    return get_frame_rate(source_info) if source_info.num_frames == info.num_frames else None


def _select_sampling(
    frame_counts: Sequence[int], rates: Sequence[float], length: int | None, fps: float | None
) -> tuple[int, float]:
    """Return the number of frames to score and their rate, filling in the defaults for `length` and `fps`."""
    # Videos of one rate that are scored on all their frames keep that rate, even above 30 fps.
    uses_all_frames = set(frame_counts) == {length or get_default_length(frame_counts)} and len(set(rates)) == 1
    fps = normalize_fps(fps or (rates[0] if uses_all_frames else min(*rates, WINDOW_FPS)))
    counts = [count_sampled_frames(count, rate, fps) for count, rate in zip(frame_counts, rates, strict=True)]
    has_equal_lengths = set(frame_counts) == {get_default_length(frame_counts)}
    return length or (min(counts) if has_equal_lengths else get_default_length(counts)), fps


def _compute_source_keys(metadata_by_name: dict[str, VideoMetadata]) -> dict[str, str]:
    """Return the source key of each video.

    It is the first available of: the clip id, the source's path relative to the common directory of all sources, the
    prompt's digest with a sequence number, and the video's name.
    """
    paths = {
        name: _strip_drive(item.source) for name, item in metadata_by_name.items() if item.source and not item.clip_id
    }
    common_directory = os.path.commonpath([path.parent for path in paths.values()]) if paths else ""
    keys, prompt_counts = {}, Counter[str]()
    for name, metadata in sorted(metadata_by_name.items()):
        if metadata.clip_id or name in paths:
            keys[name] = metadata.clip_id or derive_clip_id(paths[name].relative_to(common_directory).as_posix())
        elif metadata.prompt:
            prompt_counts[metadata.prompt] += 1
            keys[name] = f"{compute_digest(metadata.prompt)}-{prompt_counts[metadata.prompt]}"
        else:
            keys[name] = name
    return keys


def _strip_drive(path: Path) -> Path:
    """Remove the Windows drive, because paths on different drives have no common directory."""
    return Path("/", *path.resolve().parts[1:])


def get_common_size(videos: Sequence[Video]) -> Size | None:
    """Return the scored size of `videos`, or None if their sizes differ."""
    return videos[0].size if len({video.size for video in videos}) == 1 else None


def require_prompts(videos: Sequence[Video]) -> list[str]:
    """Return the prompt of each video, or raise `MetricUnavailableError` if any is missing."""
    if paths := format_truncated_list(video.window.path for video in videos if not video.metadata.prompt):
        raise MetricUnavailableError(f"No prompt for {paths}. Specify --prompts FILE with columns video and prompt.")
    return [video.metadata.prompt or "" for video in videos]


def require_length(videos: Sequence[Video], min_length: int, metric_label: str) -> None:
    """Raise `MetricUnavailableError` for `metric_label` if the videos have fewer than `min_length` scored frames."""
    if (length := len(videos[0].window.frames)) < min_length:
        raise MetricUnavailableError(
            f"{metric_label} needs at least {min_length} frames per video, got {length} for "
            f"{format_truncated_list(video.window.path for video in videos)}. Use longer videos or a larger --frames."
        )


def build_base_protocol(videos: Sequence[Video], **counts: int) -> dict[str, Any]:
    """Return the protocol fields that all scores have. `counts` describe this run rather than the method."""
    size, sizes = get_common_size(videos), ((video.source_key, video.size) for video in videos)
    return {
        "frames": len(videos[0].window.frames),
        "fps": videos[0].scored_fps,
        "size": format_frame_size(size) if size else f"several ({compute_digest(sorted(sizes))})",
        "interval": "95%, jackknife over source clips",
        "counts": {
            "source_clips": len({video.source_key for video in videos}),
            "seen_in_training": sum(video.metadata.seen_in_training for video in videos),
            "videos_with_assumed_fps": sum(not (video.metadata.fps or video.info.fps) for video in videos),
            **counts,
        },
    }
