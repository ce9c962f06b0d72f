"""Log messages and progress bars on stderr."""

import logging
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.console import Console

T = TypeVar("T")

LOGGER_NAMES = ("drivegaze", "vidsyn", "vidsyn_eval")


@cache
def _get_console() -> "Console":
    """Return the console that messages and progress bars share, so that a message does not overwrite a bar."""
    from rich.console import Console  # deferred, because worker processes import this module

    return Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


class _ConsoleHandler(logging.Handler):
    """Prints each record without line wrapping or markup, so that paths and users' text remain intact."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        _get_console().print(prefix + record.getMessage())


_HANDLER = _ConsoleHandler()


def enable_console_logging() -> None:
    """Print the INFO and higher messages of all three packages on stderr, as the commands do."""
    for name in LOGGER_NAMES:
        logger = logging.getLogger(name)
        logger.setLevel(logging.INFO)
        logger.addHandler(_HANDLER)
        logger.propagate = False  # a library that configures the root logger would print each message again


def show_progress(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, with a progress bar of `total` steps if stderr is a terminal or a notebook."""
    from rich.progress import track

    console = _get_console()
    is_interactive = console.is_terminal or console.is_jupyter
    yield from track(items, description, total=total, console=console, transient=True, disable=not is_interactive)
