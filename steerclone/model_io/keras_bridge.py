"""Convert between `ModelGraph` and Keras models, for fine-tuning and for layers with no LiteRT translation."""

import functools
import inspect
import json
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from steerclone.core.arrays import FloatArray
from steerclone.model_io.graph import Json, LayerPath, LayerSpec, ModelGraph
from steerclone.model_io.graph_parser import parse_graph
from steerclone.model_io.stock_layers import AUGMENTATION_LAYERS, LAYER_ARGUMENTS, RECURRENT_LAYERS

logger = logging.getLogger(__name__)


def to_keras(graph: ModelGraph) -> Any:
    """Build a functional Keras model with the graph's weights. Augmentation layers become `Identity`."""
    from steerclone.backend import keras

    tensors = {name: keras.Input(shape, name=name) for name, shape in graph.inputs.items()}
    inputs = list(tensors.values())
    keras_layers: dict[str, Any] = {}
    for layer in graph.layers:
        shared_name = layer.first_call_name or layer.name  # the calls of a shared layer must train the same weights
        if shared_name not in keras_layers:
            config = {**layer.config, "name": _get_keras_name(layer)}
            keras_layers[shared_name] = _build_layer(layer.class_name, config, layer)
        keras_layer = keras_layers[shared_name]
        outputs = _call_layer(keras_layer, layer, [tensors[name] for name in layer.inputs])
        tensors.update(zip(layer.outputs, keras.tree.flatten(outputs), strict=True))
        keras_layer.set_weights(layer.weights)
        while isinstance(keras_layer, keras.layers.TimeDistributed):
            keras_layer = keras_layer.layer
        if isinstance(keras_layer, keras.layers.Normalization):  # it copies its weights into constants
            keras_layer.finalize_state()
    dropped_arguments = [
        f"{layer.name}.{argument}" for layer in graph.layers for argument in layer.regularization.custom
    ]
    if dropped_arguments:
        _warn_once_about_custom_regularization(", ".join(dropped_arguments))
    return keras.Model(unwrap_singleton(inputs), unwrap_singleton([tensors[name] for name in graph.outputs]))


def _build_layer(class_name: str, config: Json, layer: LayerSpec) -> Any:
    """Construct `layer`, or a layer inside it. Keras's deserializer, which can import modules, is not involved."""
    from steerclone.backend import keras

    if class_name in AUGMENTATION_LAYERS:
        # In-model augmentation does not adjust the steering label, and Keras cannot write some of it to .h5.
        return keras.layers.Identity(name=config.get("name"))
    layer_class = getattr(keras.layers, class_name)
    if class_name not in LAYER_ARGUMENTS:
        return layer_class.from_config({**config, **_build_regularization(layer, layer_class)})
    arguments = dict(config)
    for argument in LAYER_ARGUMENTS[class_name]:
        value = config.get(argument)
        if isinstance(value, list):
            arguments[argument] = [_build_layer(item["class_name"], item["config"], layer) for item in value]
        elif value:
            arguments[argument] = _build_layer(value["class_name"], value["config"], layer)
    return layer_class(**arguments)


def _call_layer(keras_layer: Any, layer: LayerSpec, inputs: list[Any]) -> Any:
    def insert_inputs(value: Any) -> Any:
        if isinstance(value, dict):
            return inputs[value["input"]]
        return [insert_inputs(item) for item in value] if isinstance(value, list) else value

    if layer.call:
        kwargs = {key: insert_inputs(value) for key, value in layer.call["kwargs"].items()}
        return keras_layer(*insert_inputs(layer.call["args"]), **kwargs)
    if layer.class_name in RECURRENT_LAYERS and len(inputs) > 1:
        return keras_layer(inputs[0], initial_state=inputs[1:])
    return keras_layer(unwrap_singleton(inputs))


def _get_keras_name(layer: LayerSpec) -> str:
    return (layer.first_call_name or layer.name).replace("/", "_")  # Keras 3 rejects a slash


def _build_regularization(layer: LayerSpec, layer_class: type[Any]) -> dict[str, Any]:
    """Return the layer's stock regularizers and constraints, as arguments of `layer_class`."""
    from steerclone.backend import keras

    # Keras 2 also stored arguments that had no effect, such as the kernel_regularizer of a DepthwiseConv2D.
    accepted_arguments = {"activity_regularizer", *inspect.signature(layer_class.__init__).parameters}
    arguments = {}
    for argument, spec in layer.regularization.stock.items():
        if argument in accepted_arguments:
            module = keras.constraints if argument.endswith("_constraint") else keras.regularizers
            arguments[argument] = getattr(module, spec["class_name"])(**spec["config"])
    return arguments


@functools.cache
def _warn_once_about_custom_regularization(names: str) -> None:
    logger.info(
        f"Custom regularizers and constraints are dropped, because stored code is never run: {names!r:.200}. "
        "Predictions are unchanged; training and the saved model omit them."
    )


def from_keras(model: Any) -> ModelGraph:
    """Convert a Keras model to a graph whose inputs keep their Keras names."""
    from steerclone.backend import keras

    weights = {path: arrays for layer in model.layers for path, arrays in _iter_weights(layer, ())}
    graph = parse_graph(json.loads(model.to_json()), weights, keras.__version__)
    keras_names = {name: tensor.name for name, tensor in zip(graph.inputs, model.inputs, strict=True)}
    inputs = {keras_names[name]: shape for name, shape in graph.inputs.items()}
    layers = []
    for layer in graph.layers:
        layers.append(replace(layer, inputs=tuple(keras_names.get(name, name) for name in layer.inputs)))
    return ModelGraph(inputs, layers, [keras_names.get(name, name) for name in graph.outputs])


def _iter_weights(layer: Any, scope: LayerPath) -> Iterator[tuple[LayerPath, list[FloatArray]]]:
    from steerclone.backend import keras

    path = (*scope, layer.name)
    if isinstance(layer, keras.Model | keras.layers.Pipeline):
        for sublayer in layer.layers:
            yield from _iter_weights(sublayer, path)
    elif isinstance(layer, keras.layers.Wrapper):
        yield from _iter_weights(layer.layer, path)
    else:
        yield path, layer.get_weights()


def update_graph_weights(model: Any, graph: ModelGraph) -> ModelGraph:
    """Return a copy of `graph` with the current weights of `model`, which `to_keras` built from it."""
    weights = {layer.name: layer.get_weights() for layer in model.layers}
    layers = [replace(layer, weights=weights.get(_get_keras_name(layer), ())) for layer in graph.layers]
    return replace(graph, layers=layers)


def unwrap_singleton(tensors: list[Any]) -> Any:
    """Keras expects a single input or output unwrapped, and several in a list."""
    return tensors[0] if len(tensors) == 1 else tensors
