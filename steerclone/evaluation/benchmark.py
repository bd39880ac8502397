"""The episodes that the options of an evaluation select, and how to run and combine them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from steerclone.core.control import DEFAULT_SPEED_MPH
from steerclone.core.env_geometry import UNITY_GEOMETRY, EnvGeometry
from steerclone.core.geometry import CONTROL_STEP_S, MPS_PER_MPH
from steerclone.datasets.archives import get_display_path
from steerclone.datasets.discovery import find_log
from steerclone.datasets.recording import Recording
from steerclone.evaluation import robustness
from steerclone.evaluation.aggregate import aggregate_metrics
from steerclone.evaluation.diagnostics import EpisodeResult, EpisodeRunner
from steerclone.evaluation.options import EvalOptions
from steerclone.evaluation.replay import run_replay_episode
from steerclone.evaluation.results import Metrics
from steerclone.utils.errors import UserError
from steerclone.worlds.replay import ReplaySegment, build_route, describe_replay_problem, find_replay_segments
from steerclone.worlds.scenario import DEFAULT_TRACK, Scenario

TYPICAL_LAP_M = 1200.0  # for estimating the duration of a simulator episode
LONGEST_TORCS_LAP_M = 23_000.0
TORCS_RENDERING_FACTOR = 2.0  # on a slow computer, its rendering alone takes most of real time
#: Keys of the JSON `settings`. A value is null where it does not apply, or where a suite sets it for each episode.
_SETTING_KEYS = ("recording", "suite", "routes", "track", "reverse", "weather", "traffic", "laps", "seed")


class ReplayImpossibleError(UserError):
    """A valid recording cannot be replayed. It can still be evaluated in open loop."""

    def __init__(self, recording: Recording, reason: str) -> None:
        self.reason = reason  #: a clause
        super().__init__(
            f"{get_display_path(recording.log_path)} cannot be replayed: {reason}. "
            "It supports only open-loop evaluation."
        )


@dataclass(frozen=True)
class Benchmark:
    """The episodes on which every policy is evaluated."""

    title: str
    episode_specs: Sequence[Any]
    run_episode: EpisodeRunner  #: called in a worker process with each of `episode_specs`
    combine_results: Callable[[list[EpisodeResult]], Metrics]
    steps_per_episode: float  #: an estimate
    settings: dict[str, Any]  #: what determines the episodes, for the JSON and the report
    recording: Recording | None = None  #: None in the simulator
    geometry: EnvGeometry = UNITY_GEOMETRY
    timeout_factor: float = 1.0  #: the default timeout, relative to the real-time duration of `steps_per_episode`


def create_benchmark(options: EvalOptions) -> Benchmark:
    """Create the benchmark that `options` select, or raise UserError for a bad track name or recording."""
    if options.replay:
        benchmark = _create_replay_benchmark(options.replay, options)
    else:
        benchmark = _create_simulator_benchmark(options)
    if options.suite != "robustness":
        return benchmark
    return replace(
        benchmark,
        title=benchmark.title if options.uses_suite_tracks else f"{benchmark.title}, under each corruption",
        episode_specs=robustness.list_robustness_cases(benchmark.episode_specs, benchmark.run_episode),
        run_episode=robustness.run_robustness_case,
        combine_results=robustness.aggregate_robustness,
    )


def _create_replay_benchmark(path: Path, options: EvalOptions) -> Benchmark:
    recording = Recording.from_log(find_log(path), options.camera)
    laps = options.laps or (1 if options.suite else None)
    route = _build_replay_route(recording, laps)
    geometry = route[0].geometry
    geometry.validate_speed(options.speed_mph)
    if options.speed_mph or geometry.camera.is_unity:
        step_count = _estimate_step_count(sum(segment.length_m for segment in route), options.speed_mph)
    else:
        step_count = sum(segment.estimate_duration_s() for segment in route) / CONTROL_STEP_S
    return Benchmark(
        title=f"Replay of {recording.name}",
        episode_specs=[route],
        run_episode=run_replay_episode,
        combine_results=lambda results: results[0].metrics,
        steps_per_episode=step_count,
        settings=dict.fromkeys(_SETTING_KEYS) | {"recording": recording.name, "suite": options.suite, "laps": laps},
        recording=recording,
        geometry=geometry,
    )


def _build_replay_route(recording: Recording, laps: float | None) -> list[ReplaySegment]:
    if recording.no_trajectory_reason:
        raise ReplayImpossibleError(recording, describe_replay_problem(recording))
    try:
        return build_route(recording, laps)
    except UserError:
        recording.require_images()
        if find_replay_segments(recording):  # now without the corrupt images
            raise
        raise ReplayImpossibleError(recording, describe_replay_problem(recording)) from None


def _create_simulator_benchmark(options: EvalOptions) -> Benchmark:
    from steerclone.evaluation.suites import SUITES, EpisodeSpec, run_simulator_episode  # imports numba

    laps = options.laps or 1
    settings = dict.fromkeys(_SETTING_KEYS) | {"suite": options.suite, "seed": options.seed}
    if options.suite and options.uses_suite_tracks:
        title = f"The {options.suite} suite, seed {options.seed}"
        specs = SUITES[options.suite](options.seed)[: options.routes]
        settings["routes"] = len(specs)
        if options.suite == "torcs":
            title = "The test tracks of TORCS"
        if options.laps:
            specs = [EpisodeSpec(spec.scenario, laps) for spec in specs]
            settings["laps"] = laps
    else:
        scenario = Scenario.from_names(
            options.track or DEFAULT_TRACK,
            seed=options.seed,
            reverse=options.reverse,
            weather=options.weather,
            traffic=options.traffic,
        )
        title = str(scenario) if scenario.track.is_torcs else f"The built-in simulator: {scenario}"
        specs = [EpisodeSpec(scenario, laps)]
        settings.update(
            track=scenario.track.name,
            reverse=scenario.reverse,
            weather=None if scenario.track.is_torcs else scenario.weather,
            traffic=scenario.traffic,
            laps=laps,
        )
    distance_m = TYPICAL_LAP_M * laps
    timeout_factor = 1.0
    if specs[0].scenario.track.is_torcs:
        distance_m = specs[0].distance_m or distance_m
        timeout_factor = TORCS_RENDERING_FACTOR * (1 if specs[0].distance_m else LONGEST_TORCS_LAP_M / TYPICAL_LAP_M)
    return Benchmark(
        title=title,
        episode_specs=specs,
        run_episode=run_simulator_episode,
        combine_results=lambda results: aggregate_metrics([result.metrics for result in results]),
        steps_per_episode=_estimate_step_count(distance_m, options.speed_mph),
        settings=settings,
        timeout_factor=timeout_factor,
    )


def _estimate_step_count(distance_m: float, speed_mph: float | None) -> float:
    return distance_m / ((speed_mph or DEFAULT_SPEED_MPH) * MPS_PER_MPH * CONTROL_STEP_S)
