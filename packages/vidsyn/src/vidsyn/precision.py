"""Selection of the floating-point type that the networks compute in."""

from contextlib import AbstractContextManager, nullcontext

import torch


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype for `precision`. "auto" is bfloat16 on GPUs with hardware support, and else float32."""
    if precision == "auto":
        if device.type != "cuda":
            return torch.float32
        with torch.cuda.device(device):
            return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


def autocast(dtype: torch.dtype, device: torch.device) -> AbstractContextManager[object]:
    """Return an autocast context for `dtype`. For float32, it disables any enclosing autocast."""
    if not torch.amp.is_autocast_available(device.type):
        return nullcontext()
    return torch.autocast(device.type, enabled=False) if dtype == torch.float32 else torch.autocast(device.type, dtype)
