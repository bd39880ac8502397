"""A model file as a policy."""

import itertools
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from steerclone.core.arrays import FloatArray, Image, InputArray, Tensor
from steerclone.core.control import DEFAULT_SPEED_MPH, MAX_SPEED_MPH, SpeedController
from steerclone.core.geometry import FRAME_SHAPE
from steerclone.core.types import Observation, Prediction
from steerclone.model_io.attachments import Attachment, merge_attachments
from steerclone.model_io.checkpoint import Checkpoint, wrap_model_errors
from steerclone.model_io.graph import InvalidModelError, Shape
from steerclone.model_io.preprocessing import list_candidate_recipes
from steerclone.model_io.runtime import PredictFunction, compile_graph
from steerclone.models.config import read_model_config
from steerclone.models.decoding import compute_steering_tensor, decode_outputs
from steerclone.models.interfaces import ControlHead, PolicyState
from steerclone.models.steering import SteeringHead, has_trained_steering
from steerclone.models.third_party import find_steering_output
from steerclone.policies.alarms import MonitorSet
from steerclone.policies.base import NOMINAL_SPEED_MPH, DrivingPolicy, NonFiniteOutputError, measure_call_time_s
from steerclone.policies.exported.checkpoint import ExportedCheckpoint, read_model_file
from steerclone.policies.monitors import get_monitor_attachments
from steerclone.utils.errors import UserError
from steerclone.utils.logs import log_once
from steerclone.utils.numbers import validate_number

_SCALING_LAYERS = ("Rescaling", "BatchNormalization", "Normalization")
_MONITORS_KEY = "monitors"


class MissingPreprocessingError(UserError):
    """The model does not take raw frames, and no recipe says how to prepare them."""

    def __init__(self, checkpoint: Checkpoint, frame_shape: Shape) -> None:
        self.checkpoint = checkpoint
        self.candidates = _list_candidate_recipes(checkpoint)
        self.cause = (
            f"{checkpoint.path} takes input of shape {checkpoint.input_shape}, but the camera gives {frame_shape}. "
            f"Give its author's preprocessing with --recipe or in {checkpoint.path.with_suffix('.recipe').name}"
        )
        super().__init__(f"{self.cause}. Likely recipes: {'; '.join(self.candidates[:4])}.")

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return UserError, (str(self),)  # only the message leaves a worker process


def _list_candidate_recipes(checkpoint: Checkpoint) -> list[str]:
    shape = checkpoint.input_shape
    if not isinstance(checkpoint, ExportedCheckpoint):
        return list_candidate_recipes(shape, has_rescaling=checkpoint.graph.layers[0].class_name in _SCALING_LAYERS)
    unscaled_recipes = list_candidate_recipes(shape, has_rescaling=True)
    if checkpoint.file.inputs[0].dtype.kind != "f":
        return unscaled_recipes
    # An exported graph may or may not scale its input.
    pairs = itertools.zip_longest(list_candidate_recipes(shape, has_rescaling=False), unscaled_recipes)
    return [recipe for pair in pairs for recipe in pair if recipe]


def _has_softmax(checkpoint: Checkpoint) -> bool:
    if isinstance(checkpoint, ExportedCheckpoint):
        return checkpoint.file.has_softmax
    return any(
        layer.class_name == "Softmax" or layer.config.get("activation") == "softmax"
        for layer in checkpoint.graph.layers
    )


class NeuralPolicy(DrivingPolicy):
    """Steers exactly as the model predicts, and holds a constant speed unless the model controls the throttle.

    The model is a Keras, ONNX or TFLite file. Only a Keras file has layers, and so saliency, monitors and gradients.

    Attributes:
        steering_output_index: The index of the output that holds the steering. It is 0 unless a third party built
            the network.
        steering_head: Decodes that output, and computes its loss for fine-tuning.
        notes: The assumptions made about a third-party model, or why the model will not drive. They are also logged.
    """

    def __init__(
        self, checkpoint: Checkpoint, speed_mph: float | None = None, frame_shape: Shape = FRAME_SHAPE
    ) -> None:
        """Compile the model and run it once.

        Args:
            speed_mph: The speed to hold (default: the lower of 20 and the training data's median). For a model that
                controls the throttle it is a limit (default: 30).
            frame_shape: That of the camera's frames.

        Raises:
            UserError: The model cannot drive from such frames.
        """
        self.checkpoint = checkpoint
        self.path = checkpoint.path
        self.frame_shape = frame_shape
        self._requested_speed_mph = speed_mph
        self.config = read_model_config(checkpoint)
        self.monitor_attachments = get_monitor_attachments(checkpoint.attachments)
        self.controls_throttle = self.config.pedals != "none"
        self.needs_side_cameras = self.config.sides
        self.accepts_commands = self.config.command != "none"
        self.accepts_turn_signals = self.config.desire
        self._extra_inputs = self.config.create_extra_inputs()
        self._control_heads = self.config.create_control_heads()
        self.steering_output_index = 0
        self.notes: list[str] = []
        self._sampling_rng: np.random.Generator | None = None
        with wrap_model_errors(checkpoint.path):
            self._validate_inputs()
            self._predict = self._compile_model()
            self._warm_up()
            self._state = self.create_state()
            training_speed_mph = float(checkpoint.metadata.get("data", {}).get("median_speed_mph") or math.inf)
            if not has_trained_steering(checkpoint.metadata):
                self.notes.append(f"{self.path} was not trained to steer. It can only initialize another model.")
        if checkpoint.camera and checkpoint.camera.is_height_assumed:  # its speeds are not real mph
            training_speed_mph = math.inf
        if isinstance(checkpoint, ExportedCheckpoint) and checkpoint.may_need_scaling:
            self.notes.append(
                f"{self.path} is given RGB values from 0 to 255. If it was trained on values from 0 to 1, as "
                "PyTorch models usually are, add --recipe scale:255."
            )
        for note in self.notes:
            log_once(note)

        self.cruise_speed_mph = speed_mph or min(DEFAULT_SPEED_MPH, training_speed_mph)
        if self.config.pedals == "none":
            self.speed_controller = SpeedController(self.cruise_speed_mph)
        else:
            self.speed_controller = SpeedController(speed_mph or MAX_SPEED_MPH)

    @property
    def steering_head(self) -> ControlHead:
        return self._control_heads[self.steering_output_index]

    def __reduce__(self) -> tuple[type, tuple[Checkpoint, float | None, Shape], dict[str, object]]:
        """A compiled graph cannot be pickled, so a copy in a worker process compiles its own."""
        arguments = (self.checkpoint, self._requested_speed_mph, self.frame_shape)
        return type(self), arguments, {"_sampling_rng": self._sampling_rng}

    @classmethod
    def from_file(cls, path: Path, speed_mph: float | None = None, recipe: str | None = None) -> NeuralPolicy:
        return cls(read_model_file(path, recipe), speed_mph)

    def create_state(self, monitors: Mapping[str, Attachment] | None = None) -> PolicyState:
        """Return the state for a new episode, with `monitors` in place of the model's own if they are given."""
        return PolicyState(
            memory={_MONITORS_KEY: MonitorSet(self.monitor_attachments if monitors is None else monitors)},
            rng=self._sampling_rng,
        )

    def enable_sampling(self, seed: int) -> None:
        """Take a random arm at each fork, from the next episode on. Raises UserError unless the model is a mixture."""
        if not self.config.mixture:
            raise UserError(f"{self.path} predicts one steering value, so it cannot be sampled. Train with --mixture.")
        self._sampling_rng = np.random.default_rng(validate_number("seed", seed, int, 0, 2**32 - 1))

    def compute_prediction(self, observation: Observation, state: PolicyState) -> Prediction:
        """Run the model on the next observation of an episode. Raises NonFiniteOutputError."""
        state.speed_mph = observation.speed_mph
        state.inputs = self.encode_observation(observation, state)
        outputs = self._predict(*state.inputs)
        prediction = decode_outputs(self._control_heads, outputs, state)
        total = prediction.steering + (prediction.acceleration or 0.0)
        if not math.isfinite(total):
            raise NonFiniteOutputError(f"the model's output is {total}")
        prediction.steering = min(max(prediction.steering, -1.0), 1.0)
        prediction.alarms = state.memory[_MONITORS_KEY].update_alarms(outputs, observation)
        return prediction

    def encode_observation(self, observation: Observation, state: PolicyState) -> list[InputArray]:
        """Return the network's inputs, without a batch axis. The first is the frame."""
        extra_inputs = [component.encode_observation(observation, state) for component in self._extra_inputs]
        return [self.preprocess_frame(observation.frame), *extra_inputs]

    def encode_frame(self, frame: Image) -> list[InputArray]:
        """Return the network's inputs for a single frame, at the nominal speed and with no command."""
        return self.encode_observation(Observation(frame, NOMINAL_SPEED_MPH, 0.0), PolicyState())

    def preprocess_frame(self, frame: Image) -> InputArray:
        """Apply the model's recipe, if it has one."""
        preprocessing = self.checkpoint.preprocessing
        return preprocessing(frame).reshape(self.checkpoint.input_shape) if preprocessing else frame

    def compute_steering_tensor(self, output: Tensor) -> Tensor:
        """Return the (batch,) steering for a batch of the steering output, as differentiable operations."""
        return compute_steering_tensor(self.steering_head, output)

    def measure_inference_time_s(self) -> float:
        return measure_call_time_s(lambda: self._predict(*self.encode_frame(np.zeros(self.frame_shape, np.uint8))))

    def _validate_inputs(self) -> None:
        checkpoint = self.checkpoint
        if "autoencoder" in checkpoint.metadata:
            raise InvalidModelError(
                "is an autoencoder, which does not drive. Use it with `python autoencoder.py sample`"
            )
        shapes = list(checkpoint.graph.inputs.values())
        is_image = len(shapes[0]) in (2, 3) and shapes[0][2:] in ((), (1,), (3,))
        if not is_image or len(shapes) != 1 + len(self._extra_inputs):
            raise InvalidModelError(f"takes input of shape {' and '.join(map(str, shapes))}, which is not one image")
        if checkpoint.metadata and checkpoint.frame_shape != self.frame_shape:
            raise InvalidModelError(
                f"was made for frames of shape {checkpoint.frame_shape}, but this camera gives {self.frame_shape}"
            )

        if checkpoint.preprocessing is None:
            if checkpoint.input_shape != self.frame_shape:
                raise MissingPreprocessingError(checkpoint, self.frame_shape)
            return
        recipe_shape = checkpoint.preprocessing.compute_output_shape(self.frame_shape)
        if recipe_shape != (*checkpoint.input_shape, 1)[:3]:
            raise InvalidModelError(
                f"takes input of shape {checkpoint.input_shape}, "
                f"but the recipe {checkpoint.preprocessing.text} gives {recipe_shape}"
            )

    def _compile_model(self) -> PredictFunction:
        graph = self.checkpoint.graph
        try:
            if isinstance(self.checkpoint, ExportedCheckpoint):
                return self.checkpoint.compile_model()
            return compile_graph(merge_attachments(graph, self.monitor_attachments))
        except InvalidModelError as error:
            if graph.has_input_shape:
                raise
            raise InvalidModelError(
                f"does not say what size of input it takes, and with the camera's it {error}"
            ) from None

    def _warm_up(self) -> None:
        """Run a black frame, so that a broken model or monitor fails now and not in the middle of an episode."""
        frame = np.zeros(self.frame_shape, np.uint8)
        outputs = self._predict(*self.encode_frame(frame))
        if self.config.output_names == ["steering"] and type(self.steering_head) is SteeringHead:
            self._select_steering_output(outputs[: len(self.checkpoint.graph.outputs)])
        MonitorSet(self.monitor_attachments).update_alarms(outputs, Observation(frame, 0.0, 0.0))

    def _select_steering_output(self, outputs: list[FloatArray]) -> None:
        # In an export for Donkeycar, the steering is always the first output.
        if len(outputs) == outputs[0].size == 1 or self.checkpoint.metadata.get("export_target"):
            return
        steering = find_steering_output(
            self.checkpoint.graph.outputs, outputs, has_softmax=_has_softmax(self.checkpoint)
        )
        self.steering_output_index = steering.index
        self._control_heads = {steering.index: steering.head}
        self.notes.append(f"{self.path} {steering.description}")
