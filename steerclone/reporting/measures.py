"""The measures that a report shows: the label, format and definition of each."""

from collections.abc import Sequence
from dataclasses import dataclass

from steerclone.core.env_geometry import INTERVENTION_OFFSET_M, EnvGeometry
from steerclone.core.geometry import CONTROL_STEP_S
from steerclone.core.rollout import MIN_PROGRESS_M, STALL_TIMEOUT_S
from steerclone.core.types import INFRACTION_PENALTIES
from steerclone.evaluation.aggregate import AggregateMetrics
from steerclone.evaluation.metrics import INTERVENTION_COST_S, EpisodeMetrics
from steerclone.evaluation.results import EvalResult, Metrics


@dataclass(frozen=True)
class Measure:
    label: str
    field_name: str  #: of the metrics
    template: str
    definition: str
    difference_template: str = ""  #: set for the measures in which two policies are compared
    needs_traffic_rules: bool = False

    def format_value(self, metrics: Metrics) -> str:
        return self._format_number(getattr(metrics, self.field_name), metrics.geometry)

    def format_interval(self, metrics: Metrics) -> str:
        return " to ".join(self._format_number(bound, metrics.geometry) for bound in metrics.intervals[self.field_name])

    def _format_number(self, value: float, geometry: EnvGeometry) -> str:
        if self.field_name == "km" and not geometry.camera.is_unity:
            return geometry.format_route_length(value)
        if self.field_name == "mean_offset_m" and geometry.camera.is_height_assumed:
            return geometry.format_distance(value, ".2f")
        return self.template.format(value)


@dataclass(frozen=True)
class Cell:
    """A value as shown in a table or a tile."""

    text: str
    notes: Sequence[str] = ()
    value: float | None = None  #: to sort by


#: By field name, in the order of the columns
MEASURES = {
    measure.field_name: measure
    for measure in (
        Measure(
            "Success",
            "success_rate",
            "{:.0%}",
            "The fraction of episodes finished with no intervention and no collision. Higher is better.",
            "{:+z.1%}",
        ),
        Measure(
            "Driving score",
            "driving_score",
            "{:.2f}",
            "Route completed, times the fraction of the distance driven within the lane, times "
            f"{min(INFRACTION_PENALTIES.values()):g} to {max(INFRACTION_PENALTIES.values()):g} for each collision, "
            "red light, wrong turn or wrong lane. The best is 1.",
            "{:+z.3f}",
            needs_traffic_rules=True,
        ),
        Measure(
            "Route completed",
            "completion",
            "{:.0%}",
            "The fraction of the route driven before the first intervention.",
            needs_traffic_rules=True,
        ),
        Measure(
            "Collisions",
            "collisions",
            "{:.0f}",
            "Times that the car hit a pedestrian, a vehicle, a parked obstacle or a wall.",
            needs_traffic_rules=True,
        ),
        Measure("Damage", "damage", "{:,.0f}", "TORCS's damage points."),
        Measure(
            "Red lights run",
            "red_lights",
            "{:.0f}",
            "Times that the car crossed a stop line on red. This lowers the driving score, but not success.",
            needs_traffic_rules=True,
        ),
        Measure(
            "Wrong turns",
            "wrong_turns",
            "{:.0f}",
            "Times that the car left its route at a junction. Each is also an intervention.",
            needs_traffic_rules=True,
        ),
        Measure(
            "Stalls",
            "stalls",
            "{:.0f}",
            f"Episodes that ended because the car gained no more than {MIN_PROGRESS_M:g} m in {STALL_TIMEOUT_S:g} s "
            "when it did not have to wait.",
            needs_traffic_rules=True,
        ),
        Measure(
            "Interventions",
            "interventions",
            "{:.0f}",
            f"Times that the car was reset: in a replay, when {INTERVENTION_OFFSET_M:g} m from the recorded path, or "
            "proportionally for a vehicle of another size; in the simulator, when it left the road or took a wrong "
            "turn or lane.",
            "{:+z.1f}",
        ),
        Measure(
            "Autonomy",
            "autonomy",
            "{:.0f}%",
            f"The fraction of the driving time that remains after deducting {INTERVENTION_COST_S:g} s for each "
            "intervention. An episode that the car fails to finish scores 0%.",
            "{:+z.1f}%",
        ),
        Measure(
            "Mean offset",
            "mean_offset_m",
            "{:.2f}\N{NO-BREAK SPACE}m",
            "The mean lateral distance from the center of the lane or, in a replay, from the recorded path. "
            "Lower is better.",
            "{:+z.3f}\N{NO-BREAK SPACE}m",
        ),
        Measure(
            "Steering jitter",
            "steering_jitter",
            "{:.4f}",
            f"The mean absolute change of steering per step of 1/{1 / CONTROL_STEP_S:.0f} s. Steering ranges from "
            "-1 (left) to 1 (right). Lower is smoother.",
        ),
        Measure("Distance", "km", "{:.2f}\N{NO-BREAK SPACE}km", "The total distance driven along the route."),
    )
}
_TORCS_MEASURES = ("completion", "collisions", "stalls")  # of those that otherwise need traffic rules


def select_measures(results: Sequence[EvalResult]) -> list[Measure]:
    """Return the measures that apply to any of `results`."""
    aggregates = [result.metrics for result in results if isinstance(result.metrics, AggregateMetrics)]
    has_traffic_rules = any(episode.has_traffic_rules for aggregate in aggregates for episode in aggregate.episodes)
    is_torcs = any(aggregate.damage is not None for aggregate in aggregates)
    return [
        measure
        for name, measure in MEASURES.items()
        if (has_traffic_rules or not measure.needs_traffic_rules or (is_torcs and name in _TORCS_MEASURES))
        and (aggregates or name != "success_rate")
        and (is_torcs or name != "damage")
    ]


def make_cell(metrics: Metrics, measure: Measure) -> Cell | None:
    """Return None if `measure` applies only to an aggregate, and `metrics` is of one episode."""
    name = measure.field_name
    if isinstance(metrics, EpisodeMetrics) and name in ("success_rate", "stalls"):
        return None
    notes = []
    if name in metrics.intervals:
        notes.append(measure.format_interval(metrics))
    if isinstance(metrics, EpisodeMetrics) and metrics.line_offset_m:
        if name in ("interventions", "autonomy"):
            notes.append(f"recorded line: {measure.template.format(getattr(metrics.on_recorded_line, name))}")
        elif name == "mean_offset_m":
            notes.append(f"own line, {metrics.geometry.format_distance(metrics.line_offset_m, '+.1f')}")
    return Cell(measure.format_value(metrics), notes, getattr(metrics, name))
