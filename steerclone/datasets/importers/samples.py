"""Conversion of a log's cells to the project's units and signs."""

import dataclasses
import math
import re
from dataclasses import dataclass

import numpy as np

from steerclone.core.arrays import FloatArray, IntArray
from steerclone.core.geometry import MPS_PER_MPH
from steerclone.datasets.driving_log import SkippedRow
from steerclone.datasets.header import MPH_PER_UNIT, parse_speed_unit
from steerclone.datasets.importers.delimited import TextColumns
from steerclone.datasets.importers.options import RADIANS_PER_UNIT, ImportOptions
from steerclone.datasets.importers.times import parse_times
from steerclone.datasets.measured_path import MAX_SPEED_MPS, MotionLog, project_coordinates
from steerclone.datasets.timestamps import parse_timestamp
from steerclone.datasets.trajectory import GroundVectors
from steerclone.utils.numbers import parse_localized_number

MAX_CONTROL = 1.001  #: 1, with a tolerance for rounding
#: If more rows than both of these limits are out of range, the column is in another scale.
MAX_OUT_OF_RANGE_COUNT = 2
MAX_OUT_OF_RANGE_FRACTION = 0.1

_MAX_MAGNITUDE = 1e8  # of any value but a time; a greater one is corrupted
_ANGLE_IN_HEADING = re.compile(r"(°|deg)|rad")
_MAX_WHEEL_RAD = 10.0
_SIGN_LINE = 'positive_steering = "right"  # or "left": the direction in which positive values turn'


@dataclass(frozen=True, kw_only=True)
class Samples:
    """The rows of a log, in its order. Each array has the shape (row_count,), and NaN where a value is unknown."""

    line_numbers: IntArray
    steering: FloatArray  #: right is positive, and 1 is full lock; it is not yet limited to that
    throttle: FloatArray
    brake: FloatArray
    motion: MotionLog

    def select_rows(self, rows: IntArray) -> Samples:
        motion = MotionLog(**{name: values[rows] for name, values in vars(self.motion).items()})
        arrays = {name: values[rows] for name, values in vars(self).items() if name != "motion"}
        return dataclasses.replace(self, motion=motion, **arrays)


def convert_columns(columns: TextColumns, options: ImportOptions) -> Samples:
    """Convert every row of `columns`, and append to its `notes`.

    Raises:
        UserError: A unit or a sign is ambiguous.
    """
    steering = _convert_steering(columns, options)
    speed_mps = _parse_numbers(columns, "speed") * _get_mps_per_unit(columns, options, "speed")
    speed_mps[np.abs(speed_mps) > MAX_SPEED_MPS] = np.nan
    velocity_mps = _parse_vectors(columns, "velocity_east", "velocity_north")
    if not np.isnan(velocity_mps).all():
        velocity_mps *= _get_mps_per_unit(columns, options, "velocity_east")
    velocity_mps[np.abs(velocity_mps) > MAX_SPEED_MPS] = np.nan
    motion = MotionLog(
        time_s=_convert_times(columns, options),
        speed_mps=speed_mps,
        velocity_mps=velocity_mps,
        position_m=_convert_positions(columns, options),
        heading_rad=_convert_headings(columns, options),
    )
    return Samples(
        line_numbers=np.array(columns.line_numbers, int),
        steering=steering,
        throttle=_convert_pedal(columns, "throttle"),
        brake=_convert_pedal(columns, "brake"),
        motion=motion,
    )


def list_invalid_rows(samples: Samples, columns: TextColumns) -> dict[int, SkippedRow]:
    """Return the rows that cannot be used, by index."""
    reasons = {}
    if "time" in columns.cells:
        for row in np.flatnonzero(np.isnan(samples.motion.time_s)).tolist():
            reasons[row] = f"its time is {columns.cells['time'][row][:40]!r}, not a number or an ISO date"
    for row in np.flatnonzero(~(np.abs(samples.steering) <= MAX_CONTROL)).tolist():
        cell = columns.cells["steering"][row]
        defect = "not a number" if parse_localized_number(cell) is None else "beyond full_lock"
        reasons[row] = f"steering is {cell[:40]!r}, {defect}"
    return {row: SkippedRow(columns.line_numbers[row], reason) for row, reason in reasons.items()}


def _parse_numbers(columns: TextColumns, role: str) -> FloatArray:
    if role not in columns.cells:
        return np.full(len(columns.line_numbers), np.nan)
    values = np.array([parse_localized_number(cell) for cell in columns.cells[role]], float)
    return np.where(np.abs(values) > _MAX_MAGNITUDE, np.nan, values)


def _parse_vectors(columns: TextColumns, east_role: str, north_role: str) -> GroundVectors:
    return _parse_numbers(columns, north_role) + 1j * _parse_numbers(columns, east_role)


def _is_out_of_range(values: FloatArray) -> bool:
    return bool(
        (np.abs(values) > MAX_CONTROL).sum() > max(MAX_OUT_OF_RANGE_COUNT, MAX_OUT_OF_RANGE_FRACTION * len(values))
    )


def _convert_steering(columns: TextColumns, options: ImportOptions) -> FloatArray:
    values = _parse_numbers(columns, "steering") - options.steering_center
    heading = columns.headings["steering"]
    peak = float(np.nan_to_num(np.abs(values)).max())
    full_lock_comment = "# your car's value at full lock, the same for all its recordings"
    if options.full_lock is None and options.steering_unit != "normalized":
        labeled_unit = _ANGLE_IN_HEADING.search(heading.lower())
        # Radians are mostly below 1 on a road, so a few values beyond it suffice.
        is_beyond_one = (np.abs(values) > MAX_CONTROL).sum() > min(MAX_OUT_OF_RANGE_COUNT, len(values) // 10)
        if options.steering_unit or labeled_unit or is_beyond_one:
            is_degrees = bool(labeled_unit[1]) if labeled_unit else peak > _MAX_WHEEL_RAD
            unit = options.steering_unit or ("degrees" if is_degrees else "radians")
            raise options.create_error(
                f"the column {heading!r:.60} reaches {peak:.3g}, and its full_lock is not stated",
                f'steering_unit = "{unit}"  # "degrees", "radians", or "normalized" if 1 is full lock',
                f"full_lock = {540 if unit == 'degrees' else 9.4}  {full_lock_comment}",
                _SIGN_LINE,
            )
    if options.steering_unit in RADIANS_PER_UNIT and options.positive_steering is None:
        raise options.create_error(f"the sign of the column {heading!r:.60} is not stated", _SIGN_LINE)
    full_lock = options.full_lock or 1.0
    if _is_out_of_range(values / full_lock):
        raise options.create_error(
            f"the column {heading!r:.60} reaches {peak:.3g}, and is often beyond full_lock={full_lock:g}",
            f"full_lock = {math.ceil(peak)}  {full_lock_comment}",
        )
    sign = -1 if options.positive_steering == "left" else 1
    return sign * values / full_lock + 0.0  # turns -0.0 into 0.0


def _convert_pedal(columns: TextColumns, role: str) -> FloatArray:
    values = _parse_numbers(columns, role)
    if _is_out_of_range(values):
        columns.notes.append(f"the column {columns.headings[role]!r:.60} is not used, as its values are beyond 1")
        return np.full(len(values), np.nan)
    return np.where(np.abs(values) > MAX_CONTROL, np.nan, values)


def _get_mps_per_unit(columns: TextColumns, options: ImportOptions, role: str) -> float:
    if role not in columns.cells:
        return 1.0
    unit = options.speed_unit or parse_speed_unit(columns.headings[role])
    if unit is None:
        raise options.create_error(
            f"the unit of the column {columns.headings[role]!r:.60} is not stated",
            'speed_unit = "m/s"  # or "km/h", "mph", "ft/s", "knots"',
        )
    return MPH_PER_UNIT[unit] * MPS_PER_MPH


def _convert_times(columns: TextColumns, options: ImportOptions) -> FloatArray:
    if "time" in columns.cells:
        return parse_times(columns.cells["time"], columns.headings["time"], options)
    if options.frame_rate_hz:
        columns.notes.append(f"the log has no times, so its rows are at frame_rate_hz={options.frame_rate_hz:g}")
        if columns.frame_numbers:
            return np.array(columns.frame_numbers) / options.frame_rate_hz
        line_numbers = np.sort([*columns.line_numbers, *(row.line_number for row in columns.skipped_rows)])
        return np.searchsorted(line_numbers, columns.line_numbers) / options.frame_rate_hz
    time_s = np.array([parse_timestamp(name) for name in columns.cells["image"]], float)
    if np.isnan(time_s).any():
        columns.notes.append("the log has no times, which replay needs; set columns.time or frame_rate_hz")
        time_s[:] = np.nan
    return time_s


def _convert_positions(columns: TextColumns, options: ImportOptions) -> GroundVectors:
    if "east" in columns.cells or not {"latitude", "longitude"} <= columns.cells.keys():
        return _parse_vectors(columns, "east", "north")
    latitude = _parse_numbers(columns, "latitude")
    longitude = _parse_numbers(columns, "longitude")
    may_be_radians = not ((np.abs(latitude) > math.pi / 2) | (np.abs(longitude) > math.tau)).any()
    if options.coordinate_unit is None and may_be_radians and np.nan_to_num(latitude).any():
        raise options.create_error(
            "the unit of latitude and longitude is not evident", 'coordinate_unit = "radians"  # or "degrees"'
        )
    radians_per_unit = RADIANS_PER_UNIT[options.coordinate_unit or "degrees"]
    return project_coordinates(latitude * radians_per_unit, longitude * radians_per_unit)


def _convert_headings(columns: TextColumns, options: ImportOptions) -> FloatArray:
    values = _parse_numbers(columns, "heading")
    if "heading" not in columns.cells:
        return values
    if options.heading_unit is None or options.positive_heading is None:
        raise options.create_error(
            f"the unit and the sign of the column {columns.headings['heading']!r:.60} are not both stated",
            'heading_unit = "degrees"  # or "radians"',
            'positive_heading = "right"  # clockwise from north, or "left" for counterclockwise from east',
        )
    heading_rad = values * RADIANS_PER_UNIT[options.heading_unit]
    return heading_rad if options.positive_heading == "right" else math.pi / 2 - heading_rad
