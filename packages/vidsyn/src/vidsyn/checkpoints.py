"""Reading and atomic writing of weights and optimizer state as safetensors. A file holds only trainable weights."""

import json
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Protocol

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.utils.files import sync_file, write_atomically
from vidsyn.runs import CheckpointMetadata, read_checkpoint_metadata

_OPTIMIZER_PREFIX = "optimizer."


class OptimizerState(Protocol):
    """The state that resuming needs in addition to the weights."""

    @property
    def optimizer(self) -> torch.optim.Optimizer: ...

    @property
    def scaler(self) -> torch.amp.GradScaler: ...


def add_key_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors` with `prefix` and a dot before each name."""
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert I/O errors of safetensors and tokenizers, which are not OSError, to an InputError that names `path`."""
    try:
        yield
    except Exception as error:
        if "(os error " not in str(error):
            raise
        raise InputError(f"{path} cannot be written: {error}") from None


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Write `tensors` to the safetensors file `path` atomically, and flush it to disk."""
    with write_atomically(path) as temporary_path:
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode
        with translate_write_errors(path):
            host_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
            save_file(host_tensors, temporary_path, metadata)
        temporary_path.chmod(default_mode)  # safetensors sets mode 0600, but other users may need to read it
        sync_file(temporary_path)


def save(path: Path, position: CheckpointMetadata, weights: Mapping[str, Tensor]) -> None:
    """Write the `weights` of a finished stage."""
    write_tensors(path, weights, {"position": json.dumps(position._asdict())})


class CheckpointWriter(AbstractContextManager["CheckpointWriter"]):
    """Writes checkpoints on a thread, from a copy in main memory, so that training continues meanwhile."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def save(
        self, path: Path, position: CheckpointMetadata, weights: Mapping[str, Tensor], optimizer_state: OptimizerState
    ) -> None:
        """Wait for the previous checkpoint, copy `weights` and the optimizer's state, and start writing them."""
        self._wait_for_write()
        tensors = dict(weights)
        for index, state in optimizer_state.optimizer.state_dict()["state"].items():
            tensors |= add_key_prefix(f"{_OPTIMIZER_PREFIX}{index}", state)
        copies = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
        metadata = {
            "position": json.dumps(position._asdict()),
            "scaler": json.dumps(optimizer_state.scaler.state_dict()),
        }
        self._pending = self._executor.submit(write_tensors, path, copies, metadata)

    def raise_if_failed(self) -> None:
        """If the background write has finished with an error, such as a full disk, raise that error."""
        if self._pending and self._pending.done():
            self._wait_for_write()

    def _wait_for_write(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def __exit__(self, *_: object) -> None:
        with self._executor:
            self._wait_for_write()


def check_frozen_digest(path: Path, frozen_digest: str) -> None:
    """Raise an InputError unless `path` was trained on the frozen weights with `frozen_digest`."""
    if read_checkpoint_metadata(path).inherited != frozen_digest:
        raise InputError(f"{path} was trained on other pretrained weights than those in model.pretrained.")


def remove_temporary_files(directory: Path) -> None:
    """Delete the temporary files of safetensors in `directory`. A killed run can leave gigabytes in them."""
    for path in directory.glob(f".tmp{'[0-9A-Za-z]' * 6}"):
        path.unlink()


@torch.no_grad()
def load(
    path: Path, frozen_digest: str, weights: Mapping[str, Tensor], optimizer_state: OptimizerState | None = None
) -> None:
    """Copy the tensors in `path` into `weights`, and restore `optimizer_state` if it is provided."""
    check_frozen_digest(path, frozen_digest)
    with safe_open(path, "pt") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118 - not a dict
        if mismatched_names := [name for name, tensor in weights.items() if shapes.get(name) != list(tensor.shape)]:
            raise InputError(f"{path} does not fit the run's settings: {format_truncated_list(mismatched_names, 3)}.")
        for name, tensor in weights.items():
            tensor.copy_(file.get_tensor(name))
        if optimizer_state:
            state: dict[int, dict[str, Tensor]] = {}
            for key in filter(lambda key: key.startswith(_OPTIMIZER_PREFIX), shapes):
                _, index, name = key.split(".")
                state.setdefault(int(index), {})[name] = file.get_tensor(key).clone()
            optimizer_state.optimizer.load_state_dict(optimizer_state.optimizer.state_dict() | {"state": state})
            for parameter, moments in optimizer_state.optimizer.state.items():
                for name in ("exp_avg", "exp_avg_sq"):  # fused Adam needs them in the parameter's memory layout
                    moments[name] = torch.empty_like(parameter).copy_(moments[name])
            if scaler_state := json.loads(file.metadata().get("scaler", "{}")):
                optimizer_state.scaler.load_state_dict(scaler_state)
