"""The run-time type checks of the public API. These tests also run on Python 3.10."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, Optional, Protocol, TypedDict, TypeVar

import numpy as np
import pytest

from drivegaze import InputError
from drivegaze.utils.arguments import ArgumentTypeError, check_argument_types, check_type
from drivegaze.utils.files import PathLike
from drivegaze.utils.sizes import SizeArgument


class Closable(Protocol):
    def close(self) -> None: ...


class Options(TypedDict):
    seed: int


@pytest.mark.parametrize(
    ("annotation", "values"),
    [
        (int, [3, True, np.int64(3), np.array(3)]),
        (float, [1.5, 3, Fraction(1, 3), np.float32(1.5)]),
        (bool, [True, 0, np.True_]),
        (str, ["", np.str_("a")]),
        (None, [None]),
        (PathLike, ["a", Path("a")]),
        (int | None, [None, 3]),
        (Optional[int], [None, 3]),  # noqa: UP045
        (Annotated[int, "frames"], [3]),
        (Literal["peak", "density"], ["peak", "the function checks the value itself"]),
        (list[int], [[1], (1,), range(2), np.arange(2), iter([1]), ["elements are not checked"]]),
        (Sequence[str], [["P01"], "P01"]),
        (SizeArgument, [(90, 160), [90, 160], "160x90"]),
        (dict[str, int], [{}]),
        (Options, [{"seed": 0}]),
        (Callable[[int], int], [abs]),
        (np.ndarray, [np.zeros(1)]),
        (Any, [None, 3]),
        (TypeVar("T"), [None, 3]),
        (Closable, [None, 3]),
        ("torch.Tensor", [None, 3]),
        (inspect.Parameter.empty, [None, 3]),
    ],
)
def test_check_type_accepts_matching_values(annotation, values):
    assert [check_type("value", value, annotation) for value in values] == [None] * len(values)


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (int, "3", "an integer, got str '3'."),
        (int, 1.5, "an integer, got float 1.5."),
        (int, np.arange(2), "an integer, got ndarray array([0, 1])."),
        (float, None, "a number, got NoneType None."),
        (bool, "no", "True or False, got str 'no'."),
        (None, 0, "None, got int 0."),
        (PathLike | None, 3, "a string or a path or None, got int 3."),
        (Annotated[str, "name"], 3, "a string, got int 3."),
        (Literal["peak", "density"], 3, "a string, got int 3."),
        (Iterable[int], 3, "a sequence, got int 3."),
        (list[int], "123", "a sequence, got str '123'."),
        (Mapping[str, int], [1], "a mapping, got list [1]."),
        (Options, [1], "a mapping, got list [1]."),
        (np.ndarray, [1], "of type ndarray, got list [1]."),
        (Callable[[], None], 3, "of type Callable, got int 3."),
        (SizeArgument, 3, 'a sequence or a string, got int 3. Pass (height, width), or a string such as "1920x1080".'),
    ],
)
def test_check_type_reports_parameter_value_and_expected_type(annotation, value, expected):
    with pytest.raises(ArgumentTypeError) as error:
        check_type("value", value, annotation)
    assert str(error.value) == f"`value` must be {expected}"
    assert isinstance(error.value, TypeError) and isinstance(error.value, InputError)


def test_error_truncates_long_value():
    with pytest.raises(ArgumentTypeError) as error:
        check_type("value", list(range(10_000)), int)
    assert len(str(error.value)) < 120


@check_argument_types
def select_frames(path: PathLike, indices: Iterable[int] = (), *extra: int, stride: int = 1, **options: int):
    """Return the arguments."""
    return path, indices, extra, stride, options


def test_decorator_checks_positional_and_keyword_arguments():
    with pytest.raises(ArgumentTypeError, match="`path` must be"):
        select_frames(3)
    with pytest.raises(ArgumentTypeError, match="`stride` must be"):
        select_frames("a.mp4", stride="2")


def test_decorator_passes_arguments_unchanged():
    indices = iter([1, 2])
    assert select_frames("a.mp4", indices, "x", other="y") == ("a.mp4", indices, ("x",), 1, {"other": "y"})
    assert list(indices) == [1, 2]


def test_decorator_preserves_name_docstring_and_signature():
    assert (select_frames.__name__, select_frames.__doc__) == ("select_frames", "Return the arguments.")
    assert list(inspect.signature(select_frames).parameters) == ["path", "indices", "extra", "stride", "options"]


def test_missing_argument_error_names_function():
    with pytest.raises(TypeError, match=r"select_frames\(\) missing .* 'path'"):
        select_frames()


def test_decorator_checks_constructor():
    class Reader:
        @check_argument_types
        def __init__(self, stride: int) -> None:
            self.stride = stride

    assert Reader(2).stride == 2
    with pytest.raises(ArgumentTypeError, match="`stride` must be an integer"):
        Reader("2")


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated lazily from Python 3.14")
def test_decorator_skips_annotation_that_is_imported_only_for_type_checking():
    @check_argument_types
    def scale_tensor(tensor: Tensor | None, factor: float):  # noqa: F821
        return tensor * factor

    assert scale_tensor(2, 3) == 6
    with pytest.raises(ArgumentTypeError, match="`factor` must be a number"):
        scale_tensor(2, "3")
