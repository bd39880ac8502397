"""The camera model, and view synthesis through a lens with distortion."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steerclone.core import geometry
from steerclone.core.camera import UNITY_CAMERA, CameraModel
from steerclone.core.warp import CameraPoses, InputCrop, ViewSynthesizer

cameras = st.builds(
    CameraModel,
    width=st.just(160),
    height=st.just(120),
    hood_row=st.integers(90, 120),
    focal_x_px=st.floats(90, 300),
    focal_y_px=st.floats(90, 300),
    principal_column=st.floats(70, 90),
    principal_row=st.floats(50, 70),
    distortion=st.floats(-0.5, 0.2),
    yaw_rad=st.floats(-0.1, 0.1),
    pitch_rad=st.floats(-0.1, 0.4),
    roll_rad=st.floats(-0.2, 0.2),
    height_m=st.floats(0.1, 2),
)
pixels = st.tuples(st.floats(0, 159), st.floats(0, 119)).map(np.array)
PINHOLE_CAMERA = replace(UNITY_CAMERA.resize(160, 120), hood_row=120)


@given(cameras, pixels, st.floats(0.1, 50))
def test_a_ray_of_any_length_projects_to_its_pixel(camera, pixel, length):
    assert camera.project_rays(length * camera.compute_rays(pixel)) == pytest.approx(pixel, abs=1e-6)


@given(cameras, st.floats(-1, 1), st.floats(3, 30))
def test_the_ray_of_a_projected_ground_point_meets_the_ground_there(camera, right_heights, ahead_heights):
    pixel = camera.project_ground_points(camera.height_m * right_heights, camera.height_m * ahead_heights)
    ray = camera.make_rotation() @ camera.compute_rays(pixel)
    assert ray / ray[1] == pytest.approx([right_heights, 1, ahead_heights], abs=1e-6)


@given(cameras, pixels)
def test_aiming_sets_the_vanishing_point_and_keeps_the_roll(camera, pixel):
    aimed = camera.aim_at_vanishing_point(*pixel)
    assert aimed.vanishing_point == pytest.approx(pixel, abs=1e-6)
    assert replace(aimed, yaw_rad=camera.yaw_rad, pitch_rad=camera.pitch_rad) == camera


@given(cameras, pixels, st.integers(16, 1920), st.integers(16, 1080))
def test_resizing_keeps_the_ray_of_each_point_in_the_image(camera, pixel, width, height):
    resized = camera.resize(width, height)
    resized_pixel = (pixel + 0.5) * (width / camera.width, height / camera.height) - 0.5
    assert resized.compute_rays(resized_pixel) == pytest.approx(camera.compute_rays(pixel), abs=1e-9)
    assert resized.field_of_view_deg == pytest.approx(camera.field_of_view_deg)
    assert resized.hood_row == pytest.approx(camera.hood_row * height / camera.height, abs=0.501)


def render_view(camera, right_m=0.0, yaw_rad=0.0, ahead_m=0.0):
    """Return the exact image of a smooth pattern on flat ground, which fades into a sky that varies with azimuth."""
    grid_px = np.dstack(np.meshgrid(np.arange(camera.width), np.arange(camera.height)))
    rotation = geometry.make_rotation(yaw_rad) @ camera.make_rotation()
    right, down, forward = np.moveaxis(camera.compute_rays(grid_px) @ rotation.T, -1, 0)
    distances = camera.height_m / np.maximum(down, 1e-3)
    x_m = right_m + distances * right
    z_m = ahead_m + distances * forward
    ground = np.sin(2 * x_m) * np.sin(z_m) * np.exp(-((np.hypot(x_m, z_m) / 12) ** 2))
    sky = np.sin(12 * np.arctan2(right, forward)) * np.clip(-5 * down / np.hypot(right, forward), 0, 1)
    return np.dstack([np.round(128 + 100 * (ground + sky))] * 3).astype(np.uint8)


def warp_view(camera, frame, right_m, yaw_rad, ahead_m):
    poses = CameraPoses(np.array([right_m]), np.array([yaw_rad]), ahead_m)
    synthesizer = ViewSynthesizer(poses, np.zeros(1, int), InputCrop.from_frame_shape(frame.shape), camera)
    return synthesizer.warp_frame(0, frame).astype(float)


POSES = [(0.4, 0.0, 0.0), (0.0, -0.1, 0.0), (-0.3, 0.08, 0.5)]


@pytest.mark.parametrize("pose", POSES)
def test_the_lens_warp_without_distortion_equals_the_pinhole_warp(pose):
    frame = render_view(PINHOLE_CAMERA)
    lens_view = warp_view(replace(PINHOLE_CAMERA, distortion=-1e-9), frame, *pose)
    differences = np.abs(lens_view - warp_view(PINHOLE_CAMERA, frame, *pose))
    assert differences.mean() < 0.5  # OpenCV interpolates the grid in steps of 1/32 of a cell, which is 0.2 pixels
    assert np.quantile(differences, 0.99) <= 3


@pytest.mark.parametrize("pose", POSES)
@pytest.mark.parametrize("distortion", [-0.4, -0.15, 0.05])
def test_the_lens_warp_matches_the_rendered_view(distortion, pose):
    camera = replace(PINHOLE_CAMERA, distortion=distortion)
    frame = render_view(camera)
    visible = np.s_[10:-10, 25:-25]  # the border shows what the source frame did not
    expected = render_view(camera, *pose)[visible].astype(float)
    assert np.abs(frame[visible] - expected).mean() > 5
    assert np.abs(warp_view(camera, frame, *pose)[visible] - expected).mean() < 1
