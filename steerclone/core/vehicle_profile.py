"""A vehicle's size and its response to steering, as data."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from steerclone.core import geometry
from steerclone.core.arrays import FloatArray
from steerclone.utils.schema import Key

_UNITY_GAIN_PER_M = float(np.radians(geometry.MAX_STEERING_ANGLE_DEG)) / geometry.WHEELBASE_M
_UNITY_WIDTH_M = 2 * geometry.HALF_WIDTH_M


@dataclass(frozen=True, kw_only=True)
class VehicleProfile:
    """Steering is in the log's own units, from -1 to 1, so that a model's output can be sent back to the same car."""

    #: The curvature for each unit of steering, near the center. It is negative if positive steering turns left.
    steering_gain_per_m: Annotated[float, Key("steering_gain_per_m")]
    steering_trim: Annotated[float, Key("steering_trim")] = 0.0  #: the steering that drives straight
    #: From a row's steering to its effect in the images. It is negative if the log is later than the images.
    steering_lag_s: Annotated[float, Key("steering_lag_s")] = 0.0
    #: The time constant of a further, first-order lag, for each m/s of speed
    response_s_per_mps: Annotated[float, Key("response_s_per_mps")] = 0.0
    understeer_s2_per_m2: Annotated[float, Key("understeer_s2_per_m2")] = 0.0  #: curvature falls by 1 + this * speed²
    width_m: Annotated[float, Key("width_m")] = _UNITY_WIDTH_M
    #: From the point that has no lateral slip to the camera, which therefore moves toward the inside of a curve
    camera_ahead_m: Annotated[float, Key("camera_ahead_m")] = geometry.CAMERA_AHEAD_M

    @property
    def scale(self) -> float:
        """The size relative to Unity's car. It multiplies every distance and speed that was chosen for that car."""
        return self.width_m / _UNITY_WIDTH_M

    def compute_curvature[Scalars: (float, FloatArray)](
        self, steering: Scalars, speed_mps: Scalars | float = 0.0
    ) -> Scalars:
        """Return the steady-state curvature of the path in 1/m, right positive."""
        return geometry.compute_curvature(steering - self.steering_trim) * self._compute_relative_gain(speed_mps)

    def compute_steering[Scalars: (float, FloatArray)](
        self, curvature_per_m: Scalars, speed_mps: Scalars | float = 0.0
    ) -> Scalars:
        """The inverse of `compute_curvature`, clipped to the range -1 to 1."""
        steering = geometry.compute_steering(curvature_per_m / self._compute_relative_gain(speed_mps))
        return np.clip(steering + self.steering_trim, -1.0, 1.0)

    def _compute_relative_gain(self, speed_mps: FloatArray | float) -> Any:
        """The result has the type of `speed_mps`."""
        return self.steering_gain_per_m / _UNITY_GAIN_PER_M / (1 + self.understeer_s2_per_m2 * speed_mps**2)


#: The car of Udacity's simulator, and of the built-in one
UNITY_VEHICLE = VehicleProfile(steering_gain_per_m=_UNITY_GAIN_PER_M, response_s_per_mps=geometry.TURN_LAG_S_PER_MPS)
