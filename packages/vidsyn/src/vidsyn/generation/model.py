"""A model in memory that edits and generates videos as arrays."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Unpack

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError
from drivegaze.video import resize_image
from vidsyn.backbones import Backbone
from vidsyn.backbones.base import MaskCondition
from vidsyn.backbones.lora import merge_lora_file
from vidsyn.causal.weights import find_selector_weights
from vidsyn.compilation import compile_for_inference
from vidsyn.diffusion.inference import enable_step_cache
from vidsyn.diffusion.sampler import compute_diffedit_map, sample, sample_inverted
from vidsyn.encoders.autoencoders import Autoencoder
from vidsyn.encoders.text import TextEmbeddings
from vidsyn.generation import options as generation_options
from vidsyn.generation.crops import Crop, choose_crop
from vidsyn.generation.fast_decoder import create_fast_decoder
from vidsyn.generation.inputs import GenerationInput, get_negative_prompt, list_prompts
from vidsyn.generation.memory_estimate import estimate_memory
from vidsyn.generation.offloading import DevicePlacement
from vidsyn.generation.options import LoraFile, SamplingOptions, apply_options, check_options
from vidsyn.generation.prompt_cache import PromptEmbeddingCache
from vidsyn.generation.regions import RegionBuilder, downsample_region
from vidsyn.generation.requests import MISSING_SELECTOR, check_prompts_differ, get_categories, parse_swap, swap_prompt
from vidsyn.generation.results import Result
from vidsyn.generation.selector import TokenSelector
from vidsyn.memory import count_bytes, get_free_bytes
from vidsyn.model_source import load_merged_backbone
from vidsyn.precision import autocast, compute_dtype
from vidsyn.rng import PerSampleGenerator
from vidsyn.settings import Settings

_MAX_DEFAULT_BATCH_SIZE = 4
_SMALL_DENOISER_BYTES = 1 << 28
"""A smaller denoiser is never offloaded automatically, which saves the seconds that the memory estimate takes."""


class VideoModel:
    """A loaded model. Videos are uint8 RGB (frames, height, width, 3)."""

    def __init__(
        self, settings: Settings, run_weights: Path | None, device: torch.device, lora: LoraFile | None = None
    ) -> None:
        self.settings, self.device, self._run_weights = settings, device, run_weights
        self.dtype = compute_dtype(settings.train.precision, device)
        self.backbone = load_merged_backbone(settings, run_weights)
        if lora:
            merge_lora_file(self.backbone, *lora)
        self.backbone.cast_for_inference(self.dtype)
        self.autoencoder = self.backbone.load_autoencoder(self.dtype)
        offload, self.default_batch_size = self._plan_memory()
        self.backbone.uses_cuda_graphs = settings.sampling.cuda_graph and device.type == "cuda"
        compile_for_inference(self.backbone, settings.sampling.compile, self.dtype, device, self.autoencoder)
        self._placement = DevicePlacement(device, offload)
        self.prompt_cache = PromptEmbeddingCache(self.backbone.load_text_encoder(self.dtype), self._placement)

    @check_argument_types
    def t2v(self, prompt: str, *, seed: int = 0, **options: Unpack[SamplingOptions]) -> Result:
        """Generate a video from text.

        Args:
            prompt: The description of the video.
            seed: The seed of the noise. Default: 0.
            **options: Sampling options for this call, which `vidsyn.generation.options.SamplingOptions` documents.

        Returns:
            The video, at the model's size.
        """
        return self.generate_batch([GenerationInput(prompt, seed)], self._resolve_settings(options))[0]

    @check_argument_types
    def edit(
        self,
        frames: ArrayLike,
        prompt: str | None = None,
        *,
        source_prompt: str | None = None,
        swap: str | None = None,
        box: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        gaze: ArrayLike | None = None,
        seed: int = 0,
        **options: Unpack[SamplingOptions],
    ) -> Result:
        """Edit a window of frames. One of `box`, `mask` and `gaze` makes the edit local.

        Args:
            frames: The source, uint8 RGB (frames, height, width, 3), with the model's frame count and any size.
            prompt: The description of the result. Default: `source_prompt`.
            source_prompt: The description of the source.
            swap: An entity replacement in the prompt, of the form "OLD:NEW".
            box: The region as x0, y0, x1, y1 in fractions of the frame, of shape (4,) or (frames, 4).
            mask: An array (height, width) or (frames, height, width) that is positive in the region.
            gaze: Gaze maps (height, width) or (frames, height, width), whose peaks locate the region.
            seed: The seed of the noise. Default: 0.
            **options: Sampling options for this call, which `vidsyn.generation.options.SamplingOptions` documents.

        Returns:
            The edited video, with its source and region.
        """
        source = self._check_frames(frames)
        if (region_count := sum(argument is not None for argument in (box, mask, gaze))) > 1:
            raise InputError("Pass only one of box, mask and gaze.")
        settings = self._resolve_settings(options, has_region=region_count > 0)
        if not (prompt := prompt or source_prompt):
            raise InputError("Pass prompt, or source_prompt and swap.")
        if swap:
            source_prompt, prompt = source_prompt or prompt, swap_prompt(prompt, swap)
        categories = parse_swap(swap) if swap else get_categories(source_prompt, prompt)
        builder, region = _create_region_builder(source, categories, settings), None
        if box is not None:
            region = builder.build_from_box(box)
        elif mask is not None:
            region = builder.build_from_mask(mask)
        elif gaze is not None:
            region = builder.build_from_gaze(gaze)
        elif settings.sampling.editor == "local" and settings.sampling.region == "prompts":
            check_prompts_differ(prompt, source_prompt)
        if region is not None and not region.any():
            raise InputError("The region is empty in every frame, so nothing would be edited.")
        return self.generate_batch(
            [GenerationInput(prompt, seed, source, source_prompt, region, categories)], settings
        )[0]

    @check_argument_types
    def causal_tokens(self, frames: ArrayLike, prompt: str = "", *, seed: int = 0) -> np.ndarray:
        """Find the tokens that causal token selection (CTS) selects, without gaze.

        Args:
            frames: The source, uint8 RGB (frames, height, width, 3), with the model's frame count and any size.
            prompt: The description of the source. Default: empty.
            seed: The seed of the noise. Default: 0.

        Returns:
            The selection, bool (latent frames, rows, columns).
        """
        latents = self._encode_sources([self._check_frames(frames)])
        noise = PerSampleGenerator([seed], torch.device("cpu")).sample_normal(latents.shape[1:]).to(self.device)
        return self._select_tokens(latents, noise, self.prompt_cache.encode([prompt]))[0][0]

    def generate_batch(self, inputs: Sequence[GenerationInput], settings: Settings | None = None) -> list[Result]:
        """Generate a window for each of `inputs`. Either all or none have a source, and likewise a context."""
        settings = settings or self.settings
        sampling, has_source = settings.sampling, inputs[0].source is not None
        # Noise is sampled on the CPU, so that a seed produces the same noise on every device.
        rng = PerSampleGenerator([item.seed for item in inputs], torch.device("cpu"))
        noise = rng.sample_normal(self.autoencoder.get_latent_shape(settings.video)).to(self.device)
        self.prompt_cache.prefetch_prompts(
            text for item in inputs for text in list_prompts(item.prompt, item.source_prompt, settings)
        )
        regions = self._find_regions(inputs, noise, rng, settings) if has_source and sampling.editor == "local" else []
        inputs = [replace(item, source=item.merge_context(settings.video.frames)) for item in inputs]
        if not has_source:  # A continuation is a local edit of all pixels after its context.
            regions = [np.ones(item.source.shape[:3], bool) for item in inputs if item.source is not None]
        crops: list[Crop] = []
        if regions and (generation_options.is_inpainting(settings) or not has_source):
            # The crop also contains the road user in the context frames.
            crops = [choose_crop(region, settings.video.size, sampling.crop_context) for region in regions]
            regions = list(map(GenerationInput.exclude_context, inputs, regions, strict=True))
            latents = self._inpaint_regions(inputs, regions, crops, noise, settings)
        else:
            latents = self._denoise_latents(inputs, regions, noise, settings)
        return [
            Result(
                item.prompt,
                self._decode_latents(latents[index], settings),
                item.source,
                item.source_prompt,
                regions[index] if regions else None,
                sampling.region_feather,
                crops[index] if crops else None,
                settings.video.fps,
            )
            for index, item in enumerate(inputs)
        ]

    def reconstruct_frames(self, frames: np.ndarray, result: Result) -> Result:
        """Pass real `frames` through the resizing, the VAE and the compositing that produced `result`."""
        latents = self._encode_sources(
            [result.crop.extract_frames(frames, self.settings.video.size) if result.crop else frames]
        )
        return replace(result, source=frames, model_output=self._decode_latents(latents[0], self.settings))

    def _decode_latents(self, latents: Tensor, settings: Settings) -> np.ndarray:
        decoder = self._fast_decoder if settings.sampling.fast_decoder else self.autoencoder
        return self._placement.activate_model(decoder).decode(latents)

    def _inpaint_regions(
        self,
        inputs: Sequence[GenerationInput],
        regions: Sequence[np.ndarray],
        crops: Sequence[Crop],
        noise: Tensor,
        settings: Settings,
    ) -> Tensor:
        """Generate each region from pure noise, conditioned on the rest of its crop."""
        source, (control, latent_mask) = self._encode_masked_sources(inputs, regions, crops)
        embeds = self._encode_prompts(inputs, settings)
        with self._activate_denoiser(settings.sampling.step_cache) as backbone:
            return sample(
                backbone, noise, *embeds, settings.sampling, source, latent_mask, control, from_pure_noise=True
            )

    def _encode_masked_sources(
        self, inputs: Sequence[GenerationInput], regions: Sequence[np.ndarray], crops: Sequence[Crop]
    ) -> tuple[Tensor, MaskCondition]:
        """Return the latents of each source's crop, and the condition that generates `regions`."""
        autoencoder, size = self._placement.activate_model(self.autoencoder), self.settings.video.size
        source_latents, masks = [], []
        for item, region, crop in zip(inputs, regions, crops, strict=True):
            assert item.source is not None
            masks.append(torch.from_numpy(crop.extract_mask(region, size)).to(self.device))
            source_latents.append(
                self.backbone.encode_source(autoencoder, crop.extract_frames(item.source, size), masks[-1])
            )
        source = torch.stack(source_latents)
        return source, self.backbone.build_condition(source, torch.stack(masks))

    def _denoise_latents(
        self, inputs: Sequence[GenerationInput], regions: Sequence[np.ndarray], noise: Tensor, settings: Settings
    ) -> Tensor:
        """Generate from noise, or from the entire source after noising or inversion."""
        sources = [item.source for item in inputs if item.source is not None]
        source, latent_mask = self._encode_sources(sources) if sources else None, None
        if inputs[0].context is None:
            control = self._build_control(len(inputs))
        else:
            regions = [item.exclude_context(np.ones(sources[0].shape[:3], bool)) for item in inputs]
            crops = [Crop(0, 0, *settings.video.size)] * len(inputs)
            control = self._encode_masked_sources(inputs, regions, crops)[1].control
        if regions:
            latent_masks = [downsample_region(region, noise.shape[2:]) for region in regions]  # type: ignore[arg-type]
            latent_mask = torch.from_numpy(np.stack(latent_masks))[:, None].to(self.device)
        prompt_embeds, negative_prompt_embeds = self._encode_prompts(inputs, settings)
        sampling = settings.sampling
        with self._activate_denoiser(sampling.step_cache) as backbone:
            if source is not None and generation_options.is_inverting(settings):
                source_embeds = self.prompt_cache.encode([item.source_prompt or "" for item in inputs])
                return sample_inverted(backbone, prompt_embeds, source_embeds, sampling, source, latent_mask, control)
            return sample(
                backbone, noise, prompt_embeds, negative_prompt_embeds, sampling, source, latent_mask, control
            )

    def _find_regions(
        self, inputs: Sequence[GenerationInput], noise: Tensor, rng: PerSampleGenerator, settings: Settings
    ) -> list[np.ndarray]:
        """Return each input's specified region, or else the one that CTS or DiffEdit finds."""
        if all(item.region is not None for item in inputs):
            return [item.region for item in inputs if item.region is not None]
        sources = [item.source for item in inputs if item.source is not None]
        builders = [
            _create_region_builder(source, item.categories, settings)
            for source, item in zip(sources, inputs, strict=True)
        ]
        latents = self._encode_sources(sources)
        if settings.sampling.region == "tokens":
            # The new prompt names an entity that is not in the source, which would mislead the selection.
            embeds = self.prompt_cache.encode([item.source_prompt or "" for item in inputs])
            regions = list(
                map(
                    RegionBuilder.build_from_tokens, builders, *self._select_tokens(latents, noise, embeds), strict=True
                )
            )
        else:
            prompt_embeds = self.prompt_cache.encode([item.prompt for item in inputs])
            source_embeds = self.prompt_cache.encode([item.source_prompt or "" for item in inputs])
            noises = [rng.sample_normal(noise.shape[1:]).to(self.device) for _ in range(settings.sampling.region_draws)]
            control = self._build_control(len(inputs))
            with self._activate_denoiser() as backbone:
                maps = compute_diffedit_map(
                    backbone, prompt_embeds, source_embeds, settings.sampling, latents, noises, control
                )
            regions = list(map(RegionBuilder.build_from_diffedit_map, builders, maps.cpu().numpy(), strict=True))
        return [region if item.region is None else item.region for item, region in zip(inputs, regions, strict=True)]

    def _select_tokens(self, latents: Tensor, noise: Tensor, embeds: TextEmbeddings) -> tuple[np.ndarray, np.ndarray]:
        """Return CTS's bool selection and its logits, each (batch, latent frames, rows, columns)."""
        selector, control = self._selector, self._build_control(len(latents))
        self._placement.activate_model(self.backbone)
        with autocast(self.dtype, self.device):
            selection = selector(latents, noise, embeds, control)
        is_selected, scores = (
            tensor.unflatten(2, selector.grid) for tensor in (selection.mask > 0.5, selection.scores)
        )
        return is_selected.cpu().numpy(), scores.cpu().numpy()

    @contextmanager
    def _activate_denoiser(self, step_cache_threshold: float = 0) -> Iterator[Backbone]:
        """Yield the backbone on the device. It has its own precision, so a caller's autocast is disabled."""
        with autocast(torch.float32, self.device), enable_step_cache(self.backbone, step_cache_threshold):
            yield self._placement.activate_model(self.backbone)

    def _encode_prompts(
        self, inputs: Sequence[GenerationInput], settings: Settings
    ) -> tuple[TextEmbeddings, TextEmbeddings]:
        prompts = [item.prompt for item in inputs]
        negative_prompts = [get_negative_prompt(item.prompt, item.source_prompt, settings) for item in inputs]
        return self.prompt_cache.encode(prompts), self.prompt_cache.encode(negative_prompts)

    def _encode_sources(self, sources: Sequence[np.ndarray]) -> Tensor:
        autoencoder, size = self._placement.activate_model(self.autoencoder), self.settings.video.size
        return torch.stack(
            [autoencoder.encode(np.stack([resize_image(frame, size) for frame in source])) for source in sources]
        )

    def _build_control(self, batch_size: int) -> Tensor | None:
        """Return the control input that keeps no pixel, or None for a backbone without mask conditioning."""
        if not self.settings.model.is_mask_conditioned:
            return None
        condition = self.backbone.build_unconstrained_condition(
            self._placement.activate_model(self.autoencoder), batch_size
        )
        return condition.control if condition else None

    @cached_property
    def _fast_decoder(self) -> Autoencoder:
        return create_fast_decoder(self.autoencoder)

    @cached_property
    def _selector(self) -> TokenSelector:
        if not (weights_path := find_selector_weights(self.settings, self._run_weights)):
            raise InputError(MISSING_SELECTOR)
        return TokenSelector(self.backbone, weights_path, self.prompt_cache.hidden_size, self.device)

    def _plan_memory(self) -> tuple[bool, int]:
        """Return whether to offload, and the largest default batch size that fits."""
        sampling, free_bytes = self.settings.sampling, get_free_bytes(self.device)
        if free_bytes is None or count_bytes(self.backbone) < _SMALL_DENOISER_BYTES:
            return sampling.offload is True, 1 if free_bytes is None else _MAX_DEFAULT_BATCH_SIZE
        estimate = estimate_memory(self.settings, self.dtype)
        offload = not estimate.is_within(free_bytes, offload=False) if sampling.offload == "auto" else sampling.offload
        # The graphs of a guided and an unguided batch keep their activations while the VAE decodes.
        graph_bytes = 2 * estimate.denoiser_activation_bytes if sampling.cuda_graph else 0
        for batch_size in range(_MAX_DEFAULT_BATCH_SIZE, 1, -1):
            if estimate.is_within(free_bytes - batch_size * graph_bytes, offload, batch_size):
                return offload, batch_size
        return offload, 1

    def _check_frames(self, frames: ArrayLike) -> np.ndarray:
        source, frame_count = np.array(frames, order="C"), self.settings.video.frames
        if source.dtype != np.uint8 or source.ndim != 4 or source.shape[::3] != (frame_count, 3) or not source.size:
            raise InputError(
                f"frames is {source.dtype} {source.shape}, but uint8 ({frame_count}, height, width, 3) was expected."
            )
        return source

    def _resolve_settings(self, options: SamplingOptions, has_region: bool = False) -> Settings:
        check_options(options, SamplingOptions)
        settings = apply_options(self.settings, options, has_region)
        if settings.model_copy(update={"sampling": self.settings.sampling}) != self.settings:
            raise InputError("Only sampling settings can change between calls. Pass the others to vidsyn.load.")
        return settings


def _create_region_builder(
    source: np.ndarray, categories: tuple[str | None, str | None], settings: Settings
) -> RegionBuilder:
    return RegionBuilder(source.shape[:3], settings.sampling, settings.model.is_mask_conditioned, *categories)
