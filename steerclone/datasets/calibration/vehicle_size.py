"""Estimates the car's width and the camera's position on it, neither of which is in view."""

import numpy as np

from steerclone.core import geometry
from steerclone.core.arrays import FloatArray
from steerclone.core.vehicle_profile import UNITY_VEHICLE
from steerclone.datasets.calibration.bundle_adjustment import CameraFit

MIN_FULL_SIZE_HEIGHT_M = 0.6  #: a lower camera is on a model car
MAX_CAMERA_AHEAD_HEIGHTS = 2.5
TURNING_QUANTILE = 0.7  #: of the yaw, above which a window shows the camera's position


def estimate_width_m(height_m: float) -> float:
    """Model cars have about the proportions of Unity's. A full-size car is as wide wherever its camera is."""
    scale = 1.0 if height_m >= MIN_FULL_SIZE_HEIGHT_M else height_m / geometry.CAMERA_HEIGHT_M
    return scale * UNITY_VEHICLE.width_m


def estimate_camera_ahead_m(fit: CameraFit, distances_m: FloatArray, height_m: float) -> float:
    """A camera that is ahead of the axle moves sideways by that distance for each radian of yaw."""
    yaw_rad = fit.samples.yaw_rad
    if not yaw_rad.any():
        return 0.0
    is_turning = np.abs(yaw_rad) >= np.quantile(np.abs(yaw_rad[yaw_rad != 0]), TURNING_QUANTILE)
    lateral_m = distances_m * (fit.azimuth_rad - yaw_rad / 2)
    ahead_m = np.median(lateral_m[is_turning] / yaw_rad[is_turning])
    return float(np.clip(ahead_m, 0, MAX_CAMERA_AHEAD_HEIGHTS * height_m))
