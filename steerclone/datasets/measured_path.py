"""The path of the car, from logged velocities, positions or headings."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from steerclone.core.arrays import BoolArray, FloatArray, IntArray
from steerclone.core.geometry import wrap_angle
from steerclone.datasets.timeline import assign_episodes
from steerclone.datasets.trajectory import GroundVectors, integrate_velocity

MAX_GAP_S = 2.5  #: a longer run of missing values is not interpolated
MAX_HOLD_S = 1.5  #: a value repeated for less than this is from a sensor that is slower than the log
MAX_SPEED_MPS = 120.0  #: a greater speed is corrupted

_EQUATORIAL_RADIUS_M = 6_378_137.0  # WGS 84
_ECCENTRICITY_SQUARED = 0.00669438
_MIN_SAMPLE_COUNT = 5  # in a smoothing window
_MIN_WINDOW_S = 0.5
_MAX_WINDOW_S = 8.0
_TARGET_HEADING_NOISE_RAD = 0.01  # sets the window in which positions are differentiated
_CRUISING_QUANTILE = 0.95
_STANDSTILL_FRACTION = 0.05  # of the cruising speed
_MIN_MOVING_MPS = 0.1
_MAX_REVERSE_MPS = 4.0
_CLOCK_WINDOW_ROWS = 50
_MIN_CLOCK_DISTANCE_M = 50.0  # far more than the error of a position


@dataclass(frozen=True, kw_only=True)
class MotionLog:
    """What a log states of the car's motion. Each array has the shape (row_count,), and NaN where it is unknown."""

    time_s: FloatArray
    speed_mps: FloatArray
    velocity_mps: GroundVectors
    position_m: GroundVectors
    heading_rad: FloatArray


@dataclass(frozen=True, kw_only=True)
class MeasuredPath:
    """Each array has the shape (row_count,), and NaN where it is unknown."""

    x_m: FloatArray  #: east. It is integrated from speed and heading, so it drifts slowly and never jumps.
    z_m: FloatArray  #: north
    heading_rad: FloatArray  #: unwrapped, and NaN at standstill
    speed_mps: FloatArray  #: negative in reverse


def project_coordinates(latitude_rad: FloatArray, longitude_rad: FloatArray) -> GroundVectors:
    """Return meters from the first fix. (0, 0), which a receiver without a fix reports, becomes NaN."""
    has_fix = (np.abs(latitude_rad) <= math.pi / 2) & (np.abs(longitude_rad) <= math.tau)
    has_fix &= (latitude_rad != 0) | (longitude_rad != 0)
    position_m = np.full(len(has_fix), np.nan, complex)
    if has_fix.any():
        latitudes_rad = latitude_rad[has_fix]
        divisor = 1 - _ECCENTRICITY_SQUARED * np.sin(latitudes_rad[1:]) ** 2
        normal_radius_m = _EQUATORIAL_RADIUS_M / np.sqrt(divisor)
        north_m = np.diff(latitudes_rad) * normal_radius_m * (1 - _ECCENTRICITY_SQUARED) / divisor
        east_m = wrap_angle(np.diff(longitude_rad[has_fix])) * normal_radius_m * math.cos(np.median(latitudes_rad))
        position_m[has_fix] = np.concatenate([[0], np.cumsum(north_m + 1j * east_m)])
    return position_m


def estimate_time_scale(log: MotionLog) -> float | None:
    """Return the true seconds in each logged second, from positions and velocities; None if they do not show it."""
    integrated_m = integrate_velocity(log.time_s, np.nan_to_num(log.velocity_mps))
    integrated_chords_m = np.abs(integrated_m[_CLOCK_WINDOW_ROWS:] - integrated_m[:-_CLOCK_WINDOW_ROWS])
    chords_m = np.abs(log.position_m[_CLOCK_WINDOW_ROWS:] - log.position_m[:-_CLOCK_WINDOW_ROWS])
    is_measurable = (chords_m > _MIN_CLOCK_DISTANCE_M) & (integrated_chords_m > 0)
    if not is_measurable.any():
        return None
    return float(np.median(chords_m[is_measurable] / integrated_chords_m[is_measurable]))


def compute_measured_path(log: MotionLog) -> MeasuredPath:
    """Smooth the best source that `log` has into a path, without crossing a gap in time or in the values.

    The direction comes from the velocities, or else the headings, or else the positions. The speed is the logged one,
    or else comes from the velocities or the positions.
    """
    episodes = assign_episodes(log.time_s)
    velocity_mps = _smooth_vectors(log.time_s, episodes, log.velocity_mps)
    has_velocity = not np.isnan(velocity_mps).all()
    if not has_velocity:
        velocity_mps = _smooth_vectors(log.time_s, episodes, log.position_m, differentiate=True)
    velocity_mps[np.abs(velocity_mps) > MAX_SPEED_MPS] = np.nan
    speed_mps = (
        np.abs(velocity_mps) if np.isnan(log.speed_mps).all() else _fill_gaps(log.time_s, episodes, log.speed_mps)
    )
    known_speeds_mps = np.abs(speed_mps[~np.isnan(speed_mps)])
    cruising_mps = np.quantile(known_speeds_mps, _CRUISING_QUANTILE) if len(known_speeds_mps) else 0.0
    moving_threshold_mps = max(_STANDSTILL_FRACTION * cruising_mps, _MIN_MOVING_MPS)
    is_stationary = np.abs(speed_mps) < moving_threshold_mps

    if has_velocity or np.isnan(log.heading_rad).all():
        heading_rad = np.where(np.abs(velocity_mps) < moving_threshold_mps, np.nan, np.angle(velocity_mps))
        heading_rad[is_stationary] = np.nan
        is_reversing = _detect_reversed_course(heading_rad, speed_mps, episodes)
        heading_rad[is_reversing] += math.pi
        speed_mps[is_reversing] = -np.abs(speed_mps[is_reversing])
    else:
        heading_rad = np.angle(_smooth_vectors(log.time_s, episodes, np.exp(1j * log.heading_rad)))
        heading_rad[is_stationary] = np.nan
    has_heading = ~np.isnan(heading_rad)
    heading_rad[has_heading] = np.unwrap(heading_rad[has_heading])

    path_velocity_mps = np.where(is_stationary, 0, speed_mps * np.exp(1j * heading_rad))
    position_m = np.full(len(speed_mps), np.nan, complex)
    start_m = 0j
    for rows in _split_runs(~np.isnan(path_velocity_mps + log.time_s), np.diff(episodes) != 0):
        if not np.isnan(log.position_m[rows[0]]):
            start_m = log.position_m[rows[0]]
        position_m[rows] = start_m + integrate_velocity(log.time_s[rows], path_velocity_mps[rows])
        start_m = position_m[rows[-1]]
    x_m = np.where(np.isnan(position_m), np.nan, position_m.imag)
    return MeasuredPath(x_m=x_m, z_m=position_m.real, heading_rad=heading_rad, speed_mps=speed_mps)


def _split_runs(is_included: BoolArray, is_boundary: BoolArray) -> list[IntArray]:
    """Return the runs of included rows. `is_boundary`, of shape (row_count - 1,), also ends a run after a row."""
    starts = np.flatnonzero(is_boundary | (is_included[1:] != is_included[:-1])) + 1
    return [rows for rows in np.split(np.arange(len(is_included)), starts) if is_included[rows[0]]]


def _split_known_rows(time_s: FloatArray, episodes: IntArray, is_known: BoolArray) -> list[IntArray]:
    """Return the rows of the mask `is_known` that have a time, split at each episode and each long gap."""
    rows = np.flatnonzero(is_known & ~np.isnan(time_s))
    is_boundary = (np.diff(time_s[rows]) > MAX_GAP_S) | (np.diff(episodes[rows]) != 0)
    return np.split(rows, np.flatnonzero(is_boundary) + 1) if len(rows) else []


def _fill_gaps(time_s: FloatArray, episodes: IntArray, values: FloatArray) -> FloatArray:
    filled_values = values.copy()
    for segment in _split_known_rows(time_s, episodes, ~np.isnan(values)):
        gap_rows = segment[0] + np.flatnonzero(np.isnan(values[segment[0] : segment[-1]]))
        filled_values[gap_rows] = np.interp(time_s[gap_rows], time_s[segment], values[segment])
    return filled_values


def _smooth_vectors(
    time_s: FloatArray, episodes: IntArray, vectors: GroundVectors, *, differentiate: bool = False
) -> GroundVectors:
    """Return a local quadratic fit of `vectors` at each row, or its derivative; NaN in long gaps."""
    smoothed = np.full(len(vectors), np.nan, complex)
    for segment in _split_known_rows(time_s, episodes, ~np.isnan(vectors)):
        samples = segment[_find_fresh_samples(time_s[segment], vectors[segment])]
        if len(samples) < _MIN_SAMPLE_COUNT:
            continue
        from scipy.signal import savgol_filter  # slow to import, and most logs have no path

        grid_s, step_s = np.linspace(time_s[samples[0]], time_s[samples[-1]], len(samples), retstep=True)
        resampled = np.interp(grid_s, time_s[samples], vectors[samples])
        window_s = _select_window_s(resampled, float(step_s)) if differentiate else _MIN_WINDOW_S
        window_length = min(max(round(window_s / step_s), _MIN_SAMPLE_COUNT) | 1, (len(samples) - 1) | 1)
        north, east = savgol_filter([resampled.real, resampled.imag], window_length, 2, int(differentiate), step_s)
        rows = np.arange(segment[0], segment[-1] + 1)
        smoothed[rows] = np.interp(time_s[rows], grid_s, north + 1j * east)
    return smoothed


def _find_fresh_samples(time_s: FloatArray, vectors: GroundVectors) -> BoolArray:
    """Return a mask without repeated times, and without the repetitions of a value that a slow sensor holds."""
    is_changed = np.concatenate([[True], np.diff(vectors) != 0])
    hold_durations_s = np.diff(time_s[is_changed], append=time_s[-1])
    is_constant = hold_durations_s[np.cumsum(is_changed) - 1] > MAX_HOLD_S
    return (is_changed | is_constant) & np.concatenate([[True], np.diff(time_s) > 0])


def _select_window_s(position_m: GroundVectors, step_s: float) -> float:
    """Return the shortest window in which the noise of `position_m` gives an acceptable error of heading."""
    # A third difference removes the motion, and has 20 times the variance of the noise.
    noise_m = np.quantile(np.abs(np.diff(position_m, 3)), 0.75) / math.sqrt(20)
    stride = min(max(round(1 / step_s), 1), len(position_m) - 1)
    speed_mps = np.quantile(np.abs(position_m[stride:] - position_m[:-stride]), 0.75) / (stride * step_s)
    # The standard error of a fitted slope is noise * sqrt(12 * step / window ** 3).
    window_s = (12 * step_s * (noise_m / (_TARGET_HEADING_NOISE_RAD * max(speed_mps, _MIN_MOVING_MPS))) ** 2) ** (1 / 3)
    return float(np.clip(window_s, _MIN_WINDOW_S, _MAX_WINDOW_S))


def _detect_reversed_course(course_rad: FloatArray, speed_mps: FloatArray, episodes: IntArray) -> BoolArray:
    """Return a mask of the slow runs of rows whose direction of travel opposes that of the adjacent run."""
    is_reversing = speed_mps < 0
    if is_reversing.any():  # the log has the sign
        return is_reversing
    is_boundary = (np.cos(np.diff(course_rad)) < 0) | (np.diff(episodes) != 0)
    runs = _split_runs(~np.isnan(course_rad), is_boundary)
    for _, episode_runs in itertools.groupby(runs, lambda rows: episodes[rows[0]]):
        ordered_runs = list(episode_runs)
        longest_index = int(np.argmax([np.nansum(speed_mps[rows]) for rows in ordered_runs]))
        # The longest run is forward, and the others are compared outward from it.
        backward_runs = [rows[::-1] for rows in ordered_runs[longest_index::-1]]
        for chain in (ordered_runs[longest_index:], backward_runs):
            for previous_rows, rows in itertools.pairwise(chain):
                is_opposed = math.cos(course_rad[rows[0]] - course_rad[previous_rows[-1]]) < 0
                is_slow = not (speed_mps[rows] > _MAX_REVERSE_MPS).any()
                is_reversing[rows] = is_slow and is_opposed != is_reversing[previous_rows[-1]]
    return is_reversing
