"""The Python API for a recording's exclusions, which `preprocess.py --edit` edits in a browser."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steerclone.core.arrays import BoolArray, IntArray
from steerclone.datasets.exclusions import ExclusionStore
from steerclone.datasets.readers import read_rows
from steerclone.datasets.recording import CENTER_CAMERA, Recording
from steerclone.datasets.table import get_image_key
from steerclone.utils.errors import UserError


class ExcludedRange(NamedTuple):
    id: str  #: for `remove_exclusion`
    rows: IntArray  #: ascending indices into the recording's table; empty if the log no longer has the images
    reason: str


def open_exclusion_store(recording: Recording) -> ExclusionStore:
    """Return the store for the rows of `recording`. Raises UserError if its log has changed since it was loaded."""
    # `image_paths` cannot be used: it lacks the skipped images, and has converted copies of imported ones.
    rows_by_line = {row.line: row for row in read_rows(recording.log_path).rows}
    logged_paths = []
    for line, paths in zip(recording.get_column("line").tolist(), recording.image_paths, strict=True):
        row = rows_by_line.get(line)
        # A converted image has the name of its source, with or without a further suffix.
        if row is None or not get_image_key(paths[CENTER_CAMERA] or row.center).startswith(get_image_key(row.center)):
            raise UserError(f"the log of {recording.name} has changed since it was loaded. Load it again.")
        logged_paths.append(row.center)
    return ExclusionStore(recording.imported_path or recording.log_path, logged_paths)


def read_exclusions(recording: Recording) -> list[ExcludedRange]:
    """Return the saved exclusions of `recording`, oldest first. Raises UserError if `exclusions.json` is invalid."""
    store = open_exclusion_store(recording)
    return [ExcludedRange(item.id, store.find_rows(item), item.reason) for item in store.read_exclusions()]


def add_exclusion(recording: Recording, rows: Sequence[int] | IntArray | BoolArray, reason: str = "") -> ExcludedRange:
    """Exclude `rows` from training. This writes `exclusions.json`, and updates `recording.table["excluded"]`.

    Args:
        recording: The result of `load_recording`.
        rows: Indices into `recording.table`, such as `range(100, 250)`, or a (row_count,) mask. Not line numbers.
        reason: Any text, which the editor shows.

    Raises:
        UserError: `rows` is empty or out of range, those of a video are not consecutive, or the file cannot be read or
            written.
    """
    row_count = len(recording.table)
    indices = np.asarray(rows)
    if indices.dtype == bool and indices.shape == (row_count,):
        indices = np.flatnonzero(indices)
    is_index_list = indices.ndim == 1 and indices.size > 0 and np.issubdtype(indices.dtype, np.integer)
    if not is_index_list or indices.min() < 0 or indices.max() >= row_count:
        raise UserError(f"rows must be one or more indices from 0 to {row_count - 1}, or a mask of {row_count} values.")
    if not isinstance(reason, str):
        raise UserError(f"reason must be a string, not {reason!r:.60}.")
    store = open_exclusion_store(recording)
    exclusion = store.create_exclusion(np.unique(indices), reason)
    store.add_exclusion(exclusion)
    _update_table(recording, store)
    return ExcludedRange(exclusion.id, store.find_rows(exclusion), reason)


def remove_exclusion(recording: Recording, exclusion: ExcludedRange) -> None:
    """Delete a result of `read_exclusions` or `add_exclusion`. Rows that another exclusion also has stay excluded.

    Raises:
        UserError: `recording` has no such exclusion, or the file cannot be read or written.
    """
    store = open_exclusion_store(recording)
    if not store.remove_exclusion(exclusion.id):
        raise UserError(f"{recording.name} has no exclusion with id={exclusion.id!r}.")
    _update_table(recording, store)


def _update_table(recording: Recording, store: ExclusionStore) -> None:
    recording.table["excluded"] = store.compute_mask(store.read_exclusions())
    vars(recording).pop("trajectories", None)  # a cached property that omits the excluded rows
