"""An exported file as a `Checkpoint`, so that it is validated, preprocessed and decoded as a Keras file is."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from steerclone.core.arrays import FloatArray, InputArray
from steerclone.core.geometry import FRAME_SHAPE
from steerclone.model_io import donkeycar, formats
from steerclone.model_io.checkpoint import Checkpoint, read_checkpoint, resolve_preprocessing, wrap_model_errors
from steerclone.model_io.graph import InvalidModelError, ModelGraph, Shape
from steerclone.model_io.preprocessing import Preprocessing
from steerclone.model_io.runtime import PredictFunction
from steerclone.model_io.weights import MAX_WEIGHT_BYTES
from steerclone.models.third_party import STEERING_BINS, THROTTLE_BIN_COUNT
from steerclone.policies.exported.onnx_file import OnnxFile
from steerclone.policies.exported.tensors import InputLayout, ModelFile
from steerclone.policies.exported.tflite_file import TfliteFile
from steerclone.utils.errors import UserError
from steerclone.utils.logs import log_once

_FILE_CLASSES: dict[str, type[OnnxFile | TfliteFile]] = {".onnx": OnnxFile, ".tflite": TfliteFile}
EXPORTED_SUFFIXES = tuple(_FILE_CLASSES)
#: Donkeycar only scales. The resize has no effect on frames from the model's own camera.
_DONKEYCAR_RECIPE = f"resize,{donkeycar.SCALING_RECIPE}"
#: The output sizes of its linear and categorical pilots, sorted
_DONKEYCAR_OUTPUT_SIZES = ([1, 1], [len(STEERING_BINS), THROTTLE_BIN_COUNT])


@dataclass(frozen=True)
class ExportedCheckpoint(Checkpoint):
    """Its graph has the file's inputs, with channels last, and its outputs, but no layers."""

    file: ModelFile = field(kw_only=True, repr=False)

    @property
    def frame_shape(self) -> Shape:
        """Donkeycar's own files have no metadata, and take the camera's frames at their full size."""
        has_default_recipe = self.preprocessing is not None and self.preprocessing.text == _DONKEYCAR_RECIPE
        return self.input_shape if has_default_recipe and _is_donkeycar_pilot(self.file) else super().frame_shape

    @property
    def may_need_scaling(self) -> bool:
        """Whether it gets raw pixels in PyTorch's layout, for which normalized ones are the convention."""
        spec = self.file.inputs[0]
        is_unprocessed = not (self.metadata or self.preprocessing)
        return is_unprocessed and spec.dtype.kind == "f" and InputLayout.from_spec(spec).is_channels_first

    def compile_model(self) -> PredictFunction:
        file = self.file
        layouts = [InputLayout.from_spec(spec) for spec in file.inputs]
        sample_shapes = list(self.graph.inputs.values())
        run_model = file.compile_model(list(map(InputLayout.compute_tensor_shape, layouts, sample_shapes, strict=True)))

        def predict(*samples: InputArray) -> list[FloatArray]:
            arrays = [
                layout.arrange_sample(spec.encode_values(np.reshape(sample, shape)))
                for sample, shape, spec, layout in zip(samples, sample_shapes, file.inputs, layouts, strict=True)
            ]
            outputs = zip(file.outputs, run_model(arrays), strict=True)
            return [layouts[0].select_sample(spec.decode_values(output)) for spec, output in outputs]

        return predict


def read_model_file(path: Path, recipe: str | None = None) -> Checkpoint:
    """Like `read_checkpoint`, but also read an `.onnx` or `.tflite` file, which can only drive."""
    if path.suffix.lower() == ".py":
        raise UserError(f"{path} is a Python file, which runs only if a policy in it is named, as in {path}:NAME.")
    file_class = _FILE_CLASSES.get(path.suffix.lower())
    if file_class is None or not path.is_file():
        return read_checkpoint(path, recipe)
    with wrap_model_errors(path):
        file = _open_file(path, file_class)
        shapes = [_resolve_shape(InputLayout.from_spec(spec).sample_shape, FRAME_SHAPE) for spec in file.inputs]
        try:
            preprocessing = _resolve_input_preprocessing(path, file, recipe, shapes[0])
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        frame_shape = InputLayout.from_spec(file.inputs[0]).sample_shape
        if preprocessing and None in frame_shape:
            shapes[0] = _resolve_shape(frame_shape, preprocessing.compute_output_shape(FRAME_SHAPE))
        inputs = {spec.name: shape for spec, shape in zip(file.inputs, shapes, strict=True)}
        graph = ModelGraph(inputs, [], [spec.name for spec in file.outputs], has_input_shape=None not in frame_shape)
        return ExportedCheckpoint(path, graph, file.metadata, preprocessing, file=file)


def _open_file(path: Path, file_class: type[OnnxFile | TfliteFile]) -> ModelFile:
    if path.stat().st_size > MAX_WEIGHT_BYTES:
        raise InvalidModelError(f"has over {MAX_WEIGHT_BYTES / 1e9:.0f} GB of weights")
    try:
        return file_class(path)
    except Exception:
        description = formats.describe_file_format(path)  # such as an HTML page or a Git LFS pointer
        if description and "ONNX" not in description and "TFLite" not in description:
            raise InvalidModelError(description) from None
        raise


def _resolve_shape(shape: Sequence[int | None], image_shape: Shape) -> Shape:
    """Replace the dynamic sizes of an image by those of `image_shape`, and any other by 1."""
    defaults = image_shape if len(shape) in (2, 3) else (1,) * len(shape)
    return tuple(size or default for size, default in zip(shape, defaults, strict=False))


def _is_donkeycar_pilot(file: ModelFile) -> bool:
    """Whether Donkeycar wrote `file`. The output names vary with its version, so only their sizes are compared."""
    if file.metadata or len(file.inputs) != 1:
        return False
    spec = file.inputs[0]
    is_frame = spec.dtype.kind == "f" and spec.shape[3:] == (3,) and None not in spec.shape[1:]
    has_input_name = spec.name in (donkeycar.INPUT_NAME, donkeycar.INPUT_TENSOR_NAME)
    output_sizes = sorted(output.shape[-1] or 0 for output in file.outputs if output.shape)
    return is_frame and has_input_name and output_sizes in _DONKEYCAR_OUTPUT_SIZES


def _resolve_input_preprocessing(
    path: Path, file: ModelFile, recipe: str | None, input_shape: Shape
) -> Preprocessing | None:
    if len(input_shape) < 2:  # it is not an image, which the policy reports
        return None
    preprocessing = resolve_preprocessing(path, file.metadata, recipe, input_shape)
    if preprocessing is None and _is_donkeycar_pilot(file):
        log_once(f"{path} has the signature of a Donkeycar pilot, so its recipe is {_DONKEYCAR_RECIPE}.")
        return Preprocessing.from_text(_DONKEYCAR_RECIPE, input_shape)
    if preprocessing is None:
        return None
    spec = file.inputs[0]
    if spec.dtype.kind != "f" and not spec.scale and any(step.name == "scale" for step in preprocessing.steps):
        raise UserError(f"the input has the type {spec.dtype}, so the recipe {preprocessing.text} must not scale it.")
    return preprocessing
