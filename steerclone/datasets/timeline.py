"""The chronological order of a log's rows, and their division into episodes."""

import numpy as np

from steerclone.core.arrays import FloatArray, IntArray
from steerclone.datasets.driving_log import LogRow, SkippedRow, get_base_name
from steerclone.datasets.timestamps import parse_timestamp
from steerclone.utils.text import format_count

DEFAULT_STEP_S = 1 / 15  #: assumed only if a log has no usable timestamps
REPEATED_IMAGE_REASON = "it repeats the image of line"  #: followed by the line number

_MIN_TUB_STEP_S = 0.01  # a converted tub has the timestamps of the conversion, milliseconds apart
_EPISODE_GAP_STEPS = 4  # median steps; a longer gap starts an episode
_MIN_EPISODE_GAP_S = 0.5
_MAX_EPISODE_GAP_S = 5.0
_MAX_MEDIAN_STEP_S = 0.5  # a sparser log cannot be integrated
_LONG_STEP_RATIO = 2.5  # to the lower quartile of the steps
_MAX_LONG_STEP_FRACTION = 0.2


def sort_unique_rows(rows: list[LogRow]) -> tuple[list[LogRow], FloatArray, list[SkippedRow]]:
    """Undo the duplication, sorting or shuffling of rows by a spreadsheet or script.

    Returns:
        The unique rows, sorted by time if every image name has a timestamp; their times in seconds, NaN if unknown;
        and the duplicates.
    """
    first_lines: dict[str, int] = {}
    unique_rows = []
    unique_times_s = []
    repeated_rows = []
    for row in rows:
        image_name = get_base_name(row.center)
        time_s = parse_timestamp(image_name)
        image_key = row.center if time_s is None else image_name  # only a timestamp is unique across directories
        first_line = first_lines.setdefault(image_key, row.line)
        if first_line == row.line:
            unique_rows.append(row)
            unique_times_s.append(time_s)
        else:
            repeated_rows.append(SkippedRow(row.line, f"{REPEATED_IMAGE_REASON} {first_line}"))
    times_s = np.array(unique_times_s, float)
    order = np.arange(len(times_s)) if np.isnan(times_s).any() else np.argsort(times_s, kind="stable")
    return [unique_rows[index] for index in order], times_s[order], repeated_rows


def sanitize_tub_times(logged_times_s: list[float | None]) -> tuple[FloatArray, list[str]]:
    """Return a tub's timestamps and no notes or, if they are unusable, an array of NaN and a note with the reason."""
    times_s = np.array(logged_times_s, float)
    reason = _get_unusable_times_reason(times_s)
    if reason is None:
        return times_s, []
    note = f"{reason}, so durations and playback assume {1 / DEFAULT_STEP_S:.0f} Hz"
    return np.full(len(times_s), np.nan), [note]


def _get_unusable_times_reason(times_s: FloatArray) -> str | None:
    if missing_count := int(np.isnan(times_s).sum()):
        return f"the timestamp is missing in {missing_count:,} of {format_count(len(times_s), 'record')}"
    if len(times_s) < 2:
        return "one record has no frame rate"
    step_s = np.median(np.diff(times_s))
    if step_s > _MIN_TUB_STEP_S:
        return None
    return f"the median interval of the timestamps is {1000 * step_s:.0f} ms, which is too short for a camera"


def assign_episodes(times_s: FloatArray) -> IntArray:
    """Return each row's episode index. Unity appends every episode to one log, so only a gap in time separates them."""
    steps_s = np.diff(times_s)
    if np.isnan(steps_s).all():
        return np.zeros(len(times_s), int)
    max_step_s = np.clip(_EPISODE_GAP_STEPS * np.nanmedian(steps_s), _MIN_EPISODE_GAP_S, _MAX_EPISODE_GAP_S)
    return np.concatenate([[0], np.cumsum((steps_s < 0) | (steps_s > max_step_s))])


def has_missing_rows(times_s: FloatArray) -> bool:
    """Return whether the rows are too sparse or too irregular to integrate, as after removing straight segments."""
    steps_s = np.diff(times_s)
    steps_s = steps_s[~np.isnan(steps_s)]
    if not len(steps_s) or np.median(steps_s) > _MAX_MEDIAN_STEP_S:
        return True
    return bool(np.mean(steps_s > _LONG_STEP_RATIO * np.quantile(steps_s, 0.25)) > _MAX_LONG_STEP_FRACTION)
