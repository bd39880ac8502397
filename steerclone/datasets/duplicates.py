"""Detection of a recording that is present twice: zipped and extracted, or original and repaired."""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from steerclone.datasets.archives import get_display_path, get_source_path
from steerclone.datasets.driving_log import get_base_name
from steerclone.datasets.layout import IMAGE_DIRECTORY, REPAIRED_NAME, TUB_IMAGE_DIRECTORY
from steerclone.utils.errors import UserError
from steerclone.utils.files import write_json
from steerclone.utils.logs import log_once

#: Of the archive's rows. It is far below 1, because rows may have been deleted from the extracted copy.
MIN_SHARED_FRACTION = 0.5
REPAIRED_FORMAT = 1


def mark_repaired_copy(directory: Path, original_log: Path) -> None:
    """Record which recording `directory` was repaired from, in a form that survives moving or re-saving either."""
    write_json(directory / REPAIRED_NAME, {"format": REPAIRED_FORMAT, "original": _compute_fingerprint(original_log)})


def remove_duplicates(logs: Sequence[Path]) -> list[Path]:
    """Return `logs` without zipped duplicates, and without the originals of repaired copies."""
    return _remove_repaired_originals(_remove_zipped_duplicates(logs))


def _remove_repaired_originals(logs: Sequence[Path]) -> list[Path]:
    """Training on both would restore the faults that the repair removed."""
    copy_by_original = {}
    for log in logs:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # no usable marker
            copy_by_original[json.loads(log.with_name(REPAIRED_NAME).read_bytes())["original"]] = log
    if not copy_by_original or len(logs) == 1:
        return list(logs)
    retained_logs = []
    for log in logs:
        repaired_log = copy_by_original.get(_compute_fingerprint(log), log)  # a copy with no repair equals its original
        if repaired_log == log:
            retained_logs.append(log)
        else:
            log_once(
                f"Skipped: {get_display_path(log.parent)}, because "
                f"{get_display_path(repaired_log.parent)} is its repaired copy."
            )
    return retained_logs


def _compute_fingerprint(log: Path) -> str:
    return hashlib.sha256("".join(sorted(_describe_rows(log))).encode(errors="replace")).hexdigest()


def _remove_zipped_duplicates(logs: Sequence[Path]) -> list[Path]:
    """Return `logs` without the zipped ones that repeat a directory's recording or an earlier archive's."""
    zipped_logs = [log for log in logs if get_source_path(log) != log]
    if not zipped_logs or len(logs) == 1:
        return list(logs)
    rows_by_log = {log: _describe_rows(log) for log in logs if log not in zipped_logs}
    for log in zipped_logs:
        rows = _describe_rows(log)
        min_shared_count = MIN_SHARED_FRACTION * len(rows)
        for other_log, other_rows in rows_by_log.items():
            if len(rows & other_rows) > min_shared_count:
                log_once(f"Skipped: {get_display_path(log.parent)} is a copy of {get_display_path(other_log.parent)}.")
                break
        else:
            rows_by_log[log] = rows
    return [log for log in logs if log in rows_by_log]


def _describe_rows(path: Path) -> set[str]:
    from steerclone.datasets.readers import read_any_log  # lazily, because drive.py does not need the importers

    try:
        log = read_any_log(path)
    except UserError:  # reported when the recording is opened
        return set()
    times_s = log.times_s or [None] * len(log.rows)
    rows = set()
    for row, time_s in zip(log.rows, times_s, strict=True):
        image_name = get_base_name(row.center)
        # The file size distinguishes two episodes of the built-in simulator that differ only in weather.
        image_bytes = _get_file_size(path.parent, image_name)
        rows.add(repr((image_name, row.steering, row.throttle, row.speed, time_s, image_bytes)))
    return rows


def _get_file_size(directory: Path, image_name: str) -> int | None:
    """Return the size in bytes of an image of the recording in `directory`, or None if it is missing."""
    for subdirectory in (IMAGE_DIRECTORY, TUB_IMAGE_DIRECTORY, ""):
        with contextlib.suppress(OSError, ValueError):
            return (directory / subdirectory / image_name).stat().st_size
    return None
