"""Loading of backbones and encoders, their hook points, and their errors."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import torch
from diffusers import UNet2DConditionModel, UNet3DConditionModel
from safetensors.torch import load_file, save_file

from drivegaze import InputError
from vidsyn.backbones import load_backbone
from vidsyn.backbones.unet3d import inflate_unet
from vidsyn.encoders.text import ClipTextEncoder, TextEmbeddings
from vidsyn.encoders.vision import ClipFrameEncoder, load_clip
from vidsyn.settings import ClipSettings, load_preset, parse_assignment


@torch.no_grad()
def test_pretrained_temporal_weights_are_preserved_and_receive_lora(preset, tmp_path):
    settings = load_preset(preset)
    shutil.copytree(settings.model.pretrained, tmp_path / "video")
    upstream = UNet3DConditionModel.from_config(load_backbone(settings).denoiser.config).eval()
    upstream.save_pretrained(tmp_path / "video/unet")
    backbone = load_backbone(settings.apply_overrides({"model.pretrained": str(tmp_path / "video")}))
    *inputs, text = torch.randn(1, 4, 3, 4, 6), torch.tensor([300]), torch.randn(1, 77, 16)
    assert torch.allclose(backbone(*inputs, TextEmbeddings(text, None)), upstream(*inputs, text).sample, atol=1e-5)
    assert all(".lora_" in name for name in backbone.get_stage_parameters(0))
    assert any("temp_attentions" in name for name in backbone.get_stage_parameters(0))


def create_inputs(backbone):
    shape = (2, *backbone.load_autoencoder().get_latent_shape(backbone.settings.video))
    return torch.randn(shape), torch.tensor([300, 300]), backbone.load_text_encoder().encode(["ice", "fog"])


@torch.no_grad()
def test_hook_points_are_in_execution_order_and_outside_blocks(tiny_backbone):
    backbone, called_modules = load_backbone(tiny_backbone.settings), []
    hook_points, inputs = backbone.get_hook_points(), create_inputs(backbone)
    for point in hook_points:
        point.module.register_forward_hook(lambda module, *_: called_modules.append(module))
    with backbone.capture_features(hook_points, inputs[0].shape) as features:
        backbone(*inputs)
    assert called_modules == [point.module for point in hook_points]
    assert [feature.shape[:2] for feature in features] == [
        (2 * inputs[0].shape[2], point.channels) for point in hook_points
    ]
    assert [point.part for point in hook_points] == sorted(point.part for point in hook_points) and hook_points[
        0
    ].part != hook_points[-1].part
    nested_modules = {
        module for block in backbone.get_blocks() for child in block.children() for module in child.modules()
    }
    assert not nested_modules & {*called_modules, *backbone.get_blocks()} and set(called_modules) <= set(
        backbone.get_blocks()
    )


@torch.no_grad()
def test_hook_features_preserve_sample_frame_and_position(tiny_backbone):
    backbone = load_backbone(tiny_backbone.settings)
    assert torch.float64 not in {buffer.dtype for buffer in backbone.buffers()}, "MPS does not support float64"
    latents, *other_inputs = create_inputs(backbone)
    perturbed = latents.clone()
    perturbed[1, :, 1, 2:4, 2:4] += 5 * torch.randn_like(perturbed[1, :, 1, 2:4, 2:4])
    with backbone.capture_features(backbone.get_hook_points()[:1], latents.shape) as features:
        backbone(latents, *other_inputs)
        backbone(perturbed, *other_inputs)
    change = (features[1] - features[0]).norm(dim=1).unflatten(0, (2, -1))
    sample, frame, row, column = np.unravel_index(change.argmax().item(), change.shape)
    step = 4 // change.shape[2]
    assert (sample, frame, row * step // 2, column * step // 2) == (1, 1, 1, 1)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("wan", {"video.frames": 16}, "multiple of 4 plus 1, such as 17"),
        ("cogvideox", {"video.frames": 13}, "multiple of 8 plus 1, such as 17"),
        ("latte", {"video.height": 56}, "multiples of 16"),
        ("unet-motion", {"video.frames": 33}, "32 positions"),
        ("wan", {"model.backbone": "cogvideox"}, "contains a WanTransformer3DModel"),
        ("wan", {"model.backbone": "unet3d"}, "--preset of its architecture"),
        ("unet-motion", {"model.backbone": "unet3d"}, "--preset tune-a-video"),
        ("latte", {"model.pretrained": ""}, "not trained from scratch"),
    ],
)
def test_backbone_rejects_unsupported_settings(tiny, name, change, message):
    with pytest.raises(InputError, match=message):
        load_backbone(tiny(name).settings.apply_overrides(change))


@pytest.mark.filterwarnings("ignore:.*meta")
def test_stable_diffusion_2_inflates_to_the_published_video_unet(samples):
    def read_config(name):
        return json.loads((samples / f"backbones/{name}/unet/config.json").read_text())

    with torch.device("meta"):
        unet, new_weights = inflate_unet(UNet2DConditionModel.from_config(read_config("sd-2.1-base")))
        with pytest.raises(InputError, match=r"not 1\.5"):
            inflate_unet(UNet2DConditionModel.from_config(read_config("sd-1.5")))
    assert unet.num_parameters() == 1_411_233_860
    assert (
        sum(parameter.numel() for name, parameter in unet.named_parameters() if name not in new_weights) == 865_910_724
    )
    assert unet.config.attention_head_dim == read_config("modelscope-1.7b")["attention_head_dim"]


def test_missing_model_or_weight_is_named_in_error(preset, tmp_path):
    settings = load_preset(preset)
    shutil.copytree(settings.model.pretrained, tmp_path / "sd")
    path = tmp_path / "sd/unet/diffusion_pytorch_model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(path).items() if name != "conv_in.bias"}, path)
    with pytest.raises(InputError, match=r"is missing conv_in\.bias"):
        load_backbone(settings.apply_overrides({"model.pretrained": str(tmp_path / "sd")}))
    with pytest.raises(InputError, match=r"(?s)cannot be loaded.*model\.pretrained=PATH"):
        load_backbone(settings.apply_overrides({"model.pretrained": str(tmp_path)}))
    with pytest.raises(InputError, match=r"it does not exist\.\nIf it has moved.*model\.pretrained=PATH"):
        load_backbone(settings.apply_overrides({"model.pretrained": str(tmp_path / "moved")}))
    with pytest.raises(InputError, match="CLIP ViT-B-32"):
        load_clip(settings.apply_overrides({"clip.model": "ViT-B-32"}).clip)


def test_sharded_model_loads_offline_by_hub_id(tiny, tmp_path, monkeypatch):
    settings, repository, commit = tiny("wan").settings, tmp_path / "models--lab--wan", "a" * 40
    snapshot = repository / "snapshots" / commit
    shutil.copytree(settings.model.pretrained, snapshot, ignore=shutil.ignore_patterns("transformer"))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    local = load_backbone(settings)
    local.merge_lora()
    local.denoiser.save_pretrained(snapshot / "transformer", max_shard_size="50KB")
    assert len(list(snapshot.glob("transformer/*.safetensors"))) > 1
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    cached = load_backbone(settings.apply_overrides({"model.pretrained": "lab/wan"}))
    latents, timesteps, text = create_inputs(cached)
    assert torch.equal(cached(latents, timesteps, text), local(latents, timesteps, text))


@pytest.mark.parametrize("name", ["unet3d", "cogvideox"])
def test_tokenizer_without_vocabulary_is_rejected(tiny, tmp_path, name):
    settings = tiny(name).settings
    shutil.copytree(settings.model.pretrained, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer.json"))
    encoder = load_backbone(settings.apply_overrides({"model.pretrained": str(tmp_path / "model")})).load_text_encoder()
    with pytest.raises(InputError, match="no vocabulary"):
        encoder.encode(["ice"])


def test_converted_model_class_is_read_from_pipeline_index(tiny, tmp_path):
    settings = tiny("latte").settings
    config = shutil.copytree(settings.model.pretrained, tmp_path / "model") / "transformer/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"_class_name": "Transformer2DModel"}))
    settings = settings.apply_overrides({"model.pretrained": str(tmp_path / "model")})
    assert type(load_backbone(settings).denoiser).__name__ == "LatteTransformer3DModel"
    (tmp_path / "model/model_index.json").unlink()
    with pytest.raises(InputError, match="contains a Transformer2DModel"):
        load_backbone(settings)


@torch.no_grad()
def test_clip_tokens_match_open_clip(preset):
    settings = load_preset(preset).clip
    model, text, frames = load_clip(settings), ClipTextEncoder(settings), ClipFrameEncoder(settings)
    texts = ["a cyclist", "a very long sentence " * 10]
    encoded = text.encode(texts, 10)
    assert encoded.mask.sum(dim=1).tolist() == [4, 10]
    pooled = encoded.tokens[[0, 1], [3, 9]] @ model.text_projection
    ids = torch.nn.functional.pad(text.tokenizer(texts, context_length=10), (0, 67))
    assert torch.allclose(pooled, model.encode_text(ids), atol=1e-5)

    import open_clip
    from PIL import Image

    image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    model.visual.output_tokens = True
    _, expected = model.visual(open_clip.image_transform(32, is_train=False)(Image.fromarray(image))[None])
    assert torch.allclose(frames.compute_tokens(image[None]).float(), expected, atol=2e-3)
    gray = torch.from_numpy(image[None, None, :, :, 0])
    patches = model.visual.conv1(gray.expand(-1, 3, -1, -1) / 255).flatten(2).transpose(1, 2)
    assert torch.allclose(
        frames.create_gaze_tokenizer()(gray)[0], patches + model.visual.positional_embedding[1:], atol=1e-5
    )


@pytest.mark.parametrize(("tag", "activation"), [("openai", "QuickGELU"), ("laion2b_s34b_b79k", "GELU")])
def test_clip_uses_activation_of_its_pretrained_weights(monkeypatch, tag, activation):
    import open_clip

    create = open_clip.create_model

    def create_without_weights(architecture, _, force_quick_gelu, **__):
        return create(architecture, force_quick_gelu=force_quick_gelu)

    monkeypatch.setattr(open_clip, "create_model", create_without_weights)
    model = load_clip(ClipSettings(model="ViT-B-32", pretrained=tag))
    assert {type(module).__name__ for module in model.modules() if "GELU" in type(module).__name__} == {activation}


def test_local_model_paths_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("sd", "clip"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    local = {"model.pretrained": "sd", "clip.model": "local-dir:~/clip"}
    settings = load_preset("paper").apply_overrides(local).resolve_paths()
    assert (settings.model.pretrained, settings.clip.model) == (str(tmp_path / "sd"), f"local-dir:{tmp_path / 'clip'}")
    assert settings.clip.pretrained == "openai"


def test_presets_load_and_validate_overrides():
    paper, small = load_preset("paper"), load_preset("small")
    assert (paper.video.frames, paper.video.size, paper.train.batch_size, paper.train.steps) == (
        16,
        (224, 224),
        2,
        10_000,
    )
    assert 1e6 < load_backbone(small).denoiser.num_parameters() < 5e6
    changed = small.apply_overrides(dict(map(parse_assignment, ["train.learning_rate=1e-3", "model.vae=my/vae"])))
    assert (changed.train.learning_rate, changed.model.vae, changed.model.denoiser) == (
        1e-3,
        "my/vae",
        small.model.denoiser,
    )
    for assignment, message in [("train.lr=1", r"train\.lr: unknown key"), ("video.height=100", "multiple of 8")]:
        with pytest.raises(InputError, match=message):
            small.apply_overrides(dict([parse_assignment(assignment)]))
    for name, value in [("depth", 3), ("out_channels", 8), ("attention_head_dim", 0), ("layers_per_block", 0)]:
        with pytest.raises(InputError, match=r"model\.denoiser"):
            load_backbone(small.apply_overrides({f"model.denoiser.{name}": value}))
