"""A camera's lens and mounting, as data. `core.geometry` defines the axes and signs."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated

import numpy as np

from steerclone.core import geometry
from steerclone.core.arrays import FloatArray
from steerclone.utils.schema import Key

_MIN_RAY_DEPTH = 1e-6  # a ray behind the lens is projected far outside the frame


@dataclass(frozen=True, kw_only=True)
class CameraModel:
    """A forward-facing camera over flat ground. Pixel coordinates are (column, row), with (0, 0) at a pixel's center.

    The lens follows the division model (Fitzgibbon 2001): the pixel at (x, y) focal lengths from the principal point
    receives the ray (x, y, 1 + distortion * (x² + y²)). So 0 is a pinhole, and -1/3 is close to a fisheye.
    """

    width: Annotated[int, Key("width")]
    height: Annotated[int, Key("height")]
    focal_x_px: Annotated[float, Key("focal_x_px")]
    focal_y_px: Annotated[float, Key("focal_y_px")]
    principal_column: Annotated[float, Key("principal_column")]
    principal_row: Annotated[float, Key("principal_row")]
    distortion: Annotated[float, Key("distortion")] = 0.0  #: negative is barrel

    yaw_rad: Annotated[float, Key("yaw_rad")] = 0.0
    pitch_rad: Annotated[float, Key("pitch_rad")] = 0.0
    roll_rad: Annotated[float, Key("roll_rad")] = 0.0
    height_m: Annotated[float, Key("height_m")] = geometry.CAMERA_HEIGHT_M
    #: Nothing measured `height_m`, so every distance is in units of which the camera's height is `height_m`
    is_height_assumed: Annotated[bool, Key("height_assumed")] = False

    # The scene is visible only above `hood_row`, and between the margins. The other pixels move with the camera.
    hood_row: Annotated[int, Key("hood_row")]  #: the first row that shows the car, or `height`
    left_margin_px: Annotated[int, Key("left_margin_px")] = 0
    right_margin_px: Annotated[int, Key("right_margin_px")] = 0

    @property
    def frame_shape(self) -> tuple[int, int, int]:
        return self.height, self.width, 3

    @property
    def is_unity(self) -> bool:
        """Whether this is the preset. Only it has side cameras at known positions, and a hood that can be drawn."""
        return self == UNITY_CAMERA

    @cached_property
    def intrinsics(self) -> FloatArray:
        return np.array(
            [[self.focal_x_px, 0, self.principal_column], [0, self.focal_y_px, self.principal_row], [0, 0, 1]]
        )

    @cached_property
    def vanishing_point(self) -> tuple[float, float]:
        """The (column, row) of the direction in which the car drives. Its row is that of the horizon."""
        column, row = self.project_rays(np.array([0.0, 0.0, 1.0]) @ self.make_rotation()).tolist()
        return column, row

    @property
    def horizon_row(self) -> float:
        return self.vanishing_point[1]

    @property
    def field_of_view_deg(self) -> float:
        """Horizontal, between the margins."""
        columns = [self.left_margin_px - 0.5, self.width - self.right_margin_px - 0.5]
        rays = self.compute_rays(np.array([(column, self.principal_row) for column in columns]))
        return math.degrees(np.ptp(np.arctan2(rays[:, 0], rays[:, 2])))

    @property
    def nearest_ground_heights(self) -> float:
        """The distance of the nearest ground that is visible straight ahead, in camera heights. It is at least 0.5."""
        ray = self.make_rotation() @ self.compute_rays(np.array([self.vanishing_point[0], self.hood_row - 1]))
        return max(float(ray[2] / ray[1]), 0.5)

    def make_rotation(self, pitch_rad: float | FloatArray = 0.0, roll_rad: float | FloatArray = 0.0) -> FloatArray:
        """Return the rotation from the camera's axes to the car's. The arguments are added to the mounting angles."""
        return geometry.make_rotation(self.yaw_rad, self.pitch_rad + pitch_rad, self.roll_rad + roll_rad)

    def compute_rays(self, pixels: FloatArray) -> FloatArray:
        """Return the (..., 3) rays of (..., 2) pixels, in the camera's axes. They are not normalized."""
        x = (pixels[..., 0] - self.principal_column) / self.focal_x_px
        y = (pixels[..., 1] - self.principal_row) / self.focal_y_px
        return np.stack([x, y, 1 + self.distortion * (x**2 + y**2)], axis=-1)

    def project_rays(self, rays: FloatArray) -> FloatArray:
        """Return the (..., 2) pixels of (..., 3) rays in the camera's axes. It is the inverse of `compute_rays`."""
        x, y, z = np.moveaxis(rays, -1, 0)
        discriminant = np.maximum(z**2 - 4 * self.distortion * (x**2 + y**2), 0)
        depth = np.maximum((z + np.sqrt(discriminant)) / 2, _MIN_RAY_DEPTH)
        columns = self.principal_column + self.focal_x_px * x / depth
        rows = self.principal_row + self.focal_y_px * y / depth
        return np.stack([columns, rows], axis=-1)

    def project_ground_points(self, right_m: FloatArray, ahead_m: FloatArray) -> FloatArray:
        """Return the (..., 2) pixels of points on flat ground, which are given relative to the camera."""
        ground = np.stack(np.broadcast_arrays(right_m, self.height_m, ahead_m), axis=-1)
        return self.project_rays(ground @ self.make_rotation())

    def aim_at_vanishing_point(self, column: float, row: float) -> CameraModel:
        """Return a camera whose yaw and pitch put the direction of driving at this pixel."""
        ray = geometry.make_rotation(0.0, 0.0, self.roll_rad) @ self.compute_rays(np.array([column, row]))
        right, down, forward = ray.tolist()
        return replace(
            self, yaw_rad=math.atan2(-right, math.hypot(down, forward)), pitch_rad=math.atan2(-down, forward)
        )

    def resize(self, width: int, height: int) -> CameraModel:
        """Return the same camera for frames that are resized to `width` by `height`."""
        scale_x = width / self.width
        scale_y = height / self.height
        return replace(
            self,
            width=width,
            height=height,
            focal_x_px=scale_x * self.focal_x_px,
            focal_y_px=scale_y * self.focal_y_px,
            principal_column=scale_x * (self.principal_column + 0.5) - 0.5,
            principal_row=scale_y * (self.principal_row + 0.5) - 0.5,
            hood_row=round(scale_y * self.hood_row),
            left_margin_px=round(scale_x * self.left_margin_px),
            right_margin_px=round(scale_x * self.right_margin_px),
        )


#: The center camera of Udacity's simulator, and of the built-in one
UNITY_CAMERA = CameraModel(
    width=geometry.FRAME_WIDTH,
    height=geometry.FRAME_HEIGHT,
    focal_x_px=geometry.FOCAL_PX,
    focal_y_px=geometry.FOCAL_PX,
    principal_column=(geometry.FRAME_WIDTH - 1) / 2,
    principal_row=(geometry.FRAME_HEIGHT - 1) / 2,
    yaw_rad=math.radians(0.7),
    pitch_rad=math.atan((geometry.FRAME_HEIGHT / 2 - geometry.HORIZON_ROW) / geometry.FOCAL_PX),
    roll_rad=math.radians(-1.2),
    hood_row=geometry.HOOD_ROW,
)
