"""The result of training or converting, and writing it as a model file."""

import logging
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from steerclone.backend import seed_keras
from steerclone.core.arrays import FloatArray, Image
from steerclone.datasets.dataset import Dataset
from steerclone.model_io.attachments import Attachment
from steerclone.model_io.checkpoint import Checkpoint, write_checkpoint
from steerclone.model_io.graph import InvalidModelError
from steerclone.model_io.keras_bridge import from_keras, to_keras, update_graph_weights
from steerclone.model_io.preprocessing_layers import embed_preprocessing
from steerclone.policies import novelty
from steerclone.training.config import TrainConfig
from steerclone.training.export import EXPORT_SUFFIXES, ExportError, export_checkpoint, validate_export_target
from steerclone.training.progress import History
from steerclone.training.user_model import USER_MODEL_PREFIX
from steerclone.utils.errors import UserError
from steerclone.utils.files import validate_output_file

logger = logging.getLogger(__name__)

EXPORT_FRAME_COUNT = 16


@dataclass(frozen=True)
class TrainedModel:
    keras_model: Any  #: takes raw RGB frames, and gives steering as its first output
    metadata: dict[str, Any] = field(repr=False)
    attachments: dict[str, Attachment] = field(repr=False)  #: monitors and decoders, by name
    sample_frames: list[Image] = field(repr=False)  #: real frames on which to check an export, if there is data

    def save_checkpoint(self, path: Path | str, *, target: str | None = None) -> None:
        """Write an `.h5`, `.keras`, `.onnx` or `.tflite` file. A different file at `path` is kept as a backup.

        Args:
            path: The output file.
            target: "donkeycar" writes a `.tflite` file that Donkeycar drives with `--type tflite_linear`. Its throttle
                is 0 unless the model was trained with `pedals="throttle"`.

        Raises:
            UserError: The format or the target cannot hold the model, or the model has a layer that needs code to load.
        """
        path = Path(path)
        validate_output_file(path, *EXPORT_SUFFIXES)
        validate_export_target(target, path)
        if path.suffix.lower() == ".h5":
            write_checkpoint(path, self._get_storable_model(), self.metadata, self.attachments)
            return
        with tempfile.TemporaryDirectory() as directory:
            self.save_checkpoint(Path(directory, "model.h5"))
            try:
                export_checkpoint(Path(directory, "model.h5"), path, self.sample_frames, target=target)
            except ExportError as error:  # its message names the temporary file
                raise UserError(f"{error.cause}. Save it as .h5 instead.") from error.__cause__

    def _get_storable_model(self) -> Any:
        """A user's model is rebuilt from stock layers, without its Lambdas' code and its augmentation layers."""
        if not self.metadata.get("recipe", {}).get("net", "").startswith(USER_MODEL_PREFIX):
            return self.keras_model
        try:
            with seed_keras(0):
                return to_keras(from_keras(self.keras_model))
        except InvalidModelError as error:
            raise UserError(
                f"the model {error}. Or save it with keras_model.save(), and drive it as a Python policy."
            ) from None


@dataclass(frozen=True)
class TrainResult(TrainedModel):
    config: TrainConfig  #: resolved
    history: History
    #: (validation_row_count, 2) errors of steering and acceleration. They are measured only for a safety classifier.
    validation_errors: FloatArray | None = field(repr=False)


def embed_recipe(model: TrainedModel, pretrained: Checkpoint | None) -> TrainedModel:
    """Return `model` with the recipe of `pretrained`, if there is one, built into it as stock layers."""
    if not (pretrained and pretrained.preprocessing):
        return model
    graph = update_graph_weights(model.keras_model, pretrained.graph)
    graph, external_recipe = embed_preprocessing(graph, pretrained.preprocessing, model.metadata["frame_shape"])
    if external_recipe:
        logger.info(
            f"Stock layers cannot express {external_recipe}, so it is stored in the file for steerclone to apply."
        )
    with seed_keras(0):  # the initial weights are discarded, but creating them would advance the caller's generator
        return replace(model, keras_model=to_keras(graph), metadata=model.metadata | {"preprocessing": external_recipe})


def read_export_frames(dataset: Dataset | None) -> list[Image]:
    return list(dataset.read_sample_frames(dataset.training_rows, EXPORT_FRAME_COUNT)) if dataset else []


def calibrate_novelty_detector(dataset: Dataset, pretrained: Checkpoint | None) -> Attachment:
    """Return a detector for which `dataset`, and whatever `pretrained` was trained on, is in distribution."""
    training_frames = dataset.read_sample_frames(dataset.training_rows, novelty.REFERENCE_FRAME_COUNT)
    validation_frames = dataset.read_sample_frames(dataset.validation_rows, novelty.REFERENCE_FRAME_COUNT)
    previous = pretrained.attachments.get("novelty") if pretrained else None
    return novelty.calibrate_detector(training_frames, validation_frames, previous, dataset.rig.camera)
