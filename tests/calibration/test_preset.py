"""The recognition of Unity's camera, and its preset."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from calibration_helpers import CAMERA, remove_side_images, write_camera_file, write_footage, write_unity_layout
from helpers import write_recording

from steerclone import audit_recording
from steerclone.core import geometry
from steerclone.core.camera import UNITY_CAMERA
from steerclone.core.env_geometry import UNITY_GEOMETRY
from steerclone.core.vehicle_profile import UNITY_VEHICLE, VehicleProfile
from steerclone.datasets.calibration import estimation
from steerclone.datasets.calibration.camera_file import (
    format_camera_file,
    get_camera_values,
)
from steerclone.datasets.calibration.resolution import resolve_calibration
from steerclone.datasets.calibration.result import Calibration, CalibrationSource
from steerclone.datasets.calibration.unity_preset import UNITY_CALIBRATION
from steerclone.datasets.recording import load_recording
from steerclone.reporting.calibration_figure import HORIZON_COLOR, draw_calibration

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_unity_is_recognized_by_its_hood_without_a_measurement(unity_footage, estimator_calls):
    calibration = resolve_calibration(unity_footage, None)
    assert calibration == Calibration(source=CalibrationSource.PRESET, camera=UNITY_CAMERA, vehicle=UNITY_VEHICLE)
    assert not estimator_calls


def test_unity_is_recognized_by_its_image_names_without_a_measurement(tmp_path, estimator_calls):
    recording = load_recording(write_recording(tmp_path / "data", [(0, 0.2, 0, 20)] * 8))
    assert (recording.calibration, estimator_calls) == (UNITY_CALIBRATION, [])


def test_a_real_recording_with_a_faint_hood_is_never_measured(shared, estimator_calls):
    assert (load_recording(shared / "data/lake-keyboard").calibration, estimator_calls) == (UNITY_CALIBRATION, [])


@pytest.mark.parametrize(
    ("camera", "gain_ratio", "is_preset"),
    [
        (replace(UNITY_CAMERA, height_m=1.1), 1.2, True),
        (UNITY_CAMERA, -1.0, False),
        (UNITY_CAMERA, 2.0, False),
        (replace(UNITY_CAMERA, height_m=UNITY_CAMERA.height_m / 8), 8.0, False),
        (UNITY_CAMERA.aim_at_vanishing_point(120, UNITY_CAMERA.horizon_row), 1.0, False),
        (replace(UNITY_CAMERA, focal_y_px=300).aim_at_vanishing_point(*UNITY_CAMERA.vanishing_point), 1.0, False),
    ],
    ids=["similar", "sign", "gain", "height", "vanishing column", "focal_y_px"],
)
def test_a_measurement_gets_the_preset_only_if_every_value_is_close(
    tmp_path, monkeypatch, camera, gain_ratio, is_preset
):
    vehicle = VehicleProfile(steering_gain_per_m=gain_ratio * UNITY_VEHICLE.steering_gain_per_m)
    measured = Calibration(source=CalibrationSource.MOTION, camera=camera, vehicle=vehicle)
    monkeypatch.setattr(estimation, "estimate_calibration", lambda *_: measured)
    footage = write_footage(tmp_path, np.zeros((3, *geometry.FRAME_SHAPE), np.uint8), has_unity_layout=True)
    assert resolve_calibration(footage, None) == (UNITY_CALIBRATION if is_preset else measured)


def test_the_audit_takes_a_camera_file(tmp_path):
    directory = write_recording(tmp_path / "data", [(0, 0.2, 0, 20)] * 8)
    result = audit_recording(directory, camera=write_camera_file(tmp_path, "steering_trim = 0.05"))
    assert result.recording.vehicle.steering_trim == 0.05


@pytest.mark.parametrize("source", CalibrationSource)
def test_only_a_measured_geometry_is_described_as_self_calibration(source):
    summary = replace(UNITY_GEOMETRY, source=source.value).format_summary()
    assert ("self-calibration" in summary) == (source == CalibrationSource.MOTION)


def test_another_camera_in_unitys_layout_is_measured_and_drawn(drive, tmp_path):
    frames = [cv2.resize(frame, (320, 160)) for frame in drive[0]]
    directory = write_unity_layout(tmp_path / "data", frames, drive[1])
    log_path = directory / "driving_log.csv"
    log_path.write_text(f"center,left,right,steering,throttle,brake,speed_mph\n{log_path.read_text()}")
    recording = load_recording(directory)
    assert recording.calibration.source == CalibrationSource.MOTION
    assert recording.camera.horizon_row == pytest.approx(CAMERA.resize(320, 160).horizon_row, abs=0.015 * 160)
    figure = np.asarray(draw_calibration(recording)).astype(int)
    assert (np.abs(figure - HORIZON_COLOR).max(axis=-1) < 40).any()


def test_untrackable_footage_in_unitys_layout_gets_the_preset_and_a_problem(tmp_path):
    directory = remove_side_images(write_recording(tmp_path / "data", [(0, 0.2, 0, 20)] * 8))
    calibration = load_recording(directory).calibration
    assert (calibration.camera, calibration.vehicle) == (UNITY_CAMERA, UNITY_VEHICLE)
    assert calibration.format_summary().startswith("Unity's camera and car are assumed, because moving features")


def test_vehicle_keys_keep_unitys_camera_and_can_be_written(unity_footage, tmp_path):
    calibration = resolve_calibration(unity_footage, write_camera_file(tmp_path, "steering_trim = 0.05"))
    assert (calibration.camera, calibration.vehicle) == (UNITY_CAMERA, replace(UNITY_VEHICLE, steering_trim=0.05))
    path = write_camera_file(tmp_path, format_camera_file(calibration.camera, calibration.vehicle))
    assert resolve_calibration(replace(unity_footage, has_unity_layout=False), path) == calibration


def test_one_camera_key_takes_the_others_from_the_preset(unity_footage, tmp_path):
    calibration = resolve_calibration(unity_footage, write_camera_file(tmp_path, "horizon_row = 55"))
    assert get_camera_values(calibration.camera) == pytest.approx(get_camera_values(UNITY_CAMERA) | {"horizon_row": 55})
    assert calibration.vehicle == UNITY_VEHICLE
    assert "the side cameras are not used" in calibration.format_summary()
