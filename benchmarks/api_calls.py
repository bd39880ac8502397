"""The time of each Python API call on a small input and a large one. `speed.py` runs it.

Imports are excluded: each call first runs once on the small input, untimed.
"""

import argparse
import functools
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from camera_variants import sample_variant, write_tub
from harness import LAKE_MODEL, MODELS_DIRECTORY, Row, time_script
from scaling import resize_recording

import steerclone as sc
from steerclone.server.editor.session import EditorSession
from steerclone.training.run_table import read_runs, tabulate_runs

SMALL_ROW_COUNT = 800
LARGE_SCALE = 20
SMALL_RUN_COUNT = 20
SMALL_LAP_COUNT = 0.05


@dataclass(frozen=True)
class _Inputs:
    """Each is `scale` times the small size, and is written on first use, before the timing."""

    scale: int
    data_path: Path
    work_directory: Path

    @property
    def laps(self) -> float:
        return SMALL_LAP_COUNT * self.scale

    @property
    def model_path(self) -> Path:
        return LAKE_MODEL if self.scale == 1 else MODELS_DIRECTORY / "town.h5"

    @functools.cached_property
    def recording_path(self) -> Path:
        return resize_recording(self.data_path, SMALL_ROW_COUNT * self.scale, self.work_directory)

    def write_new_tub(self) -> Path:
        """Its camera is random and unseeded, or its calibration would be cached."""
        variant = sample_variant(np.random.default_rng())
        directory = Path(tempfile.mkdtemp(dir=self.work_directory))
        return write_tub(directory, sc.load_recording(self.recording_path), variant)

    @functools.cached_property
    def runs_directory(self) -> Path:
        directory = self.work_directory / f"runs-{self.scale}"
        directory.mkdir()
        time_script(
            "model.py", resize_recording(self.data_path, SMALL_ROW_COUNT, self.work_directory), "-s", 128, cwd=directory
        )
        (first_run,) = (directory / "saved_models").iterdir()
        for index in range(1, SMALL_RUN_COUNT * self.scale):
            shutil.copytree(first_run, first_run.with_name(f"copy-{index}"))
        return first_run.parent


def _add_and_remove_exclusion(recording: sc.Recording) -> None:
    sc.remove_exclusion(recording, sc.add_exclusion(recording, range(100, 250), "crash"))


def _write_open_loop_report(recording_path: Path) -> None:
    result = sc.evaluate_policy_open_loop(LAKE_MODEL, recording_path)
    sc.write_open_loop_report(recording_path.with_suffix(".html"), result)


def _write_video(path: Path, laps: float) -> None:
    with sc.make_env("unseen-gentle-77", laps=laps) as env:
        sc.write_episode_video(path, sc.load_policy(MODELS_DIRECTORY / "simulator.h5"), env)


def _draw_calibration(tub_path: Path) -> None:
    sc.draw_calibration(sc.load_recording(tub_path))


def _build_run_table(directory: Path) -> None:
    tabulate_runs(read_runs([directory]))


#: Each prepares its arguments, and returns the call to time.
CALLS: dict[str, Callable[[_Inputs], Callable[[], object]]] = {
    "load_recording": lambda inputs: functools.partial(sc.load_recording, inputs.recording_path),
    "load_dataset": lambda inputs: functools.partial(sc.load_dataset, inputs.recording_path, quiet=True),
    "add_exclusion": lambda inputs: functools.partial(
        _add_and_remove_exclusion, sc.load_recording(inputs.recording_path)
    ),
    "editor": lambda inputs: functools.partial(
        EditorSession.from_log, inputs.recording_path / "driving_log.csv", None, None, None
    ),
    "open_loop": lambda inputs: functools.partial(_write_open_loop_report, inputs.recording_path),
    "draw_calibration": lambda inputs: functools.partial(_draw_calibration, inputs.write_new_tub()),
    "load_policy": lambda inputs: functools.partial(sc.load_policy, inputs.model_path),
    "write_episode_video": lambda inputs: functools.partial(
        _write_video, inputs.work_directory / "episode.mp4", inputs.laps
    ),
    "runs": lambda inputs: functools.partial(_build_run_table, inputs.runs_directory),
}


def measure_api_calls(args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    inputs_by_size = {
        "small": _Inputs(1, args.data, work_directory),
        "large": _Inputs(LARGE_SCALE, args.data, work_directory),
    }
    for name in args.calls or CALLS:
        prepare_call = CALLS[name]
        prepare_call(inputs_by_size["small"])()
        row: Row = {"name": name}
        for size, inputs in inputs_by_size.items():
            call = prepare_call(inputs)
            start_s = time.perf_counter()
            start_cpu_s = time.process_time()
            call()
            row |= {f"{size}_s": time.perf_counter() - start_s, f"{size}_cpu_s": time.process_time() - start_cpu_s}
        yield row
