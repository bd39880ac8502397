"""The episode loop, which runs any policy in any environment."""

from collections.abc import Callable
from dataclasses import dataclass, field

from steerclone.core.env_geometry import UNITY_GEOMETRY, EnvGeometry, get_env_geometry
from steerclone.core.types import Action, Environment, Observation, Policy, StepInfo, TerminationReason

STALL_TIMEOUT_S = 10.0
MIN_PROGRESS_M = 1.0  # Unity's car has stalled if it advances no more than this within the timeout


@dataclass(frozen=True, slots=True)
class Transition:
    """One step of an episode. The time, speed and `info` are those after `action` was applied."""

    time_s: float
    speed_mph: float
    action: Action
    info: StepInfo
    alarms: tuple[str, ...] = ()  #: the names of the policy's active monitors


@dataclass
class Episode:
    """The result of `run_episode`. It holds no frames."""

    route_m: float
    transitions: list[Transition] = field(default_factory=list)
    termination_reason: TerminationReason = TerminationReason.FINISHED
    geometry: EnvGeometry = UNITY_GEOMETRY  #: of the environment


class StallDetector:
    """Detects a lack of progress.

    Its timer is paused, not reset, while the car must wait, so standing through several short green lights is a stall.
    """

    def __init__(self, vehicle_scale: float = 1.0) -> None:
        self._min_progress_m = MIN_PROGRESS_M * vehicle_scale
        self._max_distance_m = 0.0
        self._stationary_s = 0.0
        self._previous_time_s = 0.0

    def detect_stall(self, time_s: float, info: StepInfo) -> bool:
        """Update the timer with one step, and return whether it has expired."""
        if not info.is_waiting:
            self._stationary_s += time_s - self._previous_time_s
        self._previous_time_s = time_s
        if info.distance_m > self._max_distance_m + self._min_progress_m:
            self._max_distance_m = info.distance_m
            self._stationary_s = 0.0
        return self._stationary_s > STALL_TIMEOUT_S


type StepCallback = Callable[[Observation, Transition], bool | None]


def run_episode(
    policy: Policy, env: Environment, callback: StepCallback | None = None, *, stop_on_failure: bool = True
) -> Episode:
    """Reset `policy` and `env`, and step them until the route ends.

    Args:
        policy: Its `select_action` may return an `Action` or a plain (steering, throttle) tuple.
        env: The environment to drive in.
        callback: Called after each step with the observation that the policy received and the resulting transition.
            A true return value stops the episode.
        stop_on_failure: Also end the episode when the car circles, stalls or exceeds the route's time limit.

    Raises:
        TypeError: `select_action` returned something other than two numbers.
    """
    policy.reset()
    observation = env.reset()
    episode = Episode(env.route_m, geometry=get_env_geometry(env))
    stall_detector = StallDetector(episode.geometry.scale)
    while True:
        action = convert_to_action(policy.select_action(observation))
        next_observation, info = env.step(action)
        alarms = getattr(policy, "active_alarms", ())
        transition = Transition(next_observation.time_s, next_observation.speed_mph, action, info, alarms)
        episode.transitions.append(transition)
        if callback and callback(observation, transition):
            episode.termination_reason = TerminationReason.STOPPED
            return episode
        if info.is_finished:
            return episode
        failure = _detect_failure(transition, stall_detector)
        if stop_on_failure and failure:
            episode.termination_reason = failure
            return episode
        observation = next_observation


def convert_to_action(output: tuple[float, float]) -> Action:
    if isinstance(output, Action):
        return output
    try:
        steering, throttle = output
        return Action(float(steering), float(throttle))
    except TypeError, ValueError:
        raise TypeError(f"select_action must return (steering, throttle), not {output!r:.80}") from None


def _detect_failure(transition: Transition, stall_detector: StallDetector) -> TerminationReason | None:
    is_stalled = stall_detector.detect_stall(transition.time_s, transition.info)
    if transition.info.is_circling:
        return TerminationReason.CIRCLED
    if is_stalled:
        return TerminationReason.STALLED
    if transition.info.is_timed_out:
        return TerminationReason.TIMED_OUT
    return None
