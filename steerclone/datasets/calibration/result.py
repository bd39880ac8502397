"""The result of calibration."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np

from steerclone.core.arrays import FloatArray
from steerclone.core.camera import CameraModel
from steerclone.core.vehicle_profile import VehicleProfile
from steerclone.utils.schema import read_stored_fields, to_stored

MIN_CONFIDENCE = 0.5


class CalibrationSource(StrEnum):
    PRESET = "preset"  #: Unity's camera and car
    EDITED_PRESET = "edited_preset"  #: Unity's, except for the values in a camera file
    MOTION = "motion"  #: measured from the images
    FILE = "file"  #: measured, except for the values in a camera file


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """A recording's camera and vehicle. A part that is not known with confidence is None, and `problem` says why."""

    source: CalibrationSource
    camera: CameraModel | None = None
    vehicle: VehicleProfile | None = None  #: never set without `camera`
    #: (row_count,) signed speed from the images. It is None if the log has the speed, or if there is a `problem`.
    speed_mps: FloatArray | None = field(default=None, repr=False, compare=False)
    #: The score of the weakest check, from 0 to 1. A check fails below MIN_CONFIDENCE. It is not a probability.
    confidence: float = 1.0
    problem: str | None = None  #: a clause, such as "the images have too few features to track"

    @property
    def is_preset(self) -> bool:
        """Whether the recording is taken to be Unity's, even if a camera file overrides some values."""
        return self.source in (CalibrationSource.PRESET, CalibrationSource.EDITED_PRESET)

    @classmethod
    def from_json(cls, stored: dict[str, Any], speed_mps: FloatArray | None) -> Calibration:
        camera, vehicle = stored["camera"], stored["vehicle"]
        return cls(
            source=CalibrationSource(stored["source"]),
            camera=camera and CameraModel(**read_stored_fields(CameraModel, camera)),
            vehicle=vehicle and VehicleProfile(**read_stored_fields(VehicleProfile, vehicle)),
            speed_mps=speed_mps,
            confidence=stored["confidence"],
            problem=stored["problem"],
        )

    def to_json(self) -> dict[str, Any]:
        """Return everything but the speed."""
        camera = self.camera
        return {
            "source": self.source.value,
            "confidence": self.confidence,
            "problem": self.problem,
            "camera": camera
            and to_stored(camera) | dict(zip(("vanishing_column", "horizon_row"), camera.vanishing_point, strict=True)),
            "vehicle": self.vehicle and to_stored(self.vehicle),
        }

    def format_summary(self) -> str:
        """Return a few sentences for the user."""
        if self.is_preset:
            return self._format_preset_summary()
        camera = self.camera
        if not camera:
            return f"The camera is not calibrated, because {self.problem}."
        origin = "the images" if self.source == CalibrationSource.MOTION else "the camera file and the images"
        confidence = f" (confidence {self.confidence:.2f})" if not self.problem else ""
        text = (
            f"Calibrated from {origin}{confidence}: horizon at row {camera.horizon_row:.0f} of {camera.height}, "
            f"{camera.field_of_view_deg:.0f} degrees wide, distortion {camera.distortion:.2f}"
        )
        if not self.vehicle:
            return f"{text}. The steering is not calibrated, because {self.problem}."
        text = f"{text}; {_format_vehicle(self.vehicle, camera)}."
        return (
            f"{text} The images do not give the speed or the height, because {self.problem}." if self.problem else text
        )

    def _format_preset_summary(self) -> str:
        text = "Unity's camera and car" + (f" are assumed, because {self.problem}." if self.problem else ".")
        if self.source == CalibrationSource.EDITED_PRESET:
            text += " The camera file overrides some of their values."
        if self.camera and not self.camera.is_unity:
            text += " It changes the camera, so the side cameras are not used."
        return text


def _format_vehicle(vehicle: VehicleProfile, camera: CameraModel) -> str:
    radius_m = 1 / float(np.abs(vehicle.compute_curvature(1.0 + vehicle.steering_trim)))
    if camera.is_height_assumed:
        text = f"turning radius {radius_m / camera.height_m:.1f} camera heights"
    else:
        text = f"camera {camera.height_m:.2f} m high; turning radius {radius_m:.3g} m"
    text += f" at full lock, trim {vehicle.steering_trim:+.2f}, lag {vehicle.steering_lag_s:.2f} s"
    if vehicle.steering_gain_per_m < 0:
        text += "; positive steering turns LEFT"
    return text
