"""View synthesis, steering labels, photometric augmentation, balancing and the validation split."""

import logging

import cv2
import numpy as np
import PIL.Image
import pytest
from helpers import render_ground, run_script, write_recording
from hypothesis import given
from hypothesis import strategies as st

import steerclone as sc
from steerclone.cli.augment_command import load_subset
from steerclone.core import geometry
from steerclone.core.camera import UNITY_CAMERA
from steerclone.core.warp import CameraPoses, InputCrop, ViewSynthesizer
from steerclone.datasets.dataset import DatasetOptions
from steerclone.datasets.labels import Labels, compute_lookahead_m
from steerclone.datasets.sampler import Sampler
from steerclone.datasets.split import split_rows
from steerclone.models.registry import BACKBONES
from steerclone.scripts import augment, model  # noqa: F401 (model registers the PilotNet backbones)

BACKBONE_NAMES = tuple(BACKBONES)
CENTER_CAMERA = np.array([0])
ROW_INDICES = np.array([5])


def make_poses(right_m=0.0, yaw_rad=0.0, **options):
    """Return a batch of one pose."""
    return CameraPoses(np.array([right_m]), np.array([yaw_rad]), **options)


def compute_ground_color(x_m, z_m):
    """A smooth texture that has no left-right symmetry."""
    red = 127 + 100 * np.sin(x_m + 1)
    green = 127 + 100 * np.sin(z_m)
    return np.stack([red, green, np.zeros_like(x_m)], axis=-1)


def create_recording(directory, log_values):
    return sc.load_recording(write_recording(directory, log_values))


def create_sampler(dataset, crop, **settings):
    return Sampler(dataset, crop, augment.create_augmenter(sc.TrainConfig(**settings), crop), seed=0)


def compute_label(labels, poses, **settings):
    """Return the steering label that training gives to `ROW_INDICES` at `poses`."""
    augmenter = augment.create_augmenter(sc.TrainConfig(**settings), InputCrop(height=8, width=8))
    return augmenter.compute_steering(labels, ROW_INDICES, poses)


@pytest.fixture
def straight_recording(tmp_path):
    return create_recording(tmp_path, [(0, 1, 0, 20)] * 40)


@given(st.floats(-1.2, 1.2), st.floats(-0.1, 0.1), st.floats(-0.3, 0.5))
def test_warped_frame_matches_a_frame_rendered_at_that_pose(right_m, yaw_rad, ahead_m):
    poses = make_poses(right_m, yaw_rad, ahead_m=ahead_m)
    cameras = poses.find_nearest_cameras(np.ones((1, 3), bool))
    source = render_ground(compute_ground_color, geometry.CAMERA_RIGHT_M[cameras[0]], 0, 0)
    warped = ViewSynthesizer(poses, cameras, InputCrop(), UNITY_CAMERA).warp_frame(0, source)
    expected = render_ground(compute_ground_color, right_m, ahead_m, yaw_rad)
    assert np.abs(warped.astype(int) - expected)[75:125, 70:250].mean() < 1


@pytest.mark.parametrize("backbone_name", BACKBONE_NAMES)
def test_warping_into_a_crop_matches_cropping_the_warped_frame(backbone_name):
    crop = sc.TrainConfig(net=backbone_name).crop
    poses = make_poses(0.3, 0.05)
    frame = render_ground(compute_ground_color, 0, 0, 0)
    warped_frame = ViewSynthesizer(poses, CENTER_CAMERA, InputCrop(), UNITY_CAMERA).warp_frame(0, frame)
    expected = cv2.resize(warped_frame[crop.top : crop.bottom], crop.size, interpolation=cv2.INTER_AREA)

    scale = 1 / crop.downscale
    downscaled = cv2.resize(frame, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    warped_crop = ViewSynthesizer(poses, CENTER_CAMERA, crop, UNITY_CAMERA).warp_frame(0, downscaled)

    first_near_row = (80 - crop.top) * crop.height // (crop.bottom - crop.top)  # the texture aliases at the horizon
    assert np.abs(warped_crop.astype(int) - expected)[first_near_row:].mean() < 1.5


def test_flipped_frame_matches_a_frame_of_the_reflected_scene():
    frame = render_ground(compute_ground_color, 0, 0, 0)
    flipped = ViewSynthesizer(make_poses(is_flipped=True), CENTER_CAMERA, InputCrop(), UNITY_CAMERA).warp_frame(
        0, frame
    )
    expected = render_ground(lambda x_m, z_m: compute_ground_color(-x_m, z_m), 0, 0, 0)
    assert np.abs(flipped.astype(int) - expected)[75:125, 20:300].mean() < 1


def test_path_labels_steer_toward_the_driven_path(straight_recording):
    labels = Labels.from_recordings([straight_recording], use_path=True)
    expected = geometry.compute_pursuit_steering(-0.8, compute_lookahead_m(straight_recording)[0])
    assert labels.compute_steering(ROW_INDICES) == 0
    assert compute_label(labels, make_poses()) == 0
    assert compute_label(labels, make_poses(0.8)) == pytest.approx(expected)
    assert compute_label(labels, make_poses(0.8, is_flipped=True)) == pytest.approx(-expected)
    assert compute_label(labels, make_poses(yaw_rad=-0.1)) > 0.05


def test_path_labels_smooth_keyboard_pulses_to_their_mean(tmp_path):
    log_values = [(0.4 if row % 4 == 0 else 0, 1, 0, 15) for row in range(200)]
    labels = Labels.from_recordings([create_recording(tmp_path, log_values)], use_path=True)
    assert labels.compute_steering(np.arange(10, 170)) == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize(("camera_index", "expected"), [(0, 0.0), (1, 0.25), (2, -0.25)])
def test_offset_labels_add_side_offset_for_the_side_cameras(straight_recording, camera_index, expected):
    labels = Labels.from_recordings([straight_recording], use_path=False)
    poses = make_poses(geometry.CAMERA_RIGHT_M[camera_index])
    assert compute_label(labels, poses, side_offset=0.25) == pytest.approx(expected)


def test_log_without_speed_falls_back_to_offset_labels(tmp_path, caplog):
    caplog.set_level(logging.INFO, "steerclone")
    log_path = write_recording(tmp_path, [(0.3, 1, 0)] * 20) / "driving_log.csv"
    log_path.write_text("center,left,right,steering,throttle,brake\n" + log_path.read_text())
    dataset = sc.load_dataset(log_path, sc.TrainConfig())
    assert dataset.labels.compute_steering(ROW_INDICES) == 0.3
    assert "no speed" in caplog.text


@pytest.mark.parametrize(("height", "width"), [(160, 320), (120, 160), (66, 200)])
def test_brightness_and_shadow_apply_to_any_image_size(height, width):
    rng = np.random.default_rng(0)
    image = rng.integers(0, 256, (height, width, 3), np.uint8)

    (color_matrix,) = augment.sample_color_matrices(rng, 1, augment.AugmentationConfig())
    adjusted = image.copy()
    augment.adjust_brightness(adjusted, color_matrix)
    expected = (image @ color_matrix[:, :3].T + color_matrix[:, 3]).clip(0, 255)
    assert np.abs(adjusted - expected).max() <= 1

    shadow_mask = augment.sample_shadow_mask(rng, height, width)
    shadowed = image.copy()
    augment.apply_shadow(shadowed, shadow_mask)
    assert np.abs(shadowed - image * (shadow_mask / 255)).max() <= 1


def test_brightness_saturates_at_255():
    image = np.full((4, 4, 3), 250, np.uint8)
    augment.adjust_brightness(image, 1.2 * np.eye(3, 4))
    assert (image == 255).all()


def test_sampling_does_not_modify_cached_frames(road):
    dataset = sc.load_dataset(road, DatasetOptions())
    originals = [dataset.frames.get_frame(row, 0).copy() for row in range(500)]
    create_sampler(dataset, InputCrop(bottom=136, height=136), augment="light").sample_batch(0, 64)
    for row, original in enumerate(originals):
        assert np.array_equal(dataset.frames.get_frame(row, 0), original)


def test_preview_samples_only_the_rows_that_it_loaded(road):
    dataset = load_subset([road], DatasetOptions(), max_row_count=50)
    assert 40 < len(dataset.training_rows) <= 50
    batch = create_sampler(dataset, InputCrop()).sample_batch(0, 24)
    assert (batch.rows % 11 == 0).all()


def test_balancing_upweights_rare_steering(tmp_path):
    directory = write_recording(tmp_path, [(0, 1, 0, 20)] * 190 + [(0.4, 1, 0, 20)] * 10)
    dataset = sc.load_dataset(directory, DatasetOptions(labels="offset"), quiet=True)
    assert 0.15 < dataset.probabilities[dataset.training_rows >= 190].sum() < 0.5


@pytest.mark.parametrize("validation_fraction", [0.1, 0.2, 0.5])
def test_validation_segments_are_contiguous_and_separated_from_training_rows(tmp_path, validation_fraction):
    recording = create_recording(tmp_path, [(0, 1, 0, 20)] * 1200)
    is_training, is_validation = split_rows(recording, validation_fraction)
    assert is_validation.mean() == pytest.approx(validation_fraction, abs=0.01)
    boundary_count = np.count_nonzero(np.diff(is_validation))
    assert boundary_count <= 2 * round(validation_fraction * 10)
    row_distances = np.abs(np.flatnonzero(is_training)[:, None] - np.flatnonzero(is_validation))
    assert row_distances.min() >= 5


def test_command_writes_an_image_grid(road, tmp_path):
    run_script("augment.py", road, "--out", "samples.png", cwd=tmp_path)
    image_grid = np.asarray(PIL.Image.open(tmp_path / "samples.png"))
    assert image_grid.shape[1] > 4 * 320
    assert image_grid.std() > 20
