"""Model loading for `vidsyn` and `vidsyn-eval`: with all weights present, without library logs or unpickling."""

import errno
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from drivegaze.utils.errors import InputError, format_truncated_list
from vidsyn_eval.errors import ModelError

_LIBRARY_LOGGERS = ("accelerate", "diffusers", "huggingface_hub", "open_clip", "peft", "timm", "torch")


def resolve_device(name: str) -> torch.device:
    """Return the device `name` after checking that it works. "auto" selects CUDA, else Apple's MPS, else the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        reason = str(error).splitlines()[0].split(". ")[0]
        raise InputError(f"--device {name} cannot be used: {reason}. Specify auto, cpu, cuda, cuda:N or mps.") from None


@contextmanager
def suppress_library_logs() -> Iterator[None]:
    """Suppress the model libraries' loggers and progress bars, and Python warnings. Other loggers still work."""
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        if not are_progress_bars_disabled():
            stack.callback(enable_progress_bars)
        disable_progress_bars()
        # Importing transformers takes most of a second. Callers that load its models have imported it already.
        if transformers_logging := sys.modules.get("transformers.utils.logging"):
            if transformers_logging.is_progress_bar_enabled():
                stack.callback(transformers_logging.enable_progress_bar)
            transformers_logging.disable_progress_bar()
        names = [*_LIBRARY_LOGGERS, "transformers"] if transformers_logging else _LIBRARY_LOGGERS
        for library_logger in map(logging.getLogger, names):
            stack.callback(library_logger.setLevel, library_logger.level)
            library_logger.setLevel(logging.CRITICAL)
        yield


@contextmanager
def translate_load_errors(name: object, option: str, alternative: str = "") -> Iterator[None]:
    """Suppress library logs while the model `name` loads, and convert any failure to a `ModelError`.

    The message names the model, the `option` that sets its path and, if provided, the `alternative` option that selects
    another model, such as `--detector detr`. An `InputError` keeps its message.
    """
    from huggingface_hub import constants

    # Setups with a slow mirror may set a timeout of years, which overflows when the hub's client connects.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)
    try:
        with suppress_library_logs():
            yield
    except InputError as error:
        raise ModelError(str(error)) from error
    except Exception as error:
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        hint = f"Check the name and the network, or download it elsewhere and specify its path with {option}."
        if is_out_of_memory(error):
            hint = "Free some memory, or use another device."
        elif os.strerror(errno.ENOSPC) in str(error):
            hint = "The disk is full. Free some space, or set HF_HOME to a directory on another disk."
        elif (path := Path(str(name))).is_absolute() and not path.exists():  # the libraries report a network error
            reason, hint = "it does not exist.", f"If it has moved, specify its new path with {option}."
        hint = f"{hint} Alternatively, use {alternative}." if alternative else hint
        raise ModelError(f"The model {name} cannot be loaded: {reason}\n{hint}") from error


def load_pretrained(
    model_class: Any, name: str, subfolder: str = "", dtype: torch.dtype = torch.float32, **config: Any
) -> Any:
    """Load a frozen diffusers or transformers model, with no weight missing. Call it within `translate_load_errors`."""
    model, loading_info = model_class.from_pretrained(
        name,
        subfolder=subfolder,
        use_safetensors=True,
        trust_remote_code=False,
        dtype=dtype,
        output_loading_info=True,
        **config,
    )
    if missing_keys := loading_info["missing_keys"]:  # the library would initialize them randomly
        raise ValueError(f"its checkpoint is missing {format_truncated_list(sorted(missing_keys), 3)}.")
    return model.eval().requires_grad_(False)


def get_open_clip_config(architecture: str, weights: str) -> dict[str, Any]:
    """Return open_clip's configuration of the tag `weights`, or an empty dict if `weights` is a safetensors file.

    Any other file is rejected, because open_clip would unpickle it.
    """
    import open_clip

    config = open_clip.get_pretrained_cfg(architecture, weights)
    if weights and not config and not weights.endswith(".safetensors"):
        raise ValueError(f"'{weights}' is neither an open_clip tag of {architecture} nor a .safetensors file.")
    return config


def find_open_clip_weights(architecture: str, weights: str) -> Path:
    """Return the local file of `weights`, which is an open_clip tag to download or the path of a safetensors file."""
    import open_clip

    config = get_open_clip_config(architecture, weights)
    return Path(open_clip.download_pretrained(config) if config else weights)


class SkipInitialization(TorchFunctionMode):
    """Skips random initialization, and makes parameters refer to a checkpoint's tensors instead of copying them."""

    _INITIALIZERS = (nn.init.kaiming_uniform_, nn.init.normal_, nn.init.uniform_, Tensor.normal_, Tensor.uniform_)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in self._INITIALIZERS:
            return args[0] if args else kwargs["tensor"]
        if function is Tensor.copy_ and isinstance(args[0], nn.Parameter) and args[0].shape == args[1].shape:
            args[0].data = args[1] if args[1].is_floating_point() else args[1].float()
            return args[0]
        return function(*args, **kwargs or {})


def load_open_clip(architecture: str, weights: str, uses_vision: bool = True) -> Any:
    """Load a frozen open_clip model from a tag or a safetensors file. Call it within `translate_load_errors`.

    Unless `uses_vision`, the vision tower's weights are not read from the memory-mapped file, and must not be used.
    """
    import open_clip

    # With the wrong activation function open_clip only warns, and returns different features.
    quick_gelu = get_open_clip_config(architecture, weights).get("quick_gelu", False)
    with SkipInitialization():  # open_clip rejects a checkpoint that is missing any parameter
        model = open_clip.create_model(
            architecture, weights or None, force_quick_gelu=quick_gelu, require_pretrained=True
        )
    for name, parameter in model.named_parameters():
        if uses_vision or not name.startswith("visual."):
            parameter.data = parameter.data.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return model.eval().requires_grad_(False)


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` is an allocation failure. MPS and the CPU allocator raise a plain `RuntimeError`."""
    has_oom_message = isinstance(error, RuntimeError) and re.search("out of memory|DefaultCPUAllocator", str(error))
    return bool(has_oom_message) or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def translate_oom_errors(option: str) -> Iterator[None]:
    """Convert an allocation failure to an `InputError` that suggests a smaller value of `option`."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"The device ran out of memory. Specify a smaller {option}.") from None
