"""Evaluation in replay, with an allowance for a policy that holds a different line from the demonstrator's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from steerclone.core.control import DEFAULT_SPEED_MPH
from steerclone.core.rollout import Episode, run_episode
from steerclone.core.types import Policy
from steerclone.evaluation.centering import estimate_center_offset_m
from steerclone.evaluation.config import EvalConfig
from steerclone.evaluation.diagnostics import DiagnosticsRecorder, EpisodeResult
from steerclone.evaluation.metrics import RecordedLineMetrics, compute_metrics
from steerclone.evaluation.sources import PolicySource, instantiate_policy
from steerclone.policies.base import DrivingPolicy
from steerclone.policies.neural import NeuralPolicy
from steerclone.utils.errors import UserError
from steerclone.worlds.corruptions import apply_corruption
from steerclone.worlds.replay import ReplayEnv, ReplaySegment, select_replay_speed_mph

MIN_ALLOWANCE_M = 0.5  # for Unity's car; a smaller offset counts as the demonstrator's line


@dataclass(frozen=True)
class _Rollout:
    episode: Episode
    recorder: DiagnosticsRecorder | None


def run_replay_episode(
    source: PolicySource, config: EvalConfig, route: Sequence[ReplaySegment], *, with_diagnostics: bool = False
) -> EpisodeResult:
    """Call `evaluate_replay` as an `EpisodeRunner`."""
    policy = instantiate_policy(source, config, route[0].geometry.camera.frame_shape)
    return evaluate_replay(policy, route, config, with_diagnostics=with_diagnostics)


def evaluate_replay(
    policy: Policy, route: Sequence[ReplaySegment], config: EvalConfig, *, with_diagnostics: bool = False
) -> EpisodeResult:
    """Drive `route`, at the speed that `select_replay_speed_mph` gives.

    A policy that stays to one side of the demonstrator is scored relative to its own line, in a second episode if
    the first had interventions. That line excludes the policy's steering bias. The metrics relative to the
    demonstrator's line are in `on_recorded_line`.
    """
    geometry = route[0].geometry
    if isinstance(policy, NeuralPolicy) and policy.frame_shape != geometry.camera.frame_shape:
        raise UserError(
            f"{policy.path} takes frames of shape {policy.frame_shape}, "
            f"but {route[0].recording.name} has {geometry.camera.frame_shape}."
        )
    default_speed_mph = policy.cruise_speed_mph if isinstance(policy, DrivingPolicy) else DEFAULT_SPEED_MPH
    speed_mph = select_replay_speed_mph(route, config.speed_mph, default_speed_mph)

    def run_on_line(line_offset_m: float) -> _Rollout:
        env = ReplayEnv(route, speed_mph, config.delay_s, config.horizon_rows, line_offset_m)
        recorder = DiagnosticsRecorder(env, config.max_clips) if with_diagnostics else None
        return _Rollout(run_episode(policy, apply_corruption(env, config.corruption), recorder), recorder)

    rollout = run_on_line(0.0)
    recorded = compute_metrics(rollout.episode)
    metrics = replace(recorded, line_offset_m=0.0)
    allowance_m = 0.0 if recorded.steers_constantly else _compute_allowance_m(policy, route, rollout.episode)
    if allowance_m:
        if recorded.interventions:
            shifted_rollout = run_on_line(allowance_m)
            shifted = compute_metrics(shifted_rollout.episode)
        else:
            shifted_rollout = rollout
            shifted = compute_metrics(rollout.episode, allowance_m)
        if shifted.interventions <= recorded.interventions / 2:  # a policy that only drifts fails on any line
            rollout = shifted_rollout
            metrics = replace(shifted, line_offset_m=allowance_m)
    on_recorded_line = RecordedLineMetrics(
        recorded.interventions, recorded.autonomy, recorded.mean_offset_m, recorded.steering_jitter
    )
    metrics = replace(metrics, on_recorded_line=on_recorded_line)
    if not rollout.recorder:
        return EpisodeResult(metrics)

    diagnostics = rollout.recorder.collect_diagnostics(rollout.episode, policy)
    recording = route[0].recording
    rows = np.concatenate([segment.rows for segment in route if segment.recording is recording])
    diagnostics.add_open_loop_result(policy, recording, rows)
    return EpisodeResult(metrics, diagnostics)


def _compute_allowance_m(policy: Policy, route: Sequence[ReplaySegment], episode: Episode) -> float:
    """Return the offset that the policy would hold without bias, or 0 unless `episode` was on that side too."""
    median_offset_m = float(np.median([transition.info.offset_m for transition in episode.transitions]))
    min_allowance_m = MIN_ALLOWANCE_M * route[0].geometry.vehicle.scale
    if abs(median_offset_m) <= min_allowance_m:
        return 0.0
    center_offset_m = estimate_center_offset_m(policy, route)
    is_same_side = center_offset_m * median_offset_m > 0
    return center_offset_m if is_same_side and abs(center_offset_m) > min_allowance_m else 0.0
