"""Tracks the texture of the ground, once the camera and the speed are approximately known.

Near ground is stretched too much from one frame to the next for a tracker. So the first frame is warped to where the
second was taken, and only the remaining error is tracked.
"""

import cv2
import numpy as np

from steerclone.core import geometry
from steerclone.core.arrays import FloatArray, Image
from steerclone.core.camera import CameraModel
from steerclone.datasets.calibration.footage import Footage, map_in_threads
from steerclone.datasets.calibration.tracking import (
    MAX_POINT_COUNT,
    MIN_POINT_COUNT,
    Window,
    find_corners,
    track_points,
)

MAX_PAIR_COUNT = 200
MAX_GAP = 4  #: in rows
# The distance between the frames of a pair, relative to that of the nearest visible ground
TARGET_DISTANCE = 0.3
MIN_DISTANCE = 0.1
MAX_DISTANCE = 0.9
GROUND_POINT_COUNT = 70  #: the others are above the horizon


def track_ground(
    footage: Footage, camera: CameraModel, mask: Image, speed_per_s: FloatArray, yaw_rates: FloatArray
) -> list[Window]:
    """Return pairs of frames whose points below the horizon are expected to be on the ground.

    Args:
        footage: The frames.
        camera: The approximate camera.
        mask: From `make_tracking_mask`.
        speed_per_s: (row_count,) approximate speed, in camera heights.
        yaw_rates: (row_count,) approximate, in rad/s.
    """
    relative_steps = speed_per_s * footage.step_s / camera.nearest_ground_heights
    gaps = np.clip(np.round(TARGET_DISTANCE / np.maximum(relative_steps, 1e-6)), 1, MAX_GAP).astype(int)
    rows = footage.find_window_starts(MAX_GAP, len(gaps))
    relative_distances = (gaps * relative_steps)[rows]
    rows = rows[(relative_distances > MIN_DISTANCE) & (relative_distances < MAX_DISTANCE)]
    tracker = _PairTracker(footage, camera.resize(*footage.working_size), mask)

    def track_pair(row: int) -> Window | None:
        last_row = row + int(gaps[row])
        duration_s = footage.time_s[last_row] - footage.time_s[row]
        return tracker.track_pair(row, last_row, speed_per_s[row] * duration_s, yaw_rates[row] * duration_s)

    windows = map_in_threads(track_pair, rows[:: len(rows) // MAX_PAIR_COUNT + 1].tolist())
    return [window for window in windows if window]


class _PairTracker:
    def __init__(self, footage: Footage, camera: CameraModel, mask: Image) -> None:
        self._footage = footage
        self._camera = camera
        self._mask = mask
        self._mounting = camera.make_rotation()
        pixels = np.dstack(np.meshgrid(np.arange(camera.width), np.arange(camera.height))).astype(float)
        self._rays = (camera.compute_rays(pixels) @ self._mounting.T).astype(np.float32)
        self._is_ground = self._rays[..., 1] > 0

    def track_pair(self, first_row: int, last_row: int, distance: float, yaw_rad: float) -> Window | None:
        first_frame = self._footage.read_gray_frame(first_row)
        last_frame = self._footage.read_gray_frame(last_row)
        if first_frame is None or last_frame is None:
            return None
        source_px = self._project_to_first_frame(self._rays, distance, yaw_rad).astype(np.float32)
        mask = self._mask & cv2.remap(self._mask, source_px, None, cv2.INTER_NEAREST)
        expected_frame = _normalize_contrast(cv2.remap(first_frame, source_px, None, cv2.INTER_LINEAR))
        last_frame = _normalize_contrast(last_frame)

        ground_corners = find_corners(expected_frame, mask * self._is_ground, GROUND_POINT_COUNT)
        sky_corners = find_corners(expected_frame, mask * ~self._is_ground, MAX_POINT_COUNT - GROUND_POINT_COUNT)
        if len(ground_corners) < MIN_POINT_COUNT:
            return None
        corners = np.concatenate([ground_corners, sky_corners])
        last_px, is_tracked = track_points(expected_frame, last_frame, corners, self._mask)
        if is_tracked.sum() < MIN_POINT_COUNT:
            return None
        columns, rows = corners[is_tracked].astype(int).T
        return Window(first_row, last_row, np.stack([source_px[rows, columns], last_px[is_tracked]]), distance)

    def _project_to_first_frame(self, rays: FloatArray, distance: float, yaw_rad: float) -> FloatArray:
        rays = rays @ geometry.make_rotation(yaw_rad).T.astype(np.float32)
        travel = (distance * geometry.make_rotation(yaw_rad)[:, 2]).astype(np.float32)
        return self._camera.project_rays(
            (rays + np.maximum(rays[..., 1:2], 0) * travel) @ self._mounting.astype(np.float32)
        )


def _normalize_contrast(frame: Image) -> Image:
    """Remove the exposure and the vignetting, and amplify faint texture."""
    blurred = cv2.GaussianBlur(frame.astype(np.float32), (0, 0), 0.8)
    detail = blurred - cv2.GaussianBlur(blurred, (0, 0), 4)
    return cv2.convertScaleAbs(detail / np.sqrt(cv2.blur(detail**2, (15, 15)) + 1), alpha=40, beta=128)
