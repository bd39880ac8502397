"""A model's layers and parameter counts, without its weights, for reports."""

from dataclasses import dataclass
from typing import NamedTuple

from steerclone.model_io.checkpoint import Checkpoint
from steerclone.model_io.graph import Json, LayerSpec, Shape

_SUMMARY_ARGUMENTS = (
    "filters",
    "units",
    "kernel_size",
    "pool_size",
    "strides",
    "cropping",
    "height",
    "width",
    "rate",
    "scale",
    "offset",
    "activation",
)


class LayerSummary(NamedTuple):
    name: str
    class_name: str
    settings: str
    parameter_count: int


@dataclass(frozen=True)
class ModelSummary:
    input_shape: Shape
    layers: list[LayerSummary]
    metadata: Json

    @property
    def parameter_count(self) -> int:
        return sum(layer.parameter_count for layer in self.layers)


def summarize_model(checkpoint: Checkpoint) -> ModelSummary:
    return ModelSummary(
        checkpoint.input_shape, [_summarize_layer(layer) for layer in checkpoint.graph.layers], checkpoint.metadata
    )


def _summarize_layer(layer: LayerSpec) -> LayerSummary:
    arguments = []
    for name in _SUMMARY_ARGUMENTS:
        value = layer.config.get(name)
        if value in (None, "linear") or isinstance(value, bool):
            continue
        formatted_value = f"{value:.4g}" if isinstance(value, float) else value
        arguments.append(f"{name.replace('_', ' ')} {formatted_value}")
    parameter_count = 0 if layer.first_call_name else sum(weights.size for weights in layer.weights)
    return LayerSummary(layer.name, layer.class_name, ", ".join(arguments), parameter_count)
