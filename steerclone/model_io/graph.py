"""A model as plain data: its layers, their configs and their weights. Nothing in it is executable.

Model files are parsed into this form and never handed to Keras's loader, which imports and calls what a file names.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from steerclone.core.arrays import FloatArray
from steerclone.model_io.regularization import Regularization
from steerclone.model_io.stock_layers import AUGMENTATION_LAYERS, IDENTITY_LAYERS

type Shape = tuple[int, ...]  #: without the batch axis
type Json = dict[str, Any]
type LayerPath = tuple[str, ...]  #: the names of the enclosing models and wrappers, then that of the layer
type Weights = Mapping[LayerPath, list[FloatArray]]

#: The limit on each JSON document in a model file
MAX_DESCRIPTION_BYTES = 20_000_000
#: Layers that are the identity at inference
TRAINING_ONLY_LAYERS = AUGMENTATION_LAYERS | IDENTITY_LAYERS


class InvalidModelError(ValueError):
    """The message completes a sentence that begins with the file's name."""


class UnnamedLayer(NamedTuple):
    """A layer with one input, before it is connected to a graph."""

    class_name: str
    config: Json
    weights: Sequence[FloatArray] = ()


@dataclass(frozen=True)
class LayerSpec:
    name: str  #: unique in the graph; also names the layer's first output
    class_name: str
    config: Json
    inputs: tuple[str, ...]  #: for a recurrent layer, the sequence and then any initial states
    weights: Sequence[FloatArray] = ()  #: in the order of Keras's `get_weights`
    regularization: Regularization = field(default_factory=Regularization)
    #: `args` and `kwargs`, with `{"input": i}` for `inputs[i]`. None if `inputs` are the only arguments.
    call: Json | None = None
    #: If one stored model or wrapper calls a layer with weights several times, the name of the first of those calls
    first_call_name: str | None = None

    @property
    def outputs(self) -> tuple[str, ...]:
        """The output tensors: `name`, then `name:1` and so on for returned states or attention scores."""
        output_count = _count_outputs(self.class_name, self.config)
        if self.call and self.call["kwargs"].get("return_attention_scores"):
            output_count += 1
        return (self.name, *(f"{self.name}:{index}" for index in range(1, output_count)))


def _count_outputs(class_name: str, config: Json) -> int:
    if class_name == "Bidirectional":
        state_count = _count_outputs(**config["layer"]) - 1
        return 2 * state_count + (1 if config.get("merge_mode", "concat") else 2)
    return 1 + _count_states(class_name, config) if config.get("return_state") else 1


def _count_states(class_name: str, config: Json) -> int:
    if class_name == "RNN":
        return _count_states(**config["cell"])
    if class_name == "StackedRNNCells":
        return sum(_count_states(**cell) for cell in config["cells"])
    return 2 if "LSTM" in class_name else 1


@dataclass
class ModelGraph:
    inputs: dict[str, Shape] = field(default_factory=dict)
    layers: list[LayerSpec] = field(default_factory=list)  #: in topological order
    outputs: list[str] = field(default_factory=list)
    has_input_shape: bool = True  #: False if the file declares no input shape, in which case FRAME_SHAPE is assumed


def parse_json(text: str | bytes) -> Any:
    if len(text) > MAX_DESCRIPTION_BYTES:
        raise InvalidModelError(f"has a description of over {MAX_DESCRIPTION_BYTES / 1e6:.0f} MB")
    return json.loads(text)


def extract_subgraph(graph: ModelGraph, inputs: Mapping[str, Shape], outputs: Sequence[str]) -> ModelGraph:
    """Return the layers that compute the tensors `outputs` from the tensors `inputs`."""
    required_names = set(outputs)
    layers: list[LayerSpec] = []
    for layer in reversed(graph.layers):
        if any(name in required_names and name not in inputs for name in layer.outputs):
            required_names.update(layer.inputs)
            layers.insert(0, layer)
    return ModelGraph(dict(inputs), layers, list(outputs))
