"""The slow results that the editor shows, computed on background threads: calibration, audit and predictions."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from steerclone.core.arrays import IntArray
from steerclone.core.types import Action, Observation, Policy
from steerclone.datasets.audit.issues import ISSUE_DESCRIPTIONS
from steerclone.datasets.audit.result import audit_recording
from steerclone.datasets.calibration.result import Calibration
from steerclone.datasets.recording import Recording
from steerclone.evaluation.predictions import MAX_GAP_ROWS, predict_rows
from steerclone.evaluation.recorded_inputs import RecordedInputs
from steerclone.policies.base import DrivingPolicy
from steerclone.utils.errors import format_error_with_location

logger = logging.getLogger(__name__)

PREDICTION_CHUNK_ROWS = 1000  # the page receives the predictions in steps of this size


class TaskState(StrEnum):
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"


@dataclass
class TaskStatus:
    state: TaskState = TaskState.RUNNING
    error: str | None = None


@dataclass(frozen=True)
class Finding:
    text: str  #: with its line numbers
    reason: str  #: without them, for an exclusion, which outlasts them
    rows: IntArray


class BackgroundAnalysis:
    """The results appear in the attributes, which other threads may read at any time.

    Attributes:
        tasks: The status of "calibration", "audit" and, if there is a policy, "predictions".
        predicted: (row_count,) steering; NaN where it is not known.
        predicted_row_count: The rows of `predicted` before this index are final.
    """

    def __init__(self, recording: Recording, policy: DrivingPolicy | None) -> None:
        # A copy, because the audit modifies it. Without the exclusions, a finding stays listed once it is excluded.
        self._recording = replace(
            recording,
            table=recording.table.assign(excluded=False),
            image_paths=list(recording.image_paths),
            skipped_rows=list(recording.skipped_rows),
            notes=list(recording.notes),
        )
        self._policy = policy
        self._is_stopping = False
        self.tasks = {"calibration": TaskStatus(), "audit": TaskStatus()}
        if policy:
            self.tasks["predictions"] = TaskStatus()
        self.calibration: Calibration | None = None
        self.findings: list[Finding] = []
        self.remarks: list[str] = []
        self.predicted = np.full(len(recording.table), np.nan)
        self.predicted_row_count = 0

    def start(self) -> None:
        # Daemon threads, because an audit cannot be interrupted and must not delay the exit.
        threading.Thread(target=self._run_tasks, daemon=True).start()

    def stop(self) -> None:
        self._is_stopping = True

    def _run_tasks(self) -> None:
        self._run_task("calibration", self._calibrate)  # first, or the other two would each compute it
        if self._policy:
            threading.Thread(target=self._run_task, args=("predictions", self._predict), daemon=True).start()
        self._run_task("audit", self._audit)

    def _run_task(self, name: str, function: Callable[[], None]) -> None:
        try:
            function()
        except Exception as error:  # a policy may be the user's code, and editing needs none of these results
            message = f"The {name} failed: {format_error_with_location(error)}"
            self.tasks[name] = TaskStatus(TaskState.FAILED, message)
            if not self._is_stopping:  # executors reject new work once the interpreter exits
                logger.warning(message)
        else:
            self.tasks[name] = TaskStatus(TaskState.DONE)

    def _calibrate(self) -> None:
        self.calibration = self._recording.calibration

    def _audit(self) -> None:
        result = audit_recording(self._recording)
        self.remarks = result.list_remarks()
        self.findings = [
            Finding(result.format_issue(issue), ISSUE_DESCRIPTIONS[issue.type], np.unique(issue.rows))
            for issue in result.issues
        ]

    def _predict(self) -> None:
        assert self._policy
        inputs = RecordedInputs.from_recording(self._recording)
        rows = inputs.find_usable_rows()
        episodes = self._recording.get_column("drive")[rows]
        is_continuation = np.append(False, (np.diff(episodes) == 0) & (np.diff(rows) <= MAX_GAP_ROWS))
        for start in range(0, len(rows), PREDICTION_CHUNK_ROWS):
            if self._is_stopping:
                return
            chunk_rows = rows[start : start + PREDICTION_CHUNK_ROWS]
            policy: Policy = _ResumedPolicy(self._policy) if is_continuation[start] else self._policy
            predictions = predict_rows(policy, inputs, chunk_rows, self._policy.frame_shape)
            self.predicted[predictions.rows] = predictions.predicted
            self.predicted_row_count = int(chunk_rows[-1]) + 1
        self.predicted_row_count = len(self.predicted)


class _ResumedPolicy:
    """Ignores the first reset, so that a policy with memory keeps its state from the previous chunk of rows."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._is_first_reset = True

    def reset(self) -> None:
        if not self._is_first_reset:
            self._policy.reset()
        self._is_first_reset = False

    def select_action(self, observation: Observation) -> Action:
        return self._policy.select_action(observation)
