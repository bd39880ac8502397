"""The camera and the vehicle of an environment, and the units in which its distances are shown."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from steerclone.core.camera import UNITY_CAMERA, CameraModel
from steerclone.core.control import MAX_SPEED_MPH
from steerclone.core.geometry import MPS_PER_MPH
from steerclone.core.rig import Rig
from steerclone.core.types import Environment
from steerclone.core.vehicle_profile import UNITY_VEHICLE, VehicleProfile
from steerclone.utils.errors import UserError
from steerclone.utils.schema import Key, read_stored_fields, to_stored

INTERVENTION_OFFSET_M = 2.0  # in replay, for Unity's car
#: By the value of `CalibrationSource`
_SOURCE_DESCRIPTIONS = {
    "preset": "Unity's preset",
    "edited_preset": "Unity's preset and a camera file",
    "motion": "self-calibration",
    "file": "a camera file",
}


@dataclass(frozen=True, kw_only=True)
class EnvGeometry(Rig):
    """A rig of which both parts are known, with the origin of their values.

    If nothing measured the camera's height, meters are nominal, and the `format_` methods show camera heights.
    """

    camera: CameraModel
    vehicle: VehicleProfile
    source: Annotated[str, Key("source")] = "preset"  #: a value of `CalibrationSource`
    confidence: Annotated[float, Key("confidence")] = 1.0

    @property
    def is_unity(self) -> bool:
        return self.camera.is_unity and self.vehicle == UNITY_VEHICLE

    @property
    def intervention_offset_m(self) -> float:
        """The lateral offset from the path at which a replay resets the car."""
        return INTERVENTION_OFFSET_M * self.scale

    def validate_speed(self, speed_mph: float | None) -> None:
        """Raise UserError if `speed_mph` is above the top speed of Unity's car, and this is that car."""
        if speed_mph and speed_mph > MAX_SPEED_MPH and self.camera.is_unity:
            raise UserError(f"speed_mph={speed_mph:g} is above {MAX_SPEED_MPH:g}, the top speed of Unity's car.")

    def format_distance(self, distance_m: float, format_spec: str = ".0f") -> str:
        if self.camera.is_height_assumed:
            return f"{distance_m / self.camera.height_m:{format_spec}} camera heights"
        return f"{distance_m:{format_spec}} m"

    def format_route_length(self, length_km: float, format_spec: str = ".2f") -> str:
        """`format_spec` applies to kilometers. Routes of other cameras than Unity's may be too short for that unit."""
        if self.camera.is_height_assumed or (length_km < 1 and not self.camera.is_unity):
            return self.format_distance(1000 * length_km, ",.0f")
        return f"{length_km:{format_spec}} km"

    def format_speed(self, speed_mph: float) -> str:
        if self.camera.is_height_assumed:
            return f"{self.format_distance(speed_mph * MPS_PER_MPH, '.1f')}/s"
        return f"{speed_mph:.0f} mph"

    def format_summary(self) -> str:
        """Return sentences that state the geometry of a replay, and its units."""
        camera = self.camera
        origin = _SOURCE_DESCRIPTIONS[self.source]
        text = (
            f"The geometry is from {origin} (confidence {self.confidence:.2f}): {camera.width}x{camera.height} pixels, "
            f"horizon at row {camera.horizon_row:.0f}, field of view {camera.field_of_view_deg:.0f} degrees, "
            f"actuation lag {1000 * max(self.vehicle.steering_lag_s, 0):.0f} ms. An intervention is counted at "
            f"{self.format_distance(self.intervention_offset_m, '.2f')} from the recorded path."
        )
        if camera.is_height_assumed:
            text += (
                " No speed is logged, so distances are relative to the camera's height. "
                f"In JSON and CSV output, that height is a nominal {camera.height_m:g} m."
            )
        return text

    def to_json(self) -> dict[str, Any]:
        return {
            **to_stored(self),
            "scale": self.scale,
            "height_assumed": self.camera.is_height_assumed,
            "intervention_offset_m": self.intervention_offset_m,
            "camera": to_stored(self.camera),
            "vehicle": to_stored(self.vehicle),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> EnvGeometry:
        return cls(
            camera=CameraModel(**read_stored_fields(CameraModel, stored["camera"])),
            vehicle=VehicleProfile(**read_stored_fields(VehicleProfile, stored["vehicle"])),
            **read_stored_fields(cls, stored),
        )


UNITY_GEOMETRY = EnvGeometry(camera=UNITY_CAMERA, vehicle=UNITY_VEHICLE)


def get_env_geometry(env: Environment | None) -> EnvGeometry:
    """Return the `geometry` attribute of a replay. The simulators, and None for Unity itself, have the preset."""
    return getattr(env, "geometry", UNITY_GEOMETRY)
