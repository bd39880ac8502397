"""The command line of evaluate.py."""

import argparse
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

from steerclone.cli.options import (
    add_camera_option,
    add_plugin_option,
    add_ray_option,
    add_scenario_options,
    make_range_parser,
)
from steerclone.cli.outputs import validate_output
from steerclone.datasets.discovery import require_outside_frame_directories
from steerclone.evaluation.options import OPTION_RANGES, SUITE_NAMES, EvalOptions, OptionConflictError
from steerclone.model_io.preprocessing import RECIPE_HELP
from steerclone.model_io.shipped import resolve_model_alias
from steerclone.policies.python_files import get_source_file, parse_python_reference
from steerclone.utils import files
from steerclone.utils.errors import UserError
from steerclone.utils.wildcards import expand_wildcards
from steerclone.worlds.scenario import TRACK_HELP

logger = logging.getLogger(__name__)

#: The valid suffixes of each output file, by its attribute of the parsed arguments
OUTPUT_SUFFIXES = {
    "json": (".json",),
    "csv": (".csv",),
    "report": (".html",),
    "predictions": (".csv",),
    "plot": (".png", ".svg", ".pdf"),
}
#: The flag that sets each field of `EvalOptions`
FLAGS = {
    **{name: f"--{name}" for name in ("suite", "track", "replay", "seed", "laps", "routes")},
    **{name: f"--{name}" for name in ("reverse", "weather", "traffic", "camera")},
    "open_loop": "--open-loop",
    "speed_mph": "--speed",
    "delay_ms": "--delay",
    "horizon_rows": "--horizon",
    "preprocessing": "--recipe",
    "timeout_s": "--timeout",
    "ray_address": "--ray",
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Evaluate models by driving them, by default on the built-in lake.")

    def add_number(name: str, metavar: str, help_text: str) -> None:
        parse = make_range_parser(*OPTION_RANGES[name])
        default = getattr(EvalOptions, name)
        parser.add_argument(FLAGS[name], type=parse, default=default, metavar=metavar, help=help_text)

    parser.add_argument(
        "models",
        type=resolve_model_alias,
        nargs="+",
        metavar="MODEL",
        help="evaluate these model files (Keras, .onnx or .tflite), Python policies (FILE.py:NAME) or directories of "
        "submissions; the simulator also has the baselines `expert` and `straight`",
    )
    environment = parser.add_mutually_exclusive_group()
    environment.add_argument(
        "--replay",
        type=Path,
        metavar="DATA",
        help="drive this recording, not the simulator; if it cannot be replayed, fall back to --open-loop",
    )
    environment.add_argument(
        "--open-loop",
        type=Path,
        metavar="DATA",
        help="do not drive: compare the predicted with the logged steering of this recording or tub",
    )
    environment.add_argument("--track", metavar="NAME", help=f"drive this track (default: lake): {TRACK_HELP}")
    add_camera_option(parser, "DATA")
    parser.add_argument(
        "--suite",
        choices=SUITE_NAMES,
        help="run many episodes on unseen tracks; robustness also takes --replay or --track (default: one episode)",
    )
    add_number(
        "speed_mph",
        "MPH",
        "hold this speed (default: 20; in the simulator, a limit of 30 for a model that controls the throttle; "
        "in the replay of another vehicle than Unity's, the recorded speed). Only that and TORCS can exceed 30",
    )
    add_number(
        "laps",
        "N",
        "drive this many laps (default: one lap of a track, 2 km in the torcs suite, or all of a recording)",
    )
    add_number("routes", "N", "run only the first N episodes of the suite (default: all)")
    add_scenario_options(parser)
    add_number("delay_ms", "MS", "delay each action by this many milliseconds (default: 0)")
    add_number("horizon_rows", "ROWS", "tilt the camera so that the horizon rises by this many rows (default: 0)")
    parser.add_argument(
        "--recipe", metavar="STEPS", help=f"preprocess frames with these steps (default: the model's): {RECIPE_HELP}"
    )
    add_number(
        "timeout_s",
        "S",
        "allow an episode, or a pass over --open-loop DATA, this many seconds "
        "(default: its real-time duration and at least 60; no limit for one file)",
    )
    _add_output_options(parser)
    add_plugin_option(parser)
    add_ray_option(parser)
    return parser


def _add_output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", metavar="FILE", help="write the metrics as JSON to FILE, or to stdout for -")
    parser.add_argument(
        "--csv",
        nargs="?",
        const="marks.csv",
        metavar="FILE",
        help="write a row for each model to FILE, or to stdout for - (default FILE: marks.csv)",
    )
    parser.add_argument(
        "--report",
        type=Path,
        nargs="?",
        const=Path("report.html"),
        metavar="FILE",
        help="write an HTML report with plots, maps and clips, or the worst frames in open loop "
        "(default FILE: report.html)",
    )
    parser.add_argument(
        "--predictions",
        metavar="FILE",
        help="write the open-loop prediction for each row of DATA as CSV to FILE, or to stdout for -",
    )
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="plot the open-loop and the logged steering of DATA in FILE (.png, .svg or .pdf)",
    )
    parser.add_argument(
        "--worst-frames",
        type=Path,
        metavar="DIRECTORY",
        help="write the frames of DATA with the largest open-loop errors to this new directory",
    )


def parse_arguments() -> tuple[argparse.Namespace, EvalOptions]:
    """Parse `sys.argv`, and exit with the usage if options conflict."""
    parser = build_parser()
    args = parser.parse_intermixed_args()
    args.models = _expand_models(args.models)
    if [args.csv, args.json, args.predictions].count("-") > 1:
        parser.error("only one of --csv, --json and --predictions can be -")
    if has_row_outputs(args) and not (args.open_loop or args.replay):
        parser.error("--predictions, --plot and --worst-frames need a recording: add --open-loop DATA")
    if args.replay and args.seed:
        logger.warning("--seed is not used: a replay has no random choices.")
    values = {name: getattr(args, flag.removeprefix("--").replace("-", "_")) for name, flag in FLAGS.items()}
    try:
        return args, EvalOptions(**values, with_diagnostics=bool(args.report))
    except OptionConflictError as error:
        parser.error(error.format_message(FLAGS))


def _expand_models(paths: Sequence[Path]) -> list[Path]:
    """Expand wildcards, except in `FILE.py:NAME`: Python runs only if the user names its file."""
    return [match for path in paths for match in ([path] if parse_python_reference(path) else expand_wildcards([path]))]


def has_row_outputs(args: argparse.Namespace) -> bool:
    """Return whether an output needs a prediction for each row of the recording."""
    return bool(args.predictions or args.plot or args.worst_frames)


def list_output_paths(args: argparse.Namespace) -> list[Path]:
    """Return the files and directories that the command will write."""
    destinations = [getattr(args, name) for name in (*OUTPUT_SUFFIXES, "worst_frames")]
    return [Path(destination) for destination in destinations if destination not in (None, "-")]


def validate_outputs(args: argparse.Namespace) -> None:
    """Raise UserError if an output cannot be written, or would replace an input or another output."""
    for name, suffixes in OUTPUT_SUFFIXES.items():
        validate_output(
            getattr(args, name),
            *suffixes,
            inputs=[*map(get_source_file, args.models), args.replay, args.open_loop, args.camera],
        )
    if args.worst_frames:
        files.validate_new_directory(args.worst_frames)
        require_outside_frame_directories(args.worst_frames)
    for first_path, second_path in itertools.combinations(list_output_paths(args), 2):
        if first_path.resolve() == second_path.resolve():
            raise UserError(f"{first_path} is named for two outputs. Give each its own name.")
