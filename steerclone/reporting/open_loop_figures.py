"""The images of an open-loop evaluation: steering over time, and the frames with the largest errors."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import PIL.ImageColor
from matplotlib.figure import Figure

from steerclone.core.arrays import FloatArray, Image, IntArray
from steerclone.core.geometry import FRAME_WIDTH, MPS_PER_MPH
from steerclone.core.images import ImageDecodeError, encode_jpeg
from steerclone.datasets.recording import Recording
from steerclone.evaluation.open_loop_results import OpenLoopEvalResult, RowPrediction, rank_open_loop_results
from steerclone.evaluation.tables import format_model_name
from steerclone.reporting.plots import BLUE, ORANGE, RED
from steerclone.utils import files
from steerclone.visualization.overlay import FONT, GAUGE_COLOR, TEXT_COLOR, project_steering_arc

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
PLOT_WIDTH_IN = 10.4
PANEL_HEIGHT_IN = 2.0
PLOT_DPI = 120
BINS_PER_INCH = 60  # of a line, which limits the size of an SVG
ROWS_PER_PANEL = 2000
MAX_PANEL_COUNT = 4  # for a single policy; several get one panel each
GAUGE_HEIGHT_PX = 18
MAX_DIRECTORY_NAME_CHARS = 60


class WorstFrame(NamedTuple):
    rank: int  #: 1 for the largest error
    row: RowPrediction
    jpeg: bytes


def plot_predictions(
    results: Sequence[OpenLoopEvalResult], *, width_in: float = PLOT_WIDTH_IN, max_panel_count: int = 1
) -> Figure:
    """Plot the predicted and the logged steering of each of `results`, which must have predictions.

    A long recording is divided among up to `max_panel_count` panels. With several results, each has a title.
    """
    panels = []
    for result in results:
        assert result.predictions
        row_count = len(result.predictions.rows)
        panel_count = min(row_count // ROWS_PER_PANEL + 1, max_panel_count)
        panels += [(result, indices) for indices in np.array_split(np.arange(row_count), panel_count)]

    figure = Figure(figsize=(width_in, PANEL_HEIGHT_IN * len(panels) + 0.6), dpi=PLOT_DPI, layout="constrained")
    all_axes = figure.subplots(len(panels), sharey=True, squeeze=False)[:, 0]
    for axes, (result, indices) in zip(all_axes, panels, strict=True):
        _draw_panel(axes, result, indices, round(width_in * BINS_PER_INCH))
        if len(results) > 1:
            axes.set_title(format_model_name(result.model), loc="left", fontsize=10, parse_math=False)
    all_axes[-1].set_xlabel("seconds of driving")
    figure.legend(*all_axes[0].get_legend_handles_labels(), frameon=False, ncols=2, loc="outside upper right")
    return figure


def _draw_panel(axes: Any, result: OpenLoopEvalResult, indices: IntArray, bin_count: int) -> None:
    predictions = result.predictions
    assert predictions
    time_s = result.inputs.time_s[predictions.rows]
    for steering, color, label in ((predictions.logged, ORANGE, "logged"), (predictions.predicted, BLUE, "predicted")):
        plotted = indices[_select_extrema(steering[indices], bin_count)]
        axes.plot(time_s[plotted], steering[plotted], color=color, linewidth=0.9, label=label)
    for rank, index in enumerate(result.find_worst_indices(), 1):
        if index in indices:
            point = (time_s[index], predictions.logged[index])
            axes.plot(*point, "o", color=RED, markersize=11, clip_on=False)
            axes.text(*point, str(rank), color="white", ha="center", va="center_baseline", fontsize=7, weight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_ylabel("steering")
    axes.margins(x=0.01, y=0.1)


def _select_extrema(values: FloatArray, bin_count: int) -> IntArray:
    """Return the ascending indices of each bin's minimum and maximum. A stride would drop the short peaks."""
    bins = np.array_split(np.arange(len(values)), min(bin_count, len(values)))
    return np.unique([(indices[values[indices].argmin()], indices[values[indices].argmax()]) for indices in bins])


def write_open_loop_plot(path: str | os.PathLike[str], results: Sequence[OpenLoopEvalResult]) -> None:
    """Write the steering plot of each result that has metrics, best first, in the format of the path's suffix."""
    path = Path(path)
    files.validate_output_file(path, *PLOT_SUFFIXES)
    scored = [result for result in rank_open_loop_results(results) if result.metrics]
    figure = plot_predictions(scored, max_panel_count=MAX_PANEL_COUNT if len(scored) == 1 else 1)
    with files.write_atomically(path) as partial_path:
        figure.savefig(partial_path, format=path.suffix[1:].lower())


def render_worst_frames(result: OpenLoopEvalResult, max_count: int | None = None) -> list[WorstFrame]:
    """Draw the logged and the predicted steering on the worst frames. An image that is gone since is omitted."""
    if result.predictions is None:
        return []
    indices = result.find_worst_indices()[:max_count]
    frames = []
    for rank, (index, row) in enumerate(zip(indices, result.iterate_rows(indices), strict=True), 1):
        with contextlib.suppress(ImageDecodeError):
            row_index = result.predictions.rows[index]
            image = _annotate_frame(result.inputs.read_frame(row_index), row, result.inputs.recording, row_index)
            frames.append(WorstFrame(rank, row, encode_jpeg(image)))
    return frames


def _annotate_frame(frame: Image, row: RowPrediction, recording: Recording, row_index: int) -> Image:
    """Return `frame` at the simulator's width, above a gauge for each steering value in the colors of the plot."""
    height = max(round(frame.shape[0] * FRAME_WIDTH / frame.shape[1]), 1)
    image = cv2.resize(frame, (FRAME_WIDTH, height), interpolation=cv2.INTER_AREA)
    gauges = []
    for label, steering, color_code in (("logged", row.logged, ORANGE), ("predicted", row.predicted, BLUE)):
        color = PIL.ImageColor.getrgb(color_code)
        if recording.camera and recording.vehicle:
            arc = project_steering_arc(
                steering,
                camera=recording.camera.resize(FRAME_WIDTH, height),
                vehicle=recording.vehicle,
                speed_mps=MPS_PER_MPH * float(np.nan_to_num(recording.speed_mph[row_index])),
            )
            cv2.polylines(image, [arc.round().astype(np.int32)], False, color, 2, cv2.LINE_AA)
        gauges.append(_draw_gauge(f"{label} {steering:+z.2f}", steering, color))
    return np.vstack([image, *gauges])


def _draw_gauge(text: str, steering: float, color: tuple[int, ...]) -> Image:
    gauge = np.zeros((GAUGE_HEIGHT_PX, FRAME_WIDTH, 3), np.uint8)
    half_length_px = 95
    center_px = FRAME_WIDTH - half_length_px - 5
    cv2.putText(gauge, text, (4, 13), FONT, 0.4, TEXT_COLOR, 1, cv2.LINE_AA)
    cv2.line(gauge, (center_px - half_length_px, 9), (center_px + half_length_px, 9), GAUGE_COLOR)
    cv2.rectangle(gauge, (center_px, 4), (center_px + round(half_length_px * steering), 14), color, cv2.FILLED)
    return gauge


def write_worst_frames(directory: str | os.PathLike[str], results: Sequence[OpenLoopEvalResult]) -> None:
    """Create `directory`, with images such as `01-line-812.jpg`. Several results get a subdirectory each."""
    directory = Path(directory)
    files.validate_new_directory(directory)
    with files.create_directory_atomically(directory) as partial_directory:
        for number, result in enumerate(results, 1):
            model_name = re.sub(r"[^\w.]+", "_", "_".join(result.model.parts[-2:]))[-MAX_DIRECTORY_NAME_CHARS:]
            model_directory = partial_directory / f"{number:02}-{model_name}" if len(results) > 1 else partial_directory
            for rank, row, jpeg in render_worst_frames(result):
                model_directory.mkdir(exist_ok=True)
                file_name = f"{rank:02}-{result.inputs.recording.row_noun}-{row.line_number}.jpg"
                files.write_new_file(model_directory / file_name, jpeg)
