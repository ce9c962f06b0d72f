"""CPU time to read a window from a short clip and from one ten times as long, in each container.

    uv run benchmarks/seeking.py

The clips are synthetic, 320x180 with B-frames and a keyframe every 50 frames. Each window is 16 frames at a random
start, read by opening the file again, as a shuffled loader does. The time excludes indexing, which is done once.
"""

import tempfile
import time
from pathlib import Path

import av
import numpy as np

from drivegaze.video import read_frames, read_video_info

FRAME_COUNTS, WINDOW_LENGTH, WINDOW_COUNT = (300, 3000), 16, 20
ENCODINGS = [("mp4", "libx264"), ("ts", "libx264"), ("avi", "libx264"), ("avi", "mpeg4"), ("mpg", "mpeg2video")]


def write_clip(path: Path, codec: str, frame_count: int) -> None:
    blocks = np.random.default_rng(0).integers(256, size=(18, 32, 3), dtype=np.uint8)
    image = blocks.repeat(10, axis=0).repeat(10, axis=1)
    options = {"g": "50", "bf": "2", "threads": "1"} | ({"preset": "superfast"} if codec == "libx264" else {})
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, options, width=320, height=180)
        for shift in range(frame_count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(image, shift, axis=1), "rgb24")))
        container.mux(stream.encode())


def measure_window_ms(path: Path) -> float:
    starts = np.random.default_rng(0).integers(read_video_info(path).num_frames - WINDOW_LENGTH, size=WINDOW_COUNT)
    start_s = time.process_time()
    for start in starts:
        read_frames(path, range(start, start + WINDOW_LENGTH))
    return (time.process_time() - start_s) / WINDOW_COUNT * 1000


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        for suffix, codec in ENCODINGS:
            times_ms = []
            for frame_count in FRAME_COUNTS:
                write_clip(path := Path(directory, f"{codec}-{frame_count}.{suffix}"), codec, frame_count)
                times_ms.append(measure_window_ms(path))
            short_ms, long_ms = times_ms
            print(f"{suffix:4} {codec:11} {short_ms:6.1f} ms {long_ms:6.1f} ms {long_ms / short_ms:5.1f}x")


if __name__ == "__main__":
    main()
