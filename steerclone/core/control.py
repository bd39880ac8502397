"""Speed control for Unity's car."""

import math

from steerclone.core import geometry
from steerclone.core.geometry import MPS_PER_MPH
from steerclone.core.throttle import ThrottleMapper, compute_acceleration

DEFAULT_SPEED_MPH = 20.0
MAX_SPEED_MPH = 30.0
MAX_TORCS_SPEED_MPH = 80.0  # TORCS's car accelerates as Unity's does, but has no limiter
MAX_REPLAY_SPEED_MPH = 200.0  # of another vehicle than Unity's, whose replay holds the speed without a controller
MAX_LATERAL_ACCELERATION_MPS2 = 3.5  # limits the target speed in curves
CURVATURE_DECAY_S = 1.0  # time constant with which that limit is released
PROPORTIONAL_GAIN_PER_MPH = 0.2
INTEGRAL_GAIN_PER_MPH_S = 0.1
MAX_INTEGRAL = 0.3  # enough for a steep hill, and canceled by 2 mph of excess speed
MAX_INTEGRATED_ERROR_MPH = 2.0
MIN_BRAKING_SPEED_MPH = 7.0  # a margin above 5 mph, below which Unity reverses or leaves the brakes locked
BRAKE_SCALE = 0.05  # the brakes are over twenty times as strong as the engine
MIN_STEP_S = 0.005
MAX_STEP_S = 0.1  # a pause must not be integrated as a long error


class SpeedController:
    """A PI controller of speed, with a feedforward term that cancels drag."""

    def __init__(self, target_mph: float) -> None:
        self.target_mph = target_mph
        self.reset()

    def reset(self) -> None:
        self._throttle_mapper = ThrottleMapper()
        self._integral = 0.0
        self._peak_curvature_per_m = 0.0
        self._previous_time_s = -math.inf

    def compute_throttle(
        self, speed_mph: float, steering: float, time_s: float, acceleration: float | None = None
    ) -> float:
        """Return Unity's throttle, from -1 to 1.

        If the policy supplies its own normalized `acceleration`, that is used, and `target_mph` is only a limit.
        """
        if acceleration is not None:
            max_acceleration = compute_acceleration(self.target_mph * MPS_PER_MPH, speed_mph * MPS_PER_MPH)
            return self._throttle_mapper.compute_throttle(min(acceleration, max_acceleration), speed_mph)
        step_s = min(max(time_s - self._previous_time_s, MIN_STEP_S), MAX_STEP_S)
        self._previous_time_s = time_s

        # The target drops immediately for a curve, and recovers gradually.
        decayed_curvature_per_m = self._peak_curvature_per_m * math.exp(-step_s / CURVATURE_DECAY_S)
        curvature_per_m = abs(float(geometry.compute_curvature(steering)))
        self._peak_curvature_per_m = max(curvature_per_m, decayed_curvature_per_m, 1e-6)
        curve_limit_mph = math.sqrt(MAX_LATERAL_ACCELERATION_MPS2 / self._peak_curvature_per_m) / MPS_PER_MPH
        target_mph = min(self.target_mph, curve_limit_mph)

        error_mph = target_mph - speed_mph
        feedforward = geometry.DRAG_PER_S * target_mph * MPS_PER_MPH / geometry.FULL_THROTTLE_MPS2
        output = feedforward + PROPORTIONAL_GAIN_PER_MPH * error_mph + self._integral
        can_brake = speed_mph > MIN_BRAKING_SPEED_MPH
        # Anti-windup: integrate only near the target, and only while the output is not saturated at zero.
        if abs(error_mph) < MAX_INTEGRATED_ERROR_MPH and (output > 0 or can_brake or error_mph > 0):
            self._integral += INTEGRAL_GAIN_PER_MPH_S * error_mph * step_s
            self._integral = min(max(self._integral, -MAX_INTEGRAL), MAX_INTEGRAL)
        elif error_mph * self._integral < 0:
            self._integral = 0.0

        if output >= 0:
            return min(output, 1.0)
        return max(BRAKE_SCALE * output, -1.0) if can_brake else 0.0
