"""The mesh of a circuit's road: its surface, markings, curbs, barriers and bridge."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d, maximum_filter1d

from steerclone.core import geometry
from steerclone.core.arrays import BoolArray, FloatArray, IntArray
from steerclone.worlds.maps.circuit_layout import SAMPLES_PER_SEGMENT
from steerclone.worlds.maps.road import Road
from steerclone.worlds.render.materials import NO_MATERIAL, Material
from steerclone.worlds.render.mesh import Mesh, Sprites, build_strip

SIDES = (-1, 1)  # left and right
NO_BARRIER = -1  # in `RoadsideProfile.barrier`
_BRIDGE_MARGIN_SEGMENTS = 40  # from the start line
#: (painted segments, period) of the center line. Repeated entries are more likely.
_DASH_PATTERNS = ((1, 2), (1, 2), (1, 2), (2, 3), (2, 4), (1, 3), (1, 1))
_DIVIDER_HALF_WIDTH_M = 0.08
_DIVIDER_HEIGHT_M = 0.015  # above the road, to avoid z-fighting
_WALL_THICKNESS_M = 0.35
_RAIL_POST_SIZE_M = (0.3, 0.7)


@dataclass(frozen=True)
class RoadsideProfile:
    """One side of the road. Each array has a value for each segment, and the integer arrays hold materials."""

    edge_line: IntArray  #: NO_MATERIAL extends the road surface, here and in `shoulder` and `curb`
    shoulder: IntArray
    curb: IntArray
    barrier: IntArray
    ground: IntArray
    level_width_m: FloatArray  #: width of the level ground before the slope
    slope_height_m: FloatArray  #: height of the slope, negative for a drop


class Roadside:
    """The random layout of both sides of a road, and of its bridge."""

    def __init__(self, rng: np.random.Generator, road: Road) -> None:
        self.road = road
        self._rng = rng
        # The first index is repeated at the end, to close the loop.
        self._sample_indices = np.arange(0, len(road.x_m) + 1, SAMPLES_PER_SEGMENT) % len(road.x_m)
        self.segment_count = len(self._sample_indices) - 1
        heading_changes_rad = geometry.wrap_angle(np.diff(road.heading_rad[self._sample_indices]))
        self._curvature_per_m = heading_changes_rad / (SAMPLES_PER_SEGMENT * road.sample_spacing_m)
        self.half_width_m = road.half_width_m[self._sample_indices]  #: at each segment boundary
        self.outer_offset_m = self.half_width_m + road.verge_m  #: from the centerline to the outer edge of the verge
        self.is_bridge = self._sample_bridge_mask()
        self.profiles = {side: self._sample_profile() for side in SIDES}

    def compute_polyline(self, right_m: FloatArray | float, up_m: float = 0.0) -> FloatArray:
        """Return a vertex (east, up, north, u, v) for each segment boundary, offset from the centerline."""
        road = self.road
        indices = self._sample_indices
        heading_rad = road.heading_rad[indices]
        return np.column_stack(
            [
                road.x_m[indices] + right_m * np.cos(heading_rad),
                road.height_m[indices] + right_m * road.bank[indices] + up_m,
                road.z_m[indices] - right_m * np.sin(heading_rad),
                np.broadcast_to(right_m + up_m, len(indices)),
                np.linspace(0, road.length_m, len(indices)),
            ]
        )

    def build_geometry(self) -> tuple[Mesh, Sprites]:
        """Return the road's mesh and the sprites of its posts."""
        rng = self._rng
        road = self.road
        has_deck = rng.random() < (0.3 if road.has_two_lanes else 0.7)
        surface_materials = np.where(self.is_bridge & has_deck, Material.DECK, Material.ROAD)
        half_width_m = self.half_width_m
        edge_line_width_m = rng.uniform(0.1, 0.22)
        meshes = []
        center_line_half_width_m = 0.0
        if road.has_two_lanes:
            center_line_half_width_m = rng.uniform(0.06, 0.1)
            meshes.append(self._build_center_line(center_line_half_width_m, surface_materials))
        elif road.lane_count > 2:
            for lane_index in range(1, road.lane_count):
                meshes.append(self._build_lane_divider(half_width_m * (2 * lane_index / road.lane_count - 1)))

        shoulder_width_m = road.verge_m * rng.uniform(0.35, 0.65)
        boundary_offsets_m = (
            center_line_half_width_m,
            half_width_m - edge_line_width_m,
            half_width_m,
            half_width_m + shoulder_width_m,
            self.outer_offset_m,
        )
        posts = []
        for side, profile in self.profiles.items():
            boundaries = [self.compute_polyline(side * offset_m) for offset_m in boundary_offsets_m]
            strip_materials = (surface_materials, profile.edge_line, profile.shoulder, profile.curb)
            for (inner, outer), materials in zip(itertools.pairwise(boundaries), strip_materials, strict=True):
                meshes.append(
                    build_strip(inner, outer, np.where(materials == NO_MATERIAL, surface_materials, materials))
                )
            meshes += self._build_barriers(side, profile.barrier)
            has_marker_post = (profile.barrier == Material.POST) & (np.arange(self.segment_count) % 2 == 0)
            posts.append(self._build_posts(side, has_marker_post, (0.55, rng.uniform(1, 2.6))))
            posts.append(self._build_posts(side, profile.barrier == Material.RAIL, _RAIL_POST_SIZE_M))
        return Mesh.from_meshes(meshes), Sprites.from_groups(posts)

    def _build_center_line(self, half_width_m: float, gap_materials: IntArray) -> Mesh:
        dash_length, period = _DASH_PATTERNS[self._rng.integers(len(_DASH_PATTERNS))]
        materials = np.where(np.arange(self.segment_count) % period < dash_length, Material.CENTER_LINE, gap_materials)
        return build_strip(self.compute_polyline(-half_width_m), self.compute_polyline(half_width_m), materials)

    def _build_lane_divider(self, right_m: FloatArray) -> Mesh:
        left_edge = self.compute_polyline(right_m - _DIVIDER_HALF_WIDTH_M, _DIVIDER_HEIGHT_M)
        right_edge = self.compute_polyline(right_m + _DIVIDER_HALF_WIDTH_M, _DIVIDER_HEIGHT_M)
        materials = np.where(np.arange(self.segment_count) % 4 < 2, Material.CROSSWALK, NO_MATERIAL)
        return build_strip(left_edge, right_edge, materials)

    def _build_posts(self, side: int, has_post: BoolArray, size_m: tuple[float, float]) -> Sprites:
        base_positions_m = self.compute_polyline(side * (self.outer_offset_m + 0.3), -0.05)[:-1, :3][has_post]
        post_count = len(base_positions_m)
        return Sprites(base_positions_m, np.tile(size_m, (post_count, 1)), np.full(post_count, Material.POST))

    def _build_barriers(self, side: int, barrier: IntArray) -> list[Mesh]:
        """Build the inner, top and outer faces of the walls, and both faces of the guardrails."""
        inner_m = side * self.outer_offset_m
        outer_m = side * (self.outer_offset_m + _WALL_THICKNESS_M)
        wall_height_m = self._rng.uniform(0.55, 1.0)
        outward = (self.compute_polyline(outer_m) - self.compute_polyline(inner_m))[:-1, :3]
        wall_materials = np.where(barrier == Material.WALL, Material.WALL, NO_MATERIAL)
        rail_materials = np.where(barrier == Material.RAIL, Material.RAIL, NO_MATERIAL)
        inner_top = self.compute_polyline(inner_m, wall_height_m)
        outer_top = self.compute_polyline(outer_m, wall_height_m)
        rail_bottom = self.compute_polyline(inner_m, 0.42)
        rail_top = self.compute_polyline(inner_m, 0.72)
        return [
            build_strip(self.compute_polyline(inner_m), inner_top, wall_materials, -outward),
            build_strip(inner_top, outer_top, wall_materials),
            build_strip(outer_top, self.compute_polyline(outer_m, -1.2), wall_materials, outward),
            build_strip(rail_bottom, rail_top, rail_materials, -outward),
            build_strip(rail_bottom, rail_top, rail_materials, outward),
        ]

    def _sample_bridge_mask(self) -> BoolArray:
        """Put a bridge of random length on the straightest segments that are not near the start line."""
        length = int(self._rng.integers(14, 24) if self.road.has_two_lanes else self._rng.integers(22, 40))
        window_curvatures = np.convolve(np.abs(self._curvature_per_m), np.ones(length), "valid")
        start = _BRIDGE_MARGIN_SEGMENTS + window_curvatures[_BRIDGE_MARGIN_SEGMENTS:-_BRIDGE_MARGIN_SEGMENTS].argmin()
        is_bridge = np.zeros(self.segment_count, bool)
        is_bridge[start : start + length] = True
        return is_bridge

    def sample_runs(self, values: Sequence[float], weights: Sequence[float], mean_length: int = 25) -> NDArray[Any]:
        """Return one of `values` for each segment, in runs of `mean_length` segments on average."""
        run_indices = np.cumsum(self._rng.random(self.segment_count) < 1 / mean_length)
        return self._rng.choice(values, run_indices[-1] + 1, p=np.divide(weights, sum(weights)))[run_indices]

    def _sample_profile(self) -> RoadsideProfile:
        rng = self._rng
        is_mountain = self.road.has_two_lanes
        ground = self.sample_runs([Material.GRASS, Material.DIRT], [4 if is_mountain else 2, 1])
        edge_line = self.sample_runs([Material.EDGE_LINE, NO_MATERIAL], [12 if is_mountain else 5, 1], 60)
        is_unpaved = self.sample_runs([1, 0], [4, 1] if is_mountain else [1, 4], 35) > 0
        shoulder = np.where(is_unpaved, ground, Material.SHOULDER)
        curb = np.where(is_unpaved, ground, Material.CURB)
        if is_mountain:
            slope_height_m = self.sample_runs([22.0, 9.0, 0.0, -14.0], [3, 1.5, 2, 2.5], 18)
        else:
            is_curved = np.abs(self._curvature_per_m) > rng.uniform(0.012, 0.025)
            is_striped = maximum_filter1d(is_curved, 9, mode="wrap") & ~is_unpaved
            curb[is_striped] = Material.STRIPES
            if rng.random() < 0.6:
                shoulder[is_striped] = Material.STRIPES
            if rng.random() < 0.7:
                edge_line[is_unpaved] = NO_MATERIAL
            slope_height_m = self.sample_runs([16.0, 6.0, 1.5, 0.0, -3.0], [1.2, 1.2, 1.5, 3, 2])

        barrier_weights = [12, 0.5, 1, 3] if is_mountain else [12, 1.5, 1, 0.7]
        barrier = self.sample_runs([NO_BARRIER, Material.WALL, Material.RAIL, Material.POST], barrier_weights, 14)
        barrier[self.is_bridge] = Material.WALL if rng.random() < 0.8 else Material.RAIL
        shoulder[self.is_bridge] = NO_MATERIAL
        curb[self.is_bridge] = NO_MATERIAL
        edge_line[self.is_bridge] = Material.EDGE_LINE if is_mountain else NO_MATERIAL
        level_width_m = self.sample_runs([0.5, 2.0, 6.0], [2, 2, 1] if is_mountain else [1, 2, 4], 15)
        level_width_m = gaussian_filter1d(level_width_m, 2.0, mode="wrap")
        slope_height_m = gaussian_filter1d(slope_height_m, 2.0, mode="wrap")
        return RoadsideProfile(edge_line, shoulder, curb, barrier, ground, level_width_m, slope_height_m)
