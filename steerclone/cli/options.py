"""argparse types and options that several commands share."""

import argparse
import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from steerclone.core.control import MAX_TORCS_SPEED_MPH
from steerclone.utils.registry import get_plugin_paths, load_plugin
from steerclone.worlds.scenario import ALL_WEATHER_NAMES, TRAFFIC_LEVELS, Scenario

MAX_LAPS = 1000


class _PluginAction(argparse.Action):
    """Loads each plugin as it is parsed. In a `type=` function, argparse would swallow the plugin's own exceptions."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        if values.resolve() not in get_plugin_paths():
            load_plugin(values)
        setattr(namespace, self.dest, [*getattr(namespace, self.dest), values])


def add_plugin_option(parser: argparse.ArgumentParser) -> None:
    """Add the repeatable `--plugin FILE`. Each file is run while parsing, and `args.plugin` lists the paths."""
    parser.add_argument(
        "--plugin",
        action=_PluginAction,
        type=Path,
        default=[],
        metavar="FILE",
        help="run this Python file, which registers backbones, inputs or heads; can be repeated (default: none)",
    )


def load_plugins_early(argv: Sequence[str] | None = None) -> None:
    """Run the `--plugin` files in `argv` (default: `sys.argv[1:]`) before the command's parser is built.

    That parser's `choices` and `--help` can then read the registries. It does not run the files again.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    add_plugin_option(parser)
    with contextlib.suppress(argparse.ArgumentError):  # the command's parser reports it, with the full usage
        parser.parse_known_args(argv)


def add_camera_option(
    parser: argparse.ArgumentParser | argparse._ArgumentGroup, subject: str = "every recording"
) -> None:
    """Add `--camera FILE.toml`. `subject` names, for the help, the recordings to which it applies."""
    parser.add_argument(
        "--camera",
        type=Path,
        metavar="FILE.toml",
        help=f"Override the camera and the vehicle of {subject} with the values in this file (default: the "
        "recording's camera.toml, or else calibrate from its images).",
    )


def add_ray_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ray", metavar="ADDRESS", help="run the jobs on the Ray cluster at this HOST:PORT (default: local processes)"
    )


def make_range_parser[Number: (int, float)](
    number_type: type[Number], minimum: float, maximum: float
) -> Callable[[str], Number]:
    """Return an argparse `type` that accepts a number from `minimum` to `maximum`, inclusive."""

    def parse_number(text: str) -> Number:
        with contextlib.suppress(ValueError):
            value = number_type(text)
            if minimum <= value <= maximum:
                return value
        expected = "an integer" if number_type is int else "a number"
        raise argparse.ArgumentTypeError(f"{text!r} is not {expected} from {minimum:,} to {maximum:,}")

    return parse_number


parse_seed = make_range_parser(int, 0, 2**32 - 1)
parse_laps = make_range_parser(float, 0.01, MAX_LAPS)
parse_delay_ms = make_range_parser(float, 0, 2000)
parse_speed_mph = make_range_parser(float, 1, MAX_TORCS_SPEED_MPH)


def add_scenario_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `parse_scenario` reads."""
    parser.add_argument(
        "--reverse", action="store_true", help="drive the track in the opposite direction (default: forward)"
    )
    parser.add_argument(
        "--weather",
        choices=ALL_WEATHER_NAMES,
        metavar="NAME",
        help="set the weather and lighting to one of %(choices)s (default: noon)",
    )
    parser.add_argument(
        "--traffic", choices=TRAFFIC_LEVELS, help="set the traffic density (default: light in a town, none elsewhere)"
    )
    parser.add_argument(
        "--seed",
        type=parse_seed,
        default=0,
        metavar="N",
        help="seed every random choice, including the layout of a track named without a number (default: %(default)s)",
    )


def parse_scenario(args: argparse.Namespace, track_name: str) -> Scenario:
    """Return the scenario that the options of `add_scenario_options` describe on the track `track_name`."""
    return Scenario.from_names(
        track_name, weather=args.weather, traffic=args.traffic, reverse=args.reverse, seed=args.seed
    )
