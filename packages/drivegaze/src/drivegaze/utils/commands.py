"""The entry point of `drivegaze`, `vidsyn` and `vidsyn-eval`: logging, Ctrl-C, and errors without tracebacks."""

import errno
import io
import logging
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated

from drivegaze.utils.errors import InputError
from drivegaze.utils.logging import enable_console_logging

if TYPE_CHECKING:
    import typer

logger = logging.getLogger(__name__)

SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "OPENCV_FOR_THREADS_NUM"],
    "1",
)
"""Environment variables for code that is parallelized over processes, where idle BLAS threads would spin at startup."""


def create_app(name: str, version: str, description: str) -> "typer.Typer":
    """Create the Typer application of the program `name`, with `description` as its help and a `--version` option."""
    import typer  # deferred, because worker processes import this module

    app = typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
    )

    def print_version(is_requested: bool) -> None:
        if is_requested:
            typer.echo(f"{name} {version}")
            raise typer.Exit

    version_option = typer.Option(
        "--version", callback=print_version, is_eager=True, help="Print the version and exit."
    )

    @app.callback()
    def accept_global_options(show_version: Annotated[bool, version_option] = False) -> None:
        pass

    return app


def run_app(module_name: str) -> None:
    """Run the `app` of the module `module_name`, which is imported here so that Ctrl-C during imports is handled."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot encode must not fail a finished job
        sys.stdout.reconfigure(errors="backslashreplace")
    enable_console_logging()
    app = None
    try:
        with _exit_on_interrupt():
            (app := import_module(module_name).app)()
    except (InputError, OSError, MemoryError) as error:
        flags = _list_flags(app, sys.argv[1:]) if app else set()
        logger.error(_prefix_option(_describe_error(error), [word for word in sys.argv[1:] if word not in flags]))
        sys.exit(1)


def _list_flags(app: "typer.Typer", arguments: list[str]) -> set[str]:
    """Return the options without a value of the command that `arguments` start with."""
    from typer.main import get_command

    command = getattr(get_command(app), "commands", {}).get(arguments[0] if arguments else "")
    flags = [option for option in (command.params if command else ()) if getattr(option, "is_flag", False)]
    return {name for flag in flags for name in (*flag.opts, *flag.secondary_opts)}


def _prefix_option(message: str, arguments: list[str]) -> str:
    """Prefix a `message` that starts with a path with the option in `arguments` that specified this path."""
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
    for option, value in pairwise(words):
        paths = "|".join(re.escape(path) for path in (value, os.path.normpath(value), os.path.realpath(value)))
        if value and option.startswith("--") and re.match(rf"(?:{paths})[\s,:/\\]", message):
            return f"{option} {message}"
    return message


def _describe_error(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "Out of memory. Check the inputs, or reduce the size, the batch size or --workers."
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return "The disk is full. Free some space, and run the command again."
    return str(error)


@contextmanager
def _exit_on_interrupt() -> Iterator[None]:
    """Exit with status 130 after Ctrl-C, which a library may report as any exception during imports or native calls."""
    was_interrupted = False

    def handle_interrupt(*_: object) -> None:
        nonlocal was_interrupted
        was_interrupted = True
        raise KeyboardInterrupt

    if has_default_handler := signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield
    except (Exception, KeyboardInterrupt):
        if not was_interrupted:
            raise
        sys.exit(128 + signal.SIGINT)
    finally:
        if has_default_handler:
            signal.signal(signal.SIGINT, signal.default_int_handler)


class _PandasBlocker:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("Importing pandas is blocked in this process to reduce startup time.", name=name)


def block_pandas_import() -> None:
    """Stop pyarrow from importing pandas, which doubles the startup time of a process that creates no DataFrame."""
    sys.meta_path.insert(0, _PandasBlocker())


def allow_pandas_import() -> None:
    """Undo `block_pandas_import` in this process. It has no effect if pandas is not blocked."""
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _PandasBlocker)]
