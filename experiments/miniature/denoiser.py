"""Training the miniature's denoiser: on single frames, then inflated on windows, then refined on further scenes."""

from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL, DDIMScheduler, UNet2DConditionModel, UNet3DConditionModel
from torch import Tensor

from optimization import DEVICE, compile_function, enable_autocast, sample_indices, sample_uniform, train_model
from scenes import FRAME_SIZE, PROMPT_FORMS, SHARD_SCENES, STORED_FRAMES, WINDOW_FRAMES, list_prompts, read_shards
from vae import LATENT_CHANNELS, convert_to_pixels
from vidsyn.backbones.masked_unet3d import build_control
from vidsyn.backbones.unet3d import inflate_unet
from vidsyn.encoders.text import ClipTextEncoder
from vidsyn.settings import load_preset

ROWS, COLUMNS = FRAME_SIZE[0] // 8, FRAME_SIZE[1] // 8
LEARNING_RATES = {"image": 2.5e-3, "video": 1.2e-3, "refine": 7e-4}
_PROMPT_DROPOUT = 0.1


def create_scheduler() -> DDIMScheduler:
    return DDIMScheduler(
        beta_schedule="scaled_linear",
        beta_start=0.00085,
        beta_end=0.024,
        steps_offset=1,
        prediction_type="v_prediction",
        clip_sample=False,
        set_alpha_to_one=False,
    )


def rasterize_boxes(boxes: Tensor) -> Tensor:
    """Convert boxes (batch, frames, 4) to bool (batch, 1, frames, ROWS, COLUMNS) of the latents that they touch."""
    x0, y0, x1, y1 = boxes[:, None, :, None, None].unbind(-1)
    x, y = torch.arange(COLUMNS, device=DEVICE), torch.arange(ROWS, device=DEVICE)[:, None]
    return (x + 1 > x0 * COLUMNS) & (x < x1 * COLUMNS) & (y + 1 > y0 * ROWS) & (y < y1 * ROWS)


def sample_masks(boxes: Tensor) -> Tensor:
    """Mask the entity's boxes with random margins (80%), or everything. In 20%, the first frames stay unmasked."""
    count, frame_count = boxes.shape[:2]
    union = torch.cat([boxes[..., :2].amin(1, keepdim=True), boxes[..., 2:].amax(1, keepdim=True)], dim=-1)
    boxes = torch.where(sample_uniform(count, 1, 1) < 0.15, union, boxes)
    margins = 0.02 + 0.2 * (boxes[..., 2:] - boxes[..., :2]).repeat(1, 1, 2) * sample_uniform(count, 1, 4)
    wide_margins = 0.25 * sample_uniform(count, 1, 4) * (sample_uniform(count, 1, 1) < 0.55)
    margins = margins + torch.cat([wide_margins[..., :3], wide_margins[..., 3:] / 2], dim=-1)
    mask = rasterize_boxes(torch.cat([boxes[..., :2] - margins[..., :2], boxes[..., 2:] + margins[..., 2:]], dim=-1))
    is_unconstrained, is_continued = sample_uniform(2, count, 1, 1, 1, 1).unbind()
    is_unconstrained = is_unconstrained < 0.2
    is_continued = is_continued < 0.125 + 0.375 * is_unconstrained
    context_count = (
        (sample_uniform(count, 1, 1, 1, 1).square() * frame_count / 2).long() + (frame_count > 1)
    ) * is_continued
    return (mask | is_unconstrained) & (torch.arange(frame_count, device=DEVICE)[:, None, None] >= context_count)


def load_initial_model(work_directory: Path, stage: str) -> tuple[Any, set[str]]:
    """Return the model that `stage` starts from, and the names of its untrained temporal weights."""
    if stage == "refine":
        return UNet3DConditionModel.from_pretrained(work_directory / "video"), set()
    if stage == "video":
        unet, new_names = inflate_unet(UNet2DConditionModel.from_pretrained(work_directory / "image"))
        for name in new_names:
            if ".proj_out." in name:
                torch.nn.init.zeros_(unet.get_parameter(name))
        return unet, new_names
    unet = UNet2DConditionModel(
        sample_size=ROWS,
        in_channels=2 * LATENT_CHANNELS + 1,
        out_channels=LATENT_CHANNELS,
        block_out_channels=(96, 128, 160),
        layers_per_block=1,
        attention_head_dim=(3, 4, 5),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=512,
        use_linear_projection=True,
        norm_num_groups=16,
    )
    torch.nn.init.zeros_(unet.conv_out.weight)
    return unet, set()


def train_denoiser(work_directory: Path, stage: str, shard_count: int, batch_size: int, duration_s: float) -> None:
    """Train `stage` with v-prediction, and save the model in the directory of that name."""
    frame_count, scene_count = 1 if stage == "image" else WINDOW_FRAMES, shard_count * SHARD_SCENES
    unet, new_names = load_initial_model(work_directory, stage)
    unet.to(DEVICE).eval()
    for weight in unet.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    alphas_cumprod = create_scheduler().alphas_cumprod.to(DEVICE)
    prompt_embeds = ClipTextEncoder(load_preset("miniature").clip).encode(list_prompts()).tokens.to(DEVICE)
    all_latents = torch.randn(
        scene_count, STORED_FRAMES, LATENT_CHANNELS, ROWS, COLUMNS, device=DEVICE, dtype=torch.half
    )
    all_boxes = sample_uniform(scene_count, STORED_FRAMES, 4)
    labels = torch.zeros(scene_count, dtype=torch.long, device=DEVICE)

    def load_data() -> None:
        vae = AutoencoderKL.from_pretrained(work_directory / "vae").to(DEVICE, memory_format=torch.channels_last)
        for index, shard in enumerate(read_shards(work_directory, shard_count)):
            rows = slice(index * SHARD_SCENES, (index + 1) * SHARD_SCENES)
            batches = torch.from_numpy(shard["frames"]).flatten(0, 1).split(250)
            with enable_autocast():
                latents = torch.cat([vae.encode(convert_to_pixels(batch)).latent_dist.mean for batch in batches])
            all_latents[rows] = latents.unflatten(0, (SHARD_SCENES, STORED_FRAMES))
            all_boxes[rows], labels[rows] = (
                torch.from_numpy(shard["boxes"][:, :, 0, :4]),
                torch.from_numpy(shard["labels"]),
            )

    @compile_function
    def predict_velocity(inputs: Tensor, timesteps: Tensor, embeds: Tensor) -> Tensor:
        if frame_count > 1:
            return unet(inputs, timesteps, embeds, return_dict=False)[0]
        inputs = inputs[:, :, 0].contiguous(memory_format=torch.channels_last)
        return unet(inputs, timesteps, embeds, return_dict=False)[0][:, :, None]

    def compute_loss() -> Tensor:
        scenes = sample_indices(scene_count, batch_size)
        first_frames = sample_indices(STORED_FRAMES - frame_count + 1, batch_size)
        indices = scenes[:, None], first_frames[:, None] + torch.arange(frame_count, device=DEVICE)
        latents, boxes = all_latents[indices].transpose(1, 2).float(), all_boxes[indices]
        forms = (sample_indices(2 * PROMPT_FORMS, batch_size) - PROMPT_FORMS).clamp(min=0)  # mostly the full prompt
        prompt_indices = (1 + labels[scenes] * PROMPT_FORMS + forms) * (sample_uniform(batch_size) > _PROMPT_DROPOUT)
        times = (torch.arange(batch_size, device=DEVICE) + sample_uniform(batch_size)) / batch_size
        timesteps = (999 * times ** (1.3 if stage == "image" else 1.1)).long()
        alpha_squared = alphas_cumprod[timesteps].view(-1, 1, 1, 1, 1)
        alpha_t, sigma_t = alpha_squared.sqrt(), (1 - alpha_squared).sqrt()
        noise, mask = torch.randn_like(latents), sample_masks(boxes)
        inputs = torch.cat([alpha_t * latents + sigma_t * noise, build_control(latents, mask)], dim=1)
        with enable_autocast():
            prediction = predict_velocity(inputs, timesteps, prompt_embeds[prompt_indices])
        errors = (prediction.float() - (alpha_t * noise - sigma_t * latents)).square()
        # The entity counts most, and samples with small masks count more than their area alone would give them.
        weights = 0.02 + mask * (0.3 + 0.7 * rasterize_boxes(boxes))
        return (errors * weights / weights.mean(dim=(2, 3, 4), keepdim=True).sqrt()).mean() / weights.mean().sqrt()

    def get_learning_rate_scale(name: str) -> float:
        return 0.35 if stage == "video" and name not in new_names else 1.0

    train_model(unet, compute_loss, LEARNING_RATES[stage], duration_s, load_data, get_learning_rate_scale)
    unet.save_pretrained(work_directory / stage)
