"""Loading datasets and packs in PyTorch. Only this subpackage requires torch, which the extra `torch` installs."""

from drivegaze.torch.gaze_clips import GazeClips
from drivegaze.torch.item import GazeItem

__all__ = ["GazeClips", "GazeItem"]
