"""SafeDAgger's original task: racing in TORCS, with and without slower opponents."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from steerclone.algorithms.dagger.tasks import CollectionSpec, LabeledEnvironment, SimulatorLabeler, split_distance
from steerclone.core.env_geometry import UNITY_GEOMETRY
from steerclone.worlds import torcs_tracks
from steerclone.worlds.scenario import Scenario, Track
from steerclone.worlds.simulator import InitialState
from steerclone.worlds.torcs.environment import TorcsEnv

CRUISE_SPEED_MPH = 60.0
EPISODE_LENGTH_M = 1250.0  # long enough that loading the track takes a small part of the time
INITIAL_SPEED_MPH = 30.0
MAX_START_STATION_M = 100_000.0  # stations wrap around, so a start is uniform on a track of any length
TRAINING_TRAFFIC = ("dense", "dense", "light")  # used in turn. Light traffic also shows much empty road.
TEST_TRAFFIC = "light"
#: Ten tracks have few sharp curves, so those are upweighted, and are also viewed from slightly shifted poses.
TRAIN_SETTINGS: dict[str, Any] = {"pedals": "race", "balance": "steering", "augment": "town"}


@dataclass(frozen=True)
class TorcsSpec:
    scenario: Scenario
    distance_m: float | None = None  #: None is a whole lap
    initial_state: InitialState | None = None

    def create_environment(self) -> LabeledEnvironment:
        env = TorcsEnv(
            self.scenario,
            initial_state=self.initial_state,
            distance_m=self.distance_m,
            cruise_speed_mph=CRUISE_SPEED_MPH,
            skip_rendering=True,
        )
        return SimulatorLabeler(env, CRUISE_SPEED_MPH)


class TorcsTask:
    """Trains on the development tracks and evaluates on the test tracks, or does both on one named track."""

    speed_mph = CRUISE_SPEED_MPH
    geometry = UNITY_GEOMETRY

    def __init__(self, name: str, seed: int, test_count: int, test_distance_m: float | None) -> None:
        """`name` is "torcs" or "torcs:NAME". Raises UserError if TORCS or that track is not installed."""
        self.name = name
        self.initial_logs: list[Path] = []
        self._seed = seed
        self._test_distance_m = test_distance_m
        if name.startswith(torcs_tracks.PREFIX):
            training_names = test_names = [name]
        else:
            training_names = [torcs_tracks.PREFIX + name for name in torcs_tracks.DEVELOPMENT_TRACKS]
            test_names = [torcs_tracks.PREFIX + name for name in torcs_tracks.TEST_TRACKS[:test_count]]
        self._training_names = training_names
        self._test_scenarios = [Scenario.from_names(name, seed=seed) for name in test_names]

    def sample_training_specs(self, round_index: int, distance_m: float) -> list[CollectionSpec]:
        rng = np.random.default_rng([self._seed, round_index])
        lengths_m = split_distance(distance_m, EPISODE_LENGTH_M)
        names = np.resize(rng.permutation(self._training_names), len(lengths_m)).tolist()
        specs: list[CollectionSpec] = []
        for index, (name, length_m) in enumerate(zip(names, lengths_m, strict=True)):
            scenario = Scenario(
                Track.from_name(name, int(rng.integers(10**9))),
                reverse=bool(rng.integers(2)),
                traffic=TRAINING_TRAFFIC[index % len(TRAINING_TRAFFIC)],
            )
            initial_state = InitialState(rng.uniform(0, MAX_START_STATION_M), speed_mph=INITIAL_SPEED_MPH)
            specs.append(TorcsSpec(scenario, length_m, initial_state))
        return specs

    def list_test_specs(self) -> dict[str, list[CollectionSpec]]:
        return {
            set_name: [
                TorcsSpec(replace(scenario, traffic=traffic), self._test_distance_m)
                for scenario in self._test_scenarios
            ]
            for set_name, traffic in (("traffic", TEST_TRAFFIC), ("empty", "none"))
        }
