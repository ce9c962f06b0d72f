"""Optimizations of time and memory that preserve the gradients. They are applied without modifying model code."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from peft.tuners.lora import LoraLayer
from torch import nn
from torch.utils.checkpoint import checkpoint

from vidsyn.backbones import Backbone
from vidsyn.layers import compile_function


@contextmanager
def wrap_blocks(blocks: Sequence[nn.Module], *, checkpointed: float, compiled: bool) -> Iterator[None]:
    """Temporarily checkpoint the fraction `checkpointed` of `blocks`, and compile all of them if `compiled`.

    Only `forward` is replaced, so hooks fire once. The blocks with the fewest parameters are checkpointed first,
    because they free the most memory per unit of recomputation.
    """
    for index, block in enumerate(sorted(blocks, key=lambda block: sum(map(torch.numel, block.parameters())))):
        forward = compile_function(block.forward, dynamic=False) if compiled else block.forward
        # No block uses a random number generator, so its state need not be restored.
        checkpointed_forward = partial(checkpoint, forward, use_reentrant=False, preserve_rng_state=False)
        block.forward = checkpointed_forward if index < checkpointed * len(blocks) else forward
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


def cast_frozen(backbone: Backbone, dtype: torch.dtype) -> None:
    """Cast the frozen weights to `dtype` once, as autocast would on every step. This saves 4 bytes per weight."""
    trainable_ids = {id(parameter) for parameter in backbone.get_trainable_parameters().values()}
    for block in backbone.get_blocks():
        for layer in block.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d) and id(layer.weight) not in trainable_ids:
                layer.to(dtype)
            elif isinstance(layer, LoraLayer):  # avoids a cast to float32 that autocast would reverse
                layer.cast_input_dtype_enabled = False
