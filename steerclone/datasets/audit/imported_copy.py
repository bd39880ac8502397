"""A copy of an imported recording as a CSV in the project's units, with upright images and its own options file."""

import math
import shutil
from pathlib import Path

import pandas as pd

from steerclone.datasets.importers.options import OPTIONS_FORMAT
from steerclone.datasets.layout import IMAGE_DIRECTORY, OPTIONS_FILE_NAME
from steerclone.utils import files

_LOG_NAME = "log.csv"
#: The importer's role for each column of `Recording.table`
_ROLES = {
    "time_s": "time",
    "steering": "steering",
    "throttle": "throttle",
    "brake": "brake",
    "speed": "speed",
    "path_x_m": "east",
    "path_z_m": "north",
    "path_heading_rad": "heading",
}
_OPTIONS = f"""\
format = {OPTIONS_FORMAT}
log = "{_LOG_NAME}"
reader = "csv"
steering_unit = "normalized"  # 1 is the full_lock of the original
positive_steering = "right"
speed_unit = "mph"
time_unit = "s"
time_scale = 1
heading_unit = "radians"
positive_heading = "right"
max_width = 4096  # the images are already reduced
"""


def write_imported_copy(table: pd.DataFrame, image_paths: list[str], output_directory: Path) -> None:
    """Write rows of `Recording.table`, and the center image of each, into the existing, empty `output_directory`."""
    (output_directory / IMAGE_DIRECTORY).mkdir()
    names = [name for name in _ROLES if name in table and table[name].notna().any()]
    log_rows = []
    for index, (source_path, values) in enumerate(zip(image_paths, table[names].to_numpy().tolist(), strict=True)):
        relative_path = f"{IMAGE_DIRECTORY}/{index:07}{Path(source_path).suffix}"
        shutil.copyfile(source_path, output_directory / relative_path)
        log_rows.append([relative_path, *("" if math.isnan(value) else value for value in values)])
    roles = ["image", *(_ROLES[name] for name in names)]
    files.write_csv(output_directory / _LOG_NAME, roles, log_rows)
    column_options = "".join(f'columns.{role} = "{role}"\n' for role in roles)
    files.write_text(output_directory / OPTIONS_FILE_NAME, _OPTIONS + column_options)
