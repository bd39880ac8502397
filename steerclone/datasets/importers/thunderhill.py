"""PolySync's logs from Thunderhill Raceway: `output.txt`, and the copies of it that pandas and spreadsheets saved.

The images are flipped vertically, not rotated: their horizontal motion agrees with the yaw from the GPS. The throttle
is uninitialized memory, and the heading and the brake are always zero. The timestamps in the image names are those of
a replay about five times faster than the drive, so the clock is measured from the positions and velocities.
"""

from pathlib import Path

from steerclone.datasets.importers import delimited
from steerclone.datasets.importers.options import ImportOptions

TITLE = "a Thunderhill log"
DEFAULTS = {
    "columns": {
        "image": "path",
        "time": "path",
        "velocity_east": "vel0",
        "velocity_north": "vel1",
        **dict.fromkeys(("throttle", "brake", "speed"), ""),
    },
    "steering_unit": "radians",
    "full_lock": 9.2,  # the steering wheel's stop is at 9.13 in these logs
    "positive_steering": "left",
    "speed_unit": "m/s",
    "time_unit": "us",
    "coordinate_unit": "radians",
    "flip": "vertical",
}


def matches_log(path: Path) -> bool:
    headings = delimited.detect_layout(path).headings
    return all(delimited.find_column(headings, name) for name in ("path", "vel0", "vel1", "steering"))


def read_columns(path: Path, options: ImportOptions) -> delimited.TextColumns:
    return delimited.read_columns(path, options)
