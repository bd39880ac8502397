"""Attachments: auxiliary networks, such as monitors and decoders, that read a model's inner layers.

They are stored in the model's file, where Keras ignores them. An attachment runs only after it is merged into the
graph, so a decoder costs nothing while driving.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import h5py
import numpy as np

from steerclone.model_io.graph import InvalidModelError, Json, LayerSpec, ModelGraph, parse_json
from steerclone.model_io.regularization import parse_regularization
from steerclone.model_io.stock_layers import is_stock_layer

_GROUP_NAME = "steerclone_parts"
_DESCRIPTION_ATTRIBUTE = "part"


@dataclass(frozen=True)
class Attachment:
    graph: ModelGraph  #: each input has the name of the model's layer that feeds it
    settings: Json = field(default_factory=dict)


def merge_attachments(graph: ModelGraph, attachments: Mapping[str, Attachment]) -> ModelGraph:
    """Return one graph whose outputs are those of `graph`, followed by those of each attachment."""
    layers = list(graph.layers)
    outputs = list(graph.outputs)
    for name, attachment in attachments.items():
        new_names = {tensor: f"{name}_{tensor}" for layer in attachment.graph.layers for tensor in layer.outputs}
        for layer in attachment.graph.layers:
            inputs = _rename_tensors(layer.inputs, new_names)
            first_call_name = new_names.get(layer.first_call_name) if layer.first_call_name else None
            layers.append(replace(layer, name=new_names[layer.name], inputs=inputs, first_call_name=first_call_name))
        outputs += _rename_tensors(attachment.graph.outputs, new_names)
    return replace(graph, layers=layers, outputs=outputs)


def write_attachments(file: h5py.File, attachments: Mapping[str, Attachment]) -> None:
    for name, attachment in attachments.items():
        graph = attachment.graph
        description = {
            "inputs": graph.inputs,
            "layers": [
                [layer.name, layer.class_name, layer.config, layer.inputs, len(layer.weights)] for layer in graph.layers
            ],
            "outputs": graph.outputs,
            "settings": attachment.settings,
            "regularization": {layer.name: layer.regularization.stock for layer in graph.layers},
            "calls": {layer.name: layer.call for layer in graph.layers if layer.call},
        }
        if first_calls := {layer.name: layer.first_call_name for layer in graph.layers if layer.first_call_name}:
            description["first_calls"] = first_calls
        group = file.create_group(f"{_GROUP_NAME}/{name}")
        group.attrs[_DESCRIPTION_ATTRIBUTE] = json.dumps(description)
        for layer in graph.layers:
            for index, weights in enumerate(layer.weights):
                group[f"{layer.name}/{index}"] = np.asarray(weights, np.float32)


def read_attachments(file: h5py.File) -> dict[str, Attachment]:
    """Read the attachments by name. `read_weights` must already have validated the links and sizes in `file`."""
    return {name: _read_attachment(name, group) for name, group in file.get(_GROUP_NAME, {}).items()}


def _read_attachment(name: str, group: h5py.Group) -> Attachment:
    description = parse_json(group.attrs[_DESCRIPTION_ATTRIBUTE])
    layers = []
    for layer_name, class_name, config, inputs, weight_count in description["layers"]:
        # A slash in the name could address arrays that were not validated.
        if "/" in layer_name or not is_stock_layer(class_name, config):
            raise InvalidModelError(
                f"has a layer in its {name}, {layer_name!r} ({class_name}), that would need code to load"
            )
        weights = [np.asarray(group[f"{layer_name}/{index}"], np.float32) for index in range(weight_count)]
        regularization = parse_regularization(description.get("regularization", {}).get(layer_name, {}))
        call = description.get("calls", {}).get(layer_name)
        first_call_name = description.get("first_calls", {}).get(layer_name)
        layers.append(
            LayerSpec(layer_name, class_name, config, tuple(inputs), weights, regularization, call, first_call_name)
        )
    input_shapes = {input_name: tuple(shape) for input_name, shape in description["inputs"].items()}
    return Attachment(ModelGraph(input_shapes, layers, description["outputs"]), dict(description["settings"]))


def _rename_tensors(names: Iterable[str], new_names: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(new_names.get(name, name) for name in names)
