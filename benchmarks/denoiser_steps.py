"""The time of one training step and one guided sampling step on a GPU, with random weights at the published size.

    uv run benchmarks/denoiser_steps.py training --preset wan --set train.batch_size=1 --set train.cuda_graph=true
    uv run benchmarks/denoiser_steps.py sampling --set sampling.cuda_graph=true --set sampling.compile=kernels

Only the model's configuration files are read. Training is compared with the same step without compilation, CUDA graphs
and faster layers. Sampling is compared with the upstream diffusers module in the same precision.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from vidsyn.backbones import Backbone, load_backbone
from vidsyn.compilation import compile_for_inference, optimize_backbone
from vidsyn.diffusion.guidance import CFGDenoiser
from vidsyn.encoders.text import TextEmbeddings
from vidsyn.settings import Settings, load_preset, parse_assignment
from vidsyn.training.data.cache_plan import Encoders, load_encoders
from vidsyn.training.devices import create_accelerator
from vidsyn.training.memory import create_zero_batch
from vidsyn.training.model_wrappers import cast_frozen, wrap_blocks
from vidsyn.training.objectives import Objective
from vidsyn.training.step import TrainStep

DEVICE, DTYPE = torch.device("cuda"), torch.bfloat16
WARMUP_COUNT, REPEAT_COUNT = 4, 10


def measure_step(name: str, step: Callable[[], object]) -> float:
    """Print and return the median seconds of `step` after warming up."""
    durations_s = []
    for _ in range(WARMUP_COUNT + REPEAT_COUNT):
        start_s = time.perf_counter()
        step()
        torch.cuda.synchronize()
        durations_s.append(time.perf_counter() - start_s)
    median_s, peak_gb = statistics.median(durations_s[WARMUP_COUNT:]), torch.cuda.max_memory_allocated() / 1e9
    print(
        f"{name}: {1000 * median_s:.1f} ms, {peak_gb:.1f} GB, after {sum(durations_s[:WARMUP_COUNT]):.0f} s of warm-up"
    )
    return median_s


def initialize_randomly(model: nn.Module) -> None:
    """Move `model` from the meta device to the GPU, with the same weights in every call."""
    torch.manual_seed(0)
    for name, tensor in (*model.to_empty(device=DEVICE).named_parameters(), *model.named_buffers()):
        nn.init.normal_(tensor, mean=float(tensor.ndim == 1 and name.endswith("weight")), std=0.01)


def create_models(settings: Settings, with_lora: bool) -> tuple[Backbone, Encoders]:
    """Return a random backbone, and encoders that only provide shapes."""
    torch.cuda.reset_peak_memory_stats()
    with torch.device("meta"):
        backbone = load_backbone(settings, with_lora)
        encoders = load_encoders(backbone, settings.train.stages, DTYPE)
    initialize_randomly(backbone)
    return backbone, encoders


def measure_training(settings: Settings, stage: int, is_optimized: bool) -> float:
    overrides = {"train.stages": [stage]} | ({} if is_optimized else {"train.cuda_graph": False})
    backbone, encoders = create_models(settings.apply_overrides(overrides), with_lora=True)
    if encoders.clip:
        initialize_randomly(encoders.clip.visual)
    objective = Objective(stage, backbone, encoders.clip, encoders.text.hidden_size).to(DEVICE)
    batch = create_zero_batch(settings, stage, encoders, settings.train.batch_size)
    batch = tree_map_only(
        torch.Tensor, lambda values: values.normal_() if values.is_floating_point() else values, batch
    )
    del encoders
    compiles_blocks = is_optimized and optimize_backbone(backbone, settings.train.compile, DTYPE, DEVICE)
    cast_frozen(backbone, DTYPE)
    step, losses = TrainStep(objective, create_accelerator(), DTYPE, None, None), []
    with wrap_blocks(objective.get_blocks(), checkpointed=0, compiled=compiles_blocks):
        name = f"stage {stage}, {'optimized' if is_optimized else 'eager'}"
        duration_s = measure_step(name, lambda: losses.append(step([batch], name)["loss"]))
    print(f"  first and last loss: {losses[0]:.5f}, {losses[-1]:.5f}")
    step.accelerator.free_memory()
    return duration_s


@torch.no_grad()
def measure_sampling(settings: Settings, batch_size: int) -> tuple[float, float]:
    backbone, encoders = create_models(settings.apply_overrides({"train.stages": [0]}), with_lora=False)
    backbone.cast_for_inference(DTYPE)
    latents = torch.randn(batch_size, *encoders.autoencoder.get_latent_shape(settings.video), device=DEVICE)
    tokens = torch.randn(2 * batch_size, encoders.text.length, encoders.text.hidden_size, device=DEVICE, dtype=DTYPE)
    mask, timestep = torch.ones(tokens.shape[:2], dtype=torch.bool, device=DEVICE), torch.tensor(500, device=DEVICE)

    def run_upstream() -> torch.Tensor:
        inputs = torch.cat([latents, latents]).to(DTYPE), timestep.expand(len(tokens)), TextEmbeddings(tokens, mask)
        unconditional, conditional = backbone(*inputs).float().chunk(2)
        return unconditional + 2 * (conditional - unconditional)

    upstream_s, expected = measure_step(f"batch of {batch_size}, upstream", run_upstream), run_upstream()
    compile_for_inference(backbone, settings.sampling.compile, DTYPE, DEVICE)
    backbone.uses_cuda_graphs = settings.sampling.cuda_graph
    negative_embeds, prompt_embeds = map(TextEmbeddings, tokens.chunk(2), mask.chunk(2), strict=True)
    denoiser = CFGDenoiser(backbone, prompt_embeds, negative_embeds, 2)
    duration_s = measure_step(f"batch of {batch_size}, vidsyn", lambda: denoiser(latents, timestep, True))
    print(f"  relative difference: {(denoiser(latents, timestep, True) - expected).norm() / expected.norm():.2%}")
    return upstream_s, duration_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["training", "sampling"])
    parser.add_argument("--preset", default="paper")
    parser.add_argument("--stage", type=int, default=0)
    parser.add_argument("--videos", type=int, default=1, help="the batch size of sampling")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    settings = load_preset(options.preset).apply_overrides(dict(map(parse_assignment, options.set)))
    print(f"{options.preset}, {options.task}, on {torch.cuda.get_device_name()}")
    if options.task == "sampling":
        baseline_s, duration_s = measure_sampling(settings, options.videos)
    else:
        baseline_s, duration_s = (measure_training(settings, options.stage, flag) for flag in (False, True))
    print(f"Speedup: {baseline_s / duration_s:.2f}x")


if __name__ == "__main__":
    main()
