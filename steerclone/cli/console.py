"""The console conventions of every command: results on stdout, log records and one-line errors on stderr."""

import contextlib
import logging
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NoReturn

from steerclone.backend import configure_backend
from steerclone.cli import process
from steerclone.utils.errors import UserError, format_error

logger = logging.getLogger(__name__)

_HOME_PREFIX = re.compile(r"^(--[\w-]+=)?~(?=[/\\])")
_LEVEL_PREFIXES = {logging.WARNING: "Warning: ", logging.ERROR: "error: "}


class _ConsoleFormatter(logging.Formatter):
    def __init__(self, command_names: Mapping[str, str]) -> None:
        super().__init__()
        self._command_names = command_names

    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        for script, command in self._command_names.items():
            message = message.replace(script, command)
        return _LEVEL_PREFIXES.get(record.levelno, "") + message


def configure_logging(command_names: Mapping[str, str]) -> None:
    """Print the package's and the running script's log records on stderr, with `command_names` substituted."""
    handler = logging.StreamHandler()
    handler.setFormatter(_ConsoleFormatter(command_names))
    for name in ("steerclone", "__main__"):
        named_logger = logging.getLogger(name)
        named_logger.handlers = [handler]
        named_logger.propagate = False  # absl adds a handler to the root logger
        named_logger.setLevel(logging.INFO)


def expand_home_directory(argument: str) -> str:
    """Expand a leading `~/`, which shells leave alone in quotes, after `--option=`, and on Windows."""
    return _HOME_PREFIX.sub(lambda match: f"{match[1] or ''}{Path.home()}", argument)


def run_command(main: Callable[[], None], command_names: Mapping[str, str] | None = None) -> NoReturn:
    """Configure the process, call `main` and exit. A failure that is not a bug prints one line and no traceback.

    `command_names` maps text in log messages, such as "python model.py", to its replacement.
    """
    stdout = process.reopen_standard_streams()
    configure_logging(command_names or {})
    configure_backend()
    sys.argv[1:] = map(expand_home_directory, sys.argv[1:])
    process.ignore_unraisable_buffer_errors()
    process.limit_blas_threads()
    try:
        process.defer_interrupts_during_imports()
        main()
        sys.stdout.flush()
        if stdout.error:
            raise UserError(f"cannot write to stdout: {format_error(stdout.error)}")
    except (UserError, OSError) as error:
        logger.error(format_error(error))
        sys.exit(1)
    except MemoryError:
        logger.error("out of memory. Close other programs, or use a smaller input or batch size.")
        sys.exit(1)
    except KeyboardInterrupt:
        logger.info("Interrupted.")
        sys.exit(process.INTERRUPTED_STATUS)
    finally:
        process.exit_on_interrupt()  # Ctrl-C during the interpreter's shutdown would print a traceback too
    sys.exit(0)


@contextlib.contextmanager
def handle_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that Ctrl-C, SIGTERM or a closed terminal sets, so that work can stop at a safe point.

    A second Ctrl-C raises KeyboardInterrupt.
    """
    stop_event = threading.Event()

    def request_stop(signal_number: int, _: object) -> None:
        if stop_event.is_set() and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        stop_event.set()

    signal_numbers = [signal.SIGINT, signal.SIGTERM]
    for name in ("SIGHUP", "SIGBREAK"):  # platform-specific, and left ignored under nohup
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal_numbers.append(getattr(signal, name))
    previous_handlers = {number: signal.signal(number, request_stop) for number in signal_numbers}
    try:
        yield stop_event
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
