"""Videos that continue given frames or chain several windows, with tiny mask-conditioned models."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import vidsyn
from drivegaze import InputError
from drivegaze.formats.generated_videos import write_png_sequence
from drivegaze.formats.manifest import read_manifest
from drivegaze.importers import import_dataset
from drivegaze.video import read_frames, read_video_info
from helpers.masked_generation import SOURCE_SIZE, get_model_arguments, write_sources
from helpers.tiny_models import MASKED_BACKBONES
from vidsyn.generation.chaining import plan_windows
from vidsyn.generation.model import VideoModel
from vidsyn_eval.inputs.videos import find_videos

BOX = (0.25, 0.25, 0.75, 0.75)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("sources"))


@pytest.fixture
def unet(tiny):
    return get_model_arguments(tiny("masked-unet3d"))


@pytest.fixture(params=MASKED_BACKBONES)
def model(request, tiny):
    return get_model_arguments(tiny(request.param))


@pytest.fixture
def calls(monkeypatch):
    """The (input, result) of each generated window."""
    pairs, generate_batch = [], VideoModel.generate_batch

    def record_call(self, inputs, *arguments):
        pairs.extend(zip(inputs, results := generate_batch(self, inputs, *arguments), strict=True))
        return results

    monkeypatch.setattr(VideoModel, "generate_batch", record_call)
    return pairs


@given(st.integers(2, 40), st.integers(0, 300), st.data())
def test_windows_cover_every_frame_once(window_length, extra_count, data):
    overlap = data.draw(st.integers(1, window_length - 1))
    frames = range(window_length + extra_count)
    spans = plan_windows(len(frames), window_length, overlap)
    assert [frame for span in spans for frame in frames[span.frames][span.overlap :]] == list(frames)
    assert all(len(frames[span.frames]) == window_length for span in spans)
    assert all(overlap <= span.overlap < window_length for span in spans[1:])
    assert len(spans) == 1 + -(-extra_count // (window_length - overlap))


def test_chained_edit_keeps_the_source_and_continues_previous_windows(model, sources, tmp_path, calls):
    options = {"prompt": "a car", "box": BOX, "seconds": 0.7, "lossless": True, "preview": True}
    (entry,) = vidsyn.edit(source=sources / "a", out=tmp_path, **options, **model)
    frames, source = read_frames(tmp_path / entry.lossless), read_frames(sources / "a", entry.source_frames)
    is_edited = read_frames(tmp_path / entry.region.masks)[..., 0] > 0
    assert entry.source_frames == list(range(9, 30)) and len(calls) > 2
    assert read_video_info(tmp_path / "a.mp4").num_frames == len(read_frames(tmp_path / "previews/a.mp4")) == 21
    assert np.array_equal(frames[~is_edited], source[~is_edited]) and (frames != source).any(axis=(1, 2, 3)).all()
    assert len({item.seed for item, _ in calls}) == len(calls) and calls[0][0].context is None
    stop = len(calls[0][1].frames)
    for item, result in calls[1:]:
        start, stop = stop - len(item.context), stop - len(item.context) + len(result.frames)
        assert np.array_equal(item.context, frames[start : start + len(item.context)])
        assert np.array_equal(result.frames, frames[start:stop])
    assert stop == 21


@pytest.mark.parametrize("editor", ["local", "noise", "invert"])
def test_context_frames_condition_the_generated_frames(model, sources, tmp_path, calls, editor):
    options = {"box": BOX} if editor == "local" else {"editor": editor}
    vidsyn.edit(source=sources / "a", out=tmp_path, prompt="a car", seconds=0.4, **options, **model)
    (item, result), loaded = calls[-1], vidsyn.load(**model, editor=editor)
    assert np.array_equal(loaded.generate_batch([item])[0].frames, result.frames)
    item.context[:] = 255 - item.context
    assert not np.array_equal(loaded.generate_batch([item])[0].frames[-1], result.frames[-1])


def test_boxes_and_masks_follow_their_frames_through_a_chain(unet, sources, tmp_path):
    rows = "".join(f"{frame},{frame / 50},0.4,{frame / 50 + 0.2},0.7\n" for frame in range(30))
    (tmp_path / "boxes.csv").write_text(f"frame,x0,y0,x1,y1\n{rows}")
    options = {"source": sources / "a", "prompt": "an animal", "seconds": 0.6, **unet}
    vidsyn.edit(out=tmp_path / "boxes", box=tmp_path / "boxes.csv", **options)
    masks = read_frames(tmp_path / "boxes/masks/a")[..., 0] > 0
    centers = [np.flatnonzero(mask.any(axis=0)).mean() / SOURCE_SIZE[1] for mask in masks]
    np.testing.assert_allclose(centers, np.arange(12, 30) / 50 + 0.1, atol=0.04)
    vidsyn.edit(out=tmp_path / "masks", mask=tmp_path / "boxes/masks/a", **options)
    assert np.array_equal(read_frames(tmp_path / "masks/masks/a")[..., 0] > 0, masks)


def test_windows_without_a_region_copy_the_source(unet, sources, tmp_path, calls):
    masks = np.zeros((30, *SOURCE_SIZE), np.uint8)
    options = {"source": sources / "a", "prompt": "a car", "mask": tmp_path / "masks", "seconds": 0.5, **unet}
    write_png_sequence(tmp_path / "masks", masks)
    with pytest.raises(InputError, match="No source could be used"):
        vidsyn.edit(out=tmp_path / "out", **options)
    masks[23, 10:30, 10:30] = 255
    write_png_sequence(tmp_path / "masks", masks)
    (entry,) = vidsyn.edit(out=tmp_path / "out", lossless=True, **options)
    is_changed = read_frames(tmp_path / "out" / entry.lossless) != read_frames(sources / "a", range(15, 30))
    assert np.flatnonzero(is_changed.any(axis=(1, 2, 3))).tolist() == [8] and len(calls) == 1


def test_t2v_starts_from_the_center_of_an_image(model, tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (32, 68, 3), np.uint8)
    Image.fromarray(image).save(path := tmp_path / "first.png")
    options = {"out": tmp_path / "out", "prompt": "a car", "seconds": 0.5, "lossless": True, **model}
    (entry,) = vidsyn.t2v(image=path, **options)
    frames = read_frames(tmp_path / "out" / entry.lossless)
    assert frames.shape == (15, 32, 48, 3) and np.array_equal(frames[0], image[:, 10:58])
    assert not np.array_equal(frames[1], frames[0])
    Image.fromarray(~image).save(path)
    with pytest.raises(InputError, match=r"another prompt, model or setting: 0000\.mp4 \(image\)"):
        vidsyn.t2v(image=path, **options)


def test_continuation_starts_with_the_last_source_frames(model, sources, tmp_path):
    model["overrides"] |= {"sampling.context_frames": 2}
    options = {"prompt": "the ego-car hits a car", "continuation": True, "detector": "synthetic", "seconds": 0.5}
    (entry,) = vidsyn.n2a(source=sources / "a", out=tmp_path, lossless=True, preview=True, **options, **model)
    frames = read_frames(tmp_path / entry.lossless)
    assert frames.shape == (15, *SOURCE_SIZE, 3) and np.array_equal(frames[:2], read_frames(sources / "a", [28, 29]))
    assert (entry.context_frames, entry.source_frames, entry.verified) == ([28, 29], None, False)
    normal = read_frames(tmp_path / entry.normal).astype(int)
    assert len(normal) == 15 and np.abs(normal[:2] - read_frames(sources / "a", [15, 16])).mean() < 6
    assert find_videos(tmp_path, None, 4)[0].metadata.source is None
    with pytest.raises(InputError, match=r"a\.mp4 \(settings\)"):
        vidsyn.n2a(source=sources / "a", out=tmp_path, lossless=True, geometry={"fov": 60}, **options, **model)
    assert import_dataset("n2a", tmp_path, tmp_path / "pairs", unverified=True, workers=1).frame_count == 2 * 15


def test_interrupted_chains_resume_to_the_same_files(unet, sources, tmp_path, monkeypatch, calls):
    options = {"source": sources, "prompt": "a car", "box": BOX, "seconds": 0.33, **unet}
    expected = vidsyn.edit(out=tmp_path / "complete", **options)
    generate_batch, out = VideoModel.generate_batch, tmp_path / "resumed"
    calls.clear()

    def interrupt_second_video(self, inputs):
        if len(calls) == 5:
            raise KeyboardInterrupt
        return generate_batch(self, inputs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(VideoModel, "generate_batch", interrupt_second_video)
        vidsyn.edit(out=out, **options)
    assert [path.name for path in out.glob("*.mp4")] == [entry.video for entry in read_manifest(out)] == ["a.mp4"]
    assert vidsyn.edit(out=out, **options) == expected and len(calls) == 5 + 3
    assert (out / "b.mp4").read_bytes() == (tmp_path / "complete/b.mp4").read_bytes()
    with pytest.raises(InputError, match="another prompt, model or setting"):
        vidsyn.edit(out=out, **options | {"seconds": 0.5})


def test_batch_may_mix_videos_with_different_window_counts(unet, tmp_path):
    slow_sources = write_sources(tmp_path / "sources", fps_by_name={"fast.mp4": 30, "slow.mp4": 12})
    vidsyn.n2a(source=slow_sources, out=tmp_path / "out", prompt="a car", box=BOX, seconds=0.5, batch_size=2, **unet)
    names = ("fast", "slow", "normal_clips/fast", "normal_clips/slow")
    assert [read_video_info(tmp_path / f"out/{name}.mp4").num_frames for name in names] == [15, 6, 15, 6]


@pytest.mark.parametrize(
    ("options", "name"),
    [({"seconds": 1}, "--seconds"), ({"insert": "car"}, "--insert"), ({"continuation": True}, "--continue")],
)
def test_backbone_without_mask_conditioning_is_rejected(sources, tmp_path, options, name):
    with pytest.raises(InputError, match=f"{name} needs a model with mask conditioning, which model.backbone 'wan'"):
        vidsyn.n2a("wan", sources, tmp_path / "out", prompt="a car", **options)
