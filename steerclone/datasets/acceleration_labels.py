"""Acceleration labels on one scale, for every source of logs.

A log holds either Unity's throttle or the normalized acceleration. `core/throttle.py` defines the two scales.
"""

import numpy as np

from steerclone.core import geometry
from steerclone.core.arrays import FloatArray
from steerclone.datasets.recording import Recording


def compute_acceleration_labels(recording: Recording) -> FloatArray:
    """Return the normalized acceleration of each row, where -1 is the deceleration at the limit of grip."""
    logged_values = recording.get_column("throttle") - np.nan_to_num(recording.get_column("brake"))
    if _has_normalized_acceleration(recording):
        return logged_values
    return convert_throttle_to_acceleration(logged_values, recording.get_column("speed"))


def convert_throttle_to_acceleration(throttle: FloatArray, speed_mph: FloatArray) -> FloatArray:
    """Return the normalized acceleration that Unity's `throttle` produces. A NaN speed counts as above 5 mph."""
    is_reverse_gear = speed_mph * geometry.MPS_PER_MPH <= geometry.REVERSE_THRESHOLD_MPS
    full_brake_mps2 = np.where(is_reverse_gear, geometry.REVERSE_MPS2, geometry.FULL_BRAKE_MPS2)
    return np.where(throttle < 0, np.maximum(throttle * full_brake_mps2 / geometry.GRIP_MPS2, -1.0), throttle)


def _has_normalized_acceleration(recording: Recording) -> bool:
    """Return True for a log of any other car, whose throttle is not Unity's, and for the expert in traffic.

    Unity, interventions, teleoperation and the expert's speed controller on an empty circuit all log Unity's throttle.
    """
    if not recording.has_poses:  # only the expert records poses
        return not recording.is_unity_log
    # Only traffic issues commands or varies the target speed. DAgger's rounds store no commands.
    return bool(recording.table["command"].notna().any() or recording.table["target_mph"].nunique() > 1)
