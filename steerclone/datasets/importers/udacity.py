"""Udacity's Challenge 2: `interpolated.csv`, with the rows of three cameras interleaved. The center one is used."""

import dataclasses
import re
from pathlib import Path

from steerclone.datasets.importers import delimited
from steerclone.datasets.importers.options import ImportOptions

TITLE = "Udacity's Challenge 2"
DEFAULTS = {
    "columns": {"image": "filename", "time": "timestamp", "steering": "angle"},
    "steering_unit": "radians",
    "full_lock": 8.2,  # the limit of the Lincoln MKZ's drive-by-wire kit
    "positive_steering": "left",
    "speed_unit": "m/s",
    "time_unit": "ns",
    "coordinate_unit": "degrees",
}

#: In `frame_id` or `filename`
_SIDE_CAMERA = re.compile(r"^\s*(left|right)(_camera)?\s*$|(^|[/\\])(left|right)[/\\][^/\\]+$", re.IGNORECASE)
_TIMESTAMP_NAME = re.compile(r"(?<!\d)\d{19}\.\w+$")


def matches_log(path: Path) -> bool:
    headings = delimited.detect_layout(path).headings
    return all(delimited.find_column(headings, name) for name in ("timestamp", "frame_id", "filename", "angle"))


def read_columns(path: Path, options: ImportOptions) -> delimited.TextColumns:
    side_count = 0

    def is_center_row(cells: list[str]) -> bool:
        nonlocal side_count
        is_side = any(map(_SIDE_CAMERA.search, cells))
        side_count += is_side
        return not is_side

    columns = delimited.read_columns(path, options, is_center_row)
    if side_count:
        columns.notes.append(f"the {side_count:,} rows of the side cameras are not used, as their offsets are unknown")
    # A spreadsheet rounds the 19 digits of a timestamp to as few as six, but leaves those in the image's name.
    image_names = columns.cells.get("image", [])
    if image_names and options.columns["time"] == "timestamp" and all(map(_TIMESTAMP_NAME.search, image_names)):
        return dataclasses.replace(columns, cells=columns.cells | {"time": image_names})
    return columns
