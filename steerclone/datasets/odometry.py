"""Visual odometry: the distance that the car drove between two frames, from the motion of the ground."""

import cv2
import numpy as np

from steerclone.core.arrays import FloatArray, Image
from steerclone.core.camera import UNITY_CAMERA

MAX_DISTANCE_M = 3.2  #: the search range
#: A match nearer than this is something fixed to the camera, such as the car's shadow, or a repeated frame.
MIN_DISTANCE_M = 0.1
MIN_PEAK_MARGIN = 0.1  #: of the best correlation over that at any other distance

_CELL_SIZE_M = 0.04
_NEAR_EDGE_M = 2.5  # just beyond the hood
_HALF_WIDTH_M = 2.1
_TEMPLATE_LENGTH_CELLS = 38  # 1.5 m. Farther ground is more sensitive to the car's pitch.
_LATERAL_SEARCH_CELLS = 12  # to each side, because the camera moves laterally in a turn
_PEAK_RADIUS_CELLS = 5

#: The pixel coordinates of each cell of the top-down view
_GROUND_PX = UNITY_CAMERA.project_ground_points(
    *np.meshgrid(
        np.arange(-_HALF_WIDTH_M, _HALF_WIDTH_M, _CELL_SIZE_M),
        _NEAR_EDGE_M + _CELL_SIZE_M * np.arange(_TEMPLATE_LENGTH_CELLS + round(MAX_DISTANCE_M / _CELL_SIZE_M)),
    )
).astype(np.float32)


def measure_distance_m(first_frame: Image, second_frame: Image) -> float | None:
    """Return the forward distance between two full-size center frames, or None unless exactly one distance matches.

    The nearest ground in `second_frame` is located in `first_frame` by template matching.
    """
    first_ground = _compute_ground_gradient(first_frame)
    second_ground = _compute_ground_gradient(second_frame)
    template = second_ground[:_TEMPLATE_LENGTH_CELLS, _LATERAL_SEARCH_CELLS:-_LATERAL_SEARCH_CELLS]
    correlations = cv2.matchTemplate(first_ground, template, cv2.TM_CCOEFF_NORMED).max(axis=1)
    peak_index = int(correlations.argmax())
    is_outside_peak = np.abs(np.arange(len(correlations)) - peak_index) > _PEAK_RADIUS_CELLS
    if correlations[peak_index] - correlations[is_outside_peak].max() < MIN_PEAK_MARGIN:
        return None
    distance_m = peak_index * _CELL_SIZE_M
    return distance_m if MIN_DISTANCE_M < distance_m < MAX_DISTANCE_M else None


def _compute_ground_gradient(frame: Image) -> FloatArray:
    """Return the forward gradient of a top-down view. It removes lane lines, which match at every distance."""
    gray = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY).astype(np.float32)
    ground = cv2.remap(gray, _GROUND_PX, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return cv2.Sobel(cv2.GaussianBlur(ground, (0, 0), 1), cv2.CV_32F, 0, 1)
