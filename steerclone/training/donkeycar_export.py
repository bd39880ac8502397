"""Which models Donkeycar can drive, and which of their outputs become its steering and throttle."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from steerclone.core.arrays import FloatArray
from steerclone.model_io import donkeycar
from steerclone.model_io.checkpoint import Checkpoint, wrap_model_errors
from steerclone.model_io.donkeycar import OutputValue
from steerclone.model_io.graph import Json
from steerclone.models.config import ModelConfig, read_model_config
from steerclone.models.registry import HEADS
from steerclone.models.steering import SteeringHead
from steerclone.models.third_party import SteeringColumnHead, find_steering_output
from steerclone.utils.errors import UserError

TARGET_NAME = "donkeycar"
NO_THROTTLE_WARNING = (
    "The model was not trained with --pedals throttle, so its throttle on a Donkeycar is always 0. "
    "Drive in the mode Auto Steer (local_angle), in which you control the throttle."
)


@dataclass(frozen=True)
class DonkeycarControls:
    steering: OutputValue
    throttle: OutputValue | None  #: None gives a throttle of 0

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, outputs: Sequence[FloatArray]) -> DonkeycarControls:
        """Find the controls among `outputs`, which are those for one frame. Raises UserError for steering bins."""
        config = read_model_config(checkpoint)
        if config != ModelConfig():
            has_throttle = config.pedals == "throttle"
            return cls(OutputValue(0), OutputValue(config.output_names.index("pedals")) if has_throttle else None)
        sizes = [output.size for output in outputs]
        if sizes == [1]:
            return cls(OutputValue(0), None)
        if sizes == [1, 1] and _is_linear_pilot(checkpoint):
            return cls(OutputValue(0), OutputValue(1))
        with wrap_model_errors(checkpoint.path):
            steering = find_steering_output(checkpoint.graph.outputs, outputs)
        if not isinstance(steering.head, SteeringColumnHead):
            raise UserError("--target donkeycar needs one steering value, and the model predicts steering bins.")
        return cls(OutputValue(steering.index, steering.head.column, sizes[steering.index]), None)

    def select_outputs(self, outputs: Sequence[FloatArray]) -> list[FloatArray]:
        """Return the (frame_count, 1) steering and throttle to expect for the source's (frame_count, ...) `outputs`."""
        steering = _select_value(outputs, self.steering)
        return [steering, np.zeros_like(steering) if self.throttle is None else _select_value(outputs, self.throttle)]

    def describe_export(self, checkpoint: Checkpoint) -> Json:
        """Return the metadata that overrides that of `checkpoint`, so that steerclone can drive the exported file."""
        return {
            "export_target": TARGET_NAME,
            "frame_shape": checkpoint.input_shape,
            "method": ModelConfig(pedals="none" if self.throttle is None else "throttle").to_metadata(),
            "preprocessing": donkeycar.SCALING_RECIPE,
        }


def validate_donkeycar_config(config: ModelConfig) -> None:
    """Raise UserError if the model takes more than a frame, or if its steering needs decoding in Python."""
    if extra_names := config.input_names[1:]:
        raise UserError(
            f"--target donkeycar gives the model only a frame, and this model also takes {', '.join(extra_names)}. "
            "Train it without the options that add those inputs, and with --pedals throttle."
        )
    for head in config.create_control_heads().values():
        if type(head) not in (SteeringHead, HEADS.get(f"pedals-{config.pedals}")):
            raise UserError(
                f"--target donkeycar runs no steerclone code on the car, and {type(head).__name__} needs it to decode "
                "its output. Train without --mixture, and without any --head that controls the car."
            )


def validate_donkeycar_checkpoint(checkpoint: Checkpoint) -> None:
    """Like `validate_donkeycar_config`, and also require that the model's input is a raw RGB frame."""
    validate_donkeycar_config(read_model_config(checkpoint))
    if checkpoint.preprocessing:
        raise UserError(
            f"--target donkeycar needs stock layers, which cannot express the recipe {checkpoint.preprocessing.text}."
        )
    if checkpoint.input_shape[2:] != (3,):
        raise UserError(
            f"--target donkeycar needs a model that takes RGB frames, not one of shape {checkpoint.input_shape}. "
            "Give its preprocessing with --recipe."
        )
    has_scaling = any(layer.class_name == "Rescaling" for layer in checkpoint.graph.layers)
    if _is_linear_pilot(checkpoint) and not has_scaling:
        raise UserError(
            "the model has the output names of Donkeycar's linear pilot, which takes values from 0 to 1. "
            f"Add --recipe {donkeycar.SCALING_RECIPE}, or --recipe scale:1 if it takes values from 0 to 255."
        )


def _is_linear_pilot(checkpoint: Checkpoint) -> bool:
    """Whether Donkeycar trained the model. Fine-tuning trains only the steering, which invalidates the throttle."""
    return tuple(checkpoint.graph.outputs) == donkeycar.OUTPUT_NAMES and "history" not in checkpoint.metadata


def _select_value(outputs: Sequence[FloatArray], value: OutputValue) -> FloatArray:
    return outputs[value.output_index].reshape(-1, value.output_size)[:, [value.column]].clip(-1, 1)
