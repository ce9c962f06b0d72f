"""Synthetic downloads in the layouts of the public datasets. Each frame and each map encodes its own index."""

import json

import av
import cv2
import numpy as np
import pytest
import scipy.io

from drivegaze.video import write_video
from helpers.studies import make_indexed_frames, write_indexed_video

CATEGORICAL_HEADERS = [
    "weather(sunny,rainy,snowy,foggy)1-4",
    "light(day,night)1-2",
    "scenes(highway,tunnel,mountain,urban,rural)1-5",
    "linear(arterials,curve,intersection,T-junction,ramp) 1-5",
]
TYPE_ROWS = [["类别", "事故类型文本"], [11, "a van hits a hedge"], [1, "a van hits a post"], [21, "a van hits a gate"]]
"""The CAP workbook's sheet of accident types. Its headers mean "category" and "accident type text"."""


def write_mmau_workbook(path, clips):
    """Write a workbook in CAP's column order if the file name starts with "cap", or else in DADA's.

    `clips` maps each id to its 1-based abnormal start, accident and abnormal end frames, and its frame count.
    """
    is_cap = path.name.startswith("cap")
    frame_headers = ["abnormal start frame", "accident frame", "abnormal end frame", "total frames"]
    order = [0, 2, 1, 3] if is_cap else [0, 1, 2, 3]
    workbook = pytest.importorskip("openpyxl").Workbook()
    sheet = workbook.create_sheet()
    headers = ["video", *CATEGORICAL_HEADERS, "type", "whether an accident occurred (1/0)"]
    sheet.append([*headers, *(frame_headers[index] for index in order), "texts", "causes", "measures"])
    for clip_id, frames in clips.items():
        type_id, video_id = clip_id.split("/")
        texts = ["[CLS]a van\xa0 turns[SEP]车 ", f"cause of {clip_id} ", "slow down."]
        sheet.append([video_id, 2, 2, 4, 4, int(type_id), int(frames[1] > 0), *(frames[i] for i in order), *texts])
    for row in TYPE_ROWS * is_cap:
        workbook.active.append(row)
    path.parent.mkdir(parents=True, exist_ok=True)
    workbook.save(path)
    return path


def write_numbered_images(directory, images, first_number, digit_count, suffix):
    """Write `images` as files numbered from `first_number`, and return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for file_number, image in enumerate(images, first_number):
        (directory / f"{file_number:0{digit_count}}{suffix}").write_bytes(cv2.imencode(suffix, image)[1].tobytes())
    return directory


def write_frames(directory, count, digit_count=6, suffix=".jpg", first_number=1):
    return write_numbered_images(directory, make_indexed_frames(count), first_number, digit_count, suffix)


def make_numbered_maps(count, size=(36, 64)):
    """Return `count` uint8 maps. In map k, only cell k of a grid with 16 columns and 8 rows is nonzero."""
    rows, columns = np.arange(size[0])[:, None] * 8 // size[0], np.arange(size[1]) * 16 // size[1]
    return ((rows * 16 + columns == np.arange(count)[:, None, None]) * 200).astype(np.uint8)


def write_maps(directory, count, first_number, digit_count=6):
    return write_numbered_images(directory, make_numbered_maps(count), first_number, digit_count, ".png")


def write_map_video(path, count, fps, bar_height=0):
    maps = np.pad(make_numbered_maps(count), ((0, 0), (bar_height, bar_height), (0, 0)), constant_values=40)
    write_video(path, np.repeat(maps[..., None], 3, axis=3), fps)


def write_dada_clip(directory, count=10):
    write_frames(directory / "images", count, 4, ".png")
    write_maps(directory / "maps", count, 1, 4)


def write_dada_splits(root, **splits):
    for split, clip_ids in splits.items():
        (root / f"{split}_file.json").write_text(json.dumps([[clip_id.split("/"), "001"] for clip_id in clip_ids]))


def write_bdda_clip(root, clip_id, fps=30, duration_s=1, map_duration_s=None):
    split, video_id = clip_id.split("/")
    write_indexed_video(root / split / f"camera_videos/{video_id}.mp4", round(duration_s * fps), fps)
    map_count = 29 * (map_duration_s or duration_s)
    write_map_video(root / split / f"gazemap_videos/{video_id}_pure_hm.mp4", map_count, 29, bar_height=6)


def write_avi(path, images):
    """Write RGB or grayscale `images` of 64x36 pixels as MPEG-4 at 25 fps."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", 25)
        stream.codec_context.width, stream.codec_context.height, stream.codec_context.bit_rate = 64, 36, 2_000_000
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24" if image.ndim == 3 else "gray")))
        container.mux(stream.encode())


def get_cell_center(index, width, height):
    """Return the pixel (x, y) at the center of cell `index` in the grid of `make_numbered_maps`."""
    return int((index % 16 + 0.5) * width / 16), int((index // 16 + 0.5) * height / 8)


def write_scout_file(path, frame_count):
    """Write gaze in the format of SCOUT, the corrected DR(eye)VE samples.

    Each frame has four samples: a fixation on the scene, an invalid sample, and two fixations off the scene.
    """
    lines = ["frame_etg frame_gar X Y X_gar Y_gar event_type code loc"]
    for frame in range(frame_count):
        x, y = get_cell_center(frame, 1920, 1080)
        lines += [f"0 {frame or '-0'} 9.5 9.5 {x} {y} Fixation 1 Scene", f"0 {frame} 9 9 NaN NaN - 2 NA"]
        lines += [f"0 {frame} 9 9 1920 500 Fixation 3 {target}" for target in ("In-vehicle:rmirror", "Out-of-frame")]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("\r\n".join(lines).encode())


def write_mmau(directory):
    """Write MM-AU and Drive-Gaze. Two of three CAP clips and one of two DADA clips have frames and maps."""
    root = directory / "MM-AU"
    cap_clips = {"11/003380": (3, 7, 9, 12), "1/000012": (1, 5, 12, 12), "11/000099": (18, 34, 50, 50)}
    dada_clips = {"1/001": (2, 6, 8, 10), "21/002": (4, -1, 9, 30)}
    write_mmau_workbook(root / "CAP-DATA/cap_text_annotations.xlsx", cap_clips)
    write_mmau_workbook(root / "DADA-DATA/dada_text_annotations.xlsx", dada_clips)
    for clip_id, group in (("11/003380", "11"), ("1/000012", "1-10")):
        write_frames(root / "CAP-DATA" / group / clip_id / "images", 12)
        write_maps(directory / "Drive-Gaze" / clip_id / "maps", 12, first_number=0)
    write_dada_clip(root / "DADA-DATA/1/001")
    return root


def write_dreyeve(directory):
    root = directory / "DREYEVE_DATA"
    for run_id in ("37", "38"):
        write_avi(root / run_id / "video_garmin.avi", make_indexed_frames(40))
        write_avi(root / run_id / "video_saliency.avi", make_numbered_maps(40))
        (root / run_id / "etg_samples.txt").write_text("frame_etg frame_gar X Y event_type code\n0 0 5 5 Fixation 1\n")
    design = "37\tEvening\tSunny\tCountryside\tD8\tTraining Set\n38\tNight\tRainy\tHighway\tD2\tTest Set\n"
    (root / "dr(eye)ve_design.txt").write_text(design)
    return root


def write_trafficgaze(directory):
    """Write fixations for frames 1 to 17 of the videos 01, 02, 03 and 14, and frames for the videos 02 and 05."""
    root = directory / "TrafficGaze"
    (root / "fixdata").mkdir(parents=True)
    cells = np.empty((20, 1), object)
    for frame in range(20):
        cells[frame, 0] = np.array([[2, frame + 1, *get_cell_center(frame, 1280, 720)]] * (0 < frame < 18), np.uint16)
    for video_id in (1, 2, 3, 14):
        scipy.io.savemat(root / f"fixdata/fixdata{video_id}.mat", {"fixdata": cells})
    for clip_id in ("02", "05"):
        write_frames(root / "trafficframe" / clip_id, 20)
    return root


def write_all_downloads(directory):
    """Write every public dataset, under the directory names that the commands in cli_harness.py and docs/ use."""
    for write_download in (write_mmau, write_dreyeve, write_trafficgaze):
        write_download(directory)
    dada_root, dada_clips = directory / "DADA2000", dict.fromkeys(("61/001", "61/002"), (2, 6, 8, 9))
    for clip_id in dada_clips:
        write_dada_clip(dada_root / clip_id)
        write_maps(dada_root / clip_id / "fixation", 10, 1, 4)
    write_mmau_workbook(dada_root / "dada标注.xlsx", dada_clips)
    # Split files number the accident types consecutively: their category 51 is the workbook's type 61.
    write_dada_splits(dada_root, val=["51/001"], test=["51/002"])
    for clip_id in ("training/1", "test/2"):
        write_bdda_clip(directory / "BDDA", clip_id)
