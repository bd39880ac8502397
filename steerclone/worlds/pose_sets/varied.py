"""The "varied" demonstrations: labeled poses on roads of every style, through cameras that differ from Unity's."""

import math
from pathlib import Path

import numpy as np

from steerclone.core import geometry
from steerclone.core.camera import UNITY_CAMERA
from steerclone.core.vehicle import BicycleModel
from steerclone.datasets.writer import LogRecord
from steerclone.worlds.maps.circuit_layout import generate_road
from steerclone.worlds.maps.roadside import Roadside
from steerclone.worlds.maps.varied_layout import RoadStyle, sample_circuit_config
from steerclone.worlds.maps.varied_roadside import VariedRoadside
from steerclone.worlds.pose_sets.appearance import sample_varied_appearance, sample_varied_weather
from steerclone.worlds.pose_sets.poses import (
    POSES_PER_APPEARANCE,
    POSES_PER_CIRCUIT,
    POSES_PER_WEATHER,
    record_pose,
    sample_offset_and_yaw,
)
from steerclone.worlds.render.renderer import Camera
from steerclone.worlds.scenario import Scenario, Track
from steerclone.worlds.scenes.circuit import Circuit

VARIED_CIRCUIT_COUNT = 700
_STYLE_COUNTS = {
    RoadStyle.RACE: 8,
    RoadStyle.UNMARKED: 3,
    RoadStyle.SWITCHBACK: 4,
    RoadStyle.HARD: 3,
    RoadStyle.GENTLE: 2,
}
STYLE_CYCLE = [style for style, count in _STYLE_COUNTS.items() for _ in range(count)]
#: A wide road's target is this far right of its center line: on the side of a two-lane road's, and far from the edge.
CENTER_LINE_OFFSET_M = 1.3
MAX_OFF_ROAD_M = 2.5
WIDE_EDGE_POSE_PROBABILITY = 0.3
UNIFORM_POSE_PROBABILITY = 0.35  # of the other poses
CURVE_SAMPLING_RADIUS_M = 25.0  # a curve of this radius is sampled twice as densely as a straight
CAMERA_HEIGHT_STD_M = 0.1
CAMERA_PITCH_STD_DEG = 1.3
CAMERA_ROLL_STD_DEG = 1.0
FOCAL_LENGTH_STD = 0.04  # relative
_SEED_STREAM = 17  # separates these circuits from the numbered tracks


def record_varied_poses(directory: Path, track_number: int) -> list[LogRecord]:
    """Save the images of one circuit in `directory`, and return their log records."""
    rng = np.random.default_rng([track_number, _SEED_STREAM])
    style = STYLE_CYCLE[track_number % len(STYLE_CYCLE)]
    road = generate_road(rng, sample_circuit_config(rng, style))
    is_wide = style in (RoadStyle.RACE, RoadStyle.UNMARKED)
    roadside = VariedRoadside(rng, road, is_marked=style is RoadStyle.RACE) if is_wide else Roadside(rng, road)
    track = Track.from_name("hard" if road.has_two_lanes else "gentle", track_number)
    circuit = Circuit(Scenario(track), roadside)
    has_wide_lanes = isinstance(roadside, VariedRoadside) and roadside.has_center_line
    target_offset_m = CENTER_LINE_OFFSET_M if has_wide_lanes else 0.0

    records = []
    for pose_index, station_m in enumerate(_sample_stations_m(rng, circuit)):
        if pose_index % POSES_PER_WEATHER == 0:
            circuit.renderer.set_weather(sample_varied_weather(rng, style))
        if pose_index % POSES_PER_APPEARANCE == 0:
            circuit.renderer.set_appearance(sample_varied_appearance(rng, style, track_number))
        if isinstance(roadside, VariedRoadside):
            lane_offset_m, yaw_rad = _sample_wide_offset_and_yaw(rng, roadside, station_m, target_offset_m)
        else:
            lane_offset_m, yaw_rad = sample_offset_and_yaw(rng, circuit, station_m)
        car = circuit.place_car(station_m, lane_offset_m, yaw_rad)
        frame = circuit.renderer.render(_sample_camera(rng, circuit, car, station_m), pose_index).frame
        row_index = track_number * POSES_PER_CIRCUIT + pose_index
        keeps_right = road.has_two_lanes or has_wide_lanes
        records.append(
            record_pose(directory, row_index, frame, road, car, station_m, target_offset_m, keeps_right=keeps_right)
        )
    return records


def _sample_stations_m(rng: np.random.Generator, circuit: Circuit) -> list[float]:
    """Prefer the stations whose lookahead distance has a curve, which are where a policy fails."""
    road = circuit.road
    lookahead_sample_count = round(road.lookahead_m / road.sample_spacing_m)
    turns_rad = geometry.wrap_angle(np.roll(road.heading_rad, -lookahead_sample_count) - road.heading_rad)
    weights = 1 + CURVE_SAMPLING_RADIUS_M * np.abs(turns_rad) / road.lookahead_m
    return (road.sample_spacing_m * rng.choice(len(weights), POSES_PER_CIRCUIT, p=weights / weights.sum())).tolist()


def _sample_wide_offset_and_yaw(
    rng: np.random.Generator, roadside: VariedRoadside, station_m: float, target_offset_m: float
) -> tuple[float, float]:
    half_width_m = roadside.road.get_point(station_m).half_width_m
    left_m, right_m = (
        side * (half_width_m + min(roadside.get_barrier_distance_m(station_m, side) - 1, MAX_OFF_ROAD_M))
        for side in (-1, 1)
    )
    if rng.random() < WIDE_EDGE_POSE_PROBABILITY:  # where a policy must recognize the edge, and not cross it
        offset_m = rng.choice((-1, 1)) * (half_width_m + rng.normal(-1.3, 1.1))
        return float(np.clip(offset_m, left_m, right_m)), rng.normal(0, 0.1)
    if rng.random() < UNIFORM_POSE_PROBABILITY:
        return rng.uniform(left_m, right_m), rng.normal(0, 0.17)
    return float(np.clip(rng.normal(target_offset_m, 1.4), left_m, right_m)), rng.normal(0, 0.08)


def _sample_camera(rng: np.random.Generator, circuit: Circuit, car: BicycleModel, station_m: float) -> Camera:
    height_noise, pitch_noise, roll_noise, focal_noise = rng.normal(size=4).clip(-2.5, 2.5)
    height_m, grade, bank = circuit.compute_ground_plane(car, station_m)
    ground_plane = (height_m + CAMERA_HEIGHT_STD_M * height_noise, grade, bank)
    rotation = UNITY_CAMERA.make_rotation(
        math.radians(CAMERA_PITCH_STD_DEG * pitch_noise), math.radians(CAMERA_ROLL_STD_DEG * roll_noise)
    )
    zoom = 1 + FOCAL_LENGTH_STD * focal_noise
    return circuit.make_camera(car, ground_plane, mount_rotation=rotation * (zoom, zoom, 1))
