"""The camera and the vehicle in a model's metadata. A model file is untrusted input, so every value is validated."""

import math
import typing

from steerclone.core.camera import UNITY_CAMERA, CameraModel
from steerclone.core.vehicle_profile import UNITY_VEHICLE, VehicleProfile
from steerclone.model_io.graph import InvalidModelError, Json, Shape
from steerclone.utils.schema import get_keys, read_stored_fields


def read_camera(metadata: Json, frame_shape: Shape) -> CameraModel | None:
    """Return the stored camera. A file with no `camera` key has Unity's, unless its other metadata rules that out.

    Raises:
        InvalidModelError: A value is missing or out of range, or the camera's frame size is not `frame_shape`.
    """
    if "camera" not in metadata:
        is_known = (metadata.get("data") or {}).get("known_camera") is not False
        return UNITY_CAMERA if is_known and frame_shape == UNITY_CAMERA.frame_shape else None
    if metadata["camera"] is None:
        return None
    camera = _parse_record(CameraModel, "camera", metadata["camera"])
    if camera.frame_shape != frame_shape:
        raise InvalidModelError(f"stores a camera for frames of shape {camera.frame_shape}, but takes {frame_shape}")
    if min(camera.focal_x_px, camera.focal_y_px, camera.height_m) <= 0:
        raise InvalidModelError("stores a camera whose focal_x_px, focal_y_px or height_m is not positive")
    margins_px = (camera.left_margin_px, camera.right_margin_px)
    if not 0 < camera.hood_row <= camera.height or min(margins_px) < 0 or sum(margins_px) >= camera.width:
        raise InvalidModelError("stores a camera whose hood_row or margins are outside the frame")
    return camera


def read_vehicle(metadata: Json) -> VehicleProfile | None:
    """Return the stored vehicle of a model that has a camera. With no `camera` key, both are Unity's.

    Raises:
        InvalidModelError: A value is missing or out of range.
    """
    if metadata.get("vehicle") is None:
        return None if "camera" in metadata else UNITY_VEHICLE
    vehicle = _parse_record(VehicleProfile, "vehicle", metadata["vehicle"])
    if vehicle.steering_gain_per_m == 0 or vehicle.width_m <= 0:
        raise InvalidModelError("stores a vehicle whose steering_gain_per_m is 0, or whose width_m is not positive")
    return vehicle


def _parse_record[Record](record_type: type[Record], name: str, stored: object) -> Record:
    if not isinstance(stored, dict):
        raise InvalidModelError(f"stores a {name} that is not a JSON object")
    values = read_stored_fields(record_type, stored)
    field_types = typing.get_type_hints(record_type)
    for field_name, value in values.items():
        expected_type = field_types[field_name]
        is_expected_type = type(value) is expected_type or (expected_type is float and type(value) is int)
        if not is_expected_type or not math.isfinite(value):
            key = get_keys(record_type)[field_name]
            raise InvalidModelError(f"stores {name}.{key} = {value!r:.40}, not a finite {expected_type.__name__}")
    try:
        return record_type(**values)
    except TypeError:
        raise InvalidModelError(f"stores a {name} that lacks a required value") from None
