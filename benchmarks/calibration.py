"""Calibrate cameras whose true values are known, with and without a logged speed, and report the errors.

python benchmarks/calibration.py [DATA ...] [--random 4] [--simulated 4] [--rows 10000] [--seed 1] [--json FILE|-]

Errors are signed and relative, except that the horizon's is a fraction of the frame's height. Without a logged speed,
the gain is per camera height, and so depends on the pixels' aspect ratio, which only pitching and rolling show. The yaw
rate for each unit of steering does not. Calibration was tuned on the named variants and on seed 0.
"""

import argparse
import itertools
import math
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from camera_variants import VARIANTS, CameraVariant, sample_variant
from harness import Row, run_benchmark

from steerclone import UserError
from steerclone.cli.console import run_command
from steerclone.core import geometry
from steerclone.core.arrays import Image
from steerclone.core.camera import UNITY_CAMERA, CameraModel
from steerclone.core.images import encode_jpeg, read_image
from steerclone.core.vehicle_profile import UNITY_VEHICLE
from steerclone.datasets.calibration.camera_file import KnownValues
from steerclone.datasets.calibration.estimation import estimate_calibration
from steerclone.datasets.calibration.footage import Footage
from steerclone.datasets.recording import CENTER_CAMERA, Recording, load_recording
from steerclone.worlds.environment import SimulatorEnv
from steerclone.worlds.expert import ExpertPolicy
from steerclone.worlds.render.renderer import Camera
from steerclone.worlds.scenario import Scenario
from steerclone.worlds.scenes.factory import build_scene
from steerclone.worlds.simulator import InitialState

MAX_HORIZON_ERROR = 0.015
MAX_GAIN_ERROR = 0.1
MAX_SECONDS = 15.0  #: for 10,000 rows

SIMULATED_TRACKS = ("lake", "mountain")
SIMULATED_ROW_COUNT = 600
SIMULATED_SPEED_MPH = 20.0
STEPS_PER_ROW = 2
WANDER_M = 0.8
HEIGHT_RANGE_M = (0.7, 2.2)
PITCH_RANGE_DEG = (-2.0, 16.0)


@dataclass(frozen=True)
class Case:
    """Footage of Unity's car with its speed, and the true values of its camera."""

    name: str
    footage: Footage
    horizon_row: float
    focal_x_px: float  #: at the center of the frame
    height_m: float


def write_frames(directory: Path, frames: Iterable[Image]) -> list[str]:
    directory.mkdir(exist_ok=True)
    paths = []
    for index, frame in enumerate(frames):
        path = directory / f"{index}.jpg"
        path.write_bytes(encode_jpeg(frame))
        paths.append(str(path))
    return paths


def build_variant_case(name: str, recording: Recording, variant: CameraVariant, directory: Path) -> Case:
    rows = np.flatnonzero(recording.get_image_mask()[:, CENTER_CAMERA])
    frames = (variant.transform_frame(read_image(str(recording.image_paths[row][CENTER_CAMERA]))) for row in rows)
    footage = Footage(
        frame_shape=(variant.height, variant.width, 3),
        image_paths=write_frames(directory, frames),
        time_s=np.cumsum(recording.row_durations_s)[rows],
        episodes=recording.get_column("drive")[rows].astype(int),
        steering=recording.get_column("steering")[rows],
        speed_mps=recording.speed_mph[rows] * geometry.MPS_PER_MPH,
    )
    magnification = (1 + variant.barrel) * variant.width / (variant.right - variant.left)
    return Case(name, footage, variant.horizon_row, magnification * UNITY_CAMERA.focal_x_px, UNITY_CAMERA.height_m)


def render_frame(env: SimulatorEnv, camera: CameraModel) -> Image:
    """Render the scene from `camera`, which differs from Unity's only in its mounting."""
    ground_plane = env.scene.compute_ground_plane(env.car, env.station_m)
    pose = env.scene.make_camera(env.car, ground_plane, CENTER_CAMERA, camera.make_rotation())
    position_m = pose.position_m + np.array([0, camera.height_m - UNITY_CAMERA.height_m, 0])
    return env.scene.renderer.render(Camera(position_m, pose.axes)).frame


def build_simulated_case(track: str, rng: np.random.Generator, directory: Path) -> Case:
    pitch_deg = rng.uniform(*PITCH_RANGE_DEG)
    camera = replace(UNITY_CAMERA, height_m=rng.uniform(*HEIGHT_RANGE_M), pitch_rad=math.radians(pitch_deg))
    scene = build_scene(Scenario.from_names(track))
    initial_state = InitialState(station_m=rng.uniform(0, scene.road.length_m), speed_mph=SIMULATED_SPEED_MPH)
    env = SimulatorEnv(scene, initial_state=initial_state, skip_rendering=True)
    observation = env.reset()
    expert = ExpertPolicy(env, SIMULATED_SPEED_MPH, wander_m=WANDER_M, seed=int(rng.integers(2**31)))
    frames = []
    signals = []
    for step in range(STEPS_PER_ROW * SIMULATED_ROW_COUNT):
        action = expert.select_action(observation)
        if step % STEPS_PER_ROW == 0:
            frames.append(render_frame(env, camera))
            signals.append((observation.time_s, action.steering, env.car.speed_mps))
        observation, _ = env.step(action)
    time_s, steering, speed_mps = np.array(signals).T
    footage = Footage(
        frame_shape=camera.frame_shape,
        image_paths=write_frames(directory, frames),
        time_s=time_s,
        episodes=np.zeros(len(frames), int),
        steering=steering,
        speed_mps=speed_mps,
    )
    name = f"simulated {track} {camera.height_m:.2f} m {pitch_deg:.0f} deg"
    return Case(name, footage, camera.horizon_row, camera.focal_x_px, camera.height_m)


def generate_cases(args: argparse.Namespace, directory: Path) -> Iterator[Case]:
    """Each case's frames replace those of the previous one."""
    variant_rng, simulator_rng = np.random.default_rng(args.seed).spawn(2)
    for data in args.data:
        recording = load_recording(data)
        if recording.camera != UNITY_CAMERA:
            raise UserError(f"{data} was not recorded by Unity's camera, so its true calibration is unknown.")
        if np.isnan(recording.speed_mph).any():
            raise UserError(f"{data} has rows without a speed, so the yaw rate cannot be compared.")
        variants = {name: VARIANTS[name] for name in args.variants}
        variants |= {str(variant): variant for variant in (sample_variant(variant_rng) for _ in range(args.random))}
        for name, variant in variants.items():
            yield build_variant_case(f"{recording.name} {name}", recording, variant, directory)
    for track in itertools.islice(itertools.cycle(SIMULATED_TRACKS), args.simulated):
        yield build_simulated_case(track, simulator_rng, directory)


def repeat_footage(footage: Footage, row_count: int) -> Footage:
    """Return `row_count` rows, in which each repetition of `footage` starts a new episode."""
    repetitions, rows = np.divmod(np.arange(row_count), len(footage.time_s))
    return replace(
        footage,
        image_paths=[footage.image_paths[row] for row in rows],
        time_s=footage.time_s[rows] + repetitions * (np.ptp(footage.time_s) + footage.step_s),
        episodes=footage.episodes[rows] + repetitions * (footage.episodes.max() + 1),
        steering=footage.steering[rows],
        speed_mps=footage.speed_mps[rows],
    )


def measure_case(case: Case, *, logs_speed: bool) -> Row:
    true_speed_mps = case.footage.speed_mps
    footage = case.footage if logs_speed else replace(case.footage, speed_mps=np.full(len(true_speed_mps), np.nan))
    start_s = time.perf_counter()
    calibration = estimate_calibration(footage, KnownValues())  # this bypasses the cache
    row: Row = {
        "camera": case.name,
        "speed_logged": logs_speed,
        "rows": len(true_speed_mps),
        "seconds": time.perf_counter() - start_s,
        "confidence": calibration.confidence,
    }
    camera = calibration.camera
    vehicle = calibration.vehicle
    if camera:
        row["horizon_error"] = (camera.horizon_row - case.horizon_row) / camera.height
        row["focal_error"] = camera.focal_x_px / case.focal_x_px - 1
    if not camera or not vehicle:
        return row | {"problem": calibration.problem, "meets_goals": False}

    speed_mps = true_speed_mps if calibration.speed_mps is None else calibration.speed_mps
    speed_ratio = float(np.nanmedian(speed_mps) / np.nanmedian(true_speed_mps))
    understeer = 1 + vehicle.understeer_s2_per_m2 * float(np.nanmedian(speed_mps)) ** 2
    gain_ratio = vehicle.steering_gain_per_m / understeer / UNITY_VEHICLE.steering_gain_per_m
    height_ratio = camera.height_m / case.height_m
    if logs_speed:
        row |= {"gain_error": gain_ratio - 1, "height_error": height_ratio - 1}
    else:
        row |= {"gain_error": gain_ratio * height_ratio - 1, "yaw_rate_error": gain_ratio * speed_ratio - 1}
    row["lag_s"] = vehicle.steering_lag_s
    row["true_lag_s"] = UNITY_VEHICLE.response_s_per_mps * float(np.nanmedian(true_speed_mps))
    is_accurate = abs(row["horizon_error"]) <= MAX_HORIZON_ERROR and abs(row["gain_error"]) <= MAX_GAIN_ERROR
    return row | {"meets_goals": is_accurate and row["seconds"] < MAX_SECONDS}


def measure_cameras(args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    for case in generate_cases(args, work_directory / "frames"):
        sized_case = replace(case, footage=repeat_footage(case.footage, args.rows)) if args.rows else case
        for logs_speed in (False, True):
            yield measure_case(sized_case, logs_speed=logs_speed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, nargs="*", metavar="DATA", help="Recordings of Unity's camera.")
    parser.add_argument(
        "--variants",
        nargs="*",
        choices=VARIANTS,
        default=list(VARIANTS),
        help="The named camera variants of each recording (default: all).",
    )
    parser.add_argument(
        "--random", type=int, default=4, help="The number of random variants of each recording (default: %(default)s)."
    )
    parser.add_argument(
        "--simulated", type=int, default=4, help="The number of cameras in the simulator (default: %(default)s)."
    )
    parser.add_argument("--rows", type=int, help="Repeat or truncate each recording to this number of rows.")
    parser.add_argument("--seed", type=int, default=1, help="The seed of the random cameras (default: %(default)s).")
    run_benchmark(parser, measure_cameras)


if __name__ == "__main__":
    run_command(main)
