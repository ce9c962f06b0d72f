"""Benchmark baselines: typical implementations and lower bounds. Each uses all cores if its drivegaze job does."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import av
import cv2
import decord
import pandas as pd
import pyarrow.csv
import pyarrow.parquet as pq

from workloads.shapes import StudyShape
from workloads.windows import LOAD_SIZE, sample_windows


def _run_in_threads(function: Callable[[Any], object], items: Iterable[object]) -> None:
    """Threads are enough to use all cores, because PyAV and OpenCV release the GIL."""
    cv2.setNumThreads(1)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(function, items))


def read_logs(shape: StudyShape, seed: int) -> None:
    for path in Path("logs").iterdir():
        pd.read_csv(path, sep="\t")


def parse_logs(shape: StudyShape, seed: int) -> None:
    """Parse every log with Arrow, converting only one column."""
    parse_options = pyarrow.csv.ParseOptions(delimiter="\t")
    convert_options = pyarrow.csv.ConvertOptions(include_columns=["Sensor"])
    for path in Path("logs").iterdir():
        pyarrow.csv.read_csv(path, parse_options=parse_options, convert_options=convert_options)


def read_parquet(shape: StudyShape, seed: int) -> None:
    for path in Path("dataset").rglob("*.parquet"):
        pq.read_table(path)


def read_video_packets(shape: StudyShape, seed: int) -> None:
    """Demux every video without decoding it."""

    def count_packets(path: Path) -> int:
        with av.open(path) as container:
            return sum(1 for _ in container.demux())

    _run_in_threads(count_packets, Path("clips").iterdir())


def convert_to_jpeg(shape: StudyShape, seed: int) -> None:
    """Decode, resize and JPEG-encode every frame, without writing files."""
    options = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    options += [cv2.IMWRITE_JPEG_QUALITY, 92, cv2.IMWRITE_JPEG_OPTIMIZE, 1]

    def convert_video(path: Path) -> None:
        with av.open(path) as container:
            reformatter, stream = av.video.reformatter.VideoReformatter(), container.streams.video[0]
            stream.codec_context.thread_count = 1
            for frame in container.decode(stream):
                resized = reformatter.reformat(frame, *LOAD_SIZE[::-1], "bgr24", interpolation="AREA", threads=1)
                cv2.imencode(".jpg", resized.to_ndarray(), options)

    _run_in_threads(convert_video, Path("clips").iterdir())


def read_validation_inputs(shape: StudyShape, seed: int) -> None:
    """Read what `validate` must read: every gaze sample, every video packet, and 500 maps."""
    read_parquet(shape, seed)
    read_video_packets(shape, seed)
    paths = (path for directory in Path("dataset/clips").iterdir() for path in directory.glob("maps/*.png"))
    _run_in_threads(lambda path: cv2.imread(str(path), cv2.IMREAD_UNCHANGED).shape, list(islice(paths, 500)))


def encode_clips(shape: StudyShape, seed: int, preset: str, *clip_ids: str) -> None:
    """Decode the clips `clip_ids`, and encode them again with the x264 `preset`."""

    def encode_clip(clip_id: str) -> None:
        with av.open(f"clips/{clip_id}.mp4") as source, av.open(f"transcoded-{clip_id}.mp4", "w") as output:
            stream = output.add_stream("libx264", shape.fps, {"crf": "20", "preset": preset, "threads": "1"})
            stream.codec_context.height, stream.codec_context.width = shape.size
            for frame in source.decode():
                output.mux(stream.encode(frame))
            output.mux(stream.encode())

    _run_in_threads(encode_clip, clip_ids)


def _read_resized_map(path: Path | str, size: tuple[int, int]) -> cv2.typing.MatLike:
    return cv2.resize(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE), size[::-1], interpolation=cv2.INTER_AREA)


def resize_maps(shape: StudyShape, seed: int) -> None:
    def resize_clip_maps(directory: Path) -> None:
        (output_directory := Path("resized", directory.name)).mkdir(parents=True)
        for path in directory.glob("maps/*.png"):
            cv2.imwrite(str(output_directory / path.name), _read_resized_map(path, (180, 320)))

    _run_in_threads(resize_clip_maps, Path("baseline/clips").iterdir())


def load_maps(shape: StudyShape, seed: int) -> None:
    for clip_id, window in sample_windows(shape, seed):
        for frame in window:
            _read_resized_map(f"baseline/clips/{clip_id}/maps/{frame:06}.png", LOAD_SIZE)


def load_frames(shape: StudyShape, seed: int) -> None:
    for clip_id, window in sample_windows(shape, seed):
        decord.VideoReader(f"clips/{clip_id}.mp4", width=LOAD_SIZE[1], height=LOAD_SIZE[0]).get_batch(window).asnumpy()
