"""Visual odometry: the speed in camera heights per second, from the motion of the ground.

Each sampled frame's top-down view is correlated with a later frame's at every distance. One such profile is often
ambiguous, on a bare floor or along a painted line, so the speed is the smooth path through all of them (Viterbi).
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import cv2
import numpy as np

from steerclone.core.arrays import FloatArray, Image, IntArray
from steerclone.core.camera import CameraModel
from steerclone.datasets.calibration.footage import Footage, map_in_threads

SAMPLE_INTERVAL_S = 0.3
LONG_GAP_S = 0.1  #: a frame is compared with the next one, and for a slow car also with the one this much later
HEIGHT_SAMPLE_COUNT = 300
MIN_RELATIVE_SPEED = 0.12  #: of a row that is used to measure the height
SPEED_CHANGE_COST = 0.02  #: of correlation, for each step through SPEEDS_PER_S from one sample to the next
MAX_SPEED_JUMP_COST = 1.5
WEAK_CORRELATION = 0.12  #: below it, as on a blurred and glossy floor, the speed is averaged over a longer time
WEAK_STIFFNESS = 2.0
MAX_STATIONARY_CHANGE = 0.8  #: in gray levels, after the noise is averaged out
STATIONARY_SCORE = 0.5
FLIP_TEST_SAMPLE_COUNT = 200
MIN_FLIPPED_CORRELATION_RATIO = 2.0  #: a ceiling correlates too, but less than the floor, which is nearer

_MAX_HEIGHT_CANDIDATE_COUNT = 10 * HEIGHT_SAMPLE_COUNT
_FORWARD_SPEEDS_PER_S = np.geomspace(0.7, 70, 157)  # in steps of 3%
#: The candidate speeds, in camera heights per second
SPEEDS_PER_S = np.concatenate([-_FORWARD_SPEEDS_PER_S[80::-4], [0], _FORWARD_SPEEDS_PER_S])
HEIGHTS_M = np.geomspace(0.03, 5, 400)

# The top-down view, in cells. The nearest visible ground is _NEAR_CELLS from the camera.
_NEAR_CELLS = 36
_TEMPLATE_LENGTH_CELLS = 24
_REVERSE_CELLS = 10
_FORWARD_CELLS = 58
_LATERAL_CELLS = 6  # searched to each side, because the camera slides in a turn
_MAX_HALF_WIDTH_CELLS = 26
_MAX_PEAK_WIDTH_CELLS = 9
_MIN_SHIFT_CELLS = 2
# Distant ground has few pixels, and so correlates more by chance.
_SHIFT_WEIGHTS = np.interp(np.arange(-_REVERSE_CELLS, _FORWARD_CELLS + 1), (_NEAR_CELLS / 2, _FORWARD_CELLS), (1, 0.4))


@dataclass(frozen=True)
class GroundSpeed:
    speed_per_s: FloatArray  #: (row_count,) camera heights per second; negative is reverse
    correlation: float  #: the mean at the selected speeds. Without any ground in view, it is near zero.
    height_m: float | None = None  #: of the camera, if the log has the speed

    def rescale_speed(self, ratio: float) -> GroundSpeed:
        """Return the result if the car drove `ratio` times as many camera heights."""
        return GroundSpeed(ratio * self.speed_per_s, self.correlation, self.height_m and self.height_m / ratio)


def measure_ground_speed(footage: Footage, camera: CameraModel, yaw_rates: FloatArray) -> GroundSpeed:
    """Return the speed of every row. `yaw_rates` (row_count,), in rad/s, need only be approximate."""
    matcher = GroundMatcher(footage, camera, yaw_rates)
    rows = _select_rows(footage, matcher.gaps[-1])
    scores = matcher.score_speeds(rows)
    if not len(rows):
        return GroundSpeed(np.zeros(len(footage.time_s)), correlation=0.0)
    if footage.has_speed:
        return _fit_height(footage, rows, scores)

    speed = _track_speed(footage, rows, scores)
    if speed.correlation < WEAK_CORRELATION:
        return _track_speed(footage, rows, scores, WEAK_STIFFNESS)
    return speed


def is_upside_down(footage: Footage, camera: CameraModel, yaw_rates: FloatArray, ground: GroundSpeed) -> bool:
    """Whether the top of the frames moves like the ground, far more than the bottom did when `ground` was measured."""
    if ground.correlation >= WEAK_CORRELATION or camera.horizon_row < camera.height / 4:
        return False
    flipped_camera = replace(
        camera,
        principal_row=camera.height - 1 - camera.principal_row,
        pitch_rad=-camera.pitch_rad,
        roll_rad=-camera.roll_rad,
        hood_row=camera.height,
    )
    matcher = GroundMatcher(replace(footage, is_flipped=True), flipped_camera, yaw_rates)
    rows = _select_rows(footage, matcher.gaps[-1])
    if not len(rows):
        return False
    rows = rows[max(len(rows) - FLIP_TEST_SAMPLE_COUNT, 0) // 2 :][:FLIP_TEST_SAMPLE_COUNT]
    scores = matcher.score_speeds(rows)
    flipped = _fit_height(footage, rows, scores) if footage.has_speed else _track_speed(footage, rows, scores)
    return flipped.correlation > max(MIN_FLIPPED_CORRELATION_RATIO * ground.correlation, WEAK_CORRELATION)


def _track_speed(footage: Footage, rows: IntArray, scores: FloatArray, stiffness: float = 1.0) -> GroundSpeed:
    """`stiffness` multiplies the costs of changing speed."""
    episode_starts = np.flatnonzero(np.diff(footage.episodes[rows])) + 1
    path = np.concatenate([_find_best_path(part / stiffness) for part in np.split(scores, episode_starts)])
    speeds_per_s = SPEEDS_PER_S[path]
    moving_scores = scores[np.arange(len(rows)), path][speeds_per_s != 0]
    correlation = float(moving_scores.mean()) if len(moving_scores) else 0.0
    return GroundSpeed(np.interp(np.arange(len(footage.time_s)), rows, speeds_per_s), correlation)


def _select_rows(footage: Footage, gap: int) -> IntArray:
    """Sample the whole recording or, to measure only the height, its slowest driving, where frames overlap most."""
    if not footage.has_speed:
        return footage.find_window_starts(gap, round(len(footage.time_s) * footage.step_s / SAMPLE_INTERVAL_S) + 1)
    rows = footage.find_window_starts(gap, _MAX_HEIGHT_CANDIDATE_COUNT)
    rows = rows[footage.speed_mps[rows] > MIN_RELATIVE_SPEED * np.nanquantile(footage.speed_mps, 0.9)]
    return rows[np.argsort(footage.speed_mps[rows], kind="stable")[:HEIGHT_SAMPLE_COUNT]]


class GroundMatcher:
    """Correlates the top-down views of pairs of frames.

    Attributes:
        gaps: The numbers of rows between the frames of a pair, ascending.
    """

    def __init__(self, footage: Footage, camera: CameraModel, yaw_rates: FloatArray) -> None:
        self._footage = footage
        self._yaw_rates = yaw_rates
        self.gaps = sorted({1, max(round(LONG_GAP_S / footage.step_s), 1)})

        camera = replace(camera.resize(*footage.working_size), height_m=1.0)
        self._cell_size = camera.nearest_ground_heights / _NEAR_CELLS  # in camera heights
        side_ray = camera.make_rotation() @ camera.compute_rays(np.array([camera.left_margin_px, camera.hood_row - 1]))
        visible_cells = _NEAR_CELLS * abs(side_ray[0]) / max(side_ray[2], 1e-3)
        self._half_width = round(np.clip(visible_cells, 2 * _LATERAL_CELLS, _MAX_HALF_WIDTH_CELLS)) + _LATERAL_CELLS

        right_cells = np.arange(-self._half_width, self._half_width + 1)
        ahead_cells = _NEAR_CELLS + np.arange(-_REVERSE_CELLS, _TEMPLATE_LENGTH_CELLS + _FORWARD_CELLS)
        ground_px = camera.project_ground_points(*(self._cell_size * np.array(np.meshgrid(right_cells, ahead_cells))))
        ground_px[..., 1] = np.minimum(ground_px[..., 1], camera.hood_row - 1)
        self._ground_px = ground_px.astype(np.float32)
        self._shifts = self._cell_size * np.arange(-_REVERSE_CELLS, _FORWARD_CELLS + 1)

    def score_speeds(self, rows: IntArray) -> FloatArray:
        """Return the (len(rows), len(SPEEDS_PER_S)) correlation of each speed with the frames that follow each row."""
        return np.array(map_in_threads(self._score_row, rows.tolist())).reshape(len(rows), len(SPEEDS_PER_S))

    def _score_row(self, row: int) -> FloatArray:
        footage = self._footage
        scores = np.zeros(len(SPEEDS_PER_S))
        frame = footage.read_gray_frame(row)
        if frame is None:
            return scores
        view = self._compute_view(frame)
        for gap in reversed(self.gaps):
            later_frame = footage.read_gray_frame(row + gap)
            if later_frame is None:
                continue
            change = cv2.blur(cv2.subtract(frame, later_frame, dtype=cv2.CV_32F), (5, 5)).std()
            if gap == self.gaps[-1] and change < MAX_STATIONARY_CHANGE:
                return STATIONARY_SCORE * (SPEEDS_PER_S == 0)
            duration_s = footage.time_s[row + gap] - footage.time_s[row]
            correlations = self._correlate(view, self._compute_view(later_frame), self._yaw_rates[row] * duration_s)
            scores += np.interp(SPEEDS_PER_S * duration_s, self._shifts, correlations, 0, 0) / len(self.gaps)
        return scores

    def _compute_view(self, frame: Image) -> FloatArray:
        """Return the forward gradient of the top-down view. It removes lane lines, which match at every distance."""
        blurred = cv2.GaussianBlur(frame.astype(np.float32), (3, 3), 0)
        view = cv2.remap(blurred, self._ground_px, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        gradient = cv2.Sobel(view, cv2.CV_32F, 0, 1)
        return gradient / np.sqrt(cv2.blur(gradient**2, (9, 9)) + 1)  # so that faint texture counts as much as paint

    def _correlate(self, view: FloatArray, later_view: FloatArray, yaw_rad: float) -> FloatArray:
        """Return the correlation at each of `_shifts`, above its median."""
        camera_cell = (self._half_width, _REVERSE_CELLS - _NEAR_CELLS)
        rotation = cv2.getRotationMatrix2D(camera_cell, np.degrees(yaw_rad), 1)
        rotation[:, 2] -= (_LATERAL_CELLS, _REVERSE_CELLS)
        template = cv2.warpAffine(later_view, rotation, (view.shape[1] - 2 * _LATERAL_CELLS, _TEMPLATE_LENGTH_CELLS))
        correlations = cv2.matchTemplate(view, template, cv2.TM_CCOEFF_NORMED).max(axis=1)
        # A slanted line matches over a wide range of shifts, and texture at one.
        correlations = cv2.morphologyEx(correlations[None], cv2.MORPH_TOPHAT, np.ones((1, _MAX_PEAK_WIDTH_CELLS)))[0]
        correlations -= np.median(correlations)
        correlations[_find_static_peak(correlations)] = 0
        return correlations * _SHIFT_WEIGHTS


def _find_static_peak(correlations: FloatArray) -> slice:
    """Return the shifts near zero, and the slopes of a peak there. Reflections and dirt on the lens cause one."""
    first = _REVERSE_CELLS - _MIN_SHIFT_CELLS + 1
    last = _REVERSE_CELLS + _MIN_SHIFT_CELLS - 1
    while first > 0 and correlations[first - 1] < correlations[first]:
        first -= 1
    while last + 1 < len(correlations) and correlations[last + 1] < correlations[last]:
        last += 1
    return slice(first, last + 1)


def _find_best_path(scores: FloatArray) -> IntArray:
    """Return the index of a speed for each sample, which maximizes the scores less the costs of changing speed."""
    positions = SPEED_CHANGE_COST * np.arange(scores.shape[1])
    totals = scores.copy()
    for previous, current in pairwise(totals):
        from_slower = np.maximum.accumulate(previous + positions) - positions
        from_faster = np.maximum.accumulate((previous - positions)[::-1])[::-1] + positions
        current += np.maximum(np.maximum(from_slower, from_faster), previous.max() - MAX_SPEED_JUMP_COST)
    path = [totals[-1].argmax()]
    for previous in totals[-2::-1]:
        path.append((previous - np.minimum(np.abs(positions - positions[path[-1]]), MAX_SPEED_JUMP_COST)).argmax())
    return np.array(path[::-1])


def _fit_height(footage: Footage, rows: IntArray, scores: FloatArray) -> GroundSpeed:
    """Find the camera height at which the logged speed of `rows` agrees best with their `scores`."""
    speed_mps = footage.filled_speed_mps
    height_scores = np.zeros(len(HEIGHTS_M))
    for row_scores, row_speed_mps in zip(scores, speed_mps[rows], strict=True):
        height_scores += np.interp(row_speed_mps / HEIGHTS_M, SPEEDS_PER_S, row_scores, 0, 0) / len(rows)
    height_m = float(HEIGHTS_M[height_scores.argmax()])
    return GroundSpeed(speed_mps / height_m, float(height_scores.max()), height_m)
