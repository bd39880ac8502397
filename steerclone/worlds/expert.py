"""The expert of both simulators. It reads the simulator's state and not the frame, so it can label any pose."""

import math

import numpy as np

from steerclone.core import geometry
from steerclone.core.control import SpeedController
from steerclone.core.throttle import ThrottleMapper, compute_acceleration
from steerclone.core.types import Action, Observation
from steerclone.core.vehicle import BicycleModel
from steerclone.worlds.pursuit import compute_lookahead_point_m
from steerclone.worlds.simulator import Simulator

PULSE_HALF_DURATION_RANGE_S = (0.4, 1.0)
PULSE_GAP_RANGE_S = (0.5, 3.0)


class ExpertPolicy:
    """Steers by pure pursuit, and drives at `speed_mph` or the lower speed that the simulator allows.

    Attributes:
        acceleration: The normalized acceleration of the last action, from -1 to 1.
        target_mph: The target speed of the last action.
        has_speed_limit: Whether the simulator limited the speed of the last action, as it does in traffic.
    """

    def __init__(
        self, env: Simulator, speed_mph: float, line_offset_m: float = 0.0, wander_m: float = 0.0, seed: int = 0
    ) -> None:
        """Create an expert for `env`.

        Args:
            env: The environment whose state the expert reads.
            speed_mph: The cruise speed.
            line_offset_m: A constant offset right of the lane center.
            wander_m: The amplitude of a slow drift about that offset, which emulates a human driver.
            seed: Sets the phase of the drift.
        """
        self._env = env
        self._speed_controller = SpeedController(speed_mph)
        self._line_offset_m = line_offset_m
        self._wander_m = wander_m
        self._wander_phases_rad = np.random.default_rng(seed).uniform(0, math.tau, 2).tolist()
        self.reset()

    def __str__(self) -> str:
        # The image names of a recording derive from this string.
        speed_mph = self._speed_controller.target_mph
        return f"{speed_mph} mph on line {self._line_offset_m}, wandering {self._wander_m} {self._wander_phases_rad}"

    def reset(self) -> None:
        self._speed_controller.reset()
        self._throttle_mapper = ThrottleMapper()
        self.acceleration = 0.0
        self.target_mph = 0.0
        self.has_speed_limit = False

    def compute_lookahead_point_m(self, car: BicycleModel) -> tuple[float, float]:
        """Return the pure-pursuit target as (right_m, ahead_m) of `car`, which is the ego vehicle or is near it."""
        station_m = self._env.station_m
        slow_phase_rad, fast_phase_rad = self._wander_phases_rad
        drift = 0.65 * math.sin(station_m / 31 + slow_phase_rad) + 0.35 * math.sin(station_m / 13 + fast_phase_rad)
        lane_offset_m = self._env.lane_state.shift_m + self._line_offset_m + self._wander_m * drift
        lookahead_m = self._env.get_lookahead_m(self._speed_controller.target_mph * geometry.MPS_PER_MPH)
        return compute_lookahead_point_m(self._env.road, car, station_m, lane_offset_m, lookahead_m)

    def compute_steering(self) -> float:
        return float(geometry.compute_pursuit_steering(*self.compute_lookahead_point_m(self._env.car)))

    def select_action(self, observation: Observation) -> Action:
        steering = self.compute_steering()
        speed_mph = observation.speed_mph
        allowed_speed_mps = self._env.get_allowed_speed_mps()
        self.has_speed_limit = allowed_speed_mps is not None
        if allowed_speed_mps is None:
            self.acceleration = self._speed_controller.compute_throttle(speed_mph, steering, observation.time_s)
            self.target_mph = self._speed_controller.target_mph
            return Action(steering, self.acceleration)
        self.target_mph = min(allowed_speed_mps / geometry.MPS_PER_MPH, self._speed_controller.target_mph)
        self.acceleration = compute_acceleration(
            self.target_mph * geometry.MPS_PER_MPH, speed_mph * geometry.MPS_PER_MPH
        )
        return Action(steering, self._throttle_mapper.compute_throttle(self.acceleration, speed_mph))


class NoiseInjectionPolicy:
    """Adds triangular pulses to an expert's steering, so that it demonstrates recovery (Codevilla et al. 2018).

    Attributes:
        clean_action: The expert's last action without the noise, which is the label to record.
    """

    def __init__(self, expert: ExpertPolicy, max_amplitude: float, seed: int) -> None:
        self._expert = expert
        self._max_amplitude = max_amplitude
        self._seed = seed
        self.clean_action = Action()

    def reset(self) -> None:
        self._expert.reset()
        self._rng = np.random.default_rng([self._seed, 1])
        self._peak_time_s = 0.0
        self._half_duration_s = 1.0
        self._amplitude = 0.0

    def select_action(self, observation: Observation) -> Action:
        time_s = observation.time_s
        if time_s > self._peak_time_s + self._half_duration_s:
            self._half_duration_s = self._rng.uniform(*PULSE_HALF_DURATION_RANGE_S)
            self._peak_time_s = time_s + self._rng.uniform(*PULSE_GAP_RANGE_S) + self._half_duration_s
            self._amplitude = self._max_amplitude * self._rng.choice((-1, 1)) * self._rng.uniform(0.5, 1)
        self.clean_action = self._expert.select_action(observation)
        noise = self._amplitude * max(0.0, 1 - abs(time_s - self._peak_time_s) / self._half_duration_s)
        return Action(self.clean_action.steering + noise, self.clean_action.throttle)
