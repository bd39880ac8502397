"""Fits the vehicle's gain, trim, lag and understeer to the yaw that the images show."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from steerclone.core.arrays import FloatArray, IntArray
from steerclone.core.vehicle_profile import VehicleProfile
from steerclone.datasets.calibration.footage import Footage

LAGS_S = np.arange(-50, 81) / 100
UNDERSTEERS_S2_PER_M2 = np.arange(0, 51) / 10_000
MAX_TRIM = 0.5
MIN_EXPLAINED_FRACTION = 0.4  #: of the variance of the yaw, by the steering
#: Of the unexplained variance. At a constant speed, any understeer fits as well as none, with another gain.
MIN_UNDERSTEER_IMPROVEMENT = 0.03

_LINEAR_PROFILE = VehicleProfile(steering_gain_per_m=1.0)
_MIN_SAMPLE_COUNT = 5
_REWEIGHTING_COUNT = 5


@dataclass(frozen=True)
class YawSamples:
    """The yaw between pairs of rows. Each array has the shape (window_count,)."""

    first_rows: IntArray
    last_rows: IntArray
    yaw_rad: FloatArray


@dataclass(frozen=True)
class SteeringFit:
    vehicle: VehicleProfile
    explained_fraction: float  #: of the variance of the yaw, with outliers weighted down

    @property
    def explains_yaw(self) -> bool:
        """Whether `explained_fraction` is high enough for `vehicle` to be used."""
        return self.explained_fraction >= MIN_EXPLAINED_FRACTION


def fit_steering_response(
    footage: Footage, samples: YawSamples, speed_mps: FloatArray, fixed_values: Mapping[str, float]
) -> SteeringFit:
    """Search the lag and the understeer, and solve for the gain and the trim by robust least squares.

    Args:
        footage: The logged steering and its times.
        samples: The observed yaw.
        speed_mps: (row_count,) speed.
        fixed_values: Fields of `VehicleProfile` that are known. They replace the fitted ones.
    """
    if len(samples.yaw_rad) < _MIN_SAMPLE_COUNT:
        return SteeringFit(replace(_LINEAR_PROFILE, **fixed_values), explained_fraction=0.0)

    def fit_at(lag_s: float, understeer: float) -> SteeringFit:
        return _fit_gain(footage, samples, speed_mps, lag_s, understeer)

    def get_score(fit: SteeringFit) -> float:
        return fit.explained_fraction

    understeer = fixed_values.get("understeer_s2_per_m2", 0.0)
    lags_s = [fixed_values["steering_lag_s"]] if "steering_lag_s" in fixed_values else LAGS_S.tolist()
    best = max((fit_at(lag_s, understeer) for lag_s in lags_s), key=get_score)
    # Only a logged speed is accurate enough: errors in a measured one would look like understeer.
    if footage.has_speed and "understeer_s2_per_m2" not in fixed_values:
        lag_s = best.vehicle.steering_lag_s
        fit = max((fit_at(lag_s, understeer) for understeer in UNDERSTEERS_S2_PER_M2.tolist()), key=get_score)
        if get_score(fit) - get_score(best) > MIN_UNDERSTEER_IMPROVEMENT * (1 - get_score(best)):
            best = fit
    return replace(best, vehicle=replace(best.vehicle, **fixed_values))


def integrate_windows(footage: Footage, samples: YawSamples, rates: FloatArray) -> FloatArray:
    """Return the integral over time of (row_count,) `rates` in each window."""
    integral = np.concatenate([[0], np.cumsum(np.diff(footage.time_s) * (rates[1:] + rates[:-1]) / 2)])
    return integral[samples.last_rows] - integral[samples.first_rows]


def predict_yaw_rates(footage: Footage, vehicle: VehicleProfile, speed_mps: FloatArray) -> FloatArray:
    """Return each row's yaw rate in rad/s."""
    steering = np.interp(footage.time_s - vehicle.steering_lag_s, footage.time_s, footage.steering)
    return speed_mps * vehicle.compute_curvature(steering, speed_mps)


def _fit_gain(
    footage: Footage, samples: YawSamples, speed_mps: FloatArray, lag_s: float, understeer: float
) -> SteeringFit:
    profile = replace(_LINEAR_PROFILE, steering_lag_s=lag_s, understeer_s2_per_m2=understeer)
    rates = (predict_yaw_rates(footage, profile, speed_mps), speed_mps / (1 + understeer * speed_mps**2))
    design = np.column_stack([integrate_windows(footage, samples, rate) for rate in rates])
    yaw_rad = samples.yaw_rad
    outlier_scale_rad = 0.5 * yaw_rad.std() + 1e-9
    weights = np.ones(len(yaw_rad))
    for _ in range(_REWEIGHTING_COUNT):
        coefficients = np.linalg.lstsq(design * weights[:, None], yaw_rad * weights)[0]
        errors = (design @ coefficients - yaw_rad) / outlier_scale_rad
        weights = 1 / np.sqrt(1 + errors**2)
    gain, bias = coefficients.tolist()
    deviations = (yaw_rad - yaw_rad.mean()) / outlier_scale_rad
    explained_fraction = 1 - np.log1p(errors**2).sum() / (np.log1p(deviations**2).sum() + 1e-9)
    trim = -bias / gain if gain else np.inf
    if abs(trim) > MAX_TRIM:
        return SteeringFit(profile, 0.0)
    return SteeringFit(replace(profile, steering_gain_per_m=gain, steering_trim=trim), float(explained_fraction))
