"""Rendered footage with a known camera and vehicle, for the tests in calibration/."""

import math

import cv2
import numpy as np
from helpers import write_recording

from steerclone.core import geometry
from steerclone.core.camera import CameraModel
from steerclone.core.images import encode_jpeg
from steerclone.core.vehicle import BicycleModel
from steerclone.core.vehicle_profile import VehicleProfile
from steerclone.datasets.calibration.footage import Footage

ROW_COUNT = 80
STEP_S = 0.1
SPEED_MPS = 1.0
TEXELS_PER_M = 100
CAMERA = CameraModel(
    width=128,
    height=96,
    hood_row=96,
    focal_x_px=90,
    focal_y_px=90,
    principal_column=63.5,
    principal_row=47.5,
    distortion=-0.2,
    pitch_rad=0.15,
    height_m=0.2,
)
VEHICLE = VehicleProfile(
    steering_gain_per_m=-0.8, steering_trim=0.1, steering_lag_s=0.2, width_m=0.32, camera_ahead_m=0.15
)


def make_texture(seed, size):
    noise = np.random.default_rng(seed).normal(size=(size, size)).astype(np.float32)
    texture = cv2.GaussianBlur(noise, (0, 0), 2) + 2 * cv2.GaussianBlur(noise, (0, 0), 6)
    return (128 + 45 * texture / texture.std()).clip(0, 255).astype(np.uint8)


def render_drive(camera):
    """Return the frames and the steering of VEHICLE on a textured floor, with textured scenery at infinity."""
    floor = make_texture(0, 512)
    scenery = make_texture(1, 512)
    large_camera = camera.resize(2 * camera.width, 2 * camera.height)  # for antialiasing
    grid_px = np.dstack(np.meshgrid(np.arange(large_camera.width), np.arange(large_camera.height)))
    right, down, forward = np.float32(np.moveaxis(large_camera.compute_rays(grid_px) @ camera.make_rotation().T, -1, 0))
    azimuths_rad = np.arctan2(right, forward)
    slopes = down / np.hypot(right, forward)
    ranges = TEXELS_PER_M * camera.height_m / np.maximum(slopes, 0.02)

    def get_steering(time_s):
        return 0.45 * math.sin(1.7 * time_s) + 0.25 * math.sin(3.9 * time_s)

    car = BicycleModel(speed_mps=SPEED_MPS, profile=VEHICLE)
    frames = []
    for row in range(ROW_COUNT):
        x, z = (TEXELS_PER_M * float(value) for value in car.get_camera_position_m())
        headings_rad = azimuths_rad + car.heading_rad
        floor_texels = (x + ranges * np.sin(headings_rad), z + ranges * np.cos(headings_rad))
        floor_view = cv2.remap(floor, *floor_texels, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)
        scenery_view = cv2.remap(scenery, 140 * headings_rad, 140 * slopes, cv2.INTER_LINEAR, None, cv2.BORDER_WRAP)
        view = np.where(slopes > 0.02, floor_view, scenery_view)
        frames.append(np.dstack([cv2.resize(view, (camera.width, camera.height), interpolation=cv2.INTER_AREA)] * 3))
        for fraction in (0.125, 0.375, 0.625, 0.875):
            car.integrate_pose(get_steering((row + fraction) * STEP_S - VEHICLE.steering_lag_s), STEP_S / 4)
    return frames, np.array([get_steering(row * STEP_S) for row in range(ROW_COUNT)])


def write_footage(directory, frames, steering=None, **fields):
    paths = [directory / f"{index}.jpg" for index in range(len(frames))]
    for path, frame in zip(paths, frames, strict=True):
        path.write_bytes(encode_jpeg(frame))
    return Footage(
        frame_shape=frames[0].shape,
        image_paths=list(map(str, paths)),
        time_s=STEP_S * np.arange(1, len(frames) + 1),
        episodes=np.zeros(len(frames), int),
        steering=np.zeros(len(frames)) if steering is None else steering,
        speed_mps=np.full(len(frames), np.nan),
        **fields,
    )


def write_unity_layout(directory, frames, steering):
    write_recording(directory, [(round(value, 4), 0.2, 0, SPEED_MPS / geometry.MPS_PER_MPH) for value in steering])
    for path, frame in zip(sorted((directory / "IMG").glob("center*")), frames, strict=True):
        path.write_bytes(encode_jpeg(frame))
    return remove_side_images(directory)


def remove_side_images(directory):
    for path in directory.glob("IMG/[lr]*"):
        path.unlink()
    return directory


def write_camera_file(directory, text):
    path = directory / "camera.toml"
    path.write_text(text, encoding="utf-8")
    return path
