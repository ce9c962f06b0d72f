"""Gaze stays associated with the footage that was presented, and with the frame that was on screen."""

import shutil
from dataclasses import asdict
from fractions import Fraction
from pathlib import Path
from unittest.mock import Mock

import av
import cv2
import numpy as np
import pytest

import drivegaze
from drivegaze import InputError, build_maps
from drivegaze.gaze.alignment import convert_to_variable_rate, get_frames_at
from drivegaze.importers import import_dataset
from drivegaze.validation import validate
from drivegaze.video import decoder, read_frames, write_video
from drivegaze.video.footage import identify_footage
from drivegaze.video.index import get_video_index
from helpers.import_fixtures import make_numbered_maps, write_numbered_images
from helpers.studies import (
    make_fixed_gaze,
    make_indexed_frames,
    make_random_gaze,
    read_file_contents,
    write_indexed_video,
    write_log,
)
from helpers.video_fixtures import encode_video, make_panning_frames, remux_video, write_delayed_video

SLOWING_TIMES_MS = [round(time_ms) for time_ms in [*np.arange(30) * 1000 / 30, *(1000 + np.arange(15) * 1000 / 15)]]
"""One second at 30 fps, then one at 15 fps."""


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_subject_log(subject):
    return write_log(Path(f"{subject}.tsv"), [("a", 0.4, make_random_gaze(ord(subject)))], subject=subject)


def build_dataset():
    write_video("clips/a.mp4", make_panning_frames(12), 25)
    build_maps(write_subject_log("A"), "out", clips="clips", maps=False)


def list_problems(dataset="out"):
    return [problem.message for problem in validate(dataset, workers=1).problems]


@pytest.mark.parametrize(
    "frames",
    [make_panning_frames(12, seed=1), np.concatenate([make_panning_frames(6), make_panning_frames(6, seed=1)])],
    ids=["all frames", "second half"],
)
def test_replaced_footage_is_rejected_by_validation_loading_and_building(frames):
    build_dataset()
    assert drivegaze.open("out")["a"].frames().shape == frames.shape
    write_video("clips/a.mp4", frames, 25)
    before = read_file_contents("out")
    assert list_problems() == ["videos are not the recorded footage"]
    with pytest.raises(InputError, match="is not the footage"):
        drivegaze.open("out")["a"].frames([0])
    for subject in "AB":
        with pytest.raises(InputError, match="is not the footage"):
            build_maps(write_subject_log(subject), "out")
    assert read_file_contents("out") == before


def test_frames_overwritten_in_an_imported_directory_are_rejected():
    write_numbered_images(Path("clips/a"), make_panning_frames(5), 1, 4, ".png")
    import_dataset("videos", "clips", "out", workers=1)
    assert len(drivegaze.open("out")["a"].frames()) == 5 and not list_problems()
    write_numbered_images(Path("clips/a"), make_panning_frames(5, seed=1), 1, 4, ".png")
    assert list_problems() == ["videos are not the recorded footage"]
    with pytest.raises(InputError, match="is not the footage"):
        drivegaze.open("out")["a"].frames([0])


def test_large_clips_that_fade_in_from_black_are_distinguished():
    def write_clip(seed):
        frames = make_panning_frames(8, seed, (360, 640)) * (np.arange(8) > 2).astype(np.uint8)[:, None, None, None]
        encode_video(Path("clips/a.mp4"), frames, options={"preset": "ultrafast"})

    write_clip(0)
    import_dataset("videos", "clips", "out", workers=1)
    write_clip(1)
    assert list_problems() == ["videos are not the recorded footage"]


@pytest.mark.parametrize(
    ("frames", "fps", "message"),
    [
        (make_panning_frames(12, size=(96, 128)), 50, "128x96, not 64x48; 50 fps, not 25"),
        (make_panning_frames(12, seed=1), 25, "different footage"),
        (make_panning_frames(13), 25, "13 frames, not 12"),
    ],
)
def test_clips_option_rejects_other_videos(frames, fps, message):
    build_dataset()
    shutil.rmtree("clips")
    write_video("other/a.mp4", frames, fps)
    with pytest.raises(InputError, match=message):
        build_maps([], "out", clips="other")


COPY_METHODS = {
    "copied": lambda source: shutil.copytree(source.parent, "copy"),
    "remuxed": lambda source: remux_video(source, Path("copy/a.ts")),
    "transcoded": lambda source: encode_video(Path("copy/a.mkv"), read_frames(source), "ffv1"),
    "extracted": lambda source: write_numbered_images(Path("copy/a"), read_frames(source)[..., ::-1], 1, 4, ".png"),
}


@pytest.mark.parametrize(
    ("copy_name", "keeps_original"), [("copied", True), *((name, False) for name in COPY_METHODS if name != "copied")]
)
def test_moved_or_copied_footage_is_accepted(copy_name, keeps_original):
    build_dataset()
    COPY_METHODS[copy_name](Path("clips/a.mp4"))
    if not keeps_original:
        shutil.rmtree("clips")
    build_maps([], "out", clips="copy", maps=False)
    clip = drivegaze.open("out")["a"]
    assert (clip.video.parent.name, len(clip.frames()), list_problems()) == ("copy", 12, [])
    assert build_maps(write_subject_log("B"), "out", maps=False, fps=25).subject_count == 2


def test_gaze_is_timed_from_a_first_frame_that_follows_the_audio():
    write_delayed_video(Path("clips/a.mp4"))
    log = write_log(Path("log.tsv"), [("a", 1.5, lambda times_s: (times_s * 1000, 500))])  # x is the time in ms
    summary = build_maps(log, "out", clips="clips", maps=False)
    points = drivegaze.open("out")["a"].points()
    assert len(points) == 250 == summary.sample_counts["used"] and summary.sample_counts.total() == 375
    assert (points.frame == (np.rint(points.x * 1920) - 500) // 40).all()
    assert not list_problems()


@pytest.mark.parametrize(
    ("clip_fps", "segment_length", "expected_frames"),
    [
        ("", 60, [*range(30), *np.arange(30, 45).repeat(2)]),
        ("30", 60, [*range(30), *np.arange(30, 45).repeat(2)]),
        ("30", 45, range(45)),
    ],
    ids=["real time", "real time with the nominal rate", "frame by frame"],
)
def test_variable_rate_clip_in_a_playlist_is_aligned(clip_fps, segment_length, expected_frames):
    encode_video(Path("clips/a.mkv"), make_indexed_frames(45), times_ms=SLOWING_TIMES_MS)
    rows = ["playlist,clip_id,start_frame,num_frames,fps,clip_fps", f"list,a,15,{segment_length},30,{clip_fps}"]
    Path("playlists.csv").write_text("\n".join(rows))

    def compute_playlist_frame_gaze(times_s):
        return np.rint(times_s * 1e6) * 30 // 10**6, 500

    log = write_log(Path("log.tsv"), [("list", (15 + segment_length) / 30, compute_playlist_frame_gaze)])
    build_maps(log, "out", clips="clips", playlists="playlists.csv", maps=False)
    points = drivegaze.open("out")["a"].points()
    assert points.frame.tolist() == np.array(expected_frames)[np.rint(points.x * 1920).astype(int) - 15].tolist()
    assert set(points.frame) == set(range(45))


def test_timestamped_frames_keep_their_index_in_a_variable_rate_clip():
    edges_us, fps = np.array([*SLOWING_TIMES_MS, 2000]) * 1000, Fraction(30000, 1001)
    times_us = np.arange(0, 1_600_000, 997)
    converted_us = convert_to_variable_rate(times_us, fps, edges_us)
    assert np.array_equal(get_frames_at(converted_us, fps, edges_us), get_frames_at(times_us, fps).clip(max=45))


def test_variable_rate_map_video_is_aligned_by_its_timestamps():
    write_indexed_video(Path("clips/a.mp4"), 58)
    encode_video(Path("maps/a.mkv"), np.stack([make_numbered_maps(45)] * 3, axis=-1), times_ms=SLOWING_TIMES_MS)
    import_dataset("videos", "clips", "out", gaze_root="maps", workers=1)
    maps = drivegaze.open("out")["a"].maps([10, 29, 40, 57])
    cells = [cv2.resize(image, (16, 8), interpolation=cv2.INTER_AREA).argmax() for image in maps]
    assert cells == [10, 29, 35, 43]


def test_presentation_much_longer_than_its_video_is_skipped_and_reported():
    write_indexed_video(Path("clips/a.mp4"), 30, fps=5)
    for subject, duration_s in {"stalled": 13.6, "held": 6.3}.items():
        write_log(Path(f"logs/{subject}.tsv"), [("a", duration_s, make_fixed_gaze(5, 5))], subject=subject, rate_hz=60)
    options = {"clips": "clips", "maps": False, "keep_names": True}
    summary = build_maps("logs", "out", **options)
    assert "stalled.tsv (13.6 s for a video of 6.0 s)" in str(summary)
    assert (drivegaze.open("out").subjects, summary.presentation_count) == (["held"], 1)
    summary = build_maps("logs", "out", keep_mistimed=True, **options)
    assert summary.subject_count == 2 and "a (stalled, 13.6 s for a video of 6.0 s)" in str(summary)


def test_validation_decodes_the_last_frame():
    path = encode_video(Path("clips/a.mp4"), make_panning_frames(40), options={"g": "10", "bf": "0"})
    import_dataset("videos", "clips", "out", workers=1)
    with av.open(str(path)) as container:
        last_packet = [packet for packet in container.demux(video=0) if packet.size][-1]
        position, size = last_packet.pos, last_packet.size
    data = bytearray(path.read_bytes())
    data[position : position + size] = b"\xff" * size
    path.write_bytes(data)
    assert list_problems() == ["videos cannot be read"]


@pytest.mark.parametrize(
    ("name", "size", "options", "decoder_count"),
    [
        ("a.mp4", (48, 64), {"g": "12", "bf": "3"}, 0),
        ("a.mp4", (48, 64), {"g": "12", "bf": "3", "x264-params": "scenecut=0:open-gop=1"}, 0),
        ("a.mp4", (144, 256), {"g": "12", "bf": "3"}, 1),
        ("a.mkv", (48, 64), {"g": "12", "bf": "3"}, 1),
        ("a.avi", (48, 64), {"g": "12", "bf": "3"}, 1),
        ("a.ts", (48, 64), {"g": "12", "bf": "0"}, 1),
    ],
)
def test_identifying_while_indexing_matches_separate_decoding(monkeypatch, name, size, options, decoder_count):
    path = encode_video(Path(name), make_panning_frames(20, size=size), options=options)
    copy_path = Path(shutil.copy(path, f"copy-{name}"))
    expected_index = get_video_index(copy_path)
    expected = identify_footage(copy_path)
    monkeypatch.setattr(decoder, "_Decoder", create_decoder := Mock(wraps=decoder._Decoder))
    assert identify_footage(path) == expected
    assert create_decoder.call_count == decoder_count
    np.testing.assert_equal(asdict(get_video_index(path)), asdict(expected_index))


def test_video_is_identified_by_its_content_despite_an_mp4_extension():
    path = encode_video(Path("a.ts"), make_panning_frames(20))
    assert identify_footage(Path(shutil.copy(path, "a.mp4"))) == identify_footage(path)
