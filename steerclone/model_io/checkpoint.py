"""The model file: a standard Keras `.h5`, with steerclone's metadata in one extra attribute.

Third-party files from Keras 1, 2 and 3 are read here too.
"""

import contextlib
import io
import itertools
import json
import platform
import sys
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py

from steerclone.core.camera import CameraModel
from steerclone.core.geometry import FRAME_SHAPE
from steerclone.core.vehicle_profile import VehicleProfile
from steerclone.model_io import formats
from steerclone.model_io.attachments import Attachment, read_attachments, write_attachments
from steerclone.model_io.graph import (
    MAX_DESCRIPTION_BYTES,
    InvalidModelError,
    Json,
    ModelGraph,
    Shape,
    parse_json,
)
from steerclone.model_io.graph_parser import parse_graph
from steerclone.model_io.lambda_replacement import resolve_lambdas
from steerclone.model_io.portability import omit_unset_arguments
from steerclone.model_io.preprocessing import Preprocessing
from steerclone.model_io.preprocessing_files import parse_preprocessing_argument, read_preprocessing_files
from steerclone.model_io.sidecars import ARCHITECTURE_MEMBER, WEIGHTS_MEMBER, Sidecars, find_sidecars
from steerclone.model_io.stored_geometry import read_camera, read_vehicle
from steerclone.model_io.weights import MAX_WEIGHT_BYTES, read_weights
from steerclone.utils.errors import UserError, format_error
from steerclone.utils.files import write_atomically
from steerclone.utils.logs import log_once
from steerclone.utils.version import __version__

_BASE_FORMAT = 1
#: A model with plugin components. Older releases reject it instead of driving without them.
_PLUGIN_FORMAT = 2
#: The keys of `metadata["method"]` that name plugin components
_PLUGIN_KEYS = ("heads", "inputs")
#: A `.keras` archive also holds the optimizer's state, which is never read and can be twice the size of the weights.
_MAX_WEIGHTS_MEMBER_BYTES = 3 * MAX_WEIGHT_BYTES
MODEL_SUFFIXES = (".h5", ".hdf5", ".keras")
METADATA_NAME = "steerclone"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    graph: ModelGraph
    metadata: Json  #: how the model was trained; empty for a third-party model
    preprocessing: Preprocessing | None = None  #: applied to each frame before the graph
    attachments: dict[str, Attachment] = field(default_factory=dict)

    @property
    def input_shape(self) -> Shape:
        return next(iter(self.graph.inputs.values()))

    @property
    def frame_shape(self) -> Shape:
        """The (height, width, channels) of the camera that the model was trained for."""
        return tuple(self.metadata.get("frame_shape", FRAME_SHAPE))

    @property
    def camera(self) -> CameraModel | None:
        """The camera of the training data, or None if it was not calibrated. Raises UserError if it is invalid."""
        if not (self.metadata or self.preprocessing) and self.input_shape != FRAME_SHAPE:
            return None  # a third-party model for some other camera
        with wrap_model_errors(self.path):
            return read_camera(self.metadata, self.frame_shape)

    @property
    def vehicle(self) -> VehicleProfile | None:
        """The vehicle whose steering the model predicts. It is never set without `camera`."""
        with wrap_model_errors(self.path):
            return read_vehicle(self.metadata) if self.camera else None


def write_checkpoint(
    path: str | Path, model: Any, metadata: Json, attachments: Mapping[str, Attachment] | None = None
) -> None:
    """Save a Keras model atomically as an `.h5` file.

    Args:
        path: The output file.
        model: A Keras model of stock layers.
        metadata: Stored as JSON, with `format` and `versions` added. The format is 2 if `metadata["method"]` has
            the key `heads` or `inputs`, and 1 otherwise.
        attachments: Auxiliary networks to store in the same file, by name.
    """
    from steerclone.backend import keras

    backend_name = keras.backend.backend()
    versions = {
        "steerclone": __version__,
        "python": platform.python_version(),
        "keras": keras.__version__,
        backend_name: sys.modules[backend_name].__version__,
    }
    has_plugins = any(key in (metadata.get("method") or {}) for key in _PLUGIN_KEYS)
    file_format = _PLUGIN_FORMAT if has_plugins else _BASE_FORMAT
    buffer = io.BytesIO()  # HDF5 crashes the process if the disk fills while it writes
    with h5py.File(buffer, "w") as file:
        # `model.save` makes this same call, but accepts only a path.
        keras.src.legacy.saving.legacy_h5_format.save_model_to_hdf5(model, file)
        file.attrs["model_config"] = omit_unset_arguments(file.attrs["model_config"])
        file.attrs[METADATA_NAME] = json.dumps({**metadata, "format": file_format, "versions": versions})
        write_attachments(file, attachments or {})
    with write_atomically(Path(path)) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def find_model_files(path: Path) -> list[Path]:
    """List every existing file or link that `read_checkpoint(path)` may open, `path` first. None of them is read."""
    candidates = dict.fromkeys([path, *itertools.chain.from_iterable(find_sidecars(path))])
    return [candidate for candidate in candidates if candidate.is_symlink() or candidate.is_file()]


def read_checkpoint(path: str | Path, recipe: str | None = None) -> Checkpoint:
    """Read a model of any Keras version as data, without importing Keras or running stored code.

    Args:
        path: An `.h5` or `.keras` file, an extracted `.keras` archive, or a JSON architecture or its weights.
        recipe: The value of `--recipe`: preprocessing steps, or the path of a file that holds them. It overrides a
            `.recipe` sidecar, and is ignored if steerclone wrote the model. It replaces a Lambda that cannot be read.

    Raises:
        UserError: The file is missing, corrupted or unsupported, or the preprocessing is invalid.
    """
    path = Path(path)
    if path.is_symlink() and not path.exists():
        raise UserError(f"{path} is a link to a file that is not there.")
    if not path.is_file() and not path.is_dir():
        raise UserError(f"there is no model file {path}. `python model.py DATA` trains one.")
    sidecars = find_sidecars(path)
    with wrap_model_errors(path), contextlib.ExitStack() as exit_stack:
        architecture, file = _open_model(path, sidecars, exit_stack)
        metadata = _parse_metadata(file)
        if file.attrs.get("backend") in ("theano", b"theano"):
            raise InvalidModelError("was trained with Theano, whose kernels are flipped. Retrain it with TensorFlow")
        weights = read_weights(file, architecture)
        graph = parse_graph(architecture, weights, _read_keras_version(file), keep_unreadable_lambdas=not metadata)
        try:
            graph, preprocessing = resolve_lambdas(
                graph, lambda input_shape: resolve_preprocessing(path, metadata, recipe, input_shape)
            )
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        return Checkpoint(path, graph, metadata, preprocessing, read_attachments(file))


def read_metadata(path: Path) -> Json:
    """Return `read_checkpoint(path).metadata`, without reading or validating the layers and weights."""
    with wrap_model_errors(path), contextlib.ExitStack() as exit_stack:
        _, file = _open_model(path, find_sidecars(path), exit_stack)
        return _parse_metadata(file)


def _parse_metadata(file: h5py.File) -> Json:
    metadata = dict(parse_json(file.attrs.get(METADATA_NAME, "{}")))
    if metadata.get("format", _BASE_FORMAT) > _PLUGIN_FORMAT:
        raise InvalidModelError(f"has format {metadata['format']}, which needs a newer steerclone")
    return metadata


def _read_keras_version(file: h5py.File) -> str | None:
    version = file.attrs.get("keras_version")
    return version.decode() if isinstance(version, bytes) else version


def resolve_preprocessing(path: Path, metadata: Json, argument: str | None, input_shape: Shape) -> Preprocessing | None:
    """Return the recipe of the model at `path`: its stored one, else `--recipe`, else that of a sidecar."""
    if metadata:  # our files are self-contained, and preprocessing must not be applied twice
        stored = metadata.get("preprocessing")
        preprocessing = None if stored is None else Preprocessing.from_text(stored, input_shape)
        # Evaluation reloads a model with the recipe that it first resolved, which may be the stored one.
        if argument is not None and (preprocessing is None or argument != preprocessing.text):
            log_once(f"The recipe is not applied to {path}, which contains its own preprocessing.")
        return preprocessing
    if argument is not None:
        return parse_preprocessing_argument(argument, input_shape)
    recipe_paths = find_sidecars(path).preprocessing
    return read_preprocessing_files(recipe_paths, input_shape) if recipe_paths else None


def _open_model(path: Path, sidecars: Sidecars, exit_stack: contextlib.ExitStack) -> tuple[Json, h5py.File]:
    """Return the model's architecture and the file that holds its weights, which `exit_stack` closes."""

    def open_hdf5(source: Path | io.BytesIO) -> h5py.File:
        return exit_stack.enter_context(h5py.File(source, "r", locking=False))

    def open_weights_sidecar() -> h5py.File:
        if len(sidecars.weights) != 1:
            raise InvalidModelError(
                f"describes a network, and needs one file of weights beside it, named {path.stem}.h5"
            )
        (weights_path,) = sidecars.weights
        if not h5py.is_hdf5(weights_path):
            reason = formats.describe_file_format(weights_path) or "is not HDF5. Save it with model.save_weights"
            raise InvalidModelError(f"has its weights in {weights_path.name}, which {reason}")
        return open_hdf5(weights_path)

    if path.is_dir():
        if not (sidecars.architectures and sidecars.weights):
            raise InvalidModelError(formats.describe_directory_format(path))
        return _read_architecture(sidecars.architectures[0]), open_weights_sidecar()
    if h5py.is_hdf5(path):
        file = open_hdf5(path)
        if "model_config" in file.attrs:
            return parse_json(file.attrs["model_config"]), file
        if sidecars.architectures:
            return _read_architecture(sidecars.architectures[0]), file
        raise InvalidModelError("holds only weights. Put its model.json beside it, or save it with model.save")
    if not formats.is_keras_archive(path):
        description = formats.describe_file_format(path)
        if description or path not in sidecars.architectures:
            raise InvalidModelError(description or formats.UNKNOWN_FORMAT)
        return _read_architecture(path), open_weights_sidecar()
    archive = exit_stack.enter_context(zipfile.ZipFile(path))
    if (
        archive.getinfo(ARCHITECTURE_MEMBER).file_size > MAX_DESCRIPTION_BYTES
        or archive.getinfo(WEIGHTS_MEMBER).file_size > _MAX_WEIGHTS_MEMBER_BYTES
    ):
        raise InvalidModelError("is too large once unpacked")
    return json.loads(archive.read(ARCHITECTURE_MEMBER)), open_hdf5(io.BytesIO(archive.read(WEIGHTS_MEMBER)))


def _read_architecture(path: Path) -> Json:
    with path.open("rb") as file:
        architecture = parse_json(file.read(MAX_DESCRIPTION_BYTES + 1))
    # Udacity's example code encoded the JSON twice.
    return json.loads(architecture) if isinstance(architecture, str) else architecture


@contextlib.contextmanager
def wrap_model_errors(path: Path) -> Iterator[None]:
    """Convert any exception in the block to a `UserError` that names `path`, since a model file is untrusted input."""
    try:
        yield
    except UserError:
        raise
    except InvalidModelError as error:
        raise UserError(f"{path} {error}.") from None
    except Exception as error:
        raise UserError(
            f"{path} is damaged, or is not a model ({type(error).__name__}: {format_error(error):.200})."
        ) from None
