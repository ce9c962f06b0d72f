"""`drivegaze import n2a`, on directories in the format that `vidsyn n2a` writes."""

import shutil

import numpy as np
import pytest

import drivegaze
from drivegaze import InputError
from drivegaze.formats.generated_videos import SYNTHETIC_VIDEO_COMMENT
from drivegaze.importers import import_dataset
from drivegaze.validation import validate
from drivegaze.video import read_metadata
from helpers.generated_fixtures import SOURCE_FRAME_INDICES, update_manifest, write_generated_videos


@pytest.fixture
def n2a_output(tmp_path):
    return write_generated_videos(tmp_path, {"a": "a", "a-2": "a", "day/b": "day/b"})


def import_pairs(n2a_output, **options):
    summary = import_dataset("n2a", n2a_output, n2a_output.parent / "pairs", workers=1, unverified=True, **options)
    return drivegaze.open(summary.dataset), summary


def test_pairs_are_labeled_marked_as_synthetic_and_relocatable(n2a_output):
    dataset, summary = import_pairs(n2a_output)
    columns = ("synthetic", "source_clip")
    actual = [(clip.clip_id, clip.collision_frame, *map(clip.record.get_column, columns)) for clip in dataset]
    assert actual[2:] == [
        ("a/accident", 3, True, "a"),
        ("a/normal", None, False, "a"),
        ("day/b/accident", 3, True, "day/b"),
        ("day/b/normal", None, False, "day/b"),
    ]
    assert summary.splits == {"train": 6}
    assert dataset["a/accident"].prompt == "a truck turns, resulting in that the ego-car hits a truck"
    assert dataset["a/normal"].prompt == ""
    assert [read_metadata(dataset[f"a/{role}"].video).get("comment") for role in ("accident", "normal")] == [
        SYNTHETIC_VIDEO_COMMENT,
        None,
    ]
    assert validate(dataset.path.rename(n2a_output.parent / "renamed"), workers=1).problems == []


@pytest.mark.parametrize(("is_local", "size"), [(False, (16, 24)), (True, (34, 48))])
@pytest.mark.parametrize("fps", [30000 / 1001, 10])
def test_identity_model_gives_two_equal_clips(tmp_path, is_local, size, fps):
    accident, normal = import_pairs(
        write_generated_videos(tmp_path, {"a": "a"}, is_local=is_local, fps=fps, changed_box=None)
    )[0]
    assert accident.fps == normal.fps == pytest.approx(fps)
    assert accident.frames().shape == (len(SOURCE_FRAME_INDICES), *size, 3)
    np.testing.assert_array_equal(accident.frames(), normal.frames())


@pytest.mark.parametrize("as_dataset", [False, True])
def test_pairs_inherit_the_split_of_their_source(n2a_output, as_dataset):
    annotations = n2a_output.parent / "annotations.csv"
    annotations.write_text("clip_id,split,collision_frame,weather\na,val,9,fog\nday/b,test,,\nunused,train,,\n")
    if as_dataset:
        moved_sources = (n2a_output.parent / "sources").rename(n2a_output.parent / "moved")
        annotations = import_dataset(
            "videos", moved_sources, n2a_output.parent / "real", annotations=annotations, workers=1
        ).dataset
    dataset, summary = import_pairs(n2a_output, annotations=annotations)
    assert [(clip.split, clip.record.weather) for clip in dataset] == [("val", "fog")] * 4 + [("test", None)] * 2
    assert dataset["a/normal"].collision_frame is None and "Excluded" not in summary.format_report()


@pytest.mark.parametrize(
    ("abnormal_frame", "expected_count"), [(SOURCE_FRAME_INDICES[-1], 2), (SOURCE_FRAME_INDICES[-1] + 1, 6)]
)
def test_window_that_overlaps_the_accident_is_excluded(n2a_output, abnormal_frame, expected_count):
    (table := n2a_output.parent / "annotations.csv").write_text(
        f"clip_id,abnormal_frame,collision_frame\na,{abnormal_frame},9\n"
    )
    dataset, summary = import_pairs(n2a_output, annotations=table)
    assert len(dataset) == expected_count and "have no split: day/b" in str(summary)


@pytest.mark.parametrize(
    ("modify_files", "reason"),
    [
        (lambda root: shutil.rmtree(root.parent / "sources/day"), "its source video is missing"),
        (lambda root: (root.parent / "sources/day/b/000009.png").rename(root / "x"), None),
        (
            lambda root: [path.unlink() for path in root.parent.glob("sources/day/b/*[4-9].png")],
            "frame 4 was requested",
        ),
        (lambda root: (root / "day/b.mp4").unlink(), "b.mp4 does not exist"),
        (lambda root: (root / "day/b.mp4").write_bytes(b"junk"), "not a readable video"),
        (lambda root: (root.parent / "exclude.txt").write_text("day/b/normal"), "the other clip of its pair"),
    ],
)
def test_both_clips_of_a_pair_are_imported_or_excluded(n2a_output, modify_files, reason):
    (exclude := n2a_output.parent / "exclude.txt").touch()
    modify_files(n2a_output)
    dataset, summary = import_pairs(n2a_output, exclude=exclude)
    assert len(dataset) == (4 if reason else 6) and (reason or "") in summary.format_report()


def test_protocol_windows_are_imported_without_the_source(n2a_output):
    expected = import_pairs(n2a_output)[0]
    for name in ("a", "a-2", "day/b"):
        (n2a_output / "real" / name).parent.mkdir(exist_ok=True)
        shutil.copy(expected[f"{name}/normal"].video, n2a_output / f"real/{name}.mp4")
    shutil.rmtree(n2a_output.parent / "sources")
    update_manifest(n2a_output, protocol="n2a-seed0")
    assert import_pairs(n2a_output)[0].clips.equals(expected.clips)


def test_reimport_deletes_unused_windows_but_keeps_user_files(n2a_output):
    old_dataset, _ = import_pairs(n2a_output)
    user_file = shutil.copy(old_dataset["day/b/normal"].video, old_dataset.path / "windows/0123456789abcdef.mp4")
    shutil.rmtree(n2a_output.parent / "sources/day")
    new_dataset, _ = import_pairs(n2a_output)
    assert set((new_dataset.path / "windows").iterdir()) == {new_dataset["a/normal"].video, user_file}
    shutil.rmtree(n2a_output.parent / "sources")
    with pytest.raises(InputError, match=r"sources.a does not exist\. If it was moved"):
        import_pairs(n2a_output)
    assert len(drivegaze.open(new_dataset.path)["a/normal"].frames()) == len(SOURCE_FRAME_INDICES)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": "edit"}, "contains videos from `vidsyn edit`. Specify the --out directory of `vidsyn n2a`"),
        ({"task": "t2v", "source": None}, "contains videos from `vidsyn t2v`"),
        ({"source_frames": None}, "has no source, clip_id or source_frames"),
        ({"source_frames": [0, 1]}, "has 4 frames, but manifest.jsonl lists 2"),
        ({"video": "../a.mp4"}, "outside its directory"),
        ({"normal": "../a.mp4"}, "outside its directory"),
        ({"region": {"origin": "box", "masks": "masks/a"}}, "4 frames of 24x16 at 30 fps, but .* 4 frames of 48x34"),
    ],
)
def test_invalid_manifest_is_rejected(n2a_output, changes, message):
    update_manifest(n2a_output, **changes)
    with pytest.raises(InputError, match=message):
        import_pairs(n2a_output)


def test_videos_that_were_never_checked_are_excluded_by_default(n2a_output):
    with pytest.raises(InputError, match=r"not verified to show its accident \(see --unverified\) \(3\)"):
        import_dataset("n2a", n2a_output, n2a_output.parent / "pairs")


def test_invalid_directories_and_options_are_rejected(n2a_output):
    with pytest.raises(InputError, match=r"has no manifest\.jsonl"):
        import_pairs(n2a_output.parent / "sources")
    with pytest.raises(InputError, match="--gaze-root is not for n2a"):
        import_pairs(n2a_output, gaze_root=n2a_output)
    with pytest.raises(InputError, match="did not write"):
        import_dataset("n2a", n2a_output, n2a_output, unverified=True)
