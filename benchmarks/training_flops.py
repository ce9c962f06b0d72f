"""Count the floating-point operations of the paper's full training schedule, in vidsyn and in the baseline.

    uv run benchmarks/training_flops.py [--set model.pretrained=DIRECTORY]

They are counted on the meta device, so only the models' configurations are read, and no GPU is needed.
"""

import argparse
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch.utils.flop_counter import FlopCounterMode

from baseline_training import apply_published_procedure
from vidsyn.backbones import Backbone, load_backbone
from vidsyn.causal.grounding import ANSWER_TOKENS, QUESTION_TOKENS
from vidsyn.diffusion.sampler import sample
from vidsyn.runs import STAGES
from vidsyn.settings import Settings, load_preset, parse_assignment
from vidsyn.training.data.cache_plan import Encoders, load_encoders
from vidsyn.training.data.sampler import ANSWER_COUNT
from vidsyn.training.memory import MemoryEstimator, create_zero_batch
from vidsyn.training.model_wrappers import wrap_blocks
from vidsyn.training.objectives import Objective
from vidsyn.training.validation import get_validation_sampling

PAPER_CLIPS = 6492
GPU_BYTES = 23 * 2**30
"""The memory of a 24 GB GPU that the driver leaves available."""
TEXTS_PER_CLIP = 2 + ANSWER_COUNT
"""The worst case for a cache: no two clips share a prompt, a prevention or an answer."""


def count_frames_per_clip(settings: Settings) -> int:
    """Return the number of frames in the union of a clip's windows, which have the collision in their last quarter."""
    return settings.video.frames + settings.video.frames // 4 - 1


def count_flops(work: Callable[[], object]) -> int:
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def count_step_flops(
    backbone: Backbone, encoders: Encoders, stage: int, checkpointed: float, is_baseline: bool = False
) -> int:
    settings, objective = backbone.settings, Objective(stage, backbone, encoders.clip, encoders.text.hidden_size)
    batch = create_zero_batch(settings, stage, encoders, settings.train.batch_size)
    with (
        apply_published_procedure() if is_baseline else nullcontext(),
        wrap_blocks(objective.get_blocks(), checkpointed=checkpointed, compiled=False),
    ):
        return count_flops(lambda: objective(batch)["loss"].mean().backward())


@torch.no_grad()
def count_validation_flops(backbone: Backbone, encoders: Encoders) -> int:
    """Count the operations of validation in all stages, which the baseline does not have."""
    settings, train = backbone.settings, backbone.settings.train
    batch, objective = (
        create_zero_batch(settings, 2, encoders, 1),
        Objective(2, backbone, encoders.clip, encoders.text.hidden_size),
    )
    latents = batch["moments"][:, :, 0].transpose(1, 2)
    clip_flops = count_flops(
        lambda: sample(backbone, latents, batch["prompt"], batch["prompt"], get_validation_sampling(settings), None)
    )
    clip_flops += count_flops(lambda: encoders.autoencoder.vae.decode(latents[0].transpose(0, 1)))
    validation_count = train.steps // train.watch_every if train.watch_every else 0
    return validation_count * (len(STAGES) * 2 * clip_flops + train.watch_clips * count_flops(lambda: objective(batch)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    settings = load_preset("paper").apply_overrides(dict(map(parse_assignment, parser.parse_args().set)))
    video, steps, sample_count = settings.video, settings.train.steps, settings.train.steps * settings.train.batch_size
    fractions = [
        MemoryEstimator(settings, stage, torch.bfloat16).find_checkpoint_fraction(1, GPU_BYTES) for stage in STAGES
    ]
    torch.set_default_device("meta")
    backbone = load_backbone(settings)
    encoders = load_encoders(backbone, STAGES, torch.float32)
    vae = count_flops(lambda: encoders.autoencoder.compute_moments(torch.zeros(1, *video.size, 3)))
    clip = count_flops(lambda: encoders.clip.compute_tokens(torch.zeros(1, *encoders.clip.size, 3)))
    prompt, question, answer = (
        count_flops(lambda length=length: encoders.text.model(torch.zeros(1, length, dtype=torch.long)))
        for length in (encoders.text.length, QUESTION_TOKENS, ANSWER_TOKENS)
    )

    def count_stage_flops(checkpoint_fractions: Sequence[float], is_baseline: bool = False) -> list[int]:
        return [
            steps * count_step_flops(backbone, encoders, stage, checkpoint_fractions[stage], is_baseline)
            for stage in STAGES
        ]

    encoding_flops = sample_count * (
        video.frames * (len(STAGES) * vae + clip) + 4 * prompt + question + ANSWER_COUNT * answer
    )
    caching_flops = PAPER_CLIPS * (count_frames_per_clip(settings) * (vae + clip) + 2 * prompt + ANSWER_COUNT * answer)
    validation_flops = count_validation_flops(backbone, encoders)
    rows = {
        "baseline": [encoding_flops, *count_stage_flops([1, 1, 1], is_baseline=True), 0],
        "vidsyn": [caching_flops, *count_stage_flops([0, 0, 0]), validation_flops],
        f"vidsyn on 24 GB, checkpointing {fractions} of the blocks": [
            caching_flops,
            *count_stage_flops(fractions),
            validation_flops,
        ],
    }
    print("| PFLOP | encoders | stage 0 | stage 1 | stage 2 | validation | total | reduction |\n" + "|---" * 8 + "|")
    for name, counts in rows.items():
        cells = " | ".join(f"{count / 1e15:,.0f}" for count in (*counts, sum(counts)))
        print(f"| {name} | {cells} | {sum(next(iter(rows.values()))) / sum(counts):.2f}x |")
    literal_flops = sum(rows["baseline"]) + 2 * sample_count * video.frames * clip
    print(f"\nIf the baseline also ran CLIP in stages 0 and 1: {literal_flops / sum(rows['vidsyn']):.2f}x.")


if __name__ == "__main__":
    main()
