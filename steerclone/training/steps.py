"""One step of training or validation, compiled for the Keras backend in use: TensorFlow or JAX."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from steerclone.backend import HAS_GPU, keras, ops, tf
from steerclone.core.arrays import FloatArray, InputArray, Tensor
from steerclone.utils.errors import UserError

#: Takes the model's outputs and the targets. Returns each sample's loss, as one tensor or as a term for each head by
#: name, and each sample's steering error.
type LossFunction = Callable[[Any, Any], tuple[Tensor | dict[str, Tensor], Tensor]]

MAX_SHARD_COUNT = 4  # of each batch. TensorFlow runs the shards in parallel on the CPU.
MIN_SHARD_SIZE = 16


class TrainStep(ABC):
    """Both steps return rows of values: the objective, the squared steering error, and then each head's loss."""

    def __init__(self, model: Any, optimizer: Any, compute_loss: LossFunction, sequence_length: int) -> None:
        self._model = model
        self._optimizer = optimizer
        self._compute_loss = compute_loss
        self._sequence_length = sequence_length
        self.head_names: list[str] = []  #: known after the first step

    @abstractmethod
    def run_train_step(self, inputs: list[InputArray], targets: Any, learning_rate: FloatArray) -> Tensor:
        """Update the weights, and return the mean of each row. The result may be computed asynchronously."""

    @abstractmethod
    def run_validation_step(self, inputs: list[InputArray], targets: Any) -> Tensor:
        """Return the (row_count, batch) values."""

    def get_weights(self) -> list[FloatArray]:
        self._synchronize_variables()
        return self._model.get_weights()

    def get_variable_values(self) -> list[FloatArray]:
        """Return the whole state of training, which `create_train_step` can restore."""
        self._synchronize_variables()
        return [variable.numpy() for variable in _list_variables(self._model, self._optimizer)]

    def _synchronize_variables(self) -> None:  # noqa: B027 (only a stateless backend needs it)
        """Make the Keras variables current."""

    def _compute_rows(self, outputs: Any, targets: Any, layer_losses: list[Tensor]) -> list[Tensor]:
        """Layer losses are regularizers and `add_loss` terms. The optimizer applies the constraints."""
        losses, errors = self._compute_loss(outputs, targets)
        head_losses = losses if isinstance(losses, dict) else {"loss": losses}
        self.head_names = list(head_losses)
        first_term, *other_terms = head_losses.values()
        other_terms += [ops.sum(ops.cast(layer_loss, first_term.dtype)) for layer_loss in layer_losses]
        rows = [sum(other_terms, first_term), ops.square(errors), *head_losses.values()]
        return [ops.reshape(row, [-1]) for row in rows]


@functools.cache
def _register_elu_gradient() -> None:
    """TensorFlow's own gradient reads ELU's input, which prevents fusing ELU with the convolution before it."""

    @tf.RegisterGradient("EluFromOutput")
    def compute_gradient(operation: Any, gradient: Tensor) -> Tensor:
        return tf.raw_ops.EluGrad(gradients=gradient, outputs=operation.outputs[0])


class _TensorFlowStep(TrainStep):
    def __init__(self, model: Any, optimizer: Any, compute_loss: LossFunction, sequence_length: int) -> None:
        super().__init__(model, optimizer, compute_loss, sequence_length)
        _register_elu_gradient()
        self._train = tf.function(self._update_weights, autograph=False)
        self._validate = tf.function(self._run_forward_pass, autograph=False, reduce_retracing=True)

    def run_train_step(self, inputs: list[InputArray], targets: Any, learning_rate: FloatArray) -> Tensor:
        return self._train(inputs, targets, learning_rate)

    def run_validation_step(self, inputs: list[InputArray], targets: Any) -> Tensor:
        return np.stack(self._validate(inputs, targets, training=False))

    def _run_forward_pass(self, inputs: Any, targets: Any, *, training: bool) -> list[Tensor]:
        outputs = self._model(_cast_inputs(inputs), training=training)
        return self._compute_rows(outputs, targets, self._model.losses)

    def _update_weights(self, inputs: Any, targets: Any, learning_rate: Tensor) -> Tensor:
        batch = (inputs, targets)
        shard_sizes = self._compute_shard_sizes(inputs[0].shape[0])
        split_tensors = [tf.split(tensor, shard_sizes) for tensor in tf.nest.flatten(batch)]
        shards = [tf.nest.pack_sequence_as(batch, tensors) for tensors in zip(*split_tensors, strict=True)]
        with tf.compat.v1.get_default_graph().gradient_override_map({"Elu": "EluFromOutput"}):
            rows_by_shard = [self._run_forward_pass(*shard, training=True) for shard in shards]
        means = [ops.mean(tf.concat(row, 0)) for row in zip(*rows_by_shard, strict=True)]
        variables = self._model.trainable_variables
        self._optimizer.learning_rate.assign(learning_rate)
        # Zero for a head that has no targets in this step, as on JAX
        gradients = tf.gradients(means[0], [variable.value for variable in variables], unconnected_gradients="zero")
        self._optimizer.apply(gradients, variables)
        return ops.stack(means)

    def _compute_shard_sizes(self, batch_size: int) -> list[int]:
        shard_count = 1 if HAS_GPU else min(MAX_SHARD_COUNT, math.ceil(batch_size / MIN_SHARD_SIZE))
        sequences_by_shard = np.array_split(range(batch_size // self._sequence_length), shard_count)
        return [len(sequences) * self._sequence_length for sequences in sequences_by_shard]


class _JaxState(NamedTuple):
    trainable: list[Tensor]
    non_trainable: list[Tensor]
    optimizer: list[Tensor]


class _JaxStep(TrainStep):
    def __init__(self, model: Any, optimizer: Any, compute_loss: LossFunction, sequence_length: int) -> None:
        from steerclone.backend import jax

        super().__init__(model, optimizer, compute_loss, sequence_length)
        groups = (model.trainable_variables, model.non_trainable_variables, optimizer.variables)
        self._state = _JaxState(*([variable.value for variable in group] for group in groups))
        self._learning_rate_index = [id(variable) for variable in optimizer.variables].index(
            id(optimizer.learning_rate)
        )
        self._compute_gradients = jax.grad(self._compute_mean_loss, has_aux=True)
        self._train = jax.jit(self._update_state)
        self._validate = jax.jit(self._run_forward_pass, static_argnames="training")

    def run_train_step(self, inputs: list[InputArray], targets: Any, learning_rate: FloatArray) -> Tensor:
        self._state.optimizer[self._learning_rate_index] = learning_rate
        self._state, means = self._train(self._state, inputs, targets)
        return means

    def run_validation_step(self, inputs: list[InputArray], targets: Any) -> Tensor:
        rows, _ = self._validate(self._state, inputs, targets, training=False)
        return np.stack(rows)

    def _synchronize_variables(self) -> None:
        variables = _list_variables(self._model, self._optimizer)
        for variable, value in zip(variables, itertools.chain(*self._state), strict=True):
            variable.assign(value)

    def _run_forward_pass(
        self, state: _JaxState, inputs: Any, targets: Any, *, training: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return the rows, and the updated non-trainable variables."""
        outputs, non_trainable, layer_losses = self._model.stateless_call(
            state.trainable, state.non_trainable, _cast_inputs(inputs), training=training, return_losses=True
        )
        return self._compute_rows(outputs, targets, layer_losses), non_trainable

    def _compute_mean_loss(self, trainable: list[Tensor], state: _JaxState, inputs: Any, targets: Any) -> Any:
        state = state._replace(trainable=trainable)
        rows, non_trainable = self._run_forward_pass(state, inputs, targets, training=True)
        means = [ops.mean(row) for row in rows]
        return means[0], (ops.stack(means), non_trainable)

    def _update_state(self, state: _JaxState, inputs: Any, targets: Any) -> tuple[_JaxState, Tensor]:
        gradients, (means, non_trainable) = self._compute_gradients(state.trainable, state, inputs, targets)
        trainable, optimizer = self._optimizer.stateless_apply(state.optimizer, gradients, state.trainable)
        return _JaxState(trainable, non_trainable, optimizer), means


def create_train_step(
    model: Any, optimizer: Any, compute_loss: LossFunction, variable_values: Sequence[FloatArray], sequence_length: int
) -> TrainStep:
    """Build `optimizer`, and restore `variable_values` from `TrainStep.get_variable_values` unless it is empty."""
    step_classes: dict[str, type[_TensorFlowStep | _JaxStep]] = {"tensorflow": _TensorFlowStep, "jax": _JaxStep}
    backend_name = keras.backend.backend()
    if backend_name not in step_classes:
        raise UserError(f"the Keras backend is {backend_name!r}, and training needs tensorflow or jax.")
    optimizer.build(model.trainable_variables)
    if variable_values:
        variables = _list_variables(model, optimizer)
        if [tuple(variable.shape) for variable in variables] != [value.shape for value in variable_values]:
            raise UserError("cannot resume, because the network or the optimizer has been edited. Start a new run.")
        for variable, value in zip(variables, variable_values, strict=True):
            variable.assign(value)
    return step_classes[backend_name](model, optimizer, compute_loss, sequence_length)


def _list_variables(model: Any, optimizer: Any) -> list[Any]:
    return [*model.trainable_variables, *model.non_trainable_variables, *optimizer.variables]


def _cast_inputs(inputs: Any) -> Any:
    """Images arrive as uint8, which is a quarter of the copying."""
    floats = [ops.cast(tensor, "float32") for tensor in inputs]
    return floats if len(floats) > 1 else floats[0]
