"""Lane changes on "desire", as in openpilot: one pulse requests one lane change, and the model reports when it is done.

A network with no memory would forget a pulse, so its input is the distance since the last one. Unlike in openpilot,
that is in meters, so a lane change looks the same at any speed; it needs no steering nudge; and it starts at 8 mph.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import TYPE_CHECKING

import numpy as np

from steerclone.core.arrays import FloatArray, IntArray, Tensor
from steerclone.core.geometry import MPS_PER_MPH
from steerclone.core.types import Observation, Prediction
from steerclone.models.activations import compute_sigmoid
from steerclone.models.interfaces import BuildContext, ConstantLabelsError, PolicyState
from steerclone.models.registry import register_head, register_input

if TYPE_CHECKING:
    from steerclone.datasets.dataset import Dataset
    from steerclone.datasets.sampler import SampleBatch

BIN_COUNT = 12  # for each direction
BIN_WIDTH_M = 4.0
#: Applied to the distance since a pulse while driving. A model changes lane more slowly than the expert, and if its
#: input says that it should be across already, it mistakes the old lane for the new one.
DISTANCE_FACTOR = 0.75
MIN_SPEED_MPH = 8.0
MIN_CHANGE_S = 0.5
MAX_CHANGE_S = 10.0
FINISHING_S = 1.0
MAX_STEP_S = 0.5  # a longer gap between frames is a pause, and adds no distance
DONE_PROBABILITY = 0.1  # a lane change ends when the model's probability of one falls below this
LOSS_WEIGHT = 0.02

_PROBABILITY_KEY = "lane_change_probability"


def require_lane_changes(dataset: Dataset) -> None:
    if not dataset.signals.pulse_direction.any():
        raise ConstantLabelsError(
            "--desire needs lane changes: record the expert with simulate.py record --track highway-1."
        )


def encode_pulses(directions: IntArray, since_pulse_m: FloatArray) -> FloatArray:
    """Return (batch, 2 * BIN_COUNT): the distance since the last pulse, one-hot in the left or the right half."""
    bins = np.minimum(since_pulse_m / BIN_WIDTH_M, BIN_COUNT).astype(int)
    pulses = np.zeros((len(directions), 2, BIN_COUNT + 1), np.float32)  # the extra bin takes older pulses
    pulses[np.arange(len(directions)), (directions > 0).astype(int), bins] = directions != 0
    return pulses[..., :BIN_COUNT].reshape(len(directions), -1)


class LaneChangeRequest:
    """Holds one request for each time that a turn signal, which may stay on for any time, is switched on.

    Attributes:
        direction: -1 for left, 1 for right, or 0 with no request.
    """

    def __init__(self) -> None:
        self.direction = 0
        self._turn_signal = 0

    def update_direction(self, turn_signal: int, speed_mph: float) -> None:
        """A request waits until it is popped, or until the signal is off below MIN_SPEED_MPH."""
        if turn_signal and turn_signal != self._turn_signal:
            self.direction = turn_signal
        elif not turn_signal and speed_mph < MIN_SPEED_MPH:
            self.direction = 0
        self._turn_signal = turn_signal

    def pop_direction(self) -> int:
        direction = self.direction
        self.direction = 0
        return direction


class LaneChangeState(Enum):
    OFF = auto()
    PENDING = auto()
    STARTING = auto()
    FINISHING = auto()


class LaneChangeStateMachine:
    """Converts each request to one pulse. A request that is made during a lane change waits for its end."""

    def __init__(self) -> None:
        self.state = LaneChangeState.OFF
        self._state_start_s = 0.0
        self._request = LaneChangeRequest()
        self._pulse_direction = 0
        self._since_pulse_m = np.inf
        self._time_s = 0.0

    def step(self, turn_signal: int, speed_mph: float, change_probability: float, time_s: float) -> FloatArray:
        """Return the network's input. `change_probability` is from its previous output."""
        self._request.update_direction(turn_signal, speed_mph)
        step_s = min(max(time_s - self._time_s, 0.0), MAX_STEP_S)
        self._since_pulse_m += DISTANCE_FACTOR * speed_mph * MPS_PER_MPH * step_s
        self._time_s = time_s

        next_state = self._select_next_state(speed_mph, change_probability)
        if next_state is not self.state:
            self._set_state(next_state)
        return encode_pulses(np.array([self._pulse_direction]), np.array([self._since_pulse_m]))[0]

    def _select_next_state(self, speed_mph: float, change_probability: float) -> LaneChangeState:
        elapsed_s = self._time_s - self._state_start_s
        is_requested = self._request.direction != 0 and speed_mph >= MIN_SPEED_MPH
        match self.state:
            case LaneChangeState.OFF if is_requested:
                return LaneChangeState.PENDING
            case LaneChangeState.PENDING:
                return LaneChangeState.STARTING if is_requested else LaneChangeState.OFF
            case LaneChangeState.STARTING if elapsed_s > MAX_CHANGE_S:
                return LaneChangeState.OFF
            case LaneChangeState.STARTING if elapsed_s > MIN_CHANGE_S and change_probability < DONE_PROBABILITY:
                return LaneChangeState.FINISHING
            case LaneChangeState.FINISHING if elapsed_s > FINISHING_S:
                return LaneChangeState.PENDING if is_requested else LaneChangeState.OFF
        return self.state

    def _set_state(self, state: LaneChangeState) -> None:
        self.state = state
        self._state_start_s = self._time_s
        if state is LaneChangeState.STARTING:
            self._pulse_direction = self._request.pop_direction()
            self._since_pulse_m = 0.0


@register_input("desire")
class DesireInput:
    shape = (2 * BIN_COUNT,)

    def make_batch(self, batch: SampleBatch) -> FloatArray:
        directions = batch.signals.pulse_direction[batch.rows]
        return encode_pulses(
            np.where(batch.is_flipped, -directions, directions), batch.signals.since_pulse_m[batch.rows]
        )

    def encode_observation(self, observation: Observation, state: PolicyState) -> FloatArray:
        state_machine = state.memory.setdefault("desire", LaneChangeStateMachine())
        probability = state.memory.get(_PROBABILITY_KEY, 0.0)
        return state_machine.step(observation.turn_signal, observation.speed_mph, probability, observation.time_s)


@register_head("changing")
class LaneChangeHead:
    """The logit of a lane change being in progress."""

    def validate_dataset(self, dataset: Dataset) -> None:
        require_lane_changes(dataset)

    def build_output(self, features: Tensor, context: BuildContext) -> Tensor:
        return context.build_mlp(features, 1)

    def make_targets(self, batch: SampleBatch) -> dict[str, FloatArray]:
        return {"is_changing": batch.signals.is_changing_lane[batch.rows].astype(np.float32)}

    def compute_loss(self, output: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        from steerclone.backend import ops

        return LOSS_WEIGHT * ops.binary_crossentropy(targets["is_changing"], output[:, 0], from_logits=True)

    def update_prediction(self, output: FloatArray, prediction: Prediction, state: PolicyState) -> None:
        state.memory[_PROBABILITY_KEY] = compute_sigmoid(output).item()
