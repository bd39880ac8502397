"""The reader of delimited text that the log and every sidecar share. It accepts what spreadsheets save.

This module does not import pandas, because `drive.py` imports it.
"""

import codecs
import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from steerclone.datasets.archives import get_display_path
from steerclone.utils.errors import UserError
from steerclone.utils.logs import log_once
from steerclone.utils.numbers import parse_localized_number

MAX_LINE_CHARS = 20_000  # bounds the memory that a file without line breaks can take
LINE_TOO_LONG = f"it is longer than {MAX_LINE_CHARS:,} characters"
DELIMITERS = ",;\t| "
FORMAT_COLUMN = "format"
IMAGE_SUFFIX_PATTERN = r"\.(?:jpe?g|png)"
#: Its `search` finds a match in a cell that holds the path of an image.
IMAGE_CELL = re.compile(IMAGE_SUFFIX_PATTERN + r"\s*$", re.IGNORECASE)

_MAX_TITLE_LINES = 100  # how far down a sidecar's header may be
_MAX_LISTED_NAMES = 20  # in one message
_SKIP_CHUNK_CHARS = 1_000_000  # read at a time while skipping the rest of an overlong line
_PADDING = "\ufeff\x1a\0 \n"  # the BOM of a concatenated file, DOS's end of file, and the zeros that a crash leaves
#: The start of a data row of any sidecar: the format version, then an image
_SIDECAR_ROW = re.compile(rf'"?\d"?[{DELIMITERS}]"?[^{DELIMITERS}]+\.jpg"?[{DELIMITERS}]')


def find_file(directory: Path, name: str) -> Path | None:
    """Return the file `name` in `directory`, in any letter case, as Windows and macOS would find it."""
    path = directory / name
    if path.is_file():
        return path
    return min(filter(Path.is_file, directory.glob(name, case_sensitive=False)), default=None)


def detect_encoding(path: Path) -> str:
    """Return UTF-16 if `path` starts with its byte order mark, and otherwise UTF-8."""
    with path.open("rb") as file:
        return "utf-16" if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"


def read_lines(path: Path, max_chars: int = MAX_LINE_CHARS, encoding: str = "utf-8-sig") -> Iterator[str]:
    """Yield each line without its padding. A line longer than `max_chars` is truncated to `max_chars + 1`."""
    # Directory names come in any encoding and are never needed, so undecodable bytes are escaped, not rejected.
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        while line := file.readline(max_chars + 1):
            if len(line) <= max_chars or line.endswith("\n"):
                yield line.strip(_PADDING)
                continue
            yield line
            remainder = line
            while remainder and not remainder.endswith("\n"):
                remainder = file.readline(_SKIP_CHUNK_CHARS)


def check_plain_text(path: Path) -> None:
    """Raise UserError if the first line of `path` has NUL characters, as UTF-16 and binary files do."""
    first_line = next(read_lines(path), "")
    if "\0" in first_line.strip("\0"):
        raise UserError(
            f"{get_display_path(path)} is not plain text: it may be UTF-16 or a workbook. Save it as CSV (UTF-8)."
        )


def split_cells(line: str, delimiter: str) -> list[str]:
    """Split `line` at `delimiter`, and remove the quotes. A space as the delimiter matches any run of whitespace."""
    if '"' not in line:
        return line.split(None if delimiter == " " else delimiter)
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    # A spreadsheet that imported the whole line as one cell saves it inside quotes.
    nonempty_cells = [cell for cell in cells if cell]
    if len(nonempty_cells) == 1 and delimiter in nonempty_cells[0] and nonempty_cells[0] != line:
        return split_cells(nonempty_cells[0], delimiter)
    return cells


def normalize_heading(heading: str) -> str:
    """Return the letters of `heading`, in lowercase and in US spelling."""
    return re.sub("[^a-z]", "", heading.lower()).replace("centre", "center")


def format_names(names: Sequence[str]) -> str:
    """Format names from a file for a one-line message, whatever their number, length and characters."""
    quoted_names = [repr(name.strip()[:40]) for name in names[:_MAX_LISTED_NAMES]]
    if len(names) > _MAX_LISTED_NAMES:
        quoted_names.append("...")
    return ", ".join(quoted_names)


def get_image_key(path: str) -> str:
    """Return what identifies an image across a recording's files: its base name, in lowercase."""
    return path.replace("\\", "/").rpartition("/")[2].strip().lower()


@dataclass(frozen=True)
class Table:
    """A sidecar whose header has been read."""

    path: Path
    format_version: int  #: the newest that the caller can read
    delimiter: str
    headings: list[str]  #: as written
    column_indices: dict[str, int]  #: of the requested columns that the header has, and of `format`
    header_line_number: int

    def read_data_lines(self) -> Iterator[str]:
        """Yield the lines below the header, unparsed."""
        lines = itertools.islice(read_lines(self.path), self.header_line_number, None)
        for line_number, line in enumerate(lines, self.header_line_number + 1):
            if len(line) > MAX_LINE_CHARS:
                raise self.create_error(f"line {line_number}: {LINE_TOO_LONG}")
            yield line

    def read_rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Yield each row's line number and its cells by column. Cells that a truncated row lacks are empty."""
        column_count = len(self.headings)
        current_format = str(self.format_version)
        for line_number, line in enumerate(self.read_data_lines(), self.header_line_number + 1):
            cells = [cell.strip() for cell in split_cells(line, self.delimiter)]
            if not any(cells) or cells == self.headings:
                continue
            if len(cells) < column_count:
                cells += [""] * (column_count - len(cells))
            elif len(cells) > column_count and any(cells[column_count:]):
                raise self.create_error(
                    f"line {line_number} has {len(cells)} cells under {column_count} column names; "
                    f"a value that contains {self.delimiter!r} needs quotes"
                )
            row = {name: cells[index] for name, index in self.column_indices.items()}
            if row.get(FORMAT_COLUMN, current_format) != current_format:
                self.check_format(parse_localized_number(row[FORMAT_COLUMN]))
            yield line_number, row

    def check_format(self, version: float | None) -> None:
        """Raise UserError if `version` is newer than `format_version`."""
        if version is not None and version > self.format_version:
            raise UserError(f"{get_display_path(self.path)} has format {version:g}, which needs a newer steerclone.")

    def create_error(self, cause: str) -> UserError:
        return _create_error(self.path, cause)


def open_table(
    path: Path, columns: Sequence[str], *, optional_columns: Sequence[str] = (), format_version: int = 1
) -> Table | None:
    """Read the header of the sidecar at `path`.

    Args:
        path: The sidecar. Its name is matched in any letter case.
        columns: The required columns. The first is the one that names the image.
        optional_columns: Columns that are read if the header has them.
        format_version: The newest format that the caller can read.

    Returns:
        None if there is no such file, or if it is another tool's file of the same name, which is logged.

    Raises:
        UserError: The file is a sidecar, but its header is absent, lacks one of `columns` or repeats a column.
    """
    existing_path = find_file(path.parent, path.name)
    if existing_path is None:
        return None
    path = existing_path
    check_plain_text(path)
    name_by_heading = {normalize_heading(name): name for name in (FORMAT_COLUMN, *columns, *optional_columns)}
    expected_header = ",".join(name_by_heading.values())
    for line_number, line in enumerate(itertools.islice(read_lines(path), _MAX_TITLE_LINES), 1):
        for delimiter in DELIMITERS:
            headings = [cell.strip() for cell in split_cells(line, delimiter)]
            names = [name_by_heading.get(normalize_heading(heading)) for heading in headings]
            known_names = [name for name in names if name]
            missing_names = [name for name in columns if name not in known_names]
            has_key_columns = FORMAT_COLUMN in known_names and columns[0] in known_names
            is_partial_header = has_key_columns or 2 * len(known_names) > len(name_by_heading)
            is_sentence = delimiter == " " and 2 * len(known_names) <= len(headings)
            if is_sentence or (missing_names and not is_partial_header):
                continue
            if missing_names or len(set(known_names)) < len(known_names):
                defect = f"has no column {missing_names[0]!r}" if missing_names else "repeats a column"
                raise _create_error(
                    path, f"its header {defect}; found {format_names(headings)}; expected {expected_header}"
                )
            column_indices = {name: index for index, name in enumerate(names) if name}
            return Table(path, format_version, delimiter, headings, column_indices, line_number)
        if _SIDECAR_ROW.match(line):
            raise _create_error(path, f"line {line_number} is not below a header such as {expected_header}")
    log_once(f"{get_display_path(path)} is ignored: it has no header with the columns {', '.join(columns)}.")
    return None


def _create_error(path: Path, cause: str) -> UserError:
    return UserError(
        f"cannot read {get_display_path(path)}: {cause}. Correct the file, or delete it to continue without it."
    )
