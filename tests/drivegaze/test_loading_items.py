"""`GazeClips`: sizes, annotations, boxes, transforms, and batches in reused shared memory. All data is synthetic."""

import functools
import math
import shutil
import sys

import cv2
import numpy as np
import pandas as pd
import pytest

import drivegaze
from drivegaze import InputError
from drivegaze.importers import import_dataset
from drivegaze.packs import Pack, write_pack
from helpers import dataset_fixtures
from helpers.studies import make_indexed_frames
from helpers.video_fixtures import encode_video

torch = pytest.importorskip("torch")
from torch.utils.data import DataLoader, default_collate  # noqa: E402

from drivegaze.torch import GazeClips  # noqa: E402
from drivegaze.torch.transforms import CropAndFlip  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
requires_fork = pytest.mark.skipif(sys.platform != "linux", reason="requires fork")

HEIGHT, WIDTH, FRAME_COUNT = 96, 160, 12
KINDS = ["truck", "car", "pedestrian"]
"""The kind of the object that is painted into each of the channels R, G and B."""
ANNOTATIONS_CSV = """clip_id,weather,collision_frame,question,options,answer,collision
painted,rainy,8,What comes from the left?,a car on the right|a truck|nothing,1,it hits the left door
small,,,,,,
"""


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """A directory with `dataset`, which has no boxes yet, and the `boxes.csv` of the rectangles in its first clip."""
    directory, rng, rows = tmp_path_factory.mktemp("painted"), np.random.default_rng(0), []
    for name in ("painted", "small"):
        (directory / "clips" / name).mkdir(parents=True)
    for frame in range(FRAME_COUNT):
        image = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
        for channel in np.flatnonzero(rng.random(3) < 0.8 * (frame != 5)):
            x0, y0 = 2 * rng.integers([WIDTH // 2 - 16, HEIGHT // 2 - 16])
            x1, y1 = 2 * rng.integers(4, 17, 2) + (x0, y0)
            image[y0:y1, x0:x1, channel] = 255
            corners = np.divide([x0, y0, x1, y1], [WIDTH, HEIGHT] * 2)
            rows.append(["painted", frame, channel, KINDS[channel], int(channel == 2), *corners])
        cv2.imwrite(str(directory / f"clips/painted/{frame:03}.png"), image[..., ::-1])
        cv2.imwrite(str(directory / f"clips/small/{frame:03}.png"), np.zeros((64, 128, 3), np.uint8))
    table = pd.DataFrame(rows, columns=["clip_id", "frame", "object", "kind", "causal", "x0", "y0", "x1", "y1"])
    table.to_csv(directory / "boxes.csv", index=False)
    (directory / "clips/annotations.csv").write_text(ANNOTATIONS_CSV)
    import_dataset("videos", directory / "clips", directory / "dataset", workers=1)
    return directory


@pytest.fixture
def study(template, tmp_path):
    return shutil.copytree(template, tmp_path / "study")


def find_rectangle(channel):
    """Return x0, y0, x1 and y1 in pixels of the bright part of a (height, width) tensor, or None if it has none."""
    rows, columns = np.nonzero(channel.numpy() > 0.5)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] if len(rows) else None


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"size": None},
        {"size": None, "crop": (30, 50), "flip": 0.5, "stride": 2},
        {"size": (48, 80), "crop": 33, "centre_crop": True, "flip": 1.0},
        {"size": (48, 80), "crop": 24, "flip": 0.5, "fps": 60},
    ],
)
def test_boxes_enclose_the_painted_rectangles(study, options, is_packed):
    drivegaze.add_boxes(source := study / "dataset", study / "boxes.csv")
    if is_packed:
        write_pack(source, study / "pack", (48, 80), quality=100, workers=1)
        shutil.rmtree(source)
        source = study / "pack"
    clips = GazeClips(source, 4, gaze=False, boxes=True, windows="random", per_clip=8, seed=0, strict=True, **options)
    assert clips.box_kinds == sorted(KINDS)
    box_count = 0
    for item in clips:
        assert item["has_boxes"] == (item["clip_id"] == "painted")
        assert item["boxes"].shape == (4, 3, 4) and not item["boxes"][~item["box_mask"]].any()
        height, width = item["video"].shape[2:]
        for index, (image, mask) in enumerate(zip(item["video"], item["box_mask"], strict=True)):
            expected = {channel: box for channel in range(3) if (box := find_rectangle(image[channel]))}
            pixels = item["boxes"][index, mask].numpy() * [width, height, width, height]
            assert item["box_tracks"][index].tolist() == [*expected, *[-1] * (3 - len(expected))]
            np.testing.assert_allclose(pixels, np.reshape(list(expected.values()), (-1, 4)), atol=1e-3)
            assert [clips.box_kinds[kind] for kind in item["box_kinds"][index, mask]] == [KINDS[i] for i in expected]
            assert item["box_causal"][index, mask].tolist() == [channel == 2 for channel in expected]
            box_count += len(expected)
    assert box_count >= 10


def test_pack_detects_boxes_that_were_added_or_changed(study):
    dataset, pack = study / "dataset", study / "pack"
    write_pack(dataset, pack, (48, 80), workers=1)
    with pytest.raises(InputError, match="Run `drivegaze add-boxes`"):
        GazeClips(pack, 4, None, gaze=False, boxes=True)
    table = pd.read_csv(study / "boxes.csv")
    for row_count, packed_count in ((5, 0), (len(table), 5)):
        table[:row_count].to_csv(study / "boxes.csv", index=False)
        drivegaze.add_boxes(dataset, study / "boxes.csv", overwrite=True)
        with pytest.raises(InputError, match=r"boxes of .* has changed since .* Run `drivegaze pack"):
            GazeClips(pack, 4, None, gaze=False, boxes=True)
        assert GazeClips(pack, 4, None, gaze=False)[0]["video"].shape == (4, 3, 48, 80)
        assert len(Pack(pack, allow_stale=True)["painted"].get_boxes()) == packed_count
        summary = write_pack(dataset, pack, workers=1)
        assert summary.reused_shard_count == summary.shard_count
        assert Pack(pack)["painted"].get_boxes().equals(drivegaze.open(dataset)["painted"].get_boxes())
    (boxes_path,) = pack.glob("*.boxes.parquet")
    boxes_path.unlink()
    with pytest.raises(InputError, match=r"boxes\.parquet is missing"):
        Pack(pack)


def test_default_collate_batches_boxes_and_missing_annotations(study):
    drivegaze.add_boxes(study / "dataset", study / "boxes.csv")
    columns = ["clip_id", "weather", "collision_frame", "question", "options", "answer", "stored_fps", "has_points"]
    clips = GazeClips(study / "dataset", 12, 32, gaze=False, boxes=True, columns=columns, flip=1.0)
    batch = next(iter(DataLoader(clips, 2)))
    assert batch["video"].shape == (2, 12, 3, 32, 32) and batch["boxes"].shape == (2, 12, 3, 4)
    assert batch["weather"] == ["rainy", ""] and batch["question"] == ["What comes from the right?", ""]
    assert list(map(list, batch["options"])) == [["a car on the left", ""], ["a truck", ""], ["nothing", ""]]
    assert batch["collision_frame"].tolist() == [8, -1] and batch["answer"].tolist() == [1, -1]
    assert batch["stored_fps"].isnan().all() and batch["has_points"].tolist() == [False, False]
    assert batch["time_to_collision_s"][0].tolist() == pytest.approx([(8 - frame) / 30 for frame in range(12)])
    assert batch["time_to_collision_s"][1].isnan().all()


def test_time_to_collision_follows_variable_timestamps(tmp_path):
    times_ms = [0, 40, 80, 200, 240, 500, 540, 580]
    encode_video(tmp_path / "clips/a.mkv", make_indexed_frames(8), times_ms=times_ms)
    (tmp_path / "clips/annotations.csv").write_text("clip_id,collision_frame\na,5\n")
    import_dataset("videos", tmp_path / "clips", tmp_path / "out", workers=1)
    (item,) = GazeClips(tmp_path / "out", 8, 8, gaze=False)
    assert item["time_to_collision_s"].tolist() == pytest.approx([(500 - time_ms) / 1000 for time_ms in times_ms])


def test_native_size_is_per_clip(template, capsys):
    clips = GazeClips(template / "dataset", 12, None, gaze=False)
    assert [item["video"].shape[2:] for item in clips] == [(HEIGHT, WIDTH), (64, 128)]
    assert "cannot batch together" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "size must be"),
        ({"size": True}, "`size` must be"),
        ({"size": None, "crop": 65}, r"crop must be .* to \(64, 128\)"),
        ({"columns": ["wether"]}, "`columns` must be among .*weather.*, got 'wether'"),
        ({"columns": "video"}, "got 'video'"),
        ({"transform": "flip"}, "`transform` must be"),
    ],
)
def test_invalid_item_options_are_rejected(template, options, message):
    with pytest.raises(InputError, match=message):
        GazeClips(template / "dataset", 4, gaze=False, **options)


def test_transform_replaces_the_item_and_its_errors_propagate(template):
    clips = GazeClips(template / "dataset", 12, 8, gaze=False, columns="weather", transform=lambda x: x["weather"])
    assert list(clips) == ["rainy", ""]

    def raise_for_first_clip(item):
        if item["clip_id"] == "painted":
            raise OSError("raised by the transform")

    with pytest.raises(OSError, match="raised by the transform"):
        GazeClips(template / "dataset", 12, 8, gaze=False, transform=raise_for_first_clip)[0]


@pytest.fixture(scope="module")
def gaze_dataset(tmp_path_factory):
    return dataset_fixtures.build_gaze_dataset(tmp_path_factory.mktemp("built"))


class CachingDataset(torch.utils.data.Dataset):
    def __init__(self, clips):
        self.get_item = functools.cache(clips.__getitem__)

    def __getitem__(self, index):
        return self.get_item(index)


def collate_reversed(items):
    return default_collate(items[::-1])


def collate_transposed(items):
    batch = default_collate(items)
    return batch | {"gaze": batch["gaze"].transpose_(3, 4), "video": batch["video"][:, 1:], "alias": batch["fixations"]}


@requires_fork
@pytest.mark.parametrize(
    ("collate_fn", "caches_items"),
    [(default_collate, False), (default_collate, True), (collate_reversed, False), (collate_transposed, False)],
)
def test_worker_batches_equal_those_of_the_main_process(gaze_dataset, collate_fn, caches_items):
    clips = GazeClips(gaze_dataset, 2, 96, hop=1, clip_ids="a")
    options = {"batch_size": 4, "sampler": [*range(40), *range(18)], "collate_fn": collate_fn}
    expected = list(DataLoader(clips, **options))
    items = CachingDataset(clips) if caches_items else clips
    retained_views = {}
    for index, batch in enumerate(DataLoader(items, num_workers=1, multiprocessing_context="fork", **options)):
        assert type(batch) is dict and batch.keys() == expected[index].keys()
        for key in ("video", "gaze", "fixations", "frames"):
            assert type(batch[key]) is torch.Tensor and torch.equal(batch[key], expected[index][key])
        batch["video"].fill_(math.nan)  # must reach neither a cached item nor a later batch
        if index % 3 == 1:
            retained_views[index] = batch["gaze"][1:].numpy()
    assert len(retained_views) == 5
    for index, view in retained_views.items():
        assert np.array_equal(view, expected[index]["gaze"][1:])


@requires_fork
def test_worker_reuses_the_memory_of_deleted_batches(gaze_dataset):
    def collate_with_buffer(items):
        batch = default_collate(items)
        buffer = getattr(batch["gaze"], "buffer", None)
        buffers.append(buffer)  # so that no address is used for two buffers
        return batch | {"address": 0 if buffer is None else buffer.data_ptr()}

    clips, buffers = GazeClips(gaze_dataset, 2, 96, video=False), []
    options = {"num_workers": 1, "multiprocessing_context": "fork", "collate_fn": collate_with_buffer}
    addresses = [batch["address"] for batch in DataLoader(clips, 4, sampler=[0] * 80, **options)]
    assert all(addresses[1:]) and len(set(addresses[1:])) <= 5


@pytest.mark.parametrize("width", [1, 256])
def test_float_video_equals_the_exact_quotient_for_every_gray_level(width):
    frames = np.arange(256, dtype=np.uint8).repeat(3).reshape(1, -1, width, 3)
    size = frames.shape[1:3]
    output = np.empty((1, 3, *size), np.float32)
    CropAndFlip(size, 0, 0, size, is_flipped=False).transform_video(frames, output)
    np.testing.assert_array_equal(output, frames.transpose(0, 3, 1, 2) / np.float32(255))
