"""Lane changes by a recurrent policy whose state is one number: the car's offset from its target lane.

The network takes its own last estimate of that offset, and gives the next. A turn signal moves the state by one lane.
A frame shows where the car is within a lane, and the state says which lane that is, so a lane change ends when the car
arrives. The state has a label, so it is trained on single frames, with a noisy label as the input.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from steerclone.core.arrays import FloatArray, Tensor
from steerclone.core.geometry import MPS_PER_MPH
from steerclone.core.types import Observation, Prediction
from steerclone.models.desire import MAX_STEP_S, MIN_SPEED_MPH, LaneChangeRequest, require_lane_changes
from steerclone.models.interfaces import BuildContext, PolicyState
from steerclone.models.registry import register_head, register_input

if TYPE_CHECKING:
    from steerclone.datasets.dataset import Dataset
    from steerclone.datasets.sampler import SampleBatch

LANE_WIDTH_M = 3.6
#: Well below half a lane, so that the state identifies the lane, and too large for the network to copy it.
MAX_INPUT_NOISE_M = 1.1
KNOTS_M = np.linspace(-1.5 * LANE_WIDTH_M, 1.5 * LANE_WIDTH_M, 13)
ARRIVED_OFFSET_M = 1.0  # a request that is made during a lane change waits until the offset is smaller
#: Then the nearest lane becomes the target, because an operator may be steering, or the car may have been reset.
MAX_OUTSIDE_LANE_M = 65.0
#: On a road with no lane to change to, this fraction of the samples have a request, which the network learns to ignore.
SPURIOUS_REQUEST_FRACTION = 0.05
LOSS_WEIGHT = 0.05

_TRACKER_KEY = "lane_tracker"


def encode_offsets(offsets_m: FloatArray) -> FloatArray:
    """Return (batch, len(KNOTS_M)): each offset is shared between the two nearest knots."""
    distances_m = np.abs(offsets_m.clip(KNOTS_M[0], KNOTS_M[-1])[:, None] - KNOTS_M)
    return np.maximum(1 - distances_m / (KNOTS_M[1] - KNOTS_M[0]), 0).astype(np.float32)


class LaneTracker:
    """Moves the target by one lane for each request.

    Attributes:
        offset_m: The estimate of how far the car is right of its target lane.
    """

    def __init__(self) -> None:
        self.offset_m = 0.0
        self._request = LaneChangeRequest()
        self._outside_lane_m = 0.0  # the distance driven since the car was last in its target lane
        self._time_s = 0.0

    def step(self, turn_signal: int, speed_mph: float, time_s: float) -> None:
        """Start a requested lane change if the car is ready, and abandon one that has taken too long."""
        step_s = min(max(time_s - self._time_s, 0.0), MAX_STEP_S)
        self._time_s = time_s
        is_outside_lane = abs(self.offset_m) > LANE_WIDTH_M / 2
        self._outside_lane_m = self._outside_lane_m + speed_mph * MPS_PER_MPH * step_s if is_outside_lane else 0.0
        if self._outside_lane_m > MAX_OUTSIDE_LANE_M:
            self.offset_m = math.remainder(self.offset_m, LANE_WIDTH_M)

        self._request.update_direction(turn_signal, speed_mph)
        if speed_mph >= MIN_SPEED_MPH and abs(self.offset_m) < ARRIVED_OFFSET_M:
            self.offset_m -= self._request.pop_direction() * LANE_WIDTH_M


def _get_offsets_m(batch: SampleBatch) -> FloatArray:
    """Return the offset of each sample's viewpoint, which is NaN on a road with no lane to change to."""
    offsets_m = batch.signals.lane_offset_m[batch.rows] + batch.poses.right_m
    return np.where(batch.is_flipped, -offsets_m, offsets_m)


@register_input("lane_offset")
class LaneOffsetInput:
    shape = (len(KNOTS_M),)

    def make_batch(self, batch: SampleBatch) -> FloatArray:
        rng = np.random.default_rng(batch.rows)
        size = len(batch.rows)
        offsets_m = _get_offsets_m(batch)
        spurious_m = LANE_WIDTH_M * rng.uniform(-1, 1, size) * (rng.random(size) < SPURIOUS_REQUEST_FRACTION)
        noise_m = rng.uniform(-MAX_INPUT_NOISE_M, MAX_INPUT_NOISE_M, size)
        return encode_offsets(np.where(np.isnan(offsets_m), spurious_m, offsets_m) + noise_m)

    def encode_observation(self, observation: Observation, state: PolicyState) -> FloatArray:
        tracker = state.memory.setdefault(_TRACKER_KEY, LaneTracker())
        tracker.step(observation.turn_signal, observation.speed_mph, observation.time_s)
        return encode_offsets(np.array([tracker.offset_m]))[0]


@register_head("next_lane_offset")
class LaneOffsetHead:
    def validate_dataset(self, dataset: Dataset) -> None:
        require_lane_changes(dataset)

    def build_output(self, features: Tensor, context: BuildContext) -> Tensor:
        return context.build_mlp(features, 1)

    def make_targets(self, batch: SampleBatch) -> dict[str, FloatArray]:
        return {"offset_m": np.nan_to_num(_get_offsets_m(batch))}

    def compute_loss(self, output: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        return LOSS_WEIGHT * abs(output[:, 0] - targets["offset_m"])

    def update_prediction(self, output: FloatArray, prediction: Prediction, state: PolicyState) -> None:
        # The tracker is absent when single frames are measured. A non-finite output must not enter its state.
        if _TRACKER_KEY in state.memory and math.isfinite(output.item()):
            state.memory[_TRACKER_KEY].offset_m = output.item()
