"""Loads a log with its sidecars into a table, locates its images, and converts its speed to mph."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from steerclone.core.arrays import FloatArray
from steerclone.core.geometry import CAMERAS, FRAME_SHAPE
from steerclone.core.images import find_modal_shape
from steerclone.datasets import poses, tub
from steerclone.datasets.archives import get_display_path
from steerclone.datasets.commands import read_commands
from steerclone.datasets.discovery import ImageFinder, find_images, has_corrections
from steerclone.datasets.driving_log import NUMERIC_COLUMNS, DrivingLog, LogRow, SkippedRow, get_base_name
from steerclone.datasets.exclusions import read_exclusion_mask
from steerclone.datasets.importers.options import ImportOptions
from steerclone.datasets.importers.reader import ImportedLog
from steerclone.datasets.layout import UNAIDED_NAME
from steerclone.datasets.readers import read_rows
from steerclone.datasets.speed_units import MPH_PER_UNIT, SpeedUnit, UnitSource, detect_speed_unit
from steerclone.datasets.timeline import assign_episodes, sanitize_tub_times, sort_unique_rows
from steerclone.utils.errors import UserError


class MissingImage(NamedTuple):
    row: int
    camera_index: int
    reason: str


@dataclass(frozen=True, kw_only=True)
class LogContents:
    """`Recording` documents the fields. `skipped_rows` does not yet include `missing_images`."""

    table: pd.DataFrame
    image_paths: list[list[str | None]]
    missing_images: list[MissingImage]
    skipped_rows: list[SkippedRow]
    notes: list[str]
    speed_unit: SpeedUnit
    imported_path: Path | None = None
    import_options: ImportOptions | None = None


def load_log_contents(log_path: Path) -> LogContents:
    """Load a log of any format.

    Raises:
        UserError: The log is invalid, none of its images exists, or its speed unit is ambiguous.
    """
    log = read_rows(log_path)
    if isinstance(log, ImportedLog):
        return _load_imported_contents(log)
    if log.times_s is None:
        rows, times_s, repeated_rows = sort_unique_rows(log.rows)
    else:
        rows = log.rows
        times_s, time_notes = sanitize_tub_times(log.times_s)
        log.notes.extend(time_notes)
        repeated_rows = []
    table = _join_sidecars(_build_table(rows, times_s), rows, log_path.parent)
    image_paths = _find_image_paths(rows, log_path)
    speed_unit = _resolve_speed_unit(log, table, [center for center, _, _ in image_paths])
    table["excluded"] = read_exclusion_mask(log_path, rows)
    table["speed"] *= MPH_PER_UNIT[speed_unit.name]
    return LogContents(
        table=table,
        image_paths=image_paths,
        missing_images=list(_find_missing_images(rows, image_paths)),
        skipped_rows=[*log.skipped_rows, *repeated_rows],
        notes=[*log.notes, *speed_unit.list_notes()],
        speed_unit=speed_unit,
    )


def _load_imported_contents(log: ImportedLog) -> LogContents:
    table = _build_table(log.rows, np.array(log.times_s, float)).assign(**log.path_columns)
    table["excluded"] = read_exclusion_mask(log.path, log.rows)
    frames = log.load_frames(find_images)
    missing_images = []
    for row, (log_row, path) in enumerate(zip(log.rows, frames.paths, strict=True)):
        if path is None:
            reason = frames.failures.get(row, f"{get_base_name(log_row.center)} is missing")
            missing_images.append(MissingImage(row, CAMERAS.index("center"), reason))
    return LogContents(
        table=table,
        image_paths=[[path, None, None] for path in frames.paths],
        missing_images=missing_images,
        skipped_rows=list(log.skipped_rows),
        notes=[*log.notes, *frames.notes],
        speed_unit=SpeedUnit(source=UnitSource.HEADER),
        imported_path=log.path,
        import_options=log.options,
    )


def _find_missing_images(log_rows: list[LogRow], image_paths: list[list[str | None]]) -> Iterator[MissingImage]:
    for camera_index, camera_name in enumerate(CAMERAS):
        # A row without its center image is reported once, not for each camera.
        rows = [row for row, (center, _, _) in enumerate(image_paths) if center or camera_name == "center"]
        if not any(image_paths[row][camera_index] for row in rows):
            continue  # a camera that is absent from every row is not an error
        for row in rows:
            logged_path = getattr(log_rows[row], camera_name)
            if logged_path and not image_paths[row][camera_index]:
                yield MissingImage(row, camera_index, f"{get_base_name(logged_path)} is missing")


def _build_table(rows: list[LogRow], times_s: FloatArray) -> pd.DataFrame:
    float_columns = [*NUMERIC_COLUMNS, "command"]
    table = pd.DataFrame(rows)[["line", *float_columns]].astype(dict.fromkeys(float_columns, float))
    table["time_s"] = times_s
    table["drive"] = assign_episodes(times_s)
    return table


def _join_sidecars(table: pd.DataFrame, rows: list[LogRow], directory: Path) -> pd.DataFrame:
    center_names = [get_base_name(row.center) for row in rows]
    table = poses.join_sidecars(table, center_names, directory)
    commands = read_commands(center_names, directory)
    if commands:
        table["command"] = np.array(commands, float)
    return table


def _find_image_paths(rows: list[LogRow], log_path: Path) -> list[list[str | None]]:
    finder = ImageFinder(log_path.parent)
    image_paths = [[path and finder.find_image(path) for path in (row.center, row.left, row.right)] for row in rows]
    if not any(center for center, _, _ in image_paths):
        directory_name = "images" if tub.is_tub_marker(log_path) else "IMG"
        expected_path = log_path.absolute().parent / directory_name / get_base_name(rows[0].center)
        raise UserError(
            f"none of the images in {get_display_path(log_path)} was found; tried {get_display_path(expected_path)}. "
            f"Put {directory_name} beside the log."
        )
    return image_paths


def _resolve_speed_unit(log: DrivingLog, table: pd.DataFrame, center_paths: list[str | None]) -> SpeedUnit:
    if log.speed_unit_declared:
        return SpeedUnit(source=UnitSource.HEADER)
    # drive.py writes these in mph, with wall-clock timestamps. A simulator slower than real time would suggest km/h.
    if has_corrections(log.path) or log.path.parent.name == UNAIDED_NAME:
        return SpeedUnit(source=UnitSource.WRITER)
    if table["speed"].isna().all():
        return SpeedUnit()
    # The odometry, the plateau and the speed limit are those of Unity's camera and car.
    if "x_m" not in table and find_modal_shape(list(filter(None, center_paths))) not in (FRAME_SHAPE, None):
        log.notes.append("the speed is read as mph; a heading such as speed_kmh or speed_mps states another unit")
        return SpeedUnit()
    return detect_speed_unit(log.path, table, center_paths)
