"""The built-in simulator as a Gymnasium environment.

env = gymnasium.make("steerclone.worlds.gym:steerclone/Circuit-v0", track="lake")
"""

from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

import gymnasium
import numpy as np

from steerclone.core.arrays import FloatArray, Image
from steerclone.core.control import DEFAULT_SPEED_MPH
from steerclone.core.geometry import CONTROL_STEP_S, FRAME_SHAPE
from steerclone.core.rollout import StallDetector
from steerclone.core.types import Action, Command, Observation, StepInfo
from steerclone.utils.errors import UserError
from steerclone.worlds.environment import SimulatorEnv
from steerclone.worlds.expert import ExpertPolicy
from steerclone.worlds.scenario import DEFAULT_TRACK, DEFAULT_WEATHER, Scenario
from steerclone.worlds.scenes.factory import build_scene
from steerclone.worlds.validation import validate_non_negative, validate_positive

type GymObservation = Image | dict[str, Any]

OBSERVATION_TYPES = ("frame", "dict")
MAX_SPEED_MPH = 100.0  # a bound for the observation space, which the car never reaches


@dataclass(frozen=True)
class _EpisodeOptions:
    """The arguments of `CircuitEnv` that `reset` can also take, under the same names."""

    track: str
    reverse: bool
    weather: str
    traffic: str
    laps: float
    delay_s: float

    def __post_init__(self) -> None:
        validate_positive(laps=self.laps)
        validate_non_negative(delay_s=self.delay_s)

    def create_scenario(self, track_seed: int) -> Scenario:
        return Scenario.from_names(
            self.track, weather=self.weather, traffic=self.traffic, reverse=self.reverse, seed=track_seed
        )


class CircuitEnv(gymnasium.Env[GymObservation, FloatArray]):
    """The action is (steering, throttle), and the reward is progress in meters.

    The observation is the center frame, or a dictionary that also has the speed and the command. An episode terminates
    when the car finishes, leaves the route or collides. It is truncated when the car stalls or exceeds the time limit.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": round(1 / CONTROL_STEP_S)}  # type: ignore[misc]

    def __init__(
        self,
        track: str = DEFAULT_TRACK,
        *,
        reverse: bool = False,
        weather: str = DEFAULT_WEATHER,
        laps: float = 1.0,
        delay_s: float = 0.0,
        truth: bool = False,
        traffic: str = "none",
        observation: str = "frame",
        render_mode: str | None = None,
    ) -> None:
        """Create the environment.

        Args:
            track: A track name. One with no number, such as "town", gives a new track at each reset.
            reverse: Whether to drive in the opposite direction.
            weather: One of `scenario.ALL_WEATHER_NAMES`.
            laps: The length of an episode, which may be fractional.
            delay_s: The latency between an action and its effect.
            truth: Whether `info` includes the ground truth: "depth_m", "classes" and "flow_px".
            traffic: "none", "light" or "dense".
            observation: "frame", or "dict" for the keys "frame", "speed_mph", "command" and "turn_signal".
            render_mode: "rgb_array" or None.
        """
        if observation not in OBSERVATION_TYPES:
            raise UserError(f"observation={observation!r} is not one of {', '.join(OBSERVATION_TYPES)}.")
        self.observation_space = gymnasium.spaces.Box(0, 255, FRAME_SHAPE, np.uint8)
        if observation == "dict":
            self.observation_space = gymnasium.spaces.Dict(
                frame=self.observation_space,
                speed_mph=gymnasium.spaces.Box(0, MAX_SPEED_MPH, (1,), np.float32),
                command=gymnasium.spaces.Discrete(len(Command)),
                turn_signal=gymnasium.spaces.Discrete(3, start=-1),
            )
        self.action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float32)
        self.render_mode = render_mode
        self._options = _EpisodeOptions(track, reverse, weather, traffic, laps, delay_s)
        self._includes_ground_truth = truth
        self._scene = build_scene(self._options.create_scenario(0))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[GymObservation, dict[str, Any]]:
        """Start an episode. `options` overrides, for this episode only, any of the constructor's `track`, `reverse`,
        `weather`, `traffic`, `laps` and `delay_s`.
        """
        super().reset(seed=seed)
        option_names = [field.name for field in fields(_EpisodeOptions)]
        for name in (options or {}).keys() - option_names:
            raise UserError(f"there is no reset option {name!r}. Choose from {', '.join(option_names)}.")
        episode_options = replace(self._options, **options or {})
        scenario = episode_options.create_scenario(int(self.np_random.integers(2**31)))
        if scenario != self._scene.scenario:
            self._scene = build_scene(scenario)
        self._env = SimulatorEnv(
            self._scene, episode_options.laps, delay_s=episode_options.delay_s, reset_on_intervention=False
        )
        self._expert = ExpertPolicy(self._env, DEFAULT_SPEED_MPH)
        self._stall_detector = StallDetector()
        self._distance_m = 0.0
        observation = self._env.reset()
        self._previous_render = self._env.render_output
        return self._convert_observation(observation), self._make_info(observation, StepInfo(0.0, self._env.offset_m))

    def step(self, action: FloatArray) -> tuple[GymObservation, float, bool, bool, dict[str, Any]]:
        if not np.isfinite(action).all():
            raise ValueError(f"action must be a finite (steering, throttle), not {action}")
        observation, step_info = self._env.step(Action(*map(float, action)))
        reward = float(step_info.distance_m - self._distance_m)
        self._distance_m = step_info.distance_m
        is_terminated = bool(step_info.is_finished or step_info.intervention is not None or step_info.has_collision)
        is_stalled = self._stall_detector.detect_stall(observation.time_s, step_info)
        is_truncated = (is_stalled or step_info.is_timed_out) and not is_terminated
        return (
            self._convert_observation(observation),
            reward,
            is_terminated,
            is_truncated,
            self._make_info(observation, step_info),
        )

    def render(self) -> Any:
        return self._env.render_output.frame.copy() if self.render_mode == "rgb_array" else None

    def _convert_observation(self, observation: Observation) -> GymObservation:
        if not isinstance(self.observation_space, gymnasium.spaces.Dict):
            return observation.frame
        return {
            "frame": observation.frame,
            "speed_mph": np.array([observation.speed_mph], np.float32),
            "command": np.int64(observation.command),
            "turn_signal": np.int64(observation.turn_signal),
        }

    def _make_info(self, observation: Observation, step_info: StepInfo) -> dict[str, Any]:
        info = {
            "speed_mph": observation.speed_mph,
            "distance_m": step_info.distance_m,
            "offset_m": step_info.offset_m,
            "off_road": step_info.intervention is not None,
            "command": int(observation.command),
            "indicator": observation.turn_signal,
            "infractions": step_info.infractions,
            "expert_action": np.array(self._expert.select_action(observation), np.float32),
        }
        render_output = self._env.render_output
        if self._includes_ground_truth:
            info["depth_m"] = render_output.get_depth_m()
            info["classes"] = render_output.get_classes()
            info["flow_px"] = render_output.compute_flow_px(self._previous_render)
        self._previous_render = render_output
        return info


gymnasium.register("steerclone/Circuit-v0", f"{__name__}:CircuitEnv")
