"""Driving in the replay of a recording, whose path is the expert."""

import math
import zlib
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from steerclone.algorithms.dagger.tasks import EXPERTS_HELP, CollectionSpec, LabeledEnvironment
from steerclone.core.arrays import BoolArray, Image
from steerclone.core.control import DEFAULT_SPEED_MPH
from steerclone.core.env_geometry import EnvGeometry
from steerclone.core.types import Action, Environment, Observation
from steerclone.datasets.discovery import find_log
from steerclone.datasets.labels import Labels
from steerclone.datasets.poses import Pose
from steerclone.datasets.recording import Recording
from steerclone.datasets.split import split_rows
from steerclone.datasets.statistics import compute_data_summary
from steerclone.datasets.writer import LogRecord
from steerclone.utils.errors import UserError
from steerclone.worlds.replay import (
    ReplayEnv,
    ReplaySegment,
    build_route,
    describe_replay_problem,
    find_replay_segments,
    select_replay_speed_mph,
)

EPISODE_LENGTH_M = 125.0  #: at most, for Unity's car


@dataclass(frozen=True)
class _ReplaySpec:
    segment: ReplaySegment
    labels: Labels
    speed_mph: float | None  #: None follows the recorded speed
    lap_m: float

    def create_environment(self) -> LabeledEnvironment:
        return _ReplayEnvironment(self)


class _ReplayEnvironment:
    ends_at_collision = False  # a replay has none

    def __init__(self, spec: _ReplaySpec) -> None:
        self._replay = ReplayEnv([spec.segment], spec.speed_mph)
        self._labels = spec.labels
        self.lap_m = spec.lap_m
        self.env: Environment = self._replay

    def render_frame(self, observation: Observation) -> Image:
        return observation.frame

    def query_expert(self, observation: Observation) -> LogRecord:
        row, camera_pose = self._replay.current_view
        car = self._replay.car
        right_m, ahead_m = (
            value.item() for value in self._labels.compute_lookahead_point(np.array([row]), camera_pose)
        )
        pose = Pose(
            car.x_m,
            car.z_m,
            car.heading_rad,
            offset_m=camera_pose.right_m.item(),
            lookahead_right_m=right_m,
            lookahead_ahead_m=ahead_m,
            keeps_right=self._labels.keeps_right[row],
            displaced=1,
            target_mph=observation.speed_mph,
        )
        steering = self._labels.compute_path_steering(np.array([row]), camera_pose).item()
        return LogRecord([], Action(steering), observation.speed_mph, pose)

    def close(self) -> None:
        """A replay starts no process."""


class ReplayTask:
    """The recorded path is the expert. Evaluation is on the segments that training uses for validation."""

    def __init__(self, data: Path, seed: int, validation_fraction: float, camera_file: Path | None = None) -> None:
        recording = Recording.from_log(find_log(data), camera_file)
        if recording.no_trajectory_reason:
            raise UserError(f"{data} cannot be an expert, because {describe_replay_problem(recording)}. {EXPERTS_HELP}")
        route = build_route(recording)
        route_length_m = sum(segment.length_m for segment in route)
        self.geometry = route[0].geometry
        scale = self.geometry.vehicle.scale
        lap_lengths_m = (trajectory.estimate_lap_length_m(scale) for trajectory in recording.trajectories)
        self._recording = recording
        self._seed = seed
        self._labels = Labels.from_recordings([recording], use_path=True)
        self._lap_m = next(filter(None, lap_lengths_m), route_length_m)
        self.speed_mph = min(DEFAULT_SPEED_MPH, compute_data_summary([recording]).median_speed_mph or math.inf)
        self._fixed_speed_mph = select_replay_speed_mph(route, None, self.speed_mph)
        self.name = f"{_compute_checksum(recording, self.geometry):08x}"
        self.initial_logs = [recording.log_path]

        self._training_specs, self._test_specs = map(self._make_specs, split_rows(recording, validation_fraction))
        if not self._training_specs or not self._test_specs:
            raise UserError(f"{data} is too short to split into training and validation segments. Record a whole lap.")

    def sample_training_specs(self, round_index: int, distance_m: float) -> list[CollectionSpec]:
        """Each segment is used at most once, because a second episode on it would repeat the first.

        `distance_m` is for Unity's car, and is multiplied by the vehicle's scale.
        """
        order = np.random.default_rng([self._seed, round_index]).permutation(len(self._training_specs))
        cumulative_m = np.cumsum([self._training_specs[index].segment.length_m for index in order])
        spec_count = np.searchsorted(cumulative_m, distance_m * self.geometry.vehicle.scale) + 1
        return [self._training_specs[index] for index in order[:spec_count]]

    def list_test_specs(self) -> dict[str, list[CollectionSpec]]:
        return {"held-out": list(self._test_specs)}

    def _make_specs(self, row_mask: BoolArray) -> list[_ReplaySpec]:
        specs = []
        for segment in find_replay_segments(self._recording, row_mask):
            piece_count = math.ceil(segment.length_m / (EPISODE_LENGTH_M * self.geometry.vehicle.scale))
            for start_m, end_m in pairwise(np.linspace(segment.start_m, segment.end_m, piece_count + 1).tolist()):
                piece = replace(segment, start_m=start_m, end_m=end_m)
                specs.append(_ReplaySpec(piece, self._labels, self._fixed_speed_mph, self._lap_m))
        return specs


def _compute_checksum(recording: Recording, geometry: EnvGeometry) -> int:
    """Identify what is replayed, so that a run is not resumed after a change of the rows, marks or calibration."""
    checksum = zlib.crc32(recording.log_path.read_bytes())
    if not geometry.is_unity:  # a tub's marker file does not hold its rows
        checksum = zlib.crc32(recording.get_column("steering").tobytes(), checksum)
        checksum = zlib.crc32(repr((geometry.camera, geometry.vehicle)).encode(), checksum)
    excluded_rows = np.flatnonzero(recording.table["excluded"])
    return zlib.crc32(excluded_rows.tobytes(), checksum)
