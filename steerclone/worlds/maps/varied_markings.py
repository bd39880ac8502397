"""The paint on and beside a wide road: lane dividers, a starting grid, and the lines that border a pit lane."""

import numpy as np

from steerclone.core.arrays import BoolArray, FloatArray
from steerclone.worlds.maps.roadside import Roadside
from steerclone.worlds.render.materials import NO_MATERIAL, Material
from steerclone.worlds.render.mesh import Mesh, build_strip

PAINT_HEIGHT_M = 0.02  # above the road, to avoid z-fighting
_WHITE_PAINT = Material.CROSSWALK
MIN_LANE_WIDTH_M = 2.7
#: By the number of painted lanes, for those that fit on the road
_LANE_COUNT_WEIGHTS = {1: 9, 2: 5, 3: 5, 4: 1, 5: 1}


def sample_lane_count(rng: np.random.Generator, width_m: float) -> int:
    lane_counts = [count for count in _LANE_COUNT_WEIGHTS if count * MIN_LANE_WIDTH_M <= width_m]
    weights = np.array([_LANE_COUNT_WEIGHTS[count] for count in lane_counts])
    return int(rng.choice(lane_counts, p=weights / weights.sum()))


def build_lane_dividers(rng: np.random.Generator, roadside: Roadside, lane_count: int) -> list[Mesh]:
    """All dividers have the paint of a center line, so that only their number shows where the road's center is."""
    period = rng.integers(2, 13)
    is_dash = np.arange(roadside.segment_count) % period < rng.integers(1, period // 2 + 1)
    width_m = rng.uniform(0.1, 0.35)
    fractions = np.linspace(-1, 1, lane_count + 1)[1:-1] * rng.uniform(0.9, 1.05)
    return [
        _build_line(roadside, fraction * roadside.half_width_m, width_m, is_dash, Material.CENTER_LINE)
        for fraction in fractions
    ]


def build_grid_marks(rng: np.random.Generator, roadside: Roadside) -> list[Mesh]:
    """Build bars across part of the road, and the staggered slots of a starting grid. Neither bounds a lane."""
    half_width_m = float(roadside.half_width_m.min())
    meshes = []
    for _ in range(3):
        is_bar = rng.random(roadside.segment_count) < 0.004
        meshes.append(_build_line(roadside, rng.uniform(-0.5, 0.5) * half_width_m, half_width_m, is_bar))
    period = 2 * rng.integers(2, 6)
    phases = np.where(roadside.sample_runs([1, 0], [1, 12], 30), np.arange(roadside.segment_count) % period, -1)
    slot_right_m = rng.uniform(0.25, 0.55) * half_width_m
    for right_m, phase in ((slot_right_m, 0), (-slot_right_m, period // 2)):
        meshes += [_build_line(roadside, right_m + side_m, 0.2, phases == phase) for side_m in (-1.2, 1.2)]
    return meshes


def build_shoulder_lines(
    rng: np.random.Generator, roadside: Roadside, side: int, shoulder_width_m: FloatArray, is_paved: BoolArray
) -> list[Mesh]:
    """Build a second edge line with hatching, and a line farther out. They make a paved shoulder resemble a lane."""
    edge_m = roadside.half_width_m
    gap_m = rng.uniform(0.6, 1.6)
    is_doubled = is_paved & (shoulder_width_m[:-1] > gap_m) & (roadside.sample_runs([1, 0], [1, 3], 40) > 0)
    is_hatched = is_doubled & (np.arange(roadside.segment_count) % 2 == 0) & (rng.random() < 0.3)
    has_outer_line = is_paved & (shoulder_width_m[:-1] > 3) & (roadside.sample_runs([1, 0], [1, 3], 40) > 0)
    outer_m = edge_m + rng.uniform(0.5, 0.95) * shoulder_width_m
    return [
        _build_line(roadside, side * (edge_m + gap_m), rng.uniform(0.12, 0.4), is_doubled, Material.EDGE_LINE),
        _build_line(roadside, side * (edge_m + gap_m / 2), gap_m, is_hatched, Material.EDGE_LINE),
        _build_line(roadside, side * outer_m, rng.uniform(0.12, 0.4), has_outer_line),
    ]


def _build_line(
    roadside: Roadside,
    right_m: FloatArray | float,
    width_m: float,
    is_painted: BoolArray,
    material: int = _WHITE_PAINT,
) -> Mesh:
    left_edge = roadside.compute_polyline(right_m - width_m / 2, PAINT_HEIGHT_M)
    right_edge = roadside.compute_polyline(right_m + width_m / 2, PAINT_HEIGHT_M)
    return build_strip(left_edge, right_edge, np.where(is_painted, material, NO_MATERIAL))
