"""Inversion and local edits, on arrays and on files."""

import shutil

import av
import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from typer.testing import CliRunner

import drivegaze
import vidsyn
from drivegaze import InputError
from drivegaze.formats.manifest import read_manifest
from drivegaze.video import read_frames, read_metadata, read_video_info, write_video
from vidsyn.cli import app
from vidsyn.generation import regions
from vidsyn.settings import load_preset

PROMPT = "the ego-car hits a car"


def create_smooth_frames(count, size, seed=0):
    blocks = np.random.default_rng(seed).integers(40, 216, (count, 3, 4, 3), np.uint8)
    return np.stack([cv2.resize(frame, size[::-1]) for frame in blocks])


@pytest.fixture(scope="module")
def model(trained):
    return vidsyn.load(trained, device="cpu")


def test_backbone_supports_inversion_and_local_edits(tiny_backbone):
    model = vidsyn.load(tiny_backbone.run(), device="cpu", overrides={"sampling.region_draws": 1})
    source = create_smooth_frames(model.settings.video.frames, (32, 48))
    # A VAE with random weights cannot reproduce the source, so the reference is its reconstruction.
    reconstruction = np.int16(model.autoencoder.decode(model.autoencoder.compute_moments(source)[:, 0].transpose(0, 1)))
    noised, inverted = (
        model.edit(source, source_prompt=PROMPT, editor=editor).frames for editor in ("noise", "invert")
    )
    assert np.abs(inverted - reconstruction).max() <= 1 and np.abs(noised - reconstruction).max() > 5
    large_source = create_smooth_frames(len(source), (45, 71))
    edit = model.edit(large_source, PROMPT, swap="car:truck", editor="local", preset="fast", steps=4)
    assert edit.prompt == "the ego-car hits a truck" and 0 < edit.region.mean() < 1
    assert np.array_equal(edit.frames[~edit.region], large_source[~edit.region]) and (edit.frames != large_source).any()


@pytest.mark.parametrize("size", [(45, 71), (7, 3)])
@pytest.mark.parametrize("region_editor", ["noise", "invert"])
def test_pixels_outside_mask_equal_source(model, size, region_editor):
    rng = np.random.default_rng(0)
    source, mask = rng.integers(0, 256, (4, *size, 3), np.uint8), rng.random((4, *size)) < 0.3
    original, mask[1] = source.copy(), False
    edit = model.edit(source, "a truck", mask=mask, overrides={"sampling.region_editor": region_editor})
    assert np.array_equal((edit.frames != source).any(axis=3), mask) and np.array_equal(edit.masks > 0, mask)
    assert np.array_equal(source, original)


def test_box_is_edited_in_position_with_inward_feathering(model):
    source = create_smooth_frames(4, (32, 48))
    boxes = [[0.25, 0.5, 0.75, 1], [np.nan] * 4, [0, 0, 0.5, 0.5], [0, 0, 1, 1]]
    edit = model.edit(source, "a truck", box=boxes, overrides={"sampling.region_feather": 0.125})
    assert edit.region.sum(axis=(1, 2)).tolist() == [16 * 24, 0, 16 * 24, 32 * 48] and edit.region[0, 16:, 12:36].all()
    assert edit.masks[0, -1, 11:17].tolist() == [0, 64, 128, 192, 255, 255] and (edit.masks[3] == 255).all()
    assert np.array_equal(edit.frames[edit.masks == 255], edit.model_output[edit.masks == 255])
    assert np.abs(edit.frames[0, -1, 13] - np.mean([edit.model_output, source], axis=0)[0, -1, 13]).max() <= 1


@given(st.integers(0, 8), st.integers(0, 44), st.integers(0, 70))
def test_masked_pixel_marks_its_latents(frame, row, column):
    region = np.zeros((9, 45, 71), bool)
    region[frame, row, column] = True
    for latent_frames, expected in ((9, frame), (3, [0, 1, 1, 1, 1, 2, 2, 2, 2][frame])):
        latent_mask = regions.downsample_region(region, (latent_frames, 4, 6))
        assert (
            latent_mask[expected, row * 4 // 45, column * 6 // 71]
            and latent_mask.sum() == latent_mask[expected].sum() <= 4
        )


def test_gaze_region_surrounds_peak_and_fills_empty_frames():
    rows, columns = np.mgrid[:100, :200]
    distance, gaze = np.hypot(rows - 40, columns - 150), np.zeros((3, 100, 200))
    gaze[0] = 9 * 0.5 ** ((distance / 10) ** 2)
    region = regions.RegionBuilder(gaze.shape, load_preset("paper").sampling).build_from_gaze(gaze)
    assert region[:, distance < 34].all() and not region[:, distance > 36].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": np.zeros((5, 8, 8, 3), np.uint8)}, r"uint8 \(4, height"),
        ({"frames": np.zeros((4, 8, 8, 3))}, "float64"),
        ({"box": [10, 10, 30, 30]}, "fractions"),
        ({"mask": np.ones((3, 8, 8))}, r"\(4, height, width\)"),
        ({"gaze": np.zeros((8, 8))}, "no frame"),
        ({"box": [0, 0, 1, 1], "mask": [[1]]}, "only one"),
        ({"box": [0, 0, 1, 1], "editor": "noise"}, "needs --editor local"),
        ({"editor": "local"}, "finds no region"),
        ({"editor": "local", "prompt": "The ego-car  hits a car "}, "finds no region"),
        ({"mask": np.zeros((8, 8))}, "empty in every frame"),
        ({"swap": "bus:car"}, "names no bus"),
        ({"overrides": {"video.width": 64}}, "vidsyn.load"),
    ],
)
def test_invalid_edit_arguments_raise(model, options, message):
    with pytest.raises(InputError, match=message):
        model.edit(**{"frames": create_smooth_frames(4, (8, 8)), "source_prompt": PROMPT} | options)


def test_wrong_argument_types_raise(model, tmp_path):
    for call, message in (
        (lambda: vidsyn.load("miniature", steps="4"), "`steps` must be an integer or None, got str '4'"),
        (lambda: vidsyn.edit("miniature", tmp_path, tmp_path, protocol=True, seed=None), "`seed` must be an integer"),
        (lambda: vidsyn.n2a("miniature", tmp_path, tmp_path, overrides=["a=1"]), "`overrides` must be a mapping"),
        (lambda: vidsyn.t2v("miniature", tmp_path, samples=1.5), "`samples` must be an integer"),
        (lambda: vidsyn.t2v("miniature", tmp_path, prompt=["a"]), "`prompt` must be a string"),
        (lambda: vidsyn.track(tmp_path, "car", frames="8"), "`frames` must be an integer"),
        (lambda: model.t2v("a", guidance="high"), "`guidance` must be a number"),
    ):
        with pytest.raises(InputError, match=message):
            call()


def test_odd_sized_source_is_preserved_in_output_files(trained, tmp_path):
    source, output_directory = create_smooth_frames(4, (91, 143)), tmp_path / "out"
    (frame_directory := tmp_path / "in/Masks/a").mkdir(parents=True)
    for index, image in enumerate(source):
        Image.fromarray(image).save(frame_directory / f"{index}.png")
    mask = np.zeros((91, 143), np.uint8)
    mask[20:50, 100:] = 1
    cv2.imwrite(str(tmp_path / "mask.png"), mask)
    command = [
        "edit",
        trained,
        tmp_path / "in",
        "--out",
        output_directory,
        "--source-prompt",
        PROMPT,
        "--swap",
        "vehicle:lorry",
    ]
    command = [*map(str, command), "--mask", str(tmp_path / "mask.png"), "--lossless"]
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0
    (entry,) = read_manifest(output_directory)
    assert (entry.video, entry.editor, entry.region.origin, entry.group) == ("%4Dasks/a.mp4", "local", "mask", "V2T")
    lossless_frames, is_unmasked = read_frames(output_directory / entry.lossless), mask == 0
    assert (
        np.array_equal(lossless_frames[:, is_unmasked], source[:, is_unmasked])
        and (lossless_frames != source)[:, ~is_unmasked].mean() > 0.9
    )
    assert (read_frames(output_directory / entry.region.masks)[..., 0].astype(bool) == ~is_unmasked).all()
    mp4_frames = read_frames(output_directory / entry.video)
    assert (
        mp4_frames.shape == (4, 92, 144, 3)
        and np.abs(np.int16(mp4_frames[:, :91, :143]) - source)[:, is_unmasked].mean() < 2
    )
    with av.open(output_directory / entry.video) as file:
        assert (file.streams.video[0].profile, file.streams.video[0].codec_context.pix_fmt) == ("High", "yuv420p")

    mtime_ns = (output_directory / entry.video).stat().st_mtime_ns
    CliRunner().invoke(app, [*command, "--preview"], catch_exceptions=False)
    assert (output_directory / entry.video).stat().st_mtime_ns == mtime_ns
    preview_frames = read_frames(output_directory / "previews" / entry.video)
    for left, expected, unrelated in ((0, source, lossless_frames), (388, lossless_frames, source)):
        panel = cv2.resize(preview_frames[2, :244, left : left + 384], (143, 91), interpolation=cv2.INTER_AREA)
        expected_error, unrelated_error = (
            np.abs(np.int16(panel) - video[2])[~is_unmasked].mean() for video in (expected, unrelated)
        )
        assert expected_error < unrelated_error / 2
    assert all("Synthetic" in read_metadata(path)["comment"] for path in output_directory.rglob("*.mp4"))
    assert all("Synthetic" in Image.open(path).info["Comment"] for path in output_directory.rglob("*.png"))
    cv2.imwrite(str(tmp_path / "mask.png"), 1 - mask)
    assert "another prompt" in str(CliRunner().invoke(app, command).exception)
    (output_directory / entry.video).unlink()
    CliRunner().invoke(app, command, catch_exceptions=False)
    assert (output_directory / entry.video).exists() and not (output_directory / "previews" / entry.video).exists()


def test_regions_are_read_from_tables_directories_and_gaze(study, trained, tmp_path, capsys):
    def generate_masks(name, **region):
        entries = vidsyn.edit(trained, study / "dataset", tmp_path / name, prompt="x", split="all", steps=1, **region)
        return {entry.clip_id: read_frames(tmp_path / name / entry.region.masks)[..., 0] > 0 for entry in entries}

    rows = ["Clip_ID;frame;causal;x0;y0;x1;y1", "bus;6;1;0;0;0,5;0,5", "bus;7;0;0;0;1;1", "car.mp4;;;0,5;0;1;1"]
    (tmp_path / "boxes.csv").write_text("\n".join(rows))
    box_masks = generate_masks("boxes", box=tmp_path / "boxes.csv")
    area_fractions = {"bus": [0, 0.25, 0, 0], "car": [0.5] * 4}
    assert {name: mask.mean(axis=(1, 2)).tolist() for name, mask in box_masks.items()} == area_fractions
    assert "Skipped sources (4): cyclist (--box has no box" in capsys.readouterr().err

    shutil.copytree(tmp_path / "boxes/masks/bus", tmp_path / "mask_inputs/bus")
    cv2.imwrite(str(tmp_path / "mask_inputs/car.png"), np.uint8([[0, 255]]))
    mask_video = np.zeros((12, 48, 64, 3), np.uint8)
    mask_video[8, :16] = 255
    write_video(tmp_path / "mask_inputs/truck.mp4", mask_video, 30)
    reloaded_masks = generate_masks("reloaded", mask=tmp_path / "mask_inputs")
    assert reloaded_masks.pop("truck").mean(axis=(1, 2)).tolist() == [0, 0, 0, 1 / 3]
    assert reloaded_masks.keys() == box_masks.keys() and all(
        np.array_equal(reloaded_masks[name], box_masks[name]) for name in box_masks
    )

    gaze_mask, maps = (
        generate_masks("gaze", gaze=True, limit=1)["bus"],
        drivegaze.open(study / "dataset")["bus"].maps(range(5, 9)),
    )
    assert maps.any() and gaze_mask[maps > 127].all() and gaze_mask.mean() < 0.7
    assert read_video_info(tmp_path / "gaze/bus.mp4").width == 64
