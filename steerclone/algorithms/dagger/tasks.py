"""What DAgger needs from an environment: episodes to train and test on, and an expert to query."""

from pathlib import Path
from typing import Protocol

from steerclone.core.arrays import Image
from steerclone.core.env_geometry import EnvGeometry
from steerclone.core.types import Action, Environment, Observation
from steerclone.datasets.writer import LogRecord
from steerclone.worlds.expert import ExpertPolicy
from steerclone.worlds.recorder import get_pose
from steerclone.worlds.simulator import Simulator

EXPERTS_HELP = (
    "The experts are: the built-in simulator's, on its gentle and hard circuits (the default) "
    "and in towns (--track town); "
    "TORCS's (--track torcs or torcs:NAME); "
    "a recording with times, from a simulator or from any camera that can be calibrated (--replay DATA); "
    "and you, at the dashboard of drive.py, with Unity too."
)


class LabeledEnvironment(Protocol):
    """One episode's environment, with its expert."""

    env: Environment
    lap_m: float
    ends_at_collision: bool  #: true if the expert's labels are invalid after a collision

    def render_frame(self, observation: Observation) -> Image:
        """Return the current camera frame. It is rendered only on request, because few steps need one."""

    def query_expert(self, observation: Observation) -> LogRecord:
        """Return a log row with no image yet. Its action's throttle is a normalized acceleration."""

    def close(self) -> None: ...


class CollectionSpec(Protocol):
    """A picklable description of an episode."""

    def create_environment(self) -> LabeledEnvironment: ...


class Task(Protocol):
    name: str  #: identifies the task in a run's settings
    speed_mph: float
    geometry: EnvGeometry
    initial_logs: list[Path]  #: data that exists before round 0

    def sample_training_specs(self, round_index: int, distance_m: float) -> list[CollectionSpec]: ...

    def list_test_specs(self) -> dict[str, list[CollectionSpec]]:
        """Return the evaluation episodes, by test set. The first set is the primary one."""


def split_distance(distance_m: float, episode_length_m: float) -> list[float]:
    """Return the equal lengths of one or more episodes of about `episode_length_m`, whose sum is `distance_m`."""
    episode_count = max(round(distance_m / episode_length_m), 1)
    return [distance_m / episode_count] * episode_count


class SimulatorLabeler:
    """A `LabeledEnvironment` of either simulator, whose expert cruises at `speed_mph`."""

    def __init__(self, simulator: Simulator, speed_mph: float) -> None:
        self._simulator = simulator
        self._expert = ExpertPolicy(simulator, speed_mph)
        self.env: Environment = simulator
        self.lap_m = simulator.road.length_m
        # Inside another vehicle, the expert's label is to drive on.
        self.ends_at_collision = not simulator.has_solid_obstacles

    def render_frame(self, observation: Observation) -> Image:
        return self._simulator.render_frame()

    def query_expert(self, observation: Observation) -> LogRecord:
        simulator = self._simulator
        action = Action(self._expert.select_action(observation).steering, self._expert.acceleration)
        pose = get_pose(simulator, self._expert, simulator.car)
        return LogRecord([], action, observation.speed_mph, pose, affordances=simulator.compute_affordances())

    def close(self) -> None:
        self._simulator.close()
