"""Two small synthetic datasets for the tests of loading, packing and exporting."""

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import drivegaze
from drivegaze.builder.index import build_frames_table
from drivegaze.dataset import schema
from drivegaze.video import write_video
from helpers.studies import make_indexed_frames, make_random_gaze, write_indexed_video, write_log

CLIP_SIZE = (180, 320)
ANNOTATIONS_CSV = """clip_id,split,accident_type,weather,collision_frame,cause,collision
a,train,11,Sunny,30,a cyclist comes from the left,it hits the right door
fast,train,43,rainy,5,,
slow,test,11,rainy,,,
"""


def build_gaze_dataset(directory, **options):
    """Build `directory`/built from the logs of P0 (S001) and P1 (S002), and return its path.

    The clips `a`, `fast` and `slow` have 30, 60 and 10 fps. Frames 12 to 23 of `a` have no gaze, and only S001 has a
    trial of `slow`. `options` are passed to `build_maps`.
    """
    for clip_id, frame_count, fps in (("a", 42, 30), ("fast", 84, 60), ("slow", 14, 10)):
        write_indexed_video(directory / f"clips/{clip_id}.mp4", frame_count, fps, CLIP_SIZE)

    def add_gap(gaze):
        return lambda t: tuple(np.where((t >= 0.4) & (t < 0.8), np.nan, coordinate) for coordinate in gaze(t))

    def make_fixations(x, y):
        return lambda t: (x + 300 * (t // 0.3), y + 0 * t)

    for index in range(2):
        stimuli = [
            ("a", 1.4, add_gap(make_fixations(200 + 90 * index, 300 + 500 * index))),
            ("fast", 1.4, make_random_gaze(index)),
        ]
        stimuli += [("slow", 1.4, make_fixations(500, 500))] * (index == 0)
        write_log(directory / f"logs/{index}.tsv", stimuli, subject=f"P{index}")
    (directory / "annotations.csv").write_text(ANNOTATIONS_CSV)
    options |= {"clips": directory / "clips", "annotations": directory / "annotations.csv", "maps": False}
    drivegaze.build_maps(directory / "logs", directory / "built", **options)
    return directory / "built"


def get_gaze_position(frame_index):
    """Return the (row, column) of the gaze on a frame of the dataset with precomputed maps."""
    return 40 + 5 * frame_index, 30 + 12 * frame_index


def make_gaussian_map(frame_index, peak_value=200):
    """Return a uint8 map with a Gaussian at the gaze position of `frame_index`."""
    rows, columns = np.indices(CLIP_SIZE) - np.reshape(get_gaze_position(frame_index), (2, 1, 1))
    return np.rint(peak_value * np.exp(-(rows**2 + columns**2) / (2 * 12**2))).astype(np.uint8)


def write_precomputed_dataset(directory):
    """Write `directory`/stored, a dataset with precomputed maps, directly from data_specs/dataset.md. Return its path.

    Each clip has 20 frames. `pictures` has JPEG frames, PNG maps and masks with file numbers from 1, no map for frame 0
    and a zero map for frame 7. `film` has a 60 fps video and a letterboxed 30 fps map video. `blind` has no video, and
    `unseen` has no gaze.
    """
    root = directory / "tree"
    for subdirectory in ("images", "maps", "fixation"):
        (root / subdirectory).mkdir(parents=True)
    for index, image in enumerate(make_indexed_frames(20, CLIP_SIZE)):
        cv2.circle(image, get_gaze_position(index)[::-1], 9, (20, 255, 20), -1)
        cv2.imwrite(str(root / f"images/{index + 1:04}.jpg"), image)
        mask = np.zeros(CLIP_SIZE, np.uint8)
        mask[get_gaze_position(index)] = 255 * (index != 7)
        if index:
            cv2.imwrite(str(root / f"maps/{index + 1:04}.png"), make_gaussian_map(index, 200 * (index != 7)))
            cv2.imwrite(str(root / f"fixation/{index + 1:04}.png"), mask)
    write_indexed_video(root / "film.mp4", 20, 60, CLIP_SIZE)
    letterboxed_maps = [
        np.pad(make_gaussian_map(2 * index, 200 * (index != 3)), ((30, 30), (0, 0))) for index in range(10)
    ]
    write_video(root / "film_maps.mp4", np.stack([letterboxed_maps] * 3, axis=-1), 30)
    image_maps = {"stored_root": "clips", "stored_maps": "maps/0001.png", "stored_missing": [0]}
    video_maps = {"stored_root": "clips", "stored_maps": "film_maps.mp4", "stored_fps": 30}
    clips = {
        "blind": image_maps,
        "film": video_maps | {"stored_crop": [0, 30, 320, 180], "video": "film.mp4", "fps": 60},
        "pictures": image_maps | {"video": "images", "stored_fixations": "fixation/0001.png", "weather": "snowy"},
        "unseen": {"video": "film.mp4", "fps": 60},
    }
    defaults = {"video_root": "clips", "height": 180, "width": 320, "fps": 30, "num_frames": 20, "has_points": False}
    table = pa.Table.from_pylist([defaults | {"clip_id": name} | row for name, row in clips.items()], schema.CLIPS)
    (dataset := directory / "stored").mkdir()
    pq.write_table(table, dataset / "clips.parquet")
    pq.write_table(
        build_frames_table(table, dict.fromkeys(clips, np.zeros((2, 20), np.int32))), dataset / "frames.parquet"
    )
    pq.write_table(schema.RECORDINGS.empty_table(), dataset / "recordings.parquet")
    metadata = schema.DatasetMetadata(roots={"clips": "../tree"}, imported="videos", revision="0" * 16)
    (dataset / "dataset.json").write_text(metadata.to_json())
    return dataset


def find_peak(image):
    """Return the (row, column) of the maximum of `image`."""
    return tuple(int(index) for index in np.unravel_index(np.argmax(np.asarray(image)), image.shape))
