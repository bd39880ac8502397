"""Connects a dataset, a network and the training loop."""

import functools
import hashlib
import json
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from steerclone.backend import seed_keras
from steerclone.core.arrays import FloatArray, Tensor
from steerclone.core.warp import InputCrop
from steerclone.datasets.dataset import Dataset
from steerclone.datasets.sampler import CENTER_FRAME, Augmenter, ImageSource, Sampler
from steerclone.model_io.attachments import Attachment
from steerclone.model_io.checkpoint import read_checkpoint
from steerclone.model_io.graph import InvalidModelError, ModelGraph, extract_subgraph
from steerclone.model_io.keras_bridge import from_keras, to_keras, unwrap_singleton
from steerclone.models import recurrent
from steerclone.models.build import Network, PreprocessingLayers, build_network, get_layer_suffix
from steerclone.models.encoder import get_encoder_layers
from steerclone.models.interfaces import BuildHeadLayers, DetachedHead, Head
from steerclone.models.steering import SteeringHead
from steerclone.models.third_party import CategoricalSteeringHead, SteeringColumnHead
from steerclone.models.weight_transfer import copy_steering_weights
from steerclone.training import safety
from steerclone.training.config import TrainConfig
from steerclone.training.input_range import load_pretrained_policy
from steerclone.training.loop import Callback, fit_model
from steerclone.training.objective import Objective
from steerclone.training.pretrained import report_rig_differences, restore_network
from steerclone.training.progress import History, ProgressFile
from steerclone.training.resolution import find_driving_source
from steerclone.training.result import (
    TrainedModel,
    TrainResult,
    calibrate_novelty_detector,
    embed_recipe,
    read_export_frames,
)
from steerclone.training.user_model import USER_MODEL_PREFIX, create_user_network
from steerclone.utils.errors import UserError

type AugmenterFactory = Callable[[TrainConfig, InputCrop], Augmenter]


@dataclass(frozen=True)
class TrainingFunctions:
    """The parts of training that the flat scripts define."""

    preprocessing: PreprocessingLayers
    build_head_layers: BuildHeadLayers
    create_augmenter: AugmenterFactory
    compute_steering_loss: Callable[[Tensor], Tensor]  #: from each sample's error


class Trainer:
    """Call `fit`, and then `build_result`."""

    def __init__(
        self, dataset: Dataset, config: TrainConfig, functions: TrainingFunctions, keras_model: Any = None
    ) -> None:
        """Build the network, restore the pretrained one, or use `keras_model`. `config` must be resolved."""
        self._user_network = None
        if keras_model is not None:
            with seed_keras(config.seed):
                self._user_network = create_user_network(keras_model, config, dataset.frames.frame_shape)
        self._config = config
        self._model_config = config.model_config
        self._checkpoint = config.pretrained_checkpoint
        self._functions = functions
        self._frame_shape = dataset.frames.frame_shape

        self._crop = None if self._user_network else config.select_crop(dataset)
        self._dataset = dataset.decode_frames(self._crop.downscale if self._crop else 1)
        self._preprocess_image = None
        self._third_party_steering: tuple[int, Head] | None = None  # an output's index, and the head that decodes it
        if self._checkpoint:
            policy = load_pretrained_policy(self._checkpoint, dataset)
            report_rig_differences(self._checkpoint, dataset.rig)
            self._preprocess_image = policy.preprocess_frame if self._checkpoint.preprocessing else None
            if isinstance(policy.steering_head, SteeringColumnHead | CategoricalSteeringHead):
                self._third_party_steering = policy.steering_output_index, policy.steering_head
                if config.safety:
                    raise UserError(f"--safety needs a model whose only output is the steering, unlike {policy.path}.")

        self._image_sources = CENTER_FRAME | {
            image_input.name: ImageSource(image_input.camera, image_input.is_previous)
            for image_input in self._model_config.create_image_inputs()
        }
        # The sampler warps directly into the crop, so training starts after these layers.
        self._resize_layers = [f"shrink{get_layer_suffix(name)}" for name in self._image_sources] if self._crop else []
        self._network = self._create_network()

    def fit(
        self,
        optimizer: Any,
        callbacks: Sequence[Callback] = (),
        stop_event: threading.Event | None = None,
        checkpoint_path: Path | str | None = None,
    ) -> History:
        """Train the network, and leave it with the weights of its best epoch, even if `stop_event` ends it early."""
        from steerclone.backend import keras

        config = self._config
        # First, because Keras cannot serialize a model with several inputs once a part of it is another model.
        progress_file = self._create_progress_file(Path(checkpoint_path)) if checkpoint_path else None
        model = self._network.model
        if config.freeze_encoder:
            for layer in get_encoder_layers(model.layers):
                layer.trainable = False
        inputs = [model.get_layer(name).output for name in self._resize_layers]
        inputs += model.inputs[len(inputs) :]
        outputs = model.outputs[: len(self._network.heads)]
        heads = list(self._network.heads)
        if self._third_party_steering:  # its other outputs are not trained
            output_index, heads[0] = self._third_party_steering
            outputs = [model.outputs[output_index]]
        if isinstance(heads[0], SteeringHead):
            heads[0] = heads[0].copy_with_loss(self._functions.compute_steering_loss)
        objective = Objective(self._network.vector_inputs, heads)
        training_model = keras.Model(unwrap_singleton(inputs), unwrap_singleton(outputs))
        sequence_length = 1
        if self._model_config.recurrent:
            training_model = recurrent.unroll_model(training_model)
            sequence_length = recurrent.SEQUENCE_LENGTH
        sampler = self._create_sampler(self._dataset, config, sequence_length)
        return fit_model(
            training_model,
            optimizer,
            objective.compute_loss,
            lambda step: objective.make_batch(sampler.sample_batch(step, config.batch_size)),
            config.schedule,
            iter_validation_batches=lambda: map(
                objective.make_batch, sampler.iter_validation_batches(config.batch_size)
            ),
            callbacks=callbacks,
            stop_event=stop_event,
            progress_file=progress_file,
            sequence_length=sequence_length,
        )

    def build_result(self, history: History) -> TrainResult:
        """Remove what only training needs, fit the monitors, and return the model that drives."""
        model, attachments = self._remove_detached_heads()
        if self._config.novelty:
            attachments["novelty"] = calibrate_novelty_detector(self._dataset, self._checkpoint)
        validation_errors = None
        if self._config.safety and not history.interrupted:
            attachments["safety"], validation_errors = self._train_safety_classifier(from_keras(model))
        sample_frames = read_export_frames(self._dataset)
        exported = TrainedModel(model, self._make_metadata(history), attachments, sample_frames)
        exported = embed_recipe(exported, self._checkpoint)
        return TrainResult(
            exported.keras_model,
            exported.metadata,
            attachments,
            sample_frames,
            self._config,
            history,
            validation_errors,
        )

    def _create_progress_file(self, path: Path) -> ProgressFile:
        settings = self._config.to_metadata() | self._model_config.to_metadata()
        fingerprints = {
            "data": self._dataset.compute_fingerprint(),
            "settings": json.dumps(settings),
            "network": _compute_layer_fingerprint(self._network.model),
        }
        return ProgressFile(path, fingerprints)

    def _create_network(self) -> Network:
        config = self._config
        if self._user_network:
            return self._user_network
        if self._checkpoint:
            return restore_network(self._checkpoint, self._model_config, config.seed)
        assert self._crop is not None
        steering_source = find_driving_source(config) if config.keep_steering else None
        with seed_keras(config.seed):
            network = build_network(
                config.net,
                self._model_config,
                self._functions.preprocessing,
                self._functions.build_head_layers,
                crop=self._crop,
                frame_shape=self._frame_shape,
                dropout=config.dropout,
                weights=None if config.weights == "none" else config.weights,
                keeps_steering=steering_source is not None,
            )
        if steering_source:
            copy_steering_weights(network.model, read_checkpoint(steering_source).graph)
        return network

    def _create_sampler(self, dataset: Dataset, config: TrainConfig, sequence_length: int = 1) -> Sampler:
        crop = self._crop or InputCrop.from_frame_shape(self._frame_shape)
        return Sampler(
            dataset,
            crop,
            self._functions.create_augmenter(config, crop),
            config.seed,
            image_sources=self._image_sources,
            preprocess_image=self._preprocess_image,
            ground_truth_period=config.ground_truth_period,
            sequence_length=sequence_length,
        )

    def _remove_detached_heads(self) -> tuple[Any, dict[str, Attachment]]:
        # Keras cannot save a model with several inputs once a part of its graph has been made into another model.
        network = self._create_network()
        network.model.set_weights(self._network.model.get_weights())
        if not any(isinstance(head, DetachedHead) for head in network.heads):
            return network.model, {}

        graph = from_keras(network.model)
        driving_outputs = []
        attachments = {}
        for head, output_name in zip(network.heads, graph.outputs, strict=True):
            if not isinstance(head, DetachedHead):
                driving_outputs.append(output_name)
            elif attachment := head.extract_attachment(network.model, output_name):
                attachments[head.name] = attachment
        with seed_keras(self._config.seed):
            return to_keras(extract_subgraph(graph, network.driving_inputs, driving_outputs)), attachments

    def _train_safety_classifier(self, graph: ModelGraph) -> tuple[Attachment, FloatArray]:
        """Return the classifier, and the model's errors on the recorded validation frames."""
        inputs = dict.fromkeys(self._resize_layers, self._crop.shape) if self._crop else {}
        vector_inputs = dict(list(graph.inputs.items())[len(inputs) :])
        outputs = graph.outputs[: len(self._model_config.output_names)]
        measure_errors = functools.partial(
            safety.measure_errors, extract_subgraph(graph, {**inputs, **vector_inputs}, outputs), self._model_config
        )
        config = replace(self._config, mirror=None, decoders=False)
        recorded_sampler = self._create_sampler(self._dataset, replace(config, augment="none"))
        shifted_sampler = self._create_sampler(self._dataset.select_validation_set(), replace(config, augment="full"))
        recorded = measure_errors(recorded_sampler.iter_validation_batches(config.batch_size))
        shifted = measure_errors(safety.iter_shifted_batches(shifted_sampler))
        previous = self._checkpoint.attachments.get("safety") if self._checkpoint else None
        return safety.train_classifier(recorded, shifted, previous, config.seed), recorded.errors

    def _make_metadata(self, history: History) -> dict[str, Any]:
        metadata: dict[str, Any] = {
            "frame_shape": self._frame_shape,
            "recipe": self._config.to_metadata(),
            "method": self._model_config.to_metadata(),
            "data": self._dataset.to_metadata(),
            "history": history.to_metadata(),
            **self._dataset.rig.to_metadata(),
        }
        if self._user_network:
            metadata["recipe"]["net"] = USER_MODEL_PREFIX + self._network.model.name
        if self._checkpoint:
            file_name = self._checkpoint.path.name
            metadata["recipe"]["net"] = self._checkpoint.metadata.get("recipe", {}).get("net", file_name)
            metadata["started_from"] = {"file": file_name, "data": self._checkpoint.metadata.get("data")}
        return metadata


def _compute_layer_fingerprint(model: Any) -> str:
    """Return a digest of the layers' types and arguments. Their names are omitted, because Keras numbers them."""
    try:
        layers = [(layer.class_name, layer.config | {"name": None}) for layer in from_keras(model).layers]
    except InvalidModelError:  # a user's custom layer
        layers = [(type(layer).__name__, {}) for layer in model.layers]
    return hashlib.sha256(json.dumps(layers, sort_keys=True, default=str).encode()).hexdigest()
