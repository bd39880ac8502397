"""A camera on a vehicle: how it scales what was chosen for Unity's, and how it differs from a model's."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from steerclone.core.camera import UNITY_CAMERA, CameraModel
from steerclone.core.geometry import FRAME_WIDTH
from steerclone.core.vehicle_profile import UNITY_VEHICLE, VehicleProfile
from steerclone.utils.schema import to_stored

# Each tolerance exceeds the difference between two calibrations of one camera.
MAX_VANISHING_POINT_SHIFT = 0.05  # of the frame's height or width
MAX_FOCAL_LENGTH_RATIO = 1.25
MAX_STEERING_GAIN_RATIO = 1.5


class _RigSource(Protocol):
    @property
    def camera(self) -> CameraModel | None: ...

    @property
    def vehicle(self) -> VehicleProfile | None: ...


@dataclass(frozen=True)
class Rig:
    """A camera on a vehicle. Each factor is 1 for Unity's, and where the part that it needs is unknown."""

    camera: CameraModel | None
    vehicle: VehicleProfile | None  #: never set without `camera`

    @classmethod
    def from_recording(cls, recording: _RigSource) -> Rig:
        return cls(recording.camera, recording.vehicle)

    @property
    def has_unity_camera(self) -> bool:
        """Whether the camera is the preset. It selects Unity's training recipe, even if the vehicle is overridden."""
        return self.camera == UNITY_CAMERA

    @property
    def scale(self) -> float:
        """The factor for a distance that was chosen for Unity's car."""
        return self.vehicle.scale if self.vehicle else 1.0

    @property
    def steering_trim(self) -> float:
        return self.vehicle.steering_trim if self.vehicle else 0.0

    @property
    def steering_factor(self) -> float:
        """The factor for a change of Unity's steering. It is negative if positive steering turns left."""
        if not self.vehicle:
            return 1.0
        return UNITY_VEHICLE.steering_gain_per_m / (self.vehicle.steering_gain_per_m * self.scale)

    @cached_property
    def relative_field_of_view(self) -> float:
        return self.camera.field_of_view_deg / UNITY_CAMERA.field_of_view_deg if self.camera else 1.0

    @property
    def relative_width(self) -> float:
        """The number of columns that show the scene, relative to Unity's."""
        camera = self.camera or UNITY_CAMERA
        return (camera.width - camera.left_margin_px - camera.right_margin_px) / FRAME_WIDTH

    def to_metadata(self) -> dict[str, Any]:
        """Return the `camera` and `vehicle` keys of a model file. A file without them has Unity's."""
        if self == UNITY_RIG:
            return {}
        return {
            "camera": to_stored(self.camera) if self.camera else None,
            "vehicle": to_stored(self.vehicle) if self.vehicle else None,
        }

    def list_differences(self, model_rig: Rig) -> list[str]:
        """Return a clause for each difference from the rig that a model was trained for. Unknown parts have none."""
        if not self.camera or not model_rig.camera:
            return []
        differences = list(_list_camera_differences(model_rig.camera, self.camera))
        gain_ratio = self.compute_gain_ratio(model_rig)
        if gain_ratio < 0:
            differences.append("the sign of the steering is opposite")
        elif exceeds_ratio(gain_ratio, MAX_STEERING_GAIN_RATIO):
            differences.append(f"the steering gain is {gain_ratio:.2g} times the model's")
        return differences

    def compute_gain_ratio(self, reference: Rig) -> float:
        """Return the signed steering gain relative to that of `reference`, or 1 if either is unknown."""
        if not (self.camera and self.vehicle and reference.camera and reference.vehicle):
            return 1.0
        # The turn for each camera height traveled does not depend on whether that height is measured or assumed.
        reference_gain = reference.vehicle.steering_gain_per_m * reference.camera.height_m
        return self.vehicle.steering_gain_per_m * self.camera.height_m / reference_gain


UNITY_RIG = Rig(UNITY_CAMERA, UNITY_VEHICLE)


def _list_camera_differences(model_camera: CameraModel, camera: CameraModel) -> Iterator[str]:
    model_column, model_row = model_camera.vanishing_point
    column, row = camera.vanishing_point
    if abs(row - model_row) > MAX_VANISHING_POINT_SHIFT * camera.height:
        yield f"the horizon is at row {row:.0f}, not {model_row:.0f}"
    if abs(column - model_column) > MAX_VANISHING_POINT_SHIFT * camera.width:
        yield f"the vanishing point is at column {column:.0f}, not {model_column:.0f}"
    focal_ratios = (camera.focal_x_px / model_camera.focal_x_px, camera.focal_y_px / model_camera.focal_y_px)
    if any(exceeds_ratio(ratio, MAX_FOCAL_LENGTH_RATIO) for ratio in focal_ratios):
        yield (
            f"the focal lengths are {camera.focal_x_px:.0f} and {camera.focal_y_px:.0f} pixels, "
            f"not {model_camera.focal_x_px:.0f} and {model_camera.focal_y_px:.0f}"
        )


def exceeds_ratio(ratio: float, max_ratio: float) -> bool:
    """Whether `ratio` is outside 1 / `max_ratio` to `max_ratio`, as every negative one is."""
    return not 1 / max_ratio <= ratio <= max_ratio
