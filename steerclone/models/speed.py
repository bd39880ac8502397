"""The car's speed as an input, and two remedies for the stalls that it causes.

A stopped car mostly stays stopped in the data, so a network learns that from its speed, and never pulls away. The
remedies are dropout (Hawke et al. 2020) and an auxiliary output (Codevilla et al. 2019).
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from steerclone.core.arrays import FloatArray, Tensor
from steerclone.core.geometry import MPS_PER_MPH
from steerclone.core.types import Observation
from steerclone.models.interfaces import BuildContext, PolicyState
from steerclone.models.registry import register_head, register_input
from steerclone.utils.errors import UserError

if TYPE_CHECKING:
    from steerclone.datasets.dataset import Dataset
    from steerclone.datasets.sampler import SampleBatch

SPEED_SCALE_MPH = 30.0
TYPICAL_SPEED_MPS = 4.0  # in a town
SPEED_EMBEDDING_SIZE = 32
LOSS_WEIGHT = 0.05
DROPOUT_RATE = 0.25
DROPOUT_STREAM = 1  # other inputs seed their generators with the rows alone


def require_throttle_and_speed(dataset: Dataset) -> None:
    if np.isnan(dataset.signals.acceleration + dataset.signals.speed_mph).mean() > 0.5:
        has_throttle = np.isnan(dataset.signals.acceleration).mean() <= 0.5
        hint = " This log has no speed: use --pedals throttle, which needs none." if has_throttle else ""
        raise UserError(f"--pedals and --speed-head need a log with throttle and speed.{hint}")


def _get_scaled_speed(batch: SampleBatch) -> FloatArray:
    return np.nan_to_num(batch.signals.speed_mph[batch.rows, None] / SPEED_SCALE_MPH).astype(np.float32)


@register_input("speed")
class SpeedInput:
    shape = (1,)

    def make_batch(self, batch: SampleBatch) -> FloatArray:
        return _get_scaled_speed(batch)

    def encode_observation(self, observation: Observation, state: PolicyState) -> FloatArray:
        return np.array([observation.speed_mph / SPEED_SCALE_MPH])


@register_input("speed-embedded")
class EmbeddedSpeedInput(SpeedInput):
    """For the pedals, which depend steeply on the speed. As one number among the image features, it is underused."""

    def build_features(self, tensor: Tensor, image_features: Tensor) -> Tensor:
        from steerclone.backend import keras

        centered_mps = keras.layers.Rescaling(SPEED_SCALE_MPH * MPS_PER_MPH, -TYPICAL_SPEED_MPS)(tensor)
        return keras.layers.Dense(SPEED_EMBEDDING_SIZE, activation="relu")(centered_mps)


@register_input("speed-dropout")
class DroppedSpeedInput(EmbeddedSpeedInput):
    """In training, the speed is sometimes 0 while the car moves, so a standstill is no evidence for braking."""

    def make_batch(self, batch: SampleBatch) -> FloatArray:
        rng = np.random.default_rng([DROPOUT_STREAM, *batch.rows])
        is_kept = rng.random((len(batch.rows), 1)) >= DROPOUT_RATE
        return is_kept * _get_scaled_speed(batch)


@register_head("speed_guess")
class SpeedHead:
    """Predicts the speed from the image alone, so that the features cannot rely on the speed input."""

    def validate_dataset(self, dataset: Dataset) -> None:
        require_throttle_and_speed(dataset)

    def build_output(self, features: Tensor, context: BuildContext) -> Tensor:
        return context.build_mlp(context.image_features, 1)

    def make_targets(self, batch: SampleBatch) -> dict[str, FloatArray]:
        return {"speed": _get_scaled_speed(batch)}

    def compute_loss(self, output: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        from steerclone.backend import ops

        return LOSS_WEIGHT * ops.abs(output - targets["speed"])[:, 0]
