"""Excludes from a recording the rows around a reset: the run-up to it, and the operator's delayed reaction."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from steerclone.core.geometry import MPS_PER_MPH

# A slow car takes longer to leave the road, so the run-up is a distance, within limits on its duration.
RUN_UP_M = 20.0
MIN_RUN_UP_S = 3.0
MAX_RUN_UP_S = 10.0
MAX_REACTION_S = 1.5


class _PendingRow[Row](NamedTuple):
    row: Row
    time_s: float
    odometer_m: float


class RunUpBuffer[Row]:
    """Delays each row until a reset could no longer be attributed to it, and then passes it to `write_row`.

    Nothing that was written has to be removed again, so the recording is valid whenever the process is killed.
    """

    def __init__(self, write_row: Callable[[Row], None]) -> None:
        self._write_row = write_row
        self._pending_rows: deque[_PendingRow[Row]] = deque()
        self._odometer_m = 0.0
        self._speed_mps = 0.0
        self._resets_since_write = 0

    def __len__(self) -> int:
        return len(self._pending_rows)

    def add_row(self, row: Row, time_s: float, speed_mph: float) -> None:
        self._advance_to(time_s)
        self._speed_mps = abs(speed_mph) * MPS_PER_MPH
        self._pending_rows.append(_PendingRow(row, time_s, self._odometer_m))

    def discard_run_up(self, reset_time_s: float) -> list[Row]:
        """Discard the run-up to a reset at `reset_time_s`, and return its rows."""
        self._advance_to(reset_time_s)
        self._resets_since_write += 1
        return self._discard_pending_rows()

    def flush_rows(self) -> list[Row]:
        """Write the last rows of an episode, and return any that are discarded instead.

        They are discarded after consecutive resets, when they are most likely the run-up to another.
        """
        if self._resets_since_write > 1:
            return self._discard_pending_rows()
        while self._pending_rows:
            self._write_oldest_row()
        return []

    def _discard_pending_rows(self) -> list[Row]:
        discarded_rows = [pending.row for pending in self._pending_rows]
        self._pending_rows.clear()
        return discarded_rows

    def _advance_to(self, time_s: float) -> None:
        if self._pending_rows:
            self._odometer_m += self._speed_mps * max(time_s - self._pending_rows[-1].time_s, 0.0)
        while self._pending_rows and not self._is_in_run_up(self._pending_rows[0], time_s):
            self._write_oldest_row()

    def _is_in_run_up(self, pending: _PendingRow[Row], time_s: float) -> bool:
        age_s = time_s - pending.time_s
        return age_s <= MIN_RUN_UP_S or (age_s <= MAX_RUN_UP_S and self._odometer_m - pending.odometer_m <= RUN_UP_M)

    def _write_oldest_row(self) -> None:
        self._resets_since_write = 0
        self._write_row(self._pending_rows.popleft().row)


class HeldSteeringDetector:
    """Detects steering that an operator began before a reset, and that is wrong for the car's new position."""

    def __init__(self) -> None:
        self._last_steering = 0.0
        self._expiry_s = -math.inf

    def record_reset(self, time_s: float) -> None:
        self._expiry_s = time_s + MAX_REACTION_S

    def detect_held_steering(self, steering: float, time_s: float) -> bool:
        """Call this for each action. It is true from a reset until the steering is zero or changes its sign."""
        if steering * self._last_steering <= 0:
            self._expiry_s = -math.inf
        self._last_steering = steering
        return time_s < self._expiry_s
