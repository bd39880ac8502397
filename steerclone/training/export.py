"""Export a model file as `.keras`, `.onnx` or `.tflite`. Each export is run and compared before it is written."""

import contextlib
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from steerclone.backend import seed_keras
from steerclone.core.arrays import FloatArray, Image
from steerclone.core.types import Observation
from steerclone.model_io.checkpoint import METADATA_NAME, Checkpoint, read_checkpoint, wrap_model_errors
from steerclone.model_io.donkeycar import compile_donkeycar, to_donkeycar
from steerclone.model_io.graph import Json
from steerclone.model_io.keras_archive import load_keras_archive, load_with_keras, to_keras_archive
from steerclone.model_io.keras_bridge import to_keras
from steerclone.model_io.litert import UnsupportedLayerError, to_litert
from steerclone.model_io.onnx_writer import compile_onnx, require_onnx_packages, to_onnx
from steerclone.model_io.runtime import PredictFunction, compile_flatbuffer, wrap_keras_model
from steerclone.models.config import ModelConfig, read_model_config
from steerclone.models.third_party import find_steering_output
from steerclone.training import donkeycar_export
from steerclone.training.export_check import compute_max_difference, make_observations, predict_episode, render_frames
from steerclone.utils.errors import UserError, format_error
from steerclone.utils.files import validate_output_file, write_atomically
from steerclone.utils.text import format_count

logger = logging.getLogger(__name__)

EXPORT_SUFFIXES = (".h5", ".keras", ".onnx", ".tflite")
#: The programs for which a `.tflite` file can be written with their signature instead of ours
EXPORT_TARGETS = (donkeycar_export.TARGET_NAME,)
#: The largest allowed difference from the source model, in any output
EXPORT_TOLERANCE = 0.001
_EXPORT_FORMAT = 1


class ExportError(UserError):
    """A format cannot hold a model, or would compute it differently."""

    def __init__(self, cause: str, source_path: Path) -> None:
        self.cause = cause
        super().__init__(f"{cause}. The model is kept as {source_path}.")


class CheckedExport(NamedTuple):
    data: bytes  #: the contents of the file
    differences: dict[str, float]  #: the largest difference from the source model in each output, by name
    frame_count: int


def validate_export_format(path: Path) -> None:
    """Raise UserError unless `path` is writable and has one of EXPORT_SUFFIXES, whose packages are installed."""
    validate_output_file(path, *EXPORT_SUFFIXES)
    if path.suffix.lower() == ".onnx":
        require_onnx_packages()


def validate_export_target(target: str | None, path: Path) -> None:
    """Raise UserError unless `target` is None, or is one of EXPORT_TARGETS and `path` is a `.tflite` file."""
    if target is None:
        return
    if target not in EXPORT_TARGETS:
        raise UserError(f"target={target!r:.40} is not one of {', '.join(EXPORT_TARGETS)}.")
    if path.suffix.lower() != ".tflite":
        raise UserError(f"target={target!r} needs a path that ends in .tflite, and the path is {path}.")


def export_checkpoint(
    checkpoint_path: Path, output_path: Path, frames: Sequence[Image], *, target: str | None = None
) -> None:
    """Convert a model file to the format of `output_path`. A different file there is kept under a backup name.

    Args:
        checkpoint_path: An `.h5` file from `write_checkpoint`.
        output_path: Its suffix is one of EXPORT_SUFFIXES. An `.h5` is a copy.
        frames: The RGB frames on which the export is compared with the source. If it is empty, some are rendered.
        target: One of EXPORT_TARGETS, or None for steerclone's own signature.

    Raises:
        UserError: The format cannot hold the model, or an output differs by more than EXPORT_TOLERANCE. Nothing is
            written.
    """
    validate_export_format(output_path)
    validate_export_target(target, output_path)
    suffix = output_path.suffix.lower()
    if suffix == ".h5":
        data = checkpoint_path.read_bytes()
    else:
        checkpoint = read_checkpoint(checkpoint_path)
        export = create_donkeycar_export(checkpoint, frames) if target else create_export(checkpoint, suffix, frames)
        _validate_differences(export, checkpoint, suffix)
        if checkpoint.attachments and suffix != ".keras":
            logger.info(f"The {suffix} export omits the model's attachments: {', '.join(checkpoint.attachments)}.")
        data = export.data
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(data)


def create_export(checkpoint: Checkpoint, suffix: str, frames: Sequence[Image]) -> CheckedExport:
    """Convert `checkpoint` in memory, and run the result in its own runtime beside the source model in Keras.

    The arguments are as in `export_checkpoint`. Raises UserError if the format `suffix` cannot hold the model.
    """
    from steerclone.backend import keras

    config = read_model_config(checkpoint)
    observations = _make_check_observations(checkpoint, frames)
    with keras.device("cpu:0"):  # a GPU may multiply with 10 bits of precision, which is about the tolerance
        source_model = _load_source_model(checkpoint)
        expected_outputs = predict_episode(wrap_keras_model(source_model), checkpoint, observations)
        output_names = _get_output_names(checkpoint, config, [values[0] for values in expected_outputs])
        with _wrap_conversion_errors(checkpoint, suffix):
            data, predict = _convert_model(checkpoint, source_model, suffix, (config.input_names, output_names))
            actual_outputs = predict_episode(predict, checkpoint, observations)
    differences = map(compute_max_difference, actual_outputs, expected_outputs, strict=True)
    return CheckedExport(data, dict(zip(output_names, differences, strict=True)), len(observations))


def create_donkeycar_export(checkpoint: Checkpoint, frames: Sequence[Image]) -> CheckedExport:
    """Like `create_export`, for Donkeycar's `tflite_linear`. Raises ExportError if Donkeycar cannot drive the model."""
    from steerclone.backend import keras

    try:
        donkeycar_export.validate_donkeycar_checkpoint(checkpoint)
        observations = _make_check_observations(checkpoint, frames)
        with keras.device("cpu:0"):
            outputs = predict_episode(wrap_keras_model(_load_source_model(checkpoint)), checkpoint, observations)
        controls = donkeycar_export.DonkeycarControls.from_checkpoint(checkpoint, [values[0] for values in outputs])
    except UserError as error:
        raise ExportError(str(error).removesuffix("."), checkpoint.path) from error
    metadata = _encode_metadata(checkpoint.metadata | controls.describe_export(checkpoint))
    with _wrap_conversion_errors(checkpoint, ".tflite"):
        data = to_donkeycar(checkpoint.graph, controls.steering, controls.throttle, metadata)
        actual_outputs = predict_episode(compile_donkeycar(data), checkpoint, observations)
    if controls.throttle is None:
        logger.warning(donkeycar_export.NO_THROTTLE_WARNING)
    differences = map(compute_max_difference, actual_outputs, controls.select_outputs(outputs), strict=True)
    return CheckedExport(data, dict(zip(("steering", "throttle"), differences, strict=True)), len(observations))


def _make_check_observations(checkpoint: Checkpoint, frames: Sequence[Image]) -> list[Observation]:
    frame_shape = checkpoint.frame_shape if checkpoint.preprocessing else checkpoint.input_shape
    return make_observations(frames if len(frames) else render_frames(), frame_shape)


@contextlib.contextmanager
def _wrap_conversion_errors(checkpoint: Checkpoint, suffix: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the converters and runtimes share no exception class
        cause = f"a {suffix} file cannot hold this model ({format_error(error):.200})"
        raise ExportError(cause, checkpoint.path) from error


def _encode_metadata(metadata: Json) -> dict[str, str]:
    return {METADATA_NAME: json.dumps({**metadata, "export_format": _EXPORT_FORMAT})}


def _load_source_model(checkpoint: Checkpoint) -> Any:
    """Keras's own loader makes the comparison independent of `checkpoint.graph`, from which exports are made."""
    try:
        return load_with_keras(checkpoint.path)
    except ValueError, TypeError:  # it rejects a Lambda or an operator, which the graph holds as a stock layer
        with seed_keras(0):
            return to_keras(checkpoint.graph)


def _get_output_names(checkpoint: Checkpoint, config: ModelConfig, outputs: Sequence[FloatArray]) -> list[str]:
    """`outputs` are those for one frame. A third-party model keeps its layer names, which say how to decode it."""
    names = list(checkpoint.graph.outputs)
    if config != ModelConfig() or [output.size for output in outputs] == [1]:
        return [*config.output_names, *names[len(config.output_names) :]]
    with wrap_model_errors(checkpoint.path):
        steering_index = find_steering_output(names, outputs).index
    if outputs[steering_index].size == 1:
        names[steering_index] = "steering"
    return names


def _convert_model(
    checkpoint: Checkpoint, source_model: Any, suffix: str, signature_names: tuple[list[str], list[str]]
) -> tuple[bytes, PredictFunction]:
    """Return the contents of the file, and a function that runs those contents."""
    if suffix == ".keras":
        data = to_keras_archive(source_model, checkpoint)
        return data, wrap_keras_model(load_keras_archive(data))
    if checkpoint.preprocessing:
        raise UnsupportedLayerError(f"its recipe, {checkpoint.preprocessing.text}")
    metadata = _encode_metadata(checkpoint.metadata)
    if suffix == ".onnx":
        data = to_onnx(checkpoint.graph, signature_names, metadata)
        return data, compile_onnx(data)
    data = to_litert(checkpoint.graph, signature_names, metadata)
    return data, compile_flatbuffer(data)


def _validate_differences(export: CheckedExport, checkpoint: Checkpoint, suffix: str) -> None:
    output_name, difference = max(export.differences.items(), key=lambda item: item[1])
    frames_text = format_count(export.frame_count, "frame")
    if difference <= EXPORT_TOLERANCE:
        logger.info(
            f"The {suffix} export matches the Keras model on {frames_text}: the largest difference is {difference:.1g}."
        )
        return
    if np.isfinite(difference):
        cause = f"differs from the Keras model's by {difference:.2g} on {frames_text}; the limit is {EXPORT_TOLERANCE}"
    else:
        cause = "is not finite, or has another shape than the Keras model's"
    raise ExportError(
        f"the {suffix} export is not written, because its output {output_name!r} {cause}", checkpoint.path
    )
