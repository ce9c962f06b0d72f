"""Concurrent processing of many inputs, with all their errors reported together."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from drivegaze.utils.errors import InputError
from drivegaze.utils.logging import show_progress
from drivegaze.utils.prefetch import prefetch_items

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_REPORTED_ERRORS = 10


def map_collecting_errors(function: Callable[[Item], Result], items: Sequence[Item], label: str) -> list[Result]:
    """Apply `function` to `items` in threads, with `label` on the progress bar, and return the results in order.

    If any call raises `InputError`, raise one that lists the messages of the failed calls.
    """
    results, messages = [], []
    for future in show_progress(prefetch_items(function, items), label, len(items)):
        try:
            results.append(future.result())
        except InputError as error:
            messages.append(str(error))
    if messages:
        excess = len(messages) - MAX_REPORTED_ERRORS
        raise InputError("\n".join(messages[:MAX_REPORTED_ERRORS] + [f"And {excess:,} more."] * (excess > 0)))
    return results
