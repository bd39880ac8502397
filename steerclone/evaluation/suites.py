"""Defines the evaluation suites of the built-in simulator and of TORCS, and runs one episode."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from steerclone.core.control import DEFAULT_SPEED_MPH
from steerclone.core.rollout import run_episode
from steerclone.core.types import Policy
from steerclone.evaluation.config import EvalConfig
from steerclone.evaluation.diagnostics import DiagnosticsRecorder, EpisodeResult
from steerclone.evaluation.metrics import compute_metrics
from steerclone.evaluation.sources import Baseline, PolicySource, instantiate_policy
from steerclone.policies.baselines import ZeroSteeringPolicy
from steerclone.worlds import torcs_tracks
from steerclone.worlds.corruptions import apply_corruption
from steerclone.worlds.environment import SimulatorEnv
from steerclone.worlds.expert import ExpertPolicy
from steerclone.worlds.scenario import UNSEEN_WEATHER_NAMES, WEATHER_NAMES, Scenario, Track
from steerclone.worlds.scenes.circuit import Circuit
from steerclone.worlds.scenes.factory import build_scene
from steerclone.worlds.simulator import InitialState, Simulator
from steerclone.worlds.torcs.environment import TorcsEnv

SUITE_EPISODE_COUNT = 56  # for circuits, each combination of type, direction and weather twice
RECOVERY_SCENARIO_COUNT = 28  # each combination once
ROBUSTNESS_SCENARIO_COUNT = 6
TOWN_ROUTE_LENGTH_M = 290.0  # three junctions
HIGHWAY_ROUTE_LENGTH_M = 450.0  # about four lane changes
ROBUSTNESS_ROUTE_LENGTH_M = 400.0
TORCS_ROUTE_LENGTH_M = 2000.0
RACE_WEATHERS = ("noon", "overcast", "morning", "sunset")  # daylight, so that the suite isolates the type of road
RECOVERY_ROUTE_LENGTH_M = 80.0
RECOVERY_INITIAL_SPEED_MPH = 10.0
RECOVERY_HEADING_ERROR_RAD = math.radians(20)
MAX_RECOVERED_OFFSET_M = 1.0  # at the end of a successful recovery
MAX_START_ATTEMPTS = 10_000
PERTURBATION_SEED_OFFSET = 100
CAR_HALF_WIDTH_M = 1.0
OFF_ROAD_OFFSET_M = 1.2  # beyond the shoulder, so that the whole car is off it
MIN_CLEARANCE_M = 3  # free of obstacles beside the road, at the start and CLEARANCE_LENGTH_M ahead of it
CLEARANCE_LENGTH_M = 10
#: A lateral offset, a heading error, and a start off the road. The names are public: `evaluate.py --json` writes them.
#: The index of each is part of its random seed.
PERTURBATIONS = ("off-centre", "askew", "off the road")


@dataclass(frozen=True)
class EpisodeSpec:
    scenario: Scenario
    laps: float = 1.0
    perturbation: str | None = None  #: one of PERTURBATIONS, for a short recovery episode in place of `laps`
    distance_m: float | None = None  #: overrides `laps`


def _sample_track_seeds(seed: int, count: int) -> list[int]:
    return np.random.default_rng(seed).integers(10**9, size=count).tolist()


def _sample_circuit_scenarios(seed: int, count: int) -> list[Scenario]:
    scenarios = []
    for index, track_seed in enumerate(_sample_track_seeds(seed, count)):
        track_type = "hard" if index % 2 else "gentle"
        track = Track.from_name(f"unseen-{track_type}-{track_seed}")
        scenarios.append(Scenario(track, reverse=index % 4 >= 2, weather=WEATHER_NAMES[index % len(WEATHER_NAMES)]))
    return scenarios


def _create_circuit_suite(seed: int, traffic: str) -> list[EpisodeSpec]:
    scenarios = _sample_circuit_scenarios(seed, SUITE_EPISODE_COUNT)
    return [EpisodeSpec(replace(scenario, traffic=traffic)) for scenario in scenarios]


def _create_recovery_suite(seed: int) -> list[EpisodeSpec]:
    scenarios = _sample_circuit_scenarios(seed, RECOVERY_SCENARIO_COUNT)
    return [
        EpisodeSpec(scenario, perturbation=perturbation) for perturbation in PERTURBATIONS for scenario in scenarios
    ]


def _create_robustness_suite(seed: int) -> list[EpisodeSpec]:
    """`robustness.py` runs each of these episodes under each corruption."""
    scenarios = _sample_circuit_scenarios(seed, ROBUSTNESS_SCENARIO_COUNT)
    return [
        EpisodeSpec(replace(scenario, weather="noon"), distance_m=ROBUSTNESS_ROUTE_LENGTH_M) for scenario in scenarios
    ]


def _create_route_suite(seed: int, track_type: str, traffic: str) -> list[EpisodeSpec]:
    distance_m = TOWN_ROUTE_LENGTH_M if track_type == "town" else HIGHWAY_ROUTE_LENGTH_M
    specs = []
    for index, track_seed in enumerate(_sample_track_seeds(seed, SUITE_EPISODE_COUNT)):
        track = Track.from_name(f"unseen-{track_type}-{track_seed}")
        weather = UNSEEN_WEATHER_NAMES[index % len(UNSEEN_WEATHER_NAMES)]
        scenario = Scenario(track, reverse=index % 2 == 1, weather=weather, traffic=traffic)
        specs.append(EpisodeSpec(scenario, distance_m=distance_m))
    return specs


def _create_race_suite(seed: int) -> list[EpisodeSpec]:
    return [
        EpisodeSpec(Scenario(Track.from_name(f"unseen-race-{track_seed}"), weather=weather))
        for track_seed, weather in zip(_sample_track_seeds(seed, SUITE_EPISODE_COUNT), itertools.cycle(RACE_WEATHERS))
    ]


def _create_torcs_suite(seed: int) -> list[EpisodeSpec]:
    """It has no opponents, so `seed` changes nothing."""
    return [
        EpisodeSpec(Scenario.from_names(torcs_tracks.PREFIX + name), distance_m=TORCS_ROUTE_LENGTH_M)
        for name in torcs_tracks.TEST_TRACKS
    ]


#: By name, a function from a seed to the suite's episodes. No demonstration is recorded on their tracks.
SUITES: dict[str, Callable[[int], list[EpisodeSpec]]] = {
    "circuits": functools.partial(_create_circuit_suite, traffic="none"),
    "following": functools.partial(_create_circuit_suite, traffic="light"),
    "race": _create_race_suite,
    "recovery": _create_recovery_suite,
    "robustness": _create_robustness_suite,
    "junctions": functools.partial(_create_route_suite, track_type="town", traffic="none"),
    "lane-change": functools.partial(_create_route_suite, track_type="highway", traffic="none"),
    "traffic": functools.partial(_create_route_suite, track_type="town", traffic="light"),
    "dense": functools.partial(_create_route_suite, track_type="town", traffic="dense"),
    "torcs": _create_torcs_suite,
}


def run_simulator_episode(
    source: PolicySource, config: EvalConfig, spec: EpisodeSpec, *, with_diagnostics: bool = False
) -> EpisodeResult:
    skip_rendering = isinstance(source, Baseline) and not with_diagnostics
    with _create_env(spec, config, skip_rendering=skip_rendering) as env:
        policy = _create_simulator_policy(source, env, config)
        expert = ExpertPolicy(env, config.speed_mph or DEFAULT_SPEED_MPH)
        recorder = DiagnosticsRecorder(env, config.max_clips, expert.compute_steering) if with_diagnostics else None
        episode = run_episode(policy, apply_corruption(env, config.corruption), recorder)
    metrics = compute_metrics(episode)
    if spec.perturbation and metrics.success and abs(episode.transitions[-1].info.offset_m) > MAX_RECOVERED_OFFSET_M:
        metrics = replace(metrics, success=False, termination_reason="stayed out of its lane")
    traffic = env.traffic if isinstance(env, SimulatorEnv) else None
    metrics = replace(
        metrics,
        name=f"{spec.scenario}, {spec.perturbation}" if spec.perturbation else str(spec.scenario),
        laps=1000 * metrics.km / env.road.length_m,
        has_traffic_rules=bool(traffic),
        passed_light_count=traffic.passed_light_count if traffic else 0,
    )
    return EpisodeResult(metrics, recorder.collect_diagnostics(episode, policy) if recorder else None)


def _create_env(spec: EpisodeSpec, config: EvalConfig, *, skip_rendering: bool) -> Simulator:
    if spec.scenario.track.is_torcs:
        return TorcsEnv(
            spec.scenario,
            spec.laps,
            distance_m=spec.distance_m,
            delay_s=config.delay_s,
            horizon_rows=config.horizon_rows,
            cruise_speed_mph=config.speed_mph or DEFAULT_SPEED_MPH,
            skip_rendering=skip_rendering,
        )
    scene = build_scene(spec.scenario)
    initial_state = (
        _sample_recovery_start(scene, spec.perturbation) if spec.perturbation and isinstance(scene, Circuit) else None
    )
    distance_m = RECOVERY_ROUTE_LENGTH_M if initial_state else spec.distance_m
    return SimulatorEnv(
        scene,
        distance_m / scene.road.length_m if distance_m else spec.laps,
        initial_state,
        delay_s=config.delay_s,
        horizon_rows=config.horizon_rows,
        skip_rendering=skip_rendering,
    )


def _create_simulator_policy(source: PolicySource, env: Simulator, config: EvalConfig) -> Policy:
    speed_mph = config.speed_mph or DEFAULT_SPEED_MPH
    if source is Baseline.EXPERT:
        return ExpertPolicy(env, speed_mph)
    if source is Baseline.STRAIGHT:
        return ZeroSteeringPolicy(speed_mph)
    return instantiate_policy(source, config)


def _sample_recovery_start(circuit: Circuit, perturbation: str) -> InitialState:
    road = circuit.road
    rng = np.random.default_rng(
        [*circuit.scenario.track.entropy, PERTURBATION_SEED_OFFSET + PERTURBATIONS.index(perturbation)]
    )
    for _ in range(MAX_START_ATTEMPTS):
        station_m = rng.uniform(0, road.length_m)
        side = int(rng.choice((-1, 1)))
        point = road.get_point(station_m)
        if perturbation == "askew":
            return InitialState(station_m, 0.0, side * RECOVERY_HEADING_ERROR_RAD, RECOVERY_INITIAL_SPEED_MPH)
        if perturbation == "off-centre":  # wheels on an edge line, which on a two-lane road may be the far one
            from_center_m = point.half_width_m - CAR_HALF_WIDTH_M
            break
        clearance_m = min(
            circuit.compute_clearance_m(station_m + ahead_m, is_right_side=side > 0)
            for ahead_m in (0, CLEARANCE_LENGTH_M)
        )
        if clearance_m >= MIN_CLEARANCE_M:  # off the road
            from_center_m = point.half_width_m + road.verge_m + OFF_ROAD_OFFSET_M
            break
    else:  # the circuit has no clearance anywhere
        from_center_m = point.half_width_m + road.verge_m
    return InitialState(
        station_m, side * from_center_m - road.get_lane_center_m(point), 0.0, RECOVERY_INITIAL_SPEED_MPH
    )
