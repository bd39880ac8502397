"""The camera as a vector for the optimizer: deviations from the default values, in standard deviations of the prior."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from steerclone.core.arrays import FloatArray
from steerclone.core.camera import CameraModel
from steerclone.datasets.calibration.camera_file import get_camera_values

#: As they are named in a camera file
PARAMETER_NAMES = (
    "focal_x_px",  # in the vector, its logarithm
    "focal_y_px",  # in the vector, the logarithm of the pixels' aspect ratio
    "principal_column",
    "principal_row",
    "distortion",
    "vanishing_column",
    "horizon_row",
    "roll_deg",
)
ASPECT_RATIO_INDEX = PARAMETER_NAMES.index("focal_y_px")
DEFAULT_FOCAL_RATIO = 0.6  #: to the frame's longer side, for a field of view of 80 degrees


@dataclass(frozen=True)
class CameraParameterization:
    """Converts between cameras and parameter vectors. The zero vector is a level pinhole camera.

    Attributes:
        frame_shape: That of the full-size frames.
        fixed_values: Parameters that are known, by name. Their elements of the vector have no effect.
        fixed_aspect_ratio: `focal_y_px / focal_x_px`, if it is known.
    """

    frame_shape: tuple[int, ...]
    fixed_values: Mapping[str, float]
    fixed_aspect_ratio: float | None = None

    @property
    def default_focal_px(self) -> float:
        return DEFAULT_FOCAL_RATIO * max(self.frame_shape[:2])

    @property
    def is_fixed(self) -> list[bool]:
        """Whether each element of the vector has no effect."""
        is_fixed = [name in self.fixed_values for name in PARAMETER_NAMES]
        is_fixed[ASPECT_RATIO_INDEX] |= self.fixed_aspect_ratio is not None
        return is_fixed

    def encode_camera(self, camera: CameraModel) -> FloatArray:
        values = get_camera_values(camera)
        deviations = np.array([values[name] for name in PARAMETER_NAMES]) - self._defaults
        deviations[:2] = np.log([camera.focal_x_px / self.default_focal_px, camera.focal_y_px / camera.focal_x_px])
        return deviations / self._prior_stds

    def decode_values(self, parameters: FloatArray) -> dict[str, float]:
        """Return the value of each of PARAMETER_NAMES."""
        deviations = parameters * self._prior_stds
        values = self._defaults + deviations
        values[0] = self.fixed_values.get("focal_x_px", self.default_focal_px * np.exp(deviations[0]))
        values[1] = values[0] * (self.fixed_aspect_ratio or np.exp(deviations[ASPECT_RATIO_INDEX]))
        named_values = zip(PARAMETER_NAMES, values.tolist(), strict=True)
        return {name: self.fixed_values.get(name, value) for name, value in named_values}

    def decode_camera(self, parameters: FloatArray) -> CameraModel:
        return build_camera(self.frame_shape, self.decode_values(parameters))

    @property
    def _defaults(self) -> FloatArray:
        height, width = self.frame_shape[:2]
        center = ((width - 1) / 2, (height - 1) / 2)
        return np.array([self.default_focal_px, self.default_focal_px, *center, 0.0, *center, 0.0])

    @property
    def _prior_stds(self) -> FloatArray:
        height, width = self.frame_shape[:2]
        return np.array([0.5, 0.15, 0.02 * width, 0.05 * height, 0.2, 0.1 * width, 0.3 * height, 3.0])


def build_camera(frame_shape: tuple[int, ...], values: Mapping[str, float]) -> CameraModel:
    """Return the camera that has a value for each of PARAMETER_NAMES, and no hood or margins."""
    camera = CameraModel(
        width=frame_shape[1],
        height=frame_shape[0],
        hood_row=frame_shape[0],
        roll_rad=float(np.radians(values["roll_deg"])),
        focal_x_px=values["focal_x_px"],
        focal_y_px=values["focal_y_px"],
        principal_column=values["principal_column"],
        principal_row=values["principal_row"],
        distortion=values["distortion"],
    )
    return camera.aim_at_vanishing_point(values["vanishing_column"], values["horizon_row"])
