"""Train a small accident anticipation model on one dataset's train split, and score it on another's test split.

    uv run examples/anticipation.py TRAIN_DATASET TEST_DATASET scores.csv [--split test]

TRAIN_DATASET contains pairs from `drivegaze import n2a`, or real accidents, whose normal driving provides the negative
examples. A frame's score depends only on that frame and earlier ones.
"""

import argparse
import csv
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import drivegaze
from drivegaze.utils.errors import format_count
from drivegaze.utils.files import write_atomically
from vidsyn_eval import downstream_table, labelled_windows, score_anticipation, source_clip

WINDOW_LENGTH, FRAME_SIZE, BATCH_SIZE, DEFAULT_STEPS = 16, (96, 96), 16, 300
INPUT_SIZE = (48, 48)
"""The model's input is small, which removes the fine detail where a generator's artifacts are most visible."""


def build_conv_block(in_channels: int, out_channels: int) -> nn.Module:
    """Build a convolution of stride 2, with normalization and activation."""
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())


class AnticipationModel(nn.Module):
    """A convolutional encoder of frames and frame differences, followed by a GRU."""

    def __init__(self) -> None:
        super().__init__()
        blocks = build_conv_block(6, 16), build_conv_block(16, 32), build_conv_block(32, 32)
        self.encoder = nn.Sequential(*blocks, nn.Flatten(), nn.Dropout(0.2))
        self.gru = nn.GRU(32 * (INPUT_SIZE[0] // 8) * (INPUT_SIZE[1] // 8), 32, batch_first=True)
        self.head = nn.Linear(32, 1)

    def forward(self, video: torch.Tensor) -> torch.Tensor:
        """Map `video` (batch, frames, 3, height, width) to logits (batch, frames)."""
        delayed = video[:, (torch.arange(video.shape[1]) - 2).clamp(min=0)]
        inputs = torch.cat([video - video.mean((3, 4), keepdim=True), 2 * (video - delayed)], 2).flatten(0, 1)
        features = self.encoder(inputs.contiguous(memory_format=torch.channels_last))
        return self.head(self.gru(features.view(*video.shape[:2], -1))[0])[..., 0]


def preprocess_clip(clip: np.ndarray) -> torch.Tensor:
    """Convert uint8 (frames, height, width, 3) to (frames, 3, *INPUT_SIZE) in [0, 1]."""
    return functional.interpolate(torch.tensor(clip).permute(0, 3, 1, 2) / 255, INPUT_SIZE, mode="area").contiguous()


def build_blur_matrix(length: int, sigma_px: torch.Tensor) -> torch.Tensor:
    """Return the matrix (length, length) that applies a Gaussian blur along one axis."""
    indices = torch.arange(length)
    return (-((indices - indices[:, None]) ** 2) / (2 * sigma_px**2)).clamp(min=-30).softmax(1)


def apply_augmentation(video: torch.Tensor) -> torch.Tensor:
    """Randomize blur, saturation and flicker, which would otherwise distinguish generated clips from real ones."""
    sigma_px = 0.2 + 1.3 * torch.rand(())
    video = build_blur_matrix(INPUT_SIZE[0], sigma_px) @ video @ build_blur_matrix(INPUT_SIZE[1], sigma_px).T
    video = torch.lerp(video.mean(1, keepdim=True), video, 0.4 + 1.0 * torch.rand(()).item())
    gain = (0.25 * torch.randn(()) + 0.08 * torch.randn(3, 1, 1) + 0.01 * torch.randn(len(video), 1, 1, 1)).exp()
    video = gain * video + 0.03 * torch.rand(()) * torch.randn_like(video)
    return video.flip(-1) if torch.rand(()) < 0.5 else video


def train(clips: np.ndarray, labels: np.ndarray, seed: int = 0, steps: int = DEFAULT_STEPS) -> AnticipationModel:
    """Train a model on class-balanced batches.

    Args:
        clips: The videos, as uint8 RGB (clips, frames, height, width, 3).
        labels: For each clip, 1 if it ends in a collision and otherwise 0. Both values must occur.
        seed: The seed of the initial weights, the batches and the augmentation. The default is 0.
        steps: The number of optimizer steps. The default is 300.

    Returns:
        The trained model, in evaluation mode.
    """
    videos, targets = [preprocess_clip(clip) for clip in clips], torch.tensor(np.asarray(labels), dtype=torch.float32)
    if len(targets) != len(videos) or set(targets.tolist()) != {0, 1}:
        raise drivegaze.InputError(
            f"`labels` must contain both 0 and 1, with one label for each of {format_count(len(videos), 'clip')}, "
            f"got {format_count(len(targets), 'label')} with the values {targets.unique().tolist()}."
        )
    class_indices = [torch.nonzero(targets == label)[:, 0] for label in (0, 1)]
    # An early frame may not show the hazard yet, so the loss weight increases toward the collision.
    weights = torch.linspace(-2, 0, clips.shape[1]).exp()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AnticipationModel()
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
        for _ in range(steps):
            batch = torch.cat([indices[torch.randint(len(indices), (BATCH_SIZE // 2,))] for indices in class_indices])
            logits = model(torch.stack([apply_augmentation(videos[index]) for index in batch]))
            loss = functional.binary_cross_entropy_with_logits(logits, targets[batch, None].expand_as(logits), weights)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
    return model.eval()


@torch.no_grad()
def score(model: AnticipationModel, clips: np.ndarray) -> np.ndarray:
    """Predict the probability of an upcoming accident in each frame.

    Args:
        model: A model that `train` returned.
        clips: The videos, as uint8 RGB (clips, frames, height, width, 3).

    Returns:
        The probabilities, as float32 (clips, frames).
    """
    return np.stack([model(preprocess_clip(clip)[None])[0].sigmoid().numpy() for clip in clips])


def main(train_dataset: Path, test_dataset: Path, table: Path, split: str, steps: int) -> None:
    if table.exists():
        raise drivegaze.InputError(f"{table} already exists. Specify a new file for the scores.")
    test_clips = [clip for clip in drivegaze.open(test_dataset).select(split) if clip.video]
    candidates = [clip for clip in drivegaze.open(train_dataset).select("train") if clip.video]
    # A pair that was generated from a test clip would leak that clip into training.
    test_sources = set(map(source_clip, test_clips))
    if not (train_clips := [clip for clip in candidates if source_clip(clip) not in test_sources]):
        raise drivegaze.InputError(f"{train_dataset} has no training video that is independent of the test clips.")
    windows = [(clip, *window) for clip in train_clips for window in labelled_windows(clip, WINDOW_LENGTH)]
    excluded = format_count(len(candidates) - len(train_clips), "clip")
    print(f"Training on {format_count(len(windows), 'window')}, excluding {excluded} from test clips.", file=sys.stderr)
    videos = np.array([clip.frames(frames, FRAME_SIZE) for clip, frames, _ in windows])
    model = train(videos, np.array([has_accident for _, _, has_accident in windows]), steps=steps)

    with write_atomically(table) as temporary_path, temporary_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["clip_id", "frame", "score"])
        for clip in test_clips:
            # The leading space stops a spreadsheet from evaluating the id as a formula.
            clip_id = " " * clip.clip_id.startswith(("=", "+", "-", "@")) + clip.clip_id
            for frames, _ in labelled_windows(clip, WINDOW_LENGTH):
                scores = score(model, clip.frames(frames, FRAME_SIZE)[None])[0]
                writer.writerows((clip_id, frame, f"{value:.7f}") for frame, value in zip(frames, scores, strict=True))
    print(downstream_table(score_anticipation(table, test_dataset, split=split, window=WINDOW_LENGTH)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train_dataset", type=Path, help="Train on the split `train` of this dataset.")
    parser.add_argument("test_dataset", type=Path, help="Score the clips of this dataset.")
    parser.add_argument("table", type=Path, help="Write the score of each frame to this new CSV file.")
    parser.add_argument("--split", default="test", help="Score this split of the test dataset (default: test).")
    parser.add_argument("--steps", type=int, default=DEFAULT_STEPS, help="Train for this many steps (default: 300).")
    try:
        main(**vars(parser.parse_args()))
    except drivegaze.InputError as error:
        sys.exit(f"Error: {error}")
