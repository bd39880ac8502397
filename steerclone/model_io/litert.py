"""Convert a `ModelGraph` to a LiteRT FlatBuffer, so that driving needs no TensorFlow.

The conversion takes a few milliseconds and runs each time a model is opened. Keras's converter needs TensorFlow and
takes seconds, and a stored copy of its result could disagree with the weights in the same file.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from steerclone.model_io.flatbuffer import LiteRTBuilder, LiteRTTensor, UnsupportedLayerError
from steerclone.model_io.graph import TRAINING_ONLY_LAYERS, LayerSpec, ModelGraph
from steerclone.model_io.litert_layers import CORE_CONVERTERS
from steerclone.model_io.litert_normalization import NORMALIZATION_CONVERTERS
from steerclone.model_io.litert_ops import add_activation, split_sequence, stack_sequence
from steerclone.model_io.litert_recurrent import RECURRENT_CONVERTERS
from steerclone.model_io.litert_spatial import SPATIAL_CONVERTERS

__all__ = ["UnsupportedLayerError", "to_litert"]

#: Each takes the builder, the layer and its input tensors, and returns the output before the layer's `activation`.
_CONVERTERS = CORE_CONVERTERS | NORMALIZATION_CONVERTERS | SPATIAL_CONVERTERS


def to_litert(
    graph: ModelGraph,
    signature_names: tuple[list[str], list[str]] | None = None,
    metadata: Mapping[str, str] | None = None,
    input_tensor_names: Sequence[str] = (),
) -> bytes:
    """Return the contents of a `.tflite` file with a batch size of 1.

    Args:
        graph: The model.
        signature_names: The input names and the output names of the signature; by default, those in `graph`.
        metadata: The text of each metadata buffer, by name.
        input_tensor_names: The names of the input tensors, for a caller that does not use only the signature.

    Raises:
        UnsupportedLayerError: A layer has no translation.
        InvalidModelError: A layer's weights or output shape are invalid.
    """
    builder = LiteRTBuilder()
    tensors = {name: builder.add_tensor(shape) for name, shape in graph.inputs.items()}
    for tensor, tensor_name in zip(tensors.values(), input_tensor_names, strict=False):
        builder.rename_tensor(tensor, tensor_name)
    for layer in graph.layers:
        outputs = _convert_layer(builder, layer, [tensors[name] for name in layer.inputs])
        tensors.update(zip(layer.outputs, outputs, strict=True))
    input_names, output_names = signature_names or (list(graph.inputs), graph.outputs)
    named_inputs = list(zip(input_names, (tensors[name] for name in graph.inputs), strict=True))
    named_outputs = list(zip(output_names, (tensors[name] for name in graph.outputs), strict=True))
    return builder.serialize(named_inputs, named_outputs, metadata)


def _convert_layer(builder: LiteRTBuilder, layer: LayerSpec, inputs: Sequence[LiteRTTensor]) -> list[LiteRTTensor]:
    """Return a tensor for each of `layer.outputs`."""
    if layer.class_name in TRAINING_ONLY_LAYERS:
        return [inputs[0]]
    if layer.call:
        raise UnsupportedLayerError(f"{layer.class_name} with several arguments")
    if layer.config.get("data_format") == "channels_first":
        raise UnsupportedLayerError(f"{layer.class_name} with channels_first")
    if layer.class_name == "TimeDistributed":
        step_layer = replace(layer, **layer.config["layer"])
        steps = [_convert_layer(builder, step_layer, [step])[0] for step in split_sequence(builder, inputs[0])]
        return [stack_sequence(builder, steps)]
    if layer.class_name in RECURRENT_CONVERTERS:
        return RECURRENT_CONVERTERS[layer.class_name](builder, layer, *inputs)
    if layer.class_name not in _CONVERTERS:
        raise UnsupportedLayerError(layer.class_name)
    output = _CONVERTERS[layer.class_name](builder, layer, *inputs)
    return [add_activation(builder, output, layer.config.get("activation"))]
