"""Summary statistics of recordings, and warnings about data that will train a poor policy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from steerclone.core.arrays import FloatArray
from steerclone.core.geometry import CAMERAS, MPS_PER_MPH
from steerclone.core.rig import Rig
from steerclone.datasets.calibration.result import Calibration
from steerclone.datasets.recording import CENTER_CAMERA, Recording
from steerclone.datasets.rigs import find_largest_recording, has_unity_camera
from steerclone.datasets.steering_conventions import list_steering_warnings
from steerclone.utils.schema import Key
from steerclone.utils.text import format_count

MIN_DRIVING_DURATION_S = 60.0  #: most of a lap of the lake track at full speed
MAX_STATIONARY_FRACTION = 0.3
SMOOTHING_ROW_COUNT = 7  #: about half a second
TURNING_THRESHOLD = 0.03  #: of the smoothed steering
MIN_TURNING_FRACTION = 0.05
MIN_TURN_BALANCE = 0.15  #: rows that turn in the rarer direction, relative to those in the other


@dataclass(frozen=True)
class DataSummary:
    """Statistics of one or more recordings, as stored in model files and printed as JSON.

    Fractions are of all rows. Values in km or mph are None if no log has the speed: one that is measured from the
    images has no known unit.
    """

    row_count: Annotated[int, Key("rows")]  #: with a usable center image
    image_counts: Annotated[dict[str, int], Key("images")]  #: by camera name
    episode_count: Annotated[int, Key("drives")]
    duration_s: Annotated[float, Key("seconds")]
    distance_km: Annotated[float | None, Key("km")]
    median_speed_mph: Annotated[float | None, Key("median_speed_mph")]  #: while moving
    converted_speed_units: Annotated[str | None, Key("speed_converted_from")]  #: comma-separated
    stationary_fraction: Annotated[float | None, Key("standing_share")]
    zero_steering_fraction: Annotated[float, Key("zero_steering_share")]
    left_turn_fraction: Annotated[float, Key("left_share")]
    right_turn_fraction: Annotated[float, Key("right_share")]
    mean_steering: Annotated[float, Key("mean_steering")]
    steering_variance: Annotated[float, Key("error_of_the_mean")]  #: the MSE of always predicting the mean
    is_simulated: Annotated[bool, Key("simulated")]  #: by the built-in simulator
    has_camera: Annotated[bool, Key("known_camera")]  #: the preset or a calibration, for the largest recording
    no_trajectory_reason: Annotated[str | None, Key("no_path_because")]  #: of the first recording that has one
    has_unity_camera: bool  #: in every recording
    excluded_row_count: int  #: by the user; the stored values include these rows
    driving_duration_s: float  #: of the rows that are neither stationary nor excluded
    steering_warnings: tuple[str, ...]  #: about the sign and the scale in each recording


def compute_data_summary(recordings: Sequence[Recording]) -> DataSummary:
    """Return the statistics of `recordings` together. There must be at least one."""
    steering = np.concatenate([recording.get_column("steering") for recording in recordings])
    speed_mph = np.concatenate([recording.get_column("speed") for recording in recordings])
    steps_s = np.concatenate([recording.row_durations_s for recording in recordings])
    image_counts = np.concatenate([recording.get_image_mask() for recording in recordings]).sum(axis=0).tolist()
    smoothed_steering = np.concatenate([_compute_turn_steering(recording) for recording in recordings])
    # Also from the images, where no speed is logged
    speed_margin_mph = np.concatenate(
        [np.abs(recording.speed_mph) - recording.moving_threshold_mph for recording in recordings]
    )
    is_moving = (speed_margin_mph > 0) & ~np.isnan(speed_mph)
    is_included = ~np.concatenate([recording.table["excluded"].to_numpy() for recording in recordings])
    included_stationary_fraction = np.sum(speed_margin_mph[is_included] <= 0) / max(is_included.sum(), 1)
    has_speed = not np.isnan(speed_mph).all()
    converted_units = {recording.speed_unit.name for recording in recordings} - {"mph"}
    reasons = (recording.no_trajectory_reason for recording in recordings)
    return DataSummary(
        row_count=image_counts[CENTER_CAMERA],
        image_counts=dict(zip(CAMERAS, image_counts, strict=True)),
        episode_count=sum(int(recording.table["drive"].nunique()) for recording in recordings),
        duration_s=float(steps_s.sum()),
        distance_km=float(np.nansum(steps_s * speed_mph) * MPS_PER_MPH / 1000) if has_speed else None,
        median_speed_mph=float(np.median(speed_mph[is_moving])) if is_moving.any() else None,
        converted_speed_units=", ".join(sorted(converted_units)) or None,
        stationary_fraction=None if np.isnan(speed_margin_mph).all() else float(np.mean(speed_margin_mph <= 0)),
        zero_steering_fraction=float(np.mean(steering == 0)),
        left_turn_fraction=float(np.mean(smoothed_steering < -TURNING_THRESHOLD)),
        right_turn_fraction=float(np.mean(smoothed_steering > TURNING_THRESHOLD)),
        mean_steering=float(steering.mean()),
        steering_variance=float(steering.var()),
        is_simulated=all(recording.has_poses for recording in recordings),
        has_camera=find_largest_recording(recordings).camera is not None,
        no_trajectory_reason=next(filter(None, reasons), None),
        has_unity_camera=all(map(has_unity_camera, recordings)),
        excluded_row_count=sum(recording.excluded_row_count for recording in recordings),
        driving_duration_s=float(steps_s[is_included].sum() * (1 - included_stationary_fraction)),
        steering_warnings=tuple(warning for recording in recordings for warning in list_steering_warnings(recording)),
    )


def _compute_turn_steering(recording: Recording) -> FloatArray:
    """Return the moving average of the steering, such that zero is straight and positive is right."""
    rig = Rig.from_recording(recording)
    steering = recording.table["steering"].rolling(SMOOTHING_ROW_COUNT, min_periods=1).mean().to_numpy()
    # A driver who leaves the steering at zero is not turning, so everything from zero to the trim counts as straight.
    straight_steering = steering.clip(min(rig.steering_trim, 0), max(rig.steering_trim, 0))
    return np.sign(rig.steering_factor) * (steering - straight_steering)


def list_data_warnings(summary: DataSummary, *, is_fine_tuning: bool = False) -> list[str]:
    """Return a message for each property of the data that is likely to harm training. Fine-tuning needs no lap."""
    warnings = list(summary.steering_warnings)
    stationary_fraction = summary.stationary_fraction or 0.0
    if stationary_fraction > MAX_STATIONARY_FRACTION and not summary.is_simulated:
        warnings.append(f"the car is stationary in {stationary_fraction:.0%} of the rows, which do not help training.")

    if summary.driving_duration_s < MIN_DRIVING_DURATION_S and not is_fine_tuning:
        qualifier = " that is not excluded" if summary.excluded_row_count else ""
        duration_s = min(round(summary.driving_duration_s), MIN_DRIVING_DURATION_S - 1)  # never rounded up to the limit
        warnings.append(f"too little data: {duration_s:.0f} s of driving{qualifier}. Record at least one complete lap.")

    turn_fractions = (summary.left_turn_fraction, summary.right_turn_fraction)
    if sum(turn_fractions) < MIN_TURNING_FRACTION:
        warnings.append(f"the car turns in only {sum(turn_fractions):.0%} of the rows, so there are too few curves.")
    elif min(turn_fractions) < MIN_TURN_BALANCE * max(turn_fractions):
        direction = "left" if summary.left_turn_fraction > summary.right_turn_fraction else "right"
        warnings.append(f"the car turns {direction} in nearly every curve. Also record a lap in the other direction.")

    has_side_images = summary.image_counts["left"] or summary.image_counts["right"]
    if not has_side_images and not summary.is_simulated and summary.has_unity_camera:
        warnings.append("only the center camera has images, so all laterally offset views will be synthesized.")
    return warnings


def format_data_summary(summary: DataSummary, calibration: Calibration | None = None) -> str:
    """Return the summary, any `calibration` and the warnings as aligned lines of text."""
    lines = [
        f"Rows      {_format_rows(summary)}",
        "Images    " + ", ".join(f"{count:,} {camera}" for camera, count in summary.image_counts.items()),
        f"Distance  {_format_distance(summary)}",
        f"Steering  exactly zero in {summary.zero_steering_fraction:.0%} of rows",
        "          averaged over about half a second, it is "
        f"turning left {summary.left_turn_fraction:.0%}, right {summary.right_turn_fraction:.0%}",
        f"          always predicting its mean ({summary.mean_steering:+.3f}) "
        f"has a squared error of {summary.steering_variance:.4f}",
        f"Labels    {_describe_labels(summary)}",
    ]
    if calibration:
        lines.append(f"Camera    {calibration.format_summary()}")
    lines += [f"Warning: {warning}" for warning in list_data_warnings(summary)]
    return "\n".join(lines)


def _format_rows(summary: DataSummary) -> str:
    minutes, seconds = divmod(round(summary.duration_s), 60)
    text = f"{summary.row_count:,} in {format_count(summary.episode_count, 'drive')}, {minutes} min {seconds} s"
    if summary.excluded_row_count:
        text += f", including {format_count(summary.excluded_row_count, 'excluded row')}"
    return text


def _format_distance(summary: DataSummary) -> str:
    text = "not logged" if summary.distance_km is None else f"{summary.distance_km:.2f} km"
    if summary.median_speed_mph:
        text += f" at a median of {summary.median_speed_mph:.1f} mph, stationary {summary.stationary_fraction:.0%}"
    elif summary.distance_km is None and summary.stationary_fraction is not None:
        text += f"; stationary {summary.stationary_fraction:.0%}, judging by the images"
    if summary.converted_speed_units:
        text += f" (speed converted from {summary.converted_speed_units})"
    return text


def _describe_labels(summary: DataSummary) -> str:
    if summary.is_simulated:
        return "from a simulator's expert"
    if summary.no_trajectory_reason:
        return f"logged steering, because {summary.no_trajectory_reason}"
    return "from the driven path"
