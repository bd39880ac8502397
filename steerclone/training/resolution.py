"""The settings that depend on the data, and the checks that the data can train what the config asks for."""

import logging
import math
from dataclasses import fields, replace
from pathlib import Path

import numpy as np

from steerclone.datasets.dataset import Dataset
from steerclone.datasets.labels import compute_peak_curvature
from steerclone.model_io.checkpoint import read_metadata
from steerclone.model_io.shipped import resolve_weights_alias
from steerclone.models.conditional import require_commands
from steerclone.models.config import read_model_config
from steerclone.models.interfaces import ConstantLabelsError
from steerclone.models.registry import BACKBONES
from steerclone.models.steering import has_trained_steering
from steerclone.training.config import (
    DEFAULT_LEARNING_RATE,
    FINE_TUNING_LEARNING_RATE,
    KEPT_STEERING_LEARNING_RATE,
    TrainConfig,
)
from steerclone.training.safety import find_feature_layer
from steerclone.utils.errors import UserError

logger = logging.getLogger(__name__)

SAMPLES_PER_DISPLACED_ROW = 23
MAX_SAMPLES_PER_ROW = 100
GENERALIST_SAMPLES_PER_ROW = 30  # at most, in fine-tuning: it already drives, and only adapts to the data
#: Fitted to two real tracks: the peak curvature of Unity's lake and jungle, and the samples that each needs
REFERENCE_CURVATURES_PER_M = (0.035, 0.1)
REFERENCE_SAMPLE_COUNTS = (36_000, 360_000)
REFERENCE_ROW_COUNT = 10_000
CALIBRATED_SAMPLE_COUNT = 180_000  #: for any other camera: real footage varies more than its curvature shows


def resolve_config(config: TrainConfig, dataset: Dataset) -> TrainConfig:
    """Return `config` with each automatic (None) setting decided.

    Raises:
        UserError: `dataset` was loaded with other settings, or lacks labels that `config` needs.
    """
    if config.epochs == 0:
        raise UserError("epochs=0 trains nothing. To convert a model: python model.py --from MODEL -n 0")
    config.validate_pretrained_methods()
    config.validate_weights()
    if config.keep_steering and not config.pretrained and not find_driving_source(config):
        raise UserError(f"keep_steering needs the weights of a model that drives, and weights is {config.weights!r}.")
    _validate_dataset_options(config, dataset)
    checkpoint = config.pretrained_checkpoint
    config = replace(
        config,
        weights=_resolve_weights(config),
        command=_resolve_command(config, dataset),
        lane_tracking=config.model_config.lane_tracking if config.desire else config.lane_tracking,
        decoders=_resolve_decoders(config, dataset),
        # A new detector would report everything that a pretrained model was trained on as novel.
        novelty=(not checkpoint or "novelty" in checkpoint.attachments) if config.novelty is None else config.novelty,
        safety=_resolve_safety(config, dataset),
        samples_per_epoch=config.samples_per_epoch
        or math.ceil(_select_sample_count(config, dataset) / TrainConfig.epochs),
        learning_rate=config.learning_rate or select_learning_rate(config),
    )
    _validate_labels(config, dataset)
    return config


def estimate_sample_count(dataset: Dataset) -> float:
    """Return the total number of samples that a default training run on `dataset` needs."""
    row_count = len(dataset.training_rows)
    if dataset.labels.displaced.all():  # no row is a near duplicate of its neighbor
        return SAMPLES_PER_DISPLACED_ROW * row_count
    if any(rig.vehicle and not rig.has_unity_camera for rig in dataset.labels.rigs):
        sample_count: float = CALIBRATED_SAMPLE_COUNT
    else:
        curvature_per_m = max(map(compute_peak_curvature, dataset.recordings))
        sample_count = float(np.interp(curvature_per_m, REFERENCE_CURVATURES_PER_M, REFERENCE_SAMPLE_COUNTS))
    size_factor = np.clip(np.sqrt(row_count / REFERENCE_ROW_COUNT), 1, 10)
    return min(sample_count * size_factor, MAX_SAMPLES_PER_ROW * row_count)


def _select_sample_count(config: TrainConfig, dataset: Dataset) -> float:
    sample_count = estimate_sample_count(dataset)
    if config.pretrained and config.net == "generalist":
        return min(sample_count, GENERALIST_SAMPLES_PER_ROW * len(dataset.training_rows))
    return sample_count


def select_learning_rate(config: TrainConfig) -> float:
    """Return the default peak rate, which is lower for weights that a higher one would overwrite."""
    learning_rate = DEFAULT_LEARNING_RATE
    loader = config.pretrained_weights
    if config.keep_steering:
        learning_rate = KEPT_STEERING_LEARNING_RATE
    elif config.pretrained:
        learning_rate = FINE_TUNING_LEARNING_RATE
    elif loader is not None and loader.driving_learning_rate and find_driving_source(config):
        learning_rate = loader.driving_learning_rate
    backbone = BACKBONES.get(config.net)
    if backbone and backbone.max_learning_rate:
        learning_rate = min(learning_rate, backbone.max_learning_rate)
    return learning_rate


def find_driving_source(config: TrainConfig) -> Path | None:
    """Return the file of the backbone's initial weights, if that is a model that was trained to drive."""
    source = _resolve_weights(config)
    loader = config.pretrained_weights
    if source is None or source == "none" or loader is None or loader.shipped_alias is None:
        return None
    path = resolve_weights_alias(source)
    return path if has_trained_steering(read_metadata(path)) else None


def _validate_dataset_options(config: TrainConfig, dataset: Dataset) -> None:
    required = config.dataset_options
    for field in fields(required):
        actual_value = getattr(dataset.options, field.name)
        required_value = getattr(required, field.name)
        if field.compare and actual_value != required_value:
            raise UserError(
                f"the dataset was loaded with {field.name}={actual_value!r}, and this config needs {required_value!r}. "
                "Call load_dataset with the same config."
            )


def _resolve_weights(config: TrainConfig) -> str | None:
    if config.pretrained:
        return config.weights
    if config.weights and Path(config.weights).is_file():
        return str(Path(config.weights).absolute())  # for the run's saved config
    return config.weights or (config.pretrained_weights.default_source if config.pretrained_weights else None)


def _resolve_command(config: TrainConfig, dataset: Dataset) -> str:
    if config.pretrained or config.command is not None or not dataset.signals.command.any():
        return config.model_config.command
    logger.info("The recording has commands, so the model will take them.")
    return BACKBONES.get_entry(config.net).command_mode


def _resolve_decoders(config: TrainConfig, dataset: Dataset) -> bool:
    checkpoint = config.pretrained_checkpoint
    is_possible = read_model_config(checkpoint).decoders if checkpoint else config.has_decodable_backbone
    if config.decoders and not is_possible:
        raise UserError(f"--from keeps the model's own methods, and {config.pretrained} has no decoders.")
    if config.decoders is not None:
        return config.decoders
    if is_possible and not dataset.has_ground_truth:
        logger.info("The model will have no decoders, which need a recording made with simulate.py record --truth.")
    return is_possible and dataset.has_ground_truth


def _resolve_safety(config: TrainConfig, dataset: Dataset) -> bool:
    checkpoint = config.pretrained_checkpoint
    row_count = len(dataset.validation_rows)
    shortage = (
        f"validation_fraction={config.validation_fraction:g} gives {row_count} validation rows; "
        f"the safety classifier needs {config.min_safety_rows}"
    )
    has_enough_rows = row_count >= config.min_safety_rows
    if config.safety and not has_enough_rows:
        raise UserError(f"{shortage}. Add data, raise --validation-fraction, or pass --no-safety.")
    if config.safety and checkpoint:
        find_feature_layer(checkpoint.graph)  # fails now rather than after training
    if config.safety is not None:
        return config.safety

    # A pretrained model's classifier would misread the fine-tuned features, so it is retrained or dropped.
    had_classifier = bool(checkpoint and "safety" in checkpoint.attachments)
    if had_classifier and not has_enough_rows:
        logger.info(f"The new model has no safety alarm: {shortage}.")
    return had_classifier and has_enough_rows


def _validate_labels(config: TrainConfig, dataset: Dataset) -> None:
    model_config = config.model_config
    if not config.trains_steering and len(model_config.create_heads()) == 1:
        raise UserError("--loss none trains only the heads other than the steering, and this model has none.")
    components = [*model_config.create_extra_inputs(), *model_config.create_heads()]
    validators = [component.validate_dataset for component in components if hasattr(component, "validate_dataset")]
    if config.balance == "command":
        validators.append(require_commands)
    for validate in validators:
        try:
            validate(dataset)
        except ConstantLabelsError:
            if not config.pretrained:
                raise
