"""Opening any supported file as a policy."""

from pathlib import Path

from steerclone.core.control import MAX_TORCS_SPEED_MPH
from steerclone.core.geometry import FRAME_SHAPE
from steerclone.model_io.graph import Shape
from steerclone.model_io.shipped import resolve_model_alias
from steerclone.policies.exported.checkpoint import read_model_file
from steerclone.policies.neural import NeuralPolicy
from steerclone.policies.python import PythonPolicy
from steerclone.policies.python_files import parse_python_reference
from steerclone.utils.errors import UserError
from steerclone.utils.numbers import validate_number


def load_policy(
    path: Path | str, *, speed_mph: float | None = None, recipe: str | None = None, frame_shape: Shape | None = None
) -> NeuralPolicy | PythonPolicy:
    """Open a model file or a Python file as a policy. Common layers need no TensorFlow.

    Args:
        path: A Keras file of any version, an `.onnx` or `.tflite` file, or `FILE.py:NAME`, which runs that file.
            "pretrained" is the shipped generalist.
        speed_mph: The speed to hold, as `drive.py --speed`.
        recipe: A third-party model's preprocessing, as `--recipe`.
        frame_shape: The (height, width, 3) of the camera's frames. The default is that of the camera that the model
            was made for, or the simulator's if the file does not say.

    Raises:
        UserError: The file cannot be read, or the policy cannot drive.
    """
    if speed_mph is not None:
        validate_number("speed_mph", speed_mph, float, 1, MAX_TORCS_SPEED_MPH)
    path = resolve_model_alias(path)
    if parse_python_reference(path):
        if recipe is not None:
            raise UserError(f"a recipe applies only to a model file, and {path} preprocesses its own frames.")
        return PythonPolicy(path, speed_mph, frame_shape or FRAME_SHAPE)
    checkpoint = read_model_file(path, recipe)
    return NeuralPolicy(checkpoint, speed_mph, frame_shape or checkpoint.frame_shape)
