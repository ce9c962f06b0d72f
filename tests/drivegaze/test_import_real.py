"""Importing the published annotation and gaze files, compared with reading them through pandas and SciPy."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import scipy.io
from scipy.ndimage import gaussian_filter

import drivegaze
from drivegaze.importers import import_dataset
from helpers.studies import write_indexed_video


@pytest.fixture(scope="module")
def restricted_samples(samples):
    return samples / "driving/restricted"


@pytest.fixture(scope="module")
def mmau_dataset(restricted_samples, tmp_path_factory):
    """MM-AU without the training lists, so that the prompts come only from the workbooks."""
    output_directory = tmp_path_factory.mktemp("mmau")
    import_dataset("mmau", restricted_samples / "mmau", output_directory)
    return drivegaze.open(output_directory)


@pytest.mark.parametrize(
    ("source", "name", "sheet", "count", "no_accident_count"),
    [
        ("CAP", "cap_text_annotations.xls", "annotation file", 9768, 0),
        ("DADA", "dada_text_annotations.xlsx", "Sheet1", 1962, 17),
    ],
)
def test_real_workbooks_match_pandas(mmau_dataset, restricted_samples, source, name, sheet, count, no_accident_count):
    expected = pd.read_excel(restricted_samples / "mmau" / name, sheet, engine="calamine", dtype={"video": str})
    assert (mmau_dataset.clips.source == source).sum() == len(expected) == count
    actual = mmau_dataset.clips.set_index("clip_id").loc[expected["type"].astype(str) + "/" + expected.video]
    assert actual.num_frames.tolist() == expected["total frames"].tolist()
    assert (actual.abnormal_frame + 1).tolist() == expected["abnormal start frame"].tolist()
    assert (actual.end_frame + 1).tolist() == expected["abnormal end frame"].tolist()
    assert (actual.collision_frame + 1).fillna(-1).tolist() == expected["accident frame"].tolist()
    assert actual.collision_frame.isna().sum() == actual.collision.isna().sum() == no_accident_count
    for column, header in zip(("weather", "light", "scene", "road"), expected.columns[1:5], strict=True):
        legend = re.search(r"\((.*)\)", header)[1].replace("arterials", "arterial").split(",")
        assert actual[column].tolist() == [legend[code - 1] for code in expected[header]]
    words = expected.texts.fillna("").str.findall(r"[a-z/-]+").str.join(" ")
    assert actual.description.fillna("").str.replace("T-", "-").tolist() == words.tolist()
    assert actual.video.isna().all()


def test_prompts_match_the_published_training_list(mmau_dataset, restricted_samples, tmp_path):
    path = restricted_samples / "causal_vidsyn/train_RPFD.txt"
    lines = [line.split("[") for line in path.read_text(encoding="utf-8").splitlines()]
    assert len(lines) == 300
    for fields, forward_text, prevention_text in lines:
        clip = mmau_dataset[fields.split()[0]]
        assert clip.prompt == re.sub(r"[ .]*,resulting", ", resulting", forward_text)
        assert (clip.record.prevention, clip.collision_frame + 1) == (
            prevention_text.strip(),
            int(fields.split()[3][:-1]),
        )
    summary = import_dataset("mmau", restricted_samples, tmp_path)
    train_ids = {clip.clip_id for clip in drivegaze.open(tmp_path).select("train")}
    assert train_ids == {fields.split()[0] for fields, _, _ in lines}
    assert "differs" not in str(summary)
    assert summary.splits["test"] == 1962


@pytest.mark.parametrize("split", ["train", "val"])
def test_questions_are_joined_to_their_clips(mmau_dataset, restricted_samples, split):
    expected = pd.read_csv(restricted_samples / f"mmau/ArA label/{split}.csv")
    actual = mmau_dataset.clips.set_index("clip_id").loc[expected.video_name.str.replace("-", "/")]
    assert actual.num_frames.tolist() == expected.frame_count.tolist()
    assert actual.answer.tolist() == expected.answer.tolist()
    options = expected[[f"a{index}" for index in range(5)]].map(str.strip)
    assert list(map(list, actual.options)) == options.to_numpy().tolist()
    assert (mmau_dataset.clips.split == split).sum() == (actual.split == split).sum() == 300


def test_dada_splits_and_categories_match_published_files(restricted_samples, tmp_path):
    types = (
        pd.read_csv(restricted_samples / "dada/category_map.csv", dtype=str).set_index("split_category").paper_category
    )
    video = write_indexed_video(tmp_path / "a.mp4", 2).read_bytes()
    (root := tmp_path / "videos").mkdir()
    for category in types.index:
        (root / f"images_{category}_001.mp4").write_bytes(video)
    files = {split: restricted_samples / f"dada/{split}_file.json" for split in ("train", "val")}
    import_dataset("dada", root, tmp_path / "out", annotations=files.values(), workers=1)
    splits = {"/".join(name): split for split, path in files.items() for name, _ in json.loads(path.read_text())}
    assert {clip.clip_id: (clip.record.accident_type, clip.split) for clip in drivegaze.open(tmp_path / "out")} == {
        f"{category}/001": (accident_type, splits.get(f"{category}/001")) for category, accident_type in types.items()
    }


def test_bdda_applies_scout_labels_and_exclusions(samples, tmp_path):
    for video_id in (60, 61):
        write_indexed_video(tmp_path / f"BDDA/training/gazemap_videos/{video_id}_pure_hm.mp4", 2)
    write_indexed_video(tmp_path / "BDDA/test/gazemap_videos/6_pure_hm.mp4", 2)
    scout = samples / "driving/scout/bdda"
    files = {"annotations": scout / "video_labels.xlsx", "exclude": scout / "exclude_videos.json"}
    import_dataset("bdda", tmp_path / "BDDA", tmp_path / "out", **files)
    clips = drivegaze.open(tmp_path / "out").clips
    assert clips.clip_id.tolist() == ["test/6", "training/61"]
    assert clips.loc[0, ["light", "scene", "weather"]].tolist() == ["daytime", "suburban", "clear"]


def assert_map_matches_samples(clip, frame, x, y, sigma_px):
    counts = np.zeros((clip.height, clip.width), np.float32)
    np.add.at(counts, (y, x), 1)
    blurred = gaussian_filter(counts, sigma_px, mode="constant")
    assert np.abs(clip.maps([frame])[0] - blurred * 255 / blurred.max()).max() <= 1


def test_trafficgaze_renders_maps_without_videos(restricted_samples, tmp_path):
    import_dataset("trafficgaze", restricted_samples / "trafficgaze", tmp_path)
    assert {(clip.record.source, clip.split) for clip in drivegaze.open(tmp_path)} == {("TrafficGaze", "train")}
    for video_id, clip in zip((1, 5), drivegaze.open(tmp_path), strict=True):
        cells = scipy.io.loadmat(restricted_samples / f"trafficgaze/fixdata{video_id}.mat")["fixdata"][:, 0]
        rows = np.concatenate([cell for cell in cells if cell.size]).astype(int)
        points = clip.points()
        assert (clip.num_frames, clip.has_viewers) == (len(cells), False)
        assert np.array_equal(np.rint([points.frame + 1, points.x * 1280, points.y * 720]).T, rows[:, 1:])
        assert_map_matches_samples(clip, 999, *rows[rows[:, 1] == 1000, 2:].T, sigma_px=40)


def test_scout_file_renders_maps_without_videos(samples, tmp_path):
    directory = samples / "driving/scout/dreyeve_gaze"
    import_dataset("dreyeve", directory, tmp_path)
    expected = pd.read_csv(directory / "06.txt", sep=" ")
    is_on_scene = expected["loc"] == "Scene"
    fixation_ids = (is_on_scene != is_on_scene.shift()).cumsum()[is_on_scene]
    expected = expected[is_on_scene]
    clip = drivegaze.open(tmp_path)["06"]
    # A pause in the recording also ends a fixation, so the scanpath may have additional boundaries.
    assert {*fixation_ids.value_counts(sort=False).cumsum()} <= {*clip.scanpaths()["run06"].num_samples.cumsum()}
    points = clip.points()
    assert (clip.num_frames, len(points)) == (7500, 13_951)
    assert points.frame.tolist() == (points.time_us // 40_000).tolist() == expected.frame_gar.tolist()
    assert np.allclose([points.x * 1920 + 1, points.y * 1080 + 1], [expected.X_gar, expected.Y_gar], atol=1e-3)
    frame_samples = expected[expected.frame_gar == 2]
    assert_map_matches_samples(
        clip, 2, frame_samples.X_gar.astype(int) - 1, frame_samples.Y_gar.astype(int) - 1, sigma_px=60
    )
    import_dataset("dreyeve", directory, tmp_path, val_clips=True)
    is_val = expected.frame_gar.between(3500, 3999)
    assert {(clip.clip_id, clip.split): clip.points().frame.tolist() for clip in drivegaze.open(tmp_path)} == {
        ("06", "train"): expected.frame_gar[~is_val].tolist(),
        ("06_val", "val"): expected.frame_gar[is_val].tolist(),
    }
    missing = [clip.record.stored_missing for clip in drivegaze.open(tmp_path)]
    assert missing == [[*range(3500, 4000)], [*range(3500), *range(4000, 7500)]]
