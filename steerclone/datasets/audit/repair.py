"""A repaired copy of a recording: steering and camera columns are corrected, and other suspect rows are dropped."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from steerclone.core.arrays import BoolArray, FloatArray, IntArray
from steerclone.core.geometry import CAMERAS
from steerclone.datasets.audit.imported_copy import write_imported_copy
from steerclone.datasets.audit.issues import AuditIssue, IssueType
from steerclone.datasets.audit.result import AuditResult
from steerclone.datasets.discovery import require_outside_frame_directories
from steerclone.datasets.driving_log import LOG_COLUMNS, NUMERIC_COLUMNS
from steerclone.datasets.duplicates import mark_repaired_copy
from steerclone.datasets.layout import (
    CAMERA_FILE_NAME,
    COMMANDS_FILE_NAME,
    LOG_NAME,
    OPTIONAL_ENTRY_NAMES,
)
from steerclone.datasets.recording import CENTER_CAMERA, Recording
from steerclone.datasets.speed_units import UnitSource
from steerclone.datasets.table import find_file
from steerclone.datasets.tub_copy import write_tub_copy
from steerclone.utils import files
from steerclone.utils.errors import UserError


@dataclass(frozen=True)
class _RepairPlan:
    is_retained: BoolArray  #: (row_count,)
    steering: FloatArray  #: (row_count,)
    camera_columns: IntArray  #: (row_count, 3) the original column of each camera's image


def validate_repair_directory(recording: Recording, output_directory: Path) -> None:
    """Raise UserError if `output_directory` is in use or inside the recording."""
    files.validate_new_directory(output_directory)
    require_outside_frame_directories(output_directory)
    if output_directory.resolve().is_relative_to(recording.log_path.resolve().parent):
        raise UserError(
            f"{output_directory} is inside the recording, which is never modified. Name a directory outside it."
        )


def write_repaired_copy(result: AuditResult, output_directory: Path) -> int:
    """Write a repaired copy atomically, without the excluded rows, and return its number of rows.

    The copy of a tub is a tub of the same version. That of an imported log is a CSV with a `recording.toml`.

    Raises:
        UserError: No row would remain.
    """
    recording = result.recording
    plan = _plan_repairs(result)
    if not plan.is_retained.any():
        raise UserError(
            f"every {recording.row_noun} of {recording.name} is suspect or excluded, so no copy is written."
        )
    with files.create_directory_atomically(output_directory) as staging_directory:
        if recording.is_tub:
            _write_tub(recording, plan, staging_directory)
        elif recording.is_imported:
            table = recording.table.assign(steering=plan.steering + 0.0)[plan.is_retained]
            image_paths = [recording.image_paths[row][CENTER_CAMERA] or "" for row in np.flatnonzero(plan.is_retained)]
            write_imported_copy(table, image_paths, staging_directory)
        else:
            _write_driving_log(recording, plan, staging_directory)
        _copy_camera_file(recording, staging_directory)
        mark_repaired_copy(staging_directory, recording.log_path)
    return int(plan.is_retained.sum())


def _write_tub(recording: Recording, plan: _RepairPlan, output_directory: Path) -> None:
    indices = recording.get_column("line")
    deleted_indices = {*indices[~plan.is_retained].tolist(), *(row.line_number for row in recording.skipped_rows)}
    is_changed = plan.is_retained & (plan.steering != recording.get_column("steering"))
    steering_by_index = dict(zip(indices[is_changed].tolist(), plan.steering[is_changed].tolist(), strict=True))
    write_tub_copy(recording.log_path.parent, output_directory, deleted_indices, steering_by_index)


def _write_driving_log(recording: Recording, plan: _RepairPlan, output_directory: Path) -> None:
    steering = plan.steering + 0.0  # turns -0.0 into 0.0
    numeric_values = recording.table.assign(steering=steering)[list(NUMERIC_COLUMNS)].to_numpy()
    has_commands_sidecar = find_file(recording.log_path.parent, COMMANDS_FILE_NAME) is not None
    has_command_column = bool(recording.table["command"].notna().any()) and not has_commands_sidecar

    (output_directory / "IMG").mkdir()
    log_rows = []
    for row in np.flatnonzero(plan.is_retained).tolist():
        paths = recording.image_paths[row]
        cells: list[str | float] = [
            _copy_image(paths[column], paths[camera], output_directory, row)
            for camera, column in enumerate(plan.camera_columns[row])
        ]
        cells += ["" if math.isnan(value) else float(value) for value in numeric_values[row]]
        if has_command_column:
            cells.append(recording.get_command(row).stored_name)
        log_rows.append(cells)
    header = _build_header(recording, has_command_column=has_command_column)
    files.write_csv(output_directory / LOG_NAME, header, log_rows)
    _copy_sidecars(recording, output_directory)


def _copy_camera_file(recording: Recording, output_directory: Path) -> None:
    """The file of `--camera` takes precedence, as it did in the audit."""
    if source_path := recording.find_camera_file():
        shutil.copyfile(source_path, output_directory / CAMERA_FILE_NAME)


def _plan_repairs(result: AuditResult) -> _RepairPlan:
    image_mask = result.recording.get_image_mask()
    logged_steering = result.recording.get_column("steering")
    plan = _RepairPlan(
        is_retained=image_mask[:, CENTER_CAMERA] & ~result.recording.table["excluded"].to_numpy(),
        steering=logged_steering.copy(),
        camera_columns=np.tile(np.arange(len(CAMERAS)), (len(image_mask), 1)),
    )
    for issue in result.issues:
        match issue.type:
            case IssueType.INVERTED_STEERING:
                plan.steering[issue.rows] = -logged_steering[issue.rows]
            case IssueType.STEERING_LAG:
                _repair_lag(plan, issue, logged_steering)
            case IssueType.SWAPPED_CAMERAS:
                plan.camera_columns[issue.rows] = issue.camera_columns
                plan.is_retained[issue.rows] &= image_mask[issue.rows].all(axis=1)
            case _:
                plan.is_retained[issue.rows] = False
    return plan


def _repair_lag(plan: _RepairPlan, issue: AuditIssue, logged_steering: FloatArray) -> None:
    rows = issue.rows
    shifted_rows = rows + issue.lag_rows
    source_rows = shifted_rows.clip(rows[0], rows[-1])
    plan.steering[rows] = logged_steering[source_rows]
    plan.is_retained[rows[source_rows != shifted_rows]] = False  # their steering was never logged
    # The boundaries of the segment are uncertain, so a margin is dropped on each side.
    margin = np.arange(1, 2 * abs(issue.lag_rows))
    margin_rows = np.concatenate([rows[0] - margin, rows[-1] + margin])
    plan.is_retained[margin_rows.clip(0, len(plan.is_retained) - 1)] = False


def _build_header(recording: Recording, *, has_command_column: bool) -> list[str]:
    """The copy states its unit if the original needed to, so that the unit is never detected a second time."""
    header = list(LOG_COLUMNS)
    if recording.speed_unit.source == UnitSource.HEADER or recording.speed_unit.name != "mph":
        header[header.index("speed")] = "speed_mph"
    if has_command_column:
        header.append("command")
    return header


def _copy_image(source_path: str | None, name_path: str | None, output_directory: Path, row: int) -> str:
    """Copy `source_path` under the file name of `name_path`. Return its path for the log, or "" if either is None."""
    if not source_path or not name_path:
        return ""
    relative_path = f"IMG/{Path(name_path).name}"
    if (output_directory / relative_path).exists():  # the recording has images of one name in several directories
        relative_path = f"IMG/{row}_{Path(name_path).name}"
    shutil.copyfile(source_path, output_directory / relative_path)
    return relative_path


def _copy_sidecars(recording: Recording, output_directory: Path) -> None:
    sidecar_names = {name.lower() for name in OPTIONAL_ENTRY_NAMES}
    for path in recording.log_path.absolute().parent.iterdir():
        if path.name.lower() not in sidecar_names:
            continue
        if path.is_dir():
            shutil.copytree(path, output_directory / path.name)
        else:
            shutil.copyfile(path, output_directory / path.name)
