"""Renders camera frames of a scene, with ground-truth segmentation, depth and optical flow."""

import functools
import math
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.spatial import cKDTree

from steerclone.core.arrays import BoolArray, FloatArray, Image, IntArray, RecordArray
from steerclone.core.camera import UNITY_CAMERA
from steerclone.core.geometry import FRAME_HEIGHT, FRAME_SHAPE, FRAME_WIDTH, HOOD_ROW
from steerclone.core.hood import draw_hood, get_hood_mask
from steerclone.core.semantics import SemanticClass
from steerclone.worlds.render import raster, textures
from steerclone.worlds.render.appearance import Appearance, compute_palettes
from steerclone.worlds.render.instancing import Sun, build_shape_table, compute_model_matrix, transform_instances
from steerclone.worlds.render.materials import MATERIAL_CLASSES, Material
from steerclone.worlds.render.mesh import Mesh, Sprites, build_sky_dome, compute_face_normals
from steerclone.worlds.render.weather import Weather

#: A dynamic object: its pose, its `Shape`, its offset from `Material.PAINT_0`, and its `SemanticClass`.
INSTANCE_DTYPE = np.dtype(
    [
        ("x_m", "f8"),
        ("z_m", "f8"),
        ("height_m", "f8"),
        ("heading_rad", "f8"),
        ("grade", "f8"),
        ("shape", "i8"),
        ("paint", "i8"),
        ("class", "i8"),
    ]
)
NO_INSTANCE = -1
MAX_INSTANCE_TRIANGLES = 8000  # about sixty vehicles in view
CHUNK_SIZE_M = 24.0  # triangles in one grid cell of this size are culled together
SHADOW_RANGE_M = 40.0  # from the camera's path: the shadow map's margin, and the limit for sprites to cast shadows
SELF_SHADOW_OFFSET_M = 4  # lowers a face that is turned away from the sun into its own shadow
MIN_SUN_SINE = 0.45  # diffuse light is normalized to 1 on level ground, unless the sine of the sun's elevation is lower
RAIN_SPEED_PX_PER_S = 1700
RAIN_PERIOD_PX = 3 * FRAME_HEIGHT
RAIN_STREAK_COUNT = 900
_FLIP_VERTICAL = np.diag([1.0, -1.0, 1.0])
_COLOR_PACKING_WEIGHTS = np.array([1, 1 << 32, 1 << 16])  # RGB to the packed color of `raster`
#: The left and right planes of the view frustum, as rows that multiply (column * depth, row * depth, depth).
_FRUSTUM_PLANES = np.array([[1.0, 0, 0], [-1.0, 0, FRAME_WIDTH]])


@dataclass(frozen=True)
class Camera:
    position_m: FloatArray  #: (east, up, north)
    axes: FloatArray  #: rotation from the camera's (right, down, forward) to the world's (east, down, north)
    mount: int = 0  #: index of the car's camera, which determines where the hood is drawn

    @functools.cached_property
    def matrix(self) -> FloatArray:
        """The (3, 4) projection from (east, up, north, 1) to (column * depth, row * depth, depth)."""
        matrix = np.empty((3, 4))
        matrix[:, :3] = UNITY_CAMERA.intrinsics @ self.axes.T @ _FLIP_VERTICAL
        matrix[:, 3] = -matrix[:, :3] @ self.position_m
        return matrix


@dataclass(frozen=True)
class RenderOutput:
    """A rendered frame, and the buffers from which its ground truth is computed on demand."""

    camera: Camera
    frame: Image
    _inverse_depth: FloatArray
    _materials: IntArray
    instances: RecordArray | None = None  #: INSTANCE_DTYPE records
    #: The triangle index of each pixel, and the instance index (or NO_INSTANCE) of each triangle.
    _index_buffers: tuple[IntArray, IntArray] | None = None
    _stride: int = 1  #: between the pixels of the ground truth

    def get_ground_truth(self, previous: RenderOutput, stride: int = 1) -> tuple[IntArray, FloatArray, FloatArray]:
        """Return the segmentation, the depth, and the optical flow since `previous`, at every `stride`th pixel."""
        sampled = replace(self, _stride=stride)
        return sampled.get_classes(), sampled.get_depth_m(), sampled.compute_flow_px(previous)

    def get_classes(self) -> IntArray:
        """Return the (height, width) `SemanticClass` of each pixel."""
        return self._classes

    def get_depth_m(self) -> FloatArray:
        """Return the (height, width) depth along the optical axis: infinity for the sky, and 0 for the hood."""
        classes = self.get_classes()
        depth_m = 1 / self._subsample(self._inverse_depth)
        depth_m[classes == SemanticClass.SKY] = np.inf
        depth_m[classes == SemanticClass.HOOD] = 0
        return depth_m

    def compute_flow_px(self, previous: RenderOutput) -> FloatArray:
        """Return (height, width, 2): how far right and down each pixel's surface point has moved since `previous`."""
        rows, columns = np.mgrid[: FRAME_HEIGHT : self._stride, : FRAME_WIDTH : self._stride].astype(np.float32)
        inverse_depth = np.where(self.get_classes() == SemanticClass.SKY, 0, self._subsample(self._inverse_depth))
        image_to_world = np.linalg.inv(np.vstack([self.camera.matrix, [0, 0, 0, 1]]))
        points = np.dstack([columns, rows, np.ones_like(rows), inverse_depth])
        previous_points = cv2.transform(points, previous.camera.matrix @ image_to_world)
        if self.instances is not None and previous.instances is not None:
            instance_map = self._instance_map
            for index in map(int, np.unique(instance_map[instance_map != NO_INSTANCE])):
                world_to_model = np.linalg.inv(compute_model_matrix(self.instances[index]))
                inverse_motion = compute_model_matrix(previous.instances[index]) @ world_to_model
                mask = instance_map == index
                previous_points[mask] = points[mask] @ (previous.camera.matrix @ inverse_motion @ image_to_world).T
        flow_px = np.dstack([columns, rows]) - previous_points[..., :2] / np.maximum(previous_points[..., 2:], 1e-3)
        flow_px[self.get_classes() == SemanticClass.HOOD] = 0
        return flow_px

    @functools.cached_property
    def _classes(self) -> IntArray:
        classes = MATERIAL_CLASSES[self._subsample(self._materials)]
        if self.instances is not None:
            is_instance = self._instance_map != NO_INSTANCE
            classes[is_instance] = self.instances["class"][self._instance_map[is_instance]]
        hood_mask = np.pad(get_hood_mask(self.camera.mount), ((HOOD_ROW, 0), (0, 0)))
        classes[self._subsample(hood_mask) > 0] = SemanticClass.HOOD
        return classes

    @functools.cached_property
    def _instance_map(self) -> IntArray:
        """The (height, width) instance index of each pixel, or NO_INSTANCE."""
        assert self._index_buffers is not None
        triangle_indices, instance_indices = self._index_buffers
        # Sprites occlude instances without writing the triangle buffer, and a contact shadow counts as road.
        materials = self._subsample(self._materials)
        is_static = np.isin(MATERIAL_CLASSES, (SemanticClass.VEGETATION, SemanticClass.ROAD))[materials]
        is_static |= materials == Material.POST
        triangle_indices = self._subsample(triangle_indices.reshape(FRAME_SHAPE[:2]))
        return np.where(is_static, NO_INSTANCE, instance_indices[triangle_indices])

    def _subsample[Scalar: np.generic](self, pixel_values: NDArray[Scalar]) -> NDArray[Scalar]:
        return pixel_values[:: self._stride, :: self._stride]


class Renderer:
    """Renders a static mesh and sprites, and the instances that are passed to `render`.

    The shadow map covers the surroundings of `camera_path_m`, (n, 3) points along the camera's expected path.
    """

    def __init__(
        self, mesh: Mesh, sprites: Sprites, camera_path_m: FloatArray, appearance: Appearance, weather: Weather
    ) -> None:
        self._mesh, self._chunks = _sort_into_chunks(Mesh.from_meshes([build_sky_dome(), mesh]))
        chunk_starts = self._chunks[:, 0]
        min_corners_m = np.minimum.reduceat(self._mesh.corners_m.min(axis=1), chunk_starts)
        max_corners_m = np.maximum.reduceat(self._mesh.corners_m.max(axis=1), chunk_starts)
        self._chunk_centers_m = np.vstack([(min_corners_m + max_corners_m).T / 2, np.ones(len(chunk_starts))])
        self._chunk_radii_m = np.linalg.norm(max_corners_m - min_corners_m, axis=1) / 2

        self._corners_m = _pad_for_instances(self._mesh.corners_m.astype(np.float32))
        self._materials = _pad_for_instances(self._mesh.materials.astype(np.uint8))
        self._sprites = sprites
        self._sprite_materials = sprites.materials.astype(np.uint8)
        self._camera_path_m = camera_path_m
        self._sprite_casts_shadow = cKDTree(camera_path_m).query(sprites.base_positions_m)[0] < SHADOW_RANGE_M
        self._face_normals = compute_face_normals(self._mesh.corners_m)
        self._triangle_buffer = np.zeros(FRAME_HEIGHT * FRAME_WIDTH, np.int32)
        self._planes = np.zeros((len(self._corners_m), 9))
        self._appearance = appearance
        self.set_weather(weather)

    def set_appearance(self, appearance: Appearance) -> None:
        """Replace the colors and textures. This is fast, because the shadow map is kept."""
        self._appearance = appearance
        self._palettes = compute_palettes(appearance, self._weather).astype(np.int64) @ _COLOR_PACKING_WEIGHTS

    def set_weather(self, weather: Weather) -> None:
        """Replace the weather, and recompute the shadow map and the lighting of all static geometry."""
        self._weather = weather
        self.set_appearance(self._appearance)
        heading_rad = math.radians(weather.sun_heading_deg)
        elevation_rad = math.radians(weather.sun_elevation_deg)
        shear = np.array([math.sin(heading_rad), math.cos(heading_rad)]) / math.tan(elevation_rad)
        sun_direction = np.array([shear[0], 1, shear[1]]) * math.sin(elevation_rad)
        level_diffuse = max(sun_direction[1], MIN_SUN_SINE)
        direct = (1 - weather.ambient) * (0.1 if weather.headlight_intensity else 1.0)
        sheared_path_m = self._camera_path_m[:, ::2] - self._camera_path_m[:, 1:2] * shear
        self._sun = Sun(
            direction=sun_direction / level_diffuse,
            shear=shear,
            map_origin_m=sheared_path_m.min(axis=0) - SHADOW_RANGE_M,
            cells_per_m=float(raster.SHADOW_MAP_SIZE / (np.ptp(sheared_path_m, axis=0).max() + 2 * SHADOW_RANGE_M)),
            ambient=weather.ambient + weather.headlight_intensity / 4,
            direct=direct,
        )

        # Only faces that are turned away from the sun cast shadows, so a lit face cannot shadow itself.
        mesh = self._mesh
        casts_shadow = (self._face_normals @ sun_direction < 0) & (mesh.materials != Material.SKY)
        is_sprite_shadowed = self._update_shadow_map(mesh.corners_m[casts_shadow])

        diffuse = (mesh.normals @ sun_direction / level_diffuse).clip(0, 1)
        brightness = weather.ambient * np.linalg.norm(mesh.normals, axis=2) + direct * diffuse
        shadow_coordinates = self._to_shadow_coordinates(mesh.corners_m, raster.SHADOW_BIAS_M)
        vertex_attributes = np.dstack([mesh.texture_coordinates_m, brightness, shadow_coordinates]).astype(np.float32)
        vertex_attributes[casts_shadow, :, -1] -= SELF_SHADOW_OFFSET_M * raster.SHADOW_STEPS_PER_M
        self._vertex_attributes = _pad_for_instances(vertex_attributes)

        sprite_gains = 0.75 + 0.25 * (np.arange(len(is_sprite_shadowed)) * 0.618 % 1)  # a golden-ratio sequence
        sprite_brightness = sprite_gains * (weather.ambient + np.where(is_sprite_shadowed, 0.0, direct))
        self._sprite_attributes = np.column_stack(
            [self._sprites.base_positions_m, self._sprites.sizes_m, sprite_brightness]
        )
        self._lighting = raster.Lighting(
            ambient=float(weather.ambient),
            headlight_intensity=float(weather.headlight_intensity),
            visibility_m=float(weather.visibility_m),
            fog_color=int(np.array(weather.horizon_color, np.int64) @ _COLOR_PACKING_WEIGHTS),
        )

    def render(self, camera: Camera, time_s: float = 0.0, instances: RecordArray | None = None) -> RenderOutput:
        """Render one frame. `time_s` animates the rain, and `instances` is an array of INSTANCE_DTYPE records."""
        frustum_planes = _FRUSTUM_PLANES @ camera.matrix
        distances_inside_m = (frustum_planes @ self._chunk_centers_m).min(axis=0) / math.hypot(*frustum_planes[0, :3])
        chunks = self._chunks[distances_inside_m > -1.01 * self._chunk_radii_m]
        if instances is not None:
            instance_indices = np.full(len(self._materials), NO_INSTANCE, np.int16)
            outputs = (self._corners_m, self._vertex_attributes, self._materials, instance_indices)
            start = len(self._mesh.materials)
            end = transform_instances(instances, *build_shape_table(), camera.matrix, self._sun, start, *outputs)
            chunks = np.vstack([chunks, (start, end)])

        pixels = np.empty(len(self._triangle_buffer), np.uint32)
        depth_buffer = np.empty(len(self._triangle_buffer), np.float32)
        triangles = (self._triangle_buffer, self._planes, self._vertex_attributes, self._materials)
        sprites = (self._sprite_attributes, self._sprite_materials)
        colors = (self._palettes, self._texels, self._appearance.texture_indices)
        raster.rasterize_triangles(
            self._corners_m, chunks, camera.matrix, depth_buffer, self._triangle_buffer, self._planes
        )
        raster.shade_pixels(
            *triangles, *colors, self._appearance.texels_per_m, self._shadow_map, self._lighting, pixels
        )
        raster.draw_sprites(*sprites, *colors, camera.matrix, self._lighting, depth_buffer, pixels)

        channels = pixels.view(np.uint8).reshape(FRAME_HEIGHT, FRAME_WIDTH, 4)
        frame = cv2.cvtColor(channels, cv2.COLOR_RGBA2RGB)
        if self._weather.is_raining:
            scroll_px = int(time_s * RAIN_SPEED_PX_PER_S) % RAIN_PERIOD_PX
            cv2.add(frame, _generate_rain_overlay()[RAIN_PERIOD_PX - scroll_px :][:FRAME_HEIGHT], frame)
        hood_brightness = 0.35 + 0.65 * self._weather.horizon_color[1] / 210
        draw_hood(frame, camera.mount, hood_brightness)
        index_buffers = None if instances is None else (self._triangle_buffer.copy(), instance_indices)
        inverse_depth = depth_buffer.reshape(FRAME_SHAPE[:2])
        return RenderOutput(camera, frame, inverse_depth, channels[..., 3], instances, index_buffers)

    @property
    def _texels(self) -> IntArray:
        return self._appearance.atlas.texels.ravel()

    def _to_shadow_coordinates(self, points_m: FloatArray, bias_m: float = 0.0) -> FloatArray:
        """Convert (..., 3) world positions to the shadow map's (x, y, height)."""
        sun = self._sun
        cells = (points_m[..., ::2] - points_m[..., 1:2] * sun.shear - sun.map_origin_m) * sun.cells_per_m
        heights = (points_m[..., 1:2] + bias_m).clip(-500, 500) * raster.SHADOW_STEPS_PER_M  # fits in int16
        return np.concatenate([cells, heights], -1)

    def _update_shadow_map(self, occluder_corners_m: FloatArray) -> BoolArray:
        """Cast the shadows of these triangles and of the sprites. Return whether the triangles shadow each sprite."""
        self._shadow_map = np.full(raster.SHADOW_MAP_SIZE**2, np.iinfo(np.int16).min, np.int16)
        raster.cast_triangle_shadows(self._to_shadow_coordinates(occluder_corners_m), self._shadow_map)

        sprites = self._sprites
        top_positions_m = sprites.base_positions_m + sprites.sizes_m[:, 1:] * (0, 1, 0)
        x, y, heights = self._to_shadow_coordinates((sprites.base_positions_m + top_positions_m) / 2).T
        rows, columns = np.clip([y, x], 0, raster.SHADOW_MAP_SIZE - 1).astype(int)
        is_sprite_shadowed = self._shadow_map[rows * raster.SHADOW_MAP_SIZE + columns] > heights

        casts_shadow = self._sprite_casts_shadow
        raster.cast_sprite_shadows(
            self._to_shadow_coordinates(sprites.base_positions_m[casts_shadow]),
            self._to_shadow_coordinates(top_positions_m[casts_shadow]),
            sprites.sizes_m[casts_shadow, 0] * self._sun.cells_per_m,
            self._appearance.texture_indices[sprites.materials[casts_shadow]] * textures.MIP_OFFSETS[-1],
            self._texels,
            self._shadow_map,
        )
        return is_sprite_shadowed


def _sort_into_chunks(mesh: Mesh) -> tuple[Mesh, IntArray]:
    """Return `mesh` sorted by grid cell, and the (chunk_count, 2) start and end index of each cell's triangles."""
    cell_keys = np.floor(mesh.corners_m.mean(axis=1)[:, ::2] / CHUNK_SIZE_M) @ (1, 1e5)
    order = np.argsort(cell_keys, kind="stable")
    starts = np.flatnonzero(np.diff(cell_keys[order], prepend=np.nan) != 0)
    sorted_mesh = Mesh(
        mesh.corners_m[order], mesh.texture_coordinates_m[order], mesh.normals[order], mesh.materials[order]
    )
    return sorted_mesh, np.column_stack([starts, [*starts[1:], len(order)]])


def _pad_for_instances[Scalar: np.generic](triangle_values: NDArray[Scalar]) -> NDArray[Scalar]:
    padding = np.zeros((MAX_INSTANCE_TRIANGLES, *triangle_values.shape[1:]), triangle_values.dtype)
    return np.concatenate([triangle_values, padding])


@functools.cache
def _generate_rain_overlay() -> Image:
    """Return an image of rain streaks, taller than a frame, which `Renderer.render` scrolls downward."""
    rng = np.random.default_rng(0)
    height = RAIN_PERIOD_PX + FRAME_HEIGHT
    overlay = np.zeros((height, FRAME_WIDTH, 3), np.uint8)
    streaks = rng.integers((0, 0, 6, 15), (FRAME_WIDTH, height, 22, 55), (RAIN_STREAK_COUNT, 4))
    for column, row, length, intensity in streaks.tolist():
        cv2.line(overlay, (column, row), (column + length // 5, row + length), (intensity,) * 3, 1, cv2.LINE_AA)
    return overlay
