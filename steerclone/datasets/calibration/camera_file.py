"""The camera file: TOML values that calibration takes as known. Whatever the file omits is still measured."""

import difflib
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from steerclone.core.camera import CameraModel
from steerclone.core.vehicle_profile import UNITY_VEHICLE, VehicleProfile
from steerclone.datasets.toml_files import read_toml
from steerclone.utils.errors import UserError
from steerclone.utils.numbers import validate_number
from steerclone.utils.schema import to_stored

FORMAT = 1
MAX_WIDTH_HEIGHTS = 10  #: a wider car is in other units than its camera


class _Setting(NamedTuple):
    minimum: float
    maximum: float
    comment: str


_MAX_PX = 100_000
_FRAME_SETTINGS = {
    "frame_width": _Setting(1, _MAX_PX, "pixel values below are for frames of this size"),
    "frame_height": _Setting(1, _MAX_PX, ""),
}
_CAMERA_SETTINGS = {
    "focal_x_px": _Setting(5, _MAX_PX, ""),
    "focal_y_px": _Setting(5, _MAX_PX, "equal to focal_x_px unless the frames are stretched"),
    "principal_column": _Setting(-_MAX_PX, _MAX_PX, ""),
    "principal_row": _Setting(-_MAX_PX, _MAX_PX, ""),
    "distortion": _Setting(-1.5, 0.5, "division model: 0 is a pinhole, and -0.33 a fisheye"),
    "vanishing_column": _Setting(-_MAX_PX, _MAX_PX, "of the direction in which the car drives"),
    "horizon_row": _Setting(-_MAX_PX, _MAX_PX, "from the top"),
    "roll_deg": _Setting(-45, 45, "clockwise"),
    "height_m": _Setting(0.01, 10, "of the lens above the ground"),
    "hood_row": _Setting(1, _MAX_PX, "the first row that shows the car"),
    "left_margin_px": _Setting(0, _MAX_PX, "columns that do not show the scene"),
    "right_margin_px": _Setting(0, _MAX_PX, ""),
}
_VEHICLE_SETTINGS = {
    "steering_gain_per_m": _Setting(-100, 100, "curvature for each unit of steering; negative if positive turns left"),
    "steering_trim": _Setting(-0.9, 0.9, "the steering that drives straight"),
    "steering_lag_s": _Setting(-2, 2, "from the logged steering to its effect"),
    "understeer_s2_per_m2": _Setting(0, 1, "curvature falls by 1 + this * speed²"),
    "width_m": _Setting(0.02, 4, "of the car; it scales augmentation and the thresholds of replay"),
    "camera_ahead_m": _Setting(-10, 10, "from the rear axle"),
}
_SETTINGS = _FRAME_SETTINGS | _CAMERA_SETTINGS | _VEHICLE_SETTINGS
_HORIZONTAL_NAMES = ("focal_x_px", "principal_column", "vanishing_column", "left_margin_px", "right_margin_px")
_VERTICAL_NAMES = ("focal_y_px", "principal_row", "horizon_row", "hood_row")
_PIXEL_CENTER_NAMES = ("principal_column", "vanishing_column", "principal_row", "horizon_row")


@dataclass(frozen=True)
class KnownValues:
    """The contents of a camera file, by key, with pixel values for the recording's frames."""

    camera: dict[str, float] = field(default_factory=dict)
    vehicle: dict[str, float] = field(default_factory=dict)
    is_unity: bool = False  #: the file selects the preset
    is_height_assumed: bool = False  #: `height_m` is nominal, and so is every distance and logged speed

    @property
    def describes_camera(self) -> bool:
        """Whether the values are sufficient for a camera, which is then trusted without any check."""
        return "focal_x_px" in self.camera and "horizon_row" in self.camera


def is_metric_key(name: str) -> bool:
    """Whether the unit of the key `name` involves meters."""
    return name.endswith(("_m", "_m2"))


def read_camera_file(path: Path, frame_shape: tuple[int, ...]) -> KnownValues:
    """Read `path` for a recording with frames of `frame_shape`. Raises UserError for an invalid key or value."""
    table = read_toml(path, FORMAT)
    is_unity = "preset" in table
    try:
        if is_unity:
            _validate_preset(table.pop("preset"), frame_shape)
        is_height_assumed = _pop_height_assumed(table)
        values = _scale_to_frame({name: _parse_value(name, value) for name, value in table.items()}, frame_shape)
        _validate_combination(values, frame_shape)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return KnownValues(
        {name: value for name, value in values.items() if name in _CAMERA_SETTINGS},
        {name: value for name, value in values.items() if name in _VEHICLE_SETTINGS},
        is_unity=is_unity,
        is_height_assumed=is_height_assumed,
    )


def get_camera_values(camera: CameraModel) -> dict[str, float]:
    """Return every camera key of the file, with the value that describes `camera`."""
    vanishing_column, horizon_row = camera.vanishing_point
    derived = {"vanishing_column": vanishing_column, "horizon_row": horizon_row}
    stored = to_stored(camera) | derived | {"roll_deg": math.degrees(camera.roll_rad)}
    return {name: stored[name] for name in _CAMERA_SETTINGS}


def format_camera_file(camera: CameraModel, vehicle: VehicleProfile | None, *, has_nominal_speed: bool = False) -> str:
    """Return the text of a camera file that gives this calibration.

    If the height is assumed, the values in meters are omitted, unless `has_nominal_speed` says that the file is
    for a log whose speed is in the same assumed units. They are then written, with `height_assumed = true`.
    """
    lines = [
        "# A camera file for steerclone's --camera. Delete a line to have that value measured.",
        f"format = {FORMAT}",
    ]
    if camera.is_unity:
        lines.append('preset = "unity"')
        preset_values = _get_vehicle_values(UNITY_VEHICLE)
        values = {name: value for name, value in _get_vehicle_values(vehicle).items() if value != preset_values[name]}
    else:
        values = {"frame_width": camera.width, "frame_height": camera.height}
        values |= get_camera_values(camera) | _get_vehicle_values(vehicle)
    for name, value in values.items():
        line = f"{f'{name} = {value:.5g}':<34}  # {_SETTINGS[name].comment}".rstrip("# ")
        # Values in assumed units would be wrong as soon as the user entered the true height.
        if not (camera.is_height_assumed and not has_nominal_speed and is_metric_key(name)):
            lines.append(line)
    if camera.is_height_assumed and has_nominal_speed:
        lines.append("height_assumed = true  # the values in meters and the logged speed are nominal")
    elif camera.is_height_assumed:
        lines.append(
            "# For distances in meters, measure the height of the lens, enter it below, and remove that line's #."
        )
        lines.append("# height_m = 0.15")
    return "\n".join([*lines, ""])


def _get_vehicle_values(vehicle: VehicleProfile | None) -> dict[str, float]:
    return {name: getattr(vehicle, name) for name in _VEHICLE_SETTINGS} if vehicle else {}


def _validate_preset(preset: Any, frame_shape: tuple[int, ...]) -> None:
    if not isinstance(preset, str) or preset.strip().lower() != "unity":
        raise UserError(f'there is no preset {preset!r:.40}. The only one is "unity".')
    if frame_shape[:2] != (160, 320):
        raise UserError(f'preset="unity" is for frames of 320x160, and these are {frame_shape[1]}x{frame_shape[0]}.')


def _pop_height_assumed(table: dict[str, Any]) -> bool:
    value = table.pop("height_assumed", False)
    if not isinstance(value, bool):
        raise UserError(f"height_assumed={value!r:.40} is not true or false.")
    if value and "height_m" not in table:
        raise UserError("height_assumed=true needs the height_m that is assumed.")
    return value


def _parse_value(name: str, value: Any) -> float:
    if name not in _SETTINGS:
        if isinstance(value, dict):
            raise UserError(f"it has the section [{name:.40}], and a camera file has none. Delete that line.")
        suggestions = difflib.get_close_matches(name.lower(), _SETTINGS, 2, 0.5) or list(_SETTINGS)
        raise UserError(f"there is no key {name!r:.40}. Did you mean {' or '.join(suggestions)}?")
    return validate_number(name, value, float, _SETTINGS[name].minimum, _SETTINGS[name].maximum)


def _scale_to_frame(values: dict[str, float], frame_shape: tuple[int, ...]) -> dict[str, float]:
    height, width = frame_shape[:2]
    if ("frame_width" in values) != ("frame_height" in values):
        raise UserError("give both frame_width and frame_height, or neither.")
    scales = dict.fromkeys(_HORIZONTAL_NAMES, width / values.get("frame_width", width))
    scales |= dict.fromkeys(_VERTICAL_NAMES, height / values.get("frame_height", height))
    scaled_values = dict(values)
    for name in scales.keys() & values.keys():
        offset = 0.5 if name in _PIXEL_CENTER_NAMES else 0.0
        scaled_values[name] = scales[name] * (values[name] + offset) - offset
    return scaled_values


def _validate_combination(values: dict[str, float], frame_shape: tuple[int, ...]) -> None:
    height, width = frame_shape[:2]
    hood_row = values.get("hood_row", height)
    if not height / 4 <= round(hood_row, 6) <= height:
        raise UserError(f"hood_row={hood_row:g} is not from {height / 4:g} to {height}, the height of the frames.")
    if not -height < values.get("horizon_row", 0) < hood_row - height / 10:
        raise UserError(f"horizon_row={values['horizon_row']:g} leaves too little ground above row {hood_row:g}.")
    for name in ("principal_column", "vanishing_column"):
        if not 0 <= values.get(name, 0) < width:
            raise UserError(f"{name}={values[name]:g} is outside the frames, which have {width} columns.")
    if not -height <= values.get("principal_row", 0) <= 2 * height:
        raise UserError(f"principal_row={values['principal_row']:g} is too far outside the frames of {height} rows.")
    if values.get("left_margin_px", 0) + values.get("right_margin_px", 0) > 0.75 * width:
        raise UserError(f"left_margin_px and right_margin_px leave less than a quarter of the {width} columns.")
    if "height_m" in values and values.get("width_m", 0) > MAX_WIDTH_HEIGHTS * values["height_m"]:
        raise UserError(
            f"width_m={values['width_m']:g} is over {MAX_WIDTH_HEIGHTS} times height_m={values['height_m']:g}. "
            "Delete it, or give the car's true width."
        )
    if values.get("steering_gain_per_m") == 0:
        raise UserError("steering_gain_per_m=0 describes a car that cannot turn.")
