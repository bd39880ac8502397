"""The default head: regression of one steering value."""

import copy
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

from steerclone.core.arrays import FloatArray, Tensor
from steerclone.core.types import Prediction
from steerclone.models.interfaces import BuildContext, PolicyState
from steerclone.models.registry import register_head

if TYPE_CHECKING:
    from steerclone.datasets.dataset import Dataset
    from steerclone.datasets.sampler import SampleBatch


NO_STEERING_LOSS = "none"  #: the `--loss` that trains only the other heads


def has_trained_steering(model_metadata: Mapping[str, Any]) -> bool:
    return model_metadata.get("recipe", {}).get("loss") != NO_STEERING_LOSS


@register_head("steering")
class SteeringHead:
    name = "steering"

    #: From each sample's steering error to its loss. Training sets that of `model.py`.
    _compute_error_loss: Callable[[Tensor], Tensor] = abs

    def copy_with_loss(self, compute_error_loss: Callable[[Tensor], Tensor]) -> Self:
        """A subclass that has its own `compute_loss` is unaffected."""
        head = copy.copy(self)
        head._compute_error_loss = compute_error_loss
        return head

    def validate_dataset(self, dataset: Dataset) -> None:
        """Every dataset has steering labels."""

    def build_output(self, features: Tensor, context: BuildContext) -> Tensor:
        return context.build_conditional_mlp(features, 1)

    def make_targets(self, batch: SampleBatch) -> dict[str, FloatArray]:
        return {"steering": batch.steering}

    def compute_loss(self, output: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        return self._compute_error_loss(self.compute_steering(output) - targets["steering"])

    def compute_steering(self, output: Tensor) -> Tensor:
        """Return the (batch,) steering as differentiable operations, for the reported error and for attacks."""
        from steerclone.backend import ops

        return ops.reshape(output, [-1])

    def update_prediction(self, output: FloatArray, prediction: Prediction, state: PolicyState) -> None:
        prediction.steering = output.item()
