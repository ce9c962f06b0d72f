"""Writing, resuming and reading packs. All gaze is synthetic."""

import json
import os
import re
import shutil
import subprocess
import sys
import zlib
from dataclasses import fields
from pathlib import Path

import cv2
import numpy as np
import pyarrow.parquet as pq
import pytest

import drivegaze
from drivegaze import InputError
from drivegaze.packs import Pack, schema, shard, write_pack, writer
from drivegaze.video import write_video
from helpers import dataset_fixtures
from helpers.studies import decode_frame_indices, make_fixed_gaze, make_indexed_frames, read_file_contents, write_log

SIZE = (48, 80)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """A directory with the dataset `built`, which has gaze samples, and `stored`, which has precomputed maps."""
    directory = tmp_path_factory.mktemp("pack")
    dataset_fixtures.build_gaze_dataset(directory, window_ms=70, fixations_only=True)
    dataset_fixtures.write_precomputed_dataset(directory)
    return directory


@pytest.fixture
def study(template, tmp_path, monkeypatch):
    """A copy of `template` that a test may modify. Every clip is packed into a separate shard."""
    monkeypatch.setattr(writer, "_MIN_SHARD_FRAMES", 1)
    return Path(shutil.copytree(template, tmp_path / "study"))


def pack_dataset(study, name, **options):
    return write_pack(study / name, study / f"{name}-pack", **{"size": SIZE, "workers": 1} | options)


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2, "hop": 5, "skip_empty": True},
        {"windows": "random", "flip": 0.5, "crop": (40, 40), "seed": 1, "fps": 20, "scale": "density"},
        {"subjects": ["S002"], "sigma_px": 12, "skip_empty": True},
        {"video": False},
    ],
)
def test_pack_yields_dataset_items_without_source_files(template, study, options):
    pytest.importorskip("torch")
    for name in ("built", "stored"):
        pack_dataset(study, name)
    for name in ("built", "stored", "clips", "tree"):
        shutil.rmtree(study / name)
    unpacked = drivegaze.torch.GazeClips([template / "built", template / "stored"], 4, SIZE, **options)
    packed = drivegaze.torch.GazeClips([study / "built-pack", study / "stored-pack"], 4, SIZE, strict=True, **options)
    assert packed.left_out == unpacked.left_out
    for expected, item in zip(unpacked, packed, strict=True):
        assert item.keys() == expected.keys()
        if "video" in item:
            assert (item.pop("video") - expected["video"]).abs().mean() < 1.5 / 255
        if item["dataset"] == "stored":
            assert (item.pop("gaze") - expected["gaze"]).abs().max() <= 0.02 * expected["gaze"].max()
        for key, value in item.items():
            np.testing.assert_array_equal(value, expected[key], strict=True)  # the time to collision may be NaN


def test_window_requires_one_read(study, monkeypatch):
    pytest.importorskip("torch")
    pack_paths = [pack_dataset(study, name).path for name in ("built", "stored")]
    clips, opened_suffixes, original_open = drivegaze.torch.GazeClips(pack_paths, 6, SIZE, stride=2), [], Path.open

    def record_open(path, *args, **kwargs):
        opened_suffixes.append(path.suffix)
        return original_open(path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", record_open)
    assert len(list(clips)) == len(clips)
    assert opened_suffixes == [".records"] * len(clips)


def test_files_match_the_specification(study):
    """The files are decoded with only the information in data_specs/pack.md."""
    spec = (Path(__file__).parents[2] / "data_specs/pack.md").read_text(encoding="utf-8")
    documented = [name for cell in re.findall(r"^\| (`.*?`) \|", spec, re.M) for name in re.findall("`(.*?)`", cell)]
    manifest_keys = ["format", *(field.name for field in fields(schema.PackManifest))]
    assert documented == [*manifest_keys, *schema.CLIP_COLUMNS.names, *schema.INDEX_SCHEMA.names, *schema.RECORD_PARTS]

    def read_record_parts(name, clip_id, frame_index):
        directory = pack_dataset(study, name).path
        revision = json.loads((directory / "pack.json").read_text())["revision"]
        clips = pq.read_table(directory / f"{revision}.clips.parquet")
        (clip,) = (row for row in clips.to_pylist() if row["clip_id"] == clip_id)
        index_rows = pq.read_table(directory / f"{clip['pack_shard']}.index.parquet").to_pylist()
        row = index_rows[clip["pack_row"] + frame_index]
        edges = np.cumsum([row[key] for key in ("offset", "picture_bytes", "points_bytes", "map_bytes", "mask_bytes")])
        data = (directory / f"{clip['pack_shard']}.records").read_bytes()
        assert zlib.crc32(data[edges[0] : edges[-1]]) == row["crc32"]
        return [data[edges[index] : edges[index + 1]] for index in range(4)]

    jpeg, samples, *other_parts = read_record_parts("built", "a", 33)
    assert decode_frame_indices(cv2.imdecode(np.frombuffer(jpeg, np.uint8), 1)[None]) == [33] and other_parts == [
        b"",
        b"",
    ]
    expected = drivegaze.open(study / "built")["a"].points().query("frame == 33")
    columns = expected.x, expected.y, expected.subject == "S002", expected.event == "fixation"
    assert np.frombuffer(samples, "<f4,<f4,<u2,u1").tolist() == list(zip(*columns, strict=True))
    *_, compressed_map, mask = read_record_parts("stored", "pictures", 10)
    assert dataset_fixtures.find_peak(np.frombuffer(zlib.decompress(compressed_map), np.uint8).reshape(SIZE)) == (
        24,
        37,
    )
    assert np.frombuffer(mask, "<u4").tolist() == [24 * 80 + 37]


def test_output_is_independent_of_worker_count_and_entry_point(study):
    command = [Path(sys.executable).with_name("drivegaze"), "pack", study / "stored", "--out", study / "cli"]
    process = subprocess.run([*command, "--size", "80x48"], capture_output=True, text=True, check=True)
    assert "4 clips and 80 frames at 80x48" in process.stdout
    pack_dataset(study, "stored")
    write_pack(study / "stored", study / "parallel", SIZE, workers=2)
    assert read_file_contents(study / "parallel") == read_file_contents(study / "stored-pack")
    assert np.array_equal(*(Pack(study / name)["film"].frames() for name in ("cli", "parallel")))


def test_interrupted_pack_does_not_open_and_is_resumed(study, monkeypatch):
    append_clip = shard._append_clip

    def append_and_interrupt(clip, *args):
        rows = append_clip(clip, *args)
        if clip.clip_id == "slow":
            raise KeyboardInterrupt
        return rows

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shard, "_append_clip", append_and_interrupt)
        pack_dataset(study, "built")
    with pytest.raises(InputError, match="not a complete pack"):
        Pack(study / "built-pack")
    summary = pack_dataset(study, "built")
    assert (summary.shard_count, summary.reused_shard_count) == (3, 2)
    assert read_file_contents(summary.path) == read_file_contents(
        write_pack(study / "built", study / "fresh", SIZE, workers=1).path
    )


def test_stale_pack_is_detected(study, capsys):
    directory = pack_dataset(study, "built").path
    (directory / "notes.txt").write_text("user data")
    frames = make_indexed_frames(14, dataset_fixtures.CLIP_SIZE)
    write_video(study / "clips/slow.mp4", frames[::-1], 10)
    Pack(directory)
    assert "Warning: The source files of slow were modified after" in capsys.readouterr().err
    with pytest.raises(InputError, match="is not the footage"):
        pack_dataset(study, "built", size=None)
    write_video(study / "clips/slow.mp4", frames[[0, 9, *range(2, 14)]], 10)  # the same footage with one frame edited
    assert pack_dataset(study, "built", size=None).reused_shard_count == 2
    assert decode_frame_indices(Pack(directory)["slow"].frames([1])) == [9] and not capsys.readouterr().err
    assert len(list(directory.glob("*.records"))) == 3 and (directory / "notes.txt").exists()

    drivegaze.build_maps(
        write_log(study / "new.tsv", [("a", 1, make_fixed_gaze(9, 9))], subject="New"), study / "built"
    )
    copy = shutil.copytree(directory, study.parent / "elsewhere/pack")
    for path in (directory, copy):
        with pytest.raises(InputError, match="has changed since"):
            Pack(path)
    assert Pack(directory, allow_stale=True).subjects == ["S001", "S002"]
    assert Pack(pack_dataset(study, "built").path).subjects == ["S001", "S002", "S003"]


def test_overwritten_image_is_packed_again(study):
    pack_dataset(study, "stored")
    cv2.imwrite(str(study / "tree/images/0004.jpg"), make_indexed_frames(100, dataset_fixtures.CLIP_SIZE)[99])
    assert decode_frame_indices(Pack(pack_dataset(study, "stored").path)["pictures"].frames([3])) == [99]


def test_unreadable_clips_are_listed_and_retried(study):
    path = study / "tree/images/0015.jpg"
    original_bytes, original_stat = path.read_bytes(), path.stat()

    def write_with_original_times(data):
        path.write_bytes(data)
        os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))

    write_with_original_times(bytes(len(original_bytes)))
    summary = pack_dataset(study, "stored")
    assert "pictures: " in str(summary) and "0015.jpg" in summary.left_out["pictures"]
    assert [clip.clip_id for clip in Pack(summary.path)] == ["blind", "film", "unseen"]
    assert pack_dataset(study, "stored").reused_shard_count == 4
    write_with_original_times(original_bytes)
    assert pack_dataset(study, "stored").left_out == {}


def test_existing_pack_is_not_replaced_by_an_incompatible_one(study):
    snapshot = read_file_contents(directory := pack_dataset(study, "built").path)
    for name, options, message in (
        ("built", {"size": (8, 8)}, "packed at 80x48"),
        ("built", {"quality": 50}, "quality 92"),
        ("stored", {}, "another dataset"),
    ):
        with pytest.raises(InputError, match=message):
            write_pack(study / name, directory, **options)
    (study / "clips/a.mp4").unlink()
    with pytest.raises(InputError, match="contains a, which cannot be packed again"):
        pack_dataset(study, "built")
    assert read_file_contents(directory) == snapshot
    with pytest.raises(InputError, match="did not write"):
        write_pack(study / "built", study / "clips")


def test_pack_rejects_other_sizes_and_scanpaths(study):
    directory = pack_dataset(study, "stored").path
    with pytest.raises(InputError, match=r"size=\(48, 80\), got \(24, 40\)"):
        Pack(directory)["film"].frames([0], (24, 40))
    with pytest.raises(InputError, match="no sample timestamps"):
        Pack(pack_dataset(study, "built").path)["a"].scanpaths()
    pytest.importorskip("torch")
    with pytest.raises(InputError, match="--size 224x224"):
        drivegaze.torch.GazeClips(directory)


def test_corruption_is_detected(study):
    directory = pack_dataset(study, "built").path
    path = schema.get_records_path(directory, Pack(directory)["a"].record.get_column("pack_shard"))
    data = path.read_bytes()
    path.write_bytes(data[:-3] + bytes([data[-3] ^ 1]) + data[-2:])
    with pytest.raises(InputError, match="corrupt at frame 41 of 'a'"):
        Pack(directory)["a"].frames()
    path.write_bytes(data[:-1])
    with pytest.raises(InputError, match="missing or truncated"):
        Pack(directory)
    assert pack_dataset(study, "built").reused_shard_count == 2 and path.read_bytes() == data
    (directory / "pack.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="format 2"):
        Pack(directory)


def test_dataset_reader_rejects_a_pack_and_invalid_sizes(study):
    pack_dataset(study, "stored")
    with pytest.raises(InputError, match="is a pack"):
        drivegaze.open(study / "stored-pack")
    clip = drivegaze.open(study / "stored")["pictures"]
    for read in (clip.frames, clip.maps, clip.fixations):
        assert read([0], np.array([6, 8])).shape[:3] == (1, 6, 8)
        with pytest.raises(InputError, match="height, width"):
            read([0], (0, 8))
