"""Train on a few seconds of a recording, from the shipped generalist and from scratch, and replay a later lap.

python benchmarks/fine_tuning.py NECYK [--seconds 30] [--starts 0 60] [--json FILE|-]
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from driving import JUNGLE_SPEED_MPH, replay_first_laps, split_recording, write_excerpt
from harness import MODELS_DIRECTORY, Row, resolve_path, run_benchmark, time_script

from steerclone import load_recording
from steerclone.cli.console import run_command

TRAINING_OPTIONS = {"from pretrained": ("--from", "pretrained"), "from scratch": ()}


def compare_initial_weights(args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    _, test_path = split_recording(args.data, 2, work_directory)
    summary = replay_first_laps(MODELS_DIRECTORY / "simulator.h5", [test_path], JUNGLE_SPEED_MPH)
    yield {"model": "not fine-tuned", **summary.to_row()}

    recording = load_recording(args.data)
    times_s = np.cumsum(recording.row_durations_s)
    for start_s in args.starts:
        rows = np.searchsorted(times_s, [start_s, start_s + args.seconds])
        train_path = work_directory / f"excerpt-{start_s}"
        write_excerpt(recording, slice(*recording.get_column("line")[rows].astype(int)), train_path)
        for name, options in TRAINING_OPTIONS.items():
            training = time_script("model.py", train_path, *options, cwd=work_directory)
            summary = replay_first_laps(work_directory / "model.h5", [test_path], JUNGLE_SPEED_MPH)
            yield {"model": name, "start_s": start_s, "training_s": training.seconds, **summary.to_row()}


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare fine-tuning the generalist with training from scratch.")
    parser.add_argument("data", type=resolve_path, help="A jungle recording of three laps. The third is replayed.")
    parser.add_argument("--seconds", type=float, default=30, help="The length of each excerpt that is trained on.")
    parser.add_argument("--starts", type=float, nargs="+", default=[0, 60], help="The start time of each excerpt.")
    run_benchmark(parser, compare_initial_weights)


if __name__ == "__main__":
    run_command(main)
