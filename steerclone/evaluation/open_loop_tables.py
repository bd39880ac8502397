"""Open-loop results as text and as CSV files."""

from collections.abc import Sequence
from pathlib import Path

from steerclone.evaluation.open_loop_results import (
    PREDICTIONS_HEADER,
    STEERING_DECIMALS,
    OpenLoopEvalResult,
    rank_open_loop_results,
)
from steerclone.evaluation.predictions import OpenLoopMetrics
from steerclone.evaluation.recorded_inputs import format_frame_size
from steerclone.evaluation.tables import CSV_HEADER, format_model_name
from steerclone.policies.base import NOMINAL_SPEED_MPH
from steerclone.utils import files
from steerclone.utils.schema import get_keys
from steerclone.utils.text import format_count

OPEN_LOOP_CSV_HEADER = (
    "model",
    "evaluation",
    *get_keys(OpenLoopMetrics).values(),
    "trained_on_recording",
    "recipe",
    "error",
)
#: A consumer of `--replay` finds its columns in their usual positions, empty
FALLBACK_CSV_HEADER = tuple(dict.fromkeys((*CSV_HEADER, *OPEN_LOOP_CSV_HEADER, "fallback_reason")))
COLUMN_TITLES: tuple[str, ...] = ("RMSE", "MAE", "Correlation")
CLOSED_LOOP_CAVEAT = "Errors do not accumulate in open loop, so a low error does not show that a model can drive."
PRINTED_WORST_FRAME_COUNT = 3


def format_metric_cells(metrics: OpenLoopMetrics) -> tuple[str, ...]:
    """Return the cells under COLUMN_TITLES."""
    correlation = "-" if metrics.correlation is None else f"{metrics.correlation:.2f}"
    return f"{metrics.rmse:.4f}", f"{metrics.mae:.4f}", correlation


def list_baseline_rows(metrics: OpenLoopMetrics) -> list[tuple[str, tuple[str, ...]]]:
    """Return the name of each constant baseline, with its cells under COLUMN_TITLES."""
    return [
        (
            f"constant baseline: the mean, {metrics.baseline_steering:+z.4f}",
            (f"{metrics.baseline_rmse:.4f}", f"{metrics.baseline_mae:.4f}", "-"),
        ),
        ("constant baseline: 0", (f"{metrics.zero_rmse:.4f}", f"{metrics.zero_mae:.4f}", "-")),
    ]


def describe_rows(result: OpenLoopEvalResult) -> str:
    """Return sentences on the rows that a result with metrics covers, and on any input that the log lacks."""
    assert result.metrics
    row_count = format_count(result.metrics.row_count, "row")
    text = f"{row_count} evaluated, {result.metrics.skipped_row_count:,} skipped"
    excluded_count = result.inputs.recording.excluded_row_count
    text += f", {excluded_count:,} excluded." if excluded_count else "."
    if not result.inputs.has_speed:
        text += f" No speed is logged, so a policy that takes it is given {NOMINAL_SPEED_MPH:g} mph."
    return text


def list_caveats(result: OpenLoopEvalResult) -> list[str]:
    """Return a clause for each fact that changes how the errors of one policy should be read."""
    caveats = []
    if result.is_trained_on_recording:
        caveats.append("it was trained on this recording, so its errors on new data may be larger")
    if result.resized_shape:
        caveats.append(
            f"it was made for another camera, so the frames were resized from "
            f"{format_frame_size(result.inputs.frame_shape)} to {format_frame_size(result.resized_shape)}"
        )
    if result.predictions and result.predictions.is_constant:
        caveats.append("its steering is the same for every row")
    return caveats


def format_open_loop_table(results: Sequence[OpenLoopEvalResult]) -> str:
    """Return a table with a row for each policy, best first, and the baselines. One policy must have metrics."""
    ranked = rank_open_loop_results(results)
    best = ranked[0]
    assert best.metrics
    rows = [("Model", COLUMN_TITLES)]
    for result in ranked:
        cells = format_metric_cells(result.metrics) if result.metrics else ("", "", "not scored")
        rows.append((format_model_name(result.model), cells))
    rows += list_baseline_rows(best.metrics)

    recording = best.inputs.recording
    lines = [f"Open-loop steering error on {format_model_name(Path(recording.name))}: {describe_rows(best)}"]
    lines += [f"{rmse:>6}  {mae:>6}  {correlation:>11}  {name}" for name, (rmse, mae, correlation) in rows]
    lines += [f"{format_model_name(result.model)}: {caveat}." for result in ranked for caveat in list_caveats(result)]
    if len(results) == 1:
        lines += [
            f"Large error at {recording.row_noun} {row.line_number}: "
            f"predicted {row.predicted:+z.2f}, logged {row.logged:+z.2f}."
            for row in best.iterate_rows(best.find_worst_indices()[:PRINTED_WORST_FRAME_COUNT])
        ]
    return "\n".join([*lines, CLOSED_LOOP_CAVEAT])


def write_open_loop_csv(destination: str | Path, results: Sequence[OpenLoopEvalResult]) -> None:
    """Write a row for each policy to a file, or to stdout for `-`."""
    header = FALLBACK_CSV_HEADER if results[0].fallback_reason else OPEN_LOOP_CSV_HEADER
    rows = []
    for result in results:
        cells = map(result.to_json().get, header)
        rows.append([round(cell, STEERING_DECIMALS) if isinstance(cell, float) else cell for cell in cells])
    files.write_csv(destination, header, rows)


def write_predictions_csv(destination: str | Path, results: Sequence[OpenLoopEvalResult]) -> None:
    """Write each policy's prediction for each evaluated row to a file, or to stdout for `-`."""
    rows = ((str(result.model), *row) for result in results for row in result.iterate_rows())
    files.write_csv(destination, PREDICTIONS_HEADER, rows)
