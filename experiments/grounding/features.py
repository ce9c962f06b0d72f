"""Running the frozen miniature once on each clip, and storing what causal token selection (CTS) reads."""

from pathlib import Path

import torch
from safetensors.torch import save_file

import drivegaze
import vidsyn
from study import get_collision_window
from vidsyn.causal.branch import get_selection_hook_points
from vidsyn.encoders.vision import ClipFrameEncoder
from vidsyn.generation.selector import SELECTION_TIME
from vidsyn.rng import PerSampleGenerator

GAZE_SIZE = (64, 112)
GATE_FRAMES = [0, 5, 10, 15]
"""The paper's gate needs CLIP's tokens, which are computed for these frames of a window only."""


@torch.no_grad()
def extract_features(model: vidsyn.VideoModel, clips: list[drivegaze.Clip], directory: Path, is_prompted: bool) -> None:
    """Store each temporal layer's output as `vidsyn edit` computes it: with no mask that reveals the entity."""
    backbone, autoencoder = model.backbone.to(model.device), model.autoencoder.to(model.device)
    hook_points, condition = get_selection_hook_points(backbone), backbone.build_unconstrained_condition(autoencoder, 1)
    directory.mkdir(parents=True, exist_ok=True)
    for index, clip in enumerate(clips):
        if (path := directory / f"{clip.clip_id}.safetensors").exists():
            continue
        frame_indices = get_collision_window(clip)
        latents = autoencoder.encode(clip.frames(frame_indices, model.settings.video.size))[None]
        noise = PerSampleGenerator([index], torch.device("cpu")).sample_normal(latents.shape[1:]).to(model.device)
        prompt_embeds = model.prompt_cache.encode([clip.prompt if is_prompted else ""])
        with backbone.capture_features(hook_points, latents.shape) as features:
            times = torch.tensor([SELECTION_TIME], device=model.device)
            backbone.denoise(latents, noise, times, prompt_embeds, condition.control)
        tensors = {f"point{tap_index}": feature.half().cpu().contiguous() for tap_index, feature in enumerate(features)}
        save_file(tensors | {"gaze": torch.from_numpy(clip.maps(frame_indices, GAZE_SIZE))}, path)


def compute_gate_inputs(encoder: ClipFrameEncoder, clips: list[drivegaze.Clip]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return CLIP's tokens (clips, 4, tokens, width) and the gaze maps at CLIP's size, for `GATE_FRAMES`."""
    windows = [[get_collision_window(clip)[index] for index in GATE_FRAMES] for clip in clips]
    tokens = [
        encoder.compute_tokens(clip.frames(window, encoder.size)) for clip, window in zip(clips, windows, strict=True)
    ]
    maps = [torch.from_numpy(clip.maps(window, encoder.size)) for clip, window in zip(clips, windows, strict=True)]
    return torch.stack(tokens), torch.stack(maps)
