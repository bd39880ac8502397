"""The figures of the reports. They are drawn without pyplot, so they need no window and no global state."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from steerclone.core.arrays import FloatArray
from steerclone.datasets.dataset import HISTOGRAM_BINS
from steerclone.evaluation.diagnostics import Diagnostics
from steerclone.evaluation.open_loop import OpenLoopResult

BLUE = "#2563eb"
ORANGE = "#ea8a0c"
GRAY = "#c3c9d4"
RED = "#dc2626"
ROAD_COLOR = "#e2e6ed"
WIDE_WIDTH_IN = 10.4
NARROW_WIDTH_IN = 4.6
MAX_POINTS = 1200  # per line, which limits the size of the SVG
MAX_NUMBERED_FAILURES = 40  # with more, the numbers on a map would overlap
MAX_STEP_M = 8.0  # a longer step is a jump to another segment, and is not drawn


def _create_figure(size_in: tuple[float, float] = (5.2, 3.0), **labels: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=size_in, dpi=120)
    figure.subplots_adjust(left=0.75 / size_in[0], bottom=0.5 / size_in[1], right=0.98, top=0.96)
    axes = figure.add_subplot(**labels)
    axes.spines[["top", "right"]].set_visible(False)
    axes.locator_params(nbins=5)
    return figure, axes


def _compute_stride(point_count: int) -> int:
    return point_count // MAX_POINTS + 1


def plot_loss_curve(history: Mapping[str, Any]) -> Figure:
    """Plot the losses by epoch. `history` has the stored keys of a model file's metadata."""
    figure, axes = _create_figure(xlabel="epoch", ylabel="mean squared error")
    axes.locator_params("x", integer=True)
    _, training_loss, validation_loss = np.array(history["epochs"], float).T
    epochs = np.arange(1, len(training_loss) + 1)
    axes.plot(epochs, training_loss, "o-", color=BLUE, label="training")
    if not np.isnan(validation_loss).all():
        axes.plot(epochs, validation_loss, "o-", color=ORANGE, label="validation")
    axes.axvline(epochs[history["kept_epoch"] - 1], color="gray", linestyle=":", label="weights kept")
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False, loc="best")
    return figure


def plot_steering_histogram(fractions: Mapping[str, list[float]]) -> Figure:
    """Plot the `steering_histogram` of a model file's metadata: the fraction of rows in each of HISTOGRAM_BINS."""
    figure, axes = _create_figure(xlabel="steering (left to right)", ylabel="rows, %")
    axes.stairs(100 * np.array(fractions["logged"]), HISTOGRAM_BINS, color=GRAY, fill=True, label="as logged")
    for key, color, label in (("labelled", BLUE, "as labeled"), ("balanced", ORANGE, "after balancing")):
        axes.stairs(100 * np.array(fractions[key]), HISTOGRAM_BINS, color=color, linewidth=1.6, label=label)
    occupied_bins = HISTOGRAM_BINS[1:][np.array(fractions["balanced"]) > 1e-3]
    x_limit = min(np.abs(occupied_bins).max(initial=0) + 0.2, 1.05)
    axes.set_xlim(-x_limit, x_limit)
    axes.legend(frameon=False, loc="upper right")
    return figure


def plot_steering(result: OpenLoopResult, *, is_narrow: bool = False) -> Figure:
    """Plot the predicted and the target steering over time. `is_narrow` keeps the text legible on a phone."""
    figure, axes = _create_figure(
        (NARROW_WIDTH_IN if is_narrow else WIDE_WIDTH_IN, 2.6), xlabel="seconds", ylabel="steering"
    )
    stride = _compute_stride(len(result.time_s))
    time_s = result.time_s[::stride]
    target_label = "expert"
    if result.recorded is not None:
        axes.plot(time_s, result.recorded[::stride], color=GRAY, linewidth=0.8, label="recorded")
        target_label = "recorded, smoothed"
    axes.plot(time_s, result.target[::stride], color=ORANGE, linewidth=1.2, label=target_label)
    axes.plot(time_s, result.predicted[::stride], color=BLUE, linewidth=1.4, label="model")
    axes.margins(x=0)
    figure.subplots_adjust(top=0.87)
    figure.legend(frameon=False, ncols=3, loc="upper right", handlelength=1, columnspacing=1)
    return figure


def plot_yaw(
    line_numbers: FloatArray,
    logged_rad: FloatArray,
    observed_rad: FloatArray,
    flagged_span: tuple[int, ...],
    *,
    is_narrow: bool = False,
) -> Figure:
    """Plot the yaw per row from the log and from the images, and shade the lines from and to `flagged_span`."""
    figure, axes = _create_figure(
        (NARROW_WIDTH_IN if is_narrow else WIDE_WIDTH_IN, 1.9), xlabel="line of the log", ylabel="yaw, degrees"
    )
    axes.axvspan(*flagged_span, color=RED, alpha=0.08, linewidth=0)
    axes.plot(line_numbers, np.degrees(logged_rad), color=ORANGE, label="from the logged steering")
    axes.plot(line_numbers, np.degrees(observed_rad), color=BLUE, label="from the images")
    axes.margins(x=0)
    figure.subplots_adjust(top=0.84)
    figure.legend(frameon=False, ncols=2, loc="upper right", handlelength=1, columnspacing=1)
    return figure


def plot_map(diagnostics: Diagnostics) -> Figure:
    """Plot the road, the car's trajectory, and each failure with its number."""
    assert diagnostics.trajectory_m is not None
    figure = Figure(figsize=(5.2, 4.2))
    axes = figure.add_axes((0.01, 0.01, 0.98, 0.98))
    axes.set(aspect="equal", adjustable="datalim")
    axes.set_axis_off()
    axes.margins(0.1)
    for line_m in diagnostics.road_outline_m:
        axes.plot(*line_m[:: _compute_stride(len(line_m))].T, color=ROAD_COLOR, linewidth=9, solid_capstyle="round")

    positions_m = diagnostics.trajectory_m[:, :2]
    stride = _compute_stride(len(positions_m))
    step_lengths_m = np.hypot(*np.diff(positions_m, axis=0).T)
    max_step_m = MAX_STEP_M * diagnostics.geometry.vehicle.scale
    for segment_m in np.split(positions_m, np.flatnonzero(step_lengths_m > max_step_m) + 1):
        axes.plot(*segment_m[::stride].T, color=BLUE, linewidth=1.6)
    alarms_m = positions_m[diagnostics.trajectory_m[:, 2] > 0]
    if len(alarms_m):
        axes.plot(*alarms_m[::stride].T, "o", color=ORANGE, markersize=5, markeredgewidth=0, label="alarm on")
        axes.legend(frameon=False, loc="lower right")
    axes.plot(*positions_m[0], "s", color=BLUE, markersize=8)
    axes.annotate("start", positions_m[0], (8, 6), textcoords="offset points", color=BLUE)

    infos = [failure.transition.info for failure in diagnostics.failures]
    failures_m = np.reshape([(info.x_m, info.z_m) for info in infos], (-1, 2))
    is_numbered = len(failures_m) <= MAX_NUMBERED_FAILURES
    axes.plot(*failures_m.T, "o", color=RED, markersize=15 if is_numbered else 5)
    for number, (x_m, z_m) in enumerate(failures_m if is_numbered else (), 1):
        axes.text(x_m, z_m, str(number), color="white", ha="center", va="center_baseline", fontsize=8, weight="bold")
    return figure
