"""The options and outputs of calibration, in preprocess.py, a training run and a replay."""

import json
import logging
import shutil
import sys
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
from camera_variants import VARIANTS, write_tub

import steerclone as sc
from steerclone.core.camera import UNITY_CAMERA
from steerclone.core.rollout import StallDetector
from steerclone.core.types import StepInfo
from steerclone.core.vehicle_profile import UNITY_VEHICLE
from steerclone.datasets.calibration.camera_file import read_camera_file
from steerclone.datasets.calibration.result import Calibration, CalibrationSource
from steerclone.datasets.statistics import compute_data_summary
from steerclone.reporting.training_report import write_calibration_files
from steerclone.scripts import preprocess

ROW_COUNT = 60
UNITY_CALIBRATION = Calibration(source=CalibrationSource.PRESET, camera=UNITY_CAMERA, vehicle=UNITY_VEHICLE)
CAMERA = UNITY_CAMERA.resize(160, 120)
CALIBRATION = Calibration(
    source=CalibrationSource.MOTION, camera=CAMERA, vehicle=UNITY_VEHICLE, speed_mps=np.full(ROW_COUNT, 9.0)
)


@pytest.fixture(scope="module")
def source_tub(road, tmp_path_factory):
    directory = tmp_path_factory.mktemp("data") / "tub"
    return write_tub(directory, sc.load_recording(road), VARIANTS["squeezed"], range(ROW_COUNT))


@pytest.fixture
def camera_files(monkeypatch):
    """Replace the measurement with CALIBRATION, and collect the camera file of each call."""
    paths = []

    def resolve_calibration(footage, camera_file):
        paths.append(camera_file)
        return CALIBRATION

    monkeypatch.setattr("steerclone.datasets.recording.resolve_calibration", resolve_calibration)
    return paths


@pytest.fixture
def tub(source_tub, camera_files, tmp_path):
    return shutil.copytree(source_tub, tmp_path / "tub")


@pytest.fixture
def run_preprocess(monkeypatch, tmp_path):
    def run_main(*args):
        monkeypatch.setattr(sys, "argv", ["preprocess.py", *map(str, args)])
        preprocess.main()

    monkeypatch.chdir(tmp_path)
    return run_main


def test_preprocess_writes_the_figure_the_camera_file_and_the_json(tub, tmp_path, run_preprocess, capsys):
    run_preprocess(tub, "--calibration", "figure.png", "--save-camera", "car.toml", "--json", "summary.json")
    assert f"\nCamera    {CALIBRATION.format_summary()}\n" in capsys.readouterr().out
    assert json.loads((tmp_path / "summary.json").read_text())["calibration"] == CALIBRATION.to_json()
    with PIL.Image.open(tmp_path / "figure.png") as figure:
        assert np.array_equal(figure, sc.draw_calibration(sc.load_recording(tub)))
    known = read_camera_file(tmp_path / "car.toml", CAMERA.frame_shape)
    assert known.camera["horizon_row"] == pytest.approx(CAMERA.horizon_row, abs=0.01)


def test_camera_file_is_used_and_never_replaced(tub, tmp_path, run_preprocess, camera_files):
    camera_path = tmp_path / "car.toml"
    camera_path.write_text("horizon_row = 45")
    run_preprocess(tub, "--camera", camera_path)
    assert camera_files == [camera_path]
    with pytest.raises(sc.UserError, match="an input of this command"):
        run_preprocess(tub, "--camera", camera_path, "--save-camera", "car.toml")
    assert camera_path.read_text() == "horizon_row = 45"


def test_own_camera_file_can_only_be_created(tub, run_preprocess):
    run_preprocess(tub, "--save-camera", tub / "camera.toml")
    assert "horizon_row" in (tub / "camera.toml").read_text()
    for name in ("camera.toml", "recording.toml"):
        with pytest.raises(sc.UserError, match="part of a recording"):
            run_preprocess(tub, "--save-camera", tub / name)


@pytest.mark.parametrize(("flag", "name"), [("--calibration", "figure.png"), ("--save-camera", "car.toml")])
def test_unknown_camera_is_an_error_with_its_reason(tub, tmp_path, run_preprocess, monkeypatch, flag, name):
    calibration = Calibration(source=CalibrationSource.MOTION, problem="the car does not move")
    monkeypatch.setattr("steerclone.datasets.recording.resolve_calibration", lambda *_: calibration)
    with pytest.raises(sc.UserError, match="because the car does not move"):
        run_preprocess(tub, flag, name)
    assert not (tmp_path / name).exists()


def test_run_keeps_any_calibration_but_the_preset(tub, tmp_path):
    recording = sc.load_recording(tub)
    assert write_calibration_files(tmp_path / "run", recording) == tmp_path / "run/calibration.png"
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["calibration.png", "camera.toml"]
    recording.calibration = UNITY_CALIBRATION
    assert write_calibration_files(tmp_path / "preset_run", recording) is None
    assert not (tmp_path / "preset_run").exists()


def test_assumed_preset_is_reported_once(road, run_preprocess, monkeypatch, capsys, caplog):
    calibration = replace(UNITY_CALIBRATION, problem="the images are too dark")
    monkeypatch.setattr("steerclone.datasets.recording.resolve_calibration", lambda *_: calibration)
    for load in (sc.make_replay_env, sc.load_dataset, run_preprocess):
        caplog.clear()
        with caplog.at_level(logging.INFO):
            load(road)
        assert (caplog.text + capsys.readouterr().out).count("are assumed, because the images are too dark") == 1


def test_only_the_replay_of_another_vehicle_can_exceed_30_mph(tub, road, monkeypatch):
    metrics = sc.evaluate_policy(lambda observation: 0.0, replay=tub, speed_mph=60).metrics
    assert metrics.mean_speed_mph == pytest.approx(60)
    monkeypatch.undo()
    with pytest.raises(sc.UserError, match="speed_mph=60 is above 30"):
        sc.evaluate_policy(lambda observation: 0.0, replay=road, speed_mph=60)


@pytest.mark.parametrize(("vehicle_scale", "is_stalled"), [(1.0, True), (0.1, False)])
def test_stall_distance_is_scaled(vehicle_scale, is_stalled):
    assert StallDetector(vehicle_scale).detect_stall(11.0, StepInfo(0.5, 0.0, None)) == is_stalled


def test_zero_steering_is_not_a_turn_with_any_trim(tub):
    recording = sc.load_recording(tub)
    recording.calibration = replace(CALIBRATION, vehicle=replace(UNITY_VEHICLE, steering_trim=-0.2))
    recording.table["steering"] = 0.0
    summary = compute_data_summary([recording])
    assert (summary.left_turn_fraction, summary.right_turn_fraction) == (0, 0)
