"""Corrupt known segments of real recordings, and measure the audit's recall and the effect on training.

python benchmarks/audit_recall.py DATA [DATA ...] [--seeds 0 1 2] [--drive-on OTHER ...] [--json FILE|-]
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from driving import LAKE_SPEED_MPH, replay_first_laps
from harness import Row, resolve_path, run_benchmark, time_script

from steerclone import load_recording
from steerclone.cli.console import run_command
from steerclone.cli.options import parse_seed
from steerclone.core.arrays import BoolArray
from steerclone.datasets.driving_log import LOG_COLUMNS, NUMERIC_COLUMNS
from steerclone.datasets.layout import LOG_NAME
from steerclone.datasets.recording import Recording
from steerclone.datasets.tub_copy import write_tub_copy
from steerclone.utils import files

FAULTS = ("reversed", "lagging", "swapped")  # negated steering, delayed steering, and swapped side cameras
CORRUPTED_FRACTION = 0.1
SEGMENT_ROW_RANGE = (20, 120)
LAG_ROWS = 5
MIN_STEERING_CHANGE = 0.1
FIRST_DATA_LINE = 2  # of a log with a header


class CorruptionMasks(NamedTuple):
    in_segment: BoolArray
    is_changed: BoolArray  #: the rows in a segment that the fault changed enough to count toward recall


def write_corrupted_copy(recording: Recording, fault: str, seed: int, output_directory: Path) -> CorruptionMasks:
    """Apply `fault`, one of FAULTS, to random segments. The copy of a driving log links to its images."""
    rng = np.random.default_rng(seed)
    in_segment = np.zeros(len(recording.table), bool)
    while in_segment.mean() < CORRUPTED_FRACTION:
        start = rng.integers(len(in_segment))
        in_segment[start : start + rng.integers(*SEGMENT_ROW_RANGE)] = True

    table = recording.table.copy()
    image_names = np.array([[f"IMG/{Path(path or '').name}" for path in paths] for paths in recording.image_paths])
    if fault == "swapped":
        image_names[in_segment] = image_names[in_segment][:, [0, 2, 1]]
        is_changed = in_segment
    else:
        steering = recording.get_column("steering")
        corrupted_steering = -steering if fault == "reversed" else np.roll(steering, LAG_ROWS)
        table["steering"] = np.where(in_segment, corrupted_steering, steering)
        is_changed = np.abs(table["steering"].to_numpy() - steering) > MIN_STEERING_CHANGE

    if recording.is_tub:
        output_directory.mkdir()
        steering_by_index = dict(zip(table["line"].tolist(), table["steering"].tolist(), strict=True))
        write_tub_copy(recording.log_path.parent, output_directory, set(), steering_by_index)
        return CorruptionMasks(in_segment, is_changed)

    numeric_values = table[list(NUMERIC_COLUMNS)].to_numpy().tolist()
    rows = ([*names, *values] for names, values in zip(image_names.tolist(), numeric_values, strict=True))
    files.write_csv(output_directory / LOG_NAME, LOG_COLUMNS, rows)
    (output_directory / "IMG").symlink_to(Path(recording.image_paths[0][0] or "").resolve().parent)
    return CorruptionMasks(in_segment, is_changed)


def measure_recall(data_path: Path, args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    """Yield the flagged fraction of the original, then the recall and false positive rate of each fault, by seed."""
    recording = load_recording(data_path)
    audit_options = ("--audit", "--json", "-")
    result = time_script("preprocess.py", data_path, *audit_options, cwd=work_directory)
    flagged_fraction = len(result.parse_json()["suspect_lines"]) / len(recording.table)
    yield {"data": data_path.name, "fault": "none", "flagged": flagged_fraction, "seconds": result.seconds}

    line_numbers = np.arange(len(recording.table)) + FIRST_DATA_LINE
    if recording.is_tub:
        line_numbers = recording.table["line"].to_numpy()
    for fault in args.faults:
        if fault == "swapped" and recording.is_tub:
            continue
        recalls = []
        false_positive_rates = []
        for seed in args.seeds:
            corrupted_path = work_directory / f"{data_path.name}-{fault}-{seed}"
            masks = write_corrupted_copy(recording, fault, seed, corrupted_path)
            result = time_script("preprocess.py", corrupted_path, *audit_options, cwd=work_directory)
            is_suspect = np.isin(line_numbers, result.parse_json()["suspect_lines"])
            recalls.append(round(float(is_suspect[masks.is_changed].mean()), 3))
            false_positive_rates.append(round(float(is_suspect[~masks.in_segment].mean()), 4))
        yield {"data": data_path.name, "fault": fault, "recall": recalls, "false_positive_rate": false_positive_rates}


def measure_training_effect(data_path: Path, args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    """Train on the original, a corrupted copy and its repair, and replay `args.drive_on` with each model."""
    recording = load_recording(data_path)
    for seed in args.seeds:
        corrupted_path = work_directory / f"corrupted-{seed}"
        repaired_path = work_directory / f"repaired-{seed}"
        write_corrupted_copy(recording, "reversed", seed, corrupted_path)
        time_script("preprocess.py", corrupted_path, "--clean", repaired_path, cwd=work_directory)
        for name, train_path in (("original", data_path), ("corrupted", corrupted_path), ("repaired", repaired_path)):
            time_script("model.py", train_path, "--seed", seed, cwd=work_directory)
            summary = replay_first_laps(work_directory / "model.h5", args.drive_on, LAKE_SPEED_MPH)
            yield {"trained_on": name, "seed": seed, **summary.to_row(), "mean_offset_m": summary.mean_offset_m}


def measure_audit(args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    if args.drive_on:
        yield from measure_training_effect(args.data[0], args, work_directory)
        return
    for data_path in args.data:
        yield from measure_recall(data_path, args, work_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the audit on corrupted copies of real recordings.")
    parser.add_argument("data", nargs="+", type=resolve_path, help="The recordings or tubs to copy and corrupt.")
    parser.add_argument(
        "--faults", nargs="*", choices=FAULTS, default=FAULTS, help="The faults to inject (default: all)."
    )
    parser.add_argument("--seeds", nargs="+", type=parse_seed, default=[0, 1, 2], help="Repeat with each seed.")
    parser.add_argument(
        "--drive-on",
        nargs="+",
        type=resolve_path,
        help="Instead of measuring recall, train on the first recording and replay these recordings.",
    )
    run_benchmark(parser, measure_audit)


if __name__ == "__main__":
    run_command(main)
