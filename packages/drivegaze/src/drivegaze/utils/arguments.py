"""Run-time type checks for the arguments of the public Python API."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Protocol, TypeVar, Union, cast, get_args, get_origin, is_typeddict

from drivegaze.utils.errors import InputError
from drivegaze.utils.sizes import SizeArgument

Function = TypeVar("Function", bound=Callable[..., Any])

_SCALAR_TYPES: dict[Any, tuple[Any, str]] = {
    type(None): (type(None), "None"),
    int: (Integral, "an integer"),
    float: (Real, "a number"),
    bool: (Integral, "True or False"),
    str: (str, "a string"),
    Path: (os.PathLike, "a path"),
}


class ArgumentTypeError(InputError, TypeError):
    """An argument of a public function has the wrong type."""


def check_argument_types(function: Function) -> Function:
    """Decorate `function` to raise `ArgumentTypeError` for an argument that does not match its annotation.

    Values are neither converted nor copied, and the elements of containers are not checked. NumPy scalars count as
    numbers. Any iterable counts as a list, tuple or set, but a string does so only for a container of strings.
    Protocols, string annotations and names that are undefined at run time accept everything.
    """
    get_signature = functools.cache(lambda: _get_signature(function))  # evaluating annotations can import torch

    @functools.wraps(function)
    def call_checked(*args: Any, **kwargs: Any) -> Any:
        signature = get_signature()
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError:  # the call below raises Python's own error, which names the function
            arguments = {}
        for name, value in arguments.items():
            parameter = signature.parameters[name]
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                check_type(name, value, parameter.annotation)
        return function(*args, **kwargs)

    return cast(Function, call_checked)


def _get_signature(function: Callable[..., Any]) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def check_type(name: str, value: object, annotation: Any) -> None:
    """Raise `ArgumentTypeError` if the `value` of the parameter `name` does not match `annotation`."""
    if expected := _list_mismatches(value, annotation):
        is_size = all(member in get_args(annotation) for member in get_args(SizeArgument))
        raise ArgumentTypeError(
            f"`{name}` must be {' or '.join(dict.fromkeys(expected))}, got {type(value).__name__} {value!r:.60}."
            + (' Pass (height, width), or a string such as "1920x1080".' if is_size else "")
        )


def _list_mismatches(value: Any, annotation: Any) -> list[str]:
    """Return a description of each type that `annotation` allows, or an empty list if `value` matches one."""
    annotation = getattr(annotation, "__value__", annotation)  # the target of a `type` statement
    annotation = type(None) if annotation is None else dict if is_typeddict(annotation) else annotation
    origin, parameters = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        return _list_mismatches(value, parameters[0])
    if origin in (Union, UnionType, Literal):
        members = map(type, parameters) if origin is Literal else parameters
        mismatches = [_list_mismatches(value, member) for member in members]
        return [text for texts in mismatches for text in texts] if all(mismatches) else []
    if not isinstance(origin, type) or origin in (Any, inspect.Parameter.empty) or Protocol in origin.__bases__:
        return []
    if origin in _SCALAR_TYPES:
        expected_type, description = _SCALAR_TYPES[origin]
        is_match = isinstance(value.item() if getattr(value, "ndim", None) == 0 else value, expected_type)
    elif issubclass(origin, Iterable) and origin.__module__ in ("builtins", "collections.abc"):
        expected_type, description = (Mapping, "a mapping") if issubclass(origin, Mapping) else (Iterable, "a sequence")
        is_match = isinstance(value, expected_type) and (not isinstance(value, str) or parameters == (str,))
    else:
        description, is_match = f"of type {origin.__name__}", isinstance(value, origin)
    return [] if is_match else [description]
