"""The training loop of the miniature's networks: Muon and Adam, with the entire step in one CUDA graph."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from vidsyn.precision import autocast

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
IS_CUDA = DEVICE.type == "cuda"
_MIN_MATRIX_SIDE, _MOMENTUM, _WEIGHT_DECAY = 32, 0.93, 0.03
_WARMUP_STEPS, _DECAY_FRACTION = 60, 0.7


def enable_autocast() -> AbstractContextManager[object]:
    """Autocast's weight cache is off, since a CUDA graph would replay stale weights from it."""
    return torch.autocast("cuda", torch.bfloat16, cache_enabled=False) if IS_CUDA else autocast(torch.float32, DEVICE)


def compile_function[F: Callable](function: F) -> F:
    return torch.compile(function, dynamic=False) if IS_CUDA else function


def sample_uniform(*shape: int) -> Tensor:
    return torch.rand(*shape, device=DEVICE)


def sample_indices(limit: int, count: int) -> Tensor:
    return torch.randint(limit, (count,), device=DEVICE)


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Apply Muon's five Newton-Schulz iterations to a batch (count, rows, columns)."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    result = (matrices.mT if is_tall else matrices).to(torch.bfloat16 if IS_CUDA else torch.float32)
    result = result / (result.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = result @ result.mT
        result = torch.baddbmm(result, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), result, beta=3.4445)
    return (result.mT if is_tall else result).float()


class BatchedMuon:
    """Muon on hidden matrices and Adam on the other weights. Unlike torch's, it batches matrices and takes kernels."""

    def __init__(self, model: nn.Module, get_learning_rate_scale: Callable[[str], float]) -> None:
        self._groups, vectors = defaultdict[tuple[int, int, float], list[Tensor]](list), []
        for name, weight in model.named_parameters():
            is_matrix = weight.ndim > 1 and min(weight.shape[:2]) >= _MIN_MATRIX_SIDE
            (
                self._groups[len(weight), weight[0].numel(), get_learning_rate_scale(name)] if is_matrix else vectors
            ).append(weight)
        self._momenta = {key: torch.zeros(len(group), *key[:2], device=DEVICE) for key, group in self._groups.items()}
        self._learning_rate, self._adam_rate = torch.zeros((), device=DEVICE), torch.zeros((), device=DEVICE)
        self._adam = torch.optim.Adam(vectors, self._adam_rate, (0.9, 0.95), capturable=IS_CUDA, foreach=IS_CUDA)

    def set_learning_rate(self, learning_rate: float) -> None:
        self._learning_rate.fill_(learning_rate)
        self._adam_rate.fill_(learning_rate / 2)

    def reset_state(self) -> None:
        for tensor in [
            *self._momenta.values(),
            *(value for state in self._adam.state.values() for value in state.values()),
        ]:
            tensor.zero_()

    @torch.no_grad()
    def step(self) -> None:
        for key, group in self._groups.items():
            shape, rate_scale = key[:2], key[2]
            gradients = torch.stack([weight.grad.reshape(shape) for weight in group]).nan_to_num()
            updates = orthogonalize_matrices(
                gradients.lerp(self._momenta[key].lerp_(gradients, 1 - _MOMENTUM), _MOMENTUM)
            )
            updates = updates * (0.2 * max(shape) ** 0.5) + _WEIGHT_DECAY * torch.stack(
                [weight.reshape(shape) for weight in group]
            )
            updates = updates * (self._learning_rate * rate_scale)
            torch._foreach_sub_(
                group, [update.reshape(weight.shape) for update, weight in zip(updates, group, strict=True)]
            )
        self._adam.step()


def train_model(
    model: nn.Module,
    compute_loss: Callable[[], Tensor],
    learning_rate: float,
    duration_s: float,
    load_data: Callable[[], None] = lambda: None,
    get_learning_rate_scale: Callable[[str], float] = lambda _name: 1.0,
) -> None:
    """Train for `duration_s` seconds, with the learning rate decaying linearly to zero.

    `load_data` fills the tensors that `compute_loss` reads. It runs after compilation, which needs only their shapes.
    """
    optimizer, mean_loss = BatchedMuon(model, get_learning_rate_scale), torch.zeros((), device=DEVICE)

    def take_step() -> None:
        model.zero_grad()
        loss = compute_loss()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        mean_loss.lerp_(loss.detach().float(), 0.01)
        optimizer.step()

    run_step = _capture_step(take_step, model) if IS_CUDA else take_step
    with torch.no_grad():
        load_data()
        optimizer.reset_state()
    start_s, logged_progress, step = time.monotonic(), 0.0, 0
    while (progress := (time.monotonic() - start_s) / duration_s) < 1:
        step += 1
        optimizer.set_learning_rate(learning_rate * min(step / _WARMUP_STEPS, 1, (1 - progress) / _DECAY_FRACTION))
        run_step()
        if step % 10 == 0:
            loss = mean_loss.item()  # This also keeps the host, which measures the time, close to the device.
            if progress > logged_progress + 0.1:
                logged_progress = progress
                print(f"step {step}, {progress:.0%}, loss {loss:.4f}", flush=True)
    print(f"finished after {step} steps, loss {mean_loss.item():.4f}", flush=True)
    model.eval().requires_grad_(False)
    for weight in model.parameters():
        weight.data = weight.data.contiguous()  # safetensors cannot store the channels-last layout.


def _capture_step(take_step: Callable[[], None], model: nn.Module) -> Callable[[], None]:
    """The warm-up steps change no weight, since the learning rate is still zero."""
    torch.backends.cudnn.benchmark = True
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            take_step()
    torch.cuda.synchronize()
    model.zero_grad()
    with torch.cuda.graph(graph, stream=stream):
        take_step()
    print("captured the step", flush=True)
    return graph.replay
