"""The parser of `driving_log.csv`, in any delimiter, locale and column order. It opens no image."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

from steerclone.core.geometry import CAMERAS
from steerclone.core.types import Command
from steerclone.datasets.alignment import InvalidRowError, align_cells, get_value_cells, is_aligned
from steerclone.datasets.archives import get_display_path
from steerclone.datasets.header import (
    MPH_PER_UNIT,
    Header,
    HeaderError,
    append_units,
    describe_missing_columns,
    has_known_heading,
    is_header_row,
    parse_header,
    split_headings,
    split_known_headings,
)
from steerclone.datasets.layout import is_video
from steerclone.datasets.table import (
    DELIMITERS,
    IMAGE_CELL,
    IMAGE_SUFFIX_PATTERN,
    LINE_TOO_LONG,
    MAX_LINE_CHARS,
    check_plain_text,
    format_names,
    read_lines,
    split_cells,
)
from steerclone.utils.errors import UserError
from steerclone.utils.logs import log_truncated
from steerclone.utils.numbers import normalize_number, parse_localized_number
from steerclone.utils.schema import Key

NUMERIC_COLUMNS = ("steering", "throttle", "brake", "speed")
LOG_COLUMNS = (*CAMERAS, *NUMERIC_COLUMNS)

_IMAGE_SUFFIX = re.compile(IMAGE_SUFFIX_PATTERN, re.IGNORECASE)
_DELIMITER_AFTER_IMAGE = re.compile(IMAGE_SUFFIX_PATTERN + r"""["']? *([,;\t|]| (?=\S))""", re.IGNORECASE)
#: The controls have a tolerance for rounding; speed is in mph.
_VALID_RANGES = {"steering": (-1.001, 1.001), "throttle": (-1.001, 1.001), "brake": (0, 1.001), "speed": (0, 200)}
# If more rows than both of these limits have steering out of range, the whole column is in another scale.
_MAX_OUT_OF_RANGE_COUNT = 2
_MAX_OUT_OF_RANGE_FRACTION = 0.1  # of the valid rows


class LogRow(NamedTuple):
    """One line of a log. Paths are as written, with forward slashes; None is a value that the log lacks."""

    line: int  #: 1-based; in a tub, the record's index
    center: str
    left: str | None
    right: str | None
    steering: float
    throttle: float | None
    brake: float | None
    speed: float | None  #: mph
    command: int | None = None  #: a `Command`


class SkippedRow(NamedTuple):
    """A line of a log, or a record of a tub, that is not used."""

    line_number: Annotated[int, Key("line")]
    reason: Annotated[str, Key("reason")]


@dataclass(frozen=True)
class DrivingLog:
    """The parsed contents of a log or a tub."""

    path: Path
    rows: list[LogRow]
    skipped_rows: list[SkippedRow]
    times_s: list[float | None] | None = None  #: a tub's timestamps; the simulator's are in its image names
    notes: list[str] = field(default_factory=list)  #: messages for the user about how the file was interpreted
    speed_unit_declared: bool = False  #: whether the header states the unit of speed; `rows` are in mph either way


class _SteeringRangeError(InvalidRowError):
    """The steering value of a row is beyond full lock."""


class _HeaderTracker:
    """Finds the header that applies to each row, among the lines that name no image.

    A line is classified at the next row, whose width alone distinguishes an unrecognized header from a title.
    """

    def __init__(self) -> None:
        self.headers: list[Header] = []
        self.unknown_headings: list[str] = []  #: of a first header in which no name is recognized
        self._known_headings: list[str] | None = None
        self._unclassified_line = ""
        self._is_first_row = True

    def add_line(self, line: str) -> bool:
        """Record a line that names no image, and return whether it is certainly a header."""
        headings = split_known_headings(line)
        self._known_headings = headings or self._known_headings
        self._unclassified_line = "" if headings else line
        return headings is not None

    def get_header(self, line: str, cells: list[str]) -> Header | None:
        """Return the header of the row `line`, whose cells are `cells`."""
        if self._known_headings or self._unclassified_line:
            headings = self._select_headings(line, cells)
            if headings:
                self.headers.append(parse_header(headings, cells))
        self._known_headings = None
        self._unclassified_line = ""
        self._is_first_row = False
        return self.headers[-1] if self.headers else None

    def _select_headings(self, line: str, cells: list[str]) -> list[str] | None:
        delimiter = _detect_delimiter(line)
        unclassified_cells = split_headings(self._unclassified_line, delimiter)
        if self._known_headings:
            # "1" is the unit of a dimensionless column.
            is_unit_row = len(unclassified_cells) > 1 and all(
                parse_localized_number(cell) in (None, 1) for cell in unclassified_cells
            )
            return append_units(self._known_headings, unclassified_cells) if is_unit_row else self._known_headings
        is_sentence = delimiter == " " and len(unclassified_cells) != len(cells)
        if is_sentence or not is_header_row(unclassified_cells, cells):
            return None
        if has_known_heading(unclassified_cells):
            return unclassified_cells
        if self._is_first_row:
            self.unknown_headings = unclassified_cells
        return None


def read_log(path: Path) -> DrivingLog:
    """Parse the log at `path`. A row that is invalid or ambiguous is skipped, and listed with its reason.

    Raises:
        UserError: The file is not plain text, its header is ambiguous, its steering is in another scale, or it has
            no valid row.
    """
    check_plain_text(path)
    display_path = get_display_path(path)
    tracker = _HeaderTracker()
    try:
        rows, skipped_rows, out_of_range_rows = _read_rows(path, tracker)
    except HeaderError as error:
        raise UserError(f"{display_path}: {error}") from None

    if tracker.unknown_headings and (out_of_range_rows or not _has_simulator_order(rows)):
        raise UserError(f"{display_path}: {describe_missing_columns(('center', 'steering'), tracker.unknown_headings)}")
    # Keeping only the rows that happen to be in range would train on the wrong scale.
    if len(out_of_range_rows) > max(_MAX_OUT_OF_RANGE_COUNT, _MAX_OUT_OF_RANGE_FRACTION * len(rows)):
        first_row = out_of_range_rows[0]
        raise UserError(
            f"{display_path}, line {first_row.line_number} and {len(out_of_range_rows) - 1:,} more: "
            f"{first_row.reason}. "
            "If the column is in degrees, divide it by 25; if it is not steering, name the columns in a header row."
        )
    if not rows:
        cause = (
            f"line {skipped_rows[0].line_number}: {skipped_rows[0].reason}"
            if skipped_rows
            else "no line names an image"
        )
        raise UserError(f"{display_path} has no usable rows ({cause}). Expected columns: {','.join(LOG_COLUMNS)}.")

    notes = list(dict.fromkeys(note for header in tracker.headers for note in _create_header_notes(header)))
    if tracker.unknown_headings:
        notes.append(f"no name in the header is recognized, so the columns are read as {','.join(LOG_COLUMNS)}")
    has_speed_unit = any(header.speed_unit for header in tracker.headers)
    return DrivingLog(path, rows, skipped_rows, notes=notes, speed_unit_declared=has_speed_unit)


def report_skipped_rows(path: Path, skipped_rows: Sequence[SkippedRow]) -> None:
    """Log the first few of the `skipped_rows` of the log or tub at `path`, and the number of the others."""
    path = get_display_path(path)
    is_tub = path.suffix in (".json", ".catalog")
    prefix = f"{path.parent}, record" if is_tub else f"{path}, {'frame' if is_video(path) else 'line'}"
    log_truncated([f"{prefix} {line_number}: skipped: {reason}" for line_number, reason in sorted(skipped_rows)])


def get_base_name(path: str) -> str:
    """Return the last component of `path`, which has forward slashes."""
    return path.rpartition("/")[2]


def _read_rows(path: Path, tracker: _HeaderTracker) -> tuple[list[LogRow], list[SkippedRow], list[SkippedRow]]:
    """Return the valid rows, the skipped rows, and those of the skipped rows whose steering is out of range."""
    rows: list[LogRow] = []
    skipped_rows: list[SkippedRow] = []
    out_of_range_rows: list[SkippedRow] = []
    find_widths_once = functools.cache(lambda: _find_decimal_point_widths(path))
    is_below_title = False
    for line_number, line in enumerate(read_lines(path), 1):
        cells = _split_row(line)
        if cells:
            try:
                rows.append(_parse_row(line_number, cells, tracker.get_header(line, cells), find_widths_once))
                is_below_title = True
            except InvalidRowError as error:
                skipped_rows.append(SkippedRow(line_number, str(error)))
                if isinstance(error, _SteeringRangeError):
                    out_of_range_rows.append(skipped_rows[-1])
        elif len(line) > MAX_LINE_CHARS:
            skipped_rows.append(SkippedRow(line_number, LINE_TOO_LONG))
        elif line.strip(DELIMITERS + '"'):
            if tracker.add_line(line):
                is_below_title = True
            elif is_below_title:
                skipped_rows.append(SkippedRow(line_number, "it names no image"))
    return rows, skipped_rows, out_of_range_rows


def _find_decimal_point_widths(path: Path) -> set[int]:
    """Return the counts of cells that follow the images in the rows whose decimal mark is not a comma."""
    widths = set()
    for cells in filter(None, map(_split_row, read_lines(path))):
        value_cells = get_value_cells(cells, camera_count=1)
        if any("." in normalize_number(cell) for cell in value_cells):
            widths.add(len(value_cells))
    return widths


def _has_simulator_order(rows: Sequence[LogRow]) -> bool:
    """Return whether the column that was read as steering is the only control that is ever negative."""
    return any(row.steering < 0 for row in rows) and all((row.throttle or 0) >= 0 for row in rows)


def _create_header_notes(header: Header) -> Iterator[str]:
    if header.speed_unit not in (None, "mph"):
        yield f"the header gives speed in {header.speed_unit}, which is converted to mph"
    missing_names = [name for name in NUMERIC_COLUMNS if name not in header.names]
    unknown_headings = header.list_unknown_headings()
    if missing_names and unknown_headings:
        yield (
            f"the log has no {' or '.join(missing_names)} column, "
            f"and these columns are not recognized: {format_names(unknown_headings)}"
        )


def _detect_delimiter(line: str) -> str:
    """Return the delimiter that follows an image's name, or else the first one in `line`."""
    match = _DELIMITER_AFTER_IMAGE.search(line) or re.search("([;\t,])", line)
    return match[1] if match else ","


def _split_row(line: str) -> list[str] | None:
    """Return the cells of `line`, or None if it is too long or names no image."""
    if len(line) > MAX_LINE_CHARS or not _IMAGE_SUFFIX.search(line):
        return None
    return split_cells(line, _detect_delimiter(line))


def _parse_row(
    line_number: int, cells: list[str], header: Header | None, find_decimal_point_widths: Callable[[], set[int]]
) -> LogRow:
    mph_per_unit = MPH_PER_UNIT[header.speed_unit] if header and header.speed_unit else 1.0
    if header and is_aligned(cells, header.names):
        cell_by_name = {name: cell for name, cell in zip(header.names, cells, strict=False) if name}
    else:
        cell_by_name = align_cells(cells, header.names if header else None, find_decimal_point_widths, mph_per_unit)
    center, left, right = (cell_by_name.get(camera, "").strip().replace("\\", "/") for camera in CAMERAS)
    if not IMAGE_CELL.search(center):
        raise InvalidRowError("it names no center image")
    steering = _parse_value("steering", cell_by_name.get("steering", ""))
    throttle = _parse_value("throttle", cell_by_name.get("throttle", ""))
    brake = _parse_value("brake", cell_by_name.get("brake", ""))
    speed_mph = _parse_value("speed", cell_by_name.get("speed", ""), mph_per_unit)
    if steering is None:
        raise InvalidRowError("it has no steering value")
    command = _parse_command(cell_by_name["command"]) if "command" in cell_by_name else None
    return LogRow(line_number, center, left or None, right or None, steering, throttle, brake, speed_mph, command)


def _parse_command(cell: str) -> Command:
    command = Command.from_name(cell.strip() or "follow")
    if command is None:
        raise InvalidRowError(
            f"its command is {cell.strip()[:40]!r}, not follow, left, right or straight. Rename the column to ignore it"
        )
    return command


def _parse_value(column: str, cell: str, scale: float = 1.0) -> float | None:
    """Return the number in `cell` times `scale`, or None if `cell` is blank."""
    value = parse_localized_number(cell)
    if value is None:
        if cell.strip():
            raise InvalidRowError(f"{column} is {cell.strip()[:40]!r}, not a number")
        return None
    min_value, max_value = _VALID_RANGES[column]
    if not min_value <= scale * value <= max_value:
        error_type = _SteeringRangeError if column == "steering" else InvalidRowError
        raise error_type(f"{column} is {cell.strip()[:40]}, outside {min_value / scale:.0f} to {max_value / scale:.0f}")
    return scale * value
