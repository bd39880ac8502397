"""Driving through towns in traffic, on navigation commands."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from steerclone.algorithms.dagger.tasks import CollectionSpec, LabeledEnvironment, SimulatorLabeler, split_distance
from steerclone.core.arrays import Image
from steerclone.core.control import DEFAULT_SPEED_MPH
from steerclone.core.env_geometry import UNITY_GEOMETRY
from steerclone.core.types import Observation
from steerclone.datasets.layout import LOG_NAME
from steerclone.datasets.writer import LogRecord
from steerclone.evaluation.suites import SUITES, TOWN_ROUTE_LENGTH_M
from steerclone.worlds.demonstration_episodes import randomize_appearance
from steerclone.worlds.demonstrations import get_demonstrations
from steerclone.worlds.environment import SimulatorEnv
from steerclone.worlds.scenario import WEATHER_NAMES, Scenario, Track
from steerclone.worlds.scenes.base import DAGGER_STREAM
from steerclone.worlds.scenes.town import Town

TOWN_TYPE = "town"
EPISODE_LENGTH_M = 150.0
TRAINING_TRAFFIC = ("light", "dense")  # used in turn
#: One second. A faster change would end a stall that depends on the scenery, before its rows were collected.
FRAMES_PER_APPEARANCE = 10
ROUTES_PER_EMPTY_ROUTE = 4
TRAIN_SETTINGS: dict[str, Any] = {
    "net": "town",
    "command": "branched",
    "auxiliary": False,
    "augment": "town",
    "validation_fraction": 0.05,
    "frame_cache_gb": 1.5,
}


@dataclass(frozen=True)
class _TownSpec:
    scenario: Scenario
    distance_m: float
    varies_scenery: bool

    def create_environment(self) -> LabeledEnvironment:
        return _TownEnvironment(self)


class _TownEnvironment(SimulatorLabeler):
    def __init__(self, spec: _TownSpec) -> None:
        self._town = Town(spec.scenario)
        self._rng = self._town.make_rng(DAGGER_STREAM) if spec.varies_scenery else None
        self._frame_count = 0
        laps = spec.distance_m / self._town.road.length_m
        super().__init__(SimulatorEnv(self._town, laps, skip_rendering=True), DEFAULT_SPEED_MPH)
        self.lap_m = TOWN_ROUTE_LENGTH_M  # a town's closed tour has an arbitrary length

    def render_frame(self, observation: Observation) -> Image:
        if self._rng and self._frame_count % FRAMES_PER_APPEARANCE == 0:
            randomize_appearance(self._town, self._rng)
        self._frame_count += 1
        return super().render_frame(observation)

    def query_expert(self, observation: Observation) -> LogRecord:
        record = super().query_expert(observation)
        return record._replace(command_record=self._simulator.get_command_record(), affordances=None)


class TownTask:
    """Short training episodes, each in a town of its own. Evaluation is on the `traffic` and `junctions` suites."""

    speed_mph = DEFAULT_SPEED_MPH
    geometry = UNITY_GEOMETRY

    def __init__(self, seed: int, test_count: int, demonstration_names: Sequence[str], ray_address: str | None) -> None:
        """Record the named demonstrations, if they are not cached. They replace the expert's driving in round 0."""
        self._seed = seed
        self._test_count = test_count
        self.name = " ".join((TOWN_TYPE, *demonstration_names))
        self.initial_logs: list[Path] = [
            get_demonstrations(name, ray_address) / LOG_NAME for name in demonstration_names
        ]

    def sample_training_specs(self, round_index: int, distance_m: float) -> list[CollectionSpec]:
        rng = np.random.default_rng([self._seed, round_index])
        specs: list[CollectionSpec] = []
        for index, length_m in enumerate(split_distance(distance_m, EPISODE_LENGTH_M)):
            scenario = Scenario(
                Track.from_name(TOWN_TYPE, int(rng.integers(10**9))),
                weather=WEATHER_NAMES[index % len(WEATHER_NAMES)],
                traffic=TRAINING_TRAFFIC[index % len(TRAINING_TRAFFIC)],
            )
            specs.append(_TownSpec(scenario, length_m, varies_scenery=True))
        return specs

    def list_test_specs(self) -> dict[str, list[CollectionSpec]]:
        suites = {
            "traffic": SUITES["traffic"](self._seed)[: self._test_count],
            "empty": SUITES["junctions"](self._seed)[: self._test_count : ROUTES_PER_EMPTY_ROUTE],
        }
        return {
            name: [_TownSpec(spec.scenario, TOWN_ROUTE_LENGTH_M, varies_scenery=False) for spec in specs]
            for name, specs in suites.items()
        }
