"""The images of one or more recordings, validated once and kept decoded within a memory budget."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np

from steerclone.core.arrays import BoolArray, Image, IntArray
from steerclone.core.geometry import CAMERAS, HOOD_ROW
from steerclone.core.images import ImageDecodeError, read_image
from steerclone.datasets.recording import CENTER_CAMERA, Recording
from steerclone.datasets.rigs import has_unity_camera
from steerclone.utils.errors import UserError
from steerclone.utils.logs import create_progress_bar

DEFAULT_CACHE_BYTES = 1_000_000_000
#: If fewer frames fit, none is cached: they would save no time, and the table of such a recording needs the memory.
MIN_CACHED_FRACTION = 0.05

_CHUNK_SIZE = 256  # images
_MAX_PENDING_CHUNKS = 16
_THREAD_COUNT = 4  # even on two cores: with a cold disk cache, half of them wait for I/O
_MAX_DECODER_DOWNSCALE = 8  # the fastest JPEG decode
_NOT_CACHED = -1


class FrameCache:
    """Frames by row and camera, with rows numbered consecutively across the recordings.

    Construction decodes each selected image once, and calls `Recording.skip_image` for those that are corrupt.
    Unity's hood is cropped, because its position would reveal the camera to a network. Any other camera keeps all its
    rows, and its side images are not used, because their positions are unknown. Nothing is cached on disk: decoding is
    about as fast as reading a cache, and cannot become stale.

    Args:
        recordings: At least one recording.
        downscale: The power of two by which frames are downscaled when decoded.
        budget_bytes: The memory limit. Frames beyond it are decoded again on each access.
        rows: (row_count,) mask of the rows to validate and cache; by default, all.

    Attributes:
        has_image: (row_count, 3) mask of the images that are usable.

    Raises:
        UserError: The recordings differ in frame shape.
    """

    def __init__(
        self,
        recordings: Sequence[Recording],
        downscale: int = 1,
        budget_bytes: int = DEFAULT_CACHE_BYTES,
        rows: BoolArray | None = None,
    ) -> None:
        validate_frame_shapes(recordings)
        self.frame_shape = recordings[0].frame_shape
        self.downscale = downscale
        self._is_unity = all(map(has_unity_camera, recordings))
        # Indexed by row * len(CAMERAS) + camera, as is `_slots`.
        self._paths = [path or "" for recording in recordings for paths in recording.image_paths for path in paths]

        is_selected = _concatenate_image_masks(recordings)
        if rows is not None:
            is_selected &= rows[:, None]
        selected_indices = np.flatnonzero(is_selected)
        self._frames = self._allocate_frames(len(selected_indices), budget_bytes)
        self._slots = np.full(len(self._paths), _NOT_CACHED)
        self._slots[selected_indices[: len(self._frames)]] = np.arange(len(self._frames))

        self._load_images(recordings, selected_indices)
        self.has_image = _concatenate_image_masks(recordings)
        if not self._is_unity:
            for recording in recordings:
                _add_frame_size_note(recording)

    def get_frame(self, row: int, camera: int) -> Image:
        """Return a downscaled RGB frame without Unity's hood. It may be a view of the cache: do not modify it."""
        index = row * len(CAMERAS) + camera
        slot = self._slots[index]
        if slot != _NOT_CACHED:
            return self._frames[slot]
        return self._read_validated_image(index, self.downscale)[: self._frames.shape[1]]

    def make_frame_getter(self, first_row: int) -> Callable[[int, int], Image]:
        """Return a `get_frame` that takes the rows of the recording that starts at `first_row`."""
        return lambda row, camera: self.get_frame(first_row + row, camera)

    def read_full_frame(self, row: int) -> Image:
        """Return the center frame at full size, with the hood."""
        return self._read_validated_image(row * len(CAMERAS) + CENTER_CAMERA, downscale=1)

    def _allocate_frames(self, frame_count: int, budget_bytes: int) -> Image:
        height = HOOD_ROW if self._is_unity else self.frame_shape[0]
        shape = (height // self.downscale, self.frame_shape[1] // self.downscale, 3)
        capacity = min(frame_count, budget_bytes // math.prod(shape))
        if capacity < MIN_CACHED_FRACTION * frame_count:
            capacity = 0
        return np.empty((capacity, *shape), np.uint8)

    def _load_images(self, recordings: Sequence[Recording], indices: IntArray) -> None:
        chunks = [indices[start : start + _CHUNK_SIZE] for start in range(0, len(indices), _CHUNK_SIZE)]
        first_rows = np.cumsum([0, *(len(recording.image_paths) for recording in recordings)])
        executor = ThreadPoolExecutor(_THREAD_COUNT)
        try:
            with create_progress_bar("Reading", total=len(indices), unit=" images") as progress_bar:
                chunk_failures = executor.map(self._load_chunk, chunks, buffersize=_MAX_PENDING_CHUNKS)
                for chunk, failures in zip(chunks, chunk_failures, strict=True):
                    for index, reason in failures:
                        row, camera = divmod(index, len(CAMERAS))
                        recording_index = int(np.searchsorted(first_rows, row, "right")) - 1
                        recordings[recording_index].skip_image(row - first_rows[recording_index], camera, reason)
                    progress_bar.update(len(chunk))
        finally:
            executor.shutdown(cancel_futures=True)

    def _load_chunk(self, indices: IntArray) -> list[tuple[int, str]]:
        """Decode and cache these images, and return the index and reason of each failure."""
        failures = []
        for index in indices.tolist():
            try:
                frame = self._read_image(index, self.downscale)
            except ImageDecodeError as error:
                failures.append((index, f"{os.path.basename(self._paths[index])} {error}"))  # noqa: PTH119
                continue
            if self._slots[index] != _NOT_CACHED:
                self._frames[self._slots[index]] = frame[: self._frames.shape[1]]
        return failures

    def _read_image(self, index: int, downscale: int) -> Image:
        """Return the mean of each complete block of `downscale` by `downscale` pixels."""
        frame = read_image(self._paths[index], self.frame_shape, min(downscale, _MAX_DECODER_DOWNSCALE))
        height = self.frame_shape[0] // downscale
        width = self.frame_shape[1] // downscale
        if downscale <= _MAX_DECODER_DOWNSCALE:
            return frame[:height, :width]
        factor = downscale // _MAX_DECODER_DOWNSCALE
        return cv2.resize(frame[: factor * height, : factor * width], (width, height), interpolation=cv2.INTER_AREA)

    def _read_validated_image(self, index: int, downscale: int) -> Image:
        try:
            return self._read_image(index, downscale)
        except ImageDecodeError as error:
            raise UserError(f"{self._paths[index]} changed while in use, and now {error}.") from None


def validate_images(recording: Recording, rows: BoolArray | None = None) -> FrameCache:
    """Skip the corrupt images of `recording`, or of the rows in the mask `rows`, without caching any."""
    return FrameCache([recording], _MAX_DECODER_DOWNSCALE, budget_bytes=0, rows=rows)


def validate_frame_shapes(recordings: Sequence[Recording]) -> None:
    """Raise UserError unless the frames of all `recordings` have one size."""
    first = recordings[0]
    for other in recordings[1:]:
        if other.frame_shape != first.frame_shape:
            sizes = " and ".join(f"{width}x{height}" for height, width, _ in (first.frame_shape, other.frame_shape))
            raise UserError(
                f"{first.name} and {other.name} cannot be trained on together: their cameras differ, "
                f"with frames of {sizes}."
            )


def _concatenate_image_masks(recordings: Sequence[Recording]) -> BoolArray:
    masks = [recording.get_image_mask() for recording in recordings]
    for recording, mask in zip(recordings, masks, strict=True):
        if not has_unity_camera(recording):
            mask[:, CENTER_CAMERA + 1 :] = False
    return np.concatenate(masks)


def _add_frame_size_note(recording: Recording) -> None:
    height, width, _ = recording.frame_shape
    size = f"{width}x{height}"
    mismatch_count = sum(reason.endswith(f", not {size}") for _, reason in recording.skipped_rows)
    note = (
        f"most frames are {size}, and the {mismatch_count:,} of another size are skipped. "
        f"To train on those, put them in a separate {'tub' if recording.is_tub else 'recording'}"
    )
    if mismatch_count and note not in recording.notes:
        recording.notes.append(note)
