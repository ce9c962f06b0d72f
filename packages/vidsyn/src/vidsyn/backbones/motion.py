"""Stable Diffusion 1.5 or 2 with motion modules, and Tune-A-Video, which also uses sparse-causal attention."""

from typing import Any, ClassVar

import torch
from diffusers import DDIMScheduler, UNet2DConditionModel, UNetMotionModel
from torch import Tensor

from drivegaze.utils.errors import InputError
from vidsyn.backbones.architectures import UNet
from vidsyn.backbones.sparse_causal import SparseCausalUNet
from vidsyn.encoders.text import TextEmbeddings
from vidsyn.pretrained import get_checkpoint_class, load_component, load_scheduler
from vidsyn_eval.models.model_loading import suppress_library_logs


class UNetMotion(UNet):
    temporal_layers = "motion_modules"
    pipeline_name = "AnimateDiffPipeline"
    absent_components = ("motion_adapter",)
    lora_loader_name = "StableDiffusionLoraLoaderMixin"
    model_class: ClassVar[Any] = UNetMotionModel

    def load(self, name: str) -> tuple[Any, Any]:
        if (
            get_checkpoint_class(name, "unet", UNet2DConditionModel, UNetMotionModel, self.model_class)
            is UNet2DConditionModel
        ):
            unet_2d = load_component(UNet2DConditionModel, name, "unet")
            if unet_2d.config.addition_embed_type:
                raise InputError(f"{name} is a Stable Diffusion XL model, but model.pretrained must be 1.5 or 2.")
            with suppress_library_logs():
                self.denoiser = self.model_class.from_unet2d(unet_2d)
            self.initialize_as_identity(key for key, _ in self.denoiser.named_parameters() if ".motion_modules." in key)
        else:
            self.denoiser = load_component(self.model_class, name, "unet")
        if self.settings.video.frames > (max_frames := self.denoiser.config.motion_max_seq_length):
            raise InputError(
                f"video.frames ({self.settings.video.frames}) exceeds the {max_frames} positions of the motion modules."
            )
        return self.denoiser, load_scheduler(DDIMScheduler, name, clip_sample=False)

    def forward(self, noisy: Tensor, timesteps: Tensor, text: TextEmbeddings) -> Tensor:
        frame_embeds = text.tokens.repeat_interleave(noisy.shape[2], dim=0)
        return self.denoiser(noisy, timesteps, frame_embeds, return_dict=False)[0]

    def extract_features(self, output: Any, latent_shape: torch.Size) -> Tensor:
        return output


class TuneAVideo(UNetMotion):
    model_class = SparseCausalUNet
