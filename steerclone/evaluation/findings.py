"""An interpretation of a policy's metrics, with what to try next."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from steerclone.core.rollout import MIN_PROGRESS_M, STALL_TIMEOUT_S
from steerclone.evaluation.metrics import (
    CONSTANT_STEERING_STD,
    INCIDENT_DESCRIPTIONS,
    EpisodeMetrics,
    format_line_offset,
)
from steerclone.evaluation.open_loop import OpenLoopResult
from steerclone.evaluation.results import Metrics, list_episodes
from steerclone.utils.text import format_count

MAX_STEERING_JITTER = 0.03  # about three times that of public models that complete the lake track
MIN_REPORTED_ALARM_FRACTION = 0.005  # less would be shown as 0%
MIN_ONE_SIDED_COUNT = 4  # interventions on one side are reported from this count
MIN_ONE_SIDED_FRACTION = 0.85  # and this fraction
MIN_OPEN_LOOP_FRAMES = 30
MIN_TARGET_VARIANCE = 1e-4  # below it, the road is too straight to compare steering on
MIN_CORRELATION = 0.3  # a smaller magnitude counts as uncorrelated
MAX_ERROR_RATIO = 0.95  # to the error of predicting the mean
MAX_ZERO_STEERING_FRACTION = 0.5
_CATEGORY_ORDER = ("bad", "good", "note")

ALARM_DEFINITION = (
    "An alarm is raised by a monitor stored with the model. The novelty alarm means that the image is unlike the "
    "training images. The safety alarm means that a classifier predicts a large deviation from the expert's action. "
    "A model with no monitor never raises one."
)
OWN_LINE_DEFINITION = (
    "The recorded line is the path that the demonstrator drove. A model that keeps a steady distance from it, for a "
    "reason other than a steering bias, is scored relative to this own line, whose offset is positive to the right."
)
_CONSTANT_DEFINITION = f"The standard deviation of its steering (-1 to 1) is below {CONSTANT_STEERING_STD}."
_ERROR_DEFINITION = (
    "Mean squared error: the mean of (model's steering - demonstrator's steering) squared. "
    "The mean's is that of always predicting the demonstrator's average steering."
)
_CORRELATION_DEFINITION = "Correlation is 1 if the two rise and fall together, 0 if unrelated, and -1 if opposite."
#: By termination reason
_TERMINATION_DEFINITIONS = {
    "stalled": f"Stalled: it gained no more than {MIN_PROGRESS_M:g} m in {STALL_TIMEOUT_S:g} s, with no need to wait.",
    "circled": "Circled: resets in quick succession undid a full turn.",
    "ran out of time": "Ran out of time: it averaged under 10 km/h, apart from waits that the traffic rules impose.",
    "stayed out of its lane": "Stayed out of its lane: a recovery ended too far from the center of the lane.",
}


@dataclass(frozen=True)
class Finding:
    category: Literal["bad", "good", "note"]
    text: str
    definition: str = ""  #: of the terms in `text`


def list_findings(
    metrics: Metrics | None, open_loop: OpenLoopResult | None, metadata: Mapping[str, Any]
) -> list[Finding]:
    """Return the findings, problems first. `metadata` is that of the model file."""
    findings: list[Finding] = []
    if metrics:
        findings += _interpret_driving(metrics)
    if open_loop:
        findings += _interpret_open_loop(open_loop, has_driven=metrics is not None)
    findings += _interpret_training(metadata)
    return sorted(findings, key=lambda finding: _CATEGORY_ORDER.index(finding.category))


def _interpret_driving(metrics: Metrics) -> Iterator[Finding]:
    episodes = list_episodes(metrics)
    route_length = metrics.geometry.format_route_length(metrics.km)
    if all(episode.steers_constantly for episode in episodes):
        yield Finding(
            "bad",
            "Its steering does not depend on the image. "
            "Check for too many rows with zero steering, too high a learning rate, or the wrong preprocessing.",
            _CONSTANT_DEFINITION,
        )
    reasons = [episode.termination_reason for episode in episodes if episode.termination_reason != "finished"]
    if reasons:
        distinct_reasons = sorted(set(reasons))
        yield Finding(
            "bad",
            f"It did not finish {format_count(len(reasons), 'episode')}: the car {' or '.join(distinct_reasons)}.",
            " ".join(_TERMINATION_DEFINITIONS.get(reason, "") for reason in distinct_reasons).strip(),
        )
    elif not metrics.interventions:
        yield Finding("good", f"It drove {route_length} with no intervention.")
    for infraction, description in INCIDENT_DESCRIPTIONS.items():
        count = sum(incident.type == infraction for episode in episodes for incident in episode.incidents)
        if count:
            yield Finding("bad", f"It {description} {format_count(count, 'time')}.")
    if metrics.interventions:
        yield Finding("bad", f"It needed {format_count(metrics.interventions, 'intervention')} in {route_length}.")
        yield from _interpret_intervention_sides(episodes)

    alarm_fraction = sum(episode.alarm_fraction for episode in episodes) / len(episodes)
    if alarm_fraction >= MIN_REPORTED_ALARM_FRACTION:
        yield Finding(
            "note",
            f"An alarm was on for {alarm_fraction:.0%} of the time. "
            "By default, drive.py acts on the safety classifier's alarm, and only reports the novelty alarm.",
            ALARM_DEFINITION,
        )
    if metrics.steering_jitter > MAX_STEERING_JITTER:
        yield Finding(
            "note",
            f"Its steering changes by {metrics.steering_jitter:.3f} per frame on average.",
            f"This is its steering jitter, which is reported above {MAX_STEERING_JITTER}.",
        )
    if isinstance(metrics, EpisodeMetrics) and metrics.line_offset_m:
        yield Finding("note", format_line_offset(metrics), OWN_LINE_DEFINITION)


def _interpret_intervention_sides(episodes: Sequence[EpisodeMetrics]) -> Iterator[Finding]:
    uncorrupted = [episode for episode in episodes if episode.condition in (None, "clear")]
    sides = [site.side for episode in uncorrupted for site in episode.intervention_sites]
    for side in ("left", "right"):
        if sides.count(side) >= max(MIN_ONE_SIDED_COUNT, MIN_ONE_SIDED_FRACTION * len(sides)):
            yield Finding(
                "note",
                f"{sides.count(side)} of its {len(sides)} interventions were on the {side}. "
                "Flipped samples, or a lap in the opposite direction, reduce such a bias.",
            )


def _interpret_open_loop(result: OpenLoopResult, *, has_driven: bool) -> Iterator[Finding]:
    if len(result.predicted) < MIN_OPEN_LOOP_FRAMES or result.baseline_error < MIN_TARGET_VARIANCE:
        return
    errors = f"its mean squared error is {result.mean_squared_error:.4f}, and the mean's {result.baseline_error:.4f}"
    if not has_driven and result.predicted.std() < CONSTANT_STEERING_STD:
        yield Finding("bad", "Its steering does not depend on the image.", _CONSTANT_DEFINITION)
    if result.correlation < -MIN_CORRELATION:
        yield Finding(
            "bad",
            "It steers left where the demonstrator steers right. Check the sign of flipped labels.",
            f"The correlation of their steering is {result.correlation:.2f}. {_CORRELATION_DEFINITION}",
        )
    if result.mean_squared_error < MAX_ERROR_RATIO * result.baseline_error:
        yield Finding(
            "good", f"It predicts the demonstrator's steering better than the mean does: {errors}.", _ERROR_DEFINITION
        )
    elif result.correlation < MIN_CORRELATION:
        yield Finding(
            "bad",
            f"At predicting the demonstrator's steering it is no better than the mean: {errors}.",
            _ERROR_DEFINITION,
        )
    else:  # typical of a model that steers back to the center from wherever the demonstrator drifted
        yield Finding(
            "note",
            f"Its steering correlates with the demonstrator's ({result.correlation:.2f}), but differs in magnitude: "
            f"{errors}.",
            f"{_CORRELATION_DEFINITION} {_ERROR_DEFINITION}",
        )


def _interpret_training(metadata: Mapping[str, Any]) -> Iterator[Finding]:
    zero_fraction = metadata.get("data", {}).get("zero_steering_share", 0)
    if zero_fraction > MAX_ZERO_STEERING_FRACTION:
        yield Finding("note", f"In its training log, steering is exactly zero in {zero_fraction:.0%} of rows.")
    history = metadata.get("history", {})
    if history.get("interrupted"):
        yield Finding("note", "Its training was interrupted.")
    if history.get("epochs") and history["kept_epoch"] < len(history["epochs"]):
        yield Finding(
            "note",
            f"Validation loss rose after epoch {history['kept_epoch']}, whose weights were kept. More data would help.",
            "Validation loss is the error on rows that were not trained on. An epoch is one period of training.",
        )
