"""Reading and writing video files and frame directories, and finding clips."""

import shutil
import tracemalloc
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from drivegaze import InputError
from drivegaze.formats.clip_ids import derive_clip_id, find_clips
from drivegaze.video import (
    VIDEO_SUFFIXES,
    iter_frames,
    iter_yuv,
    load_frames,
    read_frames,
    read_video_info,
    write_video,
)
from helpers.import_fixtures import write_avi
from helpers.studies import decode_frame_indices, encode_indexed_video, make_indexed_frames, write_indexed_video
from helpers.video_fixtures import decode_sequentially


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.mkv", "libx264"),
        ("a.avi", "libx264"),
        ("a.avi", "mpeg4"),
        ("a.ts", "libx264"),
        ("a.gif", "gif"),
    ],
)
def test_random_access_returns_the_requested_frames(tmp_path, name, codec):
    path = encode_indexed_video(tmp_path / name, codec, range(70))
    info = read_video_info(path)
    assert (info.num_frames, info.fps, info.uneven_edges_us) == (70, 25, None)
    for indices in ([69, 0, 35, 35, 11, 12, 13], range(70), [47]):
        assert decode_frame_indices(read_frames(path, indices, (18, 48))) == list(indices)


@pytest.mark.parametrize("suffix", [".ts", ".avi", ".mkv"])
def test_container_is_detected_despite_a_wrong_suffix(tmp_path, suffix):
    path = encode_indexed_video(tmp_path / f"a{suffix}", "libx264", range(70)).rename(tmp_path / "a.mp4")
    assert decode_frame_indices(read_frames(path, [69, 0, 35], (18, 48))) == [69, 0, 35]


def test_pixel_aspect_is_read_from_the_bitstream(tmp_path):
    with av.open(str(path := tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", 30, width=48, height=48)
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        container.mux([*stream.encode(av.VideoFrame(48, 48, "yuv420p")), *stream.encode()])
    path.write_bytes(path.read_bytes().replace(b"pasp", b"free"))
    assert read_video_info(path).pixel_aspect == Fraction(4, 3)


def test_variable_frame_rate_keeps_frame_timestamps(tmp_path):
    path = encode_indexed_video(tmp_path / "a.mkv", "libx264", [0, 40, 80, 200, 240], Fraction(1, 1000))
    assert read_video_info(path).uneven_edges_us.tolist() == [0, 40_000, 80_000, 200_000, 240_000, 280_000]


def test_rotated_video_matches_opencv(tmp_path):
    path = encode_indexed_video(tmp_path / "a.mp4", "libx264", range(6), rotation=90)
    capture = cv2.VideoCapture(str(path))
    expected = [capture.read()[1] for _ in range(6)][5][..., ::-1]
    assert (read_video_info(path).height, read_video_info(path).width) == expected.shape[:2] == (64, 36)
    assert np.abs(read_frames(path, [5])[0].astype(int) - expected).mean() < 3


def test_written_video_is_browser_compatible(tmp_path):
    color = np.full((5, 32, 48, 3), (200, 30, 90), np.uint8)
    write_video(tmp_path / "é 1:a.mp4", color, Fraction(30000, 1001), metadata={"comment": "synthetic"})
    data = (tmp_path / "é 1:a.mp4").read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")
    with av.open(str(tmp_path / "é 1:a.mp4")) as container:
        stream = container.streams.video[0]
        codec = stream.codec_context
        assert (codec.name, codec.pix_fmt, container.metadata["comment"]) == ("h264", "yuv420p", "synthetic")
    assert read_video_info(tmp_path / "é 1:a.mp4").fps == Fraction(30000, 1001)
    assert np.abs(read_frames(tmp_path / "é 1:a.mp4").astype(int) - color).max() <= 3


def test_frame_directory_is_read_in_numeric_order(tmp_path):
    for index, image in enumerate(make_indexed_frames(12)):
        cv2.imwrite(str(tmp_path / f"{index + 1}.PNG"), image)
    assert read_video_info(tmp_path).fps is None
    assert decode_frame_indices(read_frames(tmp_path)) == list(range(12))
    (tmp_path / "5.PNG").unlink()
    with pytest.raises(InputError, match=r"6\.PNG follows 4\.PNG"):
        read_video_info(shutil.copytree(tmp_path, tmp_path / "gap"))


def test_unreadable_video_and_invalid_frame_index_are_reported(tmp_path):
    (tmp_path / "text.mp4").write_text("not a video")
    with pytest.raises(InputError, match=r"text\.mp4"):
        read_video_info(tmp_path / "text.mp4")
    with pytest.raises(InputError, match="frames 0 to 4; frame 5"):
        read_frames(write_indexed_video(tmp_path / "a.mp4", 5), [5])


@pytest.mark.parametrize(
    ("arguments", "name"), [((5,), "path"), (("a.mp4", 5), "frames"), (("a", None, "9x9"), "size")]
)
def test_read_frames_rejects_wrong_argument_types(arguments, name):
    with pytest.raises(TypeError, match=f"`{name}` must be"):
        read_frames(*arguments)


def convert_bt601_to_bt709(rgb):
    """Return the colors that BT.709 gives for the YUV values that decord, assuming BT.601, converted to `rgb`."""

    def make_yuv_matrix(red_weight, blue_weight):
        luma = np.array([red_weight, 1 - red_weight - blue_weight, blue_weight])
        return np.stack([luma, (np.eye(3)[2] - luma) / (1 - blue_weight), (np.eye(3)[0] - luma) / (1 - red_weight)])

    conversion = np.linalg.inv(make_yuv_matrix(0.2126, 0.0722)) @ make_yuv_matrix(0.299, 0.114)
    return np.rint(rgb @ conversion.T.astype(np.float32)).clip(0, 255).astype(np.int16)


def test_real_clips_match_decord(samples):
    decord = pytest.importorskip("decord")
    paths = sorted(path for path in samples.rglob("*") if path.suffix.lower() in VIDEO_SUFFIXES)
    assert len(paths) > 10
    rng = np.random.default_rng(0)
    for path in paths:
        decord_reader, info = decord.VideoReader(str(path)), read_video_info(path)
        assert info.num_frames == len(decord_reader)
        # Decode sequentially, so that the result does not depend on decord's seeking.
        expected = np.stack(
            [decord_reader.next().asnumpy()[::4, ::4].copy() for _ in range(len(decord_reader))]
        ).astype(np.int16)
        with av.open(str(path)) as container:
            is_untagged = next(container.decode(video=0)).colorspace == 2
        if is_untagged and info.height > 576:
            expected = convert_bt601_to_bt709(expected)
        size, start = (info.height, info.width), rng.integers(len(decord_reader) - 8)
        random_indices = [len(decord_reader) - 1, *rng.integers(len(decord_reader), size=8), 0]
        reads = [(random_indices, read_frames(path, random_indices))]
        for indices in (
            range(start, start + 4),
            range(start + 4, start + 8, 2),
            rng.integers(len(decord_reader), size=2),
        ):
            reads.append((indices, load_frames(path, indices, size, size)))
        for indices, images in reads:
            for index, image in zip(indices, images[:, ::4, ::4], strict=True):
                errors = np.abs(expected[max(index - 2, 0) : index + 3] - image).mean(axis=(1, 2, 3))
                assert errors[min(index, 2)] == errors.min() < (1 if is_untagged else 0.5), (path.name, index)


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.avi", "libx264"), ("a.avi", "mpeg4")])
def test_cached_decoder_returns_identical_pixels_in_any_order(tmp_path, name, codec):
    path = encode_indexed_video(tmp_path / name, codec, range(70))
    expected = decode_sequentially(path)
    rng, last_index = np.random.default_rng(0), 0
    for _ in range(150):
        indices = (last_index + rng.integers(0, 5, rng.integers(1, 5)).cumsum()) % 70
        assert np.array_equal(load_frames(path, indices, (36, 64), (36, 64)), expected[indices])
        last_index = indices[-1]
    write_video(path.with_suffix(".new"), make_indexed_frames(70)[::-1], 25)
    path.with_suffix(".new").replace(path)
    assert decode_frame_indices(load_frames(path, [69], (36, 64), (36, 64))) == [0]


@pytest.mark.parametrize("source_size", [(720, 1280), (660, 1584), (1080, 1920), (481, 853)])
@pytest.mark.parametrize("size", [(224, 224), (64, 64), (500, 300)])
@pytest.mark.parametrize("suffix", [".jpg", ".bmp"])
def test_fast_image_loading_neither_shifts_nor_aliases(tmp_path, source_size, size, suffix):
    rows, columns = np.indices(source_size)
    waves = 128 + 50 * np.sin(rows * size[0] / source_size[0] / 4) + 50 * np.sin(columns * size[1] / source_size[1] / 4)
    waves += 25 * (columns % 2 * 2 - 1) * (columns > 400)
    cv2.imwrite(str(tmp_path / f"1{suffix}"), np.uint8(np.dstack([waves, waves, waves / 2])))
    approximate, exact = load_frames(tmp_path, [0], size, source_size), read_frames(tmp_path, [0], size)
    errors = np.abs(approximate.astype(int) - exact)
    assert errors[0, :, : size[1] * 380 // source_size[1]].mean() < 1  # a shift of 0.25 pixels gives 1.7
    assert errors.mean() < 5


def test_find_clips_derives_ids_and_rejects_duplicates(tmp_path):
    for directory in ("CAP-DATA/11/11/003380/images", "CAP-DATA/11/11/003380/maps", "night/b", "c/images", "c/seg"):
        (tmp_path / directory).mkdir(parents=True)
        for name in ("000001.jpg", "000002.jpg"):
            (tmp_path / directory / name).touch()
    for name in ("night/v1.2.MP4", "night/notes.txt", "night/._v1.2.MP4"):
        (tmp_path / name).touch()
    assert list(find_clips(tmp_path)) == ["11/003380", "c", "night/b", "night/v1.2"]
    assert derive_clip_id("take 1.5") == "take 1.5"
    (tmp_path / "night/v1.2.avi").touch()
    with pytest.raises(InputError, match="both be the clip"):
        find_clips(tmp_path)


def test_iter_frames_yields_the_requested_order(tmp_path):
    path = encode_indexed_video(tmp_path / "a.mp4", "libx264", range(70))
    for indices in ([0, 0, 0, 1, 40, 40, 69], [50, 3, 3, 51, 2], []):
        assert [decode_frame_indices(image[None])[0] for image in iter_frames(path, indices, (18, 48))] == indices
    with pytest.raises(InputError, match="frame 70"):
        iter_frames(path, [70])


def test_iter_frames_uses_constant_memory(tmp_path):
    path = write_indexed_video(tmp_path / "a.mp4", 120, size=(180, 320))
    read_video_info(path)
    tracemalloc.start()
    assert sum(1 for _ in iter_frames(path)) == 120
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * 180 * 320 * 3


@pytest.mark.parametrize("size", [(48, 64), (96, 128)])
@pytest.mark.parametrize(
    ("colorspace", "color_range", "red_weight", "blue_weight"),
    [(1, 1, 0.2126, 0.0722), (6, 1, 0.299, 0.114), (6, 2, 0.299, 0.114)],
)
def test_yuv_transcoding_preserves_colors(tmp_path, size, colorspace, color_range, red_weight, blue_weight):
    red, green, blue = color = (220, 30, 60)
    luma = red_weight * red + (1 - red_weight - blue_weight) * green + blue_weight * blue
    planes = np.array([luma, (blue - luma) / (2 - 2 * blue_weight), (red - luma) / (2 - 2 * red_weight)])
    planes = planes + (0, 128, 128) if color_range == 2 else planes * (219, 224, 224) / 255 + (16, 128, 128)  # noqa: RUF005
    image = np.repeat(planes.round().astype(np.uint8), [48 * 64, 24 * 32, 24 * 32]).reshape(72, 64)
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", 25, {"crf": "5"}, width=64, height=48)
        stream.codec_context.colorspace, stream.codec_context.color_range = colorspace, color_range
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(image, "yuv420p")), *stream.encode()])
    write_video(tmp_path / "b.mp4", iter_yuv(tmp_path / "a.mp4", None, size), 25, fast=True)
    assert np.abs(read_frames(tmp_path / "b.mp4").astype(int) - color).max() <= 6  # the wrong matrix gives 18


def test_intra_refresh_video_supports_random_access(tmp_path):
    noise, path = np.random.default_rng(0).integers(256, size=(64, 320, 3), dtype=np.uint8), tmp_path / "a.mp4"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 25, {"x264-params": "intra-refresh=1:keyint=12:scenecut=0"})
        stream.codec_context.width, stream.codec_context.height = 320, 64
        for shift in range(40):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(noise, shift, axis=1), "rgb24")))
        container.mux(stream.encode())
    for index, image in enumerate(decode_sequentially(path)):
        assert np.array_equal(read_frames(path, [index])[0], image)


def test_boolean_mask_is_rejected_as_frame_indices(tmp_path):
    with pytest.raises(InputError, match="not a mask"):
        read_frames(write_indexed_video(tmp_path / "a.mp4", 5), np.arange(5) > 2)


def test_non_utf8_tag_is_ignored_and_frame_rate_is_exact(tmp_path):
    write_video(path := tmp_path / "a.mp4", make_indexed_frames(3), Fraction(30000, 1001), metadata={"title": "caf??"})
    path.write_bytes(path.read_bytes().replace(b"caf??", "cafés".encode("cp1252")))
    info = read_video_info(path)
    assert (info.num_frames, info.fps, type(info.fps)) == (3, Fraction(30000, 1001), Fraction)


def test_unsupported_codec_is_reported(tmp_path):
    write_avi(path := tmp_path / "a.avi", make_indexed_frames(3))
    path.write_bytes(path.read_bytes().replace(b"FMP4", b"CCTV").replace(b"\0\0\1", b"\7\7\7"))
    with pytest.raises(InputError, match=r"a\.avi is in a codec that cannot be decoded"):
        read_video_info(path)
