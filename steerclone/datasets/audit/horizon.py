"""The yaw between two frames, from the shift of the scenery at the horizon."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from steerclone.core import geometry
from steerclone.core.arrays import FloatArray, Image
from steerclone.core.camera import CameraModel
from steerclone.datasets.audit.issues import is_visible, sample_pixels

MAX_YAW_CELLS = 24  #: the horizontal search range
MAX_PITCH_CELLS = 3  #: the vertical search range
MIN_CORRELATION = 0.5

_COLUMNS = np.arange(-48, 48)  # of the strip, from the direction of driving
_ROWS = np.arange(-16, 4)[:, None]  # from the horizon
_UNITY_CELL_PX = 2
_MAX_CELL_RAD = math.radians(0.85)
_MIN_CELL_RAD = math.radians(0.2)
_SHRINK_FACTOR = 0.95
_MIN_CELL_PX = 1.25  # of a frame that is downscaled before it is sampled


@dataclass(frozen=True)
class HorizonStrip:
    """A cylindrical projection, in which yaw is a uniform shift. Forward motion shifts its two halves apart."""

    points_px: FloatArray  #: (height, width, 2) the position of each cell in a full-size frame
    cell_rad: float  #: the azimuth between two columns
    frame_width: int

    @classmethod
    def from_camera(cls, camera: CameraModel) -> HorizonStrip | None:
        """Return the largest strip that is inside the margins and above the hood, or None if there is none."""
        if camera.is_unity:  # its mounting angles are small, and the thresholds of the audit were chosen without them
            cell_rad = _UNITY_CELL_PX / camera.focal_x_px
            columns = camera.principal_column + camera.focal_x_px * np.tan(cell_rad * _COLUMNS)
            rows = geometry.HORIZON_ROW + _UNITY_CELL_PX * _ROWS / np.cos(cell_rad * _COLUMNS)
            return cls(np.dstack(np.broadcast_arrays(columns, rows)), cell_rad, camera.width)
        cell_rad = _MAX_CELL_RAD
        while cell_rad >= _MIN_CELL_RAD:
            # If the frame has little sky, the rows are closer together than the columns.
            for aspect_ratio in (1.0, 0.75, 0.5, 0.25):
                azimuths_rad = cell_rad * _COLUMNS
                rays = np.broadcast_arrays(np.sin(azimuths_rad), aspect_ratio * cell_rad * _ROWS, np.cos(azimuths_rad))
                points_px = camera.project_rays(np.dstack(rays) @ camera.make_rotation())
                if is_visible(camera, points_px):
                    return cls(points_px, cell_rad, camera.width)
            cell_rad *= _SHRINK_FACTOR
        return None

    def extract_strip(self, frame: Image) -> Image:
        """Return the gray strip of an RGB frame at any scale."""
        gray = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
        columns_px = self.points_px[-1, :, 0]
        cell_px = (columns_px[-1] - columns_px[0]) / len(columns_px) * gray.shape[1] / self.frame_width
        for _ in range(
            int(math.log2(max(cell_px / _MIN_CELL_PX, 1)))
        ):  # or the strip of a large frame would be aliased
            gray = cv2.resize(gray, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        return sample_pixels(gray, self.points_px, self.frame_width)

    def measure_yaw_rad(self, first_strip: Image, second_strip: Image) -> float:
        """Return the yaw between two results of `extract_strip`, or NaN if they do not match."""
        template = first_strip[MAX_PITCH_CELLS:-MAX_PITCH_CELLS, MAX_YAW_CELLS:-MAX_YAW_CELLS]
        correlations = cv2.matchTemplate(second_strip, template, cv2.TM_CCOEFF_NORMED)
        _, peak, _, (peak_x, peak_y) = cv2.minMaxLoc(correlations)
        if peak < MIN_CORRELATION or not 0 < peak_x < 2 * MAX_YAW_CELLS:
            return np.nan
        left = correlations[peak_y, peak_x - 1]
        right = correlations[peak_y, peak_x + 1]
        subcell_offset = (left - right) / (2 * (left - 2 * peak + right) - 1e-9)  # parabolic interpolation
        return float(self.cell_rad * (MAX_YAW_CELLS - peak_x - subcell_offset))
