"""The result of evaluating one policy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steerclone.evaluation.aggregate import AggregateMetrics
from steerclone.evaluation.diagnostics import Diagnostics
from steerclone.evaluation.metrics import EpisodeMetrics
from steerclone.model_io.summary import ModelSummary

if TYPE_CHECKING:
    import pandas as pd

#: One episode for a replay, and an aggregate in the simulator and for the robustness suite
type Metrics = EpisodeMetrics | AggregateMetrics


@dataclass
class EvalResult:
    """The metrics of one policy, or the error that prevented them. After Ctrl-C it may have neither."""

    model: Path  #: the model file, or the name of a policy that has none
    error: str | None = None
    metrics: Metrics | None = None
    preprocessing: str | None = None
    summary: ModelSummary | None = field(default=None, repr=False)
    #: By episode name: those that failed, or the first if none did
    diagnostics: list[tuple[str, Diagnostics]] = field(default_factory=list, repr=False)
    argument: Path | None = None  #: the command-line path in which the model was found
    #: The speed held, or the limit for a model that controls the throttle. None if the policy sets its own, or a
    #: replay follows the recorded speed.
    speed_mph: float | None = None
    settings: dict[str, Any] = field(default_factory=dict)  #: everything else that affects the metrics
    title: str = ""  #: of the benchmark
    exception: Exception | None = field(default=None, repr=False)  #: the cause of `error`, if an episode raised it
    #: How the model's camera or vehicle differs from the environment's, as a predicate whose subject is the model
    geometry_warning: str | None = None

    @property
    def episodes(self) -> list[EpisodeMetrics]:
        return list_episodes(self.metrics) if self.metrics else []

    def to_json(self) -> dict[str, Any]:
        """Return the policy's item in the output of `evaluate.py --json`."""
        return {
            "model": str(self.model),
            "error": self.error,
            "evaluation": "closed_loop",
            **dict.fromkeys(("km", "interventions", "autonomy")),  # null without metrics
            **(self.metrics.to_json() if self.metrics else {}),
            "recipe": self.preprocessing,
            "settings": {"speed_mph": self.speed_mph, **self.settings},
            **({"geometry_warning": self.geometry_warning} if self.geometry_warning else {}),
        }

    def to_dataframe(self) -> pd.DataFrame:
        """Return a row for each episode, with `model` and the scalar fields of `EpisodeMetrics` as columns.

        A field that applies to no episode, such as `line_m` in the simulator, has no column.
        """
        import pandas as pd

        rows = [{"model": str(self.model), **_get_scalar_fields(episode)} for episode in self.episodes]
        return pd.DataFrame(rows)


def _get_scalar_fields(episode: EpisodeMetrics) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(episode).items()
        if isinstance(value, str | int | float) or name == "failure_predicted"
    }


def list_episodes(metrics: Metrics) -> list[EpisodeMetrics]:
    return metrics.episodes if isinstance(metrics, AggregateMetrics) else [metrics]


def rank_results(results: Sequence[EvalResult]) -> list[EvalResult]:
    """Sort by success rate, autonomy, interventions and mean offset: best first, and those with no metrics last."""

    def compute_sort_key(result: EvalResult) -> tuple[float, ...]:
        metrics = result.metrics
        if metrics is None:
            return (1,)
        success_rate = metrics.success_rate if isinstance(metrics, AggregateMetrics) else 0
        return 0, -success_rate, -metrics.autonomy, metrics.interventions, metrics.mean_offset_m

    return sorted(results, key=compute_sort_key)
