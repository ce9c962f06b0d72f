"""`drivegaze plan`. All clips and logs are synthetic, except in the test that uses the fixture `samples`."""

import csv
import datetime
import itertools
import math
import re
import shutil
import subprocess
import sys
from collections import Counter
from fractions import Fraction

import av
import cv2
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import drivegaze
from drivegaze import InputError
from drivegaze.dataset.playlists import PlaylistEntry, iter_playlist_rows, read_playlists
from drivegaze.gaze.alignment import PlaylistSegment, parse_frame_rate
from drivegaze.study.planning import plan_study
from drivegaze.study.planning.packing import pack_playlists
from drivegaze.study.planning.plan_writer import encode_csv
from drivegaze.study.planning.schedule import generate_playlist_orders, schedule_sessions
from helpers.studies import (
    decode_frame_indices,
    encode_indexed_video,
    make_indexed_frames,
    write_indexed_video,
    write_log,
)

PLAYLIST_SIZE = (90, 160)
NTSC_FPS = Fraction(30000, 1001)
CLIPS = {  # frame count, frame rate, (height, width)
    "1/slow": (12, Fraction(10), (48, 64)),
    "1/pal": (31, Fraction(25), (36, 64)),
    "2/ntsc": (40, NTSC_FPS, (64, 48)),
    "2/fast": (71, Fraction(60), (32, 128)),
    "11/003380": (20, Fraction(15), (37, 65)),
}


def decode_with_opencv(path):
    """Return the RGB frames of a video from a decoder that is independent of `drivegaze.video`."""
    results = itertools.takewhile(lambda result: result[0], iter(cv2.VideoCapture(str(path)).read, None))
    return np.array([frame[..., ::-1] for _, frame in results])


def find_bright_box(frames):
    """Return the (left, top, width, height) of the pixels that are brighter than the letterbox bars."""
    rows, columns = np.nonzero(frames.max(axis=0).mean(axis=2) > 120)
    return columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1


def get_pixel_box(row, size=PLAYLIST_SIZE):
    """Return the rectangle of a `playlists.csv` row in pixels, and assert that its values are integers."""
    pixels = np.array([row.left, row.top, row.width, row.height]) * (size[::-1] * 2)
    assert np.abs(pixels - pixels.round()).max() < 1e-6
    return tuple(pixels.round().astype(int))


def read_plan_rows(plan_directory):
    return list(pd.read_csv(plan_directory / "playlists.csv", dtype={"clip_id": str}).itertuples())


def get_video_path(plan_directory, index=0):
    names = sorted({row.playlist for row in read_plan_rows(plan_directory)})
    return plan_directory / "playlists" / f"{names[index]}.mp4"


def read_plan_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and ".drivegaze-plan" not in path.parts)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def write_jpeg_frames(directory, frames):
    directory.mkdir(parents=True)
    for index, frame in enumerate(frames, 1):
        cv2.imwrite(str(directory / f"{index:06}.jpg"), frame)


@pytest.fixture(scope="module")
def clip_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clips")
    for clip_id, (frame_count, fps, size) in CLIPS.items():
        if clip_id == "11/003380":
            write_jpeg_frames(directory / "CAP-DATA/11" / clip_id / "images", make_indexed_frames(frame_count, size))
        else:
            write_indexed_video(directory / f"{clip_id}.mp4", frame_count, fps, size)
    return directory


@pytest.fixture(scope="module", params=[Fraction(30), NTSC_FPS, Fraction(60)], ids=str)
def rendered_plan(request, clip_directory, tmp_path_factory):
    """The directory and the frame rate of a plan with one playlist of all `CLIPS`."""
    directory = tmp_path_factory.mktemp("plan")
    plan_study(directory, clips=clip_directory, size=PLAYLIST_SIZE, fps=15, playlist_fps=str(request.param), gap_s=0.2)
    return directory, request.param


@pytest.fixture
def run_plan(tmp_path):
    """A function that plans six one-second clips into three playlists."""
    for index in range(6):
        write_indexed_video(tmp_path / f"clips/{index // 2}/{index}.mp4", 30)
    defaults = {"clips": tmp_path / "clips", "size": (36, 64), "minutes": 2 / 60}
    return lambda directory_name="plan", **options: plan_study(tmp_path / directory_name, **defaults | options)


def test_playlist_frames_show_expected_clip_frames(rendered_plan):
    directory, playlist_fps = rendered_plan
    video, rows = decode_with_opencv(get_video_path(directory)), read_plan_rows(directory)
    assert sorted(row.clip_id for row in rows) == sorted(CLIPS)
    assert {row.playlist_frames for row in rows} == {len(video)} == {rows[-1].start_frame + rows[-1].num_frames}
    is_background = np.ones(video.shape[:3], bool)
    for row in rows:
        frame_count, clip_fps, (clip_height, clip_width) = CLIPS[row.clip_id]
        left, top, width, height = get_pixel_box(row)
        region = np.s_[row.start_frame : row.start_frame + row.num_frames, top : top + height, left : left + width]
        clip_indices = (math.floor(index * clip_fps / playlist_fps) for index in itertools.count())
        assert decode_frame_indices(video[region]) == list(itertools.takewhile(frame_count.__gt__, clip_indices))
        scale = min(PLAYLIST_SIZE[0] / clip_height, PLAYLIST_SIZE[1] / clip_width)
        assert (height, width) == pytest.approx((clip_height * scale, clip_width * scale), abs=1)
        assert (left + width / 2, top + height / 2) == pytest.approx((80, 45), abs=1)
        is_background[region] = False
    gaps = {next_row.start_frame - row.start_frame - row.num_frames for row, next_row in itertools.pairwise(rows)}
    assert gaps == {round(0.2 * playlist_fps)}
    assert video[is_background].mean() < 1
    assert video[is_background].max() < 60


def test_build_maps_aligns_gaze_with_rendered_playlist(rendered_plan, clip_directory, tmp_path):
    """The simulated gaze encodes the index of the displayed clip frame in its x coordinate."""
    directory, playlist_fps = rendered_plan
    video = decode_with_opencv(get_video_path(directory))
    gaze_px = np.full((len(video), 2), np.nan)
    for row in read_plan_rows(directory):
        left, top, width, height = get_pixel_box(row)
        segment = slice(row.start_frame, row.start_frame + row.num_frames)
        clip_indices = np.array(decode_frame_indices(video[segment, top : top + height, left : left + width]))
        gaze_px[segment, 0], gaze_px[segment, 1] = left + width * (clip_indices + 10) / 100, top + height * 0.25

    def get_gaze(times_s):
        indices = np.rint(times_s * 1e6).astype(int) * playlist_fps.numerator // (playlist_fps.denominator * 10**6)
        return (gaze_px[indices] * 12).T

    stimulus = get_video_path(directory).stem, float(len(video) / playlist_fps), get_gaze
    log = write_log(tmp_path / "log.tsv", [stimulus], media=PLAYLIST_SIZE[::-1])
    options = {"clips": clip_directory, "playlists": directory / "playlists.csv", "maps": False}
    summary = drivegaze.build_maps(log, tmp_path / "dataset", **options)
    assert not summary.exclusions
    assert not [message for message in summary.warnings if "clip_fps" in message or "rectangle" in message]
    dataset = drivegaze.open(tmp_path / "dataset")
    for clip_id, (frame_count, clip_fps, _) in CLIPS.items():
        gaze = dataset[clip_id].points()
        assert set(gaze.frame) == set(range(frame_count))
        assert np.abs(gaze.y - 0.25).max() < 0.002
        # A clip frame that the playlist skipped receives a part of the samples of the preceding frame.
        assert (gaze.frame - (gaze.x * 100 - 10).round()).between(0, math.ceil(clip_fps / playlist_fps) - 1).all()


def test_rectangles_match_rendered_pixels(tmp_path):
    shapes = [(37, 65), (101, 33), (90, 159), (9, 400), (90, 160), (300, 301)]
    for index, shape in enumerate(shapes):
        write_jpeg_frames(tmp_path / f"clips/{index}", np.full((2, *shape, 3), 240, np.uint8))
    with av.open(str(tmp_path / "clips/anamorphic.mp4"), "w") as container:
        stream = container.add_stream("libx264", 30, width=45, height=45, pix_fmt="yuv444p")
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        white_frame = av.VideoFrame.from_ndarray(np.full((45, 45, 3), 240, np.uint8), "rgb24")
        container.mux([*stream.encode(white_frame), *stream.encode()])
    plan_study(tmp_path / "plan", clips=tmp_path / "clips", size=PLAYLIST_SIZE)
    video, rows = decode_with_opencv(get_video_path(tmp_path / "plan")), read_plan_rows(tmp_path / "plan")
    assert len(rows) == 7
    for row in rows:
        assert find_bright_box(video[row.start_frame : row.start_frame + row.num_frames]) == get_pixel_box(row)
    assert [get_pixel_box(row) for row in rows if row.clip_id == "anamorphic"] == [(20, 0, 120, 90)]


def test_rotation_is_applied_and_variable_rate_is_averaged(tmp_path):
    (tmp_path / "clips").mkdir()
    rotated_path = encode_indexed_video(tmp_path / "clips/rotated.mp4", "libx264", range(6), rotation=90)
    encode_indexed_video(tmp_path / "clips/variable.mkv", "libx264", [0, 40, 80, 120, 360], Fraction(1, 1000))
    plan = plan_study(tmp_path / "plan", clips=tmp_path / "clips", size=(64, 64), playlist_fps=25)
    video = decode_with_opencv(get_video_path(tmp_path / "plan"))
    rows = {row.clip_id: row for row in read_plan_rows(tmp_path / "plan")}
    assert get_pixel_box(rows["rotated"], (64, 64)) == (14, 0, 36, 64)
    rendered_frames = video[rows["rotated"].start_frame :][:6, :, 14:50]
    assert np.abs(rendered_frames.astype(int) - decode_with_opencv(rotated_path)).mean() < 4
    assert (rows["variable"].clip_fps, rows["variable"].num_frames) == (12.5, 10)
    assert decode_frame_indices(video[rows["variable"].start_frame :][:10]) == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert "mean rate: variable" in str(plan)


def test_rendered_frames_match_real_clips(samples, tmp_path):
    (tmp_path / "clips").mkdir()
    for clip_id in ("udacity_highway", "dusk_queue"):
        shutil.copy(samples / f"driving/clips/{clip_id}.mp4", tmp_path / "clips")
    plan_study(tmp_path / "plan", clips=tmp_path / "clips", size=(180, 320))
    video = decode_with_opencv(get_video_path(tmp_path / "plan"))
    for row in read_plan_rows(tmp_path / "plan"):
        left, top, width, height = get_pixel_box(row, (180, 320))
        capture = cv2.VideoCapture(str(tmp_path / f"clips/{row.clip_id}.mp4"))
        source_frames = [
            cv2.resize(capture.read()[1][..., ::-1], (width, height), None, 0, 0, cv2.INTER_AREA) for _ in range(50)
        ]
        rendered_frame = video[row.start_frame + 36, top : top + height, left : left + width]
        psnr_db = [cv2.PSNR(rendered_frame, source_frame) for source_frame in source_frames]
        assert np.argmax(psnr_db) == 36 * row.clip_fps // 30
        assert max(psnr_db) > 30


def pack_clips(lengths, accident_types, target_length):
    clip_ids = [f"clip {index}" for index in range(len(lengths))]
    return pack_playlists(clip_ids, accident_types, lengths, target_length, seed=0)


@given(st.lists(st.tuples(st.integers(1, 1500), st.sampled_from(["", "1", "2", "10", "a"])), min_size=1, max_size=60))
def test_packing_assigns_clips_once_groups_types_and_avoids_short_playlists(clips):
    lengths, accident_types = zip(*clips, strict=True)
    playlists = pack_clips(lengths, accident_types, 1000)
    assert sorted(itertools.chain(*playlists)) == list(range(len(clips)))
    for playlist in playlists:
        assert len(playlists) == 1 or sum(lengths[clip] for clip in playlist) >= 500
        type_order = [name for name, _ in itertools.groupby(accident_types[clip] for clip in playlist)]
        assert type_order == [name for name in ["1", "2", "10", "a", ""] if name in type_order]


@pytest.mark.parametrize("seed", range(20))
def test_packing_balances_playlist_lengths(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(50, 400, rng.integers(100, 3000))
    playlists = pack_clips(lengths.tolist(), rng.zipf(1.5, len(lengths)).astype(str).tolist(), 18_000)
    totals = np.array([lengths[playlist].sum() for playlist in playlists])
    assert abs(len(playlists) - lengths.sum() / 18_000) < 0.6
    assert np.abs(totals / totals.mean() - 1).max() < 0.15


def test_packing_splits_only_types_longer_than_a_playlist():
    accident_types = [*"a" * 4, *"b" * 4, *"c" * 6, *"d" * 6, *"e" * 7, *"f" * 23]
    playlists = pack_clips([1] * len(accident_types), accident_types, 10)
    type_counts = [Counter(accident_types[clip] for clip in playlist) for playlist in playlists]
    assert [counts.total() for counts in type_counts] == [10] * 5
    assert [sum(name in counts for counts in type_counts) for name in "abcdef"] == [1, 1, 1, 1, 1, 3]


def test_clip_longer_than_playlist_is_not_split(tmp_path):
    (tmp_path / "a.csv").write_text("clip_id,num_frames\nlong,30000\na,9000\nb,9000\n")
    plan = plan_study(tmp_path / "plan", annotations=tmp_path / "a.csv")
    assert sorted(plan.minutes.values()) == pytest.approx([10, 30000 / 1800])
    assert "shown in full: long" in str(plan)


def test_clip_order_depends_on_seed_and_not_on_row_order(tmp_path):
    def plan_order(clip_ids, seed):
        (tmp_path / "a.csv").write_text("clip_id,num_frames\n" + "".join(f"{clip_id},900\n" for clip_id in clip_ids))
        plan_study(tmp_path / "plan", annotations=tmp_path / "a.csv", seed=seed, replace=True)
        return [row.clip_id for row in read_plan_rows(tmp_path / "plan")]

    clip_ids = [f"clip{index:02}" for index in range(40)]
    assert clip_ids != plan_order(clip_ids, 0) == plan_order(clip_ids[::-1], 0) != plan_order(clip_ids, 1)


def test_accident_type_falls_back_to_directory_name(run_plan, tmp_path):
    (tmp_path / "a.csv").write_text("Clip ID;Accident type\n0/0;Rear-end\n\n2;rear-END\n1/3;\n0/1;1\n")
    plan = run_plan(annotations=tmp_path / "a.csv", videos=False)
    groups = [sorted(entry.clip_id for entry in entries) for entries in plan.playlists.values()]
    assert sorted(groups) == [["0/0", "1/2"], ["0/1", "1/3"], ["2/4", "2/5"]]
    assert "grouped by directory: 1/3, 2/4, 2/5" in str(plan)
    assert not (tmp_path / "plan/playlists").exists()


@pytest.mark.parametrize("playlist_count", [1, 2, 3, 4, 5, 8, 9, 12])
def test_complete_williams_square_balances_positions_and_predecessors(playlist_count):
    square_count = 1 + playlist_count % 2
    orders = generate_playlist_orders(playlist_count, playlist_count * square_count)
    assert all(sorted(column) == list(range(playlist_count)) for column in zip(*orders[:playlist_count], strict=True))
    pair_counts = Counter(pair for order in orders for pair in itertools.pairwise(order))
    assert pair_counts == dict.fromkeys(itertools.permutations(range(playlist_count), 2), square_count)


@pytest.mark.parametrize("playlist_count", [83, 86])
def test_ten_subjects_balance_mean_playlist_position(playlist_count):
    positions = np.argsort(generate_playlist_orders(playlist_count, 10))
    assert np.ptp(positions.mean(axis=0)) <= 2 * (playlist_count % 2)
    assert np.diff(np.sort(positions, axis=0), axis=0).max() < playlist_count / 3


@given(
    st.lists(st.floats(0.1, 40), min_size=1, max_size=12),
    st.integers(1, 12),
    st.sampled_from([(540, 1020), (0, 1440), (600, 660)]),
)
def test_sessions_never_overlap_and_respect_rest_period(durations, subject_count, working_hours):
    minutes = {f"p{index}": duration for index, duration in enumerate(durations)}
    previous_end, rest_ends, playlists_by_subject = 0, {}, {}
    for session in schedule_sessions(minutes, subject_count, working_hours, 4):
        start, end = (session.day * 1440 + minute for minute in (session.start_minute, session.end_minute))
        assert working_hours[0] <= session.start_minute < session.end_minute <= working_hours[1]
        assert end - start >= minutes[session.playlist] + 4
        assert start >= max(previous_end, rest_ends.get(session.subject, 0))
        previous_end, rest_ends[session.subject] = end, end + 60
        playlists_by_subject.setdefault(session.subject, []).append(session.playlist)
        assert session.ordinal == len(playlists_by_subject[session.subject])
    assert [sorted(order) for order in playlists_by_subject.values()] == [sorted(minutes)] * subject_count


@pytest.mark.parametrize("first_day", [datetime.date(2027, 3, 5), "2027-03-05"])
def test_schedule_uses_earliest_times_and_skips_weekends(run_plan, tmp_path, first_day):
    run_plan(videos=False, subjects=2, hours="9-10:30", first_day=first_day)
    assert re.sub("-[0-9a-f]{6},", ",", (tmp_path / "plan/schedule.csv").read_text()).splitlines() == [
        "subject,sitting,playlist,day,date,start,end",
        "P01,1,playlist-001,1,2027-03-05,09:00,09:05",
        "P02,1,playlist-002,1,2027-03-05,09:05,09:10",
        "P01,2,playlist-002,1,2027-03-05,10:05,10:10",
        "P02,2,playlist-003,1,2027-03-05,10:10,10:15",
        "P01,3,playlist-003,2,2027-03-08,09:00,09:05",
        "P02,3,playlist-001,2,2027-03-08,09:05,09:10",
    ]


def write_and_read_entries(directory, entries):
    (directory / "a.csv").write_bytes(encode_csv(iter_playlist_rows({"p": entries})))
    return read_playlists(directory / "a.csv", [])["p"]


def test_clip_ids_round_trip_and_are_not_spreadsheet_formulas(tmp_path):
    formula_ids = ["=1+1", "+a", "-5", "-", "@SUM(A1)", "'=b", "'c", " =d"]
    clip_ids = [*formula_ids, "e ", 'f,"g";h', "NA", "i.mp4", "j/images", "11/003380"]
    entries = [
        PlaylistEntry(clip_id, PlaylistSegment(index, 1, NTSC_FPS), None, None, 99)
        for index, clip_id in enumerate(clip_ids)
    ]
    assert write_and_read_entries(tmp_path, entries) == entries
    cells = [cell for row in csv.reader((tmp_path / "a.csv").read_text().splitlines()) for cell in row]
    assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]
    assert "11/003380" in cells


@given(st.fractions(Fraction(1, 50), 1000, max_denominator=1001).map(parse_frame_rate))
def test_frame_rates_round_trip_exactly(tmp_path_factory, fps):
    entries = [PlaylistEntry("a", PlaylistSegment(0, 1, fps), fps, None, 1)]
    assert write_and_read_entries(tmp_path_factory.getbasetemp(), entries) == entries


def test_resumed_plan_is_byte_identical(run_plan, tmp_path):
    run_plan("expected")
    run_plan()
    for name in ("playlists.csv", "schedule.csv", get_video_path(tmp_path / "plan", 1)):
        (tmp_path / "plan" / name).unlink()
    (tmp_path / "plan/playlists/.partial-0123456789ab.mp4").write_bytes(b"truncated")
    plan = run_plan()
    assert (plan.rendered_video_count, plan.reused_video_count) == (1, 2)
    assert read_plan_files(tmp_path / "plan") == read_plan_files(tmp_path / "expected")


@pytest.mark.parametrize("videos", [True, False])
@pytest.mark.parametrize("change", [{"gap_s": 0.1}, {"minutes": 1}, {"size": (64, 64)}, {"playlist_fps": 60}])
def test_different_plan_requires_replace(run_plan, tmp_path, change, videos):
    run_plan(videos=videos)
    (tmp_path / "plan/notes.txt").write_text("user file")
    old_files = read_plan_files(tmp_path / "plan")
    with pytest.raises(InputError, match=r"contains a different plan: playlists\.csv.*--replace"):
        run_plan(**change)
    assert read_plan_files(tmp_path / "plan") == old_files
    run_plan(**change, replace=True)
    run_plan("expected", **change)
    new_files = read_plan_files(tmp_path / "plan")
    assert new_files.pop("replaced/1/playlists.csv") == old_files["playlists.csv"]
    assert new_files.pop("notes.txt") == b"user file"
    new_files.pop("replaced/1/schedule.csv", None)
    assert new_files == read_plan_files(tmp_path / "expected")


def test_build_maps_rejects_log_of_different_plan(run_plan, tmp_path):
    """Another seed produces a playlist of the same duration, so only its name can distinguish the plans."""
    [playlist_name] = run_plan(minutes=1, videos=False).playlists
    stimulus = playlist_name, 6, lambda times_s: np.full((2, len(times_s)), 500)
    log = write_log(tmp_path / "log.tsv", [stimulus], media=(64, 36))
    options = {"playlists": tmp_path / "plan/playlists.csv", "maps": False}
    drivegaze.build_maps(log, tmp_path / "matching", **options)
    run_plan(minutes=1, videos=False, seed=1, replace=True)
    with pytest.raises(InputError, match=playlist_name):
        drivegaze.build_maps(log, tmp_path / "mismatched", **options)


def test_changed_clip_requires_replace_and_rerenders_one_playlist(run_plan, tmp_path):
    run_plan()
    write_indexed_video(tmp_path / "clips/1/2.mp4", 30, size=(72, 128))
    with pytest.raises(InputError, match=r"different plan: playlist-002-\w{6}\.mp4 would change"):
        run_plan()
    assert run_plan(replace=True).rendered_video_count == 1


def test_subjects_can_be_added_unless_schedule_was_edited(run_plan, tmp_path):
    schedule_path = tmp_path / "plan/schedule.csv"

    def read_orders():
        return pd.read_csv(schedule_path).groupby("subject").playlist.agg(list).to_dict()

    run_plan(subjects=2)
    previous_orders = read_orders()
    assert run_plan(subjects=5).rendered_video_count == 0
    assert len(read_orders()) == 5
    assert read_orders() | previous_orders == read_orders()
    schedule_path.write_text(edited_text := schedule_path.read_text().replace("09:00", "08:30"))
    assert "has been edited" in str(run_plan(subjects=5))
    with pytest.raises(InputError, match=r"schedule\.csv would change"):
        run_plan(subjects=6)
    assert schedule_path.read_text() == edited_text


def test_user_files_are_never_overwritten(run_plan, tmp_path):
    with pytest.raises(InputError, match="did not write"):
        run_plan("clips")
    run_plan(videos=False)
    user_video = write_indexed_video(get_video_path(tmp_path / "plan"), 3).read_bytes()
    with pytest.raises(InputError, match=r"playlist-001-\w{6}\.mp4: corrupt, or not written by"):
        run_plan(replace=True)
    assert get_video_path(tmp_path / "plan").read_bytes() == user_video


def test_plan_inside_clip_directory_ignores_its_playlist_videos(run_plan):
    assert run_plan("clips/plan").playlists == run_plan("clips/plan").playlists


def test_error_lists_all_unreadable_clips(run_plan, tmp_path):
    (tmp_path / "clips/empty.mp4").touch()
    (tmp_path / "clips/text.avi").write_text("no video")
    with pytest.raises(InputError, match=r"(?s)empty\.mp4.*text\.avi.*2 of 8 clips.*--skip-unreadable"):
        run_plan()
    assert not read_plan_files(tmp_path / "plan")
    plan = run_plan(skip_unreadable=True)
    assert sum(map(len, plan.playlists.values())) == 6
    assert "Excluded 2 clips (unreadable): empty, text" in str(plan)
    assert "text.avi" in str(plan)


def test_corrupt_frames_are_reported_and_other_playlists_are_rendered(run_plan, tmp_path):
    corrupt_paths = [tmp_path / f"clips/3/{name}/000007.jpg" for name in "ab"]
    for path in corrupt_paths:
        write_jpeg_frames(path.parent, make_indexed_frames(30))
        path.write_bytes(b"truncated")
    with pytest.raises(InputError) as error:
        run_plan()
    assert all(str(path) in str(error.value) for path in corrupt_paths)
    assert sorted(name.split("-")[1] for name in read_plan_files(tmp_path / "plan")) == ["001", "002", "003"]
    for path in corrupt_paths:
        shutil.copy(path.with_name("000006.jpg"), path)
    assert run_plan().rendered_video_count == 1


@pytest.mark.parametrize(
    ("options", "table", "message"),
    [
        ({"clips": None}, None, "Specify --clips, --annotations or both"),
        ({"clips": None}, "clip_id,accident_type\na,1\n", "line 2: 'a' has no num_frames"),
        ({}, "clip_id\n0/0\nmissing\ndeleted\n", "line 3: no clip in .* has the id missing, deleted"),
        ({"clips": None}, "clip_id,num_frames\na,10\nb,20\nTotal,30\nMean,15\n", "line 4: .* of 'Total' is the sum"),
        ({"clips": None}, "clip_id,num_frames\nSumme,30\n1,10\n2,20\n", "line 2: .* of 'Summe' is the sum"),
        ({}, "clip_id,fps\n0/0,0\n", "line 2: fps"),
        ({"size": (1081, 1920)}, None, "--size must have even sides .* got 1920x1081"),
        ({"minutes": math.nan}, None, "--minutes must be"),
        ({"gap_s": -1}, None, "--gap must be"),
        ({"subjects": 0}, None, "--subjects must be"),
        ({"subjects": ["P01"]}, None, "`subjects` must be an integer, got list"),
        ({"hours": "9-5"}, None, "24-hour clock"),
        ({"hours": "9-10", "setup_minutes": 60}, None, "takes 65 minutes, but --hours allows 60"),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(run_plan, tmp_path, options, table, message):
    if table:
        (tmp_path / "a.csv").write_text(table)
    with pytest.raises(InputError, match=message):
        run_plan(annotations=tmp_path / "a.csv" if table else None, **options)


def test_cli_with_two_workers_matches_python_api(tmp_path):
    for index in range(2):
        write_indexed_video(tmp_path / f"clips/{index}.mp4", 20, 5)
    arguments = ["plan", "--clips", tmp_path / "clips", "--out", tmp_path / "a", "--minutes", "0.07", "--workers", "2"]
    command = [sys.executable, "-m", "drivegaze", *arguments, "--size", "1600x900"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    assert "Planned 2 clips in 2 playlists" in result.stdout
    plan_study(tmp_path / "b", clips=tmp_path / "clips", minutes=0.07, size=(900, 1600), workers=1)
    assert read_plan_files(tmp_path / "a") == read_plan_files(tmp_path / "b")
