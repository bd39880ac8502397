"""Vehicle dynamics: a kinematic bicycle model, and a wrapper that adds actuation delay."""

import math
from collections import deque
from dataclasses import dataclass

from steerclone.core.geometry import (
    CENTER_AHEAD_M,
    CONTROL_STEP_S,
    DRAG_PER_S,
    FULL_BRAKE_MPS2,
    FULL_THROTTLE_MPS2,
    GRIP_MPS2,
    MPS_PER_MPH,
    REVERSE_MPS2,
    REVERSE_THRESHOLD_MPS,
    TOP_SPEED_MPS,
)
from steerclone.core.types import Action
from steerclone.core.vehicle_profile import UNITY_VEHICLE, VehicleProfile

GRAVITY_MPS2 = 9.81


def compute_throttle_response_mps2(throttle: float, speed_mps: float) -> float:
    """Return the acceleration of Unity's car on level ground. Negative throttle brakes hard, or reverses a slow car."""
    if throttle >= 0:
        traction_mps2 = FULL_THROTTLE_MPS2 * throttle
    elif speed_mps > REVERSE_THRESHOLD_MPS:
        traction_mps2 = max(FULL_BRAKE_MPS2 * throttle, -GRIP_MPS2)
    else:
        traction_mps2 = REVERSE_MPS2 * throttle
    return traction_mps2 - DRAG_PER_S * speed_mps


class ActionDelay:
    """Delays actions by `delay_s`, rounded to whole control steps, and limits them to the range of the controls."""

    def __init__(self, delay_s: float) -> None:
        self._pending_actions = deque([Action()] * round(delay_s / CONTROL_STEP_S))

    def push_action(self, action: Action) -> Action:
        """Add `action`, and return the one that takes effect in this step."""
        self._pending_actions.append(action)
        return Action(*(min(max(value, -1.0), 1.0) for value in self._pending_actions.popleft()))


class Vehicle:
    """A `BicycleModel` that is driven by one `Action` per control step.

    Args:
        fixed_speed_mph: Hold this speed and ignore the throttle, so that policies are compared on steering alone.
        delay_s: The time until an action takes effect, rounded to whole steps. The profile's lag is not included.
        profile: The response to steering. The response to the throttle is always Unity's.
    """

    def __init__(
        self, fixed_speed_mph: float | None = None, delay_s: float = 0.0, profile: VehicleProfile = UNITY_VEHICLE
    ) -> None:
        self._is_speed_fixed = fixed_speed_mph is not None
        self._delay = ActionDelay(delay_s)
        self.car = BicycleModel(speed_mps=(fixed_speed_mph or 0.0) * MPS_PER_MPH, profile=profile)

    @property
    def speed_mph(self) -> float:
        """Unsigned, as Unity reports it."""
        return abs(self.car.speed_mps) / MPS_PER_MPH

    def step(self, action: Action, grade: float = 0.0) -> None:
        """Advance by CONTROL_STEP_S. `grade` is the sine of the road's slope, positive uphill."""
        steering, throttle = self._delay.push_action(action)
        if not self._is_speed_fixed:
            self.car.apply_throttle(throttle, CONTROL_STEP_S, grade)
        self.car.integrate_pose(steering, CONTROL_STEP_S)


@dataclass(slots=True)
class BicycleModel:
    """A kinematic bicycle whose curvature follows the steering with a first-order lag.

    Trajectory reconstruction, replay and simulation all use it. The position is that of the reference point, which has
    no lateral slip. `core.geometry` defines the axes and signs.
    """

    x_m: float = 0.0
    z_m: float = 0.0
    heading_rad: float = 0.0
    speed_mps: float = 0.0
    curvature_per_m: float = 0.0
    profile: VehicleProfile = UNITY_VEHICLE

    def integrate_pose(self, steering: float, step_s: float) -> None:
        """Advance the position, heading and curvature by `step_s`, at constant speed."""
        lag_s = max(self.profile.response_s_per_mps * abs(self.speed_mps), 1e-6)
        target_curvature = float(self.profile.compute_curvature(steering, self.speed_mps))
        curvature_error = self.curvature_per_m - target_curvature
        decay = math.exp(-step_s / lag_s)
        # The exact mean over the step, so that the result does not depend on the step size.
        mean_curvature = target_curvature + curvature_error * (1 - decay) * lag_s / max(step_s, 1e-9)
        self.curvature_per_m = target_curvature + curvature_error * decay

        distance_m = self.speed_mps * step_s
        turn_rad = mean_curvature * distance_m
        self.x_m += distance_m * math.sin(self.heading_rad + turn_rad / 2)
        self.z_m += distance_m * math.cos(self.heading_rad + turn_rad / 2)
        self.heading_rad += turn_rad

    def apply_throttle(self, throttle: float, step_s: float, grade: float = 0.0) -> None:
        """Update the speed as Unity does."""
        acceleration_mps2 = compute_throttle_response_mps2(throttle, self.speed_mps) - GRAVITY_MPS2 * grade
        speed_mps = self.speed_mps + acceleration_mps2 * step_s
        self.speed_mps = max(-TOP_SPEED_MPS, min(TOP_SPEED_MPS, speed_mps))

    def get_center_m(self) -> tuple[float, float]:
        """Return the (x, z) of the center of the car's body."""
        return self.get_point_ahead_m(CENTER_AHEAD_M)

    def get_camera_position_m(self) -> tuple[float, float]:
        """Return the (x, z) of the center camera."""
        return self.get_point_ahead_m(self.profile.camera_ahead_m)

    def offset_about_camera(self, yaw_rad: float, right_m: float = 0.0) -> BicycleModel:
        """Return a car with zero curvature whose camera is shifted by `right_m` and rotated by `yaw_rad`."""
        x_m, z_m = self.get_camera_position_m()
        heading_rad = self.heading_rad + yaw_rad
        x_m += right_m * math.cos(self.heading_rad) - self.profile.camera_ahead_m * math.sin(heading_rad)
        z_m -= right_m * math.sin(self.heading_rad) + self.profile.camera_ahead_m * math.cos(heading_rad)
        return BicycleModel(x_m, z_m, heading_rad, self.speed_mps, profile=self.profile)

    def get_point_ahead_m(self, distance_m: float) -> tuple[float, float]:
        return self.x_m + distance_m * math.sin(self.heading_rad), self.z_m + distance_m * math.cos(self.heading_rad)
