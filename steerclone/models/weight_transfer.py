"""Initializes new layers from those of a model file."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from steerclone.core.arrays import FloatArray
from steerclone.model_io.graph import LayerSpec, ModelGraph, extract_subgraph
from steerclone.model_io.keras_bridge import from_keras
from steerclone.utils.errors import UserError


def list_image_layers(graph: ModelGraph) -> list[LayerSpec]:
    """Return the layers that depend only on images. Those of a vector input may be stored between a backbone's."""
    image_tensors = {name for name, shape in graph.inputs.items() if len(shape) == 3}
    layers = []
    for layer in graph.layers:
        if image_tensors.issuperset(layer.inputs):
            image_tensors.update(layer.outputs)
            layers.append(layer)
    return layers


def copy_weights(layers: Sequence[Any], stored_layers: Sequence[LayerSpec], source: str) -> None:
    """Assign the first weights of `stored_layers` to `layers`. Raises UserError if their shapes differ."""
    variables = [variable for layer in layers for variable in layer.weights]
    first_calls = [layer for layer in stored_layers if not layer.first_call_name]
    weights = [weight for layer in first_calls for weight in layer.weights][: len(variables)]
    if weights and weights[0].ndim == 4:
        weights[0] = _adapt_to_frame_count(weights[0], variables[0].shape[2])
    if [weight.shape for weight in weights] != [tuple(variable.shape) for variable in variables]:
        raise UserError(f"weights={source!r} was not trained with this --net, on frames of this size and number.")
    for variable, weight in zip(variables, weights, strict=True):
        variable.assign(weight)


def copy_steering_weights(model: Any, source: ModelGraph) -> None:
    """Give `model` every weight that `source` steers with. Raises UserError if those layers differ."""
    layers, stored_layers = map(_list_steering_layers, (from_keras(model), source))
    if _list_weight_shapes(layers) != _list_weight_shapes(stored_layers):
        raise UserError(
            "the steering head of --weights cannot be kept (keep_steering), because that model and this one differ "
            "in their inputs, their command mode or their steering method."
        )
    for layer, stored_layer in zip(layers, stored_layers, strict=True):
        model.get_layer(layer.name).set_weights(stored_layer.weights)


def _list_steering_layers(graph: ModelGraph) -> list[LayerSpec]:
    """Return the layers with weights on which the first output depends."""
    layers = extract_subgraph(graph, graph.inputs, graph.outputs[:1]).layers
    return [layer for layer in layers if layer.weights and not layer.first_call_name]


def _list_weight_shapes(layers: Sequence[LayerSpec]) -> list[list[tuple[int, ...]]]:
    return [[weight.shape for weight in layer.weights] for layer in layers]


def _adapt_to_frame_count(kernel: FloatArray, channel_count: int) -> FloatArray:
    """Convert a first convolution between one frame and two, so that it responds alike if the two are equal."""
    match kernel.shape[2], channel_count:
        case 6, 3:
            return kernel[:, :, :3] + kernel[:, :, 3:]
        case 3, 6:
            return np.concatenate([kernel, np.zeros_like(kernel)], axis=2)
    return kernel
