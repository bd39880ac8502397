"""The heads that control the throttle and brake, selected by `--pedals`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from steerclone.core.arrays import BoolArray, FloatArray, Tensor
from steerclone.core.geometry import MPS_PER_MPH
from steerclone.core.throttle import compute_acceleration
from steerclone.core.types import Prediction
from steerclone.models.activations import compute_sigmoid, compute_softmax
from steerclone.models.interfaces import BuildContext, PolicyState
from steerclone.models.registry import register_head
from steerclone.models.speed import require_throttle_and_speed
from steerclone.utils.errors import UserError
from steerclone.utils.logs import log_once

if TYPE_CHECKING:
    from steerclone.datasets.dataset import Dataset
    from steerclone.datasets.sampler import SampleBatch

MAX_CLIPPED_FRACTION = 0.05  # of the rows, above which a head reports that they exceed its speeds


class _LongitudinalHead:
    name = "pedals"
    size: int

    def validate_dataset(self, dataset: Dataset) -> None:
        require_throttle_and_speed(dataset)

    def build_output(self, features: Tensor, context: BuildContext) -> Tensor:
        return context.build_conditional_mlp(features, self.size)


@register_head("pedals-separate")
class SeparatePedalsHead(_LongitudinalHead):
    """Logits of the throttle and of the brake (Meiqi Zhao, JdeRobot 2023)."""

    size = 2
    LOSS_WEIGHTS = np.array([2.0, 5.0], np.float32)
    MIN_BRAKE = 0.05
    RELEASED_PEDAL = 0.02  #: stands for 0, whose logit is infinite
    LOGIT_SCALE = 4.0  #: the targets' logits reach this

    def build_output(self, features: Tensor, context: BuildContext) -> Tensor:
        """The output layer starts at zero, and would take thousands of steps to grow to LOGIT_SCALE by itself."""
        from steerclone.backend import keras

        return keras.layers.Rescaling(self.LOGIT_SCALE)(context.build_conditional_mlp(features, self.size, bias=-0.5))

    def make_targets(self, batch: SampleBatch) -> dict[str, FloatArray]:
        acceleration = np.nan_to_num(batch.signals.acceleration[batch.rows])
        pedals = np.column_stack([acceleration, -acceleration]).clip(self.RELEASED_PEDAL, 1 - self.RELEASED_PEDAL)
        return {"logits": np.log(pedals / (1 - pedals))}

    def compute_loss(self, output: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        """L1 of the logits has the optimum of the paper's L1 of the pedals, which is the median.

        Each pedal is released in half of the samples. After the sigmoid, it would saturate at 0 and stop learning.
        """
        from steerclone.backend import ops

        errors = ops.abs(output - targets["logits"]) / self.LOGIT_SCALE
        return ops.sum(errors * self.LOSS_WEIGHTS, axis=1) / float(self.LOSS_WEIGHTS.sum())

    def update_prediction(self, output: FloatArray, prediction: Prediction, state: PolicyState) -> None:
        throttle, brake = compute_sigmoid(output)
        prediction.acceleration = float(-brake if brake > max(throttle, self.MIN_BRAKE) else throttle)


@register_head("pedals-combined")
class CombinedPedalsHead(_LongitudinalHead):
    """One logit, from full brake to full throttle (Meiqi Zhao, JdeRobot 2023)."""

    size = 1

    def make_targets(self, batch: SampleBatch) -> dict[str, FloatArray]:
        return {"pedals": (np.nan_to_num(batch.signals.acceleration[batch.rows, None]) + 1) / 2}

    def compute_loss(self, output: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        from steerclone.backend import ops

        return ops.abs(ops.sigmoid(output) - targets["pedals"])[:, 0]

    def update_prediction(self, output: FloatArray, prediction: Prediction, state: PolicyState) -> None:
        prediction.acceleration = float(2 * compute_sigmoid(output)[0] - 1)


@register_head("pedals-speed")
class TargetSpeedHead(_LongitudinalHead):
    """A distribution over target speeds, which a controller tracks (TransFuser++, Jaeger et al. 2023).

    It needs no speed input, so it cannot learn to stay stopped merely because it is stopped.
    """

    SPEEDS_MPS = np.array([0.0, 1.0, 2.0, 3.5, 5.0, 6.5, 8.0, 10.0, 13.5], np.float32)
    LOSS_WEIGHT = 0.06
    #: The output layer starts at zero. At the learning rate that preserves a trained steering head, it would stay
    #: too small to pass a gradient to the backbone, and the model would not learn to see vehicles.
    KEPT_STEERING_LOGIT_SCALE = 20.0
    size = len(SPEEDS_MPS)

    def build_output(self, features: Tensor, context: BuildContext) -> Tensor:
        from steerclone.backend import keras

        logits = super().build_output(features, context)
        return keras.layers.Rescaling(self.KEPT_STEERING_LOGIT_SCALE)(logits) if context.keeps_steering else logits

    def validate_dataset(self, dataset: Dataset) -> None:
        super().validate_dataset(dataset)
        clipped_fraction = np.mean(dataset.signals.target_mps > self.SPEEDS_MPS[-1] + 1)
        if clipped_fraction > MAX_CLIPPED_FRACTION:
            log_once(
                f"{clipped_fraction:.0%} of the rows are faster than {self.SPEEDS_MPS[-1] / MPS_PER_MPH:.0f} mph, the "
                "highest speed that this --pedals can predict. --pedals race reaches 60 mph."
            )

    def make_targets(self, batch: SampleBatch) -> dict[str, FloatArray]:
        """Two-hot: the probability is shared between the two nearest speeds, so that its mean is exact."""
        target_mps = np.nan_to_num(batch.signals.target_mps[batch.rows])
        columns = [np.interp(target_mps, self.SPEEDS_MPS, one_hot) for one_hot in np.eye(self.size)]
        return {"probabilities": np.column_stack(columns)}

    def compute_loss(self, output: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        from steerclone.backend import ops

        return self.LOSS_WEIGHT * -ops.sum(targets["probabilities"] * ops.log_softmax(output), axis=1)

    def update_prediction(self, output: FloatArray, prediction: Prediction, state: PolicyState) -> None:
        probabilities = compute_softmax(output)
        # The mean alone would creep through a red light on a small probability of moving.
        target_mps = 0.0 if probabilities[0] > 0.5 else float(probabilities @ self.SPEEDS_MPS)
        prediction.acceleration = compute_acceleration(target_mps, state.speed_mph * MPS_PER_MPH)


@register_head("pedals-race")
class RaceSpeedHead(TargetSpeedHead):
    """The same, up to 60 mph, for TORCS."""

    SPEEDS_MPS = np.linspace(0, 27, 10, dtype=np.float32)
    LOSS_WEIGHT = 0.02  # the steering errors that matter are smaller at these speeds
    size = len(SPEEDS_MPS)


@register_head("pedals-plan")
class MotionPlanHead(_LongitudinalHead):
    """The target speed, its slope, and the slope of the steering (Hawke et al. 2020)."""

    size = 3
    SPEED_SCALE_MPS = 10.0
    LEAD_TIME_S = 0.1
    LOSS_WEIGHTS = np.array([0.4, 0.05, 0.05], np.float32)

    def make_targets(self, batch: SampleBatch) -> dict[str, FloatArray]:
        slopes = batch.signals.change_rates[batch.rows] * np.where(batch.is_flipped[:, None], (1, -1), 1)
        plan = np.nan_to_num(np.column_stack([batch.signals.target_mps[batch.rows], slopes]))
        return {"plan": plan / (self.SPEED_SCALE_MPS, self.SPEED_SCALE_MPS, 1)}

    def compute_loss(self, output: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        from steerclone.backend import ops

        return ops.sum(ops.abs(output - targets["plan"]) * self.LOSS_WEIGHTS, axis=1)

    def update_prediction(self, output: FloatArray, prediction: Prediction, state: PolicyState) -> None:
        target_mps = self.SPEED_SCALE_MPS * float(output[0] + self.LEAD_TIME_S * output[1])
        prediction.acceleration = compute_acceleration(target_mps, state.speed_mph * MPS_PER_MPH)


@register_head("pedals-throttle")
class LoggedThrottleHead(_LongitudinalHead):
    """The logged throttle itself, as in Donkeycar's linear pilot. It needs no speed, as an input or in the log.

    The output has the log's own scale and sign. Only Unity's braking is converted, to normalized acceleration.
    """

    size = 1
    #: A throttle error of 0.1 has a twentieth of the gradient of a steering error, so steering shapes the features.
    LOSS_WEIGHT = 0.25

    def validate_dataset(self, dataset: Dataset) -> None:
        throttle = dataset.signals.acceleration[dataset.training_rows]
        is_labeled = _is_valid_throttle(throttle)
        if is_labeled.mean() < 0.5:
            raise UserError(
                "--pedals throttle, which --target donkeycar implies, needs a logged throttle from -1 to 1, and only "
                f"{is_labeled.sum():,} of {len(throttle):,} training rows have one. "
                "To train the steering alone, add --pedals none."
            )
        if not throttle[is_labeled].any():
            log_once("The logged throttle is 0 in every training row, so the model's throttle will not move the car.")

    def make_targets(self, batch: SampleBatch) -> dict[str, FloatArray]:
        throttle = batch.signals.acceleration[batch.rows]
        is_labeled = _is_valid_throttle(throttle)
        return {"throttle": np.where(is_labeled, throttle, 0), "is_labeled": is_labeled.astype(np.float32)}

    def compute_loss(self, output: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        """The squared error, whose optimum is the mean. The median of a pulsed throttle may be 0, which stalls."""
        return self.LOSS_WEIGHT * targets["is_labeled"] * (output[:, 0] - targets["throttle"]) ** 2

    def update_prediction(self, output: FloatArray, prediction: Prediction, state: PolicyState) -> None:
        prediction.acceleration = float(np.clip(output.item(), -1, 1))


def _is_valid_throttle(throttle: FloatArray) -> BoolArray:
    """NaN, which marks a row with no logged throttle, compares as false."""
    return np.abs(throttle) <= 1
