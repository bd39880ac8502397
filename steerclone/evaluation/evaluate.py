"""The entry points of evaluation: one policy for the Python API, and the command's list of paths."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from steerclone.datasets.calibration.camera_file import read_camera_file
from steerclone.datasets.discovery import find_log
from steerclone.datasets.recording import Recording
from steerclone.evaluation.benchmark import create_benchmark
from steerclone.evaluation.open_loop_results import OpenLoopEvalResult
from steerclone.evaluation.open_loop_runner import evaluate_models_open_loop
from steerclone.evaluation.options import EvalOptions
from steerclone.evaluation.recorded_inputs import RecordedInputs
from steerclone.evaluation.results import EvalResult
from steerclone.evaluation.runner import evaluate_models
from steerclone.evaluation.sources import Baseline, PolicySource, get_source_name, parse_policy_name
from steerclone.evaluation.submissions import Submission, find_submissions
from steerclone.policies.python_files import get_source_file
from steerclone.utils.errors import UserError


def evaluate_policy(
    policy: PolicySource | str | os.PathLike[str],
    *,
    suite: str | None = None,
    track: str | None = None,
    replay: str | os.PathLike[str] | None = None,
    camera: str | os.PathLike[str] | None = None,
    seed: int = 0,
    speed_mph: float | None = None,
    laps: float | None = None,
    routes: int | None = None,
    reverse: bool = False,
    weather: str | None = None,
    traffic: str | None = None,
    delay_ms: float = 0,
    horizon_rows: float = 0,
    preprocessing: str | None = None,
    timeout_s: float | None = None,
    ray_address: str | None = None,
    with_diagnostics: bool = False,
) -> EvalResult:
    """Evaluate a policy in closed loop, as `evaluate.py` does. The default is one lap of the built-in lake.

    Several episodes run in worker processes, each on a copy of the policy.

    Args:
        policy: A model path, "FILE.py:NAME", "expert", "straight", an object with the methods `reset` and
            `select_action`, or a function or class that returns such an object when called with no arguments.
        suite: One of `SUITE_NAMES`. Only "robustness" can be combined with `track` or `replay`.
        track: The name of a simulator track, such as "mountain" or "town-3".
        replay: A recording to drive in place of the simulator. It may have any camera that can be calibrated.
        camera: A TOML file whose values override the calibration of `replay`, as `--camera` does.
        seed: Selects a suite's tracks, and a track whose name has no number.
        speed_mph: The speed to hold (default: 20), or the limit for a model that controls the throttle (default:
            30). In the simulator, a policy object sets its own speed. The replay of another vehicle than Unity's
            has the recorded speed by default.
        laps: The default is one lap of a track, or all of a recording.
        routes: Run only this many of the suite's episodes.
        reverse: Drive the track in the opposite direction.
        weather: The weather on the track (default: "noon").
        traffic: "none", "light" or "dense" (default: "light" in a town, and "none" elsewhere).
        delay_ms: The time between an observation and the effect of its action.
        horizon_rows: Tilt the camera so that the horizon rises by this many rows.
        preprocessing: The steps that a model file expects outside itself, as in `--recipe`.
        timeout_s: The time limit for each episode (default: none).
        ray_address: Run the episodes on this Ray cluster.
        with_diagnostics: Also record the maps, failure clips and saliency that `write_report` shows.

    Returns:
        A result whose `metrics` is an `EpisodeMetrics` for a replay, a `RobustnessMetrics` for the robustness suite,
        and otherwise an `AggregateMetrics`.

    Raises:
        UserError: An option is invalid, or the policy cannot be loaded or fails during an episode.
    """
    options = EvalOptions(
        suite=suite,
        track=track,
        replay=None if replay is None else Path(replay),
        camera=None if camera is None else Path(camera),
        seed=seed,
        speed_mph=speed_mph,
        laps=laps,
        routes=routes,
        reverse=reverse,
        weather=weather,
        traffic=traffic,
        delay_ms=delay_ms,
        horizon_rows=horizon_rows,
        preprocessing=preprocessing,
        timeout_s=timeout_s,
        ray_address=ray_address,
        with_diagnostics=with_diagnostics,
    )
    submission = _create_submission(policy, preprocessing)
    if speed_mph and not options.replay and not isinstance(submission.source, Path | Baseline):
        raise UserError(
            f"speed_mph={speed_mph} does not apply: in the simulator, {submission.path} sets its own throttle."
        )

    (result,) = evaluate_models([submission], create_benchmark(options), options)
    if result.error:
        raise UserError(result.error) from result.exception
    return result


def evaluate_policy_open_loop(
    policy: PolicySource | str | os.PathLike[str],
    recording: Recording | str | os.PathLike[str],
    *,
    preprocessing: str | None = None,
    timeout_s: float | None = None,
    ray_address: str | None = None,
) -> OpenLoopEvalResult:
    """Compare a policy's steering with a recording's, as `evaluate.py --open-loop` does.

    The policy gets the rows in order, with their speed, command and time, and is reset for each episode.

    Args:
        policy: A model path, "FILE.py:NAME", a policy object, or a function or class that returns one.
        recording: A recording or tub with frames of any size, or the path of its log, directory or zip file.
        preprocessing: The steps that a model file expects outside itself, as in `--recipe`.
        timeout_s: The time limit for all rows together (default: none).
        ray_address: Run the policy on this Ray cluster.

    Returns:
        A result with `metrics` (`rmse`, `mae`, `baseline_rmse` and so on), whose `to_dataframe` has each prediction.

    Raises:
        UserError: An option or the recording is invalid, or the policy cannot be loaded or fails on a row.
    """
    options = EvalOptions(preprocessing=preprocessing, timeout_s=timeout_s, ray_address=ray_address)
    submission = _create_submission(policy, preprocessing)
    (result,) = evaluate_models_open_loop([submission], _load_inputs(recording), options)
    if result.error:
        raise UserError(result.error) from result.exception
    return result


def evaluate_paths(
    paths: Sequence[Path], options: EvalOptions, output_paths: Collection[Path] = ()
) -> list[EvalResult]:
    """Evaluate every submission in `paths`. One that cannot be evaluated gets a result with an error.

    Args:
        paths: Model files, `FILE.py:NAME`, directories of submissions and, in the simulator, the names of baselines.
        options: Where and how to evaluate.
        output_paths: Files that are not submissions, even if they are in one of the directories.

    Raises:
        ReplayImpossibleError: The recording supports only `evaluate_paths_open_loop`.
        UserError: None of `paths` exists or holds a submission, or the track or recording is invalid.
    """
    submissions = _find_submissions(paths, options.replay, output_paths)
    return evaluate_models(submissions, create_benchmark(options), options)


def evaluate_paths_open_loop(
    paths: Sequence[Path], options: EvalOptions, output_paths: Collection[Path] = (), fallback_reason: str | None = None
) -> list[OpenLoopEvalResult]:
    """Like `evaluate_paths`, but in open loop on `options.open_loop`, or else on `options.replay`.

    `fallback_reason` says why a requested replay was impossible, and is stored in each result.
    """
    recording_path = options.open_loop or options.replay
    assert recording_path
    submissions = _find_submissions(paths, recording_path, output_paths)
    results = evaluate_models_open_loop(submissions, _load_inputs(recording_path, options.camera), options)
    return [replace(result, fallback_reason=fallback_reason) for result in results]


def _create_submission(policy: PolicySource | str | os.PathLike[str], preprocessing: str | None) -> Submission:
    source = parse_policy_name(policy) if isinstance(policy, str | os.PathLike) else policy
    name = Path(get_source_name(source))
    if preprocessing and not isinstance(source, Path):
        raise UserError(f"preprocessing={preprocessing!r} applies only to a model file, and {name} is not a path.")
    return Submission(name, name, policy=source)


def _load_inputs(recording: Recording | str | os.PathLike[str], camera_file: Path | None = None) -> RecordedInputs:
    if not isinstance(recording, Recording):
        recording = Recording.from_log(find_log(Path(recording)), camera_file)
    if camera_file:  # it is needed only to draw paths, so an error in it would come after all the predictions
        read_camera_file(camera_file, recording.frame_shape)
    return RecordedInputs.from_recording(recording)


def _find_submissions(
    paths: Sequence[Path], recording_path: Path | None, output_paths: Collection[Path]
) -> list[Submission]:
    baselines: dict[Path, Baseline] = {}
    for path in paths:
        source = parse_policy_name(path)
        if isinstance(source, Baseline) and not recording_path:
            baselines[path] = source
    source_files = list(map(get_source_file, paths))
    if not baselines and not any(map(os.path.lexists, source_files)):
        raise UserError(f"there is no model file or directory {' or '.join(map(str, source_files))}.")

    excluded_paths = [*output_paths, recording_path] if recording_path else output_paths
    return [
        replace(submission, policy=baselines.get(submission.path, submission.policy))
        for submission in find_submissions(paths, excluded_paths)
    ]
