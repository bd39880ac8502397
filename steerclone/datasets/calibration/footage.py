"""What calibration reads of a recording: its signals, and its frames in gray at a reduced size."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from steerclone.core.arrays import BoolArray, FloatArray, Image, IntArray
from steerclone.core.images import ImageDecodeError, read_image
from steerclone.utils.parallel import get_cpu_count

MAX_WORKING_PIXELS = 60_000  #: larger frames are reduced by powers of two; Unity's have 51,200
_MAX_DECODER_DOWNSCALE = 8


@dataclass(frozen=True, kw_only=True)
class Footage:
    """Each array has the shape (row_count,)."""

    frame_shape: tuple[int, ...]
    image_paths: Sequence[str | None]
    time_s: FloatArray  #: ascending
    episodes: IntArray
    steering: FloatArray
    speed_mps: FloatArray  #: NaN where it is not logged
    heading_rad: FloatArray | None = None  #: from GPS or poses, if the log has them
    has_unity_layout: bool = False  #: the log is a `driving_log.csv`
    has_unity_image_names: bool = False  #: the rows have side images, and all three are named as Unity names them
    is_simulated: bool = False  #: recorded by the built-in simulator
    is_flipped: bool = False  #: each frame is flipped vertically when it is read

    @cached_property
    def step_s(self) -> float:
        """The median time between rows."""
        return max(float(np.median(np.diff(self.time_s, prepend=0))), 1e-3)

    @cached_property
    def has_speed(self) -> bool:
        return bool(np.isnan(self.speed_mps).mean() < 0.5 and np.nanmax(self.speed_mps) > 0)

    @cached_property
    def filled_speed_mps(self) -> FloatArray:
        """The logged speed, interpolated where it is NaN. It requires `has_speed`."""
        is_logged = ~np.isnan(self.speed_mps)
        return np.interp(np.arange(len(is_logged)), np.flatnonzero(is_logged), self.speed_mps[is_logged])

    @cached_property
    def downscale(self) -> int:
        """The factor by which `read_gray_frame` reduces each side."""
        downscale = 1
        while self.frame_shape[0] * self.frame_shape[1] > MAX_WORKING_PIXELS * downscale**2:
            downscale *= 2
        return downscale

    @property
    def working_size(self) -> tuple[int, int]:
        """The (width, height) of a gray frame."""
        return self.frame_shape[1] // self.downscale, self.frame_shape[0] // self.downscale

    def read_gray_frame(self, row: int) -> Image | None:
        """Return the frame of `row` at `working_size`, or None if it is missing or corrupt."""
        path = self.image_paths[row]
        try:
            frame = read_image(path or "", self.frame_shape, min(self.downscale, _MAX_DECODER_DOWNSCALE))
        except ImageDecodeError:
            return None
        frame = cv2.resize(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), self.working_size, interpolation=cv2.INTER_AREA)
        return cv2.flip(frame, 0) if self.is_flipped else frame

    def read_sample_frames(self, max_count: int) -> Image:
        """Return (count, height, width) evenly spaced gray frames, without those that cannot be read."""
        frames = map(self.read_gray_frame, self.find_window_starts(0, max_count).tolist())
        readable_frames = [frame for frame in frames if frame is not None]
        return np.array(readable_frames, np.uint8).reshape(-1, *self.working_size[::-1])

    def find_window_starts(self, step_count: int, max_count: int) -> IntArray:
        """Return at most `max_count` evenly spaced rows that have `step_count` more rows in their episode."""
        starts = np.arange(len(self.episodes) - step_count)
        is_valid: BoolArray = self.episodes[starts] == self.episodes[starts + step_count]
        has_image = np.array([bool(path) for path in self.image_paths])
        starts = starts[is_valid & has_image[starts]]
        return starts[np.linspace(0, len(starts) - 1, min(max_count, len(starts))).astype(int)]


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Use every core. OpenCV and the JPEG decoder release the interpreter's lock."""
    executor = ThreadPoolExecutor(get_cpu_count())
    try:
        return list(executor.map(function, items))
    finally:
        executor.shutdown(cancel_futures=True)
