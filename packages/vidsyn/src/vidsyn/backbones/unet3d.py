"""The paper's 3D UNet: an inflated Stable Diffusion 2, a pretrained video UNet, or a randomly initialized one."""

import inspect
from typing import Any

import torch
from diffusers import DDIMScheduler, UNet2DConditionModel, UNet3DConditionModel
from torch import Tensor

from drivegaze.utils.errors import InputError, format_truncated_list
from vidsyn.backbones.architectures import UNet
from vidsyn.backbones.base import HookPoint
from vidsyn.encoders.text import TextEmbeddings
from vidsyn.pretrained import get_checkpoint_class, load_component, load_scheduler

_SHARED_WITH_2D = (
    "sample_size",
    "in_channels",
    "out_channels",
    "block_out_channels",
    "layers_per_block",
    "downsample_padding",
    "mid_block_scale_factor",
    "act_fn",
    "norm_num_groups",
    "norm_eps",
    "cross_attention_dim",
)


class UNet3D(UNet):
    temporal_layers = "temp_attentions"
    pipeline_name = "TextToVideoSDPipeline"
    lora_loader_name = "StableDiffusionLoraLoaderMixin"

    def load(self, name: str) -> tuple[Any, Any]:
        model_class = get_checkpoint_class(name, "unet", UNet3DConditionModel, UNet2DConditionModel)
        unet = load_component(model_class, name, "unet")
        self.denoiser, new_weights = (unet, set()) if model_class is UNet3DConditionModel else inflate_unet(unet)
        self.initialize_as_identity(new_weights)
        return self.denoiser, load_scheduler(DDIMScheduler, name, clip_sample=False)

    def build_components(self) -> tuple[Any, Any]:
        model = self.settings.model
        self.denoiser = unet = _create_component(UNet3DConditionModel, model.denoiser, "model.denoiser")
        latents = torch.zeros(1, unet.config.in_channels, 2, 16, 16)
        try:
            with torch.no_grad():
                predicted = unet(latents, 0, torch.zeros(1, 1, unet.config.cross_attention_dim)).sample
        except RuntimeError as error:
            raise InputError(f"model.denoiser does not define a working UNet: {error}") from None
        if predicted.shape != latents.shape:
            raise InputError(
                f"model.denoiser.out_channels ({predicted.shape[1]}) must equal in_channels ({latents.shape[1]})."
            )
        self.initialize_as_identity(unet.state_dict())
        with torch.device("cpu"):
            return unet, _create_component(DDIMScheduler, model.scheduler | {"clip_sample": False}, "model.scheduler")

    def forward(self, noisy: Tensor, timesteps: Tensor, text: TextEmbeddings) -> Tensor:
        return self.denoiser(noisy, timesteps, text.tokens, return_dict=False)[0]

    def get_hook_points(self) -> list[HookPoint]:
        input_layer = self.denoiser.transformer_in
        return [HookPoint(input_layer, input_layer.in_channels, "down"), *super().get_hook_points()]

    def extract_features(self, output: Any, latent_shape: torch.Size) -> Tensor:
        return output[0]


def _create_component(model_class: Any, arguments: dict[str, Any], setting: str) -> Any:
    if unknown := set(arguments) - set(inspect.signature(model_class.__init__).parameters):
        raise InputError(f"{setting}: {model_class.__name__} has no argument {format_truncated_list(sorted(unknown))}.")
    try:
        return model_class(**arguments)
    except (ValueError, TypeError, RuntimeError, ArithmeticError) as error:
        raise InputError(f"{setting}: {error}") from None


def inflate_unet(unet_2d: Any) -> tuple[Any, set[str]]:
    """Return a 3D UNet with the weights of `unet_2d`, and the names of its new temporal weights."""
    config = unet_2d.config
    # `attention_head_dim` is the head count in the 2D configuration, and the head size in the 3D one.
    heads = config.attention_head_dim
    heads = [heads] * len(config.block_out_channels) if isinstance(heads, int) else heads
    head_sizes = {channels // count for channels, count in zip(config.block_out_channels, heads, strict=True)}
    mismatch_error = InputError(
        "model.pretrained does not fit the 3D UNet, which inflates Stable Diffusion 2 but not 1.5 or XL. "
        "For 1.5, pass --preset tune-a-video."
    )
    if len(head_sizes) > 1 or not config.use_linear_projection:
        raise mismatch_error
    unet = UNet3DConditionModel(
        **{name: config[name] for name in _SHARED_WITH_2D},
        **{
            name: [block_type.replace("2D", "3D") for block_type in config[name]]
            for name in ("down_block_types", "up_block_types")
        },
        attention_head_dim=head_sizes.pop(),
    )
    report = unet.load_state_dict(unet_2d.state_dict(), strict=False, assign=True)
    if report.unexpected_keys:
        raise mismatch_error
    return unet, set(report.missing_keys)
