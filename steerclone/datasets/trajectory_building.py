"""Builds the trajectories of a recording's table, from its poses, its measured path or its controls."""

import numpy as np
import pandas as pd

from steerclone.core.arrays import BoolArray, FloatArray, IntArray
from steerclone.core.vehicle_profile import VehicleProfile
from steerclone.datasets.trajectory import Trajectory, detect_reversing


def build_trajectories(
    table: pd.DataFrame, time_s: FloatArray, speed_mph: FloatArray, is_reversing: BoolArray, vehicle: VehicleProfile
) -> list[Trajectory]:
    """Return one trajectory for each contiguous segment of forward driving. Each array has a value for each row."""
    has_measured_path = "path_heading_rad" in table
    is_usable = ~is_reversing & ~np.isnan(time_s) & ~table["excluded"].to_numpy()
    if has_measured_path:
        is_usable &= table[["path_x_m", "path_heading_rad"]].notna().any(axis=1).to_numpy()
    segments = split_contiguous(table, np.flatnonzero(is_usable))
    if "x_m" in table:  # with noise injection, the logged steering is not the steering that was applied
        trajectories = [
            Trajectory.from_poses(rows, *_select_columns(table, rows, "x_m", "z_m", "heading_rad")) for rows in segments
        ]
    elif has_measured_path:
        trajectories = _build_measured_trajectories(table, segments, speed_mph)
    else:
        steering = table["steering"].to_numpy()
        trajectories = [
            Trajectory.from_controls(rows, time_s[rows], steering[rows], speed_mph[rows], vehicle) for rows in segments
        ]
    return [trajectory for trajectory in trajectories if trajectory.length_m > 0]


def split_contiguous(table: pd.DataFrame, rows: IntArray) -> list[IntArray]:
    """Split ascending `rows` at each gap and episode boundary, and drop the segments of one row."""
    is_boundary = (np.diff(rows) > 1) | (np.diff(table["drive"].to_numpy()[rows]) != 0)
    return [segment for segment in np.split(rows, np.flatnonzero(is_boundary) + 1) if len(segment) > 1]


def detect_simulator_reversing(table: pd.DataFrame, speed_mph: FloatArray) -> BoolArray:
    """Return the mask of the reversing rows in a simulator's log, whose `speed_mph` is unsigned."""
    throttle = np.nan_to_num(table["throttle"].to_numpy())
    brake = np.nan_to_num(table["brake"].to_numpy())
    episode_starts = np.flatnonzero(np.diff(table["drive"].to_numpy())) + 1
    episodes = np.split(np.column_stack([speed_mph, throttle, brake]), episode_starts)
    return np.concatenate([detect_reversing(*episode.T) for episode in episodes])


def _build_measured_trajectories(
    table: pd.DataFrame, segments: list[IntArray], speed_mph: FloatArray
) -> list[Trajectory]:
    trajectories = []
    for rows in segments:
        time_s, x_m, z_m, heading_rad = _select_columns(
            table, rows, "time_s", "path_x_m", "path_z_m", "path_heading_rad"
        )
        has_heading = ~np.isnan(heading_rad)
        if not has_heading.any():
            continue
        heading_rad = np.interp(rows, rows[has_heading], heading_rad[has_heading])  # across each standstill
        if np.isnan(x_m).any():  # the log has headings, and the speed is from the images
            trajectories.append(Trajectory.from_headings(rows, time_s, heading_rad, speed_mph[rows]))
        else:
            trajectories.append(Trajectory.from_poses(rows, x_m, z_m, heading_rad))
    return trajectories


def _select_columns(table: pd.DataFrame, rows: IntArray, *names: str) -> list[FloatArray]:
    """Return contiguous arrays: `np.interp` copies a strided one at every step of a replay."""
    return [table[name].to_numpy()[rows] for name in names]
