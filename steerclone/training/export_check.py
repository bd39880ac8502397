"""Measure how far an exported model's outputs are from those of its source."""

from collections.abc import Sequence

import cv2
import numpy as np

from steerclone.core.arrays import FloatArray, Image, InputArray
from steerclone.core.control import DEFAULT_SPEED_MPH, MAX_SPEED_MPH
from steerclone.core.types import HISTORY_DELAY_S, Command, Observation
from steerclone.model_io.checkpoint import Checkpoint
from steerclone.model_io.graph import Shape
from steerclone.model_io.runtime import PredictFunction
from steerclone.models.config import read_model_config
from steerclone.models.decoding import decode_outputs
from steerclone.models.interfaces import PolicyState

RENDERED_FRAME_COUNT = 8
_RENDERED_STEP_COUNT = 10  # between frames, so that they differ


def render_frames() -> list[Image]:
    """Return RENDERED_FRAME_COUNT frames of the expert's drive in the built-in simulator."""
    from steerclone.worlds.expert import ExpertPolicy
    from steerclone.worlds.factory import make_env

    environment = make_env()
    observation = environment.reset()
    expert = ExpertPolicy(environment, DEFAULT_SPEED_MPH)
    frames = []
    for _ in range(RENDERED_FRAME_COUNT):
        for _ in range(_RENDERED_STEP_COUNT):
            observation, _ = environment.step(expert.select_action(observation))
        frames.append(observation.frame.copy())
    return frames


def make_observations(frames: Sequence[Image], frame_shape: Shape) -> list[Observation]:
    """Return an episode of `frames`, resized to `frame_shape`, in which the speed, command and turn signal vary."""
    commands = list(Command)
    speeds_mph = np.linspace(MAX_SPEED_MPH, 0, len(frames)).tolist()
    return [
        Observation(
            _resize_frame(frame, frame_shape),
            speeds_mph[index],
            index * HISTORY_DELAY_S,
            commands[index % len(commands)],
            turn_signal=int(index > 0),
        )
        for index, frame in enumerate(frames)
    ]


def _resize_frame(frame: Image, shape: Shape) -> Image:
    """A third-party model that is exported with no recipe may take an image of another size, or one channel."""
    height, width, *channels = shape
    if frame.shape[:2] != (height, width):
        frame = cv2.resize(frame, (width, height), interpolation=cv2.INTER_AREA)
    return frame if channels == [3] else cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY).reshape(shape)


def predict_episode(
    predict: PredictFunction, checkpoint: Checkpoint, observations: Sequence[Observation]
) -> list[FloatArray]:
    """Run `predict`, a compiled form of `checkpoint`, as a policy does: any state comes from its own earlier outputs.

    Returns:
        A (frame_count, ...) array for each output.
    """
    config = read_model_config(checkpoint)
    extra_inputs = config.create_extra_inputs()
    control_heads = config.create_control_heads()
    preprocessing = checkpoint.preprocessing
    state = PolicyState()
    outputs_by_frame = []
    for observation in observations:
        frame: InputArray = observation.frame
        if preprocessing:
            frame = preprocessing(observation.frame).reshape(checkpoint.input_shape)
        state.speed_mph = observation.speed_mph
        state.inputs = [frame, *(component.encode_observation(observation, state) for component in extra_inputs)]
        outputs = predict(*state.inputs)
        if extra_inputs:  # a head may store what an input needs for the next frame
            decode_outputs(control_heads, outputs, state)
        outputs_by_frame.append(outputs)
    return [np.stack(values) for values in zip(*outputs_by_frame, strict=True)]


def compute_max_difference(actual: FloatArray, expected: FloatArray) -> float:
    """Return the largest difference, or infinity if the shapes differ or a value is not finite.

    It is absolute in the range of the steering, [-1, 1], and relative outside it, where float32 has fewer decimals.
    """
    if actual.shape != expected.shape or not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return np.inf
    return float(np.max(np.abs(actual - expected) / np.maximum(np.abs(expected), 1)))
