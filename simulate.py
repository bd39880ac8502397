"""The built-in simulator and TORCS: record the expert's demonstrations, or emulate Unity.

python simulate.py record --track lake --laps 2 --out data/lake
python simulate.py record --track hard-1 hard-2 town-1 --out data/many     # a directory for each, on all cores
python simulate.py record --track torcs:g-track-1 --out data/torcs
python simulate.py record --human --out data/mine     # you drive, in the browser
python simulate.py connect --track lake        # with any drive.py listening
"""

if __name__ == "__main__":  # before the slow imports, so that Ctrl-C during them gives no traceback
    from steerclone.cli.process import prepare_startup

    prepare_startup()

import argparse
import logging
from pathlib import Path

from steerclone.cli.console import handle_stop_signals, run_command
from steerclone.cli.options import (
    MAX_LAPS,
    add_ray_option,
    add_scenario_options,
    make_range_parser,
    parse_delay_ms,
    parse_laps,
    parse_scenario,
    parse_speed_mph,
)
from steerclone.core.control import DEFAULT_SPEED_MPH
from steerclone.core.rollout import Transition, run_episode
from steerclone.core.types import Observation
from steerclone.evaluation import metrics
from steerclone.server.protocol import DEFAULT_PORT
from steerclone.utils import files, parallel
from steerclone.utils.errors import UserError
from steerclone.utils.text import format_count
from steerclone.worlds.scenario import TRACK_HELP, get_top_speed_mph

logger = logging.getLogger(__name__)


def record_expert(args: argparse.Namespace) -> None:
    from steerclone.worlds.recording_job import RecordingJob

    scenarios = [parse_scenario(args, name) for name in args.track]
    scenarios_by_track = {scenario.track.name: scenario for scenario in scenarios}
    jobs = []
    for track_name, scenario in scenarios_by_track.items():
        directory = args.out / track_name.replace(":", "-") if len(scenarios_by_track) > 1 else args.out
        lap_count = args.laps or 1
        jobs.append(
            RecordingJob(
                scenario,
                directory,
                lap_count,
                args.speed,
                args.noise,
                args.wander,
                args.seed,
                with_ground_truth=args.with_ground_truth,
            )
        )

    if len(jobs) == 1 and not args.ray:
        with handle_stop_signals() as stop_event:
            results = [jobs[0].run(stop_event)]
    else:
        for job in jobs:
            files.validate_new_directory(job.directory)
        results = list(parallel.map_in_parallel(RecordingJob.run_atomically, jobs, "Recording", args.ray))
    for job, (episode, row_count) in zip(jobs, results, strict=True):
        print(f"{job.directory}: {format_count(row_count, 'row')} on {job.scenario}")
        print(metrics.format_metrics(metrics.compute_metrics(episode)))


def record_operator(args: argparse.Namespace) -> None:
    from steerclone.server.emulation import create_interactive_simulator
    from steerclone.server.teleoperation import record_teleoperation

    scenario = parse_scenario(args, args.track[0])
    environment = create_interactive_simulator(scenario, args.laps or MAX_LAPS, cruise_speed_mph=args.speed)
    with handle_stop_signals() as stop_event:
        _, row_count = record_teleoperation(
            environment, args.speed, args.port, args.out, stop_event, save_ground_truth=args.with_ground_truth
        )
    if not row_count:
        raise UserError("nothing was recorded. The episode starts when you press an arrow key on the dashboard.")
    print(f"{args.out}: {format_count(row_count, 'row')} on {scenario}\nTo train on it: python model.py {args.out}")


def connect_to_server(args: argparse.Namespace) -> None:
    from steerclone.server.client import RemotePolicy
    from steerclone.server.emulation import create_interactive_simulator

    environment = create_interactive_simulator(
        parse_scenario(args, args.track), args.laps or 1, delay_s=args.delay / 1000
    )
    logger.info(f"Connecting to {args.host}:{args.port}.")
    with RemotePolicy(args.host, args.port, send_duplicates=True) as policy, handle_stop_signals() as stop_event:

        def on_step(_: Observation, transition: Transition) -> bool:
            policy.record_step(transition.info)
            return stop_event.is_set()

        episode = run_episode(policy, environment, on_step)
    print(f"{environment.scenario}: {metrics.format_metrics(metrics.compute_metrics(episode))}")


def add_record_options(parser: argparse.ArgumentParser) -> None:
    add_option = parser.add_argument
    add_option(
        "--track",
        nargs="+",
        default=["lake"],
        metavar="NAME",
        help=f"Record these tracks: {TRACK_HELP} (default: lake).",
    )
    add_option("--out", type=Path, required=True, metavar="DIR", help="Write the recording to this new directory.")
    add_option(
        "--speed",
        type=parse_speed_mph,
        default=DEFAULT_SPEED_MPH,
        metavar="MPH",
        help="Drive at this target speed (default: %(default)g).",
    )
    add_option(
        "--noise",
        type=make_range_parser(float, 0, 1),
        default=0.0,
        metavar="STEERING",
        help="Inject intermittent steering noise, which the labels exclude; try 0.2 (default: 0).",
    )
    add_option(
        "--wander",
        type=make_range_parser(float, 0, 3),
        default=0.0,
        metavar="METERS",
        help="Vary the position in the lane by this distance, as a human driver does (default: 0).",
    )
    add_option(
        "--truth",
        dest="with_ground_truth",
        action="store_true",
        help="Also save the center camera's segmentation, depth and optical flow (default: off).",
    )
    add_option(
        "--human",
        action="store_true",
        help="Drive from the browser until you press Finish (default: the expert drives).",
    )
    add_option(
        "--port",
        type=make_range_parser(int, 0, 65535),
        default=0,
        help="Serve the --human dashboard on this port (default: any free port).",
    )
    add_ray_option(parser)


def add_connect_options(parser: argparse.ArgumentParser) -> None:
    add_option = parser.add_argument
    add_option("--track", default="lake", metavar="NAME", help=f"Drive this track: {TRACK_HELP} (default: lake).")
    add_option("--host", default="127.0.0.1", help="Connect to drive.py on this host (default: %(default)s).")
    add_option(
        "--port",
        type=make_range_parser(int, 1, 65535),
        default=DEFAULT_PORT,
        help="Connect to drive.py on this port (default: %(default)s).",
    )
    add_option(
        "--delay",
        type=parse_delay_ms,
        default=0,
        metavar="MS",
        help="Apply each action after this many milliseconds (default: 0).",
    )


def main() -> None:
    common_options = argparse.ArgumentParser(add_help=False)
    common_options.add_argument("--laps", type=parse_laps, metavar="N", help="Drive this many laps (default: 1).")
    add_scenario_options(common_options)
    parser = argparse.ArgumentParser(description="Run the built-in simulator or TORCS.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    add_record_options(commands.add_parser("record", parents=[common_options], help="Record the expert or yourself."))
    add_connect_options(
        commands.add_parser("connect", parents=[common_options], help="Emulate Unity's Autonomous Mode.")
    )
    args = parser.parse_args()

    if args.command == "record" and args.speed > (top_speed_mph := min(map(get_top_speed_mph, args.track))):
        parser.error(f"--speed {args.speed:g} is above {top_speed_mph:g}, the top speed on that track")

    if args.command == "connect":
        connect_to_server(args)
    elif not args.human:
        if args.port:
            logger.warning("--port is not used: only --human has a dashboard.")
        record_expert(args)
    elif args.noise or args.wander or args.ray or len(args.track) > 1:
        parser.error("--noise, --wander, --ray and several tracks apply to the expert, and do not apply with --human")
    else:
        record_operator(args)


if __name__ == "__main__":
    run_command(main)
