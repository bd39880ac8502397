"""The `--target` of a run, which is stored so that `--resume` writes the same type of file."""

import json
from pathlib import Path

from steerclone.training.export import EXPORT_TARGETS
from steerclone.utils.errors import UserError
from steerclone.utils.files import write_text

FORMAT = 1
FILE_NAME = "target.json"


def write_run_target(run_directory: Path, target: str) -> None:
    write_text(run_directory / FILE_NAME, json.dumps({"format": FORMAT, "target": target}))


def read_run_target(run_directory: Path) -> str | None:
    """Return None if the run has no target. Raises UserError if the file is corrupted or from a newer release."""
    path = run_directory / FILE_NAME
    if not path.is_file():
        return None
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT or stored["target"] not in EXPORT_TARGETS:
            raise UserError(f"{path} needs a newer steerclone.")
        return stored["target"]
    except ValueError, LookupError, TypeError:
        raise UserError(f"{path} is corrupted. Pass --target to override it.") from None
