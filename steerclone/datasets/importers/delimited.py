"""The generic reader: delimited text whose columns are found by their headings, or named in the options."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from steerclone.datasets.archives import get_display_path
from steerclone.datasets.driving_log import SkippedRow
from steerclone.datasets.header import match_heading, split_headings
from steerclone.datasets.importers.options import COLUMN_ROLES, ImportOptions
from steerclone.datasets.table import (
    DELIMITERS,
    IMAGE_CELL,
    LINE_TOO_LONG,
    MAX_LINE_CHARS,
    detect_encoding,
    format_names,
    normalize_heading,
    read_lines,
    split_cells,
)
from steerclone.datasets.timestamps import parse_timestamp
from steerclone.utils.errors import UserError
from steerclone.utils.numbers import parse_localized_number

MAX_LINE_COUNT = 2_000_000
MAX_TITLE_LINES = 100

#: For normalized headings. The controls and the speed have the names that a driving log accepts.
_HEADING_PATTERNS = {
    "time": re.compile("(t|time|timestamp|datetime|elapsed(time)?)(in)?(s|sec|secs|seconds|ms|us|ns)?|seconds|millis"),
    "latitude": re.compile("(gps)?lat(itude)?(deg|degrees|rad)?"),
    "longitude": re.compile("(gps)?(lon|lng|long|longitude)(deg|degrees|rad)?"),
    "velocity_east": re.compile("(v|vel|velocity)east|east(vel|velocity)"),
    "velocity_north": re.compile("(v|vel|velocity)north|north(vel|velocity)"),
}


@dataclass
class TextColumns:
    """The cells of a log that are used, as written, by their role in COLUMN_ROLES."""

    headings: dict[str, str]
    cells: dict[str, list[str]]
    line_numbers: list[int] = field(default_factory=list)
    skipped_rows: list[SkippedRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    frame_numbers: list[int] | None = None  #: if the format numbers its frames and has no times

    def append_row(self, line_number: int, cell_by_role: dict[str, str]) -> None:
        self.line_numbers.append(line_number)
        for role, cells in self.cells.items():
            cells.append(cell_by_role[role].strip())


@dataclass(frozen=True)
class TextLayout:
    delimiter: str
    headings: list[str]  #: empty if the file has no header
    first_row: list[str]
    first_line_number: int  #: of `first_row`


def read_numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the 1-based number and the text of each line that has a value.

    Raises:
        UserError: The file cannot be read, or has more than MAX_LINE_COUNT lines.
    """
    try:
        for line_number, line in enumerate(read_lines(path, encoding=detect_encoding(path)), 1):
            if line_number > MAX_LINE_COUNT:
                raise UserError(f"{get_display_path(path)} has more than {MAX_LINE_COUNT:,} lines. Split it.")
            if line.strip(DELIMITERS + '"') and not line.lower().startswith("sep="):  # Excel's delimiter hint
                yield line_number, line
    except OSError as error:
        raise UserError(f"cannot read {get_display_path(path)} ({error.strerror}).") from None
    except UnicodeError:
        raise UserError(f"{get_display_path(path)} is not valid UTF-16 text. Save it as CSV (UTF-8).") from None


def detect_layout(path: Path) -> TextLayout:
    """Find the first row of data, and the header above it. Raises UserError if there is no row."""
    text_lines: list[str] = []
    for line_number, line in itertools.islice(read_numbered_lines(path), MAX_TITLE_LINES):
        if "\0" in line or len(line) > MAX_LINE_CHARS:
            break
        # A comma may be a decimal mark and a space may be part of a value, so these two have the lowest priority.
        unquoted_line = re.sub('"[^"]*"', "", line) or line
        delimiter = next((character for character in "\t;|," if character in unquoted_line), " ")
        cells = split_cells(line, delimiter)
        value_count = sum(parse_localized_number(cell) is not None or bool(IMAGE_CELL.search(cell)) for cell in cells)
        is_sentence = delimiter == " " and 2 * value_count < len(cells)
        if len(cells) < 2 or not value_count or is_sentence or line.startswith("#"):
            text_lines.append(line.lstrip("# "))
            continue
        # The widest line is the header. Of equals it is the first, since a row of units may follow it.
        candidates = [split_headings(text_line, delimiter) for text_line in text_lines]
        headings = max(candidates, key=lambda candidate: min(len(candidate), len(cells)), default=[])
        return TextLayout(delimiter, headings if len(headings) > 1 else [], cells, line_number)
    raise UserError(
        f"{get_display_path(path)} has no row of numbers in its first {MAX_TITLE_LINES} lines. "
        "If it is a workbook, save it as CSV."
    )


def has_time_column(path: Path) -> bool:
    """Return whether the times of the table at `path` are in a column, and not in the simulator's image names."""
    try:
        layout = detect_layout(path)
    except UserError:
        return False
    has_timestamped_image = any(IMAGE_CELL.search(cell) and parse_timestamp(cell) for cell in layout.first_row)
    return not has_timestamped_image and all(_recognize_columns(role, layout) for role in ("time", "image"))


def find_column(headings: list[str], name: str) -> list[int]:
    """Return the indices of the headings that equal `name`, ignoring case and punctuation if none does exactly."""
    keys = [re.sub(r"[\W_]", "", text.lower()) for text in (name, *headings)]
    exact_indices = [index for index, heading in enumerate(headings) if heading == name]
    return exact_indices or [index for index, key in enumerate(keys[1:]) if key and key == keys[0]]


def read_columns(path: Path, options: ImportOptions, is_used: Callable[[list[str]], bool] = bool) -> TextColumns:
    """Read the columns that `options.columns` names or whose heading is recognized, of the rows that `is_used` accepts.

    Raises:
        UserError: A required column is absent or ambiguous.
    """
    layout = detect_layout(path)
    indices = _map_columns(layout, options)
    labels = dict(enumerate(layout.headings))
    headings = {role: labels.get(index) or f"column {index + 1}" for role, index in indices.items()}
    columns = TextColumns(headings, {role: [] for role in indices})
    min_width = max(indices.values()) + 1
    max_width = len(layout.headings) or len(layout.first_row)
    for line_number, line in read_numbered_lines(path):
        if line_number < layout.first_line_number:
            continue
        if len(line) > MAX_LINE_CHARS:
            columns.skipped_rows.append(SkippedRow(line_number, LINE_TOO_LONG))
            continue
        cells = split_cells(line, layout.delimiter)
        if len(cells) < min_width or any(map(str.strip, cells[max_width:])):
            columns.skipped_rows.append(SkippedRow(line_number, f"it has {len(cells)} cells, not {max_width}"))
        elif cells[indices["steering"]].strip() != headings["steering"] and is_used(cells):  # not a repeated header
            columns.append_row(line_number, {role: cells[index] for role, index in indices.items()})
    return columns


def _map_columns(layout: TextLayout, options: ImportOptions) -> dict[str, int]:
    found_text = f"its header has {format_names(layout.headings)}" if layout.headings else "it has no header"
    indices = {}
    for role in COLUMN_ROLES:
        column = options.columns.get(role)
        if column == "" or (role == "image" and options.video):
            continue
        if column is None:
            candidates = _recognize_columns(role, layout)
        elif isinstance(column, int):
            candidates = [column - 1] if column <= max(len(layout.first_row), len(layout.headings)) else []
        else:
            candidates = find_column(layout.headings, column)
        if len(candidates) > 1:
            numbers = " and ".join(str(index + 1) for index in candidates)
            raise options.create_error(
                f"columns {numbers} could each be the {role}; {found_text}", f"columns.{role} = {candidates[0] + 1}"
            )
        if candidates:
            indices[role] = candidates[0]
        elif column is not None:
            raise options.create_error(f"it has no column {column!r:.60}; {found_text}", _format_example(role))
    required_roles = ("steering", "time" if options.video else "image")
    missing_roles = [role for role in required_roles if role not in indices]
    if missing_roles:
        cause = f"no {' or '.join(missing_roles)} column is recognized; {found_text}"
        if "image" in missing_roles:
            cause += '. If the frames are in a video, set video = "FILE" instead of the image column'
        raise options.create_error(cause, *map(_format_example, missing_roles))
    return indices


def _recognize_columns(role: str, layout: TextLayout) -> list[int]:
    if role == "image":
        indices = [index for index, cell in enumerate(layout.first_row) if IMAGE_CELL.search(cell)]
        center_indices = [index for index, text in enumerate(layout.headings) if match_heading(text) == "center"]
        return [index for index in indices if index in center_indices] or indices
    if role in _HEADING_PATTERNS:
        words = [normalize_heading(re.sub(r"[(\[].*", "", heading)) for heading in layout.headings]
        return [index for index, word in enumerate(words) if _HEADING_PATTERNS[role].fullmatch(word)]
    return [index for index, heading in enumerate(layout.headings) if match_heading(heading) == role]


def _format_example(role: str) -> str:
    return f'columns.{role} = "HEADING"  # or the number of the column, from 1'
