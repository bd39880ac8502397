"""Colors and weather from wider distributions than those of the named tracks: also gravel, snow and deep shade."""

from dataclasses import replace

import numpy as np

from steerclone.core.arrays import FloatArray
from steerclone.worlds.maps.varied_layout import RoadStyle
from steerclone.worlds.render import textures
from steerclone.worlds.render.appearance import (
    TRAINING_FACADE_COLORS,
    TRAINING_LANDSCAPES,
    Appearance,
    AppearanceBuilder,
    Landscape,
    sample_weather,
)
from steerclone.worlds.render.materials import Material
from steerclone.worlds.render.weather import Weather

RANDOMIZATION_RATE = 0.12
WEATHER_PROBABILITIES = {
    "noon": 0.3,
    "morning": 0.17,
    "sunset": 0.12,
    "night": 0.07,
    "overcast": 0.2,
    "fog": 0.06,
    "rain": 0.08,
}
ATLAS_SEEDS = (0, 2, 3, 4, 5, 6, 7)  # 1 is that of the unseen tracks
DEEP_SHADE_PROBABILITY = 0.6
WORN_PAINT_PROBABILITY = 0.3
SIMILAR_GROUND_PROBABILITY = 0.25
_FOREST = Landscape((165, 162, 160), (62, 76, 40), (104, 96, 72), (62, 64, 54), (54, 70, 36))
_PARKLAND = Landscape((98, 98, 98), (66, 104, 44), (176, 146, 104), (118, 112, 104), (40, 62, 30))
_MOORLAND = Landscape((84, 86, 88), (96, 100, 84), (118, 112, 112), (108, 106, 110), (70, 80, 56))
_SNOW = Landscape((112, 112, 118), (226, 230, 238), (196, 200, 210), (150, 154, 164), (60, 80, 70))
_GRAVEL = Landscape((150, 122, 88), (104, 116, 62), (108, 84, 60), (132, 116, 98), (64, 84, 44))
_PACKED_SNOW = _SNOW._replace(road=(176, 180, 190))
#: A repeated entry is more likely.
_LANDSCAPES = {
    RoadStyle.GENTLE: (*TRAINING_LANDSCAPES, _PARKLAND),
    RoadStyle.HARD: (*TRAINING_LANDSCAPES, _FOREST, _PARKLAND),
    RoadStyle.SWITCHBACK: (*TRAINING_LANDSCAPES, *[_FOREST] * 5, _SNOW),
    RoadStyle.RACE: (*TRAINING_LANDSCAPES, *[_PARKLAND] * 5, _FOREST, _MOORLAND, _SNOW),
    RoadStyle.UNMARKED: (*TRAINING_LANDSCAPES, _PARKLAND, _SNOW, _PACKED_SNOW, *[_MOORLAND, _GRAVEL] * 2),
}


def sample_varied_weather(rng: np.random.Generator, style: RoadStyle) -> Weather:
    name = str(rng.choice(list(WEATHER_PROBABILITIES), p=list(WEATHER_PROBABILITIES.values())))
    weather = sample_weather(rng, name)
    is_sunny = weather.ambient < 0.6 and not weather.headlight_intensity
    if style is RoadStyle.SWITCHBACK and is_sunny and rng.random() < DEEP_SHADE_PROBABILITY:
        return replace(weather, ambient=rng.uniform(0.12, 0.25))
    return weather


def sample_varied_appearance(rng: np.random.Generator, style: RoadStyle, track_number: int) -> Appearance:
    landscape = _LANDSCAPES[style][rng.integers(len(_LANDSCAPES[style]))]
    builder = AppearanceBuilder(
        rng, textures.generate_atlas(ATLAS_SEEDS[track_number % len(ATLAS_SEEDS)]), RANDOMIZATION_RATE
    )
    road_color = builder.jitter_color(landscape.road, 0.16)
    builder.add_road_materials(road_color)
    builder.add_landscape_materials(landscape)
    builder.set_ramp(Material.SKY, "sky", 1, road_color, road_color)
    if style in (RoadStyle.RACE, RoadStyle.UNMARKED):
        builder.add_urban_materials(road_color, TRAINING_FACADE_COLORS)
        _vary_track_materials(builder, rng, road_color)
    return builder.appearance


def _vary_track_materials(builder: AppearanceBuilder, rng: np.random.Generator, road_color: FloatArray) -> None:
    texture_name = str(rng.choice(["asphalt", "ground"], p=[0.7, 0.3]))
    builder.set_surface(Material.ROAD, texture_name, rng.uniform(2, 8), road_color, rng.uniform(0.05, 0.45))
    builder.set_surface(Material.DECK, "asphalt", 4, builder.jitter_color(road_color, 0.25), rng.uniform(0.05, 0.4))
    builder.set_surface(Material.SHOULDER, "asphalt", 4, builder.jitter_color(road_color, 0.25), rng.uniform(0.05, 0.3))
    wall_color = builder.jitter_color((150, 150, 146), 0.35)
    builder.set_surface(Material.WALL, str(rng.choice(["cobbles", "rock"])), 6, wall_color, rng.uniform(0.05, 0.5))
    if rng.random() < 0.5:
        builder.set_ramp(Material.STRIPES, "stripes", rng.uniform(2, 8), *rng.uniform(20, 240, (2, 3)))
    for material in (Material.EDGE_LINE, Material.CENTER_LINE):
        if rng.random() < WORN_PAINT_PROBABILITY:
            paint_color = builder.choose_color((235, 235, 230), (220, 180, 60))
            worn_color = road_color + rng.uniform(0.2, 0.5) * (paint_color - road_color)
            builder.set_surface(material, "asphalt", 4, worn_color, 0.15)
    if rng.random() < SIMILAR_GROUND_PROBABILITY:  # then little more than its texture distinguishes it from the road
        ground_color = builder.jitter_color(road_color * rng.choice([0.8, 1.25]), 0.15)
        builder.set_surface(Material.DIRT, "ground", rng.uniform(1.5, 8), ground_color, rng.uniform(0.2, 0.5))
