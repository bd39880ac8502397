"""The result of evaluating one policy in open loop."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import pandas as pd

from steerclone.evaluation.predictions import OpenLoopMetrics, Predictions, find_error_peaks
from steerclone.evaluation.recorded_inputs import RecordedInputs
from steerclone.model_io.graph import Shape
from steerclone.policies.base import NOMINAL_SPEED_MPH
from steerclone.utils.schema import Key, get_keys, to_stored
from steerclone.utils.version import __version__

STEERING_DECIMALS = 6
TIME_DECIMALS = 3


class RowPrediction(NamedTuple):
    """One row of `--predictions`."""

    line_number: Annotated[int, Key("line")]  #: of the log; in a tub, the record's index
    image_name: Annotated[str, Key("image")]
    episode: Annotated[int, Key("episode")]
    time_s: Annotated[float, Key("time_s")]  #: since the first row, without the pauses between episodes
    logged: Annotated[float, Key("steering")]
    predicted: Annotated[float, Key("predicted")]
    error: Annotated[float, Key("error")]  #: predicted minus logged


PREDICTIONS_HEADER = ("model", *get_keys(RowPrediction).values())


@dataclass
class OpenLoopEvalResult:
    """The open-loop errors of one policy, or the error that prevented them. After Ctrl-C it may have neither."""

    model: Path  #: the model file, or the name of a policy that has none
    inputs: RecordedInputs = field(repr=False)
    error: str | None = None
    metrics: OpenLoopMetrics | None = None
    predictions: Predictions | None = field(default=None, repr=False)
    preprocessing: str | None = None
    #: Whether the model's metadata lists this recording as training data; None if it has no such list
    is_trained_on_recording: bool | None = None
    resized_shape: Shape | None = None  #: of the frames that the model took, if it is not the recording's
    fallback_reason: str | None = None  #: why a replay was impossible, if one was requested
    argument: Path | None = None  #: the command-line path in which the model was found
    exception: Exception | None = field(default=None, repr=False)  #: the cause of `error`, if the policy raised it

    def iterate_rows(self, indices: Iterable[int] | None = None) -> Iterator[RowPrediction]:
        """Yield the evaluated rows that have these `indices` in `predictions`, or all of them."""
        if self.predictions is None:
            return
        line_numbers = self.inputs.recording.get_column("line")
        episodes = self.inputs.recording.get_column("drive")
        for index in range(len(self.predictions.rows)) if indices is None else indices:
            row = self.predictions.rows[index]
            logged = float(self.predictions.logged[index])
            predicted = float(self.predictions.predicted[index])
            yield RowPrediction(
                line_number=int(line_numbers[row]),
                image_name=self.inputs.get_image_name(row),
                episode=int(episodes[row]),
                time_s=round(float(self.inputs.time_s[row]), TIME_DECIMALS),
                logged=logged,
                predicted=round(predicted, STEERING_DECIMALS),
                error=round(predicted - logged, STEERING_DECIMALS),
            )

    def find_worst_indices(self) -> list[int]:
        """Return the index in `predictions` of the peak of each of the worst events, worst first."""
        if self.predictions is None:
            return []
        rows = self.predictions.rows
        episodes = self.inputs.recording.get_column("drive")[rows].astype(int)
        return find_error_peaks(self.predictions.errors, self.inputs.time_s[rows], episodes)

    def to_json(self) -> dict[str, Any]:
        """Return the policy's item in the output of `evaluate.py --json`."""
        excluded_count = self.inputs.recording.excluded_row_count
        return {
            "model": str(self.model),
            "error": self.error,
            "evaluation": "open_loop",
            "fallback_reason": self.fallback_reason,
            **dict.fromkeys(("km", "interventions", "autonomy")),  # every item has these, and they need driving
            **(to_stored(self.metrics) if self.metrics else dict.fromkeys(get_keys(OpenLoopMetrics).values())),
            **({"excluded_rows": excluded_count} if excluded_count else {}),
            "trained_on_recording": self.is_trained_on_recording,
            "worst_frames": list(map(to_stored, self.iterate_rows(self.find_worst_indices()))),
            "recipe": self.preprocessing,
            "settings": {
                "recording": self.inputs.recording.name,
                "frame_shape": list(self.inputs.frame_shape),
                "resized_shape": list(self.resized_shape) if self.resized_shape else None,
                "assumed_speed_mph": None if self.inputs.has_speed else NOMINAL_SPEED_MPH,
                "version": __version__,
            },
        }

    def to_dataframe(self) -> pd.DataFrame:
        """Return a row for each evaluated row of the recording, with the columns of `--predictions`."""
        return pd.DataFrame([(str(self.model), *row) for row in self.iterate_rows()], columns=list(PREDICTIONS_HEADER))


def rank_open_loop_results(results: Sequence[OpenLoopEvalResult]) -> list[OpenLoopEvalResult]:
    """Sort by RMSE: best first, and those with no metrics last."""
    return sorted(results, key=lambda result: result.metrics.rmse if result.metrics else math.inf)
