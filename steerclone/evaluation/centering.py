"""Where a model would drive if it had no left or right bias, relative to the demonstrator's path.

A steady lateral offset in replay has two possible causes: the demonstrator is off the road's center, or the model is
biased. Flipping the scene tells them apart. Steering toward the center changes sign with the scene and a bias does
not, so (f(view) - f(flipped view)) / 2 is the model's steering without its bias.
"""

import functools
from collections.abc import Sequence

import numpy as np

from steerclone.core.arrays import FloatArray
from steerclone.core.images import read_image
from steerclone.core.types import Command, Policy
from steerclone.core.warp import CameraPoses
from steerclone.evaluation.sources import predict_steering
from steerclone.worlds.replay import ReplaySegment, synthesize_views

MAX_OFFSET_M = 2.5  # the largest offset from the path that is tested, for Unity's car
SAMPLE_COUNT = 48  # at most this many points of the route are tested
_OFFSETS_M = np.linspace(-MAX_OFFSET_M, MAX_OFFSET_M, 5)
_FLIPPED_COMMANDS = {Command.LEFT: Command.RIGHT, Command.RIGHT: Command.LEFT}


def estimate_center_offset_m(policy: Policy, route: Sequence[ReplaySegment]) -> float:
    """Return the offset, right of the path and within MAX_OFFSET_M, at which the unbiased steering follows the path.

    It is 0 for a model that does not steer back toward any line.
    """
    samples = [
        (segment, index)
        for segment in route
        for index in np.flatnonzero(np.isin(segment.trajectory.rows, segment.rows)).tolist()
        if segment.recording.image_paths[segment.trajectory.rows[index]][0]
    ]
    stride = len(samples) // SAMPLE_COUNT + 1
    errors = np.median([_compute_steering_errors(policy, *sample) for sample in samples[::stride]], axis=0)
    if errors[0] <= errors[-1]:
        return 0.0
    # The error falls as the offset grows, and np.interp needs a rising sequence.
    return float(np.interp(0.0, np.maximum.accumulate(-errors), _OFFSETS_M)) * route[0].geometry.vehicle.scale


def _compute_steering_errors(policy: Policy, segment: ReplaySegment, index: int) -> FloatArray:
    """Return the unbiased steering minus the path's, right positive, at each of _OFFSETS_M from one row's pose."""
    recording = segment.recording
    vehicle = segment.geometry.vehicle
    row = segment.trajectory.rows[index]
    command = recording.get_command(row)
    read_frame = functools.partial(read_image, shape=segment.geometry.camera.frame_shape)

    def predict_at_offsets(*, flipped: bool) -> FloatArray:
        poses = CameraPoses(_OFFSETS_M * vehicle.scale, np.zeros_like(_OFFSETS_M), is_flipped=flipped)
        images = synthesize_views(recording, row, poses, read_frame)
        view_command = _FLIPPED_COMMANDS.get(command, command) if flipped else command
        return np.array([predict_steering(policy, image, view_command) for image in images])

    # The difference cancels the vehicle's trim together with the model's bias.
    unbiased_steering = (predict_at_offsets(flipped=False) - predict_at_offsets(flipped=True)) / 2
    station_m = segment.trajectory.distance_m[index]
    speed_mps = float(segment.interpolate_speed_mps(station_m))
    path_steering = vehicle.compute_steering(segment.compute_curvature_per_m(station_m), speed_mps)
    return np.sign(vehicle.steering_gain_per_m) * (unbiased_steering + vehicle.steering_trim - path_steering)
