"""The terrain around a circuit: cliffs, hills, a lake and vegetation.

Vertices are dense near the road and sparse far from it. They include the road's edges, so the two meshes meet exactly.
"""

import numpy as np
from scipy.spatial import Delaunay, cKDTree

from steerclone.core.arrays import BoolArray, FloatArray, IntArray
from steerclone.worlds.maps.circuit_layout import sample_noise_field
from steerclone.worlds.maps.roadside import SIDES, Roadside
from steerclone.worlds.render.materials import Material
from steerclone.worlds.render.mesh import UP, Mesh, Sprites, compute_face_normals

#: Rings of vertices that follow the road: (distance from its edge in meters, stride in segments).
ROADSIDE_RINGS = ((2.0, 2), (4.5, 2), (9.0, 3), (17.0, 5), (30.0, 8))
GRID_SPACING_M = 24.0  # of the vertices beyond those rings
HORIZON_RING_OFFSETS_M = (35, 100, 200, 350, 550)  # beyond the grid
HORIZON_RING_VERTEX_COUNT = 56
WATER_LEVEL_M = -0.8  # relative to the lowest point of the road
TREE_COUNT = 1100
BUSH_COUNT = 260


class Terrain:
    """A random triangulated height field that fits a `Roadside`."""

    def __init__(self, rng: np.random.Generator, roadside: Roadside) -> None:
        self._rng = rng
        self._roadside = roadside
        self._is_mountain = roadside.road.has_two_lanes
        # Edge points are ordered by side, then by segment, and are the first vertices of the terrain.
        self._profiles = [roadside.profiles[side] for side in SIDES]
        self._edge_points_m = np.concatenate(
            [roadside.compute_polyline(side * roadside.outer_offset_m)[:-1, :3] for side in SIDES]
        )
        self._edge_kd_tree = cKDTree(self._edge_points_m[:, ::2])

        points_m = np.concatenate([self._edge_points_m[:, ::2], self._sample_near_points(), self._sample_far_points()])
        self._edge_distances_m, self._nearest_edge_indices = self._edge_kd_tree.query(points_m)
        self._vertices_m = np.column_stack([points_m[:, 0], self._sample_heights_m(points_m), points_m[:, 1]])
        triangles = Delaunay(points_m).simplices
        self._corners_m = np.ascontiguousarray(self._vertices_m[triangles].T)  # (axis, corner, triangle)

        # Triangles that join the road's two edges would cover the road. They are kept only under the bridge.
        is_on_edge = triangles < len(self._edge_points_m)
        side_indices = triangles // roadside.segment_count
        spans_road = is_on_edge.all(axis=1) & (side_indices.min(axis=1) != side_indices.max(axis=1))
        is_under_bridge = roadside.is_bridge[triangles % roadside.segment_count].all(axis=1)
        self._triangles = triangles[~spans_road | is_under_bridge]

    def get_height_m(self, x_m: float, z_m: float) -> float:
        """Return the height of the terrain at a position, or 0 outside the terrain."""
        # SciPy's interpolator first calls LAPACK once for each triangle, which takes seconds on a busy machine.
        east_m = self._corners_m[0] - x_m
        north_m = self._corners_m[2] - z_m
        # Each corner's barycentric weight is proportional to the area between the position and the opposite side.
        areas = east_m[[1, 2, 0]] * north_m[[2, 0, 1]] - east_m[[2, 0, 1]] * north_m[[1, 2, 0]]
        containing_indices = np.flatnonzero((areas >= 0).all(axis=0))  # the triangles are counterclockwise
        if not len(containing_indices):
            return 0.0
        index = containing_indices[0]
        return float(np.average(self._corners_m[1, :, index], weights=areas[:, index]))

    def build_geometry(self) -> tuple[Mesh, Sprites]:
        """Return the terrain's mesh and the sprites of its trees and bushes."""
        corners_m = self._vertices_m[self._triangles]
        normals = compute_face_normals(corners_m)
        normals *= np.sign(normals[:, 1:2])
        is_steep = normals[:, 1] < (0.78 if self._is_mountain else 0.87)
        materials = self._sample_materials(corners_m, is_steep)

        # Textures are projected from above, except on cliffs, where that would stretch them.
        cliff_u_m = np.where(np.abs(normals[:, :1]) > np.abs(normals[:, 2:]), corners_m[..., 2], corners_m[..., 0])
        cliff_coordinates_m = np.dstack([cliff_u_m, corners_m[..., 1]])
        texture_coordinates_m = np.where(is_steep[:, None, None], cliff_coordinates_m, corners_m[..., ::2])
        vertex_normals = self._compute_vertex_normals(normals)
        corner_normals = np.where((materials == Material.WATER)[:, None, None], UP, vertex_normals[self._triangles])
        mesh = Mesh.from_triangles(corners_m, texture_coordinates_m, materials, UP, corner_normals)
        return mesh, self._sample_vegetation(corners_m, normals, materials)

    def _sample_materials(self, corners_m: FloatArray, is_steep: BoolArray) -> IntArray:
        centroids_m = corners_m.mean(axis=1)[:, ::2]
        is_dirt = sample_noise_field(self._rng, 90)(centroids_m) > 1.3
        is_near_road = self._edge_distances_m[self._triangles].mean(axis=1) < 7
        edge_materials = np.concatenate([profile.ground for profile in self._profiles])
        roadside_materials = edge_materials[self._nearest_edge_indices[self._triangles[:, 0]]]
        materials = np.where(is_near_road, roadside_materials, np.where(is_dirt, Material.DIRT, Material.GRASS))
        materials[is_steep] = Material.ROCK
        if not self._is_mountain:
            submerged_corner_counts = np.sum(corners_m[..., 1] <= WATER_LEVEL_M, axis=1)
            materials[(submerged_corner_counts == 2) & ~is_steep] = Material.DIRT
            materials[submerged_corner_counts == 3] = Material.WATER
        return materials

    def _compute_vertex_normals(self, face_normals: FloatArray) -> FloatArray:
        """Average the adjacent face normals, and vary their length (the brightness) to hide the texture's tiling."""
        normals = np.zeros_like(self._vertices_m)
        np.add.at(normals, self._triangles, face_normals[:, None])
        normals /= np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), 1e-9)
        brightness = 0.93 + 0.07 * sample_noise_field(self._rng, 35)(self._vertices_m[:, ::2])
        return normals * brightness.clip(0.7, 1)[:, None]

    def _sample_vegetation(self, corners_m: FloatArray, normals: FloatArray, materials: IntArray) -> Sprites:
        rng = self._rng
        corner_distances_m = self._edge_distances_m[self._triangles]
        distances_m = corner_distances_m.mean(axis=1)
        first_sides_m = corners_m[:, 1, ::2] - corners_m[:, 0, ::2]
        second_sides_m = corners_m[:, 2, ::2] - corners_m[:, 0, ::2]
        double_areas = np.abs(first_sides_m[:, 0] * second_sides_m[:, 1] - first_sides_m[:, 1] * second_sides_m[:, 0])
        is_plantable = (materials != Material.WATER) & (normals[:, 1] > 0.5) & (corner_distances_m.min(axis=1) > 1)
        weights = np.where(is_plantable, double_areas, 0.0)

        forest_density = np.exp(sample_noise_field(rng, 120)(corners_m.mean(axis=1)[:, ::2]))
        tree_weights = np.where(distances_m > 4, weights * forest_density / (1 + (distances_m / 70) ** 3), 0.0)
        probabilities = rng.dirichlet((0.6, 0.6, 0.6 if self._is_mountain else 0.1))
        tree_materials = rng.choice([Material.CONIFER, Material.BROADLEAF, Material.PALM], TREE_COUNT, p=probabilities)
        aspect_ratios = np.where(tree_materials == Material.CONIFER, 0.45, 0.72)
        trees = self._sample_sprites(corners_m, tree_weights, tree_materials, (5, 12), aspect_ratios)
        bush_weights = np.where(distances_m < 14, weights, 0.0)
        bushes = self._sample_sprites(corners_m, bush_weights, np.full(BUSH_COUNT, Material.BUSH), (0.5, 1.5), 1.7)
        return Sprites.from_groups([trees, bushes])

    def _sample_sprites(
        self,
        corners_m: FloatArray,
        triangle_weights: FloatArray,
        materials: IntArray,
        height_range_m: tuple[float, float],
        aspect_ratio: FloatArray | float,
    ) -> Sprites:
        """Put one sprite for each of `materials` at a uniform position in a triangle chosen by `triangle_weights`."""
        rng = self._rng
        sprite_count = len(materials)
        triangle_indices = rng.choice(len(triangle_weights), sprite_count, p=triangle_weights / triangle_weights.sum())
        barycentric_weights = rng.dirichlet((1, 1, 1), sprite_count)
        base_positions_m = np.einsum("nc,ncd->nd", barycentric_weights, corners_m[triangle_indices]) - (0, 0.15, 0)
        heights_m = rng.uniform(*height_range_m, sprite_count)
        return Sprites(base_positions_m, np.column_stack([aspect_ratio * heights_m, heights_m]), materials)

    def _sample_near_points(self) -> FloatArray:
        """Return the (n, 2) points of ROADSIDE_RINGS, except those that are too close to another part of the road."""
        roadside = self._roadside
        rings_m = []
        for distance_m, stride in ROADSIDE_RINGS:
            for side in SIDES:
                jitter_m = distance_m * self._rng.uniform(0, 0.25, roadside.segment_count + 1)
                ring_m = roadside.compute_polyline(side * (roadside.outer_offset_m + distance_m + jitter_m))[
                    :-1:stride, :3:2
                ]
                rings_m.append(ring_m[self._edge_kd_tree.query(ring_m)[0] > 0.9 * distance_m])
        points_m = np.concatenate(rings_m)
        centerline_distances_m, _ = cKDTree(roadside.compute_polyline(0.0)[:, :3:2]).query(points_m)
        return points_m[centerline_distances_m > roadside.outer_offset_m.max() + 1]

    def _sample_far_points(self) -> FloatArray:
        """Return the (n, 2) points of a jittered grid, and of the concentric rings beyond it."""
        radius_m = np.linalg.norm(self._edge_points_m[:, ::2], axis=1).max() + 70
        grid_m = np.mgrid[-radius_m:radius_m:GRID_SPACING_M, -radius_m:radius_m:GRID_SPACING_M].reshape(2, -1).T
        grid_m = grid_m + self._rng.uniform(-8, 8, grid_m.shape)
        grid_m = grid_m[(self._edge_kd_tree.query(grid_m)[0] > 42) & (np.linalg.norm(grid_m, axis=1) < radius_m)]
        azimuths_rad = np.linspace(0, 2 * np.pi, HORIZON_RING_VERTEX_COUNT, endpoint=False)
        rings_m = [  # the offset also serves as an arbitrary phase, which staggers the rings
            (radius_m + offset_m) * np.column_stack([np.sin(azimuths_rad + offset_m), np.cos(azimuths_rad + offset_m)])
            for offset_m in HORIZON_RING_OFFSETS_M
        ]
        return np.concatenate([grid_m, *rings_m])

    def _sample_heights_m(self, points_m: FloatArray) -> FloatArray:
        """Sum the roadside slopes and the hills, then carve a gorge under the bridge and, on low ground, a lake."""
        rng = self._rng
        roadside = self._roadside
        distances_m = self._edge_distances_m
        edge_indices = self._nearest_edge_indices
        edge_heights_m = self._edge_points_m[edge_indices, 1]
        shelf_m = np.concatenate([profile.level_width_m for profile in self._profiles])[edge_indices]
        rise_m = np.concatenate([profile.slope_height_m for profile in self._profiles])[edge_indices]
        slope_width_m = 7 if self._is_mountain else rng.uniform(10, 22)
        rise_fractions = _apply_smoothstep((distances_m - shelf_m) / slope_width_m)
        rise_fractions *= 1 + 0.22 * sample_noise_field(rng, 16)(points_m)
        hill_noise = sample_noise_field(rng, 190)(points_m) + 0.4 * sample_noise_field(rng, 70)(points_m) + 0.8
        hill_scale_m = 14 if self._is_mountain else rng.uniform(3, 16)
        hill_gains = _apply_smoothstep((distances_m - 12) / 90) + 2 * _apply_smoothstep((distances_m - 90) / 400)
        slope_heights_m = rise_m * rise_fractions * np.exp(-distances_m / 120)
        heights_m = edge_heights_m + slope_heights_m + hill_scale_m * hill_gains * hill_noise

        bridge_segments = np.flatnonzero(roadside.is_bridge)
        segment_indices = edge_indices % roadside.segment_count
        segments_into_bridge = np.minimum(segment_indices - bridge_segments[0], bridge_segments[-1] - segment_indices)
        gorge_weights = _apply_smoothstep(segments_into_bridge / 5) * (1 - _apply_smoothstep((distances_m - 40) / 80))
        if self._is_mountain:
            return heights_m + gorge_weights * (edge_heights_m - 18 - heights_m)
        total_turn_rad = np.sum((np.diff(roadside.road.heading_rad) + np.pi) % (2 * np.pi) - np.pi)
        is_inside_loop = (edge_indices >= roadside.segment_count) == (total_turn_rad > 0)
        past_shore_m = distances_m - 5 - 16 * sample_noise_field(rng, 200)(points_m).clip(0, 2)
        lake_weights = np.maximum(gorge_weights, np.where(is_inside_loop, _apply_smoothstep(past_shore_m / 7), 0.0))
        return np.maximum(heights_m + lake_weights * (WATER_LEVEL_M - 2 - heights_m), WATER_LEVEL_M)


def _apply_smoothstep(values: FloatArray) -> FloatArray:
    values = values.clip(0, 1)
    return values * values * (3 - 2 * values)
