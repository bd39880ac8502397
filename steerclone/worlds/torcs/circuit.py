"""A TORCS track as a `Road`, with the speed that each of its curves allows."""

import math

import numpy as np
from scipy.ndimage import gaussian_filter1d

from steerclone.core import geometry
from steerclone.core.arrays import FloatArray, RecordArray
from steerclone.core.vehicle import BicycleModel
from steerclone.worlds.maps.road import Road
from steerclone.worlds.torcs.bridge import CarState, Placement

MAX_LATERAL_ACCELERATION_MPS2 = 7.0  # under half of the tires' grip on asphalt, which leaves room for errors
MAX_DECELERATION_MPS2 = 4.0
CURVATURE_SMOOTHING_M = 3.0  # TORCS joins arcs and straights without a transition
LOOKAHEAD_S = 0.7
MIN_LOOKAHEAD_M = 9.0
CENTER_OF_MASS_HEIGHT_M = 0.34  # of a car at rest
CENTER_OF_MASS_AHEAD_M = 1.4  # of the rear axle, which is the reference point of a `BicycleModel`


class TorcsCircuit:
    """Converts between TORCS's axes and this package's, in one direction of travel."""

    def __init__(self, track_samples: RecordArray, *, is_reversed: bool) -> None:
        x_m, z_m, left_height_m, right_height_m, width_m, friction = (
            track_samples[name].astype(float)
            for name in ("x_m", "y_m", "left_height_m", "right_height_m", "width_m", "friction")
        )
        height_m = (left_height_m + right_height_m) / 2
        bank = (right_height_m - left_height_m) / width_m
        road = Road(x_m, z_m, height_m, bank, width_m / 2, verge_m=0.0, lane_count=1, lookahead_m=MIN_LOOKAHEAD_M)
        self.road = road.reverse_direction() if is_reversed else road
        self._direction = -1 if is_reversed else 1
        grip = np.minimum(friction, 1.0)[self._direction * np.arange(len(friction))]
        self._speed_limits_mps = compute_speed_limits_mps(self.road, grip).tolist()

    def get_speed_limit_mps(self, station_m: float) -> float:
        """Return the highest speed at `station_m` from which the car can brake for every curve ahead."""
        return self._speed_limits_mps[int(station_m / self.road.sample_spacing_m) % len(self._speed_limits_mps)]

    def get_lookahead_m(self, station_m: float, cruise_speed_mps: float) -> float:
        """It follows the road's speed and not the car's, so that a steering label is a function of the frame."""
        return max(LOOKAHEAD_S * min(cruise_speed_mps, self.get_speed_limit_mps(station_m)), MIN_LOOKAHEAD_M)

    def make_placement(self, station_m: float, right_m: float, yaw_rad: float, speed_mps: float) -> Placement:
        """Return the placement that puts the rear axle at `station_m`, with the wheels on the road."""
        station_m += CENTER_OF_MASS_AHEAD_M
        point = self.road.get_point(station_m)
        behind, ahead = self.road.get_point(station_m - 1), self.road.get_point(station_m + 1)
        grade = (ahead.height_m - behind.height_m + right_m * (ahead.bank - behind.bank)) / 2
        forward_slope = grade * math.cos(yaw_rad) + point.bank * math.sin(yaw_rad)
        right_slope = point.bank * math.cos(yaw_rad) - grade * math.sin(yaw_rad)
        height_m = point.height_m + right_m * point.bank + CENTER_OF_MASS_HEIGHT_M
        return Placement(
            station_m=(self._direction * station_m) % self.road.length_m,
            position_m=(*point.get_offset_position_m(right_m), height_m),
            roll_rad=-math.atan(right_slope),
            pitch_rad=-math.atan(forward_slope),
            yaw_rad=geometry.wrap_angle(math.pi / 2 - point.heading_rad - yaw_rad),
            speed_mps=speed_mps,
        )


def convert_car_state(state: CarState) -> BicycleModel:
    heading_rad = math.pi / 2 - state.yaw_rad
    x_m = state.x_m - CENTER_OF_MASS_AHEAD_M * math.sin(heading_rad)
    z_m = state.y_m - CENTER_OF_MASS_AHEAD_M * math.cos(heading_rad)
    return BicycleModel(x_m, z_m, heading_rad, state.speed_mps)


def compute_speed_limits_mps(road: Road, grip: FloatArray) -> FloatArray:
    """Return the speed limit at each sample of `road`. `grip` scales the accelerations there, and is at most 1."""
    spacing_m = road.sample_spacing_m
    turns_rad = geometry.wrap_angle(np.roll(road.heading_rad, -1) - road.heading_rad)
    curvatures_per_m = gaussian_filter1d(turns_rad / spacing_m, CURVATURE_SMOOTHING_M / spacing_m, mode="wrap")
    curve_limits_m2ps2 = grip * MAX_LATERAL_ACCELERATION_MPS2 / np.maximum(np.abs(curvatures_per_m), 1e-4)
    # Braking removes 2 * deceleration * distance from the squared speed. Two laps let a curve reach past the start.
    braking_m2ps2 = np.cumsum(np.tile(2 * MAX_DECELERATION_MPS2 * grip * spacing_m, 2))
    min_ahead_m2ps2 = np.minimum.accumulate((np.tile(curve_limits_m2ps2, 2) + braking_m2ps2)[::-1])[::-1]
    return np.sqrt(min_ahead_m2ps2 - braking_m2ps2)[: len(grip)]
