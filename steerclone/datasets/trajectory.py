"""The trajectory that the demonstrator drove, from logged poses or integrated from logged speed and steering."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from steerclone.core import geometry
from steerclone.core.arrays import BoolArray, FloatArray, IntArray
from steerclone.core.vehicle import BicycleModel
from steerclone.core.vehicle_profile import VehicleProfile

#: Complex numbers north + east * 1j, whose angles are headings
type GroundVectors = npt.NDArray[np.complex128]

MOVING_MPH = 1.0  #: at or below this speed, the car counts as stationary
CURVATURE_WINDOW_M = 8.0  #: for Unity's car

_EXTRAPOLATION_M = 40.0  # longer than any lookahead distance
_EXTRAPOLATION_STEP_M = 0.5

_LAP_SAMPLE_SPACING_M = 2.0
_LAP_SEARCH_LENGTH_M = 8000.0
_MIN_LAP_SAMPLES = 75  # 150 m: the shortest lap, and the shortest overlap that is compared
_MAX_OVERLAP_SAMPLES = 300
_MAX_LAP_HEADING_ERROR_RAD = 1.5
_MIN_LAP_HEADING_STD_RAD = 0.2  # a straighter segment matches any other
_MAX_LAP_MISMATCH = 0.3  # std of the heading difference, relative to that of the heading


@dataclass(frozen=True)
class Trajectory:
    """One pose for each row of a contiguous forward segment. Position drifts over a lap, but not over 20 m.

    Every array has the shape (row_count,).
    """

    rows: IntArray  #: indices into the recording's table
    distance_m: FloatArray  #: the station of each row, from the first
    x_m: FloatArray
    z_m: FloatArray
    heading_rad: FloatArray  #: unwrapped

    @classmethod
    def from_controls(
        cls, rows: IntArray, time_s: FloatArray, steering: FloatArray, speed_mph: FloatArray, profile: VehicleProfile
    ) -> Trajectory:
        """Integrate the bicycle model from the origin. Each array has one value for each of `rows`."""
        if profile.steering_lag_s:
            steering = np.interp(time_s - profile.steering_lag_s, time_s, steering)
        steps_s = np.diff(time_s)
        speeds_mps = _compute_midpoints(speed_mph) * geometry.MPS_PER_MPH
        steps = np.column_stack([steps_s, speeds_mps, _compute_midpoints(steering)])
        vehicle = BicycleModel(curvature_per_m=float(profile.compute_curvature(steering[0])), profile=profile)
        poses = [(0.0, 0.0, 0.0)]
        for step_s, speed_mps, step_steering in steps.tolist():
            vehicle.speed_mps = speed_mps
            vehicle.integrate_pose(step_steering, step_s)
            poses.append((vehicle.x_m, vehicle.z_m, vehicle.heading_rad))
        distance_m = np.concatenate([[0], np.cumsum(steps_s * speeds_mps)])
        return cls(rows, distance_m, *np.array(poses).T)

    @classmethod
    def from_poses(cls, rows: IntArray, x_m: FloatArray, z_m: FloatArray, heading_rad: FloatArray) -> Trajectory:
        distance_m = np.concatenate([[0], np.cumsum(np.hypot(np.diff(x_m), np.diff(z_m)))])
        return cls(rows, distance_m, x_m, z_m, np.unwrap(heading_rad))

    @classmethod
    def from_headings(
        cls, rows: IntArray, time_s: FloatArray, heading_rad: FloatArray, speed_mph: FloatArray
    ) -> Trajectory:
        """Integrate the speed along measured headings, from the origin."""
        position_m = integrate_velocity(time_s, speed_mph * geometry.MPS_PER_MPH * np.exp(1j * heading_rad))
        return cls.from_poses(rows, position_m.imag, position_m.real, heading_rad)

    @property
    def length_m(self) -> float:
        return float(self.distance_m[-1])

    def interpolate_heading(self, stations_m: FloatArray) -> FloatArray:
        return np.interp(stations_m, self.distance_m, self.heading_rad)

    def compute_mean_curvature(self, stations_m: FloatArray, window_m: float = CURVATURE_WINDOW_M) -> FloatArray:
        """Return the mean curvature (1/m) in a window around each station, which smooths out single key presses."""
        start_m = np.clip(stations_m - window_m / 2, 0, self.length_m)
        end_m = np.clip(stations_m + window_m / 2, 0, self.length_m)
        heading_change_rad = self.interpolate_heading(end_m) - self.interpolate_heading(start_m)
        return heading_change_rad / np.maximum(end_m - start_m, 1e-6)

    def compute_lookahead_points(self, lookahead_m: float | FloatArray) -> FloatArray:
        """Return the car's position `lookahead_m` after each row. Past the end, the final curvature is extrapolated.

        Returns:
            (row_count, 2) meters (right, ahead), in the vehicle frame of each row.
        """
        extra_m = np.arange(_EXTRAPOLATION_STEP_M, _EXTRAPOLATION_M, _EXTRAPOLATION_STEP_M)
        final_curvature = self.compute_mean_curvature(self.distance_m[-1:])
        extra_headings_rad = self.heading_rad[-1] + final_curvature * (extra_m - _EXTRAPOLATION_STEP_M / 2)
        extra_x_m = self.x_m[-1] + _EXTRAPOLATION_STEP_M * np.cumsum(np.sin(extra_headings_rad))
        extra_z_m = self.z_m[-1] + _EXTRAPOLATION_STEP_M * np.cumsum(np.cos(extra_headings_rad))

        stations_m = np.concatenate([self.distance_m, self.length_m + extra_m])
        target_stations_m = self.distance_m + lookahead_m
        east_m = np.interp(target_stations_m, stations_m, np.concatenate([self.x_m, extra_x_m])) - self.x_m
        north_m = np.interp(target_stations_m, stations_m, np.concatenate([self.z_m, extra_z_m])) - self.z_m
        return np.column_stack(geometry.transform_to_vehicle_frame(self.heading_rad, east_m, north_m))

    def estimate_lap_length_m(self, scale: float = 1.0) -> float | None:
        """Return the distance after which the heading profile repeats, or None if it never does.

        The distance limits of the search are multiplied by `scale`, which is that of the vehicle.
        """
        spacing_m = scale * _LAP_SAMPLE_SPACING_M
        stations_m = np.arange(0, min(self.length_m, scale * _LAP_SEARCH_LENGTH_M), spacing_m)
        headings_rad = self.interpolate_heading(stations_m)
        mismatches = np.ones(len(headings_rad))
        for shift in range(_MIN_LAP_SAMPLES, len(headings_rad) - _MIN_LAP_SAMPLES):
            shifted_rad = headings_rad[shift : shift + _MAX_OVERLAP_SAMPLES]
            differences_rad = shifted_rad - headings_rad[: len(shifted_rad)]
            # A lap is a whole number of revolutions: one, or zero on a figure eight.
            is_whole_revolution = abs(geometry.wrap_angle(differences_rad.mean())) < _MAX_LAP_HEADING_ERROR_RAD
            if is_whole_revolution and shifted_rad.std() > _MIN_LAP_HEADING_STD_RAD:
                mismatches[shift] = differences_rad.std() / shifted_rad.std()
        matching_shifts = np.flatnonzero(mismatches < _MAX_LAP_MISMATCH)
        if not len(matching_shifts):
            return None
        return float(mismatches[: matching_shifts[0] + _MIN_LAP_SAMPLES].argmin() * spacing_m)


def integrate_velocity(time_s: FloatArray, velocity_mps: GroundVectors) -> GroundVectors:
    """Return the displacement in meters from the first row to each row."""
    return np.concatenate([[0], np.cumsum(np.diff(time_s) * (velocity_mps[1:] + velocity_mps[:-1]) / 2)])


def detect_reversing(speed_mph: FloatArray, throttle: FloatArray, brake: FloatArray) -> BoolArray:
    """Return a mask of the rows of one episode that were driven in reverse.

    The logged speed is unsigned, but a slow car that gains speed while the brake is applied is reversing.
    """
    is_reversing = np.zeros(len(speed_mph), bool)
    slowest_row = 0  # the latest local minimum of the speed
    for row in range(1, len(speed_mph)):
        if speed_mph[row] <= speed_mph[row - 1]:
            slowest_row = row
        if is_reversing[row - 1]:
            is_accelerating = throttle[row - 1] > 0 and throttle[row] > 0 and speed_mph[row] > speed_mph[row - 1]
            is_reversing[row] = (speed_mph[row] > MOVING_MPH or brake[row] > 0) and not is_accelerating
        elif brake[row] > 0 and speed_mph[slowest_row] < MOVING_MPH < speed_mph[row]:
            is_reversing[slowest_row : row + 1] = brake[slowest_row + 1 : row + 1].all()
    return is_reversing


def _compute_midpoints(values: FloatArray) -> FloatArray:
    return (values[1:] + values[:-1]) / 2
