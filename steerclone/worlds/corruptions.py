"""Image corruptions that emulate bad weather and bad optics in any environment.

Each takes a frame, a severity from 0 to 1, the episode time in seconds and the frame's camera, and returns a new frame.
The sizes below are for Unity's camera. Pixels are scaled with the frame, and meters with the camera's height.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import cv2
import numpy as np

from steerclone.core.arrays import FloatArray, Image
from steerclone.core.camera import UNITY_CAMERA, CameraModel
from steerclone.core.env_geometry import get_env_geometry
from steerclone.core.geometry import CAMERA_HEIGHT_M, FOCAL_PX, FRAME_HEIGHT, FRAME_WIDTH
from steerclone.core.types import Action, Environment, Observation, StepInfo

RAMP_FRACTION = 0.5  # of the route, over which the severity rises from 0 to 1, since real conditions change gradually
FOG_VISIBILITY_M = 12.0  # distance at which 95% of the contrast is lost, at full severity
FOG_GRAY_LEVEL = 205
FOG_MIN_ROWS_BELOW_HORIZON = 6  # higher rows count as equally distant
RAIN_SPEED_PX_PER_S = 1700
RAIN_STREAK_COUNT = 900
MIN_EXPOSURE = 0.04  # gain at full severity
NOISE_MEAN = 8  # gray levels; keeps the noise texture non-negative, and is subtracted again
GLARE_RADIUS_PX = 110
MAX_BLUR_SIGMA_PX = 7.0


def apply_fog(frame: Image, severity: float, time_s: float, camera: CameraModel = UNITY_CAMERA) -> Image:
    """Blend toward gray with the distance of flat ground at each image row."""
    rows_below_horizon = (np.arange(camera.height) - _get_horizon_row(camera)) * (FOCAL_PX / camera.focal_y_px)
    distance_m = FOCAL_PX * CAMERA_HEIGHT_M / np.maximum(rows_below_horizon, FOG_MIN_ROWS_BELOW_HORIZON)
    row_transmittance = np.exp(-3 * severity**2 * distance_m / FOG_VISIBILITY_M).astype(np.float32)
    transmittance = np.repeat(row_transmittance[:, None], camera.width, axis=1)
    return cv2.blendLinear(frame, np.full_like(frame, FOG_GRAY_LEVEL), transmittance, 1 - transmittance)


def apply_rain(frame: Image, severity: float, time_s: float, camera: CameraModel = UNITY_CAMERA) -> Image:
    """Blur and dim the frame, and add falling streaks."""
    top = FRAME_HEIGHT - int(time_s * RAIN_SPEED_PX_PER_S) % FRAME_HEIGHT
    blurred = _blur_frame(frame, 1.5 * severity)
    streaks = cv2.resize(_make_rain_texture()[top : top + FRAME_HEIGHT], (camera.width, camera.height))
    return cv2.addWeighted(blurred, 1 - 0.4 * severity, streaks, severity, 0)


def apply_darkness(frame: Image, severity: float, time_s: float, camera: CameraModel = UNITY_CAMERA) -> Image:
    """Reduce the exposure, and add sensor noise that changes with every frame."""
    top = int(time_s * 997) % camera.height
    noise = _make_noise_texture(camera)[top : top + camera.height]
    return cv2.addWeighted(frame, MIN_EXPOSURE**severity, noise, severity, -NOISE_MEAN * severity)


def apply_glare(frame: Image, severity: float, time_s: float, camera: CameraModel = UNITY_CAMERA) -> Image:
    """Add a low sun that oscillates across the frame."""
    left = round(camera.width * (0.5 + 0.25 * np.sin(time_s / 3)))
    return cv2.addWeighted(frame, 1, _make_glare_texture(camera)[:, left : left + camera.width], 1.5 * severity, 0)


def apply_blur(frame: Image, severity: float, time_s: float, camera: CameraModel = UNITY_CAMERA) -> Image:
    return _blur_frame(frame, MAX_BLUR_SIGMA_PX * severity)


def _blur_frame(frame: Image, sigma_px: float) -> Image:
    return cv2.GaussianBlur(frame, (0, 0), 0.01 + sigma_px * (frame.shape[1] / FRAME_WIDTH))


def _get_horizon_row(camera: CameraModel) -> int:
    """Return the first row below the horizon."""
    return round(camera.horizon_row + 0.5)


CORRUPTIONS: dict[str, Callable[[Image, float, float, CameraModel], Image]] = {
    "fog": apply_fog,
    "rain": apply_rain,
    "dark": apply_darkness,
    "glare": apply_glare,
    "blur": apply_blur,
}


class CorruptionWrapper:
    """Applies one of `CORRUPTIONS` to every camera of an environment, with a severity that rises along the route."""

    def __init__(self, env: Environment, corruption: str) -> None:
        self._env = env
        self._corrupt_frame = CORRUPTIONS[corruption]
        self.route_m = env.route_m
        self.geometry = get_env_geometry(env)

    def get_outline_m(self) -> list[FloatArray]:
        return self._env.get_outline_m()

    def reset(self) -> Observation:
        return self._env.reset()

    def step(self, action: Action) -> tuple[Observation, StepInfo]:
        observation, info = self._env.step(action)
        severity = min(max(info.distance_m, 0.0) / (RAMP_FRACTION * self.route_m), 1.0)
        render_side_camera = observation.render_side_camera

        def corrupt_frame(frame: Image) -> Image:
            return self._corrupt_frame(frame, severity, observation.time_s, self.geometry.camera)

        corrupted = replace(observation, frame=corrupt_frame(observation.frame))
        if render_side_camera is not None:
            corrupted = replace(corrupted, render_side_camera=lambda index: corrupt_frame(render_side_camera(index)))
        return corrupted, info


def apply_corruption(env: Environment, corruption: str | None) -> Environment:
    """Return `env` wrapped in a `CorruptionWrapper`, or unchanged if `corruption` is None."""
    return CorruptionWrapper(env, corruption) if corruption else env


# Each texture is twice the frame's size along one axis, so that a sliding window animates it.


@functools.cache
def _make_rain_texture() -> Image:
    rng = np.random.default_rng(0)
    texture = np.zeros((2 * FRAME_HEIGHT, FRAME_WIDTH, 3), np.uint8)
    streaks = rng.integers((0, 0, 10, 60), (FRAME_WIDTH, 2 * FRAME_HEIGHT, 36, 170), (RAIN_STREAK_COUNT, 4))
    for column, row, length_px, gray_level in streaks.tolist():
        end = (column + length_px // 4, row + length_px)
        cv2.line(texture, (column, row), end, (gray_level,) * 3, 1, cv2.LINE_AA)
    return texture


@functools.lru_cache(maxsize=2)
def _make_noise_texture(camera: CameraModel) -> Image:
    noise = np.random.default_rng(0).normal(NOISE_MEAN, 3, (2 * camera.height, camera.width, 3))
    return noise.clip(0).astype(np.uint8)


@functools.lru_cache(maxsize=2)
def _make_glare_texture(camera: CameraModel) -> Image:
    rows, columns = np.mgrid[: camera.height, : 2 * camera.width]
    down_px = (rows - _get_horizon_row(camera)) * (FRAME_HEIGHT / camera.height) + 10
    right_px = (columns - camera.width) * (FRAME_WIDTH / camera.width)
    intensity = np.exp(-((np.hypot(down_px, right_px) / GLARE_RADIUS_PX) ** 2))
    return (intensity[..., None] * (255, 240, 205)).astype(np.uint8)
