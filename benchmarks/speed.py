"""Time each interface as users call it, beside its baseline, in one run.

python benchmarks/speed.py [--data RECORDING] [--only NAME ...] [--json FILE|-]
"""

import argparse
import functools
import importlib.util
import itertools
import logging
import os
import shutil
import statistics
import sys
import time
import unittest.mock
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import api_calls
import scaling
import throughput
from harness import (
    LAKE_MODEL,
    MODELS_DIRECTORY,
    SHARED_DIRECTORY,
    Benchmark,
    Row,
    find_free_port,
    make_row,
    resolve_path,
    run_benchmark,
    serve_script,
    time_script,
)

from steerclone import UserError
from steerclone.cli.console import run_command
from steerclone.cli.options import make_range_parser
from steerclone.evaluation.submissions import find_submissions
from steerclone.utils.logs import suppress_native_stderr

logger = logging.getLogger(__name__)

BASELINE_SCRIPT = "benchmarks/baseline.py"
UNITY_CLIENT_PATH = SHARED_DIRECTORY / "unity_client.py"
UNITY_FRAME_INTERVAL_S = 1 / 60
DRIVING_MODEL_NAMES = ("jungle", "lake", "simulator", "town")
GYM_ID = "steerclone.worlds.gym:steerclone/Circuit-v0"


class LatencyResult(NamedTuple):
    latencies_ms: list[float]
    memory_growth_mb: float  #: of the server, after the first tenth of the frames


class BaselineRate(NamedTuple):
    steps_per_cpu_s: float
    note: str  #: where the rate comes from


def measure_training(args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    baseline_s = float(time_script(BASELINE_SCRIPT, "train", args.data, 100, cwd=work_directory).stdout)
    result = time_script("model.py", args.data, cwd=work_directory)
    note = "the baseline is extrapolated from 100 timed batches"
    yield make_row(
        "train", result.seconds, baseline_s, "s", goal=25, peak_gb=result.peak_gb, data=args.data.name, note=note
    )

    sample_count = 200_000  # the same as the baseline, so that startup is amortized equally
    options = ("--net", "pilotnet-2016", "-n", 2, "-s", sample_count // 2)
    result = time_script("model.py", args.data, *options, cwd=work_directory)
    rate = sample_count / result.seconds
    yield make_row("pilotnet-2016", rate, sample_count / baseline_s, "samples/s", goal=3, peak_gb=result.peak_gb)


def measure_startup(args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    times_s = []
    baseline_times_s = []
    for _ in range(3):
        port = find_free_port()
        with serve_script(port, "drive.py", LAKE_MODEL, "--port", port, cwd=work_directory) as server:
            times_s.append(server.startup_s)
        port = find_free_port()
        with serve_script(port, BASELINE_SCRIPT, "drive", LAKE_MODEL, port, cwd=work_directory) as server:
            baseline_times_s.append(server.startup_s)
    yield make_row("start", statistics.median(times_s), statistics.median(baseline_times_s), "s", goal=4)


def _create_unity_client() -> Any:
    if str(SHARED_DIRECTORY) not in sys.path:
        sys.path.append(str(SHARED_DIRECTORY))
    return importlib.import_module("unity_client").UnityClient(single_flight=True)


def _read_center_jpegs(data_directory: Path) -> list[bytes]:
    return [path.read_bytes() for path in sorted((data_directory / "IMG").glob("center*"))[:500]]


def _compute_p99(values: list[float]) -> float:
    return float(np.quantile(values, 0.99))


def _time_round_trip_ms(client: Any, jpeg: bytes, delay_s: float) -> float:
    """Sleep for `delay_s`, which is not timed, then send one frame and wait for the reply."""
    if delay_s:
        time.sleep(delay_s)
    start_s = time.perf_counter()
    client.step(jpeg, speed_mph=15.0)
    return 1000 * (time.perf_counter() - start_s)


def _time_server(
    work_directory: Path, jpegs: list[bytes], script: str, *script_args: object, frame_count: int, delay_s: float = 0.0
) -> LatencyResult:
    """The port is appended to `script_args`."""
    port = find_free_port()
    with (
        serve_script(port, script, *script_args, port, cwd=work_directory) as server,
        _create_unity_client() as client,
    ):
        client.connect("127.0.0.1", port)
        latencies_ms = []
        for index in range(frame_count):
            if index == frame_count // 10:
                warm_memory_mb = server.get_memory_mb()
            latencies_ms.append(_time_round_trip_ms(client, jpegs[index % len(jpegs)], delay_s))
        return LatencyResult(latencies_ms, server.get_memory_mb() - warm_memory_mb)


def measure_reply_latency(args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    time_server = functools.partial(_time_server, work_directory, _read_center_jpegs(args.data))
    baseline_ms = statistics.median(time_server(BASELINE_SCRIPT, "drive", LAKE_MODEL, frame_count=100).latencies_ms)
    for name, frame_count, delay_s, options in (
        ("reply", args.frames, 0, ()),
        ("reply-filming", 600, UNITY_FRAME_INTERVAL_S, ("run", "--video", "v.mp4")),
    ):
        result = time_server("drive.py", LAKE_MODEL, *options, "--port", frame_count=frame_count, delay_s=delay_s)
        yield make_row(
            name,
            statistics.median(result.latencies_ms),
            baseline_ms,
            "ms",
            goal=25,
            p99_ms=_compute_p99(result.latencies_ms),
            frames=frame_count,
            memory_growth_mb=result.memory_growth_mb,
        )


def measure_shipped_models(args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    """Measure each shipped model's reply latency, as `reply` does, against a budget of 5 ms."""
    jpegs = _read_center_jpegs(args.data)
    for model_path in (MODELS_DIRECTORY / f"{name}.h5" for name in DRIVING_MODEL_NAMES):
        latencies_ms, _ = _time_server(work_directory, jpegs, "drive.py", model_path, "--port", frame_count=3000)
        median_ms = statistics.median(latencies_ms)
        yield make_row(f"reply-{model_path.stem}", median_ms, 5, "ms", goal=1, p99_ms=_compute_p99(latencies_ms))


def measure_dashboard_overhead(args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    """Measure reply latency at Unity's frame rate, with the dashboard alternately open and closed in Chromium."""
    chromium_path = shutil.which("chromium")
    if not chromium_path:
        logger.info("dashboard: skipped, because it needs chromium")
        return
    from playwright.sync_api import sync_playwright

    jpegs = _read_center_jpegs(args.data)
    port = find_free_port()
    open_ms: list[float] = []
    closed_ms: list[float] = []
    with (
        serve_script(port, "drive.py", LAKE_MODEL, "--port", port, cwd=work_directory),
        _create_unity_client() as client,
        sync_playwright() as playwright,
    ):
        client.connect("127.0.0.1", port)
        page = playwright.chromium.launch(executable_path=chromium_path).new_page()
        for _ in range(4):
            for url, latencies_ms in ((f"http://127.0.0.1:{port}", open_ms), ("about:blank", closed_ms)):
                page.goto(url)
                interval_ms = [
                    _time_round_trip_ms(client, jpegs[index % len(jpegs)], UNITY_FRAME_INTERVAL_S)
                    for index in range(300)
                ]
                latencies_ms.extend(interval_ms[60:])  # the page loads during the first second
    median_ms = statistics.median(open_ms)
    yield make_row(
        "dashboard", median_ms, statistics.median(closed_ms), "ms", goal=1 / 1.1, p99_ms=_compute_p99(open_ms)
    )


def measure_batch_evaluation(args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    """Evaluate 50 models for one lap each and write the report, against a budget of 5 minutes."""
    model_paths = [submission.path for submission in find_submissions([args.models]) if not submission.error]
    for index, model_path in enumerate(itertools.islice(itertools.cycle(model_paths), 50)):
        submission_directory = work_directory / "class" / str(index)
        submission_directory.mkdir(parents=True)
        for path in (model_path, model_path.with_suffix(".recipe"), model_path.with_suffix(".json")):
            if path.exists():
                shutil.copy(path, submission_directory)
    options = ("--replay", args.data, "--laps", 1, "--report", "--json", "-")
    result = time_script("evaluate.py", "class", *options, cwd=work_directory)
    scored_count = sum(not model_result["error"] for model_result in result.parse_json())
    report_mb = (work_directory / "report.html").stat().st_size / 1e6
    yield make_row("grade", result.seconds, 300, "s", goal=1, scored=scored_count, report_mb=report_mb)


def measure_video_commands(args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    """Time the commands that process one replayed lap, against the lap's duration in real time."""
    replay_options = ("--replay", args.data, "--laps", 1)
    result = time_script("drive.py", LAKE_MODEL, "lap", *replay_options, cwd=work_directory)
    lap_s = len(list((work_directory / "lap").iterdir())) / 30
    yield make_row("drive-replay", result.seconds, lap_s, "s")
    for name, script, script_args in (
        ("video", "video.py", ("lap",)),
        ("video-saliency", "video.py", ("lap", "--model", LAKE_MODEL)),
        ("evaluate", "evaluate.py", (LAKE_MODEL, *replay_options)),
    ):
        yield make_row(name, time_script(script, *script_args, cwd=work_directory).seconds, lap_s, "s")


def _measure_step_rate(env: Any, select_action: Callable[[dict[str, Any]], Any], step_count: int) -> float:
    """Return the steps per CPU second of a Gymnasium environment. Each step renders a 320x160 image."""
    _, info = env.reset(seed=0)
    start_s = time.process_time()
    for _ in range(step_count):
        *_, terminated, truncated, info = env.step(select_action(info))
        if env.render_mode:
            env.render()
        if terminated or truncated:
            _, info = env.reset()
    return step_count / (time.process_time() - start_s)


def _measure_highway_env(env_id: str, config: dict[str, Any], action: Any, fallback_rate: float) -> BaselineRate:
    import gymnasium

    if not importlib.util.find_spec("highway_env"):
        return BaselineRate(fallback_rate, "highway-env is not installed, so this baseline is from an earlier run")
    frequencies = {"simulation_frequency": 15, "policy_frequency": 15}
    rendering = {"screen_width": 320, "screen_height": 160, "offscreen_rendering": True}
    with warnings.catch_warnings(action="ignore"), suppress_native_stderr():
        env = gymnasium.make(f"highway_env:{env_id}", render_mode="rgb_array", config=frequencies | rendering | config)
        return BaselineRate(_measure_step_rate(env, lambda _: action, 300), "highway-env, measured in this run")


def _measure_simulator(name: str, baseline: BaselineRate, goal: float, **env_options: Any) -> Row:
    import gymnasium

    env = gymnasium.make(GYM_ID, **env_options)
    rate = _measure_step_rate(env, lambda info: info["expert_action"], 3000)
    return make_row(name, rate, baseline.steps_per_cpu_s, "steps/CPU s", goal, note=baseline.note)


def measure_circuit_steps(args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    baseline = _measure_highway_env("racetrack-v0", {"other_vehicles": 0}, action=[0.0], fallback_rate=215.0)
    yield _measure_simulator("circuit-steps", baseline, goal=4, track="lake")
    yield _measure_simulator("circuit-steps-mountain", baseline, goal=4, track="mountain")


def measure_town_steps(args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    baseline = _measure_highway_env("highway-v0", {}, action=1, fallback_rate=45.0)
    yield _measure_simulator("town-steps", baseline, goal=10, track="unseen-town-0", traffic="dense")


def measure_first_lap(args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    """Train and drive with no data, no compiled kernels and an empty cache, against a budget of 3 minutes."""
    empty_caches = {"XDG_CACHE_HOME": str(work_directory / "cache"), "NUMBA_CACHE_DIR": str(work_directory / "numba")}
    with unittest.mock.patch.dict(os.environ, empty_caches):
        training = time_script("model.py", cwd=work_directory)
        driving = time_script("drive.py", "model.h5", "--sim", "lake", "--video", "lap.mp4", cwd=work_directory)
    total_s = training.seconds + driving.seconds
    yield make_row("first-lap", total_s, 180, "s", goal=1, training_s=training.seconds, peak_gb=training.peak_gb)


BENCHMARKS: dict[str, Benchmark] = {
    "train": measure_training,
    "start": measure_startup,
    "reply": measure_reply_latency,
    "dashboard": measure_dashboard_overhead,
    "film": measure_video_commands,
    "grade": measure_batch_evaluation,
    "steps": measure_circuit_steps,
    "town-steps": measure_town_steps,
    "first-lap": measure_first_lap,
    "shipped": measure_shipped_models,
    "feeding": throughput.measure_throughput,
    "suites": scaling.measure_suites,
    "growth": scaling.measure_training_growth,
    "commands": scaling.measure_commands,
    "api": api_calls.measure_api_calls,
}
UNITY_CLIENT_BENCHMARKS = ("reply", "dashboard", "shipped")


def run_selected_benchmarks(args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    if not args.data.is_dir():
        raise UserError(f"--data {args.data} is not a directory. Give the directory of a recording.")
    for name in args.only:
        if name in UNITY_CLIENT_BENCHMARKS and not UNITY_CLIENT_PATH.exists():
            logger.info(f"{name}: skipped, because it needs ../shared/unity_client.py")
            continue
        yield from BENCHMARKS[name](args, work_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time each interface beside its baseline.")
    parser.add_argument(
        "--data", type=resolve_path, default=SHARED_DIRECTORY / "data" / "lake", help="The directory of a recording."
    )
    parser.add_argument(
        "--frames",
        type=make_range_parser(int, 100, 10**7),
        default=20_000,
        help="The number of frames that `reply` sends (default: %(default)s).",
    )
    parser.add_argument(
        "--models",
        type=resolve_path,
        default=MODELS_DIRECTORY,
        help="The directory of the models that `grade` repeats to make 50 (default: saved_models).",
    )
    parser.add_argument("--nets", nargs="+", metavar="NAME", help="The backbones of `feeding` (default: all).")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=BENCHMARKS,
        default=list(BENCHMARKS),
        metavar="NAME",
        help="Run only these benchmarks, from: %(choices)s.",
    )
    parser.add_argument(
        "--rows", nargs="+", type=int, default=scaling.ROW_COUNTS, help="The recording sizes for `growth`, in rows."
    )
    parser.add_argument("--calls", nargs="+", choices=api_calls.CALLS, help="Measure only these rows of `api`.")
    parser.add_argument("--commands", nargs="+", metavar="NAME", help="Measure only these rows of `commands`.")
    run_benchmark(parser, run_selected_benchmarks)


if __name__ == "__main__":
    run_command(main)
