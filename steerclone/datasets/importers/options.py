"""The options of an import, as `recording.toml` states them."""

import dataclasses
import difflib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steerclone.datasets.archives import get_display_path
from steerclone.datasets.header import MPH_PER_UNIT
from steerclone.datasets.layout import OPTIONS_FILE_NAME
from steerclone.datasets.toml_files import read_toml
from steerclone.utils.errors import UserError
from steerclone.utils.numbers import validate_number

OPTIONS_FORMAT = 1
SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
RADIANS_PER_UNIT = {"degrees": math.pi / 180, "radians": 1.0}
#: The keys of the table `columns`
COLUMN_ROLES = (
    *("image", "steering", "throttle", "brake", "speed", "time"),
    *("velocity_east", "velocity_north", "latitude", "longitude", "east", "north", "heading"),
)

_PATH_OPTIONS = ("log", "video", "image_directory")
_CHOICES: dict[str, tuple[str | int, ...]] = {
    "reader": ("csv", "sullychen", "udacity", "thunderhill"),
    "steering_unit": ("normalized", *RADIANS_PER_UNIT),
    "positive_steering": ("right", "left"),
    "speed_unit": tuple(MPH_PER_UNIT),
    "time_unit": tuple(SECONDS_PER_UNIT),
    "coordinate_unit": tuple(RADIANS_PER_UNIT),
    "heading_unit": tuple(RADIANS_PER_UNIT),
    "positive_heading": ("right", "left"),
    "flip": ("none", "vertical", "horizontal"),
    "rotation_deg": (0, 90, 180, 270),
}
_RANGES: dict[str, tuple[type, float, float]] = {
    "full_lock": (float, 0.001, 1_000_000),
    "steering_center": (float, -1_000_000, 1_000_000),
    "time_scale": (float, 0.001, 1000),
    "frame_rate_hz": (float, 0.1, 1000),
    "video_offset_s": (float, -(10**11), 10**11),
    "max_frame_rate_hz": (float, 1, 1000),
    "max_width": (int, 32, 4096),
}


class MissingOptionError(UserError):
    """A log cannot be read until an option is stated. The arguments are the log, the cause and the remedy."""

    def __str__(self) -> str:
        log_path, cause, remedy = self.args
        return f"{log_path}: {cause}. {remedy}"


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    """Each field but `path` is a key of the file. None means that it is not stated."""

    path: Path  #: the file that has these options, or where it would be
    log: Path | None = None
    reader: str | None = None
    columns: Mapping[str, str | int] = field(default_factory=dict)  #: a heading or 1-based number; "" for none
    lines: tuple[tuple[int, int], ...] = ()  #: inclusive ranges of the log's lines to use; by default, all
    steering_unit: str | None = None
    full_lock: float | None = None  #: the distance from `steering_center` that becomes 1, in `steering_unit`
    steering_center: float = 0.0
    positive_steering: str | None = None
    speed_unit: str | None = None
    time_unit: str | None = None
    time_scale: float | None = None  #: true seconds in each logged second
    frame_rate_hz: float | None = None  #: for a log without times
    coordinate_unit: str | None = None
    heading_unit: str | None = None
    positive_heading: str | None = None
    image_directory: Path | None = None
    flip: str | None = None
    rotation_deg: int = 0  #: clockwise, after the flip
    max_width: int = 640
    video: Path | None = None
    video_offset_s: float = 0.0  #: the log's time at the video's first frame
    max_frame_rate_hz: float = 20.0

    def apply_defaults(self, defaults: Mapping[str, Any]) -> ImportOptions:
        """Return a copy with a format's `defaults` for the options that are not stated."""
        values = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        values["columns"] = {**defaults.get("columns", {}), **self.columns}
        if "full_lock" in values and self.steering_unit:
            full_lock_rad = values["full_lock"] * RADIANS_PER_UNIT[defaults["steering_unit"]]
            values["full_lock"] = full_lock_rad / RADIANS_PER_UNIT.get(self.steering_unit, full_lock_rad)
        return dataclasses.replace(self, **values)

    def create_error(self, cause: str, *lines: str) -> MissingOptionError:
        """Return an error that gives `cause` and shows the `lines` of TOML to write, which may have comments."""
        return MissingOptionError(
            get_display_path(self.log or self.video or self.path), cause, self.format_remedy(*lines)
        )

    def format_remedy(self, *lines: str) -> str:
        """Return a sentence that shows `lines`. A message is one line, so each is quoted, followed by its comment."""
        if self.path.is_file():
            action = f"Set this at the top of {get_display_path(self.path)}"
        else:
            action = f"Create {get_display_path(self.path)} with these lines"
            sources = (("log", self.log), ("video", self.video))
            names = [f"{key} = {json.dumps(path.name, ensure_ascii=False)}" for key, path in sources if path]
            lines = (f"format = {OPTIONS_FORMAT}", *names, *lines)
        quoted_lines = []
        for line in lines:
            code, _, comment = line.partition("  # ")
            quoted_lines.append(f"`{code}` ({comment})" if comment else f"`{code}`")
        return f"{action}: {', '.join(quoted_lines)}."


def create_default_options(log: Path) -> ImportOptions:
    return ImportOptions(path=log.with_name(OPTIONS_FILE_NAME), log=log)


def read_options(path: Path) -> ImportOptions:
    """Read the TOML file at `path`. Paths in it are relative to its directory.

    Raises:
        UserError: The file is invalid, has a newer format, or has an unknown option or value.
    """
    stored = read_toml(path, OPTIONS_FORMAT)
    try:
        return ImportOptions(path=path, **{name: _parse_option(name, value, path) for name, value in stored.items()})
    except UserError as error:
        cause = str(error)
    except OSError as error:
        cause = f"it cannot be read ({error.strerror})."
    raise UserError(f"{get_display_path(path)}: {cause}")


def _parse_option(name: str, value: Any, options_path: Path) -> Any:
    if name in _CHOICES:
        choice = value.strip().lower() if isinstance(value, str) else value
        if type(choice) not in (str, int) or choice not in _CHOICES[name]:
            raise UserError(f"{name}={value!r:.60} is not one of {', '.join(map(repr, _CHOICES[name]))}.")
        return choice
    if name in _RANGES:
        return validate_number(name, value, *_RANGES[name])
    if name in _PATH_OPTIONS:
        return _parse_path(name, value, options_path)
    if name == "columns":
        return _parse_columns(value)
    if name == "lines":
        return _parse_line_ranges(value)
    raise _create_unknown_key_error(name, (*_PATH_OPTIONS, "columns", "lines", *_CHOICES, *_RANGES))


def _parse_path(name: str, value: Any, options_path: Path) -> Path:
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        raise UserError(f"{name}={value!r:.60} is not a path. Put it in quotes, with forward slashes.")
    path = options_path.parent / value.replace("\\", "/")
    # An archive comes from someone else, and must not cause the user's other files to be read.
    is_zipped = get_display_path(options_path) != options_path
    if is_zipped and not path.resolve().is_relative_to(options_path.parent.resolve()):
        raise UserError(f"{name}={value!r:.60} is outside the recording. Extract the archive to use it.")
    return path


def _parse_columns(columns: Any) -> dict[str, str | int]:
    if not isinstance(columns, dict):
        raise UserError('columns is not a table. Write lines such as columns.steering = "angle".')
    for role, column in columns.items():
        if role in (*_CHOICES, *_RANGES, *_PATH_OPTIONS, "lines", "format"):
            raise UserError(f"{role} is not a column. Move it above [columns].")
        if role not in COLUMN_ROLES:
            raise _create_unknown_key_error(role, COLUMN_ROLES)
        if not isinstance(column, str):
            validate_number(f"columns.{role}", column, int, 1, 10_000)
    return columns


def _parse_line_ranges(ranges: Any) -> tuple[tuple[int, int], ...]:
    match ranges:
        case [int(), int()]:
            ranges = [ranges]
    line_ranges = []
    for line_range in ranges if isinstance(ranges, list) and ranges else [None]:
        match line_range:
            case [int(first), int(last)] if 0 <= first <= last:
                line_ranges.append((first, last))
            case _:
                raise UserError(f"lines={ranges!r:.60} is not a list of ranges, such as [[500, 2000], [3100, 4700]].")
    return tuple(line_ranges)


def _create_unknown_key_error(name: str, known_names: tuple[str, ...]) -> UserError:
    matches = difflib.get_close_matches(name.lower(), known_names, 1)
    remedy = f"Did you mean {matches[0]}?" if matches else f"The keys are {', '.join(known_names)}."
    return UserError(f"{name!r:.60} is not a known key. {remedy}")
