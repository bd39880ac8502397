"""Per-row quantities other than images and steering, from which inputs and heads make their arrays."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from steerclone.core.arrays import BoolArray, FloatArray, IntArray
from steerclone.core.geometry import MPS_PER_MPH
from steerclone.core.types import HISTORY_DELAY_S
from steerclone.datasets.acceleration_labels import compute_acceleration_labels
from steerclone.datasets.columns import concatenate_fields
from steerclone.datasets.lane_changes import label_lane_changes
from steerclone.datasets.poses import Affordances
from steerclone.datasets.recording import Recording
from steerclone.utils.schema import get_keys

#: A human's log has no target speed, so the speed that is reached this much later is used
PLANNING_HORIZON_S = 1.0
TIMESTAMP_TOLERANCE_S = 0.03


@dataclass(frozen=True)
class Signals:
    """Arrays with an element for each row of all the recordings. A float is NaN where it was not recorded."""

    command: IntArray  #: values of `Command`
    speed_mph: FloatArray
    acceleration: FloatArray  #: normalized, as in `Prediction.acceleration`
    target_mps: FloatArray
    previous_row: (
        IntArray  #: the row from HISTORY_DELAY_S earlier in the same drive, or the row itself if there is none
    )
    pulse_direction: IntArray  #: this and the next two are those of `LaneChangeLabels`
    since_pulse_m: FloatArray
    is_changing_lane: BoolArray
    lane_offset_m: FloatArray  #: right of the target lane, on a highway
    affordances: FloatArray  #: (row_count, 7): the fields of `Affordances`
    change_rates: FloatArray  #: (row_count, 2): the upcoming change, per second, of `target_mps` and of the steering

    @classmethod
    def from_recordings(cls, recordings: Sequence[Recording]) -> Signals:
        tables = []
        first_row = 0
        for recording in recordings:
            tables.append(_compute_signals(recording, first_row))
            first_row += len(recording.table)
        return concatenate_fields(tables)


def _compute_signals(recording: Recording, first_row: int) -> Signals:
    table = recording.table
    row_count = len(table)
    speed_mph = recording.get_column("speed")
    drives = list(table.groupby("drive").indices.values())

    pulse_direction = np.zeros(row_count, int)
    since_pulse_m = np.full(row_count, np.inf)
    is_changing_lane = np.zeros(row_count, bool)
    lane_offset_m = np.full(row_count, np.nan)
    if recording.has_poses:
        station_m = np.cumsum(recording.row_durations_s * speed_mph * MPS_PER_MPH)
        lane_position = recording.get_column("lane")
        offset_m = recording.get_column("offset_m")
        steering = recording.get_column("steering")
        for rows in drives:
            lane_changes = label_lane_changes(station_m[rows], lane_position[rows], steering[rows])
            pulse_direction[rows], since_pulse_m[rows], is_changing_lane[rows] = lane_changes
            if lane_position[rows].any():  # it is 0 on any other road
                lane_offset_m[rows] = offset_m[rows]

    if recording.has_poses:
        target_mph = recording.get_column("target_mph")
    else:
        target_mph = speed_mph[_find_shifted_rows(recording, drives, PLANNING_HORIZON_S)]
    plan = np.column_stack([target_mph * MPS_PER_MPH, table["steering"].rolling(3, 1, center=True).mean()])
    return Signals(
        command=np.nan_to_num(recording.get_column("command")).astype(int),
        speed_mph=speed_mph,
        acceleration=compute_acceleration_labels(recording),
        target_mps=target_mph * MPS_PER_MPH,
        previous_row=first_row + _find_previous_rows(recording, drives),
        pulse_direction=pulse_direction,
        since_pulse_m=since_pulse_m,
        is_changing_lane=is_changing_lane,
        lane_offset_m=lane_offset_m,
        affordances=table.reindex(columns=list(get_keys(Affordances).values())).to_numpy(np.float32),
        change_rates=_compute_change_rates(recording, plan),
    )


def _compute_change_rates(recording: Recording, values: FloatArray) -> FloatArray:
    """Return the slope per second of each column of `values`, over the next PLANNING_HORIZON_S.

    A displaced frame has the labels of its own pose, so the interval stays within one displacement of one drive. Near
    the end of one, it starts earlier instead.
    """
    keys = ["drive", "displaced"] if recording.has_poses else ["drive"]
    segments = list(recording.table.groupby(keys).indices.values())
    end_rows = _find_shifted_rows(recording, segments, PLANNING_HORIZON_S)
    start_rows = np.minimum(
        np.arange(len(values)), _find_shifted_rows(recording, segments, -PLANNING_HORIZON_S)[end_rows]
    )
    times_s = np.cumsum(recording.row_durations_s)
    durations_s = np.maximum(times_s[end_rows] - times_s[start_rows], TIMESTAMP_TOLERANCE_S)
    return (values[end_rows] - values[start_rows]) / durations_s[:, None]


def _find_shifted_rows(recording: Recording, drives: Sequence[IntArray], shift_s: float) -> IntArray:
    """Return, for each row, the row of the same drive that is `shift_s` later, limited to the drive's ends."""
    times_s = np.cumsum(recording.row_durations_s)
    shifted_rows = np.arange(len(times_s))
    for rows in drives:
        indices = np.searchsorted(times_s[rows], times_s[rows] + shift_s - TIMESTAMP_TOLERANCE_S)
        shifted_rows[rows] = rows[indices.clip(0, len(rows) - 1)]
    return shifted_rows


def _find_previous_rows(recording: Recording, drives: Sequence[IntArray]) -> IntArray:
    previous_rows = _find_shifted_rows(recording, drives, -HISTORY_DELAY_S)
    is_usable = recording.get_image_mask()[previous_rows, 0] & ~recording.table["excluded"].to_numpy()[previous_rows]
    if recording.has_poses:  # two frames show true motion only if they have the same displacement
        displacement_ids = recording.get_column("displaced")
        is_usable &= displacement_ids[previous_rows] == displacement_ids
    return np.where(is_usable, previous_rows, np.arange(len(previous_rows)))
