"""Crops, labels, sampling and training with a camera and a vehicle other than Unity's."""

import logging
import math
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
from helpers import ROOT, write_recording

import steerclone as sc
from steerclone.core.camera import UNITY_CAMERA
from steerclone.core.geometry import MPS_PER_MPH
from steerclone.core.images import encode_jpeg
from steerclone.core.vehicle_profile import UNITY_VEHICLE
from steerclone.core.warp import CameraPoses
from steerclone.datasets.acceleration_labels import compute_acceleration_labels
from steerclone.datasets.calibration.result import Calibration, CalibrationSource
from steerclone.datasets.cropping import fit_crop
from steerclone.datasets.dataset import Dataset
from steerclone.datasets.frame_cache import FrameCache
from steerclone.datasets.labels import Labels, compute_lookahead_m
from steerclone.datasets.loading import report_data_problems
from steerclone.datasets.sampler import Sampler
from steerclone.datasets.split import split_rows
from steerclone.datasets.statistics import compute_data_summary
from steerclone.model_io.checkpoint import read_checkpoint
from steerclone.model_io.runtime import compile_graph
from steerclone.policies.novelty import NoveltyDetector, calibrate_detector
from steerclone.reporting.frame_examples import create_frame_examples
from steerclone.scripts import augment, preprocess
from steerclone.training.config_file import read_config_file
from steerclone.training.overfitting import format_overfitting_warning
from steerclone.training.pretrained import find_input_crop, report_rig_differences
from steerclone.training.progress import EpochMetrics, History
from steerclone.training.resolution import estimate_sample_count
from steerclone.training.sources import write_sources
from steerclone.utils.errors import UserError

SMALL_CAMERA = replace(UNITY_CAMERA.resize(160, 120), distortion=-0.1)
UNITY_CROP = preprocess.PILOTNET_SMALL_CROP
ROWS = np.array([10])


def create_recording(directory, camera=SMALL_CAMERA, vehicle=UNITY_VEHICLE, steering=(0.0,) * 40, speed_mph=20):
    """Return a recording at 10 Hz with this calibration. Every row has the same textured image, for every camera."""
    directory.mkdir(exist_ok=True)
    recording = sc.load_recording(write_recording(directory, [(value, 1, 0, 20) for value in steering]))
    height, width, _ = (camera or SMALL_CAMERA).frame_shape
    noise = np.random.default_rng(0).integers(0, 256, (height // 4, width // 4, 1), np.uint8).repeat(3, axis=2)
    image_path = directory / "texture.jpg"
    image_path.write_bytes(encode_jpeg(cv2.resize(noise, (width, height))))
    recording.image_paths = [[str(image_path)] * 3 for _ in steering]
    recording.frame_shape = (height, width, 3)
    recording.table["speed"] = float(speed_mph)
    problem = None if vehicle else "the test says so"
    recording.calibration = Calibration(source=CalibrationSource.FILE, camera=camera, vehicle=vehicle, problem=problem)
    return recording


def create_dataset(*recordings, **settings):
    frames = FrameCache(recordings, fit_crop(UNITY_CROP, recordings).downscale)
    return Dataset.from_recordings(recordings, frames, sc.TrainConfig(**settings).dataset_options)


def sample_batch(dataset, batch_size, **settings):
    config = sc.TrainConfig(**settings)
    crop = config.select_crop(dataset)
    augmenter = augment.create_augmenter(config, crop)
    augmenter = replace(augmenter, config=replace(augmenter.config, shadow_mask_count=2))
    return Sampler(dataset, crop, augmenter, seed=0).sample_batch(0, batch_size)


def compute_label(recording, right_m=0.0, yaw_rad=0.0, *, is_flipped=False, use_path=True, rows=ROWS):
    poses = CameraPoses(np.full(len(rows), right_m), np.full(len(rows), yaw_rad), is_flipped=is_flipped)
    labels = Labels.from_recordings([recording], use_path=use_path)
    return augment.create_augmenter(sc.TrainConfig(), UNITY_CROP).compute_steering(labels, rows, poses)


def test_crop_covers_the_same_scene_at_another_frame_size(tmp_path):
    camera = replace(UNITY_CAMERA.resize(640, 480), left_margin_px=13, right_margin_px=30)
    crop = fit_crop(UNITY_CROP, [create_recording(tmp_path, camera)])
    assert (crop.top, crop.bottom, crop.shape) == (3 * UNITY_CROP.top, 3 * UNITY_CROP.bottom, UNITY_CROP.shape)
    assert (crop.downscale, crop.left_margin, crop.right_margin) == (4, 16, 32)


def test_crop_is_the_whole_frame_without_a_camera(tmp_path):
    assert fit_crop(UNITY_CROP, [create_recording(tmp_path, None, None)]) == sc.InputCrop(0, 120, 48, 80)


@pytest.mark.parametrize("pitch_deg", [-50, 50])
def test_crop_is_valid_when_the_horizon_is_outside_the_frame(tmp_path, pitch_deg):
    camera = replace(SMALL_CAMERA, pitch_rad=math.radians(pitch_deg))
    crop = fit_crop(UNITY_CROP, [create_recording(tmp_path, camera)])
    assert 0 <= crop.top <= crop.bottom - 25


@pytest.mark.parametrize(
    ("width", "height", "downscale"), [(160, 120, 1), (243, 191, 2), (1916, 602, 8), (1920, 1080, 16)]
)
def test_training_and_driving_get_the_same_pixels(tmp_path, width, height, downscale):
    camera = replace(UNITY_CAMERA.resize(width, height), left_margin_px=5, right_margin_px=11)
    dataset = create_dataset(create_recording(tmp_path, camera, steering=(0.0,) * 3))
    crop = sc.TrainConfig().select_crop(dataset)
    assert crop.downscale == downscale
    image = dataset.frames.read_full_frame(0)[None].astype(np.float32)
    for layer in preprocess.build_crop_layers(crop, camera.frame_shape):
        image = layer(image)
    assert np.abs(sample_batch(dataset, 1, augment="none").images["frame"] - np.asarray(image)).mean() < 1


@pytest.mark.parametrize("use_path", [True, False])
def test_labels_of_a_scaled_vehicle_equal_those_of_a_full_size_one(tmp_path, use_path):
    steering = 0.2 * np.sin(np.arange(60) / 7)
    vehicle = replace(
        UNITY_VEHICLE,
        steering_gain_per_m=10 * UNITY_VEHICLE.steering_gain_per_m,
        response_s_per_mps=10 * UNITY_VEHICLE.response_s_per_mps,
        width_m=UNITY_VEHICLE.width_m / 10,
    )
    large = create_recording(tmp_path / "large", steering=steering)
    expected = compute_label(large, 0.8, 0.05, use_path=use_path)
    small = create_recording(tmp_path / "small", vehicle=vehicle, steering=steering, speed_mph=2)
    assert compute_label(small, 0.08, 0.05, use_path=use_path) == pytest.approx(expected)


@pytest.mark.parametrize("use_path", [True, False])
def test_labels_follow_the_sign_and_flip_about_the_trim(tmp_path, use_path):
    untrimmed = create_recording(tmp_path / "untrimmed")
    correction = compute_label(untrimmed, 0.8, use_path=use_path).item()
    vehicle = replace(UNITY_VEHICLE, steering_gain_per_m=-UNITY_VEHICLE.steering_gain_per_m, steering_trim=0.1)
    recording = create_recording(tmp_path / "trimmed", vehicle=vehicle, steering=(0.1,) * 40)
    assert correction < -0.05
    assert compute_label(recording, 0.8, use_path=use_path) == pytest.approx(0.1 - correction)
    assert compute_label(recording, 0.8, is_flipped=True, use_path=use_path) == pytest.approx(0.1 + correction)


def test_label_is_the_command_whatever_its_lag(tmp_path):
    steering = np.repeat([0.0, 0.3, -0.2], 20)
    rows = np.arange(5, 45)
    poses = CameraPoses(np.zeros(len(rows)), np.zeros(len(rows)))
    prompt, delayed = (
        Labels.from_recordings([create_recording(tmp_path / name, vehicle=vehicle, steering=steering)], use_path=True)
        for name, vehicle in (("prompt", UNITY_VEHICLE), ("delayed", replace(UNITY_VEHICLE, steering_lag_s=0.3)))
    )
    expected = prompt.compute_pursuit_steering(rows, poses)
    assert delayed.compute_pursuit_steering(rows, poses) == pytest.approx(expected, abs=1e-3)


def test_label_at_the_recorded_pose_is_the_smoothed_log(tmp_path):
    key_presses = np.concatenate([np.zeros(20), np.tile([0.6, 0.0], 20)])
    recording = create_recording(tmp_path, steering=key_presses)
    assert compute_label(recording, rows=np.array([14, 40, 41])) == pytest.approx([0, 0.3, 0.3], abs=1e-3)


def test_label_corrects_the_drift_during_the_lag(tmp_path):
    delayed = create_recording(tmp_path / "delayed", vehicle=replace(UNITY_VEHICLE, steering_lag_s=0.3))
    drift_m = 0.3 * 20 * MPS_PER_MPH * math.sin(0.05)
    expected = compute_label(create_recording(tmp_path / "prompt"), drift_m, 0.05)
    assert compute_label(delayed, 0.0, 0.05) == pytest.approx(expected, abs=1e-3)


def test_fast_vehicle_has_a_long_lookahead_and_labels_that_include_understeer(tmp_path):
    vehicle = replace(UNITY_VEHICLE, understeer_s2_per_m2=0.002)
    recording = create_recording(tmp_path, vehicle=vehicle, steering=(0.1,) * 60, speed_mph=23 / MPS_PER_MPH)
    assert compute_lookahead_m(recording) == pytest.approx(0.5 * 23)
    assert compute_label(recording, rows=np.array([30])) == pytest.approx(0.1, abs=1e-3)


def test_each_recording_is_augmented_as_far_as_its_calibration_allows(tmp_path, caplog):
    caplog.set_level(logging.INFO, "steerclone")
    dataset = create_dataset(
        create_recording(tmp_path / "calibrated"),
        create_recording(tmp_path / "camera", vehicle=None),
        create_recording(tmp_path / "unknown", None, None),
    )
    batch = sample_batch(dataset, 96)
    is_calibrated = batch.rows < 40
    assert np.array_equal(batch.poses.right_m != 0, is_calibrated)
    assert np.array_equal(batch.steering != 0, is_calibrated)
    assert set(batch.rows[batch.is_flipped] // 40) == {0, 1, 2}
    assert not dataset.frames.has_image[:, 1:].any()
    report_data_problems(dataset)
    assert "camera: the vehicle's response to steering is unknown" in caplog.text
    assert "because the test says so" in caplog.text
    assert "unknown: the camera's geometry is unknown" in caplog.text


def test_yaw_stays_within_a_narrow_field_of_view(tmp_path):
    camera = replace(SMALL_CAMERA, focal_x_px=600.0, focal_y_px=600.0, pitch_rad=0.0)
    poses = sample_batch(create_dataset(create_recording(tmp_path, camera)), 128).poses
    assert 0.15 < np.degrees(np.abs(poses.yaw_rad).max()) / camera.field_of_view_deg < 0.3


def test_opposite_signs_and_different_frame_sizes_are_rejected(tmp_path):
    recording = create_recording(tmp_path / "right")
    vehicle = replace(UNITY_VEHICLE, steering_gain_per_m=-0.1)
    with pytest.raises(UserError, match="right and left cannot be trained on together: positive steering"):
        create_dataset(recording, create_recording(tmp_path / "left", vehicle=vehicle))
    with pytest.raises(UserError, match="160x120 and 200x100"):
        create_dataset(recording, create_recording(tmp_path / "wide", UNITY_CAMERA.resize(200, 100)))


@pytest.mark.parametrize("pedals", ["none", "separate"])
def test_excluded_rows_are_never_used(tmp_path, caplog, pedals):
    caplog.set_level(logging.INFO, "steerclone")
    recording = create_recording(tmp_path, None, None, steering=(0.0,) * 80)
    recording.table.loc[20:39, "excluded"] = True
    dataset = create_dataset(recording, validation_fraction=0.3, pedals=pedals)
    rows = np.concatenate([dataset.training_rows, dataset.validation_rows])
    assert not recording.get_column("excluded")[np.union1d(rows, dataset.signals.previous_row[rows])].any()
    report_data_problems(dataset)
    assert "skipping 20 rows marked as excluded" in caplog.text

    recording.table["excluded"] = True
    with pytest.raises(UserError, match="is not excluded"):
        create_dataset(recording)


def test_measured_speed_weights_rows_but_is_not_reported_in_real_units(tmp_path):
    recording = create_recording(tmp_path, replace(SMALL_CAMERA, is_height_assumed=True), speed_mph=math.nan)
    recording.calibration = replace(recording.calibration, speed_mps=np.repeat([0.0, 8.0], (10, 30)))
    dataset = create_dataset(recording, validation_fraction=0)
    assert dataset.training_rows.tolist() == list(range(10, 40))
    summary = compute_data_summary([recording])
    assert (summary.distance_km, summary.median_speed_mph, summary.stationary_fraction) == (None, None, 0.25)
    notes = {
        example.name: example.note
        for example in create_frame_examples(dataset, sc.TrainConfig(), augment.create_augmenter)
    }
    assert "camera heights" in notes["Lateral shift"]


def test_model_stores_its_camera_vehicle_and_crop(tmp_path, caplog):
    camera = replace(UNITY_CAMERA.resize(400, 300), left_margin_px=9, right_margin_px=20)
    vehicle = replace(UNITY_VEHICLE, steering_trim=0.05)
    settings = {"epochs": 1, "samples_per_epoch": 32, "batch_size": 16, "novelty": False, "augment": "town"}
    dataset = create_dataset(create_recording(tmp_path / "data", camera, vehicle), **settings)
    result = sc.train_model(dataset, sc.TrainConfig(**settings))
    result.save_checkpoint(tmp_path / "model.h5")

    checkpoint = read_checkpoint(tmp_path / "model.h5")
    assert (checkpoint.camera, checkpoint.vehicle) == (camera, vehicle)
    assert "camera" not in checkpoint.metadata["recipe"]
    assert find_input_crop(checkpoint) == result.config.select_crop(dataset)
    frames = dataset.frames.read_full_frame(0)[None].astype(np.float32)
    expected = np.asarray(result.keras_model(frames)).item()
    assert np.ravel(compile_graph(checkpoint.graph)(frames)) == pytest.approx(expected, abs=1e-5)

    report_rig_differences(checkpoint, dataset.rig)
    assert "differs" not in caplog.text
    report_rig_differences(checkpoint, replace(dataset.rig, camera=replace(camera, pitch_rad=0.0)))
    assert "differs from that of model.h5: the horizon is at row" in caplog.text


def test_camera_file_is_relative_to_the_config_file(tmp_path):
    (tmp_path / "config.toml").write_text('camera = "car.toml"')
    config = sc.TrainConfig(**read_config_file(tmp_path / "config.toml"))
    assert config.dataset_options.camera == (tmp_path / "car.toml").resolve()


@pytest.mark.parametrize(
    ("training_loss", "validation_loss", "is_overfitted"),
    [(0.0015, 0.026, True), (0.02, 0.026, False), (0.0001, 0.002, False)],
)
def test_overfitting_warning(tmp_path, training_loss, validation_loss, is_overfitted):
    dataset = create_dataset(create_recording(tmp_path, None, None, steering=(0.0,) * 70), validation_fraction=0.5)
    history = History([EpochMetrics(1, training_loss, validation_loss, {}, {})], best_epoch=1, baseline_error=0.08)
    assert ("--camera" in (format_overfitting_warning(history, dataset, sc.TrainConfig()) or "")) == is_overfitted


def test_a_vehicle_key_does_not_change_the_recipe_for_unitys_camera(tmp_path):
    steering = np.tile([0.0, 0.05], 200)
    preset, trimmed = (
        create_dataset(create_recording(tmp_path / name, UNITY_CAMERA, vehicle, steering))
        for name, vehicle in (("preset", UNITY_VEHICLE), ("trimmed", replace(UNITY_VEHICLE, steering_trim=0.001)))
    )
    assert trimmed.labels.lookahead_m == pytest.approx(preset.labels.lookahead_m)
    assert not trimmed.labels.feedforward.any()
    assert estimate_sample_count(trimmed) == estimate_sample_count(preset)
    config = augment.AUGMENTATIONS["full"]
    assert augment.get_pitch_range_px(trimmed.labels, ROWS, config).ravel().tolist() == list(config.pitch_range_px)
    assert augment.compute_max_yaw_std_rad(trimmed.rig) == np.inf


@pytest.mark.parametrize("is_speed_measured", [False, True])
def test_exclusions_do_not_move_the_validation_split(tmp_path, monkeypatch, is_speed_measured):
    def resolve_calibration(footage, camera_file):
        speed_mps = np.array([8.0 if path else 0.0 for path in footage.image_paths]) if is_speed_measured else None
        return Calibration(
            source=CalibrationSource.MOTION, camera=SMALL_CAMERA, vehicle=UNITY_VEHICLE, speed_mps=speed_mps
        )

    monkeypatch.setattr("steerclone.datasets.recording.resolve_calibration", resolve_calibration)
    recording = sc.load_recording(write_recording(tmp_path, [(0, 1, 0, 20)] * 80))
    expected_masks = split_rows(recording, 0.2)
    sc.add_exclusion(recording, range(5, 35))
    assert np.array_equal(split_rows(sc.load_recording(tmp_path), 0.2), expected_masks)


def test_from_reuses_the_camera_file_of_a_source(tmp_path, caplog):
    directory = write_recording(tmp_path / "data", [(0.1, 1, 0, 20)] * 8)
    camera_path = tmp_path / "car.toml"
    camera_path.write_text("steering_trim = 0.05")
    model_path = shutil.copyfile(ROOT / "saved_models/lake.h5", tmp_path / "model.h5")
    write_sources(tmp_path, [sc.load_recording(directory, camera=camera_path)])
    config = sc.TrainConfig(pretrained=model_path)
    assert sc.load_dataset(directory, config, quiet=True).rig.steering_trim == 0.05
    camera_path.unlink()
    assert sc.load_dataset(directory, config, quiet=True).rig.steering_trim == 0
    assert "car.toml, which has been moved or deleted" in caplog.text


@pytest.mark.parametrize("source", [CalibrationSource.PRESET, CalibrationSource.MOTION])
def test_the_brake_reverses_only_unitys_car(tmp_path, source):
    recording = sc.load_recording(write_recording(tmp_path, [(0, 0, 0.2, speed_mph / 2) for speed_mph in range(10)]))
    recording.calibration = Calibration(source=source, camera=replace(UNITY_CAMERA, yaw_rad=0), vehicle=UNITY_VEHICLE)
    is_other_car = source == CalibrationSource.MOTION
    assert bool(recording.trajectories) == is_other_car
    assert np.allclose(compute_acceleration_labels(recording), -0.2) == is_other_car


@pytest.mark.parametrize(("hood_row", "is_novel"), [(120, True), (100, False)])
def test_the_novelty_alarm_omits_only_the_hood_of_the_camera(hood_row, is_novel):
    frame = np.full(SMALL_CAMERA.frame_shape, 120, np.uint8)
    attachment = calibrate_detector([frame], [], camera=replace(SMALL_CAMERA, hood_row=hood_row))
    frame[102:] = 255
    assert (NoveltyDetector(attachment.settings)(frame) > 1) == is_novel
