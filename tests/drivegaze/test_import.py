"""Importing synthetic downloads of each layout, whose frames and maps encode their own indices."""

import json
import shutil
import subprocess
import sys
from fractions import Fraction

import cv2
import numpy as np
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st

import drivegaze
from drivegaze import InputError
from drivegaze.dataset.annotations import match_annotations, read_annotations
from drivegaze.dataset.mmau_annotations import strip_special_tokens
from drivegaze.dataset.records import ClipRecord
from drivegaze.importers import import_dataset
from drivegaze.importers.summary import ImportExclusionReason
from helpers.import_fixtures import (
    make_numbered_maps,
    write_avi,
    write_bdda_clip,
    write_dada_clip,
    write_dada_splits,
    write_dreyeve,
    write_frames,
    write_map_video,
    write_maps,
    write_mmau,
    write_mmau_workbook,
    write_numbered_images,
    write_scout_file,
    write_trafficgaze,
)
from helpers.studies import decode_frame_indices, make_indexed_frames, read_file_contents, write_indexed_video


def run_import(layout, root, **options):
    summary = import_dataset(layout, root, root.parent / "out", **{"workers": 1} | options)
    return drivegaze.open(root.parent / "out"), summary


def decode_map_indices(maps):
    """Return the index that each map of `make_numbered_maps` encodes, or None for a black map."""
    grids = [cv2.resize(gaze_map.astype(np.float32), (16, 8), interpolation=cv2.INTER_AREA) for gaze_map in maps]
    return [int(grid.argmax()) if grid.any() else None for grid in grids]


def assert_maps_align_with_frames(clip, frame_count):
    assert decode_frame_indices(clip.frames()) == decode_map_indices(clip.maps()) == list(range(frame_count))


def truncate_file(path, fraction=0.7):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])


def get_exclusion_messages(summary):
    """Return "reason: detail" by clip id."""
    return {record.item: f"{record.reason.value}: {record.detail}" for record in summary.exclusions}


@pytest.fixture
def mmau_root(tmp_path):
    return write_mmau(tmp_path)


def import_with_drive_gaze(root, **options):
    return run_import("mmau", root, gaze_root=root.parent / "Drive-Gaze", **options)


@pytest.mark.parametrize(
    "relocations",
    [
        {},
        {"CAP-DATA/11": "CAP-DATA_chunks/11/CAP-DATA/11", "DADA-DATA/1": "chunks/Origin/DADA2000/DADA2000/1"},
        {"CAP-DATA/11/11": "11"},
    ],
    ids=["Baidu", "Hugging Face", "without groups"],
)
def test_mmau_aligns_zero_based_and_one_based_maps_with_frames(mmau_root, relocations):
    for old_path, new_path in relocations.items():
        (mmau_root / new_path).parent.mkdir(parents=True, exist_ok=True)
        (mmau_root / old_path).rename(mmau_root / new_path)
    original_files = read_file_contents(mmau_root)
    dataset, summary = import_with_drive_gaze(mmau_root)
    for name, frame_count in (("11/003380", 12), ("1/000012", 12), ("1/001", 10)):
        assert_maps_align_with_frames(dataset[name], frame_count)
    assert dataset["11/003380"].record.stored_maps == "11/003380/maps/000000.png"
    assert summary.not_downloaded == ["11/000099", "21/002"]
    assert (len(dataset.frames), dataset["11/000099"].video) == (114, None)
    assert read_file_contents(mmau_root) == original_files
    assert not any(name.endswith((".png", ".jpg")) for name in read_file_contents(dataset.path))


def test_workbooks_provide_labels_and_zero_based_key_frames(mmau_root):
    dataset, _ = import_with_drive_gaze(mmau_root)
    columns = ["source", "split", "abnormal_frame", "collision_frame", "end_frame", "fps_assumed"]
    assert [dataset["11/003380"].record.get_column(name) for name in columns] == ["CAP", "train", 2, 6, 8, True]
    assert [dataset["1/001"].record.get_column(name) for name in columns] == ["DADA", "test", 1, 5, 7, False]
    labels = [dataset["1/001"].record.get_column(name) for name in ("weather", "light", "scene", "road", "description")]
    assert labels == ["rainy", "night", "urban", "T-junction", "a van turns"]
    assert dataset["1/001"].prompt == "cause of 1/001, resulting in that a van hits a post"
    assert (dataset["21/002"].prompt, dataset["21/002"].collision_frame) == ("cause of 21/002", None)


@given(st.lists(st.text("abc-", min_size=1), min_size=1), st.sampled_from([" ", "\xa0", "\xa0 "]), st.booleans())
def test_strip_special_tokens_preserves_words(words, space, has_cls_token):
    assert strip_special_tokens(f"{'[CLS]' * has_cls_token}{space.join(words)}{space}[SEP]车") == " ".join(words)


def test_first_map_number_is_detected_or_required_if_ambiguous(mmau_root):
    gaze_root = mmau_root.parent / "Drive-Gaze"
    (gaze_root / "1/000012/maps/000000.png").unlink()
    assert decode_map_indices(import_with_drive_gaze(mmau_root)[0]["1/000012"].maps()) == [None, *range(1, 12)]
    shutil.rmtree(gaze_root / "11")
    with pytest.raises(InputError, match="Pass --first-map 0 or --first-map 1"):
        import_with_drive_gaze(mmau_root)
    dataset, _ = import_with_drive_gaze(mmau_root, first_map=0)
    assert decode_map_indices(dataset["1/000012"].maps()) == [None, *range(1, 12)]
    assert_maps_align_with_frames(dataset["1/001"], 10)
    write_maps(gaze_root / "1/000012/maps", 12, first_number=1)
    assert_maps_align_with_frames(import_with_drive_gaze(mmau_root)[0]["1/000012"], 12)


@pytest.mark.parametrize("first_number", [0, 1])
def test_extra_map_does_not_shift_dada_alignment(mmau_root, first_number):
    shutil.rmtree(clip_directory := mmau_root / "DADA-DATA/1/001")
    write_frames(clip_directory / "images", 10, 4, ".png", first_number)
    write_numbered_images(clip_directory / "maps", np.roll(make_numbered_maps(11), first_number, axis=0), 0, 4, ".png")
    assert_maps_align_with_frames(run_import("mmau", mmau_root)[0]["1/001"], 10)


def test_questions_and_training_lists_assign_splits(mmau_root):
    (directory := mmau_root / "ArA label").mkdir()
    header = "video_id,question,answer,a0,a1,video_name,video\n"
    (directory / "train.csv").write_text(header + "12,Why?,1,Ice,Fog,11-003380,3380\n1,Why?,0,Sun,Fog,1-000012,12\n")
    question = {"question": "why?", "answer": "0", "a0": "rain.", "a1": "fog.", "video_name": "11-000099"}
    (directory / "val.json").write_text(json.dumps([question]))
    dataset, _ = run_import("mmau", mmau_root)
    assert [(clip.split, clip.record.options, clip.record.answer) for clip in dataset if clip.record.question] == [
        ("train", ["Sun", "Fog"], 0),
        ("val", ["rain.", "fog."], 0),
        ("train", ["Ice", "Fog"], 1),
    ]
    (list_path := mmau_root.parent / "user_list.txt").write_bytes(
        b"11/003380 1 0 7,[ice, or fog,resulting in that a crash[brake\r\n"
    )
    dataset, summary = run_import("mmau", mmau_root, annotations=list_path)
    assert [clip.prompt for clip in dataset.select("train")] == ["ice, or fog, resulting in that a crash"]
    assert (dataset["1/000012"].split, dataset["11/000099"].split) == (None, "val")
    assert "the training list overrides the workbook" in str(summary)
    list_path.write_text("11/000099 1 0 34,[cause of 11/000099,resulting in that a van hits a hedge")
    assert "11/000099  split" in run_import("mmau", mmau_root, annotations=list_path)[1].format_report()
    list_path.write_text("11//003380 5 6 7")
    with pytest.raises(InputError, match=r"user_list\.txt, line 1: expected the format of a training list"):
        run_import("mmau", mmau_root, annotations=list_path)


@pytest.mark.parametrize(
    ("corrupt_files", "message"),
    [
        (lambda images, _: (images / "000005.jpg").unlink(), "expected frame 5, found 000006.jpg"),
        (lambda images, _: (images / "000001.jpg").unlink(), "expected frame 1, found 000002.jpg"),
        (
            lambda images, _: shutil.copy(images / "000003.jpg", images / "000003 (1).jpg"),
            "expected frame 3, found 000003 (1).jpg",
        ),
        (lambda images, _: truncate_file(images / "000005.jpg", 0), "empty or truncated: 000005.jpg"),
        (lambda images, _: truncate_file(images / "000005.jpg", 0.95), "empty or truncated: 000005.jpg"),
        (lambda images, _: (images / "000005.jpg").write_text("<html>"), "empty or truncated: 000005.jpg"),
        (lambda images, _: [path.unlink() for path in list(images.iterdir())], "contains no images"),
        (lambda _, maps: write_maps(maps, 36, 0), "36 readable maps, numbered 0 to 35, for 12 frames"),
        (lambda _, maps: [path.unlink() for path in sorted(maps.iterdir())[6:]], "6 readable maps"),
        (lambda _, maps: write_numbered_images(maps, make_numbered_maps(1, (8, 16)), 11, 6, ".png"), "several sizes"),
    ],
)
def test_corrupt_clip_is_excluded_and_reported(mmau_root, corrupt_files, message):
    corrupt_files(mmau_root / "CAP-DATA/11/11/003380/images", mmau_root.parent / "Drive-Gaze/11/003380/maps")
    dataset, summary = import_with_drive_gaze(mmau_root)
    assert (list(get_exclusion_messages(summary)), "11/003380" in dataset, len(dataset)) == (["11/003380"], False, 4)
    assert message in (dataset.path / "import-report.txt").read_text()


def test_truncated_map_is_black_and_padded_frame_is_accepted(mmau_root):
    truncate_file(mmau_root.parent / "Drive-Gaze/11/003380/maps/000004.png")
    with (mmau_root / "CAP-DATA/11/11/003380/images/000003.jpg").open("ab") as file:
        file.write(bytes(100))
    dataset, summary = import_with_drive_gaze(mmau_root)
    assert decode_map_indices(dataset["11/003380"].maps()) == [0, 1, 2, 3, None, *range(5, 12)]
    assert "some frames have no map, and read as black (1): 11/003380" in str(summary)


def test_decode_all_detects_corruption_inside_an_image(mmau_root):
    path = mmau_root / "DADA-DATA/1/001/images/0004.png"
    data = path.read_bytes()
    path.write_bytes(data[:50] + bytes(20) + data[70:])
    assert "1/001" in run_import("mmau", mmau_root)[0]
    assert (
        "0004.png is not a readable image"
        in get_exclusion_messages(run_import("mmau", mmau_root, decode_all=True)[1])["1/001"]
    )


def test_frame_count_on_disk_overrides_the_workbook(mmau_root):
    write_frames(mmau_root / "11/000099/images", 29)
    assert (
        "has 29 frames, but the collision is on frame 33"
        in get_exclusion_messages(run_import("mmau", mmau_root)[1])["11/000099"]
    )
    write_frames(mmau_root / "11/000099/images", 31)
    write_frames(mmau_root / "11/000500/images", 4)
    dataset, summary = run_import("mmau", mmau_root)
    record = dataset["11/000099"].record
    assert (record.num_frames, record.abnormal_frame, record.collision_frame, record.end_frame) == (31, 17, 30, 30)
    assert "31 frames, not 50" in summary.format_report()
    assert "without annotations, because the workbook has no such clip (1): 11/000500" in str(summary)


@pytest.mark.parametrize(
    ("names", "hint"),
    [
        (["11.part_aa", "11.part_ab"], "tar xz"),
        (["CAP.zip", "CAP.z01"], "7z x"),
        (["1/000012/images.zip"], "Extract each archive"),
    ],
)
def test_archives_produce_one_extraction_hint(tmp_path, names, hint):
    for name in names:
        (path := tmp_path / "download" / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    with pytest.raises(InputError, match=hint) as error:
        run_import("mmau", tmp_path / "download")
    assert str(error.value).count("Archives are not read") == 1
    assert not (tmp_path / "out").exists()


def test_reimport_is_atomic_and_replaces_only_the_same_layout(mmau_root, monkeypatch):
    dataset, _ = run_import("mmau", mmau_root)
    original_files = read_file_contents(dataset.path)
    with pytest.raises(InputError, match="contains an import of mmau"):
        run_import("dada", mmau_root)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr("os.fsync", lambda _: (_ for _ in ()).throw(OSError("the disk is full")))
        import_with_drive_gaze(mmau_root)
    assert read_file_contents(dataset.path) == original_files
    assert import_with_drive_gaze(mmau_root)[0]["11/003380"].has_maps
    assert read_file_contents(run_import("mmau", mmau_root)[0].path) == original_files
    with pytest.raises(InputError, match="did not write"):
        import_dataset("mmau", mmau_root, mmau_root, workers=1)


@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        ("kitti", {}, "There is no importer 'kitti'"),
        ("mmau", {"sigma_px": 3}, "--sigma is for dreyeve, trafficgaze"),
        ("mmau", {"gaze_root": "MM-AU/CAP-DATA"}, "contains no gaze for any of the clips"),
        ("mmau", {"gaze_root": "nowhere"}, "nowhere is not a directory"),
        ("mmau", {"annotations": "nowhere.csv"}, "nowhere.csv is not a file"),
        ("dada", {"release": "half"}, "--release must be"),
        ("bdda", {}, "BDD-A has"),
    ],
)
def test_invalid_arguments_are_rejected(mmau_root, monkeypatch, layout, options, message):
    monkeypatch.chdir(mmau_root.parent)
    with pytest.raises(InputError, match=message):
        run_import(layout, mmau_root, **options)


def test_cli_imports_with_workers_and_dataset_is_relocatable(mmau_root, tmp_path):
    command = ["import", "mmau", "MM-AU", "--gaze-root", "Drive-Gaze", "--out", "out", "--decode-all", "--workers", "2"]
    program = [sys.executable, "-m", "drivegaze"]
    result = subprocess.run([*program, *command], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "contains 5 clips (3 CAP, 2 DADA; 2 test, 3 train)" in result.stdout
    (new_parent := tmp_path / "moved").mkdir()
    for name in ("MM-AU", "Drive-Gaze", "out"):
        (tmp_path / name).rename(new_parent / name)
    assert_maps_align_with_frames(drivegaze.open(new_parent / "out")["11/003380"], 12)


def test_match_annotations_selects_and_clamps_workbook_rows(mmau_root):
    annotations = read_annotations(mmau_root / "CAP-DATA/cap_text_annotations.xlsx", notes := [])
    clips = {name: ClipRecord(name, video="a", num_frames=8) for name in ("cap/11/003380", "000012", "other")}
    matches = {name: values for name, (_, values) in match_annotations(annotations, clips, notes).items()}
    frames = {name: (values["collision_frame"], values["end_frame"]) for name, values in matches.items()}
    assert frames == {"cap/11/003380": (6, 7), "000012": (4, 7)}
    assert matches["000012"]["collision"] == "a van hits a post"
    assert "has no row for other" in notes[0]
    with pytest.raises(InputError, match="but the clip ids are other"):
        match_annotations(annotations, {"other": clips["other"]}, notes)


def test_dada_full_release_imports_maps_and_fixation_masks(tmp_path):
    root = tmp_path / "DADA2000"
    write_dada_clip(root / "61/001")
    write_maps(root / "61/001/maps", 11, 1, 4)
    write_maps(root / "61/001/fixation", 10, 1, 4)
    (root / "61/001/fixation/maps").mkdir()
    write_frames(root / "61/001/semantic", 3)
    write_mmau_workbook(root / "dada标注.xlsx", {"61/001": (2, 6, 8, 9)})
    write_dada_splits(root, val=["51/001"])
    (clip,) = run_import("dada", root)[0]
    assert_maps_align_with_frames(clip, 10)
    assert decode_map_indices(clip.fixations()) == list(range(10))
    assert (clip.split, clip.collision_frame, clip.record.accident_type, clip.fps) == ("val", 5, "61", 30)


@pytest.mark.parametrize("is_extracted", [False, True])
def test_dada_small_release_maps_categories_and_resolves_split_overlap(tmp_path, is_extracted):
    root = tmp_path / "DADA"
    for name, frame_count in (("1/001", 10), ("20/002", 20), ("42/004", 10)):
        if is_extracted:
            write_dada_clip(root / "DADA_dataset" / name, frame_count)
        else:
            write_indexed_video(root / f"videos/images_{name.replace('/', '_')}.mp4", frame_count)
            write_map_video(root / f"maps/maps_{name.replace('/', '_')}.mp4", frame_count, 25)
    write_dada_splits(root, train=["1/001", "20/002"], val=["42/004", "2/001"], test=["42/004"])
    dataset, summary = run_import("dada", root)
    actual = [(clip.clip_id, clip.split, clip.record.accident_type) for clip in dataset]
    assert actual == [("1/001", "train", "1"), ("20/002", "train", "21"), ("42/004", "test", "52")]
    assert_maps_align_with_frames(dataset["20/002"], 20)
    assert list(get_exclusion_messages(summary)) == ["2/001"]
    assert "listed in both val and test, and assigned to test (1): 42/004" in str(summary)
    clips = {"1/001": (2, 6, 8, 99), "20/002": (1, 2, 3, 50), "21/002": (5, 15, 18, 20)}
    dataset, _ = run_import("dada", root, annotations=write_mmau_workbook(tmp_path / "dada.xlsx", clips))
    assert [clip.collision_frame for clip in dataset] == [None, 14, None]


def test_ambiguous_dada_download_requires_the_release_option(tmp_path):
    root = tmp_path / "DADA"
    write_dada_clip(root / "21/001")
    write_dada_splits(root, train=["20/001"])
    with pytest.raises(InputError, match="--release full or --release small"):
        run_import("dada", root)
    assert [(clip.split, clip.record.accident_type) for clip in run_import("dada", root, release="full")[0]] == [
        ("train", "21")
    ]
    assert [(clip.split, clip.record.accident_type) for clip in run_import("dada", root, release="small")[0]] == [
        (None, "22")
    ]


@pytest.mark.parametrize("fps", [30, 60, Fraction(60000, 1001)])
def test_bdda_maps_are_aligned_by_time_and_cropped(tmp_path, fps):
    write_bdda_clip(tmp_path / "BDDA", "validation/7", fps, duration_s=4)
    (clip,) = run_import("bdda", tmp_path / "BDDA")[0]
    assert (clip.clip_id, clip.split, clip.record.stored_crop) == ("validation/7", "val", [0, 6, 64, 36])
    frames = decode_frame_indices(clip.frames())
    assert frames == list(range(round(4 * fps)))
    assert decode_map_indices(clip.maps()) == [int(Fraction(2 * frame + 1, 2) / fps * 29) for frame in frames]
    assert clip.maps([100])[0, :4].max() < 20


def test_invalid_bdda_clips_are_excluded_with_reasons(tmp_path):
    root = tmp_path / "BDDA"
    for name in ("training/1", "training/2", "training/3", "training/4", "training/5", "training/7", "test/1"):
        write_bdda_clip(root, name, map_duration_s=2 if name == "training/5" else 1)
    (root / "training/gazemap_videos/2_pure_hm.mp4").unlink()
    (root / "training/camera_videos/3.mp4").write_bytes(b"not a video")
    truncate_file(root / "training/camera_videos/4.mp4", 0.98)
    (root / "training/camera_videos/7.mp4").unlink()
    (list_path := tmp_path / "exclude.json").write_text('{"training": [1, 1, 99]}')
    dataset, summary = run_import("bdda", root, exclude=list_path)
    assert [(clip.clip_id, clip.fps, bool(clip.video)) for clip in dataset] == [
        ("test/1", 30, True),
        ("training/7", 29, False),
    ]
    assert decode_map_indices(dataset["training/7"].maps(size=(36, 64))) == list(range(29))
    reasons = ["--exclude", "no gaze data", "not a readable video", "truncated", "58 maps at 29 fps for 30 frames"]
    assert all(
        reason in get_exclusion_messages(summary)[f"training/{video_id}"] for video_id, reason in enumerate(reasons, 1)
    )
    (list_path := tmp_path / "exclude.txt").write_text("1\n")
    with pytest.raises(InputError, match="'1' could be several clips"):
        run_import("bdda", root, exclude=list_path)


def test_summary_has_exclusion_records_and_singular_counts(tmp_path):
    write_frames(tmp_path / "clips/a", 2)
    (tmp_path / "clips/annotations.csv").write_text("clip_id,caption\na,x\nb,y\n")
    _, summary = run_import("videos", tmp_path / "clips")
    assert [(record.item, record.reason) for record in summary.exclusions] == [("b", ImportExclusionReason.NOT_FOUND)]
    assert "contains 1 clip and 2 frames. Clips with video: 1. Clips with gaze: 0." in str(summary)


@pytest.fixture
def dreyeve_root(tmp_path):
    return write_dreyeve(tmp_path)


def test_dreyeve_imports_original_maps_or_scout_samples(dreyeve_root):
    dataset, _ = run_import("dreyeve", dreyeve_root)
    actual = [
        [clip.record.get_column(name) for name in ("split", "light", "weather", "scene", "fps")] for clip in dataset
    ]
    assert actual == [["train", "evening", "sunny", "countryside", 25], ["test", "night", "rainy", "highway", 25]]
    assert_maps_align_with_frames(dataset["38"], 40)
    write_scout_file(dreyeve_root.parent / "gaze_data/38.txt", 41)
    dataset, _ = run_import("dreyeve", dreyeve_root, gaze_root=dreyeve_root.parent / "gaze_data")
    assert_maps_align_with_frames(dataset["38"], 40)
    assert ([clip.has_points for clip in dataset], dataset.subjects) == ([False, True], ["D2"])
    counts = dataset.recordings[["num_samples", "num_valid", "num_off_picture", "num_past_end", "num_used"]]
    assert counts.to_numpy().tolist() == [[164, 123, 82, 1, 40]]
    run_import("dreyeve", dreyeve_root)
    assert not list((dataset.path / "gaze").iterdir())


def test_dreyeve_validation_frames_have_maps_only_in_val_clips(dreyeve_root):
    write_avi(dreyeve_root / "37/video_garmin.avi", np.tile(make_indexed_frames(100), (41, 1, 1, 1)))
    write_avi(dreyeve_root / "37/video_saliency.avi", np.tile(make_numbered_maps(100), (41, 1, 1)))
    dataset, _ = run_import("dreyeve", dreyeve_root, val_clips=True)
    (train,), (val,), boundary_frames = dataset.select("train"), dataset.select("val"), [3499, 3500, 3999, 4000]
    assert (
        decode_frame_indices(train.frames(boundary_frames))
        == decode_frame_indices(val.frames(boundary_frames))
        == [99, 0, 99, 0]
    )
    assert (decode_map_indices(train.maps(boundary_frames)), decode_map_indices(val.maps(boundary_frames))) == (
        [99, None, None, 0],
        [None, 0, 99, None],
    )
    assert decode_map_indices(run_import("dreyeve", dreyeve_root)[0]["37"].maps(boundary_frames)) == [99, 0, 99, 0]


def test_dreyeve_never_uses_gaze_from_the_glasses_camera(dreyeve_root):
    truncate_file(dreyeve_root / "37/video_saliency.avi", 0.95)
    (dreyeve_root / "38/video_saliency.avi").unlink()
    with pytest.raises(InputError, match=r"(?s)it has no gaze.*38.*video_saliency\.avi is truncated"):
        run_import("dreyeve", dreyeve_root)
    (dreyeve_root / "37/video_saliency.avi").unlink()
    with pytest.raises(InputError, match="glasses' camera"):
        run_import("dreyeve", dreyeve_root)
    shutil.copy(dreyeve_root / "38/etg_samples.txt", dreyeve_root / "38.txt")
    with pytest.raises(InputError, match="no header with the roof camera's"):
        run_import("dreyeve", dreyeve_root)


def test_trafficgaze_aligns_zero_based_cells_with_one_based_images(tmp_path):
    root = write_trafficgaze(tmp_path)
    truncate_file(root / "fixdata/fixdata3.mat")
    dataset, summary = run_import("trafficgaze", root)
    assert {clip.clip_id: clip.split for clip in dataset} == {"01": None, "02": None, "14": None}
    assert "drivegaze split" in str(summary)
    assert decode_frame_indices(dataset["02"].frames()) == list(range(20))
    assert decode_map_indices(dataset["02"].maps()) == [None, *range(1, 18), None, None]
    assert sorted(get_exclusion_messages(summary)) == ["03", "05"]
    (root / "valid.json").write_text('"01/000006.jpg"\n"01/000007.jpg"\n')
    assert [clip.split for clip in run_import("trafficgaze", root)[0]] == ["val", None, None]


@pytest.mark.parametrize(
    ("frame_counts", "source", "splits"),
    [
        ({1: 2890}, "TrafficGaze", ["train", "val", "train", "test"]),
        ({13: 4585, 14: 4436}, "DrFixD-rainy", ["train", "train", "test", "val"]),
    ],
)
def test_trafficgaze_and_drfixd_rainy_get_their_published_splits(tmp_path, frame_counts, source, splits):
    (root := tmp_path / "fixdata").mkdir()
    for video_id in (1, 12, 13, 14):
        cells = np.empty((frame_counts.get(video_id, 5), 1), object)
        cells.fill(np.array([[video_id, 1, 640, 360]], np.uint16))
        scipy.io.savemat(root / f"fixdata{video_id}.mat", {"fixdata": cells})
    assert [(clip.record.source, clip.split) for clip in run_import("trafficgaze", root)[0]] == [
        (source, split) for split in splits
    ]


@pytest.mark.parametrize(("first_frame", "first_map"), [(0, 0), (0, 1), (1, 1)])
def test_dreyeve_imports_extracted_frame_directories(tmp_path, first_frame, first_map):
    for name in ("37", "38"):
        write_frames(tmp_path / f"DATA/{name}/frames", 10, first_number=first_frame)
        write_maps(tmp_path / f"DATA/{name}/saliency_fix", 10, first_map)
        write_frames(tmp_path / f"DATA/{name}/frames_etg", 12)
    dataset, _ = run_import("dreyeve", tmp_path / "DATA")
    assert [(clip.clip_id, clip.split, clip.fps) for clip in dataset] == [("37", "train", 25), ("38", "test", 25)]
    assert_maps_align_with_frames(dataset["38"], 10)
    (tmp_path / "DATA/37/frames/000004.jpg").unlink()
    assert "frame 4" in get_exclusion_messages(run_import("dreyeve", tmp_path / "DATA")[1])["37"]


def test_scout_scanpath_is_split_at_saccades(tmp_path):
    gaze = ["100 100 Fixation 1 Scene"] * 3 + ["NaN NaN Saccade 1 NA"] + ["900 500 Fixation 1 Scene"] * 4
    lines = [f"0 {index // 2} 9 9 {cells}" for index, cells in enumerate(gaze)]
    (root := tmp_path / "gaze_data").mkdir()
    (root / "06.txt").write_text("\n".join(["frame_etg frame_gar X Y X_gar Y_gar event_type code loc", *lines]))
    scanpath = run_import("dreyeve", root)[0]["06"].scanpaths()["run06"]
    assert scanpath.num_samples.tolist() == [3, 4] and np.rint(scanpath.x * 1920).tolist() == [99, 899]


@pytest.mark.parametrize("header", ["Video;Caption;Split;fps", "clip_id;prompt;split;FPS", "file_name;text;split;fps"])
def test_videos_are_imported_with_captions_and_maps(tmp_path, header):
    root = tmp_path / "clips"
    write_indexed_video(root / "day/a.mp4", 12, 25)
    write_indexed_video(root / "silent.mp4", 5)
    write_frames(root / "b", 9, first_number=2)
    (root / "broken.mp4").write_bytes(b"")
    rows = ["day/a.mp4;a van turns;Validation;", "b;ice, resulting in that a van slides;train;12,5", "missing.mp4;x;;"]
    (root / "annotations.csv").write_text("\n".join([header, *rows]))
    write_maps(tmp_path / "gaze/b/maps", 9, first_number=2)
    write_map_video(tmp_path / "gaze/day/a.mp4", 12, 25)
    dataset, summary = run_import("videos", root, gaze_root=tmp_path / "gaze")
    assert [(clip.clip_id, clip.prompt, clip.split, clip.fps, clip.has_maps) for clip in dataset] == [
        ("b", "ice, resulting in that a van slides", "train", 12.5, True),
        ("day/a", "a van turns", "val", 25, True),
        ("silent", "", None, 30, False),
    ]
    assert_maps_align_with_frames(dataset["b"], 9)
    assert_maps_align_with_frames(dataset["day/a"], 12)
    assert sorted(get_exclusion_messages(summary)) == ["broken", "missing"]
    (root / "annotations.csv").write_text("video,caption\nother.mp4,x\n")
    with pytest.raises(InputError, match="lists other, but the clip ids are b"):
        run_import("videos", root)
