"""Self-calibration from the motion between frames."""

from dataclasses import replace

import numpy as np
import pytest
from calibration_helpers import CAMERA, ROW_COUNT, SPEED_MPS, VEHICLE, write_footage

from steerclone.core.camera import UNITY_CAMERA
from steerclone.datasets.calibration import estimation, tracking
from steerclone.datasets.calibration.camera_file import (
    KnownValues,
)
from steerclone.datasets.calibration.occlusion import Occlusion, detect_occlusion
from steerclone.datasets.calibration.result import MIN_CONFIDENCE, CalibrationSource

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_calibration_recovers_the_camera_the_vehicle_and_the_speed(footage):
    calibration = estimation.estimate_calibration(footage, KnownValues())
    camera = calibration.camera
    vehicle = calibration.vehicle
    assert (calibration.source, calibration.problem) == (CalibrationSource.MOTION, None)
    assert camera.vanishing_point == pytest.approx(CAMERA.vanishing_point, abs=0.015 * CAMERA.height)
    assert camera.focal_x_px == pytest.approx(CAMERA.focal_x_px, rel=0.05)
    assert camera.distortion == pytest.approx(CAMERA.distortion, abs=0.05)
    assert (camera.hood_row, camera.is_height_assumed) == (CAMERA.height, True)
    scale = camera.height_m / CAMERA.height_m
    assert scale * vehicle.steering_gain_per_m == pytest.approx(VEHICLE.steering_gain_per_m, rel=0.1)
    assert vehicle.steering_trim == pytest.approx(VEHICLE.steering_trim, abs=0.02)
    assert vehicle.steering_lag_s == pytest.approx(VEHICLE.steering_lag_s, abs=0.03)
    assert np.median(calibration.speed_mps) / scale == pytest.approx(SPEED_MPS, rel=0.07)
    assert "positive steering turns LEFT" in calibration.format_summary()


def test_a_constant_logged_speed_with_gaps_gives_the_height_and_no_understeer(footage):
    speed_mps = np.where(np.arange(ROW_COUNT) % 3, SPEED_MPS, np.nan)
    calibration = estimation.estimate_calibration(replace(footage, speed_mps=speed_mps), KnownValues())
    assert calibration.camera.height_m == pytest.approx(CAMERA.height_m, rel=0.07)
    assert not calibration.camera.is_height_assumed
    assert calibration.vehicle.steering_gain_per_m == pytest.approx(VEHICLE.steering_gain_per_m, rel=0.1)
    assert calibration.vehicle.understeer_s2_per_m2 == 0
    assert calibration.speed_mps is None


def test_constant_steering_gives_only_the_camera(footage):
    calibration = estimation.estimate_calibration(replace(footage, steering=np.zeros(ROW_COUNT)), KnownValues())
    assert calibration.camera.horizon_row == pytest.approx(CAMERA.horizon_row, abs=0.015 * CAMERA.height)
    assert calibration.vehicle is None
    assert "steering explains only 0%" in calibration.problem


def test_a_known_gain_gives_the_speed_on_a_featureless_floor(footage, monkeypatch):
    expected_mps = np.median(estimation.estimate_calibration(footage, KnownValues()).speed_mps)
    no_ground = estimation.GroundSpeed(np.zeros(ROW_COUNT), correlation=0.0)
    monkeypatch.setattr(estimation, "measure_ground_speed", lambda *_: no_ground)
    monkeypatch.setattr(estimation, "is_upside_down", lambda *_: False)
    known = KnownValues({"height_m": CAMERA.height_m}, {"steering_gain_per_m": VEHICLE.steering_gain_per_m})
    speed_mps = estimation.estimate_calibration(footage, known).speed_mps
    assert speed_mps / CAMERA.height_m == pytest.approx(expected_mps / UNITY_CAMERA.height_m, rel=0.15)


UNUSABLE_FRAMES = {
    "one row": (lambda frames: frames[:1], "only 0 parts"),
    "ten rows": (lambda frames: frames[:10], "too short"),
    "stationary": (lambda frames: [frames[0]] * 70, "stationary"),
    "black": (lambda frames: [0 * frames[0]] * 70, "dark"),
    "tiny": (lambda frames: [frame[:1, :4] for frame in frames[:5]], "4x1 are too small"),
    "reverse": (lambda frames: frames[::-1], "face backward"),
    "upside down": (lambda frames: [frame[::-1] for frame in frames], "so the frames are upside down"),
    "remounted": (lambda frames: [f[10:] for f in frames[:40]] + [f[:-10] for f in frames[40:]], "remounted"),
}


@pytest.mark.parametrize(("transform", "expected_problem"), UNUSABLE_FRAMES.values(), ids=UNUSABLE_FRAMES)
def test_unusable_frames_give_no_camera_and_name_the_cause(drive, tmp_path, transform, expected_problem):
    frames = transform(drive[0])
    footage = write_footage(tmp_path, frames, -drive[1][: len(frames)])
    calibration = estimation.estimate_calibration(footage, KnownValues())
    assert (calibration.camera, calibration.vehicle) == (None, None)
    assert calibration.confidence < MIN_CONFIDENCE
    assert expected_problem in calibration.format_summary()


def test_missing_and_corrupt_images_are_skipped(footage):
    paths = [None, __file__, *footage.image_paths[2:20]]
    short_footage = replace(footage, image_paths=paths, time_s=footage.time_s[:20], episodes=footage.episodes[:20])
    windows = tracking.track_features(short_footage, Occlusion(CAMERA.height, 0, 0))
    assert min(window.first_row for window in windows) == 2
    unreadable_footage = replace(footage, image_paths=[__file__] * ROW_COUNT)
    assert estimation.estimate_calibration(unreadable_footage, KnownValues()).problem == "no image could be read"


def test_a_hood_is_found_and_the_view_of_a_parked_car_is_not_one(drive):
    frames = np.array(drive[0])[..., 0]
    assert detect_occlusion(np.concatenate([frames[:12], frames[[12] * 108]])) == (CAMERA.height, 0, 0)
    frames[:, 80:] = 200
    frames[:, 82:] = 40
    assert detect_occlusion(frames).hood_row == pytest.approx(80, abs=2)
