"""Storing boxes in a dataset, from each file format."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import drivegaze
from drivegaze import InputError, add_boxes
from drivegaze.dataset import box_store, schema
from drivegaze.importers import import_dataset
from drivegaze.packs import Pack
from drivegaze.validation import validate
from drivegaze.video import write_video
from helpers.import_fixtures import write_frames
from helpers.studies import make_fixed_gaze, read_file_contents, write_log

RELEASE_FIXTURES = Path(__file__).parents[1] / "fixtures/release_0_2_0"
CORNERS = ["x0", "y0", "x1", "y1"]
HEADER = "clip_id,frame,object,kind,causal,x0,y0,x1,y1\n"
TABLE = HEADER + "a,2,7,car,1,0.25,0.25,0.5,0.75\na,1,7,car,1,0.125,0.25,0.5,0.75\nb,0,7,bus,0,0,0,1,1\n"
CVAT = """<annotations><meta><task><name>a</name><original_size><width>128</width><height>72</height></original_size>
</task></meta><track id="7" label="car">
<box frame="1" outside="0" xtl="16" ytl="18" xbr="64" ybr="54"><attribute name="causal">true</attribute></box>
<box frame="2" outside="0" xtl="32" ytl="18" xbr="64" ybr="54"/>
<box frame="3" outside="1" xtl="32" ytl="18" xbr="64" ybr="54"/></track></annotations>"""
MOT = "2,7,8,9,24,18,1,1,1\n3,7,16,9,16,18,1,1,1\n"


def format_coco(frames=(0, 1, 2), boxes=((1, [8, 9, 24, 18]), (2, [16, 9, 16, 18])), name="a/{:06d}.jpg", **values):
    images = [{"id": frame, "file_name": name.format(frame), "width": 64, "height": 36} for frame in frames]
    annotations = [{"image_id": frame, "bbox": bbox, "category_id": 3, **values} for frame, bbox in boxes]
    return json.dumps({"images": images, "annotations": annotations, "categories": [{"id": 3, "name": "car"}]})


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """A dataset of two clips of 64x36 pixels and 12 frames. Only S002 saw `b`."""
    root = tmp_path_factory.mktemp("boxes")
    for index, names in enumerate(("a", "ab")):
        frames = np.random.default_rng(index).integers(0, 256, (12, 3, 4, 3), np.uint8).repeat(12, 1).repeat(16, 2)
        write_video(root / f"clips/{names[-1]}.mp4", frames, 30)
        stimuli = [(name, 0.4, make_fixed_gaze(500 + 99 * index, 500)) for name in names]
        write_log(root / f"logs/{index}.tsv", stimuli, subject=f"P{index}", media=(64, 36))
    drivegaze.build_maps(root / "logs", root / "dataset", clips=root / "clips", maps=False, workers=1)
    return root


@pytest.fixture
def dataset(template, tmp_path):
    return shutil.copytree(template, tmp_path / "root") / "dataset"


def add_text(dataset, name, text, **options):
    (path := dataset.parent / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return add_boxes(dataset, path, **options)


def read_rows(dataset, clip_id="a"):
    return drivegaze.open(dataset)[clip_id].get_boxes().to_numpy().tolist()


EXPECTED_ROWS = [[1, "7", "car", True, 0.125, 0.25, 0.5, 0.75], [2, "7", "car", True, 0.25, 0.25, 0.5, 0.75]]


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("boxes.csv", TABLE, {}),
        ("boxes.txt", "My boxes\n\n" + TABLE.replace(",", ";").replace(".", ",").replace("clip_id", "Clip ID"), {}),
        ("boxes.csv", TABLE.replace(",7,", ",7.0,"), {}),
        ("annotations.xml", CVAT, {}),
        ("a.txt", "Title,,,,,,,,,\n" + MOT.replace("\n", ",\n"), {"causal": {"a": 7}}),
        ("a/gt/gt.txt", MOT, {"causal": {"a": 7}}),
        (
            "other.txt",
            "2,7,16,18,48,36,1,1,1\n3,7,32,18,32,36,1,1,1",
            {"causal": {"a": 7}, "clip_id": "a", "size": "128x72"},
        ),
        ("coco.json", format_coco(attributes={"track_id": 7, "causal": True}), {}),
        ("coco.json", format_coco(name="A_frame_{}.png", track_id=7, causal=1), {}),
    ],
)
def test_all_formats_yield_the_same_boxes_idempotently(dataset, name, text, options):
    for directory in (dataset.parent, dataset.parent / "a/gt"):
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "labels.txt").write_text("car\n")
    assert "a" in add_text(dataset, name, text, **options).changed_clips
    assert read_rows(dataset) == EXPECTED_ROWS
    contents = read_file_contents(dataset)
    assert add_text(dataset, name, text, **options).changed_clips == []
    assert read_file_contents(dataset) == contents


def test_open_clip_selects_frames_of_boxes_added_later(dataset):
    clip = drivegaze.open(dataset)["a"]
    assert not clip.has_boxes
    assert clip.read_box_table() == schema.CLIP_BOXES.empty_table()
    add_text(dataset, "boxes.csv", TABLE)
    assert clip.has_boxes
    assert clip.get_boxes([5, 2]).to_numpy().tolist() == EXPECTED_ROWS[1:]
    with pytest.raises(InputError, match="12"):
        clip.get_boxes([12])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("new.csv", TABLE + "c,0,1,car,0,0,0,1,1\n", "does not have: c"),
        ("new.csv", TABLE + "b,1,7,bus,0,8,9,32,27\n", "line 5, column 'x0': got '8'.*fractions"),
        ("new.csv", TABLE + "b,1,7,bus,0,0.5,0.5,0.1,0.6\n", "line 5, column 'x1'.*more than x0"),
        ("new.csv", TABLE + "b,12,7,bus,0,0,0,1,1\n", "frame 12.*has frames 0 to 11"),
        ("new.csv", TABLE + "b,0,7,bus,0,0,0,0.5,1\n", "several boxes on the frame"),
        ("new.csv", TABLE + "b,1,7,bus,maybe,0,0,1,1\n", "line 5.*got 'maybe'"),
        ("new.csv", TABLE + "b,1,7,bus,0,0.1", "incomplete line"),
        ("new.csv", TABLE.replace("0.125", "0.2"), "already has other boxes"),
        ("new.csv", HEADER, "no boxes"),
        ("a.txt", "2,8,0.1,0.2,0.3,0.4\n", "in pixels, not fractions"),
        ("a.txt", "2,8,800,400,100,100\n", "outside a frame of 64x36"),
        ("a.txt", "0,8,8,9,24,18\n", "frames 1 to 12.*--first-frame"),
        ("a.txt", "frame,id,x1,y1,x2,y2\n2,8,8,9,24,18\n", "line 1: expected a MOT row"),
        ("a.xml", CVAT.replace('frame="2"', 'frame="12"'), "frame 12"),
        ("a.xml", CVAT.replace('xtl="16"', 'xtl="nan"'), "expected finite"),
        ("a.xml", CVAT.replace('xtl="16"', ""), "without the attribute 'xtl'"),
        ("a.xml", '<!DOCTYPE annotations [<!ENTITY name "a">]>' + CVAT, "DOCTYPE"),
        ("a.xml", CVAT[:-9], "not valid CVAT XML"),
        ("a.json", format_coco(frames=(1, 2)), "start at 0 or at 1"),
        ("a.json", format_coco(frames=(0, 1)), r"annotations\[1\].*no image has the id 2"),
        ("a.json", "[]", "not COCO JSON"),
    ],
    ids=lambda value: value[:24],
)
def test_invalid_file_is_rejected_and_changes_nothing(dataset, name, text, message):
    add_text(dataset, "boxes.csv", TABLE)
    contents = read_file_contents(dataset)
    with pytest.raises(InputError, match=message):
        add_text(dataset, name, text)
    assert read_file_contents(dataset) == contents


def test_interrupted_write_keeps_the_stored_boxes(dataset, monkeypatch):
    add_text(dataset, "boxes.csv", TABLE)
    contents = read_file_contents(dataset)

    def write_partially(path, clips):
        path.write_bytes(b"PAR1")
        raise KeyboardInterrupt

    monkeypatch.setattr(box_store, "write_boxes", write_partially)
    with pytest.raises(KeyboardInterrupt):
        add_text(dataset, "a.txt", "1,8,8,9,24,18\n")
    assert read_file_contents(dataset) == contents


def test_objects_are_added_relabeled_and_overwritten(dataset):
    add_text(dataset, "boxes.csv", TABLE)
    add_text(dataset, "tracked.csv", "clip_id,frame,x0,y0,x1,y1,tracked\na,1,0,0,0.5,0.5,1\n")
    assert [row[:4] for row in read_rows(dataset)] == [
        [1, "7", "car", True],
        [1, "track", "unknown", True],
        [2, "7", "car", True],
    ]
    (causal_path := dataset.parent / "causal.csv").write_text("clip_id;object\na.mp4;track\n")
    add_boxes(dataset, causal=causal_path)
    assert [row[3] for row in read_rows(dataset)] == [False, True, False]
    with pytest.raises(InputError, match="object 9 of the clip 'a', whose objects are: 7, track"):
        add_boxes(dataset, causal={"a": 9})
    summary = add_text(
        dataset, "new.csv", HEADER + "a,3,7,van,0,0,0,1,1\nc,0,1,car,0,0,0,1,1\n", overwrite=True, skip_unknown=True
    )
    assert read_rows(dataset) == [[3, "7", "van", False, 0, 0, 1, 1]]
    assert (summary.box_count, summary.notes[0]) == (2, "Skipped the boxes of 1 unknown clip: c.")


def test_sparse_coco_detections_become_tracks_on_mmau_frames(tmp_path):
    write_frames(tmp_path / "clips/11/003380/images", 12)
    import_dataset("videos", tmp_path / "clips", tmp_path / "dataset", workers=1)
    boxes = [(1, [0, 0, 16, 18]), (1, [48, 0, 16, 9]), (5, [48, 0, 16, 9]), (5, [8, 0, 16, 18]), (11, [8, 0, 16, 18])]
    add_text(tmp_path / "dataset", "train.json", format_coco((1, 5, 9, 11), boxes, "11_3380_{:06d}.jpg"))
    tracks = dict(list(drivegaze.open(tmp_path / "dataset")["11/003380"].get_boxes().groupby("object")))
    assert tracks["linked-0"]["frame"].tolist() == [0, 1, 2, 3, 4, 10]  # image 9 was annotated, and has no box
    assert (tracks["linked-0"]["x0"] * 64).tolist() == [0, 2, 4, 6, 8, 8]
    assert tracks["linked-1"]["x0"].tolist() == [0.75] * 5


def test_store_reads_clips_across_row_groups(tmp_path):
    rng = np.random.default_rng(0)
    tables = {
        f"{index:02d}": pa.table(
            [range(count), *[["a"] * count] * 2, [True] * count, *rng.random((4, count), np.float32)],
            schema=schema.CLIP_BOXES,
        )
        for index, count in enumerate([4096, 1, 9000, 0, *rng.integers(1, 3000, 6)])
    }
    box_store.write_boxes(tmp_path / "boxes.parquet", tables.items())
    store = box_store.open_box_store(tmp_path / "boxes.parquet")
    assert {clip_id: store.read_clip_boxes(clip_id) for clip_id in tables} == tables


def test_boxes_survive_changes_of_the_dataset(dataset, capsys):
    add_text(dataset, "boxes.csv", TABLE)
    log = write_log(dataset.parent / "new.tsv", [("a", 0.4, make_fixed_gaze(9, 9))], subject="P2", media=(64, 36))
    drivegaze.build_maps(log, dataset, maps=False, workers=1)
    drivegaze.split_dataset(dataset, val=0, test=0.5)
    drivegaze.remove_recordings(dataset, "S001", workers=1)
    assert validate(dataset, workers=1).checked["boxes"] == 3
    drivegaze.remove_recordings(dataset, "S002", workers=1)
    assert "Boxes of 1 clip were deleted" in capsys.readouterr().err
    result = validate(dataset, workers=1)
    assert (result.problems, result.checked["boxes"], read_rows(dataset)) == ([], 2, EXPECTED_ROWS)


@pytest.mark.parametrize(("name", "clip_id"), [("built", "a"), ("imported", "b")])
def test_released_dataset_takes_boxes_without_other_changes(tmp_path, name, clip_id):
    dataset = shutil.copytree(RELEASE_FIXTURES, tmp_path / "release") / name
    contents, pack_path = read_file_contents(dataset), dataset.with_name(f"{name}_pack")
    assert "<img" in Pack(pack_path)[clip_id]._repr_html_()
    add_text(dataset, "annotations.xml", CVAT, clip_id=clip_id)
    assert read_file_contents(dataset).items() > contents.items()
    pack = Pack(pack_path)  # only its boxes are stale
    assert pack[clip_id].maps().any()
    assert all("drivegaze pack" in item._repr_html_() for item in (pack, pack[clip_id]))
    assert clip_id in drivegaze.upgrade_dataset(dataset, workers=1).identified
    assert read_rows(dataset, clip_id) == EXPECTED_ROWS
    assert validate(dataset, videos=False, workers=1).problems == []


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("clip_id", ["a", "a", "c"], "not in clips.parquet"),
        ("clip_id", ["a", "b", "a"], "not sorted by clip_id"),
        ("frame", [1, 12, 0], "past the last frame"),
        ("frame", [1, 1, 0], "duplicate rows"),
        ("x1", [0.5, 32, 1], "outside the frame"),
        ("causal", [True, False, False], "causal flag changes"),
        ("kind", ["car", "car", None], "null values"),
    ],
)
def test_validate_reports_invalid_boxes(dataset, column, values, message):
    add_text(dataset, "boxes.csv", TABLE)
    columns = pq.read_table(dataset / "boxes.parquet").to_pydict() | {column: values}
    pq.write_table(pa.table(columns, schema.BOXES), dataset / "boxes.parquet")
    (problem,) = validate(dataset, videos=False, workers=1).problems
    assert message in str(problem)


def test_notebook_display_escapes_text(dataset):
    (annotations := dataset.parent / "annotations.csv").write_text("clip_id,entity\na,<script>x</script>\n")
    drivegaze.build_maps([], dataset, annotations=annotations, maps=False, workers=1)
    add_text(dataset, "boxes.csv", TABLE)
    opened_dataset = drivegaze.open(dataset)
    dataset_html, clip_html = opened_dataset._repr_html_(), opened_dataset["a"]._repr_html_()
    for html in (dataset_html, clip_html):
        assert "&lt;script&gt;" in html
        assert "<script" not in html
    assert "3 in 2 clips" in dataset_html
    assert clip_html.count("<img") == 3
    (dataset.parent / "clips/a.mp4").unlink()
    assert "a.mp4 does not exist" in opened_dataset["a"]._repr_html_()


@pytest.mark.thorough
def test_jaad_boxes_are_on_their_own_frames(samples, tmp_path):
    paths = sorted((samples / "driving/clips").glob("jaad_*.xml"))
    (tmp_path / "clips").mkdir()
    for path in paths:
        shutil.copy(path.with_suffix(".mp4"), tmp_path / "clips")
    import_dataset("videos", tmp_path / "clips", tmp_path / "dataset", workers=1)
    assert add_boxes(tmp_path / "dataset", paths).clip_count == 4
    for path, clip in zip(paths, drivegaze.open(tmp_path / "dataset"), strict=True):
        matches = re.findall(r'<box ([^>]*)><attribute name="id">([^<]*)', text := path.read_text())
        expected = pd.DataFrame([dict(re.findall(r'(\w+)="([^"]*)"', values), object=name) for values, name in matches])
        expected = expected.astype({"frame": int}).sort_values(["frame", "object"])
        boxes = clip.get_boxes()
        assert len(boxes) == text.count("<box ")
        assert boxes[["frame", "object"]].to_numpy().tolist() == expected[["frame", "object"]].to_numpy().tolist()
        pixels = boxes[CORNERS] * ([clip.width, clip.height] * 2)
        np.testing.assert_allclose(pixels, expected[["xtl", "ytl", "xbr", "ybr"]].astype(float), atol=1e-3)
