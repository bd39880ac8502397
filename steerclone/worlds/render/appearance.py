"""Random sampling of a scene's appearance: each material's colors and texture, and the weather. No geometry."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from steerclone.core.arrays import FloatArray, IntArray
from steerclone.worlds.render import textures
from steerclone.worlds.render.materials import EMISSIVE_MATERIALS, FACADE_COUNT, MATERIAL_COUNT, PAINT_COUNT, Material
from steerclone.worlds.render.weather import WEATHER_PRESETS, Color, Weather

PALETTE_SIZE = 256  # one color for each texel value
WET_ROAD_GAIN = 0.8
_SKY_STOP_TEXELS = (0, 168, 255)  # the texel values of the zenith, horizon and cloud colors
_RAMP_FRACTIONS = np.linspace(0, 1, PALETTE_SIZE)[:, None]
_WHITE = (236, 236, 230)
_YELLOW = (222, 196, 84)
_TRUNK_COLOR = (74, 58, 44)
_WINDOW_COLOR = (24, 34, 50)


class Landscape(NamedTuple):
    """The base colors of a scene's ground and vegetation."""

    road: Color
    grass: Color
    dirt: Color
    rock: Color
    foliage: Color


# Training and unseen tracks have no landscape or texture in common.
TRAINING_LANDSCAPES = (
    Landscape((128, 126, 118), (138, 140, 62), (176, 138, 92), (150, 144, 126), (92, 104, 54)),
    Landscape((122, 126, 122), (186, 172, 84), (190, 150, 100), (196, 184, 146), (84, 90, 48)),
    Landscape((168, 164, 164), (96, 116, 60), (120, 108, 84), (92, 94, 76), (70, 92, 44)),
    Landscape((96, 96, 100), (196, 176, 122), (206, 160, 110), (168, 130, 96), (104, 118, 66)),
    Landscape((74, 74, 84), (124, 104, 52), (110, 82, 56), (80, 78, 86), (188, 104, 36)),
)
UNSEEN_LANDSCAPES = (
    Landscape((116, 117, 121), (98, 142, 64), (166, 146, 108), (140, 136, 130), (52, 104, 56)),
    Landscape((146, 146, 150), (78, 122, 72), (132, 118, 98), (118, 112, 106), (44, 92, 62)),
    Landscape((136, 128, 122), (170, 156, 88), (178, 112, 76), (166, 100, 72), (116, 124, 58)),
    Landscape((88, 92, 94), (112, 100, 104), (98, 86, 72), (128, 130, 136), (74, 96, 80)),
)
TRAINING_FACADE_COLORS = (
    (172, 96, 72),
    (214, 200, 170),
    (150, 154, 160),
    (226, 224, 216),
    (120, 140, 150),
    (190, 160, 90),
    (96, 84, 80),
)
_UNSEEN_FACADE_COLORS = ((196, 128, 104), (186, 190, 160), (128, 120, 136), (206, 186, 186), (140, 72, 60))
_FIXED_COLORS = {
    Material.RUBBER: (22, 22, 24),
    Material.GLASS: (38, 48, 64),
    Material.SKIN: (190, 140, 110),
    Material.TAIL_LAMP: (170, 24, 20),
    Material.HEAD_LAMP: (235, 232, 215),
    Material.GREEN_LAMP: (30, 245, 130),
    Material.AMBER_LAMP: (245, 175, 20),
    Material.RED_LAMP: (245, 30, 25),
}


@dataclass(frozen=True)
class Appearance:
    """The colors and texture of every material. Arrays are indexed by `Material`."""

    atlas: textures.TextureAtlas
    color_ramps: FloatArray  #: (MATERIAL_COUNT, PALETTE_SIZE, 3): the RGB color of each texel value
    texture_indices: IntArray  #: into `atlas`
    texels_per_m: FloatArray


def sample_weather(rng: np.random.Generator, name: str) -> Weather:
    """Return the preset `name` with a random sun position, ambient light and visibility."""
    preset = WEATHER_PRESETS[name]
    min_ambient_gain = 0.5 if preset.ambient < 0.5 else 0.9
    return replace(
        preset,
        sun_elevation_deg=preset.sun_elevation_deg * rng.uniform(0.75, 1.3),
        sun_heading_deg=rng.uniform(0, 360),
        ambient=min(preset.ambient * rng.uniform(min_ambient_gain, 1.2), 1.0),
        visibility_m=preset.visibility_m * rng.uniform(0.7, 1.5),
    )


def sample_appearance(
    rng: np.random.Generator,
    *,
    is_unseen: bool,
    landscape_index: int | None = None,
    randomization_rate: float = 0.0,
    has_urban_materials: bool = False,
) -> Appearance:
    """Sample colors and a texture for each material.

    Args:
        rng: The source of all random choices.
        is_unseen: Whether to use the landscapes and textures that are reserved for evaluation.
        landscape_index: Index of the landscape, or None for a random one.
        randomization_rate: Probability that a material gets an arbitrary color. This domain randomization keeps
            a model from relying on color.
        has_urban_materials: Whether to include the materials of buildings, vehicles and pedestrians. They are
            otherwise black.
    """
    landscapes = UNSEEN_LANDSCAPES if is_unseen else TRAINING_LANDSCAPES
    if landscape_index is None:
        landscape_index = int(rng.integers(len(landscapes)))
    base_colors = landscapes[landscape_index]
    builder = AppearanceBuilder(rng, textures.generate_atlas(seed=int(is_unseen)), randomization_rate)
    road_color = builder.jitter_color(base_colors.road)
    builder.add_road_materials(road_color)
    builder.add_landscape_materials(base_colors)
    builder.set_ramp(Material.SKY, "sky", 1, road_color, road_color)  # `compute_palettes` replaces these colors
    if has_urban_materials:
        builder.add_urban_materials(road_color, _UNSEEN_FACADE_COLORS if is_unseen else TRAINING_FACADE_COLORS)
    return builder.appearance


def compute_palettes(appearance: Appearance, weather: Weather) -> FloatArray:
    """Return (MATERIAL_COUNT, PALETTE_SIZE, 3): the RGB color of each texel value in direct sunlight."""
    palettes = appearance.color_ramps * weather.sunlight
    palettes[EMISSIVE_MATERIALS] = appearance.color_ramps[EMISSIVE_MATERIALS]
    if weather.is_raining:
        palettes[[Material.ROAD, Material.DECK, Material.SHOULDER]] *= WET_ROAD_GAIN
    sky_stops = np.array([weather.zenith_color, weather.horizon_color, weather.cloud_color])
    palettes[Material.SKY] = np.column_stack(
        [np.interp(np.arange(PALETTE_SIZE), _SKY_STOP_TEXELS, channel) for channel in sky_stops.T]
    )
    return np.clip(palettes, 0, 255)


class AppearanceBuilder:
    """Fills in `appearance`. The order of the random draws determines the colors of every named track."""

    def __init__(self, rng: np.random.Generator, atlas: textures.TextureAtlas, randomization_rate: float) -> None:
        self._rng = rng
        self._randomization_rate = randomization_rate
        self.appearance = Appearance(
            atlas,
            color_ramps=np.zeros((MATERIAL_COUNT, PALETTE_SIZE, 3)),
            texture_indices=np.zeros(MATERIAL_COUNT, np.int64),
            texels_per_m=np.zeros(MATERIAL_COUNT),
        )

    def jitter_color(self, color: Color | FloatArray, std: float = 0.1) -> FloatArray:
        """Return `color` with relative noise `std` or, with probability `randomization_rate`, an arbitrary color."""
        rng = self._rng
        if rng.random() < self._randomization_rate:
            return self._sample_tint(rng.uniform(25, 230))
        return np.asarray(color) * math.exp(std * rng.normal()) * (1 + 0.25 * std * rng.normal(size=3))

    def set_ramp(
        self, material: int, texture_name: str, tile_m: float, dark_color: FloatArray, light_color: FloatArray
    ) -> None:
        """Give `material` a linear color ramp and a random variant of a texture that repeats every `tile_m`."""
        appearance = self.appearance
        variant = self._rng.integers(textures.VARIANT_COUNT)
        appearance.color_ramps[material] = dark_color + (light_color - dark_color) * _RAMP_FRACTIONS
        appearance.texture_indices[material] = appearance.atlas.first_indices[texture_name] + variant
        appearance.texels_per_m[material] = textures.TEXTURE_SIZE / tile_m

    def add_road_materials(self, road_color: FloatArray) -> None:
        rng = self._rng
        self.set_surface(Material.ROAD, "asphalt", rng.uniform(3, 8), road_color, rng.uniform(0.08, 0.65))
        color = self.choose_color((156, 128, 114), (130, 128, 126))
        self.set_surface(Material.DECK, "cobbles", 3.5, color, rng.uniform(0.2, 0.55))
        color = self.jitter_color(_WHITE, 0.04) if rng.random() < 0.85 else self.jitter_color(_YELLOW)
        self.set_surface(Material.CENTER_LINE, "asphalt", 4, color, 0.08)
        color = road_color + (self.choose_color(_WHITE, _YELLOW) - road_color) * rng.uniform(0.5, 1)
        self.set_surface(Material.EDGE_LINE, "asphalt", 4, color, 0.1)
        color = self.jitter_color(road_color, 0.12)
        self.set_surface(Material.SHOULDER, "asphalt", 4, color, rng.uniform(0.08, 0.3))
        color = self.choose_color((200, 196, 180), (228, 222, 200), (150, 152, 150))
        self.set_surface(Material.CURB, "ground", 4, color, 0.15)
        tile_m = rng.uniform(2, 5)
        color = self.jitter_color((208, 66, 56))
        self.set_ramp(Material.STRIPES, "stripes", tile_m, color, self.jitter_color(_WHITE, 0.04))

    def add_landscape_materials(self, landscape: Landscape) -> None:
        rng = self._rng
        self.set_surface(Material.GRASS, "ground", 12, self.jitter_color(landscape.grass), rng.uniform(0.25, 0.7))
        self.set_surface(Material.DIRT, "ground", 10, self.jitter_color(landscape.dirt), rng.uniform(0.12, 0.35))
        self.set_surface(Material.ROCK, "rock", 20, self.jitter_color(landscape.rock), rng.uniform(0.4, 0.8))
        self.set_surface(Material.WATER, "ground", 25, self.jitter_color((104, 146, 184)), 0.14)
        color = self.choose_color((28, 28, 30), (170, 166, 156), (110, 100, 92))
        self.set_surface(Material.WALL, "cobbles", 6, color, 0.25)
        self.set_surface(Material.RAIL, "ground", 4, self.jitter_color((184, 188, 194)), 0.15)

        stem_ramps = self.appearance.color_ramps[:, : textures.MIN_FOLIAGE_TEXEL]  # a view: trunks and poles
        for material in (Material.CONIFER, Material.BROADLEAF, Material.PALM, Material.BUSH):
            color = self.jitter_color(landscape.foliage, 0.15)
            self.set_ramp(material, material.name.lower(), 1, -0.15 * color, 1.75 * color)
            stem_ramps[material] = _TRUNK_COLOR
        color = self.jitter_color((200, 70, 64))
        self.set_ramp(Material.POST, "post", 1, color, color)
        stem_ramps[Material.POST] = 120 + 2 * np.arange(textures.MIN_FOLIAGE_TEXEL)[:, None]

    def add_urban_materials(self, road_color: FloatArray, facade_colors: tuple[Color, ...]) -> None:
        rng = self._rng
        color = self.choose_color((176, 172, 164), (150, 146, 146), (168, 140, 122))
        self.set_surface(Material.SIDEWALK, "cobbles", 9, color, rng.uniform(0.05, 0.2))
        self.set_surface(Material.CROSSWALK, "asphalt", 4, self.jitter_color(_WHITE, 0.04), 0.08)
        self.set_surface(Material.CONTACT_SHADOW, "asphalt", 4, 0.4 * road_color, 0.2)
        for material, fixed_color in _FIXED_COLORS.items():
            self.set_surface(material, "ground", 4, np.array(fixed_color), 0.03)
        for index in range(FACADE_COUNT):
            tile_m = rng.uniform(11, 14)
            color = 1.15 * self.choose_color(*facade_colors)
            self.set_ramp(Material.FACADE_0 + index, "facade", tile_m, np.array(_WINDOW_COLOR), color)
        for index, gray_level in enumerate(rng.uniform(25, 235, PAINT_COUNT)):
            self.set_surface(Material.PAINT_0 + index, "ground", 4, self._sample_tint(gray_level), 0.04)

    def set_surface(self, material: int, texture_name: str, tile_m: float, color: FloatArray, contrast: float) -> None:
        """Call `set_ramp` with a ramp that is centered on `color`, and a jittered `tile_m`."""
        tile_m *= self._rng.uniform(0.7, 1.5)
        self.set_ramp(material, texture_name, tile_m, color * (1 - contrast), color * (1 + contrast))

    def choose_color(self, *colors: Color) -> FloatArray:
        return self.jitter_color(colors[self._rng.integers(len(colors))], 0.05)

    def _sample_tint(self, gray_level: float) -> FloatArray:
        """Return a random blend of `gray_level` and a uniformly random color."""
        return gray_level + (self._rng.uniform(0, 255, 3) - gray_level) * self._rng.uniform()
