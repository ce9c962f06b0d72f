"""Synthetic Pro Lab logs, and videos whose frames encode their own index."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pandas as pd

import drivegaze
from drivegaze.video import write_video

ROAD_USERS = ["pedestrian", "cyclist", "motorbike", "car", "truck", "bus"]


def make_prolab_table(
    stimuli,
    *,
    subject="P01",
    recording="Recording1",
    rate_hz=250,
    screen=(1920, 1080),
    stimulus_rect=None,
    media=(640, 360),
):
    """Return a Pro Lab export as a DataFrame, with timestamps in microseconds.

    `stimuli` is a list of (name, duration_s, gaze), presented consecutively from 1 s on. `gaze(times_s)` takes an array
    of times since the onset and returns screen pixels (x, y), with NaN for lost samples. `screen` and `media` are
    (width, height), and `stimulus_rect` is (left, top, width, height) in screen pixels.
    """
    left, top, width, height = stimulus_rect or (0, 0, *screen)
    parts = [pd.DataFrame({"Recording timestamp": [0], "Event": "RecordingStart"})]
    onset_us = 1_000_000
    for name, duration_s, gaze in stimuli:
        end_us = onset_us + round(duration_s * 1e6)
        times_us = np.rint(np.arange(0, end_us - onset_us, 1e6 / rate_hz)).astype(np.int64)
        x, y = (np.broadcast_to(np.asarray(values, float), times_us.shape) for values in gaze(times_us / 1e6))
        validity = np.where(np.isnan(x), "Invalid", "Valid")
        samples = {
            "Recording timestamp": onset_us + times_us,
            "Sensor": "Eye Tracker",
            "Gaze point X": pd.array(np.rint(x), "Int64"),
            "Gaze point Y": pd.array(np.rint(y), "Int64"),
            "Validity left": validity,
            "Validity right": validity,
            "Presented Stimulus name": name,
            "Presented Media name": f"{name}.mp4",
            "Presented Media width": str(width),
            "Presented Media height": str(height),
            "Presented Media position X (DACSpx)": str(left),
            "Presented Media position Y (DACSpx)": str(top),
            "Original Media width": str(media[0]),
            "Original Media height": str(media[1]),
            "Eye movement type": np.where(np.isnan(x), "EyesNotFound", "Fixation"),
        }
        parts += [
            pd.DataFrame({"Recording timestamp": [onset_us], "Event": "VideoStimulusStart", "Event value": name}),
            pd.DataFrame(samples),
            pd.DataFrame({"Recording timestamp": [end_us], "Event": "VideoStimulusEnd", "Event value": name}),
        ]
        onset_us = end_us
    table = pd.concat(parts, ignore_index=True)
    table["Participant name"], table["Recording name"] = subject, recording
    table["Recording resolution height"], table["Recording resolution width"] = screen[1], screen[0]
    return table


def write_table(path, table, **options):
    """Write the DataFrame `table` to `path`, tab-separated by default, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(path, **{"sep": "\t", "index": False} | options)
    return path


def write_log(path, stimuli, **options):
    """Write the table that `make_prolab_table` returns for `stimuli` and `options`, and return `path`."""
    return write_table(path, make_prolab_table(stimuli, **options))


def make_fixed_gaze(x, y):
    """Return a gaze function that stays at the screen pixel (`x`, `y`)."""
    return lambda _: (x, y)


def make_random_gaze(seed, screen=(1920, 1080)):
    """Return a gaze function for a random walk, which includes off-screen samples and blinks."""

    def compute_gaze(times_s):
        rng = np.random.default_rng(seed)
        steps = rng.normal(0, 0.02, (2, len(times_s))).cumsum(axis=1) + rng.random((2, 1))
        x, y = (steps % 1.1 - 0.05) * np.array(screen)[:, None]
        is_blink = times_s % 0.7 > 0.6
        return np.where(is_blink, np.nan, x), np.where(is_blink, np.nan, y)

    return compute_gaze


def make_indexed_frames(count, size=(36, 64)):
    """Return `count` frames that encode their index in eight binary stripes, which survive lossy compression."""
    bits = (np.arange(count)[:, None] >> (np.arange(size[1]) * 8 // size[1])) & 1
    return np.broadcast_to((bits * 200 + 20).astype(np.uint8)[:, None, :, None], (count, *size, 3)).copy()


def decode_frame_indices(frames):
    """Return the index that each of `frames`, from `make_indexed_frames`, encodes."""
    centers = ((np.arange(8) + 0.5) * frames.shape[2] / 8).astype(int)
    return ((frames[:, frames.shape[1] // 2, centers, 0] > 120) << np.arange(8)).sum(axis=1).tolist()


def write_indexed_video(path, count, fps=30, size=(36, 64)):
    """Write `count` index-encoding frames as a video, and return `path`."""
    write_video(path, make_indexed_frames(count, size), fps)
    return path


def encode_indexed_video(path, codec, timestamps, time_base=Fraction(1, 25), rotation=0):
    """Encode one index-encoding frame for each of `timestamps`, in units of `time_base`, and return `path`."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, {"g": "12", "bf": "2"})
        stream.codec_context.width, stream.codec_context.height = 64, 36
        stream.codec_context.pix_fmt = "rgb8" if codec == "gif" else "yuv420p"
        stream.codec_context.time_base = time_base
        if rotation:
            stream.set_display_rotation(rotation)
        for timestamp, image in zip(timestamps, make_indexed_frames(len(timestamps)), strict=True):
            frame = av.VideoFrame.from_ndarray(image, "rgb24")
            frame.pts, frame.time_base = timestamp, time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_block_study(directory):
    """Write six clips of colored blocks (five for training) with gaze and texts, and build `directory/dataset`."""
    rows = ["clip_id,split,collision_frame,cause,collision,prevention"]
    for index, road_user in enumerate(ROAD_USERS):
        blocks = np.random.default_rng(index).integers(0, 256, (12, 3, 4, 3), np.uint8)
        write_video(directory / f"clips/{road_user}.mp4", blocks.repeat(16, axis=1).repeat(16, axis=2), 30)
        split = "test" if road_user == "bus" else "train"
        rows.append(f"{road_user},{split},8,a {road_user} turns,the ego-car hits a {road_user},brake")
    (directory / "annotations.csv").write_text("\n".join(rows))
    write_log(
        directory / "log.tsv", [(road_user, 0.4, make_random_gaze(index)) for index, road_user in enumerate(ROAD_USERS)]
    )
    options = {"clips": directory / "clips", "annotations": directory / "annotations.csv", "maps": False}
    drivegaze.build_maps(directory / "log.tsv", directory / "dataset", **options)
    return directory


def read_file_contents(directory):
    """Return the bytes of every file below `directory` except lock files, by relative path."""
    files = [path for path in Path(directory).rglob("*") if path.is_file() and path.name != "lock"]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def read_snapshot(directory):
    """Return the maps, frame table and trial count that a reader gets from the dataset in `directory`."""
    dataset = drivegaze.open(directory)
    return [(clip.clip_id, clip.maps().tobytes()) for clip in dataset], dataset.frames.to_csv(), len(dataset.recordings)
