"""Process-wide setup for the commands: Ctrl-C, the standard streams and the environment.

Scripts import this module before any other, so it imports nothing but the standard library.
"""

import contextlib
import errno
import io
import os
import signal
import sys
import threading
import traceback
from collections.abc import Buffer
from types import FrameType

INTERRUPTED_STATUS = 130
IMPORT_POLL_INTERVAL_S = 0.05


def prepare_startup() -> None:
    """Call before a script's imports."""
    # Notebook kernels export a backend that exists only in their own environment, and importing Matplotlib with an
    # unknown backend raises. Our figures are only ever saved to files.
    os.environ["MPLBACKEND"] = "agg"
    limit_blas_threads()
    exit_on_interrupt()


def limit_blas_threads() -> None:
    """Give NumPy one thread in worker processes, and in this one if it is not imported yet.

    OpenBLAS's threads spin after each product. For the dashboard's saliency alone, that would take half of a core.
    """
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def exit_on_interrupt() -> None:
    """From now on Ctrl-C exits immediately with one line. Use it only while no file is being written."""
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, _exit_immediately)


def defer_interrupts_during_imports() -> None:
    """From now on Ctrl-C raises KeyboardInterrupt, but never inside an import.

    Extension modules turn an exception in their initialization into an ImportError, swallow it, or abort.
    """
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, _raise_outside_imports)


def _exit_immediately(signal_number: int, frame: FrameType | None) -> None:
    with contextlib.suppress(OSError):
        os.write(2, b"Interrupted.\n")
    os._exit(INTERRUPTED_STATUS)


def _raise_outside_imports(signal_number: int, frame: FrameType | None) -> None:
    filenames = (caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))
    if "<frozen importlib._bootstrap>" not in filenames:
        raise KeyboardInterrupt
    retry = threading.Timer(IMPORT_POLL_INTERVAL_S, signal.raise_signal, [signal.SIGINT])
    retry.daemon = True
    retry.start()


def ignore_unraisable_buffer_errors() -> None:
    """Hide the harmless BufferError that follows stopping a worker pool while a job is being sent.

    The garbage collector frees the job's buffer before the view of it, and would print a traceback.
    """

    def report_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
        if unraisable.exc_type is not BufferError:
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = report_unraisable


class TolerantStream(io.FileIO):
    """A standard stream whose failure does not abort the command, so that its output files are still written."""

    error: OSError | None = None  #: the last failure, unless it only means that the reader has gone

    def write(self, data: Buffer, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows reports a closed pipe as EINVAL
                self.error = error
            return memoryview(data).nbytes


def reopen_standard_streams() -> TolerantStream:
    """Replace `sys.stdout` and `sys.stderr` with tolerant streams, and return the one under `sys.stdout`."""
    for descriptor, stream in enumerate((sys.stdin, sys.stdout, sys.stderr)):
        if stream is None:  # closed by the shell, so the next file to be opened would receive its output
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    stdout = TolerantStream(1, "w", closefd=False)
    # A duplicate, so that `logs.suppress_native_stderr` on one thread cannot discard another thread's messages.
    stderr = TolerantStream(os.dup(2), "w")
    if not (os.name == "nt" and stdout.isatty()):  # Python's own stream writes Unicode to a Windows console
        sys.stdout = _wrap_as_text(stdout)
    sys.stderr = _wrap_as_text(stderr)
    return stdout


def _wrap_as_text(stream: TolerantStream) -> io.TextIOWrapper:
    encoding = os.device_encoding(stream.fileno()) or getattr(sys.__stdout__, "encoding", None)
    # backslashreplace: a file name must not crash a console with a narrow encoding.
    return io.TextIOWrapper(io.BufferedWriter(stream), encoding, "backslashreplace", line_buffering=True)
