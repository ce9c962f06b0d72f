"""Subjects stay distinct across builds, sizes keep their orientation, and a failed build leaves no files."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import drivegaze
from drivegaze import InputError, build_maps
from drivegaze.builder.index import DatasetIndex
from drivegaze.cli.options import parse_size_option
from drivegaze.logs import LogOptions, read_log
from drivegaze.report import write_overlay
from drivegaze.study.planning import plan_study
from drivegaze.utils.files import lock_output_directory
from helpers.studies import make_prolab_table, make_random_gaze, read_file_contents, write_log, write_table

FIXTURES = Path(__file__).parents[1] / "fixtures/subjects-0.2.0"


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_anonymous_log(name, seed, duration_s=0.4):
    table = make_prolab_table([("a", duration_s, make_random_gaze(seed))], media=(64, 36))
    return write_table(Path(name), table.drop(columns="Participant name"))


def write_named_log(subject, seed):
    return write_log(Path(f"{subject}.tsv"), [("a", 0.4, make_random_gaze(seed))], subject=subject, media=(64, 36))


def build_dataset(logs, out="out", **options):
    return build_maps(logs, out, maps=False, workers=1, **options)


def read_subject_names(path):
    return {code: entry["name"] for code, entry in json.loads(Path(path).read_text())["subjects"].items()}


@pytest.mark.parametrize("keep_names", [False, True])
def test_same_file_name_in_a_later_build_is_not_the_same_subject(keep_names):
    build_dataset(write_anonymous_log("P01/gaze.csv", 1), keep_names=keep_names)
    before = read_file_contents("out")
    with pytest.raises(InputError, match=r"(?s)P02.Gaze\.csv .* existing subject.*--subject-from directory"):
        build_dataset(write_anonymous_log("P02/Gaze.csv", 2))
    build_dataset("P01/gaze.csv")
    assert read_file_contents("out") == before
    assert build_dataset(["P01/gaze.csv", "P02/Gaze.csv"], subject_from="directory").subject_count == 2
    assert len(drivegaze.open("out").recordings) == 2


def test_same_file_name_is_rejected_in_one_build_and_with_a_shared_key():
    logs = [write_anonymous_log("P01/gaze.csv", 1), write_anonymous_log("P02/GAZE.csv", 2)]
    with pytest.raises(InputError, match="both would be the subject"):
        build_dataset(logs)
    build_dataset(logs[0], key="key.json")
    build_dataset(logs[0], "rebuilt", key="key.json")
    with pytest.raises(InputError, match="existing subject"):
        build_dataset(logs[1], "other", key="key.json")


def test_subject_from_file_merges_the_sessions_of_one_subject():
    for day in (1, 2):
        table = make_prolab_table([("a", 0.4, make_random_gaze(day))]).drop(
            columns=["Participant name", "Recording name"]
        )
        build_dataset(write_table(Path(f"day{day}/P01.tsv"), table), subject_from="file")
    assert drivegaze.open("out").recordings.recording.tolist() == ["S001-R1", "S001-R2"]
    with pytest.raises(InputError, match="--subject-from must be 'file' or 'directory', got 'path'"):
        build_dataset("day1", subject_from="path")


def test_concurrent_builds_share_a_key(monkeypatch):
    barrier, update_maps = threading.Barrier(2), DatasetIndex.update_maps

    def wait_for_other_build(*arguments):
        """Without a lock, both builds get here after they have read the key and before either has saved it."""
        with suppress(threading.BrokenBarrierError):
            barrier.wait(timeout=1)
        return update_maps(*arguments)

    monkeypatch.setattr(DatasetIndex, "update_maps", wait_for_other_build)
    logs = {name: write_named_log(name, seed) for seed, name in enumerate(["Amy", "Bob"])}
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: build_dataset(logs[name], f"out/{name}", key="out/key.json"), logs))
    expected = {drivegaze.open(f"out/{name}").recordings.subject[0]: name for name in logs}
    assert read_subject_names("out/key.json") == expected and len(expected) == 2
    assert sorted(path.name for path in Path("out").iterdir()) == ["Amy", "Bob", "key.json"]


def test_key_is_synced_before_the_dataset_is_committed(monkeypatch):
    synced_inodes, fsync = set(), os.fsync

    def record_fsync(descriptor):
        if not Path("out/dataset.json").exists():
            synced_inodes.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_fsync)
    build_dataset(write_named_log("Amy", 1))
    assert Path("out.subjects.json").stat().st_ino in synced_inodes
    assert os.name == "nt" or Path().stat().st_ino in synced_inodes


@pytest.mark.parametrize(
    "call",
    [
        lambda size: build_dataset(write_named_log("Amy", 1), screen=size),
        lambda size: LogOptions(screen=size),
        lambda size: plan_study("plan", clips="clips", size=size),
        lambda size: write_overlay("out", "a", "a.mp4", size=size),
    ],
)
def test_width_first_and_invalid_sizes_are_rejected(call):
    with pytest.raises(InputError, match=r'is \(height, width\), so \(1920, 1080\) is portrait.*="1920x1080"'):
        call((1920, 1080))
    for size in [(0, 10), (1080,), (1.5, 2), "1920"]:
        with pytest.raises(InputError, match="1920x1080"):
            call(size)
    with pytest.raises(InputError, match=r"`(screen|size)` must be .*, got (int )?1080"):
        call(1080)


@pytest.mark.parametrize(
    ("screen", "expected"),
    [
        ("64x36", (36, 64)),
        ([36, 64], (36, 64)),
        ("36x64", (64, 36)),
        (parse_size_option("36x64", "--screen"), (64, 36)),
    ],
)
def test_explicit_sizes_keep_their_orientation(screen, expected):
    Path("log.csv").write_text("t,x,y,clip\n0,5,6,a\n4,5,6,a\n")
    build_dataset("log.csv", columns={"time_ms": "t", "x_px": "x", "y_px": "y", "stimulus": "clip"}, screen=screen)
    clip = drivegaze.open("out")["a"]
    assert (clip.height, clip.width) == expected


@pytest.mark.parametrize("out", ["new/deep/out", "empty"])
def test_failed_first_build_leaves_no_files(out):
    Path("empty").mkdir()
    Path("bad.tsv").write_text("no log")
    log, before = write_named_log("Amy", 1), sorted(Path().rglob("*"))
    for logs, options in (("bad.tsv", {}), (log, {"exclude": "S999"})):
        with pytest.raises(InputError):
            build_dataset(logs, out, **options)
        assert sorted(Path().rglob("*")) == sorted({*before, log})


def test_failed_command_keeps_files_needed_to_resume():
    with pytest.raises(KeyboardInterrupt), lock_output_directory(Path("out"), "vidsyn train"):
        Path("out/checkpoint").touch()
        raise KeyboardInterrupt
    with lock_output_directory(Path("out"), "vidsyn train"):
        assert Path("out/checkpoint").exists()


def test_session_log_of_release_0_2_0_reads_completely():
    (recording,) = read_log(FIXTURES / "P03.sitting.tsv")
    (presentation,) = recording.presentations
    assert (recording.subject, recording.accuracy_deg, recording.screen) == ("P03", 0.4, (1080, 1920))
    np.testing.assert_array_equal(recording.samples["time_us"], 1_000_000 + np.arange(100) * 4000)
    np.testing.assert_allclose(
        recording.samples["x"], np.where(np.arange(100) % 10, 500 + np.arange(100), np.nan), atol=0.01
    )
    assert (presentation.frame_timestamps.frames.tolist(), presentation.end_known) == (list(range(12)), True)


def test_key_of_release_0_2_0_keeps_its_codes_and_removals():
    shutil.copytree(FIXTURES, "old")
    expected, before = drivegaze.open("old/dataset").recordings, sorted(Path("old").rglob("*"))
    with pytest.raises(InputError, match="existing subject 'gaze'"):
        build_dataset(write_anonymous_log("P09/gaze.csv", 9), "old/dataset")
    assert sorted(Path("old").rglob("*")) == before
    summary = build_dataset(
        "old", "old/dataset", columns={"time_ms": "t", "x_px": "x", "y_px": "y", "stimulus": "clip"}, screen="64x36"
    )
    assert drivegaze.open("old/dataset").recordings.equals(expected) and "withdrawn.csv" in str(summary)
    build_dataset(write_named_log("Amy", 1), "old/dataset")
    expected_names = {"S001": "P03", "S002": "gaze", "S003": "withdrawn", "S004": "Amy"}
    assert read_subject_names("old/dataset.subjects.json") == expected_names
