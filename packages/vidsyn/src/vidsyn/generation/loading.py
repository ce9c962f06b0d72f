"""Loading a model for generation in memory, and estimating its GPU memory without loading it."""

from typing import Unpack

from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.files import PathLike
from vidsyn.generation.memory_estimate import GenerationEstimate, estimate_memory
from vidsyn.generation.model import VideoModel
from vidsyn.generation.options import LoadOptions, apply_options, check_options, get_default_settings, get_lora_file
from vidsyn.model_source import log_miniature_notice, open_model
from vidsyn.precision import compute_dtype
from vidsyn_eval.models.model_loading import resolve_device


@check_argument_types
def load(run: PathLike, **options: Unpack[LoadOptions]) -> VideoModel:
    """Load a model that edits and generates videos in memory.

    Args:
        run: A training run (its last finished stage), one of its weights files, a preset's name such as "wan-vace" or
            "miniature", a hub id, or a diffusers directory.
        **options: The sampling and device options that `vidsyn.generation.options.LoadOptions` documents.

    Returns:
        The loaded model.
    """
    check_options(options, LoadOptions)
    source = open_model(run)
    settings = apply_options(get_default_settings(source, options), options)
    log_miniature_notice(settings)
    device, lora = resolve_device(options.get("device", "auto")), get_lora_file(options)
    return VideoModel(settings, source.run_weights, device, lora)


@check_argument_types
def estimate_generation(run: PathLike, **options: Unpack[LoadOptions]) -> GenerationEstimate:
    """Estimate the GPU memory that `load` with the same arguments needs to generate. No weights are downloaded."""
    check_options(options, LoadOptions)
    settings, device = apply_options(open_model(run).settings, options), resolve_device(options.get("device", "auto"))
    # The estimate is for a GPU even if this machine has none, so "auto" resolves to bf16.
    is_gpu_assumed = settings.train.precision == "auto" and device.type != "cuda"
    return estimate_memory(settings, compute_dtype("bf16" if is_gpu_assumed else settings.train.precision, device))
