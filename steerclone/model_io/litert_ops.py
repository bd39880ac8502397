"""Operations and activations that the LiteRT translations of layers share. Axis 0 is always the batch axis."""

import math
from collections.abc import Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import ArrayLike

from steerclone.core.arrays import FloatArray
from steerclone.model_io.flatbuffer import LiteRTBuilder, LiteRTTensor, UnsupportedLayerError
from steerclone.model_io.graph import InvalidModelError, LayerSpec, Shape

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805
_LEAKY_RELU_SLOPE = 0.2


def add_activation(builder: LiteRTBuilder, x: LiteRTTensor, activation: str | None) -> LiteRTTensor:
    """Apply the Keras activation of that name. Raises UnsupportedLayerError if it has no translation."""
    match activation:
        case None | "linear":
            return x
        case "relu" | "relu6" | "elu" | "tanh":
            return builder.add_op(activation.upper(), [x])
        case "hard_tanh":
            return builder.add_op("RELU_N1_TO_1", [x])
        case "sigmoid":
            return builder.add_op("LOGISTIC", [x])
        case "exponential":
            return builder.add_op("EXP", [x])
        case "gelu":
            return builder.add_op("GELU", [x], options=schema.GeluOptionsT())
        case "leaky_relu":
            return builder.add_op("LEAKY_RELU", [x], options=schema.LeakyReluOptionsT(alpha=_LEAKY_RELU_SLOPE))
        case "softmax":
            return builder.add_op("SOFTMAX", [x], options=schema.SoftmaxOptionsT(beta=1.0))
        case "silu" | "swish":
            return builder.add_op("MUL", [x, builder.add_op("LOGISTIC", [x])])
        case "hard_silu" | "hard_swish":
            return builder.add_op("HARD_SWISH", [x])
        case "hard_sigmoid":  # Keras 3's. The parser converts a model that has Keras 2's.
            rectified = builder.add_op("RELU", [add_affine(builder, x, 1 / 6, 0.5)])
            return builder.add_op("MINIMUM", [rectified, builder.add_floats(1.0)])
        case "softsign":
            denominator = builder.add_op("ADD", [builder.add_op("ABS", [x]), builder.add_floats(1.0)])
            return builder.add_op("DIV", [x, denominator])
        case "softplus":
            return _add_softplus(builder, x)
        case "mish":
            return builder.add_op("MUL", [x, builder.add_op("TANH", [_add_softplus(builder, x)])])
        case "selu":
            return builder.add_op("MUL", [add_elu(builder, x, _SELU_ALPHA), builder.add_floats(_SELU_SCALE)])
    raise UnsupportedLayerError(activation)


def _add_softplus(builder: LiteRTBuilder, x: LiteRTTensor) -> LiteRTTensor:
    """Computed as relu(x) + log(1 + exp(-|x|)), which cannot overflow."""
    exponential = builder.add_op("EXP", [builder.add_op("NEG", [builder.add_op("ABS", [x])])])
    logarithm = builder.add_op("LOG", [builder.add_op("ADD", [exponential, builder.add_floats(1.0)])])
    return builder.add_op("ADD", [builder.add_op("RELU", [x]), logarithm])


def add_elu(builder: LiteRTBuilder, x: LiteRTTensor, alpha: float) -> LiteRTTensor:
    x = builder.add_op("ELU", [x])
    if math.isclose(alpha, 1.0):
        return x
    return builder.add_op("LEAKY_RELU", [x], options=schema.LeakyReluOptionsT(alpha=alpha))  # scales the negative part


def add_affine(builder: LiteRTBuilder, x: LiteRTTensor, scale: ArrayLike, offset: ArrayLike) -> LiteRTTensor:
    scaled = builder.add_op("MUL", [x, builder.add_floats(scale)])
    return builder.add_op("ADD", [scaled, builder.add_floats(offset)])


def add_dense(builder: LiteRTBuilder, x: LiteRTTensor, kernel: FloatArray, bias: FloatArray) -> LiteRTTensor:
    """Return `x @ kernel + bias`, for a `kernel` of shape (input_size, output_size)."""
    inputs = [x, builder.add_floats(kernel.T), builder.add_floats(bias)]
    options = schema.FullyConnectedOptionsT(keepNumDims=True)
    return builder.add_op("FULLY_CONNECTED", inputs, (*x.shape[:-1], *bias.shape), options)


def add_reduction(
    builder: LiteRTBuilder, op_name: str, x: LiteRTTensor, axes: Sequence[int], *, keepdims: bool = True
) -> LiteRTTensor:
    """Add MEAN, SUM or REDUCE_MAX."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape, 1) if keepdims or axis not in axes)
    return builder.add_op(op_name, [x, builder.add_ints(axes)], shape, schema.ReducerOptionsT(keepDims=keepdims))


def add_reshape(builder: LiteRTBuilder, x: LiteRTTensor, target_shape: Sequence[int]) -> LiteRTTensor:
    # NumPy resolves a -1 in the target shape. The broadcast array allocates no memory.
    shape = np.broadcast_to(0, math.prod(x.shape)).reshape(target_shape).shape
    return builder.add_op("RESHAPE", [x, builder.add_ints([1, *shape])], shape)


def add_slice(builder: LiteRTBuilder, x: LiteRTTensor, start: Shape, shape: Shape) -> LiteRTTensor:
    return builder.add_op("SLICE", [x, builder.add_ints([0, *start]), builder.add_ints([1, *shape])], shape)


def add_concatenation(builder: LiteRTBuilder, tensors: Sequence[LiteRTTensor], axis: int) -> LiteRTTensor:
    if len(tensors) == 1:
        return tensors[0]
    shape = list(tensors[0].shape)
    shape[axis - 1] = sum(tensor.shape[axis - 1] for tensor in tensors)
    return builder.add_op("CONCATENATION", list(tensors), tuple(shape), schema.ConcatenationOptionsT(axis=axis))


def split_sequence(builder: LiteRTBuilder, sequence: LiteRTTensor) -> list[LiteRTTensor]:
    """Return the steps of a (step_count, ...) tensor."""
    step_count, *step_shape = sequence.shape
    if step_count == 1:
        return [add_reshape(builder, sequence, step_shape)]
    step_size = math.prod(step_shape)
    flattened = add_reshape(builder, sequence, [-1])
    slices = (add_slice(builder, flattened, (index * step_size,), (step_size,)) for index in range(step_count))
    return [add_reshape(builder, step, step_shape) for step in slices]


def stack_sequence(builder: LiteRTBuilder, steps: Sequence[LiteRTTensor]) -> LiteRTTensor:
    """The inverse of `split_sequence`."""
    flattened = add_concatenation(builder, [add_reshape(builder, step, [-1]) for step in steps], axis=1)
    return add_reshape(builder, flattened, (len(steps), *steps[0].shape))


def get_axes(layer: LayerSpec, x: LiteRTTensor) -> list[int]:
    """Return the layer's `axis` argument, by default the last, as nonnegative indices."""
    return [int(axis) % (len(x.shape) + 1) for axis in np.ravel(layer.config.get("axis", -1))]


def get_weights(layer: LayerSpec) -> Sequence[FloatArray]:
    """Return the weights of a layer that needs some. Raises InvalidModelError if it has none."""
    if not layer.weights:
        raise InvalidModelError(f"has no weights for its layer {layer.name!r}")
    return layer.weights


def get_bias(layer: LayerSpec, size: int) -> FloatArray:
    """Return the last weight, or `size` zeros if the layer has `use_bias=False`."""
    return layer.weights[-1] if layer.config.get("use_bias", True) else np.zeros(size)


def validate_weights(layer: LayerSpec, x: LiteRTTensor, *, is_valid: bool) -> None:
    """Raise InvalidModelError unless `is_valid`, which says whether the layer's weights fit its input `x`."""
    if not is_valid:
        raise InvalidModelError(
            f"has weights {layer.weights[0].shape} in layer {layer.name!r} that do not fit its input {x.shape}"
        )
