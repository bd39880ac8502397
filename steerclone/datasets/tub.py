"""The parser of Donkeycar's recordings (tubs), in versions 1 and 2. A row's `line` is its record's index."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from steerclone.datasets import layout
from steerclone.datasets.alignment import InvalidRowError
from steerclone.datasets.archives import get_display_path
from steerclone.datasets.driving_log import DrivingLog, LogRow, SkippedRow, get_base_name
from steerclone.datasets.table import LINE_TOO_LONG, MAX_LINE_CHARS, format_names, read_lines
from steerclone.utils.errors import UserError
from steerclone.utils.text import format_count

#: A tub is identified by the first of these files that it has. Version 2 has the first two, and version 1 the rest.
MARKER_NAMES = (
    layout.TUB_MANIFEST_NAME,
    "catalog_0.catalog",
    layout.TUB_METADATA_NAME,
    "record_0.json",
    "record_1.json",
)
IMAGE_KEY = "cam/image_array"
STEERING_KEYS = ("user/angle", "user/steering")
MAX_INDEX_LIST_CHARS = 20_000_000  # the deleted indices are one line, which this limits to about two million

_DATA_FILE = re.compile(f"{layout.TUB_CATALOG_PATTERN}(_manifest)?|{layout.TUB_RECORD_PATTERN}", re.ASCII)
_DEFAULT_CATALOG_LENGTH = 1000  # records in each catalog, unless the manifest gives `max_len`
_MAX_CONTROL_MAGNITUDE = 1.001  # 1, with a tolerance for rounding
_MAX_TIMESTAMP_MS = 1e15  # a greater value is corrupted
_MAX_RECORD_COUNT = 10**9  # a greater index or catalog length is corrupted

type _Record = dict[str, Any]
type _Catalog = tuple[int, Path]  #: the number in the file's name, and its path
#: Each record's index, with the record or else the reason that it cannot be parsed
type _IndexedRecords = Iterator[tuple[int, _Record | str]]


class TubContents(NamedTuple):
    records: _IndexedRecords
    deleted_indices: set[int]
    notes: list[str]


def find_tub_marker(directory: Path) -> Path | None:
    """Return the file that identifies the tub in `directory`, as `driving_log.csv` does a simulator's recording."""
    if not (has_catalogs(directory) or any(directory.glob("record_*.json"))):
        return None
    return next((directory / name for name in MARKER_NAMES if (directory / name).is_file()), None)


def resolve_tub_file(path: Path) -> Path | None:
    """Return the marker of the tub that has the catalog, manifest or record `path`, or None for any other file.

    Exclusions are stored by the marker's name, so every file of a tub must resolve to the same one.

    Raises:
        UserError: `path` is a catalog or a record, and its directory has no marker.
    """
    is_data_file = _DATA_FILE.fullmatch(path.name) is not None
    if not (is_data_file or is_tub_marker(path)):
        return None
    marker_path = find_tub_marker(path.parent)
    if is_data_file and marker_path is None:
        raise UserError(f"{path} is part of an incomplete tub: its directory has none of {', '.join(MARKER_NAMES)}.")
    return marker_path


def read_tub(marker_path: Path) -> DrivingLog:
    """Parse the tub that `marker_path` identifies, without its deleted records and those of the autopilot.

    Raises:
        UserError: The tub has no valid record, or its list of deleted records is corrupted.
    """
    directory = marker_path.parent
    records, deleted_indices, notes = open_tub(directory)
    rows: list[LogRow] = []
    times_s: list[float | None] = []
    skipped_rows: list[SkippedRow] = []
    deleted_count = 0
    autopilot_count = 0
    for index, record in records:
        if index in deleted_indices or (isinstance(record, dict) and record.get("__empty__")):
            deleted_count += 1
        elif isinstance(record, str):
            skipped_rows.append(SkippedRow(index, record))
        elif record.get("user/mode", "user") != "user":
            autopilot_count += 1
        else:
            try:
                rows.append(_convert_to_row(index, record))
                times_s.append(_get_time_s(record))
            except InvalidRowError as error:
                skipped_rows.append(SkippedRow(index, str(error)))

    if deleted_count or autopilot_count:
        deleted_text = format_count(deleted_count, "deleted record")
        notes.append(f"skipped {deleted_text}, and {autopilot_count:,} that the autopilot drove")
    if not rows:
        causes = notes + [f"record {row.line_number}: {row.reason}" for row in skipped_rows[:1]]
        cause = "; ".join(causes) or "it is empty"
        raise UserError(f"the tub {get_display_path(directory)} has no usable records ({cause}).")
    return DrivingLog(marker_path, rows, skipped_rows, times_s, notes)


def is_tub_marker(path: Path) -> bool:
    return path.name in MARKER_NAMES


def open_tub(directory: Path) -> TubContents:
    """Open a tub of either version. Raises UserError if its list of deleted records is corrupted."""
    return _open_v2_tub(directory) if has_catalogs(directory) else _open_v1_tub(directory)


def has_catalogs(directory: Path) -> bool:
    """Return whether `directory` has a tub of version 2."""
    return any(directory.glob("catalog_*.catalog"))


def _convert_to_row(index: int, record: _Record) -> LogRow:
    if IMAGE_KEY not in record:
        raise InvalidRowError(_describe_missing_key("image", record, (IMAGE_KEY,)))
    steering_key = next((key for key in STEERING_KEYS if key in record), None)
    if steering_key is None:
        raise InvalidRowError(_describe_missing_key("steering", record, STEERING_KEYS))
    image_path = record[IMAGE_KEY]
    if not isinstance(image_path, str):
        raise InvalidRowError("it names no image")
    steering = _convert_to_float(record[steering_key], _MAX_CONTROL_MAGNITUDE)
    if steering is None:
        raise InvalidRowError("it has no steering from -1 to 1")
    throttle = _convert_to_float(record.get("user/throttle"), _MAX_CONTROL_MAGNITUDE)
    image_name = get_base_name(image_path.replace("\\", "/"))
    center = f"{layout.TUB_IMAGE_DIRECTORY}/{image_name}"
    return LogRow(index, center, left=None, right=None, steering=steering, throttle=throttle, brake=None, speed=None)


def _get_time_s(record: _Record) -> float | None:
    time_ms = _convert_to_float(record.get("_timestamp_ms", record.get("milliseconds")), _MAX_TIMESTAMP_MS)
    return None if time_ms is None else time_ms / 1000


def _describe_missing_key(role: str, record: _Record, accepted_keys: tuple[str, ...]) -> str:
    return f"it has no {role} key; found {format_names(list(record))}; accepted: {', '.join(accepted_keys)}"


def _open_v1_tub(directory: Path) -> TubContents:
    """Open a tub that has a JSON file for each record."""
    deleted_indices: set[int] = set()
    exclusions_path = directory / layout.TUB_EXCLUSIONS_NAME
    if exclusions_path.is_file():
        exclusions = _parse_json(_read_text(exclusions_path, MAX_INDEX_LIST_CHARS))
        deleted_indices = _validate_indices(exclusions, exclusions_path)
    record_files = _list_numbered_files(directory, layout.TUB_RECORD_PATTERN)
    records = ((index, _parse_record(_read_text(path, MAX_LINE_CHARS))) for index, path in record_files)
    return TubContents(records, deleted_indices, notes=[])


def _open_v2_tub(directory: Path) -> TubContents:
    """Open a tub that has catalogs, with a line of JSON for each record."""
    catalogs = _list_numbered_files(directory, layout.TUB_CATALOG_PATTERN)
    manifest_path = directory / layout.TUB_MANIFEST_NAME
    if not manifest_path.is_file():
        return TubContents(_read_catalogs(catalogs, _DEFAULT_CATALOG_LENGTH), set(), notes=[])

    manifest = _read_manifest(manifest_path)
    deleted_indices = _validate_indices(manifest.get("deleted_indexes"), manifest_path)
    catalog_length = int(_convert_to_float(manifest.get("max_len"), _MAX_RECORD_COUNT) or _DEFAULT_CATALOG_LENGTH)
    listed_names = manifest["paths"] if isinstance(manifest.get("paths"), list) else []
    existing_names = [path.name for _, path in catalogs]
    notes = [f"{name!s:.60} is missing" for name in listed_names if name not in existing_names]
    if any(name in existing_names for name in listed_names):
        catalogs, ignored_catalogs = _select_catalogs(catalogs, listed_names, catalog_length)
        if ignored_catalogs:
            record_count = sum(1 for _ in _read_catalogs(ignored_catalogs, catalog_length))
            notes.append(
                f"ignored {format_count(record_count, 'record')} in {format_count(len(ignored_catalogs), 'catalog')} "
                f"that {manifest_path.name} does not list, as Donkeycar does"
            )
    return TubContents(_read_catalogs(catalogs, catalog_length), deleted_indices, notes)


def _select_catalogs(
    catalogs: list[_Catalog], listed_names: list[Any], catalog_length: int
) -> tuple[list[_Catalog], list[_Catalog]]:
    """Return the catalogs to read, and those to ignore. At least one must be listed.

    A recording that was killed may leave unlisted catalogs that continue the last listed one.
    """
    selected = [(number, path) for number, path in catalogs if path.name in listed_names]
    ignored = []
    for catalog in catalogs:
        number, path = catalog
        if path.name in listed_names:
            continue
        if number == selected[-1][0] + 1 and _is_continuation(selected[-1], catalog, catalog_length):
            selected.append(catalog)
        else:
            ignored.append(catalog)
    return selected, ignored


def _is_continuation(previous_catalog: _Catalog, catalog: _Catalog, catalog_length: int) -> bool:
    """Return whether `catalog` starts with the next index of the same session, and at no earlier time."""
    previous_records = list(_read_catalogs([previous_catalog], catalog_length))
    records = list(_read_catalogs([catalog], catalog_length))
    if not previous_records or not records or records[0][0] != previous_records[-1][0] + 1:
        return False
    last_record = next((record for _, record in reversed(previous_records) if isinstance(record, dict)), {})
    first_record = next((record for _, record in records if isinstance(record, dict)), {})
    # A session id is a date and a count, so two tubs of the same day may share one.
    is_same_session = first_record.get("_session_id") == last_record.get("_session_id")
    return is_same_session and (_get_time_s(first_record) or 0) >= (_get_time_s(last_record) or 0)


def _read_manifest(path: Path) -> dict[str, Any]:
    """Return the JSON object on the manifest's last line, which describes the catalogs; empty if it is invalid."""
    last_line = ""
    for line in read_lines(path, MAX_INDEX_LIST_CHARS):
        if line.strip():
            last_line = line
    manifest = _parse_json(last_line)
    return manifest if isinstance(manifest, dict) else {}


def _read_catalogs(catalogs: list[_Catalog], catalog_length: int) -> _IndexedRecords:
    for catalog_number, path in catalogs:
        index = catalog_number * catalog_length
        for line in filter(None, read_lines(path)):
            record = _parse_record(line)
            # A corrupted line may span several records, so a record's stored index takes precedence over the count.
            stored_index = record.get("_index") if isinstance(record, dict) else None
            if type(stored_index) is int and 0 <= stored_index < _MAX_RECORD_COUNT:
                index = stored_index
            yield index, record
            index += 1


def _list_numbered_files(directory: Path, pattern: str) -> list[tuple[int, Path]]:
    """Return the sorted (number, path) of the files whose names match `pattern`, whose first group is the number."""
    numbered_files = []
    for path in directory.iterdir():
        match = re.fullmatch(pattern, path.name, re.ASCII)
        if match and path.is_file():
            numbered_files.append((int(match[1]), path))
    return sorted(numbered_files)


def _validate_indices(indices: Any, source_path: Path) -> set[int]:
    if not isinstance(indices, list) or not all(type(index) is int for index in indices):
        raise UserError(
            f"{get_display_path(source_path)} is damaged, so which records were deleted is unknown. "
            "Remove it to use them all."
        )
    return set(indices)


def _read_text(path: Path, max_chars: int) -> str:
    """Return the text of `path`, truncated to `max_chars + 1` if it is longer."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        return file.read(max_chars + 1)


def _parse_json(text: str) -> Any:
    """Return the value in `text`, or None if it is not valid JSON."""
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        return None


def _parse_record(text: str) -> _Record | str:
    """Return the record in `text`, or the reason that it cannot be parsed."""
    if len(text) > MAX_LINE_CHARS:
        return LINE_TOO_LONG
    record = _parse_json(text.strip("\0"))
    return record if isinstance(record, dict) else "it is damaged"


def _convert_to_float(value: Any, max_magnitude: float) -> float | None:
    """Return `value` as a float, or None unless it is a JSON number within `max_magnitude` of zero."""
    return float(value) if type(value) in (int, float) and abs(value) <= max_magnitude else None
