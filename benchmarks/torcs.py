"""Drive models on the test tracks of TORCS, and measure this package's overhead in a TORCS step.

python benchmarks/torcs.py [MODEL ...] [--only overhead routes laps] [--json FILE|-]
"""

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness import MODELS_DIRECTORY, Row, resolve_path, run_benchmark, time_script

from steerclone import make_env
from steerclone.cli.console import run_command
from steerclone.core.control import DEFAULT_SPEED_MPH
from steerclone.worlds.expert import ExpertPolicy

#: The options of evaluate.py, beside --suite torcs
TESTS = {"routes": ("--speed", 19), "laps": ("--speed", 30, "--laps", 1)}
#: Development tracks: the fastest to render, a typical one, and the slowest
OVERHEAD_TRACKS = ("torcs:e-track-1", "torcs:g-track-2", "torcs:forza")
OVERHEAD_STEP_COUNT = 400


def measure_overhead(track: str, traffic: str) -> Row:
    """Compare the wall time of an episode, which includes the expert, with the CPU time of TORCS's process."""
    with make_env(track, traffic=traffic) as env:
        (torcs_process,) = (child for child in psutil.Process().children() if child.name() == "torcs-bin")
        expert = ExpertPolicy(env, DEFAULT_SPEED_MPH)
        observation = env.reset()
        torcs_start_s = sum(torcs_process.cpu_times())
        start_s = time.perf_counter()
        for _ in range(OVERHEAD_STEP_COUNT):
            observation, _ = env.step(expert.select_action(observation))
        wall_s = time.perf_counter() - start_s
        torcs_s = sum(torcs_process.cpu_times()) - torcs_start_s
    return {
        "track": track,
        "traffic": traffic,
        "torcs_ms": 1000 * torcs_s / OVERHEAD_STEP_COUNT,
        "step_ms": 1000 * wall_s / OVERHEAD_STEP_COUNT,
        "overhead": wall_s / torcs_s - 1,
    }


def evaluate_on_test_tracks(model_path: Path, test_name: str) -> Iterator[Row]:
    arguments = (model_path, "--suite", "torcs", *TESTS[test_name], "--json", "-")
    (scores,) = time_script("evaluate.py", *arguments, cwd=Path.cwd()).parse_json()
    label = {"model": model_path.name, "test": test_name}
    for episode in scores["episodes"]:
        measures = {key: episode[key] for key in ("name", "success", "km", "mean_speed_mph", "collisions", "ending")}
        yield {**label, **measures, "interventions_at_m": [site["at_m"] for site in episode["where"]]}
    yield {**label, **{key: scores[key] for key in ("success_rate", "km", "interventions", "collisions")}}


def measure_torcs(args: argparse.Namespace) -> Iterator[Row]:
    if "overhead" in args.only:
        yield from (measure_overhead(track, traffic) for track in OVERHEAD_TRACKS for traffic in ("none", "dense"))
    for test_name in TESTS:
        if test_name in args.only:
            for model_path in args.models:
                yield from evaluate_on_test_tracks(model_path, test_name)


def main() -> None:
    parser = argparse.ArgumentParser(description="Drive TORCS's test tracks, and time a step.")
    default_models = [MODELS_DIRECTORY / "simulator.h5"]
    parser.add_argument("models", type=resolve_path, nargs="*", default=default_models, help="The model files.")
    groups = ["overhead", *TESTS]
    parser.add_argument("--only", nargs="+", choices=groups, default=groups, help="The measurements to make.")
    run_benchmark(parser, lambda args, _: measure_torcs(args))


if __name__ == "__main__":
    run_command(main)
