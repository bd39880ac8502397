"""Finds the parts of the frame that move with the camera: the car's hood, and black margins at the sides."""

from typing import NamedTuple

import cv2
import numpy as np

from steerclone.core.arrays import BoolArray, FloatArray, Image

MIN_EDGE_COHERENCE = 0.8  #: the length of a pixel's mean gradient, over the mean length of its gradients
MIN_EDGE_CONTRAST = 1.5  #: gray levels per pixel, so that vignetting is not an edge
MIN_HOOD_WIDTH_FRACTION = 0.2
MAX_HOOD_HEIGHT_FRACTION = 0.4
MAX_MARGIN_STD_RATIO = 0.4  #: of a margin's variation over time, to that of the frame's center
MAX_MARGIN_BRIGHTNESS_RATIO = 0.6
MAX_MARGIN_FRACTION = 0.3
MIN_FRAME_CHANGE = 3.0  #: mean gray levels from the previous frame. With less, the car is parked.
MIN_FRAME_COUNT = 8


class Occlusion(NamedTuple):
    """In pixels of the frames that were measured."""

    hood_row: int
    left_margin_px: int
    right_margin_px: int


def detect_occlusion(gray_frames: Image) -> Occlusion:
    """Measure (count, height, width) frames that were taken at many positions. With too few, nothing is occluded."""
    frames = gray_frames.astype(np.float32)
    # Every edge in the view of a parked car is static, so only one frame of each stop is kept.
    frames = frames[np.abs(np.diff(frames, axis=0, prepend=np.inf)).mean(axis=(1, 2)) > MIN_FRAME_CHANGE]
    if len(frames) < MIN_FRAME_COUNT:
        return Occlusion(hood_row=frames.shape[1], left_margin_px=0, right_margin_px=0)
    left_margin_px, right_margin_px = _measure_margins_px(frames)
    hood_row = _find_hood_row(frames[:, :, left_margin_px : frames.shape[2] - right_margin_px])
    return Occlusion(hood_row, left_margin_px, right_margin_px)


def _find_static_edges(frames: FloatArray) -> BoolArray:
    """Return a (height, width) mask of the edges that (count, height, width) frames all have in the same position."""
    vertical, horizontal = np.gradient(frames, axis=(1, 2))
    mean_contrast = np.hypot(vertical.mean(axis=0), horizontal.mean(axis=0))
    coherence = mean_contrast / (np.hypot(vertical, horizontal).mean(axis=0) + 1e-6)
    return (coherence > MIN_EDGE_COHERENCE) & (mean_contrast > MIN_EDGE_CONTRAST)


def _measure_margins_px(frames: FloatArray) -> tuple[int, int]:
    width = frames.shape[2]
    center = slice(width // 3, 2 * width // 3)
    brightness = frames.mean(axis=0)
    std = frames.std(axis=0)
    is_dark = brightness < MAX_MARGIN_BRIGHTNESS_RATIO * np.median(brightness[:, center], axis=1, keepdims=True)
    is_constant = std < MAX_MARGIN_STD_RATIO * np.median(std[:, center])
    is_margin = (is_dark & is_constant).mean(axis=0) > 0.25
    limit = round(MAX_MARGIN_FRACTION * width)
    left, right = (int(np.argmin(columns[:limit])) for columns in (is_margin, is_margin[::-1]))
    return left, right


def _find_hood_row(frames: FloatArray) -> int:
    """Return the top of the static edges, if they are wide enough to be a hood.

    Brightness would not do: a glossy hood reflects the scene, and varies more than asphalt does.
    """
    _, height, width = frames.shape
    first_row = round((1 - MAX_HOOD_HEIGHT_FRACTION) * height)
    is_edge = _find_static_edges(frames[:, first_row:])
    joined_edges = cv2.dilate(is_edge.astype(np.uint8), np.ones((1, 1 + 2 * (width // 40))))
    _, _, boxes, _ = cv2.connectedComponentsWithStats(joined_edges)
    # A lane line that stays in position continues toward the horizon, and so reaches the first row.
    tops = [top for _, top, box_width, _, _ in boxes[1:] if box_width > MIN_HOOD_WIDTH_FRACTION * width and top > 0]
    return first_row + int(min(tops)) if tops else height
