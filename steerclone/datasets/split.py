"""The split of a recording into training and validation rows."""

import numpy as np

from steerclone.core.arrays import BoolArray
from steerclone.datasets.balancing import compute_sample_weights
from steerclone.datasets.recording import Recording

SEGMENT_S = 12.0  # of each validation segment
GUARD_S = 0.5  # on either side of a validation segment, used for neither purpose
GOLDEN_RATIO_CONJUGATE = 0.618


def split_rows(recording: Recording, validation_fraction: float) -> tuple[BoolArray, BoolArray]:
    """Return the masks of the training rows and of the validation rows.

    Neighboring frames are near duplicates, so validation takes whole segments of road. The segments do not depend on
    the seed or on exclusions, so runs are comparable, and fine-tuning validates on rows that the model has never been
    trained on. Both masks may therefore include excluded rows.
    """
    if recording.table["excluded"].any():
        recording = recording.copy_without_exclusions()
    # Weighted, because a segment that is spent standing still would test nothing.
    durations_s = recording.row_durations_s * np.maximum(compute_sample_weights(recording), 1e-3)
    times_s = np.cumsum(durations_s) - durations_s / 2
    segment_count = max(1, round(validation_fraction * durations_s.sum() / SEGMENT_S))
    period_s = max(float(durations_s.sum()) / segment_count, 1e-9)

    # Each period has one segment. Its phase advances by the golden ratio, so that it cannot synchronize with the laps.
    phases = GOLDEN_RATIO_CONJUGATE * np.arange(1, segment_count + 1) % 1
    starts_s = (np.arange(segment_count) + (1 - validation_fraction) * phases) * period_s
    ends_s = starts_s + validation_fraction * period_s

    def is_near_segment(margin_s: float) -> BoolArray:
        return np.searchsorted(starts_s - margin_s, times_s) > np.searchsorted(ends_s + margin_s, times_s)

    guard_s = min(GUARD_S, validation_fraction * (1 - validation_fraction) * period_s / 2)
    return ~is_near_segment(guard_s), is_near_segment(0.0)
