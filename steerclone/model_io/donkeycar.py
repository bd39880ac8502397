"""The `.tflite` interface of Donkeycar's `tflite_linear` pilot, and a conversion of a `ModelGraph` to it.

Donkeycar passes one float32 RGB frame, from 0 to 1, and reads two (1, 1) outputs: the steering, then the throttle.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from steerclone.core.arrays import FloatArray, InputArray
from steerclone.model_io.graph import LayerSpec, ModelGraph, extract_subgraph
from steerclone.model_io.litert import to_litert
from steerclone.model_io.runtime import PredictFunction
from steerclone.utils.logs import suppress_native_stderr

INPUT_NAME = "img_in"
#: Donkeycar finds the input's shape by this tensor name, which is the one that TensorFlow's converter gives.
INPUT_TENSOR_NAME = f"serving_default_{INPUT_NAME}:0"
OUTPUT_NAMES = ("n_outputs0", "n_outputs1")
PIXEL_DIVISOR = 255
SCALING_RECIPE = f"scale:{PIXEL_DIVISOR}"
#: Multiplying the input of one of these by a positive factor multiplies its output by the same factor.
_HOMOGENEOUS_LAYERS = ("AveragePooling2D", "Cropping2D", "MaxPooling2D", "Resizing")
_NAME_PREFIX = "donkeycar/"  # Keras allows no slash in a layer's name


class OutputValue(NamedTuple):
    """One number among a model's outputs."""

    output_index: int
    column: int = 0  #: in the flattened output
    output_size: int = 1


def to_donkeycar(
    graph: ModelGraph, steering: OutputValue, throttle: OutputValue | None, metadata: Mapping[str, str]
) -> bytes:
    """Return the contents of a `.tflite` file for Donkeycar. Both of its outputs are clipped to [-1, 1].

    Args:
        graph: A model whose only input is an RGB frame from 0 to 255.
        steering: The value that becomes the first output.
        throttle: The value that becomes the second output. With None, that output is always 0.
        metadata: As in `to_litert`, whose errors this raises.
    """
    steering_layers = _build_control_layers(graph, steering, "steering")
    if throttle is None:
        zero = {"scale": 0.0, "offset": 0.0}
        throttle_layers = [LayerSpec(f"{_NAME_PREFIX}throttle", "Rescaling", zero, (steering_layers[-1].name,))]
    else:
        throttle_layers = _build_control_layers(graph, throttle, "throttle")
    graph = replace(graph, layers=[*graph.layers, *steering_layers, *throttle_layers])
    graph = extract_subgraph(graph, graph.inputs, [steering_layers[-1].name, throttle_layers[-1].name])
    signature_names = ([INPUT_NAME], list(OUTPUT_NAMES))
    return to_litert(_scale_input(graph, PIXEL_DIVISOR), signature_names, metadata, [INPUT_TENSOR_NAME])


def compile_donkeycar(flatbuffer: bytes) -> PredictFunction:
    """Return a function from a uint8 frame to the steering and throttle, which calls the file as Donkeycar does."""
    with suppress_native_stderr():
        interpreter = Interpreter(model_content=flatbuffer, num_threads=1)
        interpreter.allocate_tensors()
        run_signature = interpreter.get_signature_runner()
    output_names = interpreter.get_signature_list()["serving_default"]["outputs"]

    def predict(frame: InputArray) -> list[FloatArray]:
        outputs = run_signature(**{INPUT_NAME: (frame[None] / PIXEL_DIVISOR).astype(np.float32)})
        return [outputs[name][0] for name in output_names]

    return predict


def _build_control_layers(graph: ModelGraph, value: OutputValue, name: str) -> list[LayerSpec]:
    """Return layers that select `value` from the outputs of `graph` as a (1,) tensor, and clip it."""
    name = _NAME_PREFIX + name
    flatten_layer = LayerSpec(f"{name}/flatten", "Flatten", {}, (graph.outputs[value.output_index],))
    one_hot = np.eye(value.output_size, dtype=np.float32)[:, [value.column]]
    config = {"units": 1, "use_bias": False, "activation": "hard_tanh"}
    return [flatten_layer, LayerSpec(name, "Dense", config, (flatten_layer.name,), [one_hot])]


def _scale_input(graph: ModelGraph, factor: float) -> ModelGraph:
    """Return the equivalent of `graph` for an input that is `factor` times smaller.

    The multiplication is moved after the crop and the resize, where there are fewer pixels. If a Rescaling layer
    follows those, it is folded into that layer.
    """
    (tensor_name,) = graph.inputs
    while True:
        consumers = [layer for layer in graph.layers if tensor_name in layer.inputs]
        if len(consumers) != 1 or consumers[0].class_name not in _HOMOGENEOUS_LAYERS:
            break
        tensor_name = consumers[0].name

    scaling_layer = LayerSpec(f"{_NAME_PREFIX}pixels", "Rescaling", {"scale": factor, "offset": 0.0}, (tensor_name,))
    layers: list[LayerSpec] = []
    is_inserted = False
    for layer in graph.layers:
        if tensor_name not in layer.inputs:
            layers.append(layer)
        elif layer.class_name == "Rescaling":
            layers.append(replace(layer, config={**layer.config, "scale": np.multiply(layer.config["scale"], factor)}))
        else:
            if not is_inserted:
                layers.append(scaling_layer)
                is_inserted = True
            inputs = tuple(scaling_layer.name if name == tensor_name else name for name in layer.inputs)
            layers.append(replace(layer, inputs=inputs))
    return replace(graph, layers=layers)
