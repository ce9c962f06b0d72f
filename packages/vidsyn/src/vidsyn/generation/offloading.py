"""Moving the text encoder, the denoiser and the VAE between main memory and the device."""

import torch
from torch import nn

from vidsyn.memory import USABLE_FRACTION, count_bytes, get_free_bytes

LARGE_ENCODER_BYTES = 2 << 30
"""A text encoder above this size is never on the device at the same time as another model."""


class DevicePlacement:
    """Moves each model to the device when it is needed. With `offload`, the device holds one model at a time."""

    def __init__(self, device: torch.device, offload: bool) -> None:
        self.device, self._offload = device, offload
        self._is_exclusive: dict[nn.Module, bool] = {}
        """For each model on the device, whether it requires exclusive use of the device."""

    def activate_model[M: nn.Module](self, model: M, exclusive: bool = False) -> M:
        """Return `model` on the device, after moving every model that cannot share the device to main memory."""
        if model not in self._is_exclusive:
            exclusive = exclusive or self._offload
            for resident, is_exclusive in list(self._is_exclusive.items()):
                if exclusive or is_exclusive:
                    del self._is_exclusive[resident]
                    resident.to("cpu")
            self._is_exclusive[model] = exclusive
            model.to(self.device)
        return model

    def activate_text_encoder[M: nn.Module](self, encoder: M) -> M:
        """Like `activate_model`, but an encoder that exceeds the device's memory stays on the CPU."""
        size_bytes, free_bytes = count_bytes(encoder), get_free_bytes(self.device)
        if free_bytes is not None and size_bytes > USABLE_FRACTION * free_bytes:
            return encoder
        return self.activate_model(encoder, exclusive=size_bytes > LARGE_ENCODER_BYTES)
