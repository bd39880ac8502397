"""The metrics of many episodes, with 95% confidence intervals."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from steerclone.core.arrays import FloatArray, IntArray
from steerclone.core.env_geometry import EnvGeometry
from steerclone.core.types import COLLISION_TYPES
from steerclone.evaluation.intervals import QUANTILES, Interval, compute_poisson_interval, compute_wilson_interval
from steerclone.evaluation.metrics import INCIDENT_DESCRIPTIONS, EpisodeMetrics, format_metrics
from steerclone.evaluation.serialization import rename_fields_to_keys, to_json_value
from steerclone.utils.schema import Key
from steerclone.utils.text import format_count

RESAMPLE_COUNT = 2000
MIN_DISTANCE_KM = 1e-3  # keeps the rates finite for a car that does not move

_SUMMED_FIELDS = (
    "km",
    "laps",
    "seconds",
    "interventions",
    "lane_invasions",
    "effective_km",
    "collisions",
    "red_lights",
    "wrong_turns",
)
_AVERAGED_FIELDS = (
    "driving_score",
    "throttle_jitter",
    "speed_jitter_mph",
    "autonomy",
    "completion",
    "mean_offset_m",
    "steering_jitter",
    "mean_speed_mph",
)
_PER_KM_FIELDS = ("collisions", "interventions", "lane_invasions")
#: Label, field name and format
_SUMMARY_ROWS = (
    ("Success", "success_rate", "{:.0%}"),
    ("Route completed", "completion", "{:.0%}"),
    ("Driving score", "driving_score", "{:.2f}"),
    ("Autonomy", "autonomy", "{:.1f}%"),
    ("Interventions per km", "interventions_per_km", "{:.2f}"),
    ("Lane invasions per km", "lane_invasions_per_km", "{:.2f}"),
    ("Mean offset", "mean_offset_m", "{:.2f} m"),
    ("Steering jitter", "steering_jitter", "{:.4f}"),
    ("Mean speed", "mean_speed_mph", "{:.1f} mph"),
)


@dataclass(frozen=True, kw_only=True)
class AggregateMetrics:
    """Counts and distances are sums over `episodes`. The other fields shared with `EpisodeMetrics` are means."""

    success_rate: Annotated[float, Key("success_rate")]
    km: Annotated[float, Key("km")]
    laps: Annotated[float, Key("laps")]
    seconds: Annotated[float, Key("seconds")]
    interventions: Annotated[int, Key("interventions")]
    lane_invasions: Annotated[int, Key("lane_invasions")]
    effective_km: Annotated[float, Key("effective_km")]
    collisions: Annotated[int, Key("collisions")]
    red_lights: Annotated[int, Key("red_lights")]
    wrong_turns: Annotated[int, Key("wrong_turns")]
    driving_score: Annotated[float, Key("driving_score")]
    throttle_jitter: Annotated[float, Key("throttle_suddenness")]
    speed_jitter_mph: Annotated[float, Key("speed_suddenness_mph")]
    autonomy: Annotated[float, Key("autonomy")]
    completion: Annotated[float, Key("completion")]
    mean_offset_m: Annotated[float, Key("mean_offset_m")]
    steering_jitter: Annotated[float, Key("wobble")]
    mean_speed_mph: Annotated[float, Key("mean_speed_mph")]
    collisions_per_km: Annotated[float, Key("collisions_per_km")]
    interventions_per_km: Annotated[float, Key("interventions_per_km")]
    lane_invasions_per_km: Annotated[float, Key("lane_invasions_per_km")]
    stalls: Annotated[int, Key("stalls")]
    time_outs: Annotated[int, Key("time_outs")]
    collisions_by_kind: Annotated[dict[str, int], Key("collisions_by_kind")]
    passed_light_count: Annotated[int, Key("lights_met")]
    circlings: Annotated[int, Key("circlings")]  #: episodes that ended because the car drove in circles
    damage: Annotated[int | None, Key("damage")] = None  #: in TORCS, its damage points
    intervals: Annotated[dict[str, Interval], Key("intervals")]  #: 95%, by field name
    episodes: Annotated[list[EpisodeMetrics], Key("episodes")]

    @property
    def geometry(self) -> EnvGeometry:
        return self.episodes[0].geometry

    def to_json(self) -> dict[str, Any]:
        """Return the metrics under the keys of `evaluate.py --json`."""
        episodes = [episode.to_json() for episode in self.episodes]
        for episode in episodes:
            del episode["intervals"]
        intervals = rename_fields_to_keys(self.intervals, AggregateMetrics)
        stored = to_json_value(self) | {"intervals": intervals, "episodes": episodes}
        if self.damage is None:
            del stored["damage"]
        return stored if self.geometry.is_unity else stored | {"geometry": self.geometry.to_json()}


def aggregate_metrics(episodes: Sequence[EpisodeMetrics]) -> AggregateMetrics:
    """Combine the metrics of one or more episodes. The intervals of several are a bootstrap over episodes."""
    columns = {name: _get_column(episodes, name) for name in (*_SUMMED_FIELDS, *_AVERAGED_FIELDS)}
    sums: dict[str, Any] = {name: columns[name].sum().item() for name in _SUMMED_FIELDS}
    estimates: dict[str, Any] = {
        name: float(value) for name, value in _compute_estimates(columns, np.arange(len(episodes))).items()
    }
    success_count = sum(episode.success for episode in episodes)
    intervals = {"success_rate": compute_wilson_interval(success_count, len(episodes))}
    intervals |= episodes[0].intervals if len(episodes) == 1 else _compute_intervals(columns, len(episodes))
    termination_counts = Counter(episode.termination_reason for episode in episodes)
    return AggregateMetrics(
        success_rate=success_count / len(episodes),
        **sums,
        **estimates,
        stalls=termination_counts["stalled"],
        time_outs=termination_counts["ran out of time"],
        circlings=termination_counts["circled"],
        collisions_by_kind={
            name: sum(episode.collisions_by_kind[name] for episode in episodes) for name in COLLISION_TYPES
        },
        passed_light_count=sum(episode.passed_light_count or 0 for episode in episodes),
        damage=None if episodes[0].damage is None else int(_get_column(episodes, "damage").sum()),
        intervals=intervals,
        episodes=list(episodes),
    )


def _get_column(episodes: Sequence[EpisodeMetrics], name: str) -> FloatArray:
    """Return one field of every episode, with 0 where it does not apply."""
    values = [getattr(episode, name) for episode in episodes]
    return np.array([0.0 if value is None else value for value in values])


def _compute_estimates(columns: dict[str, FloatArray], indices: IntArray) -> dict[str, FloatArray]:
    """Return the means and per-km rates over the episodes that the last axis of `indices` selects."""
    km = np.maximum(columns["km"][indices].sum(axis=-1), MIN_DISTANCE_KM)
    means = {name: columns[name][indices].mean(axis=-1) for name in _AVERAGED_FIELDS}
    rates = {f"{name}_per_km": columns[name][indices].sum(axis=-1) / km for name in _PER_KM_FIELDS}
    return means | rates


def _compute_intervals(columns: dict[str, FloatArray], episode_count: int) -> dict[str, Interval]:
    intervals = {"interventions": compute_poisson_interval(int(columns["interventions"].sum()))}
    resampled_indices = np.random.default_rng(0).integers(episode_count, size=(RESAMPLE_COUNT, episode_count))
    for name, values in _compute_estimates(columns, resampled_indices).items():
        intervals[name] = np.quantile(values, QUANTILES).tolist()
    km = max(float(columns["km"].sum()), MIN_DISTANCE_KM)
    for name in _PER_KM_FIELDS:
        if not columns[name].any():  # with no events, a bootstrap gives the interval [0, 0]
            intervals[f"{name}_per_km"] = [bound / km for bound in compute_poisson_interval(0)]
    return intervals


def format_aggregate(metrics: AggregateMetrics, max_failures: int = 10) -> str:
    """Return a table of the metrics, then a line for each of the first `max_failures` failed episodes."""
    if len(metrics.episodes) == 1:
        (episode,) = metrics.episodes
        return (
            f"{episode.name}: {'success' if episode.success else 'failure'}, {metrics.laps:.2f} laps, "
            f"{format_count(episode.lane_invasions, 'lane invasion')}, {format_metrics(episode)}"
        )

    lines = [f"{format_count(len(metrics.episodes), 'episode')}, {metrics.km:.1f} km; 95% intervals in parentheses"]
    for label, name, template in _SUMMARY_ROWS:
        low, high = map(template.format, metrics.intervals[name])
        lines.append(f"  {label:<21} {template.format(getattr(metrics, name)):>9}  ({low} to {high})")
    collisions = ", ".join(f"{name} {count}" for name, count in metrics.collisions_by_kind.items())
    if metrics.damage is None:
        lines.append(
            f"  Collisions: {collisions}. Red lights run: {metrics.red_lights} of {metrics.passed_light_count} met. "
            f"Wrong turns: {metrics.wrong_turns}. Stalls: {metrics.stalls}. Out of time: {metrics.time_outs}."
        )
    else:
        lines.append(f"  Collisions: {metrics.collisions}. Damage: {metrics.damage:,}. Stalls: {metrics.stalls}.")
    failures = [episode for episode in metrics.episodes if not episode.success]
    lines += [f"  Failed on {episode.name}: {describe_failure(episode)}" for episode in failures[:max_failures]]
    if len(failures) > max_failures:
        lines.append(f"  ... and {len(failures) - max_failures} more")
    return "\n".join(lines)


def describe_failure(episode: EpisodeMetrics) -> str:
    """Return a clause that says why `episode`, which must have failed, is not a success."""
    if episode.termination_reason != "finished":
        return f"the car {episode.termination_reason}"
    for incident in episode.incidents:
        if incident.type in COLLISION_TYPES:
            return INCIDENT_DESCRIPTIONS[incident.type]
    return episode.intervention_sites[0].description
