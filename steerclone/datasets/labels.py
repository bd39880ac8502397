"""Steering labels: for each row, and for any camera pose near the recorded one."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from steerclone.core import geometry
from steerclone.core.arrays import BoolArray, FloatArray, IntArray
from steerclone.core.rig import Rig
from steerclone.core.warp import CameraPoses
from steerclone.datasets.columns import concatenate_fields
from steerclone.datasets.recording import Recording
from steerclone.datasets.rigs import has_unity_camera, validate_steering_signs
from steerclone.datasets.trajectory import CURVATURE_WINDOW_M, Trajectory

# The distances are for Unity's car, and are multiplied by `vehicle.scale`.
MIN_LOOKAHEAD_M = 6.0
MAX_LOOKAHEAD_M = 13.0
#: Bounds curvature x lookahead², which is proportional to how far pure pursuit cuts a curve
MAX_CORNER_CUTTING_M = 5.0
PEAK_CURVATURE_QUANTILE = 0.95
LOOKAHEAD_S = 0.5  #: for any vehicle but Unity's, whose speed varies little
SMOOTHING_STD_S = 0.15  #: of the logged steering. It turns key presses into the angle that they average to.


@dataclass(frozen=True)
class Labels:
    """Arrays with an element for each row of all the recordings. Steering is in the units of the log."""

    logged: FloatArray  #: the steering in the log
    #: (row_count, 2): the point, right and ahead, that the demonstrator reached later. NaN where `logged` is the label.
    lookahead_point_m: FloatArray
    lookahead_m: FloatArray
    #: (row_count, 3): the car's motion until a command takes effect, as right_m, ahead_m and yaw_rad
    lag_motion: FloatArray
    #: Added to the pure-pursuit steering, so that the label at the recorded pose is `_compute_reference_steering`
    feedforward: FloatArray
    speed_mps: FloatArray  #: 0 where it is unknown
    keeps_right: BoolArray  #: the road has oncoming traffic or junctions, so a flipped image shows the wrong side
    displaced: BoolArray  #: recorded from a pose that is deliberately off the lane's center
    rig_index: IntArray  #: into `rigs`
    rigs: Sequence[Rig] = ()  #: not one for each row, but each distinct camera and vehicle

    @classmethod
    def from_recordings(cls, recordings: Sequence[Recording], *, use_path: bool) -> Labels:
        """Label by the driven path where there is one, or, if not `use_path`, only where the view is displaced.

        Raises:
            UserError: The steering of two recordings has opposite signs.
        """
        validate_steering_signs(recordings)
        rigs = list(dict.fromkeys(map(Rig.from_recording, recordings)))
        tables = [_compute_labels(recording, rigs.index(Rig.from_recording(recording))) for recording in recordings]
        labels = replace(concatenate_fields(tables), rigs=rigs)
        if not use_path:  # the steering that is logged beside a displaced view may be that of the car's own pose
            labels.lookahead_point_m[labels.displaced == 0] = np.nan
        reference_steering = np.concatenate([_compute_reference_steering(recording) for recording in recordings])
        rows = np.flatnonzero(~np.isnan(reference_steering))  # the feedforward of the others remains 0
        labels.feedforward[rows] = np.nan_to_num(reference_steering[rows] - labels.compute_steering(rows))
        return labels

    def get_rig_values(self, rows: IntArray, get_value: Callable[[Rig], float]) -> FloatArray:
        """Return `get_value` of the rig of each of `rows`."""
        return np.array([get_value(rig) for rig in self.rigs])[self.rig_index[rows]]

    def group_by_rig(self, rows: IntArray) -> Iterator[tuple[Rig, IntArray]]:
        """Yield each rig that occurs in `rows`, with the indices into `rows` that have it."""
        for rig_index, rig in enumerate(self.rigs):
            indices = np.flatnonzero(self.rig_index[rows] == rig_index)
            if len(indices):
                yield rig, indices

    def compute_lookahead_point(self, rows: IntArray, poses: CameraPoses) -> tuple[FloatArray, FloatArray]:
        """Return each row's lookahead point as (right_m, ahead_m) of its pose, once a command has taken effect.

        Until then, the car at that pose is assumed to move and turn as the demonstrator's did.
        """
        right_m, ahead_m = self.lookahead_point_m[rows].T
        right_m, ahead_m = geometry.transform_to_vehicle_frame(poses.yaw_rad, right_m - poses.right_m, ahead_m)
        lag_right_m, lag_ahead_m, lag_yaw_rad = self.lag_motion[rows].T
        return geometry.transform_to_vehicle_frame(lag_yaw_rad, right_m - lag_right_m, ahead_m - lag_ahead_m)

    def compute_path_steering(self, rows: IntArray, poses: CameraPoses) -> FloatArray:
        """Return the label of each of `rows` at its pose, or NaN where the row has no path."""
        return np.clip(self.compute_pursuit_steering(rows, poses) + self.feedforward[rows], -1, 1)

    def compute_pursuit_steering(self, rows: IntArray, poses: CameraPoses) -> FloatArray:
        """Return the steering from each pose to its row's lookahead point, or NaN where the row has no path."""
        curvature_per_m = geometry.compute_pursuit_curvature(*self.compute_lookahead_point(rows, poses))
        steering = np.full(len(rows), np.nan)
        for rig, indices in self.group_by_rig(rows):
            if rig.vehicle:
                speed_mps = self.speed_mps[rows[indices]]
                steering[indices] = rig.vehicle.compute_steering(curvature_per_m[indices], speed_mps)
        return steering

    def compute_steering(self, rows: IntArray) -> FloatArray:
        """Return the label of each of `rows` at its recorded pose."""
        path_steering = self.compute_path_steering(rows, CameraPoses(np.zeros(len(rows)), np.zeros(len(rows))))
        return np.where(np.isnan(path_steering), self.logged[rows].clip(-1, 1), path_steering)


def compute_peak_curvature(recording: Recording) -> float:
    """Return the curvature, per meter, that 5% of the road exceeds, with the vehicle scaled to the size of Unity's."""
    scale = Rig.from_recording(recording).scale
    curvatures = [
        np.abs(trajectory.compute_mean_curvature(np.arange(0, trajectory.length_m, scale), scale * CURVATURE_WINDOW_M))
        for trajectory in recording.trajectories
    ]
    if curvatures:
        return scale * float(np.quantile(np.concatenate(curvatures), PEAK_CURVATURE_QUANTILE))
    smoothed_steering = recording.table["steering"].rolling(9, min_periods=1).mean().abs()
    return float(geometry.compute_curvature(smoothed_steering.quantile(PEAK_CURVATURE_QUANTILE)))


def compute_lookahead_m(recording: Recording) -> FloatArray:
    """Return each row's pure-pursuit distance. A longer one steers more smoothly, but cuts sharp curves."""
    if recording.vehicle and not has_unity_camera(recording):
        speed_mps = geometry.MPS_PER_MPH * np.nan_to_num(recording.speed_mph)
        return np.maximum(LOOKAHEAD_S * speed_mps, recording.vehicle.scale * MIN_LOOKAHEAD_M)
    lookahead_m = math.sqrt(MAX_CORNER_CUTTING_M / max(compute_peak_curvature(recording), 1e-3))
    scale = Rig.from_recording(recording).scale
    return np.full(len(recording.table), scale * min(max(lookahead_m, MIN_LOOKAHEAD_M), MAX_LOOKAHEAD_M))


def compute_path_targets(
    trajectory: Trajectory, time_s: FloatArray, lookahead_m: FloatArray, lag_s: float
) -> tuple[FloatArray, FloatArray]:
    """Return `Labels.lookahead_point_m` and `Labels.lag_motion` for the rows of `trajectory`, which are at `time_s`.

    The point is `lookahead_m` beyond the car's position `lag_s` after the row. A negative lag is an offset of the log's
    clock, and counts as 0 here: no command takes effect before its frame. A trajectory that is integrated from the
    steering has already been shifted by it. A measured path is not shifted: it does not depend on the steering, and is
    assumed to be synchronous with the frames.
    """
    points_m = trajectory.compute_lookahead_points(lookahead_m)
    if lag_s <= 0:
        return points_m, np.zeros((len(points_m), 3))

    def delay_values(values: FloatArray) -> FloatArray:
        return np.interp(time_s + lag_s, time_s, values)

    def locate_delayed_points(x_m: FloatArray, z_m: FloatArray) -> tuple[FloatArray, FloatArray]:
        east_m = delay_values(x_m) - trajectory.x_m
        north_m = delay_values(z_m) - trajectory.z_m
        return geometry.transform_to_vehicle_frame(trajectory.heading_rad, east_m, north_m)

    east_m, north_m = geometry.transform_to_vehicle_frame(-trajectory.heading_rad, *points_m.T)
    points_m = np.column_stack(locate_delayed_points(trajectory.x_m + east_m, trajectory.z_m + north_m))
    yaw_rad = delay_values(trajectory.heading_rad) - trajectory.heading_rad
    return points_m, np.column_stack([*locate_delayed_points(trajectory.x_m, trajectory.z_m), yaw_rad])


def _compute_reference_steering(recording: Recording) -> FloatArray:
    """Return the label at each recorded pose: the logged steering, averaged over nearby rows of the same trajectory.

    A slow, agile car passes several curves within one lookahead distance, so pure pursuit alone would cut them. The
    result is NaN, and pure pursuit is used alone, for Unity's camera and where the path is measured.
    """
    smoothed = np.full(len(recording.table), np.nan)
    if not recording.vehicle or has_unity_camera(recording) or recording.has_measured_path:
        return smoothed
    if recording.has_poses:  # DAgger logs the expert's label, which already includes the smoothed steering
        return recording.get_column("steering")
    from scipy.ndimage import gaussian_filter1d  # slow to import

    std_rows = SMOOTHING_STD_S / np.median(recording.row_durations_s)
    for trajectory in recording.trajectories:
        time_s = recording.trajectory_times_s[trajectory.rows]
        clock_offset_s = min(recording.vehicle.steering_lag_s, 0)
        steering = np.interp(time_s - clock_offset_s, time_s, recording.get_column("steering")[trajectory.rows])
        smoothed[trajectory.rows] = gaussian_filter1d(steering, std_rows, mode="nearest")
    return smoothed


def _compute_labels(recording: Recording, rig_index: int) -> Labels:
    logged = recording.get_column("steering")
    row_count = len(logged)
    lag_motion = np.zeros((row_count, 3))
    if recording.has_poses:  # the built-in expert records its own lookahead point
        points_m = recording.table[["aim_right_m", "aim_ahead_m"]].to_numpy()
        lookahead_m = np.hypot(*points_m.T)
        keeps_right = recording.get_column("keeps_right") > 0
        displaced = recording.get_column("displaced") > 0
    else:
        points_m = np.full((row_count, 2), np.nan)
        lookahead_m = compute_lookahead_m(recording)
        lag_s = recording.vehicle.steering_lag_s if recording.vehicle else 0.0
        time_s = recording.trajectory_times_s
        for trajectory in recording.trajectories:
            rows = trajectory.rows
            points_m[rows], lag_motion[rows] = compute_path_targets(trajectory, time_s[rows], lookahead_m[rows], lag_s)
        keeps_right = np.full(row_count, np.nan_to_num(recording.get_column("command")).any())
        displaced = np.zeros(row_count, bool)
    return Labels(
        logged=logged,
        lookahead_point_m=points_m,
        lookahead_m=lookahead_m,
        lag_motion=lag_motion,
        feedforward=np.zeros(row_count),
        speed_mps=geometry.MPS_PER_MPH * np.nan_to_num(recording.speed_mph),
        keeps_right=keeps_right,
        displaced=displaced,
        rig_index=np.full(row_count, rig_index),
    )
