"""Fits a backbone's crop, which is given for Unity's frames, to any camera and frame size."""

import math
from collections.abc import Sequence

import numpy as np

from steerclone.core.camera import UNITY_CAMERA, CameraModel
from steerclone.core.warp import InputCrop
from steerclone.datasets.recording import Recording
from steerclone.datasets.rigs import find_largest_recording, has_unity_camera

MAX_REDUCTION = 2.5  #: by bilinear interpolation, beyond which it aliases
MAX_ENLARGEMENT = 1.5  #: of one axis, which is accepted so that the other does not alias
MIN_ROW_FRACTION = 0.25  #: of the rows above the hood, which are kept even if the camera points at the sky


def fit_crop(unity_crop: InputCrop, recordings: Sequence[Recording]) -> InputCrop:
    """Return the crop of `recordings` that has the size of `unity_crop`, and begins as far above the horizon.

    It ends at the hood, lies between the margins, and covers that region of each known camera. If the camera of the
    largest recording is unknown, nothing says which rows are sky or hood, so the crop is the whole frame.
    """
    if all(map(has_unity_camera, recordings)):
        return unity_crop
    frame_height, frame_width, _ = recordings[0].frame_shape
    top, bottom, left, right = (0, frame_height, 0, frame_width)
    if find_largest_recording(recordings).camera:
        cameras = [recording.camera for recording in recordings if recording.camera]
        top = min(_find_top_row(unity_crop, camera) for camera in cameras)
        bottom = max(camera.hood_row for camera in cameras)
        left = min(camera.left_margin_px for camera in cameras)
        right = frame_width - min(camera.right_margin_px for camera in cameras)

    downscale = select_downscale((bottom - top) / unity_crop.height, (right - left) / unity_crop.width)
    # The edges are multiples of `downscale`, so the model averages the same blocks of pixels as the JPEG decoder.
    return InputCrop(
        top=top - top % downscale,
        bottom=bottom - bottom % downscale,
        height=unity_crop.height,
        width=unity_crop.width,
        downscale=downscale,
        left_margin=left + -left % downscale,
        right_margin=frame_width - right + right % downscale,
    )


def select_downscale(*reductions: float) -> int:
    """Return the power of two by which to average an image whose axes are reduced by these factors in all."""
    downscale = 1
    while max(reductions) / downscale > MAX_REDUCTION and 2 * downscale / min(reductions) <= MAX_ENLARGEMENT:
        downscale *= 2
    return downscale


def _find_top_row(unity_crop: InputCrop, camera: CameraModel) -> int:
    top_edge = np.array([UNITY_CAMERA.vanishing_point[0], unity_crop.top - 0.5])
    ray = UNITY_CAMERA.make_rotation() @ UNITY_CAMERA.compute_rays(top_edge)
    _, row = camera.project_rays(ray @ camera.make_rotation()).tolist()
    return min(max(round(row + 0.5), 0), math.floor((1 - MIN_ROW_FRACTION) * camera.hood_row))
