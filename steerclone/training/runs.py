"""Each training run is kept in a directory of its own, so no model is ever overwritten without a copy."""

import contextlib
import filecmp
import itertools
import logging
import re
import shutil
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from steerclone.core.arrays import Image
from steerclone.training.export import export_checkpoint
from steerclone.utils.errors import UserError
from steerclone.utils.files import create_backup_path, is_writable, validate_output_file, write_atomically

logger = logging.getLogger(__name__)

DIRECTORY = Path("saved_models")
MODEL_NAME = "model.h5"
CHECKPOINT_NAME = "checkpoint.npz"
CALIBRATION_FIGURE_NAME = "calibration.png"
_RUN_NAME = re.compile(r"\w([\w .,=+-]{0,98}[\w=+-])?")  # a valid directory name on every system


def select_runs_directory(output_path: Path) -> Path:
    """Runs are kept under the working directory or, if that is read-only, beside the model that is written."""
    directory = DIRECTORY if is_writable(DIRECTORY / MODEL_NAME) else output_path.parent / DIRECTORY
    validate_output_file(directory / MODEL_NAME, ".h5")
    return directory


def validate_run_name(name: str) -> None:
    if not _RUN_NAME.fullmatch(name):
        raise UserError(f"name={name!r:.60} cannot name a directory. Use up to 100 letters, digits, - and _.")


def create_run_directory(runs_directory: Path, name: str | None = None) -> Path:
    """Create a directory called `name`, or named for the current time. A number is appended if that one exists."""
    name = name or f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
    for attempt in itertools.count(1):
        directory = runs_directory / (name if attempt == 1 else f"{name}_{attempt}")
        with contextlib.suppress(FileExistsError):
            directory.mkdir(parents=True)
            break
    return directory


def publish_model(
    run_directory: Path, output_path: Path, frames: Sequence[Image] = (), *, target: str | None = None
) -> None:
    """Copy the run's model to `output_path`. Another format than `.h5` is exported first, and checked on `frames`.

    `target` is as for `export_checkpoint`.
    """
    source = (run_directory / MODEL_NAME).with_suffix(output_path.suffix.lower())
    if source.name != MODEL_NAME:
        export_checkpoint(run_directory / MODEL_NAME, source, frames, target=target)
    if output_path.exists() and not filecmp.cmp(source, output_path, shallow=False):
        logger.info(f"The previous {output_path} is kept as {keep_backup(output_path, run_directory)}.")
    copy_model(source, output_path)


def copy_model(source: Path, destination: Path) -> None:
    with write_atomically(destination, backup=False) as partial_path:
        shutil.copyfile(source, partial_path)


def keep_backup(path: Path, run_directory: Path) -> Path:
    """Return the copy of `path` that some run already has, or else make one in `run_directory`."""
    for candidate in run_directory.parent.glob(f"*/*{path.suffix}"):
        if not candidate.samefile(path) and filecmp.cmp(candidate, path, shallow=False):
            return candidate
    backup_path = run_directory / f"replaced-{path.name}"
    if backup_path.exists():  # a resumed run has already replaced another file
        backup_path = create_backup_path(backup_path)
    copy_model(path, backup_path)
    return backup_path
