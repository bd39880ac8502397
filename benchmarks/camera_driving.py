"""Does a model drive as well from a camera that it had to calibrate as from one that is known?

    python benchmarks/camera_driving.py TRAIN --replay OTHER... [--rows 0 850] [--speed 20] [--json FILE|-]

The center camera of TRAIN, with no speed, is trained on as Unity's and as a tub of each camera variant. Every model
then drives the first lap of each OTHER in replay, through its own variant, and is scored on the recorded line.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from camera_variants import VariantPolicy, sample_variant, write_tub
from harness import Row, resolve_path, run_benchmark

import steerclone as sc
from steerclone.backend import configure_backend
from steerclone.cli.console import run_command
from steerclone.datasets.layout import LOG_NAME
from steerclone.datasets.recording import Recording


def write_center_log(directory: Path, recording: Recording, rows: range) -> Path:
    """Write a driving log that has only the center image and the steering, and links to the original images."""
    directory.mkdir()
    (directory / "IMG").symlink_to(recording.log_path.parent / "IMG")
    steering = recording.get_column("steering")
    lines = [f"IMG/{Path(str(recording.image_paths[row][0])).name},{steering[row]}\n" for row in rows]
    (directory / LOG_NAME).write_text("center,steering\n" + "".join(lines))
    return directory


def compare_cameras(args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    recording = sc.load_recording(args.train)
    rows = range(*args.rows) if args.rows else range(len(recording.table))
    config = sc.TrainConfig(seed=args.seed)
    rng = np.random.default_rng(args.seed)
    for index, variant in enumerate([None, *(sample_variant(rng) for _ in range(args.variants))]):
        directory = work_directory / f"camera-{index}"
        data = (
            write_tub(directory, recording, variant, rows) if variant else write_center_log(directory, recording, rows)
        )
        sc.train_model(sc.load_dataset(data, config, quiet=True), config).save_checkpoint(directory / "model.h5")
        model_policy = sc.load_policy(directory / "model.h5")
        policy = VariantPolicy(model_policy, variant) if variant else model_policy
        laps = [
            sc.compute_metrics(sc.run_episode(policy, sc.make_replay_env(path, laps=1, speed_mph=args.speed)))
            for path in args.replay
        ]
        yield {
            "camera": str(variant or "known"),
            "interventions": sum(lap.interventions for lap in laps),
            "wobble": float(np.mean([lap.steering_jitter for lap in laps])),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=resolve_path, metavar="TRAIN", help="A recording of Unity's to train on.")
    parser.add_argument("--rows", type=int, nargs=2, help="The first row to train on, and the row after the last.")
    parser.add_argument("--replay", type=resolve_path, nargs="+", required=True, help="Recordings of the same track.")
    parser.add_argument("--speed", type=float, default=20, help="The speed of the replays, in mph.")
    parser.add_argument("--variants", type=int, default=4, help="The number of random cameras.")
    parser.add_argument("--seed", type=int, default=1, help="The seed of the cameras and of training.")
    configure_backend()
    run_benchmark(parser, compare_cameras)


if __name__ == "__main__":
    run_command(main)
