"""The exception for errors that a user can correct, and the formatting of error messages."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class InputError(ValueError):
    """A file, setting or model cannot be used. The message names it, its value and what was expected."""


def format_truncated_list(items: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` of `items` with commas, and append the count of the remaining ones."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Return `count` with `noun` in the matching number, such as "1 clip". `plural` defaults to `noun` plus "s"."""
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def list_validation_errors(error: "ValidationError") -> list[str]:
    """Return one "key: reason" string for each failure in a pydantic `error`, with the value if it is a scalar."""
    messages = []
    for failure in error.errors():
        key, value = ".".join(map(str, failure["loc"])), failure["input"]
        reason = failure["msg"].removeprefix("Value error, ")
        if failure["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            reason = "unknown key"
        elif key and failure["type"] != "value_error" and isinstance(value, int | float | str | None):
            reason += f", got {value!r:.80}"
        messages.append(f"{key}: {reason}" if key else reason)
    return messages


def format_validation_error(error: "ValidationError") -> str:
    """Summarize a pydantic `error` on one line."""
    return format_truncated_list(list_validation_errors(error))
