"""A minimal builder for LiteRT's FlatBuffer format."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import ArrayLike, NDArray

from steerclone.model_io.graph import InvalidModelError, Shape

#: Elements in all layers' outputs together: 1 GB of float32
_MAX_ACTIVATION_COUNT = 250_000_000
#: Sequences are unrolled, and each operator takes about 0.1 ms to serialize whenever the model is opened.
_MAX_OPERATOR_COUNT = 20_000
_SCHEMA_VERSION = 3
#: The schema's original opcode field is an int8.
_MAX_DEPRECATED_OPCODE = 127
#: By convention, buffer 0 is empty and belongs to every tensor that is computed at run time.
_EMPTY_BUFFER_INDEX = 0
#: Initial capacity for everything but the weights. The builder grows if it needs more.
_STRUCTURE_BYTES = 2**16


class UnsupportedLayerError(Exception):
    """A stock layer or argument that only Keras can run."""


class LiteRTTensor(NamedTuple):
    tensor_index: int
    shape: Shape  #: of one sample; in the graph, a computed tensor has a leading batch axis of 1


type NamedTensors = list[tuple[str, LiteRTTensor]]


class LiteRTBuilder:
    def __init__(self) -> None:
        self._subgraph: Any = schema.SubGraphT(tensors=[], operators=[])
        self._model: Any = schema.ModelT(
            version=_SCHEMA_VERSION, operatorCodes=[], subgraphs=[self._subgraph], buffers=[schema.BufferT()]
        )
        self._opcode_indices: dict[str, int] = {}
        self._constants: dict[tuple[int, Shape, bytes], LiteRTTensor] = {}
        self._activation_count = 0.0

    def add_tensor(self, shape: Shape) -> LiteRTTensor:
        """Add a float32 tensor that is an input or is computed at run time."""
        shape = tuple(int(size) for size in shape)
        self._activation_count += np.prod(shape, dtype=float)
        if min(shape, default=1) < 1 or self._activation_count > _MAX_ACTIVATION_COUNT:
            raise InvalidModelError(f"has a layer whose output would have the shape {shape}")
        return LiteRTTensor(self._append_tensor((1, *shape), schema.TensorType.FLOAT32, _EMPTY_BUFFER_INDEX), shape)

    def rename_tensor(self, tensor: LiteRTTensor, name: str) -> None:
        self._subgraph.tensors[tensor.tensor_index].name = name

    def add_floats(self, values: ArrayLike) -> LiteRTTensor:
        return self._add_constant(np.asarray(values, "<f4"), schema.TensorType.FLOAT32)

    def add_ints(self, values: ArrayLike) -> LiteRTTensor:
        return self._add_constant(np.asarray(values, "<i4"), schema.TensorType.INT32)

    def add_op(
        self, op_name: str, inputs: list[LiteRTTensor], output_shape: Shape | None = None, options: Any = None
    ) -> LiteRTTensor:
        """Add a built-in operator and return its output, which by default has the shape of its first input."""
        if len(self._subgraph.operators) >= _MAX_OPERATOR_COUNT:
            raise UnsupportedLayerError(f"more than {_MAX_OPERATOR_COUNT:,} operators")
        if op_name not in self._opcode_indices:
            opcode = getattr(schema.BuiltinOperator, op_name)
            self._opcode_indices[op_name] = len(self._opcode_indices)
            self._model.operatorCodes.append(
                schema.OperatorCodeT(deprecatedBuiltinCode=min(opcode, _MAX_DEPRECATED_OPCODE), builtinCode=opcode)
            )
        output = self.add_tensor(inputs[0].shape if output_shape is None else output_shape)
        options_name = type(options).__name__.removesuffix("T") if options else "NONE"
        self._subgraph.operators.append(
            schema.OperatorT(
                opcodeIndex=self._opcode_indices[op_name],
                inputs=[tensor.tensor_index for tensor in inputs],
                outputs=[output.tensor_index],
                builtinOptionsType=getattr(schema.BuiltinOptions, options_name),
                builtinOptions=options,
            )
        )
        return output

    def serialize(
        self, inputs: NamedTensors, outputs: NamedTensors, metadata: Mapping[str, str] | None = None
    ) -> bytes:
        """Return the contents of a `.tflite` file whose default signature has these inputs and outputs.

        Each entry of `metadata` becomes a named metadata buffer, encoded as UTF-8.
        """
        self._model.metadata = [
            schema.MetadataT(name, self._append_buffer(text.encode())) for name, text in (metadata or {}).items()
        ]
        self._subgraph.inputs = [tensor.tensor_index for _, tensor in inputs]
        self._subgraph.outputs = [tensor.tensor_index for _, tensor in outputs]
        signature_inputs = [schema.TensorMapT(name, tensor.tensor_index) for name, tensor in inputs]
        signature_outputs = [schema.TensorMapT(name, tensor.tensor_index) for name, tensor in outputs]
        self._model.signatureDefs = [schema.SignatureDefT(signature_inputs, signature_outputs, "serving_default")]
        weight_bytes = sum(len(buffer.data) for buffer in self._model.buffers[1:])
        builder = flatbuffers.Builder(weight_bytes + _STRUCTURE_BYTES)
        builder.Finish(self._model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def _add_constant(self, array: NDArray[np.float32 | np.int32], tensor_type: int) -> LiteRTTensor:
        """Equal constants share a tensor, so the steps of an unrolled sequence store their weights once."""
        data = array.tobytes()
        key = (tensor_type, array.shape, data)
        if key not in self._constants:
            tensor_index = self._append_tensor(array.shape, tensor_type, self._append_buffer(data))
            self._constants[key] = LiteRTTensor(tensor_index, array.shape)
        return self._constants[key]

    def _append_buffer(self, data: bytes) -> int:
        self._model.buffers.append(schema.BufferT(data=np.frombuffer(data, np.uint8)))
        return len(self._model.buffers) - 1

    def _append_tensor(self, shape: Shape, tensor_type: int, buffer_index: int) -> int:
        tensor_index = len(self._subgraph.tensors)
        self._subgraph.tensors.append(
            schema.TensorT(shape=list(shape), type=tensor_type, buffer=buffer_index, name=f"t{tensor_index}")
        )
        return tensor_index
