"""Reading and writing camera files."""

import logging
import re
from dataclasses import replace

import numpy as np
import pytest
from calibration_helpers import (
    CAMERA,
    SPEED_MPS,
    VEHICLE,
    write_camera_file,
)

from steerclone import UserError
from steerclone.datasets.calibration.camera_file import (
    format_camera_file,
    get_camera_values,
    read_camera_file,
)
from steerclone.datasets.calibration.resolution import resolve_calibration
from steerclone.datasets.calibration.result import CalibrationSource
from steerclone.utils.schema import to_stored

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_the_values_in_a_partial_file_are_fixed_and_the_others_are_measured(footage, tmp_path):
    text = "focal_x_px = 93\nheight_m = 0.2\nhood_row = 92\nsteering_lag_s = 0.17"
    calibration = resolve_calibration(footage, write_camera_file(tmp_path, text))
    camera = calibration.camera
    assert calibration.source == CalibrationSource.FILE
    assert (camera.focal_x_px, camera.height_m, camera.hood_row, camera.is_height_assumed) == (93, 0.2, 92, False)
    assert calibration.vehicle.steering_lag_s == 0.17
    assert camera.horizon_row == pytest.approx(CAMERA.horizon_row, abs=0.015 * CAMERA.height)
    assert calibration.vehicle.steering_gain_per_m == pytest.approx(VEHICLE.steering_gain_per_m, rel=0.15)


@pytest.mark.parametrize("speed_mps", [SPEED_MPS, np.nan])
def test_a_written_file_gives_the_same_calibration_on_untrackable_footage(black_footage, tmp_path, speed_mps):
    camera = replace(CAMERA, yaw_rad=0.03, roll_rad=-0.02, focal_y_px=101.5, hood_row=88, left_margin_px=7)
    path = write_camera_file(tmp_path, format_camera_file(camera, VEHICLE))
    calibration = resolve_calibration(replace(black_footage, speed_mps=np.full(12, speed_mps)), path)
    assert to_stored(calibration.camera) == pytest.approx(to_stored(camera), abs=1e-4)
    assert calibration.vehicle == VEHICLE
    assert calibration.speed_mps is None
    assert ("do not give the speed" in calibration.format_summary()) == np.isnan(speed_mps)


def test_a_written_file_omits_the_values_in_assumed_meters(tmp_path):
    path = write_camera_file(tmp_path, format_camera_file(replace(CAMERA, is_height_assumed=True), VEHICLE))
    known = read_camera_file(path, CAMERA.frame_shape)
    assert known.camera.keys() == get_camera_values(CAMERA).keys() - {"height_m"}
    assert known.vehicle == {"steering_trim": 0.1, "steering_lag_s": 0.2}


def test_a_file_for_a_nominal_speed_keeps_the_values_in_assumed_meters(black_footage, tmp_path, caplog):
    camera = replace(CAMERA, is_height_assumed=True)
    path = write_camera_file(tmp_path, format_camera_file(camera, VEHICLE, has_nominal_speed=True))
    calibration = resolve_calibration(replace(black_footage, speed_mps=np.full(12, SPEED_MPS)), path)
    assert to_stored(calibration.camera) == pytest.approx(to_stored(camera), abs=1e-4)
    assert (calibration.vehicle, caplog.text) == (VEHICLE, "")


def test_a_focal_length_and_a_horizon_are_sufficient_for_a_camera(black_footage, tmp_path, caplog):
    path = write_camera_file(tmp_path, "focal_x_px = 90\nhorizon_row = 30\nwidth_m = 0.2")
    with caplog.at_level(logging.WARNING):
        calibration = resolve_calibration(black_footage, path)
    camera = calibration.camera
    assert (camera.focal_x_px, camera.focal_y_px, *camera.vanishing_point) == pytest.approx((90, 90, 63.5, 30))
    assert calibration.vehicle is None
    assert "gives width_m but not height_m" in caplog.text


def test_pixel_values_are_scaled_from_the_frame_size_in_the_file(tmp_path):
    camera = replace(CAMERA, yaw_rad=0.03, hood_row=88, right_margin_px=6)
    known = read_camera_file(write_camera_file(tmp_path, format_camera_file(camera, None)), (48, 384, 3))
    assert known.camera == pytest.approx(get_camera_values(camera.resize(384, 48)), abs=0.01)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("horizon = 40", "there is no key 'horizon'. Did you mean horizon_row"),
        ("[camera]\nheight_m = 1", "it has the section [camera]"),
        ("height_m = 20", "height_m=20 is not a number from 0.01 to 10"),
        ("height_m = nan", "height_m=nan is not a number"),
        ('height_m = "0.2"', "height_m='0.2' is not a number"),
        ("height_m = 0,2", "it is not valid TOML"),
        ("height_assumed = 1", "height_assumed=1 is not true or false"),
        ("height_assumed = true", "needs the height_m"),
        ("format = 2", "needs a newer steerclone"),
        ("frame_width = 640", "give both frame_width and frame_height"),
        ("hood_row = 97", "hood_row=97 is not from 24 to 96"),
        ("horizon_row = 90", "horizon_row=90 leaves too little ground"),
        ("vanishing_column = 128", "vanishing_column=128 is outside the frames"),
        ("principal_row = 5000", "principal_row=5000 is too far outside the frames"),
        ("left_margin_px = 60\nright_margin_px = 60", "leave less than a quarter"),
        ("steering_gain_per_m = 0", "cannot turn"),
        ('preset = "donkey"', "there is no preset 'donkey'"),
        ('preset = "unity"', "is for frames of 320x160, and these are 128x96"),
    ],
)
def test_an_invalid_file_is_rejected_with_its_path_and_the_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=f"camera.toml: .*{re.escape(message)}"):
        read_camera_file(write_camera_file(tmp_path, text), CAMERA.frame_shape)
