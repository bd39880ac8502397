"""Recognition of the files that are imported, and the options that apply to them."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from steerclone.datasets.archives import get_display_path
from steerclone.datasets.importers import delimited, sullychen, thunderhill, udacity
from steerclone.datasets.importers.options import ImportOptions, create_default_options, read_options
from steerclone.datasets.layout import IMPORTED_LOG_NAMES, LOG_NAME, OPTIONS_FILE_NAME, SIDECAR_FILE_NAMES, is_video
from steerclone.datasets.table import IMAGE_CELL, find_file
from steerclone.utils.errors import UserError


class KnownFormat(Protocol):
    """The module of a published data set."""

    TITLE: str

    @property
    def DEFAULTS(self) -> Mapping[str, Any]: ...

    def matches_log(self, path: Path) -> bool: ...

    def read_columns(self, path: Path, options: ImportOptions) -> delimited.TextColumns: ...


KNOWN_FORMATS: dict[str, KnownFormat] = {"thunderhill": thunderhill, "udacity": udacity, "sullychen": sullychen}


def is_options_file(path: Path) -> bool:
    return path.suffix.lower() == ".toml"


def is_imported(path: Path) -> bool:
    """Return whether `path` is an options file, a video or its CSV, or a log with a known format or times."""
    if is_options_file(path) or is_video(path):
        return True
    if path.suffix.lower() not in (".csv", ".txt") or path.name.lower() == LOG_NAME:
        return False
    return bool(detect_format(path) or _find_log_video(path) or delimited.has_time_column(path))


def detect_format(log: Path) -> str | None:
    """Return the key of KNOWN_FORMATS that the contents of `log` match, if any."""
    for name, known_format in KNOWN_FORMATS.items():
        with contextlib.suppress(UserError):
            if known_format.matches_log(log):
                return name
    return None


def find_known_log(directory: Path) -> Path | None:
    """Return the log in `directory` that has the name and the contents of a known format, if any."""
    path_by_name = {path.name.lower(): path for path in directory.glob("*.[ctCT][sxSX][vtVT]")}
    logs = (path_by_name[name] for name in IMPORTED_LOG_NAMES if name in path_by_name)
    return next(filter(detect_format, logs), None)


def find_logged_videos(directory: Path) -> list[Path]:
    """Return the videos in `directory` that have a CSV of the same name."""
    return list(filter(_find_video_log, _list_videos(directory)))


def find_unpaired_files(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the videos and the CSVs in `directory`, or two empty lists unless it has both and no names match."""
    videos = _list_videos(directory)
    tables = sorted(path for path in _list_tables(directory) if not path.name.lower().endswith(".telemetry.csv"))
    return (videos, tables) if videos and tables and not find_logged_videos(directory) else ([], [])


def _find_video_log(video: Path) -> Path | None:
    """Return the CSV that has the name of `video`, if any."""
    log = video.with_suffix(".csv")
    return next((path for path in _list_tables(video.parent) if path.name.lower() == log.name.lower()), None)


def find_options_file(path: Path) -> Path | None:
    """Return the `recording.toml` beside the log or video at `path`, unless it describes another file."""
    options_path = find_file(path.parent, OPTIONS_FILE_NAME)
    if options_path is None or is_options_file(path):
        return None
    options = resolve_options(options_path)
    is_described = any(source and source.samefile(path) for source in (options.log, options.video))
    return options_path if is_described else None


def resolve_options(path: Path) -> ImportOptions:
    """Return the options for an options file, a log or a video, with `log` and `reader` set.

    Raises:
        UserError: The options are invalid, or the log or the video is missing.
    """
    if is_options_file(path):
        options = read_options(path)
    elif is_video(path):
        options = dataclasses.replace(create_default_options(path), log=None, video=path)
    else:
        options = create_default_options(path)
    log = options.log or _find_default_log(path.parent, options.video)
    if log and log.is_dir():
        log = _find_default_log(log, options.video)
    if log is None:
        raise options.create_error("the log that has the steering is not known", 'log = "steering.csv"')
    for name, source in (("log", log), ("video", options.video)):
        if source and not source.is_file():
            raise UserError(f"{get_display_path(path)}: the {name} {get_display_path(source)} does not exist.")
    reader = options.reader or detect_format(log) or "csv"
    video = options.video or _find_log_video(log)
    if video and reader != "csv":
        raise UserError(
            f'{get_display_path(path)}: {log.name} has images of its own. To use a video, set reader = "csv".'
        )
    return dataclasses.replace(options, log=log, video=video, reader=reader)


def _find_log_video(log: Path) -> Path | None:
    """Return the video that has the name of `log`, unless the log names images."""
    videos = [path for path in _list_videos(log.parent) if path.stem.lower() == log.stem.lower()]
    with contextlib.suppress(UserError):
        if videos and not any(map(IMAGE_CELL.search, delimited.detect_layout(log).first_row)):
            return videos[0]
    return None


def _list_videos(directory: Path) -> list[Path]:
    return sorted(filter(is_video, directory.glob("[!.]*.*")))


def _find_default_log(directory: Path, video: Path | None) -> Path | None:
    log = (video and _find_video_log(video)) or find_file(directory, LOG_NAME) or find_known_log(directory)
    tables = _list_tables(directory)
    return log or (tables[0] if len(tables) == 1 else None)


def _list_tables(directory: Path) -> list[Path]:
    tables = directory.glob("[!.]*.csv", case_sensitive=False)
    return [path for path in tables if path.name.lower() not in SIDECAR_FILE_NAMES]
