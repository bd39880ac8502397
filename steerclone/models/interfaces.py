"""The interfaces that an imitation method implements: extra inputs to the network, and heads on top of it.

A method is one module that registers such objects (see `registry.py`). Training, saving and driving only iterate over
them, so they need no change for a new method.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from steerclone.core.arrays import FloatArray, InputArray, Tensor
from steerclone.core.types import Command, Observation, Prediction
from steerclone.model_io.attachments import Attachment
from steerclone.utils.errors import UserError

if TYPE_CHECKING:  # these import pandas, which driving does not need
    from steerclone.datasets.dataset import Dataset
    from steerclone.datasets.sampler import SampleBatch

#: From the hidden layers' sizes, their activation and the output's size to Keras layers. `model.py` defines it.
type BuildHeadLayers = Callable[[Sequence[int], str, int], list[Any]]


class ConstantLabelsError(UserError):
    """The dataset gives a component only its neutral value. That prevents training it, but not fine-tuning."""


@dataclass
class PolicyState:
    """What a policy keeps between the frames of one episode."""

    speed_mph: float = 0.0  #: of the current observation
    inputs: list[InputArray] = field(default_factory=list)  #: the network's latest inputs
    memory: dict[str, Any] = field(default_factory=dict)  #: free for inputs and heads to use, under their own keys
    rng: np.random.Generator | None = None  #: if it is set, a head that predicts a distribution samples from it


class Input(Protocol):
    """A vector input of the network, which is concatenated with the image features.

    It may also define `validate_dataset`, as a `Head` does, and `build_features(tensor, image_features)`, which
    applies stock Keras layers and returns the tensor that is concatenated in its place.
    """

    name: str
    shape: tuple[int, ...]  #: without the batch axis

    def make_batch(self, batch: SampleBatch) -> FloatArray:
        """Return the (batch, *shape) training values."""

    def encode_observation(self, observation: Observation, state: PolicyState) -> FloatArray:
        """Return the value for one frame while driving."""


class Head(Protocol):
    """An output of the network, with its targets and its loss.

    If it has the attribute `needs_ground_truth = True`, batches have `ground_truth`.
    """

    name: str  #: of the output. It defaults to the registered name.

    def validate_dataset(self, dataset: Dataset) -> None:
        """Raise UserError if `dataset` lacks the labels for this head."""

    def build_output(self, features: Tensor, context: BuildContext) -> Tensor:
        """Apply stock Keras layers to the (batch, feature_count) `features`, and return the output."""

    def make_targets(self, batch: SampleBatch) -> dict[str, FloatArray]:
        """Return the arrays that `compute_loss` needs, each with the batch as its first axis."""

    def compute_loss(self, output: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        """Return the (batch,) nonnegative loss, already weighted against the other heads. Use `keras.ops`."""


@runtime_checkable
class ControlHead(Head, Protocol):
    """A head that affects driving."""

    def update_prediction(self, output: FloatArray, prediction: Prediction, state: PolicyState) -> None:
        """Modify `prediction` from this head's output for one frame. It may use NumPy, but not Keras."""


@runtime_checkable
class DetachedHead(Head, Protocol):
    """A head that is removed after training, so that it costs nothing while driving.

    It is built before the other heads, on the image features alone.
    """

    def extract_attachment(self, model: Any, output_name: str) -> Attachment | None:
        """Return the layers of the Keras `model` to store beside the driving network, if any."""


@dataclass
class BuildContext:
    """What a head can use to build its output."""

    image_features: Tensor  #: (batch, feature_count), before the vector inputs are concatenated
    feature_maps: dict[str, Tensor]  #: the output of each backbone layer for the center camera, by layer name
    inputs: dict[str, Tensor]  #: the vector inputs, by name. A detached head may replace one with a computed tensor.
    build_head_layers: BuildHeadLayers
    head_units: Sequence[int]
    head_activation: str
    command_mode: str  #: `ModelConfig.command`
    weights: str | None = None  #: the source of the backbone's initial weights, if they are not random
    keeps_steering: bool = False  #: the steering head is that of `weights`, so the learning rate is low
    training_inputs: list[tuple[Input, Tensor]] = field(default_factory=list)

    def build_mlp(self, features: Tensor, size: int, bias: FloatArray | float = 0.0) -> Tensor:
        """Return a (batch, size) linear output behind the backbone's `head_units`. It initially equals `bias`."""
        from steerclone.backend import keras

        *hidden_layers, output_layer = self.build_head_layers(self.head_units, self.head_activation, size)
        for layer in hidden_layers:
            features = layer(features)
            if self.command_mode == "layers":
                features = keras.layers.Concatenate()([features, self.inputs["command"]])
        output = output_layer(features)
        output_layer.bias.assign(np.broadcast_to(bias, size))
        return output

    def build_conditional_mlp(self, features: Tensor, size: int, bias: FloatArray | float = 0.0) -> Tensor:
        """Like `build_mlp`, but with a branch for each command under `--command branched`."""
        from steerclone.backend import keras

        if self.command_mode != "branched":
            return self.build_mlp(features, size, bias)
        branches = keras.layers.Concatenate()([self.build_mlp(features, size, bias) for _ in Command])
        # The one-hot command multiplies the other branches by zero, so only the commanded one gets a gradient.
        return keras.layers.Dot(1)([self.inputs["command"], keras.layers.Reshape((len(Command), -1))(branches)])

    def add_training_input(self, training_input: Input) -> Tensor:
        """Add an input that only a detached head uses, and return its tensor."""
        from steerclone.backend import keras

        tensor = keras.Input(training_input.shape, name=training_input.name)
        self.training_inputs.append((training_input, tensor))
        return tensor
