"""Converts an `Action`, which is for Unity's car, to the steering, pedals and gear of a TORCS car."""

import math
from typing import NamedTuple

from steerclone.core.geometry import CONTROL_STEP_S, compute_curvature
from steerclone.core.types import Action
from steerclone.core.vehicle import compute_throttle_response_mps2
from steerclone.worlds.torcs.bridge import Controls

SPEED_GAIN_PER_S = 4.0
MAX_SPEED_ERROR_MPS = 1.5  # bounds the reference speed, so that a blocked car builds up no demand
FULL_BRAKE_MPS2 = 25.0
COASTING_THROTTLE = 0.1  # cancels engine braking
STANDSTILL_BRAKE = 0.3
DOWNSHIFT_MARGIN_MPS = 2.0


class _Gear(NamedTuple):
    min_speed_mps: float
    full_throttle_mps2: float


_GEARS = (_Gear(0.0, 12.0), _Gear(11.0, 8.0), _Gear(26.0, 6.5), _Gear(38.0, 5.0))


class Drivetrain:
    """Makes the car accelerate as Unity's would, without its top speed or reverse gear.

    Every speed controller and trained throttle then works unchanged. The steering gets the same geometric curvature as
    in Unity, up to the car's smaller lock, and no compensation: tire slip and the steering's lag are TORCS's own.
    """

    def __init__(self, steering_lock_rad: float, wheelbase_m: float) -> None:
        self._steering_lock_rad = steering_lock_rad
        self._wheelbase_m = wheelbase_m
        self._reference_speed_mps = 0.0
        self._gear_index = 0

    def reset(self, speed_mps: float) -> None:
        self._reference_speed_mps = speed_mps

    def compute_controls(self, action: Action, speed_mps: float) -> Controls:
        """Call this once for each step of CONTROL_STEP_S, with an `action` from -1 to 1."""
        steering, throttle = action
        angle_rad = math.atan(compute_curvature(steering) * self._wheelbase_m)
        left_steering = min(max(-angle_rad / self._steering_lock_rad, -1.0), 1.0)

        acceleration_mps2 = compute_throttle_response_mps2(throttle, speed_mps)
        speed_error_mps = self._reference_speed_mps + acceleration_mps2 * CONTROL_STEP_S - speed_mps
        speed_error_mps = min(max(speed_error_mps, -MAX_SPEED_ERROR_MPS), MAX_SPEED_ERROR_MPS)
        self._reference_speed_mps = max(speed_mps + speed_error_mps, 0.0)
        if not self._reference_speed_mps:
            return Controls(left_steering, brake=STANDSTILL_BRAKE)

        self._shift_gear(speed_mps)
        demand_mps2 = acceleration_mps2 + SPEED_GAIN_PER_S * speed_error_mps
        pedal = COASTING_THROTTLE + demand_mps2 / _GEARS[self._gear_index].full_throttle_mps2
        if pedal >= 0:
            return Controls(left_steering, throttle=min(pedal, 1.0), gear=self._gear_index + 1)
        return Controls(left_steering, brake=-demand_mps2 / FULL_BRAKE_MPS2, gear=self._gear_index + 1)

    def _shift_gear(self, speed_mps: float) -> None:
        if self._gear_index + 1 < len(_GEARS) and speed_mps > _GEARS[self._gear_index + 1].min_speed_mps:
            self._gear_index += 1
        elif self._gear_index and speed_mps < _GEARS[self._gear_index].min_speed_mps - DOWNSHIFT_MARGIN_MPS:
            self._gear_index -= 1
