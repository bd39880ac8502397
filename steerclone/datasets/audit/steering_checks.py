"""Comparison of the yaw that the logged steering implies with the yaw that the horizon shows between frames."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from steerclone.core import geometry
from steerclone.core.arrays import BoolArray, FloatArray, Image, IntArray
from steerclone.core.vehicle_profile import UNITY_VEHICLE, VehicleProfile
from steerclone.datasets.audit.horizon import HorizonStrip
from steerclone.datasets.audit.issues import AuditIssue, FrameGetter, IssueType, find_segments, split_runs
from steerclone.datasets.recording import CENTER_CAMERA, Recording
from steerclone.datasets.rigs import has_unity_camera
from steerclone.datasets.trajectory import Trajectory
from steerclone.datasets.trajectory_building import split_contiguous

MIN_NOISE_RAD = 0.0015
NOISE_PER_MEDIAN_ERROR = 1.5  #: estimates a standard deviation from a median absolute error
RELATIVE_NOISE = 0.15  #: of the observed yaw
DRIFT_RAD = 0.002  #: asymmetric scenery shifts the horizon this much on every row of a straight
MIN_BACKWARD_CONTROL_FRACTION = 0.35  #: of the rows of a segment
MIN_REVERSING_S = 1.0  #: a shorter run of negative measured speed may be noise
#: The lags that are tested, in rows. A lag of one row is within the vehicle's own response time.
LAGS = np.array([sign * row_count for row_count in range(2, 16) for sign in (1, -1)])

# The hypotheses are: the log is correct; its steering is inverted; and one for each of LAGS.
_INVERTED_HYPOTHESIS = 1
_FIRST_LAG_HYPOTHESIS = 2


class _HypothesisPrior(NamedTuple):
    """The costs of a fault. Each array has one value for each hypothesis."""

    transition_costs: FloatArray
    row_penalties: FloatArray
    min_lag_multiple: int  #: a lagging segment has at least this many times the rows of its lag

    @classmethod
    def from_costs(
        cls, *, inverted_cost: float, lag_cost: float, lag_row_penalty: float, min_lag_multiple: int
    ) -> _HypothesisPrior:
        return cls(
            np.concatenate([[0, inverted_cost], np.full(len(LAGS), lag_cost)]),
            np.concatenate([[0, 0.02], np.full(len(LAGS), lag_row_penalty)]),
            min_lag_multiple,
        )


_UNITY_PRIOR = _HypothesisPrior.from_costs(inverted_cost=9, lag_cost=30, lag_row_penalty=0.12, min_lag_multiple=0)
# Collisions and nearby objects give short bursts of false yaw. Steering that is often constant shows a lag in few rows.
_CALIBRATED_PRIOR = _HypothesisPrior.from_costs(inverted_cost=20, lag_cost=22, lag_row_penalty=0.03, min_lag_multiple=3)


class YawSeries(NamedTuple):
    """The motion from each row of a trajectory to the next. `rows` has one element more than the other arrays."""

    rows: IntArray
    distance_m: FloatArray
    logged_rad: FloatArray
    observed_rad: FloatArray  #: NaN where the images give no measurement
    trim_rad: FloatArray | float = 0.0  #: the part of `logged_rad` that zero steering would give


def measure_yaw(recording: Recording, get_frame: FrameGetter, step_stride: int = 1) -> list[YawSeries]:
    """Return the yaw of each forward and each reversing segment. Only every `step_stride`-th step is observed."""
    if recording.has_poses:
        return [_compare_with_expert(recording, trajectory.rows) for trajectory in recording.trajectories]
    strip = recording.camera and HorizonStrip.from_camera(recording.camera)
    if not strip or not recording.vehicle:
        return []
    has_image = recording.get_image_mask()[:, CENTER_CAMERA]

    @lru_cache(maxsize=1)  # consecutive steps share a row
    def extract_strip(row: int) -> Image:
        return strip.extract_strip(get_frame(row, CENTER_CAMERA))

    all_series = []
    vehicle = recording.vehicle
    for trajectory in [
        *_build_forward_trajectories(recording, vehicle),
        *_build_reverse_trajectories(recording, vehicle),
    ]:
        observed_rad = np.full(len(trajectory.rows) - 1, np.nan)
        for step in range(0, len(observed_rad), step_stride):
            row, next_row = trajectory.rows[step : step + 2].tolist()
            if has_image[row] and has_image[next_row]:
                observed_rad[step] = strip.measure_yaw_rad(extract_strip(row), extract_strip(next_row))
        trim_rad = np.diff(trajectory.distance_m) * vehicle.compute_curvature(0.0)
        all_series.append(_build_series(trajectory, observed_rad)._replace(trim_rad=trim_rad))
    return all_series


def find_steering_issues(
    recording: Recording, all_series: list[YawSeries], step_stride: int = 1
) -> Iterator[AuditIssue]:
    """Yield the segments whose steering is inverted or lagging, or in which the car is reversing.

    A lag is relative to the vehicle's own, which the logged yaw already includes.

    Args:
        recording: The source of `all_series`.
        all_series: The result of `measure_yaw`.
        step_stride: The value that `measure_yaw` was given.
    """
    if not all_series:
        return
    # Magnitudes are compared, so that inverted steering does not inflate the noise estimate.
    errors_rad = np.concatenate([np.abs(series.observed_rad) - np.abs(series.logged_rad) for series in all_series])
    if np.isnan(errors_rad).all():
        return
    noise_rad = max(NOISE_PER_MEDIAN_ERROR * float(np.nanmedian(np.abs(errors_rad))), MIN_NOISE_RAD)
    is_backward = _get_backward_control_mask(recording)
    vehicle_lag_s = recording.vehicle.steering_lag_s if recording.vehicle else 0.0
    vehicle_lag_rows = round(vehicle_lag_s / np.median(recording.row_durations_s)) if vehicle_lag_s else 0
    prior = _UNITY_PRIOR if has_unity_camera(recording) else _CALIBRATED_PRIOR
    # Each observation stands for `step_stride` steps, which multiplies the noise of a sum by the square root of that.
    transition_costs = math.sqrt(step_stride) * prior.transition_costs
    for series in all_series:
        costs = step_stride * _compute_hypothesis_costs(series, noise_rad) + prior.row_penalties
        for hypothesis, segment in find_segments(costs, transition_costs):
            # The steering that causes a step's yaw is logged earlier, by the vehicle's lag.
            start = max(segment.start - vehicle_lag_rows, 0) if segment.start else 0
            stop = segment.stop if segment.stop == len(series.logged_rad) else segment.stop - vehicle_lag_rows
            rows = series.rows[start : max(stop, 0)]
            if not len(rows):
                continue
            if hypothesis != _INVERTED_HYPOTHESIS:
                lag_rows = int(LAGS[hypothesis - _FIRST_LAG_HYPOTHESIS])
                if len(rows) >= prior.min_lag_multiple * abs(lag_rows):
                    yield AuditIssue(IssueType.STEERING_LAG, rows, lag_rows=lag_rows)
            elif is_backward[rows].mean() > MIN_BACKWARD_CONTROL_FRACTION:
                # If the speed's sign is not known, reversing looks like inverted steering.
                yield AuditIssue(IssueType.REVERSING, rows)
            else:
                yield AuditIssue(IssueType.INVERTED_STEERING, rows)


def find_reversing_segments(recording: Recording) -> Iterator[AuditIssue]:
    """Yield the segments whose speed is negative, as a measured or imported speed is in reverse."""
    for rows in split_runs(np.flatnonzero(recording.speed_mph < -recording.moving_threshold_mph)):
        if recording.row_durations_s[rows].sum() >= MIN_REVERSING_S:
            yield AuditIssue(IssueType.REVERSING, rows)


def _get_backward_control_mask(recording: Recording) -> BoolArray:
    """Return the rows whose controls can drive backward: Unity's brake, or throttle of the less frequent sign."""
    throttle = np.nan_to_num(recording.get_column("throttle"))
    is_backward = (recording.get_column("brake") > 0) | (throttle * np.sign(throttle).sum() < 0)
    return is_backward & (not recording.has_poses)  # the expert brakes but never reverses


def _compute_hypothesis_costs(series: YawSeries, noise_rad: float) -> FloatArray:
    """Return the (step_count, hypothesis_count) Cauchy loss of the observed yaw."""
    steps = np.arange(len(series.distance_m))
    curvatures = series.logged_rad / np.maximum(series.distance_m, 1e-3)
    lagged_rad = series.distance_m[:, None] * curvatures[(steps[:, None] + LAGS).clip(0, steps[-1])]
    predicted_rad = np.column_stack([series.logged_rad, 2 * series.trim_rad - series.logged_rad, lagged_rad])
    observed_rad = series.observed_rad[:, None]
    errors_rad = np.maximum(np.abs(predicted_rad - observed_rad) - DRIFT_RAD, 0)
    normalized_errors = errors_rad / (noise_rad + RELATIVE_NOISE * np.abs(observed_rad))
    return np.nan_to_num(np.log1p(normalized_errors**2))


def _build_series(trajectory: Trajectory, observed_rad: FloatArray) -> YawSeries:
    distance_m = np.abs(np.diff(trajectory.distance_m))
    return YawSeries(trajectory.rows, distance_m, np.diff(trajectory.heading_rad), observed_rad)


def _compare_with_expert(recording: Recording, rows: IntArray) -> YawSeries:
    """Use the expert's lookahead point as the reference: with noise injection, the images do not follow the log."""
    expert_steering = geometry.compute_pursuit_steering(
        recording.get_column("aim_right_m")[rows], recording.get_column("aim_ahead_m")[rows]
    )
    time_s = recording.trajectory_times_s[rows]
    speed_mph = recording.get_column("speed")[rows]
    logged_trajectory = Trajectory.from_controls(
        rows, time_s, recording.get_column("steering")[rows], speed_mph, UNITY_VEHICLE
    )
    expert_trajectory = Trajectory.from_controls(rows, time_s, expert_steering, speed_mph, UNITY_VEHICLE)
    is_displaced = recording.get_column("displaced")[rows[1:]] > 0
    return _build_series(logged_trajectory, np.where(is_displaced, np.nan, np.diff(expert_trajectory.heading_rad)))


def _build_forward_trajectories(recording: Recording, vehicle: VehicleProfile) -> list[Trajectory]:
    """Return the trajectories that the steering implies. A path from GPS or poses does not depend on the steering."""
    if not recording.has_measured_path:
        return recording.trajectories
    time_s = recording.trajectory_times_s
    steering = recording.get_column("steering")
    speed_mph = np.nan_to_num(recording.speed_mph).clip(0)
    segments = [trajectory.rows for trajectory in recording.trajectories]
    return [Trajectory.from_controls(rows, time_s[rows], steering[rows], speed_mph[rows], vehicle) for rows in segments]


def _build_reverse_trajectories(recording: Recording, vehicle: VehicleProfile) -> list[Trajectory]:
    """Training skips the reversing rows, but their steering can be checked like any other."""
    if not recording.trajectories:
        return []
    time_s = recording.trajectory_times_s
    steering = recording.get_column("steering")
    speed_mph = -np.abs(recording.speed_mph)  # a logged speed is unsigned
    is_complete = ~(np.isnan(time_s) | np.isnan(steering) | np.isnan(speed_mph))
    usable_rows = np.flatnonzero(is_complete & ~recording.table["excluded"].to_numpy())
    if recording.is_imported:  # its speed is signed, and rows may also lack a trajectory because the GPS has no fix
        usable_rows = usable_rows[recording.speed_mph[usable_rows] < 0]
    forward_rows = np.concatenate([trajectory.rows for trajectory in recording.trajectories])
    segments = split_contiguous(recording.table, np.setdiff1d(usable_rows, forward_rows))
    return [Trajectory.from_controls(rows, time_s[rows], steering[rows], speed_mph[rows], vehicle) for rows in segments]
