"""A picture of a calibration: the horizon, the hood and the driven path, drawn on a recording's own frames."""

from pathlib import Path

import cv2
import numpy as np
import PIL.Image

from steerclone.core import geometry
from steerclone.core.arrays import FloatArray, Image
from steerclone.core.camera import CameraModel
from steerclone.core.images import read_image
from steerclone.core.vehicle_profile import VehicleProfile
from steerclone.datasets.frame_cache import validate_images
from steerclone.datasets.recording import CENTER_CAMERA, Recording
from steerclone.datasets.trajectory import Trajectory
from steerclone.utils.errors import UserError
from steerclone.utils.files import write_atomically
from steerclone.visualization.overlay import PATH_COLOR, SUBPIXEL_BITS, add_caption, make_image_grid

FRAME_COUNT = 6
COLUMN_COUNT = 3
TILE_WIDTH_PX = 400
HORIZON_COLOR = (255, 200, 40)
PATH_LENGTH_M = 16.0  #: for Unity's car
MIN_PATH_DEPTH_M = 0.5

_CANDIDATE_COUNT = 60
_POINT_COUNT = 48


def draw_calibration(recording: Recording) -> PIL.Image.Image:
    """Return frames from the sharpest left turn to the sharpest right one, with the calibration drawn on them.

    The yellow line is the horizon, and its cross the vanishing point. The green lines are where the car's sides went
    next, which should follow the track. The hood and the margins are darkened.

    Raises:
        UserError: The recording's camera is not calibrated.
    """
    camera = recording.camera
    if not camera:
        raise UserError(f"{recording.name} has no calibration to draw, because {recording.calibration.problem}.")
    tile_camera = camera.resize(TILE_WIDTH_PX, round(TILE_WIDTH_PX * camera.height / camera.width))
    tiles = [_draw_tile(recording, row, tile_camera) for row in _select_rows(recording)]
    return make_image_grid(tiles, COLUMN_COUNT)


def write_calibration_figure(path: Path, recording: Recording) -> None:
    """Write the result of `draw_calibration` as a PNG file."""
    figure = draw_calibration(recording)
    with write_atomically(path) as partial_path:
        figure.save(partial_path, "PNG")


def _select_rows(recording: Recording) -> list[int]:
    is_candidate = np.full(len(recording.table), not recording.trajectories)
    for trajectory in recording.trajectories:
        is_candidate[trajectory.rows] = True
    is_candidate &= ~(recording.speed_mph <= recording.moving_threshold_mph) | (not recording.trajectories)
    rows = np.flatnonzero(is_candidate)
    rows = rows[:: len(rows) // _CANDIDATE_COUNT + 1]
    validate_images(recording, np.isin(np.arange(len(is_candidate)), rows))
    rows = rows[recording.get_image_mask()[rows, CENTER_CAMERA]]
    smoothed_steering = recording.table["steering"].rolling(15, 1, center=True).mean().to_numpy()
    rows = rows[np.argsort(smoothed_steering[rows], kind="stable")]
    return rows[np.linspace(0, len(rows) - 1, FRAME_COUNT).astype(int)].tolist()


def _draw_tile(recording: Recording, row: int, camera: CameraModel) -> Image:
    frame = read_image(str(recording.image_paths[row][CENTER_CAMERA]))
    tile = cv2.resize(frame, (camera.width, camera.height), interpolation=cv2.INTER_AREA)
    for region in (
        tile[camera.hood_row :],
        tile[: camera.hood_row, : camera.left_margin_px],
        tile[: camera.hood_row, camera.width - camera.right_margin_px :],
    ):
        region //= 3

    azimuths_rad = np.radians(np.linspace(-80, 80, _POINT_COUNT))
    horizon_rays = np.column_stack([np.sin(azimuths_rad), np.zeros(_POINT_COUNT), np.cos(azimuths_rad)])
    _draw_line(tile, camera.project_rays(horizon_rays @ camera.make_rotation()), HORIZON_COLOR, thickness=1)
    cv2.drawMarker(tile, np.round(camera.vanishing_point).astype(int).tolist(), HORIZON_COLOR, markerSize=12)
    for trajectory in recording.trajectories:
        if recording.vehicle and trajectory.rows[0] <= row <= trajectory.rows[-1]:
            for right_m, ahead_m in _compute_path_edges(trajectory, row - trajectory.rows[0], recording.vehicle):
                _draw_line(tile, camera.project_ground_points(right_m, ahead_m), PATH_COLOR, thickness=2)
    return add_caption(tile, f"{recording.row_noun} {recording.table['line'].iat[row]}")


def _compute_path_edges(trajectory: Trajectory, index: int, vehicle: VehicleProfile) -> list[FloatArray]:
    """Return the (2, point_count) tracks of the car's two sides after row `index`, right and ahead of its camera."""
    stations_m = trajectory.distance_m[index] + np.linspace(0, vehicle.scale * PATH_LENGTH_M, _POINT_COUNT)
    stations_m = stations_m[stations_m <= trajectory.length_m]
    east_m = np.interp(stations_m, trajectory.distance_m, trajectory.x_m) - trajectory.x_m[index]
    north_m = np.interp(stations_m, trajectory.distance_m, trajectory.z_m) - trajectory.z_m[index]
    headings_rad = trajectory.interpolate_heading(stations_m)
    edges = []
    for offset_m in (-vehicle.width_m / 2, vehicle.width_m / 2):
        right_m, ahead_m = geometry.transform_to_vehicle_frame(
            np.full(len(stations_m), trajectory.heading_rad[index]),
            east_m + offset_m * np.cos(headings_rad),
            north_m - offset_m * np.sin(headings_rad),
        )
        ahead_m -= vehicle.camera_ahead_m
        edges.append(np.array([right_m, ahead_m])[:, ahead_m > vehicle.scale * MIN_PATH_DEPTH_M])
    return edges


def _draw_line(image: Image, points_px: FloatArray, color: tuple[int, int, int], thickness: int) -> None:
    points = np.round(2**SUBPIXEL_BITS * points_px.clip(-10_000, 10_000)).astype(np.int32)
    cv2.polylines(image, [points], False, color, thickness, cv2.LINE_AA, shift=SUBPIXEL_BITS)
