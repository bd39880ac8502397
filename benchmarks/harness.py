"""Shared by the benchmarks: running a script as a subprocess, and reporting results beside their baselines."""

import argparse
import contextlib
import json
import logging
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from steerclone import UserError
from steerclone.evaluation.intervals import Interval, compute_wilson_interval
from steerclone.utils import files, parallel

logger = logging.getLogger(__name__)

ROOT = Path(__file__).resolve().parents[1]
SHARED_DIRECTORY = ROOT.parent / "shared"
MODELS_DIRECTORY = ROOT / "saved_models"
LAKE_MODEL = MODELS_DIRECTORY / "lake.h5"
MEMORY_PER_RUN_GB = 3
MEMORY_POLL_INTERVAL_S = 0.02
POLLS_PER_CHILD_SCAN = 25  # listing child processes is slow

type Row = dict[str, Any]  #: one JSON object of results
type Benchmark = Callable[[argparse.Namespace, Path], Iterable[Row]]  #: takes the arguments and a work directory


class ProcessResult(NamedTuple):
    seconds: float
    peak_gb: float  #: resident memory, including that of child processes
    stdout: str

    def parse_json(self) -> Any:
        return json.loads(self.stdout)


class ServerProcess(NamedTuple):
    process: psutil.Popen
    startup_s: float  #: from launch until it accepted a connection

    def get_memory_mb(self) -> float:
        return self.process.memory_info().rss / 1e6


def make_row(name: str, value: float, baseline: float, unit: str, goal: float | None = None, **extra: Any) -> Row:
    """Return a row whose `ratio` is above 1 if `value` is better than `baseline`. `goal` is the target ratio.

    A rate, whose `unit` has a slash, is better when higher. Anything else is better when lower.
    """
    ratio = value / baseline if "/" in unit else baseline / value
    return {"name": name, "ours": value, "baseline": baseline, "unit": unit, "ratio": ratio, "goal": goal, **extra}


def format_row(row: Row) -> str:
    return ", ".join(
        f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}" for key, value in row.items()
    )


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Return a Markdown table whose header is the first row."""
    header, *body = (f"| {' | '.join(cells)} |" for cells in rows)
    separator = "|---" * len(rows[0]) + "|"
    return "\n".join([header, separator, *body, ""])


def format_success_rate(success_count: int, episode_count: int) -> str:
    low, high = compute_wilson_interval(success_count, episode_count)
    return f"{success_count / episode_count:.0%} ({low:.0%} to {high:.0%})"


def format_difference(difference: float, interval: Interval) -> str:
    """Format a difference of two success rates, and its interval, in percentage points."""
    low, high = interval
    return f"{100 * difference:+.0f} ({100 * low:+.0f} to {100 * high:+.0f})"


def select_worker_count(ray_address: str | None) -> int:
    """Return how many single-core training runs the cores and the memory allow at once."""
    worker_count = parallel.get_worker_count(ray_address)
    if ray_address:
        return worker_count
    return min(worker_count, max(int(psutil.virtual_memory().available / 1e9 / MEMORY_PER_RUN_GB), 1))


def resolve_path(text: str) -> Path:
    """Parse a path argument as absolute, because the scripts run in another working directory."""
    return Path(text).resolve()


def run_benchmark(parser: argparse.ArgumentParser, benchmark: Benchmark) -> None:
    """Run `benchmark` in a temporary directory. Each row is saved at once, so an interrupted run keeps its results."""
    parser.add_argument("--json", metavar="FILE", help="Write the results to FILE as JSON, or to stdout if FILE is -.")
    args = parser.parse_args()
    files.validate_output_file(args.json, ".json")
    rows = []
    with tempfile.TemporaryDirectory() as work_directory:
        for row in benchmark(args, Path(work_directory)):
            rows.append(row)
            if args.json == "-":
                logger.info(format_row(row))
                continue
            print(format_row(row), flush=True)
            if args.json:
                with files.write_atomically(Path(args.json), backup=len(rows) == 1) as partial_path:
                    partial_path.write_text(json.dumps(rows, indent=2))
    if args.json == "-":
        files.write_json("-", rows)


def start_script(
    script: str, *args: object, cwd: Path, cpu_count: int | None = None, **popen_options: Any
) -> psutil.Popen:
    """Start `script`, which is relative to the repository root. `cpu_count` overrides the count that it detects."""
    environment = dict(os.environ)
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # users have cached bytecode, so the timings should too
    if cpu_count:
        environment["PYTHON_CPU_COUNT"] = str(cpu_count)
    command = [sys.executable, str(ROOT / script), *map(str, args)]
    return psutil.Popen(command, cwd=cwd, env=environment, **popen_options)


def time_script(
    script: str, *args: object, cwd: Path, cpu_count: int | None = None, ray_address: str | None = None
) -> ProcessResult:
    """Run `script` to completion, on the Ray cluster at `ray_address` if given. Raises UserError if it fails."""
    return parallel.run_task(_time_script_locally, script, args, cwd, cpu_count, ray_address=ray_address)


def _time_script_locally(script: str, args: tuple[object, ...], cwd: Path, cpu_count: int | None) -> ProcessResult:
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_s = time.perf_counter()
        process = start_script(script, *args, cwd=cwd, cpu_count=cpu_count, stdout=stdout, stderr=stderr)
        peak_bytes = _poll_memory_until_exit(process)
        elapsed_s = time.perf_counter() - start_s
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise UserError(f"{script} exited with status {process.returncode}: {stderr.read()[-500:]}")
        return ProcessResult(elapsed_s, peak_bytes / 1e9, stdout.read())


def _poll_memory_until_exit(process: psutil.Popen) -> int:
    """Return the peak resident bytes of `process` and its descendants."""
    peak_bytes = 0
    poll_count = 0
    process_tree = []
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            if poll_count % POLLS_PER_CHILD_SCAN == 0:
                process_tree = [process, *process.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in process_tree))
        poll_count += 1
        time.sleep(MEMORY_POLL_INTERVAL_S)
    return peak_bytes


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serve_script(port: int, script: str, *args: object, cwd: Path) -> Iterator[ServerProcess]:
    """Start `script`, wait until it listens on `port`, and kill it on exit."""
    start_s = time.perf_counter()
    process = start_script(script, *args, cwd=cwd, stderr=subprocess.DEVNULL)
    try:
        while True:
            with contextlib.suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                break
            if process.poll() is not None:
                raise UserError(f"{script} exited with status {process.returncode} before listening on port {port}.")
            time.sleep(0.005)
        yield ServerProcess(process, time.perf_counter() - start_s)
    finally:
        process.kill()
        process.wait()
