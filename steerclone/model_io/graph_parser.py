"""Flatten a serialized Keras model, with its nested models and wrappers, into a `ModelGraph`."""

import itertools
import re
from dataclasses import replace
from typing import Any, NamedTuple

from steerclone.core.geometry import FRAME_SHAPE
from steerclone.model_io.architecture import (
    Call,
    TensorReference,
    get_layer_configs,
    get_layer_name,
    get_sublayers,
    get_wrapped_layer,
    list_tensors,
    parse_argument,
    parse_call,
    parse_shape,
    replace_tensors,
)
from steerclone.model_io.graph import (
    InvalidModelError,
    Json,
    LayerPath,
    LayerSpec,
    ModelGraph,
    Shape,
    UnnamedLayer,
    Weights,
)
from steerclone.model_io.lambda_parser import parse_lambda
from steerclone.model_io.legacy_layers import convert_to_keras_3
from steerclone.model_io.legacy_weights import HARD_SIGMOID_INPUT_SCALE, convert_recurrent_weights
from steerclone.model_io.operation_nodes import convert_operation, is_operation
from steerclone.model_io.regularization import parse_regularization
from steerclone.model_io.shapes import infer_output_shape
from steerclone.model_io.stock_layers import (
    ELEMENTWISE_MERGE_LAYERS,
    LAYER_ARGUMENTS,
    RECURRENT_LAYERS,
    REJECTION_REASONS,
    is_plain_data,
    is_stock_layer,
)

#: The class name of a placeholder, whose config holds its `input_shape` and `output_shape`, or None for each
UNREADABLE_LAMBDA = "Lambda"
_ACTIVATION_LAYERS = ("ELU", "LeakyReLU", "ReLU")
#: Keras 3 stores the masks that it propagates as these operations, and derives them again when a layer is called.
_MASK_OPERATIONS = ("NotEqual", "Any", "All", "LogicalAnd", "LogicalOr")


class _Scope(NamedTuple):
    path: LayerPath = ()
    time_axis_count: int = 0  #: the number of enclosing TimeDistributed wrappers

    def enter(self, layer: Json) -> _Scope:
        time_axis_count = self.time_axis_count
        if layer["class_name"] == "TimeDistributed":
            time_axis_count += 1
        return _Scope((*self.path, get_layer_name(layer)), time_axis_count)


def parse_graph(
    architecture: Json, weights: Weights, keras_version: str | None = None, *, keep_unreadable_lambdas: bool = False
) -> ModelGraph:
    """Convert a serialized Keras model to one list of stock Keras 3 layers.

    Args:
        architecture: The model's JSON.
        weights: The weights of each layer that has no sublayers.
        keras_version: The version that saved the model. By default it is inferred from `architecture`.
        keep_unreadable_lambdas: Whether such a layer gives an `UNREADABLE_LAMBDA` placeholder instead of an error.

    Raises:
        InvalidModelError: A layer needs stored code, or Keras 3 would compute it differently.
    """
    parser = _GraphParser(weights, keras_version or _infer_keras_version(architecture))
    parser.graph.outputs = parser.add_model(architecture, _Scope(), None)
    for layer in parser.graph.layers:
        if layer.class_name == UNREADABLE_LAMBDA and not keep_unreadable_lambdas:
            raise InvalidModelError(describe_unreadable_lambda(layer.name))
    _name_dictionary_outputs(parser.graph, architecture)
    return parser.graph


def _name_dictionary_outputs(graph: ModelGraph, architecture: Json) -> None:
    """End each output of a dictionary in a layer that is named for its key, which may say what the output means."""
    config = architecture["config"]
    keys = config.get("output_layers") if isinstance(config, dict) else None
    if not isinstance(keys, dict) or len(keys) != len(graph.outputs):
        return
    for index, name in enumerate(keys):
        if name != graph.outputs[index]:
            while name in graph.inputs or any(layer.name == name for layer in graph.layers):
                name += "_output"
            graph.layers.append(LayerSpec(name, "Identity", {}, (graph.outputs[index],)))
            graph.outputs[index] = name


def describe_unreadable_lambda(name: str) -> str:
    return (
        f"has a Lambda layer, {name!r}, that cannot be read as data, and stored code is never run. "
        "Replace it with a stock layer, such as Rescaling, Resizing or Cropping2D"
    )


def _infer_keras_version(architecture: Json) -> str:
    if "keras_version" in architecture:
        return str(architecture["keras_version"])
    layer = architecture
    while sublayers := get_layer_configs(layer):
        layer = sublayers[0]
    config = layer["config"]
    is_keras_3 = "batch_shape" in config or (
        "batch_input_shape" not in config and isinstance(config.get("dtype"), dict)
    )
    return "3" if is_keras_3 else "2.13"  # the first version with the `.keras` format, whose JSON has no version


class _GraphParser:
    def __init__(self, weights: Weights, keras_version: str) -> None:
        self.graph = ModelGraph()
        self._weights = weights
        self._keras_version = keras_version
        self._is_keras_3 = not keras_version.startswith(("0.", "1.", "2."))
        self._shapes: dict[str, Shape | None] = {}  #: of every tensor in the graph; None if it is unknown
        self._first_call_names: dict[LayerPath, str] = {}  #: of the layers that have weights

    def add_model(self, model: Json, scope: _Scope, inputs: list[str] | None) -> list[str]:
        """Add a model's layers and return its output tensors. `inputs` is None for the outermost model."""
        if model["class_name"] in ("Sequential", "Pipeline"):
            layers = get_layer_configs(model)
            tensors = inputs or [self._add_input(layers[0], model)]
            for layer in layers:
                if layer["class_name"] != "InputLayer":
                    tensors = self._add_layer(layer, scope, tensors, None)
            return tensors
        if model["class_name"] not in ("Functional", "Model"):
            raise InvalidModelError(
                f"is a {model['class_name']}, a custom model class. Save a Sequential or functional model"
            )
        return self._add_functional_model(model, scope, inputs)

    def _add_functional_model(self, model: Json, scope: _Scope, inputs: list[str] | None) -> list[str]:
        config = model["config"]
        layers_by_name = {get_layer_name(layer): layer for layer in config["layers"]}
        input_names = [reference.layer_name for reference in list_tensors(parse_argument(config["input_layers"]))]
        tensors = inputs or [self._add_input(layers_by_name[name], model) for name in input_names]
        outputs_by_call = {(name, 0): [tensor] for name, tensor in zip(input_names, tensors, strict=True)}

        def resolve_tensor(reference: TensorReference) -> str:
            name, call_index, output_index, _ = reference
            layer = layers_by_name[name]
            if get_layer_configs(layer):  # some versions count a nested model's own construction as a call
                call_index = min(call_index, len(layer["inbound_nodes"]) - 1)
            if (name, call_index) not in outputs_by_call:
                call = parse_call(layer["inbound_nodes"][call_index])
                if call.kwargs.get("training") is True and _uses_batch_statistics(layer):
                    raise InvalidModelError(
                        f"calls {name!r} with training=True, so predictions depend on the batch. Remove that argument"
                    )
                call = Call(call.args, {key: value for key, value in call.kwargs.items() if is_needed(key, value)})
                sources = [resolve_tensor(source) for source in list_tensors([*call])]
                outputs_by_call[name, call_index] = self._add_layer(layer, scope, sources, call)
            tensor = outputs_by_call[name, call_index][output_index]
            if not scope.time_axis_count:
                self._shapes[tensor] = self._shapes[tensor] or reference.shape
            return tensor

        def is_needed(keyword: str, value: Any) -> bool:
            if keyword == "training" or value is None:
                return False
            if not keyword.endswith("mask") or not isinstance(value, list | TensorReference):
                return True
            classes = [layers_by_name[reference.layer_name]["class_name"] for reference in list_tensors(value)]
            is_propagated = keyword != "attention_mask" and any(map(_creates_mask, self.graph.layers))
            return any(not is_propagated or class_name not in _MASK_OPERATIONS for class_name in classes)

        for name, layer in layers_by_name.items():  # in the file's order, which keeps the recursion shallow
            if layer["inbound_nodes"] and layer["class_name"] not in _MASK_OPERATIONS:
                resolve_tensor(TensorReference(name, 0, 0))
        return [resolve_tensor(reference) for reference in list_tensors(parse_argument(config["output_layers"]))]

    def _add_input(self, layer: Json, model: Json) -> str:
        while sublayers := get_layer_configs(layer):
            layer = sublayers[0]
        graph = self.graph
        config = layer["config"]
        name = f"input_{len(graph.inputs)}"
        shape = config.get("batch_shape") or config.get("batch_input_shape")
        if not shape and isinstance(model["config"], dict):
            shape = model["config"].get("build_input_shape")
        graph.has_input_shape = graph.has_input_shape and bool(shape) and None not in shape[1:]
        graph.inputs[name] = tuple(int(size) for size in shape[1:]) if graph.has_input_shape else FRAME_SHAPE
        self._shapes[name] = graph.inputs[name]
        return name

    def _add_layer(self, layer: Json, scope: _Scope, inputs: list[str], call: Call | None) -> list[str]:
        """Add a layer, a wrapper or a nested model, and return its output tensors."""
        name = get_layer_name(layer)
        if wrapped_layer := get_wrapped_layer(layer):
            return self._add_layer(wrapped_layer, scope.enter(layer), inputs, None)
        if get_layer_configs(layer):
            return self.add_model(layer, scope.enter(layer), inputs)
        if layer["class_name"] == "Lambda":
            return self._add_lambda(layer, scope, inputs)
        if call and is_operation(layer, call):
            layers = convert_operation(layer, call, self._get_shape(inputs[0], scope), self._keras_version)
            return self._add_sequence(name, layers, scope, inputs)
        if activation_layers := self._split_activation(layer):
            stored_config = layer["config"]
            linear_config = {**stored_config, "activation": "linear", "activity_regularizer": None}
            tensors = self._add_stock_layer({**layer, "config": linear_config}, scope, inputs, call)
            for activation_layer in activation_layers:
                tensors = self._add_stock_layer(activation_layer, scope.enter(layer), tensors, None)
            return tensors
        return self._add_stock_layer(layer, scope, inputs, call)

    def _split_activation(self, layer: Json) -> list[Json]:
        """Return the layers that compute the layer's activation, if Keras 3 has no name for it."""
        name = get_layer_name(layer)
        activation = layer["config"].get("activation")
        regularization = {"activity_regularizer": layer["config"].get("activity_regularizer")}
        if isinstance(activation, dict) and activation.get("class_name") in _ACTIVATION_LAYERS:
            return [{**activation, "name": f"{name}_activation", "config": activation["config"] | regularization}]
        if activation != "hard_sigmoid" or self._is_keras_3 or layer["class_name"] in RECURRENT_LAYERS:
            return []
        scale_config = {"scale": HARD_SIGMOID_INPUT_SCALE, "offset": 0.0}
        activation_config = {"activation": activation, **regularization}
        return [
            {"class_name": "Rescaling", "name": f"{name}_scale", "config": scale_config},
            {"class_name": "Activation", "name": f"{name}_activation", "config": activation_config},
        ]

    def _add_stock_layer(self, layer: Json, scope: _Scope, inputs: list[str], call: Call | None) -> list[str]:
        name = get_layer_name(layer)
        class_name, config = _convert_config(name, layer["class_name"], layer["config"])
        if not is_stock_layer(class_name, config):
            reason = REJECTION_REASONS.get(class_name, "would need code to load")
            raise InvalidModelError(
                f"has a layer, {name!r} ({class_name}), that {reason}. Rebuild it from stock layers"
            )
        path = (*scope.path, name)
        weights = self._weights.get(path, [])
        if not self._is_keras_3:
            weights = convert_recurrent_weights(name, class_name, config, weights)
            if class_name == "RandomCrop":  # at inference Keras 2 resizes, whereas Keras 3 only crops
                class_name = "Resizing"
                size = {"height": config["height"], "width": config["width"]}
                config = {**size, "interpolation": "bilinear", "crop_to_aspect_ratio": True}
        regularization = parse_regularization(_get_innermost_config(layer["config"]))
        call_template = _make_call_template(name, class_name, call)
        spec = LayerSpec(name, class_name, config, tuple(inputs), weights, regularization, call_template)
        outputs = self._append_layer(replace(spec, first_call_name=self._first_call_names.get(path)), scope)
        if weights:
            self._first_call_names.setdefault(path, outputs[0])
        return outputs

    def _add_lambda(self, layer: Json, scope: _Scope, inputs: list[str]) -> list[str]:
        name = get_layer_name(layer)
        input_shape = self._get_shape(inputs[0], scope)
        if len(inputs) == 1 and (layers := parse_lambda(layer["config"], input_shape, self._keras_version)):
            return self._add_sequence(name, layers, scope, inputs)
        if scope.time_axis_count:
            raise InvalidModelError(describe_unreadable_lambda(name))
        output_shape = parse_shape(layer["config"].get("output_shape"))
        config = {"input_shape": input_shape, "output_shape": output_shape}
        (output,) = self._append_layer(LayerSpec(name, UNREADABLE_LAMBDA, config, tuple(inputs)), scope)
        self._shapes[output] = output_shape
        return [output]

    def _add_sequence(self, name: str, layers: list[UnnamedLayer], scope: _Scope, inputs: list[str]) -> list[str]:
        """Add the layers that replace the Lambda or operation `name`. Their weights are frozen."""
        for number, layer in enumerate(layers, 1):
            layer_name = name if number == len(layers) else f"{name}_step_{number}"
            config = {**layer.config, "trainable": False} if layer.weights else layer.config
            spec = LayerSpec(layer_name, layer.class_name, config, tuple(inputs), layer.weights)
            inputs = self._append_layer(spec, scope)
        return inputs

    def _get_shape(self, tensor: str, scope: _Scope) -> Shape | None:
        """Return the shape of one time step, as the layers inside `scope` receive it."""
        shape = self._shapes[tensor]
        return shape and shape[scope.time_axis_count :]

    def _append_layer(self, layer: LayerSpec, scope: _Scope) -> list[str]:
        input_shapes = [self._get_shape(name, scope) for name in layer.inputs]
        step_shape = infer_output_shape(layer.class_name, layer.config, input_shapes)
        time_shape = (self._shapes[layer.inputs[0]] or ())[: scope.time_axis_count]
        for _ in range(scope.time_axis_count):
            layer = _distribute_over_time(layer)
        while layer.name in self._shapes:
            layer = replace(layer, name=f"{layer.name}_again")
        self._shapes.update(dict.fromkeys(layer.outputs))
        self._shapes[layer.name] = step_shape and time_shape + step_shape
        self.graph.layers.append(layer)
        return list(layer.outputs)


def _creates_mask(layer: LayerSpec) -> bool:
    return layer.class_name == "Masking" or bool(layer.config.get("mask_zero"))


def _uses_batch_statistics(layer: Json) -> bool:
    """Whether the layer does so when it is called with `training=True`. A frozen layer ignores that argument."""
    if sublayers := get_sublayers(layer):
        return any(map(_uses_batch_statistics, sublayers))
    return layer["class_name"] == "BatchNormalization" and layer["config"].get("trainable", True)


def _convert_config(name: str, stored_class_name: str, stored_config: Json) -> tuple[str, Json]:
    """Return the Keras 3 class name and config of a layer, with those of any layers in its arguments."""
    if re.search("Quantized|_from_", str(stored_config.get("dtype"))):  # a policy's class, or int8_from_float32
        raise InvalidModelError(f"has a quantized layer, {name!r}. Save the model before calling model.quantize")
    if stored_config.get("dim_ordering") == "th":
        raise InvalidModelError(
            f"was built for Theano, whose kernels may be flipped (layer {name!r}). Retrain it with TensorFlow"
        )
    if stored_config.get("stateful"):
        raise InvalidModelError(
            f"has a layer, {name!r}, with stateful=True, whose state cannot be reset between episodes. "
            "Pass the state with initial_state and return_state=True"
        )

    def convert_sublayer(sublayer: Any) -> Any:
        if isinstance(sublayer, list):
            return [convert_sublayer(item) for item in sublayer]
        class_name, config = _convert_config(name, sublayer["class_name"], sublayer["config"])
        return {"class_name": class_name, "config": config}

    class_name, config = convert_to_keras_3(stored_class_name, stored_config)
    for argument in LAYER_ARGUMENTS.get(class_name, ()):
        if config.get(argument):
            config[argument] = convert_sublayer(config[argument])
    for argument, value in config.items():
        if isinstance(value, dict) and value.get("class_name") in ("__numpy__", "__tensor__", "__tuple__"):
            config[argument] = parse_argument(value)
    return class_name, config


def _get_innermost_config(config: Json) -> Json:
    """A Bidirectional or RNN layer keeps its regularizers in the layer or cell that it holds."""
    sublayer = config.get("layer") or config.get("cell")
    return _get_innermost_config(sublayer["config"]) if sublayer else config


def _make_call_template(name: str, class_name: str, call: Call | None) -> Json | None:
    """Return the value of `LayerSpec.call`."""
    if call is None:
        return None
    if not is_plain_data(replace_tensors([*call.args, *call.kwargs.values()], lambda _: None)):
        raise InvalidModelError(f"calls {name!r} with an argument that would need code to load")
    states = call.kwargs.get("initial_state")
    has_nested_states = isinstance(states, list) and any(isinstance(state, list) for state in states)
    has_only_states = class_name in RECURRENT_LAYERS and call.kwargs.keys() == {"initial_state"}
    if len(call.args) == 1 and (not call.kwargs or (has_only_states and not has_nested_states)):
        return None
    input_indices = itertools.count()
    template: Json = replace_tensors(call._asdict(), lambda _: {"input": next(input_indices)})
    return template


def _distribute_over_time(layer: LayerSpec) -> LayerSpec:
    """Return the layer that applies `layer` to each time step. TimeDistributed takes only one tensor."""
    if layer.class_name in ELEMENTWISE_MERGE_LAYERS:
        return layer
    if layer.class_name == "Concatenate":
        axis = layer.config.get("axis", -1)
        return replace(layer, config={**layer.config, "axis": axis + 1 if axis > 0 else axis})
    if len(layer.inputs) > 1 or len(layer.outputs) > 1 or layer.call:
        raise InvalidModelError(
            f"has a layer with several inputs or outputs, {layer.name!r} ({layer.class_name}), inside TimeDistributed. "
            "Apply that layer outside the wrapper"
        )
    config = {"layer": {"class_name": layer.class_name, "config": layer.config}}
    return replace(layer, class_name="TimeDistributed", config=config)
