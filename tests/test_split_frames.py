"""Two clips with disjoint frames of one video, as from DR(eye)VE with `--val-clips`, share no window frames."""

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import drivegaze
import vidsyn
from drivegaze.importers import import_dataset
from helpers.studies import write_indexed_video
from vidsyn.settings import load_preset
from vidsyn.training.data.dataset import find_examples
from vidsyn_eval.downstream.windows import labelled_windows
from vidsyn_eval.inputs.reference_videos import find_real_windows

INNER_FRAMES = range(30, 70)
MISSING_MAPS = {
    "crash": [40, *range(75, 100)],
    "inner": sorted({*range(100)} - {*INNER_FRAMES}),
    "outer": INNER_FRAMES,
}
"""The frames without a gaze map, by clip. In one video, `inner` has `INNER_FRAMES` and `outer` has the rest."""


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("divided-video")
    for clip_id in MISSING_MAPS:
        write_indexed_video(directory / f"clips/{clip_id}.mp4", 100, 30)
    captions = "video,collision_frame,cause,collision\ncrash,95,ice,it hits a car\ninner,,a road,\nouter,,a road,\n"
    (directory / "clips/captions.csv").write_text(captions)
    import_dataset("videos", directory / "clips", directory / "dataset", workers=1)
    table = pq.read_table(path := directory / "dataset/clips.parquet")
    map_columns = {"stored_root": "clips", "stored_maps": "maps.mp4"}
    rows = [row | map_columns | {"stored_missing": list(MISSING_MAPS[row["clip_id"]])} for row in table.to_pylist()]
    rows[2]["video"] = rows[1]["video"]
    pq.write_table(pa.Table.from_pylist(rows, table.schema), path)
    return drivegaze.open(directory / "dataset")


def test_evaluation_windows_exclude_frames_of_other_clip(dataset):
    windows = find_real_windows(dataset.path, "all", 16, None).windows
    assert (windows["inner"].frames[0], windows["outer"].frames[0]) == (30, 0)
    assert [labelled_windows(dataset[clip_id], 16)[0].frames[-1] for clip_id in ("inner", "outer")] == [69, 99]


def test_n2a_protocol_excludes_frames_of_other_clip(dataset, tmp_path):
    table = pd.read_csv(vidsyn.protocol_table("n2a", tmp_path / "list.csv", source=dataset.path, split="all"))
    start_frames = table.groupby("clip_id").start_frame.agg(set)
    assert (start_frames["inner"], start_frames["outer"]) == ({38, 54}, {4, 84})
    assert start_frames["crash"] == {3, 19, 35}, "missing maps matter only if another clip has the same video"
    path = vidsyn.protocol_table("n2a", tmp_path / "longer.csv", source=dataset.path, split="all", frames=25)
    assert set(pd.read_csv(path).query("clip_id == 'inner'").start_frame) == {45}


def test_grounding_stage_excludes_windows_without_maps(dataset):
    examples = find_examples(dataset, load_preset("paper").apply_overrides({"train.split": "all"}), [0, 2])
    clip_ids = {stage: [example.clip.clip_id for example in group] for stage, group in examples.items()}
    assert clip_ids == {0: ["crash", "inner", "outer"], 2: ["inner", "outer"]}
    assert set(examples[2][0].windows.ravel()) == set(INNER_FRAMES)
