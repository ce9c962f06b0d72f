"""Latency, temporal windows, quality limits, restarted playlists and removal of recordings."""

import itertools
import shutil
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import drivegaze
from drivegaze import InputError, build_maps
from drivegaze.builder import remove_recordings
from drivegaze.cli import app
from helpers.oracles import compute_reference_map
from helpers.studies import (
    make_fixed_gaze,
    make_prolab_table,
    make_random_gaze,
    read_file_contents,
    read_snapshot,
    write_indexed_video,
    write_log,
    write_table,
)

FIXTURES = Path(__file__).parents[1] / "fixtures/format1"


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("p.csv").write_text("playlist,clip_id,start_frame,num_frames,fps\nlist,a,0,30,30\nlist,b,45,30,30\n")


def make_noisy_fixation(seed, loss=0.0, noise_px=2):
    """Return a gaze function for one noisy fixation in which the fraction `loss` of the samples is lost."""

    def compute_gaze(times_s):
        x, y = np.random.default_rng(seed).normal(500 + 50 * seed, noise_px, (2, len(times_s)))
        return np.where(times_s % 0.2 < 0.2 * loss - 1e-9, np.nan, x), y

    return compute_gaze


def write_subject_log(subject, *gaze_functions, **options):
    stimuli = [(name, 1, gaze) for name, gaze in zip("abc", gaze_functions, strict=False)]
    return write_log(Path(f"logs/{subject}.tsv"), stimuli, subject=subject, media=(64, 36), **options)


def read_subjects_by_clip(directory="out"):
    """Return the concatenated subjects with samples on each clip, read directly from the Parquet files."""
    gaze = pd.read_parquet(f"{directory}/gaze")
    return {clip: "".join(sorted(set(rows.subject))) for clip, rows in gaze.groupby("clip_id")}


def read_png_maps(directory, clip):
    return np.array([cv2.imread(str(path), 0) for path in sorted(Path(directory, "clips", clip, "maps").iterdir())])


def test_events_are_classified_unless_log_labels_are_requested():
    # The gaze has one saccade, but the log labels every sample as a fixation.
    log_path = write_subject_log("A", lambda t: (500 + 400 * np.clip((t - 0.5) / 0.04, 0, 1), 500))
    build_maps(log_path, "out")
    points = drivegaze.open("out")["a"].points()
    assert set(points[points.time_us.between(500_000, 540_000)].event) == {"saccade"}
    assert set(points[~points.time_us.between(480_000, 560_000)].event) == {"fixation"}
    with pytest.raises(InputError, match="all its logs again"):
        build_maps(write_subject_log("B", make_noisy_fixation(1)), "out", labels="log")
    build_maps("logs", "out", labels="log")
    assert set(drivegaze.open("out")["a"].points().event) == {"fixation"}


@pytest.mark.parametrize("latency_ms", [100, -100])
def test_latency_shifts_gaze_to_the_displayed_frame(latency_ms):
    def make_frame_index_gaze(start_s):
        return lambda t: (30 * np.floor((t + start_s - 1 - latency_ms / 1000) * 30 + 1e-6) + 15, 500)

    for subject, options in (("A", {"latency_ms": latency_ms}), ("B", {})):  # the second build inherits it
        build_maps(write_subject_log(subject, *map(make_frame_index_gaze, range(3))), "out", **options)
    dataset = drivegaze.open("out")
    points = dataset["b"].points()
    assert len(points) == 500 and (points.frame == (points.x * 64).astype(int)).all()
    assert set(dataset.recordings.latency_us) == {latency_ms * 1000}


def test_window_and_fixations_only_change_maps_but_not_samples():
    build_maps(
        [
            write_subject_log("A", lambda t: (300 + 1000 * np.clip((t - 0.5) / 0.08, 0, 1), 500)),
            write_subject_log("B", make_random_gaze(1)),
        ],
        "out",
    )
    before, points = read_file_contents("out"), drivegaze.open("out")["a"].points()
    build_maps([], "out", fixations_only=True, window_ms=200)
    clip = drivegaze.open("out")["a"]
    assert clip.points().equals(points) and (read_png_maps("out", "a") == clip.maps()).all()
    for frame in (0, 16, 29):
        in_window = points[((points.frame - frame).abs() <= 3) & (points.event == "fixation")]
        assert (
            np.abs(clip.maps([frame])[0] - compute_reference_map(in_window.x, in_window.y, (36, 64), 1.06)).max() <= 1
        )
    default_maps = clip.maps(fixations_only=False, window_ms=0)
    assert (default_maps[16] != clip.maps([16], window_ms=0)[0]).any()
    build_maps([], "out", fixations_only=False, window_ms=0.0)
    assert read_file_contents("out") == before and (read_png_maps("out", "a") == default_maps).all()


def test_changed_labels_invalidate_fixation_maps():
    table = make_prolab_table([("a", 0.2, make_random_gaze(1))], media=(64, 36))
    build_maps(write_table(Path("log.tsv"), table), "out", labels="log", fixations_only=True)
    assert read_png_maps("out", "a").any()
    build_maps(write_table(Path("log.tsv"), table.replace("Fixation", "Saccade")), "out")
    assert not read_png_maps("out", "a").any()


@pytest.fixture
def mixed_quality_logs():
    write_subject_log("A", make_noisy_fixation(1), make_noisy_fixation(1))
    write_subject_log("B", make_noisy_fixation(2, loss=0.6), make_noisy_fixation(2))
    write_subject_log("C", make_noisy_fixation(3, loss=0.4), make_noisy_fixation(3, loss=0.4))
    table = make_prolab_table(
        [(name, 1, make_noisy_fixation(4, noise_px=30)) for name in "ab"], subject="D", media=(64, 36)
    )
    write_table(Path("logs/D.tsv"), table.assign(**{"Average validation accuracy (degrees)": 2.5}))


@pytest.mark.parametrize(
    ("limit", "expected_a", "expected_b"),
    [
        ({"max_loss": 0.5}, "ACD", "ABCD"),
        ({"max_loss": 0.4}, "ACD", "ABCD"),
        ({"max_subject_loss": 0.35}, "ABD", "ABD"),
        ({"max_precision_px": 1}, "ABC", "ABC"),
        ({"max_accuracy_deg": 1}, "ABC", "ABC"),
        ({"exclude": ["A", "C/Recording1"]}, "BD", "BD"),
    ],
)
def test_quality_limits_exclude_trials_reversibly(mixed_quality_logs, limit, expected_a, expected_b):
    build_maps("logs", "all", keep_names=True)
    assert "Stored in left_out/, " in str(build_maps("logs", "out", keep_names=True, **limit))
    assert read_subjects_by_clip() == {"a": expected_a, "b": expected_b}
    clip, unfiltered = drivegaze.open("out")["a"], drivegaze.open("all")["a"]
    assert (read_png_maps("out", "a") == unfiltered.maps(subjects=list(expected_a))).all()
    assert len(clip.samples()) + len(clip.samples(left_out=True)) == len(unfiltered.samples())
    assert drivegaze.open("out").frames.num_samples.sum() == len(pd.read_parquet("out/gaze"))

    shutil.copytree("all", "later")
    build_maps([], "later", **limit)
    assert read_file_contents("later") == read_file_contents("out")
    undo_options = {"include": limit["exclude"]} if "exclude" in limit else dict.fromkeys(limit, float("inf"))
    build_maps([], "out", **undo_options)
    assert read_file_contents("out") == read_file_contents("all") and not Path("out/left_out").exists()


def test_subject_is_included_again_when_later_logs_lower_the_mean_loss():
    build_maps(
        [write_subject_log("A", make_noisy_fixation(1)), write_subject_log("B", make_noisy_fixation(2, loss=0.6))],
        "out",
        keep_names=True,
        max_subject_loss=0.35,
    )
    assert read_subjects_by_clip() == {"a": "A"}
    build_maps(write_log(Path("more.tsv"), [("b", 1, make_noisy_fixation(2))], subject="B", recording="Later"), "out")
    assert read_subjects_by_clip() == {"a": "AB", "b": "B"}


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--max-loss 30", "a fraction from 0 to 1"),
        ("--max-loss nan", "a fraction from 0 to 1"),
        ("--window -5", "--window must be"),
        ("--labels tobii", "'own' or 'log'"),
        ("--exclude A", "no subject or recording A. It has S001, S001-R1"),
        ("--include S009", "no subject or recording S009"),
        ("--max-precision 0", "Every trial would be excluded"),
    ],
)
def test_invalid_options_leave_the_dataset_unchanged(mixed_quality_logs, option, message):
    build_maps("logs", "out")
    before = read_file_contents("out")
    error = CliRunner().invoke(app, ["build-maps", "logs", "--out", "out", *option.split()]).exception
    assert isinstance(error, InputError) and message in str(error) and read_file_contents("out") == before


def write_attempt(name, duration_s, x):
    """Write a log of the playlist that ends after `duration_s`."""
    table = make_prolab_table([("list", 2.5, make_fixed_gaze(x, 500))], recording=name, media=(64, 36))
    return write_table(Path(f"{name}.tsv"), table[: 3 + round(duration_s * 250)])


@pytest.mark.parametrize("durations_s", [(1.2, 2.5), (0.5, 2.0), (0.5, 2.0, 2.5)])
def test_restarted_playlist_counts_once_in_any_build_order(durations_s):
    logs = [write_attempt(f"try{index}", duration_s, 192 * duration_s) for index, duration_s in enumerate(durations_s)]
    for index, order in enumerate(itertools.permutations(logs)):
        for log_path in order:
            summary = build_maps(log_path, f"out{index}", playlists="p.csv", maps=False)
        assert "stopped and shown again" in str(summary)
        assert pd.read_parquet(f"out{index}/gaze").x.unique() == pytest.approx([durations_s[-1] / 10])


def test_playlist_restarted_within_a_recording_counts_once_even_with_keep_mistimed():
    write_log(Path("log.tsv"), [("list", 1, make_fixed_gaze(192, 500)), ("list", 2.5, make_fixed_gaze(960, 500))])
    for keep_mistimed in (False, True):
        build_maps("log.tsv", f"out{keep_mistimed}", playlists="p.csv", maps=False, keep_mistimed=keep_mistimed)
        assert pd.read_parquet(f"out{keep_mistimed}/gaze").x.tolist() == [0.5] * 500


def test_two_complete_presentations_both_count_with_a_warning():
    summary = build_maps([write_attempt("one", 2.5, 5), write_attempt("two", 2.5, 9)], "out", playlists="p.csv")
    assert "presented more than once" in str(summary) and len(pd.read_parquet("out/gaze")) == 1000


def test_export_truncated_in_the_last_clip_does_not_replace_a_complete_playlist():
    build_maps(write_attempt("one", 2.5, 5), "out", playlists="p.csv")
    build_maps([write_attempt("one", 2.2, 5), write_attempt("other", 0.1, 5)], "out", playlists="p.csv")
    assert len(pd.read_parquet("out/gaze")) == 500


@pytest.mark.parametrize("in_one_build", [False, True])
def test_anonymous_log_under_two_file_names_counts_once(in_one_build):
    table = make_prolab_table([("a", 1, make_random_gaze(0))], media=(64, 36)).drop(
        columns=["Participant name", "Recording name"]
    )
    logs = [write_table(Path(name), table) for name in ("P01.tsv", "P01 - Copy.tsv")]
    for batch in [logs] if in_one_build else logs:
        build_maps(batch, "out", keep_names=True)
    assert drivegaze.open("out").recordings.subject.tolist() == ["P01"]


def test_removed_subject_leaves_no_samples_and_is_skipped_by_later_builds(mixed_quality_logs):
    write_subject_log("Z", make_noisy_fixation(5), make_noisy_fixation(5, loss=0.8), make_noisy_fixation(5))
    build_maps("logs", "out", max_loss=0.7)
    build_maps(sorted(Path("logs").iterdir())[:-1], "without", max_loss=0.7)
    initial = read_snapshot("out")
    result = CliRunner().invoke(app, ["remove", "out", "S005"])
    assert "Removed S005-R1" in result.stdout and "annotations" in result.stdout
    actual, expected = read_file_contents("out"), read_file_contents("without")
    assert {name for name in actual | expected if actual.get(name) != expected.get(name)} == {"dataset.json"}
    assert "removed from this dataset earlier" in str(build_maps("logs", "out"))
    assert read_snapshot("out") == read_snapshot("without")
    build_maps("logs", "out", add_removed=True)
    assert read_snapshot("out") == initial


def test_recording_is_removed_without_the_key_and_the_key_stays_valid():
    logs = [
        write_log(Path(f"{seed}.tsv"), [("a", 1, make_noisy_fixation(seed))], recording=f"R{seed}", media=(64, 36))
        for seed in range(4)
    ]
    build_maps(logs[:3], "out", key="secret.json", maps=False)
    for name in ("S001-R1", "S001-R3"):
        assert remove_recordings("out", name).rendered_map_count == 0
    with pytest.raises(InputError, match="Removing S001 would leave out empty"):
        remove_recordings("out", "S001")
    build_maps(logs[3], "out", key="secret.json")
    assert drivegaze.open("out").recordings.recording.tolist() == ["S001-R2", "S001-R4"]
    with pytest.raises(InputError, match="not a dataset"):
        remove_recordings("nowhere", "S001")
    assert not Path("nowhere").exists()


def test_dataset_of_release_0_1_0_opens_and_accepts_every_change():
    shutil.copytree(FIXTURES, "old")
    dataset = drivegaze.open("old/dataset")
    points = dataset["a"].points()
    assert (len(points), dataset["a"].collision_frame, dataset["a"].frames().shape) == (100, 4, (6, 36, 64, 3))
    assert (dataset["a"].maps() == read_png_maps("old/dataset", "a")).all() and dataset.recordings.left_out.isna().all()
    Path("p.csv").write_text("playlist,clip_id,start_frame,num_frames,fps\nlist,a,0,6,30\nlist,b,6,6,30\n")
    new_log = write_log(Path("new.tsv"), [("list", 0.4, make_random_gaze(3))], subject="P03", media=(64, 36))
    build_maps(new_log, "old/dataset", playlists="p.csv", exclude="S001")
    assert read_subjects_by_clip("old/dataset") == {"a": "S002S003", "b": "S002S003"}
    assert drivegaze.open("old/dataset").metadata.cleaning.labels == "log"
    remove_recordings("old/dataset", "S003")
    build_maps([], "old/dataset", include="S001")
    assert drivegaze.open("old/dataset")["a"].points().equals(points)


def test_log_without_onsets_fails_the_build_even_among_valid_logs():
    times_ms = np.arange(1000) * 4
    write_table(Path("logs/B.csv"), pd.DataFrame({"t": times_ms, "gx": times_ms / 4000, "gy": 0.25}))
    write_subject_log("A", make_noisy_fixation(1))
    options = {"columns": {"time_ms": "t", "x_frac": "gx", "y_frac": "gy"}, "keep_names": True}
    with pytest.raises(InputError, match=r"B\.csv needs --onsets or --starts-with-video: the log has no video onset"):
        build_maps("logs", "out", **options)
    Path("onsets.csv").write_text("log,stimulus,onset_s\nB,a,2\nC,a,2\n")
    with pytest.raises(InputError, match="--screen"):
        build_maps("logs", "out", onsets="onsets.csv", **options)
    write_indexed_video(Path("clips/a.mp4"), 25, fps=25)
    summary = build_maps("logs", "out", onsets="onsets.csv", screen=(1080, 1920), clips="clips", **options)
    assert "not among the logs: C" in str(summary)
    dataset = drivegaze.open("out")
    points = dataset["a"].points().query("subject == 'B'")
    assert points.x.to_numpy() == pytest.approx(0.5 + np.arange(250) / 1000) and set(points.y) == {0.25}
    assert dataset.recordings.iloc[1][["duration_us", "num_past_end", "data_loss"]].tolist() == [1_000_000, 0, 0]


def test_mmau_workbook_annotates_a_subset_of_its_clips(samples):
    write_indexed_video(Path("clips/11/003380.mp4"), 30)
    workbook = samples / "driving/restricted/mmau/cap_text_annotations.xls"
    build_maps(
        write_log(Path("log.tsv"), [("003380", 1, make_noisy_fixation(1))]), "out", clips="clips", annotations=workbook
    )
    (clip,) = drivegaze.open("out")
    assert clip.record.accident_type == "11" and ", resulting in that " in clip.prompt
    assert (clip.collision_frame, clip.record.end_frame) == (None, 29)  # the video ends before the collision


def test_subject_loss_is_weighted_by_duration():
    for subject, (short_loss, long_loss) in {"A": (0.8, 0), "B": (0, 0.4)}.items():  # means 0.16 and 0.32
        stimuli = [
            ("a", 0.2, make_noisy_fixation(1, loss=short_loss)),
            ("b", 0.8, make_noisy_fixation(2, loss=long_loss)),
        ]
        write_log(Path(f"logs/{subject}.tsv"), stimuli, subject=subject)
    build_maps("logs", "out", keep_names=True, max_subject_loss=0.3, maps=False)
    assert read_subjects_by_clip() == {"a": "A", "b": "A"}


def test_fixations_only_keeps_the_samples_of_a_log_without_labels():
    table = make_prolab_table([("a", 0.2, make_noisy_fixation(1))], media=(64, 36)).drop(columns="Eye movement type")
    build_maps(write_table(Path("log.tsv"), table), "out", labels="log", fixations_only=True)
    assert read_png_maps("out", "a").max(axis=(1, 2)).tolist() == [255] * 6


@pytest.mark.parametrize(("latency_ms", "expected_frames"), [(0, [0, 0, 2]), (30, [0, 0]), (-20, [0, 2, 2])])
def test_latency_is_subtracted_before_frame_timestamps_are_applied(latency_ms, expected_frames):
    """The specification's example session shows frame 0 from 1 s, and frame 2 from 1.067 to 1.1 s."""
    spec = (FIXTURES.parents[2] / "data_specs/sitting.md").read_text(encoding="utf-8")
    session_log = spec.split("```csv\n")[1].split("```")[0]
    Path("P.sitting.csv").write_text(session_log)
    build_maps("P.sitting.csv", "out", latency_ms=latency_ms, maps=False)
    assert pd.read_parquet("out/gaze").frame.tolist() == expected_frames


def test_removing_an_excluded_subject_deletes_its_samples():
    build_maps(
        [write_subject_log("A", make_noisy_fixation(1)), write_subject_log("B", make_noisy_fixation(2))],
        "out",
        exclude="S002",
        maps=False,
    )
    assert set(pd.read_parquet("out/left_out").subject) == {"S002"}
    remove_recordings("out", "S002")
    assert not Path("out/left_out").exists() and read_subjects_by_clip() == {"a": "S001"}
