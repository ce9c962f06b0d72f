"""The interface of a video diffusion model, which keeps training and sampling independent of its architecture."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from diffusers import AutoencoderKL
from torch import Tensor, nn
lazy from peft import LoraConfig, inject_adapter_in_model

from drivegaze.utils.errors import InputError
from vidsyn.encoders.autoencoders import Autoencoder, FrameAutoencoder
from vidsyn.encoders.text import TextEmbeddings, TextEncoder
from vidsyn.pretrained import PRETRAINED_PATH_HINT, list_component_files, load_component
from vidsyn.settings import SamplingSettings, Settings
from vidsyn.weights import get_cached_weights_digest


class HookPoint(NamedTuple):
    """A layer that ends with temporal attention, with its output channel count and its part of the network."""

    module: nn.Module
    channels: int
    part: Literal["down", "mid", "up"]


class NoiseLevel(NamedTuple):
    """The coefficients in noisy = `alpha_t` * clean + `sigma` * noise, and their timesteps. All are (batch,)."""

    timesteps: Tensor
    alpha_t: Tensor
    sigma: Tensor


class DenoiserOutput(NamedTuple):
    """The denoiser's prediction and its training target."""

    prediction: Tensor
    target: Tensor
    noise: Tensor
    """The noise that the prediction implies, for any prediction type."""


class MaskCondition(NamedTuple):
    """The encoding of the source video and the mask that a mask-conditioned denoiser receives."""

    control: Tensor
    """(batch, control channels, latent frames, h, w)"""
    latent_mask: Tensor | None
    """bool (batch, 1, latent frames, h, w): the latents that the denoiser predicts, or None if it predicts all."""


class Backbone(nn.Module, ABC):
    """A denoiser and its scheduler. Latents are (batch, channels, latent frames, h, w), and timesteps are (batch,)."""

    denoiser: Any
    scheduler: Any
    new_weights: frozenset[str] = frozenset()
    """The names of the denoiser's parameters that have no pretrained value."""
    side_multiple: ClassVar[int] = 8
    frame_multiple: ClassVar[int] = 1
    """`video.frames` must be one more than a multiple of this value."""
    predictions: ClassVar[tuple[str, ...]] = ("epsilon", "v_prediction")
    masks_pixels: ClassVar[bool] = False
    """Whether `encode_source` depends on the mask, so that training cannot use the cached latents in its place."""
    denoiser_name: ClassVar[str]
    """The denoiser's component name in the diffusers pipeline."""
    pipeline_name: ClassVar[str]
    """The name of the diffusers pipeline class that loads an export."""
    absent_components: ClassVar[tuple[str, ...]] = ()
    """The arguments of that pipeline class that an export sets to None."""
    lora_loader_name: ClassVar[str | None] = None
    """The class in `diffusers.loaders` that reads LoRA files for this architecture."""
    input_dtype = torch.float32
    uses_cuda_graphs = False
    """Whether sampling replays the denoiser as a CUDA graph."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.inference_sessions: dict[object, Any] = {}
        """The fixed tensors and graphs of `vidsyn.diffusion.inference`, by batch shape."""
        self._alphas_by_device: dict[torch.device, Tensor] = {}
        model, video, multiple = settings.model, settings.video, self.frame_multiple
        # The upstream classes silently truncate other shapes.
        if video.height % self.side_multiple or video.width % self.side_multiple:
            raise InputError(
                f"For {model.backbone}, video.height and video.width must be multiples of {self.side_multiple}, "
                f"got {video.height} and {video.width}."
            )
        if (video.frames - 1) % multiple:
            nearest = max(1, round((video.frames - 1) / multiple)) * multiple + 1
            raise InputError(
                f"For {model.backbone}, video.frames must be a multiple of {multiple} plus 1, such as {nearest}, "
                f"got {video.frames}."
            )
        if model.pretrained and (model.denoiser or model.scheduler):
            raise InputError("model.denoiser and model.scheduler must be empty when model.pretrained is set.")
        self.denoiser, self.scheduler = self.load(model.pretrained) if model.pretrained else self.build_components()
        if (prediction_type := self.scheduler.config.prediction_type) not in self.predictions:
            raise InputError(
                f"The scheduler's prediction_type is '{prediction_type}', but {model.backbone} expects "
                f"{' or '.join(self.predictions)}."
            )

    @abstractmethod
    def load(self, name: str) -> tuple[Any, Any]:
        """Load the pretrained denoiser and scheduler of the pipeline `name`."""

    def build_components(self) -> tuple[Any, Any]:
        """Create a denoiser and a scheduler without pretrained weights."""
        raise InputError(f"{self.settings.model.backbone} is not trained from scratch. Set model.pretrained.")

    @abstractmethod
    def forward(self, noisy: Tensor, timesteps: Tensor, text: TextEmbeddings) -> Tensor:
        """Return the denoiser's prediction, with the shape of `noisy`."""

    def predict(self, noisy: Tensor, timesteps: Tensor, text: TextEmbeddings, control: Tensor | None) -> Tensor:
        """Call the denoiser. `control` is `MaskCondition.control`, or None without mask conditioning."""
        inputs = noisy.to(self.input_dtype), timesteps, text._replace(tokens=text.tokens.to(self.input_dtype))
        return self(*inputs) if control is None else self(*inputs, control.to(self.input_dtype))

    def encode_source(self, autoencoder: Autoencoder, frames: np.ndarray | Tensor, mask: Tensor) -> Tensor:
        """Encode uint8 `frames` (frames, height, width, 3) as one sample of `build_condition`'s `source_latents`."""
        return autoencoder.encode(frames)

    def build_condition(self, source_latents: Tensor, mask: Tensor) -> MaskCondition:
        """Build the condition from `source_latents`, a batch of `encode_source` results, and `mask`.

        `mask` is bool (batch, frames, height, width), and is True for the pixels to generate.
        """
        raise NotImplementedError(f"model.backbone '{self.settings.model.backbone}' is not mask-conditioned.")

    def build_unconstrained_condition(self, autoencoder: Autoencoder, batch_size: int) -> MaskCondition | None:
        """Return the condition that masks every pixel, or None for a backbone without mask conditioning."""
        if not self.settings.model.is_mask_conditioned:
            return None
        video, device = self.settings.video, autoencoder.device
        mask = torch.ones(batch_size, video.frames, *video.size, dtype=torch.bool, device=device)
        if self.masks_pixels:
            source_latents = self.encode_source(autoencoder, np.zeros((*mask.shape[1:], 3), np.uint8), mask[0])
        else:
            source_latents = torch.zeros(autoencoder.get_latent_shape(video), device=device)
        return self.build_condition(source_latents.expand(batch_size, -1, -1, -1, -1), mask)

    @abstractmethod
    def get_hook_points(self) -> list[HookPoint]:
        """Return the layers whose features causal token selection (CTS) can read, in execution order."""

    @abstractmethod
    def extract_features(self, output: Any, latent_shape: torch.Size) -> Tensor:
        """Reshape a hook point's `output` to (batch * latent frames, channels, h, w)."""

    @abstractmethod
    def get_blocks(self) -> list[nn.Module]:
        """Return the layers that are checkpointed and compiled individually. No hook point lies inside one."""

    def get_text_embedder(self) -> nn.Module | None:
        """Return the layer that the text passes through before any attention, if there is one."""
        return None

    def get_text_layers(self) -> list[nn.Module]:
        """Return the layers whose output depends on the text alone, so that sampling computes it once."""
        projections = [
            module.get_submodule(projection)
            for name, module in self.denoiser.named_modules()
            if name.endswith(".attn2") and self.is_text_attention(name)
            for projection in ("to_k", "to_v")
        ]
        return [embedder, *projections] if (embedder := self.get_text_embedder()) else projections

    def project_text(self, text: TextEmbeddings) -> dict[nn.Module, Tensor]:
        """Return the output of each text layer for `text`."""
        tokens, outputs, embedder = text.tokens.to(self.input_dtype), {}, self.get_text_embedder()
        for layer in self.get_text_layers():
            outputs[layer] = layer(tokens)
            tokens = outputs[layer] if layer is embedder else tokens
        return outputs

    def is_text_attention(self, attention: str) -> bool:
        """Return whether the cross-attention layer named `attention` receives the text."""
        return True

    def get_temporal_attention(self) -> list[nn.Module]:
        """Return the layers whose base weights, rather than their LoRA weights, stage 2 trains."""
        return [point.module for point in self.get_hook_points()]

    @abstractmethod
    def load_text_encoder(self, dtype: torch.dtype = torch.float32) -> TextEncoder:
        """Load the frozen text encoder, to compute in `dtype`."""

    def get_pipeline_arguments(self) -> dict[str, Any]:
        """Return the arguments with which the exported diffusers pipeline samples as `vidsyn` does."""
        video, sampling = self.settings.video, self.settings.sampling
        size = {"num_frames": video.frames, "height": video.height, "width": video.width}
        negative = {"negative_prompt": sampling.negative_prompt} if sampling.negative_prompt else {}
        return size | {"num_inference_steps": sampling.steps, "guidance_scale": sampling.guidance} | negative

    def load_autoencoder(self, dtype: torch.dtype = torch.float32) -> Autoencoder:
        """Load the frozen VAE wrapper, to compute in `dtype`."""
        return FrameAutoencoder(self.load_vae(AutoencoderKL), dtype)

    def load_vae(self, model_class: Any) -> Any:
        """Load `model.vae`, or else the pipeline's VAE, as an instance of `model_class`."""
        model = self.settings.model
        if not model.vae and not model.pretrained:
            raise InputError("Without model.pretrained, model.vae must name a VAE.")
        name, subfolder, hint = (
            (model.vae, "", "--set model.vae=PATH") if model.vae else (model.pretrained, "vae", PRETRAINED_PATH_HINT)
        )
        vae = load_component(model_class, name, subfolder, hint=hint)
        vae.weight_files = list_component_files(name, subfolder)
        self.check_config_size(
            "out_channels" if model.is_mask_conditioned else "in_channels",
            vae.config.get("latent_channels") or vae.config.z_dim,
            "the VAE",
        )
        return vae

    def check_config_size(self, name: str, size: int, encoder: str) -> None:
        """Raise an InputError unless the denoiser's configuration value `name` equals the encoder's output `size`."""
        if self.denoiser.config[name] != size:
            raise InputError(f"model.denoiser.{name} is {self.denoiser.config[name]}, but {encoder} outputs {size}.")

    @staticmethod
    def get_uncond_embeds(empty_embeds: TextEmbeddings, prompt_embeds: TextEmbeddings) -> TextEmbeddings:
        """Return the unconditional embeddings that replace `prompt_embeds` in guidance and in prompt dropout."""
        return TextEmbeddings(
            empty_embeds.tokens.expand_as(prompt_embeds.tokens), empty_embeds.mask.expand_as(prompt_embeds.mask)
        )

    def get_noise_level(self, times: Tensor) -> NoiseLevel:
        """Return the noise level at `times`, which are fractions of the schedule in [0, 1)."""
        if times.device not in self._alphas_by_device:
            self._alphas_by_device[times.device] = self.scheduler.alphas_cumprod.float().to(times.device)
        alphas = self._alphas_by_device[times.device]
        timesteps = (times * len(alphas)).long().clamp(max=len(alphas) - 1)
        return NoiseLevel(timesteps, alphas[timesteps].sqrt(), (1 - alphas[timesteps]).sqrt())

    def get_sampling_scheduler(self, sampling: SamplingSettings) -> Any:
        """Return the upstream scheduler that samples under the `sampling` settings."""
        return self.scheduler

    def get_sampling_levels(self, sampling: SamplingSettings, step_count: int) -> NoiseLevel:
        """Return the levels that the upstream scheduler visits in `step_count` steps, noisiest first, on the CPU."""
        self.scheduler.set_timesteps(step_count)
        timesteps = self.scheduler.timesteps
        alphas = self.scheduler.alphas_cumprod.cpu().double()[timesteps]
        return NoiseLevel(timesteps, alphas.sqrt(), (1 - alphas).sqrt())

    def compute_original_sample(self, prediction: Tensor, noisy: Tensor, alpha_t: float, sigma: float) -> Tensor:
        """Return the clean latents that `prediction` implies, for any prediction type."""
        match self.scheduler.config.prediction_type:
            case "epsilon":
                return (noisy - sigma * prediction) / alpha_t
            case "v_prediction":
                return alpha_t * noisy - sigma * prediction
            case _:
                return noisy - sigma * prediction

    def denoise(
        self, latents: Tensor, noise: Tensor, times: Tensor, text: TextEmbeddings, control: Tensor | None = None
    ) -> DenoiserOutput:
        """Add `noise` to `latents` (equation 1) at `times` in [0, 1) of the schedule, and run the denoiser."""
        level = self.get_noise_level(times)
        alpha_t, sigma = level.alpha_t.view(-1, 1, 1, 1, 1), level.sigma.view(-1, 1, 1, 1, 1)
        noisy = alpha_t * latents + sigma * noise
        prediction = self.predict(noisy, level.timesteps, text, control).float()
        match self.scheduler.config.prediction_type:
            case "epsilon":
                return DenoiserOutput(prediction, noise, prediction)
            case "v_prediction":
                return DenoiserOutput(
                    prediction, alpha_t * noise - sigma * latents, alpha_t * prediction + sigma * noisy
                )
            case _:
                return DenoiserOutput(prediction, noise - latents, noisy + alpha_t * prediction)

    @contextmanager
    def capture_features(self, hook_points: Sequence[HookPoint], latent_shape: torch.Size) -> Iterator[list[Tensor]]:
        """Collect the features of `hook_points` during a forward pass. The hooks do not modify any output."""
        features: list[Tensor] = []

        def collect_features(_module: nn.Module, _inputs: Any, output: Any) -> None:
            features.append(self.extract_features(output, latent_shape))

        with ExitStack() as hooks:
            for point in hook_points:
                hooks.enter_context(point.module.register_forward_hook(collect_features))
            yield features

    def add_lora(self, rank: int) -> None:
        """Add LoRA of `rank` to the pretrained attention layers. New layers are trained in full instead."""
        attentions = [name for name, module in self.denoiser.named_modules() if hasattr(module, "to_q")]
        projections = [
            f"{name}.{projection}" for name in attentions for projection in ("to_q", "to_k", "to_v", "to_out.0")
        ]
        if targets := [name for name in projections if f"{name}.weight" not in self.new_weights]:
            inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=targets), self.denoiser)

    def merge_lora(self, scale: float = 1.0) -> None:
        """Merge LoRA into the base weights, which restores the upstream layers. Training is impossible afterwards."""
        for name, module in list(self.denoiser.named_modules()):
            if hasattr(module, "base_layer"):
                module.scale_layer(scale)
                module.merge()
                self.denoiser.set_submodule(name, module.base_layer)
        vars(self.denoiser).pop("peft_config", None)

    def cast_for_inference(self, dtype: torch.dtype) -> None:
        """Convert the denoiser to `dtype` as diffusers does when it loads one, so that it runs without autocast."""
        float32_names = set(self.denoiser._keep_in_fp32_modules or ())
        for name, tensor in (*self.denoiser.named_parameters(), *self.denoiser.named_buffers()):
            if tensor.is_floating_point() and float32_names.isdisjoint(name.split(".")):
                tensor.data = tensor.data.to(dtype)
        self.input_dtype = dtype

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.inference_sessions.clear()  # a CUDA graph holds the addresses of the weights, which are about to move
        return super()._apply(*args, **kwargs)

    def get_stage_parameters(self, stage: int) -> dict[str, nn.Parameter]:
        """Return what `stage` trains: LoRA and the new layers in stages 0 and 1, and temporal attention in stage 2."""
        temporal_ids = {id(parameter) for module in self.get_temporal_attention() for parameter in module.parameters()}
        return {
            name: parameter
            for name, parameter in self.denoiser.named_parameters()
            if (
                id(parameter) in temporal_ids and ".lora_" not in name
                if stage == 2
                else ".lora_" in name or name in self.new_weights
            )
        }

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters that any stage trains, which a checkpoint stores."""
        return self.get_stage_parameters(0) | self.get_stage_parameters(2)

    def get_frozen_parameters(self) -> dict[str, torch.Tensor]:
        """Return the parameters that no stage trains, which come from the pretrained model."""
        trainable = self.get_trainable_parameters()
        return {name: parameter for name, parameter in self.denoiser.named_parameters() if name not in trainable}

    def compute_frozen_digest(self) -> str:
        """Return the digest of the frozen parameters. Call it before they are cast, or LoRA is merged into them."""
        weight_files = list_component_files(self.settings.model.pretrained, self.denoiser_name)
        return get_cached_weights_digest(self.get_frozen_parameters(), weight_files)
