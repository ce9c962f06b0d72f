"""Seeking, orientation, timing and color of decoded videos, and the validation of frame directories and masks."""

import itertools

import av
import cv2
import numpy as np
import pytest

from drivegaze import InputError
from drivegaze.formats.clip_ids import find_clips
from drivegaze.formats.masks import read_masks
from drivegaze.importers import import_dataset
from drivegaze.packs import write_pack
from drivegaze.video import count_frames, decoder, iter_yuv, load_frames, read_frames, read_video_info, write_video
from helpers.video_fixtures import (
    decode_sequentially,
    encode_video,
    make_panning_frames,
    remux_video,
    write_delayed_video,
)

CLOSED_GOP = {"g": "12", "bf": "3", "x264-params": "scenecut=0:b-adapt=0"}
OPEN_GOP = {"g": "12", "bf": "3", "x264-params": "scenecut=0:b-adapt=0:open-gop=1"}
MPEG_GOP = {"g": "12", "bf": "2", "sc_threshold": "1000000000"}
ENCODINGS = [
    *((suffix, "libx264", OPEN_GOP) for suffix in (".ts", ".avi", ".mpg", ".flv", ".mkv")),
    *((suffix, "libx264", CLOSED_GOP) for suffix in (".MTS", ".avi", ".3gp")),
    *((suffix, "mpeg2video", MPEG_GOP) for suffix in (".mpg", ".ts")),
    (".avi", "mpeg4", MPEG_GOP),
    (".wmv", "wmv2", {"g": "12", "sc_threshold": "1000000000"}),
]


def assert_equals_sequential_decode(path, expected, frames):
    assert read_video_info(path).num_frames == len(expected)
    assert np.array_equal(read_frames(path), expected)
    for frame in frames:
        assert np.array_equal(read_frames(path, [frame])[0], expected[frame]), frame


@pytest.mark.parametrize(("suffix", "codec", "options"), ENCODINGS)
def test_seeking_matches_sequential_decoding_and_starts_at_a_nearby_keyframe(
    tmp_path, monkeypatch, suffix, codec, options
):
    path = encode_video(tmp_path / f"a{suffix}", make_panning_frames(150), codec, options)
    expected = decode_sequentially(path)
    assert_equals_sequential_decode(path, expected, [*range(90, 104), 149])
    assert (read_video_info(path).fps, read_video_info(path).uneven_edges_us) == (25, None)
    for window in ([3, 4, 60, 61], [70, 95, 96], [140]):
        assert np.array_equal(load_frames(path, window, (48, 64), (48, 64)), expected[window])

    decoded_indices, decode_packets = [], decoder._Decoder._decode_packets

    def record_frames(*arguments):
        for frame_index, frame in decode_packets(*arguments):
            decoded_indices.append(frame_index)
            yield frame_index, frame

    monkeypatch.setattr(decoder._Decoder, "_decode_packets", record_frames)
    read_frames(path, range(140, 144))
    assert min(decoded_indices) >= 140 - 24


def test_joined_transport_streams_are_read_in_file_order(tmp_path):
    parts = [encode_video(tmp_path / f"{seed}.ts", make_panning_frames(30, seed), options=OPEN_GOP) for seed in (0, 1)]
    (path := tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert_equals_sequential_decode(path, np.concatenate([decode_sequentially(part) for part in parts]), [13, 29, 45])


@pytest.mark.parametrize(
    ("suffix", "codec", "options"),
    [
        (".ts", "libx264", CLOSED_GOP),
        (".ts", "libx264", OPEN_GOP),
        (".mp4", "libx264", OPEN_GOP),
        (".avi", "mpeg4", MPEG_GOP),
    ],
)
def test_stream_cut_inside_a_gop_starts_at_its_first_keyframe(tmp_path, suffix, codec, options):
    complete = encode_video(tmp_path / f"complete{suffix}", make_panning_frames(48), codec, options)
    path = remux_video(complete, tmp_path / f"clips/cut{suffix}", first_packet=5)
    assert_equals_sequential_decode(path, decode_sequentially(complete)[12:], [0, 11, 12, 35])
    import_dataset("videos", tmp_path / "clips", tmp_path / "dataset", workers=1)
    summary = write_pack(tmp_path / "dataset", tmp_path / "pack", (16, 16), workers=1)
    assert (summary.frame_count, summary.left_out) == (36, {})


def test_every_counted_frame_of_a_truncated_stream_can_be_decoded(tmp_path):
    options = {"x265-params": "log-level=none:keyint=12:pools=none", "preset": "ultrafast"}
    data = encode_video(tmp_path / "a.ts", make_panning_frames(26, size=(128, 128)), "libx265", options).read_bytes()
    for percent in range(45, 100, 6):
        (path := tmp_path / f"{percent}.ts").write_bytes(data[: len(data) * percent // 100])
        assert len(read_frames(path)) == read_video_info(path).num_frames


def test_mts_flv_and_3gp_files_are_found_as_clips(tmp_path):
    for name in ("a.MTS", "b.m2ts", "c.flv", "d.3gp"):
        encode_video(tmp_path / name, make_panning_frames(20))
    assert {name: count_frames(path) for name, path in find_clips(tmp_path).items()} == dict.fromkeys("abcd", 20)


@pytest.mark.parametrize(("degrees", "mirrored"), list(itertools.product((0, 90, 180, 270), (False, True))))
def test_display_matrix_rotates_and_then_mirrors(tmp_path, degrees, mirrored):
    frames = make_panning_frames(1)
    path = encode_video(
        tmp_path / "a.mp4", frames, configure=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored)
    )
    expected = np.rot90(decode_sequentially(path)[0], degrees // 90)[:, :: -1 if mirrored else 1]
    assert np.array_equal(read_frames(path)[0], expected)
    luma = next(iter_yuv(path, None, expected.shape[:2]))[: len(expected)]
    assert np.corrcoef(luma.ravel(), cv2.cvtColor(expected.copy(), cv2.COLOR_RGB2GRAY).ravel())[0, 1] > 0.95


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_first_frame_is_timed_from_the_start_of_the_audio(tmp_path, suffix):
    assert read_video_info(write_delayed_video(tmp_path / f"a{suffix}", 480)).start_us == pytest.approx(
        480_000, abs=22_000
    )
    path_without_audio = encode_video(tmp_path / f"b{suffix}", make_panning_frames(20), times_ms=range(480, 1280, 40))
    assert read_video_info(path_without_audio).start_us == 0


@pytest.mark.parametrize(
    ("size", "tag", "red_weight", "blue_weight"),
    [((720, 1280), 2, 0.2126, 0.0722), ((576, 720), 2, 0.299, 0.114), ((720, 1280), 6, 0.299, 0.114)],
)
def test_untagged_video_uses_the_color_matrix_that_players_assume(tmp_path, size, tag, red_weight, blue_weight):
    red, green, blue = color = (220, 30, 60)
    luma = red_weight * red + (1 - red_weight - blue_weight) * green + blue_weight * blue
    yuv = np.array([luma, (blue - luma) / (2 - 2 * blue_weight), (red - luma) / (2 - 2 * red_weight)])
    yuv = np.rint(yuv * (219, 224, 224) / 255 + np.array([16, 128, 128])).astype(np.uint8)
    planes = np.repeat(yuv, np.array([4, 1, 1]) * size[0] * size[1] // 4).reshape(-1, size[1])
    with av.open(str(path := tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", 25, {"preset": "ultrafast"}, width=size[1], height=size[0])
        stream.codec_context.colorspace = tag
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")), *stream.encode()])
    write_video(tmp_path / "copy.mp4", iter_yuv(path, None, (36, 64)), 25)
    for video in (path, tmp_path / "copy.mp4"):
        assert np.abs(read_frames(video, size=(36, 64)).astype(int) - color).max() <= 6  # the wrong matrix gives 18


def create_files(directory, names):
    for name in names:
        (directory / name).touch()


@pytest.mark.parametrize(
    "pattern", ["frame_{:04}_cam1.png", "{:04}_1280x720.jpg", "cam2_{}.png", "2024-05-01_{:06}_v2.jpg", "{}0.png"]
)
def test_missing_frame_is_detected_at_any_position_of_the_counter(tmp_path, pattern):
    for name, frames in {"complete": range(1, 14), "gap": [*range(1, 10), 11, 12]}.items():
        (tmp_path / name).mkdir()
        create_files(tmp_path / name, map(pattern.format, frames))
    assert count_frames(tmp_path / "complete") == 13
    with pytest.raises(InputError, match=f"{pattern.format(11)} follows {pattern.format(9)}"):
        count_frames(tmp_path / "gap")


@pytest.mark.parametrize(
    ("extra_names", "message"),
    [
        ([f"frame_{frame:04}.png" for frame in range(1, 6)], "are the same frame"),
        ([f"frame_{frame:04}_mask.jpg" for frame in range(1, 6)], "follows"),
        ([f"right_{frame:04}.jpg" for frame in range(1, 6)], "follows"),
        (["frame_0003 (1).jpg"], "follows"),
        (["cover.jpg"], "cover.jpg has no frame number"),
    ],
)
def test_images_that_would_repeat_or_shift_frames_are_rejected(tmp_path, extra_names, message):
    create_files(tmp_path, [*(f"frame_{frame:04}.jpg" for frame in range(1, 6)), *extra_names])
    with pytest.raises(InputError, match=message):
        count_frames(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        [f"12_{time_ms // 1000:02}_{time_ms % 1000:03}.jpg" for time_ms in range(0, 3000, 33)],
        [f"1259{time_ms:05}.jpg" for time_ms in range(59_700, 60_000, 33)] + ["130000030.jpg"],
        ["1.jpg", "2.png", "3_crash.jpg"],
        ["a.png", "b.png", "c.png"],
    ],
)
def test_timestamps_and_labels_in_names_are_not_gaps(tmp_path, names):
    create_files(tmp_path, names)
    assert count_frames(tmp_path) == len(names)


REGION = np.pad(np.ones((8, 8), bool), 4)


@pytest.mark.parametrize(
    ("suffix", "image"),
    [
        (".png", REGION.astype(np.uint16)),
        (".tif", REGION.astype(np.uint16)),
        (".tif", REGION.astype(np.float32)),
        (".png", np.dstack([0 * REGION] * 3 + [255 * REGION]).astype(np.uint8)),
        (".png", np.dstack([255 + 0 * REGION] * 3 + [255 * REGION]).astype(np.uint8)),
    ],
)
def test_mask_is_read_at_any_bit_depth_and_from_transparency(tmp_path, suffix, image):
    for file_number in (1, 2):
        cv2.imwrite(str(tmp_path / f"{file_number}{suffix}"), image)
    assert np.array_equal(list(read_masks(tmp_path / f"1{suffix}", [0, 1])), [REGION])
    assert np.array_equal(list(read_masks(tmp_path, [1, 0])), [REGION, REGION])


def test_lossless_mask_video_keeps_labels_of_one(tmp_path):
    frames = np.dstack([REGION] * 3).astype(np.uint8)[None]
    path = encode_video(
        tmp_path / "a.mkv", frames, "ffv1", configure=lambda stream: setattr(stream.codec_context, "pix_fmt", "bgr0")
    )
    assert np.array_equal(list(read_masks(path, [0])), [REGION])
