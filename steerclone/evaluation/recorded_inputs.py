"""A recording as a stream of observations, for open-loop evaluation. Only a few frames are in memory at a time."""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from steerclone.core.arrays import FloatArray, Image, IntArray
from steerclone.core.geometry import FRAME_SHAPE
from steerclone.core.images import ImageDecodeError, read_image
from steerclone.core.types import Observation
from steerclone.core.warp import synthesize_side_view
from steerclone.datasets.driving_log import SkippedRow
from steerclone.datasets.recording import CENTER_CAMERA, Recording
from steerclone.datasets.signals import Signals
from steerclone.model_io.graph import Shape
from steerclone.policies.base import NOMINAL_SPEED_MPH
from steerclone.utils.parallel import get_cpu_count

CHUNK_BYTES = 2_500_000  # of the decoded frames in one task: 16 of the simulator's
MAX_DECODER_THREADS = 4  # more would only wait for the policy


class RecordedObservation(NamedTuple):
    row: int  #: the index in the recording's table
    observation: Observation


@dataclass(frozen=True)
class RecordedInputs:
    """What a policy would have observed at each row of a recording. Each array has an element for every row."""

    recording: Recording
    frame_shape: Shape  #: of most center images. An image of another shape is skipped.
    time_s: FloatArray  #: since the first row, without the pauses between episodes
    episode_time_s: FloatArray  #: since the first row of the episode
    speed_mph: FloatArray  #: interpolated where the log has gaps, and NOMINAL_SPEED_MPH if it has no speed
    turn_signal: IntArray  #: on during the lane changes of the built-in simulator's recordings

    @classmethod
    def from_recording(cls, recording: Recording) -> RecordedInputs:
        table = recording.table
        time_s = np.cumsum(recording.row_durations_s) - recording.row_durations_s[0]
        episodes = recording.get_column("drive")
        turn_signal = np.zeros(len(table), int)
        if recording.has_poses:
            signals = Signals.from_recordings([recording])
            turn_signal = np.where(signals.is_changing_lane, signals.pulse_direction, 0)
        return cls(
            recording=recording,
            frame_shape=recording.frame_shape,
            time_s=time_s,
            episode_time_s=time_s - time_s[np.searchsorted(episodes, episodes)],
            speed_mph=table["speed"].interpolate(limit_direction="both").fillna(NOMINAL_SPEED_MPH).to_numpy(),
            turn_signal=turn_signal,
        )

    @property
    def has_speed(self) -> bool:
        return bool(self.recording.table["speed"].notna().any())

    def find_usable_rows(self) -> IntArray:
        """Return the indices of the rows whose center image exists."""
        return np.flatnonzero(self.recording.get_image_mask()[:, CENTER_CAMERA])

    def list_skipped_rows(self) -> list[SkippedRow]:
        """Return the rows that are invalid or have no center image. A missing side image skips no row."""
        usable_lines = self.recording.get_column("line")[self.find_usable_rows()]
        skipped_rows = self.recording.skipped_rows
        is_usable = np.isin([row.line_number for row in skipped_rows], usable_lines)
        return list(itertools.compress(skipped_rows, ~is_usable))

    def get_image_name(self, row: int) -> str:
        return os.path.basename(self.recording.image_paths[row][CENTER_CAMERA] or "")  # noqa: PTH119 (faster)

    def read_frame(self, row: int, camera: int = CENTER_CAMERA, output_shape: Shape | None = None) -> Image:
        """Return an RGB frame, resized to `output_shape` if that is given. Raises ImageDecodeError."""
        frame = read_image(self.recording.image_paths[row][camera] or "", self.frame_shape)
        if output_shape is None or output_shape == self.frame_shape:
            return frame
        return cv2.resize(frame, (output_shape[1], output_shape[0]), interpolation=cv2.INTER_AREA)

    def stream_observations(self, rows: IntArray, output_shape: Shape) -> Generator[RecordedObservation | SkippedRow]:
        """Yield the observation of each of `rows` in order, or why its image is unusable. Threads decode ahead."""
        chunk_size = math.ceil(CHUNK_BYTES / max(math.prod(self.frame_shape), math.prod(output_shape)))
        chunks = itertools.batched(map(int, rows), chunk_size, strict=False)
        thread_count = min(get_cpu_count(), MAX_DECODER_THREADS)
        executor = ThreadPoolExecutor(thread_count)
        try:
            read_chunk = functools.partial(self._read_chunk, output_shape=output_shape)
            for items in executor.map(read_chunk, chunks, buffersize=thread_count + 1):
                yield from items
        finally:
            executor.shutdown(cancel_futures=True)

    def _read_chunk(self, rows: Sequence[int], output_shape: Shape) -> list[RecordedObservation | SkippedRow]:
        items: list[RecordedObservation | SkippedRow] = []
        for row in rows:
            try:
                frame = self.read_frame(row, CENTER_CAMERA, output_shape)
            except ImageDecodeError as error:
                line_number = int(self.recording.table["line"].iat[row])
                items.append(SkippedRow(line_number, f"{self.get_image_name(row)} {error}"))
            else:
                items.append(RecordedObservation(row, self._make_observation(row, frame)))
        return items

    def _make_observation(self, row: int, frame: Image) -> Observation:
        has_side_images = all(self.recording.image_paths[row])
        return Observation(
            frame=frame,
            speed_mph=float(self.speed_mph[row]),
            time_s=float(self.episode_time_s[row]),
            command=self.recording.get_command(row),
            turn_signal=int(self.turn_signal[row]),
            render_side_camera=functools.partial(self._read_side_frame, row, frame) if has_side_images else None,
        )

    def _read_side_frame(self, row: int, center_frame: Image, camera: int) -> Image:
        with contextlib.suppress(ImageDecodeError):
            return self.read_frame(row, camera, center_frame.shape)
        return synthesize_side_view(center_frame, camera) if center_frame.shape == FRAME_SHAPE else center_frame


def format_frame_size(shape: Shape) -> str:
    return f"{shape[1]}x{shape[0]}"
