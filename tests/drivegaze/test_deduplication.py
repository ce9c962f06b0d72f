"""A recording counts once however it is exported, and stays excluded after it is removed."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import drivegaze
from drivegaze import InputError, build_maps
from drivegaze.builder import remove_recordings
from helpers.studies import (
    make_prolab_table,
    make_random_gaze,
    read_file_contents,
    write_indexed_video,
    write_log,
    write_table,
)


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_dataset(logs, out="out", **options):
    return str(build_maps(logs, out, maps=False, **options))


def write_subject_log(subject, seed, recording="R"):
    return write_log(
        Path(f"{subject}{seed}.tsv"), [("a", 1, make_random_gaze(seed))], subject=subject, recording=recording
    )


def read_trial_column(column="recording"):
    return drivegaze.open("out").recordings[column].tolist()


def convert_to_computer_clock(table):
    times_us = table["Recording timestamp"] + 10**12
    return table.drop(columns="Recording timestamp").assign(**{"Computer timestamp": times_us})


def drop_event_rows(table):
    samples = table[table.Event.isna()].drop(columns=["Event", "Event value"])
    return samples.assign(**{"Recording timestamp": samples["Recording timestamp"] + 3000})


@pytest.mark.parametrize("in_one_build", [False, True])
@pytest.mark.parametrize(
    "convert_table",
    [
        lambda table: table.assign(**{"Recording name": "Renamed"}),
        lambda table: table.drop(columns="Recording name"),
        lambda table: table.replace({"a": "A.mp4"}),
        convert_to_computer_clock,
        drop_event_rows,
    ],
)
def test_second_export_counts_once_and_a_repeated_stimulus_twice(convert_table, in_one_build):
    table = make_prolab_table([(name, 1, make_random_gaze(seed)) for seed, name in enumerate("aba")])
    logs = [write_table(Path("one.tsv"), table), write_table(Path("two.tsv"), convert_table(table))]
    build_dataset(logs[0], "once")
    for batch in [logs] if in_one_build else logs:
        build_dataset(batch)
    assert pd.read_parquet("out/gaze").equals(pd.read_parquet("once/gaze")) and read_trial_column() == ["S001-R1"] * 3
    before = read_file_contents("out")
    build_dataset(batch)
    assert read_file_contents("out") == before


def test_truncated_export_on_another_clock_is_skipped():
    table = make_prolab_table([("a", 1, make_random_gaze(0))])
    build_dataset(write_table(Path("complete.tsv"), table))
    assert "a truncated export" in build_dataset(
        [write_table(Path("cut.tsv"), convert_to_computer_clock(table)[:150]), write_subject_log("Z", 1)]
    )
    assert read_trial_column("num_samples") == [250, 250]


@pytest.mark.parametrize("with_video", [False, True])
def test_corrected_onsets_replace_the_stored_presentations(with_video):
    times_ms = np.arange(2000) * 4
    write_table(Path("B.csv"), pd.DataFrame({"t": times_ms, "gx": times_ms / 8000, "gy": 0.25}))
    for name in "ab":
        write_indexed_video(Path(f"clips/{name}.mp4"), 30)

    def build_with_onsets(*rows):
        Path("o.csv").write_text("log,stimulus,onset_s\n" + "".join(f"B,{row}\n" for row in rows))
        columns = {"time_ms": "t", "x_frac": "gx", "y_frac": "gy"}
        return build_dataset(
            "B.csv", onsets="o.csv", columns=columns, screen=(36, 64), clips="clips" if with_video else None
        )

    build_with_onsets("a,2")
    assert "at another onset" in build_with_onsets("a,2.2")
    assert pd.read_parquet("out/gaze").query("time_us == 0").x.tolist() == pytest.approx([2.2 / 8])
    build_with_onsets("a,0.5", "a,2.2")
    assert read_trial_column("onset_us") == [2_200_000, 500_000]
    assert "still in the dataset from an earlier build" in build_with_onsets("a,0.5", "b,2.2")


def test_different_gaze_with_the_same_names_and_onset_is_rejected():
    with pytest.raises(
        InputError, match=r"Amy2\.tsv and Amy1\.tsv both have the stimulus 'a' at 1 s .* different gaze"
    ):
        build_dataset([write_subject_log("Amy", 1), write_subject_log("Amy", 2)])
    build_dataset(["Amy1.tsv", write_subject_log("Bob", 3)])
    before = read_file_contents("out")
    truncated = write_table(
        Path("cut.tsv"), make_prolab_table([("a", 1, make_random_gaze(2))], subject="Amy", recording="R")[:150]
    )
    for log_path in ("Amy2.tsv", truncated):
        with pytest.raises(InputError, match=r"and the dataset both have .* 'S001-R1'.* --add-removed"):
            build_dataset(log_path)
    assert read_file_contents("out") == before
    remove_recordings("out", "S001-R1")  # the two remedies that the error names
    build_dataset("Amy2.tsv", add_removed=True)
    build_dataset(write_subject_log("Amy", 4, "Renamed"))
    assert sorted(read_trial_column()) == ["S001-R1", "S001-R2", "S002-R1"]


def test_different_gaze_with_the_same_names_at_another_onset_is_a_new_presentation():
    build_dataset(write_subject_log("Amy", 1))
    later_log = write_log(
        Path("later.tsv"), [("b", 1, make_random_gaze(3)), ("a", 1, make_random_gaze(4))], subject="Amy", recording="R"
    )
    assert "earlier build" not in build_dataset(later_log) and read_trial_column("onset_us") == [
        1_000_000,
        2_000_000,
        1_000_000,
    ]


def test_copy_under_another_subject_name_is_reported_and_can_be_removed():
    summary = build_dataset([write_subject_log("A", 1), write_subject_log("B", 1)])
    assert "identical gaze samples, and all are used; `remove` any copy: S001-R1 = S002-R1" in summary
    remove_recordings("out", "S002-R1")
    assert "(see --add-removed): B1.tsv\n" in build_dataset(["A1.tsv", "B1.tsv"]) and read_trial_column() == ["S001-R1"]


def test_removed_subject_is_skipped_under_any_name_and_with_any_recording():
    build_dataset([write_subject_log("Amy", 1), write_subject_log("Bob", 2)])
    remove_recordings("out", "S002")
    build_dataset(
        [write_subject_log("Amy", 1), write_subject_log("Robert", 2), write_subject_log("Bob", 3, "Unused so far")]
    )
    assert read_trial_column() == ["S001-R1"]
    build_dataset("Bob3.tsv", add_removed=True)
    build_dataset(["Bob2.tsv", "Bob3.tsv"])
    assert read_trial_column() == ["S001-R1", "S002-R2"]


def test_codes_deleted_from_the_key_are_not_reused():
    build_dataset(
        [
            write_subject_log("Amy", 1, "first"),
            write_subject_log("Amy", 2, "second"),
            write_subject_log("Amy", 3, "third"),
            write_subject_log("Bob", 4),
        ]
    )
    remove_recordings("out", ["S001-R1", "S001-R3", "S002"])
    key = json.loads(Path("out.subjects.json").read_text())
    del key["subjects"]["S002"]
    key["subjects"]["S001"]["recordings"] = {"S001-R2": "second"}
    Path("out.subjects.json").write_text(json.dumps(key))
    build_dataset([write_subject_log("Amy", 5, "fourth"), write_subject_log("Ann", 6), "Bob4.tsv"])
    assert read_trial_column() == ["S001-R2", "S001-R4", "S003-R1"]
    entries = json.loads(Path("out.subjects.json").read_text())["subjects"]
    assert {code: entry["name"] for code, entry in entries.items()} == {"S001": "Amy", "S003": "Ann"}


def test_removed_subject_is_dropped_from_the_exclude_list():
    build_dataset(
        [write_subject_log(name, seed) for seed, name in enumerate(["Amy", "Bob", "Cy"])],
        keep_names=True,
        exclude=["Bob", "Cy"],
    )
    assert remove_recordings("out", "Bob").removed == ["Bob/R"]
    assert drivegaze.open("out").metadata.cleaning.exclude == ("Cy",)
