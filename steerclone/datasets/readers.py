"""Selects the parser for a log."""

from pathlib import Path

from steerclone.datasets import tub
from steerclone.datasets.driving_log import DrivingLog, read_log
from steerclone.datasets.importers.formats import is_imported
from steerclone.datasets.importers.reader import import_log, suggest_import
from steerclone.utils.errors import UserError


def read_any_log(log_path: Path) -> DrivingLog:
    """Parse a driving log, a tub or an imported log. Raises UserError if it is invalid."""
    if tub.is_tub_marker(log_path):
        return tub.read_tub(log_path)
    return import_log(log_path) if is_imported(log_path) else read_log(log_path)


def read_rows(log_path: Path) -> DrivingLog:
    """Parse a log of any format, without opening an image or detecting the speed unit.

    Raises:
        UserError: The log is invalid. If importing it with options could help, the message shows them.
    """
    try:
        return read_any_log(log_path)
    except UserError as error:
        suggestion = None if tub.is_tub_marker(log_path) or is_imported(log_path) else suggest_import(log_path)
        if suggestion:
            raise UserError(f"{error} {suggestion}") from None
        raise
