"""Checks that need no camera geometry: frames that do not show the track, and a car that is stuck."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd

from steerclone.core.arrays import BoolArray, FloatArray, Image, IntArray
from steerclone.datasets.audit.issues import AuditIssue, FrameGetter, IssueType, find_mask_segments, split_runs
from steerclone.datasets.recording import CENTER_CAMERA, Recording

SAMPLE_STEP_S = 0.25
THUMBNAIL_SIZE = (40, 30)  #: (width, height)

# In forward motion, the bottom of the frame moves down relative to its top.
MIN_EXPANSION_PX = 0.05  #: of a thumbnail, from one row to the next
DRIVING_WINDOW_SAMPLES = 15
MIN_DRIVING_FRACTION = 0.7  #: of the samples in a window, that expand
MIN_REFERENCE_COUNT = 60  #: samples of driving
MAX_REFERENCE_COUNT = 2000
NEIGHBOR_RANK = 10  #: the nearer references are typically adjacent in time
MIN_NOVELTY_RATIO = 2.4  #: of a sample's distance from the references, to the median of that of the references
MIN_NOVELTY = 0.3  #: the same distance. It applies if the references are almost identical.
NO_TRACK_TRANSITION_COST = 6.0  #: in samples
NO_TRACK_MISMATCH_COST = 0.5

STUCK_GAP_SAMPLES = 2  #: between the two frames that are compared
STUCK_CHANGE_RATIO = 0.15  #: to the upper quartile of the change between such frames
STUCK_CHANGE_RANGE = (0.02, 0.08)  #: limits of the threshold, in standard deviations of a frame's pixels
MIN_THROTTLE = 0.1
MIN_STUCK_S = 1.5  #: a car that accelerates from rest is stationary for less

_BAND_COUNT = 6
_CHUNK_SIZE = 1000  # samples, which bounds the memory of the intermediate arrays
#: From log RGB to brightness and two chroma features
_COLOR_TRANSFORM = np.array([[1 / 3, 2, 0], [1 / 3, -2, -2], [1 / 3, 0, 2]], np.float32)


class SceneSamples(NamedTuple):
    """Measurements of evenly spaced rows. Each array has one element for each sample."""

    rows: IntArray
    descriptors: FloatArray  #: color statistics of horizontal bands, which change little with yaw
    is_driving: BoolArray  #: this sample and most of its neighbors show forward motion
    grays: Image  #: thumbnails

    @property
    def has_reference(self) -> bool:
        """Whether there is enough driving to define what the track looks like."""
        return bool(self.is_driving.sum() >= MIN_REFERENCE_COUNT)


def sample_scene(recording: Recording, get_frame: FrameGetter, max_sample_count: int | None = None) -> SceneSamples:
    """Measure a row every SAMPLE_STEP_S, or fewer if that would exceed `max_sample_count`."""
    is_usable = recording.get_image_mask()[:, CENTER_CAMERA] & ~recording.table["excluded"].to_numpy()
    rows = np.flatnonzero(is_usable[:-1] & is_usable[1:])
    row_stride = max(round(SAMPLE_STEP_S / max(float(np.median(recording.row_durations_s)), 1e-3)), 1)
    if max_sample_count:
        row_stride = max(row_stride, math.ceil(len(rows) / max_sample_count))
    rows = rows[::row_stride]

    optical_flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    optical_flow.setFinestScale(0)
    optical_flow.setPatchStride(6)
    optical_flow.setGradientDescentIterations(6)
    width, height = THUMBNAIL_SIZE
    edge_height = 2 * height // 5
    grays = np.zeros((len(rows), height, width), np.uint8)
    descriptors = np.zeros((len(rows), _BAND_COUNT * 6))
    expansions_px = np.zeros(len(rows))
    for index, row in enumerate(rows.tolist()):
        thumbnail = _make_thumbnail(get_frame(row, CENTER_CAMERA))
        descriptors[index] = _compute_descriptor(thumbnail)
        grays[index] = cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY)
        next_gray = cv2.cvtColor(_make_thumbnail(get_frame(row + 1, CENTER_CAMERA)), cv2.COLOR_RGB2GRAY)
        flow_px = optical_flow.calc(grays[index], next_gray, None)
        expansions_px[index] = cv2.mean(flow_px[-edge_height:])[1] - cv2.mean(flow_px[:edge_height])[1]
    is_expanding = expansions_px > MIN_EXPANSION_PX
    fractions = pd.Series(is_expanding).rolling(DRIVING_WINDOW_SAMPLES, min_periods=1, center=True).mean().to_numpy()
    return SceneSamples(rows, descriptors, is_expanding & (fractions >= MIN_DRIVING_FRACTION), grays)


def find_no_track_segments(samples: SceneSamples) -> Iterator[AuditIssue]:
    """Yield the segments that show no forward motion, and resemble no frame that does.

    The references are chosen by their motion, not by their frequency. So a tunnel or a second track is not flagged,
    and a ceiling is flagged even if it fills most of the recording.
    """
    if not samples.has_reference:
        return
    references = samples.descriptors[samples.is_driving]
    references = references[:: math.ceil(len(references) / MAX_REFERENCE_COUNT)]
    threshold = max(MIN_NOVELTY_RATIO * float(np.median(_compute_novelty(references, references))), MIN_NOVELTY)
    is_novel = ~samples.is_driving
    is_novel[~samples.is_driving] = _compute_novelty(samples.descriptors[~samples.is_driving], references) > threshold
    for segment in find_mask_segments(is_novel, NO_TRACK_TRANSITION_COST, NO_TRACK_MISMATCH_COST):
        first_row = samples.rows[segment.start]
        yield AuditIssue(IssueType.NO_TRACK, np.arange(first_row, samples.rows[segment.stop - 1] + 2))


def find_stuck_segments(recording: Recording, samples: SceneSamples) -> Iterator[AuditIssue]:
    """Yield the segments in which the images do not change, although the throttle is applied."""
    if len(samples.rows) <= STUCK_GAP_SAMPLES:
        return
    pairs = zip(samples.grays, samples.grays[STUCK_GAP_SAMPLES:], strict=False)
    changes = np.array([np.abs(_standardize(first) - _standardize(second)).mean() for first, second in pairs])
    is_static = changes < np.clip(STUCK_CHANGE_RATIO * np.quantile(changes, 0.75), *STUCK_CHANGE_RANGE)

    is_stuck = np.zeros(len(recording.table), bool)
    for index in np.flatnonzero(is_static):
        is_stuck[samples.rows[index] : samples.rows[index + STUCK_GAP_SAMPLES] + 1] = True
    # Some cars drive forward on negative throttle.
    is_stuck &= np.abs(recording.get_column("throttle")) > MIN_THROTTLE
    is_stuck &= ~(recording.get_column("brake") > 0)
    is_stuck &= ~(recording.get_column("speed") > recording.moving_threshold_mph)  # an empty road changes little
    for rows in split_runs(np.flatnonzero(is_stuck)):
        if recording.row_durations_s[rows].sum() >= MIN_STUCK_S:
            yield AuditIssue(IssueType.STUCK, rows)


def _make_thumbnail(frame: Image) -> Image:
    """Reduce in two steps, because area interpolation is fast only for a factor of 2."""
    width, height = THUMBNAIL_SIZE
    enlarged = cv2.resize(frame, (4 * width, 4 * height)) if frame.shape[1] > 2 * width else frame
    halved = cv2.resize(enlarged, (2 * width, 2 * height), interpolation=cv2.INTER_AREA)
    return cv2.resize(halved, THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)


def _compute_descriptor(thumbnail: Image) -> FloatArray:
    features = cv2.transform(np.log(thumbnail + np.float32(16)), _COLOR_TRANSFORM.T)  # the offset limits dark noise
    return np.ravel([cv2.meanStdDev(band) for band in features.reshape(_BAND_COUNT, 1, -1, 3)])


def _compute_novelty(descriptors: FloatArray, references: FloatArray) -> FloatArray:
    """Return the distance of each descriptor from its NEIGHBOR_RANK-th nearest reference."""
    squared_distances = np.zeros(len(descriptors))
    for start in range(0, len(descriptors), _CHUNK_SIZE):
        chunk = descriptors[start : start + _CHUNK_SIZE]
        matrix = (chunk**2).sum(axis=1)[:, None] + (references**2).sum(axis=1) - 2 * chunk @ references.T
        squared_distances[start : start + _CHUNK_SIZE] = np.partition(matrix, NEIGHBOR_RANK)[:, NEIGHBOR_RANK]
    return np.sqrt(squared_distances.clip(0))


def _standardize(gray: Image) -> FloatArray:
    """Remove the effect of automatic exposure."""
    mean, std = np.ravel(cv2.meanStdDev(gray))
    return (gray - mean) / (std + 2)  # the offset limits the noise of a uniform frame
