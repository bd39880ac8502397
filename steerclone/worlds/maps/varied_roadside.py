"""The mesh of a race track or an unmarked road. Its verge is wide, and holds shoulders, run-off areas and barriers."""

import itertools
from dataclasses import replace

import numpy as np
from scipy.ndimage import gaussian_filter, gaussian_filter1d, maximum_filter1d

from steerclone.core.arrays import FloatArray, IntArray
from steerclone.worlds.maps import varied_markings
from steerclone.worlds.maps.road import Road
from steerclone.worlds.maps.roadside import SIDES, Roadside
from steerclone.worlds.render.materials import FACADE_COUNT, NO_MATERIAL, PAINT_COUNT, Material
from steerclone.worlds.render.mesh import Mesh, Sprites, build_strip

SURFACE_STRIP_COUNT = 12  # across the road. Their shading varies, as rubber and wear vary it.
_UNPAVED_MATERIALS = (Material.GRASS, Material.DIRT, Material.ROCK)
_PAVED_MATERIALS = (Material.ROAD, Material.SHOULDER, Material.SIDEWALK, Material.CURB)
_LOW_BARRIERS = (Material.WALL, Material.RAIL, Material.STRIPES, *(Material.PAINT_0 + np.arange(PAINT_COUNT))[:2])
_HIGH_BARRIERS = (Material.WALL, Material.ROCK, Material.PAINT_0 + 2, *(Material.FACADE_0 + np.arange(FACADE_COUNT)))


class VariedRoadside(Roadside):
    """The road is always distinguishable from what lies beside it: by its lines, or else by its material."""

    def __init__(self, rng: np.random.Generator, road: Road, *, is_marked: bool) -> None:
        super().__init__(rng, road)
        self._is_marked = is_marked
        self._lane_count = varied_markings.sample_lane_count(rng, 2 * float(self.half_width_m.min()))
        self._barrier_distances_m: dict[int, FloatArray] = {}  # from the edge of the road, by side

    @property
    def has_center_line(self) -> bool:
        """Whether a lane divider runs along the center, so that the car must keep right of it."""
        return self._lane_count % 2 == 0

    def get_barrier_distance_m(self, station_m: float, side: int) -> float:
        """Return the width of the open ground beside the road, after `build_geometry`."""
        return float(self._barrier_distances_m[side][round(station_m / self.road.length_m * self.segment_count)])

    def build_geometry(self) -> tuple[Mesh, Sprites]:
        meshes = [*self._build_surface(), *varied_markings.build_lane_dividers(self._rng, self, self._lane_count)]
        if self._is_marked:
            meshes += varied_markings.build_grid_marks(self._rng, self)
        posts = []
        for side in SIDES:
            meshes += self._build_verge(side)
            has_post = (self.profiles[side].barrier == Material.POST) & (np.arange(self.segment_count) % 3 == 0)
            posts.append(self._build_posts(side, has_post, (0.55, self._rng.uniform(1, 4))))
        meshes += self._build_roofs()
        return Mesh.from_meshes(meshes), Sprites.from_groups(posts)

    def _build_surface(self) -> list[Mesh]:
        rng = self._rng
        materials = self.sample_runs([Material.ROAD, Material.DECK], [12, 1], 40)
        noise = rng.normal(size=(SURFACE_STRIP_COUNT + 1, self.segment_count + 1))
        noise = gaussian_filter(noise, (rng.uniform(0.4, 1.2), rng.uniform(3, 25)), mode="wrap")
        wheel_tracks = rng.uniform(0, 0.6) * rng.random() * rng.random((len(noise), 1))
        wheel_tracks = (wheel_tracks + wheel_tracks[::-1]) / 2
        shading = np.clip(1 - rng.uniform(0, 0.3) * noise / noise.std() - wheel_tracks, 0.35, 1)
        edges = [self.compute_polyline(fraction * self.half_width_m) for fraction in np.linspace(-1, 1, len(noise))]
        meshes = []
        for index, (left_edge, right_edge) in enumerate(itertools.pairwise(edges)):
            mesh = build_strip(left_edge, right_edge, materials)
            u_m, v_m = np.moveaxis(mesh.texture_coordinates_m, -1, 0)
            vertex_indices = np.rint(v_m / self.road.length_m * self.segment_count).astype(int)
            is_right_edge = np.isclose(u_m, right_edge[vertex_indices, 3])
            gains = shading[index + is_right_edge, vertex_indices, None]
            meshes.append(replace(mesh, normals=gains * mesh.normals))
        return [self._stretch_texture(Mesh.from_meshes(meshes))]

    def _stretch_texture(self, mesh: Mesh) -> Mesh:
        """Stretch the texture along the road by a random factor, which gives streaks."""
        scale = np.array([1, self._rng.choice([1, 0.3, 0.1])])
        return replace(mesh, texture_coordinates_m=mesh.texture_coordinates_m * scale)

    def _build_verge(self, side: int) -> list[Mesh]:
        """Build, from the road outward: an edge line, a curb, a shoulder, a run-off area, a barrier and the ground."""
        rng = self._rng
        verge_m = self.road.verge_m
        barrier_distance_m = self._sample_widths_m(
            np.minimum([0.5, 3.0, 6.0, 13.0], 0.95 * verge_m).tolist(), [1, 2.5, 2, 3]
        )
        self._barrier_distances_m[side] = barrier_distance_m
        line_width_m = rng.uniform(0.1, 0.5)
        curb_width_m = np.minimum(line_width_m + rng.uniform(0.4, 1.5), barrier_distance_m)
        shoulder_width_m = self._sample_widths_m([1.5, 3.0, 6.0, 13.0], [2, 2, 1, 2])
        shoulder_width_m = np.clip(shoulder_width_m, curb_width_m, barrier_distance_m)

        has_line = self.sample_runs([1, 0], [5, 1] if self._is_marked else [0, 1], 80) > 0
        # Beside an edge line, the shoulder may have the road's own surface, as a pit lane has.
        # With lane dividers alone, it may still be as dark as the road.
        unlined_paving = Material.SHOULDER if self._lane_count > 1 else Material.SIDEWALK
        paved = np.where(has_line, self.sample_runs(_PAVED_MATERIALS, [7, 4, 1, 1]), unlined_paving)
        is_paved = self.sample_runs([1, 0], [2, 1] if self._is_marked else [1, 3], 35) > 0
        shoulder = np.where(is_paved, paved, self.sample_runs(_UNPAVED_MATERIALS, [5, 3, 1], 35))
        is_curved = maximum_filter1d(np.abs(self._curvature_per_m) > rng.uniform(0.01, 0.05), 9, mode="wrap")
        has_stripes = is_curved & self._is_marked & (self.sample_runs([1, 0], [2, 1]) > 0)
        curb = np.where(has_stripes, Material.STRIPES, shoulder)
        run_off = self.sample_runs([*_UNPAVED_MATERIALS, Material.SHOULDER], [5, 3, 0.5, 2 * self._is_marked])

        distances_m = (0.0, line_width_m, curb_width_m, shoulder_width_m, barrier_distance_m, verge_m)
        boundaries = [self.compute_polyline(side * (self.half_width_m + distance_m)) for distance_m in distances_m]
        # Where a pit lane joins the road, the edge line is dashed.
        period = rng.integers(2, 6)
        is_gap = (self.sample_runs([1, 0], [1, 4]) > 0) & (np.arange(self.segment_count) % period >= period // 2)
        materials = (
            np.where(has_line & ~is_gap, Material.EDGE_LINE, curb),
            curb,
            shoulder,
            run_off,
            self.profiles[side].ground,
        )
        line_mesh, curb_mesh, shoulder_mesh, *outer_meshes = [
            build_strip(inner, outer, strip_materials)
            for (inner, outer), strip_materials in zip(itertools.pairwise(boundaries), materials, strict=True)
        ]
        meshes = [line_mesh, curb_mesh, self._stretch_texture(shoulder_mesh), *outer_meshes]
        meshes += varied_markings.build_shoulder_lines(rng, self, side, shoulder_width_m, is_paved & has_line)
        return [*meshes, *self._build_walls(side, self.half_width_m + barrier_distance_m)]

    def _build_roofs(self) -> list[Mesh]:
        """Build the undersides of footbridges and tunnels, which shade the whole road."""
        height_m = self._rng.uniform(4.5, 8)
        left_edge, right_edge = (self.compute_polyline(side * self.outer_offset_m, height_m) for side in SIDES)
        is_covered = self.sample_runs([1, 0], [1, 40], 2) | self.sample_runs([1, 0], [1, 40], 20)
        return [build_strip(left_edge, right_edge, np.where(is_covered, Material.WALL, NO_MATERIAL), (0, -1, 0))]

    def _build_walls(self, side: int, offset_m: FloatArray) -> list[Mesh]:
        rng = self._rng
        base = self.compute_polyline(side * offset_m)
        outward = (self.compute_polyline(side * (offset_m + 1)) - base)[:-1, :3]
        low_materials = self._sample_barriers(_LOW_BARRIERS, rng.uniform(0.1, 0.95))
        high_materials = self._sample_barriers(_HIGH_BARRIERS, rng.uniform(0.0, 0.7) ** 2)
        meshes = []
        for materials, height_m in ((low_materials, rng.uniform(0.4, 1.4)), (high_materials, rng.uniform(2, 9))):
            top = self.compute_polyline(side * offset_m, height_m)
            meshes += [build_strip(base, top, materials, facing * outward) for facing in SIDES]
        return meshes

    def _sample_barriers(self, materials: tuple[int, ...], coverage: float) -> IntArray:
        weights = [len(materials) * (1 - coverage), *[coverage] * len(materials)]
        return self.sample_runs([NO_MATERIAL, *materials], weights, 30)

    def _sample_widths_m(self, widths_m: list[float], weights: list[float]) -> FloatArray:
        """Return a width for each segment boundary, which tapers between runs of `widths_m`."""
        runs_m = gaussian_filter1d(self.sample_runs(widths_m, weights, 35), 4.0, mode="wrap")
        return np.append(runs_m, runs_m[0])
