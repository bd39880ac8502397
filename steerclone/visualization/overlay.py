"""Overlays on camera frames: the steering gauge and path, saliency, and captions."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import PIL.Image

from steerclone.core.arrays import FloatArray, Image
from steerclone.core.camera import CameraModel
from steerclone.core.geometry import FRAME_HEIGHT, FRAME_WIDTH, MPS_PER_MPH
from steerclone.core.types import NavigationInput
from steerclone.core.vehicle_profile import VehicleProfile

PATH_COLOR = (64, 255, 128)
SALIENT_COLOR = (255, 64, 200)  # a color that no road or landscape has
GAUGE_COLOR = (150, 150, 150)
TEXT_COLOR = (255, 255, 255)
FONT = cv2.FONT_HERSHEY_SIMPLEX
CAPTION_FONT_SCALE = 0.35
MAX_SALIENCY_OPACITY = 0.75

ARC_POINT_COUNT = 24
MAX_ARC_TURN_RAD = 1.3  # a tight arc is truncated before it turns back toward the camera
MIN_ARC_LENGTH_M = 1.0
MIN_ARC_DEPTH_M = 0.3  # keeps every point in front of the camera
SUBPIXEL_BITS = 4  # of OpenCV's fixed-point coordinates


def project_steering_arc(
    steering: float,
    length_m: float = 14.0,
    right_m: float = 0.0,
    start_m: float = 1.5,
    *,
    camera: CameraModel,
    vehicle: VehicleProfile,
    speed_mps: float = 0.0,
) -> FloatArray:
    """Return the (ARC_POINT_COUNT, 2) pixel (column, row) of the path that constant `steering` would drive.

    The three distances are for Unity's car, and are multiplied by `vehicle.scale`.

    Args:
        steering: -1 to 1, in the units of `vehicle`.
        length_m: The arc length from the car's reference point to the last point.
        right_m: A lateral offset from the path.
        start_m: The distance from the camera to the first point.
        camera: The camera to project through.
        vehicle: The response to `steering`.
        speed_mps: The speed, which matters only if `vehicle` understeers.
    """
    scale = vehicle.scale
    curvature_per_m = vehicle.compute_curvature(steering, speed_mps)
    first_m = vehicle.camera_ahead_m + scale * start_m
    last_m = min(scale * length_m, MAX_ARC_TURN_RAD / (abs(curvature_per_m) + 1e-9))
    stations_m = np.linspace(first_m, max(last_m, first_m + scale * MIN_ARC_LENGTH_M), ARC_POINT_COUNT)
    turns_rad = stations_m * curvature_per_m
    chords_m = stations_m * np.sinc(turns_rad / (2 * np.pi))
    points_right_m = chords_m * np.sin(turns_rad / 2) + scale * right_m * np.cos(turns_rad)
    points_ahead_m = chords_m * np.cos(turns_rad / 2) - scale * right_m * np.sin(turns_rad) - vehicle.camera_ahead_m
    return camera.project_ground_points(points_right_m, np.maximum(points_ahead_m, scale * MIN_ARC_DEPTH_M))


def compute_overlay_scale(image: Image) -> int:
    """Return the factor for text and lines that are sized for Unity's frames, so that they are legible on `image`."""
    return max(1, min(image.shape[0] // FRAME_HEIGHT, image.shape[1] // FRAME_WIDTH))


def overlay_saliency(frame: Image, mask: FloatArray) -> Image:
    """Return a copy of `frame` tinted by `mask`, a (height, width) array from 0 to 1."""
    opacity = np.minimum(1.2 * mask**1.5, MAX_SALIENCY_OPACITY).astype(np.float32)
    tint = cv2.add(np.zeros_like(frame), np.array(SALIENT_COLOR, float))
    return cv2.blendLinear(frame, tint, 1 - opacity, opacity)


def annotate_frame(
    frame: Image,
    steering: float,
    speed_mph: float | None = None,
    saliency_mask: FloatArray | None = None,
    *,
    camera: CameraModel | None,
    vehicle: VehicleProfile | None,
    zoom: int = 1,
    navigation_input: NavigationInput | None = None,
) -> Image:
    """Return a copy of `frame` with a status bar that shows the steering.

    Args:
        frame: An RGB image of any size.
        steering: -1 to 1, in the units of the log.
        speed_mph: Shown at the right of the bar, if it is given and `camera.is_height_assumed` is not set.
        saliency_mask: See `overlay_saliency`.
        camera: The camera of `frame`. The steering arc is drawn only if both it and `vehicle` are known.
        vehicle: The response to `steering`.
        zoom: The factor by which to enlarge the image.
        navigation_input: Shown after the steering value, unless it is the default.
    """
    image = frame if saliency_mask is None else overlay_saliency(frame, saliency_mask)
    image = cv2.resize(image, None, fx=zoom, fy=zoom)
    overlay_scale = max(zoom, compute_overlay_scale(image))
    if camera and vehicle:
        speed_mps = MPS_PER_MPH * float(np.nan_to_num(speed_mph or 0.0))
        arc = project_steering_arc(float(steering), camera=camera, vehicle=vehicle, speed_mps=speed_mps)
        polylines = [(2**SUBPIXEL_BITS * zoom * (arc + 0.5)).round().astype(np.int32)]
        cv2.polylines(image, polylines, False, PATH_COLOR, 1 + overlay_scale, cv2.LINE_AA, shift=SUBPIXEL_BITS)

    steering_text = f"{steering:+.2f}"
    if navigation_input and any(navigation_input):
        steering_text += "  " + str(navigation_input).removeprefix("next ")
    speed_text = "" if speed_mph is None or (camera and camera.is_height_assumed) else f"{speed_mph:.0f} mph"
    # The gauge points to the side to which the car turns.
    gauge_value = -steering if vehicle and vehicle.steering_gain_per_m < 0 else steering
    _draw_status_bar(image, gauge_value, steering_text, speed_text, overlay_scale)
    return image


def _draw_status_bar(image: Image, steering: float, left_text: str, right_text: str, zoom: int) -> None:
    width = image.shape[1]
    bar = image[: 17 * zoom]
    bar //= 3
    center = width // 2
    half_length = width // 6
    cv2.line(bar, (center - half_length, 8 * zoom), (center + half_length, 8 * zoom), GAUGE_COLOR, zoom)
    cv2.rectangle(bar, (center, 5 * zoom), (center + round(half_length * steering), 11 * zoom), PATH_COLOR, cv2.FILLED)
    for text, column in ((left_text, 5 * zoom), (right_text, width - 52 * zoom)):
        cv2.putText(bar, text, (column, 13 * zoom), FONT, 0.4 * zoom, TEXT_COLOR, (zoom + 1) // 2, cv2.LINE_AA)


def add_caption(image: Image, text: str) -> Image:
    """Return a copy of `image` with `text` in its top left corner."""
    image = image.copy()
    (text_width, _), _ = cv2.getTextSize(text, FONT, CAPTION_FONT_SCALE, 1)
    image[:13, : text_width + 6] //= 4
    cv2.putText(image, text, (3, 10), FONT, CAPTION_FONT_SCALE, TEXT_COLOR, 1, cv2.LINE_AA)
    return image


def make_image_grid(images: Sequence[Image], column_count: int, gap_px: int = 4) -> PIL.Image.Image:
    """Tile equally sized `images` in row-major order on a white background."""
    cell_height = images[0].shape[0] + gap_px
    cell_width = images[0].shape[1] + gap_px
    row_count = math.ceil(len(images) / column_count)
    grid = PIL.Image.new("RGB", (column_count * cell_width - gap_px, row_count * cell_height - gap_px), "white")
    for index, image in enumerate(images):
        row, column = divmod(index, column_count)
        grid.paste(PIL.Image.fromarray(image), (column * cell_width, row * cell_height))
    return grid
