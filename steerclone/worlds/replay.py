"""Closed-loop replay of a real recording, after NVIDIA's re-simulation (Bojarski et al. 2016).

The policy steers a virtual car along the demonstrator's trajectory, and its input is the nearest recorded frame, warped
to that car's pose. Unlike the paper, an intervention is counted at 2 m and not 1 m: the paper measured from the lane
center, whereas a log gives only the trajectory of a human, which drifts within the lane.

The distances in this module are for Unity's car, and are multiplied by the scale of the recording's vehicle.
"""

import functools
import itertools
import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from steerclone.core import geometry
from steerclone.core.arrays import BoolArray, FloatArray, Image, IntArray
from steerclone.core.camera import UNITY_CAMERA
from steerclone.core.control import DEFAULT_SPEED_MPH
from steerclone.core.env_geometry import UNITY_GEOMETRY, EnvGeometry
from steerclone.core.images import ImageDecodeError, read_image
from steerclone.core.rollout import MIN_PROGRESS_M, STALL_TIMEOUT_S
from steerclone.core.types import Action, Observation, StepInfo
from steerclone.core.vehicle import BicycleModel, Vehicle
from steerclone.core.warp import CameraPoses, InputCrop, ViewSynthesizer
from steerclone.datasets.discovery import find_log
from steerclone.datasets.frame_cache import validate_images
from steerclone.datasets.recording import Recording
from steerclone.datasets.trajectory import CURVATURE_WINDOW_M, Trajectory
from steerclone.utils.errors import UserError
from steerclone.worlds.validation import validate_non_negative, validate_positive

logger = logging.getLogger(__name__)

MIN_SEGMENT_LENGTH_M = 10.0
MAX_FRAME_GAP_M = 8.0  # a frame can be warped to replace missing frames up to 4 m away on either side
SHORT_ROUTE_FRACTION = 0.97  # of the requested length; a shorter route is reported
#: The fraction of the way to the next frame at which replay switches to it. It favors the frame behind the car,
#: because a frame ahead of the car does not show the ground nearest to the hood.
FRAME_SWITCH_FRACTION = 0.75
PROJECTION_ITERATION_COUNT = 3  # to project the car onto the trajectory
MIN_REMAINDER_M = 1.0
#: Of the median recorded speed, so that the car passes the points where the demonstrator stopped
MIN_SPEED_FRACTION = 0.3
MIN_SPEED_MPS = 2 * MIN_PROGRESS_M / STALL_TIMEOUT_S  # so that the recorded speed does not count as a stall
CAMERA_FILE_HINT = "--camera FILE.toml can supply the geometry"


@dataclass(frozen=True)
class ReplaySegment:
    """An interval of a trajectory in which no gap between frames exceeds `MAX_FRAME_GAP_M`."""

    recording: Recording
    trajectory: Trajectory
    start_m: float
    end_m: float

    @property
    def length_m(self) -> float:
        return self.end_m - self.start_m

    @functools.cached_property
    def geometry(self) -> EnvGeometry:
        return get_recording_geometry(self.recording)

    @property
    def rows(self) -> IntArray:
        """The indices of the recording's rows in this segment."""
        stations_m = self.trajectory.distance_m
        return self.trajectory.rows[(stations_m >= self.start_m) & (stations_m <= self.end_m)]

    def compute_curvature_per_m(self, station_m: float) -> float:
        window_m = CURVATURE_WINDOW_M * self.geometry.vehicle.scale
        return float(self.trajectory.compute_mean_curvature(np.array(station_m), window_m))

    def interpolate_speed_mps(self, stations_m: FloatArray | float) -> FloatArray:
        """Return the recorded speed at `stations_m`, but at least MIN_SPEED_FRACTION of the median."""
        return np.asarray(np.interp(stations_m, self.trajectory.distance_m, self._speeds_mps))

    def estimate_duration_s(self) -> float:
        """Return the time that the segment takes at the recorded speed."""
        stations_m = np.linspace(self.start_m, self.end_m, len(self.rows) + 2)
        return self.length_m * float(np.mean(1 / self.interpolate_speed_mps(stations_m)))

    @functools.cached_property
    def _speeds_mps(self) -> FloatArray:
        row_speeds_mph = self.recording.interpolated_speed_mph[self.trajectory.rows]
        min_speed_mph = MIN_SPEED_FRACTION * self.recording.median_speed_mph
        row_speeds_mps = row_speeds_mph.clip(min_speed_mph) * geometry.MPS_PER_MPH
        return row_speeds_mps.clip(MIN_SPEED_MPS * self.geometry.scale)


def get_recording_geometry(recording: Recording) -> EnvGeometry:
    """Return the geometry in which `recording` is replayed. Raises UserError if its calibration is incomplete."""
    calibration = recording.calibration
    if calibration.camera is None or calibration.vehicle is None:
        raise _make_replay_error(recording)
    env_geometry = EnvGeometry(
        camera=calibration.camera,
        vehicle=calibration.vehicle,
        source=str(calibration.source),
        confidence=calibration.confidence,
    )
    return UNITY_GEOMETRY if env_geometry.is_unity else env_geometry  # results do not store the preset


def describe_replay_problem(recording: Recording) -> str:
    """Return a clause that says why `recording`, which has no replayable segment, has none."""
    reason = recording.no_trajectory_reason
    if recording.vehicle is None:
        return f"{reason} ({CAMERA_FILE_HINT})"
    if reason:
        return reason
    env_geometry = get_recording_geometry(recording)
    min_length = env_geometry.format_distance(MIN_SEGMENT_LENGTH_M * env_geometry.vehicle.scale, ".3g")
    return f"it is too short, as no episode has images for {min_length}"


def _make_replay_error(recording: Recording) -> UserError:
    return UserError(f"{recording.log_path} cannot be replayed: {describe_replay_problem(recording)}.")


def synthesize_views(
    recording: Recording, row: int, poses: CameraPoses, read_frame: Callable[[str], Image]
) -> list[Image]:
    """Return a whole frame for each of `poses`, warped from the nearest image of `row`, which `read_frame` decodes."""
    camera = recording.camera
    assert camera
    image_paths = recording.image_paths[row]
    if camera.is_unity:
        camera_indices = poses.find_nearest_cameras(np.array([[bool(path) for path in image_paths]]))
        source_height = camera.hood_row  # its hood is drawn, since the side cameras show another part of it
    else:  # the positions of any side cameras are unknown
        camera_indices = np.zeros(len(poses.right_m), int)
        source_height = camera.height
    synthesizer = ViewSynthesizer(poses, camera_indices, InputCrop.from_frame_shape(camera.frame_shape), camera)
    frames = {index: read_frame(image_paths[index] or "")[:source_height] for index in set(camera_indices.tolist())}
    return [synthesizer.warp_frame(view, frames[index]) for view, index in enumerate(camera_indices.tolist())]


def find_replay_segments(recording: Recording, row_mask: BoolArray | None = None) -> list[ReplaySegment]:
    """Return every replayable segment of `recording`, or of the rows that `row_mask` selects."""
    is_usable = recording.get_image_mask()[:, 0]
    if row_mask is not None:
        is_usable = is_usable & row_mask
    segments = []
    for trajectory in recording.trajectories:
        scale = get_recording_geometry(recording).vehicle.scale
        frame_stations_m = trajectory.distance_m[is_usable[trajectory.rows]]
        gap_indices = np.flatnonzero(np.diff(frame_stations_m) > MAX_FRAME_GAP_M * scale) + 1
        for stations_m in np.split(frame_stations_m, gap_indices):
            if len(stations_m) and stations_m[-1] - stations_m[0] >= MIN_SEGMENT_LENGTH_M * scale:
                segments.append(ReplaySegment(recording, trajectory, float(stations_m[0]), float(stations_m[-1])))
    return segments


def build_route(recording: Recording, laps: float | None = None) -> list[ReplaySegment]:
    """Return the segments of the first `laps` laps of `recording`, or all of them, and validate their images.

    Raises:
        UserError: If no part of `recording` can be replayed.
    """
    requested_m = laps * _select_lap_length_m(recording) if laps and recording.trajectories else math.inf
    is_validated = np.zeros(len(recording.table), bool)
    while True:  # an invalid image changes the route, which may then include more rows
        route = truncate_route(find_replay_segments(recording), requested_m)
        is_required = np.zeros_like(is_validated)
        for segment in route:
            trajectory = segment.trajectory
            last_station_m = segment.end_m + MAX_FRAME_GAP_M * segment.geometry.vehicle.scale
            end_index = np.searchsorted(trajectory.distance_m, last_station_m, "right")
            is_required[trajectory.rows[:end_index]] = True
        is_pending = is_required & ~is_validated
        if not is_pending.any():
            break
        validate_images(recording, is_pending)
        is_validated |= is_pending

    recording.require_images()
    if not route:
        raise _make_replay_error(recording)
    recording.report_skipped_rows()
    if recording.camera == UNITY_CAMERA and recording.calibration.problem:
        logger.info(f"{recording.name}: {recording.calibration.format_summary()}")
    route_m = sum(segment.length_m for segment in route)
    if math.isfinite(requested_m) and route_m < SHORT_ROUTE_FRACTION * requested_m:
        route_length = route[0].geometry.format_distance(route_m)
        logger.info(f"{recording.name} is shorter than {laps:g} laps: replaying all {route_length} of it.")
    return route


def truncate_route(segments: Sequence[ReplaySegment], length_m: float) -> list[ReplaySegment]:
    """Return the first `length_m` of `segments`. A remainder of MIN_REMAINDER_M or less starts no new segment."""
    route = []
    remaining_m = length_m
    for segment in segments:
        if remaining_m <= MIN_REMAINDER_M * segment.geometry.vehicle.scale:
            break
        route.append(replace(segment, end_m=min(segment.end_m, segment.start_m + remaining_m)))
        remaining_m -= segment.length_m
    return route


def _select_lap_length_m(recording: Recording) -> float:
    """Return the lap length of the longest trajectory that closes a loop, or else the length of the longest one."""
    scale = get_recording_geometry(recording).vehicle.scale
    longest_first = sorted(recording.trajectories, key=lambda trajectory: -trajectory.length_m)
    for trajectory in longest_first:
        lap_length_m = trajectory.estimate_lap_length_m(scale)
        if lap_length_m:
            return lap_length_m
    return longest_first[0].length_m


class ReplayEnv:
    """Simulates a car near a recorded trajectory, and synthesizes its frames from the recorded ones.

    Attributes:
        route_m: The distance that completes an episode.
        geometry: The camera and the vehicle of the first segment. Each segment is driven with its recording's.
        current_view: The recording's row that the last frame was warped from, and the pose of the virtual center
            camera relative to that row's.
    """

    def __init__(
        self,
        route: Sequence[ReplaySegment],
        fixed_speed_mph: float | None = None,
        delay_s: float = 0.0,
        horizon_rows: float = 0.0,
        line_offset_m: float = 0.0,
    ) -> None:
        """Create the environment. Call `reset` before anything else.

        Args:
            route: The segments to drive, in order.
            fixed_speed_mph: A constant speed that overrides the throttle. With None, the throttle drives Unity's car,
                and any other vehicle has its recorded speed at each station.
            delay_s: The latency between an action and its effect, in addition to the vehicle's own steering lag.
            horizon_rows: How many image rows the horizon is raised by pitching the camera.
            line_offset_m: How far right of the recorded trajectory the reference line is. Offsets are measured from it.
        """
        self._route = route
        self._fixed_speed_mph = fixed_speed_mph
        self._delay_s = delay_s
        self._line_offset_m = line_offset_m
        self._horizon_rows = horizon_rows
        self._read_frame = functools.lru_cache(maxsize=8)(self._decode_frame)
        self.geometry = route[0].geometry
        self._follows_recorded_speed = fixed_speed_mph is None and not self.geometry.camera.is_unity
        self.route_m = sum(segment.length_m for segment in route)

    @property
    def car(self) -> BicycleModel:
        return self._vehicle.car

    def get_outline_m(self) -> list[FloatArray]:
        """Return each trajectory as far as it is replayed. It is integrated from the log, so laps may not close."""
        last_segments = {id(segment.trajectory): segment for segment in self._route}
        outlines_m = []
        for segment in last_segments.values():
            trajectory = segment.trajectory
            outlines_m.append(np.column_stack([trajectory.x_m, trajectory.z_m])[trajectory.distance_m <= segment.end_m])
        return outlines_m

    def reset(self) -> Observation:
        self._vehicle = Vehicle(0.0 if self._follows_recorded_speed else self._fixed_speed_mph, self._delay_s)
        self._step_count = 0
        self._completed_m = 0.0  # the total length of the finished segments
        self._start_segment(0)
        return self._make_observation()

    def step(self, action: Action) -> tuple[Observation, StepInfo]:
        """Advance the simulation by `CONTROL_STEP_S`."""
        steering, throttle = action
        self._pending_steering.append(steering)
        self._vehicle.step(Action(self._pending_steering.popleft(), throttle))
        self._step_count += 1
        segment = self._segment
        offset_m = self._project_car()
        self._update_speed()
        x_m = self.car.x_m  # the position is reported as it was before any reset
        z_m = self.car.z_m
        intervention = None
        if abs(offset_m) > segment.geometry.intervention_offset_m:
            line_number = segment.recording.table["line"].iat[segment.trajectory.rows[self._find_source_index()]]
            side = "right" if offset_m > 0 else "left"
            intervention = f"drifted {side} at {segment.recording.row_noun} {line_number} of {segment.recording.name}"
            self._reset_car()

        distance_m = self._completed_m + min(self._station_m, segment.end_m) - segment.start_m
        is_segment_finished = self._station_m >= segment.end_m
        is_finished = is_segment_finished and self._segment_index == len(self._route) - 1
        if is_segment_finished and not is_finished:
            self._completed_m += segment.length_m
            self._start_segment(self._segment_index + 1)
        info = StepInfo(distance_m, offset_m, intervention, is_finished=is_finished, x_m=x_m, z_m=z_m)
        return self._make_observation(), info

    def _start_segment(self, index: int) -> None:
        self._segment_index = index
        self._segment = self._route[index]
        self._station_m = self._segment.start_m
        self.car.profile = self._segment.geometry.vehicle
        self._update_speed()
        self._reset_car()
        trajectory = self._segment.trajectory
        image_paths = self._segment.recording.image_paths
        self._frame_indices = np.flatnonzero([bool(image_paths[row][0]) for row in trajectory.rows])
        frame_stations_m = trajectory.distance_m[self._frame_indices]
        self._switch_stations_m = frame_stations_m[:-1] + FRAME_SWITCH_FRACTION * np.diff(frame_stations_m)

    def _find_source_index(self) -> int:
        """Return the index, in the trajectory, of the recorded frame to warp."""
        return int(self._frame_indices[np.searchsorted(self._switch_stations_m, self._station_m)])

    def _interpolate_reference_pose(self) -> tuple[float, float, float]:
        """Return the (x_m, z_m, heading_rad) of the reference line at the current station."""
        trajectory = self._segment.trajectory
        x_m = float(np.interp(self._station_m, trajectory.distance_m, trajectory.x_m))
        z_m = float(np.interp(self._station_m, trajectory.distance_m, trajectory.z_m))
        heading_rad = float(np.interp(self._station_m, trajectory.distance_m, trajectory.heading_rad))
        return (
            x_m + self._line_offset_m * math.cos(heading_rad),
            z_m - self._line_offset_m * math.sin(heading_rad),
            heading_rad,
        )

    def _reset_car(self) -> None:
        car = self.car
        car.x_m, car.z_m, car.heading_rad = self._interpolate_reference_pose()
        car.curvature_per_m = self._segment.compute_curvature_per_m(self._station_m)
        # Until the policy's first action takes effect, the car keeps to the path's curvature.
        lag_step_count = round(max(car.profile.steering_lag_s, 0.0) / geometry.CONTROL_STEP_S)
        path_steering = float(car.profile.compute_steering(car.curvature_per_m, car.speed_mps))
        self._pending_steering = deque(itertools.repeat(path_steering, lag_step_count))

    def _update_speed(self) -> None:
        if self._follows_recorded_speed:
            self.car.speed_mps = float(self._segment.interpolate_speed_mps(self._station_m))

    def _project_car(self) -> float:
        """Update the station to the car's projection onto the reference line, and return its offset to the right."""
        car = self.car
        right_m = 0.0
        for _ in range(PROJECTION_ITERATION_COUNT):
            x_m, z_m, heading_rad = self._interpolate_reference_pose()
            right_m, ahead_m = geometry.transform_to_vehicle_frame(heading_rad, car.x_m - x_m, car.z_m - z_m)
            self._station_m = min(max(self._station_m + ahead_m, self._segment.start_m), self._segment.end_m)
        return float(right_m)

    def _make_observation(self) -> Observation:
        row = self._segment.trajectory.rows[self._find_source_index()]
        return Observation(
            self._synthesize_frame(),
            self._vehicle.speed_mph,
            self._step_count * geometry.CONTROL_STEP_S,
            command=self._segment.recording.get_command(row),
            render_side_camera=self._synthesize_frame if self._segment.geometry.camera.is_unity else None,
        )

    def _synthesize_frame(self, camera_index: int = 0) -> Image:
        car = self.car
        trajectory = self._segment.trajectory
        index = self._find_source_index()
        row = int(trajectory.rows[index])
        recorded_car = BicycleModel(
            trajectory.x_m[index], trajectory.z_m[index], trajectory.heading_rad[index], profile=car.profile
        )
        east_m, north_m = np.subtract(car.get_camera_position_m(), recorded_car.get_camera_position_m())
        right_m, ahead_m = geometry.transform_to_vehicle_frame(recorded_car.heading_rad, east_m, north_m)
        yaw_rad = car.heading_rad - trajectory.heading_rad[index : index + 1]
        pitch_rad = self._horizon_rows / self._segment.geometry.camera.focal_y_px
        center_poses = CameraPoses(np.array([right_m]), yaw_rad, ahead_m, pitch_rad)
        self.current_view = row, center_poses
        camera_poses = center_poses.shift_to_camera(camera_index)
        return synthesize_views(self._segment.recording, row, camera_poses, self._read_frame)[0]

    def _decode_frame(self, path: str) -> Image:
        try:
            return read_image(path, self._segment.geometry.camera.frame_shape)
        except ImageDecodeError as error:
            raise UserError(f"{path} changed while in use, and now {error}.") from None


def select_replay_speed_mph(
    route: Sequence[ReplaySegment], speed_mph: float | None, unity_speed_mph: float = DEFAULT_SPEED_MPH
) -> float | None:
    """Return the `fixed_speed_mph` at which `route` is scored: `speed_mph` if it is given.

    Otherwise it is `unity_speed_mph` for Unity's car, and None for any other vehicle, whose lag and understeer were
    measured only at its recorded speed.
    """
    return speed_mph or (unity_speed_mph if route[0].geometry.camera.is_unity else None)


def make_replay_env(
    recording: Recording | str | Path,
    *,
    laps: float | None = None,
    speed_mph: float | None = None,
    delay_s: float = 0.0,
    camera: str | Path | None = None,
) -> ReplayEnv:
    """Create a closed-loop replay of a recording, as in `evaluate.py --replay`. The policy's throttle is ignored.

    The frames have the recording's size. If `env.geometry.camera.is_height_assumed`, no speed was logged, and every
    meter and mph is nominal: the camera's height counts as `env.geometry.camera.height_m`.

    Args:
        recording: A recording, or the path of its log, directory or zip file. It must have timestamps, and a camera
            and a vehicle that are known or can be calibrated.
        laps: How many laps to replay, which may be fractional. None replays the entire recording.
        speed_mph: A constant speed. The default is 20 for Unity's car, and the recorded speed for any other.
        delay_s: The latency between an action and its effect, in addition to the vehicle's own steering lag.
        camera: A TOML file whose values override the calibration, as `--camera` does.

    Raises:
        UserError: If the recording cannot be found or replayed, or a number is out of range.
    """
    validate_positive(laps=laps, speed_mph=speed_mph)
    validate_non_negative(delay_s=delay_s)
    camera_file = Path(camera) if camera else None
    if not isinstance(recording, Recording):
        recording = Recording.from_log(find_log(Path(recording)), camera_file)
    elif camera_file:
        recording = replace(recording, camera_file=camera_file)
    route = build_route(recording, laps)
    return ReplayEnv(route, select_replay_speed_mph(route, speed_mph), delay_s)
