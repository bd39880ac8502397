"""Following slower vehicles on the built-in circuits."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from steerclone.algorithms.dagger.tasks import (
    EXPERTS_HELP,
    CollectionSpec,
    LabeledEnvironment,
    SimulatorLabeler,
    split_distance,
)
from steerclone.core.arrays import Image
from steerclone.core.control import DEFAULT_SPEED_MPH
from steerclone.core.env_geometry import UNITY_GEOMETRY
from steerclone.core.types import Observation
from steerclone.evaluation.suites import SUITES
from steerclone.utils.errors import UserError
from steerclone.worlds.demonstration_episodes import randomize_appearance, randomize_weather
from steerclone.worlds.environment import SimulatorEnv
from steerclone.worlds.scenario import WEATHER_NAMES, Scenario, Track
from steerclone.worlds.scenes.base import DAGGER_STREAM
from steerclone.worlds.scenes.circuit import Circuit
from steerclone.worlds.simulator import InitialState
from steerclone.worlds.traffic.manager import TrafficManager

TRACK_TYPES = ("hard", "gentle", "hard")  # used in turn. Hairpins need more data.
EPISODE_LENGTH_M = 125.0
MIN_START_GAP_M = 10.0  # from the start of an episode to any other vehicle
FRAMES_PER_APPEARANCE = 2
FRAMES_PER_WEATHER = 40
LEAD_VEHICLE_PROBABILITY = 0.6
LEAD_VEHICLE_DISTANCE_M = (7.0, 25.0)
FRAMES_PER_SPEED_CHANGE = 15
BRAKING_PROBABILITY = 0.16  # of each other vehicle, at each speed change


@dataclass(frozen=True)
class _CircuitSpec:
    scenario: Scenario
    distance_m: float | None = None  #: None for an evaluation, which is a whole lap with no randomization

    def create_environment(self) -> LabeledEnvironment:
        return _CircuitEnvironment(Circuit(self.scenario), self.distance_m)


def sample_start_station_m(circuit: Circuit, rng: np.random.Generator) -> float:
    """Return a station that is clear of traffic, anywhere on the lap: its first meters do not show every roadside."""
    road = circuit.road
    traffic = circuit.create_traffic()
    assert traffic
    others = traffic.actors[1:]
    gaps_m = np.hypot(road.x_m[:, None] - others["x_m"], road.z_m[:, None] - others["z_m"])
    return road.sample_spacing_m * int(rng.choice(np.flatnonzero(np.all(gaps_m > MIN_START_GAP_M, axis=1))))


class _CircuitEnvironment(SimulatorLabeler):
    def __init__(self, circuit: Circuit, distance_m: float | None) -> None:
        self._rng = circuit.make_rng(DAGGER_STREAM) if distance_m else None
        self._frame_count = 0
        laps = distance_m / circuit.road.length_m if distance_m else 1.0
        initial_state = InitialState(sample_start_station_m(circuit, self._rng)) if self._rng else None
        self._circuit_env = SimulatorEnv(circuit, laps, initial_state, skip_rendering=True)
        super().__init__(self._circuit_env, DEFAULT_SPEED_MPH)

    def render_frame(self, observation: Observation) -> Image:
        if self._rng and self._circuit_env.traffic:
            self._randomize_scene(self._rng, self._circuit_env.traffic)
        self._frame_count += 1
        return super().render_frame(observation)

    def _randomize_scene(self, rng: np.random.Generator, traffic: TrafficManager) -> None:
        """A few dozen short episodes generalize only if the scenery keeps changing and the vehicle ahead may brake."""
        if self._frame_count == 0 and rng.random() < LEAD_VEHICLE_PROBABILITY:
            station_m = traffic.actors[0]["station_m"] + rng.uniform(*LEAD_VEHICLE_DISTANCE_M)
            traffic.add_vehicle(rng, traffic.ego_lane, station_m, speed_factor=1.0, min_gap_m=6.0)
        if self._frame_count % FRAMES_PER_SPEED_CHANGE == 0:
            others = traffic.actors[1:]
            speed_factors = rng.uniform(0.55, 1.0, len(others))
            others["speed_factor"] = speed_factors * (rng.random(len(others)) > BRAKING_PROBABILITY)
        if self._frame_count > 0 and self._frame_count % FRAMES_PER_WEATHER == 0:
            randomize_weather(self._circuit_env.scene, rng)
        if self._frame_count % FRAMES_PER_APPEARANCE == 0:
            randomize_appearance(self._circuit_env.scene, rng)


class CircuitTask:
    """Short training episodes in traffic, each on a circuit of its own. Evaluation is on unseen circuits."""

    speed_mph = DEFAULT_SPEED_MPH
    geometry = UNITY_GEOMETRY

    def __init__(self, track_type: str | None, seed: int, test_count: int) -> None:
        if track_type not in (None, *TRACK_TYPES):
            raise UserError(
                f"dagger.py has no expert for {track_type!r}: "
                f"--track is gentle, hard, town, torcs or torcs:NAME. {EXPERTS_HELP}"
            )
        self._track_types = (track_type,) if track_type else TRACK_TYPES
        self._seed = seed
        self._test_count = test_count
        self.name = track_type or "circuits"
        self.initial_logs: list[Path] = []

    def sample_training_specs(self, round_index: int, distance_m: float) -> list[CollectionSpec]:
        rng = np.random.default_rng([self._seed, round_index])
        specs: list[CollectionSpec] = []
        for index, length_m in enumerate(split_distance(distance_m, EPISODE_LENGTH_M)):
            scenario = Scenario(
                Track.from_name(self._track_types[index % len(self._track_types)], int(rng.integers(10**9))),
                reverse=bool(rng.integers(2)),
                weather=WEATHER_NAMES[index % len(WEATHER_NAMES)],
                traffic=str(rng.choice(("light", "dense"))),
            )
            specs.append(_CircuitSpec(scenario, length_m))
        return specs

    def list_test_specs(self) -> dict[str, list[CollectionSpec]]:
        suite = [spec.scenario for spec in SUITES["following"](self._seed)]
        scenarios = [scenario for scenario in suite if scenario.track.type in self._track_types][: self._test_count]
        empty_scenarios = [
            replace(scenario, traffic="none") for scenario in scenarios[: math.ceil(self._test_count / 4)]
        ]
        return {"traffic": list(map(_CircuitSpec, scenarios)), "empty": list(map(_CircuitSpec, empty_scenarios))}
