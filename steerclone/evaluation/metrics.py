"""The metrics of one episode."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np

from steerclone.core.env_geometry import UNITY_GEOMETRY, EnvGeometry
from steerclone.core.rollout import Episode, Transition
from steerclone.core.types import COLLISION_TYPES, INFRACTION_PENALTIES
from steerclone.evaluation.formatting import format_position, format_route
from steerclone.evaluation.intervals import Interval, compute_bootstrap_interval, compute_poisson_interval
from steerclone.evaluation.serialization import rename_fields_to_keys, to_json_value
from steerclone.utils.schema import Key, read_stored_fields
from steerclone.utils.text import format_count

INTERVENTION_COST_S = 6.0  # NVIDIA's estimate of the time to take control, recenter the car and hand control back
MIN_WARNING_S = 1.0  # an alarm predicts a failure if it is active at least this long before it,
MAX_WARNING_S = 6.0  # and at most this long
CONSTANT_STEERING_STD = 0.002  # steering with a lower standard deviation counts as constant
EFFECTIVE_OFFSET_M = 1.0  # distance counts toward `effective_km` within this lateral offset, for Unity's car
#: The infractions that cause no intervention
INCIDENT_DESCRIPTIONS = {
    "person": "hit a person",
    "vehicle": "hit a vehicle",
    "obstacle": "hit an obstacle",
    "red_light": "ran a red light",
}
#: Omitted from the JSON where they do not apply
_OPTIONAL_KEYS = ("name", "laps", "has_rules", "lights_met", "line_m", "on_recorded_line", "condition", "damage")


@dataclass(frozen=True)
class InterventionSite:
    """Where and why the car was reset."""

    distance_m: Annotated[float, Key("at_m")]
    time_s: Annotated[float, Key("at_s")]
    description: Annotated[str, Key("what")]
    side: Annotated[Literal["left", "right"], Key("side")]


@dataclass(frozen=True)
class Incident:
    """One infraction."""

    distance_m: Annotated[float, Key("at_m")]
    type: Annotated[str, Key("kind")]  #: a key of `INFRACTION_PENALTIES`


@dataclass(frozen=True)
class RecordedLineMetrics:
    """The metrics of a replay relative to the demonstrator's line, with no allowance for a steady offset."""

    interventions: Annotated[int, Key("interventions")]
    autonomy: Annotated[float, Key("autonomy")]
    mean_offset_m: Annotated[float, Key("mean_offset_m")]
    steering_jitter: Annotated[float, Key("wobble")]


@dataclass(frozen=True, kw_only=True)
class EpisodeMetrics:
    """The metrics of one episode. The fields that default to None are set by the evaluation that they apply to."""

    name: Annotated[str | None, Key("name")] = None
    laps: Annotated[float | None, Key("laps")] = None
    km: Annotated[float, Key("km")]
    seconds: Annotated[float, Key("seconds")]
    termination_reason: Annotated[str, Key("ending")]
    interventions: Annotated[int, Key("interventions")]
    autonomy: Annotated[float, Key("autonomy")]  #: percent (Bojarski et al. 2016)
    success: Annotated[bool, Key("success")]  #: finished with no intervention and no collision
    completion: Annotated[float, Key("completion")]  #: fraction of the route before the first intervention
    driving_score: Annotated[float, Key("driving_score")]  #: 0 to 1, as in CARLA
    collisions: Annotated[int, Key("collisions")]
    collisions_by_kind: Annotated[dict[str, int], Key("collisions_by_kind")]
    red_lights: Annotated[int, Key("red_lights")]
    wrong_turns: Annotated[int, Key("wrong_turns")]
    incidents: Annotated[list[Incident], Key("incidents")]
    effective_km: Annotated[float, Key("effective_km")]
    throttle_jitter: Annotated[float, Key("throttle_suddenness")]  #: jitter is the mean absolute change per step
    speed_jitter_mph: Annotated[float, Key("speed_suddenness_mph")]
    lane_invasions: Annotated[int, Key("lane_invasions")]
    mean_offset_m: Annotated[float, Key("mean_offset_m")]
    max_offset_m: Annotated[float, Key("max_offset_m")]
    steering_jitter: Annotated[float, Key("wobble")]
    mean_speed_mph: Annotated[float, Key("mean_speed_mph")]
    steers_constantly: Annotated[bool, Key("steers_constantly")]
    intervention_sites: Annotated[list[InterventionSite], Key("where")]
    alarm_fraction: Annotated[float, Key("alarm_share")]  #: of steps with an active monitor
    failure_predicted: Annotated[bool | None, Key("failure_foreseen")]  #: None if there was no failure
    intervals: Annotated[dict[str, Interval], Key("intervals")] = field(default_factory=dict)  #: 95%, by field name
    has_traffic_rules: Annotated[bool | None, Key("has_rules")] = None  #: whether the scenario has traffic rules
    passed_light_count: Annotated[int | None, Key("lights_met")] = None
    #: In replay: how far right of the demonstrator's line is the line that the metrics are relative to
    line_offset_m: Annotated[float | None, Key("line_m")] = None
    on_recorded_line: Annotated[RecordedLineMetrics | None, Key("on_recorded_line")] = None
    condition: Annotated[str | None, Key("condition")] = None  #: in the robustness suite
    damage: Annotated[int | None, Key("damage")] = None  #: in TORCS, its damage points
    #: Of the environment. It is stored under the key `geometry`, unless it is Unity's.
    geometry: EnvGeometry = field(default=UNITY_GEOMETRY, repr=False)

    def to_json(self) -> dict[str, Any]:
        """Return the metrics under the keys of `evaluate.py --json`."""
        stored = to_json_value(self) | {"intervals": rename_fields_to_keys(self.intervals, EpisodeMetrics)}
        if not self.geometry.is_unity:
            stored["geometry"] = self.geometry.to_json()
        return {key: value for key, value in stored.items() if value is not None or key not in _OPTIONAL_KEYS}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> EpisodeMetrics:
        """Invert `to_json`. It also reads an item of an aggregate's `episodes`, which has no intervals."""
        fields = read_stored_fields(cls, stored)
        fields["incidents"] = [Incident(**read_stored_fields(Incident, item)) for item in fields["incidents"]]
        fields["intervention_sites"] = [
            InterventionSite(**read_stored_fields(InterventionSite, item)) for item in fields["intervention_sites"]
        ]
        fields["intervals"] = read_stored_fields(cls, fields.get("intervals", {}))
        if "on_recorded_line" in fields:
            recorded_line_fields = read_stored_fields(RecordedLineMetrics, fields["on_recorded_line"])
            fields["on_recorded_line"] = RecordedLineMetrics(**recorded_line_fields)
        if "geometry" in stored:
            fields["geometry"] = EnvGeometry.from_json(stored["geometry"])
        return cls(**fields)


def compute_metrics(episode: Episode, line_offset_m: float = 0.0) -> EpisodeMetrics:
    """Compute the metrics of an episode.

    Args:
        episode: The result of `run_episode`.
        line_offset_m: Lateral offsets are measured from a line this far right of the environment's reference line.
    """
    transitions = episode.transitions
    steering = np.array([transition.action.steering for transition in transitions])
    steering_changes = np.abs(np.diff(steering)) if len(transitions) > 1 else np.zeros(1)
    speeds_mph = [transition.speed_mph for transition in transitions]
    offsets_m = np.abs([transition.info.offset_m - line_offset_m for transition in transitions])
    distance_m = max(transitions[-1].info.distance_m, 0.0)
    progress_m = np.diff([transition.info.distance_m for transition in transitions], prepend=0).clip(0)
    is_over_line = np.array([transition.info.is_over_line for transition in transitions])

    sites = _list_intervention_sites(transitions)
    incidents = [
        Incident(round(transition.info.distance_m, 1), infraction)
        for transition in transitions
        for infraction in transition.info.infractions
    ]
    infraction_counts = Counter(incident.type for incident in incidents)
    collision_counts = {infraction: infraction_counts[infraction] for infraction in COLLISION_TYPES}

    completed_m = max(sites[0].distance_m, 0) if sites else distance_m
    completion = min(completed_m / episode.route_m, 1.0)
    in_lane_fraction = 1 - progress_m[is_over_line].sum() / max(progress_m.sum(), 1e-9)
    penalty = math.prod(INFRACTION_PENALTIES[infraction] ** count for infraction, count in infraction_counts.items())
    min_interventions, max_interventions = compute_poisson_interval(len(sites))
    return EpisodeMetrics(
        km=distance_m / 1000,
        seconds=transitions[-1].time_s,
        termination_reason=episode.termination_reason,
        interventions=len(sites),
        autonomy=_compute_autonomy(episode, len(sites)),
        success=episode.termination_reason == "finished" and not sites and not any(collision_counts.values()),
        completion=completion,
        driving_score=float(completion * in_lane_fraction * penalty),
        collisions=sum(collision_counts.values()),
        collisions_by_kind=collision_counts,
        red_lights=infraction_counts["red_light"],
        wrong_turns=infraction_counts["wrong_turn"],
        incidents=incidents,
        effective_km=float(progress_m[offsets_m < EFFECTIVE_OFFSET_M * episode.geometry.scale].sum() / 1000),
        throttle_jitter=_compute_jitter([transition.action.throttle for transition in transitions]),
        speed_jitter_mph=_compute_jitter(speeds_mph),
        lane_invasions=int(np.sum(np.diff(is_over_line, prepend=0) > 0)),
        mean_offset_m=float(offsets_m.mean()),
        max_offset_m=float(offsets_m.max()),
        steering_jitter=float(steering_changes.mean()),
        mean_speed_mph=float(np.mean(speeds_mph)),
        steers_constantly=bool(steering.std() < CONSTANT_STEERING_STD),
        intervention_sites=sites,
        alarm_fraction=float(np.mean([bool(transition.alarms) for transition in transitions])),
        failure_predicted=_is_first_failure_predicted(transitions),
        intervals={
            "interventions": [min_interventions, max_interventions],
            "autonomy": [_compute_autonomy(episode, max_interventions), _compute_autonomy(episode, min_interventions)],
            "mean_offset_m": compute_bootstrap_interval(offsets_m),
            "steering_jitter": compute_bootstrap_interval(steering_changes),
        },
        damage=transitions[-1].info.damage,
        geometry=episode.geometry,
    )


def _list_intervention_sites(transitions: Sequence[Transition]) -> list[InterventionSite]:
    return [
        InterventionSite(
            distance_m=round(transition.info.distance_m, 1),
            time_s=round(transition.time_s, 2),
            description=transition.info.intervention,
            side="right" if transition.info.offset_m > 0 else "left",
        )
        for transition in transitions
        if transition.info.intervention
    ]


def _is_first_failure_predicted(transitions: Sequence[Transition]) -> bool | None:
    """Return whether a monitor was active shortly before the first failure. Later ones are too easy to predict."""
    for failure in transitions:
        if failure.info.intervention or failure.info.has_collision:
            return any(
                transition.alarms
                for transition in transitions
                if MIN_WARNING_S <= failure.time_s - transition.time_s <= MAX_WARNING_S
            )
    return None


def _compute_jitter(values: list[float]) -> float:
    return float(np.abs(np.diff(values, prepend=values[0])).mean())


def _compute_autonomy(episode: Episode, intervention_count: float) -> float:
    if episode.termination_reason not in ("finished", "stopped"):
        return 0.0
    return 100 * max(0.0, 1 - INTERVENTION_COST_S * intervention_count / episode.transitions[-1].time_s)


def format_metrics(metrics: EpisodeMetrics, max_events: int = 10) -> str:
    """Return a summary line, then a line for each of the first `max_events` incidents and interventions."""
    geometry = metrics.geometry
    lines = [
        f"{format_route(geometry, metrics.km, metrics.mean_speed_mph)}, "
        f"{format_count(metrics.interventions, 'intervention')}, autonomy {metrics.autonomy:.0f}%, "
        f"mean offset {geometry.format_distance(metrics.mean_offset_m, '.2f')}, "
        f"steering jitter {metrics.steering_jitter:.4f}"
    ]
    if metrics.damage is not None:
        lines[0] += f", damage {metrics.damage:,}"
    if metrics.termination_reason == "stopped":
        lines.append(f"  The drive was ended after {format_position(geometry, 1000 * metrics.km)}.")
    elif metrics.termination_reason != "finished":
        lines.append(f"  The car {metrics.termination_reason} after {format_position(geometry, 1000 * metrics.km)}.")
    if metrics.termination_reason == "ran out of time":
        lines.append("  The time limit is that of 10 km/h (6.2 mph), plus any wait that the traffic rules impose.")
    if metrics.line_offset_m:
        lines.append(f"  {format_line_offset(metrics)}")
    if metrics.steers_constantly:
        lines.append("  Its steering does not depend on the image.")

    incidents = [incident for incident in metrics.incidents if incident.type in INCIDENT_DESCRIPTIONS]
    for incident in incidents[:max_events]:
        lines.append(f"  {incident.distance_m:6.0f} m: {INCIDENT_DESCRIPTIONS[incident.type]}")
    for site in metrics.intervention_sites[:max_events]:
        lines.append(f"  {format_position(geometry, site.distance_m, 6)}: {site.description}")
    if metrics.interventions > max_events:
        lines.append(f"  ... and {metrics.interventions - max_events} more")
    if not geometry.is_unity:
        lines.append(f"  {geometry.format_summary()}")
    return "\n".join(lines)


def format_line_offset(metrics: EpisodeMetrics) -> str:
    """Describe a replay that was scored relative to the policy's own line (`line_offset_m` is not 0)."""
    assert metrics.line_offset_m
    assert metrics.on_recorded_line
    side = "right" if metrics.line_offset_m > 0 else "left"
    distance = metrics.geometry.format_distance(abs(metrics.line_offset_m), ".1f")
    return (
        f"It holds a steady line {distance} {side} of the demonstrator's, "
        "and is scored on that. "
        f"On the recorded line it needs {format_count(metrics.on_recorded_line.interventions, 'intervention')}, "
        f"for {metrics.on_recorded_line.autonomy:.0f}% autonomy."
    )
