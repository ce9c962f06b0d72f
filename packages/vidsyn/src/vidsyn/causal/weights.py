"""Finding and loading the weights of causal token selection (CTS) and grounding (CTG), in a run or a pipeline."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from drivegaze.utils.errors import InputError
from vidsyn.pretrained import CAUSAL_WEIGHTS, find_file
from vidsyn.runs import read_checkpoint_metadata
from vidsyn.settings import Settings

_PREFIX = "causal."


def find_pretrained_causal_weights(settings: Settings) -> Path | None:
    """Return the pretrained pipeline's CTS and CTG weights file, or None if it has none or `settings` cannot use it."""
    if not settings.model.pretrained or settings.causal.gate or not settings.causal.enabled:
        return None
    return find_file(settings.model.pretrained, CAUSAL_WEIGHTS)


def find_selector_weights(settings: Settings, run_weights: Path | None) -> Path | None:
    """Return the file with a CTS that needs no gaze: the run's stage 2, else the pretrained model's, else None."""
    if run_weights and settings.uses_grounding(read_checkpoint_metadata(run_weights).stage):
        return None if settings.causal.gate else run_weights
    return find_pretrained_causal_weights(settings)


def read_causal_weights(path: Path) -> dict[str, Tensor]:
    """Return the tensors of CTS and CTG in a safetensors file, under their stored names."""
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys() if name.startswith(_PREFIX)}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{path} is not an intact safetensors file: {error}") from None


def load_causal_weights(branch: nn.Module, path: Path) -> bool:
    """Load `branch` from `path`, and return True. If a name or shape differs, load nothing and return False."""
    stored = {name.removeprefix(_PREFIX): tensor for name, tensor in read_causal_weights(path).items()}
    expected_shapes = {name: tensor.shape for name, tensor in branch.state_dict().items()}
    if {name: tensor.shape for name, tensor in stored.items()} != expected_shapes:
        return False
    branch.load_state_dict(stored)
    return True
