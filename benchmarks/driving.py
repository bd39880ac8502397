"""Replay other drivers' laps with a model trained on path labels, beside the same network on logged steering.

python benchmarks/driving.py --train UDACITY --lake RSLIM087A B_SH --jungle NECYK [--seeds 0 1 2] [--json FILE|-]

docs/benchmarks.md gives the sources of the recordings.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness import Row, resolve_path, run_benchmark, time_script

from steerclone import UserError, load_recording
from steerclone.cli.console import run_command
from steerclone.datasets.layout import LOG_NAME
from steerclone.datasets.recording import Recording

LAKE_SPEED_MPH = 20
JUNGLE_SPEED_MPH = 15
CONDITIONS = {"plain": (), "horizon": ("--horizon", 4), "delay": ("--delay", 100)}


class ReplaySummary(NamedTuple):
    """Metrics over several laps, relative to the demonstrator's line."""

    interventions: int  #: the total
    mean_offset_m: float
    steering_jitter: float

    def to_row(self) -> Row:
        """Return the interventions and the jitter under the keys of `evaluate.py --json`."""
        return {"interventions": self.interventions, "wobble": self.steering_jitter}


class DataSplit(NamedTuple):
    track: str
    train_path: Path
    test_paths: list[Path]
    speed_mph: float


def replay_first_laps(model_path: Path, data_paths: list[Path], speed_mph: float, *options: object) -> ReplaySummary:
    """Run `evaluate.py` with `options` on the first lap of each recording. All paths must be absolute."""
    laps = []
    for data_path in data_paths:
        arguments = ("--replay", data_path, "--laps", 1, "--speed", speed_mph, *options, "--json", "-")
        result = time_script("evaluate.py", model_path, *arguments, cwd=model_path.parent)
        laps.append(result.parse_json()[0]["on_recorded_line"])
    return ReplaySummary(
        interventions=sum(lap["interventions"] for lap in laps),
        mean_offset_m=float(np.mean([lap["mean_offset_m"] for lap in laps])),
        steering_jitter=float(np.mean([lap["wobble"] for lap in laps])),
    )


def split_recording(data_path: Path, lap_count: int, output_directory: Path) -> tuple[Path, Path]:
    """Write the first `lap_count` laps and the remainder as two recordings, which link to the original images."""
    recording = load_recording(data_path)
    trajectories = recording.trajectories
    lap_length_m = trajectories[0].estimate_lap_length_m()
    if not lap_length_m:
        raise UserError(f"no complete lap was found in {data_path}.")
    distances_m = np.cumsum(np.concatenate([np.diff(trajectory.distance_m, prepend=0) for trajectory in trajectories]))
    rows = np.concatenate([trajectory.rows for trajectory in trajectories])
    split_row = rows[np.searchsorted(distances_m, lap_count * lap_length_m)]
    split_line = recording.get_column("line")[split_row]

    train_directory = output_directory / "train"
    test_directory = output_directory / "test"
    write_excerpt(recording, slice(split_line), train_directory)
    write_excerpt(recording, slice(split_line, None), test_directory)
    return train_directory, test_directory


def write_excerpt(recording: Recording, lines: slice, directory: Path) -> None:
    """Write a recording of some lines of the log, which links to the original images."""
    directory.mkdir()
    (directory / LOG_NAME).write_bytes(b"".join(recording.log_path.read_bytes().splitlines(keepends=True)[lines]))
    (directory / "IMG").symlink_to(recording.log_path.resolve().parent / "IMG")


def compare_label_modes(args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    splits = []
    if args.train and args.lake:
        splits.append(DataSplit("lake", args.train, args.lake, LAKE_SPEED_MPH))
    if args.jungle:
        train_path, test_path = split_recording(args.jungle, 2, work_directory)
        splits.append(DataSplit("jungle", train_path, [test_path], JUNGLE_SPEED_MPH))
    if not splits:
        raise UserError("give --train and --lake, or --jungle.")

    for split in splits:
        for labels in ("path", "offset"):
            for seed in args.seeds:
                training = time_script(
                    "model.py", split.train_path, "--labels", labels, "--seed", seed, cwd=work_directory
                )
                summaries = {
                    condition: replay_first_laps(
                        work_directory / "model.h5", split.test_paths, split.speed_mph, *options
                    )
                    for condition, options in CONDITIONS.items()
                }
                yield {
                    "track": split.track,
                    "labels": labels,
                    "seed": seed,
                    "training_s": training.seconds,
                    **{condition: summary.interventions for condition, summary in summaries.items()},
                    "wobble": summaries["plain"].steering_jitter,
                }


def main() -> None:
    parser = argparse.ArgumentParser(description="Train with each label mode, and count interventions in replay.")
    parser.add_argument("--train", type=resolve_path, help="A lake recording to train on.")
    parser.add_argument("--lake", type=resolve_path, nargs="+", help="Other drivers' lake recordings to replay.")
    parser.add_argument(
        "--jungle", type=resolve_path, help="A jungle recording of three laps: two to train on, and one to replay."
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="Train once with each seed.")
    run_benchmark(parser, compare_label_modes)


if __name__ == "__main__":
    run_command(main)
