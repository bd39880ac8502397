"""The robustness suite: the same episodes under each corruption, and adversarial attacks on single frames."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np

from steerclone.core.arrays import Image
from steerclone.core.geometry import FRAME_SHAPE
from steerclone.core.types import Observation
from steerclone.evaluation import attacks
from steerclone.evaluation.aggregate import AggregateMetrics, aggregate_metrics
from steerclone.evaluation.attacks import AttackResult
from steerclone.evaluation.config import EvalConfig
from steerclone.evaluation.diagnostics import EpisodeResult, EpisodeRunner
from steerclone.evaluation.metrics import EpisodeMetrics
from steerclone.evaluation.open_loop import read_center_frames
from steerclone.evaluation.sources import Baseline, PolicySource, instantiate_policy
from steerclone.policies.base import NOMINAL_SPEED_MPH
from steerclone.policies.exported.checkpoint import ExportedCheckpoint
from steerclone.policies.neural import NeuralPolicy
from steerclone.utils.schema import Key
from steerclone.worlds.corruptions import CORRUPTIONS
from steerclone.worlds.replay import ReplaySegment
from steerclone.worlds.scenario import Scenario

TILT_ROWS = 8.0
DELAY_S = 0.3
ATTACKED_FRAME_COUNT = 32
MAX_ATTACKED_VALUE_COUNT = 20_000_000  # in all frames together, since an attack holds several float copies of them
#: The fields of `EvalConfig` that each condition overrides
CONDITIONS: dict[str, dict[str, Any]] = {
    "clear": {},
    **{name: {"corruption": name} for name in CORRUPTIONS},
    "tilt": {"horizon_rows": TILT_ROWS},
    "delay": {"delay_s": DELAY_S},
}

type Table = list[list[str]]  #: rows of cells, starting with the header


@dataclass(frozen=True)
class RobustnessCase:
    condition: str  #: a key of `CONDITIONS`
    spec: Any  #: an `EpisodeSpec`, or a route to replay
    run_episode: EpisodeRunner
    includes_attacks: bool


@dataclass(frozen=True)
class ConditionMetrics:
    """The metrics of the episodes under one condition."""

    success_rate: Annotated[float, Key("success_rate")]
    interventions: Annotated[int, Key("interventions")]
    collisions: Annotated[int, Key("collisions")]
    km: Annotated[float, Key("km")]
    mean_offset_m: Annotated[float, Key("mean_offset_m")]
    alarm_fraction: Annotated[float, Key("alarm_share")]
    failure_count: Annotated[int, Key("failures")]  #: episodes with an intervention or a collision
    predicted_failure_count: Annotated[int, Key("foreseen")]  #: those whose first failure a monitor predicted


@dataclass(frozen=True, kw_only=True)
class RobustnessMetrics(AggregateMetrics):
    """The aggregate over all conditions, with the metrics of each and the results of the attacks."""

    conditions: Annotated[dict[str, ConditionMetrics], Key("conditions")]
    attacks: Annotated[list[AttackResult], Key("attacks")]  #: empty if the policy is not differentiable


def list_robustness_cases(specs: Sequence[Any], run_episode: EpisodeRunner) -> list[RobustnessCase]:
    """Return a case for each condition and spec. The first also runs the attacks."""
    return [
        RobustnessCase(condition, spec, run_episode, includes_attacks=condition == "clear" and index == 0)
        for condition in CONDITIONS
        for index, spec in enumerate(specs)
    ]


def run_robustness_case(
    source: PolicySource, config: EvalConfig, case: RobustnessCase, *, with_diagnostics: bool = False
) -> EpisodeResult:
    case_config = replace(config, **CONDITIONS[case.condition])
    result = case.run_episode(source, case_config, case.spec, with_diagnostics=with_diagnostics)
    metrics = replace(
        result.metrics,
        name=f"{result.metrics.name or 'The recording'}: {case.condition}",
        condition=case.condition,
        laps=result.metrics.laps or 0.0,
        has_traffic_rules=bool(result.metrics.has_traffic_rules),
    )
    attack_results = _attack_policy(source, config, case.spec) if case.includes_attacks else []
    return EpisodeResult(metrics, result.diagnostics, attack_results)


def _attack_policy(source: PolicySource, config: EvalConfig, spec: Any) -> list[AttackResult]:
    """The frames are from the reference line, so every model is attacked on the same ones."""
    if isinstance(source, Baseline):
        return []
    frame_shape = spec[0].geometry.camera.frame_shape if isinstance(spec, Sequence) else FRAME_SHAPE
    policy = instantiate_policy(source, config, frame_shape)
    if not isinstance(policy, NeuralPolicy) or isinstance(policy.checkpoint, ExportedCheckpoint):
        return []
    frames = _read_route_frames(spec) if isinstance(spec, Sequence) else _render_scenario_frames(spec.scenario)
    return attacks.run_attacks(policy, [Observation(frame, NOMINAL_SPEED_MPH, 0.0) for frame in frames])


def _read_route_frames(route: Sequence[ReplaySegment]) -> list[Image]:
    rows = np.concatenate([segment.rows for segment in route])
    max_frame_count = math.ceil(MAX_ATTACKED_VALUE_COUNT / math.prod(route[0].geometry.camera.frame_shape))
    stride = math.ceil(len(rows) / min(ATTACKED_FRAME_COUNT, max_frame_count))
    return list(read_center_frames(route[0].recording, rows[::stride]).values())


def _render_scenario_frames(scenario: Scenario) -> list[Image]:
    from steerclone.worlds.scenes.factory import build_scene  # imports numba
    from steerclone.worlds.torcs.environment import render_track_frames

    if scenario.track.is_torcs:
        return render_track_frames(scenario, ATTACKED_FRAME_COUNT)
    scene = build_scene(scenario)
    frames = []
    for station_m in np.linspace(0, scene.road.length_m, ATTACKED_FRAME_COUNT, endpoint=False):
        car = scene.place_car(station_m)
        frames.append(scene.renderer.render(scene.make_camera(car, scene.compute_ground_plane(car, station_m))).frame)
    return frames


def aggregate_robustness(results: Sequence[EpisodeResult]) -> RobustnessMetrics:
    episodes = [result.metrics for result in results]
    return RobustnessMetrics(
        **vars(aggregate_metrics(episodes)),
        conditions={
            condition: _aggregate_condition([episode for episode in episodes if episode.condition == condition])
            for condition in CONDITIONS
        },
        attacks=[attack for result in results for attack in result.attacks],
    )


def _aggregate_condition(episodes: Sequence[EpisodeMetrics]) -> ConditionMetrics:
    aggregate = aggregate_metrics(episodes)
    return ConditionMetrics(
        success_rate=aggregate.success_rate,
        interventions=aggregate.interventions,
        collisions=aggregate.collisions,
        km=aggregate.km,
        mean_offset_m=aggregate.mean_offset_m,
        alarm_fraction=float(np.mean([episode.alarm_fraction for episode in episodes])),
        failure_count=sum(episode.failure_predicted is not None for episode in episodes),
        predicted_failure_count=sum(bool(episode.failure_predicted) for episode in episodes),
    )


def make_robustness_tables(metrics: RobustnessMetrics) -> list[Table]:
    """Return the table of conditions and, if there were attacks, their table."""
    condition_table = [
        ["Condition", "Success", "Interventions", "Collisions", "Offset", "Alarm on", "First failures predicted"]
    ]
    for name, condition in metrics.conditions.items():
        condition_table.append(
            [
                name,
                f"{condition.success_rate:.0%}",
                str(condition.interventions),
                str(condition.collisions),
                metrics.geometry.format_distance(condition.mean_offset_m, ".2f"),
                f"{condition.alarm_fraction:.0%}",
                f"{condition.predicted_failure_count} of {condition.failure_count}" if condition.failure_count else "",
            ]
        )
    if not metrics.attacks:
        return [condition_table]

    attack_rows: dict[str, list[str]] = {}
    for result in metrics.attacks:
        row = attack_rows.setdefault(result.attack, [result.attack])
        row.append(f"{result.mean_change:.3f} ({result.failure_fraction:.0%})")
    header = [f"Steering change (frames over {attacks.FAILURE_THRESHOLD})"]
    header += [f"{epsilon}/255" for epsilon in attacks.EPSILONS]
    return [condition_table, [header, *attack_rows.values()]]


def format_robustness(metrics: RobustnessMetrics) -> str:
    lines = [f"{len(metrics.episodes)} episodes, {metrics.geometry.format_route_length(metrics.km, '.1f')}"]
    for table in make_robustness_tables(metrics):
        name_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        lines.append("")
        for name, *cells in table:
            lines.append("  ".join([name.ljust(name_width), *map(str.rjust, cells, widths, strict=True)]))
    if not metrics.attacks:
        lines += ["", "No attack was run, because this policy is not differentiable."]
    if all(episode.steers_constantly for episode in metrics.episodes):
        lines.append("Its steering is constant, so no corruption or attack can change it.")
    if not metrics.geometry.is_unity:
        lines.append(metrics.geometry.format_summary())
    return "\n".join(lines)
