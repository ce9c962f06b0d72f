"""Validation of a synthetic dataset that is corrupted in every way that its specification prohibits."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import drivegaze
from drivegaze import InputError
from drivegaze.dataset import schema
from drivegaze.report import write_overlay, write_report
from drivegaze.utils.files import compute_digest, compute_file_sha256
from drivegaze.validation import checks, validate
from drivegaze.video import read_frames
from helpers.studies import make_fixed_gaze, make_random_gaze, write_indexed_video, write_log, write_table

CLIPS, FRAMES, RECORDINGS = "clips.parquet", "frames.parquet", "recordings.parquet"
MAP_PATH = "clips/a/maps/000003.png"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("validate")
    for clip_id in "abc":
        write_indexed_video(directory / f"clips/{clip_id}.mp4", 6)
    for index in range(3):
        stimuli = [
            ("a", 0.2, make_random_gaze(index)),
            ("b", 0.2, make_random_gaze(9 + index)),
            ("c", 0.2, make_fixed_gaze(-9, -9)),
        ]
        write_log(directory / f"logs/{index}.tsv", stimuli, subject=f"P{index}")
    annotations = pd.DataFrame([{"clip_id": "a", "collision_frame": 4, "options": "x|y", "answer": 1}])
    inputs = {"clips": directory / "clips", "annotations": write_table(directory / "annotations.csv", annotations)}
    drivegaze.build_maps(directory / "logs", directory / "dataset", exclude="S003", sigma_px=3, workers=1, **inputs)
    shutil.rmtree(directory / "logs")
    return directory


@pytest.fixture
def dataset(study, tmp_path):
    return shutil.copytree(study, tmp_path / "study") / "dataset"


def update_row(table, row_index, values):
    """Return `table` with `values` in one row, and with all columns nullable."""
    rows = table.to_pylist()
    rows[row_index] |= values
    return pa.Table.from_pylist(rows, pa.schema(field.with_nullable(True) for field in table.schema))


def reverse_rows(table):
    return table.take(np.arange(len(table))[::-1])


def get_shard_path(dataset, subdirectory="gaze"):
    (path,) = (dataset / subdirectory).iterdir()
    return path


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:60])


def simulate_interrupted_commit(dataset):
    commit_directory = dataset / ".drivegaze-build-maps" / f"commit-{drivegaze.open(dataset).metadata.revision}"
    commit_directory.mkdir()
    (dataset / CLIPS).rename(commit_directory / CLIPS)


# The following functions each return a function that corrupts the dataset at a given path.


def patch_table(name, transform):
    return lambda dataset: pq.write_table(transform(pq.read_table(dataset / name)), dataset / name)


def patch_row(name, row_index=0, **values):
    return patch_table(name, lambda table: update_row(table, row_index, values))


def patch_metadata(modify):
    def apply_patch(dataset):
        metadata = json.loads((dataset / "dataset.json").read_text())
        modify(metadata)
        (dataset / "dataset.json").write_text(json.dumps(metadata))

    return apply_patch


def patch_shard(transform, subdirectory="gaze"):
    """`transform` is applied to the samples of the first clip."""

    def apply_patch(dataset):
        path = get_shard_path(dataset, subdirectory)
        with pq.ParquetFile(path) as file:
            groups = [file.read_row_group(index) for index in range(file.num_row_groups)]
        # The empty update makes all columns nullable, so that the row groups have the same schema.
        groups = [update_row(group, 0, {}) for group in (transform(groups[0]), *groups[1:])]
        with pq.ParquetWriter(path, groups[0].schema) as writer:
            for group in groups:
                writer.write_table(group.select(groups[0].column_names))

    return apply_patch


def patch_sample(row_index=0, **values):
    return patch_shard(lambda table: update_row(table, row_index, values))


def patch_map(transform):
    def apply_patch(dataset):
        cv2.imwrite(str(dataset / MAP_PATH), transform(cv2.imread(str(dataset / MAP_PATH), cv2.IMREAD_GRAYSCALE)))

    return apply_patch


def replace_video(*args):
    return lambda dataset: write_indexed_video(dataset.parent / "clips/a.mp4", *args)


CORRUPTIONS_BY_MESSAGE = {
    "has no dataset.json": lambda dataset: (dataset / "dataset.json").unlink(),
    "dataset.json is damaged": lambda dataset: truncate_file(dataset / "dataset.json"),
    "has format 2": patch_metadata(lambda metadata: metadata.update(format=2)),
    "parameters.fps": patch_metadata(lambda metadata: metadata["parameters"].update(fps="fast")),
    "sigma must be above 0": patch_metadata(lambda metadata: metadata["parameters"].update(sigma_px=-1)),
    "--max-loss must be": patch_metadata(lambda metadata: metadata["cleaning"].update(max_loss=7)),
    "roots.clips": patch_metadata(lambda metadata: metadata["roots"].update(clips=None)),
    "dataset.json: cannot be used": patch_metadata(lambda metadata: metadata["roots"].update(clips="a\0")),
    "revision: must be 16 hexadecimal digits": patch_metadata(lambda metadata: metadata.update(revision="../..")),
    "revision does not match": patch_row(CLIPS, weather="rain"),
    "shards is missing files": patch_metadata(lambda metadata: metadata.update(shards=[])),
    "no clip refers to: ../x": patch_metadata(lambda metadata: metadata["shards"].append("../x")),
    "has not finished moving": simulate_interrupted_commit,
    "clips.parquet: is missing": lambda dataset: (dataset / CLIPS).unlink(),
    "frames.parquet: is not a readable": lambda dataset: truncate_file(dataset / FRAMES),
    "missing columns: subject": patch_table(RECORDINGS, lambda table: table.drop_columns("subject")),
    "unknown columns: extra": patch_table(FRAMES, lambda table: table.append_column("extra", table["frame"])),
    "duplicate columns: fps": patch_table(CLIPS, lambda table: table.append_column("fps", table["fps"])),
    "frame is int64, expected int32": patch_table(
        FRAMES, lambda table: table.set_column(1, "frame", table["frame"].cast(pa.int64()))
    ),
    "clips.parquet: has no rows": patch_table(CLIPS, lambda table: table[:0]),
    "duplicate ids: a": patch_row(CLIPS, 1, clip_id="a"),
    "is not sorted by id": patch_table(CLIPS, reverse_rows),
    "clip_id is empty: row 0": patch_row(CLIPS, clip_id=None),
    "width must be from 1": patch_row(CLIPS, width=0),
    "fps must be from": patch_row(CLIPS, fps=float("nan")),
    "num_frames must be from": patch_row(CLIPS, num_frames=2**31 - 1),
    "only one of video and video_root": patch_row(CLIPS, video_root=None),
    "not one of the roots": patch_row(CLIPS, video_root="other"),
    "not a relative path inside its root": patch_row(CLIPS, video="../clips/a.mp4"),
    "frame_edges_us must have": patch_row(CLIPS, frame_edges_us=[0, 5, 4, 6, 7, 8, 9]),
    "gaze_shard is not": patch_row(CLIPS, gaze_shard="../x"),
    "maps is not clips/": patch_row(CLIPS, maps="../x"),
    "collision_frame is outside the clip: a": patch_row(CLIPS, collision_frame=6),
    "end_frame is outside the clip: b": patch_row(CLIPS, 1, end_frame=-1),
    "answer is not": patch_row(CLIPS, answer=2),
    "split is not lowercase": patch_row(CLIPS, split="Train"),
    "is missing the row group": patch_row(CLIPS, gaze_row_group=9),
    "row groups that no clip refers to: 0": patch_row(CLIPS, gaze_row_group=None),
    "another clip's samples": patch_row(CLIPS, gaze_row_group=1),
    "gaze_digest is not": patch_sample(x=0.123),
    "event_digest is not": patch_sample(event="saccade"),
    "frames.parquet: has null values in columns: num_samples": patch_row(FRAMES, num_samples=None),
    "is not sorted by clip": patch_table(FRAMES, reverse_rows),
    "each frame of the clip once, in order: a": patch_table(FRAMES, lambda table: table[1:]),
    "frames.parquet: refers to clips that are not in clips.parquet: z": patch_row(FRAMES, -1, clip_id="z"),
    "map is not the frame's file": patch_row(FRAMES, map=None),
    "num_samples is not the count in gaze/: a (first on frame 2)": patch_row(FRAMES, 2, num_samples=99),
    "num_subjects is not the count": patch_row(FRAMES, num_subjects=3),
    "subject is empty": patch_row(RECORDINGS, subject=None),
    "duration_us is empty": patch_row(RECORDINGS, duration_us=None),
    "data_loss must be from 0 to 1": patch_row(RECORDINGS, data_loss=1.5),
    "data_loss is inconsistent": patch_row(RECORDINGS, data_loss=0.5),
    "precision_px must be finite and >= 0": patch_row(RECORDINGS, precision_px=float("inf")),
    "num_valid is not the sum": patch_row(RECORDINGS, num_past_end=1),
    "num_valid exceeds num_samples": patch_row(RECORDINGS, num_samples=1),
    "left_out must be null or a reason": patch_row(RECORDINGS, 2, left_out=""),
    "is not a code": patch_row(RECORDINGS, subject="Ann"),
    "several subjects, recordings": patch_row(RECORDINGS, 3, presentation=0),
    "has duplicate trials": patch_table(RECORDINGS, lambda table: pa.concat_tables([table, table[:1]])),
    "recordings.parquet: refers to clips that are not in clips.parquet": patch_row(RECORDINGS, clip_id="z"),
    "has no trial of these clips: a": patch_table(RECORDINGS, lambda table: table[3:]),
    "does not list as included": patch_row(RECORDINGS, left_out="asleep"),
    "does not list as excluded": patch_row(RECORDINGS, 2, left_out=None),
    ".parquet: is missing": lambda dataset: get_shard_path(dataset).unlink(),
    "is not a readable Parquet file": lambda dataset: truncate_file(get_shard_path(dataset)),
    "its name is not the digest": patch_shard(lambda table: table),
    "its digest is not the one in its shard": patch_shard(lambda table: table, "left_out"),
    "left_out/": lambda dataset: get_shard_path(dataset, "left_out").unlink(),
    "unexpected files: gaze/b.parquet": lambda dataset: shutil.copy(
        get_shard_path(dataset), dataset / "gaze/b.parquet"
    ),
    "missing columns: y": patch_shard(lambda table: table.drop_columns("y")),
    "has null values in x": patch_sample(x=None),
    "frame is outside the clip": patch_sample(-1, frame=6),
    "x or y is not in [0, 1)": patch_sample(y=1.0),
    "x or y is not in": patch_sample(x=float("nan")),
    "event is not one of": patch_sample(event="blink"),
    "not sorted by frame": patch_shard(reverse_rows),
    "presentation and time": patch_sample(time_us=5000),
    "time_us is negative": patch_sample(time_us=-1),
    "not the one displayed": patch_sample(-1, time_us=10**6),
    "time_us exceeds duration_us": patch_row(RECORDINGS, duration_us=1000),
    "sample count differs from num_used": patch_shard(lambda table: table[1:]),
    "(presentation 0, S002)": patch_sample(subject="S002"),
    "videos are missing: a.mp4, b.mp4, c.mp4": lambda dataset: shutil.rmtree(dataset.parent / "clips"),
    "videos cannot be read": lambda dataset: truncate_file(dataset.parent / "clips/a.mp4"),
    "a.mp4 (5 frames, not 6)": replace_video(5),
    "a.mp4 (25 fps, not 30)": replace_video(6, 25),
    "a.mp4 (32x18, not 64x36)": replace_video(6, 30, (18, 32)),
    "maps directories are missing: clips/a/maps": lambda dataset: shutil.rmtree(dataset / "clips/a"),
    f"maps are missing: {MAP_PATH}": lambda dataset: (dataset / MAP_PATH).unlink(),
    "unexpected images": lambda dataset: shutil.copy(dataset / MAP_PATH, dataset / "clips/a/maps/000006.png"),
    "not readable PNG files": lambda dataset: truncate_file(dataset / MAP_PATH),
    "not 8-bit grayscale": patch_map(lambda image: np.dstack([image] * 3)),
    "do not have the size of their clip": patch_map(lambda image: image[1:]),
    f"do not match the gaze samples: {MAP_PATH}": patch_map(lambda image: np.roll(image, 1, axis=1)),
}


@pytest.mark.parametrize("message", CORRUPTIONS_BY_MESSAGE)
def test_corruption_is_reported(dataset, message):
    CORRUPTIONS_BY_MESSAGE[message](dataset)
    problems = validate(dataset, workers=1).problems
    assert any(message in str(problem) for problem in problems), problems


def hash_files(directory):
    return {path: compute_file_sha256(path) for path in directory.rglob("*") if path.is_file()}


def test_built_dataset_is_valid_and_is_not_modified(dataset):
    digests = hash_files(dataset.parent)
    result = validate(dataset, workers=1)
    sample_count = drivegaze.open(dataset).recordings.num_used.sum()
    assert (result.problems, result.notes) == ([], [])
    assert result.checked == {"clips": 3, "showings": 9, "frames": 18, "samples": sample_count, "videos": 3, "maps": 18}
    assert "is valid. Checked 3 clips, 9 trials, 18 frames" in str(result)
    assert hash_files(dataset.parent) == digests


def test_dataset_of_the_first_release_is_valid():
    result = validate(Path(__file__).parents[1] / "fixtures/format1/dataset", workers=1)
    assert (result.problems, result.checked["maps"]) == ([], 12)


@pytest.mark.parametrize(
    "options", [{"fixations_only": True, "window_ms": 150}, {"include": "S003"}, {"sigma_px": 9, "maps": False}]
)
def test_rebuilt_dataset_is_valid(dataset, options):
    drivegaze.build_maps([], dataset, workers=1, **options)
    assert validate(dataset, workers=1).problems == []


@pytest.fixture
def imported_dataset(dataset):
    """`dataset` in the form that importers write: `c` has precomputed maps, and trials have only required columns."""
    drivegaze.build_maps([], dataset, include="S003", workers=1)
    shutil.copytree(dataset / "clips/a/maps", dataset.parent / "clips/stored")
    shutil.rmtree(dataset / "clips/c")
    no_samples = dict.fromkeys(("gaze_shard", "event_digest", "maps")) | {"has_points": False}
    patch_row(CLIPS, 2, stored_root="clips", stored_maps="stored/000000.png", **no_samples)(dataset)
    patch_table(CLIPS, lambda table: table.append_column("road", table["scene"]))(dataset)
    for row_index in range(12, 18):
        patch_row(FRAMES, row_index, map=None)(dataset)
    trials = pq.read_table(dataset / RECORDINGS).select(["clip_id", "subject", "presentation", "num_used"])
    pq.write_table(pa.Table.from_pylist(trials.to_pylist()[:6], schema.RECORDINGS), dataset / RECORDINGS)
    metadata = replace(drivegaze.open(dataset).metadata, imported="dada", revision="")
    table_digests = [compute_file_sha256(dataset / name) for name in (CLIPS, FRAMES, RECORDINGS)]
    revision = compute_digest(metadata.to_json(), *table_digests)
    (dataset / "dataset.json").write_text(replace(metadata, revision=revision).to_json())
    return dataset


def test_imported_dataset_is_valid_and_supports_report_and_overlay(imported_dataset, tmp_path):
    result = validate(imported_dataset, workers=1)
    assert (result.problems, result.checked["maps"]) == ([], 18)
    assert write_report(imported_dataset, tmp_path / "r.html", workers=1).agreement is not None
    assert not re.search(r"\bnan\b", re.sub('"data:.*?"', "", (tmp_path / "r.html").read_text(encoding="utf-8")))
    frames = read_frames(*write_overlay(imported_dataset, "c", tmp_path / "c.mp4", with_video=False)).astype(int)
    has_gaze = drivegaze.open(imported_dataset)["a"].maps() > 100
    assert (frames[..., 0] - frames[..., 2])[has_gaze].mean() > 50


IMPORT_CORRUPTIONS_BY_MESSAGE = {
    "masks are missing: stored/000002.png": lambda dataset: (dataset.parent / "clips/stored/000002.png").unlink(),
    "precomputed maps cannot be read: c": lambda dataset: truncate_file(dataset.parent / "clips/stored/000002.png"),
    "stored_maps is not a relative path": patch_row(CLIPS, 2, stored_maps="/0.png"),
    "stored_root is not one of": patch_row(CLIPS, 2, stored_root="other"),
    "stored_crop is not": patch_row(CLIPS, 2, stored_crop=[0, 0, 5]),
    "cannot be read": patch_row(CLIPS, 2, stored_crop=[900, 900, 5, 5]),
    "stored_missing has frames outside": patch_row(CLIPS, 2, stored_missing=[6]),
    "has_points is false, but": patch_row(CLIPS, has_points=False),
    "nonzero counts for clips whose has_points is false": patch_row(FRAMES, -1, num_samples=1),
}


@pytest.mark.parametrize("message", IMPORT_CORRUPTIONS_BY_MESSAGE)
def test_corruption_of_imported_dataset_is_reported(imported_dataset, message):
    IMPORT_CORRUPTIONS_BY_MESSAGE[message](imported_dataset)
    problems = validate(imported_dataset, workers=1).problems
    assert any(message in str(problem) for problem in problems), problems


def test_real_logs_give_a_valid_dataset(samples, tmp_path):
    drivegaze.build_maps(sorted(samples.glob("eye/prolab_video_*.tsv")), tmp_path / "dataset", maps=False, workers=1)
    assert validate(tmp_path / "dataset", workers=1).problems == []


def test_following_the_hints_repairs_the_dataset(dataset):
    CORRUPTIONS_BY_MESSAGE["not 8-bit grayscale"](dataset)
    (dataset.parent / "clips").rename(dataset.parent / "moved")
    hints = " ".join(problem.mend for problem in validate(dataset, workers=1).problems)
    assert "--clips NEW_DIRECTORY" in hints
    assert "Delete the clip's maps directory" in hints
    assert len(validate(dataset, videos=False, workers=1).problems) == 1
    shutil.rmtree(dataset / "clips/a/maps")
    drivegaze.build_maps([], dataset, clips=dataset.parent / "moved", workers=1)
    assert validate(dataset, workers=1).valid


def test_map_sampling_is_seeded(dataset, monkeypatch):
    monkeypatch.setattr(checks, "SAMPLED_MAP_COUNT", 5)
    for path in dataset.glob("clips/*/maps/*.png"):
        truncate_file(path)

    def list_checked_maps(**options):
        (problem,) = validate(dataset, workers=1, **options).problems
        return problem.places

    assert list_checked_maps() == list_checked_maps(seed=0) != list_checked_maps(seed=1)
    assert (len(list_checked_maps()), len(list_checked_maps(all_maps=True))) == (5, 18)


def test_result_is_independent_of_worker_count(dataset, monkeypatch):
    CORRUPTIONS_BY_MESSAGE["not 8-bit grayscale"](dataset)
    monkeypatch.setattr(checks, "_MIN_PARALLEL_FRAMES", 0)
    assert validate(dataset, workers=2) == validate(dataset, workers=1)


def test_cli_lists_all_problems_in_one_run(dataset):
    def run_cli(*options):
        command = [sys.executable, "-m", "drivegaze", "validate", dataset, *options]
        return subprocess.run(command, capture_output=True, text=True)

    assert run_cli().returncode == 0
    expected_messages = [
        "frames.parquet: is not a readable",
        "num_valid is not the sum",
        "a.mp4 (5 frames, not 6)",
        "not 8-bit grayscale",
    ]
    for message in expected_messages:
        CORRUPTIONS_BY_MESSAGE[message](dataset)
    text_run, json_run = run_cli(), run_cli("--json")
    assert (text_run.returncode, json_run.returncode, text_run.stderr) == (1, 1, "")
    assert all(message in text_run.stdout for message in expected_messages)
    result = json.loads(json_run.stdout)
    assert result["valid"] is False
    assert [MAP_PATH] in [problem["places"] for problem in result["problems"]]
    assert all(problem["mend"] in text_run.stdout for problem in result["problems"])


def test_empty_directory_is_rejected(tmp_path):
    with pytest.raises(InputError, match="not a dataset"):
        validate(tmp_path)


def test_random_byte_corruption_is_reported_without_exception(dataset):
    rng, paths = np.random.default_rng(0), sorted(dataset.rglob("*.parquet"))
    for path in paths * 25:
        original = np.fromfile(path, np.uint8)
        corrupted = original.copy()
        corrupted[rng.integers(len(original))] ^= rng.integers(1, 256, dtype=np.uint8)
        corrupted.tofile(path)
        assert str(result := validate(dataset, videos=False, workers=1))
        assert not result.valid
        original.tofile(path)


def test_extreme_cell_values_are_reported_without_exception(dataset):
    extreme_values = {
        "string": ["", "../x", "\0"],
        "int32": [-1, 2**31 - 1],
        "int64": [-1, 2**62],
        "double": [-1.0, np.nan, 1e308],
    }
    rng = np.random.default_rng(0)
    for name in (CLIPS, FRAMES, RECORDINGS):
        original = pq.read_table(dataset / name)
        for column in [*original.schema] * 2:
            values = [None, *extreme_values.get(str(column.type), [])]
            pq.write_table(update_row(original, 0, {column.name: values[rng.integers(len(values))]}), dataset / name)
            assert not validate(dataset, workers=1).valid
        pq.write_table(original, dataset / name)
