"""Evaluating many policies in open loop. A corrupt, huge or hanging one gets an error, and affects no other."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from steerclone.core.arrays import IntArray
from steerclone.core.geometry import CONTROL_STEP_S, FRAME_SHAPE
from steerclone.core.types import Policy
from steerclone.datasets.archives import get_display_path
from steerclone.datasets.driving_log import report_skipped_rows
from steerclone.evaluation.config import EvalConfig
from steerclone.evaluation.open_loop_results import OpenLoopEvalResult
from steerclone.evaluation.options import EvalOptions
from steerclone.evaluation.predictions import Predictions, predict_rows
from steerclone.evaluation.recipe_ranking import create_policy
from steerclone.evaluation.recorded_inputs import RecordedInputs
from steerclone.evaluation.runner import (
    LOAD_TIMEOUT_S,
    MIN_DEFAULT_TIMEOUT_S,
    describe_error,
    is_picklable,
    read_submission,
)
from steerclone.evaluation.sources import instantiate_policy
from steerclone.evaluation.submissions import Submission
from steerclone.evaluation.training_overlap import detect_training_overlap
from steerclone.model_io.checkpoint import Checkpoint
from steerclone.model_io.graph import Shape
from steerclone.policies.exported.checkpoint import read_model_file
from steerclone.policies.neural import NeuralPolicy
from steerclone.policies.python_files import parse_python_reference
from steerclone.utils.errors import UserError
from steerclone.utils.logs import log_once
from steerclone.utils.parallel import WorkerPool

logger = logging.getLogger(__name__)

PROBE_ROW_COUNT = 3
#: Added to each timeout, so that a policy is not penalized for starting the worker that replaces a hanging one
WORKER_STARTUP_S = 10.0


@dataclass(frozen=True)
class _JobResult:
    predictions: Predictions
    frame_shape: Shape
    preprocessing: str | None = None
    is_trained_on_recording: bool | None = None
    notes: Sequence[str] = ()  #: for the parent to log, since a worker's log records are discarded


def evaluate_models_open_loop(
    submissions: Sequence[Submission], inputs: RecordedInputs, options: EvalOptions
) -> list[OpenLoopEvalResult]:
    """Return a result for each submission, in order, and log the skipped rows.

    After Ctrl-C, the submissions that were not reached have neither metrics nor an error. If none has metrics,
    KeyboardInterrupt is raised.

    Raises:
        UserError: A policy object would have to run in another process and cannot be pickled, or every row is excluded.
    """
    if len(inputs.find_usable_rows()) and not len(_select_rows(inputs)):
        raise UserError(f"every usable row of {get_display_path(inputs.recording.log_path)} is marked as excluded.")
    results = [OpenLoopEvalResult(item.path, inputs, item.error, argument=item.argument) for item in submissions]
    timeout_s = options.timeout_s or _compute_default_timeout_s(submissions, inputs)
    if (timeout_s or options.ray_address) and not all(is_picklable(item.source) for item in submissions):
        raise UserError(
            "the policy cannot be pickled, as timeout_s and ray_address require. Pass a function that creates it."
        )
    run_job = functools.partial(
        _run_job, inputs=inputs, preprocessing=options.preprocessing, is_only_model=len(submissions) == 1
    )

    def run_pass(pool: WorkerPool, title: str, timeout_s: float | None, max_row_count: int | None = None) -> None:
        pending = [(item, result) for item, result in zip(submissions, results, strict=True) if not result.error]
        outcomes = pool.map_outcomes(
            functools.partial(run_job, max_row_count=max_row_count),
            [submission for submission, _ in pending],
            title,
            timeout_s and timeout_s + WORKER_STARTUP_S,
        )
        for (_, result), outcome in zip(pending, outcomes, strict=True):
            if isinstance(outcome, Exception):
                result.error = describe_error(result.model, outcome, timeout_s)
                result.exception = outcome
            elif max_row_count is None:
                _store_outcome(result, outcome)

    try:
        with WorkerPool(len(submissions), force_subprocess=bool(timeout_s), ray_address=options.ray_address) as pool:
            if timeout_s and timeout_s > LOAD_TIMEOUT_S:  # a policy that hangs at once need not use its whole timeout
                run_pass(pool, "Opening", LOAD_TIMEOUT_S, PROBE_ROW_COUNT)
            run_pass(pool, "Predicting", timeout_s)
    except KeyboardInterrupt:
        if not any(result.metrics for result in results):
            raise
    _report_skipped_rows(inputs, results)
    return results


def _select_rows(inputs: RecordedInputs) -> IntArray:
    rows = inputs.find_usable_rows()
    return rows[~inputs.recording.table["excluded"].to_numpy()[rows]]


def _compute_default_timeout_s(submissions: Sequence[Submission], inputs: RecordedInputs) -> float | None:
    """Return a control step for each row, or None for a single named policy, which can delay no other."""
    if len(submissions) == 1 and submissions[0].is_named:
        return None
    return max(MIN_DEFAULT_TIMEOUT_S, len(inputs.time_s) * CONTROL_STEP_S)


def _store_outcome(result: OpenLoopEvalResult, outcome: _JobResult) -> None:
    if not len(outcome.predictions.rows):
        recording = result.inputs.recording
        line_number, reason = outcome.predictions.skipped_rows[0]
        result.error = (
            f"no row of {get_display_path(recording.imported_path or recording.log_path)} has a usable center image "
            f"({recording.row_noun} {line_number}: {reason})."
        )
        return
    for note in outcome.notes:
        log_once(note)
    result.predictions = outcome.predictions
    result.preprocessing = outcome.preprocessing
    result.is_trained_on_recording = outcome.is_trained_on_recording
    result.resized_shape = None if outcome.frame_shape == result.inputs.frame_shape else outcome.frame_shape
    result.metrics = outcome.predictions.compute_metrics()


def _report_skipped_rows(inputs: RecordedInputs, results: Sequence[OpenLoopEvalResult]) -> None:
    skipped_rows = {row for result in results if result.predictions for row in result.predictions.skipped_rows}
    report_skipped_rows(inputs.recording.imported_path or inputs.recording.log_path, list(skipped_rows))
    for note in inputs.recording.notes:
        logger.info(f"{inputs.recording.name}: {note}.")


def _run_job(
    submission: Submission,
    *,
    inputs: RecordedInputs,
    preprocessing: str | None,
    is_only_model: bool,
    max_row_count: int | None,
) -> _JobResult:
    policy = _load_policy(submission, inputs, preprocessing, is_only_model=is_only_model)
    rows = _select_rows(inputs)[:max_row_count]
    if not isinstance(policy, NeuralPolicy):
        return _JobResult(predict_rows(policy, inputs, rows, inputs.frame_shape), inputs.frame_shape)
    checkpoint = policy.checkpoint
    return _JobResult(
        predictions=predict_rows(policy, inputs, rows, policy.frame_shape),
        frame_shape=policy.frame_shape,
        preprocessing=checkpoint.preprocessing.text if checkpoint.preprocessing else None,
        is_trained_on_recording=detect_training_overlap(checkpoint.metadata, inputs.recording),
        notes=policy.notes,
    )


def _load_policy(
    submission: Submission, inputs: RecordedInputs, preprocessing: str | None, *, is_only_model: bool
) -> Policy:
    source = submission.source
    if not isinstance(source, Path) or parse_python_reference(source):
        config = EvalConfig(preprocessing=preprocessing if is_only_model else None)
        return instantiate_policy(source, config, inputs.frame_shape)
    if preprocessing and not submission.is_named and read_model_file(source).input_shape == inputs.frame_shape:
        preprocessing = None  # `read_submission` recognizes only the simulator's raw frames
    checkpoint = read_submission(submission, preprocessing, is_only_model=is_only_model)
    return create_policy(checkpoint, None, inputs.recording, _select_frame_shape(checkpoint, inputs.frame_shape))


def _select_frame_shape(checkpoint: Checkpoint, recorded_shape: Shape) -> Shape:
    """Return the shape of the model's own camera if that is known. Any other mismatch needs the author's recipe."""
    if checkpoint.metadata:
        return checkpoint.frame_shape
    if checkpoint.input_shape == FRAME_SHAPE and checkpoint.preprocessing is None:
        return FRAME_SHAPE
    return recorded_shape
