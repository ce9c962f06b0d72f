"""Deferring the model libraries' unused imports, which would take most of the command's startup time.

Only the command installs this. The Python API leaves the import system of its caller's process unchanged.
"""

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_DEFERRED_IMPORTS = {
    "diffusers": (
        "accelerate",
        "diffusers.hooks",
        "diffusers.loaders.single_file_utils",
        "diffusers.models.autoencoders.",
        "diffusers.models.transformers.",
        "diffusers.models.unets.",
        "diffusers.quantizers",
        "peft",
        "scipy",
        "transformers",
    ),
    "open_clip": ("open_clip.", "timm", "torchvision", "transformers"),
    "torchvision": ("torch._dynamo",),
}
"""For each library, the prefixes of the modules that it imports for models and features that a run may not use."""
_DYNAMO = "torch._dynamo"
_DYNAMO_IMPORTER = "diffusers.utils.torch_utils"
"""It imports `allow_in_graph` within `try`, where an import cannot be lazy, for use as a class decorator."""

_pending_graph_classes: list[object] = []


class _ModulePrefixes(tuple[str, ...]):
    def __contains__(self, module_name: object) -> bool:
        return str(module_name).startswith(self)


def _allow_in_graph[T](model_class: T) -> T:
    """Apply `torch._dynamo.allow_in_graph`, but not before something else imports the compiler."""
    if _DYNAMO in sys.modules:
        return sys.modules[_DYNAMO].allow_in_graph(model_class)
    _pending_graph_classes.append(model_class)
    return model_class


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Imports create many permanent objects, which each collection would traverse again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _DeferringLoader(SourceFileLoader):
    """Executes a library's module as if it declared its `_DEFERRED_IMPORTS` in `__lazy_modules__` (PEP 810)."""

    def exec_module(self, module: ModuleType) -> None:
        if prefixes := _DEFERRED_IMPORTS.get(self.name.partition(".")[0]):
            vars(module)["__lazy_modules__"] = _ModulePrefixes(prefixes)
        with _pause_garbage_collection():
            if self.name == _DYNAMO_IMPORTER and _DYNAMO not in sys.modules:
                self._execute_without_dynamo(module)
            else:
                super().exec_module(module)
        if self.name == _DYNAMO:
            module.allow_in_graph(_pending_graph_classes)

    def _execute_without_dynamo(self, module: ModuleType) -> None:
        import_module("torch")
        sys.modules[_DYNAMO] = None  # type: ignore[assignment]  # importing it now raises ModuleNotFoundError
        try:
            super().exec_module(module)
        finally:
            del sys.modules[_DYNAMO]
        vars(module)["maybe_allow_in_graph"] = _allow_in_graph


class _DeferringFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in ("torch", _DYNAMO) and name.partition(".")[0] not in _DEFERRED_IMPORTS:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = _DeferringLoader(name, spec.loader.path)
        return spec


def defer_library_imports() -> None:
    """Make the libraries that are imported from now on load their optional dependencies on first use."""
    sys.meta_path.insert(0, _DeferringFinder())
