"""Tiny checkpoints with random weights, created from the upstream classes and saved by their libraries."""

import json
import string
from functools import partial

import torch
from safetensors.torch import save_file


def _create_frame_vae():
    from diffusers import AutoencoderKL

    return AutoencoderKL(
        block_out_channels=(8, 8, 8, 8),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        norm_num_groups=4,
    )


def write_stable_diffusion(directory, prediction_type="epsilon", seed=0, version=2):
    """Write a pipeline directory with the structure of Stable Diffusion `version` 2 or 1.5."""
    from diffusers import PNDMScheduler, UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    torch.manual_seed(seed)
    UNet2DConditionModel(
        sample_size=64,
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        attention_head_dim=(2, 4) if version == 2 else 2,
        cross_attention_dim=16,
        use_linear_projection=version == 2,
    ).save_pretrained(directory / "unet")
    _create_frame_vae().save_pretrained(directory / "vae")
    PNDMScheduler(
        beta_schedule="scaled_linear",
        beta_start=0.00085,
        beta_end=0.012,
        steps_offset=1,
        prediction_type=prediction_type,
    ).save_pretrained(directory / "scheduler")
    pieces = [letter + end for letter in string.ascii_lowercase + "-,.?" for end in ("", "</w>")]
    vocabulary = {piece: token_id for token_id, piece in enumerate([*pieces, "<|startoftext|>", "<|endoftext|>"])}
    CLIPTokenizer(vocabulary, [], model_max_length=77).save_pretrained(directory / "tokenizer")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    special_tokens = {"bos_token_id": len(pieces), "eos_token_id": len(pieces) + 1}
    CLIPTextModel(CLIPTextConfig(vocab_size=len(vocabulary), **sizes, **special_tokens)).save_pretrained(
        directory / "text_encoder"
    )
    return directory


def _create_t5_components(model_class, config_class):
    from transformers import T5Tokenizer

    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *"-,.?"]
    sizes = {"d_model": 12, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2, "feed_forward_proj": "gated-gelu"}
    return {
        "tokenizer": T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0),
        "text_encoder": model_class(config_class(vocab_size=len(pieces), **sizes)),
    }


def write_latte(directory):
    from diffusers import DDIMScheduler, LattePipeline, LatteTransformer3DModel
    from transformers import T5Config, T5EncoderModel

    torch.manual_seed(0)
    transformer = LatteTransformer3DModel(
        **{"num_attention_heads": 2, "attention_head_dim": 8, "cross_attention_dim": 16, "caption_channels": 12},
        **{"in_channels": 4, "out_channels": 8, "patch_size": 2, "sample_size": 8, "num_layers": 3, "video_length": 16},
        norm_type="ada_norm_single",
        norm_elementwise_affine=False,
        num_embeds_ada_norm=1000,
        attention_bias=True,
        activation_fn="gelu-approximate",
    )
    components = {
        "vae": _create_frame_vae(),
        "scheduler": DDIMScheduler(clip_sample=False),
        **_create_t5_components(T5EncoderModel, T5Config),
    }
    LattePipeline(transformer=transformer, **components).save_pretrained(directory)
    return directory


def write_cogvideox(directory):
    from diffusers import AutoencoderKLCogVideoX, CogVideoXDDIMScheduler, CogVideoXPipeline, CogVideoXTransformer3DModel
    from transformers import T5Config, T5EncoderModel

    torch.manual_seed(0)
    transformer = CogVideoXTransformer3DModel(
        **{"num_attention_heads": 2, "attention_head_dim": 8, "in_channels": 6, "out_channels": 6, "num_layers": 3},
        **{"time_embed_dim": 8, "text_embed_dim": 12, "sample_width": 8, "sample_height": 8, "sample_frames": 17},
        max_text_seq_length=70,
    )
    vae = AutoencoderKLCogVideoX(block_out_channels=(8,) * 4, latent_channels=6, layers_per_block=1, norm_num_groups=2)
    scheduler = CogVideoXDDIMScheduler(
        prediction_type="v_prediction", clip_sample=False, rescale_betas_zero_snr=True, timestep_spacing="trailing"
    )
    components = {"vae": vae, "scheduler": scheduler, **_create_t5_components(T5EncoderModel, T5Config)}
    CogVideoXPipeline(transformer=transformer, **components).save_pretrained(directory)
    return directory


def write_wan(directory, has_vace=False):
    import diffusers
    from diffusers import AutoencoderKLWan, UniPCMultistepScheduler
    from transformers import UMT5Config, UMT5EncoderModel

    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 12, "freq_dim": 16, "ffn_dim": 32}
    if has_vace:
        transformer = diffusers.WanVACETransformer3DModel(**sizes, num_layers=3, vace_layers=[0, 2])
    else:
        transformer = diffusers.WanTransformer3DModel(**sizes, num_layers=3)
    vae = AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    components = {"vae": vae, "scheduler": scheduler, **_create_t5_components(UMT5EncoderModel, UMT5Config)}
    (diffusers.WanVACEPipeline if has_vace else diffusers.WanPipeline)(
        transformer=transformer, **components
    ).save_pretrained(directory)
    return directory


def write_wan_lora(path, layer_names=("self_attn.q", "cross_attn.k")):
    """Write a LoRA file in the key format of the published step-distilled LoRAs, including bias differences."""
    generator, weights = torch.Generator().manual_seed(0), {}
    for layer in (f"diffusion_model.blocks.{index}.{name}" for index in range(3) for name in layer_names):
        weights[f"{layer}.lora_down.weight"] = torch.randn(2, 24, generator=generator)
        weights[f"{layer}.lora_up.weight"] = torch.randn(24, 2, generator=generator)
        weights[f"{layer}.diff_b"] = torch.randn(24, generator=generator)
    save_file(weights, path)
    return path


def write_masked_unet(directory):
    from diffusers import UNet3DConditionModel

    write_stable_diffusion(directory, "v_prediction")
    UNet3DConditionModel(
        in_channels=9,
        block_out_channels=(32, 32),
        down_block_types=("CrossAttnDownBlock3D", "DownBlock3D"),
        up_block_types=("UpBlock3D", "CrossAttnUpBlock3D"),
        layers_per_block=1,
        attention_head_dim=8,
        cross_attention_dim=16,
    ).save_pretrained(directory / "unet")
    return directory


BACKBONES = {
    "unet3d": (write_stable_diffusion, 4),
    "unet-motion": (partial(write_stable_diffusion, version=1), 4),
    "tune-a-video": (partial(write_stable_diffusion, version=1), 4),
    "latte": (write_latte, 4),
    "cogvideox": (write_cogvideox, 9),
    "wan": (write_wan, 9),
}
"""For each `model.backbone`: the function that writes its checkpoint, and a valid frame count."""
MASKED_BACKBONES = {"masked-unet3d": (write_masked_unet, 4), "wan-vace": (partial(write_wan, has_vace=True), 9)}


def write_open_clip(directory):
    """Write an open_clip model, and return the name that open_clip loads it by."""
    import open_clip

    torch.manual_seed(0)
    config = {
        "embed_dim": 16,
        "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 24, "head_width": 8, "layers": 1},
        "text_cfg": {"width": 16, "heads": 2, "layers": 1},
    }
    directory.mkdir(parents=True)
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(open_clip.CLIP(**config).state_dict(), directory / "open_clip_model.safetensors")
    return f"local-dir:{directory}"


def generate_videos(model, prompts, seeds, *sources):
    """Generate one batch of videos, from noise or from a list of sources."""
    from vidsyn.generation.inputs import GenerationInput

    inputs = [GenerationInput(*arguments) for arguments in zip(prompts, seeds, *sources, strict=True)]
    return [result.frames for result in model.generate_batch(inputs)]


def write_preset(directory):
    """Write the preset "paper" with tiny checkpoints: an inflated Stable Diffusion with LoRA."""
    (directory / "tiny.toml").write_text(f"""
        model = {{ pretrained = {json.dumps(str(write_stable_diffusion(directory / "sd")))}, lora_rank = 2 }}
        clip = {{ model = {json.dumps(write_open_clip(directory / "clip"))}, pretrained = '' }}
        video = {{ frames = 4, height = 32, width = 48 }}
        train = {{ steps = 4, learning_rate = 1e-3, loader_workers = 0, checkpoint_every = 2, precision = 'fp32' }}
        causal = {{ width = 16 }}
        sampling = {{ steps = 4 }}
    """)
    return directory / "tiny.toml"
