"""How time and memory scale with the size of the input. `speed.py` runs these benchmarks."""

import argparse
import functools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from harness import LAKE_MODEL, MODELS_DIRECTORY, Row, make_row, time_script

import steerclone
from steerclone.core.geometry import CAMERAS
from steerclone.datasets.driving_log import LOG_COLUMNS, NUMERIC_COLUMNS
from steerclone.datasets.layout import LOG_NAME
from steerclone.datasets.timestamps import format_timestamp
from steerclone.utils import files, parallel
from steerclone.worlds import torcs_installation

logger = logging.getLogger(__name__)

TYPICAL_ROW_COUNT = 8000
LARGE_ROW_COUNT = 80_000
ROW_COUNTS = (800, TYPICAL_ROW_COUNT, LARGE_ROW_COUNT)
REPETITION_GAP_S = 60

type CommandLine = tuple[Any, ...]  #: a script and its arguments


def resize_recording(data_path: Path, row_count: int, work_directory: Path) -> Path:
    """Return a copy of a recording, truncated or repeated with later timestamps. Its images are symbolic links."""
    output_directory = work_directory / f"rows-{row_count}"
    if output_directory.exists():
        return output_directory
    recording = steerclone.load_recording(data_path)
    times_s = recording.get_column("time_s")
    period_s = times_s[-1] - times_s[0] + REPETITION_GAP_S
    numeric_values = recording.table[list(NUMERIC_COLUMNS)].to_numpy().tolist()
    (output_directory / "IMG").mkdir(parents=True)
    rows = []
    for index in range(row_count):
        repetition, source_index = divmod(index, len(times_s))
        timestamp = format_timestamp(round(1000 * (times_s[source_index] + repetition * period_s)))
        image_names = []
        for camera, source_path in zip(CAMERAS, recording.image_paths[source_index], strict=True):
            image_name = ""
            if source_path:
                image_name = f"IMG/{camera}_{timestamp}.jpg"
                (output_directory / image_name).symlink_to(source_path)
            image_names.append(image_name)
        rows.append([*image_names, *numeric_values[source_index]])
    files.write_csv(output_directory / LOG_NAME, LOG_COLUMNS, rows)
    return output_directory


def measure_commands(args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    """Run each command at 0.1 times and at 10 times the size of a typical job. An export gets two sizes of model."""

    def get_data(scale: float) -> Path:
        return resize_recording(args.data, round(scale * TYPICAL_ROW_COUNT), work_directory)

    def get_export_command(suffix: str, scale: float) -> CommandLine:
        model_path = LAKE_MODEL if scale < 1 else MODELS_DIRECTORY / "town.h5"
        return "model.py", "--from", model_path, "--out", model_path.stem + suffix

    simulator_model = MODELS_DIRECTORY / "simulator.h5"
    autoencoder_options = ("--kind", "ae", "-s", 5000)
    record_command = ("simulate.py", "record", "--track", "gentle-77")
    large_scale = LARGE_ROW_COUNT / TYPICAL_ROW_COUNT
    commands: dict[str, Callable[[float], CommandLine]] = {
        "preprocess": lambda scale: ("preprocess.py", get_data(scale)),
        "audit": lambda scale: ("preprocess.py", get_data(scale), "--audit", "--json", "-"),
        "augment": lambda scale: ("augment.py", get_data(scale)),
        "autoencoder": lambda scale: (
            ("autoencoder.py", "train", get_data(scale), *autoencoder_options, "--out", f"ae-{scale}")
        ),
        "record": lambda scale: (*record_command, "--laps", scale, "--out", f"laps-{scale}"),
        "video": lambda scale: ("video.py", f"laps-{scale}/IMG"),
        "drive": lambda scale: ("drive.py", simulator_model, "--sim", "unseen-gentle-77", "--laps", scale),
        "torcs": lambda scale: ("drive.py", simulator_model, "--sim", "torcs:g-track-1", "--laps", scale / 10),
        **{suffix[1:]: functools.partial(get_export_command, suffix) for suffix in (".keras", ".onnx", ".tflite")},
        "evaluate": lambda scale: ("evaluate.py", LAKE_MODEL, "--replay", get_data(large_scale), "--laps", scale),
        "dagger": lambda scale: ("dagger.py", "--rounds", round(scale), "--km", 0.5, "--tests", 1, "-s", 5000),
    }
    for name in args.commands or commands:
        if name == "torcs" and not torcs_installation.is_installed():
            logger.info("torcs: skipped, because TORCS is not installed")
            continue
        small = time_script(*commands[name](0.1), cwd=work_directory)
        large = time_script(*commands[name](10), cwd=work_directory)
        yield {
            "name": name,
            "small_s": small.seconds,
            "large_s": large.seconds,
            "small_gb": small.peak_gb,
            "large_gb": large.peak_gb,
        }


def measure_training_growth(args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    for row_count in args.rows:
        result = time_script("model.py", resize_recording(args.data, row_count, work_directory), cwd=work_directory)
        yield {"name": "growth", "rows": row_count, "seconds": result.seconds, "peak_gb": result.peak_gb}


def measure_suites(args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    """Measure the core seconds of an evaluation suite, against the simulated time of its episodes."""
    for suite, model_name in (("circuits", "simulator.h5"), ("traffic", "town.h5")):
        options = ("--suite", suite, "--routes", 12, "--seed", 77, "--json", "-")
        result = time_script("evaluate.py", MODELS_DIRECTORY / model_name, *options, cwd=work_directory)
        simulated_s = result.parse_json()[0]["seconds"]
        core_s = parallel.get_cpu_count() * result.seconds
        yield make_row(f"suite-{suite}", core_s, simulated_s, "core s", goal=30, peak_gb=result.peak_gb)
