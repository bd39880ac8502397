"""Staged situations that show why a method of `compare.py` succeeds or fails: a fork, and a standstill."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from steerclone import Action, Command, Observation, Policy, run_episode
from steerclone.core.arrays import FloatArray
from steerclone.core.geometry import CONTROL_STEP_S
from steerclone.core.rollout import Transition
from steerclone.evaluation.suites import SUITES
from steerclone.policies.neural import NeuralPolicy
from steerclone.worlds.environment import SimulatorEnv
from steerclone.worlds.expert import ExpertPolicy
from steerclone.worlds.maps.street_graph import JUNCTION_RADIUS_M
from steerclone.worlds.scenario import Scenario, Track
from steerclone.worlds.scenes.town import Town
from steerclone.worlds.simulator import InitialState
from steerclone.worlds.traffic.lanes import COMMAND_DISTANCE_M

FORK_RADIUS_M = 36.0  # an episode ends this far beyond the center of the fork
MAX_FORK_ANGLE_RAD = math.radians(130)  # between its two exits
FORK_TIMEOUT_S = 20.0
SAMPLED_FORK_COUNT = 2
SAMPLES_PER_FORK = 5  # for each model
MAX_ARM_DISTANCE_M = 3.5  # from the centerline of a street that the car has taken

PULL_AWAY_TOWN_COUNT = 7
PULL_AWAY_PERIOD_STEPS = 30
MIN_FREE_SPEED_MPH = 7.0  # of the expert's target, in a frame where a stopped car must pull away
MIN_PULL_AWAY_ACCELERATION = 0.1


def iter_fork_towns() -> Iterator[Town]:
    """Yield the unseen towns whose route starts with a fork."""
    towns = (Town(Scenario(Track.from_name("unseen-town", seed))) for seed in itertools.count())
    return filter(_is_first_junction_a_fork, towns)


def _is_first_junction_a_fork(town: Town) -> bool:
    entry_arm = town.tour[0]
    junction = town.street_graph.junctions[town.tour[1]]
    directions = {
        junction.get_command(entry_arm, exit_arm): direction
        for exit_arm, direction in junction.arm_directions.items()
        if exit_arm != entry_arm
    }
    if directions.keys() != {Command.LEFT, Command.RIGHT}:
        return False
    return float(directions[Command.LEFT] @ directions[Command.RIGHT]) > math.cos(MAX_FORK_ANGLE_RAD)


class _FixedCommandPolicy:
    """Gives `policy` one command through the junction at `center_m`, regardless of the route."""

    def __init__(self, policy: Policy, command: Command, env: SimulatorEnv, center_m: FloatArray) -> None:
        self._policy = policy
        self._command = command
        self._env = env
        self._center_m = center_m

    def reset(self) -> None:
        self._policy.reset()
        self._distance_m = 0.0
        self._has_entered = False

    def select_action(self, observation: Observation) -> Action:
        self._distance_m = math.dist(self._env.car.get_center_m(), self._center_m)
        if self._distance_m < JUNCTION_RADIUS_M:
            self._has_entered = True
        command_radius_m = JUNCTION_RADIUS_M if self._has_entered else JUNCTION_RADIUS_M + COMMAND_DISTANCE_M
        command = self._command if self._distance_m < command_radius_m else Command.FOLLOW
        return self._policy.select_action(replace(observation, command=command))

    def should_stop(self, _: Observation, transition: Transition) -> bool:
        return transition.time_s > FORK_TIMEOUT_S or (self._has_entered and self._distance_m > FORK_RADIUS_M)


def drive_through_fork(town: Town, policy: Policy, command: Command) -> FloatArray:
    """Return the car's positions in meters, with shape (steps, 2)."""
    approach_m = town.street_graph.compute_polyline_m((town.tour[0], town.tour[1]))
    initial_state = InitialState(len(approach_m) - COMMAND_DISTANCE_M - 8, speed_mph=15)
    env = SimulatorEnv(town, initial_state=initial_state, reset_on_intervention=False)
    wrapper = _FixedCommandPolicy(policy, command, env, town.street_graph.junctions[town.tour[1]].center_m)
    episode = run_episode(wrapper, env, wrapper.should_stop, stop_on_failure=False)
    return np.array([(transition.info.x_m, transition.info.z_m) for transition in episode.transitions])


def format_sampled_arms(model_paths: list[Path]) -> str:
    """Return how often sampling these models takes each arm of a few forks, or nothing if they are not mixtures."""
    policies = [policy for policy in map(NeuralPolicy.from_file, model_paths) if policy.config.mixture]
    if not policies:
        return ""
    for seed, policy in enumerate(policies):
        policy.enable_sampling(seed)
    summaries = []
    for town in itertools.islice(iter_fork_towns(), SAMPLED_FORK_COUNT):
        counts = Counter[Command | None]()
        for policy in SAMPLES_PER_FORK * policies:
            counts[_find_arm(town, drive_through_fork(town, policy, Command.FOLLOW)[-1])] += 1
        summaries.append(f"{counts[Command.LEFT]} left, {counts[Command.RIGHT]} right, {counts[None]} neither")
    return "; ".join(summaries)


def _find_arm(town: Town, position_m: FloatArray) -> Command | None:
    """Return the command for the exit of the first junction that `position_m` is on, or None if it is on none."""
    entry_arm, junction_index = town.tour[:2]
    junction = town.street_graph.junctions[junction_index]
    for exit_arm in set(junction.arms) - {entry_arm}:
        centerline_m = town.street_graph.compute_polyline_m((junction_index, exit_arm))
        if np.linalg.norm(centerline_m - position_m, axis=1).min() < MAX_ARM_DISTANCE_M:
            return junction.get_command(entry_arm, exit_arm)
    return None


def format_pull_away_rate(model_paths: list[Path]) -> str:
    """Return how often the models accelerate on a free road, when their speed input says that the car has stopped.

    The frames are the expert's, so a low rate is causal confusion: the speed input overrides the image.
    """
    accelerations = [
        policy.compute_prediction(replace(observation, speed_mph=0.0), policy.create_state({})).acceleration or 0.0
        for policy in map(NeuralPolicy.from_file, model_paths)
        for observation in _collect_free_road_observations()
    ]
    return f"{np.mean(np.array(accelerations) > MIN_PULL_AWAY_ACCELERATION):.0%}"


@functools.cache
def _collect_free_road_observations() -> list[Observation]:
    return [
        observation
        for spec in SUITES["traffic"](0)[:PULL_AWAY_TOWN_COUNT]
        for observation in _collect_route_observations(Town(spec.scenario), spec.distance_m or 0.0)
    ]


def _collect_route_observations(town: Town, distance_m: float) -> list[Observation]:
    env = SimulatorEnv(town, distance_m / town.road.length_m, skip_rendering=True)
    expert = ExpertPolicy(env, 30.0)
    observations = []

    def observe_step(observation: Observation, transition: Transition) -> None:
        is_due = round(transition.time_s / CONTROL_STEP_S) % PULL_AWAY_PERIOD_STEPS == 0
        if is_due and expert.target_mph > MIN_FREE_SPEED_MPH:
            observations.append(replace(observation, frame=env.render_frame()))

    run_episode(expert, env, observe_step)
    return observations
