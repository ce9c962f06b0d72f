"""Running the denoiser on fixed tensors, with cached text projections and optionally as a CUDA graph."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
lazy from diffusers import FirstBlockCacheConfig

from vidsyn.backbones import Backbone
from vidsyn.cuda_graphs import GraphedFunction, copy_tensors
from vidsyn.encoders.text import TextEmbeddings

_MAX_CACHED_SHAPES = 2
"""One shape with guidance and one without. It is small because each CUDA graph retains its activation memory."""


class Conditioning(NamedTuple):
    """The denoiser's inputs that are the same in every step."""

    prompt_embeds: TextEmbeddings
    control: Tensor | None


@cache
def _create_cached_class(layer_class: Any) -> type:
    """Return a subclass of `layer_class` that returns the layer's `cached_output` unless that is None."""

    def forward(layer: Any, tokens: Tensor) -> Tensor:
        if layer.cached_output is None:
            return layer_class.forward(layer, tokens)
        # Most backbones repeat the text for each frame. One copy is cached, since Latte's would take gigabytes.
        repeat_count = len(tokens) // len(layer.cached_output)
        return layer.cached_output[:, None].expand(-1, repeat_count, -1, -1).flatten(0, 1)

    return type(layer_class.__name__, (layer_class,), {"forward": forward})


def install_text_cache(backbone: Backbone) -> None:
    """Allow each layer of `backbone` that depends only on the text to return a cached output."""
    for layer in backbone.get_text_layers():
        if not hasattr(layer, "cached_output"):
            layer.__class__ = _create_cached_class(cast(Any, type(layer)))
            vars(layer)["cached_output"] = None


class _DenoiserSession:
    """The fixed input tensors of one batch shape, and the function that denoises them."""

    def __init__(self, backbone: Backbone, latents: Tensor, timesteps: Tensor) -> None:
        # Without reference cycles, dropping a session or its backbone frees the device memory at once.
        self._backbone, session = cast(Backbone, weakref.proxy(backbone)), weakref.proxy(self)
        self._latents, self._timesteps = latents.clone(), timesteps.to(latents.device).clone()
        self._loaded_conditioning: Conditioning | None = None
        self._buffers: tuple[Conditioning, dict[nn.Module, Tensor]]
        self._predict = GraphedFunction(
            lambda: session._predict_buffers(), latents.device, backbone.uses_cuda_graphs, 1
        )
        install_text_cache(backbone)

    def __call__(self, latents: Tensor, timesteps: Tensor, conditioning: Conditioning) -> Tensor:
        if conditioning is not self._loaded_conditioning:
            tensors = conditioning, self._backbone.project_text(conditioning.prompt_embeds)
            if self._loaded_conditioning is None:
                self._buffers = tree_map_only(Tensor, Tensor.clone, tensors)
            copy_tensors(self._buffers, tensors)
            self._loaded_conditioning = conditioning
        copy_tensors((self._latents, self._timesteps), (latents, timesteps))
        was_graphed, prediction = self._predict.is_enabled, self._predict()
        if was_graphed and not self._predict.is_enabled:
            self._backbone.uses_cuda_graphs = False  # capturing other shapes would also fail and log a warning
        return prediction.to(torch.float32, copy=True)

    def _predict_buffers(self) -> Tensor:
        conditioning, text_outputs = self._buffers
        denoiser = self._backbone.denoiser
        step_cache = getattr(denoiser, "is_cache_enabled", False) and denoiser.cache_context(str(len(self._latents)))
        try:
            for layer, output in text_outputs.items():
                vars(layer)["cached_output"] = output
            with step_cache or nullcontext():
                return self._backbone.predict(self._latents, self._timesteps, *conditioning)
        finally:
            for layer in text_outputs:  # training and token selection run the same layers on other texts
                vars(layer)["cached_output"] = None


def run_denoiser(backbone: Backbone, latents: Tensor, timesteps: Tensor, conditioning: Conditioning) -> Tensor:
    """Return the float32 prediction for `latents` (batch, channels, latent frames, h, w) at `timesteps` (batch,)."""
    sessions = backbone.inference_sessions
    key = latents.shape, timesteps.dtype, conditioning.prompt_embeds.tokens.shape, backbone.uses_cuda_graphs
    sessions[key] = sessions.pop(key, None) or _DenoiserSession(backbone, latents, timesteps)
    if len(sessions) > _MAX_CACHED_SHAPES:
        del sessions[next(iter(sessions))]
    return sessions[key](latents, timesteps, conditioning)


@contextmanager
def enable_step_cache(backbone: Backbone, threshold: float) -> Iterator[None]:
    """Skip the later blocks while the first block's output changes by less than `threshold`. 0 disables the cache."""
    if not threshold:
        yield
        return
    uses_cuda_graphs, backbone.uses_cuda_graphs = backbone.uses_cuda_graphs, False  # the comparison runs on the CPU
    backbone.denoiser.enable_cache(FirstBlockCacheConfig(threshold))
    try:
        yield
    finally:
        backbone.denoiser.disable_cache()
        backbone.uses_cuda_graphs = uses_cuda_graphs
