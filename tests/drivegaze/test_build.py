"""Building a dataset from logs: alignment, playlists, annotations, incremental builds and errors."""

import subprocess
import sys
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath

import av
import cv2
import numpy as np
import pandas as pd
import pytest

import drivegaze
from drivegaze import InputError, build_maps
from drivegaze.builder import gaze_alignment, ingest, map_writer
from drivegaze.builder.summary import InputExclusionReason
from drivegaze.utils.exclusions import Exclusion
from drivegaze.utils.files import is_safe_relative_path, lock_output_directory
from helpers.oracles import compute_reference_map
from helpers.studies import (
    encode_indexed_video,
    make_fixed_gaze,
    make_prolab_table,
    make_random_gaze,
    read_file_contents,
    read_snapshot,
    write_indexed_video,
    write_log,
    write_table,
)

HEADER = "playlist,clip_id,start_frame,num_frames,fps"


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_lines(name, *lines):
    Path(name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return name


def write_two_subject_study():
    for index in (1, 2):
        stimuli = [("a", 1.2, make_random_gaze(index)), ("b", 1.0, make_random_gaze(index + 10))]
        write_log(Path(f"logs/{index}.tsv"), stimuli, subject=f"Name{index}", media=(64, 36))
    write_indexed_video(Path("clips/a.mp4"), 25, fps=25)
    write_indexed_video(Path("clips/night/b.mp4"), 30)


def test_anamorphic_clip_is_positioned_by_its_display_aspect_ratio():
    with av.open("wide.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, width=48, height=36)
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        container.mux([*stream.encode(av.VideoFrame(48, 36, "yuv420p")), *stream.encode()])
    log = write_lines("log.csv", "t,x,y,clip", *(f"{4 * row},192,540,wide" for row in range(8)))
    columns = {"time_ms": "t", "x_px": "x", "y_px": "y", "stimulus": "clip"}
    build_maps(log, "out", clips="wide.mp4", columns=columns, screen=(1080, 1920))
    assert drivegaze.open("out")["wide"].points().x.tolist() == pytest.approx([0.1] * 8)


def test_shards_are_limited_by_frame_count_and_file_manager_metadata_is_ignored(monkeypatch):
    monkeypatch.setattr("drivegaze.builder.index._FRAMES_PER_SHARD", 10)
    write_log(Path("log.tsv"), [(name, 0.2, make_random_gaze(0)) for name in "abcde"], media=(64, 36))
    Path("out").mkdir()
    Path("out/.DS_Store").touch()
    build_maps("log.tsv", "out")
    assert pd.factorize(drivegaze.open("out").clips.gaze_shard)[0].tolist() == [0, 0, 1, 1, 2]


@pytest.mark.parametrize("name", ["/etc/a", "\\Users\\a", "D:a", "C:\\a", "a/../../b", "a\\..\\..\\b", ""])
def test_stored_paths_that_escape_their_directory_are_unsafe(name, monkeypatch):
    monkeypatch.setattr("drivegaze.utils.files.PurePath", PureWindowsPath)
    assert not is_safe_relative_path(name) and is_safe_relative_path("clips/11/a..b")
    monkeypatch.setattr("drivegaze.utils.files.PurePath", PurePosixPath)
    # Drive prefixes are ordinary file names outside Windows.
    assert is_safe_relative_path(name) == (name == "D:a") and is_safe_relative_path("A: rain.mp4")


def test_tables_and_maps_match_a_direct_computation_from_the_logs():
    write_two_subject_study()
    summary = build_maps("logs", "out", clips="clips", sigma_px=3)
    logs = pd.concat(pd.read_csv(path, sep="\t") for path in sorted(Path("logs").iterdir()))
    frames = pd.read_parquet("out/frames.parquet").set_index(["clip_id", "frame"])
    for clip_id, stimulus, onset_us, fps in (("a", "a", 1_000_000, 25), ("night/b", "b", 2_200_000, 30)):
        rows = logs[logs["Presented Stimulus name"] == stimulus]
        x, y = rows["Gaze point X"] / 1920, rows["Gaze point Y"] / 1080
        for frame in range(fps):
            is_in_frame = ((rows["Recording timestamp"] - onset_us) * fps // 10**6 == frame) & x.between(0, 1, "left")
            is_in_frame &= y.between(0, 1, "left")
            row = frames.loc[clip_id, frame]
            assert (row.num_samples, row.num_subjects) == (
                is_in_frame.sum(),
                rows["Participant name"][is_in_frame].nunique(),
            )
            image = cv2.imread(f"out/{row['map']}", cv2.IMREAD_UNCHANGED)
            assert np.abs(image - compute_reference_map(x[is_in_frame], y[is_in_frame], (36, 64), 3)).max() <= 1
    assert len(frames) == 55 == summary.rendered_map_count
    assert summary.sample_counts.total() == logs.Sensor.count()
    assert summary.sample_counts["used"] == len(pd.read_parquet("out/gaze")) == frames.num_samples.sum()
    assert summary.sample_counts["lost by the tracker"] == (logs["Validity left"] == "Invalid").sum()
    is_past_end = (logs["Presented Stimulus name"] == "a") & (logs["Recording timestamp"] >= 2_000_000)
    assert summary.sample_counts["past the clip's end"] == logs["Gaze point X"][is_past_end].count() > 0


def test_ntsc_rate_playlist_does_not_drift_over_ten_minutes():
    def compute_gaze(times_s):  # x is the playlist frame, modulo 1000
        return np.rint(times_s * 1e6).astype(np.int64) * 30000 // 1001_000_000 % 1000, 500

    write_log(Path("log.tsv"), [("list", 18_000 * 1001 / 30000, compute_gaze)], media=(1920, 1080))
    write_lines("playlists.csv", HEADER, *(f"list.mp4,{n:03d},{n * 150},150,29.97" for n in range(120)))
    build_maps("log.tsv", "out", playlists="playlists.csv", maps=False)
    points = pd.read_parquet("out/gaze")
    assert len(points) == 150_150
    assert (np.rint(points.x * 1920) == (points.clip_id.astype(int) * 150 + points.frame) % 1000).all()
    assert (points.time_us - points.frame * 1001e6 / 30000).between(-1, 33_367).all()
    assert set(drivegaze.open("out").clips.fps) == {float(Fraction(30000, 1001))}


def test_playlist_with_gaps_mixed_frame_rates_and_letterboxing_is_aligned():
    write_indexed_video(Path("clips/slow.mp4"), 10, fps=10, size=(48, 64))
    write_indexed_video(Path("clips/fast.mp4"), 60, fps=60)
    write_log(Path("log.tsv"), [("list", 3.5, make_fixed_gaze(600, 270)), ("cross", 1, make_fixed_gaze(0, 0))])
    rows = ["list,slow,0,30,30", "list,fast,45,30,30,,0.25,0,0.5,0.5", "list,absent,75,30,30,15"]
    write_lines("playlists.csv", f"{HEADER},clip_fps,left,top,width,height", *rows)
    summary = build_maps("log.tsv", "out", clips="clips", playlists="playlists.csv")
    dataset = drivegaze.open("out")
    for name, fps, x, y in (("slow", 10, 0.25, 0.25), ("fast", 60, 0.125, 0.5), ("absent", 15, 0.3125, 0.25)):
        points = dataset[name].points()
        assert (points.frame == points.time_us * fps // 10**6).all()
        assert (len(points), set(points.x), set(points.y), dataset[name].num_frames) == (250, {x}, {y}, fps)
    assert summary.exclusions == [Exclusion("cross", InputExclusionReason.NOT_IN_PLAYLISTS)]
    assert summary.sample_counts["outside any clip (calibration, pauses)"] == 125
    assert "built without a video" in str(summary)


@pytest.mark.parametrize(("duration_s", "is_used"), [(2.1, True), (2.3, False), (1.7, False)])
def test_mistimed_playlist_is_skipped_unless_keep_mistimed_is_set(duration_s, is_used):
    write_log(Path("logs/odd.tsv"), [("list", duration_s, make_random_gaze(0))], subject="Odd")
    write_table(Path("logs/cut.tsv"), make_prolab_table([("list", 2, make_random_gaze(1))], subject="Cut")[:300])
    options = {"playlists": write_lines("p.csv", HEADER, "list,a,0,60,30"), "maps": False, "keep_names": True}
    assert ("odd.tsv" in str(build_maps("logs", "out", **options))) != is_used
    assert drivegaze.open("out").subjects == ["Cut", "Odd"][: 1 + is_used]
    assert build_maps("logs", "out", keep_mistimed=True, **options).subject_count == 2


def test_event_labels_data_loss_and_precision_are_stored():
    table = make_prolab_table([("a", 1, lambda t: (960 + 9 * (np.rint(t * 250) % 2), 540 + 900 * (t < 0.04) // 2))])
    table.loc[2:11, "Eye movement type"] = "Saccade"
    build_maps(write_table(Path("log.tsv"), table.drop(index=range(102, 152))), "out", maps=False, labels="log")
    dataset = drivegaze.open("out")
    assert dataset["a"].points().event.value_counts().to_dict() == {"fixation": 190, "saccade": 10}
    assert dataset["a"].fixations([0, 2]).sum(axis=(1, 2)).tolist() == [0, 2]
    assert dataset.recordings.data_loss[0] == pytest.approx(0.2, abs=0.005)
    assert dataset.recordings.precision_px[0] == pytest.approx(3, 1e-4)
    build_maps(
        write_table(Path("log.tsv"), table.assign(**{"Recording Fixation filter name": "Raw"})), "raw", labels="log"
    )
    assert set(drivegaze.open("raw")["a"].points().event) == {"other"}


def test_gaze_is_aligned_to_variable_frame_timestamps():
    encode_indexed_video(Path("a.mkv"), "libx264", [0, 40, 80, 200, 240], Fraction(1, 1000))
    build_maps(write_log(Path("log.tsv"), [("a", 0.3, make_fixed_gaze(5, 5))]), "out", clips="a.mkv", maps=False)
    assert drivegaze.open("out").frames.num_samples.tolist() == [10, 10, 30, 10, 10]


def test_files_do_not_depend_on_batch_sizes(monkeypatch):
    write_two_subject_study()
    build_maps("logs", "batched", clips="clips", keep_names=True)
    monkeypatch.setattr(map_writer, "_PIXELS_PER_BATCH", 1)
    monkeypatch.setattr(gaze_alignment, "_TRIAL_FRAMES_PER_BATCH", 1)
    build_maps("logs", "unbatched", clips="clips", keep_names=True)
    assert read_file_contents("batched") == read_file_contents("unbatched")


def test_interrupted_build_reuses_finished_maps(monkeypatch):
    write_two_subject_study()
    render_batch, rendered = map_writer._render_batch, []

    def raise_on_second_batch(tasks):
        rendered.append([task.directory.name for task in tasks])
        if len(rendered) == 2:
            raise KeyboardInterrupt
        render_batch(tasks)

    monkeypatch.setattr(map_writer, "_PIXELS_PER_BATCH", 1)
    monkeypatch.setattr(map_writer, "_render_batch", raise_on_second_batch)
    with pytest.raises(KeyboardInterrupt):
        build_maps("logs", "out", clips="clips")
    build_maps("logs", "out", clips="clips")
    assert len(rendered) == 3 and rendered[1] == rendered[2]
    assert len(list(Path("out/clips").rglob("*.png"))) == 55


def test_stimulus_position_comes_from_the_log_or_the_screen_size():
    table = make_prolab_table(
        [("a", 1, make_fixed_gaze(600, 270))], stimulus_rect=(-200, 70, 1600, 800), media=(640, 480)
    )
    build_maps(write_table(Path("positioned.tsv"), table), "positioned", maps=False)
    assert drivegaze.open("positioned")["a"].points()[["x", "y"]].iloc[0].tolist() == [0.5, 0.25]
    write_table(
        Path("unpositioned.tsv"), table.drop(columns=table.filter(regex="Presented Media [pwh]|resolution").columns)
    )
    with pytest.raises(InputError, match="--screen"):
        build_maps("unpositioned.tsv", "unpositioned")
    build_maps("unpositioned.tsv", "unpositioned", screen=(1080, 1920), maps=False)
    assert drivegaze.open("unpositioned")["a"].points()[["x", "y"]].iloc[0].tolist() == [0.25, 0.25]


def test_stimulus_is_centered_from_the_logged_screen_and_presented_sizes():
    table = make_prolab_table(
        [("a", 1, make_fixed_gaze(1000, 720))], screen=(2560, 1440), stimulus_rect=(720, 405, 1120, 630)
    )
    write_table(Path("log.tsv"), table.drop(columns=table.filter(regex="position").columns))
    build_maps("log.tsv", "out", maps=False)
    assert drivegaze.open("out")["a"].points()[["x", "y"]].iloc[0].tolist() == [0.25, 0.5]


def test_clip_without_a_frame_rate_uses_the_playlist_rate():
    write_log(Path("log.tsv"), [("slow", 2, make_fixed_gaze(5, 5)), ("fast", 2, make_fixed_gaze(5, 5))])
    rows = [f"{HEADER},playlist_frames", "slow,a,0,50,25,", "fast,A,0,50,50,100"]
    build_maps("log.tsv", "out", playlists=write_lines("p.csv", *rows), maps=False)
    assert drivegaze.open("out").frames.num_samples.tolist() == [15] * 50


@pytest.mark.parametrize("fps", [25, 60])
def test_playlist_that_does_not_match_the_video_length_requires_clip_fps(fps):
    def compute_gaze(times_s):  # x is the playlist frame
        return np.rint(times_s * 1e6) * 30 // 10**6, 500

    def build_dataset(out, clip_fps, **options):
        playlists = write_lines("p.csv", f"{HEADER},clip_fps", f"list,a,0,60,30,{clip_fps}")
        return str(build_maps("log.tsv", out, clips="clips", playlists=playlists, maps=False, **options))

    write_indexed_video(Path("clips/a.mp4"), 60, fps=fps)
    write_log(Path("log.tsv"), [("list", 2, compute_gaze)])
    with pytest.raises(
        InputError, match=f"covers {2 * fps} frames .* has 60. Set `clip_fps` .* to 30 if .* to {fps} if"
    ):
        build_dataset("out", "")
    assert not Path("out").exists()
    assert "clip_fps" not in build_dataset("out", 30)
    points = drivegaze.open("out")["a"].points()
    assert len(points) == 500 and (points.frame == np.rint(points.x * 1920)).all()
    warning = f"check clip_fps: a ({2 * fps} of 60 frames)"
    assert warning in build_dataset("stated", fps) and warning in build_dataset("kept", "", keep_mistimed=True)


def test_logs_without_a_participant_need_distinct_file_names():
    table = make_prolab_table([("a", 0.2, make_random_gaze(0))]).drop(columns="Participant name")
    write_table(Path("elsewhere/export.tsv"), make_prolab_table([("a", 0.2, make_random_gaze(1))])[table.columns])
    write_table(Path("logs/P01/export.tsv"), table)
    pd.DataFrame({"name": ["P01"], "age": [23]}).to_excel("logs/participants.xlsx")
    assert "the file's name is the subject" in str(build_maps("logs", "out"))
    Path("logs/P02").symlink_to("../elsewhere")
    with pytest.raises(InputError, match="both would be the subject 'export'"):
        build_maps("logs", "out")


def test_clip_without_valid_samples_has_black_maps():
    build_maps(write_log(Path("log.tsv"), [("a", 0.1, make_fixed_gaze(np.nan, np.nan))]), "out")
    clip = drivegaze.open("out")["a"]
    assert clip.maps().shape == (3, 360, 640)
    assert not clip.maps().any() and not cv2.imread("out/clips/a/maps/000002.png").any() and clip.points().empty
    assert drivegaze.open("out").recordings.data_loss.tolist() == [1]


def test_incremental_build_equals_a_single_build():
    write_two_subject_study()
    build_maps("logs", "single", clips="clips")
    build_maps("logs/1.tsv", "incremental", clips="clips")
    Path("logs/1.tsv").unlink()
    build_maps("logs/2.tsv", "incremental")
    assert read_file_contents("incremental") == read_file_contents("single")


def test_only_changed_clips_are_rendered_and_stale_maps_are_deleted():
    write_two_subject_study()
    build_maps("logs", "out", clips="clips")
    before = read_file_contents("out")
    assert build_maps("logs", "out").rendered_map_count == 0
    assert read_file_contents("out") == before
    assert (
        build_maps(write_log(Path("3.tsv"), [("a", 1, make_random_gaze(3))], subject="Third"), "out").rendered_map_count
        == 25
    )
    write_lines("out/clips/a/maps/notes.txt", "user notes")
    build_maps(write_log(Path("4.tsv"), [("a", 1, make_random_gaze(4))], subject="Fourth"), "out", maps=False)
    assert [path.name for path in Path("out/clips/a/maps").iterdir()] == ["notes.txt"]
    assert build_maps([], "out", sigma_px=2).rendered_map_count == 55
    assert np.array_equal(cv2.imread("out/clips/a/maps/000003.png", 0), drivegaze.open("out")["a"].maps([3])[0])


@pytest.mark.parametrize("dropped_columns", [[], ["Recording name"]])
def test_duplicate_exports_count_once_and_repeated_presentations_twice(dropped_columns):
    table = make_prolab_table([("a", 1, make_random_gaze(0)), ("a", 1, make_random_gaze(1))]).drop(
        columns=dropped_columns
    )
    write_table(Path("logs/cut.tsv"), table[:100])
    write_table(Path("logs/us.tsv"), table)
    write_table(Path("logs/ms.tsv"), table.assign(**{"Recording timestamp": table["Recording timestamp"] // 1000}))
    summary = build_maps("logs", "out", maps=False)
    assert drivegaze.open("out").recordings.num_samples.tolist() == [250, 250]
    assert [exclusion.reason for exclusion in summary.exclusions] == [InputExclusionReason.DUPLICATE] * 3


def test_corrected_playlist_replaces_the_earlier_alignment():
    write_log(Path("log.tsv"), [("list", 2, make_random_gaze(0))], media=(64, 36))
    build_maps("log.tsv", "out", playlists=write_lines("p.csv", HEADER, "list,typo,0,20,30", "list,b,20,40,30"))
    write_lines("p.csv", HEADER, "list,a,0,30,30", "list,b,30,30,30")
    build_maps("log.tsv", "out", playlists="p.csv")
    build_maps("log.tsv", "fresh", playlists="p.csv")
    assert read_snapshot("out") == read_snapshot("fresh")
    assert sorted(path.name for path in Path("out/clips").iterdir()) == ["a", "b"]
    with pytest.raises(InputError, match="built with --playlists"):
        build_maps("log.tsv", "out")


def test_gaze_aligned_at_an_assumed_frame_rate_is_not_mixed_with_the_actual_rate():
    write_two_subject_study()
    build_maps("logs/1.tsv", "out")
    with pytest.raises(InputError, match="earlier logs again"):
        build_maps("logs/2.tsv", "out", clips="clips")


def test_parallel_build_equals_serial_build(monkeypatch):
    write_two_subject_study()
    monkeypatch.setattr(ingest, "_SMALL_JOB_BYTES", 0)
    monkeypatch.setattr(map_writer, "_FRAMES_PER_TASK", 7)
    build_maps("logs", "one", clips="clips", workers=1)
    build_maps("logs", "two", clips="clips", workers=2)
    assert read_file_contents("one") == read_file_contents("two")


def test_subject_names_are_not_stored_in_the_dataset():
    write_two_subject_study()
    build_maps("logs", "out", maps=False)
    dataset = drivegaze.open("out")
    stored_text = dataset.recordings.to_csv() + dataset["a"].points().to_csv() + Path("out/dataset.json").read_text()
    assert "Name1" not in stored_text
    assert (dataset.subjects, set(dataset.recordings.recording)) == (["S001", "S002"], {"S001-R1", "S002-R1"})
    assert sys.platform == "win32" or Path("out.subjects.json").stat().st_mode & 0o077 == 0
    Path("out.subjects.json").rename("key.json")
    with pytest.raises(InputError, match="--key"):
        build_maps("logs", "out")
    build_maps("logs/2.tsv", "out", key="key.json", maps=False)
    assert len(drivegaze.open("out").recordings) == 4
    build_maps("logs", "named", keep_names=True, maps=False)
    assert drivegaze.open("named").subjects == ["Name1", "Name2"]


@pytest.mark.parametrize("name", ["../../x", "/tmp/x", "CON", "a:b?", "é 漢", "long" * 80])
def test_stimulus_names_cannot_escape_the_dataset_directory(name):
    build_maps(write_log(Path("log.tsv"), [(name, 0.1, make_fixed_gaze(5, 5))]), "deep/out")
    frames = drivegaze.open("deep/out").frames
    assert set(frames.clip_id) == {name}
    map_path = Path("deep/out", frames["map"][0]).resolve()
    assert map_path.is_file() and map_path.is_relative_to(Path("deep/out/clips").resolve())


def test_foreign_and_locked_output_directories_are_rejected():
    write_two_subject_study()
    with pytest.raises(InputError, match="did not write"):
        build_maps("logs", "clips")
    with lock_output_directory(Path("out"), "drivegaze build-maps"), pytest.raises(InputError, match="Another"):
        build_maps("logs", "out")


def test_only_partial_files_of_a_killed_run_are_deleted():
    with lock_output_directory(Path("out"), "vidsyn train"):
        for name in (".partial-0123456789ab.safetensors", ".partial-notes.txt"):
            Path("out", name).touch()
    with lock_output_directory(Path("out"), "vidsyn train"):
        assert [path.name for path in Path("out").glob(".partial-*")] == [".partial-notes.txt"]


def test_names_and_texts_match_after_unicode_normalization():
    write_indexed_video(Path("clips/cafe\u0301.mp4"), 30)
    write_log(Path("log.tsv"), [("Matine\u0301e", 1, make_random_gaze(0))])
    playlists = write_lines("p.csv", HEADER, "MATIN\xc9E,caf\xe9,0,30,30", "matinee.,b,30,30,30")
    annotations = write_lines("a.csv", "clip_id,split,cause,collision", "Caf\xe9,Test.,a\xa0car brakes,NA")
    summary = build_maps("log.tsv", "out", clips="clips", playlists=playlists, annotations=annotations, maps=False)
    clip = drivegaze.open("out")["caf\xe9"]
    assert (clip.video.exists(), clip.split, clip.prompt) == (True, "test", "a car brakes")
    assert summary.warnings["in the playlists file but in no log"] == ["matinee."]


def test_annotations_are_read_from_a_spreadsheet_dialect():
    write_two_subject_study()
    lines = [
        "Study 4",
        "Clip ID;Split;collision_frame;cause;options;answer;colour",
        "",
        'a;Train;20,0;"x; y";p | q;1;red',
    ]
    summary = build_maps("logs", "out", clips="clips", annotations=write_lines("a.csv", *lines), maps=False)
    record = drivegaze.open("out")["a"].record
    assert (record.split, record.collision_frame, record.cause, record.options) == ("train", 20, "x; y", ["p", "q"])
    assert "colour" in str(summary)


@pytest.mark.parametrize(
    ("option", "lines", "message"),
    [
        ("annotations", ["clip_id,cause", "a,x", "c,y"], "line 3: no clip has the id 'c'"),
        ("annotations", ["clip_id,end_frame", "a,25"], "line 2: end_frame is 25, but the clip has frames 0 to 24"),
        ("annotations", ["clip_id,cause", "a,x, y"], "line 2: 3 cells"),
        ("annotations", ["clip_id,cause", "a,x", "a,y"], "line 3: .* differently on line 2"),
        ("annotations", ["clip_id,cause", "night/b,x", "b,y"], "line 3: .* differently on line 2"),
        ("annotations", ["clip_id,options,answer", "a,p|q,2"], "line 2: options"),
        ("playlists", [HEADER, "a,a,0,30,30", "a,b,29,30,30"], "line 3: .* line 2 ends"),
        ("playlists", [HEADER, "a,a,1.000,30,30"], "line 2: .* thousands"),
        ("playlists", [HEADER, "a,a,0,30,"], "line 2: fps is blank"),
        ("playlists", [f"{HEADER},left,top,width,height", "a,a,0,30,30,0,0,640,360"], "not pixels"),
        ("playlists", [HEADER, "other,a,0,30,30"], "not in the playlists file: a, b"),
    ],
)
def test_invalid_tables_report_the_line_and_create_no_dataset(option, lines, message):
    write_two_subject_study()
    with pytest.raises(InputError, match=message):
        build_maps("logs", "out", clips="clips", **{option: write_lines("table.csv", *lines)})
    assert not Path("out/dataset.json").exists()


def test_cli_prints_a_summary_or_all_unreadable_logs_without_a_traceback():
    write_two_subject_study()
    write_lines("logs/readme.txt", "Collected in spring")
    command = [sys.executable, "-m", "drivegaze", "build-maps", "logs", "--out", "out"]
    succeeded = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Read 1,100 samples" in succeeded.stdout and "readme.txt" in succeeded.stdout
    write_lines("logs/x.tsv", "nothing")
    Path("logs/y.tsv").write_bytes(b"\xff\xfe")
    failed = subprocess.run(command, capture_output=True, text=True)
    assert failed.returncode == 1 and "x.tsv" in failed.stderr and "y.tsv" in failed.stderr
    assert "Traceback" not in failed.stderr


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: build_maps("logs", "out", sigma_px="3"), "`sigma_px` must be a number or None, got str '3'"),
        (lambda: drivegaze.open("out", roots="clips"), "`roots` must be a mapping or None, got str 'clips'"),
        (lambda: drivegaze.remove_recordings("out", 3), "`names` must be a string or a sequence, got int 3"),
        (lambda: drivegaze.split_dataset("out", seed=0.5), "`seed` must be an integer, got float 0.5"),
        (lambda: drivegaze.upgrade_dataset(None), "`dataset` must be a string or a path, got NoneType None"),
        (lambda: drivegaze.importers.import_dataset("dada", "in", "out", first_map="1"), "`first_map` must be an int"),
    ],
)
def test_wrong_argument_types_are_rejected(call, message):
    with pytest.raises(InputError, match=message):
        call()
