"""Reading and writing video: files through PyAV, and directories of numbered images."""

from drivegaze.video.images import IMAGE_SUFFIXES, Size, resize_image, resize_image_fast
from drivegaze.video.index import VIDEO_SUFFIXES, compute_content_digest, count_frames, read_metadata, read_video_info
from drivegaze.video.reader import (
    iter_frames,
    iter_yuv,
    load_frames,
    read_frames,
    split_yuv_planes,
    validate_frame_indices,
)
from drivegaze.video.scanning import VideoInfo
from drivegaze.video.writer import write_gif, write_video

__all__ = [
    "IMAGE_SUFFIXES",
    "VIDEO_SUFFIXES",
    "Size",
    "VideoInfo",
    "compute_content_digest",
    "count_frames",
    "iter_frames",
    "iter_yuv",
    "load_frames",
    "read_frames",
    "read_metadata",
    "read_video_info",
    "resize_image",
    "resize_image_fast",
    "split_yuv_planes",
    "validate_frame_indices",
    "write_gif",
    "write_video",
]
