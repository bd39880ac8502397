"""The command line and the output of `dagger.py`."""

import argparse
import logging
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from steerclone.algorithms.dagger.config import BRAKING_PEDAL_MODES, DEFAULT_TEST_COUNT, METHODS, RANGES, DAggerConfig
from steerclone.algorithms.dagger.results import RoundResult
from steerclone.algorithms.dagger.tasks import EXPERTS_HELP
from steerclone.cli.options import (
    add_camera_option,
    add_plugin_option,
    add_ray_option,
    load_plugins_early,
    make_range_parser,
    parse_seed,
)
from steerclone.cli.outputs import validate_output
from steerclone.datasets.recording import Recording
from steerclone.models.registry import BACKBONES
from steerclone.training import runs
from steerclone.training.export import EXPORT_SUFFIXES, validate_export_format
from steerclone.training.sources import write_sources
from steerclone.utils.files import write_json
from steerclone.worlds.scenario import DEMONSTRATION_NAMES

logger = logging.getLogger(__name__)


def parse_dagger_arguments() -> tuple[argparse.Namespace, dict[str, Any]]:
    """Return the parsed command line, and the fields of `DAggerConfig` in it. The output paths are validated."""
    load_plugins_early()
    parser = _create_parser()
    args = parser.parse_args()
    if args.data:
        parser.error(f"to train on {args.data}, put --replay before it. {EXPERTS_HELP}")
    # The weights identify the run, so it could not be resumed after they were replaced.
    validate_output(args.out, *EXPORT_SUFFIXES, inputs=[args.weights and Path(args.weights)])
    validate_export_format(args.out)
    validate_output(args.json, ".json", inputs=[args.replay, args.camera])
    return args, {field.name: getattr(args, field.name) for field in fields(DAggerConfig)}


def save_results(args: argparse.Namespace, results: Sequence[RoundResult]) -> None:
    """Publish the last round's model from a directory that lists its recordings, for `--from`. Write the JSON."""
    run_directory = runs.create_run_directory(runs.select_runs_directory(args.out))
    runs.copy_model(results[-1].model_path, run_directory / runs.MODEL_NAME)
    write_sources(run_directory, [Recording.from_log(log) for log in results[-1].log_paths])
    runs.publish_model(run_directory, args.out)
    logger.info(f"Wrote {args.out}.")
    if args.json:
        write_json(
            args.json, {"method": args.method, "seed": args.seed, "rounds": [result.to_json() for result in results]}
        )


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Let a model drive, and train it on an expert's labels for the states that it reaches.",
        epilog=EXPERTS_HELP,
    )
    parser.add_argument("data", nargs="?", help=argparse.SUPPRESS)  # only to explain the mistake
    parser.add_argument(
        "--method",
        choices=METHODS,
        default=DAggerConfig.method,
        help="How the model and the expert share control. With clone, only the expert drives (default: %(default)s).",
    )
    for name, metavar, description in (
        ("rounds", "N", "The number of rounds after the initial behavior cloning (default: %(default)s)."),
        (
            "km",
            "KM",
            "The maximum distance in a round, scaled for a smaller vehicle. Round 0 drives twice this, unless its "
            "data is already recorded (default: %(default)g).",
        ),
        ("mixing", "P", "With --method dagger, the expert is in control with probability P^round (default: 0)."),
        ("tests", "N", f"The number of evaluation laps in traffic (default: {DEFAULT_TEST_COUNT}; in TORCS, all 11)."),
        ("test_km", "KM", "In TORCS, the length of each evaluation episode (default: a whole lap)."),
    ):
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            type=make_range_parser(*RANGES[name]),
            default=getattr(DAggerConfig, name),
            metavar=metavar,
            help=description,
        )
    environments = parser.add_mutually_exclusive_group()
    environments.add_argument(
        "--track",
        metavar="TYPE",
        help="Use only gentle or only hard circuits (default: both). With town, drive through towns on "
        "navigation commands. With torcs, train on TORCS's development tracks "
        "and evaluate on its test tracks. With torcs:NAME, do both on that track.",
    )
    environments.add_argument(
        "--replay", type=Path, metavar="DATA", help="Drive this recording, with its path as the expert."
    )
    add_camera_option(parser, "the --replay recording")
    parser.add_argument(
        "--lessons",
        nargs="+",
        default=(),
        choices=DEMONSTRATION_NAMES,
        metavar="NAME",
        help="With --track town, train round 0 on these demonstrations, as model.py does (default: the expert drives).",
    )
    parser.add_argument(
        "--net",
        choices=BACKBONES,
        help="The backbone, initialized as by model.py (default: the pretrained generalist; in towns, the pretrained "
        "encoder; in a replay, pilotnet-small).",
    )
    parser.add_argument("--weights", metavar="SOURCE", help="The backbone's initial weights, as in model.py.")
    parser.add_argument(
        "--freeze-encoder",
        action="store_true",
        help="Do not train the encoder of --net town or wayve, as in model.py. --track town uses --net town.",
    )
    parser.add_argument(
        "--pedals",
        choices=BRAKING_PEDAL_MODES,
        help="The head that controls the throttle and brake (default: speed, or race in TORCS).",
    )
    parser.add_argument(
        "-s",
        "--samples",
        type=make_range_parser(int, 1, 10**9),
        metavar="N",
        help="The number of training samples in a round, doubled in round 0 (default: 60,000 on circuits with no "
        "--net; estimated from a --replay recording; and otherwise 140,000).",
    )
    parser.add_argument(
        "--seed",
        type=parse_seed,
        default=0,
        metavar="N",
        help="The seed of the training and of the circuits (default: 0).",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("model.h5"),
        metavar="MODEL",
        help="The model file to write (default: %(default)s).",
    )
    parser.add_argument("--json", metavar="FILE", help="Write each round's results as JSON (- for stdout).")
    add_plugin_option(parser)
    add_ray_option(parser)
    return parser
