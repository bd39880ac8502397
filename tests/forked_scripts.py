"""Runs a script in a child of a fork server that has already imported TensorFlow and the other large libraries.

The child is a separate process that imports steerclone itself, but starts several seconds sooner. Unlike a new
interpreter, it shares the server's hash seed, does not repeat the libraries' import-time output or their reading of
environment variables, and skips the interpreter's finalization. A test of any of these needs a new interpreter.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

IS_FORK_SAFE = sys.platform == "linux"
ROOT = Path(__file__).resolve().parents[1]
TEST_ONLY_IMPORT_PATHS = ("", str(ROOT / "tests"), str(ROOT / "benchmarks"))


def run_forked(command, cwd, timeout_s):
    """Like `subprocess.run` with captured text output. `command` is the interpreter, a script and its arguments."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["preloaded_modules"])
    with tempfile.TemporaryDirectory() as directory:
        output_paths = [Path(directory, "stdout"), Path(directory, "stderr")]
        process = context.Process(target=execute_script, args=(command[1:], cwd, dict(os.environ), output_paths))
        process.start()
        try:
            process.join(timeout_s)
            if process.is_alive():
                raise subprocess.TimeoutExpired(command, timeout_s)
        finally:
            process.kill()
            process.join()
        return subprocess.CompletedProcess(command, process.exitcode, *(path.read_text() for path in output_paths))


def execute_script(argv, cwd, environment, output_paths):
    """Give this process the state of `python *argv`, and run the script."""
    for descriptor, path in enumerate(output_paths, start=1):
        with path.open("ab") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    np.random.seed()  # or an unseeded use of the global generator would be reproducible in every child
    sys.argv = argv
    sys.path[:] = [str(Path(argv[0]).parent), *(path for path in sys.path if path not in TEST_ONLY_IMPORT_PATHS)]
    runpy.run_path(argv[0], run_name="__main__")
