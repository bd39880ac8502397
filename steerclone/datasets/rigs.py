"""The cameras and the vehicles of the recordings in a dataset."""

from collections.abc import Sequence

from steerclone.core.geometry import FRAME_SHAPE
from steerclone.core.rig import Rig
from steerclone.datasets.recording import Recording
from steerclone.utils.errors import UserError


def has_unity_camera(recording: Recording) -> bool:
    """Whether `recording.camera` is the preset. Frames of another size are not calibrated to find that out."""
    return recording.frame_shape == FRAME_SHAPE and Rig.from_recording(recording).has_unity_camera


def find_largest_recording(recordings: Sequence[Recording]) -> Recording:
    """Return the recording whose camera and vehicle a model is trained for."""
    return max(recordings, key=lambda recording: len(recording.table))


def validate_steering_signs(recordings: Sequence[Recording]) -> None:
    """Raise UserError if positive steering turns left in one recording and right in another."""
    names = {recording.vehicle.steering_gain_per_m > 0: recording.name for recording in recordings if recording.vehicle}
    if len(names) > 1:
        raise UserError(
            f"{names[True]} and {names[False]} cannot be trained on together: positive steering turns right in the "
            "first and left in the second. If a calibration is wrong, correct it in that recording's camera.toml."
        )
