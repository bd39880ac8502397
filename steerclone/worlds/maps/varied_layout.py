"""The styles of road that a generalist is trained on, and the layout of each."""

from dataclasses import replace
from enum import StrEnum

import numpy as np

from steerclone.worlds.maps.circuit_layout import CIRCUIT_CONFIGS, CircuitConfig

MIN_INNER_RADIUS_M = 3.0  # of the ground inside a hairpin, beyond the verge


class RoadStyle(StrEnum):
    GENTLE = "gentle"  #: this and HARD are the track types of the same names
    HARD = "hard"
    SWITCHBACK = "switchback"  #: two lanes, with tighter hairpins, sharper crests and more banking than HARD
    RACE = "race"  #: wide, with run-off areas, paved shoulders, pit lanes and walls
    UNMARKED = "unmarked"  #: asphalt, gravel or snow, with no edge lines


def sample_circuit_config(rng: np.random.Generator, style: RoadStyle) -> CircuitConfig:
    if style in CIRCUIT_CONFIGS:
        return CIRCUIT_CONFIGS[style]
    if style is RoadStyle.SWITCHBACK:
        return replace(
            CIRCUIT_CONFIGS["hard"],
            cell_size_m=rng.uniform(24, 36),
            smoothing_m=rng.uniform(3.5, 5.5),
            noise_amplitude_m=rng.uniform(1.0, 2.0),
            noise_wavelength_m=rng.uniform(35, 55),
            min_radius_m=rng.uniform(6.0, 8.5),
            min_clearance_m=12,
            half_width_range_m=(3.2, 4.4),
            max_grade=rng.uniform(0.25, 0.5),
            bank_std=rng.uniform(0.03, 0.1),
        )

    half_width_m = rng.triangular(3.8, 5.0, 9.5) if style is RoadStyle.RACE else rng.uniform(3.0, 7.0)
    verge_m = rng.uniform(2.0, 13.0) if style is RoadStyle.RACE else rng.uniform(1.0, 6.0)
    min_radius_m = half_width_m + verge_m + MIN_INNER_RADIUS_M
    return CircuitConfig(
        cell_size_m=min_radius_m * rng.uniform(4.0, 5.5) + 20,
        cell_count_range=(3, 7),
        smoothing_m=min_radius_m * rng.uniform(0.6, 1.4),
        noise_amplitude_m=rng.uniform(1.0, 4.0),
        noise_wavelength_m=rng.uniform(110, 200),
        min_radius_m=min_radius_m,
        min_clearance_m=2 * min_radius_m,
        half_width_range_m=(half_width_m, half_width_m),
        verge_range_m=(verge_m, verge_m),
        max_grade=float(rng.choice([0.02, 0.08, 0.22])),
        bank_std=float(rng.choice([0.005, 0.02, 0.08])),
        lane_count=1,
        lookahead_m=float(np.clip(0.75 * min_radius_m, 9.0, 13.0)),
    )
