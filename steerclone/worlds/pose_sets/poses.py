"""Sampling a pose on a circuit, and labeling it."""

from pathlib import Path

import numpy as np

from steerclone.core import geometry
from steerclone.core.arrays import Image
from steerclone.core.control import DEFAULT_SPEED_MPH
from steerclone.core.types import Action
from steerclone.core.vehicle import BicycleModel
from steerclone.datasets.poses import Pose
from steerclone.datasets.writer import LogRecord, save_frames
from steerclone.worlds.maps.road import Road
from steerclone.worlds.pursuit import compute_lookahead_point_m
from steerclone.worlds.recorder import EPOCH_MS
from steerclone.worlds.scenes.circuit import Circuit

POSES_PER_CIRCUIT = 160
POSES_PER_WEATHER = 54
POSES_PER_APPEARANCE = 3
EDGE_MARGIN_M = 0.7  # between a sampled position and the limit of the open ground
UNIFORM_OFFSET_PROBABILITY = 0.12  # of sampling across all the open ground, which includes off-road poses


def record_pose(
    directory: Path,
    row_index: int,
    frame: Image,
    road: Road,
    car: BicycleModel,
    station_m: float,
    target_offset_m: float,
    *,
    keeps_right: bool,
) -> LogRecord:
    """Save `frame`, and label it with the steering from `car` to `target_offset_m` right of the lane's center."""
    image_names = save_frames(directory, EPOCH_MS + 1000 * row_index, [frame])
    lookahead_point_m = compute_lookahead_point_m(road, car, station_m, target_offset_m)
    _, right_m, road_point = road.project_point(*car.get_camera_position_m(), station_m)
    pose = Pose(
        car.x_m,
        car.z_m,
        car.heading_rad,
        right_m - road.get_lane_center_m(road_point),
        *lookahead_point_m,
        keeps_right=keeps_right,
        displaced=True,
        target_mph=DEFAULT_SPEED_MPH,
    )
    action = Action(float(geometry.compute_pursuit_steering(*lookahead_point_m)))
    return LogRecord(image_names, action, DEFAULT_SPEED_MPH, pose)


def sample_offset_and_yaw(rng: np.random.Generator, circuit: Circuit, station_m: float) -> tuple[float, float]:
    """Return (lane_offset_m, yaw_rad): usually small, and sometimes off the road where the ground is open."""
    road = circuit.road
    road_point = road.get_point(station_m)
    half_width_m = road_point.half_width_m + road.verge_m - EDGE_MARGIN_M
    left_extent_m = half_width_m + circuit.compute_clearance_m(station_m, is_right_side=False)
    right_extent_m = half_width_m + circuit.compute_clearance_m(station_m, is_right_side=True)
    lane_center_m = road.get_lane_center_m(road_point)
    if rng.random() < UNIFORM_OFFSET_PROBABILITY:
        return rng.uniform(-left_extent_m, right_extent_m) - lane_center_m, rng.normal(0, 0.25)
    lane_offset_m = np.clip(rng.normal(0, 0.9), -left_extent_m - lane_center_m, right_extent_m - lane_center_m)
    yaw_std_rad = 0.11 if road.has_two_lanes else 0.07
    return float(lane_offset_m), rng.normal(0, yaw_std_rad)
