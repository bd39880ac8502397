"""Evaluation results as text and as CSV rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from steerclone.evaluation.aggregate import AggregateMetrics, format_aggregate
from steerclone.evaluation.metrics import EpisodeMetrics, format_metrics
from steerclone.evaluation.results import EvalResult, Metrics, rank_results
from steerclone.evaluation.robustness import RobustnessMetrics, format_robustness

CSV_HEADER = (
    "model",
    "km",
    "interventions",
    "autonomy",
    "success_rate",
    "driving_score",
    "collisions",
    "mean_offset_m",
    "wobble",
    "line_m",
    "mean_speed_mph",
    "autonomy_low",
    "autonomy_high",
    "recipe",
    "error",
    "recorded_line_interventions",
    "recorded_line_autonomy",
    "evaluation",
)
CSV_DECIMALS = 4
_COLUMN_TITLES = (
    "Success",
    "Score",
    "Collisions",
    "Interventions",
    "Autonomy",
    "Offset",
    "Own line",
    "On recorded line",
    "Jitter",
    "km",
    "Distance",
)


def format_summary(metrics: Metrics) -> str:
    """Describe the metrics of one policy in full."""
    if isinstance(metrics, RobustnessMetrics):
        return format_robustness(metrics)
    if isinstance(metrics, AggregateMetrics):
        return format_aggregate(metrics)
    return format_metrics(metrics)


def format_comparison(results: Sequence[EvalResult]) -> str:
    """Return a table with a row for each policy, best first, with 95% intervals. Empty columns are omitted."""
    ranked = rank_results(results)
    rows = [_format_cells(result.metrics) if result.metrics else {"Interventions": "not scored"} for result in ranked]
    columns = []
    for title in _COLUMN_TITLES:
        cells = [row.get(title, "") for row in rows]
        if any(cells):
            width = max(len(title), *map(len, cells))
            columns.append([cell.rjust(width) for cell in (title, *cells)])
    columns.append(["Model", *map(_format_name, ranked)])
    lines = ["  ".join(cells) for cells in zip(*columns, strict=True)]
    geometries = dict.fromkeys(result.metrics.geometry for result in ranked if result.metrics)
    lines += [geometry.format_summary() for geometry in geometries if not geometry.is_unity]
    return "\n".join(lines)


def format_model_name(model: Path) -> str:
    """Return the path, escaped if it has characters that a terminal would interpret."""
    name = str(model)
    return name if name.isprintable() else ascii(name)


def _format_name(result: EvalResult) -> str:
    name = format_model_name(result.model)
    if isinstance(result.metrics, EpisodeMetrics) and result.metrics.steers_constantly:
        return f"{name}: steering does not depend on the image"
    return name


def _format_cells(metrics: Metrics) -> dict[str, str]:
    intervals = metrics.intervals
    geometry = metrics.geometry
    cells = {
        "Interventions": "{} ({:.0f}-{:.0f})".format(metrics.interventions, *intervals["interventions"]),
        "Autonomy": "{:.0f}% ({:.0f}-{:.0f})".format(metrics.autonomy, *intervals["autonomy"]),
        "Offset": geometry.format_distance(metrics.mean_offset_m, ".2f"),
        "Jitter": f"{metrics.steering_jitter:.4f}",
    }
    if geometry.camera.is_unity:
        cells["km"] = f"{metrics.km:.2f}"
    else:
        cells["Distance"] = geometry.format_route_length(metrics.km)
    if isinstance(metrics, AggregateMetrics):
        cells["Success"] = "{:.0%} ({:.0%}-{:.0%})".format(metrics.success_rate, *intervals["success_rate"])
        cells["Score"] = f"{metrics.driving_score:.2f}"
        cells["Collisions"] = str(metrics.collisions)
    elif metrics.line_offset_m and metrics.on_recorded_line:
        recorded = metrics.on_recorded_line
        cells["Own line"] = geometry.format_distance(metrics.line_offset_m, "+.1f")
        cells["On recorded line"] = f"{recorded.interventions}, {recorded.autonomy:.0f}%"
    return cells


def make_csv_row(result: EvalResult) -> list[Any]:
    """Return the cells under `CSV_HEADER`, with None for a value that does not apply."""
    values = result.to_json()
    metrics = result.metrics
    if metrics:
        values["autonomy_low"], values["autonomy_high"] = metrics.intervals["autonomy"]
    if isinstance(metrics, EpisodeMetrics):  # a replay has nothing to collide with, and no route to complete
        values.update(success_rate=float(metrics.success), driving_score=None, collisions=None)
        if metrics.on_recorded_line:
            values["recorded_line_interventions"] = metrics.on_recorded_line.interventions
            values["recorded_line_autonomy"] = metrics.on_recorded_line.autonomy
    cells = [values.get(column) for column in CSV_HEADER]
    return [round(cell, CSV_DECIMALS) if isinstance(cell, float) else cell for cell in cells]
