"""Finds recordings on disk, and the images that their logs name. A log cannot refer outside its directory."""

import contextlib
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from steerclone.datasets import tub
from steerclone.datasets.archives import extract_archive, get_display_path, get_source_path, is_archive, list_file_names
from steerclone.datasets.duplicates import remove_duplicates
from steerclone.datasets.importers.formats import (
    find_known_log,
    find_logged_videos,
    find_options_file,
    find_unpaired_files,
)
from steerclone.datasets.layout import (
    CORRECTIONS_NAME,
    FRAME_DIRECTORIES,
    IMAGE_DIRECTORIES,
    IMAGE_DIRECTORY,
    LOG_NAME,
    OPTIONS_FILE_NAME,
    UNAIDED_NAME,
    VIDEO_SUFFIXES,
    is_imported_file_name,
    is_log_file_name,
    is_video,
)
from steerclone.datasets.table import IMAGE_CELL, find_file, format_names
from steerclone.utils.errors import UserError
from steerclone.utils.files import is_partial_directory_name
from steerclone.utils.logs import log_once
from steerclone.utils.wildcards import expand_wildcards


@dataclass
class _SearchResult:
    logs: list[Path] = field(default_factory=list)
    archives: list[Path] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  #: a sentence for each path that cannot be used


def probe_logs(path: Path) -> list[Path]:
    """Return the log that `path` is or contains, or else the logs and zipped recordings below it.

    Unlike `find_logs`, this logs no message, extracts nothing and accepts a directory without recordings.
    """
    if path.is_file():
        return [path]
    own_log = find_own_log(path)
    if own_log:
        return [own_log]
    result = _search_directory(path)
    return [*result.logs, *filter(_is_zipped_recording, result.archives)]


def find_own_log(directory: Path) -> Path | None:
    """Return the options file, log or tub marker that is directly in `directory`, if any."""
    return (
        find_file(directory, OPTIONS_FILE_NAME)
        or find_file(directory, LOG_NAME)
        or tub.find_tub_marker(directory)
        or find_known_log(directory)
    )


def is_image_directory(directory: Path) -> bool:
    """Return whether `directory` is the image directory of a recording."""
    return directory.name.lower() in IMAGE_DIRECTORIES and find_own_log(directory.absolute().parent) is not None


def require_outside_frame_directories(directory: Path) -> None:
    """Raise UserError if the output `directory` is, or is below, a recording's directory of images or ground truth."""
    resolved_directory = directory.resolve()
    for ancestor in (resolved_directory, *resolved_directory.parents):
        if ancestor.name.lower() in FRAME_DIRECTORIES and find_own_log(ancestor.parent):
            raise UserError(f"{directory} is part of a recording, which is never written to. Name another directory.")


def has_corrections(log_path: Path) -> bool:
    """Return whether the recording of `log_path` consists of interventions."""
    return log_path.with_name(CORRECTIONS_NAME).is_file()


def add_unaided_log(log_path: Path) -> list[Path]:
    """Return `log_path`, followed by the log of the driving between its interventions if there is one."""
    unaided_log = log_path.parent / UNAIDED_NAME / LOG_NAME
    if has_corrections(log_path) and unaided_log.is_file():
        return [log_path, unaided_log]
    return [log_path]


def find_log(path: Path) -> Path:
    """Return the log of the only recording at `path`. Raises UserError if there is none, or more than one."""
    first_log, *other_logs = find_logs(path)
    if not other_logs:
        return first_log
    source_path = get_source_path(first_log)
    if source_path == first_log:
        remedy = f"Name one of them, such as {first_log if is_video(first_log) else first_log.parent}"
    elif source_path in map(get_source_path, other_logs):
        remedy = f"Extract {source_path}, and name one of them"
    else:
        remedy = f"Name one of them, such as {source_path}"
    raise UserError(f"{path} holds {len(other_logs) + 1} recordings. {remedy}.")


def find_logs(path: Path) -> list[Path]:
    """Return the log of each recording at `path`, as `find_all_logs` does."""
    return find_all_logs([path])


def find_all_logs(paths: Sequence[Path]) -> list[Path]:
    """Return the log of each recording in `paths`, once.

    Args:
        paths: Logs, directories, zip files or wildcard patterns. A directory without a log of its own is searched
            recursively.

    Raises:
        UserError: One of `paths` has no recording.
    """
    log_by_resolved_path = {log.resolve(): log for path in expand_wildcards(paths) for log in _find_logs_at(path)}
    return remove_duplicates(list(log_by_resolved_path.values()))


def _find_logs_at(path: Path) -> list[Path]:
    if path.is_file():
        if is_archive(path.name):
            return _find_logs_in_archive(path)
        return [tub.resolve_tub_file(path) or find_options_file(path) or path]
    if is_image_directory(path) and not find_own_log(path):
        raise UserError(f"{path} is only the image directory. Name the recording itself: {path.absolute().parent}.")
    result = _search_directory(path)
    own_log = find_own_log(path)
    if own_log:
        for unused_path in (*result.logs, *filter(_is_zipped_recording, result.archives)):
            if unused_path != own_log:
                name = get_display_path(unused_path if unused_path in result.archives else unused_path.parent)
                log_once(f"{name} is not used, because {get_display_path(path)} has its own log. Name it to use it.")
        return [own_log]

    for archive in result.archives:
        try:
            result.logs += _find_logs_in_archive(archive)
        except UserError as error:
            result.errors.append(str(error))
    result.logs = result.logs or find_logged_videos(path)  # last, because any command's output may look like these
    if not result.logs:
        cause = result.errors[0] if result.errors else _describe_missing_recording(path)
        raise UserError(f"no recording: {cause}")
    for message in result.errors:
        log_once(f"Skipped: {message}")
    return sorted(result.logs, key=get_display_path)


def _find_logs_in_archive(archive: Path) -> list[Path]:
    if get_source_path(archive) != archive:  # archives that are nested without a limit would bypass the size limit
        raise UserError(f"{get_display_path(archive)} is an archive inside an archive. Extract the outer one.")
    if not _contains_recording(archive):
        raise UserError(f"{archive} contains no {LOG_NAME} and no Donkeycar tub.")
    return _find_logs_at(extract_archive(archive))


def _contains_recording(archive: Path) -> bool:
    names = list_file_names(archive)
    has_media = any(IMAGE_CELL.search(name) or name.lower().endswith(VIDEO_SUFFIXES) for name in names)
    return any(is_log_file_name(name) or (has_media and is_imported_file_name(name)) for name in names)


def _is_zipped_recording(archive: Path) -> bool:
    try:
        return _contains_recording(archive)
    except UserError:
        return False


def _search_directory(root: Path) -> _SearchResult:
    """Find the logs and archives in `root` and at any depth below it. Links are followed, to each directory once."""
    result = _SearchResult()
    if not root.is_dir():
        return result
    visited_directories = set(root.resolve().parents)  # a link to an ancestor would add every sibling of `root`

    def record_error(error: OSError) -> None:
        result.errors.append(f"{error.filename} cannot be searched ({error.strerror}).")

    for directory, subdirectory_names, file_names in root.walk(on_error=record_error, follow_symlinks=True):
        resolved_directory = directory.resolve()
        if resolved_directory in visited_directories:
            subdirectory_names.clear()
            continue
        visited_directories.add(resolved_directory)
        log = (
            find_own_log(directory)
            if any(is_log_file_name(name) or is_imported_file_name(name) for name in file_names)
            else None
        )
        reason = _get_exclusion_reason(directory.name)
        if reason and directory != root:
            if log or is_partial_directory_name(directory.name):
                result.errors.append(f"{get_display_path(directory)} is {reason}. Rename it to use it.")
            subdirectory_names.clear()
            continue
        if log:
            result.logs.append(log)
        result.archives += sorted(directory / name for name in file_names if is_archive(name) and name[0] != ".")
        subdirectory_names[:] = sorted(name for name in subdirectory_names if not _is_part_of_recording(name, log))
    return result


def _get_exclusion_reason(directory_name: str) -> str | None:
    if is_partial_directory_name(directory_name):
        return "an incomplete output"
    if directory_name.startswith(".") or directory_name == "__MACOSX":
        return "a hidden directory"
    return None


def _is_part_of_recording(subdirectory_name: str, log: Path | None) -> bool:
    if log is None:
        return False
    is_unaided = subdirectory_name == UNAIDED_NAME and has_corrections(log)  # `add_unaided_log` adds it
    return is_unaided or subdirectory_name.lower() in FRAME_DIRECTORIES


def _describe_unpaired_files(directory: Path) -> str | None:
    """They are not paired automatically, because the outputs of other commands are also videos and CSVs."""
    videos, tables = find_unpaired_files(directory)
    if not videos:
        return None
    video_names = format_names([path.name for path in videos])
    table_names = format_names([path.name for path in tables])
    remedy = f"Give the CSV the name of its video, or set `log` and `video` in {OPTIONS_FILE_NAME}."
    if len(videos) == len(tables) == 1:
        remedy = f"To use them together, pass {get_display_path(videos[0])}, or rename the CSV to {videos[0].stem}.csv."
    return f"{get_display_path(directory)} has {video_names} and {table_names}, whose names differ. {remedy}"


def _describe_missing_recording(path: Path) -> str:
    if description := _describe_unpaired_files(path):
        return description
    path = path.absolute()
    cause = f"looked for {get_display_path(path / LOG_NAME)}" if path.exists() else f"{path} does not exist"
    return (
        f"{cause}. Record one in the Training Mode of Udacity's simulator, "
        f"and pass the directory that holds {LOG_NAME} and {IMAGE_DIRECTORY}, or a Donkeycar tub. "
        f"For another log or a video, pass that file, or describe it in {OPTIONS_FILE_NAME}. "
        "`python simulate.py record` makes one in the built-in simulator."
    )


class _DirectoryListing:
    """The names in a directory, with case-insensitive lookup.

    Windows and macOS ignore letter case, so the files of a recording made there may not match its own log.
    """

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._file_names: dict[str, str] = {}
        self._subdirectory_names: dict[str, str] = {}
        with os.scandir(directory) as entries:  # not stored: they take five times the memory of their names
            for entry in entries:
                with contextlib.suppress(OSError):  # a broken link
                    if entry.is_file() or entry.is_dir():
                        names = self._file_names if entry.is_file() else self._subdirectory_names
                        names[entry.name] = entry.name
                        names.setdefault(entry.name.lower(), entry.name)

    def find_file(self, name: str) -> str | None:
        return self._find_path(self._file_names, name)

    def find_subdirectory(self, name: str) -> str | None:
        return self._find_path(self._subdirectory_names, name)

    def _find_path(self, names: dict[str, str], name: str) -> str | None:
        actual_name = names.get(name) or names.get(name.lower())
        return f"{self._directory}{os.sep}{actual_name}" if actual_name else None


def find_images(root: Path, logged_paths: Sequence[str]) -> list[str | None]:
    """Return the file for each of `logged_paths`, as `ImageFinder` matches it."""
    return list(map(ImageFinder(root).find_image, logged_paths))


class ImageFinder:
    """Matches the paths in a log, which may come from another computer, to the files in the recording at `root`.

    Only names from a listing of the recording are ever used, so no path in a log can lead outside it.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._list_directory = functools.cache(_DirectoryListing)
        self._listings_by_logged_directory: dict[str, list[_DirectoryListing]] = {}

    def find_image(self, logged_path: str) -> str | None:
        """Return the file for `logged_path`, which has forward slashes, or None if it is missing."""
        logged_directory, _, name = logged_path.rpartition("/")
        if logged_directory not in self._listings_by_logged_directory:
            self._listings_by_logged_directory[logged_directory] = self._list_candidates(logged_directory)
        for listing in self._listings_by_logged_directory[logged_directory]:
            path = listing.find_file(name)
            if path:
                return path
        return None

    def _list_candidates(self, logged_directory: str) -> list[_DirectoryListing]:
        """List, in search order: each suffix of `logged_directory`, longest first; the image directory; the root."""
        parts = logged_directory.split("/")
        suffixes = [parts[start:] for start in range(len(parts))]
        directories = map(self._resolve_directory, [*suffixes, [IMAGE_DIRECTORY], []])
        return [self._list_directory(directory) for directory in directories if directory]

    def _resolve_directory(self, parts: list[str]) -> str | None:
        """Return the directory `parts` below the root. Only the image directory may be a link that leaves the root."""
        directory = str(self._root)
        for depth, part in enumerate(parts):
            subdirectory = self._list_directory(directory).find_subdirectory(part)
            if subdirectory is None:
                return None
            directory = subdirectory
            may_leave_root = depth == 0 and part.lower() in IMAGE_DIRECTORIES
            if not may_leave_root and not Path(directory).resolve().is_relative_to(self._root.resolve()):
                return None
        return directory
