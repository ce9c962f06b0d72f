"""The compact weight format of the built-in model: int8 levels with a scale per output channel, in gzip."""

import gzip
import zlib
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

QUANTIZED_WEIGHTS = "quantized.safetensors.gz"
_SCALE_SUFFIX = ".quantization_scale"
_MIN_QUANTIZED_ELEMENTS = 4096


def write_quantized(path: Path, weights: Mapping[str, Tensor], levels_per_rms: float) -> None:
    """Write `weights` with a step of 1 / `levels_per_rms` of each channel's RMS. Small tensors stay in float32.

    After Huffman coding, a normally distributed weight takes about log2(4.13 * `levels_per_rms`) bits.
    """
    stored = {name: weight.detach().float().cpu().contiguous() for name, weight in weights.items()}
    for name, weight in list(stored.items()):
        if weight.ndim > 1 and weight.numel() >= _MIN_QUANTIZED_ELEMENTS:
            channels = weight.flatten(1)
            scale = torch.maximum(channels.square().mean(1).sqrt() / levels_per_rms, channels.abs().amax(1) / 127)
            scale = scale.clamp_min(1e-12).view(-1, *[1] * (weight.ndim - 1))
            stored |= {name: (weight / scale).round().to(torch.int8), name + _SCALE_SUFFIX: scale}
    compressor = zlib.compressobj(wbits=31, memLevel=9, strategy=zlib.Z_HUFFMAN_ONLY)
    path.write_bytes(compressor.compress(safetensors.torch.save(stored)) + compressor.flush())


def read_quantized(path: Path) -> dict[str, Tensor]:
    """Return the float32 weights of a file from `write_quantized`."""
    stored = safetensors.torch.load(gzip.decompress(path.read_bytes()))
    return {
        name: tensor * stored[name + _SCALE_SUFFIX] if tensor.dtype == torch.int8 else tensor
        for name, tensor in stored.items()
        if not name.endswith(_SCALE_SUFFIX)
    }
