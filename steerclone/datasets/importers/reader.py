"""Turns a log in any imported format into the rows of a recording."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from steerclone.core.arrays import FloatArray, IntArray
from steerclone.core.geometry import MPS_PER_MPH
from steerclone.datasets.archives import get_display_path
from steerclone.datasets.driving_log import DrivingLog, LogRow, SkippedRow, get_base_name
from steerclone.datasets.importers import delimited
from steerclone.datasets.importers.formats import KNOWN_FORMATS, resolve_options
from steerclone.datasets.importers.frames import ImportedFrames, convert_images
from steerclone.datasets.importers.options import ImportOptions, MissingOptionError
from steerclone.datasets.importers.samples import Samples, convert_columns, list_invalid_rows
from steerclone.datasets.measured_path import compute_measured_path, estimate_time_scale
from steerclone.datasets.timeline import REPEATED_IMAGE_REASON
from steerclone.utils.errors import UserError

TIME_SCALE_TOLERANCE = 1.1  #: the factor by which positions and velocities may disagree
MIN_HEADING_FRACTION = 0.25  #: of the rows; with fewer headings, the path is integrated from the steering instead

_MAX_INVERTED_CORRELATION = -0.5  # of the steering with the yaw rate
_MIN_CORRELATION_ROWS = 50
_MAX_REPEATED_TIME_FRACTION = 0.5
_MAX_RESTART_FRACTION = 0.01  # of the steps in time
_PATH_COLUMNS = ("path_x_m", "path_z_m", "path_heading_rad")


#: Takes a directory and logged paths, and returns the file for each, as `discovery.find_images` does
type FindImages = Callable[[Path, list[str]], list[str | None]]


@dataclass(frozen=True, kw_only=True)
class ImportedLog(DrivingLog):
    """A log whose `path` is the table, or the video if its rows are frames."""

    options: ImportOptions  #: with the defaults of its format
    path_columns: dict[str, FloatArray]  #: `path_x_m`, `path_z_m` and `path_heading_rad`, if the log has a path
    load_frames: Callable[[FindImages], ImportedFrames]  #: slow the first time, if the frames must be converted


def import_log(path: Path) -> ImportedLog:
    """Read an options file, a log in a known format, or a video with its CSV. No frame is converted.

    Raises:
        UserError: The log is invalid, or is ambiguous without an option, which the message names.
    """
    options = resolve_options(path)
    log_path = options.log or path
    known_format = KNOWN_FORMATS.get(options.reader or "")
    if known_format:
        options = options.apply_defaults(known_format.DEFAULTS)
        columns = known_format.read_columns(log_path, options)
    else:
        columns = delimited.read_columns(log_path, options)
    columns.notes.insert(0, _format_conventions(known_format.TITLE if known_format else "a CSV", options))
    _require_rows(len(columns.line_numbers), columns, log_path)
    samples = _correct_clock(convert_columns(columns, options), options, columns.notes)
    rows = _select_rows(samples, columns, options)
    _require_rows(len(rows), columns, log_path)
    samples = samples.select_rows(rows)
    values = _compute_values(samples, options, columns.notes)

    if options.video:
        from steerclone.datasets.importers import video  # PyAV is slow to import

        match = video.match_frames(options.video, values, options)
        notes = [*columns.notes, *video.summarize_skipped_rows(log_path, columns.skipped_rows), *match.notes]
        decode_frames = functools.partial(video.decode_frames, options.video, match, options)
        names = [video.format_frame_name(number) for number in match.frame_numbers]
        return _create_log(
            options.video, match.frame_numbers, names, match.values, [], notes, options, lambda _: decode_frames()
        )
    names = [columns.cells["image"][row].replace("\\", "/") for row in rows]
    load_frames = functools.partial(_load_images, names, log_path, options)
    return _create_log(
        log_path, samples.line_numbers, names, values, columns.skipped_rows, columns.notes, options, load_frames
    )


def suggest_import(log_path: Path) -> str | None:
    """Return a sentence on how to import a file that is not a valid driving log, or None if that would not help."""
    try:
        import_log(log_path)
    except MissingOptionError as error:
        _, cause, remedy = error.args
        return f"It can also be imported without editing, though {cause}. {remedy}"
    except UserError:
        return None
    return f"It can also be imported without editing. {resolve_options(log_path).format_remedy()}"


def _format_conventions(title: str, options: ImportOptions) -> str:
    return (
        f"read as {title}, with steering_unit={options.steering_unit or 'normalized'}, "
        f"full_lock={options.full_lock or 1:g} and positive_steering={options.positive_steering or 'right'}; "
        f"{options.path.name} can change these"
    )


def _require_rows(row_count: int, columns: delimited.TextColumns, log_path: Path) -> None:
    if not row_count:
        causes = [f"line {line}: {reason}" for line, reason in sorted(columns.skipped_rows)[:1]] or columns.notes[1:]
        raise UserError(f"{get_display_path(log_path)} has no usable rows ({'; '.join(causes) or 'it is empty'}).")


def _correct_clock(samples: Samples, options: ImportOptions, notes: list[str]) -> Samples:
    time_s = samples.motion.time_s
    time_scale = options.time_scale
    if time_scale is None:
        time_scale = estimate_time_scale(samples.select_rows(np.argsort(time_s)).motion)
        if time_scale is None or abs(math.log(time_scale)) < math.log(TIME_SCALE_TOLERANCE):
            return samples
        finding = f"the positions show {time_scale:.2f} times the distance that the velocities and times imply"
        if options.reader != "thunderhill":  # in which the units are certain
            raise options.create_error(
                finding, f"time_scale = {time_scale:.3f}  # if the times are wrong; otherwise correct speed_unit"
            )
        notes.append(f"{finding}, so the times are multiplied by that (time_scale)")
    start_s = np.fmin.reduce(time_s)
    motion = dataclasses.replace(samples.motion, time_s=start_s + time_scale * (time_s - start_s))
    return dataclasses.replace(samples, motion=motion)


def _select_rows(samples: Samples, columns: delimited.TextColumns, options: ImportOptions) -> IntArray:
    """Return the valid, distinct rows within `options.lines` in chronological order, and list the skipped ones."""

    def is_selected(line_number: int) -> bool:
        return not options.lines or any(first <= line_number <= last for first, last in options.lines)

    invalid_rows = list_invalid_rows(samples, columns)
    first_lines: dict[str, int] = {}
    for row, image in enumerate(columns.cells.get("image", [])):
        line_number = columns.line_numbers[row]
        if row in invalid_rows or not is_selected(line_number):
            continue
        first_line = first_lines.setdefault(image, line_number)
        if not image:
            invalid_rows[row] = SkippedRow(line_number, "it names no image")
        elif first_line != line_number:
            invalid_rows[row] = SkippedRow(line_number, f"{REPEATED_IMAGE_REASON} {first_line}")
    columns.skipped_rows = [row for row in (*columns.skipped_rows, *invalid_rows.values()) if is_selected(row[0])]
    selected_rows = [row for row, line_number in enumerate(columns.line_numbers) if is_selected(line_number)]
    if options.lines:
        columns.notes.append(f"the option lines selects {len(selected_rows):,} of {len(columns.line_numbers):,} rows")
    rows = np.array([row for row in selected_rows if row not in invalid_rows], int)

    time_s = samples.motion.time_s[rows]
    if len(rows) > 2 and np.mean(np.diff(np.sort(time_s)) == 0) > _MAX_REPEATED_TIME_FRACTION:
        remedy = ('columns.time = ""', "frame_rate_hz = 20  # rows in each second")
        raise options.create_error(
            "most rows repeat the time of another, as when a spreadsheet has rounded them",
            *(['columns.time = "HEADING"  # a more precise column'] if options.video else remedy),
        )
    # A clock that restarts marks a new episode. Any other disorder is from sorting or shuffling the file.
    has_restarts = np.mean(np.diff(time_s) < 0) < _MAX_RESTART_FRACTION if len(rows) > 1 else False
    return rows if has_restarts and not options.video else rows[np.argsort(time_s, kind="stable")]


def _compute_values(samples: Samples, options: ImportOptions, notes: list[str]) -> dict[str, FloatArray]:
    """Return the numeric columns of `Recording.table`."""
    path = compute_measured_path(samples.motion)
    values = {
        "time_s": samples.motion.time_s,
        "steering": samples.steering.clip(-1, 1),
        "throttle": samples.throttle,
        "brake": samples.brake,
        "speed": path.speed_mps / MPS_PER_MPH,
    }
    if np.mean(~np.isnan(path.heading_rad)) < MIN_HEADING_FRACTION:
        return values
    values |= dict(zip(_PATH_COLUMNS, (path.x_m, path.z_m, path.heading_rad), strict=True))
    if _is_steering_inverted(samples.steering, path.heading_rad):
        finding = "the steering turns against the logged path"
        if options.positive_steering is None:
            raise options.create_error(finding, 'positive_steering = "left"')
        notes.append(f"{finding}, so positive_steering={options.positive_steering} is probably wrong")
    return values


def _is_steering_inverted(steering: FloatArray, heading_rad: FloatArray) -> bool:
    yaw_rad = np.diff(heading_rad)
    is_known = np.abs(yaw_rad) < 1  # a greater step is between two episodes
    pairs = np.array([steering[1:][is_known], yaw_rad[is_known]])
    if is_known.sum() < _MIN_CORRELATION_ROWS or pairs.std(axis=1).min() < 1e-6:
        return False
    return bool(np.corrcoef(pairs)[0, 1] < _MAX_INVERTED_CORRELATION)


def _load_images(names: list[str], log_path: Path, options: ImportOptions, find_images: FindImages) -> ImportedFrames:
    directory = options.image_directory or log_path.parent
    paths = find_images(directory, names) if directory.is_dir() else []
    if not any(paths):
        raise options.create_error(
            f"none of its images, such as {get_base_name(names[0])!r:.80}, is in {get_display_path(directory)}",
            'image_directory = "DIRECTORY"',
        )
    return convert_images(paths, options)


def _create_log(
    path: Path,
    line_numbers: IntArray,
    names: list[str],
    values: dict[str, FloatArray],
    skipped_rows: list[SkippedRow],
    notes: list[str],
    options: ImportOptions,
    load_frames: Callable[[FindImages], ImportedFrames],
) -> ImportedLog:
    def list_values(name: str) -> list[float | None]:
        return [None if math.isnan(value) else value for value in values[name].tolist()]

    controls = zip(values["steering"].tolist(), *map(list_values, ("throttle", "brake", "speed")), strict=True)
    rows = [
        LogRow(line_number, name, None, None, *row_controls)
        for line_number, name, row_controls in zip(line_numbers.tolist(), names, controls, strict=True)
    ]
    return ImportedLog(
        path,
        rows,
        skipped_rows,
        list_values("time_s"),
        notes,
        speed_unit_declared=True,
        options=options,
        path_columns={name: values[name] for name in _PATH_COLUMNS if name in values},
        load_frames=load_frames,
    )
