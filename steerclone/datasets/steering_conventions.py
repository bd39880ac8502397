"""Warnings about a log whose steering has the wrong sign or scale."""

import numpy as np

from steerclone.datasets.archives import get_display_path
from steerclone.datasets.recording import Recording

MIN_FULL_LOCK_FRACTION = 0.1  #: which the largest steering value of an imported log is expected to reach


def list_steering_warnings(recording: Recording) -> list[str]:
    """Return a message for a negative steering gain, and one for an imported log that uses little of its range."""
    messages = (_format_sign_warning(recording), _format_range_warning(recording))
    return [message for message in messages if message]


def _format_sign_warning(recording: Recording) -> str | None:
    if not recording.vehicle or recording.vehicle.steering_gain_per_m > 0:
        return None
    finding = f"positive steering turns left in the images of {recording.name}, and a model learns that sign."
    options = recording.import_options
    if options is None:
        return f"{finding} The car that it drives needs the same sign and camera orientation."
    opposite_direction = "right" if options.positive_steering == "left" else "left"
    return (
        f'{finding} Set positive_steering = "{opposite_direction}" in {get_display_path(options.path)} or, '
        "if the frames are mirrored, correct flip there."
    )


def _format_range_warning(recording: Recording) -> str | None:
    options = recording.import_options
    peak_fraction = float(np.abs(recording.get_column("steering")).max())
    if options is None or not 0 < peak_fraction < MIN_FULL_LOCK_FRACTION:
        return None
    full_lock = options.full_lock or 1.0
    return (
        f"the largest steering value of {recording.name} is {peak_fraction * full_lock:.3g}, only "
        f"{peak_fraction:.1%} of full_lock={full_lock:g}. If that is not the car's value at full lock, "
        f"correct full_lock in {get_display_path(options.path)}."
    )
