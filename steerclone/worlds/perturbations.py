"""Poses near the expert's that a trained policy might reach by mistake. Demonstrations are rendered from them."""

import math
from dataclasses import replace

import numpy as np

from steerclone.core.vehicle import BicycleModel
from steerclone.worlds.environment import SimulatorEnv

STEERING_LAG_PROBABILITY = 0.3
MAX_STEERING_LAG_M = 7.0
LARGE_PERTURBATION_PROBABILITY = 0.15
MAX_HIGHWAY_SHIFT_M = 1.2  # a third of a lane; more would make the target lane ambiguous in a single frame
#: The expert always stops at the same distance, so only these poses show a pedestrian at the bumper or a late stop.
LONGITUDINAL_SHIFT_PROBABILITY = 0.4
LONGITUDINAL_SHIFT_RANGE_M = (-2.0, 4.5)
#: To the actor ahead, and to a stop line, beyond which the label would be to drive on through a red light
MIN_CLEARANCE_M = 0.3


class PosePerturber:
    """Call `record_pose` at every step, and `sample_perturbation` before the first `perturb_pose`."""

    def __init__(self, env: SimulatorEnv, rng: np.random.Generator) -> None:
        self._env = env
        self._rng = rng
        self._cars_by_station: dict[int, BicycleModel] = {}  # the first pose at each meter of the route

    def record_pose(self) -> None:
        self._cars_by_station.setdefault(round(self._env.station_m), replace(self._env.car))

    def sample_perturbation(self) -> None:
        rng = self._rng
        self._steering_lag_m = rng.uniform(1, MAX_STEERING_LAG_M) if rng.random() < STEERING_LAG_PROBABILITY else 0.0
        self._ahead_m = 0.0
        if self._env.lane_change_scheduler:
            self._yaw_rad = rng.normal(0, 0.05)
            self._right_m = np.clip(rng.normal(0, 0.65), -MAX_HIGHWAY_SHIFT_M, MAX_HIGHWAY_SHIFT_M)
            return
        scale = 2.0 if rng.random() < LARGE_PERTURBATION_PROBABILITY else 1.0
        self._yaw_rad = scale * rng.normal(0, 0.07)
        self._right_m = scale * np.clip(rng.normal(0, 0.4), -0.8, 0.8)
        if not self._steering_lag_m and rng.random() < LONGITUDINAL_SHIFT_PROBABILITY:
            self._ahead_m = rng.uniform(*LONGITUDINAL_SHIFT_RANGE_M)

    def perturb_pose(self) -> BicycleModel:
        """Return the ego vehicle's current pose with the last sampled perturbation."""
        env = self._env
        car = env.car
        past_car = self._cars_by_station.get(round(env.station_m - self._steering_lag_m))
        if self._steering_lag_m and past_car:  # the car has driven straight on, where the expert steered
            car = _move_ahead(past_car, math.hypot(car.x_m - past_car.x_m, car.z_m - past_car.z_m))
        elif self._ahead_m and env.traffic:
            car = _move_ahead(
                car, min(self._ahead_m, max(env.traffic.compute_ego_clearance_m() - MIN_CLEARANCE_M, 0.0))
            )
        return car.offset_about_camera(self._yaw_rad, self._right_m)


def _move_ahead(car: BicycleModel, distance_m: float) -> BicycleModel:
    return BicycleModel(*car.get_point_ahead_m(distance_m), car.heading_rad)
