"""What is measured in each round, as it is stored in `result.json` and written by `--json`."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from steerclone.algorithms.dagger.collector import CollectionResult
from steerclone.utils.schema import Key, to_stored
from steerclone.utils.text import format_count

MIN_LAPS = 1e-3  # keeps the rates finite for a car that does not move


@dataclass(frozen=True)
class CollectionMetrics:
    """The defaults describe a round whose data was recorded beforehand."""

    query_count: Annotated[int, Key("queries")] = 0
    expert_fraction: Annotated[float, Key("reference_share")] = 1.0  #: of the decisions
    laps: Annotated[float, Key("collected_laps")] = 0.0
    failure_count: Annotated[int, Key("collected_damage")] = 0  #: collisions and road departures

    @classmethod
    def from_episodes(cls, episodes: Sequence[CollectionResult]) -> CollectionMetrics:
        expert_decision_count = sum(episode.expert_decision_count for episode in episodes)
        return cls(
            query_count=sum(episode.query_count for episode in episodes),
            expert_fraction=expert_decision_count / sum(episode.decision_count for episode in episodes),
            laps=sum(episode.laps for episode in episodes),
            failure_count=sum(episode.failure_count for episode in episodes),
        )

    def __str__(self) -> str:
        if not self.laps:
            return "nothing was driven, because the data was already recorded"
        return (
            f"{self.laps:.2f} laps; the expert made {self.expert_fraction:.0%} of the decisions; "
            f"{format_count(self.failure_count, 'failure')} (collisions and road departures)"
        )


@dataclass(frozen=True)
class EvaluationMetrics:
    """Of the model driving with no help from the expert."""

    episode_count: Annotated[int, Key("drives")]
    success_rate: Annotated[float, Key("success_rate")]
    mean_clean_laps: Annotated[float, Key("laps")]
    failures_per_lap: Annotated[float, Key("damage_per_lap")]
    steering_error: Annotated[float, Key("steering_error")]  #: mean squared, against the expert
    query_count: Annotated[int, Key("scoring_queries")]  #: made only to measure that error
    successes: Annotated[list[bool] | None, Key("successes")] = None  #: by episode. Release 0.4 did not store them.
    mean_speed_mph: Annotated[float | None, Key("mean_speed_mph")] = None  #: not in a replay
    damage_points_per_lap: Annotated[float | None, Key("damage_points_per_lap")] = None  #: only in TORCS

    @classmethod
    def from_episodes(cls, episodes: Sequence[CollectionResult]) -> EvaluationMetrics:
        query_count = sum(episode.query_count for episode in episodes)
        laps = max(sum(episode.laps for episode in episodes), MIN_LAPS)
        damages = [episode.damage for episode in episodes if episode.damage is not None]
        return cls(
            episode_count=len(episodes),
            success_rate=sum(episode.success for episode in episodes) / len(episodes),
            mean_clean_laps=sum(episode.clean_laps for episode in episodes) / len(episodes),
            failures_per_lap=sum(episode.failure_count for episode in episodes) / laps,
            steering_error=sum(episode.squared_error for episode in episodes) / query_count,
            query_count=query_count,
            successes=[episode.success for episode in episodes],
            mean_speed_mph=statistics.fmean(episode.mean_speed_mph for episode in episodes),
            damage_points_per_lap=sum(damages) / laps if damages else None,
        )

    def __str__(self) -> str:
        speed = "" if self.mean_speed_mph is None else f" at {self.mean_speed_mph:.0f} mph"
        success_count = round(self.success_rate * self.episode_count)
        return (
            f"success in {success_count} of {format_count(self.episode_count, 'episode')}{speed}, "
            f"{self.failures_per_lap:.2f} failures a lap, mean squared steering error {self.steering_error:.4f}"
        )


def format_evaluations(evaluations: dict[str, EvaluationMetrics]) -> dict[str, Any]:
    """Return the stored form: the first test set at the top level, and every set under `tests`."""
    stored = {
        name: {key: value for key, value in to_stored(metrics).items() if value is not None}
        for name, metrics in evaluations.items()
    }
    return {**next(iter(stored.values())), "tests": stored}


@dataclass(frozen=True)
class RoundResult:
    index: int
    total_query_count: int  #: of this round and all earlier ones
    collection: CollectionMetrics
    evaluations: dict[str, EvaluationMetrics]  #: by test set. The first is the primary one.
    model_path: Path
    log_paths: list[Path]  #: of all the data that the model was trained on

    def to_json(self) -> dict[str, Any]:
        collection = to_stored(self.collection) | {"queries": self.total_query_count}
        return {
            "round": self.index,
            "model": str(self.model_path),
            **collection,
            **format_evaluations(self.evaluations),
        }

    def __str__(self) -> str:
        lines = [
            f"Round {self.index}: {self.total_query_count:,} queries so far",
            f"  Collection: {self.collection}",
            *(f"  Test {name!r}, without the expert: {metrics}" for name, metrics in self.evaluations.items()),
        ]
        return "\n".join(lines)
