"""Train a small attention model on a dataset's train split, and score it on the test split.

    uv run examples/attention_model.py DATASET [STEPS [RUN.parquet]]

The model predicts a frame's gaze map from that frame and two earlier ones. It runs on a GPU if one is available, and
otherwise on the CPU. STEPS defaults to 400. If RUN.parquet is given, the scores are saved for `vidsyn-eval compare`.
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler

from drivegaze.torch import GazeClips
from vidsyn_eval import SaliencySettings, saliency_table, score_saliency

WINDOW_LENGTH, FRAME_STRIDE, FRAME_SIZE, BATCH_SIZE = 6, 4, (72, 128), 8
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build_conv_block(in_channels: int, out_channels: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    """Build a 3x3 convolution, with normalization and activation."""
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=dilation, dilation=dilation)
    return nn.Sequential(convolution, nn.GroupNorm(4, out_channels), nn.ReLU())


class AttentionModel(nn.Module):
    """A fully convolutional network on a frame and its differences from the two previous frames of the window."""

    def __init__(self) -> None:
        super().__init__()
        blocks = [build_conv_block(9, 16, stride=2), build_conv_block(16, 32, stride=2)]
        blocks += [build_conv_block(32, 32, dilation=dilation) for dilation in (1, 2, 4)]
        self.layers = nn.Sequential(*blocks, nn.Conv2d(32, 1, 1))

    def forward(self, video: torch.Tensor) -> torch.Tensor:
        """Map `video` (batch, frames, 3, height, width) to log densities (batch, frames - 2, height, width)."""
        current = video[:, 2:]
        inputs = torch.cat([current - 0.5, 4 * (current - video[:, 1:-1]), 4 * (current - video[:, :-2])], 2)
        logits = nn.functional.interpolate(self.layers(inputs.flatten(0, 1)), FRAME_SIZE, mode="bilinear")
        return logits.flatten(1).log_softmax(1).view(len(video), -1, *FRAME_SIZE)


def main(dataset: str, step_count: int, run_path: str | None) -> None:
    train_windows = GazeClips(dataset, WINDOW_LENGTH, FRAME_SIZE, stride=FRAME_STRIDE, hop=1, split="train")
    test_windows = GazeClips(dataset, 3, FRAME_SIZE, stride=FRAME_STRIDE, hop=FRAME_STRIDE, split="test")
    if not any(clip.split for clip in train_windows.dataset):
        sys.exit(f"{dataset} has no splits, so no clip would be held out. Add annotations with a `split` column.")
    torch.manual_seed(0)
    model = AttentionModel().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=step_count)
    sampler = RandomSampler(train_windows, num_samples=step_count * BATCH_SIZE)
    for step, batch in enumerate(DataLoader(train_windows, BATCH_SIZE, sampler=sampler, num_workers=2), 1):
        video, gaze = batch["video"].to(DEVICE), batch["gaze"][:, 2:, 0].to(DEVICE)
        if step % 2:
            video, gaze = video.flip(-1), gaze.flip(-1)
        density = gaze / gaze.sum((2, 3), keepdim=True).clamp(min=1e-6)  # a frame without gaze adds no loss
        loss = nn.functional.kl_div(model(video), density, reduction="batchmean") / (WINDOW_LENGTH - 2)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        if step % 25 == 0:
            print(f"step {step} of {step_count}: KL divergence {loss.item():.2f}", file=sys.stderr)

    model.eval().requires_grad_(False)
    items = DataLoader(test_windows, batch_size=None, num_workers=2)
    predictions = ((item["clip_id"], item["frames"][2:], model(item["video"][None].to(DEVICE))[0]) for item in items)
    scores = score_saliency(predictions, dataset, SaliencySettings(log_density=True))
    print(saliency_table(scores))
    if run_path:
        scores.save(run_path)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 400, sys.argv[3] if len(sys.argv) > 3 else None)
