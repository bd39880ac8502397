"""Validation of the output paths that a user names, before any work is done.

No output may replace an input, a file of a recording or a part of a model. Any other file that an output replaces is
kept as a backup by `files.write_atomically`.
"""

import contextlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import h5py

from steerclone.datasets.discovery import find_own_log
from steerclone.datasets.importers.formats import find_logged_videos, is_imported, resolve_options
from steerclone.datasets.layout import (
    FRAME_DIRECTORIES,
    OPTIONS_FILE_NAME,
    is_imported_file_name,
    is_recording_file_name,
)
from steerclone.datasets.table import find_file
from steerclone.model_io.checkpoint import find_model_files
from steerclone.model_io.graph import MAX_DESCRIPTION_BYTES
from steerclone.utils import files
from steerclone.utils.errors import UserError
from steerclone.utils.wildcards import expand_wildcards

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png")


def validate_output(destination: Path | str | None, *suffixes: str, inputs: Iterable[Path | None] = ()) -> None:
    """Raise UserError unless `destination` has one of `suffixes`, is writable, and replaces no protected file.

    `None` and `-` (stdout) are always valid. `inputs` are the paths that the command reads.
    """
    if destination is None or destination == "-":
        return
    files.validate_output_file(destination, *suffixes)
    path = Path(destination)
    input_paths = expand_wildcards([input_path for input_path in inputs if input_path])
    input_files = [input_path for input_path in input_paths if input_path.is_file()]
    for directory in filter(Path.is_dir, input_paths):
        if find_own_log(directory):  # its options file may name sources in other directories
            input_files += filter(None, [find_file(directory, OPTIONS_FILE_NAME)])
        else:
            input_files += find_logged_videos(directory)
    for candidate_path in {path.absolute(), path.resolve()}:  # a link may lead into a recording, or out of one
        role = _find_protected_role(candidate_path, input_files)
        if role:
            raise UserError(f"{path} is {role}, so it cannot be an output. Name another file.")


def _find_protected_role(path: Path, input_files: Sequence[Path]) -> str | None:
    if path.exists() and any(map(path.samefile, input_files)):
        return "an input of this command"
    if _is_recording_file(path, input_files) or _is_imported_source(path, input_files):
        return "part of a recording"
    if _is_model_description(path):
        return "the description of a Keras model"
    if _is_model_weights(path):
        return "the weights of the model that is described beside it"
    return None


def _is_recording_file(path: Path, input_files: Sequence[Path]) -> bool:
    if path.name.lower().endswith(".telemetry.csv"):
        return True
    # A log that the user named may have any name.
    named_logs = {log.resolve().parent: log for log in input_files if log.suffix.lower() == ".csv"}
    for directory in path.parents:
        log = named_logs.get(directory) or find_own_log(directory)
        if not log:
            continue
        first_part, *other_parts = path.relative_to(directory).parts
        # A file with such a name would be read as part of the recording, so it may not be created either.
        if is_recording_file_name(first_part) or (other_parts and first_part.lower() in FRAME_DIRECTORIES):
            return True
        if path.suffix.lower() in _IMAGE_SUFFIXES and path.exists() and path.name.lower() in _read_image_names(log):
            return True
    return False


def _is_imported_source(path: Path, input_files: Sequence[Path]) -> bool:
    """Return whether `path` is the log, the video or an image of an imported recording, which may be anywhere."""
    if not path.is_file():
        return False
    for log in filter(is_imported, [*input_files, *filter(None, map(find_own_log, path.parents))]):
        with contextlib.suppress(UserError):
            options = resolve_options(log)
            if any(source and source.samefile(path) for source in (options.log, options.video)):
                return True
            image_directory = (options.image_directory or (options.log or log).parent).resolve()
            if not path.resolve().is_relative_to(image_directory):
                continue
            is_image = path.suffix.lower() in _IMAGE_SUFFIXES
            if is_imported_file_name(path.name) or (is_image and path.name.lower() in _read_image_names(log)):
                return True
    return False


def _read_image_names(log: Path) -> set[str]:
    from steerclone.datasets.driving_log import get_base_name
    from steerclone.datasets.readers import read_rows

    with contextlib.suppress(UserError):
        rows = read_rows(log).rows
        return {get_base_name(image).lower() for row in rows for image in (row.center, row.left, row.right) if image}
    return set()


def _is_model_description(path: Path) -> bool:
    if path.suffix.lower() != ".json" or not path.is_file() or path.stat().st_size > MAX_DESCRIPTION_BYTES:
        return False
    try:
        description = json.loads(path.read_bytes())
        if isinstance(description, str):  # Udacity's example encodes it twice
            description = json.loads(description)
    except ValueError, RecursionError:
        return False
    return isinstance(description, dict) and "class_name" in description


def _is_model_weights(path: Path) -> bool:
    if not path.is_file() or not any(map(_is_model_description, find_model_files(path))):
        return False
    with contextlib.suppress(OSError), h5py.File(path, "r", locking=False) as file:
        return "model_config" not in file.attrs
    return False
