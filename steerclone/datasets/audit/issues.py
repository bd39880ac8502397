"""The audit's issue types, and the segmentation that separates an issue from the noise of single rows."""

from collections.abc import Callable, Iterator
from enum import StrEnum
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np

from steerclone.core.arrays import BoolArray, FloatArray, Image, IntArray
from steerclone.core.camera import CameraModel

#: Returns the frame of (row, camera), at any scale and with or without the hood.
type FrameGetter = Callable[[int, int], Image]


class IssueType(StrEnum):
    """The values are written to JSON, under `kind`."""

    INVERTED_STEERING = "reversed"
    REVERSING = "backwards"
    STEERING_LAG = "lagging"
    SWAPPED_CAMERAS = "swapped"
    OFF_ROAD = "off-road"
    DUPLICATE_FRAMES = "duplicate"
    NO_TRACK = "no-track"
    STUCK = "stuck"


ISSUE_DESCRIPTIONS = {
    IssueType.INVERTED_STEERING: "the logged steering is the opposite of how the car turned",
    IssueType.REVERSING: "the car is reversing",
    IssueType.STEERING_LAG: "the logged steering is out of sync with the images",
    IssueType.SWAPPED_CAMERAS: "the cameras are in the wrong columns",
    IssueType.OFF_ROAD: "the car is off the road",
    IssueType.DUPLICATE_FRAMES: "the images are duplicates of earlier ones",
    IssueType.NO_TRACK: "the images do not show the track",
    IssueType.STUCK: "the images do not change, although the throttle is applied",
}


class AuditIssue(NamedTuple):
    """A suspect segment of a recording."""

    type: IssueType
    rows: IntArray  #: indices into the recording's table
    lag_rows: int = 0  #: the steering of a row was logged this many rows later
    camera_columns: tuple[int, ...] = (0, 1, 2)  #: the columns that hold the center, left and right images


def find_segments(costs: FloatArray, transition_costs: FloatArray) -> Iterator[tuple[int, slice]]:
    """Yield (hypothesis index, rows) for each segment of the Viterbi path that is not hypothesis 0.

    Args:
        costs: (row_count, hypothesis_count) cost of each row under each hypothesis.
        transition_costs: (hypothesis_count,) cost of starting in, or switching to, each hypothesis.
    """
    path_costs = transition_costs.astype(float)
    is_transition = np.zeros(costs.shape, bool)
    best_predecessors = np.zeros(len(costs), int)
    for row, row_costs in enumerate(costs):
        best_predecessors[row] = path_costs.argmin()
        switch_costs = path_costs[best_predecessors[row]] + transition_costs
        is_transition[row] = switch_costs < path_costs
        path_costs = np.minimum(path_costs, switch_costs) + row_costs

    best_path = np.zeros(len(costs), int)
    hypothesis = path_costs.argmin()
    for row in reversed(range(len(costs))):
        best_path[row] = hypothesis
        if is_transition[row, hypothesis]:
            hypothesis = best_predecessors[row]

    boundaries = [0, *np.flatnonzero(np.diff(best_path)) + 1, len(best_path)]
    for start, end in pairwise(boundaries):
        if end > start and best_path[start] != 0:
            yield int(best_path[start]), slice(start, end)


def find_mask_segments(mask: BoolArray, transition_cost: float, mismatch_cost: float) -> list[slice]:
    """Return the segments that have more true elements than `transition_cost`, plus `mismatch_cost` per false."""
    costs = np.column_stack([np.zeros(len(mask)), np.where(mask, -1.0, mismatch_cost)])
    return [segment for _, segment in find_segments(costs, np.array([0, transition_cost]))]


def split_runs(rows: IntArray) -> list[IntArray]:
    """Split ascending `rows` into runs of consecutive values."""
    return np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1) if len(rows) else []


def is_visible(camera: CameraModel, points_px: FloatArray) -> bool:
    """Return whether all the (..., 2) coordinates (x, y) are between the margins and above the hood."""
    min_px = (camera.left_margin_px, 0)
    max_px = (camera.width - camera.right_margin_px - 1, camera.hood_row - 1)
    return bool(((points_px >= min_px) & (points_px <= max_px)).all())


def sample_pixels(image: Image, points_px: FloatArray, frame_width: int) -> Image:
    """Sample `image`, which may be downscaled, at (height, width, 2) coordinates (x, y) of a frame of `frame_width`."""
    scale = image.shape[1] / frame_width
    scaled_points_px = (scale * (points_px + 0.5) - 0.5).astype(np.float32)
    return cv2.remap(image, scaled_points_px, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
