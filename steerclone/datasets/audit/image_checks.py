"""Checks of the images alone: swapped camera columns, off-road driving and duplicate frames."""

import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from steerclone.core import geometry
from steerclone.core.arrays import FloatArray
from steerclone.core.camera import UNITY_CAMERA, CameraModel
from steerclone.datasets.audit.issues import (
    AuditIssue,
    FrameGetter,
    IssueType,
    find_mask_segments,
    find_segments,
    sample_pixels,
)
from steerclone.datasets.recording import CENTER_CAMERA, Recording

CAMERA_COUNT = len(geometry.CAMERAS)
CAMERA_PERMUTATIONS = list(itertools.permutations(range(CAMERA_COUNT)))  #: the first is the identity
SWAP_TRANSITION_COST = 7.0  #: the evidence of about twenty rows. A car that faces a wall gives less.
SWAP_ROW_PENALTY = 0.08  #: biases each row toward the identity
MAX_SWAP_ROW_COST = 0.5

MIN_OFF_ROAD_ROW_COUNT = 200  #: to estimate the color distribution of the road
COLOR_BIN_WIDTH = 0.02
COLOR_LIMIT = 1.6  #: color features are clipped to plus or minus this
COLOR_BLUR_BINS = 1.5
#: From log RGB to brightness and two chroma features. Brightness has a low weight, because of shadows.
COLOR_TRANSFORM = np.array([[0.05, 1, 0], [0.05, -1, -1], [0.05, 0, 1]])
# Thresholds on the probability that ground of a given color is roadside
CERTAIN_ROADSIDE_PROBABILITY = 0.96
LIKELY_ROADSIDE_PROBABILITY = 0.5
LIKELY_ROAD_PROBABILITY = 0.25
HAIRPIN_STEERING = 0.8  #: in a hairpin, the car faces the roadside without leaving the road
OFF_ROAD_TRANSITION_COST = 8.0
OFF_ROAD_MISMATCH_COST = 0.7

MAX_DUPLICATE_GAP_ROWS = 10  #: duplicates at most this far apart form one issue
MAX_FRAME_HOLD_S = 0.25  #: a real camera that is slower than the logger repeats its latest frame for this long


def _project_ground_patch(
    camera: CameraModel, right_range_m: tuple[float, float], ahead_range_m: tuple[float, float], width: int, height: int
) -> FloatArray:
    """Return the (height, width, 2) pixel coordinates of a grid on the ground."""
    grid_m = np.meshgrid(np.linspace(*right_range_m, width), np.linspace(*ahead_range_m, height))
    return camera.project_ground_points(*grid_m)


#: The same patch of ground as each camera sees it, stacked vertically
_COMMON_GROUND_PX = np.vstack(
    [
        _project_ground_patch(UNITY_CAMERA, (-2.2 - right_m, 2.2 - right_m), (3.2, 6), 48, 12)
        for right_m in geometry.CAMERA_RIGHT_M
    ]
)
#: The (right, ahead) ranges of one patch in front of the car, two at the roadside, and two between those
_PATCH_RANGES_M = [((-0.8, 0.8), (2.6, 4)), *(((right_m - 1, right_m + 1), (8, 11)) for right_m in (-8, 8, -5, 5))]
_PATCHES_PX = np.vstack(
    [_project_ground_patch(UNITY_CAMERA, right_m, ahead_m, 8, 4) for right_m, ahead_m in _PATCH_RANGES_M]
)
_FRONT_PATCHES = slice(0, 1)
_ROADSIDE_PATCHES = slice(1, 3)


def find_swapped_cameras(recording: Recording, get_frame: FrameGetter, row_stride: int = 1) -> Iterator[AuditIssue]:
    """Yield the segments whose images are in the wrong columns, from every `row_stride`-th row.

    The top-down views of the three images agree only if each is projected from the right camera.
    """
    rows = np.flatnonzero(recording.get_image_mask().all(axis=1))[::row_stride]
    disagreements = np.zeros((len(rows), len(CAMERA_PERMUTATIONS)))
    for index, row in enumerate(rows.tolist()):
        gray_frames = [cv2.cvtColor(get_frame(row, column), cv2.COLOR_RGB2GRAY) for column in range(CAMERA_COUNT)]
        ground = np.array(
            [sample_pixels(frame, _COMMON_GROUND_PX, UNITY_CAMERA.width) for frame in gray_frames], np.float32
        )
        ground = ground.reshape(CAMERA_COUNT, CAMERA_COUNT, -1)  # (column, assumed camera, pixel)
        disagreements[index] = ground[CAMERA_PERMUTATIONS, range(CAMERA_COUNT)].std(axis=1).mean(axis=1)
    costs = np.log((disagreements + 1) / (disagreements.min(axis=1, keepdims=True) + 1)).clip(0, MAX_SWAP_ROW_COST)
    costs[:, 1:] += SWAP_ROW_PENALTY
    transition_costs = np.full(len(CAMERA_PERMUTATIONS), max(SWAP_TRANSITION_COST / row_stride, 1.0))
    transition_costs[0] = 0
    for hypothesis, segment in find_segments(costs, transition_costs):
        segment_rows = np.arange(rows[segment][0], rows[segment][-1] + 1)
        yield AuditIssue(IssueType.SWAPPED_CAMERAS, segment_rows, camera_columns=CAMERA_PERMUTATIONS[hypothesis])


def find_off_road_segments(recording: Recording, get_frame: FrameGetter) -> Iterator[AuditIssue]:
    """Yield the segments in which the ground in front of the car has a roadside color.

    A bridge can have such a color too, but it has no road-colored ground to one side.
    """
    rows = np.flatnonzero(recording.get_image_mask()[:, CENTER_CAMERA])
    if len(rows) < MIN_OFF_ROAD_ROW_COUNT:
        return
    pixels = np.array(
        [sample_pixels(get_frame(row, CENTER_CAMERA), _PATCHES_PX, UNITY_CAMERA.width) for row in rows.tolist()]
    )
    patch_colors = np.median(pixels.reshape(len(rows), len(_PATCH_RANGES_M), -1, 3), axis=2)
    probabilities = _estimate_roadside_probabilities(patch_colors)
    front_probabilities = probabilities[:, 0]
    has_road_to_side = probabilities[:, 1:].min(axis=1) < LIKELY_ROAD_PROBABILITY
    is_off_road = front_probabilities > CERTAIN_ROADSIDE_PROBABILITY
    is_off_road |= (front_probabilities > LIKELY_ROADSIDE_PROBABILITY) & has_road_to_side
    is_off_road &= np.abs(recording.get_column("steering")[rows]) < HAIRPIN_STEERING
    for segment in find_mask_segments(is_off_road, OFF_ROAD_TRANSITION_COST, OFF_ROAD_MISMATCH_COST):
        yield AuditIssue(IssueType.OFF_ROAD, rows[segment])


def find_duplicate_frames(recording: Recording, max_hold_s: float = 0.0) -> Iterator[AuditIssue]:
    """Yield the segments whose center images are byte-identical to earlier ones, although the car is moving.

    An image that is only repeated in consecutive rows, for less than `max_hold_s` in total, is not a duplicate.
    """
    is_stationary = recording.get_column("speed") <= recording.moving_threshold_mph  # False for an unknown speed
    row_digests = [
        (row, hashlib.blake2b(Path(center_path).read_bytes(), digest_size=12).digest())
        for row, (center_path, _, _) in enumerate(recording.image_paths)
        if center_path and not is_stationary[row]
    ]
    digests: set[bytes] = set()
    duplicate_rows = []
    for digest, group in itertools.groupby(row_digests, key=lambda item: item[1]):
        group_rows = [row for row, _ in group]
        if digest in digests:
            duplicate_rows += group_rows
        elif recording.row_durations_s[group_rows[1:]].sum() >= max_hold_s:
            duplicate_rows += group_rows[1:]
        digests.add(digest)
    if duplicate_rows:
        segment_starts = np.flatnonzero(np.diff(duplicate_rows) > MAX_DUPLICATE_GAP_ROWS) + 1
        for rows in np.split(np.array(duplicate_rows), segment_starts):
            yield AuditIssue(IssueType.DUPLICATE_FRAMES, rows)


def _estimate_roadside_probabilities(patch_colors: FloatArray) -> FloatArray:
    """Map (row_count, patch_count, 3) RGB colors to the fraction of patches of that color that are at the roadside."""
    from scipy.ndimage import gaussian_filter  # slow to import, and the quick audit does not need it

    features = np.log(patch_colors + 8) @ COLOR_TRANSFORM  # the offset limits the noise of dark pixels
    scaled_features = (features.clip(-COLOR_LIMIT, COLOR_LIMIT) + COLOR_LIMIT) / COLOR_BIN_WIDTH
    bins = np.moveaxis(scaled_features, 2, 0).astype(int)  # (feature, row, patch)

    def estimate_density(patches: slice) -> FloatArray:
        histogram = np.zeros(bins.max(axis=(1, 2)) + 1)
        np.add.at(histogram, tuple(bins[:, :, patches]), 1)
        return gaussian_filter(histogram, COLOR_BLUR_BINS)[tuple(bins)] + 1e-6

    roadside_density = estimate_density(_ROADSIDE_PATCHES)
    return roadside_density / (estimate_density(_FRONT_PATCHES) + roadside_density)
