"""Loading and running the evaluation models, on tiny checkpoints."""

import json
import shutil

import numpy as np
import open_clip
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from drivegaze.utils.errors import InputError
from helpers.evaluation_fixtures import make_panning_video
from vidsyn_eval import Settings
from vidsyn_eval.models import cpu_optimizations, i3d
from vidsyn_eval.models.clip import CLIPEncoder
from vidsyn_eval.models.dinov2 import DINOv2Encoder
from vidsyn_eval.scorers.registry import open_detector


def detect_regions(detector, frames, *phrases):
    return detector.select_regions(
        *phrases, *(detector.detect(frames, detector.build_query(phrase)) for phrase in phrases)
    )


def test_i3d_input_is_ordered_rgb_from_minus_one_to_one(tiny_i3d):
    video = np.zeros((9, 20, 30, 3), np.uint8)
    video[0], video[-1] = (255, 0, 51), (0, 255, 204)
    features = i3d.I3D(Settings(feature_weights=tiny_i3d))([video, video[::-1]])
    np.testing.assert_allclose(features, [[1, -1, -0.6, -1, 1, 0.6], [-1, 1, 0.6, 1, -1, -0.6]], atol=1e-5)


@pytest.mark.parametrize("downloaded", [False, True])
def test_i3d_hash_mismatch_is_rejected_before_loading(tmp_path, monkeypatch, downloaded):
    (path := tmp_path / "other.pt").write_bytes(b"another program")
    monkeypatch.setattr(i3d, "hf_hub_download", lambda *_: str(path))
    monkeypatch.setattr(i3d, "load_torchscript", lambda *_, **__: pytest.fail("The file was loaded."))
    with pytest.raises(InputError, match=r"other.pt is not FVD's .* expected bec6519f"):
        i3d.I3D(Settings(feature_weights=None if downloaded else str(path)))


def test_download_failure_names_model_and_option(monkeypatch):
    def raise_connection_error(*_):
        raise ConnectionError("no network")

    monkeypatch.setattr(i3d, "hf_hub_download", raise_connection_error)
    with pytest.raises(InputError, match=r"i3d_torchscript.pt cannot be loaded: no network\n.*--feature-weights"):
        i3d.I3D(Settings())


def test_transformers_clip_equals_upstream_pipeline(tiny_clip):
    frames, prompts = make_panning_video(0, 3, (40, 60)), ["a car", "a very long prompt " * 30]
    processor, model = (
        loader.from_pretrained(tiny_clip) for loader in (transformers.CLIPProcessor, transformers.CLIPModel)
    )
    stretched = [Image.fromarray(frame).resize((32, 32), Image.BICUBIC) for frame in frames]
    inputs = processor(text=prompts, images=stretched, padding=True, truncation=True, max_length=77)
    expected = model(**inputs.convert_to_tensors("pt"))
    clip = CLIPEncoder(Settings(clip_model=tiny_clip, batch_size=2))
    for actual, reference in (
        (clip.encode_frames([frames])[0], expected.image_embeds),
        (clip.encode_texts(prompts), expected.text_embeds),
    ):
        np.testing.assert_allclose(
            actual / np.linalg.norm(actual, axis=1, keepdims=True), reference.detach(), atol=1e-3
        )


def test_open_clip_loads_only_complete_safetensors_file(tmp_path):
    sizes = {"vision_cfg": {"image_size": 32, "patch_size": 8, "width": 64, "layers": 1}}
    config = sizes | {"embed_dim": 8, "text_cfg": {"width": 8, "heads": 1, "layers": 1}}
    (tmp_path / "tiny-clip.json").write_text(json.dumps(config))
    open_clip.add_model_config(tmp_path / "tiny-clip.json")
    torch.manual_seed(0)
    model, _, transform = open_clip.create_model_and_transforms("tiny-clip")
    weights = model.eval().state_dict()
    save_file(weights, tmp_path / "complete.safetensors")
    save_file(
        {key: tensor for key, tensor in weights.items() if key != "visual.proj"}, tmp_path / "partial.safetensors"
    )
    torch.save(weights, tmp_path / "pickle.pt")
    frames = make_panning_video(0, 3, (40, 64))
    stretched = [Image.fromarray(frame).resize((32, 32), Image.BICUBIC) for frame in frames]
    expected = model.encode_image(torch.stack(list(map(transform, stretched)))).detach()
    actual = CLIPEncoder(Settings(clip_model=f"tiny-clip:{tmp_path}/complete.safetensors")).encode_frames([frames])[0]
    np.testing.assert_allclose(actual, expected, atol=0.01)
    for name in "partial.safetensors", "pickle.pt", "absent.safetensors":
        with pytest.raises(InputError, match=f"{name} cannot be loaded"):
            CLIPEncoder(Settings(clip_model=f"tiny-clip:{tmp_path}/{name}")).encode_frames([frames])


@pytest.mark.parametrize(
    ("fault", "message"),
    [("missing key", "is missing layernorm.weight"), ("pickle", "cannot be loaded"), ("nan", "not finite")],
)
def test_corrupt_checkpoint_raises(tiny_dinov2, tmp_path, fault, message):
    file = shutil.copytree(tiny_dinov2, tmp_path / "model") / "model.safetensors"
    weights = {key: tensor.clone() for key, tensor in load_file(file).items()}
    file.unlink()
    if fault == "pickle":
        torch.save(weights, file.with_name("pytorch_model.bin"))
    else:
        nan_weight = weights.pop("layernorm.weight") * np.nan
        save_file(weights | ({"layernorm.weight": nan_weight} if fault == "nan" else {}), file)
    with pytest.raises(InputError, match=f"{file.parent} .*{message}"):
        DINOv2Encoder(Settings(feature_weights=str(file.parent)))([make_panning_video(0)])


def test_wrong_model_type_is_rejected(tiny_clip, tiny_dinov2):
    with pytest.raises(InputError, match="model_type is clip, expected dinov2"):
        DINOv2Encoder(Settings(feature_weights=tiny_clip))([make_panning_video(0)])
    with pytest.raises(InputError, match="a dinov2 model, not GroundingDINO"):
        open_detector(Settings(detector=tiny_dinov2))
    with pytest.raises(InputError, match="cannot be loaded"):
        CLIPEncoder(Settings(clip_model=tiny_dinov2)).encode_texts(["a car"])


@pytest.mark.parametrize("device", ["gpu", "cuda:99"])
def test_invalid_device_is_named_in_error(tiny_dinov2, device):
    with pytest.raises(InputError, match=f"--device {device} cannot be used"):
        DINOv2Encoder(Settings(features="dinov2", feature_weights=tiny_dinov2, device=device))


def test_grounding_dino_equals_upstream_pipeline(tiny_grounding_dino, monkeypatch):
    monkeypatch.setattr(cpu_optimizations, "_MIN_MULTIPLICATION_COUNT", 0)
    frames = make_panning_video(0, 3, (32, 48))
    processor = transformers.AutoProcessor.from_pretrained(tiny_grounding_dino)
    model = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(tiny_grounding_dino)

    @torch.no_grad()
    def detect_upstream(frame, phrase):
        outputs = model(**processor(images=Image.fromarray(frame), text=[[phrase]], return_tensors="pt"))
        return processor.post_process_grounded_object_detection(outputs, threshold=0.35)[0]

    detector = open_detector(Settings(detector=tiny_grounding_dino, batch_size=16))
    for frame, actual in zip(
        frames, detect_regions(detector, frames, "Ego-car hits a cyclist", "cyclist"), strict=True
    ):
        clause, entity = detect_upstream(frame, "ego-car hits a cyclist"), detect_upstream(frame, "cyclist")
        np.testing.assert_allclose(actual.paper, clause["boxes"], atol=1e-4)
        np.testing.assert_allclose(actual.strict[0], entity["boxes"][entity["scores"].argmax()], atol=1e-4)
    with pytest.raises(InputError, match="cannot read '行人'"):
        detector.check_phrases("ego-car hits a cyclist", "行人")


@pytest.mark.parametrize("backbone", ["transformers", "timm"])
def test_cpu_optimizations_preserve_detr_outputs(tiny_detr, monkeypatch, backbone):
    config = transformers.DetrConfig.from_pretrained(tiny_detr)
    if backbone == "timm":
        config.backbone_config = transformers.TimmBackboneConfig(backbone="resnet26", out_indices=[1])
    torch.manual_seed(0)
    model, pixels = transformers.DetrForObjectDetection(config).eval(), torch.randn(2, 3, 64, 96)
    norms = [layer for layer in model.modules() if "FrozenBatchNorm" in type(layer).__name__]
    for buffer in (buffer for norm in norms for buffer in norm.buffers()):
        buffer.uniform_(0.5, 1.5)
    with torch.inference_mode():
        expected = model(pixels)
    monkeypatch.setattr(cpu_optimizations, "_MIN_MULTIPLICATION_COUNT", 0)
    cpu_optimizations.fold_frozen_norms(model)
    with torch.inference_mode(), cpu_optimizations.enable_onednn_kernels(torch.device("cpu")):
        actual = model(pixels)
    assert norms and not set(norms) & set(model.modules())
    for key in "encoder_last_hidden_state", "logits", "pred_boxes":
        torch.testing.assert_close(actual[key], expected[key], atol=1e-4, rtol=1e-4)


def test_class_detector_returns_only_named_categories(tiny_detr, tmp_path):
    directory = shutil.copytree(tiny_detr, tmp_path / "car-detector")
    model = transformers.DetrForObjectDetection.from_pretrained(tiny_detr)
    model.class_labels_classifier.bias.data[2] = 30
    model.save_pretrained(directory)
    detector = open_detector(Settings(detector=str(directory)))

    def count_boxes(clause, entity):
        return [len(boxes) for boxes in detect_regions(detector, make_panning_video(0, 1), clause, entity)[0]]

    assert count_boxes("ego-car hits a taxi", "vehicle") == [6, 1]
    assert count_boxes("a car hits a dog", "dog") == [6, 0]
    assert count_boxes("ego-car hits a pedestrian", "pedestrian") == [0, 0]
    assert count_boxes("ego-car hits a pedestrian", "car") == [0, 1]
    assert count_boxes("ego-car crashes", "car") == [6, 1]
    with pytest.raises(InputError, match="no class for 'truck'"):
        detector.check_phrases("ego-car hits a truck", "truck")


@pytest.mark.parametrize(
    ("size", "detector_size", "expected"),
    [
        ((16, 16), None, (64, 64)),
        ((200, 300), None, (96, 144)),
        ((100, 400), None, (40, 160)),
        ((9, 16), 90, (90, 160)),
    ],
)
def test_detector_input_size(tiny_detr, size, detector_size, expected):
    assert open_detector(Settings(detector=tiny_detr, detector_size=detector_size)).get_input_size(size) == expected
