"""Tracks corners through short windows of frames (Lucas-Kanade)."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from steerclone.core.arrays import BoolArray, FloatArray, Image, IntArray
from steerclone.core.warp import make_scene_mask
from steerclone.datasets.calibration.footage import Footage, map_in_threads
from steerclone.datasets.calibration.occlusion import Occlusion

MAX_WINDOW_COUNT = 320
WINDOW_DURATION_S = 0.3  #: a longer baseline constrains the lens better, but fewer tracks survive it
MAX_POINT_COUNT = 100
MIN_POINT_COUNT = 15
MIN_SURVIVING_FRACTION = 0.4  #: a window ends early rather than keep fewer of its points
MAX_ROUND_TRIP_ERROR_PX = 0.5
MIN_MOTION_PX = 1.0  #: of the fastest quarter of the points. With less, the car is stationary.

MAX_ANISOTROPY = 0.65  #: of the gradients around a point: 0 is a corner, and 1 a straight edge

_BORDER_PX = 4
_WINDOW_SIZE = (11, 11)
_MAX_STEP_COUNT = 8
_FLOW_OPTIONS = {
    "winSize": _WINDOW_SIZE,
    "maxLevel": 3,
    "criteria": (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 0.02),
}


class Window(NamedTuple):
    first_row: int
    last_row: int
    points_px: FloatArray  #: (2, point_count, 2): the first and the last position, in the tracked frames
    distance: float = np.nan  #: as in `Tracks.distances`


@dataclass(frozen=True)
class Tracks:
    """The same points in the first and in the last frame of each window, padded to MAX_POINT_COUNT."""

    first_rows: IntArray  #: (window_count,)
    last_rows: IntArray
    first_px: FloatArray  #: (window_count, MAX_POINT_COUNT, 2), in pixels of the full-size frame
    last_px: FloatArray
    is_valid: BoolArray  #: (window_count, MAX_POINT_COUNT)
    #: (window_count,) the approximate distance driven, in camera heights. NaN unless the low points are on the ground.
    distances: FloatArray

    @classmethod
    def from_windows(cls, footage: Footage, windows: Sequence[Window]) -> Tracks:
        points_px = np.zeros((2, len(windows), MAX_POINT_COUNT, 2))
        is_valid = np.zeros((len(windows), MAX_POINT_COUNT), bool)
        for index, window in enumerate(windows):
            point_count = window.points_px.shape[1]
            points_px[:, index, :point_count] = window.points_px
            is_valid[index, :point_count] = True
        first_px, last_px = (points_px + 0.5) * np.divide(footage.frame_shape[1::-1], footage.working_size) - 0.5
        return cls(
            first_rows=np.array([window.first_row for window in windows], int),
            last_rows=np.array([window.last_row for window in windows], int),
            first_px=first_px,
            last_px=last_px,
            is_valid=is_valid,
            distances=np.array([window.distance for window in windows]),
        )


def track_features(footage: Footage, occlusion: Occlusion) -> list[Window]:
    """Return the windows in which the car moves and enough points can be tracked. There may be none."""
    step_count = int(np.clip(round(WINDOW_DURATION_S / footage.step_s), 1, _MAX_STEP_COUNT))
    starts = footage.find_window_starts(step_count, min(MAX_WINDOW_COUNT, len(footage.time_s) // 2))
    track_window = functools.partial(_track_window, footage, make_tracking_mask(footage, occlusion), step_count)
    return [window for window in map_in_threads(track_window, starts.tolist()) if window]


def make_tracking_mask(footage: Footage, occlusion: Occlusion) -> Image:
    """Return the pixels of a gray frame at which a point can be tracked."""
    return make_scene_mask(footage.working_size, *occlusion, border_px=_BORDER_PX)


def _track_window(footage: Footage, mask: Image, step_count: int, first_row: int) -> Window | None:
    frame = footage.read_gray_frame(first_row)
    if frame is None:
        return None
    corners = find_corners(frame, mask, MAX_POINT_COUNT)
    if len(corners) < MIN_POINT_COUNT:
        return None

    points_px = np.stack([corners, corners])
    last_row = first_row
    while last_row < first_row + step_count and (next_frame := footage.read_gray_frame(last_row + 1)) is not None:
        next_px, is_tracked = track_points(frame, next_frame, points_px[1], mask)
        min_count = MIN_POINT_COUNT if last_row == first_row else MIN_SURVIVING_FRACTION * len(corners)
        if is_tracked.sum() < max(min_count, MIN_POINT_COUNT):
            break
        points_px = np.stack([points_px[0][is_tracked], next_px[is_tracked]])
        frame = next_frame
        last_row += 1
    is_moving = np.quantile(np.linalg.norm(points_px[1] - points_px[0], axis=1), 0.75) > MIN_MOTION_PX
    return Window(first_row, last_row, points_px) if is_moving else None


def find_corners(frame: Image, mask: Image, max_count: int) -> FloatArray:
    """Return (count, 2) corners. A point on a line is not one: on a curved lane line it would seem to stand still."""
    gradient_x, gradient_y = (cv2.Scharr(frame, cv2.CV_32F, *order) for order in ((1, 0), (0, 1)))
    xx, xy, yy = (
        cv2.blur(product, _WINDOW_SIZE) for product in (gradient_x**2, gradient_x * gradient_y, gradient_y**2)
    )
    is_isotropic = np.hypot(xx - yy, 2 * xy) < MAX_ANISOTROPY * (xx + yy)
    spacing_px = np.sqrt(mask.sum() / max_count) / 2
    corners = cv2.goodFeaturesToTrack(frame, max_count, 0.004, spacing_px, mask=mask * is_isotropic, blockSize=5)
    return np.empty((0, 2), np.float32) if corners is None else corners.reshape(-1, 2)


def track_points(frame: Image, next_frame: Image, points_px: FloatArray, mask: Image) -> tuple[FloatArray, BoolArray]:
    """Return the points' next positions, and which of them stay inside `mask` and track back to where they were."""
    next_px, is_found, _ = cv2.calcOpticalFlowPyrLK(frame, next_frame, points_px, None, **_FLOW_OPTIONS)
    returned_px, is_returned, _ = cv2.calcOpticalFlowPyrLK(next_frame, frame, next_px, None, **_FLOW_OPTIONS)
    is_consistent = np.linalg.norm(returned_px - points_px, axis=1) < MAX_ROUND_TRIP_ERROR_PX
    columns, rows = next_px.clip(0, np.array(mask.shape[::-1]) - 1).astype(int).T
    return next_px, (is_found & is_returned).ravel().astype(bool) & is_consistent & (mask[rows, columns] > 0)
