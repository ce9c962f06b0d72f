"""CPU optimizations that speed up unmodified models while keeping float32 arithmetic."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

_MIN_MULTIPLICATION_COUNT = 1 << 22
"""Below this many multiplications, oneDNN's call overhead exceeds the time that it saves."""
_FROZEN_NORM_EPSILON = 1e-5
_FOLDABLE = ("ResNet", "FeatureListNet", "Bottleneck", "BasicBlock", "Sequential", "ResNetConvLayer", "ResNetShortCut")
"""Modules that run their children in order, so that a norm's input is the output of the preceding convolution."""


def enable_onednn_kernels(device: torch.device) -> AbstractContextManager[object]:
    """Return a context manager that runs linear layers and convolutions with oneDNN if `device` is an AVX-512 CPU.

    Unlike torch's default kernels, oneDNN also uses AVX-512 on AMD processors.
    """
    has_avx512 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return _OneDNNMode() if has_avx512 and torch.backends.mkldnn.is_available() else nullcontext()


class _OneDNNMode(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs:
            return _apply_linear(*args)
        if func is F.conv2d and len(args) == 7 and not isinstance(args[4], str) and args[0].dtype == torch.float32:
            # With one thread, torch dispatches 1x1 convolutions to its slowest kernel.
            pixels, weight, bias, stride, padding, dilation, groups = args
            return torch.mkldnn_convolution(pixels, weight, bias, padding, stride, dilation, groups)
        return func(*args, **kwargs or {})


def _apply_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if x.numel() * len(weight) < _MIN_MULTIPLICATION_COUNT or x.dtype != torch.float32 or weight.ndim != 2:
        return F.linear(x, weight, bias)
    # Expressed as a channels-last 1x1 convolution, the layer runs in oneDNN without copying the tensors.
    rows = x.reshape(1, -1, 1, x.shape[-1]).contiguous().permute(0, 3, 1, 2)
    kernel = weight[:, None, None].contiguous().permute(0, 3, 1, 2)
    product = torch.mkldnn_convolution(rows, kernel, bias, (0, 0), (1, 1), (1, 1), 1)
    return product.permute(0, 2, 3, 1).contiguous().view(*x.shape[:-1], -1)


def fold_frozen_norms(network: nn.Module) -> None:
    """Fold each frozen batch norm of a ResNet into the weights of the preceding convolution, in place."""
    for parent in [module for module in network.modules() if type(module).__name__ in _FOLDABLE]:
        for (_, convolution), (name, norm) in pairwise(list(parent.named_children())):
            if type(convolution) is nn.Conv2d and type(norm).__name__.endswith("FrozenBatchNorm2d"):
                mean, variance, weight, bias = map(norm.get_buffer, ("running_mean", "running_var", "weight", "bias"))
                convolution.weight, convolution.bias = nn.utils.fuse_conv_bn_weights(
                    convolution.weight, convolution.bias, mean, variance, _FROZEN_NORM_EPSILON, weight, bias
                )
                setattr(parent, name, nn.Identity())
