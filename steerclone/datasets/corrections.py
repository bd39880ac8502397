"""Records an operator's interventions as training data (HG-DAgger, Kelly et al. 2019).

A model that was fine-tuned on interventions alone would forget how to drive between them. So the model's driving
without intervention is saved too, in a subdirectory, and training uses both.
"""

import contextlib
import logging
import math
from collections import deque
from pathlib import Path
from typing import NamedTuple

from steerclone.core.types import Action, NavigationInput
from steerclone.datasets.commands import CommandRecord
from steerclone.datasets.layout import UNAIDED_NAME
from steerclone.datasets.run_up import HeldSteeringDetector, RunUpBuffer
from steerclone.datasets.writer import LogRecord, LogWriter, save_frames
from steerclone.utils.text import format_count

logger = logging.getLogger(__name__)

MIN_ROW_INTERVAL_S = 0.06  # about 15 rows a second, like Unity
LEAD_UP_S = 3.0  # the model's actions this long before an intervention are presumed to have caused it
RELEASE_DELAY_S = 1.2  # the dashboard stays in control, with zero steering, for a second after the keys are released
MAX_UNAIDED_ROWS = 3000  # about 200 s; bounds the memory and disk space of the driving without intervention
_UNAIDED_ROWS_PER_FRAME = 2  # the backlog is written gradually, so that the writer keeps up with the frames


class TelemetryFrame(NamedTuple):
    """A frame of live driving, with the action that was sent in reply."""

    jpeg: bytes
    time_s: float  #: since the Unix epoch
    speed_mph: float
    action: Action
    navigation: NavigationInput
    controller: str  #: "person", "model" or "expert", as in `/status.json`
    is_pressing_pedal: bool = False  #: whether the throttle is the operator's rather than the speed controller's


class CorrectionWriter:
    """Saves interventions as a recording in `directory`.

    Nothing is written before the first intervention, and the run-up to a reset is never written.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._last_time_s = -math.inf
        self._writers: dict[Path, LogWriter] = {}
        self._exit_stack = contextlib.ExitStack()
        self._unaided_frames: deque[TelemetryFrame] = deque(maxlen=MAX_UNAIDED_ROWS)
        #: The operator's latest frames without input, which are discarded if the intervention ends with them
        self._idle_frames: deque[TelemetryFrame] = deque()
        self._run_up = RunUpBuffer(self._route_frame)
        self._held_steering = HeldSteeringDetector()
        self._skipped_row_count = 0

    def add_frame(self, frame: TelemetryFrame) -> None:
        """Add `frame`, unless it follows the previous one by less than MIN_ROW_INTERVAL_S, or has held steering."""
        if 0 <= frame.time_s - self._last_time_s < MIN_ROW_INTERVAL_S:
            return
        self._last_time_s = frame.time_s
        operator_steering = frame.action.steering if frame.controller == "person" else 0.0
        if self._held_steering.detect_held_steering(operator_steering, frame.time_s):
            self._skipped_row_count += 1
        else:
            self._run_up.add_row(frame, frame.time_s, frame.speed_mph)

    def discard_run_up(self, reset_time_s: float) -> None:
        """Discard the frames that led up to a reset at `reset_time_s`."""
        self._held_steering.record_reset(reset_time_s)
        discarded_frames = self._run_up.discard_run_up(reset_time_s)
        for frame in discarded_frames:
            self._discard_lead_up(frame)
        self._count_skipped_rows(discarded_frames)
        self._idle_frames.clear()

    def close(self) -> None:
        """Write the buffered frames, and log how many rows were saved and skipped."""
        with self._exit_stack:
            self._count_skipped_rows(self._run_up.flush_rows())
            if self._skipped_row_count:
                skipped_text = format_count(self._skipped_row_count, "row")
                logger.info(f"Skipped {skipped_text} of interventions that led up to a reset, or continued after it.")
            if self._writers:
                self._write_unaided_frames(self._last_time_s - LEAD_UP_S, MAX_UNAIDED_ROWS)
                saved_text = format_count(self._writers[self._directory].row_count, "row")
                logger.info(f"Saved {saved_text} of interventions in {self._directory}.")
                logger.info(f"To train on them: python model.py {self._directory} --from MODEL")

    def _count_skipped_rows(self, discarded_frames: list[TelemetryFrame]) -> None:
        self._skipped_row_count += sum(frame.controller == "person" for frame in discarded_frames)

    def _route_frame(self, frame: TelemetryFrame) -> None:
        """Buffer or write a frame that is not part of a run-up, according to its controller."""
        self._discard_lead_up(frame)
        if frame.controller == "model":
            self._idle_frames.clear()
            self._unaided_frames.append(frame)
        elif frame.controller == "person":
            self._idle_frames.append(frame)
            has_input = frame.action.steering != 0 or frame.is_pressing_pedal
            while self._idle_frames and (has_input or frame.time_s - self._idle_frames[0].time_s > RELEASE_DELAY_S):
                self._write_frame(self._directory, self._idle_frames.popleft())
        if self._writers:
            self._write_unaided_frames(frame.time_s - LEAD_UP_S, _UNAIDED_ROWS_PER_FRAME)

    def _discard_lead_up(self, frame: TelemetryFrame) -> None:
        """Discard the model's last frames if `frame` is part of an intervention."""
        if frame.controller == "model":
            return
        while self._unaided_frames and frame.time_s - self._unaided_frames[-1].time_s < LEAD_UP_S:
            self._unaided_frames.pop()

    def _write_unaided_frames(self, before_time_s: float, max_count: int) -> None:
        directory = self._directory / UNAIDED_NAME
        written_count = self._writers[directory].row_count if directory in self._writers else 0
        for _ in range(min(max_count, MAX_UNAIDED_ROWS - written_count)):
            if self._unaided_frames and self._unaided_frames[0].time_s < before_time_s:
                self._write_frame(directory, self._unaided_frames.popleft())

    def _write_frame(self, directory: Path, frame: TelemetryFrame) -> None:
        if directory not in self._writers:
            self._writers[directory] = LogWriter(directory, is_corrections=directory == self._directory)
            self._exit_stack.callback(self._writers[directory].close)
        image_names = save_frames(directory, round(1000 * frame.time_s), [frame.jpeg])
        command_record = CommandRecord(frame.navigation.command, "none")
        record = LogRecord(image_names, frame.action, frame.speed_mph, command_record=command_record)
        self._writers[directory].add_record(record)
