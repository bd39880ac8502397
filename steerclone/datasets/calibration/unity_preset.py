"""Recognizes Unity's camera, and applies a camera file to its preset."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from steerclone.core.camera import UNITY_CAMERA
from steerclone.core.geometry import CAMERAS
from steerclone.core.rig import MAX_STEERING_GAIN_RATIO, UNITY_RIG, Rig, exceeds_ratio
from steerclone.core.vehicle_profile import UNITY_VEHICLE
from steerclone.datasets.calibration.camera_file import KnownValues, get_camera_values
from steerclone.datasets.calibration.camera_parameters import build_camera
from steerclone.datasets.calibration.footage import Footage
from steerclone.datasets.calibration.result import Calibration, CalibrationSource
from steerclone.datasets.timestamps import parse_timestamp

UNITY_CALIBRATION = Calibration(source=CalibrationSource.PRESET, camera=UNITY_CAMERA, vehicle=UNITY_VEHICLE)
NAME_SAMPLE_ROW_COUNT = 100
MIN_NAME_MATCH = 0.5  #: of those rows, since some side images may be missing
HOOD_FRAME_COUNT = 24
MIN_HOOD_MATCH = 0.8  #: of _HOOD_COLUMNS
MAX_BAND_BRIGHTNESS = 0.8  #: relative to _HOOD_BRIGHT_ROWS

# A measurement within these limits of Unity's camera is that camera, which the preset describes more exactly.
MAX_HORIZON_DIFFERENCE_PX = 4.0
MAX_VANISHING_COLUMN_DIFFERENCE_PX = 16.0
MAX_FOCAL_RATIO = 1.3
MAX_HEIGHT_RATIO = 1.5
MAX_DISTORTION = 0.12

_HOOD_COLUMNS = slice(130, 180)
_HOOD_ROWS = slice(138, 160)
_HOOD_BRIGHT_ROWS = slice(138, 142)
_HOOD_BAND_ROWS = range(146, 152)


def has_unity_image_names(image_paths: Sequence[Sequence[str | None]]) -> bool:
    """Whether most rows have a center, a left and a right image, named as in `left_2016_12_01_13_30_48_287.jpg`."""
    rows = [paths for paths in image_paths if paths[0]]
    sampled_rows = rows[:: len(rows) // NAME_SAMPLE_ROW_COUNT + 1]
    match_count = sum(all(map(_is_unity_image_name, paths, CAMERAS, strict=True)) for paths in sampled_rows)
    return match_count > MIN_NAME_MATCH * len(sampled_rows)


def _is_unity_image_name(path: str | None, camera_name: str) -> bool:
    name = Path(path or "").name.lower()
    return name.startswith(f"{camera_name}_") and parse_timestamp(name) is not None


def shows_unity_hood(footage: Footage) -> bool:
    """Look for the dark band across the middle of the hood. In some of Unity's recordings it is too faint to pass."""
    frames = footage.read_sample_frames(HOOD_FRAME_COUNT)
    if not len(frames):
        return False
    brightness = frames[:, :, _HOOD_COLUMNS].mean(axis=0)
    is_band_darkest = np.isin(_HOOD_ROWS.start + brightness[_HOOD_ROWS].argmin(axis=0), _HOOD_BAND_ROWS)
    is_dark = brightness[_HOOD_ROWS].min(axis=0) < MAX_BAND_BRIGHTNESS * brightness[_HOOD_BRIGHT_ROWS].mean(axis=0)
    return bool(np.mean(is_band_darkest & is_dark) > MIN_HOOD_MATCH)


def resembles_unity_rig(measured: Calibration, known: KnownValues) -> bool:
    """Whether every measured value is close to the preset's. A gain that `known` gives is not a measurement."""
    camera = measured.camera
    if not camera:
        return False
    rig = Rig(camera, None if "steering_gain_per_m" in known.vehicle else measured.vehicle)
    column_difference_px, row_difference_px = np.abs(np.subtract(camera.vanishing_point, UNITY_CAMERA.vanishing_point))
    return (
        row_difference_px < MAX_HORIZON_DIFFERENCE_PX
        and column_difference_px < MAX_VANISHING_COLUMN_DIFFERENCE_PX
        and not exceeds_ratio(camera.focal_x_px / UNITY_CAMERA.focal_x_px, MAX_FOCAL_RATIO)
        and not exceeds_ratio(camera.focal_y_px / UNITY_CAMERA.focal_y_px, MAX_FOCAL_RATIO)
        and abs(camera.distortion) < MAX_DISTORTION
        and (camera.is_height_assumed or not exceeds_ratio(camera.height_m / UNITY_CAMERA.height_m, MAX_HEIGHT_RATIO))
        and not exceeds_ratio(rig.compute_gain_ratio(UNITY_RIG), MAX_STEERING_GAIN_RATIO)
    )


def override_preset(known: KnownValues) -> Calibration:
    """Return the preset with the values in `known`. A changed camera is not Unity's, and so has no side cameras."""
    if not known.camera and not known.vehicle:
        return UNITY_CALIBRATION
    camera = UNITY_CAMERA
    preset_values = get_camera_values(UNITY_CAMERA)
    values = preset_values | known.camera
    if values != preset_values:
        if "focal_y_px" not in known.camera:
            values["focal_y_px"] = values["focal_x_px"]
        camera = replace(
            build_camera(UNITY_CAMERA.frame_shape, values),
            height_m=values["height_m"],
            hood_row=round(values["hood_row"]),
            left_margin_px=round(values["left_margin_px"]),
            right_margin_px=round(values["right_margin_px"]),
        )
    return Calibration(
        source=CalibrationSource.EDITED_PRESET, camera=camera, vehicle=replace(UNITY_VEHICLE, **known.vehicle)
    )
