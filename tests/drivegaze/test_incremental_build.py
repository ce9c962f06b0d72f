"""Building into an existing dataset neither loses nor misattributes its data."""

import shutil
from pathlib import Path

import pytest

import drivegaze
from drivegaze import InputError, build_maps
from drivegaze.logs import eyelink
from helpers.studies import make_prolab_table, make_random_gaze, write_indexed_video, write_log, write_table


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_subject_log(subject, stimulus="a", duration_s=1, seed=0):
    return write_log(
        Path(f"{subject}.tsv"), [(stimulus, duration_s, make_random_gaze(seed))], subject=subject, media=(64, 36)
    )


def test_truncated_export_does_not_replace_the_complete_one():
    table = make_prolab_table([("a", 1, make_random_gaze(0))])
    build_maps(write_table(Path("complete.tsv"), table), "out")
    summary = build_maps([write_table(Path("cut.tsv"), table[:100]), write_subject_log("Other")], "out")
    assert drivegaze.open("out").recordings.num_samples.tolist() == [250, 250]
    assert "a truncated export" in str(summary)


def test_different_video_with_the_same_name_is_rejected_but_a_copy_is_accepted():
    write_indexed_video(Path("day/a.mp4"), 30)
    write_indexed_video(Path("night/a.mp4"), 30, size=(72, 128))
    build_maps(write_subject_log("One"), "out", clips="day")
    with pytest.raises(InputError, match="another video of that name"):
        build_maps(write_subject_log("Two"), "out", clips="night")
    assert build_maps(write_subject_log("Two"), "out", clips=shutil.copytree("day", "copy")).subject_count == 2


def test_key_of_another_dataset_is_rejected():
    for subject, seed in (("Zoe", 1), ("Amy", 2)):
        build_maps(write_subject_log(subject, seed=seed), "out")
    build_maps(["Zoe.tsv", "Amy.tsv"], "new")
    with pytest.raises(InputError, match="another dataset's key"):
        build_maps("Amy.tsv", "new", key="out.subjects.json")
    Path("empty.json").write_text("{}")
    assert build_maps(write_subject_log("Max"), "new", key="empty.json").subject_count == 3


def test_videos_can_be_added_later_by_passing_all_logs_again():
    write_indexed_video(Path("clips/night/a.mp4"), 25, fps=25)
    build_maps([write_subject_log("One"), write_subject_log("Two")], "out")
    with pytest.raises(InputError, match="logs again"):
        build_maps([], "out", clips="clips")
    with pytest.raises(InputError, match="'night/a' as 'a'"):
        build_maps("One.tsv", "out", clips="clips")
    assert "removed" in str(build_maps(["One.tsv", "Two.tsv"], "out", clips="clips"))
    (clip,) = drivegaze.open("out")
    assert (clip.clip_id, clip.fps, clip.video.exists()) == ("night/a", 25, True)


def test_moved_videos_fail_the_build_until_their_directory_is_passed():
    write_indexed_video(Path("clips/a.mp4"), 30)
    build_maps(write_subject_log("One"), "out", clips="clips")
    Path("clips").rename("moved")
    with pytest.raises(InputError, match="no longer in"):
        build_maps(write_subject_log("Two"), "out")
    build_maps([], "out", clips="moved")
    assert drivegaze.open("out")["a"].video.exists()
    assert build_maps("Two.tsv", "out").subject_count == 2


def test_annotation_update_accepts_clips_without_trials_and_renders_no_maps():
    for name in "ab":
        write_indexed_video(Path(f"clips/{name}.mp4"), 30)
    build_maps(write_subject_log("One"), "out", clips="clips", maps=False)
    Path("texts.csv").write_text("clip_id,cause\na,rain\nb,snow\n")
    assert build_maps([], "out", annotations="texts.csv").rendered_map_count == 0
    assert drivegaze.open("out")["a"].prompt == "rain"
    with pytest.raises(InputError, match="Pass the logs"):
        build_maps([], "out", fps=25)


def test_stored_presentation_that_is_now_skipped_is_reported():
    Path("p.csv").write_text("playlist,clip_id,start_frame,num_frames,fps\nlist,a,0,30,30\n")
    logs = [write_subject_log("Late", "list", 2), write_subject_log("Timely", "list")]
    build_maps(logs, "out", playlists="p.csv", keep_mistimed=True)
    assert "still in the dataset from an earlier build" in str(build_maps(logs, "out", playlists="p.csv"))


def test_directory_without_its_metadata_file_is_not_overwritten():
    build_maps(write_subject_log("One"), "out")
    Path("out/dataset.json").unlink()
    with pytest.raises(InputError, match="new directory"):
        build_maps(write_subject_log("Two"), "out")


def test_clip_id_that_collides_with_a_map_path_is_escaped():
    build_maps([write_subject_log("One", "a", 0.1), write_subject_log("Two", "a/maps/000001.png/z", 0.1)], "out")
    assert all(Path("out", name).is_file() for name in drivegaze.open("out").frames["map"])


def test_broken_link_is_reported_with_the_other_unreadable_logs():
    write_subject_log("One")
    Path("away.tsv").symlink_to("drive/away.tsv")
    Path("empty.tsv").touch()
    with pytest.raises(InputError, match=r"2 logs cannot be read.\naway.tsv links to .*\nempty.tsv"):
        build_maps(".", "out")


def test_new_clips_without_annotations_are_reported():
    Path("texts.csv").write_text("clip_id,split\na,test\n")
    assert "without annotations" not in str(
        build_maps(write_subject_log("One"), "out", annotations="texts.csv", maps=False)
    )
    assert "(see --annotations): b\n" in str(build_maps(write_subject_log("One", "b", seed=1), "out", maps=False))


def test_precision_limit_reports_trials_without_fixations():
    unlabeled = make_prolab_table([("b", 1, make_random_gaze(1))], subject="Two").drop(columns="Eye movement type")
    logs = [write_subject_log("One"), write_table(Path("Two.tsv"), unlabeled)]
    summary = build_maps(logs, "out", labels="log", max_precision_px=100, maps=False)
    assert "no fixation is labeled: b (S002)\n" in str(summary)


@pytest.mark.parametrize("keep_names", [False, True])
def test_names_that_differ_in_case_or_unicode_form_are_the_same_recording(keep_names):
    for subject, recording in (("Zo\u00e9", "Day 1"), ("ZOE\u0301", "day 1")):
        write_log(Path("log.tsv"), [("a", 0.2, lambda _: (5, 5))], subject=subject, recording=recording)
        build_maps("log.tsv", "out", maps=False, keep_names=keep_names)
    assert len(drivegaze.open("out").recordings) == 1


def test_all_unusable_logs_are_reported_instead_of_skipped():
    table = make_prolab_table([("a", 0.2, make_random_gaze(0))])
    write_table(Path("logs/good.tsv"), table)
    glasses_table = table[["Recording timestamp", "Sensor", "Gaze point X", "Gaze point Y"]].assign(
        **{"Gaze point 3D X": 1.5}
    )
    write_table(Path("logs/worn.tsv"), glasses_table)
    Path("logs/P02.edf").write_bytes(eyelink.EDF_MAGIC + bytes(99))
    with pytest.raises(InputError, match=r"(?s)2 logs.*P02.edf .* edf2asc.*worn.tsv is from Tobii's glasses"):
        build_maps("logs", "out")
