"""Reading MM-AU's workbooks, and planning a study from them."""

from collections import Counter

import pandas as pd
import pytest

from drivegaze import InputError
from drivegaze.dataset.mmau_workbook import read_workbook
from drivegaze.study.planning import plan_study
from helpers.studies import write_indexed_video

HEADER = ["video", "light(day,night)1-2", "type", "total frames"]
ROWS = [["003380", 1, 11, 50], ["000012", 2, 2, 135]]
TYPE_ROWS = [["类别", "事故类型文本"], ["002", "a made-up type"]]
EXPECTED = [("11/003380", 11, None, 50), ("2/000012", 2, "a made-up type", 135)]


def write_workbook(path, *sheets):
    """Write a workbook with one sheet for each list of rows in `sheets`."""
    workbook = pytest.importorskip("openpyxl").Workbook()
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def read_clip_fields(path):
    return [(clip.clip_id, clip.accident_type, clip.type_name, clip.num_frames) for clip in read_workbook(path)]


@pytest.mark.parametrize(
    "sheet",
    [
        [HEADER, *ROWS],
        [row[::-1] for row in (HEADER, *ROWS)],
        [["My copy"], [], [" Video", "Light", "TYPE", "Total\xa0Frames"], ROWS[0], [], ROWS[1]],
        [HEADER, *([int(video), *other_cells] for video, *other_cells in ROWS)],
        [HEADER, *ROWS, HEADER, ROWS[0]],
    ],
    ids=["plain", "reordered", "titled", "without zeros", "repeated"],
)
def test_sheets_and_columns_are_found_by_header(tmp_path, sheet):
    assert read_clip_fields(write_workbook(tmp_path / "a.xlsx", [["a phrase"]], TYPE_ROWS, sheet)) == EXPECTED


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([HEADER, ["003380", 1, 11, None]], "line 2: video, type and total frames must be numbers"),
        ([HEADER, ["003380", 1, "car", 50]], "line 2: type is 'car'"),
        ([HEADER, *ROWS, ["003380", 1, 11, 51]], "line 4: the clip '11/003380' is described differently on line 2"),
        ([["clip_id"], ["a"]], "no sheet of clips"),
    ],
)
def test_invalid_workbook_is_rejected(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        read_workbook(write_workbook(tmp_path / "a.xlsx", rows))


def test_plan_uses_available_clips_and_their_frame_counts_on_disk(tmp_path):
    write_indexed_video(tmp_path / "clips/11/003380.mp4", 47)
    path = write_workbook(tmp_path / "a.xlsx", [HEADER, *ROWS])
    plan = plan_study(tmp_path / "plan", clips=tmp_path / "clips", annotations=path, videos=False)
    assert pd.read_csv(tmp_path / "plan/playlists.csv").num_frames.tolist() == [47]
    assert "missing from --clips): 2/000012" in str(plan)
    assert "11/003380 (47 frames, not 50)" in str(plan)
    with pytest.raises(InputError, match=r"no clip in .* has the id 11/003380, 2/000012"):
        plan_study(tmp_path / "other", clips=tmp_path / "clips/11", annotations=path)


def test_second_table_sets_frame_rates_of_workbook_clips(tmp_path):
    (tmp_path / "rates.csv").write_text("clip_id,fps\n11/003380,10\n")
    plan_study(
        tmp_path / "plan", annotations=[write_workbook(tmp_path / "a.xlsx", [HEADER, *ROWS]), tmp_path / "rates.csv"]
    )
    table = pd.read_csv(tmp_path / "plan/playlists.csv")
    assert table[["clip_id", "num_frames", "clip_fps"]].to_numpy().tolist() == [
        ["2/000012", 135, 30],
        ["11/003380", 150, 10],
    ]


@pytest.mark.parametrize(
    ("name", "clip_count", "frame_count", "type_count", "first_id"),
    [
        ("cap_text_annotations.xls", 9768, 1_546_250, 57, "10/000001"),
        ("dada_text_annotations.xlsx", 1962, 649_399, 52, "1/001"),
    ],
)
def test_real_workbooks_have_the_expected_totals(samples, name, clip_count, frame_count, type_count, first_id):
    clips = read_workbook(samples / "driving/restricted/mmau" / name)
    assert (len(clips), sum(clip.num_frames for clip in clips), clips[0].clip_id) == (clip_count, frame_count, first_id)
    assert len({clip.accident_type for clip in clips}) == type_count
    assert {clip.type_name is not None for clip in clips} == {name.startswith("cap")}


def test_real_cap_workbook_yields_86_playlists(samples, tmp_path):
    path = samples / "driving/restricted/mmau/cap_text_annotations.xls"
    plan_study(tmp_path, annotations=path)
    table = pd.read_csv(tmp_path / "playlists.csv")
    sheet = pd.read_excel(path, "annotation file", engine="calamine", dtype={"video": str})
    ids = sheet["type"].astype(str) + "/" + sheet.video
    assert Counter(zip(table.clip_id, table.num_frames, strict=True)) == Counter(
        zip(ids, sheet["total frames"], strict=True)
    )
    minutes = table.groupby("playlist").num_frames.sum() / 30 / 60
    assert (len(table), len(minutes)) == (9768, 86)
    assert minutes.between(9, 11).all()
    type_totals = table.groupby(table.clip_id.str.split("/").str[0]).agg({"num_frames": "sum", "playlist": "nunique"})
    assert (type_totals.playlist[type_totals.num_frames <= 18_000] == 1).all()
    assert (type_totals.playlist <= type_totals.num_frames / 18_000 + 2).all()
