"""The command line of `drive.py`: its arguments, the objects that they select, and the closing summary."""

import argparse
import logging
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from steerclone.cli.options import (
    MAX_LAPS,
    add_camera_option,
    add_plugin_option,
    add_scenario_options,
    make_range_parser,
    parse_laps,
    parse_scenario,
    parse_seed,
)
from steerclone.cli.outputs import validate_output
from steerclone.core.control import MAX_REPLAY_SPEED_MPH, MAX_SPEED_MPH, MAX_TORCS_SPEED_MPH
from steerclone.core.env_geometry import EnvGeometry, get_env_geometry
from steerclone.core.rollout import Episode
from steerclone.model_io.preprocessing import RECIPE_HELP
from steerclone.model_io.shipped import resolve_model_alias
from steerclone.policies.base import DrivingPolicy
from steerclone.policies.exported.checkpoint import read_model_file
from steerclone.policies.geometry_check import describe_geometry_mismatch
from steerclone.policies.loading import load_policy
from steerclone.policies.monitors import remove_monitors
from steerclone.policies.neural import NeuralPolicy
from steerclone.policies.python_files import get_source_file, parse_python_reference
from steerclone.server import emulation, protocol
from steerclone.server.alarms import AlarmHandler
from steerclone.server.session import DriveSetup
from steerclone.utils.errors import UserError
from steerclone.worlds.scenario import TRACK_HELP, get_top_speed_mph

if TYPE_CHECKING:
    from steerclone.datasets.recording import Recording

logger = logging.getLogger(__name__)


def parse_drive_arguments() -> argparse.Namespace:
    parser = _build_parser()
    args = parser.parse_intermixed_args()
    emulates_unity = bool(args.sim or args.replay)
    if args.laps and not emulates_unity:
        parser.error("--laps needs --sim or --replay: Unity does not report the car's position")
    if args.live and not emulates_unity:
        parser.error("--live needs --sim or --replay: with Unity the dashboard is always live")
    if (args.reverse or args.weather or args.traffic) and not args.sim:
        parser.error("--reverse, --weather and --traffic need --sim")
    if args.speed and args.speed > get_top_speed_mph(args.sim) and not args.replay:
        parser.error(
            f"--speed above {MAX_SPEED_MPH:g} needs the --replay of another vehicle than Unity's, "
            f"or a TORCS track, which allows up to {MAX_TORCS_SPEED_MPH:g}"
        )
    if args.camera and not args.replay:
        parser.error("--camera describes a recording, so it needs --replay")
    if args.port is None:
        args.port = 0 if emulates_unity else protocol.DEFAULT_PORT
    return args


def load_drive_setup(args: argparse.Namespace) -> DriveSetup:
    """Validate the video path, load the policy, and create the environment of `--sim` or `--replay`."""
    validate_output(args.video, ".mp4", inputs=[get_source_file(args.model), args.camera])
    recording = _load_recording(args.replay, args.camera) if args.replay else None
    environment = None if recording is None else emulation.create_replay_env(recording, args.laps, args.speed)
    geometry = get_env_geometry(environment)
    if args.replay:
        geometry.validate_speed(args.speed)
    policy = _load_driving_policy(args, recording, geometry)
    if args.sample is not None:
        if not isinstance(policy, NeuralPolicy):
            raise UserError("--sample needs a model that was trained with --mixture, and not a Python policy.")
        policy.enable_sampling(args.sample)
    if warning := describe_geometry_mismatch(policy, geometry):
        logger.warning(f"{args.model} {warning}")
    corrections_directory = args.corrections
    if corrections_directory and not geometry.camera.is_unity:
        logger.info("Interventions are not saved, because a recording of corrections always has Unity's camera.")
        corrections_directory = None
    setup = DriveSetup(
        args.model,
        policy,
        args.host,
        args.port,
        environment,
        is_live=args.live,
        corrections_directory=corrections_directory,
    )
    if not args.sim:
        return setup

    lap_count = args.laps or (MAX_LAPS if args.live else 1)
    speed_mph = policy.cruise_speed_mph
    simulator = emulation.create_interactive_simulator(
        parse_scenario(args, args.sim), lap_count, cruise_speed_mph=speed_mph
    )
    return replace(setup, environment=simulator, expert=emulation.create_expert(simulator, speed_mph))


def _load_recording(path: Path, camera_file: Path | None) -> Recording:
    from steerclone.datasets.discovery import find_log
    from steerclone.datasets.recording import Recording  # imports pandas

    return Recording.from_log(find_log(path), camera_file)


def _load_driving_policy(args: argparse.Namespace, recording: Recording | None, geometry: EnvGeometry) -> DrivingPolicy:
    frame_shape = geometry.camera.frame_shape
    speed_mph = args.speed and min(args.speed, get_top_speed_mph(args.sim))  # a faster replay ignores the throttle
    if parse_python_reference(args.model):
        policy = load_policy(args.model, speed_mph=speed_mph, recipe=args.recipe, frame_shape=frame_shape)
        policy.measure_inference_time_s()  # its first output shows whether it controls the throttle
        return policy
    checkpoint = read_model_file(args.model, args.recipe)
    if not args.enable_alarms:
        checkpoint = remove_monitors(checkpoint)
    if recording is None:
        return NeuralPolicy(checkpoint, speed_mph)
    from steerclone.evaluation.recipe_ranking import create_policy

    return create_policy(checkpoint, speed_mph, recording, frame_shape)


def print_episode_summary(episode: Episode, alarms: AlarmHandler) -> None:
    from steerclone.evaluation import metrics

    print(metrics.format_metrics(metrics.compute_metrics(episode)))
    for line in alarms.format_summary():
        print(f"  {line}")


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Steer Udacity's simulator with a model.")
    parser.add_argument(
        "model",
        type=resolve_model_alias,
        metavar="MODEL",
        help="Drive with this model file (.h5, .keras, .onnx or .tflite), or with the Python function, class or object "
        "that FILE.py:NAME names. `pretrained` is the shipped generalist.",
    )
    parser.add_argument(
        "frames_directory",
        type=Path,
        nargs="?",
        metavar="FRAMES_DIR",
        help="Save the camera frames in this directory (default: do not save them).",
    )
    parser.add_argument(
        "--speed",
        type=make_range_parser(float, 1, MAX_REPLAY_SPEED_MPH),
        metavar="MPH",
        help="Target speed (default: the lower of 20 and the median of the training data; Udacity's script uses 9). "
        "For a model that controls throttle and brake, it is the speed limit (default: 30). "
        "The replay of another vehicle than Unity's has the recorded speed by default. "
        "Only it and TORCS can exceed 30.",
    )
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="Listen on this address (default: %(default)s, this computer only). "
        "On other addresses the dashboard requires the token in the printed URL.",
    )
    parser.add_argument(
        "--port",
        type=make_range_parser(int, 0, 65535),
        help=f"Listen on this port (default: {protocol.DEFAULT_PORT}, or any free port with --sim or --replay).",
    )
    parser.add_argument("--video", type=Path, metavar="FILE", help="Record an MP4 video (default: none).")

    environment_group = parser.add_mutually_exclusive_group()
    environment_group.add_argument(
        "--sim",
        metavar="TRACK",
        help=f"Drive this track, and exit: {TRACK_HELP} (default: wait for Unity).",
    )
    environment_group.add_argument(
        "--replay", type=Path, metavar="DATA", help="Drive this recording, and exit (default: wait for Unity)."
    )
    add_camera_option(parser, "the --replay recording")
    parser.add_argument(
        "--laps",
        type=parse_laps,
        metavar="N",
        help="Drive this many laps with --sim or --replay (default: one lap of a track, or the complete recording).",
    )
    parser.add_argument(
        "--live",
        action="store_true",
        help="With --sim or --replay, open the dashboard and drive in real time while it is open (default: off).",
    )
    parser.add_argument(
        "--recipe",
        metavar="STEPS",
        help=f"Apply this preprocessing, for a model that does not contain its own: {RECIPE_HELP}",
    )
    parser.add_argument(
        "--sample",
        type=parse_seed,
        metavar="SEED",
        help="With a --mixture model, take a random arm at each fork (default: the most probable).",
    )

    corrections_group = parser.add_mutually_exclusive_group()
    corrections_group.add_argument(
        "--corrections",
        type=Path,
        default=Path("corrections") / f"{datetime.now():%Y-%m-%d_%H-%M-%S}",
        metavar="DIR",
        help="Save dashboard interventions in this directory, which the first one creates "
        "(default: corrections/DATE_TIME).",
    )
    corrections_group.add_argument(
        "--no-corrections", dest="corrections", action="store_const", const=None, help="Do not save interventions."
    )

    alarm_group = parser.add_mutually_exclusive_group()
    alarm_group.add_argument(
        "--slow-on-novelty",
        action="store_true",
        help="Halve the speed while the camera image is out of distribution (default: only report it).",
    )
    alarm_group.add_argument(
        "--no-alarms",
        dest="enable_alarms",
        action="store_false",
        help="Disable the novelty and safety alarms: no warning, no slowing and no expert control (default: enabled).",
    )
    add_scenario_options(parser)
    add_plugin_option(parser)
    return parser
