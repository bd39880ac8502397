"""The "circuits" demonstrations, which `model.py` trains on when given no recording."""

from pathlib import Path

import numpy as np

from steerclone.datasets.writer import LogRecord
from steerclone.worlds.maps.road import Road
from steerclone.worlds.pose_sets.poses import (
    POSES_PER_APPEARANCE,
    POSES_PER_CIRCUIT,
    POSES_PER_WEATHER,
    record_pose,
    sample_offset_and_yaw,
)
from steerclone.worlds.render.appearance import sample_appearance, sample_weather
from steerclone.worlds.scenario import Scenario, Track
from steerclone.worlds.scenes.circuit import Circuit

CIRCUIT_COUNT = 125
RANDOMIZATION_RATE = 0.2
TRACK_TYPE_CYCLE = ("gentle", "hard", "hard", "gentle", "hard")  # hairpins need more data
WEATHER_PROBABILITIES = {
    "noon": 0.3,
    "morning": 0.2,
    "sunset": 0.16,
    "night": 0.08,
    "overcast": 0.07,
    "fog": 0.07,
    "rain": 0.12,
}
EDGE_POSE_PROBABILITY = 0.25
EDGE_INSET_RANGE_M = (0.3, 2.0)
CENTERWARD_BIAS_M = 0.25  # on two lanes, an error toward the verge leaves the road and one toward the center does not


def record_circuit_poses(directory: Path, track_number: int) -> list[LogRecord]:
    """Save the images of one circuit of the "circuits" set in `directory`, and return their log records."""
    rng = np.random.default_rng(track_number)
    track = Track.from_name(TRACK_TYPE_CYCLE[track_number % len(TRACK_TYPE_CYCLE)], track_number)
    circuit = Circuit(Scenario(track, reverse=rng.random() < 0.5))
    road = circuit.road
    target_offset_m = -CENTERWARD_BIAS_M if road.has_two_lanes else 0.0
    records = []
    for pose_index in range(POSES_PER_CIRCUIT):
        if pose_index % POSES_PER_WEATHER == 0:
            weather_name = rng.choice(list(WEATHER_PROBABILITIES), p=list(WEATHER_PROBABILITIES.values()))
            circuit.renderer.set_weather(sample_weather(rng, str(weather_name)))
        if pose_index % POSES_PER_APPEARANCE == 0:
            circuit.renderer.set_appearance(
                sample_appearance(rng, is_unseen=False, randomization_rate=RANDOMIZATION_RATE)
            )

        station_m = rng.uniform(0, road.length_m)
        lane_offset_m, yaw_rad = sample_offset_and_yaw(rng, circuit, station_m)
        if rng.random() < EDGE_POSE_PROBABILITY:
            lane_offset_m = _sample_edge_offset_m(rng, road, station_m)
        car = circuit.place_car(station_m, lane_offset_m, yaw_rad)
        camera = circuit.make_camera(car, circuit.compute_ground_plane(car, station_m))
        frame = circuit.renderer.render(camera, pose_index).frame
        row_index = track_number * POSES_PER_CIRCUIT + pose_index
        keeps_right = road.has_two_lanes
        records.append(
            record_pose(directory, row_index, frame, road, car, station_m, target_offset_m, keeps_right=keeps_right)
        )
    return records


def _sample_edge_offset_m(rng: np.random.Generator, road: Road, station_m: float) -> float:
    """Return a lane offset EDGE_INSET_RANGE_M inside either edge, where a drifting car must turn back."""
    point = road.get_point(station_m)
    return rng.choice((-1, 1)) * (point.half_width_m - rng.uniform(*EDGE_INSET_RANGE_M)) - road.get_lane_center_m(point)
