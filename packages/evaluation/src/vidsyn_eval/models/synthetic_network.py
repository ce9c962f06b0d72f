"""A small convolutional detector of the synthetic road users of `drivegaze demo`.

Each cell of a grid predicts the category of the road user around it and the distances to its box's sides, as in FCOS.
"""

import torch
from torch import Tensor, nn

CATEGORIES = ("pedestrian", "cyclist", "motorbike", "car", "truck")
INPUT_SIZE = (128, 224)
STRIDE = 8
_HEAD_CHANNELS = 64


class SyntheticDetectorNetwork(nn.Module):
    """A feature pyramid with one prediction head. Its attribute names are the keys of the stored weights."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_create_stage(3, 24, 1), _create_stage(24, 48, 2))
        self.stages = nn.ModuleList([_create_stage(48, 80, 2), _create_stage(80, 112, 3), _create_stage(112, 112, 2)])
        self.laterals = nn.ModuleList(nn.Conv2d(channels, _HEAD_CHANNELS, 1) for channels in (80, 112, 112))
        output = nn.Conv2d(_HEAD_CHANNELS, len(CATEGORIES) + 4, 1)
        self.head = nn.Sequential(_create_stage(_HEAD_CHANNELS, _HEAD_CHANNELS, 2, stride=1), output)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Map (batch, 3, 128, 224) in [0, 1] to logits (batch, cells, categories) and boxes (batch, cells, 4)."""
        features, pyramid = self.stem(4 * pixels - 2), []
        for stage, lateral in zip(self.stages, self.laterals, strict=True):
            features = stage(features)
            pyramid.append(lateral(features))
        merged = torch.stack(
            [nn.functional.interpolate(level, pyramid[0].shape[2:], mode="bilinear") for level in pyramid]
        )
        logits, distances = self.head(merged.sum(dim=0)).float().flatten(2).mT.split([len(CATEGORIES), 4], dim=2)
        distances, centers = nn.functional.softplus(distances) / 5, get_cell_centers(pixels.device)
        return logits - 4, torch.cat([centers - distances[..., :2], centers + distances[..., 2:]], dim=2)


def get_cell_centers(device: torch.device) -> Tensor:
    """Return (cells, 2): the x and y of each cell's center as fractions of the frame, in row-major order."""
    y, x = ((torch.arange(side // STRIDE, device=device) + 0.5) * STRIDE / side for side in INPUT_SIZE)
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1).flatten(0, 1)


def _create_stage(in_channels: int, out_channels: int, depth: int, stride: int = 2) -> nn.Sequential:
    layers: list[nn.Module] = []
    for index in range(depth):
        channels, layer_stride = (out_channels, 1) if index else (in_channels, stride)
        layers += [nn.Conv2d(channels, out_channels, 3, layer_stride, 1, bias=False)]
        layers += [nn.BatchNorm2d(out_channels), nn.ReLU()]
    return nn.Sequential(*layers)
