"""Formatting of flagged line numbers, such that the text never implies a line that is not flagged."""

from steerclone.core.arrays import IntArray
from steerclone.datasets.audit.issues import split_runs

MAX_LISTED_RANGES = 5


def format_ranges(numbers: IntArray, noun: str) -> str:
    """Format ascending `numbers` as "Line 7", "Lines 7 to 9 and 12" or, if too scattered, "31 of lines 7 to 90"."""
    if len(numbers) == 1:
        return f"{noun.capitalize()} {numbers[0]}"
    runs = split_runs(numbers)
    if len(runs) > MAX_LISTED_RANGES:
        return f"{len(numbers):,} of {noun}s {numbers[0]} to {numbers[-1]}"
    ranges = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    text = f"{', '.join(ranges[:-1])} and {ranges[-1]}" if len(ranges) > 1 else ranges[0]
    return f"{noun.capitalize()}s {text}"
