"""Evaluating many policies on all cores. A corrupt, huge or hanging model gets an error, and affects no other."""

import functools
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pebble import ProcessExpired

from steerclone.core.control import DEFAULT_SPEED_MPH, MAX_SPEED_MPH
from steerclone.core.env_geometry import EnvGeometry
from steerclone.core.geometry import CONTROL_STEP_S, FRAME_SHAPE
from steerclone.datasets.recording import Recording
from steerclone.evaluation.benchmark import Benchmark
from steerclone.evaluation.config import EvalConfig
from steerclone.evaluation.diagnostics import EpisodeResult, EpisodeRunner
from steerclone.evaluation.options import EvalOptions
from steerclone.evaluation.recipe_ranking import create_policy
from steerclone.evaluation.results import EvalResult
from steerclone.evaluation.sources import Baseline, PolicySource
from steerclone.evaluation.submissions import Submission
from steerclone.model_io.checkpoint import Checkpoint
from steerclone.model_io.graph import Shape
from steerclone.model_io.summary import ModelSummary, summarize_model
from steerclone.policies.base import DrivingPolicy, NonFiniteOutputError
from steerclone.policies.exported.checkpoint import ExportedCheckpoint, read_model_file
from steerclone.policies.geometry_check import describe_geometry_mismatch
from steerclone.policies.loading import load_policy
from steerclone.policies.neural import NeuralPolicy
from steerclone.policies.python_files import parse_python_reference
from steerclone.utils.errors import UserError, format_error
from steerclone.utils.logs import log_once
from steerclone.utils.parallel import WorkerPool
from steerclone.utils.version import __version__

logger = logging.getLogger(__name__)

LOAD_TIMEOUT_S = 45.0  # long enough to import TensorFlow on a busy laptop
MIN_DEFAULT_TIMEOUT_S = 60.0
MAX_CLIPS_PER_REPORT = 200  # divided among its policies and episodes
MIN_CLIPS_PER_EPISODE = 2

type _Entry = tuple[Submission, EvalResult]


@dataclass(frozen=True)
class _ModelInfo:
    preprocessing: str | None
    summary: ModelSummary | None
    controls_throttle: bool
    geometry_warning: str | None = None
    notes: Sequence[str] = ()  #: for the parent to log, since a worker's log records are discarded


def evaluate_models(submissions: Sequence[Submission], benchmark: Benchmark, options: EvalOptions) -> list[EvalResult]:
    """Return a result for each submission, in order.

    After Ctrl-C, the submissions that were not reached have neither metrics nor an error. If none has metrics,
    KeyboardInterrupt is raised.
    """
    results = [_create_result(submission, benchmark, options) for submission in submissions]
    entries = list(zip(submissions, results, strict=True))
    timeout_s = options.timeout_s or _compute_default_timeout_s(submissions, benchmark)
    try:
        with _create_pool(submissions, benchmark, timeout_s, options.ray_address) as pool:
            _inspect_models(pool, entries, benchmark, options, timeout_s)
            _run_episodes(pool, entries, benchmark, options, timeout_s)
    except KeyboardInterrupt:
        if not any(result.metrics for result in results):
            raise
    return results


def _create_result(submission: Submission, benchmark: Benchmark, options: EvalOptions) -> EvalResult:
    source = submission.source
    geometry = benchmark.geometry
    is_speed_held = benchmark.recording is not None or isinstance(source, Path | Baseline)
    default_speed_mph = DEFAULT_SPEED_MPH if geometry.camera.is_unity else None
    result = EvalResult(
        model=submission.path,
        error=submission.error,
        summary=_summarize_layers(source.checkpoint) if isinstance(source, NeuralPolicy) else None,
        argument=submission.argument,
        speed_mph=(options.speed_mph or default_speed_mph) if is_speed_held else None,
        settings={
            "delay_ms": round(float(options.delay_ms), 6),
            "horizon_rows": options.horizon_rows,
            **benchmark.settings,
            "version": __version__,
        },
        title=benchmark.title,
    )
    if isinstance(source, NeuralPolicy):
        _add_geometry_warning(result, describe_geometry_mismatch(source, geometry))
    return result


def _add_geometry_warning(result: EvalResult, warning: str | None) -> None:
    result.geometry_warning = warning
    if warning:
        logger.warning(f"{result.model} {warning}")


def _compute_default_timeout_s(submissions: Sequence[Submission], benchmark: Benchmark) -> float | None:
    """Return the real-time duration of an episode, or None for a single named policy, which can delay no other."""
    if len(submissions) == 1 and submissions[0].is_named:
        return None
    return max(MIN_DEFAULT_TIMEOUT_S, benchmark.timeout_factor * benchmark.steps_per_episode * CONTROL_STEP_S)


def _create_pool(
    submissions: Sequence[Submission], benchmark: Benchmark, timeout_s: float | None, ray_address: str | None
) -> WorkerPool:
    job_count = len(submissions) * len(benchmark.episode_specs)
    needs_workers = timeout_s is not None or ray_address is not None
    for submission in submissions:
        if (job_count > 1 or needs_workers) and not is_picklable(submission.source):
            problem = f"{submission.path} cannot be pickled, so it cannot run in worker processes"
            remedy = "Pass a model path, or a function that creates the policy."
            if needs_workers:
                raise UserError(f"{problem}, as timeout_s and ray_address require. {remedy}")
            logger.info(f"{problem}, and will use one core. {remedy}")
            return WorkerPool(1)  # a pool for one job runs its jobs in this process
    return WorkerPool(job_count, force_subprocess=timeout_s is not None, ray_address=ray_address)


def is_picklable(source: PolicySource) -> bool:
    if isinstance(source, Path | Baseline):
        return True
    import cloudpickle

    try:
        cloudpickle.dumps(source)
    except Exception:  # a `__reduce__` method may raise anything
        return False
    return True


def _inspect_models(
    pool: WorkerPool, entries: Sequence[_Entry], benchmark: Benchmark, options: EvalOptions, timeout_s: float | None
) -> None:
    """Load and time each model file, so that a slow one is rejected before it delays the others."""
    pending = [
        (submission, result)
        for submission, result in entries
        if not submission.error and isinstance(submission.source, Path)
    ]
    inspect_model = functools.partial(
        _inspect_model,
        preprocessing=options.preprocessing,
        recording=benchmark.recording,
        geometry=benchmark.geometry,
        max_frame_time_s=(timeout_s or math.inf) / benchmark.steps_per_episode,
        is_only_model=len(entries) == 1,
    )
    outcomes = pool.map_outcomes(inspect_model, [submission for submission, _ in pending], "Opening", LOAD_TIMEOUT_S)
    for (_, result), outcome in zip(pending, outcomes, strict=True):
        if isinstance(outcome, Exception):
            result.error = describe_error(result.model, outcome, LOAD_TIMEOUT_S)
            continue
        result.preprocessing = outcome.preprocessing
        result.summary = outcome.summary
        _add_geometry_warning(result, outcome.geometry_warning)
        for note in outcome.notes:
            log_once(note)
        if outcome.controls_throttle and benchmark.recording is None:  # replay holds the speed of every model
            result.speed_mph = options.speed_mph or MAX_SPEED_MPH


def _inspect_model(
    submission: Submission,
    *,
    preprocessing: str | None,
    recording: Recording | None,
    geometry: EnvGeometry,
    max_frame_time_s: float,
    is_only_model: bool,
) -> _ModelInfo:
    """Load a model or a Python policy, and check its speed."""
    frame_shape = geometry.camera.frame_shape
    if parse_python_reference(submission.path):
        python_policy = load_policy(
            submission.path, recipe=preprocessing if is_only_model else None, frame_shape=frame_shape
        )
        _validate_frame_time(python_policy, max_frame_time_s)
        return _ModelInfo(preprocessing=None, summary=None, controls_throttle=python_policy.controls_throttle)

    checkpoint = read_submission(submission, preprocessing, frame_shape, is_only_model=is_only_model)
    policy = create_policy(checkpoint, None, recording, frame_shape)
    _validate_frame_time(policy, max_frame_time_s)
    return _ModelInfo(
        preprocessing=checkpoint.preprocessing.text if checkpoint.preprocessing else None,
        summary=_summarize_layers(checkpoint),
        controls_throttle=policy.controls_throttle,
        geometry_warning=describe_geometry_mismatch(policy, geometry),
        notes=policy.notes,
    )


def read_submission(
    submission: Submission, preprocessing: str | None, frame_shape: Shape = FRAME_SHAPE, *, is_only_model: bool
) -> Checkpoint:
    """Read a submission's model file.

    Among several models, `preprocessing` applies only to those with none of their own. A model that was found in
    a directory gets it only if it cannot take a raw frame of `frame_shape`.
    """
    checkpoint = read_model_file(submission.path, preprocessing if is_only_model and submission.is_named else None)
    accepts_preprocessing = submission.is_named or checkpoint.input_shape != frame_shape
    if preprocessing and checkpoint.preprocessing is None and accepts_preprocessing:
        return read_model_file(submission.path, preprocessing)
    return checkpoint


def _summarize_layers(checkpoint: Checkpoint) -> ModelSummary | None:
    return None if isinstance(checkpoint, ExportedCheckpoint) else summarize_model(checkpoint)


def _validate_frame_time(policy: DrivingPolicy, max_frame_time_s: float) -> None:
    frame_time_s = _measure_frame_time_s(policy)
    if frame_time_s > max_frame_time_s:
        raise UserError(
            f"{policy.path} is too slow: a frame takes {1000 * frame_time_s:.0f} ms, and the episode timeout "
            f"allows {1000 * max_frame_time_s:.0f} ms. Raise --timeout to score it."
        )


def _measure_frame_time_s(policy: DrivingPolicy) -> float:
    """Return the inference time, bounded by the CPU time, which does not advance while the process is suspended."""
    start_cpu_s = time.process_time()
    wall_time_s = policy.measure_inference_time_s()
    return min(wall_time_s, time.process_time() - start_cpu_s)


def _run_episodes(
    pool: WorkerPool, entries: Sequence[_Entry], benchmark: Benchmark, options: EvalOptions, timeout_s: float | None
) -> None:
    specs = benchmark.episode_specs
    config = EvalConfig(
        delay_s=options.delay_ms / 1000,
        horizon_rows=options.horizon_rows,
        max_clips=max(MAX_CLIPS_PER_REPORT // (len(entries) * len(specs)), MIN_CLIPS_PER_EPISODE),
    )
    pending = [(submission, result) for submission, result in entries if not result.error]
    jobs = [
        (submission.source, replace(config, preprocessing=result.preprocessing, speed_mph=result.speed_mph), spec)
        for submission, result in pending
        for spec in specs
    ]
    # A replay may be repeated on the policy's own line, and diagnostics may take as long again.
    job_timeout_s = timeout_s and timeout_s * (3 if options.with_diagnostics else 2)
    run_job = functools.partial(_run_job, benchmark.run_episode, with_diagnostics=options.with_diagnostics)
    outcomes = pool.map_outcomes(run_job, jobs, "Driving", job_timeout_s)
    for _, result in pending:
        policy_outcomes = [next(outcomes) for _ in specs]
        errors = [outcome for outcome in policy_outcomes if isinstance(outcome, Exception)]
        if errors:
            result.error = describe_error(result.model, errors[0], job_timeout_s)
            result.exception = errors[0]
            continue
        episodes = [outcome for outcome in policy_outcomes if isinstance(outcome, EpisodeResult)]
        result.metrics = benchmark.combine_results(episodes)
        failures = [episode for episode in episodes if not episode.metrics.success]
        result.diagnostics = [
            (episode.metrics.name or benchmark.title, episode.diagnostics)
            for episode in failures or episodes[:1]
            if episode.diagnostics
        ]


def _run_job(
    run_episode: EpisodeRunner, job: tuple[PolicySource, EvalConfig, Any], *, with_diagnostics: bool
) -> EpisodeResult:
    source, config, spec = job
    return run_episode(source, config, spec, with_diagnostics=with_diagnostics)


def describe_error(model: Path, error: Exception, timeout_s: float | None) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, TimeoutError) and timeout_s:
        return f"{model} timed out after {timeout_s:.0f} s."
    if isinstance(error, ProcessExpired):
        return f"{model} crashed its worker process, possibly by running out of memory."
    cause = format_error(error) if isinstance(error, NonFiniteOutputError) else repr(error)
    return f"{model} cannot drive: {cause:.200}."
