"""SullyChen's `data.txt`: `0.jpg 12.5` in 2017, and `0.jpg 12.5,2018-07-01 17:09:44:912` in 2018."""

import itertools
import re
from pathlib import Path

from steerclone.datasets.driving_log import SkippedRow
from steerclone.datasets.importers.delimited import MAX_TITLE_LINES, TextColumns, read_numbered_lines
from steerclone.datasets.importers.options import ImportOptions
from steerclone.datasets.table import IMAGE_SUFFIX_PATTERN, MAX_LINE_CHARS

TITLE = "SullyChen's data"
DEFAULTS = {
    "steering_unit": "degrees",
    "full_lock": 540.0,  # a turn and a half of the steering wheel
    "positive_steering": "right",
    "frame_rate_hz": 30.0,
}

_SEPARATOR = r"[\s,;]+"
_ROW = re.compile(
    rf"(?:\d*{_SEPARATOR})?"  # pandas' index
    rf"(?P<image>[^\s,;]+{IMAGE_SUFFIX_PATTERN}){_SEPARATOR}"
    r"(?P<steering>[^\s\d,;]?\d+(?:[.,]\d+)?(?:e[-+]?\d+)?)"
    rf"(?:{_SEPARATOR}(?P<time>\d{{4}}-\d\d?-\d\d?{_SEPARATOR}[\d:.]+)(?:[\t,;].*)?)?[\s,;]*",
    re.IGNORECASE,
)
_NUMBERED_IMAGE = re.compile(r"(?:^|/)(\d{1,9})\.\w+$")
_IMAGE_DIRECTORY = "data"  # in 2018; in 2017 the images are beside the log, where they are also looked for


def matches_log(path: Path) -> bool:
    if path.suffix.lower() != ".txt":
        return False
    matches = [_match_row(line) for _, line in itertools.islice(read_numbered_lines(path), MAX_TITLE_LINES)]
    return 2 * sum(bool(match and _NUMBERED_IMAGE.search(match["image"])) for match in matches) > len(matches)


def read_columns(path: Path, options: ImportOptions) -> TextColumns:
    roles = ("image", "steering", "time")
    columns = TextColumns({role: role for role in roles}, {role: [] for role in roles})
    for line_number, line in read_numbered_lines(path):
        match = _match_row(line)
        if match:
            image = match["image"] if options.image_directory else f"{_IMAGE_DIRECTORY}/{match['image']}"
            time = re.sub(_SEPARATOR, " ", match["time"] or "")
            columns.append_row(line_number, {"image": image, "steering": match["steering"], "time": time})
        else:
            columns.skipped_rows.append(SkippedRow(line_number, "it is not an image's name followed by an angle"))
    if not any(columns.cells["time"]):
        del columns.cells["time"]
        numbers = [_NUMBERED_IMAGE.search(image) for image in columns.cells["image"]]
        if all(numbers):
            columns.frame_numbers = [int(match[1]) for match in numbers if match]
    return columns


def _match_row(line: str) -> re.Match[str] | None:
    return _ROW.fullmatch(line.replace('"', "").strip()) if len(line) <= MAX_LINE_CHARS else None
