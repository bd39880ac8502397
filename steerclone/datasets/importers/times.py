"""The times of a log's rows: numbers in any unit, dates, clock times, or numbers in the image names."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime

import numpy as np

from steerclone.core.arrays import FloatArray
from steerclone.datasets.importers.options import SECONDS_PER_UNIT, ImportOptions
from steerclone.datasets.table import IMAGE_CELL, get_image_key
from steerclone.datasets.timestamps import parse_timestamp
from steerclone.utils.numbers import parse_localized_number

_MAX_MAGNITUDE = 1e20  # of a time in any unit
# The limits of a plausible step are less than a factor of 1,000 apart, so that at most one unit fits.
_MIN_STEP_S = 0.002
_MAX_STEP_S = 0.9
_MIN_UNIX_TIME_S = 9e8  # 1998
_MAX_UNIX_TIME_S = 4e9  # 2096
_MAX_UNIX_STEP_S = 2.0
_CLOCK_TIME = re.compile(r"(?:(\d{1,4}):)?(\d\d?):(\d\d?(?:[.,]\d+)?)", re.ASCII)
#: SullyChen's last field is a count of milliseconds, not a decimal fraction.
_MILLISECOND_DATE = re.compile(r"(\d{4})-(\d\d?)-(\d\d?) (\d\d?):(\d\d?):(\d\d?):(\d{1,3})", re.ASCII)
_NUMBER_IN_NAME = re.compile(r"(\d+(?:\.\d+)?)\D*$", re.ASCII)
_UNIT_IN_HEADING = re.compile(r"(?:^|[\W_])(s|ms|us|ns)\W*$")


def parse_times(cells: Sequence[str], heading: str, options: ImportOptions) -> FloatArray:
    """Return the time of each cell in seconds, or NaN if it has none.

    Raises:
        UserError: The cells are numbers whose unit is neither stated nor evident.
    """
    numbers = np.array([_parse_number(cell) for cell in cells], float)
    numbers[np.abs(numbers) > _MAX_MAGNITUDE] = np.nan
    if 2 * np.isnan(numbers).sum() >= len(numbers):
        return np.array([_parse_date(cell) for cell in cells], float)
    unit = options.time_unit or _infer_unit(numbers[~np.isnan(numbers)], heading)
    if unit is None:
        raise options.create_error(
            f"the unit of the column {heading!r:.60} is not evident", 'time_unit = "s"  # or "ms", "us", "ns"'
        )
    return numbers * SECONDS_PER_UNIT[unit]


def _parse_number(cell: str) -> float | None:
    if not IMAGE_CELL.search(cell):
        return parse_localized_number(cell)
    match = _NUMBER_IN_NAME.search(get_image_key(cell))
    return float(match[1]) if match and parse_timestamp(cell) is None else None


def _parse_date(cell: str) -> float | None:
    if match := _CLOCK_TIME.fullmatch(cell):
        return 3600 * int(match[1] or 0) + 60 * int(match[2]) + float(match[3].replace(",", "."))
    try:
        if match := _MILLISECOND_DATE.fullmatch(cell):
            year, month, day, hour, minute, second, millisecond = map(int, match.groups())
            return datetime(year, month, day, hour, minute, second, 1000 * millisecond, UTC).timestamp()
        date = datetime.fromisoformat(cell)
    except ValueError:
        return parse_timestamp(get_image_key(cell))
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()


def _infer_unit(numbers: FloatArray, heading: str) -> str | None:
    if match := _UNIT_IN_HEADING.search(heading.lower()):
        return match[1]
    steps = np.diff(np.unique(numbers))
    if not len(steps):
        return None
    for unit, seconds in SECONDS_PER_UNIT.items():
        if _MIN_STEP_S <= np.median(steps) * seconds <= _MAX_STEP_S:
            return unit
        # A clock that counts from boot can have the magnitude of a Unix time, but then not steps of this length.
        is_unix_time = _MIN_UNIX_TIME_S <= np.median(numbers) * seconds <= _MAX_UNIX_TIME_S
        if is_unix_time and np.median(steps) * seconds <= _MAX_UNIX_STEP_S:
            return unit
    return None
