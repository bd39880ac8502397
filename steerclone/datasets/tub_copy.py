"""A copy of a Donkeycar tub in its own version, with some records deleted and the steering of others replaced."""

import json
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from itertools import batched
from pathlib import Path
from typing import Any

from steerclone.datasets import layout, tub
from steerclone.datasets.discovery import ImageFinder
from steerclone.datasets.driving_log import get_base_name
from steerclone.datasets.table import read_lines

_CATALOG_LENGTH = 1000  # Donkeycar's default
_MAX_LOST_RECORD_COUNT = 100_000  # an index that implies more is corrupted
_MANIFEST_LINE_TYPES = [list, list, dict, dict, dict]  # inputs, types, user metadata, sessions and catalogs
_FIELD_TYPES = {bool: "boolean", int: "int", float: "float", list: "list"}
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png")
_EMPTY_KEY = "__empty__"  # marks a line that holds no record

type _Record = dict[str, Any]


def write_tub_copy(
    source_directory: Path, output_directory: Path, deleted_indices: Set[int], steering_by_index: Mapping[int, float]
) -> None:
    """Copy a tub into the existing, empty `output_directory`. All other fields and records are unchanged.

    Version 2 lists deleted records in its manifest, so Donkeycar can restore them. Version 1 omits their files.

    Args:
        source_directory: The tub, which is only read.
        output_directory: Receives the records, and every image that one of them names.
        deleted_indices: The records to delete, in addition to those that are already deleted or corrupted.
        steering_by_index: The new steering of each record that changes.
    """
    contents = tub.open_tub(source_directory)
    records: list[tuple[int, _Record]] = [
        (index, record if isinstance(record, dict) else {_EMPTY_KEY: True}) for index, record in contents.records
    ]
    all_deleted_indices = {*deleted_indices, *contents.deleted_indices}
    index_counts = Counter(index for index, _ in records)
    for index, record in records:
        if record.get(_EMPTY_KEY) or (index in steering_by_index and index_counts[index] > 1):  # which is ambiguous
            all_deleted_indices.add(index)
        elif index in steering_by_index:
            record[next(key for key in tub.STEERING_KEYS if key in record)] = steering_by_index[index]

    if tub.has_catalogs(source_directory):
        _write_v2_tub(source_directory, output_directory, *_align_records(records, all_deleted_indices))
    else:
        retained_records = {index: record for index, record in records if index not in all_deleted_indices}
        _write_v1_tub(source_directory, output_directory, retained_records)


def _align_records(
    records: Sequence[tuple[int, _Record]], deleted_indices: Set[int]
) -> tuple[list[_Record], list[int]]:
    """Return the records with each `_index` equal to its position, and the deleted positions.

    Donkeycar identifies a record by its position. So a line that the source has lost becomes a deleted, empty record,
    and the records after a repeated index are renumbered.
    """
    aligned_records: list[_Record] = []
    deleted_positions = []
    max_index = len(records) + _MAX_LOST_RECORD_COUNT
    for index, record in records:
        while len(aligned_records) < index <= max_index:
            deleted_positions.append(len(aligned_records))
            aligned_records.append({_EMPTY_KEY: True, "_index": len(aligned_records)})
        if index in deleted_indices:
            deleted_positions.append(len(aligned_records))
        aligned_records.append(record | {"_index": len(aligned_records)})
    return aligned_records, deleted_positions


def _write_v1_tub(source_directory: Path, output_directory: Path, records: Mapping[int, _Record]) -> None:
    _copy_images(list(records.values()), source_directory, output_directory)
    for index, record in records.items():
        _write_json_lines(output_directory / f"record_{index}.json", [record])
    metadata_path = source_directory / layout.TUB_METADATA_NAME
    if metadata_path.is_file():
        shutil.copyfile(metadata_path, output_directory / metadata_path.name)
    else:
        field_types = _infer_field_types(list(records.values()))
        metadata = {"inputs": list(field_types), "types": list(field_types.values())}
        _write_json_lines(output_directory / metadata_path.name, [metadata])


def _write_v2_tub(
    source_directory: Path, output_directory: Path, records: Sequence[_Record], deleted_positions: list[int]
) -> None:
    image_directory = output_directory / layout.TUB_IMAGE_DIRECTORY
    image_directory.mkdir()
    _copy_images(records, source_directory, image_directory)
    *header, catalog_metadata = _read_manifest(source_directory, records)
    catalog_length = catalog_metadata.get("max_len")
    if type(catalog_length) is not int or not 0 < catalog_length < 10**9:
        catalog_length = _CATALOG_LENGTH

    catalog_names = []
    for number, catalog_records in enumerate(batched(records, catalog_length, strict=False)):
        catalog_path = output_directory / f"catalog_{number}.catalog"
        catalog_names.append(catalog_path.name)
        line_index_path = catalog_path.with_suffix(".catalog_manifest")
        line_index = {
            "created_at": header[-1].get("created_at", 0),
            "line_lengths": _write_json_lines(catalog_path, catalog_records),
            "path": line_index_path.name,
            "start_index": number * catalog_length,
        }
        _write_json_lines(line_index_path, [line_index])
    catalog_metadata |= {
        "paths": catalog_names,
        "current_index": len(records),
        "max_len": catalog_length,
        "deleted_indexes": deleted_positions,
    }
    _write_json_lines(output_directory / layout.TUB_MANIFEST_NAME, [*header, catalog_metadata])


def _read_manifest(directory: Path, records: Sequence[_Record]) -> list[Any]:
    """Return the values of the manifest's lines. If it is missing or incomplete, derive them from `records`."""
    try:
        lines = read_lines(directory / layout.TUB_MANIFEST_NAME, tub.MAX_INDEX_LIST_CHARS)
        values = [json.loads(line) for line in lines if line.strip()]
    except FileNotFoundError, ValueError, RecursionError:
        values = []
    if list(map(type, values)) == _MANIFEST_LINE_TYPES:
        return values
    field_types = _infer_field_types(records)
    return [list(field_types), list(field_types.values()), {}, {}, {}]


def _infer_field_types(records: Sequence[_Record]) -> dict[str, str]:
    """Return Donkeycar's type name for each field, except the private ones."""
    values = {key: value for record in records for key, value in record.items() if value is not None}
    return {
        key: "image_array" if _is_image_name(value) else _FIELD_TYPES.get(type(value), "str")
        for key, value in values.items()
        if not key.startswith("_")
    }


def _is_image_name(value: object) -> bool:
    return isinstance(value, str) and value.lower().endswith(_IMAGE_SUFFIXES)


def _copy_images(records: Sequence[_Record], source_directory: Path, image_directory: Path) -> None:
    """Copy the images of every camera, and replace any path in `records` with the file name of the copy."""
    finder = ImageFinder(source_directory)
    for record in records:
        for key, value in record.items():
            if _is_image_name(value) or (key == tub.IMAGE_KEY and isinstance(value, str)):
                name = get_base_name(value.replace("\\", "/"))
                if source_path := finder.find_image(f"{layout.TUB_IMAGE_DIRECTORY}/{name}"):
                    shutil.copyfile(source_path, image_directory / name)
                    record[key] = name


def _write_json_lines(path: Path, values: Sequence[object]) -> list[int]:
    """Write each value as a line of ASCII, and return the length of each line in bytes."""
    lines = [f"{json.dumps(value)}\n".encode() for value in values]
    path.write_bytes(b"".join(lines))
    return list(map(len, lines))
